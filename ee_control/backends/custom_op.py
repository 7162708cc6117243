"""A kernel as one torch operator, which ``torch.compile`` puts in its graph without looking in.

Tracing the reference instead would unroll every iteration, take minutes to compile, and lose the
early stop. Eager calls never come this way, because the dispatcher costs as much as a step.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ee_control.backends.base import Kernel, Outputs
from ee_control.backends.gradients import by_autograd, differentiably
from ee_control.backends.runtime import check_writable, guarded, in_memory, outside_transforms
from ee_control.errors import InputError
from ee_control.program.fields import Field

_numbers = itertools.count()
_alive: weakref.WeakValueDictionary[str, Operator] = weakref.WeakValueDictionary()
_traced: dict[str, Operator] = {}  # A compiled graph may outlive the object that it came from.


class Operator:
    def __init__(self, kernel: Kernel, outputs: Sequence[Field]) -> None:
        self.kernel, self.outputs = kernel, outputs
        self.names = [output.name for output in outputs]
        # With the shapes, because compiled graphs are cached by their text across processes.
        self.key = f"{next(_numbers)} {[tuple(output) for output in outputs]}"
        _alive[self.key] = self

    def run(self, *inputs: Tensor) -> Outputs:
        outputs = torch.ops.ee_control.run(self.key, list(inputs))
        return {name: outputs[index] for index, name in enumerate(self.names)}


def _run_differentiably(key: str, inputs: list[Tensor]) -> list[Tensor]:
    operator = _alive[key]

    def forward(*inputs: Tensor) -> Outputs:
        with guarded(torch._C._AutoDispatchBelowAutograd):
            return operator.run(*inputs)

    def gradients(inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Any:
        return torch.ops.ee_control.gradients(key, list(inputs), list(cotangents))

    if any(forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise InputError("This graph was compiled without forward mode. Call it uncompiled.")
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return list(differentiably(forward, gradients, inputs, operator.names).values())
    return list(forward(*inputs).values())


def _run(key: str, inputs: list[Tensor]) -> list[Tensor]:
    checked = (in_memory("An input of the compiled call", x).detach() for x in inputs)
    return list(_alive[key].kernel(*checked).values())


def _gradients(key: str, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
    with outside_transforms(), torch.no_grad():
        leaves = [in_memory("A saved input", x).detach().requires_grad_() for x in inputs]
        found = by_autograd(_alive[key].kernel, leaves, cotangents)
    # In memory of their own, laid out as promised below.
    return [
        x.new_zeros(x.shape) if g is None else x.new_empty(x.shape).copy_(g)
        for x, g in zip(inputs, found)
    ]


def _checked_for(result: Tensor, out: Tensor) -> Tensor:
    """A traced ``out`` has no memory to check. Using the result keeps this in the graph."""
    check_writable(out)
    return result.clone()


def _shapes_of_run(key: str, inputs: list[Tensor]) -> list[Tensor]:
    first, operator = inputs[0], _traced.setdefault(key, _alive[key])
    return [
        first.new_empty((first.shape[0], *shape), dtype=torch.bool if kind == "flag" else None)
        for _, shape, _, kind in operator.outputs
    ]


def _shapes_of_gradients(key: str, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


_library = torch.library.Library("ee_control", "DEF")
_library.define("run(str key, Tensor[] inputs) -> Tensor[]")
_library.define("gradients(str key, Tensor[] inputs, Tensor[] cotangents) -> Tensor[]")
_library.define("checked_for(Tensor result, Tensor out) -> Tensor")
_library.impl("run", _run_differentiably, "Autograd")
_library.impl("run", _run, "CompositeExplicitAutograd")
_library.impl("run", _shapes_of_run, "Meta")
_library.impl("gradients", _gradients, "CompositeExplicitAutograd")
_library.impl("gradients", _shapes_of_gradients, "Meta")
_library.impl("checked_for", _checked_for, "CompositeExplicitAutograd")
_library.impl("checked_for", lambda result, out: torch.empty_like(result), "Meta")
