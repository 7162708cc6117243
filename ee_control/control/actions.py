"""Decode an action: from its numbers to the goal pose and back, for every way that they are meant.

The step, ``ActionFormat`` and the conversions all run this one mathematics.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, NamedTuple

from ee_control.errors import InputError, unknown_choice
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose, move_between
from ee_control.program.arrays import Array, Arrays, is_not_finite, pieces

_Conversion = Callable[[Arrays, Array], Array]


class Encoding(NamedTuple):
    """A way to write a rotation as numbers."""

    identity: tuple[float, ...]
    """The numbers for no turn."""
    read: _Conversion
    """To a unit quaternion."""
    write: _Conversion
    """From a unit quaternion."""
    size: _Conversion | None = None
    """Numbers for which this is next to zero are no rotation."""


_NO_TURN = (1.0, 0.0, 0.0, 0.0)
_NO_NUMBERS = Encoding((), lambda xp, _: xp.constant(_NO_TURN), lambda _, turn: turn[:0])


def _reordered(xp: Arrays, x: Array, order: tuple[int, ...]) -> Array:
    return x if order == tuple(sorted(order)) else xp.take(x, order)


def _quaternion(order: tuple[int, ...]) -> Encoding:
    """``order`` has the place in wxyz of each number."""
    places = tuple(map(order.index, range(4)))
    return Encoding(
        tuple(_NO_TURN[i] for i in order),
        lambda xp, x: rotations.normalize(xp, _reordered(xp, x, places)),
        lambda xp, turn: _reordered(xp, rotations.with_positive_w(xp, turn), order),
        lambda xp, x: xp.soft_norm(x),
    )


def _rot6d(entries: tuple[int, ...], are_rows: bool = False) -> Encoding:
    """``entries`` has the place in the flat matrix of each number."""
    two_vectors = tuple(map(entries.index, range(6) if are_rows else (0, 3, 6, 1, 4, 7)))

    def read(xp: Arrays, numbers: Array) -> Array:
        rows = rotations.orthonormal_rows(xp, *xp.reshape(xp.take(numbers, two_vectors), (2, 3)))
        matrix = rows if are_rows else xp.transpose(rows)
        return rotations.normalize(xp, rotations.from_matrix(xp, matrix))

    def size(xp: Arrays, numbers: Array) -> Array:
        first, second = xp.reshape(xp.take(numbers, two_vectors), (2, 3))
        length = xp.soft_norm(first)
        return xp.minimum(length, xp.soft_norm(xp.cross(first, second)) / length)

    return Encoding(
        tuple(float(entry % 4 == 0) for entry in entries),
        read,
        lambda xp, turn: xp.take(xp.flatten(rotations.to_matrix(xp, turn)), entries),
        size,
    )


ENCODINGS = {
    "rotation_vector": Encoding(
        (0.0,) * 3,
        rotations.from_rotation_vector,
        lambda xp, turn: rotations.to_vector_and_half_angle(xp, turn)[0],
    ),
    "euler_XYZ": Encoding((0.0,) * 3, rotations.from_euler_xyz, rotations.to_euler_xyz_anywhere),
    # About fixed axes: the inverse of the turn about moving axes by the negative angles.
    "euler_xyz": Encoding(
        (0.0,) * 3,
        lambda xp, angles: rotations.conjugate(xp, rotations.from_euler_xyz(xp, -angles)),
        lambda xp, turn: -rotations.to_euler_xyz_anywhere(xp, rotations.conjugate(xp, turn)),
    ),
    "quaternion_wxyz": _quaternion((0, 1, 2, 3)),
    "quaternion_xyzw": _quaternion((1, 2, 3, 0)),
    "rot6d_rows": _rot6d((0, 1, 2, 3, 4, 5), are_rows=True),
    "rot6d_columns": _rot6d((0, 3, 6, 1, 4, 7)),
    "rot6d_interleaved": _rot6d((0, 1, 3, 4, 6, 7)),
    "keep_orientation": _NO_NUMBERS,
    "identity": _NO_NUMBERS,  # Stock's absolute position aims the hand along the base's axes.
}

REFERENCES, _FRAMES = ("measured", "target", "chunk", "absolute"), ("base", "tool", "world")
_CHOICES = {
    # Stock also allows an absolute pose that is remembered and observed as a virtual target.
    "reference": (*REFERENCES, "absolute_target"),
    "frame": _FRAMES,
    "rotation": tuple(ENCODINGS),
    "rotation_frame": (None, *_FRAMES),
    "composition": ("rigid", "additive"),
    "pivot": ("reference", "measured"),
    "clip": (None, "each", "norm"),
}


def check_choice(name: str, value: object, choices: tuple[str | None, ...]) -> None:
    if not (isinstance(value, (str, type(None))) and value in choices):
        raise InputError(unknown_choice(name, value, map(str, choices)).replace("'None'", "None"))


@dataclass(frozen=True)
class Command:
    """The part of an ``ActionFormat`` that is compiled into a step, which explains the fields.

    The scales are the step's parameters, as a simulator may change them while it runs.
    """

    reference: str = "measured"
    frame: str = "base"
    rotation: str = "rotation_vector"
    rotation_frame: str | None = None
    composition: str = "rigid"
    pivot: str = "reference"
    clip: str | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        if self.rotation_frame == self.frame:  # So that equal meanings are equal.
            object.__setattr__(self, "rotation_frame", None)
        frames, is_additive = {self.frame, self.rotation_frame}, self.composition == "additive"
        conflicts = {
            "An absolute pose is in the 'base' or the 'world' frame, not in the tool's.": (
                not self.relative and "tool" in frames
            ),
            "frame and rotation_frame cannot mix 'base' and 'world'.": frames >= {"base", "world"},
            "composition='additive' needs a reference, and the 'base' or the 'world' frame.": (
                is_additive and (not self.relative or "tool" in frames)
            ),
            "pivot='measured' needs the reference 'target' or 'chunk', and a rigid composition.": (
                self.pivot == "measured"
                and (is_additive or self.reference not in ("target", "chunk"))
            ),
            f"clip must be None for {self.rotation!r}, whose numbers are not radians.": (
                self.normalized and self.width > 6
            ),
        }
        for message in filter(conflicts.get, conflicts):
            raise InputError(message)

    @property
    def encoding(self) -> Encoding:
        return ENCODINGS[self.rotation]

    @property
    def width(self) -> int:
        """Of one tip's action: three numbers of translation, then the rotation's."""
        return 3 + len(self.encoding.identity)

    @property
    def harmless_action(self) -> tuple[float, ...]:
        """Stands in for one that ``is_unusable``."""
        return (0.0, 0.0, 0.0, *self.encoding.identity)

    @property
    def relative(self) -> bool:
        return self.reference not in ("absolute", "absolute_target")

    @property
    def from_last_goal(self) -> bool:
        return self.reference in ("target", "absolute_target")

    @property
    def turns_in_tool_axes(self) -> bool:
        return (self.rotation_frame or self.frame) == "tool"

    @property
    def needs_base_pose(self) -> bool:
        return "world" in (self.frame, self.rotation_frame)

    @property
    def normalized(self) -> bool:
        """Whether the action is clipped to 1."""
        return self.clip is not None

    @property
    def is_scaled(self) -> bool:
        return self.normalized

    @property
    def gives_euler_turn(self) -> bool:
        """Whether the action's own numbers are stock's Euler angles of the turn from the tip."""
        is_plain = self.reference == "measured" and self.composition == "rigid"
        in_base_axes = not (self.turns_in_tool_axes or self.needs_base_pose)
        return self.rotation == "euler_XYZ" and is_plain and in_base_axes

    @property
    def is_euler_move(self) -> bool:
        """Whether the scaled action is itself the move from the tip, in base axes."""
        return self.gives_euler_turn and self.frame == "base"


TO_POSE = Command("absolute", rotation="quaternion_wxyz")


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

    ``bounds`` are the metres and radians for -1 and for 1. By ManiSkill's rule, ``"norm"``, only
    the translation is mapped onto them. The rotation is clipped by its norm, and multiplied by the
    ``(3,)`` ``rotation_scale``.
    """
    if not command.normalized:
        return action * bounds[1] if command.is_scaled else action
    if command.clip == "each":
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


def is_unusable(xp: Arrays, command: Command, action: Array) -> Array:
    """Whether any tip's part has a number that is not finite, or a rotation that is none."""
    unusable = xp.any(is_not_finite(xp, action))
    # An additive action is small by nature: it is its sum that is a rotation.
    if (size := command.encoding.size) is not None and command.composition == "rigid":
        for own in pieces(action, len(action) // command.width):
            unusable = unusable | xp.less(size(xp, own[3:]), rotations.SHORTEST)
    return unusable


def pose_target(xp: Arrays, command: Command, action: Array, tip: Pose, start: Pose) -> PoseTarget:
    """Interpret a scaled action. ``start`` is the reference, and has a unit quaternion."""
    encoding, translation = command.encoding, action[:3]
    if command.composition == "additive" and command.width > 3:
        quaternion = encoding.read(xp, encoding.write(xp, start.quaternion) + action[3:])
        goal = Pose(start.position + translation, quaternion)
        return PoseTarget(goal, *move_between(xp, tip, goal))

    turn = encoding.read(xp, action[3:])
    if command.relative:
        if command.frame == "tool":
            translation = rotations.rotate(xp, start.quaternion, translation)
        if command.turns_in_tool_axes:
            turn = _in_outer_axes(xp, start.quaternion, turn)
        position = _swung(xp, command, turn, tip, start) + translation
        goal = Pose(position, rotations.multiply(xp, turn, start.quaternion))
    else:
        goal = Pose(
            translation, start.quaternion if command.rotation == "keep_orientation" else turn
        )

    if command.reference != "measured":
        return PoseTarget(goal, *move_between(xp, tip, goal))
    # Going through the goal would add rounding, and a zero action would move the joints.
    return PoseTarget(goal, translation, turn, action[3:] if command.gives_euler_turn else None)


def scaled_action_to(xp: Arrays, command: Command, goal: Pose, tip: Pose, start: Pose) -> Array:
    """The inverse of ``pose_target``. ``goal`` and ``start`` have unit quaternions."""
    write = command.encoding.write
    if not command.relative:
        return xp.concat([goal.position, write(xp, goal.quaternion)])
    if command.composition == "additive":
        numbers = write(xp, goal.quaternion) - write(xp, start.quaternion)
        return xp.concat([goal.position - start.position, numbers])

    turn, to_tool = move_between(xp, start, goal)[1], rotations.conjugate(xp, start.quaternion)
    translation = goal.position - _swung(xp, command, turn, tip, start)
    if command.frame == "tool":
        translation = rotations.rotate(xp, to_tool, translation)
    if command.turns_in_tool_axes:
        turn = _in_outer_axes(xp, to_tool, turn)
    return xp.concat([translation, write(xp, turn)])


def _swung(xp: Arrays, command: Command, turn: Array, tip: Pose, start: Pose) -> Array:
    """Where the turn alone leaves the reference's origin."""
    if command.pivot == "reference" or command.width == 3:
        return start.position
    return tip.position + rotations.rotate(xp, turn, start.position - tip.position)


def _in_outer_axes(xp: Arrays, inner_axes: Array, turn: Array) -> Array:
    """The same turn, given along the axes that the unit quaternion ``inner_axes`` has."""
    return xp.concat([turn[:1], rotations.rotate(xp, inner_axes, turn[1:])])


def target_from_world(
    xp: Arrays, command: Command, action: Array, tip: Pose, start: Pose, base: Pose
) -> PoseTarget:
    """``pose_target`` for an action in the world's frame, in which ``base`` is the base's pose."""
    to_base = rotations.conjugate(xp, base.quaternion)

    def in_world(pose: Pose) -> Pose:
        position = base.position + rotations.rotate(xp, base.quaternion, pose.position)
        return Pose(position, rotations.multiply(xp, base.quaternion, pose.quaternion))

    goal, translation, turn, _ = pose_target(xp, command, action, in_world(tip), in_world(start))
    position = rotations.rotate(xp, to_base, goal.position - base.position)
    return PoseTarget(
        Pose(position, rotations.multiply(xp, to_base, goal.quaternion)),
        rotations.rotate(xp, to_base, translation),
        _in_outer_axes(xp, to_base, turn),
    )
