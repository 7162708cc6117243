"""The ``pytorch_kinematics`` backend."""

from __future__ import annotations

import torch
from torch import Tensor

from ee_control.backends import peers
from ee_control.backends.base import Compiled
from ee_control.backends.runtime import outside_transforms
from ee_control.backends.versions import package_reasons
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Program
from ee_control.robot.chain import Branch


def reasons_not_to_run(device: torch.device, dtype: torch.dtype) -> list[str]:
    return package_reasons("pytorch_kinematics") + peers.dtype_reasons(dtype)


def compile_program(program: Program, device: torch.device, dtype: torch.dtype) -> Compiled:
    return peers.compile_with(lambda branch: _load(branch, device), program, device)


def _load(branch: Branch, device: torch.device) -> peers.Evaluate:
    import pytorch_kinematics

    urdf = peers.plain_urdf(branch)
    # It multiplies matrices, which TF32 and autocast would round unless they are float64.
    # Apple's GPUs have neither float64 nor TF32.
    dtype = torch.float32 if device.type == "mps" else torch.float64
    with outside_transforms():
        serial = pytorch_kinematics.build_serial_chain_from_urdf(urdf, peers.TIP_LINK)
        serial = serial.to(dtype=dtype, device=device)

    def evaluate(xp: Arrays, positions: Tensor) -> tuple[Pose, Tensor]:
        answers = serial.jacobian(positions.to(dtype), ret_eef_pose=True)
        jacobian, transforms = (x.to(positions.dtype) for x in answers)
        tip = transforms.movedim(0, -1)
        return Pose(tip[:3, 3], rotations.from_matrix(xp, tip[:3, :3])), jacobian.permute(2, 1, 0)

    return evaluate
