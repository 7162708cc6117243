"""``allow_cpu_batches`` as users get it, without the strictness that other tests put on top."""

import subprocess
import sys
from contextlib import ExitStack, closing

import gymnasium as gym
import pytest
import sapien
import torch
from sapien import physx

import ee_control.maniskill as plugin
from ee_control import EEControlError
from ee_control.maniskill import cpu_batches, release
from ee_control.maniskill.simulator import cpu_physics
from tests.support import many_envs
from tests.support.gpu import HAS_GPU, always_on_cuda, needs_gpu
from tests.support.selection import sampled, slow
from tests.support.sim import arm_of, needs_release, set_qpos

needs_batches = needs_release(cpu_batches.SINCE, "what CPU batches need")
without_gpu = pytest.mark.skipif(HAS_GPU, reason="GPU physics may start here")
pytestmark = [sampled, pytest.mark.filterwarnings("ignore:GPU physics did not start")]


@pytest.fixture
def make(monkeypatch):
    many_envs.undo_afterwards(monkeypatch)
    monkeypatch.setattr(cpu_batches, "_try_gpu_physics", lambda: "none is wanted")
    plugin.allow_cpu_batches()
    with ExitStack() as stack:

        def make(task="PickCube-v1", **arguments):
            env = stack.enter_context(closing(gym.make(task, **arguments).unwrapped))
            env.reset(seed=0)
            return env

        yield make


@needs_batches
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "impedance_ee_delta_pose", "pd_joint_pos"])
def test_each_environment_moves_as_a_single_one_does(make, mode):
    with pytest.warns(UserWarning, match="none of a GPU's speed") as warned:
        many, _ = (make(control_mode=mode, num_envs=4) for _ in range(2))
    assert sum("GPU's speed" in str(x.message) for x in warned) == 1
    one = make(control_mode=mode, **release.state_only_arguments())
    assert (many.gpu_sim_enabled, one.gpu_sim_enabled) == (True, False)
    set_qpos(one, many.agent.robot.get_qpos()[2:3])
    one.agent.controller.reset()
    rest = many.agent.robot.get_qpos()[:, :8].cpu() * (mode == "pd_joint_pos")
    for _ in range(200):
        action = rest[:, : many.single_action_space.shape[0]]
        action = action + 0.1 * torch.randn_like(action)
        action[:, 2] += 0.01
        many.step(action)
        one.step(action[2:3])
        assert (one.agent.tcp.pose.p[0] - many.agent.tcp.pose.p[2].cpu()).norm() < 1e-3


@needs_batches
@pytest.mark.parametrize("backend", ["physx_cuda", "gpu", "physx_cuda:1"])
def test_a_hard_coded_backend_is_answered(make, backend):
    env = make(control_mode="pd_ee_delta_pose", sim_backend=backend, render_mode="rgb_array")
    env.step(env.action_space.sample())
    assert isinstance(env.scene.px, physx.PhysxGpuSystem) and arm_of(env).backend == "fused"


@needs_release("3.0.0b22", "these calls")
def test_forces_act_and_are_read_as_with_one_environment(make):
    seen = []
    for count in (1, 2):
        env = make(num_envs=count, **release.state_only_arguments())
        env.cube.set_pose(sapien.Pose([0, 0, 1]))
        set_qpos(env, torch.tensor([[0, 0.4, 0, -2, 0, 2.4, 0.8, 0.02, 0.02]] * count))
        for _ in range(count):  # On a GPU, a second call replaces the first.
            env.cube.apply_force([2.0, 0, 0])
        env.step(torch.full((count, 8), 0.5))
        wrenches = env.agent.robot.get_link_incoming_joint_forces()
        seen.append((env.cube.linear_velocity[-1].cpu(), wrenches[-1].cpu()))
    assert seen[0][0][0] > 0.1 and seen[0][1].abs().max() > 0.1
    torch.testing.assert_close(*seen, rtol=1e-2, atol=1e-2)
    assert env.scene.scene_offsets.shape == (2, 3)


@needs_batches
def test_the_limit_counts_the_whole_process_and_closing_makes_room(make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sapien, "Scene", lambda *_: pytest.fail("It began to build scenes."))
        with pytest.raises(EEControlError, match=r"at most 900 environments.* 1024 were asked"):
            make(num_envs=1024)
    monkeypatch.setattr(cpu_physics, "_alive", type(cpu_physics._alive)())
    monkeypatch.setattr(cpu_physics, "MOST_SCENES", 7)
    env = gym.make("PickCube-v1", num_envs=3, control_mode="pd_ee_delta_pose")
    for _ in range(4):
        env.reset(options={"reconfigure": True})
        env.step(env.action_space.sample())
    with pytest.raises(EEControlError, match="3 are in use"):
        make(num_envs=5)
    env.close()
    del env
    assert make(num_envs=7).num_envs == 7


@needs_batches
def test_rendering_is_refused(make):
    for arguments in (
        {"obs_mode": "rgb"},
        {"render_mode": "human"},
        {"parallel_in_single_scene": True},
    ):
        with pytest.raises(EEControlError, match="cannot render"):
            make(num_envs=2, **arguments)
    env = make(num_envs=2, render_mode="rgb_array")
    for render in (env.render, env.render_human, env.render_sensors):
        with pytest.raises(EEControlError, match="--no-capture-video"):
            render()
    with pytest.raises(AttributeError, match="CPU batch has no 'step_start'"):
        env.scene.px.step_start()


@needs_batches
def test_where_gpu_physics_starts_nothing_changes(monkeypatch):
    from mani_skill.envs import sapien_env

    asked = []
    monkeypatch.setattr(sapien_env, "parse_sim_and_render_backend", lambda *x: x)
    monkeypatch.setattr(physx, "enable_gpu", lambda: asked.append("enable_gpu"))
    monkeypatch.setattr(physx, "is_gpu_enabled", lambda: bool(asked))
    monkeypatch.setattr(sapien, "Device", str)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    many_envs.undo_afterwards(monkeypatch)
    plugin.allow_cpu_batches()
    assert asked == []
    assert sapien_env.parse_sim_and_render_backend("physx_cuda", "gpu") == ("physx_cuda", "gpu")
    assert asked == ["enable_gpu"]


@slow
@needs_batches
@needs_gpu
@always_on_cuda
def test_with_a_gpu_that_physx_cannot_use_the_tensors_are_on_it(make):
    env = make(num_envs=2, control_mode="pd_ee_delta_pose")
    start = env.agent.tcp.pose.p.clone()
    obs = env.step(torch.tensor([[0, 0, 1.0, 0, 0, 0, 1]] * 2))[0]
    assert obs.is_cuda and (env.agent.tcp.pose.p - start)[:, 2].min() > 0.01


@without_gpu
@pytest.mark.parametrize("arguments", [{"num_envs": 2}, {"sim_backend": "gpu"}])
def test_without_it_the_error_names_the_cause_and_the_remedy(monkeypatch, arguments):
    def offline():
        raise ConnectionError("no cuda library")

    monkeypatch.setattr(physx, "enable_gpu", offline)
    with pytest.raises(RuntimeError, match=r"NVIDIA GPU.*cuda.*allow_cpu_batches.*--cpu-batches"):
        gym.make("PickCube-v1", **arguments)


def test_an_early_maniskill_is_refused(monkeypatch):
    monkeypatch.setattr(release, "VERSION", release.Version("3.0.0b15"))
    with pytest.raises(EEControlError, match=r"need ManiSkill 3\.0\.0b16"):
        plugin.allow_cpu_batches()


# The calls that ManiSkill's PPO baseline makes of its two environments, with a fixed policy.
TRAINING = """
import argparse, gymnasium as gym, torch, mani_skill.envs
from mani_skill.utils.wrappers.record import RecordEpisode
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

parser = argparse.ArgumentParser()
parser.add_argument("--control-mode", default="pd_joint_delta_pos")
shared = dict(obs_mode="state", render_mode="rgb_array", sim_backend="physx_cuda")
shared.update(vars(parser.parse_args()))
train = gym.make("PickCube-v1", num_envs=6, reconfiguration_freq=None, **shared)
test = gym.make("PickCube-v1", num_envs=2, reconfiguration_freq=1, **shared)
test = RecordEpisode(test, "runs", save_video=False, trajectory_name="evaluation")
train = ManiSkillVectorEnv(train, 6, record_metrics=True)
test = ManiSkillVectorEnv(test, 2, ignore_terminations=True, record_metrics=True)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
policy = torch.nn.Linear(42, train.single_action_space.shape[0]).to(device)
obs, episodes = train.reset(seed=1)[0], 0
for update in range(2):
    seen = test.reset()[0]
    for _ in range(52):
        with torch.no_grad():
            seen = test.step(policy(seen))[0]
            obs, reward, _, _, info = train.step(policy(obs).clamp(-1, 1))
        episodes += int(info["_final_info"].sum()) if "final_info" in info else 0
arm = train.base_env.agent.controller.controllers["arm"]
print("result:", episodes, getattr(arm, "backend", None), bool(obs.isfinite().all()))
train.close()
test.close()
"""


@slow
@needs_release("3.0.1", "all that the baseline uses")
@pytest.mark.parametrize("mode", [[], ["--control-mode", "pd_ee_delta_pose"]], ids=["joint", "ee"])
def test_a_script_like_the_ppo_baseline_runs_unchanged(tmp_path, mode):
    (tmp_path / "ppo.py").write_text(TRAINING)
    command = [sys.executable, "-m", "ee_control", "run", "--cpu-batches", "ppo.py", *mode]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"result: 12 {'fused' if mode else None} True" in done.stdout, done.stderr
    assert done.stderr.count("--control-mode pd_ee_delta_pose") == (0 if mode else 1)
