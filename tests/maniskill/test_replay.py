"""Replaying and merging heed what each episode was recorded with."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from mani_skill.trajectory import merge_trajectory
from mani_skill.trajectory.dataset import ManiSkillTrajectoryDataset
from mani_skill.utils import io_utils

import ee_control.maniskill as plugin
from ee_control import EEControlError
from ee_control.maniskill import status
from tests.maniskill.conftest import _stock
from tests.maniskill.demonstrations import (
    arrays,
    description,
    edit_description,
    make_env,
    recorder,
    replay,
    warnings_of,
)
from tests.support.selection import sampled, slow
from tests.support.sim import arm_of, needs_release, scale_rotations_by

pytestmark = sampled

SETTINGS = {"max_joint_velocity": 0.5, "rotation_vector_actions": True}
ACTIONS = torch.tensor([0.2, 0.3, 0.2, 0.5, -0.4, 0.6, 1.0]).repeat(12, 1)
ACTIONS[8:, :6] = 0
MERGE = "merge_h5" if hasattr(merge_trajectory, "merge_h5") else "merge_trajectories"
needs_batches = needs_release("3.0.0b22", "a replay in GPU simulation that this harness can run")


def record(path, *own, mode="pd_ee_delta_pose", **settings):
    """An episode for each of ``own``, which are the arm's settings. Then settings are as new."""
    plugin.configure(**settings)
    env = recorder(make_env(mode), path)
    for seed, changes in enumerate(own or [{}]):
        env.reset(seed=seed)
        if changes:
            arm_of(env.unwrapped).configure(**changes)
        for action in ACTIONS:
            env.step(action)
    env.close()
    plugin.configure()
    return path


def record_with_stock(path):
    with _stock(), status.with_compiled_solver():
        env = recorder(make_env("pd_ee_delta_pose"), path)
        env.reset(seed=0)
        for action in ACTIONS:
            env.step(action)
        env.close()
    return path


def joints(path):
    ids = [entry["episode_id"] for entry in description(path)["episodes"]]
    return np.stack([arrays(path, f"traj_{index}")["obs"][:, :7] for index in ids])


def assert_replays(path, *options):
    if len(path.suffixes) > 1:  # A replay's own file has the name that another replay would save.
        path.with_suffix(".json").rename(path.with_name("again.json"))
        path = path.rename(path.with_name("again.h5"))
    saved, warned = warnings_of(lambda: replay(path, "--allow-failure", *options))
    assert not warned
    np.testing.assert_allclose(joints(saved), joints(path), atol=2e-4)
    return saved


@pytest.fixture
def varied(tmp_path):
    own = [{}, {"max_joint_velocity": 0.2}, {"max_joint_velocity": 0.3}, {"hold": False}]
    return record(tmp_path / "varied.h5", *own, **SETTINGS)


def test_replay_uses_each_episodes_settings_and_notes_them_again(varied):
    saved = assert_replays(varied)
    assert not plugin.defaults.current().settings.changed
    assert_replays(saved)


@slow
@needs_batches
def test_so_does_a_replay_in_many_environments(make_many, tmp_path):
    own = [{"max_joint_velocity": x} for x in (0.2, 0.3, 0.4)] + [{"hold": False}]
    path = record(tmp_path / "varied.h5", *own, **SETTINGS)
    saved = assert_replays(path, "-b", "physx_cuda", "-n", "2", "--use-first-env-state")
    assert_replays(saved, "-n", "3", "--use-first-env-state")


@slow
@needs_release("3.0.0b22", "a replay in several processes that needs no Vulkan")
def test_so_does_a_replay_in_several_processes(varied):
    tool = ["-m", "ee_control", "run", "-m", "mani_skill.trajectory.replay_trajectory"]
    options = ["--traj-path", str(varied), "--save-traj", "--allow-failure", "-n", "2"]
    subprocess.run([sys.executable, *tool, *options], check=True)
    (saved,) = set(varied.parent.glob("*.h5")) - {varied}
    np.testing.assert_allclose(joints(saved), joints(varied), atol=2e-4)
    assert_replays(saved)


def test_explicit_settings_win_with_a_warning_and_the_rest_are_the_files(tmp_path):
    path = record(tmp_path / "slow.h5", **SETTINGS)
    wanted = record(tmp_path / "fast.h5", **{**SETTINGS, "max_joint_velocity": 2.0})
    plugin.configure(max_joint_velocity=2.0)
    saved, (message,) = warnings_of(lambda: replay(path, "--allow-failure"))
    assert "'max_joint_velocity' was 0.5 and is 2.0." in message
    np.testing.assert_allclose(joints(saved), joints(wanted), atol=2e-4)
    assert np.abs(joints(saved) - joints(path)).max() > 0.01
    plugin.configure()
    assert_replays(saved)


@slow
def test_an_explicit_default_wins_too(tmp_path):
    path = record(tmp_path / "vectors.h5", rotation_vector_actions=True)
    wanted = record(tmp_path / "plain.h5")
    plugin.configure(rotation_vector_actions=False)
    saved, (message,) = warnings_of(lambda: replay(path, "--allow-failure"))
    assert "'rotation_vector_actions' was True and is False." in message
    np.testing.assert_allclose(joints(saved), joints(wanted), atol=2e-4)


@pytest.mark.parametrize("fields", [("rot_lower", "rot_upper"), ("rot_upper", "rot_lower")])
def test_a_recording_keeps_its_rotation_sign_under_another_maniskill(tmp_path, monkeypatch, fields):
    scale_rotations_by(fields[0], monkeypatch)
    path = record(tmp_path / "moves.h5")
    assert description(path)["ee_control"]["rotation_field"] == fields[0]
    scale_rotations_by(fields[1], monkeypatch)
    assert np.abs(joints(record(tmp_path / "other.h5")) - joints(path)).max() > 0.05
    assert_replays(assert_replays(path))


def test_a_stock_recording_gets_its_preset(tmp_path):
    saved = assert_replays(record_with_stock(tmp_path / "stock.h5"))
    assert_replays(saved)


@pytest.mark.parametrize("first", [0, 1])
def test_merging_keeps_each_episodes_note(varied, tmp_path, first):
    paths = [varied, record(tmp_path / "plain.h5")]
    paths.insert(first, record_with_stock(tmp_path / "stock.h5"))
    getattr(merge_trajectory, MERGE)(str(merged := tmp_path / "all.h5"), list(map(str, paths)))
    assert np.array_equal(joints(merged), np.concatenate([joints(path) for path in paths]))
    assert_replays(merged)
    _, warned = warnings_of(lambda: io_utils.load_json(merged.with_suffix(".json")))
    assert all(any(x in message for message in warned) for x in ("maniskill_cpu", *SETTINGS))
    with _stock():
        assert len(ManiSkillTrajectoryDataset(str(merged))) == 6 * len(ACTIONS)


@slow
@pytest.mark.parametrize("first", [0, 1])
def test_so_does_merging_without_the_plugin(varied, tmp_path, first):
    paths, merged = [str(varied)], tmp_path / "all.h5"
    paths.insert(first, str(record_with_stock(tmp_path / "stock.h5")))
    code = "import sys, mani_skill.trajectory.merge_trajectory as m; "
    code += f"m.{MERGE}(sys.argv[1], sys.argv[2:]); assert 'ee_control' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, merged, *paths], check=True)
    assert_replays(merged)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format_version": 4}, r"newer ee_control \(format 4\)"),
        ({"settings": {"later": 1}}, "cannot be honoured.*later"),
        ({"settings": {"max_joint_velocity": -1}}, "cannot be honoured.*max_joint_velocity"),
        ({"settings": None}, "damaged"),
        ({"rotation_field": "up"}, "damaged"),
    ],
)
def test_a_note_that_cannot_be_honoured_is_an_error(tmp_path, make_one, change, words):
    path = record(tmp_path / "moves.h5")
    edit_description(path, lambda data: data["episodes"][0]["ee_control_setup"].update(change))
    with pytest.raises(EEControlError, match=words):
        replay(path, "--allow-failure")
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(EEControlError, match=words):
        plugin.use_recorded_settings(make_one(), path, 0)


def test_one_call_serves_a_replay_loop_of_ones_own(varied, make_one):
    env, wanted = make_one(), joints(varied)
    for episode in (3, 1, 0):
        plugin.use_recorded_settings(env, varied, episode)
        found = [env.reset(seed=episode)[0], *(env.step(action)[0] for action in ACTIONS)]
        np.testing.assert_allclose(torch.cat(found)[:, :7], wanted[episode], atol=2e-4)


def test_that_call_names_what_does_not_fit(varied, make_many):
    env = make_many()
    for arguments, words in [
        ((env, varied, 9), "episode_id"),
        ((env, varied, [0, 1]), "one for each of the 3"),
        ((env, varied, [0, 1, 3]), "separate batches"),
        ((env, varied.with_name("absent.h5"), 0), "Cannot read"),
        ((make_many("pd_joint_pos"), varied, 0), "Make it in that mode"),
    ]:
        with pytest.raises(EEControlError, match=words):
            plugin.use_recorded_settings(*arguments)
