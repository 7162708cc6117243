"""Where the arm differs from its ``Chain``: a tool, each row's own links, and mimic joints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ee_control.control.parameters import (
    Numeric,
    PerTip,
    Shape,
    Use,
    read_numbers,
    require,
    supplied,
)
from ee_control.control.problem import (
    Arm,
    JointMove,
    Problem,
)
from ee_control.control.term import Row, Spec, Stage, Term
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose, as_transform, snapped
from ee_control.program.arrays import Array, Arrays, as_tuples, is_not_finite
from ee_control.program.fields import Values
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.robot.tree import Floats, Mimic

_NO_TURN = (1.0, 0.0, 0.0, 0.0)


class _ToolPoses(PerTip):
    def read(self, value: Any) -> Any:
        rows = read_numbers(value, lambda x: x.shape[-1] in (3, 7) and np.isfinite(x), 1, 2)
        turns = np.array(rows)[..., 3:]
        require(turns.size == 0 or np.linalg.norm(turns, axis=-1).min() > rotations.SHORTEST)
        return rows

    def row_shapes(self, arm: Arm) -> list[Shape]:
        return [(3,), (7,), (arm.tips, 3), (arm.tips, 7)]

    def constant(self, arm: Arm, value: Any) -> Any:
        tools = super().constant(arm, value)
        turns = tools[:, 3:] if tools.shape[1] == 7 else np.tile(_NO_TURN, (len(tools), 1))
        return np.hstack([tools[:, :3], turns / np.linalg.norm(turns, axis=1, keepdims=True)])

    def expanded(self, xp: Arrays, arm: Arm, row: Array, row_shape: Shape) -> Array:
        tools = row if len(row_shape) == 2 else xp.stack([row] * arm.tips)
        if row_shape[-1] == 7:
            return tools
        return xp.concat([tools, xp.constant((_NO_TURN,) * arm.tips)], axis=1)

    def is_valid(self, xp: Arrays, arm: Arm, value: Array, others: Values) -> Array:
        length = xp.soft_norm(value[:, 3:], axis=1)
        has_turn = xp.less(xp.constant(rotations.SHORTEST), length) & ~is_not_finite(xp, length)
        return xp.concat([~is_not_finite(xp, value[:, :3]), has_turn[:, None]], axis=1)

    def stand_in_for(self, arm: Arm) -> Any:
        return ((0.0, 0.0, 0.0, *_NO_TURN),) * arm.tips


@dataclass(frozen=True)
class ToolOffset(Term):
    is_per_env: bool = False
    """A constant's quaternion is a unit one already."""

    stage = Stage.ROBOT
    param = _ToolPoses(
        "tool_offset",
        "The frame to control, in metres in the tip's frame, such as the end of a drill.",
        Use.IK | Use.TORQUES | Use.STOCK_PRESETS,
        wanted="x, y, z, then optionally a wxyz quaternion, or that per tip",
        example=(0.02, -0.03, 0.1, 0.8, 0.2, -0.4, 0.4),
    )

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        value = spec[cls.param.name]
        return None if value is None else cls(spec.arm, isinstance(value, PerEnv))

    def set_up(self, row: Row, problem: Problem) -> Problem:
        xp, variants = row.xp, []
        for variant, tool in zip(problem.variants, row[self.param]):
            turn = rotations.normalize(xp, tool[3:]) if self.is_per_env else tool[3:]
            variants.append(variant._replace(tool_in_tip=as_transform(xp, Pose(tool[:3], turn))))
        return problem._replace(variants=tuple(variants))


@dataclass(frozen=True)
class LinkFrames(Term):
    """The entries of the joints' frames that are not the same in all robots. The kernel has the
    others as constants, and folds their zeros and ones away as usual."""

    varying: tuple[int, ...] = ()
    """Their places in ``_frames``, flattened."""

    stage, name = Stage.ROBOT, "link_frames"

    @staticmethod
    def of_robots(arm: Arm, robots: Sequence[Chain]) -> tuple[tuple[int, ...], Floats]:
        """For chains of ``arm``'s topology: what varies, and its ``(robots, K)`` values."""
        frames = np.array([_frames(robot, arm.chain).ravel() for robot in robots])
        (varying,) = np.nonzero((frames != _frames(arm.chain, arm.chain).ravel()).any(axis=0))
        return tuple(varying.tolist()), frames[:, varying]

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        varying = spec["varying_frames"]
        return None if varying is None else cls(spec.arm, tuple(map(int, varying)))

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {supplied(self.name, self._nominal[list(self.varying)]): spec[self.name]}

    @cached_property
    def _nominal(self) -> Floats:
        return _frames(self.arm.chain, self.arm.chain).ravel()

    def set_up(self, row: Row, problem: Problem) -> Problem:
        xp, size = row.xp, len(self._nominal)
        places = np.arange(size)
        places[list(self.varying)] = size + np.arange(len(self.varying))
        nominal = xp.constant(as_tuples(snapped(self._nominal, xp.eps)))
        entries = xp.take(xp.concat([nominal, row.values[self.name]]), tuple(places.tolist()))
        frames, variants = xp.reshape(entries, (size // 16, 4, 4)), []
        for variant, model, branch in zip(problem.variants, row.models, self.arm.chain._branches):
            count = len(branch.segments) + 1
            variants.append(variant._replace(links=model.with_frames(frames[:count])))
            frames = frames[count:]
        return problem._replace(variants=tuple(variants))


def _frames(robot: Chain, like: Chain) -> Floats:
    """``(count, 4, 4)``: for each branch, each joint in the previous one and then the tip in the
    last. Each joint's frame is turned so that its axis has the same coordinates as in ``like``."""
    frames = []
    for branch, model in zip(robot._branches, like._branches):
        back = np.eye(4)
        for segment, usual in zip(branch.segments, model.segments):
            turn = np.eye(4)
            if segment.axis_in_joint != usual.axis_in_joint:
                turn[:3, :3] = _basis(segment.axis_in_joint) @ _basis(usual.axis_in_joint).T
            frames.append(back @ np.array(segment.joint_in_previous) @ turn)
            back = turn.T
        frames.append(back @ np.array(branch.tip_in_last_joint))
    return np.array(frames)


def _basis(axis: Sequence[float]) -> Floats:
    """A rotation whose first column is the unit ``axis``."""
    across = np.cross(axis, np.eye(3)[np.argmin(np.abs(axis))])
    across /= np.linalg.norm(across)
    return np.column_stack([axis, across, np.cross(axis, across)])


@dataclass(frozen=True)
class MimicTargets(Term):
    """Targets for mimic joints that have drives of their own, which would otherwise fight the tie.

    In the chain a mimic joint moves nothing, as its driver does that for it. So the solver leaves
    its target to this term, which comes after all that could move the driver's.
    """

    drivers: tuple[int, ...] = ()
    """The joint that each of the N follows, which may be itself."""

    stage, rank, name = Stage.FILTER, 9, "mimic_ties"

    @classmethod
    def given_for(cls, arm: Arm, mimics: Mapping[str, Mimic]) -> dict[str, Any]:
        """The ties are the N multipliers, then the N offsets."""
        if not mimics.keys() & arm.joint_names:
            return {}
        each = [mimics.get(name, Mimic(name, 1.0, 0.0)) for name in arm.joint_names]
        return {
            "mimic_drivers": tuple(arm.joint_names.index(mimic.driver) for mimic in each),
            cls.name: (tuple(x.multiplier for x in each), tuple(x.offset for x in each)),
        }

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        drivers = spec["mimic_drivers"]
        return None if drivers is None else cls(spec.arm, tuple(map(int, drivers)))

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        example = np.repeat([[0.9], [0.01]], self.arm.joints, axis=1)
        return {supplied(self.name, example): spec[self.name]}

    def set_up(self, row: Row, problem: Problem) -> Problem:
        """A mimic joint's velocity limit binds its driver."""
        if (own := problem.inverse_max_change) is None:
            return problem
        xp, joints = row.xp, range(self.arm.joints)
        through_tie, bound = xp.abs(row.values[self.name][0]) * own, own
        for mimic in (j for j in joints if self.drivers[j] != j):
            source = tuple(mimic if j == self.drivers[mimic] else j for j in joints)
            bound = xp.maximum(bound, xp.take(through_tie, source))
        return problem._replace(inverse_max_change=bound)

    def filter(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        xp, ties = row.xp, row.values[self.name]
        targets = xp.add_product(ties[1], ties[0], xp.take(move.target, self.drivers))
        if problem.inverse_max_change is not None:  # One that is off its tie returns no faster.
            most = 1.0 / xp.maximum(problem.inverse_max_change, xp.eps)
            targets = xp.clamp(targets, move.measured - most, move.measured + most)
        return move._replace(target=xp.clamp(targets, *problem.limits))
