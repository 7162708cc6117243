"""This process's place among those that ``torchrun`` starts. Without it there is one rank."""

from __future__ import annotations

import os

import torch


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def index() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def local_index() -> int:
    """Among this machine's ranks."""
    return int(os.environ.get("LOCAL_RANK", 0))


def gpu_index() -> int:
    """A machine's ranks take its GPUs in turn."""
    return local_index() % torch.cuda.device_count()


def sim_backend() -> str:
    """ManiSkill's name for GPU simulation on this rank's GPU."""
    return f"physx_cuda:{gpu_index()}" if count() > 1 else "gpu"


def share(seeds: range) -> range:
    """This rank's part. No two ranks have a seed in common."""
    return seeds[index() :: count()]
