"""How far the joint targets may go: the position limits, a margin inside them, and one step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ee_control.control.parameters import (
    NOT_NEGATIVE,
    POSITIVE_OR_INFINITE,
    Numeric,
    PerJoint,
    Use,
    supplied,
)
from ee_control.control.problem import (
    Arm,
    Bounds,
    JointMove,
    Problem,
    middle_of,
)
from ee_control.control.term import Row, Spec, Stage, Term
from ee_control.errors import InputError
from ee_control.program.arrays import Array, Arrays, as_tuples
from ee_control.program.fields import Values
from ee_control.robot.tree import Floats


class JointLimits(Term):
    """Limits other than the chain's, or that differ between rows: the N lower, then the N upper."""

    stage, name = Stage.ROBOT, "joint_limits"

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm) if spec.is_set(cls.name) else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {supplied(self.name, _limits_of(self.arm)): spec[self.name]}

    def set_up(self, row: Row, problem: Problem) -> Problem:
        limits = Bounds(row.values[self.name][0], row.values[self.name][1])
        return problem._replace(
            limits=limits, inner_limits=limits, middle=middle_of(row.xp, limits)
        )


def _limits_of(arm: Arm) -> Floats:
    return np.array([arm.chain.lower, arm.chain.upper])[:, : arm.joints]


class _Margin(PerJoint):
    def constant(self, arm: Arm, value: Any) -> Any:
        margins = super().constant(arm, value)
        for name, margin, lower, upper in zip(arm.joint_names, margins, *_limits_of(arm)):
            if lower + margin > upper - margin:
                raise InputError(
                    f"The setting limit_margin is {margin:g} for {name!r}, whose limits {lower:g} "
                    f"and {upper:g} allow at most {(upper - lower) / 2:g}. "
                    "Give one margin for each joint."
                )
        return margins

    def example_for(self, arm: Arm) -> Any:
        lower, upper = _limits_of(arm)
        return 0.1 * np.minimum(upper - lower, 1.0)

    def is_valid(self, xp: Arrays, arm: Arm, value: Array, others: Values) -> Array:
        limits = others.get(JointLimits.name, xp.constant(as_tuples(_limits_of(arm))))
        return NOT_NEGATIVE.flags(xp, value) & xp.less_equal(limits[0] + value, limits[1] - value)


class LimitMargin(Term):
    stage = Stage.BOUNDS
    param = _Margin(
        "limit_margin",
        "Radians or metres by which each joint stays inside its position limits.",
        Use.IK | Use.TORQUES,
        valid=NOT_NEGATIVE,
        stand_in=0.0,
        for_other_joints=0.0,
    )

    def set_up(self, row: Row, problem: Problem) -> Problem:
        lower, upper = problem.limits
        # The minimum is for a margin that takes a joint's whole range, and is rounded up.
        inner_upper = upper - row[self.param]
        inner_lower = row.xp.minimum(lower + row[self.param], inner_upper)
        inner = Bounds(inner_lower, inner_upper)
        return problem._replace(inner_limits=inner, middle=middle_of(row.xp, inner))


class MaxJointStep(Term):
    stage = Stage.BOUNDS
    param = Numeric(
        "max_joint_step",
        "The most radians or metres that each joint's target moves in one call.",
        Use.STEP,
        1.0,
        "a positive number, or math.inf for no bound",
        default_is_off=False,
        valid=POSITIVE_OR_INFINITE,
    )

    def set_up(self, row: Row, problem: Problem) -> Problem:
        return problem._replace(max_joint_step=row[self.param])


class StepScale(Term):
    """ManiSkill's ``delta_solver_config["alpha"]``: a factor on the solver's joint change."""

    stage = Stage.FILTER
    param = PerJoint("alpha", example=0.5, valid=NOT_NEGATIVE)

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {self.param: spec.given.get(self.param.name, 1.0)}

    def filter(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        scaled = row.xp.add_product(move.start, row[self.param], move.target - move.start)
        return move._replace(target=row.xp.clamp(scaled, *move.box) if move.box else scaled)
