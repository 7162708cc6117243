"""Run a kernel on a robot's joints where the simulator keeps them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ee_control.backends.base import Compiled, JointBuffers, Kernel
from ee_control.backends.modes import outside_transforms
from ee_control.errors import BackendError, InputError
from ee_control.law.program import Parameters
from ee_control.maniskill import release

DTYPE = torch.float32  # ManiSkill's only one.


def connect(
    compiled: Compiled, parameters: Parameters, robot: Any, joints: Sequence[str], driven: int
) -> Kernel:
    """A kernel that reads its first input from ``joints``. It sets the drive targets of the first
    ``driven`` of them, which are none or as many as its first output has.

    With many environments, the simulation must have started: the buffers do not exist before.
    """
    active = [joint.name for joint in robot.active_joints]
    columns = tuple(active.index(name) for name in joints)
    with outside_transforms():
        if not release.many_path(robot.scene):
            return _through_copies(compiled, parameters, robot._objs[0], columns, driven)
        px, rows = robot.scene.px, robot._data_index.to(torch.int64, copy=True)
        positions, targets = (
            px.cuda_articulation_qpos.torch(),
            px.cuda_articulation_target_qpos.torch(),
        )
        if not positions.stride() == targets.stride() == (positions.stride(0), 1):
            raise BackendError("This simulator's joint buffers have a layout that is not known.")
        return compiled(
            parameters, JointBuffers(rows, positions, targets if driven else None, columns)
        )


def _through_copies(
    compiled: Compiled, parameters: Parameters, robot: Any, columns: tuple[int, ...], driven: int
) -> Kernel:
    """One environment has no buffers, so it gets two of one row."""
    positions, targets = (torch.zeros(1, robot.dof, dtype=DTYPE, device="cpu") for _ in range(2))
    row = torch.zeros(1, dtype=torch.int64, device="cpu")
    kernel = compiled(parameters, JointBuffers(row, positions, targets, columns))
    positions_view, targets_view = positions.numpy()[0], targets.numpy()[0]
    drives = [(robot.active_joints[i].set_drive_target, i) for i in columns[:driven]]

    def connected(*inputs: Tensor) -> Sequence[Tensor]:
        positions_view[:] = robot.qpos
        outputs, values = kernel(*inputs), targets_view.tolist()
        for set_drive_target, column in drives:
            set_drive_target(values[column])
        return outputs

    return connected


def as_rows(name: str, values: Any, shape: tuple[int, int], device: torch.device) -> Tensor:
    """Converted as ``env.step`` would, and checked, because a kernel reads raw memory."""
    rows: Tensor = values
    if (
        not (type(rows) is Tensor and rows.dtype is DTYPE and rows.device == device)
        or rows.is_neg()
    ):
        rows = torch.as_tensor(values, dtype=DTYPE, device=device).resolve_neg()
    if rows.shape != shape:
        raise InputError(f"{name} has shape {tuple(rows.shape)}, but must have shape {shape}.")
    return rows


def write_columns(robot: Any, buffer: Any, targets: Any, columns: Tensor) -> None:
    """Stock selects a buffer's rows with a boolean mask, which makes the host wait for the GPU."""
    buffer.torch()[robot._data_index.long()[:, None], columns.long()] = targets
