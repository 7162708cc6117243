"""The processes that ``torchrun`` starts. Without it there is one rank, and nothing is shared."""

from contextlib import contextmanager

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from ee_control.processes import gpu_index, sim_backend
from ee_control.processes import rank as index
from ee_control.processes import rank_count as count
from ee_control.processes import share_of_rank as share

__all__ = ["count", "index", "joined", "mean", "share", "shared", "sim_backend"]


@contextmanager
def joined(has_gpu):
    """Connects the ranks, and gives each its own GPU while there are enough."""
    if count() == 1:
        yield
        return
    if has_gpu:
        torch.cuda.set_device(gpu_index())
    # Unlike NCCL, Gloo takes tensors on any device, so a rank may fall back to CPU physics.
    distributed.init_process_group("gloo")
    try:
        yield
    finally:
        distributed.destroy_process_group()


def shared(policy):
    """Gives every rank the first one's weights and buffers, and averages gradients from then on."""
    return DistributedDataParallel(policy) if count() > 1 else policy


def mean(values):
    """The mean of a tensor over the ranks, on each of them."""
    if count() > 1:
        values = values.clone()
        distributed.all_reduce(values)
    return values / count()
