"""Assemble a program's complete source for the CPU or for CUDA."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import resources
from typing import Any, Literal

import torch
from numpy.polynomial import Chebyshev, Polynomial

from ee_control.backends.fused import launch
from ee_control.backends.fused.adjoint import pull_back
from ee_control.backends.fused.graph import Statement, Symbol
from ee_control.backends.fused.printer import Resumable, print_body, print_parking, print_resumable
from ee_control.backends.fused.trace import Tracer, flatten
from ee_control.control.collision import sweep
from ee_control.mechanics.kinematics import Model
from ee_control.program import tables
from ee_control.program.fields import Field, Program, arguments_of, uniforms_of
from ee_control.robot.collision import gjk

# For each: the end of its reduced range, and its Taylor series in the argument's square.
_SERIES = {
    "SIN": (math.pi / 2, [(-1) ** k / math.factorial(2 * k + 1) for k in range(16)]),
    "COS": (math.pi / 2, [(-1) ** k / math.factorial(2 * k) for k in range(16)]),
    "ATAN": (math.tan(math.pi / 8), [(-1) ** k / (2 * k + 1) for k in range(24)]),
}


@cache
def series_macros(eps: float) -> tuple[str, ...]:
    """``EE_*_SERIES(square)`` in Horner form."""
    macros = []
    for name, (end, (one, *higher)) in _SERIES.items():
        # The leading 1 stays exact, so that small angles keep their relative precision.
        kept = [one, *_economised(higher, end**2, eps / 2 / end**2)]
        horner = " + (x) * (".join(f"EE_REAL({c!r})" for c in kept) + ")" * (len(kept) - 1)
        macros.append(f"#define EE_{name}_SERIES(x) ({horner})")
    return tuple(macros)


def _economised(coefficients: list[float], end: float, allowed_error: float) -> list[float]:
    """The same polynomial on ``[0, end]``, less the Chebyshev terms that are too small to count."""
    series = Polynomial(coefficients).convert(kind=Chebyshev, domain=[0, end]).trim(allowed_error)
    return [float(c) for c in series.convert(kind=Polynomial).coef]


ENTRY_POINT, THREADS_PER_BLOCK = "ee_kernel", 64
_SHARED_BYTES = 36 * 1024  # Of a block. Four then fit on one of an A100's multiprocessors.


@dataclass(frozen=True)
class Reversed:
    """From a program's inputs and the gradients of its real outputs, to the inputs' gradients."""

    forward: Program

    @property
    def inputs(self) -> tuple[Field, ...]:
        joints, *others = arguments_of(self.forward)
        real = (y for y in self.forward.outputs if y.kind != "flag")
        return (
            joints,
            *(x._replace(source="row") for x in others),
            *(Field(f"gradient of {y.name}", (y.size,)) for y in real),
            *uniforms_of(self.forward),
        )

    @property
    def outputs(self) -> tuple[Field, ...]:
        return tuple(Field(x.name, x.shape) for x in arguments_of(self.forward))


def kernel_source(
    program: Program | Reversed, dtype: torch.dtype, target: Literal["cpu", "cuda"]
) -> str:
    """The two targets differ in their types, and in how rows come to the same arithmetic."""
    return "\n".join(
        [
            f"#define EE_DOUBLE {int(dtype == torch.float64)}",
            f"typedef {'double' if dtype == torch.float64 else 'float'} scalar;",
            *launch.macros(program),
            *series_macros(torch.finfo(dtype).eps),
            _fragment(f"{target}_types.h"),
            _fragment("common.h"),
            *_queries(program),
            row_function(program, dtype, target),
            _fragment(f"{target}_entry.h"),
        ]
    )


@lru_cache(maxsize=64)
def row_function(signature: Program | Reversed, dtype: torch.dtype, target: str = "cuda") -> str:
    statements, results = _traced(signature, dtype)
    opening = "EE_INLINE void ee_row(const ee_call *call, const real *in, real *out"
    parameters = "    const scalar *parameter = call->parameter;"
    if target == "cuda":
        most = _SHARED_BYTES * 8 // (THREADS_PER_BLOCK * torch.finfo(dtype).bits)
        body = print_parking(statements, results, most)
        return f"{opening}, long long row) {{\n{parameters}\n{body}\n}}\n"
    if isinstance(signature, Reversed):  # Its loops read each other's passes.
        body, *sizes = Resumable(print_body(statements, results))
    else:
        body, *sizes = print_resumable(statements, results)
    macros = [f"#define EE_{name.upper()} {x}" for name, x in zip(Resumable._fields[1:], sizes)]
    queues = "\n".join([*macros, _fragment("cpu_queues.h")])
    return f"{queues}\n{opening}, ee_tile *tile) {{\n{parameters}\n{body}\n}}\n"


def _traced(
    signature: Program | Reversed, dtype: torch.dtype
) -> tuple[list[Statement], list[Symbol]]:
    program = signature.forward if isinstance(signature, Reversed) else signature
    tracer = Tracer(torch.finfo(dtype).eps)
    uniforms = tracer.leaves("parameter", uniforms_of(signature))
    arguments = tracer.leaves("input", arguments_of(signature))
    named = program.build(tracer, Model)({**uniforms, **arguments})
    results = flatten([named[output.name] for output in program.outputs])
    if program is not signature:
        real = [result for result in results if not result.is_flag]
        given = flatten(list(arguments.values()))
        inputs, cotangents = given[: -len(real)], given[-len(real) :]
        results = pull_back(tracer.graph, tracer.graph.statements[:], real, cotangents, inputs)
    return tracer.graph.statements, results


def _queries(program: Program | Reversed) -> list[str]:
    """The collision queries, with the layout and the constants that the reference has."""
    fields = arguments_of(program)
    places = [index for index, field in enumerate(fields) if field.kind == "table"]
    if not places:
        return []
    numbers: dict[str, Any] = {"NUMBERS": places[0], "JOINTS": fields[0].size}
    for name in (
        "Header",
        "Check",
        "Group",
        "Pair",
        "Step",
        "Part",
        "Kind",
        "Tree",
        "Leaf",
        "Contact",
    ):
        numbers.update({f"{name.upper()}_{x.name}": int(x) for x in getattr(tables, name)})
    numbers.update(
        {f"{x.__name__.upper()}_SIZE": len(x) for x in (tables.Check, tables.Group, tables.Pair)}
    )
    numbers.update(
        {f"GJK_{x}": getattr(gjk, x) for x in ("ITERATIONS", "PUSHES", "TOUCHING_M", "PUSH_M")}
    )
    for name in ("REMAINDER", "ROUNDING_M", "MOST_PLANES", "HEADING_IN", "NO_DISTANCE_M"):
        numbers[name] = getattr(sweep, name)
    for name in ("SHARES", "TO_CONTROL_VALUES"):
        numbers[name] = (
            "{" + ", ".join(f"(scalar){x!r}" for x in getattr(sweep, name).ravel().tolist()) + "}"
        )
    numbers.update(FEW_VERTICES=tables.FEW_VERTICES, THREADS_PER_BLOCK=THREADS_PER_BLOCK)
    return [*(f"#define EE_{name} {x}" for name, x in numbers.items()), _fragment("contacts.h")]


def _fragment(name: str) -> str:
    return (resources.files("ee_control.backends.fused") / "c" / name).read_text(encoding="utf-8")
