from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.needs_gpu
"""Without a GPU, the test is skipped or gets the pretend device: see ``pretend_cuda/plugin.py``."""
always_on_cuda = pytest.mark.always_on_cuda
"""Chooses a test's CUDA cases for the pretend device in every run."""


def needs_real_gpu(why):
    """For a test's CUDA cases that the pretend device cannot stand in for."""
    return pytest.mark.needs_real_gpu(why)


@contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Operations(TorchDispatchMode):
    """Records torch's operations on any device, and those that would wait for a GPU."""

    _READING = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")

    def __init__(self):
        super().__init__()
        self.names, self.waiting, self.launches = [], [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.__name__.split(".")[0]
        self.names.append(name)
        is_view = any(x.alias_info and not x.alias_info.is_write for x in function._schema.returns)
        self.launches += not is_view
        indices = args[1] if name in ("index", "index_put_", "index_put") else ()
        if name in self._READING or any(i is not None and i.dtype == torch.bool for i in indices):
            self.waiting.append(name)
        return function(*args, **(kwargs or {}))
