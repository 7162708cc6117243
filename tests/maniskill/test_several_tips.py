"""The conversions and the follower with two hands, judged by the simulator's link poses."""

import math

import pytest
import torch
from mani_skill.agents.base_agent import BaseAgent

import ee_control.maniskill as plugin
from benchmarks.reference import errors, split_pose
from ee_control import EEControlError, PerEnv
from ee_control.cli import main
from ee_control.maniskill import action_to_follow, action_to_joint_targets, joint_targets_to_action
from tests.maniskill.demonstrations import arrays, record_picks
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import MODES, arm_of, drive_targets, place_arm, set_qpos

pytestmark = sampled(make="many on cpu")

TIPS = ["left6", "right6"]
_AXES = ["0 0 1", "0 1 0", "0 1 0", "0 0 1", "0 1 0", "0 0 1"]
_BENT = torch.tensor([0.1] + [0.2, 0.5, 1.2, 0.3, 0.9, 0.1] * 2)


def _limb(name, parent, xyz, axis):
    return (
        f'<link name="{name}"><inertial><mass value="0.5"/>'
        '<inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/></inertial></link>'
        f'<joint name="to_{name}" type="revolute"><parent link="{parent}"/><child link="{name}"/>'
        f'<origin xyz="{xyz}"/><axis xyz="{axis}"/>'
        '<limit lower="-3" upper="3" effort="100" velocity="2"/></joint>'
    )


@pytest.fixture
def two_arms(make, tmp_path):
    """Makes two arms of six joints on one waist."""
    limbs = [_limb("waist", "base", "0 0 0.5", "0 0 1")]
    for side, y in (("left", 0.3), ("right", -0.3)):
        limbs.append(_limb(f"{side}1", "waist", f"0 {y} 0", _AXES[0]))
        limbs += [_limb(f"{side}{i + 1}", f"{side}{i}", "0 0 0.2", _AXES[i]) for i in range(1, 6)]
    path = tmp_path / "two_arms.urdf"
    path.write_text(f'<robot name="two"><link name="base"/>{"".join(limbs)}</robot>')
    agent = type("TwoArms", (BaseAgent,), {"uid": "two_arms", "urdf_path": str(path)})
    plugin.add_ee_modes(agent, TIPS)

    def made(mode):
        env = make(mode, "Empty-v1", robot_uids=agent)
        place_arm(env, _BENT)
        return env

    return made


def tips_of(env):
    """``(num_envs, 2, 7)``"""
    robot = env.agent.robot
    return torch.stack([(robot.pose.inv() * robot.links_map[x].pose).raw_pose for x in TIPS], 1)


def tips_at(env, q):
    before = env.agent.robot.get_qpos().clone()
    qpos = before.clone()
    qpos[:, arm_of(env).active_joint_indices.long()] = q.to(env.device)
    set_qpos(env, qpos)
    poses = tips_of(env)
    set_qpos(env, before)
    return poses


def worst(a, b):
    return [x.max() for x in errors(*(split_pose(x.reshape(-1, 7)) for x in (a, b)))]


@pytest.mark.parametrize("mode", MODES)
def test_joint_targets_become_an_action_that_puts_both_tips_there(two_arms, mode):
    plugin.configure("torch")
    env = two_arms(mode)
    arm = arm_of(env)
    wanted = arm.qpos + 0.02 * (2 * torch.rand(env.num_envs, 13).to(env.device) - 1)
    action, saturated = joint_targets_to_action(env, wanted)
    assert saturated.tolist() == [False] * env.num_envs
    foretold = action_to_joint_targets(env, action)
    arm.set_action(action)
    assert torch.equal(foretold.cpu(), drive_targets(arm))
    metres, radians = worst(tips_at(env, foretold), tips_at(env, wanted))
    assert metres < 1e-4
    assert radians < 1e-3 or mode.endswith("pos")


@pairwise
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pos", "pd_ee_pose"])
def test_the_tips_follow_different_paths(two_arms, backend, mode):
    plugin.configure(backend, hold=True)
    env = two_arms(mode)
    poses, ways = tips_of(env), torch.tensor([[-0.6, 0, 0.8], [0, -1.0, 0]], device=env.device)
    for step in range(15):
        poses[..., :3] += 0.0007 * (step + 0.5) * ways
        action, saturated = action_to_follow(env, poses)
        assert not saturated.any()
        env.step(action)
        assert worst(tips_of(env), poses)[0] < 2e-3


def test_either_tip_saturates_the_action(two_arms):
    plugin.configure("torch")
    env = two_arms("pd_ee_delta_pose")
    targets, goals = arm_of(env).qpos.repeat(3, 1, 1), tips_of(env).repeat(3, 1, 1, 1)
    targets[1, :, 2], targets[2, :, 12] = 1.5, math.nan
    goals[1, :, 0, 2], goals[2, :, 1, 1] = 3.0, 0.5
    expected = [[flag] * env.num_envs for flag in (False, True, True)]
    assert joint_targets_to_action(env, targets).saturated.tolist() == expected
    assert action_to_follow(env, goals).saturated.tolist() == expected


@pytest.mark.parametrize("per_env", [False, True])
def test_a_tips_free_axes_do_not_count_as_missed(two_arms, per_env):
    plugin.configure("torch")
    env = two_arms("pd_ee_delta_pose")
    weights = torch.tensor([[1.0] * 6, [1.0, 1, 1, 0, 0, 0]])
    rows = PerEnv(weights.repeat(env.num_envs, 1, 1).to(env.device))
    arm_of(env).configure(axis_weights=rows if per_env else weights, max_joint_step=0.02)
    targets = arm_of(env).qpos.repeat(2, 1, 1)
    targets[0, :, 12] += 0.09  # These turn a hand on the spot.
    targets[1, :, 6] += 0.09
    saturated = joint_targets_to_action(env, targets).saturated
    assert saturated.tolist() == [[False] * env.num_envs, [True] * env.num_envs]


def test_a_recorded_virtual_target_in_either_layout(two_arms):
    plugin.configure("torch")
    env = two_arms("pd_ee_target_delta_pose")
    arm, action = arm_of(env), 0.2 * torch.rand(env.num_envs, 12).to(env.device)
    env.step(action)
    qpos, layouts = (
        env.agent.robot.get_qpos().clone(),
        (arm._target_pose, *arm.get_state().values()),
    )
    env.step(action)
    for pose in layouts:
        targets = action_to_joint_targets(env, action, qpos=qpos, target_pose=pose)
        assert torch.equal(targets, arm._target_qpos)
    with pytest.raises(EEControlError, match=r"next_pose.*for each of left6, right6"):
        action_to_follow(env, torch.zeros(7))


@slow
def test_a_file_is_converted(tmp_path):
    source, converted = record_picks(tmp_path / "picks.h5", [0]), tmp_path / "converted.h5"
    plugin.configure("torch", tips=["panda_hand_tcp", "panda_link4"])
    assert not main(["convert", str(source), str(converted), "--num-envs", "1"])
    before, after = arrays(source), arrays(converted)
    assert after["actions"].shape[1] == 13
    assert before["success"][-1]
    assert after["success"][-1]
