"""Stock's joint position controllers as a program, so that a gripper needs no launch of its own."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ee_control.control.actions import onto_bounds
from ee_control.control.step import StepProgram
from ee_control.mechanics.kinematics import Model
from ee_control.program.arrays import Arrays, is_not_finite
from ee_control.program.fields import Field, Numbers, RowFunction, Values


@dataclass(frozen=True)
class GripperProgram:
    """From the whole robot's action to the targets of K joints, and the arm's part of the action.

    In a row whose action is not finite the joints keep their targets, and the arm's part is NaN so
    that the arm stays still too.
    """

    action_width: int
    arm_columns: range
    own_columns: range
    columns: tuple[int, ...]
    """For each joint, which of ``own_columns`` moves it."""
    drivers: tuple[int, ...]
    """For each joint, the one that it mimics, which may be itself."""
    mimics: tuple[int, ...]
    """The joints that have a multiplier and an offset."""
    relative_to: Literal["zero", "position", "target"]
    normalized: bool

    @property
    def inputs(self) -> tuple[Field, ...]:
        joints, own, mimics = ((len(x),) for x in (self.columns, self.own_columns, self.mimics))
        fields = [Field("q", joints, "joints"), Field("action", (self.action_width,))]
        fields.append(Field("last_q_target", joints))
        if self.normalized:
            fields += [Field("action_low", own, "per_env"), Field("action_high", own, "per_env")]
        if self.mimics:
            fields += [Field("multiplier", mimics, "per_env"), Field("offset", mimics, "per_env")]
        return tuple(fields)

    @property
    def outputs(self) -> tuple[Field, ...]:
        joints, arm = (len(self.columns),), (len(self.arm_columns),)
        return (Field("q_target", joints), Field("q_measured", joints), Field("arm_action", arm))

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        joints = range(len(self.columns))
        # A mimic joint's target comes after those of all K joints.
        sources = tuple(
            len(joints) + self.mimics.index(j) if j in self.mimics else j for j in joints
        )

        def step(values: Values) -> Values:
            q, action = values["q"], values["action"]
            bad = xp.any(is_not_finite(xp, action))
            own = xp.take(action, tuple(self.own_columns))
            if self.normalized:
                own = onto_bounds(xp, own, values["action_low"], values["action_high"])
            targets = xp.take(own, self.columns)
            # The last target rather than the position, or a gripper would let go.
            fallback_q = q if self.relative_to == "position" else values["last_q_target"]
            if self.relative_to != "zero":
                targets = targets + xp.take(fallback_q, self.drivers)
            if self.mimics:
                driving = xp.take(targets, self.mimics)
                coupled = xp.add_product(values["offset"], values["multiplier"], driving)
                targets = xp.take(xp.concat([targets, coupled]), sources)
            return {
                "q_target": xp.where(bad, fallback_q, targets),
                "q_measured": q,
                "arm_action": xp.where(bad, math.nan, xp.take(action, tuple(self.arm_columns))),
            }

        return step

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        return {x.name: rng.uniform(-1.5, 1.5, (rows, *x.shape)) for x in self.inputs}


_OF_GRIPPER = "gripper_"


@dataclass(frozen=True)
class ArmAndGripperProgram:
    """Both in one. ``q`` has the arm's N joints, the gripper's K, and then the arm's locked ones.

    The gripper's other fields have ``gripper_`` before their names, and come after the arm's.
    """

    arm: StepProgram
    gripper: GripperProgram

    @property
    def inputs(self) -> tuple[Field, ...]:
        (q, _, *of_arm), (own_q, action, *own) = self.arm.inputs, self.gripper.inputs
        return (q._replace(shape=(q.size + own_q.size,)), action, *of_arm, *map(_renamed, own))

    @property
    def outputs(self) -> tuple[Field, ...]:
        targets = Field("drive_targets", (self.arm.arm.joints + len(self.gripper.columns),))
        return (targets, *self.arm.outputs, *map(_renamed, self.gripper.outputs[:2]))

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        of_arm, of_gripper = (x.build(xp, model_class) for x in (self.arm, self.gripper))
        first, end = self.arm.arm.joints, self.outputs[0].size

        def step(values: Values) -> Values:
            q, own = (
                values["q"],
                {x.name: values[_renamed(x).name] for x in self.gripper.inputs[2:]},
            )
            gripper = of_gripper({**own, "q": q[first:end], "action": values["action"]})
            q = xp.concat([q[:first], q[end:]]) if len(q) > end else q[:first]
            arm = of_arm({**values, "q": q, "action": gripper["arm_action"]})
            targets = xp.concat([arm["q_target"], gripper["q_target"]])
            return {"drive_targets": targets, **arm, **_with_new_names(gripper)}

        return step

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        arm, gripper = (x.probe_values(rng, rows) for x in (self.arm, self.gripper))
        q = np.insert(arm["q"], [self.arm.arm.joints], gripper["q"], axis=1)
        return {**arm, **_with_new_names(gripper), "q": q, "action": gripper["action"] / 3}


def _renamed(field: Field) -> Field:
    return field._replace(name=_OF_GRIPPER + field.name)


def _with_new_names(values: Values) -> Values:
    return {_OF_GRIPPER + name: value for name, value in values.items()}
