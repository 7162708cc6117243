"""What decoding an action needs beside its numbers: their scale, and the poses they refer to."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ee_control.control import actions
from ee_control.control.actions import Command, PoseTarget
from ee_control.control.parameters import Numeric, supplied
from ee_control.control.term import Row, Spec, Stage, State, Term, Tip
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose
from ee_control.program.arrays import Array, pieces
from ee_control.program.fields import Values

BOUNDS = ("action_low", "action_high")
ROTATION_SCALE = Numeric("rotation_scale", example=(0.9, 0.8, 0.7), shorter_rows=((1,),))
CHUNK_START = "chunk_start"
"""The name of the state that has each tip's ``(7,)`` pose in the base frame as its chunk began."""


class ActionRange(Term):
    stage = Stage.DECODE

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm) if spec.command.is_scaled else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        command, width = spec.command, spec.command.width * self.arm.tips
        params = [supplied(name, (x,) * width) for name, x in zip(BOUNDS, (-0.3, 0.4))]
        params += [ROTATION_SCALE] * (command.width > 3 and command.clip == "norm")
        return {param: spec[param.name] for param in params}


class BasePose(Term):
    """The base's pose in the world, with a unit quaternion."""

    stage, param = Stage.DECODE, supplied("base_pose", (0.1, -0.2, 0.3, 0.5, 0.5, -0.5, 0.5))

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm) if spec.command.needs_base_pose else None


class ChunkStart(Term):
    """A step only hands it on. It is whoever knows where a chunk begins that resets it."""

    stage = Stage.DECODE

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm) if spec.command.reference == "chunk" else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {}

    @property
    def states(self) -> tuple[State, ...]:
        return (State(CHUNK_START, 7 * self.arm.tips, "tool_pose"),)

    def update(self, row: Row, outputs: Values) -> Values:
        return {CHUNK_START: row.last(self.states[0])}


def scaled_action(row: Row, command: Command, action: Array, tip: int, tips: int) -> Array:
    """One tip's action in metres and radians."""
    bounds = (pieces(row.values[name], tips)[tip] for name in BOUNDS if command.is_scaled)
    return actions.scaled(row.xp, command, row.values.get(ROTATION_SCALE.name), action, *bounds)


def decoded(row: Row, command: Command, move: Array, tip: Tip, start: Pose) -> PoseTarget:
    """One tip's target for its scaled action. ``start`` is for a measured reference."""
    xp = row.xp
    if command.from_last_goal:
        start = tip.last_goal
    elif command.reference == "chunk":
        own = row.values[f"last_{CHUNK_START}"][7 * tip.number : 7 * tip.number + 7]
        start = Pose(own[:3], rotations.normalize(xp, own[3:]))
    if not command.needs_base_pose:
        return actions.pose_target(xp, command, move, tip.pose, start)
    base = row[BasePose.param]
    return actions.target_from_world(xp, command, move, tip.pose, start, Pose(base[:3], base[3:]))
