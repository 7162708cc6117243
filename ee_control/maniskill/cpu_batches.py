"""Run ManiSkill's many-environment code over CPU scenes, where GPU physics does not start."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, Callable
from unittest import mock
from zipfile import BadZipFile

import sapien
import torch
from mani_skill.envs import sapien_env
from mani_skill.envs.scene import ManiSkillScene
from sapien import physx

from ee_control.errors import BackendError, EEControlError, InputError, SimulatorImportError
from ee_control.maniskill import release
from ee_control.maniskill.headless import allow_missing_vulkan
from ee_control.maniskill.simulator import cpu_physics
from ee_control.maniskill.simulator.cpu_physics import CpuPhysics

SINCE = "3.0.0b16"
"""The first ManiSkill that chooses its devices in one function."""
# SAPIEN downloads and unzips PhysX's GPU library at first use, and then loads the driver.
GPU_FAILURES = (RuntimeError, OSError, BadZipFile)
# An environment's ``_sim_device``. ManiSkill takes its many-environment path for a CUDA one.
SIM_DEVICE = SimpleNamespace(is_cuda=lambda: True)
_NO_RENDERING = (
    'CPU batches cannot render: they have no cameras, videos or viewer. Use obs_mode="state" and '
    "turn videos off (--no-capture-video in ManiSkill's baselines), or render one environment "
    'with sim_backend="cpu".'
)
_is_allowed = False


def allow_cpu_batches() -> None:
    """Let ``num_envs`` above 1 and ``sim_backend="physx_cuda"`` run without GPU physics.

    Such an environment then runs ManiSkill's many-environment code over one CPU scene for each
    environment, with a warning. That is for writing and debugging batched code: it is no faster
    than one environment after another. It takes up to 900 environments in a process, cannot
    render, and needs no Vulkan driver. Where GPU physics starts, nothing changes.

    It holds for the rest of the process and its workers, also for stock's controller.

    Tensors are on a GPU if torch sees one that PhysX cannot use.
    """
    global _is_allowed
    if release.is_before(SINCE):
        raise SimulatorImportError(
            f"CPU batches need ManiSkill {SINCE} or later, and {release.VERSION} is installed."
        )
    if not _is_allowed:
        for replacement in CpuBatches().replacements():
            setattr(*replacement)
        _is_allowed = True


def are_allowed() -> bool:
    return _is_allowed


def names_gpu(sim_backend: Any) -> bool:
    return str(sim_backend).partition(":")[0] in ("gpu", "cuda", "physx_cuda")


def init_with_advice(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``BaseEnv.__init__``, whose own error is 'failed to find device "cuda"'."""
    try:
        return stock(env, *args, **kwargs)
    except GPU_FAILURES as problem:
        backend = kwargs.get("sim_backend", "auto")
        wants_gpu = names_gpu(backend) or (backend == "auto" and vars(env).get("num_envs", 1) > 1)
        has_started = physx.is_gpu_enabled() or vars(env).get("_sim_device") is SIM_DEVICE
        if has_started or not wants_gpu or isinstance(problem, EEControlError):
            raise
        since = f" with ManiSkill {SINCE} or later" if release.is_before(SINCE) else ""
        raise BackendError(
            f"ManiSkill simulates many environments on an NVIDIA GPU, and that did not start: "
            f"{problem}. To run them on the CPU{since}, without a GPU's speed, call "
            "ee_control.maniskill.allow_cpu_batches() first, or start the script with "
            "ee-control run --cpu-batches."
        ) from problem


class CpuBatches:
    """What ``allow_cpu_batches`` replaces. Each method is called in place of ``stock``."""

    physics = CpuPhysics

    def __init__(self) -> None:
        self._reason: str | None = None

    def replacements(self) -> Iterator[tuple[Any, str, Any]]:
        """Arguments for ``setattr``."""
        functions: list[tuple[Any, str, Callable[..., Any]]] = [
            (physx, "enable_gpu", self._enable_gpu),
            (sapien_env, "parse_sim_and_render_backend", self._parse_backends),
            (sapien_env.BaseEnv, "_setup_scene", self._setup_scene),
            (sapien_env.BaseEnv, "render_human", _refuse_to_render),
            (ManiSkillScene, "update_render", _refuse_to_render),
        ]
        if not release.is_before("3.0.0b7"):
            from mani_skill.agents.controllers.utils.kinematics import Kinematics

            functions.append((Kinematics, "_setup_cpu", _setup_stocks_solver))
        for owner, name, ours in functions:
            if hasattr(owner, name):
                yield owner, name, _around(getattr(owner, name), ours)
        for owner, name in (
            (physx.PhysxArticulation, "gpu_index"),
            (physx.PhysxRigidDynamicComponent, "gpu_pose_index"),
            (physx.PhysxArticulationLinkComponent, "gpu_pose_index"),
        ):
            yield owner, name, _row_property(getattr(owner, name))

    def stands_in_for_gpu(self) -> bool:
        """Tries to start GPU physics, as ManiSkill is about to, but only once."""
        if self._reason is None:
            self._reason = _try_gpu_physics()
            if self._reason:
                warnings.warn(
                    f"GPU physics did not start ({self._reason}), so ee_control simulates many "
                    "environments on the CPU, one after another. That has none of a GPU's speed.",
                    stacklevel=1,
                )
        return bool(self._reason)

    def tensor_device(self) -> torch.device:
        """A script that sees a GPU puts its policy there, even if PhysX cannot use it."""
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def _enable_gpu(self, stock: Any) -> None:
        if not self._reason:
            stock()

    def _parse_backends(self, stock: Any, sim_backend: str, render_backend: Any) -> Any:
        if not (names_gpu(sim_backend) and self.stands_in_for_gpu()):
            return stock(sim_backend, render_backend)
        # Nothing is rendered, but some tasks read their visual shapes, which need a renderer.
        has_visuals = not allow_missing_vulkan() and render_backend not in ("none", None)
        renderer = "cpu" if has_visuals else release.state_only_arguments()["render_backend"]
        return dataclasses.replace(
            stock("cpu", renderer),
            device=self.tensor_device(),
            sim_device=SIM_DEVICE,
            sim_backend="physx_cuda",
        )

    def _setup_scene(self, stock: Any, env: Any) -> None:
        if env._sim_device is not SIM_DEVICE:
            stock(env)
            return
        if env.render_mode == "human" or getattr(env, "_parallel_in_single_scene", False):
            raise InputError(_NO_RENDERING)
        cpu_physics.check_room_for(env.num_envs)
        offsets: list[Any] = []
        shared = SimpleNamespace(set_scene_offset=lambda _, offset: offsets.append(offset))

        def scene_with_own_physics(systems: list[Any]) -> Any:
            return sapien.Scene([physx.PhysxCpuSystem() if x is shared else x for x in systems])

        with mock.patch.multiple(
            sapien_env,
            physx=ModuleView(sapien_env.physx, PhysxGpuSystem=lambda **_: shared),
            sapien=ModuleView(sapien_env.sapien, Scene=scene_with_own_physics),
        ):
            stock(env)
        self.physics.install(env.scene, offsets)


class ModuleView:
    """A module as one other module is to see it, with some names replaced."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _try_gpu_physics() -> str:
    """Why it did not start; empty if it did."""
    if not torch.cuda.is_available():
        return "torch sees no CUDA GPU"
    try:
        sapien.Device("cuda")
        if not physx.is_gpu_enabled():
            physx.enable_gpu()
    except GPU_FAILURES as problem:
        return f"{type(problem).__name__}: {problem}"
    return ""


def _around(stock: Any, ours: Callable[..., Any]) -> Any:
    return functools.wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


def _row_property(real: Any) -> property:
    rows = cpu_physics.rows
    return property(lambda thing: rows[thing] if thing in rows else real.fget(thing))


def _refuse_to_render(stock: Any, env_or_scene: Any, *args: Any, **kwargs: Any) -> Any:
    if CpuPhysics.simulates(getattr(env_or_scene, "scene", env_or_scene)):
        raise InputError(_NO_RENDERING)
    return stock(env_or_scene, *args, **kwargs)


def _setup_stocks_solver(stock: Any, kinematics: Any) -> Any:
    """Stock takes its batched solver only for CUDA tensors."""
    is_batch = CpuPhysics.simulates(kinematics.articulation.scene)
    return kinematics._setup_gpu() if is_batch else stock(kinematics)
