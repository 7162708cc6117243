import numpy as np
import pytest
import torch
from mani_skill.agents.robots import Panda
from scipy.spatial.transform import Rotation

from envs import track_pose
from envs.scara import Scara
from tests.support.selection import sampled, slow
from tests.support.sim import MODES, TORQUE_MODES, VARIABLE, needs_release

pytestmark = sampled

TRACK, PUSH = "TrackPose-v1", "PushCubeScara-v1"
needs_small_arms = needs_release("3.0.0b22", "these versions of the SO-100 and Koch")


def chase(env, obs):
    """A proportional policy. ManiSkill's rotation scale is negative."""
    action = torch.zeros(env.num_envs, *env.single_action_space.shape, device=env.device)
    action[:, :3], action[:, 3:6] = 20 * obs[:, -6:-3], -20 * obs[:, -3:]
    return action


def follow(env, steps):
    obs = env.get_obs()
    for _ in range(steps):
        obs, reward, terminated, _, info = env.step(chase(env, obs))
    return obs, reward, terminated, info


@pytest.mark.parametrize(
    "robot",
    [
        "panda",
        "fetch",
        "scara",
        pytest.param("so100", marks=needs_small_arms),
        pytest.param("koch-v1.1", marks=needs_small_arms),
    ],
)
def test_each_arm_can_track_the_goal(make, robot, monkeypatch):
    monkeypatch.setenv("EE_CONTROL_BACKEND", "torch")  # Building a kernel for each takes longer.
    env = make(task=TRACK, robot_uids=robot, num_envs=2 if make.many else 1)
    start = env.marker.pose.p.clone()
    _, first_reward, _, _ = follow(env, 1)
    assert not follow(env, track_pose.EPISODE_STEPS - 2)[2].any()
    _, reward, terminated, info = follow(env, 1)
    assert info["success"].all(), info
    assert terminated.all()
    assert (reward > first_reward).all()
    assert ((env.marker.pose.p - start).norm(dim=1) > 0.005).all()
    torch.testing.assert_close(
        (env.marker.pose.p - env.hand.pose.p).norm(dim=1), info["distance_m"]
    )


def test_standing_still_fails(make_one):
    env = make_one(task=TRACK)
    for _ in range(track_pose.EPISODE_STEPS):
        _, reward, _, _, info = env.step(torch.zeros(1, 7))
    assert not info["success"]
    assert 0 < reward < 0.6


def test_the_displacement_is_scipys():
    poses = torch.randn(2, 100, 7, dtype=torch.float64)
    poses[..., 3:] /= poses[..., 3:].norm(dim=-1, keepdim=True)
    poses[1, 0] = poses[0, 0]
    start, end = (Rotation.from_quat(pose[:, [4, 5, 6, 3]].numpy()) for pose in poses)
    expected = np.hstack([(poses[1] - poses[0])[:, :3], (end * start.inv()).as_rotvec()])
    np.testing.assert_allclose(track_pose._displacement(*poses), expected, atol=1e-9)


def test_a_restored_state_has_its_goal(make):
    env = make(task=TRACK)
    state, obs = env.get_state_dict(), env.get_obs()
    env.reset(seed=1)
    assert not torch.allclose(env.get_obs(), obs, atol=0.01)
    env.set_state_dict(state)
    torch.testing.assert_close(env.get_obs(), obs)


@pytest.mark.parametrize("task", [TRACK, PUSH])
def test_a_partial_reset_restarts_only_its_environments(make_many, task):
    env, twin = make_many(task=task), make_many(task=task)
    start = env.get_obs()
    action = torch.full((3, *env.single_action_space.shape), 0.3, device=env.device)
    for each in (env, twin) * 4:
        before = each.step(action)[0]
    obs, _ = env.reset(options={"env_idx": torch.tensor([1], device=env.device)})
    joints = 2 * env.agent.robot.max_dof
    torch.testing.assert_close(obs[1, :joints], start[1, :joints])
    assert not torch.allclose(obs[1, joints:], start[1, joints:], atol=1e-3)
    torch.testing.assert_close(obs[[0, 2]], before[[0, 2]])
    # Any reset writes every environment's state back to PhysX, which rounds; so the twin has one.
    twin.reset(options={"env_idx": torch.tensor([0], device=env.device)})
    assert torch.equal(env.step(action)[0][2], twin.step(action)[0][2])


def test_an_unsuitable_robot_is_told_what_it_lacks(make_one):
    class JointsOnly(Scara):
        @property
        def _controller_configs(self):
            return super()._controller_configs

    with pytest.raises(ValueError, match="add_ee_modes adds it"):
        make_one("pd_joint_pos", TRACK, robot_uids=JointsOnly)
    with pytest.raises(ValueError, match='keyframe "rest"'):
        make_one(task=TRACK, robot_uids=type("Restless", (Panda,), {"keyframes": {}}))


@slow
def test_the_scara_pushes_the_cube_onto_the_mark(make):
    env = make("pd_ee_delta_pos", PUSH)
    assert env.agent.supported_control_modes == ["pd_joint_pos", *MODES, *TORQUE_MODES, VARIABLE]
    assert not env.evaluate()["success"].any()
    rewards = []
    for step in range(60):
        cube, paddle = env.cube.pose.p, env.paddle.pose.p
        if step < 15:
            move = cube - paddle - cube.new_tensor([0.04, 0, 0])
        else:  # Friction against the paddle carries the cube sideways too.
            move = 0.3 * (env.mark.pose.p - cube)
            move[:, 2] = 0
        _, reward, _, _, info = env.step(move / 0.1)
        rewards.append(reward)
    assert info["success"].all(), info
    assert (rewards[0] < 0.5).all()
    assert (reward == 1).all()
