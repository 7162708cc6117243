"""The plugin stays on, with its settings, in other processes. Each test is a user's script."""

import json
import subprocess
import sys

import gymnasium as gym
import h5py
import numpy as np
import pytest
from mani_skill.utils.wrappers import RecordEpisode

import ee_control.maniskill as plugin
from ee_control.maniskill import release
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release

pytestmark = sampled

GUARDED_IMPORT = """
import json, sys
import gymnasium as gym

class Reporter(gym.Env):
    action_space = observation_space = gym.spaces.Discrete(1)

    def report(self):
        import mani_skill.envs, torch
        env = gym.make("PickCube-v1", control_mode="pd_ee_delta_pose", **json.loads(sys.argv[2]))
        arm = env.unwrapped.agent.controller.controllers["arm"]
        arm.set_action(torch.ones(1, 6))
        return getattr(arm, "backend", "stock"), float((arm._target_qpos - arm.qpos).abs().max())

def in_worker():
    workers = gym.vector.AsyncVectorEnv([Reporter], context=sys.argv[1])
    print("REPORT", json.dumps(workers.call("report")[0]))
    workers.close()

if __name__ == "__main__":
    import ee_control.maniskill as plugin
    plugin.allow_missing_vulkan()
    for bound in (0.01, 0.02):
        plugin.configure("torch", max_joint_step=bound)
        in_worker()
"""


def python(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, timeout=180)
    assert done.returncode == 0, done.stderr
    return done.stdout


@slow
@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_async_vector_env_with_the_import_under_the_main_guard(tmp_path, context):
    (tmp_path / "train.py").write_text(GUARDED_IMPORT)
    output = python("train.py", context, json.dumps(release.state_only_arguments()), cwd=tmp_path)
    reports = [json.loads(line[7:]) for line in output.splitlines() if line.startswith("REPORT")]
    assert reports == [["torch", pytest.approx(bound, abs=1e-6)] for bound in (0.01, 0.02)]


@slow
def test_gym_make_can_import_the_plugin(tmp_path):
    code = f"""
import gymnasium as gym
def make(name):
    return gym.make(name, control_mode="pd_ee_delta_pose", **{release.state_only_arguments()})
try:
    env = make("ee_control.maniskill:PickCube-v1")
except RuntimeError:  # No Vulkan driver. The plugin has been imported by now.
    import sys; assert sys.modules["ee_control.maniskill"].allow_missing_vulkan()
    env = make("PickCube-v1")
print(env.unwrapped.agent.controller.controllers["arm"].backend)
"""
    assert python("-c", code, cwd=tmp_path).split()[-1] == "fused"


@slow
@needs_release("3.0.0b22", "replaying without a renderer")
def test_parallel_replay_under_ee_control_run(tmp_path):
    plugin.allow_missing_vulkan()
    env = gym.make("PickCube-v1", control_mode="pd_ee_delta_pose", render_backend="none")
    env = RecordEpisode(env, str(tmp_path), trajectory_name="demo", save_video=False)
    for seed in range(2):
        env.reset(seed=seed)
        for _ in range(5):
            env.step(np.ones(7, np.float32))
    env.close()

    # With this bound the arm hardly moves, which stock in a worker would give away.
    plugin.configure(max_joint_step=1e-3)
    (tmp_path / "headless_replay.py").write_text(
        "import runpy, sys\n"
        "sys.modules['ee_control.maniskill'].allow_missing_vulkan()\n"
        "runpy.run_module('mani_skill.trajectory.replay_trajectory', None, '__main__', True)\n"
    )
    options = "--traj-path demo.h5 --num-envs 2 --save-traj --allow-failure --obs-mode state"
    python("-m", "ee_control", "run", "-m", "headless_replay", *options.split(), cwd=tmp_path)

    def travels(path):
        with h5py.File(path) as file:
            joints = [traj["env_states/articulations/panda"][:, 13:20] for traj in file.values()]
        return np.array([np.abs(q[-1] - q[0]).max() for q in joints])

    (replayed,) = tmp_path.glob("demo.state.*.h5")
    assert (travels(tmp_path / "demo.h5") > 0.1).tolist() == [True, True]
    assert (travels(replayed) < 0.01).tolist() == [True, True]
