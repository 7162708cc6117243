"""Run ManiSkill's real many-environment branch where PhysX's GPU library is not to be had.

``install`` changes only what happens when an environment asks for ``physx_cuda``: it gets CPU
scenes behind the GPU's buffer interface, with tensors on the given device.
"""

from types import SimpleNamespace

import sapien
import torch
from mani_skill.agents.controllers.utils.kinematics import Kinematics
from mani_skill.envs import sapien_env
from mani_skill.envs.scene import ManiSkillScene
from mani_skill.envs.utils.system.backend import BackendInfo
from mani_skill.utils.structs import actor, link
from sapien import physx

from tests.support import gpu_buffers

_PRETEND_GPU = SimpleNamespace(is_cuda=lambda: True)


def install(monkeypatch, device):
    stock_parse = sapien_env.parse_sim_and_render_backend
    stock_setup_scene = sapien_env.BaseEnv._setup_scene
    stock_setup_cpu = Kinematics._setup_cpu

    def parse(sim_backend, render_backend):
        if sim_backend != "physx_cuda":
            return stock_parse(sim_backend, render_backend)
        return BackendInfo(torch.device(device), _PRETEND_GPU, "physx_cuda", None, "none")

    def setup_scene(env):
        if env._sim_device is not _PRETEND_GPU:
            return stock_setup_scene(env)
        env._set_scene_config()
        scenes = [sapien.Scene([physx.PhysxCpuSystem()]) for _ in range(env.num_envs)]
        env.scene = ManiSkillScene(scenes, env.sim_config, device=env.device, backend=env.backend)
        env.scene.px = gpu_buffers.BufferedCpuSystems(scenes, env.device)
        env.scene.gpu_sim_enabled = True
        env.scene.px.timestep = 1.0 / env._sim_freq

    def setup_solver(kinematics):
        # Stock picks its batched solver by the tensors' device, not by the simulation path.
        many = kinematics.articulation.scene.gpu_sim_enabled
        return kinematics._setup_gpu() if many else stock_setup_cpu(kinematics)

    monkeypatch.setattr(sapien_env, "parse_sim_and_render_backend", parse)
    monkeypatch.setattr(sapien_env.BaseEnv, "_setup_scene", setup_scene)
    monkeypatch.setattr(Kinematics, "_setup_cpu", setup_solver)
    monkeypatch.setattr(physx, "enable_gpu", lambda: None)
    monkeypatch.setattr(gpu_buffers, "ROWS", {})
    for owner, name in (
        (physx.PhysxArticulation, "gpu_index"),
        (physx.PhysxRigidDynamicComponent, "gpu_pose_index"),
        (physx.PhysxArticulationLinkComponent, "gpu_pose_index"),
    ):
        monkeypatch.setattr(owner, name, _row_property(getattr(owner, name)))

    # These two modules name a body's buffer by testing the class of the physics system.
    gpu_systems = (physx.PhysxGpuSystem, gpu_buffers.BufferedCpuSystems)
    for module in (actor, link):
        view = SimpleNamespace(**{**vars(module.physx), "PhysxGpuSystem": gpu_systems})
        monkeypatch.setattr(module, "physx", view)


def _row_property(real):
    """One-environment scenes ask for a row too, and never use it."""
    return property(
        lambda thing: (
            gpu_buffers.row_of(thing) if id(thing) in gpu_buffers.ROWS else real.fget(thing)
        )
    )
