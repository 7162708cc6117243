"""The ``fast_kinematics`` backend: a C++ extension that is linked against one torch's ABI."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ee_control.backends import peers
from ee_control.backends.base import Compiled
from ee_control.backends.runtime import needs_torch
from ee_control.backends.versions import package_reasons
from ee_control.errors import BackendError
from ee_control.mechanics.kinematics import Pose
from ee_control.processes import Failed, call_in_subprocess
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Program
from ee_control.robot.chain import Branch

_DEVICE = "cuda:0"  # The only one that it knows.
_lock = threading.Lock()  # Each of its models has one output buffer.


def reasons_not_to_run(device: torch.device, dtype: torch.dtype) -> list[str]:
    reasons = package_reasons("fast_kinematics") + peers.dtype_reasons(dtype)
    if device != torch.device(_DEVICE):
        reasons.append(f"It runs on {_DEVICE} only.")
    return reasons


def compile_program(program: Program, device: torch.device, dtype: torch.dtype) -> Compiled:
    return peers.compile_with(lambda branch: _load(branch, device), program, device)


def _load(branch: Branch, device: torch.device) -> peers.Evaluate:
    urdf = peers.plain_urdf(branch)
    problem = _trial_problem(urdf, len(branch.segments), str(device))
    if problem:
        raise BackendError(f"It failed a trial in a subprocess ({problem}). Use another backend.")

    def evaluate(xp: Arrays, positions: Tensor) -> tuple[Pose, Tensor] | None:
        # A CUDA graph cannot capture the default stream.
        if needs_torch(positions) or (
            positions.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            return None
        pose, jacobian_t = _evaluate(urdf, positions)
        return Pose(pose[:3], pose[3:]), jacobian_t

    return evaluate


@cache
def _trial_problem(urdf: str, joints: int, device: str) -> str:
    """On a torch that it was not built for, loading or calling it can take the process down."""
    try:
        call_in_subprocess(__name__, "_trial", urdf, joints, device)
    except Failed as problem:
        return str(problem)
    return ""


def _trial(urdf: str, joints: int, device: str) -> None:
    for result in _evaluate(urdf, torch.zeros(16, joints, device=device)):
        result.cpu()


def _evaluate(urdf: str, positions: Tensor) -> tuple[Tensor, Tensor]:
    """``(rows, S)`` to poses ``(7, rows)`` and transposed Jacobians ``(S, 6, rows)``."""
    rows, joints = positions.shape
    flat = positions.contiguous().view(-1)
    with _lock, _default_stream(positions.device):
        model = _model(urdf, rows)
        # Cloned, because the next call overwrites them.
        pose = model.forward_kinematics_pytorch(flat).clone()
        jacobian_t = model.jacobian_mixed_frame_pytorch(flat).clone()
    return pose.view(rows, 7).T, jacobian_t.view(rows, joints, 6).movedim(0, -1)


@lru_cache(maxsize=8)
def _model(urdf: str, rows: int) -> Any:
    """A model serves one batch size, and reads its robot from a file."""
    import fast_kinematics

    with tempfile.TemporaryDirectory(prefix="ee_control") as folder:
        path = Path(folder, "chain.urdf")
        path.write_text(urdf, encoding="utf-8")
        return fast_kinematics.FastKinematics(str(path), rows, peers.TIP_LINK)


@contextmanager
def _default_stream(device: torch.device) -> Iterator[None]:
    """It launches on the current device's default stream, so order that with the caller's."""
    if device.type != "cuda":
        yield
        return
    callers, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    default.wait_stream(callers)
    with torch.cuda.device(device), torch.cuda.stream(default):
        yield
    callers.wait_stream(default)
