"""``configure``'s control settings, measured by the simulator's own link poses."""

from pathlib import Path

import numpy as np
import pytest
import torch
from mani_skill.agents.registration import REGISTERED_AGENTS
from scipy.spatial.transform import Rotation

import ee_control.maniskill as plugin
from benchmarks.reference import as_array, errors, landed, split_pose
from ee_control import Controller
from tests.control.test_features import EVERYTHING, TOOL
from tests.support import robots
from tests.support.selection import pairwise
from tests.support.sim import (
    arm_action,
    arm_of,
    drive_targets,
    hand_at_drive_targets,
    place_arm,
    set_qpos,
    stock_goal,
)


def test_every_setting_reaches_the_arm(make, panda, backend):
    settings = {**EVERYTHING, "control_period": None, "rotation_vector_actions": True}
    plugin.configure(backend, **settings)
    env = make()
    arm, q = arm_of(env), robots.near_rest(env.num_envs, 0.1)
    place_arm(env, q)
    action = arm_action(arm, 0.3)
    arm.set_action(action)
    alone = Controller(panda, "torch", **{**settings, "control_period": 1 / env.control_freq})
    assert torch.allclose(drive_targets(arm), alone.step(q, 0.1 * action.cpu()), atol=2e-3)


@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose"])
def test_the_controllers_pose_is_the_tools(make, mode):
    plugin.configure("torch", tool_offset=TOOL)
    env = make(mode)
    arm = arm_of(env)
    position, rotation = split_pose(arm.ee_link.pose.raw_pose)
    turn = Rotation.from_quat([*TOOL[4:], TOOL[3]])
    tool = position + rotation.apply(TOOL[:3]), rotation * turn
    assert np.max(errors(split_pose(arm.ee_pose.raw_pose), tool)) < 1e-5
    action = arm_action(arm, 0.5)
    goal = split_pose(stock_goal(arm, action))
    arm.set_action(action)
    assert landed(*errors(hand_at_drive_targets(env), goal)).all()


def test_rotation_vector_actions_have_the_natural_sign(make):
    plugin.configure("torch", rotation_vector_actions=True)
    env = make()
    arm = arm_of(env)
    before, action = arm.ee_pose_at_base, arm_action(arm, 0.5)
    told = arm.compute_target_pose(before, arm._preprocess_action(action))
    arm.set_action(action)
    reached = hand_at_drive_targets(env)
    turned = (reached[1] * split_pose(before.raw_pose)[1].inv()).as_rotvec()
    assert np.abs(turned - 0.1 * as_array(action[:, 3:])).max() < 1e-4
    assert landed(*errors(reached, split_pose(told.raw_pose))).all()


def test_the_workspace_confines_the_virtual_target(make_one):
    plugin.configure("torch", workspace=((-1, -1, 0.15), (1, 1, 1)))
    env = make_one("pd_ee_target_delta_pos")
    for _ in range(25):
        env.step(torch.tensor([0, 0, -1.0, 0]))
    assert arm_of(env)._target_pose.p[0, 2] == pytest.approx(0.15)
    assert arm_of(env).ee_pose_at_base.p[0, 2] == pytest.approx(0.15, abs=1e-3)


ROBOTS = {
    "unitree_g1_simplified_upper_body": ["left_palm_link", "right_palm_link"],
    "allegro_hand_right": [f"link_{i}.0_tip" for i in (3, 7, 11, 15)],
}


@pairwise
@pytest.mark.parametrize("mode", ["pd_ee_delta_pos", "pd_ee_target_delta_pose"])
@pytest.mark.parametrize("uid", ROBOTS)
def test_several_tips_move_together(make, uid, mode):
    if (
        uid not in REGISTERED_AGENTS
        or not Path(REGISTERED_AGENTS[uid].agent_cls.urdf_path).exists()
    ):
        pytest.skip(f"this ManiSkill does not ship {uid}")
    tips, agent = ROBOTS[uid], type("Own", (REGISTERED_AGENTS[uid].agent_cls,), {})
    plugin.add_ee_modes(agent, tips, max_translation=0.005)
    plugin.configure("torch", axis_weights=(1, 1, 1, 0, 0, 0), tips=tips[::-1])
    env = make(mode, "Empty-v1", robot_uids=agent)
    arm, robot = arm_of(env), env.agent.robot
    place_arm(env, torch.full((len(arm.joints),), 0.4))

    def positions():
        in_root = [robot.pose.inv() * robot.links_map[tip].pose for tip in tips[::-1]]
        return torch.stack([pose.p for pose in in_root], dim=1)

    before, action = positions(), 2 * torch.rand(arm.action_space.shape).view(env.num_envs, -1) - 1
    arm.set_action(action)
    qpos = robot.get_qpos().clone()
    qpos[:, arm.active_joint_indices.long()] = drive_targets(arm).to(env.device)
    set_qpos(env, qpos)
    moves = 0.005 * action.view(env.num_envs, len(tips), -1)[..., :3]
    assert ((positions() - before).cpu() - moves).norm(dim=2).max() < 1e-4
    assert arm.diagnostics.position_error.shape == (env.num_envs, len(tips))
    assert env.step(torch.zeros(env.action_space.shape))[0].isfinite().all()
