"""A program's backward pass as one more kernel, with the reference where that cannot serve."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from ee_control.backends.base import Kernel
from ee_control.backends.fused.launch import Launch, on_tensors, with_tables
from ee_control.backends.fused.source import Reversed
from ee_control.backends.gradients import Gradients, by_autograd
from ee_control.backends.probe import probe_inputs
from ee_control.backends.runtime import check_cotangents, needs_torch, outside_transforms
from ee_control.backends.supervision import side_by_side
from ee_control.backends.tables import shared_tensors
from ee_control.errors import BackendError, FallbackWarning
from ee_control.program.fields import Numbers, Program, arguments_of


class Backward:
    """A program's backward kernel. It is compiled and checked when it is first needed."""

    def __init__(
        self,
        program: Program,
        device: torch.device,
        dtype: torch.dtype,
        build: Callable[[Reversed], Launch],
        reference: Callable[[Numbers], Kernel],
        is_patient: bool,
    ) -> None:
        self._reversed, self._device, self._dtype = Reversed(program), device, dtype
        self._build, self._reference = build, reference
        self._tables = [i for i, x in enumerate(arguments_of(program)) if x.kind == "table"]
        self._launch: Launch | None = None
        self._failed, self._is_patient = False, is_patient

    def bind(self, uniforms: Numbers, in_torch: Kernel) -> Gradients:
        kernels: list[Gradients] = []

        def gradients(inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Any]:
            check_cotangents(cotangents)
            # Batched gradients have no memory of their own. Grad mode means create_graph.
            plain = all(torch._C._has_storage(x) and not x._is_zerotensor() for x in cotangents)
            # The kernel has no gradient for the numbers of obstacles.
            plain = plain and not any(inputs[index].requires_grad for index in self._tables)
            if plain and not torch.is_grad_enabled() and not needs_torch(*cotangents):
                if not kernels and (launch := self._prepare()):
                    kernels.append(self._kernel(uniforms, launch))
                if kernels:
                    return kernels[0](inputs, cotangents)
            return by_autograd(in_torch, inputs, cotangents)

        return gradients

    def _kernel(self, uniforms: Numbers, launch: Launch) -> Gradients:
        shared = shared_tensors(self._reversed.forward, uniforms, self._device, self._dtype)
        launch = with_tables(launch, shared)
        kernel = on_tensors(self._reversed, self._dtype, uniforms, launch)

        def gradients(inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Any]:
            real = (_as_rows(x) for x in cotangents if x.is_floating_point())
            found = enumerate(kernel(*inputs, *real).values())
            return [None if index in self._tables else x for index, x in found]

        return gradients

    def _prepare(self) -> Launch | None:
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if self._launch is None and not self._failed and not capturing:
            try:
                build = partial(self._build, self._reversed)
                notice = f"compiling a backward pass on {self._device}. That can take a minute."
                (launch,) = side_by_side([build], notice, self._is_patient)
                self._check(launch)
                self._launch = launch
            except BackendError as problem:
                self._failed = True
                message = f"Gradients use the slower 'torch' backend. {problem}"
                warnings.warn(message, FallbackWarning, stacklevel=2)
        return self._launch

    def _check(self, launch: Launch) -> None:
        with outside_transforms():
            uniforms, inputs = probe_inputs(self._reversed.forward, self._device, self._dtype)
            inputs = [x.requires_grad_(i not in self._tables) for i, x in enumerate(inputs)]
            reference = self._reference(uniforms)
            with torch.no_grad():
                outputs = reference(*inputs).values()
                cotangents = [y.sin() if y.is_floating_point() else y for y in outputs]
                answers, expected = (
                    _side_by_side(
                        [torch.zeros_like(x) if g is None else g for g, x in zip(each, inputs)]
                    )
                    for each in (
                        self._kernel(uniforms, launch)(inputs, cotangents),
                        by_autograd(reference, inputs, cotangents),
                    )
                )
        close = torch.isclose(answers, expected, rtol=1e-2, atol=1e-2)
        # Rounding may put one row on either side of a point where the gradient jumps.
        if (~close.all(1)).sum() > 1:
            raise BackendError("The fused ones differ from the reference. Please report it.")


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def _side_by_side(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_as_rows(x) for x in tensors], dim=1)
