"""Pick a backend at construction, after checking its answers against the reference."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from functools import lru_cache, partial

import torch

from ee_control.backends import eager, fused
from ee_control.backends.base import Backend, Compiled
from ee_control.backends.gradients import by_recomputing, with_implicit_gradient
from ee_control.backends.peers import fast_kinematics, pytorch_kinematics
from ee_control.backends.probe import probe
from ee_control.backends.supervision import side_by_side
from ee_control.backends.tables import gathering
from ee_control.control.step import StepProgram
from ee_control.errors import BackendError, FallbackWarning, InputError, unknown_choice
from ee_control.program.fields import Program

BACKENDS: dict[str, Backend] = {
    "fused": fused,
    "fast_kinematics": fast_kinematics,
    "torch": eager,
    "pytorch_kinematics": pytorch_kinematics,
}
"""In the order that "auto" tries them: the fewest operations per step first."""
_warned: set[str] = set()


def check_backend_name(name: object, what: str = "backend") -> None:
    choices = ["auto", *BACKENDS]
    if name not in choices:
        raise InputError(unknown_choice(what, name, choices))


def choose(
    requested: str,
    programs: Sequence[Program],
    device: torch.device,
    dtype: torch.dtype,
    on_buffers: bool = False,
) -> tuple[str, list[Compiled]]:
    """The name of a backend that runs all ``programs`` correctly, and its compiled programs.

    ``on_buffers`` has them checked as they run on a simulator's ``JointBuffers``.
    """
    check_backend_name(requested)
    if requested == "auto":
        requested = os.environ.get("EE_CONTROL_BACKEND", "").strip() or "auto"
        check_backend_name(requested, "EE_CONTROL_BACKEND")
    searches = [x for x in programs if isinstance(x, StepProgram) and x.part == "search"]
    passed_over, cause = [], None
    for name in BACKENDS if requested == "auto" else [requested]:
        is_patient = name == requested
        parts = [*programs, *(search.linear_part for search in searches if name != "fused")]
        try:
            compiled = dict(zip(parts, _compile(name, parts, device, dtype, is_patient)))
            for program, candidate in compiled.items():
                probe(program, candidate, device, dtype, on_buffers, compare=name != "torch")
        except Exception as problem:
            # Other people's packages raise anything, and that is a reason like any other.
            reasons = (
                str(problem)
                if isinstance(problem, BackendError)
                else f"It raised {type(problem).__name__}: {problem}. Use another backend."
            )
            cause = problem
            passed_over.append(f"The {name!r} backend cannot run on {device}. {reasons}")
            continue
        if passed_over:
            _warn_once("\n".join([f"Using the slower {name!r} backend.", *passed_over]))
        for search in searches:
            if name == "fused":
                linear = fused.compile_gradients(search.linear_part, device, dtype, is_patient)
            else:
                linear = by_recomputing(compiled[search.linear_part])
            compiled[search] = with_implicit_gradient(search, compiled[search], linear)
        return name, [gathering(program, compiled[program]) for program in programs]
    raise BackendError("\n".join(passed_over)) from cause


@lru_cache(maxsize=32)
def compiled_for(
    programs: tuple[Program, ...], backend: str, device: torch.device, dtype: torch.dtype
) -> list[Compiled]:
    """What ``choose`` compiles, kept for functions that have no object to keep it in."""
    return choose(backend, programs, device, dtype)[1]


def _compile(
    name: str,
    programs: Sequence[Program],
    device: torch.device,
    dtype: torch.dtype,
    is_patient: bool,
) -> list[Compiled]:
    backend = BACKENDS[name]
    reasons = backend.reasons_not_to_run(device, dtype)
    if reasons:
        raise BackendError(" ".join(reasons))
    tasks = [partial(backend.compile_program, program, device, dtype) for program in programs]
    notice = f"compiling for the {name!r} backend on {device}. A long chain can take a minute."
    return side_by_side(tasks, notice, is_patient)


def _warn_once(message: str) -> None:
    # Python's own "once" is forgotten whenever any library changes the warning filters.
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=4)
        _warned.add(message)
