"""Every two settings together, in a closed loop, held to all that the manual guarantees.

Only the public API is used. Pinocchio and Coal are the judges.
"""

import math
import zlib
from dataclasses import fields
from itertools import combinations, product

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks import ways
from benchmarks.meshes import MeshChecker
from benchmarks.reference import Reference, as_array, join_pose
from ee_control import Chain, Controller, PerEnv, Plane, Solution, Sphere
from tests.support import robots
from tests.support.selection import pairwise, slow

ROWS, STEPS, PERIOD_S, TOLERANCE_M = 16, 3, 0.05, 1e-5
# Rows by their command, which they keep to. The others get a full action.
STILL, GENTLE, FAR, HEADING = slice(0, 2), slice(2, 5), slice(5, 7), slice(7, 10)
ANYWHERE = slice(11, None)
ROUNDING_RAD, ROUNDING_M = 1e-6, 5e-6
TOOL_BALL = Sphere((0.0, 0.0, 0.06), 0.03)
FEATURES = (
    *("max_joint_step", "max_joint_velocity", "limit_margin", "workspace", "max_target_lead"),
    *("tool_offset", "axis_weights", "joint_weights", "rotation_weight", "rest_posture"),
    *("obstacles", "self_collision", "tool_shapes", "gradient", "max_iterations"),
)
# The quick ones have each feature once or twice.
QUICK = [*zip(FEATURES[:7], FEATURES[7:]), FEATURES[-2:]]
PAIRS = [pytest.param(*x, marks=[] if x in QUICK else slow) for x in combinations(FEATURES, 2)]
COLLISION_SETTINGS = ("obstacles", "self_collision", "tool_shapes", "collision_margin")
ALWAYS_CONSTANT = ("self_collision", "tool_shapes", "gradient", "max_iterations", "control_period")

# Each joint's child, parent, type, axis and origin. "slide2" follows "slide1".
TELESCOPE = [
    ("turret", "base", "continuous", "0 0 1", "0 0 0.15"),
    ("boom", "turret", "revolute", "0 1 0", "0 0 0.15"),
    ("slide1", "boom", "prismatic", "0 0 1", "0 0 0.15"),
    ("slide2", "slide1", "prismatic", "0 0 1", "0 0 0.1"),
    ("elbow", "slide2", "revolute", "0 1 0", "0 0 0.1"),
    ("roll", "elbow", "revolute", "0 0 1", "0 0 0.2"),
    ("pitch", "roll", "revolute", "0 1 0", "0 0 0.15"),
    ("hand", "pitch", "revolute", "1 0 0", "0 0 0.15"),
]
FORK = [
    ("waist", "base", "revolute", "0 0 1", "0 0 0.15"),
    ("chest", "waist", "revolute", "0 1 0", "0 0 0.2"),
    *(
        joint
        for side, y in (("left", 0.12), ("right", -0.12))
        for joint in (
            (f"{side}1", "chest", "revolute", "1 0 0", f"0 {y} 0.15"),
            (f"{side}2", f"{side}1", "revolute", "0 1 0", "0 0 0.2"),
            (side, f"{side}2", "revolute", "1 0 0", "0 0 0.2"),
        )
    ),
]


def write_urdf(path, joints):
    """Each link is a ball."""
    ball = '<collision><geometry><sphere radius="0.04"/></geometry></collision>'
    parts = [f'<link name="{name}">{ball}</link>' for name in ("base", *(x[0] for x in joints))]
    for child, parent, kind, axis, origin in joints:
        most = {"revolute": 2.6, "prismatic": 0.15}.get(kind)
        parts.append(
            f'<joint name="to_{child}" type="{kind}"><parent link="{parent}"/>'
            f'<child link="{child}"/><origin xyz="{origin}"/><axis xyz="{axis}"/>'
            + (f'<limit lower="{-most}" upper="{most}" effort="1" velocity="1"/>' if most else "")
            + ('<mimic joint="to_slide1" multiplier="0.5"/>' if child == "slide2" else "")
            + "</joint>"
        )
    path.write_text(f'<robot name="balls">{"".join(parts)}</robot>')
    return path


class Robot:
    """``apart`` has pairs of links that ``self_collision`` must keep apart."""

    def __init__(self, path, tips, rest, apart):
        self.chain = chain = Chain.from_urdf(path, tips if len(tips) > 1 else tips[0])
        self.rest, self.tips = np.array(rest), len(tips)
        self.lower, self.upper = map(as_array, robots.limits(chain))
        self.meshes = {False: MeshChecker(path, chain), True: MeshChecker(path, chain, apart)}
        self._references = []
        for tip in tips:
            own = Chain.from_urdf(path, tip)
            columns = [chain.joint_names.index(name) for name in own.joint_names]
            self._references.append((Reference(path, own), columns))
        self.hands = self.poses(self.rest[None])[0]
        # A wall lies ahead of the hands at rest, and a ball to their side.
        self.ahead = self.hands.mean(0) * (1, 1, 0) / np.linalg.norm(self.hands.mean(0)[:2])
        self.aside = np.cross((0, 0, 1), self.ahead)
        self.wall = Plane(self.hands.mean(0) + 0.16 * self.ahead, -self.ahead)

    def poses(self, q):
        """The positions and rotations of each row's tips, one row after another."""
        each = [join_pose(x.pose(q[:, own]), torch.float64) for x, own in self._references]
        pose = torch.stack(each, dim=1).flatten(0, 1).numpy()
        return pose[:, :3], Rotation.from_quat(pose[:, [4, 5, 6, 3]])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder, loaded = tmp_path_factory.mktemp("robots"), {}
    so100 = robots.maniskill_urdf("so100/so100.urdf")
    described = {
        "panda": (
            *(robots.PANDA_URDF, ["panda_hand_tcp"], robots.PANDA_REST.tolist()),
            [(f"panda_link{i}", far) for i in (0, 1, 2) for far in ("panda_link7", "panda_hand")],
        ),
        "five joints": (so100, ["Fixed_Jaw_tip"], [0, 0, 0, 0.8, 0], [("Base", "Fixed_Jaw")]),
        "mimic": (
            *(write_urdf(folder / "telescope.urdf", TELESCOPE), ["hand"]),
            *([0, 0.6, 0, 1.2, 0, 0.8, 0], [("base", "hand"), ("turret", "hand")]),
        ),
        "two tips": (
            *(write_urdf(folder / "fork.urdf", FORK), ["left", "right"]),
            *([0, 0.6, 0.15, 0.9, 0, -0.15, 0.9, 0], [("left", "right"), ("left2", "right2")]),
        ),
    }

    def load(name):
        if not described[name][0].exists():
            pytest.skip("this release of ManiSkill does not ship the SO-100")
        if name not in loaded:
            loaded[name] = Robot(*described[name])
        return loaded[name]

    return load


def draw(feature, robot, rng):
    """The feature's settings. An array has a value for each row, tight enough to matter."""
    joints, hands = len(robot.rest), robot.hands

    def between(low, high, *shape):
        return rng.uniform(low, high, (ROWS, *shape)).astype(np.float32).astype(float)

    if feature in ("obstacles", "tool_shapes"):
        # Of the obstacles, only the ball's position varies.
        scene = {"obstacles": hands[0] + between(-0.01, 0.01, 3) + 0.2 * robot.aside}
        tool = {"tool_shapes": [TOOL_BALL]} if feature == "tool_shapes" else {}
        return {**scene, **tool, "collision_margin": between(0.003, 0.015)}
    reach = between(0.02, 0.08, 2, 3)
    width = np.minimum(robot.upper - robot.lower, 3)
    return {
        "max_joint_step": {feature: between(0.05, 0.2)},
        "max_joint_velocity": {feature: between(0.5, 3, joints), "control_period": PERIOD_S},
        "limit_margin": {feature: between(0.03, 0.15, joints) * width},
        "workspace": {feature: np.stack([hands.min(0), hands.max(0)]) + reach * [[-1], [1]]},
        "max_target_lead": {feature: between(0.02, 0.06, 2)},
        "tool_offset": {feature: np.hstack([between(-0.08, 0.08, 3), between(-1, 1, 4)])},
        "axis_weights": {feature: between(0.5, 2, 6) * (np.arange(6) != rng.integers(6))},
        "joint_weights": {feature: between(1, 8, joints)},
        "rotation_weight": {feature: between(0.05, 0.6)},
        "rest_posture": {feature: robot.rest + between(-0.1, 0.1, joints) * width},
        "self_collision": {feature: True, "collision_margin": between(0.003, 0.015)},
        "gradient": {feature: "implicit"},
        "max_iterations": {feature: 4},
    }[feature]


class Case:
    """A robot under some settings, and what the manual says that those mean.

    ``values`` has each row's numbers, which are all alike unless their name is in ``tensors``.
    """

    def __init__(self, robot, backend, features, forms, rng):
        self.robot, self.backend, self.values, self.tensors = robot, backend, {}, {}
        for feature, form in zip(features, forms):
            for name, value in draw(feature, robot, rng).items():
                self.tensors.pop(name, None)
                if name in ALWAYS_CONSTANT:
                    self.values[name] = value
                elif form == "PerEnv":
                    self.tensors[name] = torch.tensor(value, dtype=torch.float32)
                    self.values[name] = as_array(self.tensors[name])
                else:
                    self.values[name] = value[[0] * ROWS]
        self.avoids = "collision_margin" in self.values

    def controller(self, without=(), row=None):
        """With ``row``, that row's values are constants."""
        settings = {}
        for name, value in self.values.items():
            if name in self.tensors and row is None:
                value = PerEnv(self.tensors[name])
            elif name not in ALWAYS_CONSTANT:
                value = value[row or 0].tolist()
            if name not in without:
                settings[name] = self.obstacles(value) if name == "obstacles" else value
        return Controller(self.robot.chain, self.backend, **settings)

    def obstacles(self, ball_position):
        return [self.robot.wall, Sphere(ball_position, 0.04)]

    def column(self, name, default):
        return np.reshape(self.values.get(name, [default] * ROWS), (ROWS, -1))

    def for_tips(self, name, default):
        return np.repeat(self.column(name, default), self.robot.tips, axis=0)

    def tool(self, q):
        position, rotation = self.robot.poses(q)
        offset = self.for_tips("tool_offset", (0, 0, 0, 1, 0, 0, 0))
        turn = Rotation.from_quat(offset[:, [4, 5, 6, 3]])
        return position + rotation.apply(offset[:, :3]), rotation * turn

    def in_workspace(self, position):
        box = self.for_tips("workspace", (-math.inf,) * 3 + (math.inf,) * 3)
        return np.clip(position, box[:, :3], box[:, 3:])

    def goal(self, start, wished):
        """What the workspace and then the lead leave of a wished pose."""
        (position, rotation), lead = self.tool(start), self.for_tips("max_target_lead", (9e9, 9e9))
        moves = self.in_workspace(wished[0]) - position, (wished[1] * rotation.inv()).as_rotvec()
        move, turn = (
            x * (most / np.maximum(np.linalg.norm(x, axis=1), most))[:, None]
            for x, most in zip(moves, lead.T)
        )
        return position + move, Rotation.from_rotvec(turn) * rotation

    def miss(self, q, goal):
        """``(ROWS, T, 2)`` metres and radians on the axes that count; then, under the weights,
        ``(ROWS,)`` distances and largest angles."""
        (position, rotation), weights = self.tool(q), self.for_tips("axis_weights", (1,) * 6)
        error = np.hstack([goal[0] - position, (goal[1] * rotation.inv()).as_rotvec()])
        plain, weighted = (
            np.linalg.norm((x * error).reshape(ROWS, -1, 2, 3), axis=3)
            for x in (weights > 0, weights)
        )
        is_short_of_joints = q.shape[1] < 6 * self.robot.tips
        per_radian = self.column("rotation_weight", 0.02 if is_short_of_joints else 0.3)
        metres, radians = weighted[..., 0], weighted[..., 1]
        return plain, (metres + per_radian * radians).sum(1), radians.max(1)

    def depth(self, q):
        """How far each joint is within its margin. Negative outside it."""
        margin = self.column("limit_margin", 0.0)
        return np.maximum(self.robot.lower + margin - q, q - (self.robot.upper - margin))

    def share_of_velocity(self, start, target):
        most = PERIOD_S * self.column("max_joint_velocity", math.inf)
        return (np.abs(target - start) / most).max(1)

    def as_tensor(self, per_tip):
        tensor = torch.as_tensor(per_tip, dtype=torch.float32).reshape(ROWS, self.robot.tips, -1)
        return tensor.squeeze(1)


def check_bounds(case, start, target):
    assert ((case.robot.lower <= target) & (target <= case.robot.upper)).all()
    most = case.column("max_joint_step", 1.0)
    assert (np.abs(target - start) <= most + ROUNDING_RAD).all()
    speed = case.share_of_velocity(start, target)
    assert speed.max() <= 1 + 1e-4
    # A joint enters no margin, and leaves one as fast as it may.
    may_stay = (case.avoids | (speed > 1 - 1e-4))[:, None]
    deepest = np.maximum(case.depth(start) - np.where(may_stay, 0, most), 0)
    assert (case.depth(target) <= deepest + ROUNDING_RAD).all()


def check_ground(case, start, target, goal, is_blocked):
    """No target is further from the goal than its start. Returns the share that each has gained."""
    before, after = (case.miss(q, goal)[1] for q in (start, target))
    is_excused = is_blocked | (case.depth(start) > ROUNDING_RAD).any(1)
    is_excused |= case.share_of_velocity(start, target) > 1 - 1e-4
    slack = TOLERANCE_M if "rest_posture" in case.values else 0
    assert (after <= before + ROUNDING_M + slack)[~is_excused].all()
    return 1 - after / np.maximum(before, 1e-9)


def check_zero_action(case, start, target):
    position = case.tool(start)[0]
    is_inside = (case.in_workspace(position) == position).reshape(ROWS, -1).all(1)
    stays = is_inside & (case.depth(start) <= 0).all(1) & ("rest_posture" not in case.values)
    assert np.array_equal(target[STILL][stays[STILL]], start[STILL][stays[STILL]])


def check_diagnostics(case, solution, goal):
    target = as_array(solution.q)
    errors, distance, angle = case.miss(target, goal)
    told = torch.stack([solution.position_error, solution.rotation_error], dim=-1)
    assert np.abs(as_array(told).reshape(errors.shape) - errors).max() < 1e-5
    converged, at_limit = solution.converged.numpy(), solution.at_limit.numpy()
    assert (distance[converged] < TOLERANCE_M + ROUNDING_M).all()
    is_there = (distance < TOLERANCE_M - ROUNDING_M) & (angle < 1.5e-4)
    assert converged[is_there].all()
    depth = case.depth(target).max(1)
    assert (depth[at_limit] > -ROUNDING_RAD).all() and (depth[~at_limit] < ROUNDING_RAD).all()
    on_limit = ((target == case.robot.lower) | (target == case.robot.upper)).any(1)
    assert at_limit[on_limit].all()
    assert not solution.invalid.any()
    assert (solution.clearance is not None) == case.avoids


def blocked_rows(case, start, clearance, target, plain):
    """Those that differ from the ``plain`` targets, which none may whose plain way is clear."""
    is_blocked = (target != plain).any(1)
    # No point of these robots moves 2 m in a radian.
    room = clearance - case.values["collision_margin"] - 2 * np.abs(plain - start).sum(1)
    assert not is_blocked[room > 0.001].any()
    return is_blocked


def check_clearance(case, start, before, solution):
    """``before`` is the start's clearance."""
    target, after = as_array(solution.q), as_array(solution.clearance)
    margins = case.values["collision_margin"]
    assert (after >= np.minimum(before, margins) - ROUNDING_M).all()
    meshes = case.robot.meshes["self_collision" in case.values]
    for row, margin in enumerate(margins):
        scene = case.obstacles(case.values["obstacles"][row]) if "obstacles" in case.values else []
        # The shapes contain the links.
        assert after[row] <= max(meshes.distances(target[row], scene).min(), 0) + ways.ROUNDING_M
        if before[row] >= margin - ROUNDING_M:
            nearer, _ = ways.intrusions(meshes, start[[row]], target[[row]], scene, margin)
            assert nearer.max() < ways.ROUNDING_M
    for share in (0.25, 0.5, 0.75, 1) if "tool_shapes" in case.values else ():
        position, rotation = case.robot.poses(start + share * (target - start))
        centre = position + rotation.apply(as_array(TOOL_BALL.position).copy())
        to_ball = np.linalg.norm(centre - case.for_tips("obstacles", None), axis=1) - 0.04
        to_wall = (np.array(case.robot.wall.position) - centre) @ case.robot.ahead
        gaps = np.minimum(to_ball, to_wall) - TOOL_BALL.radius
        assert (gaps.reshape(ROWS, -1).min(1) >= np.minimum(before, margins) - ROUNDING_M).all()


def check_bad_rows(case, controller, q, pose, good):
    """A bad command, joint or ``PerEnv`` holds its row, and reaches no other and no gradient."""
    start = q.clamp(*robots.limits(case.robot.chain))
    q, pose, bad = q.clone(), pose.clone(), [6, 8, 12]
    pose[6, ..., 1], pose[12, ..., 3:] = math.inf, 0
    q[8, 1] = start[8, 1] = math.nan
    kept = {name: tensor.clone() for name, tensor in case.tensors.items()}
    for row, tensor in enumerate(case.tensors.values(), start=1):
        tensor[row] = math.nan
        bad.append(row)
    solution = controller.solve(q, pose)
    is_bad = torch.isin(torch.arange(ROWS), torch.tensor(bad))
    if case.backend == "torch":  # A backward kernel takes long to compile.
        inputs = [x.requires_grad_() for x in (q, pose, *case.tensors.values())]
        total = controller.reach(q, pose).nan_to_num().sum()
        gradients = torch.autograd.grad(total, inputs, allow_unused=True)
        assert all(x is None or x.isfinite().all() for x in gradients)
        assert all(x is None or not x[is_bad].any() for x in gradients[1:])
        assert gradients[1][GENTLE].any()
    for name, tensor in case.tensors.items():
        tensor.requires_grad_(False).copy_(kept[name])

    assert torch.equal(solution.invalid, is_bad)
    torch.testing.assert_close(solution.q[is_bad], start[is_bad], rtol=0, atol=0, equal_nan=True)
    assert not solution.converged[is_bad].any()
    for told in (solution.position_error, solution.rotation_error, solution.clearance):
        assert told is None or told[is_bad].isnan().all()
    for name in (field.name for field in fields(Solution)):
        assert torch.equal(getattr(solution, name)[~is_bad], getattr(good, name)[~is_bad]), name


def check_against_fewer_settings(case, q, pose, good):
    """What a setting promises to leave as it is."""
    start, target = np.clip(as_array(q), case.robot.lower, case.robot.upper), as_array(good.q)

    def targets(**changes):
        return as_array(case.controller(**changes).reach(q, pose))

    if "gradient" in case.values:
        assert np.array_equal(targets(without=["gradient"]), target)
    if case.tensors:
        row = GENTLE.start
        assert np.abs(targets(row=row) - target)[row].max() < 1e-4
    if "max_joint_velocity" in case.values and not (case.avoids or "rest_posture" in case.values):
        free = targets(without=["max_joint_velocity"])
        slower = np.maximum(case.share_of_velocity(start, free), 1)[:, None]
        assert np.abs(start + (free - start) / slower - target).max() < 1e-4


def starts(robot, rng):
    """Near rest, or anywhere, which may be a little outside the limits."""
    lower, upper = np.maximum(robot.lower, -7), np.minimum(robot.upper, 7)
    q = robot.rest + rng.normal(0, 0.01, (ROWS, len(lower))) * np.minimum(upper - lower, 3)
    q[ANYWHERE] = lower + (upper - lower) * rng.uniform(-0.03, 1.03, q[ANYWHERE].shape)
    return torch.tensor(q, dtype=torch.float32)


def commands(robot, rng):
    """``(ROWS T, 6)``. Gentle ones can be met. Three head for the wall, the ball and the base."""
    headings = 0.15 * robot.ahead, 0.15 * robot.aside, 0.7 * ((0, 0, 0.1) - robot.hands)
    delta = rng.uniform(-0.1, 0.1, (ROWS, robot.tips, 6))
    delta[STILL], delta[FAR] = 0, 6 * delta[FAR]
    delta[HEADING, :, :3] = [np.broadcast_to(x, robot.hands.shape) for x in headings]
    nearby = robot.rest + rng.normal(0, 0.003, (ROWS, len(robot.rest)))
    (a, turned), (b, to) = robot.poses(np.tile(robot.rest, (ROWS, 1))), robot.poses(nearby)
    gentle = np.hstack([b - a, (to * turned.inv()).as_rotvec()]).reshape(delta.shape)
    delta[GENTLE] = gentle[GENTLE]
    return delta.reshape(-1, 6)


def run_closed_loop(robot, backend, features, forms):
    rng = np.random.default_rng(zlib.crc32(repr((features, forms)).encode()))
    case = Case(robot, backend, features, forms, rng)
    controller, q, delta = case.controller(), starts(robot, rng), commands(robot, rng)
    clearance, gains, was_blocked = None, [], False
    if case.avoids:
        unaware = case.controller(without=COLLISION_SETTINGS)
        measure = case.controller(without=set(case.values) - set(COLLISION_SETTINGS))
        for _ in range(3):
            q[HEADING] = measure.step(q, case.as_tensor(delta))[HEADING]
        here = robot.poses(np.clip(as_array(q), robot.lower, robot.upper))
        clearance = as_array(measure.solve(q, case.as_tensor(join_pose(here))).clearance)

    for step in range(STEPS):
        given, start = q.clone(), np.clip(as_array(q), robot.lower, robot.upper)
        position, rotation = case.tool(start)
        wished = position + delta[:, :3], Rotation.from_rotvec(delta[:, 3:]) * rotation
        goal, pose = case.goal(start, wished), case.as_tensor(join_pose(wished))
        stepped, solution = controller.step(q, case.as_tensor(delta)), controller.solve(q, pose)
        assert torch.equal(q, given)
        for call, command, target in (("step", delta, stepped), ("reach", pose, solution.q)):
            target, is_blocked = as_array(target), np.zeros(ROWS, bool)
            if case.avoids:
                plain = as_array(getattr(unaware, call)(q, case.as_tensor(command)))
                is_blocked = blocked_rows(case, start, clearance, target, plain)
            check_bounds(case, start, target)
            gains.append(check_ground(case, start, target, goal, is_blocked))
            was_blocked |= is_blocked[HEADING].any()
        check_zero_action(case, start, as_array(stepped))
        check_diagnostics(case, solution, goal)
        if case.avoids:
            check_clearance(case, start, clearance, solution)
        if step == 0:
            check_bad_rows(case, controller, q, pose, solution)
        if step == 0 and backend == "torch":
            check_against_fewer_settings(case, q, pose, solution)
        q, clearance = solution.q, as_array(solution.clearance)
    # An arm that never moved would keep all of the above.
    assert np.median(np.array(gains)[:, GENTLE]) > 0.5
    assert was_blocked or "obstacles" not in case.values or "workspace" in case.values


@pairwise
@pytest.mark.parametrize("forms", list(product(["constant", "PerEnv"], repeat=2)), ids="-".join)
@pytest.mark.parametrize("robot", ["panda", "five joints", "mimic", "two tips"])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_two_features_keep_every_guarantee(load, robot, first, second, forms):
    run_closed_loop(load(robot), "torch", (first, second), forms)


@slow
@pytest.mark.parametrize(
    ("robot", "features"),
    [
        ("panda", ("max_joint_velocity", "limit_margin")),
        ("five joints", ("workspace", "tool_offset")),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_the_fused_kernel_keeps_them_too(load, robot, features):
    run_closed_loop(load(robot), "fused", features, ("PerEnv", "constant"))


def test_a_lead_counts_from_the_measured_hand_within_a_margin(panda):
    reference, q = Reference(robots.PANDA_URDF, panda), robots.PANDA_REST[None].clone()
    q[0, 0] = panda.upper[0]
    hand = reference.pose(q)
    controller = Controller(panda, "torch", limit_margin=0.2, max_target_lead=(0.01, math.inf))
    target = controller.reach(q, join_pose(hand))
    assert reference.errors(target, hand)[0].max() < 0.01 + TOLERANCE_M
