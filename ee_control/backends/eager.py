"""The ``torch`` backend: the reference, in plain differentiable torch operations.

The batch is the last axis, so every operation runs along contiguous rows. There is no matrix
product, which also keeps TF32 and autocast from lowering the precision.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ee_control.arrays import Array, State
from ee_control.backends.base import Compiled, Kernel, is_tracing, working_dtype
from ee_control.law.kinematics import Model
from ee_control.law.program import Parameters, Program

# Below this, an operation costs the same however many rows it has.
_FEWEST_ROWS_WORTH_DROPPING = 128


def reasons_not_to_run(device: torch.device, dtype: torch.dtype) -> list[str]:
    return []


def compile_program(
    program: Program, device: torch.device, dtype: torch.dtype, model_class: type[Model] = Model
) -> Compiled:
    working = working_dtype(dtype)
    xp = _arrays_on(device, working)
    model = model_class(xp, program.chain)

    def bind(parameters: Parameters) -> Kernel:
        values = {k: xp.constant(v) if isinstance(v, tuple) else v for k, v in parameters.items()}
        function = program.build(xp, values, model)

        def kernel(*inputs: Tensor) -> list[Tensor]:
            outputs = function(*(x.to(working).T.contiguous() for x in inputs))
            outputs = tuple(y.movedim(-1, 0).contiguous() for y in outputs)
            return [y.to(dtype) if y.is_floating_point() else y for y in outputs]

        return kernel

    return bind


class TorchArrays:
    """``Arrays`` on tensors whose last axis is the batch."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.eps = torch.finfo(dtype).eps
        self._device, self._dtype = device, dtype
        # Kept, because copying a constant to a GPU waits for the stream.
        self._uploaded: dict[tuple[Any, ...], Tensor] = {}

    def constant(self, values: Any) -> Tensor:
        array = np.asarray(values)
        return self._upload(array[..., None], torch.bool if array.dtype == bool else self._dtype)

    def take(self, x: Tensor, indices: tuple[int, ...], axis: int = 0) -> Tensor:
        return x.index_select(axis, self._upload(np.asarray(indices), torch.int64))

    def _upload(self, array: Any, dtype: torch.dtype) -> Tensor:
        key = (dtype, array.dtype, array.shape, array.tobytes())
        if key not in self._uploaded:
            # An inference tensor could not be saved for a later backward pass.
            with torch.inference_mode(False):
                self._uploaded[key] = torch.tensor(array.tolist(), dtype=dtype, device=self._device)
        return self._uploaded[key]

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(_same_batch(parts))

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(_same_batch(parts), axis)

    def transpose(self, matrix: Tensor) -> Tensor:
        return matrix.transpose(0, 1)

    def sum(self, x: Tensor, axis: int = 0) -> Tensor:
        return x.sum(axis)

    def any(self, flags: Tensor) -> Tensor:
        return flags.any(0)

    def where(self, flag: Tensor, if_true: Array, if_false: Array) -> Tensor:
        return torch.where(flag, self._tensor(if_true), self._tensor(if_false))

    def _tensor(self, x: Array) -> Tensor:
        return x if isinstance(x, Tensor) else self.constant(x)

    def less(self, a: Array, b: Array) -> Array:
        return a < b

    def less_equal(self, a: Array, b: Array) -> Array:
        return a <= b

    def minimum(self, x: Tensor, bound: Array) -> Tensor:
        return x.clamp(max=bound)

    def maximum(self, x: Tensor, bound: Array) -> Tensor:
        return x.clamp(min=bound)

    def abs(self, x: Tensor) -> Tensor:
        return x.abs()

    def sqrt(self, x: Tensor) -> Tensor:
        return x.sqrt()

    def sin(self, x: Tensor) -> Tensor:
        return x.sin()

    def cos(self, x: Tensor) -> Tensor:
        return x.cos()

    def atan2(self, y: Tensor, x: Tensor) -> Tensor:
        return torch.atan2(y, x)

    def iterate(self, body: Callable[[State], State], state: State, at_most: Array) -> State:
        make: Any = type(state)
        for done in range(1, int(at_most) + 1):
            state = body(state)
            # Asking whether rows are left would make the host wait for any other device, and a
            # trace would keep the answer for good.
            if self._device.type != "cpu" or is_tracing():
                continue
            rows, (left,) = len(state[0]), state[0].nonzero(as_tuple=True)
            if len(left) == 0:
                break
            if rows >= _FEWEST_ROWS_WORTH_DROPPING and 2 * len(left) <= rows:
                whole = _same_batch(state)
                rest = self.iterate(body, make(*(x[..., left] for x in whole)), at_most - done)
                merged: State = make(*(x.index_copy(-1, left, y) for x, y in zip(whole, rest)))
                return merged
        return state


@cache
def _arrays_on(device: torch.device, dtype: torch.dtype) -> TorchArrays:
    """Shared, so that the chooser's trial run uploads the constants for every later call."""
    return TorchArrays(device, dtype)


def _same_batch(parts: Sequence[Tensor]) -> list[Tensor]:
    """Give constants, whose batch axis has length 1, the length that the others have."""
    rows = next((part.shape[-1] for part in parts if part.shape[-1] != 1), 1)
    return [p if p.shape[-1] == rows else p.expand(*p.shape[:-1], rows) for p in parts]
