"""Give a way its times, within limits on velocity and acceleration, without leaving its lines."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ee_control.errors import InputError

_MOST_STEPS = 1_000_000


class Trajectory(NamedTuple):
    """Joints at even times. Finite differences keep the limits, from rest and to rest."""

    q: Tensor
    """``(..., S, N)``, from the start at time 0, and padded with the goal."""
    steps: Tensor
    """``(...,)`` the periods after which each row is at its goal."""


def timed(
    waypoints: Tensor, period: float, max_velocity: Tensor, max_acceleration: Tensor
) -> Trajectory:
    """For ``(R, K, N)`` corners and limits that broadcast to ``(R, N)``.

    Each line has a trapezoid of speed, from rest to rest, in a whole number of periods. So every
    corner is a sample, and the line between two samples is a part of one that was checked.
    """
    corners = waypoints.double()
    changes = corners[:, 1:] - corners[:, :-1]
    # The seconds that a line takes at full speed, and its length over the acceleration.
    cruise, squared = (
        (changes.abs() / x.double()[..., None, :]).amax(2) for x in (max_velocity, max_acceleration)
    )
    least = torch.where(cruise.square() > squared, cruise + squared / cruise, 2 * squared.sqrt())
    counts = (least / period).ceil().nan_to_num(0.0)
    ends = counts.cumsum(1)
    if (most := float(ends.max()) if ends.numel() else 0) > _MOST_STEPS:
        raise InputError(
            f"The trajectory would have {most:,.0f} steps, over the limit of {_MOST_STEPS:,}. "
            "Give a longer period, or higher limits."
        )
    times = torch.arange(math.ceil(most) + 1, device=ends.device).expand(len(ends), -1).double()
    line = torch.searchsorted(ends, times.contiguous()).clamp(max=ends.shape[1] - 1)
    count, end = counts.gather(1, line), ends.gather(1, line)
    ramp = torch.where(cruise.square() > squared, squared / cruise / least, 0.5).gather(1, line)
    time = (1 - (end - times) / count).nan_to_num(1.0).clamp(0, 1)
    near = torch.minimum(time, 1 - time)
    covered = torch.where(near < ramp, near.square() / (2 * ramp), near - ramp / 2) / (1 - ramp)
    share = torch.where(time < 0.5, covered, 1 - covered)[..., None]
    rows = torch.arange(len(ends), device=ends.device)[:, None]
    q = torch.lerp(corners[rows, line], corners[rows, line + 1], share)
    return Trajectory(q.to(waypoints.dtype), ends[:, -1].long())
