"""What the ``ee-control`` commands ask about the simulator. It downloads nothing.

Its checks are for a process of their own, since they may switch to the inert render classes.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium
import torch
from sapien import physx

from ee_control.maniskill import allow_missing_vulkan, configure, release
from ee_control.maniskill.arm.adapter import (
    arms_in,
)
from ee_control.maniskill.arm.position import PositionArm

_MODULES_WITH_SOLVER = (
    "sapien.wrapper.pinocchio_model",
    "mani_skill.agents.controllers.utils.kinematics",
)


@contextmanager
def with_compiled_solver() -> Iterator[None]:
    """Stock controllers built in here get the one-environment solver that a plain install has.

    Once the ``pin`` package is installed, SAPIEN takes a loop in Python instead, which is tens of
    times slower.
    """
    with ExitStack() as stack:
        if sys.platform == "linux":  # Only there does SAPIEN bring its own.
            from sapien.pysapien_pinocchio import PinocchioModel

            for name in _MODULES_WITH_SOLVER:
                if hasattr(sys.modules.get(name), "PinocchioModel"):
                    stack.enter_context(mock.patch(f"{name}.PinocchioModel", PinocchioModel))
        yield


_NO_VULKAN = "no driver; install one, such as Mesa's lavapipe"
_NO_PHYSX_GPU = (
    "PhysX's GPU library is missing. SAPIEN downloads it for the first GPU environment, "
    "such as that of ee-control demo."
)
_NO_LIBCUDA = (
    "SAPIEN loads libcuda.so, and only libcuda.so.1 is here, as in many containers. Make a link "
    "of that name to it, in a folder on LD_LIBRARY_PATH."
)


def has_physx_gpu_library() -> bool:
    return any((Path.home() / ".sapien" / "physx").glob(f"{physx.version()}*/*PhysXGpu*"))


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def _reasons_against_physx_gpu() -> list[str]:
    reasons = {
        "torch sees no CUDA GPU.": not torch.cuda.is_available(),
        _NO_LIBCUDA: _loads("libcuda.so.1") and not _loads("libcuda.so"),
        _NO_PHYSX_GPU: torch.cuda.is_available() and not has_physx_gpu_library(),
    }
    return [reason for reason, holds in reasons.items() if holds]


def reason_not_to_start(on_gpu: bool) -> str:
    """Why an environment with state observations cannot start here; empty if it should."""
    if allow_missing_vulkan() and release.is_before("3.0.0b22"):
        return f"ManiSkill {release.VERSION} needs Vulkan, and there is {_NO_VULKAN}."
    return " ".join(_reasons_against_physx_gpu()) if on_gpu else ""


def pick_cube(num_envs: int, sim_backend: str, rendering: dict[str, Any] | None = None) -> Any:
    """Unwrapped, in ``pd_ee_delta_pose``. By default it renders as little as it can."""
    return gymnasium.make(
        "PickCube-v1",
        obs_mode="state",
        control_mode="pd_ee_delta_pose",
        num_envs=num_envs,
        sim_backend=sim_backend,
        **(rendering or release.state_only_arguments()),
    ).unwrapped


def _route() -> str:
    """That of an unchanged Panda, which shows whether this ManiSkill has other conventions."""
    if reason := reason_not_to_start(on_gpu=False):
        return f"not checked: {reason}"
    configure("torch")
    try:
        with closing(pick_cube(1, "cpu")) as env:
            return str(arms_in(env, PositionArm)[0].route)
    except Exception as problem:  # The rest of the report is needed all the more.
        return f"not checked: PickCube did not start. {type(problem).__name__}: {problem}"


def describe() -> dict[str, str]:
    vulkan = "works"
    if allow_missing_vulkan():
        vulkan = _NO_VULKAN
        if not release.is_before("3.0.0b22"):
            vulkan += ", or call ee_control.maniskill.allow_missing_vulkan()"
    reasons = _reasons_against_physx_gpu()
    physx_gpu = f"unavailable: {' '.join(reasons)}" if reasons else "library installed"
    return {"plugin": "works", "route": _route(), "vulkan": vulkan, "physx_gpu": physx_gpu}
