"""``ee-control convert``."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

import ee_control.maniskill as plugin
from ee_control.cli import convert, main
from ee_control.errors import InputError
from ee_control.maniskill import release
from ee_control.maniskill.demos import trajectories
from ee_control.maniskill.demos.trajectories import hdf5_writer
from tests.maniskill.demonstrations import (
    arrays,
    description,
    edit_description,
    make_env,
    record_picks,
    recorder,
    replay,
)
from tests.support import gpu_buffers, many_envs
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release

pytestmark = sampled

CUBE = "env_states/actors/cube"
needs_batches = needs_release("3.0.0b20", "replay in batches")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    record_picks(folder / "picks.h5", [0, 1, 2], steps=40)
    record_picks(folder / "short.h5", [0, 1], steps=3)
    return folder


@pytest.fixture(autouse=True)
def folder(originals, tmp_path, monkeypatch):
    """The working folder. Its name would mislead code that swaps ".h5" for ".json" in paths."""
    monkeypatch.setattr(convert, "_has_gpu", lambda: False)
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "démos.h5 files"))
    return Path()


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def assert_refused(folder, capsys, words, *arguments):
    before = contents(folder)
    assert main(["convert", *(arguments or ("short.h5", "out.h5"))]) == 1
    assert words in capsys.readouterr().err
    assert contents(folder) == before


def robot_states(episode):
    return next(value for name, value in episode.items() if "articulations" in name)


def assert_same_motion(source, output, group="traj_0", tolerance=1e-3):
    before, after = arrays(source, group), arrays(output, group)
    assert after.keys() >= {name for name in before if "controller" not in name}
    np.testing.assert_allclose(after[CUBE][:, :3], before[CUBE][:, :3], atol=tolerance)
    fingers = (robot_states(episode)[:, 20:22] for episode in (after, before))
    np.testing.assert_allclose(*fingers, atol=tolerance)
    hands = (episode["obs"][:, column : column + 3] for episode, column in _hands(after, before))
    np.testing.assert_allclose(*hands, atol=tolerance)
    for name in ("success", "terminated", "truncated"):
        assert (after[name].shape, after[name][-1]) == (before[name].shape, before[name][-1])


def _hands(*episodes):
    """The controller's state comes before the hand's pose in PickCube's 42 or more values."""
    return [(episode, episode["obs"].shape[1] - 23) for episode in episodes]


def test_picks_still_succeed_and_maniskill_replays_them(folder, capsys):
    before = contents(folder)
    assert main(["convert", "picks.h5", "out.h5"]) == 0
    printed = capsys.readouterr()
    assert "traj_1: success, 39 steps" in printed.out
    assert "3 episodes, of which 3 succeed" in printed.out
    assert "119/119" in printed.err
    after = contents(folder)
    assert after.keys() - before.keys() == {"out.h5", "out.json"}
    assert after.items() >= before.items()
    output = folder / "out.h5"
    assert_same_motion(folder / "picks.h5", output, "traj_2")
    assert description(output)["ee_control"]["format_version"] == 3
    assert description(output)["env_info"]["env_kwargs"]["control_mode"] == "pd_ee_delta_pose"
    replayed = arrays(replay(output, "--count", "1"))
    assert replayed["success"][-1]
    np.testing.assert_allclose(replayed["obs"][:, :9], arrays(output)["obs"][:, :9], atol=1e-3)


@slow
@needs_batches
def test_batches_keep_episodes_apart(folder, monkeypatch, capsys):
    many_envs.install(monkeypatch, "cpu")
    monkeypatch.setattr(convert, "_has_gpu", lambda: True)
    assert main(["convert", "picks.h5", "out.h5", "-n", "2", "-c", "pd_ee_target_delta_pose"]) == 0
    assert "Converting 2 episodes at once" in capsys.readouterr().out
    episodes = description(folder / "out.h5")["episodes"]
    assert [(x["episode_seed"], x["success"]) for x in episodes] == [(i, True) for i in range(3)]
    for index in range(3):
        assert_same_motion(folder / "picks.h5", folder / "out.h5", f"traj_{index}")


@needs_batches
@pytest.mark.parametrize("reason", ["no PhysX", "without recorded states", "reset options"])
def test_it_says_why_it_takes_one_episode_at_a_time(folder, monkeypatch, capsys, reason):
    def refuse(*_, **__):
        raise RuntimeError("no PhysX")

    many_envs.install(monkeypatch, "cpu")
    monkeypatch.setattr(gpu_buffers.StrictPhysics, "__init__", refuse)
    monkeypatch.setattr(convert, "_has_gpu", lambda: True)
    if reason == "without recorded states":
        with h5py.File("short.h5", "r+") as file:
            del file["traj_1/env_states"]
    elif reason == "reset options":
        options = {"reset_kwargs": {"options": {"level": 1}}}
        edit_description(folder / "short.h5", lambda data: data["episodes"][1].update(options))
    assert main(["convert", "short.h5", "out.h5"]) == 0
    printed = capsys.readouterr().out
    assert reason in printed.splitlines()[0]
    assert "2 steps, at most 0.0 mm off the recorded path; it was recorded as a failure" in printed
    observations = (arrays(folder / name, "traj_1")["obs"][0] for name in ("short.h5", "out.h5"))
    np.testing.assert_allclose(*observations, atol=1e-5)


@pytest.mark.parametrize(
    ("recorded", "mode"),
    [("pd_joint_delta_pos", "pd_ee_pose"), ("pd_joint_target_delta_pos", "pd_ee_delta_pose")],
)
def test_other_modes_give_the_same_motion(folder, recorded, mode):
    if mode == "pd_ee_pose" and release.is_before("3.0.0b10"):
        pytest.skip("the Panda got this mode in ManiSkill 3.0.0b10")
    source = record_picks(folder / "deltas.h5", [0], recorded, speed=0.4, steps=8)
    assert main(["convert", "deltas.h5", "out.h5", "-c", mode]) == 0
    assert_same_motion(source, folder / "out.h5")


def record_jump(path, robot, jump):
    """Two steps, with the joint targets this far from where the robot starts."""
    env = recorder(make_env("pd_joint_pos", robot_uids=robot), path)
    env.reset(seed=0)
    targets = env.unwrapped.agent.robot.get_qpos()[:, : len(jump)] + torch.tensor(jump)
    for _ in range(2):
        env.step(targets)
    env.close()


def record_motion(path, mode, policy, steps=50, seeds=(0, 1), **arguments):
    env = recorder(make_env(mode, **arguments), path)
    for seed in seeds:
        env.reset(seed=seed)
        start, size = env.unwrapped.agent.robot.get_qpos().clone(), env.action_space.shape[-1]
        for step in range(steps):
            env.step(policy(size, step, start))
    env.close()
    return path


def at_random(size, *_):
    return 2 * torch.rand(1, size) - 1


def swaying(size, step, _):
    return 0.5 * torch.cos(1.3 * torch.arange(size) + step / 4)[None]


def with_velocities(_, step, start):
    """The hand reaches about 0.33 m/s."""
    swing, angle = torch.tensor([[0.26, -0.15, 0, 0.15, 0, 0, 0.15]]), (step + 1) / 10
    position, velocity = start[:, :7] + swing * (1 - np.cos(angle)), 2 * swing * np.sin(angle)
    return torch.cat([position, velocity, torch.ones(1, 1)], dim=1)


def hand_path(path, episode):
    """By the simulator's own link poses, in the recorded states."""
    arguments = description(path)["env_info"]["env_kwargs"]
    env = make_env("pd_joint_pos", robot_uids=arguments.get("robot_uids", "panda")).unwrapped
    env.reset(seed=0)
    found = []
    for state in robot_states(arrays(path, f"traj_{episode}")):
        env.agent.robot.set_state(torch.tensor(state)[None])
        found.append(env.agent.tcp.pose.p[0].numpy().copy())
    env.close()
    return np.array(found)


def distance_m(points, path):
    dense = np.concatenate([np.linspace(a, b, 300) for a, b in zip(path, path[1:])])
    to_path = np.linalg.norm(points[:, None] - dense, axis=-1).min(axis=1).max()
    return max(to_path, np.linalg.norm(points[-1] - path[-1]))


needs_fetch = needs_release("3.0.0b22", "Fetch's present control modes")


@slow
@pytest.mark.parametrize(
    ("recorded", "policy", "mode", "most_growth", "robot"),
    [
        ("pd_joint_pos_vel", with_velocities, "pd_ee_delta_pose", 1, "panda"),
        ("pd_joint_pos_vel", with_velocities, "pd_joint_pos", 1, "panda"),
        ("pd_joint_delta_pos", at_random, "pd_ee_delta_pose", 2.5, "panda"),
        ("pd_joint_delta_pos", at_random, "pd_ee_target_delta_pose", 3, "panda"),
        ("pd_joint_delta_pos", swaying, "pd_joint_target_delta_pos", 1, "panda"),
        ("pd_ee_delta_pose", swaying, "pd_joint_pos", 1, "panda"),
        ("pd_ee_delta_pos", swaying, "pd_joint_delta_pos", 3, "panda"),
        ("pd_ee_delta_pose", swaying, "pd_ee_target_delta_pose", 1.2, "panda"),
        pytest.param(
            "pd_joint_delta_pos", swaying, "pd_ee_delta_pose", 1, "fetch", marks=needs_fetch
        ),
    ],
)
def test_it_follows_the_path_and_says_how_well(
    folder, capsys, recorded, policy, mode, most_growth, robot
):
    if recorded == "pd_joint_pos_vel" and release.is_before("3.0.0b9"):
        pytest.skip("this mode fails at its first reset in ManiSkill's early betas")
    source = record_motion(folder / "in.h5", recorded, policy, robot_uids=robot)
    assert main(["convert", "in.h5", "out.h5", "-c", mode]) == 0
    printed = capsys.readouterr()
    assert "stray" not in printed.err
    for index, entry in enumerate(description(folder / "out.h5")["episodes"]):
        report, ours = entry["ee_control_conversion"], hand_path(folder / "out.h5", index)
        assert distance_m(ours, hand_path(source, index)) - 2e-4 < report["max_deviation_m"] <= 5e-3
        assert report["growth"] == (len(ours) - 1) / 50 <= most_growth
        assert f"at most {1e3 * report['max_deviation_m']:.1f} mm off" in printed.out
    again = hand_path(replay(folder / "out.h5", "--allow-failure"), 1)
    np.testing.assert_allclose(again, ours, atol=1e-3)


@slow
def test_a_path_that_the_mode_cannot_follow_is_reported(folder, capsys):
    plugin.configure(workspace=((-2, -2, 0.15), (2, 2, 2)))
    assert main(["convert", "picks.h5", "out.h5"]) == 0
    assert "3 of them stray over 5 mm" in capsys.readouterr().err
    report = description(folder / "out.h5")["episodes"][0]["ee_control_conversion"]
    found_m = distance_m(*(hand_path(folder / name, 0) for name in ("out.h5", "picks.h5")))
    assert report["max_deviation_m"] >= found_m - 2e-4 > 0.01


@slow
@pytest.mark.parametrize("has_states", [True, False])
def test_it_reads_actions_by_each_episodes_settings(folder, has_states):
    plugin.configure(rotation_vector_actions=True, max_joint_velocity=0.5)
    source = record_motion(folder / "in.h5", "pd_ee_delta_pose", swaying, 20)
    wanted = arrays(source, "traj_1")["obs"][:, :7]
    plugin.configure()
    if not has_states:
        with h5py.File(source, "r+") as file:
            for episode in file.values():
                del episode["env_states"]
    assert main(["convert", "in.h5", "out.h5", "-c", "pd_joint_pos"]) == 0
    np.testing.assert_allclose(arrays(folder / "out.h5", "traj_1")["obs"][:, :7], wanted, atol=1e-3)
    assert "ee_control_setup" not in description(folder / "out.h5")["episodes"][0]
    assert main(["convert", "in.h5", "ee.h5", "-c", "pd_ee_target_delta_pose"]) == 0
    assert description(folder / "ee.h5")["ee_control"]["settings"]["rotation_vector_actions"]


@slow
def test_the_next_run_clears_a_killed_runs_draft(folder):
    code = (
        "import os; from ee_control.cli import convert, main; "
        "convert._report = lambda _: os.kill(os.getpid(), 9); main('convert short.h5 a.h5'.split())"
    )
    before = contents(folder).keys()
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert [name[0] for name in contents(folder).keys() - before] == ["."]
    assert main(["convert", "short.h5", "out.h5"]) == 0
    assert contents(folder).keys() - before == {"out.h5", "out.json"}


@needs_release("3.0.0b22", "PickCube with the SO-100")
def test_a_target_past_a_joint_limit_gets_no_more_steps(folder):
    env = recorder(make_env("pd_joint_delta_pos", robot_uids="so100"), folder / "limit.h5")
    env.reset(seed=0)
    upper = env.unwrapped.agent.robot.qlimits[0, 4, 1]
    for _ in range(3):
        env.step(torch.tensor([[0, 0, 0, 0, 0.9, 0]]))
    env.close()
    with h5py.File("limit.h5", "r+") as file:
        (states,) = file["traj_0/env_states/articulations"].values()
        states[:, 13 + 4], states[:, 19 + 4] = upper, 0  # The wrist rests on its limit.
    assert main(["convert", "limit.h5", "out.h5"]) == 0
    assert len(arrays(folder / "out.h5")["actions"]) == 3


@needs_release("3.0.0b22", "PickCube with the SO-100")
def test_a_gripper_that_the_joint_mode_counts_as_arm(folder):
    record_jump(folder / "jump.h5", "so100", [0.02, -0.02, 0.02, 0, 0, 0.3])
    assert main(["convert", "jump.h5", "out.h5"]) == 0
    joints = (arrays(folder / name)["obs"][:, :6] for name in ("jump.h5", "out.h5"))
    np.testing.assert_allclose(*joints, atol=1e-3)


@pytest.mark.parametrize("link", [None, "symlink_to", "hard"])
@pytest.mark.parametrize("suffix", [".h5", ".json"])
def test_it_never_overwrites_its_input(folder, capsys, link, suffix):
    if link == "hard":
        os.link(f"short{suffix}", f"out{suffix}")
    elif link:
        (folder / f"out{suffix}").symlink_to(f"short{suffix}")
    output = "out.h5" if link else str(folder.resolve() / "short.h5")
    assert_refused(folder, capsys, "part of the input", "short.h5", output, "--overwrite")


@pytest.mark.parametrize("name", ["out.h5", "out.json"])
def test_it_overwrites_other_files_only_when_told(folder, capsys, name):
    (folder / name).write_text("mine")
    assert_refused(folder, capsys, f"{name!r} exists")
    assert main(["convert", "short.h5", "out.h5", "--overwrite"]) == 0
    assert len(trajectories.read(folder / "out.h5").episodes) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_leaves_everything_as_it_was(folder, monkeypatch, number):
    monkeypatch.setattr(convert, "_report", lambda converted: signal.raise_signal(number))
    (folder / "out.h5").write_text("mine")
    before = contents(folder)
    with handling(number, lambda *_: pytest.fail("The signal was not caught.")):
        assert main(["convert", "short.h5", "out.h5", "--overwrite"]) == 130
    assert contents(folder) == before


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) == handler
    finally:
        signal.signal(number, before)


def test_a_second_hangup_does_not_stop_the_cleaning_up(folder, monkeypatch):
    def remove(*arguments, real=shutil.rmtree, **options):
        signal.raise_signal(signal.SIGHUP)
        real(*arguments, **options)

    def report(converted):
        monkeypatch.setattr(shutil, "rmtree", remove)
        signal.raise_signal(signal.SIGHUP)

    monkeypatch.setattr(convert, "_report", report)
    before = contents(folder)
    with handling(signal.SIGHUP, lambda *_: None):
        assert main(["convert", "short.h5", "out.h5"]) == 130
    assert contents(folder) == before


def test_under_nohup_a_hangup_is_ignored(monkeypatch):
    monkeypatch.setattr(convert, "_report", lambda _: str(signal.raise_signal(signal.SIGHUP)))
    with handling(signal.SIGHUP, signal.SIG_IGN):
        assert main(["convert", "short.h5", "out.h5"]) == 0


ON_A_FULL_DISK = """
import resource, sys
from ee_control.cli import convert, main
convert._has_gpu = lambda: False
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
sys.exit(main(["convert", "picks.h5", "out.h5", "--overwrite"]))
"""


@slow
@needs_release("3.0.0b22", "running without Vulkan, whose memory files the size limit also cuts,")
def test_a_full_disk_stops_it_at_once_and_loses_nothing(folder):
    (folder / "out.h5").write_text("mine")
    before = contents(folder)
    # The limit would also stop the compiler.
    environment = {**os.environ, "EE_CONTROL_BACKEND": "torch"}
    done = subprocess.run(
        [sys.executable, "-c", ON_A_FULL_DISK], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 1
    assert done.stderr.endswith("ee-control: Cannot write in '.': File too large.\n")
    assert "Traceback" not in done.stderr
    assert "traj_0" in done.stdout
    assert "traj_1" not in done.stdout
    assert contents(folder) == before


@slow
def test_more_groups_than_hdf5_keeps_in_its_cache_are_read_back(folder):
    images = np.random.default_rng(0).integers(0, 255, (3, 64, 64, 3), np.uint8)
    groups = {str(i): {"x": np.arange(i, i + 3)} for i in range(4000)}
    with hdf5_writer(folder / "out.h5") as file:
        file.add("traj_0", groups)
        file.commit()
        file.add("traj_1", {"rgb": images})
        file.commit()
    assert np.array_equal(arrays(folder / "out.h5", "traj_1")["rgb"], images)
    firsts = {name: x[0] for name, x in arrays(folder / "out.h5").items()}
    assert firsts == {f"{i}/x": i for i in range(4000)}


def test_an_interruption_between_the_two_files_finishes_both(folder, monkeypatch):
    def replace_then_interrupt(draft, path):
        os.rename(draft, path)
        if path.suffix == ".h5":
            raise KeyboardInterrupt

    output = trajectories.Output(folder / "out.h5", folder / "short.h5", overwrite=False)
    monkeypatch.setattr(os, "replace", replace_then_interrupt)
    with pytest.raises(KeyboardInterrupt), output.writing({"whole": True}):
        pass
    assert description(folder / "out.h5") == {"whole": True}


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("No such file", "absent.h5 out.h5"),
        ("must end in .h5", "short.json out.h5"),
        ("must end in .h5", "short.h5 out"),
        ("Cannot write in 'absent'", "short.h5 absent/out.h5"),
        ("Did you mean 'pd_ee_delta_pos'", "short.h5 out.h5 -c pd_ee_delta_po"),
        ("takes no position targets", "short.h5 out.h5 -c pd_joint_vel"),
        ("cannot become torques", "short.h5 out.h5 -c osc_ee_delta_pose"),
        ("--import 'no_such_tasks' failed", "short.h5 out.h5 --import no_such_tasks"),
    ],
)
def test_wrong_arguments_are_named(folder, capsys, monkeypatch, words, arguments):
    monkeypatch.syspath_prepend(folder)  # So that the path is put back.
    assert_refused(folder, capsys, words, *arguments.split())


def set_modes(mode):
    return lambda data: [episode.update(control_mode=mode) for episode in data["episodes"]]


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("'env_info' of the top level is missing", lambda data: data.update(env_info=None)),
        ("is nan, but must be", lambda data: data["env_info"].update(max_episode_steps=np.nan)),
        ("no episodes", lambda data: data["episodes"].clear()),
        ("episodes[2] must be an object", lambda data: data["episodes"].append(7)),
        ("same 'episode_id'", lambda data: data["episodes"][1].update(episode_id=0)),
        ("no traj_9/actions", lambda data: data["episodes"][1].update(episode_id=9)),
        ("is '1', but must be a whole", lambda data: data["episodes"][1].update(episode_seed="1")),
        ("share one control mode", lambda data: data["episodes"][1].update(control_mode="x")),
        ("Did you mean 'PickCube-v1'", lambda data: data["env_info"].update(env_id="PickCub-v1")),
        ("colour", lambda data: data["env_info"]["env_kwargs"].update(colour=1)),
        ("has torques", set_modes("osc_ee_delta_pose")),
        ("gives no position targets", set_modes("pd_joint_vel")),
    ],
)
def test_faults_in_the_json_are_named(folder, capsys, words, change):
    edit_description(folder / "short.h5", change)
    assert_refused(folder, capsys, words)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("traj_1/actions must be", "actions", np.full((2, 8), np.nan)),
        ("width 7, but 'pd_joint_pos' takes 8", "actions", np.zeros((2, 7))),
        ("traj_1/actions has no rows", "actions", np.zeros((0, 8))),
        ("start of traj_1 does not fit", "env_states/actors/ball", np.ones((3, 13))),
        ("traj_1/env_states/actors/cube has nan in column 0", CUBE, np.full((3, 13), np.nan)),
        ("traj_1/env_states/actors/cube has a zero quaternion", CUBE, np.zeros((3, 13))),
        ("traj_1/env_states/actors/cube must hold numbers", CUBE, np.full((3, 13), b"x")),
    ],
)
def test_faults_in_the_arrays_are_named(folder, capsys, words, name, value):
    with h5py.File("short.h5", "r+") as file:
        file["traj_1"].pop(name, None)
        file["traj_1"][name] = value
    assert_refused(folder, capsys, words)


def test_a_start_that_breaks_the_simulation_is_named(folder, capsys):
    with h5py.File("short.h5", "r+") as file:
        (states,) = file["traj_1/env_states/articulations"].values()
        states[0, 3] = 1e30
    assert_refused(folder, capsys, "simulation of traj_1 is not finite")


def test_a_file_that_is_partly_zeros_is_named_or_keeps_its_structure(folder, capsys):
    path, refusals = folder / "short.h5", []
    sound, states = path.read_bytes(), trajectories.read(path).episodes[1].first_state
    for start in range(0, len(sound) - 256, 256):
        path.write_bytes(sound[:start] + bytes(256) + sound[start + 256 :])
        try:
            found = trajectories.read(path).episodes[1].first_state
        except InputError as problem:
            refusals.append(str(problem))
        else:
            assert found["actors"].keys() == states["actors"].keys()
    assert len(refusals) > 10
    assert all("short.h5" in message for message in refusals)
    path.write_bytes(sound[: len(sound) // 2].ljust(len(sound), b"\0"))
    assert_refused(folder, capsys, "not sound HDF5")


@pytest.mark.parametrize(("name", "words"), [("short.h5", "HDF5"), ("short.json", "describes it")])
def test_a_file_that_was_cut_off_is_named(folder, capsys, name, words):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    assert_refused(folder, capsys, words)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    data = {**description(folder / "short.h5"), "source_desc": "télé-opération"}
    text = json.dumps(data, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (folder / "short.json").write_bytes(text.encode(encoding))
    assert trajectories.read(folder / "short.h5").description["source_desc"] == "télé-opération"


@pytest.mark.parametrize(
    "changes", [{"episode_seed": [5]}, {"episode_seed": 5.0, "episode_id": 1.0}], ids=str
)
def test_numbers_as_maniskill_b12_and_pandas_write_them(folder, changes):
    edit_description(folder / "short.h5", lambda data: data["episodes"][1].update(changes))
    episode = trajectories.read(folder / "short.h5").episodes[1]
    assert f"{episode.name} {episode.seed}" == "traj_1 5"
