"""Apply a kernel's torques in every substep, in place of the joints' drives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.base import Compiled, JointBuffers, Kernel, Outputs
from ee_control.backends.runtime import outside_transforms
from ee_control.errors import BackendError
from ee_control.maniskill import release
from ee_control.maniskill.simulator import drives
from ee_control.maniskill.simulator.buffers import DTYPE, address_of, in_order_for, ordered
from ee_control.program.fields import Numbers


class TorqueKernel(NamedTuple):
    """A program from K joints' positions and velocities, end to end, to the first N's torques."""

    backend: str
    compiled: Compiled
    uniforms: Numbers
    per_env: tuple[Tensor, ...]
    columns: tuple[int, ...]
    """Of the K joints, among the robot's active ones."""

    def on(self, rows: Tensor, qpos: Tensor, qvel: Tensor, qf: Tensor) -> Kernel:
        """Bound to three ``(R, W)`` buffers. ``rows`` has each environment's row."""
        if not qpos.stride() == qvel.stride() == qf.stride() == (qpos.stride(0), 1):
            raise BackendError("This simulator's joint buffers have an unknown layout.")
        if self.backend == "fused":
            # It adds a column to the address of a row. The velocities are columns that lie as far
            # away as their buffer does, so gathering them takes no launch of its own.
            apart = (qvel.data_ptr() - qpos.data_ptr()) // qpos.element_size()
            columns = (*self.columns, *((apart + column) % 2**64 for column in self.columns))
            return self.compiled(self.uniforms, JointBuffers(rows, qpos, qf, columns, self.per_env))

        kernel, places = self.compiled(self.uniforms), rows.new_tensor(self.columns)

        def gathering(*inputs: Tensor) -> Outputs:
            state = torch.cat([x[rows[:, None], places] for x in (qpos, qvel)], dim=1)
            outputs = kernel(state, *inputs, *self.per_env)
            qf[rows[:, None], places[: outputs["torque"].shape[1]]] = outputs["torque"]
            return outputs

        return gathering


def fetch_joints(robot: Any) -> None:
    """ManiSkill does so only after the last substep. Each fetch makes the host wait."""
    if release.is_gpu_sim(robot.scene):
        robot.scene.px.gpu_fetch_articulation_qpos()
        robot.scene.px.gpu_fetch_articulation_qvel()


def connect(kernel: TorqueKernel, robot: Any) -> Kernel:
    """A kernel that reads the joints as last fetched, and whose torques act in the next substep."""
    if release.is_gpu_sim(robot.scene):
        return _on_gpu_buffers(kernel, robot)
    with outside_transforms():
        buffers = torch.zeros(3, 1, robot._objs[0].dof, dtype=DTYPE, device="cpu")
        bound = kernel.on(torch.zeros(1, dtype=torch.int64, device="cpu"), *buffers)
    own, (qpos, qvel, qf) = robot._objs[0], buffers.numpy()[:, 0]

    def through_copies(*inputs: Tensor) -> Outputs:
        qpos[:], qvel[:], qf[:] = own.qpos, own.qvel, own.qf
        outputs = bound(*inputs)
        own.qf = qf
        return outputs

    return through_copies


def _on_gpu_buffers(kernel: TorqueKernel, robot: Any) -> Kernel:
    px = robot.scene.px
    bound: Kernel
    bound_to: list[int] = []
    bound_rows = None

    def connected(*inputs: Tensor) -> Outputs:
        nonlocal bound, bound_to, bound_rows
        # Each ``gpu_init`` frees the buffers and makes new ones.
        arrays = px.cuda_articulation_qpos, px.cuda_articulation_qvel, px.cuda_articulation_qf
        addresses = list(map(address_of, arrays))
        if addresses != bound_to or robot._data_index is not bound_rows:
            with outside_transforms(), in_order_for(robot):
                rows = robot._data_index.to(torch.int64, copy=True)
                on_buffers = kernel.on(rows, *(x.torch() for x in arrays))
            bound = ordered(on_buffers, px, rows.device)
            bound_to, bound_rows = addresses, robot._data_index
        outputs = bound(*inputs)
        px.gpu_apply_articulation_qf()  # ManiSkill applies forces only on a reset.
        return outputs

    return connected


class ReleasedDrives:
    """Switches off the drives of some of a robot's joints, until ``restore``."""

    def __init__(self, robot: Any, joints: Sequence[Any], columns: Tensor) -> None:
        self._robot, self._joints, self._columns = robot, joints, columns
        self._saved: dict[Any, tuple[Any, ...]] = {}

    def release(self, envs: Sequence[int]) -> None:
        """May be called again, as a task may set new gains for each episode."""
        for own in (joint._objs[env] for joint in self._joints for env in envs):
            if own.stiffness or own.damping:
                self._saved[own] = own.stiffness, own.damping, own.force_limit, own.drive_mode
                own.set_drive_properties(0.0, 0.0, own.force_limit, own.drive_mode)

    def restore(self) -> None:
        """The drives get their gains back and hold the joints where they are. No torque stays."""
        for own, gains in self._saved.items():
            own.set_drive_properties(*gains)
        robot, columns = self._robot, self._columns.long()
        if not release.is_gpu_sim(robot.scene):
            qf = np.array(robot._objs[0].qf)
            qf[columns.numpy()] = 0.0
            robot._objs[0].qf = qf
            robot.set_joint_drive_targets(robot.get_qpos()[:, columns], self._joints, columns)
        elif robot.scene._gpu_sim_initialized:
            px, places = robot.scene.px, (robot._data_index.long()[:, None], columns)
            with in_order_for(robot):
                px.cuda_articulation_qf.torch()[places] = 0.0
                qpos = px.cuda_articulation_qpos.torch()[places]
                px.cuda_articulation_target_qpos.torch()[places] = qpos
            px.gpu_apply_articulation_qf()
            drives.apply_targets(robot.scene)
