"""What the programs of dynamics and torque control share, and those behind ``Dynamics``."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ee_control.control.problem import (
    Arm,
    Problem,
    plain_problem,
)
from ee_control.control.term import Row, Spec, Stage, Terms, build
from ee_control.control.torque import parameters
from ee_control.control.torque.parameters import BODY_FRAMES, BODY_INERTIAS, GRAVITY, PAYLOAD
from ee_control.mechanics.dynamics import Inertias, Placed, RigidBodies
from ee_control.mechanics.kinematics import Model, joints_field, sample_joints
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Field, Numbers, RowFunction, Values
from ee_control.robot.inertia.multibody import Skeleton


@dataclass(frozen=True)
class RobotProgram:
    """The arm's chain has K joints, of which the first N get torques."""

    arm: Arm
    skeleton: Skeleton
    terms: Terms

    @property
    def arguments(self) -> tuple[Field, ...]:
        """The inputs that are not parameters."""
        return (joints_field(self.arm.chain),)

    @property
    def inputs(self) -> tuple[Field, ...]:
        return (*self.arguments, *self.terms.fields)

    @property
    def outputs(self) -> tuple[Field, ...]:
        raise NotImplementedError

    def build(self, xp: Arrays, model_class: Any) -> RowFunction:
        raise NotImplementedError

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        return {
            **{x.name: rng.uniform(-0.5, 0.5, (rows, *x.shape)) for x in self.arguments},
            **self.terms.probe_values(rng, rows),
            "q": sample_joints(self.arm.chain, rng, rows),
        }


def robot_of(
    spec: Spec, params: Iterable[Any], stages: Iterable[Stage] = ()
) -> tuple[tuple[Arm, Skeleton, Terms], dict[str, Any]]:
    """A ``RobotProgram``'s first fields, with these parameters and stages; and their values."""
    assert spec.skeleton is not None
    terms, values = build(spec, [parameters.body_frames(spec.skeleton), *params], stages)
    return (spec.arm, spec.skeleton, terms), values


def of_dynamics(spec: Spec) -> list[Any]:
    """The parameters that give the bodies' inertia and weight."""
    assert spec.skeleton is not None
    return [parameters.body_inertias(spec.skeleton), GRAVITY, PAYLOAD]


class Posed(NamedTuple):
    """One row's robot at its joint positions, and under its settings."""

    placed: Placed
    problem: Problem
    row: Row
    is_bad: Array
    """Whether a ``PerEnv`` had a bad value, which a harmless one has replaced."""


class Robot:
    def __init__(self, xp: Arrays, program: RobotProgram) -> None:
        self._xp, self._terms = xp, program.terms
        self._problem = plain_problem(xp, program.arm)
        self.bodies = RigidBodies(xp, program.skeleton, program.arm.joints)

    def posed(self, q: Array, values: Values) -> Posed:
        """At ``(K,)`` positions."""
        xp = self._xp
        row, problem = self._terms.set_up(xp, self._problem, (), values)
        if (frames := row.values.get(BODY_FRAMES)) is not None:
            last_rows = xp.constant((((0.0, 0.0, 0.0, 1.0),),) * len(frames))
            frames = xp.concat([xp.reshape(frames, (len(frames), 3, 4)), last_rows], axis=1)
        placed = self.bodies.place(q, frames, problem.variants[0].tool_in_tip)
        return Posed(placed, problem, row, row.is_invalid(xp.flags(False)))

    def inertias(self, posed: Posed) -> Inertias:
        table, payload = posed.row.values[BODY_INERTIAS], posed.row.values.get(PAYLOAD.name)
        return self.bodies.inertias(posed.placed, table, payload)


class MassMatrixProgram(RobotProgram):
    """A row with a bad ``PerEnv`` value gets NaN, as in inverse dynamics."""

    @property
    def outputs(self) -> tuple[Field, ...]:
        return (Field("mass_matrix", (self.arm.joints,) * 2),)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        robot = Robot(xp, self)

        def mass_matrix(values: Values) -> Values:
            posed = robot.posed(values["q"], values)
            matrix = robot.bodies.mass_matrix(posed.placed, robot.inertias(posed))
            return {"mass_matrix": xp.where(posed.is_bad, math.nan, matrix)}

        return mass_matrix


@dataclass(frozen=True)
class InverseDynamicsProgram(RobotProgram):
    at_rest: bool = False
    """Whether velocities and accelerations are zero, which leaves the gravity torques."""

    @property
    def arguments(self) -> tuple[Field, ...]:
        q = joints_field(self.arm.chain)
        return (q,) if self.at_rest else (q, Field("qd", q.shape), Field("qdd", q.shape))

    @property
    def outputs(self) -> tuple[Field, ...]:
        return (Field("torque", (self.arm.joints,)),)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        robot, zeros = Robot(xp, self), xp.constant((0.0,) * self.arm.joints)

        def torques(values: Values) -> Values:
            posed = robot.posed(values["q"], values)
            motion = values.get("qd", zeros), values.get("qdd", zeros)
            gravity, inertias = posed.row[GRAVITY], robot.inertias(posed)
            torque = robot.bodies.torques(posed.placed, inertias, gravity, *motion)
            return {"torque": xp.where(posed.is_bad, math.nan, torque)}

        return torques
