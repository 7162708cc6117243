"""The ``fused`` backend: a whole program as one generated kernel, for the CPU and for CUDA.

The kernel takes addresses and sizes, and never links against torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

import torch
from torch import Tensor

from ee_control.backends import eager
from ee_control.backends.base import Compiled, Kernel, needs_torch
from ee_control.backends.fused import cpu, cuda
from ee_control.backends.fused.source import call_header, kernel_source, pack_parameters
from ee_control.law.program import Parameters, Program


def reasons_not_to_run(device: torch.device, dtype: torch.dtype) -> list[str]:
    reasons = []
    if dtype not in (torch.float32, torch.float64):
        reasons.append(
            f"It computes in torch.float32 or torch.float64, not {dtype}; use one of those."
        )
    if device.type not in ("cpu", "cuda"):
        reasons.append(
            f"It runs on 'cpu' and 'cuda' devices, not {device.type!r}; use one of those."
        )
    elif device.type == "cuda" and torch.version.hip:
        reasons.append(
            "It needs an NVIDIA GPU, and this torch is built for ROCm; use backend='torch'."
        )
    return reasons


def compile_program(program: Program, device: torch.device, dtype: torch.dtype) -> Compiled:
    if device.type == "cuda":
        launch = cuda.launcher(kernel_source(program, dtype, "cuda"), device.index)
    else:
        launch = cpu.launcher(kernel_source(program, dtype, "cpu"))
    reference = eager.compile_program(program, device, dtype)
    return lambda parameters: bind(program, dtype, parameters, launch, reference(parameters))


def bind(
    program: Program,
    dtype: torch.dtype,
    parameters: Parameters,
    launch: Callable[[bytes, int], None],
    in_torch: Kernel,
) -> Kernel:
    """Each call packs an argument of its own, so threads can share the kernel."""
    pack_header = call_header(program).pack
    packed_parameters = pack_parameters(program, dtype, parameters)
    layouts = [(out.shape, torch.bool if out.is_flag else dtype) for out in program.outputs]

    def kernel(*inputs: Tensor) -> Sequence[Tensor]:
        if needs_torch(*inputs):
            return in_torch(*inputs)
        first = inputs[0]
        rows = first.shape[0]
        fields = [rows]
        for x in inputs:
            fields += (x.data_ptr(), *x.stride())
        outputs = [first.new_empty((rows, *shape), dtype=kind) for shape, kind in layouts]
        if rows:
            launch(pack_header(*fields, *map(Tensor.data_ptr, outputs)) + packed_parameters, rows)
        return outputs

    return kernel
