"""Why ``move_to_pose`` says that a hand is blocked, and goals that are a position alone."""

import math
import pickle

import numpy as np
import pytest
import torch

from ee_control.maniskill import move_to_pose
from ee_control.maniskill.arm.lookup import arm_of
from tests.maniskill.test_move_to_pose import apart, hand, moved
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release, set_qpos

pytestmark = sampled(make="many on cpu")
needs_so100 = needs_release("3.0.0b22", "the SO-100")


def test_each_environment_has_its_own_reason(make_many):
    env = make_many()
    moves_m = np.array([[0.6, 0.0, 0.2], [0.0, 0.05, 0.0], [0.0, 0.25, -0.3]])
    result = move_to_pose(env, moved(hand(env), moves_m, 0 * moves_m), max_linear_speed=0.5)
    assert result.reason == ["out of reach", None, "contact"]


@slow
def test_a_stretched_arm_that_could_still_turn_is_out_of_reach(make_one):
    env = make_one()
    goal = moved(hand(env), np.array([[0.0, 0.0, 0.25]]), np.array([[0.0, 1.6, 0.0]]))
    assert move_to_pose(env, goal, max_angular_speed=2.0).reason == ["out of reach"]


def test_the_result_still_unpacks_as_five(make_one):
    env = make_one()
    arrived, blocked, was_reset, steps, last_step = result = move_to_pose(env, hand(env))
    assert arrived and not (blocked or was_reset)
    assert steps == env.elapsed_steps and len(last_step) == 5
    assert pickle.loads(pickle.dumps(result)).reason == [None] and "reason=[None]" in repr(result)


@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_joint_pos"])
@pytest.mark.parametrize(
    ("joint", "x_m", "z_m", "turn"), [(6, 0, 0.15, (0, 0, -2.9)), (5, -0.15, 0.25, (0, -2.2, 0))]
)
def test_the_joint_at_its_limit_is_named(make_one, mode, joint, x_m, z_m, turn):
    env = make_one(mode)
    goal = moved(hand(env), np.array([[x_m, 0.0, z_m]]), np.array([turn]))
    result = move_to_pose(env, goal, max_angular_speed=2.0)
    assert result.reason == [f"joint limit: panda_joint{joint + 1}"]
    robot = env.agent.robot
    assert (robot.get_qlimits()[0, joint] - robot.get_qpos()[0, joint]).abs().min() < 0.02


@slow
def test_an_obstacle_and_the_workspace_are_named(make_one):
    env = make_one()
    goal = moved(hand(env), np.array([[0.0, 0.25, -0.3]]), np.zeros((1, 3)))
    arm_of(env).configure(workspace=((-1, -1, 0.1), (1, 1, 1)))
    assert move_to_pose(env, goal).reason == ["out of reach: workspace"]
    arm_of(env).configure(workspace=None, obstacles="static")
    assert move_to_pose(env, goal).reason == ["obstacle: table-workspace"]


@slow
def test_drives_that_are_too_weak_are_no_contact(make_one):
    env = make_one("pd_joint_pos")
    for joint in env.agent.robot.active_joints[:7]:
        joint.set_drive_properties(1e3, 1e2, force_limit=1e-4)
    assert move_to_pose(env, moved(hand(env))).reason == ["stalled"]


def test_a_panda_that_is_given_a_position_keeps_its_orientation(make):
    env = make()
    start, goal = hand(env), moved(hand(env))
    assert move_to_pose(env, goal[:, :3]).arrived.all()
    assert apart(hand(env), goal)[0].max() <= 0.002 and apart(hand(env), start)[1].max() < 0.01


def so100(make, mode):
    env = make(mode, "Empty-v1", robot_uids="so100")
    set_qpos(env, torch.tensor([[0.0, 0.0, 0.0, 0.8, 0.0, 0.0]]))
    env.agent.controller.reset()
    goal = arm_of(env).ee_pose.raw_pose.clone()
    goal[:, :3] += torch.tensor([-0.05, 0.12, 0.03])
    return env, goal


@slow
@needs_so100
@pytest.mark.parametrize("path", ["straight", "planned"])
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_joint_delta_pos"])
def test_five_joints_reach_a_position_but_not_every_orientation(make_one, mode, path):
    env, goal = so100(make_one, mode)
    assert move_to_pose(env, goal, path=path).reason == ["out of reach: orientation"]
    env, goal = so100(make_one, mode)
    assert move_to_pose(env, goal[0, :3], path=path).reason == [None]
    assert math.dist(arm_of(env).ee_link.pose.p[0], goal[0, :3]) <= 0.002


@slow
@needs_so100
def test_a_gripper_in_the_arms_own_joint_controller_does_as_told(make_one):
    env, goal = so100(make_one, "pd_joint_pos")
    move_to_pose(env, goal[:, :3], gripper=0.5)
    move_to_pose(env, goal[:, :3], min_steps=10)
    assert float(env.agent.robot.get_qpos()[0, 5]) == pytest.approx(0.5, abs=0.01)
