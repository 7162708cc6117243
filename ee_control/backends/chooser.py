"""Pick a backend at construction, after checking its answers against the reference."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ee_control.backends import eager, fused
from ee_control.backends.base import Backend, Compiled
from ee_control.backends.peers import fast_kinematics, pytorch_kinematics
from ee_control.errors import BackendError, FallbackWarning, InputError, unknown_choice
from ee_control.law.program import Output, Program

BACKENDS: dict[str, Backend] = {
    "fused": fused,
    "fast_kinematics": fast_kinematics,
    "torch": eager,
    "pytorch_kinematics": pytorch_kinematics,
}
"""In the order that "auto" tries them: the fewest operations per step first."""
_PROBE_ROWS = 19  # More than one vector of lanes, and a short last one.
_PROBE_TOLERANCE = 2e-3
_warned: set[str] = set()


def check_backend_name(name: object, what: str = "backend") -> None:
    choices = ["auto", *BACKENDS]
    if name not in choices:
        raise InputError(unknown_choice(what, name, choices))


def choose(
    requested: str, programs: Sequence[Program], device: torch.device, dtype: torch.dtype
) -> tuple[str, list[Compiled]]:
    """The name of a backend that runs all ``programs`` correctly, and its compiled programs."""
    check_backend_name(requested)
    if requested == "auto":
        requested = os.environ.get("EE_CONTROL_BACKEND", "").strip() or "auto"
        check_backend_name(requested, "EE_CONTROL_BACKEND")
    passed_over, cause = [], None
    for name in BACKENDS if requested == "auto" else [requested]:
        try:
            compiled = _prepare(BACKENDS[name], programs, device, dtype)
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
        return name, compiled
    raise BackendError("\n".join(passed_over)) from cause


def _prepare(
    backend: Backend, programs: Sequence[Program], device: torch.device, dtype: torch.dtype
) -> list[Compiled]:
    reasons = backend.reasons_not_to_run(device, dtype)
    if reasons:
        raise BackendError(" ".join(reasons))
    # Compilers run outside the interpreter lock, so the programs compile side by side. A new thread
    # is also outside the caller's inference mode, so what it builds can be differentiated later.
    with ThreadPoolExecutor(len(programs) if backend is fused else 1) as pool:
        compiled = list(pool.map(lambda p: backend.compile_program(p, device, dtype), programs))
    for program, candidate in zip(programs, compiled):
        _probe(program, candidate, device, dtype, compare=backend is not eager)
    return compiled


def _probe(
    program: Program, compiled: Compiled, device: torch.device, dtype: torch.dtype, compare: bool
) -> None:
    # The reference runs too: that uploads its constants, so no later call waits for a copy.
    parameters = program.probe_parameters()
    samples = program.probe_inputs(np.random.default_rng(0), _PROBE_ROWS)
    inputs = [torch.tensor(sample.tolist(), dtype=dtype, device=device) for sample in samples]
    answers = compiled(parameters)(*inputs)
    if compare:
        expected = eager.compile_program(program, device, dtype)(parameters)(*inputs)
        if not all(map(_agree, program.outputs, answers, expected)):
            raise BackendError(
                "Its answers differ from the reference. Use another backend, and please report it."
            )


def _agree(output: Output, answer: Tensor, expected: Tensor) -> bool:
    if output.is_flag:
        return torch.equal(answer, expected)
    if output.is_pose:
        # At a half turn, rounding decides which of the two quaternions comes out.
        sign = (answer[:, 3:] * expected[:, 3:]).sum(1, keepdim=True).sign()
        answer = torch.cat([answer[:, :3], sign * answer[:, 3:]], dim=1)
    return torch.allclose(answer, expected, rtol=0, atol=_PROBE_TOLERANCE)


def _warn_once(message: str) -> None:
    # Python's own "once" is forgotten whenever any library changes the warning filters.
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=4)
        _warned.add(message)
