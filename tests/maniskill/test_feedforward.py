"""Under ``ActionFormatWrapper`` the hand gets there, by the simulator's link poses and contacts."""

import math

import numpy as np
import pytest
import torch

import ee_control.maniskill as plugin
from ee_control import ActionFormat
from ee_control.maniskill import ActionFormatWrapper
from tests.maniskill.policies import TWIST, assert_at, chunk_along, hand_of, path_from
from tests.maniskill.test_several_tips import TIPS, two_arms  # noqa: F401
from tests.support.formats import as_pair, worst
from tests.support.selection import sampled
from tests.support.sim import needs_release, set_qpos

pytestmark = sampled
DELTA, IMPEDANCE = "pd_ee_delta_pose", "impedance_ee_delta_pose"


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        (DELTA, "umi"),
        (IMPEDANCE, "xvla_robotwin"),
        (IMPEDANCE, "simpler_google_robot"),
        ("pd_ee_target_delta_pose", "simpler_widowx"),
        ("pd_ee_pose", "lerobot_relative"),
    ],
)
def test_the_hand_is_there_after_each_smooth_chunk(make_many, mode, name):
    format = ActionFormat.preset(name)
    env, in_world = ActionFormatWrapper(make_many(mode), format), format.frame == "world"
    for sign in (1, -1):
        path = path_from(hand_of(env, in_world), sign * TWIST)
        flags = env.step(chunk_along(format, path))[-1]["action_format"]
        assert_at(hand_of(env, in_world), path[-1])
        measured = [float(flags[x].max()) for x in ("position_error", "rotation_error")]
        if format.reference in ("chunk", "absolute"):  # Others go on from the last chunk's pose.
            assert measured == pytest.approx(worst(hand_of(env, in_world), path[-1]), abs=1e-5)
        assert not (flags["saturated"] | flags["invalid"]).any()


@pytest.mark.parametrize(
    ("mode", "robot", "laps"),
    [
        (IMPEDANCE, "panda", 5),
        (DELTA, "panda", 5),
        ("osc_ee_delta_pose", "panda", 1),
        (DELTA, "fetch", 1),
    ],
)
def test_single_moves_from_the_measured_hand_add_up(make_one, mode, robot, laps):
    """``pytest -s`` prints the manual's figures."""
    format = ActionFormat(frame="tool", rotation="euler_xyz")
    env = ActionFormatWrapper(make_one(mode, robot_uids=robot), format)
    there = path_from(hand_of(env), steps=20)
    path, misses = [there[0], *(there[1:] + there[-2::-1]) * laps], []
    for action, pose in zip(chunk_along(format, path).unbind(1), path[1:]):
        env.step(action)
        assert_at(hand_of(env), pose)
        misses.append(worst(hand_of(env), pose))
    print(f"{robot}, {mode}: {np.max(misses, axis=0) * (1e3, 180 / np.pi)} mm and degrees")


@pytest.mark.parametrize("mode", [IMPEDANCE, DELTA])
def test_the_hand_settles_at_a_pose_that_is_far_beyond_one_action(make_one, mode):
    format = ActionFormat("absolute")
    env = ActionFormatWrapper(make_one(mode), format)
    start, far = path_from(hand_of(env), np.array([-0.1, 0.2, 0.15, 0.4, 0, 0.6]), steps=1)
    assert env.step(chunk_along(format, [start] + [far] * 25))[-1]["action_format"]["saturated"]
    assert_at(hand_of(env), far, 2e-4, 0.05)


def test_a_level_hand_passes_through_the_modes_gimbal_lock(make_one):
    format = ActionFormat("absolute", rotation="quaternion_xyzw")
    env = ActionFormatWrapper(make_one("pd_ee_pose"), format)
    level = 1 + math.pi / 2
    set_qpos(env.unwrapped, torch.tensor([[0, -0.5, 0, -1.5, 0, level - 0.1, math.pi / 4, 0, 0]]))
    path = path_from(hand_of(env), np.array([0, 0, 0, 0, -0.2, 0]))
    assert path[8][1].apply([0, 0, 1])[0, 0] > 1 - 1e-9
    for action, pose in zip(chunk_along(format, path).unbind(1), path[1:]):
        env.step(action)
        assert_at(hand_of(env), pose)


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("maniskill", DELTA),
        ("maniskill_target", "pd_ee_target_delta_pose"),
        ("robosuite", "osc_ee_delta_pose"),
    ],
)
def test_a_setpoint_format_moves_the_arm_as_its_own_mode_does(make_one, name, mode):
    plain, env = make_one(mode), ActionFormatWrapper(make_one(mode), name)
    for _ in range(20):
        action = 0.3 * torch.randn(plain.num_envs, 7, device=plain.device)
        action[:, 2], action[:, 6] = 0.1 * action[:, 2].abs(), 1.0
        plain.step(action)
        env.step(action * action.new_tensor([1] * 6 + [-1 if name == "robosuite" else 1]))
    qpos = [x.unwrapped.agent.robot.get_qpos() for x in (plain, env)]
    torch.testing.assert_close(*qpos, atol=2e-3, rtol=0)
    assert_at(hand_of(env), hand_of(plain), 2e-4, 0.05)


def test_in_impedance_mode_a_blocked_hand_presses_with_its_stiffness(make_one):
    format = ActionFormat("absolute", "world", "quaternion_wxyz")
    env = ActionFormatWrapper(task := make_one(IMPEDANCE), format)
    start = hand_of(env, True)
    path = path_from(start, np.array([-0.15, 0.15, -start[0][0, 2], 0, 0, 0]), 40)
    env.step(chunk_along(format, path + path[-1:] * 20, opening=0.0))
    depth_m = hand_of(env, True)[0][0, 2]
    fingers = task.agent.finger1_link, task.agent.finger2_link
    force_n = sum(x.get_net_contact_forces()[0, 2] for x in fingers)
    assert depth_m > 0.005
    assert force_n == pytest.approx(1000 * depth_m, rel=0.2)


def test_it_follows_gains_that_change_and_a_tool(make_one):
    format = ActionFormat.preset("umi")
    env = ActionFormatWrapper(task := make_one("pd_ee_pose"), format)
    arm = task.agent.controller.controllers["arm"]
    env.step(chunk_along(format, [hand_of(env)] * 2))
    arm.configure(tool_offset=(0, 0, 0.05, 1, 0, 0, 0))
    for joint in arm.joints:
        joint.set_drive_properties(250.0, 100.0, 100.0)
    path = path_from(as_pair(arm.ee_pose_at_base.raw_pose))[:9]  # It ends at full speed.
    env.step(chunk_along(format, path))
    assert_at(as_pair(arm.ee_pose_at_base.raw_pose), path[-1])


@needs_release("3.0.0b20", "the SO-100")
def test_an_arm_of_five_joints_follows_positions(make_one):
    format = ActionFormat("chunk", "world", "keep_orientation")
    env = ActionFormatWrapper(make_one("pd_ee_delta_pos", robot_uids="so100"), format)
    env.step(chunk_along(format, path := path_from(hand_of(env, True), TWIST / 2)))
    assert worst(hand_of(env, True), path[-1])[0] < 2e-3


def test_two_hands_without_a_gripper_each_take_their_part(two_arms):  # noqa: F811
    format, task = ActionFormat.preset("umi"), two_arms(DELTA)
    env, links = ActionFormatWrapper(task, format), task.agent.robot.links_map
    assert env.single_action_space.shape == (18,)
    starts = [as_pair(links[tip].pose.raw_pose) for tip in TIPS]
    paths = [path_from(start, share * TWIST) for start, share in zip(starts, (0.5, -0.5))]
    env.step(torch.cat([chunk_along(format, path)[..., :-1] for path in paths], dim=-1))
    for tip, path in zip(TIPS, paths):
        assert_at(as_pair(links[tip].pose.raw_pose), path[-1])


def test_the_hand_gets_there_under_limits_on_acceleration_and_jerk(make_one):
    plugin.configure(max_joint_acceleration=10.0, max_joint_jerk=5000.0)
    format = ActionFormat("absolute")
    env = ActionFormatWrapper(make_one(DELTA), format)
    path = path_from(hand_of(env))
    env.step(chunk_along(format, path + path[-1:] * 4))
    assert_at(hand_of(env), path[-1])
