"""The public ``ImpedanceController``."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.chooser import choose
from ee_control.control.parameters import Use
from ee_control.control.presets import TORQUE_PRESETS
from ee_control.control.settings import settings_for
from ee_control.control.step import CONTROL_PERIOD
from ee_control.control.torque.laws import limited_gains_message
from ee_control.control.torque.parameters import GRAVITY
from ee_control.control.torque.step import TorqueProgram
from ee_control.dynamics import EARTH_GRAVITY, LoadedRobot, velocities_argument
from ee_control.errors import InputError, unknown_choice
from ee_control.mechanics.kinematics import sample_joints
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.tensors import Argument, Call, Placement, joints_argument

DEFAULT_PERIOD_S = 0.01  # ManiSkill's. Gains that this can carry are safe at any shorter one.
_TRIAL_POSES = 16


@dataclass(frozen=True, eq=False)
class TorqueSolution:
    """Joint torques, and how each row did. All but the first two have the batch's shape."""

    torque: Tensor
    """``(..., N)`` N·m, or N for a sliding joint."""
    wrench: Tensor
    """``(..., 6)``: the force in N and the moment in N·m that are commanded at the tip, before any
    joint's limits. In base axes under any ``compliance_frame``, and zero in an invalid row."""
    position_error: Tensor
    """Metres from the tip to the goal; NaN in an invalid row."""
    rotation_error: Tensor
    """Radians from the tip to the goal; NaN in an invalid row."""
    saturated: Tensor
    """Whether a torque was cut off at its joint's effort limit."""
    gain_limited: Tensor
    """Whether the stiffness or the damping was lowered to what the period can carry."""
    at_limit: Tensor
    """Whether a joint is being kept from a position limit."""
    invalid: Tensor
    """Whether the row's input had a NaN, an infinity, a zero quaternion or a bad ``PerEnv``
    value. Such a row is damped to rest."""


class ImpedanceController:
    """Turns a goal pose for a chain's tip into joint torques. It keeps no state between calls.

    Positions ``q`` and velocities ``qd`` are ``(..., N)``, in the order of ``chain.joint_names``.
    ``pose`` is ``(..., 7)``: metres, then a wxyz quaternion, in the base frame. The leading axes
    broadcast. docs/compliance.md gives the control laws.

    A joint that moves no mass is refused. It warns of limited gains only as it is built. A row
    whose ``q`` is not finite gets zero torques.

    Args:
        chain: From ``Chain.from_urdf`` or ``Chain.from_mjcf``, with one tip.
        backend, device, dtype, locked_joints: As for ``Dynamics``.
        mode: ``"impedance"`` is a spring in N/m and N·m/rad. ``"osc"`` is robosuite's
            operational-space control, whose stiffness is in 1/s².
        gravity: What to compensate, as m/s² in base axes. Give zeros if the robot does that itself.
        settings: See docs/compliance.md. ``control_period`` is 0.01 s by default.

    Attributes:
        backend: The name of the backend that was chosen.
    """

    def __init__(
        self,
        chain: Chain,
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        mode: Literal["impedance", "osc"] = "impedance",
        gravity: Sequence[float] | Tensor | PerEnv = EARTH_GRAVITY,
        locked_joints: Mapping[str, float] | None = None,
        **settings: Any,
    ) -> None:
        if not (isinstance(mode, str) and mode in TORQUE_PRESETS):
            raise InputError(unknown_choice("mode", mode, TORQUE_PRESETS))
        checked = settings_for(Use.IMPEDANCE_CONTROLLER, "ImpedanceController", settings).changed
        robot, weight = LoadedRobot.to_drive(chain, locked_joints), GRAVITY.checked(gravity)
        self.__setstate__((robot, backend, device, dtype, mode, weight, checked))
        self._warn_of_limited_gains(chain, Placement(device, dtype))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        robot, backend, device, dtype, mode, gravity, given = self._state = state
        given = {CONTROL_PERIOD.name: DEFAULT_PERIOD_S, **given}
        spec = robot.spec(gravity, given, TORQUE_PRESETS[mode], Use.IMPEDANCE_CONTROLLER)
        placement, (plain, values) = Placement(device, dtype), TorqueProgram.of(spec)
        programs = plain, replace(plain, diagnose=True)
        self.backend, compiled = choose(backend, programs, placement.device, dtype)
        q = joints_argument(robot.chain)
        pose = Argument("pose", (7,), "a position, then a wxyz quaternion")
        self._torques, self._solve = (
            Call(bind, program, values, placement, q, velocities_argument(q), pose)
            for bind, program in zip(compiled, programs)
        )

    def _warn_of_limited_gains(self, chain: Chain, placement: Placement) -> None:
        """A call cannot look at its own flags without waiting for a GPU, so try some poses now."""
        positions = sample_joints(chain, np.random.default_rng(0), _TRIAL_POSES)[:, None].tolist()
        q = torch.tensor(positions, dtype=placement.dtype, device=placement.device)
        with torch.no_grad():
            trial = self.solve(q, torch.zeros_like(q), q.new_ones(7))
        if trial.gain_limited.any():
            period_s = self._solve.values[CONTROL_PERIOD.name]
            message = limited_gains_message(period_s, "give a shorter control_period")
            warnings.warn(message, stacklevel=3)

    def torques(self, q: Tensor, qd: Tensor, pose: Tensor) -> Tensor:
        """The ``(..., N)`` joint torques that pull the tip toward ``pose``, in N·m or N."""
        return self._torques.run(q, qd, pose)["torque"]

    def solve(self, q: Tensor, qd: Tensor, pose: Tensor) -> TorqueSolution:
        """``torques``, with the commanded wrench and diagnostics by row.

        The result has ``torque``, ``wrench``, ``position_error`` and ``rotation_error``, and the
        flags ``saturated``, ``at_limit``, ``gain_limited`` and ``invalid``.
        """
        return TorqueSolution(**self._solve.run(q, qd, pose))
