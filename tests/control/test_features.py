"""Each control setting, measured by Pinocchio."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.reference import Reference, as_array, errors, join_pose, landed
from ee_control import Chain, Controller, EEControlError, Kinematics
from ee_control.backends.fused.source import row_function
from tests.support import programs, robots
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

TOOL = (0.02, -0.03, 0.15, 0.8, 0.2, -0.4, 0.4)
REST = robots.PANDA_REST.tolist()
EVERYTHING = {
    "axis_weights": (1, 2, 1, 0.5, 1, 0),
    "joint_weights": (3, 1, 2, 1, 1, 1, 1),
    "tool_offset": TOOL,
    "max_joint_velocity": True,
    "control_period": 0.1,
    "limit_margin": 0.05,
    "workspace": ((0, -1, 0.1), (0.62, 1, 1)),
    "rest_posture": REST,
}


@pytest.fixture(scope="module")
def reference(panda):
    return Reference(robots.PANDA_URDF, panda)


def commands(rows=200):
    return robots.near_rest(rows, 0.1), robots.full_size_deltas(rows)


def test_freed_axes_are_left_to_the_shortest_joint_move(panda, backend, reference):
    q, delta = commands()
    targets = Controller(panda, backend, axis_weights=(1, 1, 0, 0, 0, 0)).step(q, 0.02 * delta)
    jacobian = reference.jacobian(q)[:, :2]
    shortest = (np.linalg.pinv(jacobian) @ as_array(0.02 * delta[:, :2, None]))[..., 0]
    assert np.abs(as_array(targets - q) - shortest).max() < 5e-5


@pytest.mark.parametrize("yaw", [0.0, 1.5, 3.0])
def test_a_freed_rotation_may_be_any_size(panda, backend, reference, yaw):
    q, delta = commands()
    position, rotation = reference.goal(q, delta)
    goal = (position, Rotation.from_rotvec([0, 0, yaw]) * rotation)
    solution = Controller(panda, backend, axis_weights=(1, 1, 1, 1, 1, 0)).solve(q, join_pose(goal))
    reached = reference.pose(solution.q)
    tilt = np.linalg.norm((goal[1] * reached[1].inv()).as_rotvec()[:, :2], axis=1)
    assert landed(errors(reached, goal)[0], tilt).mean() >= 0.99
    assert np.abs(as_array(solution.rotation_error) - tilt).max() < 1e-5


@slow
def test_a_heavier_axis_is_served_first(panda, backend, reference):
    misses = []
    for weights in ((1, 1, 1, 1, 1, 1), (1, 1, 20, 1, 1, 1)):
        controller, q = Controller(panda, backend, axis_weights=weights), robots.PANDA_REST[None]
        goal = (np.array([[1.2, 0, 0.0]]), reference.pose(q)[1])
        for _ in range(20):
            q = controller.reach(q, join_pose(goal))
        misses.append(abs(reference.pose(q)[0][0, 2]))
    assert misses[1] < 0.05 * misses[0]


def test_joint_weights_give_the_weighted_shortest_move(panda, backend, reference):
    (q, delta), weights = commands(), np.array([9, 1, 1, 4, 1, 1, 1.0])
    by_name = {"panda_joint1": 9, "panda_joint4": 4}
    targets = Controller(panda, backend, joint_weights=by_name).step(q, 0.01 * delta)
    inverse = np.linalg.pinv(reference.jacobian(q) / np.sqrt(weights))
    shortest = (inverse @ as_array(0.01 * delta)[..., None])[..., 0] / np.sqrt(weights)
    assert np.abs(as_array(targets - q) - shortest).max() < 1e-4


@pytest.mark.parametrize("tool", [TOOL[:3], TOOL])
def test_the_tool_is_what_moves(panda, backend, reference, tool):
    turn = Rotation.from_quat([*tool[4:], tool[3]]) if len(tool) == 7 else Rotation.identity()

    def tool_pose(q):
        position, rotation = reference.pose(q)
        return position + rotation.apply(tool[:3]), rotation * turn

    (q, delta), controller = commands(), Controller(panda, backend, tool_offset=tool)
    (position, rotation), move = tool_pose(q), as_array(delta)
    goal = position + move[:, :3], Rotation.from_rotvec(move[:, 3:]) * rotation
    for targets in (controller.step(q, delta), controller.reach(q, join_pose(goal))):
        assert landed(*errors(tool_pose(targets), goal)).mean() >= 0.99


@pytest.mark.parametrize("velocity", [True, 0.5, {"panda_joint2": 0.3}])
def test_velocity_limits_bound_each_joint(panda, backend, velocity):
    speeds = {bool: panda.max_velocity, float: [0.5] * 7, dict: [math.inf, 0.3, *[math.inf] * 5]}
    most = 0.05 * torch.tensor(speeds[type(velocity)])
    controller = Controller(panda, backend, max_joint_velocity=velocity, control_period=0.05)
    q, delta = commands()
    free = Controller(panda, backend).step(q, delta) - q
    slower = (free.abs() / most).amax(1, keepdim=True).clamp(min=1)
    assert (slower > 1).float().mean() > 0.5
    assert torch.allclose(controller.step(q, delta) - q, free / slower, atol=1e-4)
    assert ((controller.step(q, delta) - q).abs() <= most + 1e-6).all()


def test_targets_keep_the_margin(panda, backend):
    lower, upper = robots.limits(panda)
    q = robots.anywhere(panda, 1000)
    pose = Kinematics(panda, "torch").pose(robots.anywhere(panda, 1000))
    solution = Controller(panda, backend, limit_margin=0.1).solve(q, pose)
    room = torch.minimum(solution.q - lower, upper - solution.q).amin(1)
    assert room.min() == pytest.approx(0.1, abs=1e-6)
    assert torch.equal(solution.at_limit, room < 0.1 + 1e-6)


def test_a_joint_leaves_the_margin_within_the_step_bound(panda, backend):
    upper, controller = (
        robots.limits(panda)[1],
        Controller(panda, backend, limit_margin=0.1, max_joint_step=0.03),
    )
    assert torch.allclose(controller.step(upper, torch.zeros(6)), upper - 0.03)


def test_goals_are_confined_to_the_workspace(panda, backend, reference):
    box = np.array([(0.55, -0.05, 0.15), (0.65, math.inf, 0.2)])
    (q, delta), controller = commands(), Controller(panda, backend, workspace=box)
    position, rotation = goal = reference.goal(q, delta)
    confined = (np.clip(position, *box), rotation)
    for targets in (controller.step(q, delta), controller.reach(q, join_pose(goal))):
        assert landed(*reference.errors(targets, confined)).mean() >= 0.99


@slow
def test_a_closed_loop_brings_the_joints_back_to_the_rest_posture(panda, backend, reference):
    angles = np.linspace(0, 10 * math.tau, 401)[1:]
    circle = 0.1 * np.stack([np.cos(angles) - 1, np.sin(angles), np.sin(2 * angles) / 2], axis=1)
    position, rotation = reference.pose([REST])
    drift = []
    for settings in ({"rest_posture": REST}, {}):
        controller, path = Controller(panda, backend, **settings), [robots.PANDA_REST[None]]
        for offset in circle:
            path.append(controller.reach(path[-1], join_pose((position + offset, rotation))))
        assert reference.errors(torch.cat(path[1:]), (position + circle, rotation))[0].max() < 1e-4
        drift.append((path[-1] - path[0]).abs().max())
    assert drift[0] < 0.01
    assert drift[1] > 0.1


def test_the_rest_posture_never_costs_the_hand_ground(panda, backend, reference):
    controller, q = Controller(panda, backend, rest_posture=REST), robots.anywhere(panda, 500)
    moved = controller.step(q, torch.zeros(6))
    assert np.max(reference.errors(moved, reference.pose(q))) < 5e-5
    gain = (q - robots.PANDA_REST).norm(dim=1) - (moved - robots.PANDA_REST).norm(dim=1)
    assert gain.median() > 0.02


def test_a_rest_move_that_is_given_up_does_not_take_the_command_with_it(panda, backend):
    # One iteration cannot undo what the rest move does to the hand.
    step = Controller(panda, backend, dtype=torch.float64, rest_posture=REST, max_iterations=1).step
    q, zero = robots.near_rest(50, 0.2).double(), torch.zeros(50, 6).double().requires_grad_()
    hand = Kinematics(panda, "torch", dtype=torch.float64).pose(step(q, zero))
    (gradient,) = torch.autograd.grad(hand[:, 2].sum(), zero)
    assert torch.allclose(gradient[:, 2], torch.ones(50).double(), atol=1e-2)


@slow
def test_the_rest_posture_freezes_no_row_that_would_move_without_it(panda):
    q, delta = robots.anywhere(panda, 5000), torch.tensor([0, 0, 1e-3, 0, 0, 0])
    plain, resting = (Controller(panda, **x).step(q, delta) for x in ({}, {"rest_posture": REST}))
    assert (plain == q).all(1)[(resting == q).all(1)].all()


def test_the_rest_posture_under_a_velocity_limit_leaves_the_hand_in_place(panda, reference):
    slow = {"max_joint_velocity": True, "control_period": 0.01}
    controller = Controller(panda, "torch", rest_posture=REST, **slow)
    q = start = robots.near_rest(50, 0.4).clamp(*robots.limits(panda))
    for _ in range(40):
        q = controller.step(q, torch.zeros(6))
    assert (q - start).norm(dim=1).median() > 0.1
    assert reference.errors(q, reference.pose(start))[0].max() < 2e-4


def test_the_single_step_takes_rotation_vectors_on_request(panda, backend):
    q, delta = commands()
    euler = Rotation.from_rotvec(as_array(delta[:, 3:])).as_euler("XYZ")
    as_euler = torch.cat([delta[:, :3], torch.tensor(euler).float()], dim=1)
    natural = Controller(panda, backend, preset="maniskill_gpu", rotation_vector_actions=True)
    expected = Controller(panda, backend, preset="maniskill_gpu").step(q, as_euler)
    assert torch.allclose(natural.step(q, delta), expected, atol=1e-5)


def test_all_features_together_are_differentiable(panda, backend, device):
    step = Controller(panda, backend, device, torch.float64, **EVERYTHING).step
    inputs = tuple(x.double().to(device).requires_grad_() for x in commands(4))
    assert torch.autograd.gradcheck(step, inputs, fast_mode=backend == "torch")


@slow
def test_all_features_together_agree_across_backends_and_pickling(panda, device):
    q, delta = (x.double().to(device) for x in commands())
    fused, eager = (Controller(panda, n, device, q.dtype, **EVERYTHING) for n in ("fused", "torch"))
    targets = pickle.loads(pickle.dumps(fused)).step(q, delta)
    assert ((targets - eager.step(q, delta)).abs().amax(1) < 1e-6).float().mean() > 0.98


@pytest.mark.parametrize("name", [name for name in EVERYTHING if name != "control_period"])
def test_a_feature_that_is_off_is_not_in_the_kernel(panda, name):
    def size(**settings):
        program = programs.step(panda, settings={"control_period": 0.1, **settings})
        return row_function(program, torch.float32).count(";")

    assert size() < size(**{name: EVERYTHING[name]})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"axis_weights": (1, 1, 1)}, "axis_weights must be six numbers"),
        ({"axis_weights": (0,) * 6}, "not all 0"),
        ({"axis_weights": [(1,) * 6] * 2}, "has 2 rows.*panda_hand_tcp"),
        ({"joint_weights": (1, 2)}, "has 2 numbers.*panda_joint7"),
        ({"joint_weights": {"joint1": 2}}, "joint_weights.*'joint1'. Did you mean.*'panda_joint1'"),
        ({"joint_weights": 0}, "joint_weights must be a positive number"),
        ({"tool_offset": (0,) * 7}, "tool_offset must be x, y, z"),
        ({"max_joint_velocity": 1.0}, "needs control_period"),
        ({"limit_margin": 1.6}, "1.6 for 'panda_joint4'.*at most 1.5"),
        ({"workspace": ((1, 0, 0), (0, 1, 1))}, "workspace must be a box"),
        ({"rest_posture": [0, [1, 2]]}, "rest_posture must be a finite number"),
        ({"rest_posture": list(torch.ones(7, requires_grad=True))}, "rest_posture must be"),
        ({"tips": "panda_hand"}, "tips must be a list"),
        ({"tips": ["panda_hand"]}, r"tip 'panda_hand'.*'panda_hand_tcp'.*tip=\[...\]"),
        ({"rotation_vector_actions": "yes"}, "must be True or False"),
        ({"hold": True}, "hold is for position modes, torque modes"),
        ({"preset": "maniskill_gpu", "limit_margin": 0.1}, "needs preset='accurate'"),
    ],
)
def test_wrong_settings_are_named(panda, settings, words):
    with pytest.raises(EEControlError, match=words):
        Controller(panda, **settings)


def test_a_robot_that_states_no_velocities_says_so(tmp_path):
    path = tmp_path / "snake.urdf"
    path.write_text(robots.snake_urdf(3).replace('velocity="1"', 'velocity="0"'))
    with pytest.raises(EEControlError, match="needs a URDF that states velocity limits"):
        Controller(Chain.from_urdf(path, "l3"), max_joint_velocity=True, control_period=0.1)
