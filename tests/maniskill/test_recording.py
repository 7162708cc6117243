"""ManiSkill's own tools for demonstrations and deployment, unchanged, with the plugin on."""

import math
import shutil
from importlib import import_module

import h5py
import numpy as np
import pytest
import torch
from mani_skill.trajectory.dataset import ManiSkillTrajectoryDataset
from mani_skill.utils import io_utils
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

import ee_control.maniskill as plugin
from ee_control import EEControlError
from ee_control.backends.versions import installed_version
from ee_control.control.settings import Settings
from ee_control.maniskill import release
from ee_control.maniskill.arm import rotation_field
from tests.maniskill.conftest import _stock
from tests.maniskill.demonstrations import (
    arrays,
    description,
    make_env,
    record_picks,
    recorder,
    replay,
    warnings_of,
)
from tests.support import robots
from tests.support.selection import sampled, slow
from tests.support.sim import arm_action, arm_of, needs_release, with_gripper

pytestmark = sampled

CUBE, TARGET = "env_states/actors/cube", "env_states/controller/arm/target_pose"
needs_controller_state = needs_release("3.0.0b22", "the controller's part of a state")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return record_picks(tmp_path_factory.mktemp("picks") / "picks.h5", [0])


@pytest.fixture
def picks(original, tmp_path):
    shutil.copy(original.with_suffix(".json"), tmp_path)
    return tmp_path / shutil.copy(original, tmp_path)


def record_moves(path, mode="pd_ee_target_delta_pose", steps=4, **arguments):
    env = recorder(make_env(mode, **arguments), path)
    env.reset(seed=3)
    for _ in range(steps):
        env.step(with_gripper(arm_action(arm_of(env.unwrapped), 0.3)))
    env.close()
    return path


@slow
@pytest.mark.parametrize(
    "mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pose", "pd_ee_target_delta_pos"]
)
def test_replay_converts_and_saves_from_the_first_state(picks, mode):
    saved = replay(picks, "-c", mode, "--use-first-env-state")
    before, after = arrays(picks), arrays(saved)
    assert after["success"][-1]
    assert description(saved)["ee_control"]["settings"]["preset"] == "accurate"
    for name in before:
        if name.startswith("env_states"):
            np.testing.assert_allclose(after[name][0], before[name][0], atol=1e-6)
    if "target" in mode and not release.is_before("3.0.0b22"):
        assert np.array_equal(after[TARGET], after["obs"][:, 18:25])


@needs_release("3.0.0b12", "a converter that is a module of its own")
@pytest.mark.parametrize("setting", [{"rotation_vector_actions": True}, {"tool_offset": (0, 0, 1)}])
def test_replay_refuses_to_convert_under_a_setting_that_it_does_not_know(picks, setting):
    plugin.configure("torch", **setting)
    with pytest.raises(EEControlError, match=f"{next(iter(setting))}.*ee-control convert"):
        replay(picks, "-c", "pd_ee_delta_pose")


@needs_controller_state
def test_replay_converts_to_a_joint_mode_with_a_state_too(picks):
    saved = arrays(replay(picks, "-c", "pd_joint_target_delta_pos", "--use-first-env-state"))
    assert np.array_equal(saved["env_states/controller/arm/target_qpos"][0], saved["obs"][0, :7])


@needs_controller_state
@pytest.mark.parametrize("has_target", [True, False], ids=["as recorded", "from an older release"])
def test_replay_repeats_a_target_mode_recording(make, tmp_path, has_target):
    count, backend = (3, "physx_cuda") if make.many else (1, "physx_cpu")
    path = record_moves(tmp_path / "moves.h5", num_envs=count, sim_backend=backend)
    recorded = arrays(path, f"traj_{count - 1}")
    if not has_target:
        with h5py.File(path, "r+") as file:
            for episode in file.values():
                del episode["env_states/controller"]
    options = ("--use-first-env-state", "--allow-failure", "-n", str(count))
    replayed = arrays(replay(path, *options), f"traj_{count - 1}")
    assert np.array_equal(replayed["actions"], recorded["actions"])
    np.testing.assert_allclose(replayed[CUBE][0], recorded[CUBE][0], atol=1e-6)
    np.testing.assert_allclose(replayed[TARGET], recorded[TARGET], atol=1e-5)


def test_a_stock_recording_has_no_note_and_replays_and_loads(tmp_path):
    with _stock():
        path = record_moves(tmp_path / "stock.h5", "pd_ee_delta_pose")
    assert "ee_control" not in description(path)
    saved = replay(path, "--allow-failure")
    stocks, ours = arrays(path), arrays(saved)
    assert ours.keys() == stocks.keys() - {"rewards"}
    np.testing.assert_allclose(ours["obs"][:, :7], stocks["obs"][:, :7], atol=1e-3)
    assert [len(ManiSkillTrajectoryDataset(str(file))) for file in (path, saved)] == [4, 4]


@needs_release("3.0.0b22", "a replay in GPU simulation that this harness can run")
def test_a_stock_cpu_recording_replays_with_many_environments(make_many, tmp_path):
    with _stock():
        path = record_moves(tmp_path / "stock.h5", "pd_ee_delta_pose", steps=20)
    options = ("-b", "physx_cuda", "--use-first-env-state", "--allow-failure")
    saved, warned = warnings_of(lambda: replay(path, *options))
    assert not warned
    assert description(saved)["env_info"]["env_kwargs"]["sim_backend"] == "physx_cuda"
    np.testing.assert_allclose(arrays(saved)["obs"][:, :7], arrays(path)["obs"][:, :7], atol=5e-5)


def test_a_joint_mode_recording_has_no_note(picks):
    assert "ee_control" not in description(picks)


def test_the_note_has_the_environments_settings_in_strict_json(tmp_path):
    plugin.configure(max_joint_step=math.inf, max_iterations=5)
    env = make_env("pd_ee_delta_pose")
    plugin.configure()
    recorder(env, tmp_path / "empty.h5").close()
    note = description(tmp_path / "empty.h5")["ee_control"]
    assert note.pop("settings").items() >= {("max_joint_step", "Infinity"), ("max_iterations", 5)}
    assert note.pop("rotation_field") in ("rot_lower", "rot_upper")
    assert note == {"format_version": 3, "version": installed_version("ee-control") or "unknown"}


def test_another_reader_is_warned_only_when_the_settings_differ(tmp_path):
    plugin.configure(max_iterations=5)
    path = record_moves(tmp_path / "moves.h5")
    assert description(path)["ee_control"]["settings"].keys() == Settings().as_dict().keys()
    assert not warnings_of(lambda: ManiSkillTrajectoryDataset(str(path)))[1]
    plugin.configure()
    _, (message,) = warnings_of(lambda: ManiSkillTrajectoryDataset(str(path)))
    assert f"'max_iterations' was 5 and is {Settings()['max_iterations']}." in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, None),
        (
            {
                "settings": {"max_joint_step": 1, "max_iterations": 12.0},
                "more": 0,
                "version": "0.0.1",
            },
            None,
        ),
        ({"format_version": 4}, "newer ee_control (format 4)"),
        ({"settings": {"later": [1, 2]}}, "later"),
        ({"settings": {"preset": {}}}, "preset"),
        ({"settings": None}, "damaged"),
        ({"format_version": "1"}, "damaged"),
        (None, "damaged"),
    ],
)
def test_notes_of_every_kind_load(tmp_path, changes, words):
    note = {"format_version": 1, "rotation_field": rotation_field.in_use(), "settings": {}}
    data = {"ee_control": None if changes is None else {**note, **changes}}
    data["episodes"] = [{"episode_id": 0, "control_mode": "pd_ee_delta_pose"}]
    io_utils.dump_json(tmp_path / "a.json", data)
    load_json = io_utils.load_json
    loaded, warned = warnings_of(lambda: load_json(tmp_path / "a.json"))
    assert loaded == data
    assert [words in message for message in warned] == ([True] if words else [])
    with _stock():
        assert warnings_of(lambda: load_json(tmp_path / "a.json")) == (data, set())


def test_the_vector_env_resets_and_records_each_environment_on_its_own(make_many, tmp_path):
    path, mode = tmp_path / "vector.h5", "pd_ee_target_delta_pos"
    env = ManiSkillVectorEnv(recorder(make_env(mode, num_envs=3), path))
    env.reset(seed=0)
    arm = arm_of(env.base_env)
    action = torch.tensor([[0.1, 0, 0, 1]] * 3, device=arm.device)
    start = arm._target_pose.p.clone()
    env.base_env._elapsed_steps[0] = 48  # Two steps before its time limit.
    resets = ["final_info" in env.step(action)[-1] for _ in range(2)]
    assert resets == [False, True]
    assert torch.allclose(arm._target_pose.p[0], arm.ee_pose_at_base.p[0], atol=1e-5)
    env.step(action)
    assert (arm._target_pose.p - start)[1:, 0].tolist() == pytest.approx([0.03] * 2, abs=1e-5)
    env.close()
    assert [episode["elapsed_steps"] for episode in description(path)["episodes"]] == [2, 1, 3, 3]
    if not release.is_before("3.0.0b22"):
        for episode in (arrays(path, f"traj_{i}") for i in range(4)):
            assert np.array_equal(episode[TARGET], episode["obs"][:, 18:25])


@needs_release("3.0.0b22", "Sim2RealEnv, with drive targets that it can read,")
@pytest.mark.parametrize("mode", ["pd_ee_delta_pos", "pd_ee_target_delta_pose"])
def test_sim2real_sends_the_targets_for_the_real_robots_joints(mode):
    class Robot(import_module("mani_skill.agents.base_real_agent").BaseRealAgent):
        """Goes to its targets at once."""

        def set_target_qpos(self, qpos):
            self.joints = qpos.clone().reshape(1, -1)

        reset = set_target_qpos

        def get_qpos(self):
            return self.joints

        def get_qvel(self):
            return 0 * self.joints

    def reset(env, seed, options):
        env.sim_env.reset(seed=0)
        # Not where the simulated one is.
        env.agent.reset(torch.cat([robots.PANDA_REST, torch.zeros(2)]))

    sim = make_env(mode, "Empty-v1", robot_uids="panda", reward_mode="none")
    env = import_module("mani_skill.envs.sim2real_env").Sim2RealEnv(sim, Robot(), reset)
    arm = arm_of(sim.unwrapped)
    start, action = arm.ee_pose_at_base.p, torch.zeros(env.action_space.shape)
    action[2] = 0.1
    for _ in range(3):
        env.step(action)
    assert torch.equal(env.agent.joints[:, :7], arm._target_qpos)
    assert (arm.ee_pose_at_base.p - start)[0].tolist() == pytest.approx([0, 0, 0.03], abs=1e-4)
    sim.close()
