"""The public ``Controller``."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ee_control.backends.base import working_eps
from ee_control.backends.chooser import choose
from ee_control.law.command import Command
from ee_control.law.settings import parse_settings
from ee_control.law.step import StepProgram
from ee_control.robot.chain import Chain
from ee_control.tensors import Argument, Call, Placement, joints_argument


@dataclass(frozen=True, eq=False)
class Solution:
    """Joint targets, and how well each row did. All but ``q`` have the batch's shape."""

    q: Tensor
    """``(..., N)`` joint targets."""
    position_error: Tensor
    """Metres from the tip at ``q`` to the goal; NaN in an invalid row."""
    rotation_error: Tensor
    """Radians from the tip at ``q`` to the goal; NaN in an invalid row."""
    converged: Tensor
    """Whether the goal was reached within the ``tolerance`` setting."""
    at_limit: Tensor
    """Whether any target lies on or beyond a joint limit."""
    invalid: Tensor
    """Whether the row's input held a NaN, an infinity or a zero quaternion. It holds still."""


class Controller:
    """Turns commands for a chain's tip into joint targets. It keeps no state between calls.

    Args:
        chain: The joints to move.
        backend: ``"auto"``, or a name from docs/backends.md. Only ``"auto"`` falls back.
        device, dtype: Those of every tensor given and returned.
        settings: ``preset``, ``max_joint_step``, ``max_iterations``, ``rotation_weight`` and
            ``tolerance``; see docs/api.md.

    Attributes:
        backend: The name of the backend that was chosen.
    """

    def __init__(
        self,
        chain: Chain,
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        **settings: Any,
    ) -> None:
        q, placement = joints_argument(chain), Placement(device, dtype)
        self._arguments = (chain, backend, placement.device, dtype)
        self._settings = settings
        parsed = parse_settings(settings)
        accurate = parsed.preset == "accurate"
        move = Command("rotation_vector" if accurate else "euler_xyz", relative=True)
        programs = (
            StepProgram(chain, move, parsed.preset),
            StepProgram(chain, Command("quaternion", relative=False), parsed.preset, diagnose=True),
        )
        self.backend, compiled = choose(backend, programs, placement.device, dtype)
        parameters = programs[0].parameters(parsed, working_eps(dtype))
        commands = (
            Argument("delta", (6,), "a translation, then a rotation"),
            Argument("pose", (7,), "a position, then a wxyz quaternion"),
        )
        self._step, self._solve = (
            Call(bind(parameters), program, placement, q, command)
            for bind, program, command in zip(compiled, programs, commands)
        )

    def step(self, q: Tensor, delta: Tensor) -> Tensor:
        """The ``(..., N)`` joint targets that move the tip by ``delta`` from joints ``q``.

        ``delta`` is ``(..., 6)``: metres, then a rotation vector, both in base axes. Under the
        ``maniskill_gpu`` preset, the rotation is XYZ Euler angles.
        """
        return self._step.run(q, delta)[0]

    def reach(self, q: Tensor, pose: Tensor) -> Tensor:
        """The ``(..., N)`` joint targets that bring the tip to ``pose`` from joints ``q``.

        ``pose`` is ``(..., 7)``: metres, then a wxyz quaternion, in the base frame.
        """
        return self._solve.run(q, pose)[0]

    def solve(self, q: Tensor, pose: Tensor) -> Solution:
        """The same as ``reach``, with each row's diagnostics."""
        return Solution(*self._solve.run(q, pose))

    def __reduce__(self) -> tuple[Any, ...]:
        # A loaded kernel cannot be pickled, and the other side may have another processor.
        return partial(type(self), **self._settings), self._arguments
