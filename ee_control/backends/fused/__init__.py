"""The ``fused`` backend: a whole program as one generated kernel, for the CPU and for CUDA.

The kernel takes addresses and sizes, and never links against torch.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from ee_control.backends import eager, supervision
from ee_control.backends.base import (
    Compiled,
    GradientsOnly,
    JointBuffers,
    Kernel,
    Outputs,
    offering,
)
from ee_control.backends.fused import cpu, cuda
from ee_control.backends.fused.backward import Backward
from ee_control.backends.fused.direct import DirectCall
from ee_control.backends.fused.graph import check_source
from ee_control.backends.fused.launch import Launch, on_buffers, on_tensors, with_tables
from ee_control.backends.fused.source import Reversed, kernel_source
from ee_control.backends.gradients import differentiably
from ee_control.backends.runtime import hides_from_native_code, needs_torch
from ee_control.backends.tables import shared_tensors
from ee_control.backends.versions import system_reasons
from ee_control.program.fields import Numbers, Program


def reasons_not_to_run(device: torch.device, dtype: torch.dtype) -> list[str]:
    reasons = system_reasons()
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
    build = partial(_build, device, dtype)
    built, reference = build(program), eager.compile_program(program, device, dtype)
    backward = Backward(program, device, dtype, build, reference, supervision.is_patient())
    names = [output.name for output in program.outputs]

    def bind(uniforms: Numbers, buffers: JointBuffers | None = None) -> Kernel:
        launch = with_tables(built, shared_tensors(program, uniforms, device, dtype))
        if buffers is not None:
            return on_buffers(program, uniforms, launch, buffers)
        native, in_torch = on_tensors(program, dtype, uniforms, launch), reference(uniforms)
        gradients = backward.bind(uniforms, in_torch)

        def kernel(*inputs: Tensor) -> Outputs:
            if not needs_torch(*inputs):
                return native(*inputs)
            if hides_from_native_code(*inputs):
                return in_torch(*inputs)
            return differentiably(native, gradients, inputs, names)

        return offering(kernel, partial(DirectCall, program, device, dtype, uniforms, launch))

    return bind


def compile_gradients(
    program: Program, device: torch.device, dtype: torch.dtype, is_patient: bool
) -> GradientsOnly:
    """The backward kernel needs only the inputs, so no forward kernel is compiled or launched."""
    build, reference = partial(_build, device, dtype), eager.compile_program(program, device, dtype)
    backward = Backward(program, device, dtype, build, reference, is_patient)
    names = [output.name for output in program.outputs]

    def bind(uniforms: Numbers) -> Kernel:
        in_torch = reference(uniforms)
        gradients = backward.bind(uniforms, in_torch)

        def with_gradients(outputs: Outputs, inputs: Sequence[Tensor]) -> Outputs:
            if hides_from_native_code(*inputs):
                return in_torch(*inputs)
            known = {name: outputs[name] for name in names}
            return differentiably(lambda *_: known, gradients, inputs, names)

        return with_gradients

    return bind


def _build(device: torch.device, dtype: torch.dtype, signature: Program | Reversed) -> Launch:
    target: Literal["cpu", "cuda"] = "cuda" if device.type == "cuda" else "cpu"
    # A trace keeps all that it makes, and looking for garbage in it is a third of its time.
    if collects := gc.isenabled():
        gc.disable()
    try:
        source = kernel_source(signature, dtype, target)
    finally:
        if collects:
            gc.enable()
    check_source(source, target)
    return cuda.launcher(source, device.index) if target == "cuda" else cpu.launcher(source)
