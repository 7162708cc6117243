"""Assemble a program's complete source for the CPU or for CUDA."""

from __future__ import annotations

from functools import lru_cache
from importlib import resources
from typing import Literal

import numpy as np
import torch

from ee_control.backends.fused import layout
from ee_control.backends.fused.printer import print_body
from ee_control.backends.fused.series import series_macros
from ee_control.backends.fused.trace import Tracer, flatten
from ee_control.law.kinematics import Model
from ee_control.law.program import Program

ENTRY_POINT = "ee_kernel"


def kernel_source(program: Program, dtype: torch.dtype, target: Literal["cpu", "cuda"]) -> str:
    """The two targets differ only in their types and in how they load and store a row."""
    return "\n".join(
        [
            f"#define EE_DOUBLE {int(dtype == torch.float64)}",
            f"typedef {'double' if dtype == torch.float64 else 'float'} scalar;",
            *layout.macros(program),
            *series_macros(torch.finfo(dtype).eps),
            _fragment(f"{target}_types.h"),
            _fragment("common.h"),
            row_function(program, dtype),
            _fragment(f"{target}_entry.h"),
        ]
    )


@lru_cache(maxsize=64)
def row_function(program: Program, dtype: torch.dtype) -> str:
    tracer = Tracer(torch.finfo(dtype).eps)
    parameters, slot = {}, 0
    for name, example in program.probe_parameters().items():
        symbols = tracer.leaves("parameter", slot, np.size(example))
        parameters[name] = symbols if isinstance(example, tuple) else symbols[0]
        slot += len(symbols)
    widths = program.input_widths
    inputs = [tracer.leaves("input", *place) for place in zip(layout.offsets(widths), widths)]
    results = flatten(program.build(tracer, parameters, Model)(*inputs))
    return (
        "EE_INLINE void ee_row(const scalar *parameter, const real *in, real *out) {\n"
        f"{print_body(tracer.graph.statements, results)}\n}}\n"
    )


def _fragment(name: str) -> str:
    return (resources.files("ee_control.backends.fused") / "c" / name).read_text(encoding="utf-8")
