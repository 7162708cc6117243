"""Poses of one row, in the base frame."""

from __future__ import annotations

from typing import NamedTuple

from ee_control.mechanics import rotations
from ee_control.program.arrays import Array, Arrays


class Pose(NamedTuple):
    """A frame in the base link's frame."""

    position: Array
    """``(3,)`` metres."""
    quaternion: Array
    """``(4,)`` wxyz, not necessarily of unit length."""


def as_pose(xp: Arrays, frame: Array) -> Pose:
    """From a ``(3, 4)`` frame."""
    return Pose(frame[:, 3], rotations.from_matrix(xp, frame[:, :3]))


def as_transform(xp: Arrays, pose: Pose) -> Array:
    """``(4, 4)``, from a pose with a unit quaternion."""
    top = xp.concat([rotations.to_matrix(xp, pose.quaternion), pose.position[:, None]], axis=1)
    return xp.concat([top, xp.constant(((0.0, 0.0, 0.0, 1.0),))])


def move_between(xp: Arrays, tip: Pose, goal: Pose) -> tuple[Array, Array]:
    """The ``(3,)`` translation and ``(4,)`` quaternion from tip to goal, in base axes."""
    turn = xp.sum(rotations.turn_to(xp, goal.quaternion) * tip.quaternion, axis=1)
    return goal.position - tip.position, turn
