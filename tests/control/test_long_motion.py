"""Closed loops of hundreds of steps: the arm does not leap, and it comes back.

The joints take each target at once here. tests/maniskill/test_long_motion.py has real drives.
"""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize

from benchmarks.reference import Reference, join_pose, landed
from ee_control import Chain, Controller
from tests.support import robots
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

FIVE_JOINTS = {
    "so101": (robots.example_urdf("so_arm_description/urdf/so101.urdf"), "gripper_frame_link"),
    "so100": (robots.maniskill_urdf("so100/so100.urdf"), "Fixed_Jaw"),
}


def five_joint_arm(name):
    path, tip = FIVE_JOINTS[name]
    if not path.exists():
        pytest.skip("this release of ManiSkill does not ship the robot")
    chain = Chain.from_urdf(path, tip)
    return chain, Reference(path, chain)


def follow(controller, q, goals):
    """The last joints, and each row's largest joint step."""
    largest = torch.zeros(len(q))
    for goal in goals:
        last, q = q, controller.reach(q, join_pose(goal))
        largest = torch.maximum(largest, (q - last).abs().amax(1))
    return q, largest


def wave_and_return(backend, rows, amplitude):
    """The shares of the rows that leap, and that end over 5° off."""
    (chain, reference), rng = five_joint_arm("so101"), np.random.default_rng(0)
    q = sum(robots.limits(chain)) / 2 + 0.3 * (2 * torch.rand(rows, 5) - 1)
    (position, rotation), rates = reference.pose(q), rng.uniform(0.02, 0.05, (rows, 6))
    sizes = amplitude * np.repeat([0.05, 0.3], 3) * rng.choice([-1, 1], (rows, 6))
    offsets = [sizes * np.sin(rates * step) for step in range(1, 301)]
    offsets += [share * offsets[-1] for share in np.linspace(1, 0, 100)] + [0 * sizes] * 10
    goals = ((position + x[:, :3], Rotation.from_rotvec(x[:, 3:]) * rotation) for x in offsets)
    q, largest = follow(Controller(chain, backend), q, goals)
    is_off = reference.errors(q, (position, rotation))[1] > math.radians(5)
    return (largest > 0.3).float().mean(), is_off.mean()


@slow
def test_a_five_joint_arm_follows_poses_that_it_cannot_reach_and_comes_back(backend):
    leaps, stays_off = wave_and_return(backend, 500, 1)
    assert leaps < 0.02 and stays_off < 0.005


@slow
def test_it_comes_back_from_twice_as_far():
    assert wave_and_return("fused", 2000, 2)[1] < 0.005


@pytest.mark.parametrize("name", FIVE_JOINTS)
def test_five_joint_arms_land_reachable_moves(backend, name):
    chain, reference = five_joint_arm(name)
    q = robots.anywhere(chain, 5000)
    goal = reference.pose((q + 0.1 * (2 * torch.rand_like(q) - 1)).clamp(*robots.limits(chain)))
    solution = Controller(chain, backend).solve(q, join_pose(goal))
    has_landed = landed(*reference.errors(solution.q, goal))
    assert has_landed.mean() >= 0.995
    assert has_landed[solution.converged].mean() > 0.9995


@slow
def test_the_panda_comes_back_from_more_yaw_than_it_has(panda, backend):
    reference, q = Reference(robots.PANDA_URDF, panda), robots.near_rest(8)
    (position, rotation), ends = reference.pose(q), np.radians([-270, 360] * 4)
    out = [np.clip(ends, -x, x) for x in np.radians(3.6) * np.arange(101)]
    yaws = [*out, *reversed(out), *[0 * ends] * 60]
    goals = ((position, Rotation.from_rotvec(np.outer(x, [0, 0, 1])) * rotation) for x in yaws)
    metres, radians = reference.errors(
        follow(Controller(panda, backend), q, goals)[0], (position, rotation)
    )
    assert metres.max() < 1e-4 and radians.max() < math.radians(1)


def share_that_jump(controller, rows):
    delta = torch.cat([0.01 * normalize(torch.randn(rows, 3), dim=1), torch.zeros(rows, 3)], dim=1)
    q, before, has_jumped = robots.near_rest(rows), torch.ones(rows), torch.zeros(rows, dtype=bool)
    for _ in range(600):
        last, q = q, controller.step(q, delta)
        now = (q - last).abs().amax(1)
        has_jumped |= (before < 0.05) & (now > 0.5)
        before = now
    return has_jumped.float().mean()


@slow
def test_a_steady_push_does_not_make_the_arm_jump(panda, backend):
    rows = 10_000 if backend == "fused" else 400
    assert share_that_jump(Controller(panda, backend), rows) < 0.0005


def test_without_a_step_bound_the_nearest_answer_wins_however_far_it_is(panda):
    assert share_that_jump(Controller(panda, max_joint_step=math.inf), 2000) > 0.002
