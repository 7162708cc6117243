"""What ``ee-control doctor`` reports about the simulator. It downloads nothing."""

from __future__ import annotations

from pathlib import Path

import torch
from sapien import physx

from ee_control.maniskill import allow_missing_vulkan, release


def has_physx_gpu_library() -> bool:
    return any((Path.home() / ".sapien" / "physx").glob(f"{physx.version()}*/*PhysXGpu*"))


def describe() -> dict[str, str]:
    """For a process of its own, since it may switch to the inert render classes."""
    vulkan = "works"
    if allow_missing_vulkan():
        vulkan = "no driver; install one, such as Mesa's lavapipe"
        if not release.is_before("3.0.0b22"):
            vulkan += ", or call ee_control.maniskill.allow_missing_vulkan()"
    if not torch.cuda.is_available():
        physx_gpu = "unavailable: torch sees no CUDA GPU"
    elif has_physx_gpu_library():
        physx_gpu = "library installed"
    else:
        physx_gpu = "library missing; SAPIEN downloads it for the first GPU environment"
    return {"plugin": "works", "vulkan": vulkan, "physx_gpu": physx_gpu}
