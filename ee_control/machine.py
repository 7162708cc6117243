"""This machine, for reports: its hardware, what is installed, and how long work takes on it."""

from __future__ import annotations

import platform
import textwrap
import time
from pathlib import Path

import torch

from ee_control.backends.versions import installed_version, system_reasons


def hardware(device: torch.device) -> str:
    """A processor's name includes its vectors, which set the fused kernel's number of lanes."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text(errors="replace") if cpuinfo.exists() else ""
    models = [line.partition(":")[2].strip() for line in text.splitlines() if "model name" in line]
    vectors = " with AVX-512" if "avx512f" in text else " with AVX2" if "avx2" in text else ""
    return (models or [platform.machine()])[0] + vectors


_PACKAGES = (
    *("ee-control", "numpy", "mani-skill", "sapien", "gymnasium"),
    *("pytorch-kinematics", "fast-kinematics"),
)


def versions() -> dict[str, str | None]:
    """None for a package that is not installed."""
    return {
        "system": ". ".join([platform.platform(), *system_reasons()]),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: installed_version(package) for package in _PACKAGES},
    }


def line(label: str, text: str | None) -> str:
    """One entry of a report, wrapped."""
    first, others = f"  {label:<29}", " " * 31
    return textwrap.fill(
        text or "not installed", 100, initial_indent=first, subsequent_indent=others
    )


def now(device: torch.device) -> float:
    """Seconds, once the device has finished what was queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
