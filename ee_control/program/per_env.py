"""The public ``PerEnv``."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ee_control.errors import InputError


@dataclass(frozen=True, eq=False, repr=False)
class PerEnv:
    """A setting with its own value in each environment, which can change while running.

    Every call reads the tensor, so writing into it takes effect at the next step, and gradients
    reach it. A bad value makes its own row ``invalid``. See docs/settings.md.

    A setting of one number, or of one for each joint, also takes ``(num_envs,)`` or ``(num_envs,
    1)``. NaN is always bad.

    Attributes:
        tensor: ``(num_envs, ...)``, where the rest is the shape of the setting's usual value, in
            its usual frame and units. The first axis matches the last axis of the batch. It has
            the controller's device and dtype.
    """

    tensor: torch.Tensor

    def __post_init__(self) -> None:
        tensor: object = self.tensor
        if not isinstance(tensor, torch.Tensor):
            raise InputError(
                f"PerEnv takes a torch.Tensor, not {type(tensor).__name__}. Make one with "
                "torch.tensor(values), and write into that to change the setting."
            )
        if tensor.is_nested or tensor.layout != torch.strided:
            kind = "a nested one" if tensor.is_nested else f"one with the layout {tensor.layout}"
            raise InputError(f"PerEnv takes a dense tensor, not {kind}.")
        if tensor.ndim == 0 or not tensor.is_floating_point():
            raise InputError(
                f"PerEnv takes a dense floating-point tensor with one row for each environment, "
                f"not one of shape {tuple(tensor.shape)} and dtype {tensor.dtype}."
            )
        if tensor._is_zerotensor():  # Autograd's zero has no memory, and cannot be written into.
            object.__setattr__(self, "tensor", tensor.clone())

    def __repr__(self) -> str:
        return f"PerEnv(tensor of shape {tuple(self.tensor.shape)})"
