"""A joint without limits turns through ±2π, where PhysX would wrap its position."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from mani_skill.agents.base_agent import BaseAgent
from mani_skill.agents.controllers import PDEEPoseControllerConfig
from mani_skill.agents.robots import Fetch

import ee_control.maniskill as plugin
from benchmarks.reference import errors, split_pose
from ee_control.maniskill import release
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import arm_of, needs_release, place_arm, set_qpos

pytestmark = sampled

TARGET_MODE = "pd_ee_target_delta_pose"
BENT_ARM = torch.tensor([0.2, -0.6, 0.1, 1.2, 0.2, -0.7])  # All but the wrist's roll.


def fetch_with(**fields):
    class Custom(Fetch):
        @property
        def _controller_configs(self):
            configs = super()._controller_configs
            for parts in configs.values():
                if isinstance(parts["arm"], PDEEPoseControllerConfig):
                    frame = "root_translation:body_aligned_body_rotation"
                    parts["arm"] = dataclasses.replace(parts["arm"], frame=frame, **fields)
            return configs

    return Custom


def roll(env, way, steps):
    """Turn the hand about its own x axis, which is the last joint's, by 0.1 rad a step.

    Returns the largest step of a joint, how far the hand strays, and how far the last joint turns.
    """
    arm = arm_of(env)
    action = torch.zeros(env.num_envs, *env.agent.controller.single_action_space.shape)
    action[:, 3] = -way
    q, hands = [arm.qpos.cpu()], [arm.ee_pose_at_base.p.cpu()]
    for _ in range(steps):
        env.step(action.to(env.device))
        q.append(arm.qpos.cpu())
        hands.append(arm.ee_pose_at_base.p.cpu())
    changes = (torch.stack(q).diff(dim=0) + math.tau) % (2 * math.tau) - math.tau
    strayed = (torch.stack(hands) - hands[0]).norm(dim=-1).max()
    return changes.abs().max(), strayed, way * changes[..., -1].sum(dim=0)


def place_wrist(env, way, turns_back=0):
    """A few steps short of ±2π, and so that each environment gets there in another step."""
    angles = way * (6.15 - turns_back * math.tau - 0.05 * torch.arange(env.num_envs))
    place_arm(env, torch.cat([BENT_ARM.expand(env.num_envs, -1), angles[:, None]], dim=1))
    return angles


def assert_rolls_on(env):
    for way in (1, -1):
        start = place_wrist(env, way)
        largest_step, strayed, turned = roll(env, way, 25)
        assert largest_step < 0.3
        assert strayed < 0.01
        assert (way * start + turned > math.tau + 0.1).all()


@pairwise
@pytest.mark.parametrize("mode", [TARGET_MODE, "pd_ee_delta_pose"])
def test_fetch_rolls_its_wrist_through_both_ends(make, backend, mode):
    plugin.configure(backend)
    assert_rolls_on(make(mode, "Empty-v1", robot_uids=fetch_with()))


@slow
def test_several_turns_there_and_back(make_one):
    env = make_one(TARGET_MODE, "Empty-v1", robot_uids=fetch_with())
    place_wrist(env, 1)
    for way in (1, -1):
        largest_step, strayed, turned = roll(env, way, 300)
        assert largest_step < 0.3
        assert strayed < 0.01
        assert turned.item() > 2 * math.tau


@pairwise
@pytest.mark.parametrize(
    "interpolate", [False, pytest.param(True, marks=needs_release("3.0.0b12", "interpolation"))]
)
@pytest.mark.parametrize("first_mode", [TARGET_MODE, "pd_joint_delta_pos"])
def test_with_interpolation_or_after_a_joint_mode(make, first_mode, interpolate):
    if make.many and first_mode != TARGET_MODE and release.is_before("3.0.0b12"):
        pytest.skip("this release cannot change the mode of many environments")
    env = make(first_mode, "Empty-v1", robot_uids=fetch_with(interpolate=interpolate))
    env.agent.set_control_mode(TARGET_MODE)
    for way in (1, -1):
        # The same pose of the arm, from which the wrist passes zero instead.
        rolls = []
        for turns_back in (0, 1):
            env.reset(seed=0)
            env.agent.set_control_mode(TARGET_MODE)
            place_wrist(env, way, turns_back)
            rolls.append(roll(env, way, 15))
        assert rolls[1][2].min() > 0.5
        torch.testing.assert_close(*rolls, rtol=0, atol=1e-3)


def test_only_the_arms_joints_stop_wrapping_and_only_in_its_modes(make_one):
    def wrapped(mode):
        env = make_one(mode, "Empty-v1", robot_uids="fetch")
        joints = env.agent.robot.active_joints
        is_free = env.agent.robot.get_qlimits()[0, :, 1].isinf()
        set_qpos(env, torch.where(is_free, 7.0, env.agent.robot.get_qpos()))
        env.scene.step()
        return {joint.name for joint, q in zip(joints, env.agent.robot.get_qpos()[0]) if q < -4}

    of_arm = {"upperarm_roll_joint", "forearm_roll_joint", "wrist_roll_joint"}
    assert wrapped("pd_joint_delta_pos") == {"root_z_rotation_joint", *of_arm}
    assert wrapped(TARGET_MODE) == {"root_z_rotation_joint"}


def test_a_substep_costs_nothing_more(make_many, monkeypatch):
    env = make_many(TARGET_MODE, "Empty-v1", robot_uids="fetch")
    if make_many.path == "physx_cuda":
        pytest.skip("SAPIEN's own system takes no new attributes")
    calls = []
    for name in ("gpu_fetch_articulation_qpos", "gpu_apply_articulation_target_position"):
        monkeypatch.setattr(env.scene.px, name, lambda name=name: calls.append(name))
    env.agent.before_simulation_step()
    assert calls == []


def test_a_turntable_whose_modes_are_derived_from_the_robot(make, tmp_path):
    inertial = (
        '<inertial><mass value="1"/>'
        '<inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/></inertial>'
    )
    path = tmp_path / "turntable.urdf"
    path.write_text(
        '<robot name="turntable">'
        + "".join(f'<link name="{name}">{inertial}</link>' for name in ("base", "plate"))
        + '<joint name="spin" type="continuous"><parent link="base"/><child link="plate"/>'
        '<origin xyz="0 0 0.5"/><axis xyz="1 0 0"/></joint></robot>'
    )
    agent = type("Turntable", (BaseAgent,), {"uid": "turntable", "urdf_path": str(path)})
    plugin.add_ee_modes(agent, "plate")
    env = make(TARGET_MODE, "Empty-v1", robot_uids=agent)
    place_arm(env, torch.tensor([6.0]))
    assert roll(env, 1, 20)[0] < 0.3
    assert arm_of(env).qpos.min() > 7.5


def test_sapiens_pinocchio_model_still_reads_the_robot(make_one):
    env = make_one(TARGET_MODE, "Empty-v1", robot_uids=fetch_with())
    place_wrist(env, 1)
    model, robot = env.agent.robot.create_pinocchio_model(), env.agent.robot
    model.compute_forward_kinematics(robot.get_qpos()[0].numpy())
    pose = model.get_link_pose(arm_of(env).ee_link_idx)
    ours = split_pose((robot.pose.inv() * arm_of(env).ee_pose).raw_pose)
    assert np.max(errors(split_pose(torch.tensor([[*pose.p, *pose.q]])), ours)) < 1e-5
