"""``ee-control record``, judged by the tasks' success and by ManiSkill's ``replay_trajectory``."""

import os
import shutil
import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from mani_skill.trajectory import replay_trajectory
from mani_skill.trajectory.dataset import ManiSkillTrajectoryDataset

import ee_control.maniskill as plugin
from ee_control.cli import main, record
from ee_control.maniskill import release
from ee_control.maniskill.demos import trajectories
from ee_control.maniskill.demos.scripted import POLICIES
from tests.envs.torchrun import run_on_two_ranks
from tests.maniskill.conftest import make_one  # noqa: F401
from tests.maniskill.demonstrations import arrays, description, replay
from tests.support import many_envs
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release

pytestmark = sampled

# The manual's success rates come from 64, which take four minutes.
BATCH = int(os.environ.get("EE_CONTROL_TEST_EPISODES", 2))
needs_batches = needs_release("3.0.0b20", "a seed for each environment")


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(record, "_has_gpu", lambda: False)


@pytest.fixture
def in_batches(monkeypatch, _no_gpu):
    many_envs.install(monkeypatch, "cpu")
    monkeypatch.setattr(record, "_has_gpu", lambda: True)


def recorded(path, task="PickCube-v1", options=""):
    assert main(["record", task, str(path), *options.split()]) == 0
    return path


@pytest.fixture
def short_episodes(monkeypatch):
    monkeypatch.setitem(POLICIES, "PickCube-v1", lambda env: env.step(np.full(7, 0.1, "float32")))


def assert_whole(path):
    """Returns the seeds, after stock's reader has opened every episode that the JSON lists."""
    steps = column(path, "elapsed_steps")
    assert len(ManiSkillTrajectoryDataset(str(path))) == sum(steps)
    for episode_id, count in zip(column(path, "episode_id"), steps):
        assert len(arrays(path, f"traj_{episode_id}")["env_states/actors/cube"]) == count + 1
    return column(path, "episode_seed")


def column(path, name):
    """Some betas write a list of one seed."""
    return [np.ravel(episode[name])[0] for episode in description(path)["episodes"]]


@slow
@needs_batches
@pytest.mark.parametrize("task", POLICIES)
def test_a_batch_succeeds_and_so_does_its_replay(in_batches, tmp_path, task):
    if task not in gym.registry:
        pytest.skip("this release does not have the task")
    path = recorded(tmp_path / "demos.h5", task, f"--episodes {BATCH}")
    assert description(path)["env_info"]["env_kwargs"]["num_envs"] == BATCH
    assert column(path, "episode_seed") == list(range(BATCH))
    assert np.mean(column(path, "success")) >= 0.95
    print(task, sum(column(path, "success")), np.median(column(path, "elapsed_steps")))
    if release.is_before("3.0.0b21"):
        return  # Its replay_trajectory cannot take any batch's recording to the CPU.
    # By actions, in another environment than it was recorded in. A failure would not be saved.
    again = replay(path, "--sim-backend", "cpu", "--count", "2")
    assert column(again, "success") == [True, True]
    for name, states in arrays(path, "traj_1/env_states").items():
        np.testing.assert_allclose(
            arrays(again, "traj_1/env_states")[name][0], states[0], atol=1e-4
        )


@needs_batches
def test_an_episode_has_none_of_the_steps_in_which_it_waited(in_batches, tmp_path, monkeypatch):
    def policy(env):
        """Down and up again, by 2 cm in the first environment and by 12 cm in the second."""
        goal = env.unwrapped.agent.tcp.pose.raw_pose.clone()
        for sign in (-1, 1):
            goal[:, 2] += sign * goal.new_tensor([0.02, 0.12])
            taken.append(plugin.move_to_pose(env, goal, gripper=1.0, max_linear_speed=0.08).steps)

    taken = []
    monkeypatch.setitem(POLICIES, "PickCube-v1", policy)
    path = recorded(tmp_path / "demos.h5", options="--episodes 2")
    assert_whole(path)
    short, long = column(path, "elapsed_steps")
    assert short <= 28 and sum(taken) - 2 <= long <= sum(taken) and long > 60
    assert not arrays(path)["truncated"].any()  # The time limit is 50 steps.
    assert arrays(path, "traj_1")["truncated"].tolist() == [x >= 49 for x in range(long)]
    if not release.is_before("3.0.0b21"):
        again = replay(path, "--sim-backend", "cpu", "--allow-failure", "--obs-mode", "state")
        for name in ("traj_0", "traj_1"):
            hand_m, replayed_m = (arrays(x, name)["obs"][1:, 19:22] for x in (path, again))
            np.testing.assert_allclose(replayed_m, hand_m, atol=3e-4)


@slow
def test_a_file_replays_with_cameras(tmp_path, short_episodes):
    """In a process of its own: lavapipe crashes once another test has loaded Triton 2.0's LLVM."""
    path = recorded(tmp_path / "demos.h5", options="--episodes 1")
    if isinstance(description(path)["episodes"][0]["episode_seed"], list):
        pytest.skip("this release's replay_trajectory refuses the seeds that it records")
    tool = [sys.executable, "-m", "ee_control", "run", "-m", replay_trajectory.__name__]
    options = ["--traj-path", path, "--obs-mode", "rgbd", "--save-traj", "--allow-failure"]
    done = subprocess.run([*tool, *options], capture_output=True, text=True)
    if plugin.allow_missing_vulkan():
        assert done.returncode and "'rgbd' need a Vulkan driver" in done.stderr
        return
    assert done.returncode == 0, done.stderr
    (saved,) = set(tmp_path.glob("*.h5")) - {path}
    images = arrays(saved)["obs/sensor_data/base_camera/rgb"]
    assert images.shape == (2, 128, 128, 3) and images.std() > 10


USERS_FILE = """
from __future__ import annotations
from dataclasses import dataclass
from steps_beside_it import STEPS

@dataclass
class Idle:
    steps: int

    def __call__(self, env):
        for _ in range(self.steps):
            env.step(0 * env.action_space.sample())

POLICIES = {"PushCube-v1": Idle(STEPS)}
"""


def test_the_policies_may_be_in_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "steps_beside_it.py").write_text("STEPS = 3")
    (script := tmp_path / "json.py").write_text(USERS_FILE)  # Named as a loaded module is.
    path = recorded(tmp_path / "demos.h5", "PushCube-v1", f"--episodes 1 --policies {script}")
    assert column(path, "elapsed_steps") == [3]


@pytest.mark.parametrize(
    ("source", "text", "words"),
    [
        ("absent.py", "", "there is no file 'absent.py'"),
        ("folder/mine", "", "is neither"),
        ("absent", "", "No module named 'absent'"),
        ("mine.py", "", "'mine.py' has none"),
        ("mine.py", "POLICIES = [print]", "from tasks to functions"),
        ("mine.py", "POLICIES = {'Mine-v1': 3}", "has {'Mine-v1': 3}"),
        ("mine.py", "POLICIES = {'Mine-v2': print}", "'Mine-v2'"),
        ("mine.py", "POLICIES = {'Mine-v1': print}", "registers such a task"),
    ],
)
def test_bad_policies_are_refused(tmp_path, capsys, monkeypatch, source, text, words):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(text)
    assert main(["record", "Mine-v1", "demos.h5", "--policies", source]) == 1
    assert words in capsys.readouterr().err
    assert not list(tmp_path.glob("demos*"))


@needs_batches
def test_each_seed_gets_its_own_peg_and_a_short_last_batch_is_not_padded(
    in_batches,
    tmp_path,
    monkeypatch,
    make_one,  # noqa: F811
):
    task = "PegInsertionSide-v1"
    monkeypatch.setitem(POLICIES, task, lambda env: env.step(env.action_space.sample()))
    path = recorded(tmp_path / "demos.h5", task, "--episodes 3 --num-envs 2 --first-seed 7")
    assert column(path, "episode_seed") == [7, 8, 9]
    assert column(path, "elapsed_steps") == [1, 1, 1]
    assert column(path, "success") == [False] * 3  # Failures are kept.
    alone = make_one(task=task)
    for episode, seed in enumerate([7, 8, 9]):
        alone.reset(seed=seed)
        half_size_m = arrays(path, f"traj_{episode}")["obs"][0, -11:-8]
        np.testing.assert_allclose(half_size_m, alone.peg_half_sizes[0], rtol=1e-6)


@pytest.mark.parametrize(
    "mode",
    [
        "pd_ee_delta_pose",
        "pd_ee_target_delta_pose",
        pytest.param("pd_ee_pose", marks=needs_release("3.0.0b10", "this mode")),
        pytest.param("pd_joint_pos", marks=slow),
        pytest.param("pd_joint_delta_pos", marks=slow),
    ],
)
def test_without_a_gpu_episodes_replay_from_their_seeds(tmp_path, capsys, mode):
    seeds = "--episodes 2 --first-seed 58"  # Its last move is short, and ends before the arm rests.
    path = recorded(tmp_path / "demos.h5", options=f"{seeds} --control-mode {mode}")
    said = capsys.readouterr()
    assert "one episode at a time" in said.out and "2 episodes, of which 2 succeed" in said.out
    assert "2/2" in said.err  # The progress bar.
    assert column(path, "control_mode") == [mode] * 2
    cube = "env_states/actors/cube"
    before, after = (arrays(x, "traj_1")[cube] for x in (path, replay(path)))
    np.testing.assert_allclose(after[:, :3], before[:, :3], atol=1e-4)


@slow
@pytest.mark.parametrize("command", ["ee_control record", "envs.record"])
def test_two_ranks_share_the_seeds(tmp_path, command):
    words = ["PickCube-v1", tmp_path / "demos.h5", "--episodes=3", "--num-envs=1"]
    run_on_two_ranks(*command.split(), *words)
    paths = sorted(tmp_path.glob("*.h5"))
    assert [path.name for path in paths] == ["demos-rank0.h5", "demos-rank1.h5"]
    assert [column(path, "episode_seed") for path in paths] == [[0, 2], [1]]
    assert all(arrays(path)["success"][-1] for path in paths)


@pytest.mark.parametrize("finished", [0, 1])
def test_an_interrupted_run_keeps_only_its_finished_episodes(tmp_path, monkeypatch, finished):
    started = []

    def policy(env):
        env.step(env.action_space.sample())
        started.append(True)
        if len(started) > finished:
            raise KeyboardInterrupt

    monkeypatch.setitem(POLICIES, "PickCube-v1", policy)
    path = tmp_path / "demos.h5"
    assert main(["record", "PickCube-v1", str(path)]) == 130
    if finished:
        assert column(path, "episode_seed") == [0] and len(arrays(path)["actions"]) == 1
    else:
        assert not list(tmp_path.iterdir())


@slow
def test_the_files_are_whole_at_every_instant_and_a_run_carries_on_from_each(
    tmp_path, monkeypatch, short_episodes
):
    """A copy of the folder at an instant is what a kill then leaves."""
    folder, instants = tmp_path / "run", []
    folder.mkdir()

    def copying(real):
        def call(*arguments):
            result = real(*arguments)
            instants.append(shutil.copytree(folder, tmp_path / str(len(instants))) / "demos.h5")
            return result

        return call

    with monkeypatch.context() as patched:
        for owner, name in ((os, "replace"), (os, "link"), (trajectories._Staged, "_write_out")):
            patched.setattr(owner, name, copying(getattr(owner, name)))
        recorded(folder / "demos.h5", options="--episodes 2")
    listed = set()
    for path in instants:
        has_episodes = path.with_suffix(".json").exists() and description(path)["episodes"]
        listed.add(tuple(assert_whole(path) if has_episodes else ()))
        assert assert_whole(recorded(path, options="--episodes 3")) == [0, 1, 2]
        assert sorted(os.listdir(path.parent)) == ["demos.h5", "demos.json"]
        for name, values in arrays(folder / "demos.h5", "traj_1").items():
            np.testing.assert_allclose(arrays(path, "traj_1")[name], values, atol=1e-5)
    assert listed == {(), (0,), (0, 1)}


IN_TROUBLE = """
import os, resource, signal, sys
from ee_control.cli import main, record
from ee_control.maniskill.demos.scripted import POLICIES
record._has_gpu, started = lambda: False, []
def policy(env):
    started.append(True)
    print("started", flush=True)
    for _ in range(50):
        env.step(0 * env.action_space.sample())
    if len(started) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
POLICIES = {"PickCube-v1": policy}
sys.exit(main(["record", "PickCube-v1", "demos.h5", "--episodes=20", "--policies=__main__"]))
"""


def run_in_trouble(folder, killed_in=0, most_bytes=-1):
    environment = {**os.environ, "EE_CONTROL_BACKEND": "torch"}  # A limit would stop the compiler.
    words = [sys.executable, "-c", IN_TROUBLE, str(killed_in), str(most_bytes)]
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)


@slow
def test_a_kill_loses_only_the_episode_under_way(tmp_path, short_episodes, capsys):
    assert run_in_trouble(tmp_path, killed_in=5).returncode == -signal.SIGKILL
    assert assert_whole(path := tmp_path / "demos.h5") == [0, 1, 2, 3]
    assert assert_whole(recorded(path, options="--episodes 6")) == list(range(6))
    assert column(path, "elapsed_steps") == [50] * 4 + [1] * 2
    assert "has 4 episodes already" in capsys.readouterr().out
    assert sorted(os.listdir(tmp_path)) == ["demos.h5", "demos.json"]


@slow
@needs_release("3.0.0b22", "running without Vulkan, whose memory files the size limit also cuts,")
def test_a_full_disk_stops_it_at_once(tmp_path, short_episodes):
    done = run_in_trouble(tmp_path, most_bytes=100_000)
    assert done.returncode == 1
    assert done.stderr.endswith("ee-control: Cannot write in '.': File too large.\n")
    assert len(assert_whole(path := tmp_path / "demos.h5")) == done.stdout.count("started") - 1 > 1
    assert assert_whole(recorded(path, options="--episodes 6")) == list(range(6))


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        ("--first-seed 5", {}, "its seeds begin [0], not [5, 6, 7]"),
        ("--control-mode pd_ee_target_delta_pose", {}, "its control_mode is 'pd_ee_delta_pose'"),
        ("", {"max_iterations": 3}, "its max_iterations is"),
    ],
)
def test_another_run_is_not_carried_on(tmp_path, capsys, short_episodes, options, settings, words):
    path = recorded(tmp_path / "demos.h5", options="--episodes 1")
    before = {x: x.read_bytes() for x in tmp_path.iterdir()}
    plugin.configure(**settings)
    assert main(["record", "PickCube-v1", str(path), *options.split()]) == 1
    assert words in capsys.readouterr().err
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before


def test_a_second_run_leaves_a_live_one_alone(tmp_path, capsys, monkeypatch):
    words = ["record", "PickCube-v1", str(tmp_path / "demos.h5"), "--episodes=1"]

    def policy(env):
        env.step(env.action_space.sample())
        assert main(words) == 1

    monkeypatch.setitem(POLICIES, "PickCube-v1", policy)
    assert main(words) == 0
    assert "Another run is writing" in capsys.readouterr().err
    assert assert_whole(tmp_path / "demos.h5") == [0]


@pytest.mark.parametrize("name", ["demos.h5", "demos.json"])
def test_an_existing_file_is_kept(tmp_path, capsys, name):
    (tmp_path / name).write_text("precious")
    assert main(["record", "PickCube-v1", str(tmp_path / "demos.h5")]) == 1
    assert f"{name}' exists" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("demos.hdf", "", "must end in .h5"),
        ("demos.h5.h5", "", "nowhere else"),
        ("missing/demos.h5", "", "a folder that exists"),
        ("demos.h5", "--episodes 0", "--episodes"),
        ("demos.h5", "--num-envs 0", "--num-envs"),
        ("demos.h5", "--first-seed -1", "--first-seed must be from 0"),
        ("demos.h5", "--control-mode pd_ee_delta_pos", "pd_ee_target_delta_pose"),
        ("demos.h5", "--render-backend cpu", "--render-backend needs"),
    ],
)
def test_bad_options_are_refused(tmp_path, capsys, monkeypatch, name, options, words):
    monkeypatch.setattr(record.plugin, "allow_missing_vulkan", lambda: True)
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["record", "PickCube-v1", str(tmp_path / name), *options.split()]))
    assert words in capsys.readouterr().err.splitlines()[-1]
    assert not list(tmp_path.iterdir())
