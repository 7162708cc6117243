"""What the solver gives up first: rotation against position, axis against axis, or a joint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ee_control.control.parameters import (
    NOT_NEGATIVE,
    POSITIVE,
    Numeric,
    PerJoint,
    PerTip,
    Use,
    read_numbers,
    supplied,
)
from ee_control.control.problem import (
    WEIGHT_FOR_WHOLE_POSES,
    Arm,
    Problem,
)
from ee_control.control.term import Row, Spec, Stage, Term
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Values
from ee_control.program.per_env import PerEnv
from ee_control.robot.bodies import body_poses, serial

# An arm with few joints weighs the orientation so little that the distance alone would let it stop
# 0.06° off.
_ROTATION_TOLERANCE_RAD = 1.72e-4


class RotationWeight(Term):
    stage = Stage.SOLVE
    param = Numeric(
        "rotation_weight",
        "The metres of position error that a radian of rotation error is worth. By default there "
        "is no such trade: one part of a command gives way, and the other is met.",
        Use.IK | Use.HARMLESS_TO_TORQUES,
        example=WEIGHT_FOR_WHOLE_POSES,
        valid=POSITIVE,
    )

    def set_up(self, row: Row, problem: Problem) -> Problem:
        weights = [row.xp.constant(1.0), row[self.param]] * self.arm.tips
        return problem._replace(part_weights=row.xp.stack(weights), fixed_weight=row[self.param])


class _NotAllZero(PerTip):
    def read(self, value: Any) -> Any:
        return read_numbers(value, lambda x: x.shape[-1] == 6 and x.any() and self.allows(x), 1, 2)

    def is_valid(self, xp: Arrays, arm: Arm, value: Array, others: Values) -> Array:
        return NOT_NEGATIVE.flags(xp, value) & xp.less(xp.constant(0.0), xp.sum(xp.sum(value)))


@dataclass(frozen=True)
class AxisWeights(Term):
    freed: frozenset[int] = frozenset()
    """Which of the 6 T weights are known to be zero. The kernel leaves those rows out, which
    halves the system of a hand whose fingertips may turn as they like."""

    stage = Stage.SOLVE
    param = _NotAllZero(
        "axis_weights",
        "Factors on the error along, then about, each base axis. A zero leaves that axis free, and "
        "out of the reported errors.",
        Use.IK,
        wanted="six numbers from 0 up, not all 0, or six for each tip",
        example=(0.7, 0.8, 0.9, 1.0, 1.1, 1.2),
        valid=NOT_NEGATIVE,
        shorter_rows=((6,),),
    )

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        value = spec[cls.param.name]
        if value is None or isinstance(value, PerEnv):
            return None if value is None else cls(spec.arm)
        freed = frozenset(np.flatnonzero(cls.param.constant(spec.arm, value) == 0).tolist())
        if cls.param.name not in spec.live:
            return cls(spec.arm, freed)
        # The value will change again, so keep the running kernel, or else take one that fits all.
        running = spec.live[cls.param.name]
        known = running.freed if isinstance(running, AxisWeights) else frozenset()
        return cls(spec.arm, known if known <= freed else frozenset())

    def set_up(self, row: Row, problem: Problem) -> Problem:
        rows = 6 * self.arm.tips
        kept = row.xp.constant(tuple(float(index not in self.freed) for index in range(rows)))
        return problem._replace(axis_weights=row.xp.reshape(row[self.param], (rows,)) * kept)


class _Ratios(PerJoint):
    def constant(self, arm: Arm, value: Any) -> Any:
        """Only their ratios count, and those fit any dtype."""
        weights = super().constant(arm, value)
        return weights / weights.min()


class JointWeights(Term):
    stage = Stage.SOLVE
    param = _Ratios(
        "joint_weights",
        "Where the joints have a choice, a heavier one moves less.",
        Use.IK,
        valid=POSITIVE,
        for_other_joints=1.0,
    )

    def set_up(self, row: Row, problem: Problem) -> Problem:
        return problem._replace(mobility=row.xp.smallest(row[self.param]) / row[self.param])


class FewJoints(Term):
    """For an arm with too few joints for whole poses: a tolerance on each rotation error, and
    whether the search's first step leans toward the middle of the joints' ranges."""

    stage = Stage.SOLVE
    param = supplied("few_joints", (_ROTATION_TOLERANCE_RAD, 1.0))

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return super().of(spec) if spec.arm.has_few_joints else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        # Where a goal leaves the joints a choice, centering would make it for the user.
        has_choice = spec["axis_weights"] or spec["rest_posture"] is not None
        centers = not (has_choice or _is_redundant(self.arm) or spec["max_joint_step"] == math.inf)
        rotation = _ROTATION_TOLERANCE_RAD if spec["tolerance"] is None else math.inf
        return {self.param: (rotation, float(centers))}

    def set_up(self, row: Row, problem: Problem) -> Problem:
        centering = row[self.param][1] if self.arm.tips == 1 else None
        return problem._replace(rotation_tolerance=row[self.param][0], centering=centering)


@lru_cache(maxsize=16)
def _is_redundant(arm: Arm) -> bool:
    """Whether the joints can move without moving the first tip, as four in a plane can."""
    segments, screws = arm.chain._segments, np.zeros((len(arm.chain.joint_names), 6))
    q = np.sqrt(np.arange(len(screws)) + 0.5)  # Any position that is not singular.
    for frame, segment in zip(body_poses(serial(segments), q[None])[:, 0], segments):
        axis = frame[:3, :3] @ segment.axis_in_joint
        screw = (axis, 0 * axis) if segment.prismatic else (np.cross(frame[:3, 3], axis), axis)
        screws[segment.driver] += segment.multiplier * np.concatenate(screw)
    return bool(np.linalg.matrix_rank(screws[: arm.joints], tol=1e-4) < arm.joints)
