"""The default preset's promises, measured by Pinocchio."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize

from benchmarks.reference import Reference, as_array, join_pose, landed
from ee_control import Chain, Controller, Kinematics
from tests.support import robots
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

ROWS = 3000


@pytest.fixture(scope="module")
def reference(panda):
    return Reference(robots.PANDA_URDF, panda)


@pytest.fixture
def step(panda, backend, device):
    controller = Controller(panda, backend, device)
    return lambda q, delta: controller.step(q.to(device), delta.to(device)).cpu()


def distance(position_error, rotation_error):
    return position_error + 0.3 * rotation_error


def partly_outside(chain, rows):
    """Each joint is outside its limits in about a sixth of the rows."""
    lower, upper = robots.limits(chain)
    return lower + (upper - lower) * (1.2 * torch.rand(rows, 7) - 0.1)


@pytest.mark.parametrize("spread", [0.02, 0.1])
def test_full_size_actions_land_around_the_rest_pose(step, reference, spread):
    q, delta = robots.near_rest(ROWS, spread), robots.full_size_deltas(ROWS)
    assert landed(*reference.errors(step(q, delta), reference.goal(q, delta))).mean() >= 0.995


@pytest.mark.parametrize("move_rad", [0.001, 0.02, 0.1])
@pytest.mark.parametrize("starts", [robots.anywhere, partly_outside])
def test_small_reachable_moves_land_anywhere(step, reference, panda, starts, move_rad):
    q = starts(panda, ROWS).clamp(*robots.limits(panda))
    other = (q + move_rad * torch.randn(ROWS, 7)).clamp(*robots.limits(panda))
    targets = step(q, reference.delta(q, other))
    assert landed(*reference.errors(targets, reference.pose(other))).mean() >= 0.995


@pytest.mark.parametrize("size", [0.1, 1, 10, 100])
def test_targets_stay_in_bounds_and_never_lose_ground(step, reference, panda, size):
    q, delta = partly_outside(panda, ROWS), size * robots.full_size_deltas(ROWS)
    start, targets = q.clamp(*robots.limits(panda)), step(q, delta)
    assert torch.equal(targets, targets.clamp(*robots.limits(panda)))
    assert (targets - start).abs().max() <= 1 + 1e-6
    goal = reference.goal(start, delta)
    before, after = (distance(*reference.errors(x, goal)) for x in (start, targets))
    assert (after <= before + 1e-6).all()
    assert (after < before).mean() > 0.99  # In the rest, any gain would move the other part.


def test_with_a_rotation_weight_nearly_every_row_gains(reference, panda):
    q, delta = partly_outside(panda, ROWS), robots.full_size_deltas(ROWS)
    start = q.clamp(*robots.limits(panda))
    goal, targets = (
        reference.goal(start, delta),
        Controller(panda, rotation_weight=0.3).step(q, delta),
    )
    before, after = (distance(*reference.errors(x, goal)) for x in (start, targets))
    assert (after < before).mean() > 0.995


def test_a_zero_action_returns_q_clamped(step, panda):
    q = partly_outside(panda, ROWS)
    assert torch.equal(step(q, torch.zeros(ROWS, 6)), q.clamp(*robots.limits(panda)))


@pytest.mark.parametrize("metres", [5e-5, 5e-6])
def test_tiny_commands_are_carried_out(step, reference, metres):
    q, delta = robots.near_rest(100), torch.tensor([metres, 0, 0, 0, 0, 0]).repeat(100, 1)
    assert reference.errors(step(q, delta), reference.goal(q, delta))[0].max() < 0.1 * metres


def test_the_step_bound_is_a_setting(panda, backend):
    q, delta = robots.near_rest(200), 5 * robots.full_size_deltas(200)
    bounded = Controller(panda, backend, max_joint_step=0.05).step(q, delta)
    assert (bounded - q).abs().max() == pytest.approx(0.05, abs=1e-6)
    assert (Controller(panda, backend, max_joint_step=math.inf).step(q, delta) - q).abs().max() > 1


def test_an_unreachable_goal_settles_at_the_nearest_pose(panda, backend, reference):
    positions = np.array([[1.2, 0, 0.3], [0.8, 0.8, 0.6], [0.6, -0.9, 0.1], [3, 1, 1]])
    q = robots.PANDA_REST.repeat(4, 1)
    goal = (positions, reference.pose(q)[1])
    controller = Controller(panda, backend)
    for _ in range(30):
        last, q = q, controller.reach(q, join_pose(goal))
    assert reference.errors(q, reference.pose(last))[0].max() < 1e-4
    position_error, rotation_error = reference.errors(q, goal)
    assert rotation_error.max() < np.radians(0.1)

    # An independent optimiser, started from our answer, finds hardly anything nearer.
    for row, ours in enumerate(as_array(q)):

        def turn(x, row=row):
            return (reference.pose(x[None])[1] * goal[1][row].inv()).as_rotvec()[0]

        best = minimize(
            lambda x, row=row: np.linalg.norm(reference.pose(x[None])[0] - positions[row]),
            ours,
            method="SLSQP",
            bounds=list(zip(panda.lower, panda.upper)),
            constraints={"type": "eq", "fun": turn},
        )
        assert best.success
        assert position_error[row] - best.fun < 5e-3


@slow
@pytest.mark.parametrize("elbow", [-0.467, -0.0698], ids=["straight", "bent the wrong way"])
@pytest.mark.parametrize("settings", [{}, {"max_joint_velocity": True, "control_period": 0.05}])
def test_an_outstretched_arm_comes_back(panda, backend, reference, elbow, settings):
    controller, q = Controller(panda, backend), robots.near_rest(20, 0.1)
    outward = torch.tensor([0.1, 0, 0, 0, 0, 0])
    for _ in range(100):
        q = controller.step(q, outward)
    q[:, 3] = elbow
    controller, start = Controller(panda, backend, **settings), reference.pose(q)
    goal = join_pose(reference.goal(q, -outward.expand(20, 6)))
    for _ in range(30):
        q = controller.reach(q, goal)
    assert (start[0] - reference.pose(q)[0])[:, 0].min() > 0.099


def test_at_the_edge_of_its_reach_the_arm_does_not_swing_for_next_to_nothing(panda):
    controller, hand, q = Controller(panda), Kinematics(panda), robots.anywhere(panda, 8000)
    outward, swings = torch.randn(8000, 3), 0
    for step in range(55):
        goal = hand.pose(q)
        wobble = 0.3 * torch.randn(8000, 3) * (step >= 25)
        goal[:, :3] += 0.1 * normalize(normalize(outward, dim=1) + wobble, dim=1)
        solution = controller.solve(q, goal)
        gain_m = 0.1 - distance(solution.position_error, solution.rotation_error)
        move_rad, q = (solution.q - q).norm(dim=1), solution.q
        swings += int(((move_rad > 0.2) & (gain_m < 0.002 * move_rad**2)).sum()) * (step >= 25)
    assert swings < 4  # Of 240,000 steps. The cost of motion keeps it so low.


def test_coming_back_leaves_a_joint_alone_that_does_not_move_the_tip(panda, backend):
    position_only = Controller(panda, backend, axis_weights=(1, 1, 1, 0, 0, 0))
    q, outward = robots.PANDA_REST, torch.tensor([0.1, 0, 0, 0, 0, 0])
    for delta in [outward] * 40 + [-outward] * 5:
        q = position_only.step(q, delta)
    assert q[3] < -1
    assert q[6] == robots.PANDA_REST[6]


def test_a_tight_step_bound_does_not_stall_the_hand(panda, backend, reference):
    q = torch.tensor([[0.071, 0.985, -0.105, -1.035, 0.137, 2.03, 0.73]])
    targets = Controller(panda, backend, max_joint_step=0.1).step(
        q, torch.tensor([-0.1, 0, 0, 0, 0, 0])
    )
    assert (reference.pose(q)[0] - reference.pose(targets)[0])[0, 0] > 0.008


def test_a_half_turn_is_not_mistaken_for_no_turn(panda, backend, reference):
    q = robots.PANDA_REST[None]
    position, rotation = reference.pose(q)
    goal = (position, Rotation.from_rotvec([0, 0, np.pi]) * rotation)
    targets = Controller(panda, backend).reach(q, join_pose(goal))
    assert reference.errors(targets, goal)[1] < np.pi - 0.9


def test_float64_converges_to_its_own_precision(panda, backend, reference):
    q, delta = robots.near_rest(200).double(), robots.full_size_deltas(200).double()
    targets = Controller(panda, backend, dtype=torch.float64).step(q, delta)
    assert np.max(reference.errors(targets, reference.goal(q, delta))) < 1e-10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_with_five_joints_position_comes_first(backend, dtype):
    path = robots.example_urdf("so_arm_description/urdf/so101.urdf")
    chain = Chain.from_urdf(path, "gripper_frame_link")
    reference = Reference(path, chain)
    q = 0.5 * robots.anywhere(chain, 500, dtype)
    delta = reference.delta(q, q + 0.05 * torch.randn_like(q))
    delta[:, 3:] = 0
    targets = Controller(chain, backend, dtype=dtype).step(q, delta)
    assert (reference.errors(targets, reference.goal(q, delta))[0] < 1e-3).mean() > 0.95


@pytest.mark.parametrize("seed", range(3))
def test_random_trees_with_mimic_and_prismatic_joints(tmp_path, backend, seed):
    path = tmp_path / "tree.urdf"
    path.write_text(robots.random_tree_urdf(seed, links=11))
    chain = Chain.from_urdf(path, tip="l10", base="l9")
    reference, q = Reference(path, chain), robots.anywhere(chain, 400)
    other = (q + 0.02 * torch.randn_like(q)).clamp(*robots.limits(chain))
    targets = Controller(chain, backend, rotation_weight=0.3).step(q, reference.delta(q, other))
    assert landed(*reference.errors(targets, reference.pose(other))).mean() >= 0.99
