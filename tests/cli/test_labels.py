"""``ee-control convert --action-format``: labels that the wrapper turns back into the episode."""

import json

import numpy as np
import pytest
import torch

from ee_control import ActionFormat
from ee_control.cli import convert, main
from ee_control.maniskill import ActionFormatWrapper
from tests.maniskill.demonstrations import arrays, description, make_env, record_picks
from tests.support import formats, many_envs
from tests.support.formats import as_pair, worst
from tests.support.selection import sampled
from tests.support.sim import needs_release

pytestmark = sampled
CUBE = "env_states/actors/cube"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return record_picks(tmp_path_factory.mktemp("source") / "picks.h5", [0], steps=40)


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setattr(convert, "_has_gpu", lambda: False)
    return tmp_path / "out.h5"


def labelled(source, output, *options):
    assert main(["convert", str(source), str(output), "--action-format", *options]) == 0
    return arrays(output)


def hands_in(episode):
    """PickCube observes its TCP's pose in the world."""
    return torch.tensor(episode["obs"][:, 19:26])


@needs_release("3.0.0b20", "this layout of PickCube's observation")
@pytest.mark.parametrize("name", ["umi", "xvla_robotwin", "simpler_widowx", "lerobot_teleop"])
def test_the_wrapper_picks_the_cube_again_from_the_labels(source, output, name):
    episode = labelled(source, output, name, "--chunk-length", "8")
    chunks, format = episode["formatted_actions"], ActionFormat.load(output)
    assert format == ActionFormat.preset(name)
    assert chunks.shape == (len(episode["actions"]), 8, format.width + 1)
    env = ActionFormatWrapper(make_env("pd_ee_pose"), format)
    env.reset(seed=0)
    for step in range(0, len(chunks), 8):
        obs = env.step(chunks[step][None])[0]
        recorded = hands_in(episode)[min(step + 8, len(chunks))]
        assert worst(as_pair(obs[:, 19:26]), as_pair(recorded))[0] < 5e-3
    assert episode[CUBE][-1, 2] > 0.05
    np.testing.assert_allclose(env.unwrapped.cube.pose.p[0], episode[CUBE][-1, :3], atol=5e-3)
    env.close()


@needs_release("3.0.0b20", "this layout of PickCube's observation")
def test_each_chunk_is_the_following_poses_as_scipy_reads_it(source, output):
    episode = labelled(source, output, "umi", "--chunk-length", "4")
    hands, chunks = hands_in(episode), episode["formatted_actions"].astype(float)
    for ahead in range(4):
        found = formats.PRESETS["umi"](chunks[:, ahead, :9], as_pair(hands[:-1]), None)
        later = (torch.arange(len(chunks)) + ahead + 1).clamp(max=len(chunks))
        assert max(worst(found, as_pair(hands[later]))) < 1e-5


@pytest.mark.parametrize(
    ("name", "mode"),
    [("maniskill", "pd_ee_delta_pose"), ("maniskill_target", "pd_ee_target_delta_pose")],
)
def test_labels_in_the_modes_own_format_are_its_actions(source, output, capsys, name, mode):
    episode = labelled(source, output, name, "--control-mode", mode)
    np.testing.assert_allclose(episode["formatted_actions"], episode["actions"], atol=1e-4)
    assert "beyond" not in capsys.readouterr().err


def test_a_file_gives_the_format_and_converting_again_drops_it(source, output, capsys):
    (own := output.with_name("mine.json")).write_text(
        json.dumps({"clip": "each", "translation_scale": 0.005})
    )
    labels = labelled(source, output, str(own))["formatted_actions"]
    count = (np.abs(labels[:, :6]) > 1.001).any(axis=1).sum()
    assert count
    assert f"{count} steps have labels beyond" in capsys.readouterr().err
    assert main(["convert", str(output), str(again := output.with_name("again.h5"))]) == 0
    assert "formatted_actions" not in arrays(again)
    assert "ee_control_action_format" not in description(again)


@needs_release("3.0.0b20", "replay in batches")
def test_a_batch_gets_the_labels_that_one_episode_does(output, monkeypatch, capsys):
    source = record_picks(output.with_name("two.h5"), [0, 1], steps=6)
    labelled(source, alone := output.with_name("alone.h5"), "robotwin")
    monkeypatch.setattr(convert, "_has_gpu", lambda: True)
    many_envs.install(monkeypatch, "cpu")
    labelled(source, output, "robotwin")
    assert "Converting 2 episodes at once" in capsys.readouterr().out
    for group in ("traj_0", "traj_1"):
        ours, theirs = (arrays(x, group)["formatted_actions"] for x in (output, alone))
        np.testing.assert_allclose(np.abs(ours), np.abs(theirs), atol=1e-3)  # w is about zero.


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--action-format", "umi"], "give --chunk-length"),
        (["--chunk-length", "4"], "give --action-format"),
        (["--action-format", "bridge"], "Unknown action format 'bridge'"),
        (["--action-format", "missing.json"], "No action format in 'missing.json'"),
        (["--action-format", "robotwin", "-c", "pd_joint_pos"], "Choose a pd_ee_*"),
    ],
)
def test_bad_options_write_nothing(source, output, capsys, options, words):
    assert main(["convert", str(source), str(output), *options]) == 1
    assert words in capsys.readouterr().err
    assert not list(output.parent.iterdir())
