"""``ActionFormatWrapper`` as an environment: its spaces, gripper, episodes and bad input."""

import math

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from mani_skill.utils.wrappers import RecordEpisode
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from ee_control import ActionFormat, EEControlError
from ee_control.maniskill import ActionFormatWrapper
from tests.maniskill.policies import TWIST, assert_at, chunk_along, hand_of, path_from, rows_of
from tests.support import formats
from tests.support.selection import sampled
from tests.support.sim import set_qpos

pytestmark = sampled
DELTA, IMPEDANCE = "pd_ee_delta_pose", "impedance_ee_delta_pose"


@pytest.mark.parametrize(
    ("name", "robot", "joint_range"),
    [
        ("xvla_libero", "panda", None),
        ("lerobot_teleop", "panda", None),
        ("simpler_google_robot", "fetch", None),
        ("robotwin", "panda", (0.04, 0.0)),
    ],
)
def test_the_fingers_close_and_open(make_one, name, robot, joint_range):
    format = ActionFormat.preset(name)
    task = make_one(robot_uids=robot)
    env = ActionFormatWrapper(task, format, gripper_joint_range=joint_range)
    stays = chunk_along(format, [hand_of(env, format.frame == "world")] * 16)
    closes, opens = {"xvla_libero": (1, 0), "lerobot_teleop": (-2, 2)}.get(name, (0, 1))
    closes, opens = (opens, closes) if joint_range else (closes, opens)
    fingers, gaps = (task.agent.finger1_link, task.agent.finger2_link), []
    for number in (opens, closes, opens):
        stays[..., -1] = number
        env.step(stays)
        gaps.append(float((fingers[0].pose.p - fingers[1].pose.p).norm()))
    assert gaps[2] - gaps[1] > 0.07


@pytest.mark.parametrize(("name", "chunk_length"), [("umi", None), ("maniskill", 3)])
def test_its_action_space_is_true(make, name, chunk_length):
    env = ActionFormatWrapper(task := make(), name, chunk_length=chunk_length)
    single = (*[3] * bool(chunk_length), 10 if name == "umi" else 7)
    assert env.single_action_space.shape == single
    assert env.action_space.shape == (*task.action_space.shape[:-1], *single)
    assert env.action_space.is_bounded() == (name == "maniskill")
    env.action_space.seed(0)
    obs, reward, *_, info = env.step(env.action_space.sample())
    assert obs.isfinite().all()
    assert reward.shape == (task.num_envs,)
    assert (task.elapsed_steps == (chunk_length or 1)).all()
    assert not info["action_format"]["invalid"].any()


def ending_first_row_at(task, step):
    """It succeeds in that one step only, and every step earns 1."""
    stock, first = task.evaluate, torch.arange(task.num_envs, device=task.device) == 0
    task.evaluate = lambda: {**stock(), "success": first & (task.elapsed_steps == step)}
    task.get_reward = lambda **_: torch.ones(task.num_envs, device=task.device)
    return first


@pytest.mark.parametrize(
    ("mode", "vector_is_inside"), [(DELTA, True), (IMPEDANCE, True), (DELTA, False)]
)
def test_an_episode_that_ends_within_a_chunk(make_many, mode, vector_is_inside):
    format, task = ActionFormat.preset("simpler_widowx"), make_many(mode)
    if vector_is_inside:
        env = ActionFormatWrapper(ManiSkillVectorEnv(task, task.num_envs), format)
    else:
        env = ManiSkillVectorEnv(ActionFormatWrapper(task, format), task.num_envs)
    assert env.single_action_space.shape == (7,)
    env.reset(seed=0)
    first, path = ending_first_row_at(task, 6), path_from(hand_of(env))
    _, reward, terminated, _, info = env.step(chunk_along(format, path, opening=0.0))

    assert reward.tolist() == [6, 16, 16]
    for flags in (terminated, info["_final_info"], info["final_info"]["success"]):
        assert torch.equal(flags, first)
    assert_at(rows_of(hand_of(env), [1, 2]), rows_of(path[-1], [1, 2]))
    # The new episode got nothing of the old chunk, and starts from its own hand.
    assert task.agent.robot.get_qvel()[0].abs().max() < 1e-2
    assert task.agent.robot.get_qpos()[0, -1] > 0.039
    del task.evaluate
    env.step(chunk_along(format, path := path_from(hand_of(env), -TWIST / 2)))
    assert_at(hand_of(env), path[-1])


@pytest.mark.parametrize("inside", [True, False])
def test_a_recording_has_the_actions_of_its_side(make, tmp_path, inside):
    def recorded(env):
        return RecordEpisode(env, str(tmp_path), trajectory_name="chunks", save_video=False)

    format, task = ActionFormat.preset("umi"), make()
    env = ActionFormatWrapper(recorded(task) if inside else task, format, chunk_length=16)
    env = env if inside else recorded(env)
    env.reset(seed=0)
    chunk = chunk_along(format, path := path_from(hand_of(env)))
    env.step(chunk.to(task.device))
    env.close()
    with h5py.File(tmp_path / "chunks.h5") as file:
        actions = np.stack([episode["actions"] for episode in file.values()])
    if not inside:
        np.testing.assert_array_equal(actions[:, 0], chunk)
        return
    again = make()
    for action in torch.tensor(actions, device=again.device).unbind(1):
        again.step(action)
    assert_at(hand_of(again), path[-1])


def test_a_chunk_can_be_sent_action_by_action(make_one):
    format = ActionFormat.preset("lerobot_teleop")
    env = ActionFormatWrapper(make_one(), format, starts_chunks=False)
    for sign in (1, -1):
        env.start_chunk()
        for action in chunk_along(format, path := path_from(hand_of(env), sign * TWIST))[0]:
            env.step(action.numpy())
        assert_at(hand_of(env), path[-1])


@pytest.mark.parametrize("mode", [DELTA, IMPEDANCE])
def test_a_bad_action_holds_its_row_and_a_far_one_saturates(make_many, mode):
    format = ActionFormat("target", rotation="quaternion_wxyz")
    env = ActionFormatWrapper(task := make_many(mode), format)
    start = hand_of(env)
    chunk = chunk_along(format, path_from(start))
    chunk[0, :8, 3:7], chunk[0, 8:, -1], chunk[1, 0, 2] = 0.0, math.nan, 0.3
    flags = env.step(chunk)[-1]["action_format"]
    assert flags["invalid"].tolist() == [True, False, False]
    assert flags["saturated"].tolist() == [False, True, False]
    assert_at(rows_of(hand_of(env), [0]), rows_of(start, [0]), 1e-4, 0.01)
    assert task.agent.robot.get_qpos()[0, -1] > 0.039


@pytest.mark.parametrize("mode", [DELTA, IMPEDANCE])
def test_it_starts_afresh_after_the_robot_is_placed_or_rebuilt(make_one, mode):
    format = ActionFormat("target")
    env = ActionFormatWrapper(task := make_one(mode), format)

    def placed():
        set_qpos(task, task.agent.robot.get_qpos() + torch.tensor([0.3] + [0.0] * 8))

    for change in (lambda: None, placed, lambda: env.reset(options={"reconfigure": True})):
        change()
        env.step(chunk_along(format, path := path_from(hand_of(env), TWIST / 2)))
        assert_at(hand_of(env), path[-1])


def test_an_exported_arm_takes_the_same_format(make_one):
    """Its targets are where the wrapper's hand gets to."""
    format, task = ActionFormat.preset("umi"), make_one()
    arm = task.agent.controller.controllers["arm"]
    controller, q, start = arm.export().with_format(format), arm.qpos.clone(), hand_of(task)
    chunk, state = chunk_along(format, path_from(start)), controller.reset(q)
    for action in chunk.unbind(1):
        q, state = controller.step(q, action[:, :-1], state)
    ActionFormatWrapper(task, format).step(chunk)
    arrived = hand_of(task)
    set_qpos(task, torch.cat([q, torch.zeros(1, 2)], dim=1))
    assert_at(hand_of(task), arrived)
    assert_at(hand_of(task), formats.PRESETS["umi"](chunk[:, -1, :-1].numpy(), start, None), 1e-4)


class Twice(gym.Wrapper):
    def step(self, action):
        return [self.env.step(action) for _ in range(2)][-1]


def test_what_it_cannot_serve_is_refused(make_one):
    task = make_one()
    for env, options, words in [
        ("PickCube-v1", {}, "takes a ManiSkill environment"),
        (make_one("pd_joint_pos"), {}, "mode 'pd_joint_pos' has 0"),
        (make_one("pd_ee_delta_pos"), {}, "cannot turn the hand"),
        (make_one(task="TwoRobotPickCube-v1"), {}, "one robot with one arm"),
        (task, {"chunk_length": 0}, "chunk_length"),
        (task, {"gripper_joint_range": (1, 1)}, "two different numbers"),
    ]:
        with pytest.raises(EEControlError, match=words):
            ActionFormatWrapper(env, ActionFormat(), **options)
    for action in (torch.zeros(1, 6), torch.zeros(2, 7), torch.zeros(1, 0, 7), torch.zeros(())):
        with pytest.raises(EEControlError, match=r"must have shape \(1, 7\) or \(1, H, 7\)"):
            ActionFormatWrapper(task, ActionFormat()).step(action)
    with pytest.raises(EEControlError, match="repeats each action"):
        ActionFormatWrapper(Twice(task), ActionFormat()).step(torch.zeros(7))
