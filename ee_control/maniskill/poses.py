"""Batched poses, and timed straight lines between them. Quaternions are ``(..., 4)`` wxyz."""

from __future__ import annotations

import math
from typing import Callable

import torch
from mani_skill.utils.geometry.rotation_conversions import quaternion_raw_multiply
from torch import Tensor

from ee_control.action_format import ActionFormat

_EULER = ActionFormat("absolute", rotation="euler_XYZ")


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """The rotation ``b`` followed by ``a``."""
    product: Tensor = quaternion_raw_multiply(a, b)
    return product


def inverse(quaternion: Tensor) -> Tensor:
    conjugate = torch.cat([quaternion[..., :1], -quaternion[..., 1:]], dim=-1)
    return conjugate / quaternion.square().sum(dim=-1, keepdim=True)


def rotate(quaternion: Tensor, vector: Tensor) -> Tensor:
    pure = torch.nn.functional.pad(vector, (1, 0))
    return multiply(multiply(quaternion, pure), inverse(quaternion))[..., 1:]


def move_between(start: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """The translation and the turn, in base axes, from one ``(..., 7)`` pose to another."""
    return goal[..., :3] - start[..., :3], multiply(goal[..., 3:], inverse(start[..., 3:]))


def to_rotation_vector(quaternion: Tensor) -> Tensor:
    """The shortest one, ``(..., 3)``."""
    w, xyz = quaternion[..., :1], quaternion[..., 1:]
    sine = xyz.norm(dim=-1, keepdim=True).clamp(min=1e-20)
    vector: Tensor = xyz / sine * 2 * torch.atan2(sine, w.abs())
    return torch.where(w < 0, -vector, vector)


def from_rotation_vector(vector: Tensor) -> Tensor:
    half_angle = 0.5 * vector.norm(dim=-1, keepdim=True)
    return torch.cat([half_angle.cos(), 0.5 * torch.sinc(half_angle / math.pi) * vector], dim=-1)


def to_euler_xyz(quaternion: Tensor) -> Tensor:
    """ManiSkill's ``(..., 3)`` angles, which are right at gimbal lock too."""
    return _EULER.from_pose(torch.nn.functional.pad(quaternion, (3, 0)))[..., 3:]


def in_frame(frame: Tensor, pose: Tensor) -> Tensor:
    """A ``(..., 7)`` pose as it is seen from ``frame``. Both are given in one outer frame."""
    inward = inverse(frame[..., 3:])
    position = rotate(inward, pose[..., :3] - frame[..., :3])
    return torch.cat([position, multiply(inward, pose[..., 3:])], dim=-1)


def twist(start: Tensor, end: Tensor) -> Tensor:
    """``(..., 6)``: ``move_between``, with the turn as a rotation vector."""
    translation, turn = move_between(start, end)
    return torch.cat([translation, to_rotation_vector(turn)], dim=-1)


def moved(pose: Tensor, twist: Tensor) -> Tensor:
    """The inverse of ``twist``."""
    turned = multiply(from_rotation_vector(twist[..., 3:]), pose[..., 3:])
    return torch.cat([pose[..., :3] + twist[..., :3], turned], dim=-1)


_RAMP_S = 0.25  # To reach full speed, and to stop from it.
# The hand may trail its setpoint by this much more than one step's travel, in metres and radians.
# The drives need some error to carry a load, and a larger one would press harder on an obstacle.
SLACK = (5e-3, 3e-2)


def between(start: Tensor, goal: Tensor, share: Tensor) -> Tensor:
    """The poses a ``(num_envs,)`` share of the way along the line and the shortest turn."""
    translation, turn = move_between(start, goal)
    share = share[..., None, None]
    part = from_rotation_vector(share * to_rotation_vector(turn))
    turned = torch.nn.functional.normalize(multiply(part, start[..., 3:]), dim=-1)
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
        self._leash = most_per_step + most_per_step.new_tensor(SLACK)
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
