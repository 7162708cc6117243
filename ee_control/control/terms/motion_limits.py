"""``max_joint_acceleration`` and ``max_joint_jerk``: ``JerkLimiter`` between targets and drives."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ee_control.control.parameters import Numeric, PerJoint, Range, Use
from ee_control.control.substep import SUBSTEP_PERIOD, substep_period_s
from ee_control.control.term import Row, Spec, Stage, State, Term
from ee_control.control.terms.max_joint_velocity import MaxJointVelocity
from ee_control.errors import InputError
from ee_control.mechanics import jerk
from ee_control.program.arrays import Array
from ee_control.program.fields import Values

# A lower limit would vanish in float32, once it is multiplied by the period's powers.
VALID_LIMIT = Range("a positive number", 1e-6, has_lower=True, has_upper=True)
MAX_ACCELERATION = PerJoint(
    "max_joint_acceleration",
    "Rad/s² or m/s² of the set-points, which then move to the joint targets in each substep.",
    Use.POSITION_MODES,
    example=2.0,
    valid=VALID_LIMIT,
    for_other_joints=math.inf,
)
MAX_JERK = PerJoint(
    "max_joint_jerk",
    "Rad/s³ or m/s³ of the set-points, which then move to the joint targets in each substep.",
    Use.POSITION_MODES,
    example=50.0,
    valid=VALID_LIMIT,
    for_other_joints=math.inf,
)
LIMITS = (MaxJointVelocity.param, MAX_ACCELERATION, MAX_JERK)
SET_POINT = "set_point"
"""The name of the state that has the ``(N,)`` set-points."""


class MotionLimits(Term):
    stage, param = Stage.SUBSTEP, MAX_ACCELERATION
    # Targets that it kept within a step of the joints would be too near to reach full speed.
    replaces = (MaxJointVelocity,)

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        given = [x.name for x in (MAX_ACCELERATION, MAX_JERK) if spec.is_set(x.name)]
        if given and spec.settings.avoids_collisions:
            raise InputError(
                f"The setting {given[0]} cannot go with obstacles or self_collision. Those keep "
                "the line to each joint target clear, and an arm that cannot stop at once leaves "
                "that line. Give up one or the other."
            )
        return cls(spec.arm) if given else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        values: dict[Numeric, Any]
        values = {x: spec[x.name] if spec.is_set(x.name) else math.inf for x in LIMITS}
        if spec.is_set(MaxJointVelocity.param.name):
            values.update(MaxJointVelocity(self.arm).values(spec))
        return {**values, SUBSTEP_PERIOD: substep_period_s(spec)}

    @property
    def states(self) -> tuple[State, ...]:
        def state(name: str, initial: Any) -> State:
            return State(name, self.arm.joints, initial, name, resets_when_placed=True)

        others = (state(f"{SET_POINT}_{name}", 0.0) for name in jerk.Motion._fields[1:])
        return (state(SET_POINT, "joints"), *others)

    def substep(self, row: Row, target: Array) -> tuple[Array, Values]:
        now, limits = (
            jerk.Motion(*map(row.last, self.states)),
            jerk.Limits(*(row[x] for x in LIMITS)),
        )
        motion = jerk.advance(row.xp, now, target, limits, row[SUBSTEP_PERIOD])
        return motion.position, {state.name: x for state, x in zip(self.states, motion)}
