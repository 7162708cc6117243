"""What the chooser expects of a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, Protocol

import torch
from torch.autograd import forward_ad

from ee_control.law.program import Parameters, Program

# torch is removing torch.jit, piece by piece.
is_tracing: Callable[[], bool] = getattr(getattr(torch, "jit", None), "is_tracing", lambda: False)

Kernel = Callable[..., Sequence[torch.Tensor]]
"""Takes a program's inputs, each ``(rows, width)``, and returns new ``(rows, ...)`` outputs."""

Compiled = Callable[[Parameters], Kernel]
"""A program that is ready to run, and waits for the values of its parameters."""


class Backend(Protocol):
    """Each backend is a module with these two functions."""

    def reasons_not_to_run(self, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Sentences that say what is in the way and what to do about it; none if it can run."""

    def compile_program(
        self, program: Program, device: torch.device, dtype: torch.dtype
    ) -> Compiled:
        """Raises ``BackendError`` if that fails."""


def needs_torch(*inputs: torch.Tensor) -> bool:
    """Whether native code, which reads raw memory behind torch's back, would lose something:
    a derivative, a ``torch.jit`` trace, or the sign of a lazily negated view."""
    for x in inputs:
        if (x.requires_grad and torch.is_grad_enabled()) or x.is_neg():
            return True
    return bool(getattr(forward_ad, "_current_level", -1) >= 0 or is_tracing())


def working_eps(dtype: torch.dtype) -> float:
    return torch.finfo(working_dtype(dtype)).eps


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Half precision cannot carry a damped solve, so it is computed in float32."""
    return torch.promote_types(dtype, torch.float32)
