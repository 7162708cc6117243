"""``rest_posture``: stay near a posture, with the freedom that the goal leaves the joints."""

from __future__ import annotations

from typing import Callable

from ee_control.control.parameters import (
    PerJoint,
    Use,
)
from ee_control.control.problem import (
    Problem,
    share_of_velocity_limit,
)
from ee_control.control.term import Row, Stage, Term
from ee_control.program.arrays import Array, is_not_finite

# Each call goes this share of the way to the posture, but no more than the second number.
_GAIN, _MAX_STEP_RAD = 0.5, 0.1
_SHARE_OF_VELOCITY_LIMIT = 0.5


class RestPosture(Term):
    """In a constant, NaN marks a joint that has no rest position."""

    stage = Stage.SOLVE
    param = PerJoint(
        "rest_posture",
        "Radians or metres that the joints stay near, with the freedom that the goal leaves.",
        Use.STEP | Use.TORQUES,
    )

    def null_space(
        self, row: Row, problem: Problem, q: Array, project: Callable[[Array], Array]
    ) -> Array:
        xp, rest = row.xp, row[self.param]
        change = project(_GAIN * xp.where(is_not_finite(xp, rest), 0.0, rest - q))
        share = _MAX_STEP_RAD / xp.maximum(xp.soft_norm(change), _MAX_STEP_RAD)
        if problem.inverse_max_change is not None:
            # Slowing it down afterwards would cut across its arc, and move the hand.
            fastest = share_of_velocity_limit(xp, problem, share * change)
            share = share / xp.maximum(fastest / _SHARE_OF_VELOCITY_LIMIT, 1.0)
        return share * change
