"""Rotation actions follow the installed ManiSkill, whether it scales by rot_lower or rot_upper."""

import pytest
import torch
from mani_skill.utils.structs import Pose

import ee_control.maniskill as plugin
from benchmarks.reference import errors, landed, split_pose
from ee_control.cli import demo
from tests.maniskill.test_overrides import our_warnings
from tests.support import robots
from tests.support.selection import pairwise, sampled
from tests.support.sim import (
    arm_action,
    arm_of,
    hand_at_drive_targets,
    panda_with,
    place_arm,
    scale_rotations_by,
    stock_goal,
)

pytestmark = sampled(make="many on cpu")


@pytest.fixture(params=["rot_lower", "rot_upper"], autouse=True)
def field(request, monkeypatch):
    scale_rotations_by(request.param, monkeypatch)
    return request.param


@pairwise
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose"])
def test_the_kernel_and_the_conversions_turn_as_stock_does(make, field, mode):
    with our_warnings() as warned:
        env = make(mode, "Empty-v1", robot_uids=panda_with(rot_lower=-0.05, rot_upper=0.15))
        place_arm(env, robots.PANDA_REST)
        arm = arm_of(env)
        for factor in (1, -0.5):
            setattr(arm.config, field, factor * getattr(arm.config, field))
            action = arm_action(arm, 0.5)
            goal = stock_goal(arm, action)
            back = plugin.joint_targets_to_action(env, plugin.action_to_joint_targets(env, action))
            assert torch.allclose(back.action, action, atol=5e-3) and not back.saturated.any()
            arm.set_action(action)
            assert landed(*errors(hand_at_drive_targets(env), split_pose(goal))).all()
    assert warned == [] and arm._adapter.route.name == "kernel"


def test_move_to_pose_turns_the_hand(make):
    env = make()
    turn = Pose.create_from_pq(q=torch.tensor([0.97, 0, 0, 0.24], device=env.device))
    assert plugin.move_to_pose(env, env.agent.tcp.pose * turn).arrived.all()


def test_the_demos_pick_lines_up_with_the_cube(make_one):
    env = make_one()
    for step in range(demo.STEPS):
        info = env.step(demo.pick_action(env, step))[-1]
        if step == 20:
            assert demo.pick_action(env, step)[0, 5].abs() < 0.5
    assert info["success"].all()
