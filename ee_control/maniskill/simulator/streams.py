"""Order a step on any CUDA stream with SAPIEN's own, the only one that PhysX waits for."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from ee_control.backends.base import Kernel
from ee_control.backends.fused.cuda import stream_reader

# SAPIEN has no getter for it, and its objects take no new attributes.
_chosen_handles: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def note_stream(stock: Any, px: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``PhysxGpuSystem.gpu_set_cuda_stream``."""
    result = stock(px, *args, **kwargs)
    note_handle(px, args[0] if args else kwargs["stream"])
    return result


def note_handle(px: Any, handle: int) -> None:
    _chosen_handles[px] = int(handle)


def with_handle(handle: int, device: torch.device) -> torch.cuda.Stream:
    if handle:
        return torch.cuda.ExternalStream(handle, device)
    return torch.cuda.default_stream(device)


def _handle_of(px: Any) -> int:
    return _chosen_handles.get(px, 0) if _chosen_handles else 0


@contextmanager
def in_order(px: Any, device: torch.device) -> Iterator[None]:
    """The block's work on torch's current stream comes after what SAPIEN has fetched, and before
    whatever it applies next. The host does not wait."""
    handle = _handle_of(px) if device.type == "cuda" else None
    if handle is None or (ours := torch.cuda.current_stream(device)).cuda_stream == handle:
        yield
    elif torch.cuda.is_current_stream_capturing():
        yield  # A graph cannot wait for outside work. It is ordered by the stream that replays it.
    else:
        theirs = with_handle(handle, device)
        ours.wait_stream(theirs)
        try:
            yield
        finally:
            theirs.wait_stream(ours)


def in_order_for(robot: Any) -> AbstractContextManager[None]:
    return in_order(robot.scene.px, robot.device)


def ordered(kernel: Kernel, px: Any, device: torch.device) -> Kernel:
    """``kernel``, run ``in_order``. On SAPIEN's own stream that costs one comparison."""
    if device.type != "cuda":
        return kernel
    current_handle, index = stream_reader(), device.index

    def in_stream_order(*inputs: torch.Tensor) -> Any:
        if current_handle(index) == _handle_of(px):
            return kernel(*inputs)
        with in_order(px, device):
            return kernel(*inputs)

    return in_stream_order
