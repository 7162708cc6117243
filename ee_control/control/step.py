"""One control step as a program: ``(q, action)`` to joint targets. ``pipeline`` computes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from ee_control.control.blocked_target import LAST_STEP_WIDTH, BlockedTarget
from ee_control.control.command import Command
from ee_control.control.pipeline import Pipeline
from ee_control.control.settings import Settings
from ee_control.control.solver import SOLVERS
from ee_control.control.terms.base import Arm, Term
from ee_control.mechanics.model import Model
from ee_control.mechanics.programs import joints_field, sample_joints
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Field, Numbers, RowFunction, arguments_of

CONTROL_PERIOD = Field("control_period", source="uniform")


@dataclass(frozen=True)
class StepProgram:
    """All that decides which kernel is compiled. Per-tip inputs and goals are concatenated."""

    arm: Arm
    command: Command
    preset: str
    terms: tuple[Term, ...]
    diagnose: bool = False
    """Whether the outputs have all of a ``Solution``."""
    report: bool = False
    """Whether they have what a simulator's controller remembers."""
    position_only: bool = False
    """Whether the ``maniskill_gpu`` preset leaves the orientation free."""
    anti_windup: bool = False
    """Whether the reported goal is pulled back to what the targets reach."""
    keep_orientation: bool = False
    """Whether anti-windup leaves the orientation alone, as no action could turn it back."""
    stage: Literal["whole", "search", "linear"] = "whole"
    """Under ``gradient="implicit"``, a step is the last two. The linear one is given the answer
    of the search, and computes the real outputs again with ``implicit_gradient``."""

    @property
    def linear_stage(self) -> StepProgram:
        return replace(self, stage="linear", report=False, anti_windup=False)

    @property
    def memory(self) -> Field | None:
        """What a step hands to the next besides its goal: the output ``memory``, which comes back
        as ``last_memory``. That is ``latched``'s flags, or the joint targets and ``LastStep``s."""
        if self.command.latches_goal:
            return Field("memory", (4 * self.arm.tips,))
        if self.command.from_last_goal and any(isinstance(x, BlockedTarget) for x in self.terms):
            return Field("memory", (self.arm.joints + LAST_STEP_WIDTH * self.arm.tips,))
        return None

    @property
    def answer_name(self) -> str:
        """The output that has the search's answer, before any term has changed it."""
        is_changed = any(type(term).finish is not Term.finish for term in self.terms)
        return "q_found" if self.stage == "search" and is_changed else "q_target"

    @property
    def inputs(self) -> tuple[Field, ...]:
        command, tips = self.command, self.arm.tips
        fields = [joints_field(self.arm.chain), Field("action", (command.width * tips,))]
        if command.from_last_goal or command.latches_goal:
            fields.append(Field("last_goal", (7 * tips,), kind="pose"))
        if self.memory is not None:
            fields.append(self.memory._replace(name="last_memory"))
        if self.stage == "linear":
            fields.append(Field("q_found", (self.arm.joints,)))
        if command.normalized:
            sides = ("action_low", "action_high")
            fields += [Field(side, (command.width * tips,), "per_env") for side in sides]
        for name, value in SOLVERS[self.preset].PROBE_VALUES.items():
            fields.append(Field(name, (), "uniform", "count" if isinstance(value, int) else "real"))
        return (*fields, CONTROL_PERIOD, *(term.field for term in self.terms))

    @property
    def outputs(self) -> tuple[Field, ...]:
        joints, tips, each_tip = (self.arm.joints,), self.arm.tips, self.arm.chain._tip_axis
        fields = [Field("q_target", joints)]
        if self.diagnose:
            fields += [Field("position_error", each_tip), Field("rotation_error", each_tip)]
            fields += [field for term in self.terms for field in term.outputs]
        if self.diagnose and self.stage != "linear":
            fields += [Field(name, kind="flag") for name in ("converged", "at_limit", "invalid")]
        if self.report:
            fields += [Field("goal", (7 * tips,), kind="pose"), Field("q_measured", joints)]
            fields += [self.memory] if self.memory else []
        if self.answer_name == "q_found":
            fields.append(Field("q_found", joints))
        return tuple(fields)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        return Pipeline(self, xp, model_class.of_each_tip(xp, self.arm.chain))

    def values(
        self,
        settings: Settings,
        terms: Sequence[tuple[Term, Any]],
        eps: float,
        stock_solver_type: str = "levenberg_marquardt",
    ) -> dict[str, Any]:
        """The uniform fields, and the terms' ``PerEnv``s."""
        return {
            **SOLVERS[self.preset].uniforms(settings, eps, stock_solver_type),
            CONTROL_PERIOD.name: settings.control_period or 0.0,
            **{term.name: value for term, value in terms},
        }

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        given = {x.name: rng.uniform(-0.5, 0.5, (rows, *x.shape)) for x in arguments_of(self)[1:]}
        q = sample_joints(self.arm.chain, rng, rows)
        if self.memory is not None and not self.command.latches_goal:
            steps = given["last_memory"][:, self.arm.joints :].reshape(rows, self.arm.tips, -1)
            steps[..., 7:14] = given["last_goal"].reshape(rows, -1, 7)  # Or it would count as new.
            given["last_memory"][:, self.arm.joints :] = steps.reshape(rows, -1)
        return {
            **given,
            "q": q,
            "q_found": q[:, : self.arm.joints] + given.get("q_found", 0.0),
            **SOLVERS[self.preset].PROBE_VALUES,
            CONTROL_PERIOD.name: 0.2,
            **{term.name: term.probe_value(rng, rows) for term in self.terms},
        }
