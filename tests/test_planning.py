"""``plan_motion`` in small scenes, judged by Coal on the real hulls and by Pinocchio."""

import math

import numpy as np
import pytest
import torch

from benchmarks import ways
from benchmarks.reference import Reference, as_array, landed, split_pose
from ee_control import (
    Box,
    Capsule,
    Controller,
    EEControlError,
    Kinematics,
    PerEnv,
    Plane,
    plan_motion,
)
from tests.control import test_collisions_on_any_arm as any_arm
from tests.control.test_collisions import MARGIN_M, clearances, load
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.robots import PANDA_REST
from tests.support.selection import slow

WALL = Box((0.6, 0, 0.2), (0.25, 0.01, 0.2))
SCENE = {"obstacles": [Plane(), WALL], "self_collision": True}
TURN = torch.tensor([0.6, 0, 0, 0, 0, 0, 0])


def across(rows):
    return robots.near_rest(rows) - TURN, robots.near_rest(rows) + TURN


def assert_clear(checker, corners, obstacles, margin_m=MARGIN_M):
    """For ``(K, N)`` corners."""
    corners = as_array(corners)
    assert (
        ways.intrusions(checker, corners[:-1], corners[1:], obstacles, margin_m)[0].max()
        < ways.ROUNDING_M
    )


def test_it_goes_over_a_wall_by_a_short_way(panda, backend):
    starts, goals = across(8 if backend == "fused" else 1)
    plan = plan_motion(panda, starts, goal_q=goals, backend=backend, **SCENE)
    assert plan.found.all() and plan.reason == [None] * len(starts)
    assert torch.equal(plan.waypoints[:, 0], starts) and torch.equal(plan.waypoints[:, -1], goals)
    assert ways.intrusions(load("panda")[1], starts, goals, [WALL], MARGIN_M)[1].max() < 0
    for way in plan.waypoints:
        assert_clear(load("panda")[1], way, SCENE["obstacles"])
    assert plan.waypoints.diff(dim=1).norm(dim=2).sum(1).mean() < 3.2
    assert torch.equal(plan.waypoints, plan.waypoints.clamp(*robots.limits(panda)))


@always_on_cuda
def test_it_runs_on_the_device_of_its_joints(panda, device):
    starts, goals = (x.to(device) for x in across(2))
    plan = plan_motion(
        panda, starts, goal_pose=Kinematics(panda, "torch", device).pose(goals), **SCENE
    )
    assert plan.found.all() and plan.timed(0.05, 2, 5).q.device == starts.device
    assert_clear(load("panda")[1], plan.waypoints[0].cpu(), SCENE["obstacles"])


@slow
@pytest.mark.parametrize("name", ["ur5", "so101", "xarm7", "kinova"])
@pytest.mark.filterwarnings("ignore:.*no collision geometry")
def test_other_arms_find_their_way_through_clutter(name):
    chain, checker = any_arm.load(name)
    obstacles = any_arm.clutter_beside(chain, checker)[1:4]
    if name == "ur5":  # The sphere is below its base, where no pose lets the upper arm pass it.
        del obstacles[1]
    q = robots.anywhere(chain, 400).clamp(-3, 3).clamp(*robots.limits(chain))
    settings = {"obstacles": obstacles, "self_collision": True}
    starts, goals = q[clearances(Controller(chain, **settings), chain, q) > 0.01][:24].chunk(2)
    plan = plan_motion(chain, starts, goal_q=goals, **settings)
    assert plan.found.sum() >= 10 and plan.waypoints.shape[1] > 2
    for way in plan.waypoints:
        assert_clear(checker, way, obstacles, any_arm.margins_m(chain, checker, obstacles))


def test_each_row_has_its_own_world_and_does_not_depend_on_the_others(panda):
    (starts, goals), heights = across(6), torch.linspace(0.0, 0.25, 6)
    places = torch.stack([torch.full((6,), 0.6), torch.zeros(6), heights], dim=1)
    margins = torch.linspace(0.02, 0, 6)

    def plan(rows, seed=0):
        wall = Box(PerEnv(places[rows]), WALL.half_size)
        own = {"obstacles": [Plane(), wall], "collision_margin": PerEnv(margins[rows])}
        return plan_motion(panda, starts[rows], goal_q=goals[rows], seed=seed, **own)

    whole = plan(slice(None))
    assert whole.found.all() and not torch.equal(
        whole.waypoints[:, 1], plan(slice(None), 1).waypoints[:, 1]
    )
    for row in range(6):
        (alone,) = plan([row]).waypoints
        assert torch.equal(whole.waypoints[row, : len(alone)], alone)
        assert (whole.waypoints[row, len(alone) :] == alone[-1]).all()
        scene = [Plane(), Box(places[row], WALL.half_size)]
        distances = load("panda")[1].distances
        count = 2 * len(load("panda")[1].moving_links)
        points = np.concatenate(
            [np.linspace(*pair, 30) for pair in zip(as_array(alone[:-1]), as_array(alone[1:]))]
        )
        assert (
            min(distances(x, scene)[:count].min() for x in points) > margins[row] - ways.ROUNDING_M
        )


def test_each_row_may_hold_its_own_object(panda):
    starts, goals = (x - torch.tensor([0, 0.25, 0, 0, 0, 0, 0]) for x in across(2))
    lengths = torch.tensor([0.02, 0.2])
    ends = torch.nn.functional.pad(lengths[:, None], (2, 0))
    rod = Capsule((0, 0, 0), PerEnv(ends), 0.01)
    plan = plan_motion(panda, starts, goal_q=goals, tool_shapes=[rod], **SCENE)
    assert plan.found.all()
    for row, q in enumerate(plan.timed(0.01, 2, 10).q):
        pose = Kinematics(panda).pose(q)
        position, rotation = split_pose(pose)
        points = position + np.stack(
            [rotation.apply([0, 0, x]) for x in np.linspace(0, lengths[row], 20)]
        )
        beyond = np.maximum(np.abs(points - WALL.position) - WALL.half_size, 0)
        assert np.linalg.norm(beyond, axis=2).min() > 0.01 + MARGIN_M - 1e-4


def test_a_pose_is_reached_by_a_branch_that_is_clear(panda):
    starts, goals = across(6)
    poses = Kinematics(panda).pose(goals).reshape(2, 3, 7)
    plan = plan_motion(panda, starts.reshape(2, 3, 7), goal_pose=poses, limit_margin=0.1, **SCENE)
    assert plan.found.shape == (2, 3) and plan.found.all()
    found, (lower, upper) = plan.waypoints.flatten(0, 1), robots.limits(panda)
    errors = Reference(robots.PANDA_URDF, panda).errors(
        found[:, -1], split_pose(poses.flatten(0, 1))
    )
    assert (
        landed(*errors).all() and (found > lower + 0.0999).all() and (found < upper - 0.0999).all()
    )
    for way in found:
        assert_clear(load("panda")[1], way, SCENE["obstacles"])


def test_a_row_that_fails_says_why_and_holds_up_no_other(panda):
    starts, goals = across(6)
    starts[1], starts[2, 0], goals[3], goals[4, 6] = PANDA_REST, math.nan, PANDA_REST, 3.0
    # The last row's second joint may not move, and nor may those that would lift the hand.
    margins = torch.zeros(6, 7)
    margins[5, 1:] = (torch.tensor(panda.upper) - torch.tensor(panda.lower))[1:] / 2 - 1e-3
    middle = sum(robots.limits(panda)) / 2
    starts[5], goals[5] = middle - 2 * TURN, middle + 2 * TURN
    scene = {
        "obstacles": [WALL, Box((0.5, 0, 0.7), (0.2, 0.01, 0.1))],
        "limit_margin": PerEnv(margins),
    }
    plan = plan_motion(panda, starts, goal_q=goals, **scene)
    assert plan.reason == [None, "start", "start", "goal", "goal", "search"]
    assert plan.found.tolist() == [True] + [False] * 5
    assert (plan.waypoints[3:] == starts[3:, None]).all()
    far = torch.tensor([2.0, 0, 0, 1, 0, 0, 0])
    assert plan_motion(panda, starts[0], goal_pose=far, **SCENE).reason == "goal"


def test_without_obstacles_the_way_is_straight(panda):
    starts, goals = across(3)
    plan = plan_motion(panda, starts, goal_q=goals, backend="torch")
    assert torch.equal(plan.waypoints, torch.stack([starts, goals], dim=1))
    assert plan_motion(panda, starts[:0], goal_q=goals[:0], backend="torch").timed(
        1, 1, 1
    ).q.shape == (0, 1, 7)


@pytest.mark.parametrize("period", [0.002, 0.05, 0.4])
def test_the_timed_trajectory_keeps_its_limits_and_its_lines(panda, period):
    starts, goals = across(4)
    goals[3] = starts[3]
    plan, accelerations = plan_motion(panda, starts, goal_q=goals, **SCENE), torch.linspace(2, 8, 7)
    plan = type(plan)(plan.found, plan.waypoints.double(), plan._failures)
    q, steps = plan.timed(period, panda.max_velocity, accelerations)
    assert torch.equal(q[:, 0], starts.double()) and steps[3] == 0
    assert all(
        torch.allclose(x[n:], goal.double(), atol=1e-12) for x, n, goal in zip(q, steps, goals)
    )
    velocities = torch.cat([q[:, :1], q, q[:, -1:]], dim=1).diff(dim=1) / period
    assert (velocities.abs() <= torch.tensor(panda.max_velocity) * (1 + 1e-6)).all()
    shares = (velocities.diff(dim=1) / period).abs() / accelerations
    assert shares.max() <= 1 + 1e-6 and (period > 0.01 or shares.max() > 0.98)
    # Every corner is a sample, and the way is no longer for the samples between.
    assert (
        torch.cdist(plan.waypoints, q, compute_mode="donot_use_mm_for_euclid_dist").amin(2) < 1e-9
    ).all()
    assert torch.allclose(*(x.diff(dim=1).norm(dim=2).sum(1) for x in (q, plan.waypoints)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "either goal_q or goal_pose"),
        ({"goal_q": PANDA_REST, "goal_pose": torch.ones(7)}, "either goal_q or goal_pose"),
        ({"goal_q": torch.ones(6)}, r"goal_q has shape \(6,\)"),
        ({"goal_q": PANDA_REST, "seed": -1}, "seed must be"),
        ({"goal_q": PANDA_REST, "hold": True}, "plan_motion cannot honour hold"),
        ({"goal_q": torch.ones(3, 7), "limit_margin": PerEnv(torch.zeros(2))}, "must match"),
    ],
)
def test_bad_input_is_named(panda, arguments, words):
    with pytest.raises(EEControlError, match=words):
        plan_motion(panda, PANDA_REST, backend="torch", **arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0, 1, 1), "period"),
        ((1, [1, 2], 1), "max_velocity.*7 of them"),
        ((1e-9, 1, 1), "limit of"),
    ],
)
def test_a_bad_timing_is_named(panda, arguments, words):
    plan = plan_motion(panda, PANDA_REST, goal_q=PANDA_REST + TURN, backend="torch")
    with pytest.raises(EEControlError, match=words):
        plan.timed(*arguments)
