"""Check the caller's tensors, and run a kernel on any batch shape."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ee_control.backends.base import Kernel
from ee_control.errors import InputError, unknown_choice
from ee_control.robot.chain import Chain

_DTYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Placement:
    """The device and dtype that an object was built for, and that its inputs must have."""

    def __init__(self, device: str | int | torch.device, dtype: torch.dtype) -> None:
        if dtype not in _DTYPES:
            raise InputError(unknown_choice("dtype", dtype, map(str, _DTYPES)).replace("'", ""))
        try:
            # Making a tensor both tries the device and resolves "cuda" to the current GPU.
            self.device = torch.empty(0, device=device, dtype=dtype).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as problem:
            gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
            raise InputError(
                f"The device {device!r} cannot be used: {str(problem).splitlines()[0]} "
                f"(available here: {', '.join(['cpu', *gpus])})."
            ) from None
        self.dtype = dtype

    def check(self, name: str, x: Tensor, width: int, meaning: str) -> None:
        """Require ``(..., width)`` here. A kernel reads raw memory, so nothing else may pass."""
        if not isinstance(x, Tensor):
            raise InputError(f"{name} must be a torch.Tensor, not {type(x).__name__}.")
        if x.ndim == 0 or x.shape[-1] != width:
            raise InputError(
                f"{name} has shape {tuple(x.shape)}, but must have shape (..., {width}): {meaning}."
            )
        if x.dtype != self.dtype:
            raise InputError(
                f"{name} has dtype {x.dtype}, but must have dtype {self.dtype}. "
                f"Convert it with .to({self.dtype})."
            )
        if x.device != self.device:
            raise InputError(
                f"{name} is on device {x.device}, but must be on device {self.device}. "
                f"Move it with .to('{self.device}')."
            )


def describe_joints(chain: Chain) -> str:
    """What ``q`` holds, for error messages."""
    if not isinstance(chain, Chain):
        raise InputError(
            f"chain must be a Chain, not {type(chain).__name__}. See Chain.from_urdf(path, tip)."
        )
    return f"one position for each of {', '.join(chain.joint_names)}"


def run_batched(kernel: Kernel, names: Sequence[str], *inputs: Tensor) -> Sequence[Tensor]:
    """Broadcast the inputs' leading axes, and give them to the kernel as rows."""
    first, last = inputs[0].shape, inputs[-1].shape
    if len(inputs) <= 2 and len(first) == len(last) == 2 and first[0] == last[0]:
        return kernel(*inputs)
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-1] for x in inputs))
    except (RuntimeError, ValueError):
        shapes = " and ".join(
            f"{name} has shape {tuple(x.shape)}" for name, x in zip(names, inputs)
        )
        raise InputError(f"{shapes}, but their batch shapes must match or broadcast.") from None
    rows = (x.expand(*batch, x.shape[-1]).reshape(batch.numel(), x.shape[-1]) for x in inputs)
    return [y.reshape(batch + y.shape[1:]) for y in kernel(*rows)]
