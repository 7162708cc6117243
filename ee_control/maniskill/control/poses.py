"""Batched rotations for the conversions. Quaternions are ``(..., 4)`` wxyz, of any length."""

from __future__ import annotations

import math

import torch
from mani_skill.utils.geometry.rotation_conversions import quaternion_raw_multiply
from torch import Tensor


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
    """ManiSkill's ``(..., 3)`` angles. They come from the sum and the difference of the outer two,
    so that the rotation stays right where the middle one is a quarter turn."""
    w, x, y, z = quaternion.unbind(-1)
    half_sum, half_difference = torch.atan2(x + z, w + y), torch.atan2(x - z, w - y)
    middle = 2 * torch.atan2(torch.hypot(x + z, w + y), torch.hypot(x - z, w - y)) - math.pi / 2
    angles = torch.stack([half_sum + half_difference, middle, half_sum - half_difference], dim=-1)
    return (angles + math.pi) % math.tau - math.pi
