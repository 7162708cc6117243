"""``floating_panda_gripper``'s absolute modes: no bounds on the position, and a quaternion."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import ee_control.maniskill as plugin
from benchmarks.reference import errors, landed, split_pose
from ee_control import EEControlError
from tests.support.selection import pairwise, sampled
from tests.support.sim import (
    arm_of,
    drive_targets,
    hand_at_drive_targets,
    needs_release,
    panda_with,
    place_arm,
    with_gripper,
)

pytestmark = sampled

UID = "floating_panda_gripper"
needs_robot = needs_release("3.0.0b10", f"{UID} with all of its meshes")
each_mode = pytest.mark.parametrize("mode", ["pd_ee_pose", "pd_ee_pose_quat"])
FACING_DOWN = torch.tensor([0, 0, 0.6, 0, np.pi, 0])


def floating(make, mode):
    env = make(mode, "Empty-v1", robot_uids=UID)
    place_arm(env, FACING_DOWN)
    return env


def goal_and_action(env, size=1.0):
    """Each environment's own goal near the hand, and the arm's action that means it."""
    rng, rows = np.random.default_rng(0), env.num_envs
    position, rotation = split_pose(arm_of(env).ee_pose_at_base.raw_pose)
    position = position + size * rng.uniform(-0.2, 0.2, (rows, 3))
    rotation = Rotation.from_rotvec(size * rng.uniform(-0.7, 0.7, (rows, 3))) * rotation
    turn = rotation.as_euler("XYZ")
    if env.control_mode.endswith("quat"):
        turn = -0.5 * np.roll(rotation.as_quat(), 1, axis=1)  # Any sign and length will do.
    action = torch.tensor(np.hstack([position, turn]), dtype=torch.float32, device=env.device)
    return (position, rotation), action


@pairwise
@needs_robot
@each_mode
def test_the_hand_goes_to_the_pose(make, backend, mode):
    plugin.configure(backend)
    env = floating(make, mode)
    assert env.single_action_space.shape == ((8,) if mode.endswith("quat") else (7,))
    goal, action = goal_and_action(env)
    for _ in range(40):
        env.step(with_gripper(action))
    metres, radians = errors(split_pose(arm_of(env).ee_pose_at_base.raw_pose), goal)
    assert max(metres.max(), radians.max()) < 1e-3
    env.action_space.seed(0)
    assert env.step(env.action_space.sample())[0].isfinite().all()


@needs_robot
@pytest.mark.parametrize("route", ["kernel", "methods"])
@pytest.mark.filterwarnings("ignore:.*slower route")
def test_a_quaternion_on_each_route_and_one_of_no_length(make, route):
    env = floating(make, "pd_ee_pose_quat")
    arm = arm_of(env)
    if route == "methods":
        usual = arm.compute_target_pose
        arm.compute_target_pose = lambda start, action: usual(start, action)
    goal, action = goal_and_action(env, 0.3)
    arm.set_action(action)
    assert arm._adapter.route.name == route
    assert landed(*errors(hand_at_drive_targets(env), goal)).all()
    action[0, 3:] = 0
    arm.set_action(action)
    assert arm.diagnostics.invalid.tolist() == [True] + [False] * (env.num_envs - 1)
    assert torch.equal(drive_targets(arm)[0], arm.qpos[0].cpu())


@needs_robot
@each_mode
def test_the_conversions(make_one, mode):
    env = floating(make_one, mode)
    arm, (goal, action) = arm_of(env), goal_and_action(env, 0.3)
    back = plugin.joint_targets_to_action(env, plugin.action_to_joint_targets(env, action))
    assert not back.saturated.any()
    arm.set_action(back.action)
    assert landed(*errors(hand_at_drive_targets(env), goal)).all()
    pose = arm.ee_pose_at_base.raw_pose.clone()
    for step in range(15):
        pose[:, 0] += 0.0007 * (step + 0.5)
        env.step(with_gripper(plugin.action_to_follow(env, pose).action))
        assert (arm.ee_pose_at_base.p - pose[:, :3]).norm() < 0.002


def test_a_normalised_action_needs_bounds(make_one):
    with pytest.raises(EEControlError, match=r"pos_upper is None.*normalize_action=False"):
        make_one(task="Empty-v1", robot_uids=panda_with(pos_upper=None))
