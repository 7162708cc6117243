"""The public ``ActionFormat``, and the conventions that it knows by name."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.base import working_dtype
from ee_control.backends.torch_arrays import arrays_on
from ee_control.control import actions
from ee_control.control.actions import TO_POSE, Command, check_choice
from ee_control.errors import InputError, unknown_choice
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose, pose_vector
from ee_control.program.arrays import Array, Arrays
from ee_control.tensors import Argument, Placement

KEY = "ee_control_action_format"
"""Of the format in the JSON of a recording that is labelled with it."""
_ORIGIN = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_ROTATIONS = tuple(name for name in actions.ENCODINGS if name != "identity")
_A_POSE = "metres, then a wxyz quaternion"


@dataclass(frozen=True)
class ActionFormat(Command):
    """What a policy's numbers mean: a translation, a rotation, and then one for the gripper.

    By default they are metres and a rotation vector from the measured hand, in the base's axes. Its
    methods take any batch shape, on any device, and are differentiable. See docs/policies.md.

    Args:
        reference: The pose that an action moves from: the ``"measured"`` hand, the last
            ``"target"``, or the hand at the start of the ``"chunk"``. An ``"absolute"`` action is
            the pose itself.
        frame: The axes: the ``"base"``'s, the ``"world"``'s, or those of the ``"tool"`` at the
            reference. The hand turns about its own origin.
        rotation: ``"rotation_vector"``; ``"euler_XYZ"`` about moving axes or ``"euler_xyz"`` about
            fixed ones, as in SciPy; ``"quaternion_wxyz"`` or ``"quaternion_xyzw"``;
            ``"rot6d_rows"`` (``R[:2]`` flat), ``"rot6d_columns"`` (``R.T[:2]``) or
            ``"rot6d_interleaved"`` (``R[:, :2]``); or ``"keep_orientation"``, with no numbers.
        rotation_frame: The rotation's axes, where they are not the translation's.
        composition: ``"additive"`` adds the action to the reference's numbers one by one, with that
            written as ``from_pose`` writes an absolute pose. ``"rigid"`` composes rotations.
        pivot: With ``"measured"``, the turn swings the reference about the measured hand.
        clip: ``"each"`` clips every number to ±1 before it is scaled, as robosuite does. ``"norm"``
            clips the rotation by its length instead, as ManiSkill does.
        translation_scale, rotation_scale: Metres and radians for a 1: one number, or three.
        setpoint: Whether the pose is a controller's goal, which the hand trails, as for a policy
            that learnt in a simulator. Otherwise it is where the hand is to be after the step.
        gripper_closed, gripper_open: The gripper's number at the two ends of its travel.
        gripper_threshold: A number above it counts as the larger of those two, and any other as
            the smaller.
        gripper_reference: As ``reference``. Unless it is ``"absolute"``, the number is a change of
            the opening, on the same scale.
        gripper_sticky_steps: The gripper moves by changes, and one of over half its travel is
            repeated for this many steps, during which others are lost. That is SimplerEnv's rule.
    """

    translation_scale: float | Sequence[float] = 1.0
    rotation_scale: float | Sequence[float] = 1.0
    setpoint: bool = False
    gripper_closed: float = -1.0
    gripper_open: float = 1.0
    gripper_threshold: float | None = None
    gripper_reference: str = "absolute"
    gripper_sticky_steps: int = 0

    def __post_init__(self) -> None:
        check_choice("reference", self.reference, actions.REFERENCES)
        check_choice("rotation", self.rotation, _ROTATIONS)
        super().__post_init__()
        for name, read in _READERS.items():
            object.__setattr__(self, name, read(name, getattr(self, name)))
        check_choice("gripper_reference", self.gripper_reference, actions.REFERENCES)
        ends, threshold = sorted((self.gripper_closed, self.gripper_open)), self.gripper_threshold
        is_absolute = self.gripper_reference == "absolute"
        conflicts = {
            f"rotation_scale must be 1 for {self.rotation!r}, which has no radians.": (
                self.width != 6 and self.rotation_scale != 1
            ),
            "With clip='norm', a rotation vector's rotation_scale must be positive.": (
                (self.clip, self.rotation) == ("norm", "rotation_vector")
                and np.min(self.rotation_scale) < 0
            ),
            "gripper_closed and gripper_open must differ.": ends[0] == ends[1],
            "gripper_threshold needs an absolute number between gripper_closed and gripper_open.": (
                threshold is not None and not (is_absolute and ends[0] <= threshold < ends[1])
            ),
            "gripper_sticky_steps needs the gripper_reference 'absolute' or 'target'.": (
                self.gripper_sticky_steps and self.gripper_reference in ("measured", "chunk")
            ),
        }
        for message in filter(conflicts.get, conflicts):
            raise InputError(message)

    @classmethod
    def preset(cls, name: str, **changes: Any) -> ActionFormat:
        """A convention that docs/policies.md lists, with ``changes`` to its arguments."""
        check_choice("action format", name, tuple(PRESETS))
        return cls.from_dict({**asdict(PRESETS[name]), **changes})

    @classmethod
    def from_dict(cls, arguments: Mapping[str, Any]) -> ActionFormat:
        """The inverse of ``dataclasses.asdict``, also by way of JSON."""
        if not isinstance(arguments, Mapping):
            raise InputError(f"An action format must be a dict, not {arguments!r:.60}.")
        names = [x.name for x in fields(cls)]
        for name in (name for name in arguments if name not in names):
            raise InputError(unknown_choice("argument of an action format", name, names))
        return cls(**arguments)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> ActionFormat:
        """From a JSON object of its arguments, or a recording that was labelled with it."""
        if not isinstance(path, (str, os.PathLike)):
            raise InputError(f"path must be a str or a Path, not {type(path).__name__}.")
        source = Path(path).expanduser()
        source = source.with_suffix(".json") if source.suffix == ".h5" else source
        try:
            whole = json.loads(source.read_bytes())
            if isinstance(whole, dict) and "episodes" in whole:
                if KEY not in whole:
                    raise InputError("It has no labels. See ee-control convert --action-format.")
                whole = whole[KEY]
            return cls.from_dict(whole)
        except (OSError, ValueError) as problem:
            raise InputError(f"No action format in {str(source)!r}: {problem}") from None

    # The arm.

    @property
    def scales(self) -> tuple[float, ...]:
        """``(width,)``: what each number is multiplied by."""
        translation = np.broadcast_to(self.translation_scale, 3).tolist()
        return (*translation, *np.resize(self.rotation_scale, self.width - 3).tolist())

    @property
    def is_scaled(self) -> bool:
        return self.normalized or any(x != 1 for x in self.scales)

    def to_pose(
        self,
        action: Tensor,
        reference_pose: Tensor | None = None,
        measured_pose: Tensor | None = None,
    ) -> Tensor:
        """The ``(..., 7)`` pose that the arm's ``(..., width)`` part of an action stands for.

        Poses are metres, then a wxyz quaternion. They are in the world for ``frame="world"``, and
        otherwise in the base frame. Leading axes broadcast, so a chunk ``(B, H, width)`` takes a
        reference ``(B, 1, 7)``. A row with NaN, infinity or no rotation at all gives NaN.

        Args:
            reference_pose: An absolute format with a rotation needs none.
            measured_pose: For ``pivot="measured"``. By default the hand is at the reference.
        """

        def decode(xp: Arrays, action: Array, start: Pose, tip: Pose) -> Array:
            is_bad = actions.is_unusable(xp, self, action)
            action = xp.where(is_bad, xp.constant(self.harmless_action), action)
            high = xp.constant(self.scales)
            move = actions.scaled(xp, self, high[3:], action, -high, high)
            goal = actions.pose_target(xp, self, move, tip, start).goal
            return xp.where(is_bad, math.nan, pose_vector(xp, goal))

        meaning = f"the arm's part only, a translation and then {self.rotation}"
        given = Argument("action", (self.width,), meaning), action
        return _on_rows(self, decode, given, reference_pose, measured_pose)

    def from_pose(
        self,
        pose: Tensor,
        reference_pose: Tensor | None = None,
        measured_pose: Tensor | None = None,
    ) -> Tensor:
        """The inverse of ``to_pose``: the ``(..., width)`` action for a ``(..., 7)`` pose.

        It is not clipped. It has the shortest turn, a quaternion whose w is not negative, or Euler
        angles within ±π whose middle one is within ±π/2.
        """
        move = move_to(self, pose, reference_pose, measured_pose)
        if not self.is_scaled:
            return move
        scales: Tensor = arrays_on(move.device, move.dtype).constant(self.scales)[:, 0]
        return move / scales

    # The gripper.

    def to_opening(
        self, number: Tensor, reference_opening: Tensor | None = None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The gripper's ``(...,)`` opening, from 0 when closed to 1, and the next state.

        Args:
            number: ``(...,)``, the last of an action.
            reference_opening: The one that ``gripper_reference`` names. A sticky gripper takes the
                last that this returned, and any other absolute one takes none.
            state: ``(..., 4)``, what a sticky gripper remembers. None or zeros begin an episode.
        """
        _check_floats("number", number)
        closed, opened, threshold = self.gripper_closed, self.gripper_open, self.gripper_threshold
        is_absolute = self.gripper_reference == "absolute"
        if threshold is not None:
            is_open = (number > threshold) == (opened > closed)
            opening = torch.where(number.isnan(), number, is_open.to(number.dtype))
        else:
            opening = (number - closed * is_absolute) / (opened - closed)
        state = number.new_zeros((*number.shape, 4)) if state is None else state
        if is_absolute and not self.gripper_sticky_steps:
            return opening.clamp(0.0, 1.0), state
        reference_opening = _check_floats("reference_opening", reference_opening)
        change = opening
        if self.gripper_sticky_steps:
            has_last, last, stuck, steps_left = state.unbind(-1)
            change = has_last * (opening - last) if is_absolute else opening
            change = torch.where(steps_left > 0, stuck, change)
            begins = (steps_left == 0) & (change.abs() > 0.5)
            steps_left = (steps_left.masked_fill(begins, self.gripper_sticky_steps) - 1).relu()
            state = torch.stack([torch.ones_like(change), opening, change, steps_left], dim=-1)
        return (reference_opening + change).clamp(0.0, 1.0), state

    def from_opening(self, opening: Tensor, reference_opening: Tensor | None = None) -> Tensor:
        """The inverse of ``to_opening``, but for stickiness. A threshold gets the nearer end."""
        _check_floats("opening", opening)
        travel = self.gripper_open - self.gripper_closed
        if self.gripper_reference != "absolute":
            return travel * (opening - _check_floats("reference_opening", reference_opening))
        share = opening if self.gripper_threshold is None else opening.clamp(0.0, 1.0).round()
        return self.gripper_closed + travel * share


def move_to(
    command: Command,
    pose: Tensor,
    reference_pose: Tensor | None = None,
    measured_pose: Tensor | None = None,
) -> Tensor:
    """``from_pose`` in metres and radians, for any command."""

    def encode(xp: Arrays, pose: Array, start: Pose, tip: Pose) -> Array:
        return actions.scaled_action_to(xp, command, _unit_pose(xp, pose), tip, start)

    given = Argument("pose", (7,), _A_POSE), pose
    return _on_rows(command, encode, given, reference_pose, measured_pose)


def _on_rows(
    command: Command,
    function: Callable[[Arrays, Array, Pose, Pose], Array],
    given: tuple[Argument, Tensor],
    reference_pose: Tensor | None,
    measured_pose: Tensor | None,
) -> Tensor:
    """Run the mathematics of one row on checked tensors of any batch shape."""
    first = _check_floats(given[0].name, given[1])
    # A half-precision action must not round the poses.
    placement = Placement(first.device, working_dtype(first.dtype))
    xp = arrays_on(placement.device, placement.dtype)
    if reference_pose is None and (command.relative or command.rotation == "keep_orientation"):
        raise InputError(f"This format needs reference_pose: (..., 7) {_A_POSE}.")
    named = {"reference_pose": reference_pose, "measured_pose": measured_pose}
    poses = [(Argument(name, (7,), _A_POSE), x) for name, x in named.items() if x is not None]
    tensors = [placement.accept(x, argument) for argument, x in (given, *poses)]
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-1] for x in tensors))
    except (RuntimeError, ValueError):
        shapes = " and ".join(f"{a.name} has shape {tuple(x.shape)}" for a, x in (given, *poses))
        raise InputError(f"{shapes}, but their batch shapes must match or broadcast.") from None
    own, *others = (x.expand(*batch, x.shape[-1]).reshape(-1, x.shape[-1]).T for x in tensors)
    found = [_unit_pose(xp, x) for x in others or [xp.constant(_ORIGIN)]]
    result: Tensor = function(xp, own, found[0], found[-1])
    return result.T.reshape(*batch, len(result)).contiguous()


def _unit_pose(xp: Arrays, pose: Array) -> Pose:
    """NaN for what is no pose."""
    pose = xp.where(actions.is_unusable(xp, TO_POSE, pose), math.nan, pose)
    return Pose(pose[:3], rotations.normalize(xp, pose[3:]))


def _check_floats(name: str, value: Any) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        found = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise InputError(f"{name} must be a floating-point torch.Tensor, not {found}.")
    return value


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _number(name: str, value: Any) -> float:
    if not _is_number(value):
        raise InputError(f"{name} must be a finite number, not {value!r:.60}.")
    return float(value)


def _scale(name: str, value: Any) -> float | tuple[float, ...]:
    given = value.tolist() if isinstance(value, (Tensor, np.ndarray)) else value
    each = given if isinstance(given, (list, tuple)) else [given] * 3
    if not (len(each) == 3 and all(_is_number(x) and x != 0 for x in each)):
        raise InputError(f"{name} must be one or three finite numbers but 0, not {value!r:.60}.")
    return float(each[0]) if len(set(each)) == 1 else tuple(map(float, each))


def _count(name: str, value: Any) -> int:
    if not (_is_number(value) and value >= 0 and value % 1 == 0):
        raise InputError(f"{name} must be a whole number from 0 up, not {value!r:.60}.")
    return int(value)


def _switch(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise InputError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "translation_scale": _scale,
    "rotation_scale": _scale,
    "setpoint": _switch,
    "gripper_closed": _number,
    "gripper_open": _number,
    "gripper_threshold": lambda name, value: None if value is None else _number(name, value),
    "gripper_sticky_steps": _count,
}

_MANISKILL = ActionFormat(
    rotation="euler_XYZ", clip="norm", translation_scale=0.1, rotation_scale=-0.1, setpoint=True
)
_XVLA = ActionFormat(reference="absolute", frame="world", gripper_closed=1.0, gripper_open=0.0)
PRESETS = {
    "maniskill": _MANISKILL,
    "maniskill_target": replace(_MANISKILL, reference="target"),
    # OSC_POSE with its default output range. Its grippers move by the sign of their number.
    "robosuite": ActionFormat(
        clip="each",
        translation_scale=0.05,
        rotation_scale=0.5,
        setpoint=True,
        gripper_closed=1.0,
        gripper_open=-1.0,
        gripper_threshold=0.0,
    ),
    # What SimplerEnv's Octo wrapper takes from the model, through the controllers that it picks.
    "simpler_widowx": ActionFormat(
        reference="target",
        rotation="euler_xyz",
        pivot="measured",
        gripper_closed=0.0,
        gripper_threshold=0.5,
    ),
    "simpler_google_robot": ActionFormat(
        rotation="euler_xyz", gripper_closed=0.0, gripper_sticky_steps=15
    ),
    # LeRobot's port of X-VLA, and X-VLA's own RoboTwin client with its quaternions read as wxyz.
    "xvla_libero": replace(_XVLA, rotation="rot6d_columns", gripper_threshold=0.5),
    "xvla_robotwin": replace(_XVLA, rotation="rot6d_interleaved", gripper_threshold=0.7),
    # Its pose representation "relative". The gripper's number is a width in metres.
    "umi": ActionFormat(
        reference="chunk",
        frame="tool",
        rotation="rot6d_rows",
        gripper_closed=0.0,
        gripper_open=0.09,
    ),
    # As in its phone example, where a velocity of 1 opens the gripper by 20 of 100.
    "lerobot_teleop": ActionFormat(
        reference="chunk",
        rotation_frame="tool",
        translation_scale=0.5,
        gripper_closed=0.0,
        gripper_open=5.0,
        gripper_reference="measured",
    ),
    "lerobot_relative": ActionFormat(
        reference="chunk", composition="additive", gripper_closed=0.0, gripper_open=100.0
    ),
    "robotwin": ActionFormat(
        reference="absolute", frame="world", rotation="quaternion_wxyz", gripper_closed=0.0
    ),
}


def checked_format(format: Any) -> ActionFormat:
    """An argument that is one, or a preset's name."""
    if isinstance(format, str):
        return ActionFormat.preset(format)
    if not isinstance(format, ActionFormat):
        kind = type(format).__name__
        raise InputError(f"format must be an ActionFormat or a preset's name, not {kind}.")
    return format
