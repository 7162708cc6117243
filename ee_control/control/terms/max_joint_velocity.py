"""``max_joint_velocity``: slow all joints down alike until none is too fast.

Scaling them alike keeps the hand's direction.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ee_control.control.parameters import OR_PER_JOINT, Numeric, PerJoint, Range, Use
from ee_control.control.problem import JointMove, Problem, share_of_velocity_limit
from ee_control.control.term import Row, Spec, Stage, Term
from ee_control.errors import InputError


class _OrTrue(PerJoint):
    def read(self, value: Any) -> Any:
        return (value or None) if isinstance(value, bool) else super().read(value)


class MaxJointVelocity(Term):
    stage, rank = Stage.FILTER, 1
    param = _OrTrue(
        "max_joint_velocity",
        "Rad/s or m/s. All joints slow down alike, so the hand keeps its direction. With "
        "max_joint_acceleration or max_joint_jerk, it bounds the set-points as they do.",
        Use.STEP,
        wanted=f"True for the robot's own, or a positive number, {OR_PER_JOINT}",
        # Below this, the reciprocal's square would overflow in a gradient.
        valid=Range("", 1e-15, has_upper=True),
        for_other_joints=math.inf,
    )

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        if spec["control_period"] is None:
            raise InputError(
                "The setting max_joint_velocity needs control_period, the seconds between two "
                "calls."
            )
        if (value := spec[self.param.name]) is True:
            value = self.arm.chain.max_velocity[: self.arm.joints]
            if not np.isfinite(value).any():
                raise InputError(
                    "The setting max_joint_velocity=True needs a URDF that states velocity limits, "
                    "and this robot has none. Give them as numbers."
                )
        return {self.param: value}

    def set_up(self, row: Row, problem: Problem) -> Problem:
        return problem._replace(inverse_max_change=(1.0 / row[self.param]) / row.period_s)

    def filter(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        xp, change = row.xp, move.target - move.measured
        excess = share_of_velocity_limit(xp, problem, change)
        slowed = xp.clamp(move.measured + change / xp.maximum(excess, 1.0), *problem.limits)
        is_slowed = xp.less(xp.constant(1.0), excess)
        was_slowed = is_slowed if move.is_slowed is None else is_slowed | move.is_slowed
        return move._replace(target=xp.where(is_slowed, slowed, move.target), is_slowed=was_slowed)
