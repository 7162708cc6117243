"""Decode an action: from its numbers to the goal pose, for every way that they can be meant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose, move_between
from ee_control.program.arrays import Array, Arrays

_ROTATION_WIDTHS = {
    "keep_orientation": 0,
    "identity": 0,
    "rotation_vector": 3,
    "euler_xyz": 3,
    "quaternion": 4,
}


@dataclass(frozen=True)
class Command:
    """How to read an action: three numbers of translation, then its ``rotation``."""

    rotation: Literal["keep_orientation", "identity", "rotation_vector", "euler_xyz", "quaternion"]
    relative: bool
    """Whether the action is a move, rather than a pose in the base frame."""
    from_last_goal: bool = False
    """Whether a move starts at the last goal, rather than at the tip."""
    translation_in_tip_axes: bool = False
    rotation_in_tip_axes: bool = False
    normalized: bool = False
    """Whether to clip the action, then scale it; see ``scaled``."""
    clips_each_axis: bool = False
    """Whether a normalised rotation is treated as the translation is, which is robosuite's rule."""

    @property
    def width(self) -> int:
        return 3 + _ROTATION_WIDTHS[self.rotation]

    @property
    def is_euler_move(self) -> bool:
        """Whether the scaled action is itself the move from the tip, in base axes."""
        in_tip_axes = self.translation_in_tip_axes or self.rotation_in_tip_axes
        from_tip = self.relative and not self.from_last_goal
        return self.rotation == "euler_xyz" and from_tip and not in_tip_axes


TO_POSE = Command("quaternion", relative=False)


class PoseTarget(NamedTuple):
    """The goal, and the move from the tip to it in base axes."""

    goal: Pose
    translation: Array
    """``(3,)`` metres."""
    turn: Array
    """``(4,)`` wxyz."""
    euler_xyz: Array | None = None
    """``(3,)`` the turn as the action's own Euler angles, where it gave them."""


def scaled(
    xp: Arrays, command: Command, rotation_scale: Array, action: Array, *bounds: Array
) -> Array:
    """The action in metres and radians.

    By ManiSkill's rule, translation is clipped per axis, and mapped onto the first three of the
    lower and the upper ``bounds``. Rotation is clipped by its norm, and multiplied by the ``(3,)``
    ``rotation_scale``.
    """
    if not command.normalized:
        return action
    if command.clips_each_axis:
        return onto_bounds(xp, action, *bounds)
    translation, rotation = onto_bounds(xp, action[:3], *(x[:3] for x in bounds)), action[3:]
    if len(rotation) == 0:
        return translation
    rotation = rotation * (1.0 / xp.maximum(xp.soft_norm(rotation), 1.0))
    # The scale may be negative, as in ManiSkill's releases, whose datasets rely on that sign.
    is_natural = command.rotation == "rotation_vector"
    return xp.concat(
        [translation, (xp.abs(rotation_scale) if is_natural else rotation_scale) * rotation]
    )


def onto_bounds(xp: Arrays, action: Array, low: Array, high: Array) -> Array:
    """Clip to [-1, 1], and map that onto [low, high]."""
    return xp.add_product(0.5 * (high + low), 0.5 * (high - low), xp.clamp(action, -1.0, 1.0))


def pose_target(xp: Arrays, command: Command, action: Array, tip: Pose, start: Pose) -> PoseTarget:
    """Interpret a scaled action. ``start`` is where a move begins, and has a unit quaternion."""
    translation, turn = action[:3], _quaternion(xp, command, action[3:])
    if command.relative:
        if command.translation_in_tip_axes:
            translation = rotations.rotate(xp, start.quaternion, translation)
        if command.rotation_in_tip_axes:
            turn = xp.concat([turn[:1], rotations.rotate(xp, start.quaternion, turn[1:])])
        goal = Pose(start.position + translation, rotations.multiply(xp, turn, start.quaternion))
    else:
        goal = Pose(
            translation, start.quaternion if command.rotation == "keep_orientation" else turn
        )

    if not command.relative or command.from_last_goal:
        return PoseTarget(goal, *move_between(xp, tip, goal))
    # Going through the goal would add rounding, and a zero action would move the joints.
    gave_euler = command.rotation == "euler_xyz" and not command.rotation_in_tip_axes
    return PoseTarget(goal, translation, turn, action[3:] if gave_euler else None)


def _quaternion(xp: Arrays, command: Command, rotation: Array) -> Array:
    if command.rotation == "rotation_vector":
        return rotations.from_rotation_vector(xp, rotation)
    if command.rotation == "euler_xyz":
        return rotations.from_euler_xyz(xp, rotation)
    if command.rotation == "quaternion":
        return rotations.normalize(xp, rotation)
    return xp.constant((1.0, 0.0, 0.0, 0.0))
