"""One row's inverse kinematics problem: the arm, its bounds and weights, and the tips' errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple

import numpy as np

from ee_control.control.actions import PoseTarget
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import NOMINAL, Model, Pose, Variant
from ee_control.program.arrays import Array, Arrays, joined
from ee_control.robot.chain import Chain

WEIGHT_FOR_WHOLE_POSES, _WEIGHT_FOR_FEW_JOINTS = 0.3, 0.02
_NO_LIMIT = 1e9


class Arm(NamedTuple):
    """A chain, whose first N joints may move."""

    chain: Chain
    joints: int
    """N. The chain's other joints are locked: they are read, and never moved."""

    @property
    def joint_names(self) -> tuple[str, ...]:
        return self.chain.joint_names[: self.joints]

    @property
    def tips(self) -> int:
        return len(self.chain.tips)

    @property
    def is_carried(self) -> bool:
        """Whether a locked joint, such as a torso's, moves a tip too."""
        return max(self.chain._drivers) >= self.joints

    @property
    def has_few_joints(self) -> bool:
        """Whether too few of them move the tips to give each any pose."""
        return len(self.chain._drivers.intersection(range(self.joints))) < 6 * self.tips

    @property
    def usual_rotation_weight(self) -> float:
        """With too few joints for whole poses, position comes first."""
        return _WEIGHT_FOR_FEW_JOINTS if self.has_few_joints else WEIGHT_FOR_WHOLE_POSES


class Bounds(NamedTuple):
    """Each ``(N,)``, in radians or metres."""

    lower: Array
    upper: Array


class Middle(NamedTuple):
    """Of the joints' ranges. Each is ``(N,)``."""

    q: Array
    inverse_half_range: Array


class Problem(NamedTuple):
    """N counts the joints that may move, and T the tips. None means that a feature is off."""

    limits: Bounds
    """The joints' position limits."""
    inner_limits: Bounds
    """The same, less any margin."""
    middle: Middle
    """Of the inner limits."""
    variants: tuple[Variant, ...]
    """Each tip's tool and link dimensions."""
    part_weights: Array
    """``(2 T,)`` the weight of each tip's position error, then of its rotation error."""
    max_joint_step: Array = None
    """Radians or metres in one call."""
    axis_weights: Array | None = None
    """``(6 T,)``"""
    mobility: Array | None = None
    """``(N,)`` the inverse joint weights, scaled so that the largest is 1."""
    inverse_max_change: Array | None = None
    """``(N,)`` one over how far the velocity limits let each joint go in one call."""
    rotation_tolerance: Array | None = None
    """Radians. A row has not converged while a rotation error is greater."""
    centering: Array | None = None
    """1 if the first step leans toward the middle of the joints' ranges, else 0."""
    mostly_turns: Array | None = None
    """Whether the action does, where a goal is remembered and the error is not the action."""
    fixed_weight: Array | None = None
    """A ``rotation_weight`` that the user gave, which then alone decides what is missed."""

    @property
    def gives_way(self) -> bool:
        return self.fixed_weight is None


NullSpaceMove = Callable[[Callable[[Array], Array]], Sequence[Array]]
"""Given the projection onto the null space, the terms' ``(N,)`` joint changes in it."""


class Request(NamedTuple):
    """What a solver is given."""

    problem: Problem
    start: Array
    """``(N,)``"""
    q_locked: Array
    box: Bounds | None
    tips: Sequence[Pose]
    """At ``start``, like the ``(N, 6)`` transposed Jacobians."""
    jacobians_t: Sequence[Array]
    targets: Sequence[PoseTarget]
    null_space: NullSpaceMove


class Solved(NamedTuple):
    """What a solver returns. None stands for what it does not know."""

    q: Array
    """``(N,)``"""
    error: Array | None = None
    """``(6 T,)`` the task's error there."""
    converged: Array | None = None
    """By a measure of the solver's own."""
    may_be_reachable: Array | None = None
    """Whether the search ended at the tolerance, or ran out of iterations well on its way."""


class JointMove(NamedTuple):
    """What a solver has found, for the terms to filter. Positions are ``(N,)``."""

    measured: Array
    """The joints as they are, within their limits."""
    start: Array
    """Where the solver began: ``measured``, moved out of any margin."""
    target: Array
    q_locked: Array
    box: Bounds | None
    """What the limits and the step bound allow, under a preset that has them."""
    is_slowed: Array | None = None
    """Whether a velocity limit has changed ``target``."""
    is_blocked: Array | None = None
    """Whether something in the way has."""


def plain_problem(xp: Arrays, arm: Arm) -> Problem:
    """Before any term."""
    sides = (arm.chain.lower, arm.chain.upper)
    limits = Bounds(*(xp.constant(np.array(side[: arm.joints])) for side in sides))
    part_weights = xp.constant((1.0, arm.usual_rotation_weight) * arm.tips)
    return Problem(limits, limits, middle_of(xp, limits), (NOMINAL,) * arm.tips, part_weights)


def start_of_search(xp: Arrays, problem: Problem, q: Array) -> tuple[Array, Array, Bounds | None]:
    """``(N,)`` joints within their limits, the same out of any margin, and the box that the limits
    and the step bound put on a target. Stock's solvers have neither."""
    if problem.max_joint_step is None:
        return q, q, None
    q = xp.clamp(q, *problem.limits)
    lowest, highest = q - problem.max_joint_step, q + problem.max_joint_step
    lower, upper = problem.inner_limits
    if problem.inner_limits is problem.limits:
        return q, q, Bounds(xp.maximum(lowest, lower), xp.minimum(highest, upper))
    # A joint that is inside its margin leaves it no faster than the step bound allows.
    box = Bounds(xp.clamp(lower, lowest, highest), xp.clamp(upper, lowest, highest))
    return q, xp.clamp(q, *box), box


def evaluate(
    xp: Arrays, models: Sequence[Model], problem: Problem, q: Array, q_locked: Array
) -> tuple[list[Pose], list[Array]]:
    """Each tip's pose and ``(N, 6)`` transposed Jacobian, at the ``(N,)`` joints that may move."""
    whole = xp.concat([q, q_locked]) if len(q_locked) else q
    tips, each = zip(*(x.evaluate(whole, variant) for x, variant in zip(models, problem.variants)))
    return list(tips), [
        jacobian_t[: len(q)] if len(q_locked) else jacobian_t for jacobian_t in each
    ]


def share_of_velocity_limit(xp: Arrays, problem: Problem, change: Array) -> Array:
    """The most of its velocity limit that any joint needs for this ``(N,)`` change in one call."""
    return xp.largest(xp.abs(change) * problem.inverse_max_change)


def middle_of(xp: Arrays, limits: Bounds) -> Middle:
    lower, upper = (xp.clamp(side, -_NO_LIMIT, _NO_LIMIT) for side in limits)
    return Middle(0.5 * (lower + upper), 2.0 / (upper - lower + xp.eps))


def toward_middle(problem: Problem, q: Array) -> Array:
    """``(N,)`` from 1 on a joint's lower limit to -1 on its upper one, and about 0 without any."""
    return (problem.middle.q - q) * problem.middle.inverse_half_range


class Task:
    """The T tips' errors and Jacobians as one system of 6 T rows, under the weights of its axes.

    A *part* is three rows: the translation of one tip, or its rotation.
    """

    def __init__(self, xp: Arrays, problem: Problem) -> None:
        self._xp, self._parts = xp, 2 * len(problem.variants)
        self._part_weights, self._weights = problem.part_weights, problem.axis_weights
        self._rotation_tolerance = problem.rotation_tolerance

    def system(
        self, moves: Sequence[tuple[Array, Array]], jacobians_t: Sequence[Array]
    ) -> tuple[Array, Array, Array]:
        """The ``(6 T,)`` error, its parts' weighted lengths, and its ``(N, 6 T)`` jacobian_t.

        ``moves`` has each tip's translation and quaternion to its goal.
        """
        xp, twists, lengths = self._xp, [], []
        for translation, turn in moves:
            vector, half_angle = rotations.to_vector_and_half_angle(xp, turn)
            twists.append(xp.concat([translation, vector]))
            # The next iteration waits for these, and the angle is known sooner than a norm.
            lengths += [xp.soft_norm(translation), half_angle + half_angle]
        if self._weights is None:
            return (
                joined(xp, twists),
                self._part_weights * xp.stack(lengths),
                joined(xp, jacobians_t, 1),
            )
        error = self._weights * joined(xp, twists)
        exact = [self._of_rotation_vector(*pair) for pair in zip(twists, jacobians_t)]
        return error, self._part_weights * self.lengths(error), self._weights * joined(xp, exact, 1)

    def _of_rotation_vector(self, twist: Array, jacobian_t: Array) -> Array:
        """How the joints change the error's rotation vector, which is not their angular velocity
        once a freed axis lets that vector stay long. This is SO(3)'s inverse right Jacobian."""
        xp, angular = self._xp, jacobian_t[:, 3:]
        vector = xp.stack([twist[3:]] * len(jacobian_t))
        square = xp.sum(twist[3:] * twist[3:])
        once = xp.cross(vector, angular, axis=1)
        second_order = (1 / 12 + square * (1 / 720 + square / 30240)) * xp.cross(vector, once, 1)
        return xp.concat([jacobian_t[:, :3], angular + 0.5 * once + second_order], axis=1)

    def lengths(self, error: Array) -> Array:
        """``(2 T,)``: each part's length."""
        return self._xp.soft_norm(self._xp.reshape(error, (self._parts, 3)), axis=1)

    def distance(self, error: Array) -> Array:
        return self._xp.sum(self._part_weights * self.lengths(error))

    def is_beyond(self, tolerance: Array, distance: Array, lengths: Array) -> Array:
        """Whether a row has yet to converge. ``lengths`` are weighted, and sum to ``distance``."""
        xp, is_far = self._xp, self._xp.less(tolerance, distance)
        if self._rotation_tolerance is None:
            return is_far
        return is_far | xp.less(
            self._rotation_tolerance * self._part_weights[1], xp.largest(lengths[1::2])
        )

    def unweighted(self, error: Array) -> Array:
        """In metres and radians again, and zero along freed axes."""
        xp, weights = self._xp, self._weights
        if weights is None:
            return error
        return error * (1.0 / xp.where(xp.less(xp.constant(0.0), weights), weights, 1.0))
