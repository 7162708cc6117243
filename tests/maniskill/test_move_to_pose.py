"""``move_to_pose``, judged by the simulator's own pose of the hand after every step."""

import math

import gymnasium as gym
import numpy as np
import pytest
import sapien
import torch
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv
from scipy.spatial.transform import Rotation

from benchmarks.reference import split_pose
from ee_control.errors import InputError
from ee_control.maniskill import move_to_pose
from tests.maniskill.test_several_tips import tips_of, two_arms  # noqa: F401
from tests.support.selection import sampled, slow
from tests.support.sim import MODES, arm_of, needs_release, set_qpos

pytestmark = sampled(make="many on cpu")

# Of different lengths, so that the environments finish at different times.
MOVES_M = np.array([[0.08, -0.15, 0.1], [-0.05, 0.03, 0.02], [0.0, 0.1, -0.08]])
TURNS_RAD = np.array([[0.0, 0.2, 0.5], [0.2, 0.0, -0.7], [0.0, 0.0, 0.0]])


class Watched(gym.Wrapper):
    """Keeps the hand's world pose after each step."""

    def __init__(self, env):
        super().__init__(env)
        self.poses = [hand(env)]

    def step(self, action):
        self.last_step = super().step(action)
        self.poses.append(hand(self.env))
        return self.last_step

    def positions(self):
        """``(steps + 1, num_envs, 3)``"""
        return torch.stack(self.poses)[..., :3].double().numpy()

    def top_speeds(self):
        """m/s and rad/s."""
        steps = np.array([apart(a, b) for a, b in zip(self.poses, self.poses[1:])])
        return steps.max(axis=(0, 2)) * self.unwrapped.control_freq


def hand(env):
    return env.unwrapped.agent.tcp.pose.raw_pose.cpu().clone()


def apart(a, b):
    """``(2, rows)`` metres and radians."""
    (p, r), (other_p, other_r) = (split_pose(x.reshape(-1, 7)) for x in (a, b))
    return np.array([np.linalg.norm(p - other_p, axis=1), (r * other_r.inv()).magnitude()])


def moved(poses, moves_m=MOVES_M, turns_rad=TURNS_RAD):
    position, rotation = split_pose(poses)
    xyzw = (Rotation.from_rotvec(turns_rad[: len(poses)]) * rotation).as_quat()
    return torch.tensor(np.hstack([position + moves_m[: len(poses)], np.roll(xyzw, 1, 1)])).float()


def off_line_m(watched, goal):
    path = watched.positions() - watched.positions()[0]
    direction = goal[:, :3].numpy() - watched.positions()[0]
    direction /= np.linalg.norm(direction, axis=1, keepdims=True)
    return np.linalg.norm(np.cross(path, direction), axis=-1).max()


@pytest.mark.parametrize("mode", [*MODES, "pd_joint_pos", "pd_joint_delta_pos"])
def test_each_hand_goes_straight_to_its_goal_within_the_speed_limits(make, mode):
    env = Watched(make(mode))
    start, goal = hand(env), moved(hand(env))
    result = move_to_pose(env, goal, max_linear_speed=0.2, max_angular_speed=0.6)
    assert result.arrived.all() and not result.blocked.any() and not result.was_reset.any()
    assert result.steps == len(env.poses) - 1 and result.last_step is env.last_step
    assert apart(hand(env), goal)[0].max() <= 0.002
    assert (
        apart(hand(env), start if "ee" in mode and mode.endswith("pos") else goal)[1].max() <= 0.02
    )
    assert off_line_m(env, goal) < 0.002
    linear, angular = env.top_speeds()
    assert 0.15 < linear <= 0.2 and angular <= 0.6


def test_a_long_turn_takes_the_short_way_at_the_angular_limit(make_one):
    env = Watched(make_one("pd_ee_target_delta_pose"))
    goal = moved(hand(env), 0 * MOVES_M, np.array([[0.0, 0.0, 1.5]]))
    goal[:, 3:] *= -3.0  # The same orientation.
    assert move_to_pose(env, goal).arrived.all()
    assert 0.8 < env.top_speeds()[1] <= 1.0
    assert sum(apart(a, b)[1, 0] for a, b in zip(env.poses, env.poses[1:])) < 1.55
    assert np.linalg.norm(env.positions() - env.positions()[0], axis=-1).max() < 0.002


@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose"])
def test_a_speed_beyond_the_actions_range_still_gives_a_line(make_one, mode):
    env = Watched(make_one(mode))
    goal = moved(hand(env), np.array([[-0.1, -0.3, 0.2]]))
    assert move_to_pose(env, goal, max_linear_speed=50, max_angular_speed=50).arrived.all()
    assert off_line_m(env, goal) < 0.01


@slow
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pos"])
def test_only_the_goal_out_of_reach_is_blocked(make_many, mode):
    env = Watched(make_many(mode))
    goal = moved(hand(env))
    goal[1, 0] += 0.4
    result = move_to_pose(env, goal)
    assert result.arrived.tolist() == [True, False, True]
    assert result.blocked.tolist() == [False, True, False]
    assert apart(hand(env), goal)[0, [0, 2]].max() <= 0.002
    assert hand(env)[1, 0] > env.poses[0][1, 0] + 0.1  # It went as far as it could.
    assert env.top_speeds()[0] <= 0.25
    assert move_to_pose(env, env.poses[0]).arrived.all()


@slow
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose"])
def test_the_hand_slides_along_the_workspace_to_below_its_goal(make, mode):
    env = Watched(make(mode))
    arm = arm_of(env.unwrapped)
    start = arm.ee_pose_at_base.raw_pose.cpu().clone()
    ceiling_m = float(start[:, 2].max()) + 0.02
    arm.configure(workspace=((-math.inf,) * 3, (math.inf, math.inf, ceiling_m)))
    goal = moved(start, np.array([[0.0, 0.2, 0.2], [0.0, -0.1, 0.0], [0.0, 0.0, 0.2]]))
    result = move_to_pose(env, goal, frame="base")
    assert result.blocked.tolist() == [True, False, True][: len(goal)]
    assert torch.equal(result.arrived, ~result.blocked)
    goal[:, 2].clamp_(max=ceiling_m)
    assert apart(arm.ee_pose_at_base.raw_pose.cpu(), goal)[0].max() < 0.01
    assert env.top_speeds()[0] <= 0.25


def test_a_hand_that_the_table_stops_is_blocked_and_does_not_wind_up(make_one):
    env = make_one("pd_ee_target_delta_pose")
    goal = moved(hand(env), np.array([[0.0, 0.2, -0.5]]), 0 * TURNS_RAD)
    assert move_to_pose(env, goal, gripper=-1).blocked.all()
    arm = arm_of(env)
    assert hand(env)[0, 2] < 0.02
    assert (arm._target_pose.p - arm.ee_pose_at_base.p).norm() < 0.05


def test_a_hand_that_is_pushed_off_the_line_still_arrives(make_one):
    class Pushed(Watched):
        def step(self, action):
            if 5 <= len(self.poses) < 8:
                action = action.clone()
                action[:, 0] -= 0.6
            return super().step(action)

    env = Pushed(make_one())
    goal = moved(hand(env), np.array([[0.0, 0.3, 0.0]]))
    assert move_to_pose(env, goal).arrived.all()
    assert off_line_m(env, goal) > 0.03 and apart(hand(env), goal)[0] <= 0.002


@slow
def test_an_arm_slower_than_asked_is_not_blocked(make_one):
    env = Watched(make_one())
    arm_of(env.unwrapped).configure(max_joint_velocity=0.3)
    goal = moved(hand(env))
    assert move_to_pose(env, goal).arrived.all()
    assert env.top_speeds()[0] < 0.15 and apart(hand(env), goal)[0] <= 0.002


def test_the_gripper_does_as_told_and_otherwise_keeps_its_target(make_many):
    env = make_many()
    move_to_pose(env, env.agent.tcp.pose, gripper=[-1.0, 1.0, -1.0], min_steps=8)
    assert env.elapsed_steps.tolist() == [8] * 3
    move_to_pose(env, moved(hand(env)))
    fingers_m = env.agent.robot.get_qpos()[:, -1].cpu()
    torch.testing.assert_close(fingers_m, torch.tensor([0.0, 0.04, 0.0]), atol=1e-3, rtol=0)


def test_one_goal_serves_all_environments_also_with_a_turned_base(make):
    env = make()
    env.agent.robot.set_pose(sapien.Pose([-0.6, 0.1, 0.0], [math.cos(0.2), 0, 0, math.sin(0.2)]))
    set_qpos(env, env.agent.robot.get_qpos().clone())  # That applies the pose too.
    goal = torch.tensor([[-0.05, 0.2, 0.2, 0.0, 1.0, 0.0, 0.0]])
    assert move_to_pose(env, sapien.Pose(goal[0, :3], goal[0, 3:])).arrived.all()
    assert (apart(hand(env), goal.expand(env.num_envs, 7)).max(axis=1) <= [0.002, 0.02]).all()


@slow
def test_an_axis_without_weight_does_not_count(make_one):
    env = make_one()
    arm_of(env).configure(axis_weights=(1, 1, 1, 1, 1, 0))
    goal = moved(hand(env), turns_rad=np.array([[0.0, 0.0, 0.8]]))
    assert move_to_pose(env, goal).arrived.all()
    metres, radians = apart(hand(env), goal)
    assert metres <= 0.002 and radians > 0.3


@needs_release("3.0.0b22", "Fetch's root_link_name")
def test_fetchs_base_and_body_stay_still(make_one):
    env = make_one(task="Empty-v1", robot_uids="fetch")
    set_qpos(env, torch.tensor(env.agent.keyframes["rest"].qpos).float()[None])
    env.agent.controller.reset()
    goal, before = (
        moved(hand(env), -MOVES_M / 2, -TURNS_RAD / 2),
        env.agent.robot.get_qpos().clone(),
    )
    assert move_to_pose(env, goal).arrived.all()
    assert apart(hand(env), goal)[0] <= 0.002
    change = (env.agent.robot.get_qpos() - before)[0].abs()
    change[arm_of(env).active_joint_indices.long()] = 0
    assert change.max() < 0.005


def test_two_tips_reach_their_own_goals(two_arms, monkeypatch):  # noqa: F811
    monkeypatch.setenv("EE_CONTROL_BACKEND", "torch")
    env = two_arms("pd_ee_delta_pose")
    goal = tips_of(env)
    goal[..., :3] += goal.new_tensor([[-0.04, 0.03, 0.0], [-0.02, -0.03, -0.03]])
    assert move_to_pose(env, goal, frame="base").arrived.all()
    assert (apart(tips_of(env).cpu(), goal.cpu()).max(axis=1) <= [0.002, 0.02]).all()
    with pytest.raises(InputError, match="gripper must be None"):
        move_to_pose(env, goal, frame="base", gripper=1.0)


def test_a_reset_ends_only_that_environments_move(make_many):
    class Resetting(Watched):
        def step(self, action):
            result = super().step(action)
            if len(self.poses) == 5:
                self.env.reset(options={"env_idx": torch.tensor([1], device=action.device)})
                self.after_reset = hand(self.env)
            return result

    env = Resetting(make_many())
    result = move_to_pose(env, moved(hand(env)), gripper=-1)
    assert result.was_reset.tolist() == [False, True, False]
    assert result.arrived.tolist() == [True, False, True] and not result.blocked.any()
    assert apart(hand(env), env.after_reset)[0, 1] < 0.002
    assert env.unwrapped.agent.robot.get_qpos()[1, -1] > 0.039


def test_maniskills_vector_env_ends_the_move_at_its_time_limit(make_one):
    env = make_one()
    timed = gym.make(env.spec.id, **{**env.spec.kwargs, "max_episode_steps": 5})
    vector = ManiSkillVectorEnv(timed)
    vector.reset(seed=0)
    result = move_to_pose(vector, moved(hand(env)))
    vector.close()
    assert result.was_reset.all() and result.steps == 5 and not result.arrived.any()


def test_bad_arguments_are_refused_before_any_step(make_many):
    env = make_many()
    here = hand(env)
    with_nan, without_turn = here.clone(), here.clone()
    with_nan[2, 0], without_turn[1, 3:] = math.nan, 0.0
    for arguments, words in [
        ({"goal": here[:, :4]}, "wxyz quaternion, in the world frame"),
        ({"goal": here[:2]}, "one for each of the 3 environments"),
        ({"goal": "cube"}, "goal must be a tensor or an array"),
        ({"goal": with_nan}, "must be finite.*environment 2"),
        ({"goal": without_turn}, "not zero.*environment 1"),
        ({"frame": "root"}, "Valid choices: 'world', 'base'"),
        ({"path": "around"}, "Valid choices: 'straight', 'planned'"),
        ({"gripper": [1.0, 1.0]}, r"\(3,\) or \(3, 1\)"),
        ({"gripper": math.nan}, "NaN"),
        ({"max_linear_speed": 0}, "max_linear_speed must be a positive"),
        ({"max_angular_speed": math.inf}, "radians a second, not inf"),
        ({"tolerance": 0.01}, r"pair \(metres, radians\)"),
        ({"tolerance": (0.01, -1)}, r"tolerance\[1\]"),
        ({"min_steps": 0}, "from 1 up"),
        ({"env": arm_of(env)}, "environment to step"),
    ]:
        with pytest.raises(InputError, match=words):
            move_to_pose(**{"env": env, "goal": here, **arguments})
    assert not env.elapsed_steps.any()


def test_a_velocity_mode_is_refused_with_the_modes_that_work(make_one):
    env = make_one("pd_joint_vel")
    with pytest.raises(InputError, match=r"in 'pd_joint_vel'.*'pd_joint_pos'.*'pd_ee_delta_pose'"):
        move_to_pose(env, hand(env))


def test_two_robots_are_refused(make_one):
    env = make_one(task="TwoRobotPickCube-v1")
    with pytest.raises(InputError, match="one robot with one arm"):
        move_to_pose(env, [0, 0, 0.2, 0, 1, 0, 0])


def test_a_wrapper_that_repeats_actions_is_refused(make_one):
    class Repeating(gym.Wrapper):
        def step(self, action):
            super().step(action)
            return super().step(action)

    env = Repeating(make_one())
    with pytest.raises(InputError, match="repeats each action"):
        move_to_pose(env, moved(hand(env)))
