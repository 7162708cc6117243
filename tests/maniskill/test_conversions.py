"""Actions to joint targets and back, and following a path."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import ee_control.maniskill as plugin
from benchmarks.reference import errors, split_pose
from ee_control import EEControlError
from ee_control.maniskill import (
    action_to_follow,
    action_to_joint_targets,
    joint_targets_to_action,
    poses,
)
from tests.maniskill.test_contract import FRAMES, custom
from tests.support.selection import pairwise, sampled
from tests.support.sim import (
    MODES,
    arm_action,
    arm_of,
    drive_targets,
    needs_release,
    stock_goal,
    with_gripper,
)

pytestmark = sampled(make="many on cpu")

STEP_S = 0.05


def moving(make, mode, **fields):
    """An environment whose hand lags behind its target."""
    env = custom(make, mode, **fields)
    env.step(with_gripper(arm_action(arm_of(env), 0.3)))
    return env


def assert_round_trips(env, size=0.55):
    """Judged by the goals that stock's code reads from the two actions."""
    arm = arm_of(env)
    actions = torch.stack([arm_action(arm, size) for _ in range(10)])
    back = joint_targets_to_action(env, action_to_joint_targets(env, actions))
    assert back.action.shape == actions.shape
    assert not back.saturated.any()
    goals = (torch.cat([stock_goal(arm, x) for x in batch]) for batch in (actions, back.action))
    metres, radians = errors(*map(split_pose, goals))
    assert metres.max() < 1e-5
    assert radians.max() < math.radians(0.01)


@pytest.mark.parametrize("mode", MODES)
def test_the_calls_foretell_and_invert_the_step_and_change_nothing(make, mode):
    env = moving(make, mode)
    arm = arm_of(env)

    def state():
        return [env.get_state(), drive_targets(arm), arm._target_pose.raw_pose, arm.diagnostics.q]

    before, action = [x.clone() for x in state()], arm_action(arm, 1.3)
    foretold = action_to_joint_targets(env, action)
    assert_round_trips(env)
    action_to_follow(env, arm.ee_pose_at_base)
    assert all(map(torch.equal, before, state()))
    arm.set_action(action)
    assert torch.equal(foretold.cpu(), drive_targets(arm))


@pytest.mark.parametrize(("mode", "frame"), FRAMES)
def test_the_inverse_in_every_frame(make_one, mode, frame):
    plugin.configure("torch")
    assert_round_trips(moving(make_one, mode, frame=frame))


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({}, {"pos_lower": [-0.01, -0.02, 0.0], "pos_upper": [0.05, 0.02, 0.0]}),
        ({}, {"rot_lower": torch.tensor([-0.1, 0.05, -0.2])}),
        ({}, {"ee_link": "panda_leftfinger"}),
        ({"preset": "maniskill_gpu"}, {}),
        pytest.param(
            {},
            {"delta_solver_config": {"alpha": 0.5}},
            marks=needs_release("3.0.0b22", "delta_solver_config"),
        ),
    ],
    ids=["bounds", "rot_lower", "held finger", "single step", "alpha"],
)
def test_the_inverse_under_other_configs(make_one, settings, fields):
    plugin.configure("torch", **settings)
    assert_round_trips(moving(make_one, "pd_ee_delta_pose", **fields))


@pytest.mark.parametrize(
    "settings",
    [
        {"hold": True},
        {"rotation_vector_actions": True},
        {"tool_offset": [0.02, 0, 0.1, 0.8, 0, 0.6, 0]},
        {"limit_margin": {"panda_joint6": 1.5}},  # It starts inside this margin.
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_calls_under_other_settings(make_one, settings):
    plugin.configure("torch", **settings)
    env = custom(make_one)
    arm, action = arm_of(env), torch.tensor([[0.3, 0, -0.2, 0.2, -0.3, 0.4]])
    back = joint_targets_to_action(env, action_to_joint_targets(env, action)).action
    assert (back - action).abs().max() < 1e-3
    for _ in range(3):
        foretold = action_to_joint_targets(env, action)
        env.step(with_gripper(action))
        assert torch.equal(foretold, drive_targets(arm))
    if "limit_margin" not in settings:
        assert worst_errors(custom(make_one), turning=True)[0] < 2e-3


def test_euler_angles_are_right_at_gimbal_lock():
    angles = [[0.3, y, -1.2] for y in (math.pi / 2, -math.pi / 2, math.pi / 2 - 1e-7, 0.4)]
    turns = Rotation.from_euler("XYZ", angles)
    found = poses.to_euler_xyz(-torch.tensor(np.roll(turns.as_quat(), 1, axis=1)))
    assert (Rotation.from_euler("XYZ", found.numpy()) * turns.inv()).magnitude().max() < 1e-12
    assert found[3].tolist() == pytest.approx(angles[3])


def test_a_recorded_state_stands_in_for_the_current_one(make_one):
    env = moving(make_one, "pd_ee_target_delta_pose")
    arm = arm_of(env)
    qpos, target_pose = env.agent.robot.get_qpos().numpy()[0], arm._target_pose
    action = arm_action(arm, 0.5)
    env.step(with_gripper(action))
    state = {"qpos": qpos.astype(float), "target_pose": target_pose}
    assert torch.equal(action_to_joint_targets(arm, action, **state), arm._target_qpos)
    back = joint_targets_to_action(arm, arm._target_qpos, **state).action
    assert (back - action).abs().max() < 1e-3
    assert joint_targets_to_action(arm, torch.zeros(0, 7), **state).action.shape == (0, 6)


def test_far_and_unknown_joint_targets_are_flagged(make_one):
    env = make_one()
    targets = arm_of(env).qpos.repeat(4, 1)
    targets[1, 6], targets[2, 1], targets[3, 0] = targets[1, 6] + 0.3, targets[2, 1] - 0.5, math.nan
    action, saturated = joint_targets_to_action(env, targets)
    assert saturated.tolist() == [False, True, True, True]
    assert action[0].abs().max() < 1e-5
    assert (action[1, 3:].norm(), action[2, :3].abs().max()) == pytest.approx((1, 1))


@pytest.mark.parametrize("setting", ["max_joint_velocity", "workspace"])
def test_joint_targets_that_a_setting_bars_are_flagged(make_one, setting):
    hand = arm_of(make_one()).ee_pose_at_base.p[0]
    values = {"max_joint_velocity": 0.5, "workspace": torch.stack([hand - 0.02, hand + 0.02])}
    plugin.configure("torch", **{setting: values[setting]})
    env = make_one()
    targets = arm_of(env).qpos.repeat(2, 1)
    targets[:, 0] += torch.tensor([0.01, 0.08])
    action, saturated = joint_targets_to_action(env, targets)
    assert max(action[:, :3].abs().max(), action[:, 3:].norm(dim=1).max()) < 1
    assert saturated.tolist() == [False, True]


def test_the_inverse_asks_for_the_present_pose_although_another_is_held(make_one):
    plugin.configure("torch", hold=True)
    env = make_one()
    env.step(with_gripper(torch.zeros(1, 6)))
    place = env.agent.robot.get_qpos().clone()
    place[:, 1] += 0.02
    env.agent.robot.set_qpos(place)
    action, saturated = joint_targets_to_action(env, place[:, :7])
    arm_of(env).set_action(action)
    assert not saturated.any()
    assert (drive_targets(arm_of(env)) - place[:, :7]).abs().max() < 1e-5


def test_wrong_arguments_are_named(make_one):
    env, target_env = make_one(), make_one("pd_ee_target_delta_pose")
    two = make_one(task="TwoRobotPickCube-v1")
    action, qpos = torch.zeros(6), torch.zeros(3, 9)
    for words, call in {
        r"\(\.\.\., 6\): the arm's part only": lambda: action_to_joint_targets(env, qpos[:, :7]),
        "panda_joint1, panda_joint2": lambda: joint_targets_to_action(env, qpos),
        "array of numbers": lambda: action_to_joint_targets(env, "up"),
        "broadcast": lambda: joint_targets_to_action(env, torch.zeros(2, 7), qpos=qpos),
        "give target_pose": lambda: action_to_joint_targets(target_env, action, qpos=qpos),
        "must be None": lambda: action_to_joint_targets(env, action, target_pose=qpos[:, :7]),
        "wxyz": lambda: action_to_follow(env, action),
        "in 'pd_joint_pos'": lambda: action_to_follow(make_one("pd_joint_pos"), action),
        "2 arms": lambda: action_to_joint_targets(two, action),
    }.items():
        with pytest.raises(EEControlError, match=words):
            call()
    assert action_to_joint_targets(arm_of(two.agent.agents[1]), action).shape == (1, 7)


def swing(start, turning, size):
    """``(steps, num_envs, 7)``: from rest, at 0.3 m/s² up to 0.3 m/s, and at 0.3 m/s² to rest.
    ``size`` scales all of that."""
    time = torch.arange(1, 46) * STEP_S
    metres = 0.15 * time.clamp(max=1) ** 2 + 0.15 - 0.15 * (2 - time.clamp(1, 2)) ** 2
    metres = size * metres
    ways = torch.tensor([[-0.3, 0.8, 0.5], [0.0, -1.0, 0.0], [-0.5, 0.0, 0.8]])[: len(start)]
    position = start[:, :3].cpu() + metres[:, None, None] * ways / ways.norm(dim=1, keepdim=True)
    turns = Rotation.from_rotvec(turning * metres[:, None].numpy() * [0.5, 0.3, 0.8])
    rotations = np.stack([(turn * split_pose(start)[1]).as_quat() for turn in turns])
    return torch.cat([position, torch.tensor(np.roll(rotations, 1, axis=2)).float()], dim=2)


def worst_errors(env, turning, size=1.0):
    arm, worst = arm_of(env), np.zeros(2)
    for pose in swing(arm.ee_pose_at_base.raw_pose, turning, size):
        action, saturated = action_to_follow(env, pose)
        assert not saturated.any()
        env.step(with_gripper(action))
        missed = errors(split_pose(arm.ee_pose_at_base.raw_pose), split_pose(pose))
        worst = np.maximum(worst, np.max(missed, axis=1))
    print(f"Worst: {1e3 * worst[0]:.2f} mm, {math.degrees(worst[1]):.3f} degrees")
    return worst


@pytest.mark.parametrize("mode", MODES)
def test_the_follower_stays_within_2_mm(make, mode):
    turning = mode.endswith("pose")
    metres, radians = worst_errors(custom(make, mode), turning)
    assert metres < 2e-3
    assert radians < math.radians(0.5) or not turning


@pytest.mark.parametrize(
    "fields",
    [
        {"frame": "body_translation:body_aligned_body_rotation", "use_target": True},
        pytest.param({"interpolate": True}, marks=needs_release("3.0.0b12", "interpolation")),
        {"stiffness": 2000, "damping": 100},
        {"stiffness": 1000, "damping": 200},
    ],
    ids=["tip axes", "interpolated", "stiff", "slow"],
)
def test_the_follower_under_other_configs(make_one, fields):
    plugin.configure("torch")
    assert worst_errors(custom(make_one, **fields), turning=True)[0] < 2e-3


def set_stiffness(env, of_each_env):
    """As a task that randomises the drives does: the config knows nothing of it."""
    for joint in arm_of(env).joints:
        for own, stiffness in zip(joint._objs, of_each_env):
            own.set_drive_properties(stiffness, 100.0, 100.0)


@pairwise
@pytest.mark.parametrize(
    ("mode", "size"), [("pd_ee_delta_pose", 0.6), ("pd_ee_target_delta_pose", 1), ("pd_ee_pose", 1)]
)
def test_the_follower_reads_each_environments_gains(make, backend, mode, size):
    plugin.configure(backend)
    env = custom(make, mode)
    action_to_follow(env, arm_of(env).ee_pose_at_base)  # What it has read then must not stick.
    set_stiffness(env, [250.0, 2000.0, 500.0])
    assert worst_errors(env, turning=True, size=size)[0] < 2e-3


def test_the_follower_reads_each_joints_gains(make_one):
    env = custom(make_one, "pd_ee_target_delta_pose")
    for joint, gains in zip(arm_of(env).joints, [(2000, 100), (400, 120), (800, 60)] * 3):
        joint.set_drive_properties(*gains)
    assert worst_errors(env, turning=True)[0] < 2e-3


def test_the_follower_names_a_drive_without_stiffness(make_many):
    env = make_many()
    set_stiffness(env, [250.0, 0.0, 500.0])
    with pytest.raises(EEControlError, match=r"'panda_joint1' has 0\.0 in environment 1"):
        action_to_follow(env, arm_of(env).ee_pose_at_base)


@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_pose"])
def test_the_follower_flags_what_it_cannot_do_and_catches_up(make_one, mode):
    env = custom(make_one, mode)
    arm = arm_of(env)
    offsets = torch.zeros(3, 1, 7)
    offsets[1, 0, 1], offsets[2, 0, 0] = 0.3, 2.0
    goals = arm.ee_pose_at_base.raw_pose + offsets
    far = goals[1]
    assert action_to_follow(env, goals).saturated.tolist() == [[False], [True], [True]]
    for _ in range(30):
        action, saturated = action_to_follow(env, far)
        env.step(with_gripper(action))
    assert not saturated.any()
    assert errors(split_pose(arm.ee_pose_at_base.raw_pose), split_pose(far))[0] < 1e-4
