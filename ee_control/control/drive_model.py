"""A model of the simulator's drives, for an arm that tracks its set-points far more closely.

A policy has learnt how the simulated joints trail their targets. With stiffness K, damping D and
the mass matrix M, they obey ``M q̈ = K (target - q) - D q̇``. The set-points follow that model as
closely as the real arm's limits allow. It leaves out that M varies, and the drives' force limits.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from ee_control.control.parameters import Numeric, Use, supplied
from ee_control.control.substep import SUBSTEP_PERIOD
from ee_control.control.term import Row, Spec, State, Term
from ee_control.control.terms.joint_bounds import JointLimits
from ee_control.control.terms.motion_limits import LIMITS, MotionLimits
from ee_control.mechanics import jerk
from ee_control.program.arrays import Array, is_not_finite, pieces
from ee_control.program.fields import Values

DRIVE_LAGS, DRIVE_INERTIAS = "drive_lags", "drive_inertias"
"""The names under which a spec is given the ``(N,)`` D / K in s, and ``(N, N)`` K⁻¹ M in s²."""
TICK_PERIOD = supplied("tick_period", 0.1)
_ROBOTS_LIMITS = [replace(x, name=f"the robot's {x.name}", uses=Use.NONE) for x in LIMITS]


@dataclass(frozen=True)
class DriveModel(Term):
    """The last term of a tick. No setting turns it on, as a simulator has the drives itself.

    The terms before it go on only once in each of the simulator's substeps. At the robot's rate
    they would trail by some milliseconds more, and a plain delta mode would lose that motion.
    """

    before: tuple[State, ...]
    """Those of the terms before it."""

    STATE = "model_and_set_points"

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        """The settings of ``spec`` have the real arm's limits."""
        of_limits, joints = MotionLimits(self.arm).values(spec), self.arm.joints
        period_s, eye = spec[TICK_PERIOD.name], np.eye(joints)
        inertias = np.broadcast_to(spec[DRIVE_INERTIAS] or 0.0, eye.shape) / period_s
        # Implicit in the velocity, with the spring's force at the middle of the tick.
        lags_s = np.maximum(np.add(spec[DRIVE_LAGS], period_s / 2), period_s)
        per_error = np.linalg.inv(inertias + lags_s * eye)
        chain = self.arm.chain
        if (bounds := spec[JointLimits.name]) is None:
            bounds = np.array([chain.lower, chain.upper])[:, :joints]
        return {
            **{own: of_limits[param] for own, param in zip(_ROBOTS_LIMITS, LIMITS)},
            TICK_PERIOD: period_s,
            supplied("kept_velocity", 0.5 * eye): per_error @ inertias,
            supplied("velocity_per_error", eye): per_error,
            supplied("bounds", np.outer((-1, 1), np.ones(joints))): bounds,
        }

    @property
    def states(self) -> tuple[State, ...]:
        """The model's joints and their velocities, then the set-points' ``Motion``. And the seconds
        until the next substep."""
        return State(self.STATE, 6 * self.arm.joints), State("wait_s", 1)

    @staticmethod
    def positions(state: Tensor) -> tuple[Tensor, Tensor]:
        """The model's and the set-points', as views of ``(rows, 6 N)`` of its ``STATE``."""
        model, _, set_points, *_ = state.chunk(6, dim=1)
        return model, set_points

    def substep(self, row: Row, target: Array) -> tuple[Array, Values]:
        xp, values, period_s = row.xp, row.values, row[TICK_PERIOD]
        wait_s = row.last(self.states[1])
        substep_s = row[SUBSTEP_PERIOD] if self.before else period_s
        is_due = xp.less(wait_s[0], 0.5 * period_s)
        wait_s = wait_s - period_s + xp.where(is_due, substep_s, 0.0)
        before = {x.name: xp.where(is_due, values[x.name], row.last(x)) for x in self.before}
        if before:
            # A ramp through the middle of each of the simulator's steps, which would shake an arm.
            held, v, a = (before[x.name] for x in MotionLimits(self.arm).states[:3])
            half_s = 0.5 * substep_s
            target = held + v * half_s - (v + a * half_s) * (wait_s + 0.5 * period_s)

        q, last_v, *sent = pieces(row.last(self.states[0]), 6)
        v = xp.dot(values["kept_velocity"], last_v[None], 1)
        v = v + xp.dot(values["velocity_per_error"], (target - q)[None], 1)
        bounds = values["bounds"][0], values["bounds"][1]
        q = xp.clamp(q + v * period_s, *bounds)

        # The arm brakes at once, and does not wait for the model to.
        brakes = row.is_invalid(xp.any(is_not_finite(xp, values["q_target"])))
        ahead = jerk.Motion(xp.where(brakes, math.nan, q), v, (v - last_v) / period_s, None)
        limits = jerk.Limits(*(row[x] for x in _ROBOTS_LIMITS))
        now = jerk.follow(xp, jerk.Motion(*sent), ahead, limits, period_s, bounds)

        # All that is simulated then waits where the arm is.
        model = xp.where(brakes, now.position, q), xp.where(brakes, 0.0, v)
        states = {self.STATE: xp.concat([*model, *now]), self.states[1].name: wait_s}
        for state in self.before:
            at_rest = now.position if state.initial == "joints" else state.initial
            states[state.name] = xp.where(brakes, at_rest, before[state.name])
        return now.position, states
