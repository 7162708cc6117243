"""The two questions that a planner asks of a kernel, with the step's own terms and guarantee."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.base import Compiled, Outputs
from ee_control.control.problem import Arm, plain_problem
from ee_control.control.term import Spec, Stage, Terms, build
from ee_control.control.terms.collisions import MARGIN, NUMBERS, WORLD
from ee_control.mechanics.kinematics import Model, joints_field, sample_joints
from ee_control.program.arrays import Arrays, joined
from ee_control.program.fields import Field, Numbers, Program, RowFunction, Values, from_source
from ee_control.program.per_env import PerEnv
from ee_control.program.tables import Contact, Gathered
from ee_control.tensors import per_env_arguments

_PLACE = ("clearance", "margin", "lower", "upper", "invalid")


@dataclass(frozen=True)
class PlaceProgram:
    """From joints to their clearance up to the margin, that margin, and the joints' limits."""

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
    def _has_world(self) -> bool:
        return any(field.name == WORLD for field in self.terms.fields)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        models, plain = model_class.of_each_tip(xp, self.arm.chain), plain_problem(xp, self.arm)

        def place(values: Values) -> Values:
            row, problem = self.terms.set_up(xp, plain, models, values)
            clearance_m = margin_m = row.values.get(MARGIN.name, xp.constant(0.0))
            if self._has_world:
                found = xp.nearest(values[WORLD], values[NUMBERS], values["q"], margin_m, margin_m)
                clearance_m = -found[Contact.DEPTH]
            lower, upper = problem.inner_limits
            invalid = row.is_invalid(xp.flags(False))
            return dict(zip(_PLACE, (clearance_m, margin_m, lower, upper, invalid)))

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
        locked = len(self.arm.chain.joint_names) - self.arm.joints

        def edge(values: Values) -> Values:
            if not self._has_world:
                return {"is_clear": xp.flags(True)}
            change = joined(xp, [values["change"], *[xp.constant((0.0,) * locked)] * (locked > 0)])
            margin_m = xp.flatten(xp.stack([values[MARGIN.name]]))[0]  # A PerEnv may have a column.
            arguments = values[WORLD], values[NUMBERS], values["q"], change, margin_m
            return {"is_clear": xp.is_clear(*arguments)}

        return edge


class RowKernel:
    """Runs a program for any of the rows, each with its own ``PerEnv`` values as they are now."""

    def __init__(self, program: Program, compiled: Compiled, values: Numbers) -> None:
        own, self._per_env = dict(values), list[Tensor]()
        for name, _, _, kind in from_source(program.inputs, "per_env"):
            value = values[name]
            if kind == "table" and value.parts:  # Joined once, and not for every line.
                each = (x.tensor.detach().reshape(len(x.tensor), -1) for x in value.parts.values())
                count = max(len(x.tensor) for x in value.parts.values())
                whole = torch.cat([x.expand(count, -1) for x in each], dim=1)
                own[name] = Gathered({name: PerEnv(whole)})
        for argument, x in per_env_arguments(program, own):
            self._per_env.append(x.detach().reshape(-1, *argument.shape))
        self._kernel = compiled(own)

    def __call__(self, rows: Tensor, *inputs: Tensor) -> Outputs:
        # The batch's last axis is theirs.
        own = (x.index_select(0, rows % len(x)) for x in self._per_env)
        return self._kernel(*(x.contiguous() for x in inputs), *own)
