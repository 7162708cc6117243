"""One substep of position control as a program: from joint targets and a state to a set-point.

It runs the terms of ``Stage.SUBSTEP``. A step has those terms too, and hands their state on.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ee_control.control.parameters import supplied
from ee_control.control.problem import Arm, plain_problem
from ee_control.control.term import Spec, Stage, State, Terms, build
from ee_control.mechanics.kinematics import joints_field
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Field, Numbers, RowFunction, Values, arguments_of

SUBSTEP_PERIOD = supplied("substep_period", 0.2)
_USUAL_PERIOD_S = 0.01  # ManiSkill's.


def substep_period_s(spec: Spec) -> float:
    """The simulator's or the robot's; or else one that fits a whole number of times into a step."""
    step_s: float = spec["control_period"]
    return spec[SUBSTEP_PERIOD.name] or step_s / max(1, round(step_s / _USUAL_PERIOD_S))


@dataclass(frozen=True)
class SubstepProgram:
    """It takes the measured joints only because a kernel that sets drive targets must."""

    arm: Arm
    terms: Terms

    @classmethod
    def of(cls, spec: Spec) -> tuple[SubstepProgram | None, dict[str, Any]]:
        """The program, if it has anything to do, and its parameters' values."""
        terms, values = build(spec, stages=[Stage.SUBSTEP])
        return cls(spec.arm, terms) if terms.each else None, values

    @property
    def states(self) -> tuple[State, ...]:
        return self.terms.states

    @property
    def inputs(self) -> tuple[Field, ...]:
        q, target = joints_field(self.arm.chain), Field("q_target", (self.arm.joints,))
        return (q, target, *(state.input for state in self.states), *self.terms.fields)

    @property
    def outputs(self) -> tuple[Field, ...]:
        return (Field("q_set", (self.arm.joints,)), *(state.output for state in self.states))

    def build(self, xp: Arrays, model_class: Any) -> RowFunction:
        problem = plain_problem(xp, self.arm)

        def substep(values: Values) -> Values:
            row = self.terms.set_up(xp, problem, (), values)[0]
            target = xp.where(row.is_invalid(xp.flags(False)), math.nan, values["q_target"])
            for term in self.terms.each:
                target, states = term.substep(row, target)
                row.values.update(states)
            return {"q_set": target, **{x.name: row.values[x.name] for x in self.states}}

        return substep

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        given = {x.name: rng.uniform(-0.5, 0.5, (rows, *x.shape)) for x in arguments_of(self)}
        return {**given, **self.terms.probe_values(rng, rows)}
