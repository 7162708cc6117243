"""Collision avoidance without a simulator, judged by Coal on the robots' real meshes."""

import math
import os
import pickle
from functools import cache

import numpy as np
import pytest
import torch
import trimesh

from benchmarks import ways
from benchmarks.meshes import MeshChecker
from benchmarks.reference import Reference, as_array, landed, split_pose
from ee_control import (
    Box,
    Capsule,
    Chain,
    Controller,
    Cylinder,
    EEControlError,
    Kinematics,
    Mesh,
    PerEnv,
    Plane,
    Sphere,
    solve_ik,
)
from ee_control.robot.collision.model import collision_model
from tests.support import robots
from tests.support.robots import PANDA_REST
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

COMMANDS = int(os.environ.get("EE_CONTROL_TEST_COLLISION_COMMANDS", 200))
MARGIN_M = 0.005
ROBOTS = {
    "panda": ("panda/panda_v2.urdf", "panda_hand_tcp", None),
    "so100": ("so100/so100.urdf", "Fixed_Jaw_tip", None),
    "fetch": ("fetch/fetch.urdf", "gripper_link", "torso_lift_link"),
    "g1": (
        "g1_humanoid/g1_simplified_upper_body.urdf",
        ["left_palm_link", "right_palm_link"],
        "torso_link",
    ),
}
TABLE = {"obstacles": [Plane()], "self_collision": True}
RING = trimesh.creation.annulus(0.3, 0.4, 0.1, sections=8)
DOWN = torch.tensor([0, 0, -0.1, 0, 0, 0])


@cache
def load(name):
    file, tip, base = ROBOTS[name]
    if not (path := robots.maniskill_urdf(file)).exists():
        pytest.skip("this release of ManiSkill does not ship the robot")
    chain = Chain.from_urdf(path, tip, base)
    return chain, MeshChecker(path, chain, collision_model(chain).link_pairs)


def clutter(chain):
    """One obstacle of each kind, among the places where the hands go."""
    hands = Kinematics(chain, "torch").pose(robots.anywhere(chain, 400)).reshape(-1, 7)[:, :3]
    size, (a, b, c, d, e) = float(hands.std(0).mean()), hands[:5].numpy()
    return [
        Plane((0, 0, min(float(hands[:, 2].quantile(0.15)), -0.01)), (0.1, 0, 1)),
        Box(a, size * np.array([0.6, 0.4, 0.01]), (0.8, 0.3, -0.4, 0.2)),
        Sphere(b, 0.3 * size),
        Capsule(c - 0.5 * size, c + 0.5 * size, 0.05 * size),
        Cylinder(d, 0.2 * size, 0.3 * size, (0.5, 0.1, 0.8, 0.3)),
        Mesh(size * RING.vertices, RING.faces, e, (0.7, 0.6, 0.1, 0.2)),
    ]


def deltas(chain, rows):
    each = robots.full_size_deltas(rows * len(chain.tips))
    return each.reshape(rows, -1, 6) if len(chain.tips) > 1 else each


def clearances(controller, chain, q):
    return controller.solve(q, Kinematics(chain, "torch").pose(q)).clearance


def pressed(controller, q, delta, steps):
    for _ in range(steps):
        q = controller.step(q, delta)
    return q


@pytest.mark.parametrize("name", ROBOTS)
def test_no_way_comes_nearer_than_the_margin_or_the_start(name):
    chain, checker = load(name)
    obstacles = clutter(chain)
    controller = Controller(chain, "fused", obstacles=obstacles, self_collision=True)
    q = robots.anywhere(chain, 40 * COMMANDS)
    q = q[clearances(controller, chain, q) > MARGIN_M][:COMMANDS]
    assert len(q) == COMMANDS
    # Every other start has been pushed against whatever was in its way.
    q[::2] = pressed(controller, q[::2], deltas(chain, len(q[::2])), 8)
    delta = deltas(chain, COMMANDS)
    targets, plain = controller.step(q, delta), Controller(chain, "torch").step(q, delta)

    assert ways.intrusions(checker, q, targets, obstacles, MARGIN_M)[0].max() < ways.ROUNDING_M
    of_plain = ways.intrusions(checker, q[:100], plain[:100], obstacles, MARGIN_M)[0]
    assert (of_plain > 0.005).sum() >= 3
    assert ((targets - q).abs().amax(1) > 1e-3).float().mean() > 0.97
    lower, upper = robots.limits(chain)
    assert ((lower <= targets) & (targets <= upper)).all()


@slow
def test_hundreds_of_exploring_steps_stay_clear_and_keep_moving(panda):
    controller, q = Controller(panda, "fused", **TABLE), robots.near_rest(64)
    path = [q]
    for step in range(300):
        delta = robots.full_size_deltas(64) + 0.5 * DOWN * (step % 100 < 50)
        path.append(torch.lerp(path[-1], controller.step(path[-1], delta), 0.4))
    path = torch.stack(path)
    least = [load("panda")[1].distances(q, [Plane()]).min() for q in path[::10].flatten(0, 1)]
    assert MARGIN_M - 300 * 4e-6 < min(least) < 2 * MARGIN_M
    assert (path[-10:].diff(dim=0).abs().amax((0, 2)) > 0.01).all()


def test_the_backends_agree(panda, device):
    settings = {"obstacles": clutter(panda), "self_collision": True}
    q, delta = robots.anywhere(panda, 300), 0.5 * robots.full_size_deltas(300)
    fused, reference, plain = (
        Controller(panda, backend, device, **own).step(q.to(device), delta.to(device)).cpu()
        for backend, own in (("fused", settings), ("torch", settings), ("torch", {}))
    )
    assert ((reference - plain).abs().amax(1) > 0.01).sum() > 30
    assert ((fused - reference).abs().amax(1) < 2e-3).float().mean() > 0.95


@slow
def test_a_row_gets_the_same_bits_in_any_batch(panda):
    controller = Controller(panda, "fused", **TABLE)
    q, delta = robots.anywhere(panda, 600), robots.full_size_deltas(600)
    alone = torch.stack([controller.step(*row) for row in zip(q, delta)])
    assert torch.equal(controller.step(q, delta), alone)


def test_far_from_everything_the_answer_is_the_plain_one(panda, backend):
    q, delta = robots.near_rest(200), robots.full_size_deltas(200)
    controller, plain = Controller(panda, backend, **TABLE), Controller(panda, backend)
    assert torch.allclose(controller.step(q, delta), plain.step(q, delta), rtol=0, atol=1e-5)
    anywhere = robots.anywhere(panda, 200)
    assert torch.equal(controller.step(anywhere, torch.zeros(6)), anywhere)
    assert plain.solve(q, Kinematics(panda).pose(q)).clearance is None


def test_the_clearance_is_never_more_than_that_of_the_meshes(panda, backend):
    obstacles, q = clutter(panda), robots.anywhere(panda, 300)
    controller = Controller(panda, backend, obstacles=obstacles, self_collision=True)
    ours = as_array(clearances(controller, panda, q))
    real = np.array([load("panda")[1].distances(row, obstacles).min() for row in q])
    slack = (real - ours)[real > 0]
    assert slack.min() > -ways.ROUNDING_M and slack.max() < 0.003


def test_a_thin_wall_is_not_tunnelled(panda, backend):
    """The command would put the whole hand beyond it."""
    wall = Box((0.6, 0.2, 0.2), (0.2, 0.0, 0.3))
    kinematics, across = Kinematics(panda, "torch"), torch.tensor([0, 0.4, 0, 0, 0, 0])
    q = robots.near_rest(32)
    assert (kinematics.pose(Controller(panda, backend).step(q, across))[:, 1] > 0.32).all()
    targets = Controller(panda, backend, obstacles=[wall]).step(q, across)
    assert (kinematics.pose(targets)[:, 1] < 0.2).all()
    assert ways.intrusions(load("panda")[1], q, targets, [wall], MARGIN_M)[0].max() < 0


def test_a_start_in_collision_can_leave_and_cannot_go_deeper(panda, backend):
    q = pressed(Controller(panda, backend), robots.near_rest(32), 0.7 * DOWN, 3)
    controller, heights = Controller(panda, backend, **TABLE), Kinematics(panda, "torch").pose
    assert (heights(q)[:, 2] < -0.005).all()
    assert (heights(controller.step(q, DOWN))[:, 2] > heights(q)[:, 2] - 1e-3).all()
    assert torch.allclose(
        heights(controller.step(q, -DOWN))[:, 2], heights(q)[:, 2] + 0.1, atol=1e-3
    )


@pytest.mark.parametrize("size_m", [0.005, 0.03, 0.1])
def test_the_hand_slides_along_the_table(panda, backend, size_m):
    controller, poses = Controller(panda, backend, **TABLE), Kinematics(panda, "torch").pose
    q, heading = pressed(controller, robots.near_rest(64), DOWN, 4), math.tau * torch.rand(64)
    assert (poses(q)[:, 2] < 0.02).all()
    along = torch.stack([heading.cos(), heading.sin()], dim=1)
    delta = size_m * torch.cat([along, -torch.ones(64, 1), torch.zeros(64, 3)], dim=1)
    moved = (poses(controller.step(q, delta)) - poses(q))[:, :2]
    assert ((moved * along).sum(1) > 0.95 * size_m).all()


def test_the_elbow_moves_aside_and_the_hand_stays_on_its_goal(panda, backend):
    ball, sideways = Sphere((0.16, 0.2, 0.6), 0.05), torch.tensor([0, 0.02, 0, 0, 0, 0])
    checker, reference = load("panda")[1], Reference(robots.PANDA_URDF, panda)
    controller, q = Controller(panda, backend, obstacles=[ball]), PANDA_REST[None]
    goal = reference.goal(q, 15 * sideways[None])
    assert (
        checker.distances(pressed(Controller(panda, backend), q, sideways, 15)[0], [ball]).min() < 0
    )
    for _ in range(15):
        q = controller.step(q, sideways)
        assert checker.distances(q[0], [ball]).min() > MARGIN_M - ways.ROUNDING_M
    metres, radians = reference.errors(q, goal)
    assert metres < 2e-3 and radians < 0.01


@slow
def test_a_tool_that_is_described_counts(panda):
    rod = Capsule((0, 0, 0), (0, 0, 0.1), 0.01)
    controller = Controller(panda, "fused", obstacles=[Plane()], tool_shapes=[rod])
    height = Kinematics(panda).pose(pressed(controller, PANDA_REST, DOWN, 5))[2]
    assert 0.11 + MARGIN_M - 1e-4 < height < 0.12


def test_each_environment_has_its_own_moving_obstacle(panda, backend, device):
    floors, margins = torch.zeros(4, 3, device=device), torch.full((4,), 0.005, device=device)
    settings = {"obstacles": [Plane(PerEnv(floors))], "collision_margin": PerEnv(margins)}
    controller, q = Controller(panda, backend, device, **settings), PANDA_REST.to(device)
    poses = Kinematics(panda, "torch", device).pose
    floors[:, 2] = torch.tensor([0.0, 0.05, 0.05, math.nan])
    margins[2] = 0.03
    heights = poses(pressed(controller, q, DOWN.to(device), 4))[:, 2].cpu()
    assert torch.allclose(heights[1:3] - heights[0], torch.tensor([0.05, 0.075]), atol=2e-3)
    solution = controller.solve(q, poses(q))
    assert solution.invalid.tolist() == [False, False, False, True]
    assert solution.clearance.isnan().tolist() == solution.invalid.tolist()


@pytest.mark.parametrize("gradient", ["exact", "implicit"])
def test_gradients_of_blocked_steps_match_finite_differences(panda, backend, gradient):
    floors = torch.zeros(16, 3, dtype=torch.float64)
    settings = {"obstacles": [Plane(PerEnv(floors))], "gradient": gradient}
    controller = Controller(panda, backend, dtype=torch.float64, **settings)
    poses = Kinematics(panda, "torch", dtype=torch.float64).pose
    q = robots.near_rest(16).double()
    q = pressed(controller, q, DOWN.double() + 0.3 * robots.full_size_deltas(16), 2)
    q = controller.step(q, -0.1 * DOWN.double())
    goal = poses(q) + torch.tensor([0.02, 0.01, -0.03, 0, 0, 0, 0])
    weights = torch.randn(3, dtype=torch.float64)

    def loss():
        solution = controller.solve(q, goal)
        return poses(solution.q)[:, :3] @ weights + solution.clearance

    assert (controller.solve(q, goal).position_error > 0.005).all()
    inputs = [x.requires_grad_() for x in (q, goal, floors)]
    for x, analytic in zip(inputs, torch.autograd.grad(loss().sum(), inputs)):
        with torch.no_grad():
            direction, sides = torch.randn_like(x), []
            for change in (1e-7, -2e-7, 1e-7):
                x += change * direction
                sides.append(loss())
        numeric = (sides[0] - sides[1]) / 2e-7
        error = ((analytic * direction).sum(1) - numeric).abs()
        assert (error < (1e-4 if gradient == "exact" else 0.05)).float().mean() > 0.9


@slow
def test_solve_ik_finds_a_clear_answer_where_there_is_one(panda):
    obstacles, checker = [Plane(), Box((0.5, 0, 0.3), (0.1, 0.3, 0.02))], load("panda")[1]
    q = robots.anywhere(panda, 3 * COMMANDS)
    gaps_m = torch.tensor([checker.distances(row, obstacles).min() for row in q])
    q, gaps_m = (x[gaps_m > MARGIN_M][:COMMANDS] for x in (q, gaps_m))
    poses = Kinematics(panda, "torch").pose(q)
    found = solve_ik(panda, poses, obstacles=obstacles, self_collision=True)
    answers = found.q[found.converged]
    assert len(q) == COMMANDS and found.converged[gaps_m > 0.03].float().mean() >= 0.99
    if COMMANDS >= 10_000:  # Fewer cannot tell whether the poses in tight spots stay under 1%.
        assert len(answers) >= 0.99 * COMMANDS
    assert min(checker.distances(row, obstacles).min() for row in answers) > MARGIN_M - 2e-5
    goals = split_pose(poses[found.converged])
    assert landed(*Reference(robots.PANDA_URDF, panda).errors(answers, goals)).all()
    in_the_box = torch.tensor([0.5, 0, 0.3, 0, 1, 0, 0])
    assert not solve_ik(panda, in_the_box, obstacles=obstacles, self_collision=True).converged


def test_a_controller_and_its_solution_can_be_pickled(panda):
    controller = Controller(panda, "torch", **TABLE)
    low = torch.tensor([0.6, 0, -0.05, 0, 1, 0, 0])
    twin, solution = pickle.loads(pickle.dumps((controller, controller.solve(PANDA_REST, low))))
    assert torch.equal(twin.solve(PANDA_REST, low).clearance, solution.clearance)
    assert solution.clearance >= MARGIN_M


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (lambda: {"obstacles": Plane()}, "a list of Plane, Box"),
        (lambda: {"obstacles": "static"}, "Only in ManiSkill"),
        (lambda: {"obstacles": [Box((0, 0, 0), (1, -1, 1))]}, "Box's half_size"),
        (lambda: {"obstacles": [Plane(normal=(0, 0, 0))]}, "Plane's normal"),
        (lambda: {"obstacles": [Sphere((0, math.nan, 0), 1)]}, "Sphere's position"),
        (lambda: {"obstacles": [Sphere(PerEnv(torch.zeros(4, 2)), 1)]}, r"\(num_envs, 3\)"),
        (lambda: {"obstacles": [Cylinder((0, 0, 0), 1, -1)]}, "Cylinder's half_length"),
        (lambda: {"obstacles": [Mesh([[0, 0, math.inf]])]}, "Mesh's vertices"),
        (lambda: {"obstacles": [Mesh(np.eye(3), [[0, 1, 3]])]}, "faces .* from 0 to 2"),
        (lambda: {"obstacles": [Mesh(np.eye(3), np.zeros((400_001, 3)))]}, "limit of 400,000"),
        (lambda: {"obstacles": [Plane()] * 4097}, "limit of 4,096"),
        (lambda: {**TABLE, "allowed_collisions": ["ab"]}, "a list of pairs of names"),
        (lambda: {**TABLE, "allowed_collisions": [("panda_hnd", "tool")]}, "mean 'panda_hand'"),
        (lambda: {"self_collision": True, "collision_margin": -1}, "collision_margin"),
        (lambda: {"self_collision": True, "collision_margin": 0.2}, "at most 0.05"),
        (lambda: {"self_collision": True, "preset": "maniskill_gpu"}, "self_collision"),
        (lambda: {"self_collision": True, "tool_shapes": [Plane()]}, "tool_shapes"),
    ],
)
def test_a_bad_setting_is_named(panda, settings, words):
    with pytest.raises(EEControlError, match=words):
        Controller(panda, "torch", **settings())
