"""The public ``Kinematics``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ee_control.backends.chooser import choose
from ee_control.mechanics.kinematics import JacobianProgram, PoseProgram
from ee_control.program.fields import Program
from ee_control.robot.chain import Chain
from ee_control.tensors import Call, Placement, joints_argument


class Kinematics:
    """Batched, differentiable forward kinematics and Jacobians of a chain's tip.

    ``q`` is ``(..., N)`` radians or metres, in the order of ``chain.joint_names``, and is never
    clamped. With T tips, each result has an axis of length T after the batch.

    Args:
        chain: The joints from the base to the tip.
        backend: ``"auto"``, or a name from docs/compatibility.md. ``"torch"`` is plain torch.
        device, dtype: Those of every tensor given and returned.

    Attributes:
        backend: The name of the backend that was chosen.
    """

    def __init__(
        self,
        chain: Chain,
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        q, placement = joints_argument(chain), Placement(device, dtype)
        self._arguments = (chain, backend, placement.device, dtype)
        programs: tuple[Program, ...] = (PoseProgram(chain), JacobianProgram(chain))
        self.backend, compiled = choose(backend, programs, placement.device, dtype)
        self._pose, self._jacobian = (
            Call(bind, program, {}, placement, q) for bind, program in zip(compiled, programs)
        )

    def pose(self, q: Tensor) -> Tensor:
        """``(..., 7)``: the tip in the base frame, as metres, then a wxyz quaternion with w ≥ 0."""
        return self._pose.run(q)["pose"]

    def jacobian(self, q: Tensor) -> Tensor:
        """``(..., 6, N)``: the geometric Jacobian ``J``, with ``[v; ω] = J q̇``.

        ``v`` is the velocity of the tip's origin in m/s, and ``ω`` its angular velocity in rad/s.
        Both are in base axes.
        """
        return self._jacobian.run(q)["jacobian"]

    def __reduce__(self) -> tuple[Any, ...]:
        # A loaded kernel cannot be pickled, and the other side may have another processor.
        return type(self), self._arguments
