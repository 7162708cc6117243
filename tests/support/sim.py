"""Drive a ManiSkill environment's arm, and ask the simulator itself where the hand is."""

import dataclasses
import inspect
import re
import textwrap

import pytest
import torch
from mani_skill.agents.controllers import PDEEPosController, PDEEPoseController
from mani_skill.agents.robots import Panda

from benchmarks.reference import split_pose
from ee_control.maniskill import release

MODES = [
    "pd_ee_delta_pos",
    "pd_ee_delta_pose",
    "pd_ee_target_delta_pos",
    "pd_ee_target_delta_pose",
    "pd_ee_pose",
]
TORQUE_MODES = ["osc_ee_delta_pose", "impedance_ee_delta_pose"]
VARIABLE = "variable_impedance_ee_delta_pose"


def arm_of(agent):
    controller = getattr(agent, "agent", agent).controller
    parts = getattr(controller, "controllers", {"": controller}).values()
    return next(part for part in parts if isinstance(part, PDEEPosController))


def stock_solver_of(arm):
    """For one environment. 3.0.0b5 keeps it on the controller."""
    return getattr(arm, "kinematics", arm).pmodel


def panda_with(**fields):
    """A user's own agent: the Panda, with these fields changed in its end-effector configs."""

    class Custom(Panda):
        @property
        def _controller_configs(self):
            configs = super()._controller_configs
            for mode in configs.keys() & MODES:
                arm = configs[mode]["arm"]
                own = {name: value for name, value in fields.items() if hasattr(arm, name)}
                configs[mode]["arm"] = dataclasses.replace(arm, **own)
            return configs

    return Custom


def scale_rotations_by(field, monkeypatch):
    """Edit the one line of the installed ManiSkill that its pull request 1472 does."""
    method = PDEEPoseController._clip_and_scale_action
    source = textwrap.dedent(getattr(method, "source", None) or inspect.getsource(method))
    source, count = re.subn(r"config\.rot_(lower|upper)", f"config.{field}", source)
    assert count == 1
    names = dict(method.__globals__)
    exec(source, names)
    names[method.__name__].source = source
    monkeypatch.setattr(PDEEPoseController, method.__name__, names[method.__name__])


def set_qpos(env, qpos):
    env.agent.robot.set_qpos(qpos.to(env.device))
    if release.is_gpu_sim(env.scene):
        env.scene._gpu_apply_all()
        env.scene.px.gpu_update_articulation_kinematics()
        env.scene._gpu_fetch_all()


def place_arm(env, q):
    """Put the controlled joints at ``q``, and restart the controller there."""
    qpos = env.agent.robot.get_qpos().clone()
    qpos[:, arm_of(env).active_joint_indices.long()] = q.to(env.device)
    set_qpos(env, qpos)
    env.agent.controller.reset()


def all_drive_targets(robot):
    """What ``Sim2RealEnv`` reads, in the releases where that works."""
    if not release.is_before("3.0.0b22"):
        return robot.drive_targets
    if release.is_gpu_sim(robot.scene):
        buffer = robot.scene.px.cuda_articulation_target_qpos.torch()
        return buffer[robot._data_index.long(), : robot.max_dof]
    return torch.tensor([[joint.drive_target[0] for joint in robot._objs[0].active_joints]])


def drive_targets(arm):
    return all_drive_targets(arm.articulation)[:, arm.active_joint_indices.long()].cpu()


def needs_release(version, why):
    return pytest.mark.skipif(
        release.is_before(version), reason=f"{why} came in ManiSkill {version}"
    )


def hand_at_drive_targets(env):
    """The simulator's own pose of the hand, with the arm moved onto its drive targets."""
    arm, before = arm_of(env), env.agent.robot.get_qpos().clone()
    qpos = before.clone()
    qpos[:, arm.active_joint_indices.long()] = drive_targets(arm).to(env.device)
    set_qpos(env, qpos)
    pose = split_pose(arm.ee_pose_at_base.raw_pose)
    set_qpos(env, before)
    return pose


def stock_goal(arm, action):
    """The goal by stock's own code, whichever class ``arm`` has."""
    stock = next(c for c in type(arm).__mro__ if c.__module__.startswith("mani_skill"))
    start = arm._target_pose if arm.config.use_target else arm.ee_pose_at_base
    if arm.config.normalize_action:
        action = stock._clip_and_scale_action(arm, action.clone())
    # Stock no longer knows the ManiSkill 2 frames of some of its own robots; ours renames them.
    owner = type(arm) if arm.config.frame in ("ee_align", "base") else stock
    return owner.compute_target_pose(arm, start, action).raw_pose


def arm_action(arm, size=1.0):
    """A random action, beyond the clip if ``size`` exceeds 1; near the hand if it is absolute."""
    action = size * (2 * torch.rand(arm.scene.num_envs, *arm.single_action_space.shape) - 1)
    if not arm.config.use_delta:
        position, rotation = split_pose(arm.ee_pose_at_base.raw_pose)
        here = torch.cat([torch.tensor(position), torch.tensor(rotation.as_euler("XYZ"))], dim=1)
        action = here.float()[:, : action.shape[1]] + 0.05 * action
    return action.to(arm.device)


def with_gripper(action, opening=1.0):
    return torch.cat([action, torch.full_like(action[:, :1], opening)], dim=1)
