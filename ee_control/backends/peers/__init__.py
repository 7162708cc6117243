"""Optional backends, in which another package supplies pose and Jacobian to the torch solver.

The packages misread mimic joints, missing axes and bases below the root. So they never see the
user's file, only a plain serial URDF that is written from the chain.
"""

from __future__ import annotations

import math
from typing import Callable

import numpy as np
import torch
from torch import Tensor

from ee_control.backends import eager
from ee_control.backends.base import Compiled
from ee_control.mechanics import jacobian, rotations
from ee_control.mechanics.kinematics import NOMINAL, Model, Pose, Variant
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Program
from ee_control.robot.chain import Branch, Transform

TIP_LINK = "tip"

Evaluate = Callable[[Arrays, Tensor], "tuple[Pose, Tensor] | None"]
"""From ``(rows, S)`` positions of the URDF's joints to what ``Model.evaluate`` gives for them;
or None, to leave this call to the reference."""


def dtype_reasons(dtype: torch.dtype) -> list[str]:
    return (
        [] if dtype == torch.float32 else [f"It is exact to float32 only; use that, not {dtype}."]
    )


def compile_with(
    load: Callable[[Branch], Evaluate], program: Program, device: torch.device
) -> Compiled:
    class PeerModel(Model):
        def __init__(self, xp: Arrays, branch: Branch, joints: int) -> None:
            super().__init__(xp, branch, joints)
            self._peer = load(branch)

        def pose(self, q: Array, variant: Variant = NOMINAL) -> Pose:
            return self.evaluate(q, variant)[0]

        def _evaluate_segments(self, positions: Array, variant: Variant) -> tuple[Pose, Array]:
            # A peer has one robot for all rows.
            is_served = positions.numel() and variant.links is None
            answer = self._peer(self._xp, positions.T) if is_served else None
            if answer is None:
                return super()._evaluate_segments(positions, variant)
            tool = variant.tool_in_tip
            return answer if tool is None else _at_tool(self._xp, *answer, tool)

    return eager.compile_program(program, device, torch.float32, PeerModel)


def _at_tool(xp: Arrays, tip: Pose, jacobian_t: Array, tool_in_tip: Array) -> tuple[Pose, Array]:
    turn = rotations.normalize(xp, tip.quaternion)
    lever = rotations.rotate(xp, turn, tool_in_tip[:3, 3])
    turn = rotations.multiply(xp, turn, rotations.from_matrix(xp, tool_in_tip[:3, :3]))
    return Pose(tip.position + lever, turn), jacobian.at_offset(xp, jacobian_t, lever)


def plain_urdf(branch: Branch) -> str:
    """The branch's S moving joints as independent ones, from the root to ``TIP_LINK``.

    Every name is made here, so none of the user's text needs escaping.
    """
    count = len(branch.segments)
    links = [*(f"link{index}" for index in range(count + 1)), TIP_LINK]
    parts = [f'<link name="{link}"/>' for link in links]

    def add_joint(index: int, kind: str, placement: Transform, motion: str = "") -> None:
        parts.append(
            f'<joint name="joint{index}" type="{kind}"><parent link="{links[index]}"/>'
            f'<child link="{links[index + 1]}"/>{_origin(placement)}{motion}</joint>'
        )

    for index, segment in enumerate(branch.segments):
        # Never "continuous", which fast_kinematics does not move. Neither package reads limits.
        kind = "prismatic" if segment.prismatic else "revolute"
        limit = '<limit lower="-1" upper="1" effort="1" velocity="1"/>'
        axis = f'<axis xyz="{_words(*segment.axis_in_joint)}"/>'
        add_joint(index, kind, segment.joint_in_previous, axis + limit)
    add_joint(count, "fixed", branch.tip_in_last_joint)
    return f'<robot name="chain">{"".join(parts)}</robot>'


def _origin(transform: Transform) -> str:
    x_row, y_row, z_row = np.array(transform)[:3]
    yaw = math.atan2(y_row[0], x_row[0])
    # Undoing the yaw first keeps roll consistent with it at a pitch of 90°, where yaw is arbitrary.
    cos, sin = math.cos(yaw), math.sin(yaw)
    unturned_x, unturned_y = cos * x_row + sin * y_row, cos * y_row - sin * x_row
    pitch, roll = math.atan2(-z_row[0], unturned_x[0]), math.atan2(-unturned_y[2], unturned_y[1])
    return (
        f'<origin xyz="{_words(x_row[3], y_row[3], z_row[3])}" rpy="{_words(roll, pitch, yaw)}"/>'
    )


def _words(*numbers: float) -> str:
    return " ".join(repr(float(number)) for number in numbers)
