"""Where a goal may lie: inside a box, and near the measured tip."""

from __future__ import annotations

import math
from typing import Any

from ee_control.control.actions import PoseTarget
from ee_control.control.parameters import (
    POSITIVE_OR_INFINITE,
    Numeric,
    Use,
)
from ee_control.control.problem import (
    Arm,
)
from ee_control.control.term import Row, Stage, Term
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Values


class _Box(Numeric):
    def allows(self, x: Any) -> Any:
        return (x[0] <= x[1]) & (x[0] < math.inf) & (x[1] > -math.inf)

    def is_valid(self, xp: Arrays, arm: Arm, value: Array, others: Values) -> Array:
        return xp.less_equal(value[0] - value[1], 0.0)  # Two equal infinities give NaN.


class Workspace(Term):
    stage, rank = Stage.GOAL, 1
    param = _Box(
        "workspace",
        "A box that every goal stays in, in metres in the base frame. A side may be infinite.",
        Use.IK | Use.TORQUES,
        wanted="a box's lower corner and its upper one, each x, y, z",
        example=((-0.4,) * 3, (0.5,) * 3),
    )

    def bound_goal(self, row: Row, target: PoseTarget, tip: Pose) -> PoseTarget:
        xp, (lower, upper) = row.xp, row[self.param]
        return target._replace(
            goal=Pose(xp.clamp(target.goal.position, lower, upper), target.goal.quaternion),
            translation=xp.clamp(target.translation, lower - tip.position, upper - tip.position),
        )


class MaxTargetLead(Term):
    stage, rank = Stage.GOAL, 2
    param = Numeric(
        "max_target_lead",
        "How far a goal may lead the measured tip, which bounds how hard the hand presses.",
        Use.STEP | Use.TORQUES,
        wanted="a pair of positive numbers, metres and radians; math.inf leaves one unbounded",
        example=(0.3, 0.5),
        valid=POSITIVE_OR_INFINITE,
    )

    def bound_goal(self, row: Row, target: PoseTarget, tip: Pose) -> PoseTarget:
        xp, (most_m, most_rad) = row.xp, row[self.param]
        metres = xp.soft_norm(target.translation)
        translation = target.translation * (xp.minimum(metres, most_m) / metres)
        vector, half_angle = rotations.to_vector_and_half_angle(xp, target.turn)
        angle = half_angle + half_angle
        turn = rotations.from_rotation_vector(xp, vector * (xp.minimum(angle, most_rad) / angle))
        turned = rotations.multiply(xp, turn, rotations.normalize(xp, tip.quaternion))
        # A goal that is near enough stays exactly as it is.
        too_far, too_turned = xp.less(most_m, metres), xp.less(most_rad, angle)
        return PoseTarget(
            Pose(
                xp.where(too_far, tip.position + translation, target.goal.position),
                xp.where(too_turned, turned, target.goal.quaternion),
            ),
            xp.where(too_far, translation, target.translation),
            xp.where(too_turned, turn, target.turn),
        )
