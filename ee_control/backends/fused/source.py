"""Assemble a program's complete source for the CPU or for CUDA, and pack its argument."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from importlib import resources
from itertools import accumulate
from typing import Literal

import numpy as np
import torch

from ee_control.backends.fused.printer import print_body
from ee_control.backends.fused.trace import Tracer, flatten
from ee_control.law.kinematics import Model
from ee_control.law.program import Parameters, Program

ENTRY_POINT = "ee_kernel"


def kernel_source(program: Program, dtype: torch.dtype, target: Literal["cpu", "cuda"]) -> str:
    """The two targets differ only in their types and in how they load and store a row."""
    return "\n".join(
        [
            f"#define EE_DOUBLE {int(dtype == torch.float64)}",
            f"typedef {'double' if dtype == torch.float64 else 'float'} scalar;",
            *_layout_macros(program),
            *_series_macros(torch.finfo(dtype).eps),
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
    inputs = [tracer.leaves("input", *place) for place in zip(_offsets(widths), widths)]
    results = flatten(program.build(tracer, parameters, Model(tracer, program.chain))(*inputs))
    return (
        "EE_INLINE void ee_row(const scalar *parameter, const real *in, real *out) {\n"
        f"{print_body(tracer.statements, results)}\n}}\n"
    )


def pack_parameters(program: Program, dtype: torch.dtype, parameters: Parameters) -> bytes:
    """The end of ``ee_call``, which is the same in every call."""
    values = [v for name in program.probe_parameters() for v in np.ravel(parameters[name])]
    values += [0.0] * (_parameter_slots(program) - len(values))
    with np.errstate(over="ignore"):
        return np.array(values, np.float64 if dtype == torch.float64 else np.float32).tobytes()


def call_header(program: Program) -> struct.Struct:
    """The start of ``ee_call``: rows, each input's address and strides, each output's address."""
    return struct.Struct("=q" + "Qqq" * len(program.input_widths) + "Q" * len(program.outputs))


def _parameter_slots(program: Program) -> int:
    """Even, so that the struct needs no padding, and above zero, as C has no empty arrays."""
    count = sum(int(np.size(value)) for value in program.probe_parameters().values())
    return max(2, count + count % 2)


def _layout_macros(program: Program) -> list[str]:
    in_widths = program.input_widths
    out_widths = [math.prod(output.shape) for output in program.outputs]
    types = ["unsigned char" if output.is_flag else "scalar" for output in program.outputs]
    inputs = zip(range(len(in_widths)), _offsets(in_widths), in_widths)
    outputs = zip(range(len(out_widths)), _offsets(out_widths), out_widths, types)
    return [
        f"#define EE_INPUT_COUNT {len(in_widths)}",
        f"#define EE_INPUT_WIDTH {sum(in_widths)}",
        "#define EE_INPUTS(X) " + " ".join("X({}, {}, {})".format(*row) for row in inputs),
        f"#define EE_OUTPUT_COUNT {len(out_widths)}",
        f"#define EE_OUTPUT_WIDTH {sum(out_widths)}",
        "#define EE_OUTPUTS(X) " + " ".join("X({}, {}, {}, {})".format(*row) for row in outputs),
        f"#define EE_PARAMETER_COUNT {_parameter_slots(program)}",
    ]


def _series_macros(eps: float) -> list[str]:
    """Taylor series in Horner form, cut where a term at the range's end is lost in rounding."""
    series = {
        "SIN": (math.pi / 2, [1 / math.factorial(2 * k + 1) for k in range(16)]),
        "COS": (math.pi / 2, [1 / math.factorial(2 * k) for k in range(16)]),
        "ATAN": (math.tan(math.pi / 8), [1 / (2 * k + 1) for k in range(32)]),
    }
    macros = []
    for name, (end, sizes) in series.items():
        kept = [(-1) ** k * c for k, c in enumerate(sizes) if c * end ** (2 * k) > eps / 2]
        horner = " + (x) * (".join(f"EE_REAL({c!r})" for c in kept) + ")" * (len(kept) - 1)
        macros.append(f"#define EE_{name}_SERIES(x) ({horner})")
    return macros


def _offsets(widths: Sequence[int]) -> list[int]:
    return [0, *accumulate(widths)][:-1]


def _fragment(name: str) -> str:
    return (resources.files("ee_control.backends.fused") / "c" / name).read_text(encoding="utf-8")
