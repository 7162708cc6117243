"""The two questions that a planner asks of a kernel, with the step's own terms and guarantee."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ee_control.control.problem import Arm, JointMove, plain_problem
from ee_control.control.term import Spec, Stage, Terms, build
from ee_control.control.terms.collisions import Clearance
from ee_control.mechanics.kinematics import Model, joints_field, sample_joints
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Field, Numbers, RowFunction, Values


@dataclass(frozen=True)
class PlaceProgram:
    """From joints to their clearance, the margin, and the limits that the settings leave."""

    arm: Arm
    terms: Terms

    @classmethod
    def of(cls, spec: Spec) -> tuple[Any, dict[str, Any]]:
        terms, values = build(spec, stages=(Stage.ROBOT, Stage.BOUNDS, Stage.FILTER))
        return cls(spec.arm, terms), values

    @property
    def inputs(self) -> tuple[Field, ...]:
        return (joints_field(self.arm.chain), *self.terms.fields)

    @property
    def outputs(self) -> tuple[Field, ...]:
        limits = (Field(name, (self.arm.joints,)) for name in ("lower", "upper"))
        return (Field("clearance"), Field("margin"), *limits, Field("invalid", kind="flag"))

    @property
    def _collisions(self) -> Clearance | None:
        return next((x for x in self.terms.each if isinstance(x, Clearance)), None)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        models, joints = model_class.of_each_tip(xp, self.arm.chain), self.arm.joints

        def place(values: Values) -> Values:
            row, problem = self.terms.set_up(xp, plain_problem(xp, self.arm), models, values)
            q, q_locked = values["q"][:joints], values["q"][joints:]
            found = {"clearance": xp.constant(np.inf), "margin": xp.constant(0.0)}
            if self._collisions:
                found.update(self._collisions.diagnostics(row, JointMove(q, q, q, q_locked, None)))
                found["margin"] = row.values["collision_margin"]
            found["lower"], found["upper"] = problem.inner_limits
            return {**found, "invalid": row.is_invalid(xp.flags(False))}

        return place

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        given = {"q": sample_joints(self.arm.chain, rng, rows)}
        given["change"] = rng.uniform(-0.2, 0.2, (rows, self.arm.joints))
        return {**given, **self.terms.probe_values(rng, rows)}


class EdgeProgram(PlaceProgram):
    """Whether the whole straight line from ``q`` by ``change`` is clear."""

    @property
    def inputs(self) -> tuple[Field, ...]:
        joints, *others = super().inputs
        return (joints, Field("change", (self.arm.joints,)), *others)

    @property
    def outputs(self) -> tuple[Field, ...]:
        return (Field("is_clear", kind="flag"),)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        def edge(values: Values) -> Values:
            term = self._collisions
            clear = term.is_clear(xp, values, values["q"], values["change"]) if term else None
            return {"is_clear": xp.flags(True) if clear is None else clear}

        return edge
