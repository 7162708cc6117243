"""Hundreds of steps on real drives: the hand comes back, and a virtual target stays near it."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import ee_control.maniskill as plugin
from benchmarks.reference import errors, split_pose
from tests.maniskill.torque import action_for, clear_table, run
from tests.support.selection import pairwise, sampled
from tests.support.sim import arm_of, needs_release, place_arm, with_gripper

pytestmark = sampled

TARGET, UNBOUNDED = "pd_ee_target_delta_pose", (math.inf, math.inf)
STARTS = {"panda": [0, 0, 0, -2.2, 0, 2.2, 0.8], "fetch": [0, -0.8, 0, 1.2, 0, 0.8, 0]}


def hand(env):
    return split_pose(arm_of(env).ee_pose_at_base.raw_pose)


def target(env):
    return split_pose(arm_of(env)._target_pose.raw_pose)


def hold(env, *action):
    env.step(with_gripper(torch.tensor([action] * env.num_envs, device=env.device).float()))


@pairwise
@pytest.mark.parametrize("degrees", [-270, 360])
def test_the_panda_comes_back_from_more_yaw_than_it_has(make, backend, degrees):
    plugin.configure(backend)
    env = make("pd_ee_pose")
    start = position, rotation = hand(env)
    out = np.linspace(0, degrees, round(abs(degrees) / 3.6) + 1)
    for yaw in [*out, *out[::-1], *[0] * 60]:
        euler = (Rotation.from_euler("z", yaw, degrees=True) * rotation).as_euler("XYZ")
        action = torch.tensor(np.hstack([position, euler]), device=env.device).float()
        env.step(with_gripper(action))
    metres, radians = errors(hand(env), start)
    assert metres.max() < 1e-3 and radians.max() < math.radians(1)


@pytest.mark.parametrize("turn", [*np.eye(3), *-np.eye(3)], ids=str)
def test_turning_too_far_leaves_the_targets_position_alone(make, turn):
    env = make(TARGET)
    for _ in range(3):  # Clear of the table.
        hold(env, 0, 0, 0.5, 0, 0, 0)
    start, was_reset = target(env), False
    for _ in range(100):
        before = target(env)
        hold(env, 0, 0, 0, *turn)
        was_reset |= errors(target(env), before)[1].max() < 0.05
        assert errors(target(env), start)[0].max() < 1e-4
    assert was_reset
    for _ in range(20):
        hold(env, 0, 0, 0, 0, 0, 0)
    metres, radians = errors(hand(env), target(env))
    assert metres.max() < 2e-3 and radians.max() < 0.02


def press_and_lift(env):
    """The most that the target led the hand that it was set for, and the steps to lift off."""
    leads = []
    for step in range(70):
        measured = hand(env)
        hold(env, 0, 0, -1 if step == 0 else -0.1, 0, 0, 0.4 * (step < 9))
        leads.append(np.max(errors(target(env), measured), axis=1))
    lowest = hand(env)[0][:, 2]
    for step in range(1, 100):
        hold(env, 0, 0, 0.2, 0, 0, 0)
        if (hand(env)[0][:, 2] > lowest + 0.005).all():
            return np.max(leads, axis=0), step
    pytest.fail("The hand stayed on the table.")


def test_max_target_lead_keeps_the_target_from_sinking_into_the_table(make, backend):
    plugin.configure(backend, max_target_lead=(0.03, 0.04))
    leads, steps = press_and_lift(make(TARGET))
    assert leads == pytest.approx([0.03, 0.04], abs=1e-4)
    assert steps <= 4


def test_with_an_unbounded_lead_the_target_sinks(make_one):
    plugin.configure(max_target_lead=UNBOUNDED)
    leads, steps = press_and_lift(make_one(TARGET))
    assert leads[0] > 0.2 and steps > 8


@pairwise
@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("pd_ee_target_delta_pos", {}),
        (TARGET, {}),
        (TARGET, {"max_joint_velocity": True}),
        (TARGET, {"backend": "torch", "tool_offset": (0, 0, 0.01)}),
    ],
    ids=str,
)
def test_by_default_a_blocked_target_leads_by_one_action(make, mode, settings):
    plugin.configure(**settings)
    clear_table(env := make(mode))
    run(env, action_for(env, 0, 0, -0.5), 40)
    assert np.abs(target(env)[0] - hand(env)[0]).max() < 0.102
    assert (hand(env)[0] - target(env)[0])[:, 2] == pytest.approx(0.1, abs=2e-3)
    lowest = hand(env)[0][:, 2]
    run(env, action_for(env, 0, 0, 0.1), 15)
    assert (hand(env)[0][:, 2] > lowest + 0.02).all()


def end_of_free_motion(env, action):
    arm = arm_of(env)
    for share in [1] * 4 + [-1] * 3 + [1] * 2 + [0] * 25:
        env.step(action_for(env, *(share * x for x in action)))
    return arm._target_pose.raw_pose.clone(), arm.qpos.clone()


@pytest.mark.parametrize(
    "action", [(0, 1, 0), (-0.5, 1, 1), (0, 0, 1, 0, 0, 1), (0, -1, 0.5, 1, 0, 0)], ids=str
)
@pytest.mark.parametrize(
    "robot", ["panda", pytest.param("fetch", marks=needs_release("3.0.0b22", "its present arm"))]
)
def test_free_motion_at_full_speed_is_not_held_back(make_one, robot, action):
    ends = []
    for settings in ({}, {"max_target_lead": UNBOUNDED}):
        plugin.configure(**settings)
        env = make_one(TARGET, "Empty-v1", robot_uids=robot)
        place_arm(env, arm_of(env).qpos.new_tensor(STARTS[robot]))
        ends.append(end_of_free_motion(env, action))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-4)


def test_softer_drives_are_not_taken_for_a_contact(make_one):
    ends = []
    for settings in ({}, {"max_target_lead": UNBOUNDED}):
        plugin.configure(**settings)
        env = make_one(TARGET)
        env.step(action_for(env))
        for joint in arm_of(env).joints:
            joint.set_drive_properties(50.0, 100.0)
        ends.append(end_of_free_motion(env, (0, 1, 0.5)))
    torch.testing.assert_close(*ends, rtol=0, atol=1e-4)
