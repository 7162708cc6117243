"""The default solver's rules, by their effects. scripts/break_solver.py checks that they bite.

A bound on a count lies between what the solver gives and what it gives without the rule.
"""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from benchmarks.reference import Reference, as_array, landed
from ee_control import Chain, Controller, Kinematics
from ee_control.backends import numpy_arrays, torch_arrays
from ee_control.backends.torch_arrays import arrays_on
from ee_control.control.solver import levenberg_marquardt
from ee_control.program.arrays import map_arrays
from tests.support import robots


def distance(solution):
    return solution.position_error + 0.3 * solution.rotation_error


@pytest.fixture
def iterations(monkeypatch):
    """The state before and after each iteration of the torch backend, finished rows included."""
    for module in (numpy_arrays, torch_arrays):
        monkeypatch.setattr(module, "_FEW_ROWS", math.inf)
    seen, real = [], levenberg_marquardt._Solver._iteration

    def noted(solver, at, fixed):
        after = real(solver, at, fixed)
        seen.append(map_arrays(torch.as_tensor, (at, after)))
        return after

    monkeypatch.setattr(levenberg_marquardt._Solver, "_iteration", noted)
    return seen


@pytest.fixture(scope="module")
def outstretched(panda):
    """Joints that have been pushed out of reach for 100 steps, and the way that they were."""
    torch.manual_seed(0)
    q, controller = robots.near_rest(4000, 0.1), Controller(panda)
    way = normalize(torch.randn(4000, 3) + torch.tensor([1.0, 0, 0]), dim=1)
    for _ in range(100):
        q = controller.step(q, torch.cat([0.1 * way, 0 * way], dim=1))
    return q, way


def called_back(panda, outstretched, metres, **settings):
    """The share of the rows that do not come half way, and how far each one's joints move."""
    q, way = outstretched
    goal = Kinematics(panda).pose(q)
    goal[:, :3] -= metres * way
    solution = Controller(panda, **settings).solve(q, goal)
    return (distance(solution) > metres / 2).float().mean(), (solution.q - q).norm(dim=1)


def test_the_iterations_are_those_of_the_manuals_equation(panda):
    reference, weight, weights = Reference(robots.PANDA_URDF, panda), 0.2, np.arange(1.0, 8)
    start = robots.near_rest(40, 0.3).double()
    delta = 4 * robots.full_size_deltas(40).double()
    free = {**vars(panda), "lower": (-math.inf,) * 7, "upper": (math.inf,) * 7}
    settings = {"rotation_weight": weight, "joint_weights": weights, "max_joint_step": math.inf}
    ours = Controller(Chain(**free), "torch", dtype=start.dtype, max_iterations=4, **settings)
    goal = reference.goal(start, delta)

    def error_at(q):
        position, rotation = reference.pose(q)
        parts = np.stack([goal[0] - position, (goal[1] * rotation.inv()).as_rotvec()], axis=1)
        return parts.reshape(-1, 6, 1), np.linalg.norm(parts, axis=2) * [1, weight]

    q, scale, rejected = as_array(start), np.full((40, 1), 0.2), 0
    for _ in range(4):
        (error, lengths), jacobian = error_at(q), reference.jacobian(q)
        before = lengths.sum(1, keepdims=True)
        damping = scale * np.minimum(before, 0.3) * lengths / [1, weight**2] + [1e-6, 1e-6 / 0.09]
        mobile = (jacobian / weights).transpose(0, 2, 1)
        system = jacobian @ mobile + np.eye(6) * damping.repeat(3, axis=1)[:, None]
        tried = q + (mobile @ np.linalg.solve(system, error))[..., 0]
        gains = error_at(tried)[1].sum(1, keepdims=True) < before
        after_loss = np.maximum(8 * scale, 0.33 * weight / np.minimum(before, 0.3))
        q, scale = np.where(gains, tried, q), np.where(gains, 0.5 * scale, after_loss)
        rejected += (~gains).sum()
    assert rejected > 0
    assert np.abs(as_array(ours.step(start, delta)) - q).max() < 1e-8


@pytest.mark.parametrize(("move_rad", "most"), [(0.001, 10), (0.1, 70)])
def test_moves_from_the_limits_land(panda, move_rad, most):
    lower, upper = robots.limits(panda)
    q = (lower + (upper - lower) * (1.6 * torch.rand(20_000, 7) - 0.3)).clamp(lower, upper)
    goal = Kinematics(panda).pose((q + move_rad * torch.randn_like(q)).clamp(lower, upper))
    assert (distance(Controller(panda).solve(q, goal)) > 1e-4).sum() < most


def test_a_row_stops_at_the_tolerance(panda):
    q = robots.near_rest(200)
    solution = Controller(panda, tolerance=0.01).solve(q, Kinematics(panda).pose(q + 0.05))
    assert solution.converged.all() and distance(solution).median() > 1e-4


def test_a_row_out_of_reach_stops_when_nothing_is_left_to_gain(panda, iterations):
    controller, q = Controller(panda, "torch", max_iterations=1000), robots.near_rest(8)
    iterations.clear()
    assert not controller.solve(q, torch.tensor([2.0, 0, 0.3, 0, 1, 0, 0])).converged.any()
    assert len(iterations) < 500


def test_a_row_that_is_short_of_its_goal_goes_on_after_its_active_set_changes(panda, iterations):
    controller = Controller(panda, "torch", max_iterations=60)
    iterations.clear()
    controller.reach(robots.anywhere(panda, 120), torch.tensor([2.0, 0, 0.3, 0, 1, 0, 0]))
    for before, after in iterations:
        changed = (before.active_set != after.active_set).any(0) & before.active
        changed &= ~after.gives_way.any(0) & (before.restart == 0)
        assert after.active[changed].all()


def test_a_zero_action_has_a_small_actions_gradient_even_on_a_limit(panda):
    q, hand = robots.near_rest(50).double(), Kinematics(panda, "torch", dtype=torch.float64)
    q[25:, 0] = panda.upper[0]
    controller, sideways = Controller(panda, "torch", dtype=q.dtype), torch.zeros(50, 6).double()
    sideways[25:, 1] = -1e-13  # That is into the limit, and well within the tolerance.
    reached = hand.pose(controller.step(q, sideways.requires_grad_()))
    gradient = torch.autograd.grad(reached[:, 1].sum(), sideways)[0]
    assert torch.allclose(gradient[:, 1], torch.ones(50).double(), atol=0.01)


def test_a_command_within_the_rounding_keeps_its_gradient(panda):
    delta = (1e-7 * torch.randn(500, 6)).requires_grad_()
    targets = Controller(panda, "torch").step(robots.near_rest(500, 0.1), delta)
    assert torch.autograd.grad(targets.sum(), delta)[0].any(dim=1).all()


def test_a_null_space_move_that_the_search_cannot_make_up_for_is_dropped(panda):
    controller = Controller(panda, "torch", rest_posture=robots.PANDA_REST, max_iterations=1)
    q = robots.anywhere(panda, 500)
    assert distance(controller.solve(q, Kinematics(panda).pose(q))).max() < 1.1e-5


def test_rows_that_a_gpu_keeps_in_the_loop_get_finite_gradients(panda, monkeypatch):
    monkeypatch.setattr(arrays_on(torch.device("cpu"), torch.float32), "_on_cpu", False)
    delta = robots.full_size_deltas(2).requires_grad_()
    targets = Controller(panda, "torch", max_iterations=60).step(robots.near_rest(2), delta)
    assert torch.autograd.grad(targets.sum(), delta)[0].isfinite().all()


@pytest.mark.parametrize(
    ("metres", "settings", "most"),
    [(3e-4, {}, 0.006), (0.01, {}, 0.009), (0.01, {"max_iterations": 5}, 0.22)],
)
def test_outstretched_arms_come_back_in_one_call(panda, outstretched, metres, settings, most):
    assert called_back(panda, outstretched, metres, **settings)[0] < most


def test_a_row_within_a_tenth_of_a_millimetre_does_not_restart(panda, outstretched, iterations):
    for metres, restarts in [(8e-5, False), (3e-4, True)]:
        controller, (q, way) = Controller(panda, "torch"), (x[:120] for x in outstretched)
        iterations.clear()
        controller.step(q, torch.cat([metres * way, 0 * way], dim=1))
        assert bool(iterations[-1][1].restart.any()) == restarts


def test_a_pushed_arm_stays_put(panda, outstretched):
    q, way = outstretched
    moved = Controller(panda).step(q, torch.cat([0.1 * way, 0 * way], dim=1)) - q
    assert (moved.abs().amax(1) > 0.3).float().mean() < 0.005


def test_a_restart_is_bounded_starts_afresh_and_spares_heavy_joints(
    panda, outstretched, iterations
):
    q, way = (x[:100] for x in outstretched)
    controller = Controller(panda, "torch", joint_weights={"panda_joint2": 10}, max_joint_step=9)
    iterations.clear()
    controller.step(q, torch.cat([3 * way, 0 * way], dim=1))
    offsets = []
    for before, after in iterations[1:]:
        restarting = (before.restart == before.iterations).expand(100)
        offsets.append((after.q - before.q)[:, restarting].abs())
        assert (before.damping_scale.expand(100)[restarting] == 0.2).all()
    largest = torch.cat(offsets, dim=1).amax(dim=1)
    assert 0.4 < largest.max() < 0.8001 and largest[1] < 0.0801


def test_an_elbow_that_is_straight_in_the_middle_of_its_range_bends(tmp_path):
    joint = '<joint name="j{0}" type="{1}"><parent link="l{0}"/><child link="l{2}"/>{3}</joint>'
    turning = '<origin xyz="0.4 0 0"/><axis xyz="0 0 1"/><limit lower="-2" upper="2"/>'
    parts = [f'<link name="l{i}"/>' for i in range(4)]
    parts += [joint.format(i, "revolute" if i < 2 else "fixed", i + 1, turning) for i in range(3)]
    (tmp_path / "arm.urdf").write_text(f'<robot name="arm">{"".join(parts)}</robot>')
    chain = Chain.from_urdf(tmp_path / "arm.urdf", "l3")
    controller = Controller(chain, "torch", axis_weights=(1, 1, 1, 0, 0, 0))
    assert controller.solve(torch.zeros(2), torch.tensor([1.15, 0, 0, 1, 0, 0, 0])).converged


def test_a_turn_that_can_land_does_so_however_near_it_goes_to_a_limit(panda):
    start, (lower, upper) = robots.anywhere(panda, 4000), robots.limits(panda)
    turned = start.clone()
    turned[:, 6] = (start[:, 6] + 0.3 * start[:, 6].sign()).clamp(lower[6], upper[6])
    solution = Controller(panda).solve(start, Kinematics(panda).pose(turned))
    assert (~landed(solution.position_error, solution.rotation_error)).sum() < 20


def test_exploring_rows_decide_quickly(panda, iterations):
    """Goals out of reach are a fifth of these, and a GPU's warp waits for its slowest row."""
    fused, counted, q = Controller(panda), Controller(panda, "torch"), robots.near_rest(256)
    slowest = []
    for step in range(50):
        delta = robots.full_size_deltas(256) * 1.3
        if step >= 40:
            iterations.clear()
            counted.step(q, delta)
            each = sum(before.active.expand(256).int() for before, _ in iterations)
            slowest.append(each.view(-1, 32).amax(1).float().mean())
        q = q + 0.4 * (fused.step(q, delta) - q)
    assert sum(slowest) / 10 < 9.5


def test_an_arm_with_several_joints_on_the_step_bound_still_sets_off_for_a_far_goal(panda):
    q = torch.tensor(
        [
            [0.2089, -0.6098, 0.6026, -0.5815, 1.3995, 0.3354, 2.8973],
            [2.8973, 1.7628, -0.4529, -1.0151, 0.9561, 2.5878, 2.8973],
            [-2.3120, 0.3135, -1.1996, -0.5056, 0.4752, 0.6792, -2.3282],
        ]
    )
    hand = Kinematics(panda)
    home, start = hand.pose(robots.PANDA_REST), hand.pose(q)
    solution = Controller(panda).solve(q, home)
    assert ((start - home)[:, :3].norm(dim=1) - solution.position_error).min() > 0.1
    assert solution.rotation_error.max() < 0.1
