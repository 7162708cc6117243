"""Timed straight lines between poses. A pose is ``(num_envs, T, 7)``, for T tips."""

from __future__ import annotations

from typing import Callable

import torch
from torch import Tensor

from ee_control.maniskill.control import poses

_RAMP_S = 0.25  # To reach full speed, and to stop from it.
# The hand may trail its setpoint by this much more than one step's travel, in metres and radians.
# The drives need some error to carry a load, and a larger one would press harder on an obstacle.
_SLACK = (5e-3, 3e-2)


def between(start: Tensor, goal: Tensor, share: Tensor) -> Tensor:
    """The poses a ``(num_envs,)`` share of the way along the line and the shortest turn."""
    translation, turn = poses.move_between(start, goal)
    share = share[..., None, None]
    part = poses.from_rotation_vector(share * poses.to_rotation_vector(turn))
    turned = torch.nn.functional.normalize(poses.multiply(part, start[..., 3:]), dim=-1)
    return torch.cat([start[..., :3] + share * translation, turned], dim=-1)


class Line:
    """The setpoints of one move, with a trapezoidal speed profile.

    Args:
        most_per_step: ``(num_envs, 1 or T, 2)`` metres and radians.
        distances: From two poses to the ``(num_envs, T, 2)`` metres and radians that count.
    """

    def __init__(
        self,
        start: Tensor,
        goal: Tensor,
        most_per_step: Tensor,
        control_freq: float,
        distances: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self._start, self._goal, self._setpoint = start, goal, start
        self._most, self._distances = most_per_step, distances
        self._leash = most_per_step + most_per_step.new_tensor(_SLACK)
        self._steps_at_full_speed = self._in_units(start, goal, most_per_step).clamp(min=1.0)
        self._delays = torch.arange(max(1, round(_RAMP_S * control_freq)), device=start.device)
        self._step = 0
        self.is_over = torch.zeros(len(start), dtype=torch.bool, device=start.device)

    def advance(self, hand: Tensor, skips_ahead: Tensor) -> Tensor:
        """The next setpoint. Rows that skip ahead make straight for the goal from now on."""
        self._step += 1
        # A moving average turns a constant speed into a trapezoid.
        shares = ((self._step - self._delays) / self._steps_at_full_speed[:, None]).clamp(0.0, 1.0)
        self.is_over = self.is_over | skips_ahead | (shares[:, -1] >= 1)
        due = between(self._start, self._goal, shares.mean(dim=1).masked_fill(self.is_over, 1.0))
        # The schedule does not wait for a hand that is held back, so it is drawn on along whatever
        # is in its way. The setpoint stays near it, so that it does not leap when it comes free.
        paced = self._toward(self._setpoint, due, self._most)
        self._setpoint = self._toward(hand, paced, self._leash)
        return self._setpoint

    def _in_units(self, start: Tensor, goal: Tensor, unit: Tensor) -> Tensor:
        """``(num_envs,)``: the longest of all tips' translations and turns."""
        return (self._distances(start, goal) / unit).amax(dim=(1, 2))

    def _toward(self, start: Tensor, goal: Tensor, most: Tensor) -> Tensor:
        return between(start, goal, 1 / self._in_units(start, goal, most).clamp(min=1.0))
