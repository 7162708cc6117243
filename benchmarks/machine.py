"""What a run was made on."""

from __future__ import annotations

import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.contenders import find_peers, pytorch_kinematics

_PACKAGES = (
    *("ee-control", "torch", "mani-skill", "sapien", "pytorch-kinematics", "fast-kinematics"),
    *("pin", "mink", "mujoco", "newton", "warp-lang"),
)


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    models = [line.split(":")[1].strip() for line in text.splitlines() if "model name" in line]
    vectors = " with AVX-512" if "avx512f" in text else " with AVX2" if "avx2" in text else ""
    return (models or [platform.processor()])[0] + vectors


def versions():
    find_peers()
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    for newest in metadata.distributions(path=[str(pytorch_kinematics.folder())]):
        found["pytorch-kinematics as a peer"] = newest.version
    with suppress(OSError, IndexError):
        command = [*os.environ.get("CC", "cc").split(), "--version"]
        found["compiler"] = subprocess.run(command, capture_output=True, text=True).stdout.split(
            "\n"
        )[0]
    return found
