"""ManiSkill's joint position controllers as a program, so that a gripper costs one launch too."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ee_control.arrays import Array, Arrays, clamp, is_not_finite
from ee_control.law.kinematics import Model
from ee_control.law.program import Output, Parameters, RowFunction, Values
from ee_control.robot.tree import Floats


@dataclass(frozen=True)
class GripperProgram:
    """Inputs: the K joints' positions, the whole robot's action, and their last targets.

    Outputs: their targets, their positions, and the arm's part of the action. In a row whose
    action is not finite the joints hold, and the arm's part is NaN so that it holds too.
    """

    action_width: int
    arm_columns: tuple[int, ...]
    columns: tuple[int, ...]
    """For each joint, the column of the action that moves it."""
    drivers: tuple[int, ...]
    """For each joint, the one that it mimics, which may be itself."""
    relative_to: Literal["zero", "position", "target"]
    clipped: bool

    @property
    def input_widths(self) -> tuple[int, ...]:
        return (len(self.columns), self.action_width, len(self.columns))

    @property
    def outputs(self) -> tuple[Output, ...]:
        joints = Output((len(self.columns),))
        return (joints, joints, Output((len(self.arm_columns),)))

    def build(self, xp: Arrays, parameters: Values, model_class: type[Model]) -> RowFunction:
        def step(q: Array, action: Array, last_targets: Array) -> tuple[Array, ...]:
            bad = xp.any(is_not_finite(xp, action))
            value = xp.take(action, self.columns)
            if self.clipped:
                value = clamp(xp, value, -1.0, 1.0)
            value = xp.add_product(parameters["action_offset"], parameters["action_scale"], value)
            # The last target rather than the position, or a gripper would let go.
            held = q if self.relative_to == "position" else last_targets
            if self.relative_to != "zero":
                value = value + xp.take(held, self.drivers)
            targets = xp.add_product(parameters["offset"], parameters["multiplier"], value)
            arm_action = xp.where(bad, math.nan, xp.take(action, self.arm_columns))
            return xp.where(bad, held, targets), q, arm_action

        return step

    def probe_parameters(self) -> Parameters:
        names = ("action_scale", "action_offset", "multiplier", "offset")
        return {name: (0.2 * i + 0.3,) * len(self.columns) for i, name in enumerate(names)}

    def probe_inputs(self, rng: np.random.Generator, rows: int) -> list[Floats]:
        return [rng.uniform(-1.5, 1.5, (rows, width)) for width in self.input_widths]
