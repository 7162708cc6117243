"""The ``torch`` backend: the reference, in plain differentiable torch operations."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from packaging.version import Version
from torch import Tensor

from ee_control.backends.base import Compiled, JointBuffers, Kernel, Outputs, working_dtype
from ee_control.backends.numpy_arrays import NumpyArrays
from ee_control.backends.runtime import (
    check_cotangents,
    is_transformed,
    needs_torch,
    outside_transforms,
)
from ee_control.backends.torch_arrays import arrays_on, is_checking_loops
from ee_control.mechanics.kinematics import Model
from ee_control.program.fields import Numbers, Program, RowFunction, arguments_of, uniforms_of

# Beyond this, the intermediate arrays leave a processor's cache, and take gigabytes.
_MOST_CPU_ROWS = 8192
_MOST_NUMPY_ROWS = 4096  # Beyond this, torch can make up for its overhead with threads.
_AS_GIVEN = ("count", "table")


def reasons_not_to_run(device: torch.device, dtype: torch.dtype) -> list[str]:
    return []


def compile_program(
    program: Program, device: torch.device, dtype: torch.dtype, model_class: type[Model] = Model
) -> Compiled:
    working = working_dtype(dtype)
    xp, outputs = arrays_on(device, working), program.outputs
    names = [field.name for field in arguments_of(program)]

    @cache
    def built() -> RowFunction:
        with outside_transforms():
            return program.build(xp, model_class)

    host: Any = NumpyArrays(np.float64 if working == torch.float64 else np.float32)
    built_for_numpy = cache(lambda: program.build(host, model_class))

    def bind(uniforms: Numbers, buffers: JointBuffers | None = None) -> Kernel:
        function = built()
        shared = {
            name: uniforms[name] if kind in _AS_GIVEN else xp.constant(np.array(uniforms[name]))
            for name, _, _, kind in uniforms_of(program)
        }

        @cache
        def for_numpy() -> dict[str, Any]:
            each = ((x, uniforms[x.name]) for x in uniforms_of(program))
            return {
                x.name: v if x.kind in _AS_GIVEN else host.constant(np.array(v)) for x, v in each
            }

        def in_numpy(inputs: Sequence[Tensor]) -> Outputs:
            # Copied first, as a tensor that NumPy has seen can never be resized again.
            each = (_copied(x.detach().movedim(0, -1), working).numpy() for x in inputs)
            with np.errstate(all="ignore"):
                results = built_for_numpy()({**for_numpy(), **dict(zip(names, each))})
            answers = {}
            for name, shape, _, kind in outputs:
                rows = np.empty((len(inputs[0]), *shape), results[name].dtype)
                rows[...] = np.moveaxis(results[name], -1, 0)
                answers[name] = _copied(torch.from_numpy(rows), _dtype_of(kind, dtype))
            return answers

        def kernel(*inputs: Tensor) -> Outputs:
            if device.type == "cpu" and not is_transformed() and len(inputs[0]) > _MOST_CPU_ROWS:
                parts = list(map(kernel, *(x.split(_MOST_CPU_ROWS) for x in inputs)))
                return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            # Inference mode makes each operation cheaper. A peer might keep its tensors.
            plain = model_class is Model and not needs_torch(*inputs)
            is_few = plain and device.type == "cpu" and 0 < len(inputs[0]) <= _MOST_NUMPY_ROWS
            if is_few and _torch_has_numpy() and not is_checking_loops():
                return in_numpy(inputs)
            with torch.inference_mode() if plain else nullcontext():
                rows = {name: _copied(x.movedim(0, -1), working) for name, x in zip(names, inputs)}
                results, count = dict(function({**shared, **rows})), inputs[0].shape[0]
                for name, shape, _, _ in outputs:
                    if results[name].shape[-1] != count:  # A constant has one row for all.
                        results[name] = results[name].expand(*shape, count)
            answers = {
                name: _copied(results[name].movedim(-1, 0), _dtype_of(kind, dtype))
                for name, _, _, kind in outputs
            }
            for y in () if plain or is_transformed() else answers.values():
                if y.grad_fn is not None:
                    y.grad_fn.register_prehook(check_cotangents)
            return answers

        return kernel if buffers is None else _on_buffers(kernel, buffers)

    return bind


@cache
def _torch_has_numpy() -> bool:
    """Before 2.3, torch cannot share memory with NumPy 2."""
    return Version(torch.__version__).release >= (2, 3) or Version(np.__version__).major < 2


def _dtype_of(kind: str, dtype: torch.dtype) -> torch.dtype:
    return torch.bool if kind == "flag" else dtype


def _copied(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Never a view, so that autograd saves nothing that the caller could write to."""
    return x.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _on_buffers(kernel: Kernel, buffers: JointBuffers) -> Kernel:
    # Indices rather than a mask, which would make the host wait for a GPU.
    rows, columns = buffers.rows[:, None], buffers.rows.new_tensor(buffers.columns)

    def connected(*inputs: Tensor) -> Outputs:
        given = (x.detach() for x in inputs)
        outputs = kernel(buffers.positions[rows, columns], *given, *buffers.per_env)
        if buffers.targets is not None:
            targets = next(iter(outputs.values()))
            buffers.targets[rows, columns[: targets.shape[1]]] = targets
        return outputs

    return connected
