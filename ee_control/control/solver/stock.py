"""The two solvers of stock ManiSkill, for the presets that reproduce it.

With many environments it takes one damped step. With one, it runs closed-loop inverse kinematics
(CLIK) on the frame of the last joint. Each iteration takes a tenth of a damped Newton step, and the
first iterate within the tolerance is the answer. So the hand ends about 0.1 mm short of every goal,
which actions recorded with stock make up for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ee_control.control.problem import Problem, Request, Solved, evaluate
from ee_control.control.solver import Solver, tolerance_m
from ee_control.control.term import Spec
from ee_control.mechanics import jacobian, rotations
from ee_control.mechanics.kinematics import Model, Pose
from ee_control.program.arrays import Array, Arrays, gram
from ee_control.program.fields import Numbers, Values

_STEP_SIZE, _DAMPING, _ITERATIONS, _TOLERANCE = 0.1, 1e-6, 100, 1e-4
# (1 - (θ/2) cot(θ/2)) / θ² in powers of θ². The closed form cancels at the usual small angles.
_LOGARITHM_SERIES = (1 / 12, 1 / 720, 1 / 30240, 1 / 1209600, 1 / 47900160, 691 / 1307674368000)

SOLVER_TYPES = ("levenberg_marquardt", "pseudo_inverse")
"""Of ManiSkill's ``delta_solver_config``, for the single step."""
_SINGLE_STEP_DAMPING = 1e-4


def _single_step_uniforms(spec: Spec, eps: float) -> Numbers:
    """The pseudo-inverse is the damped step's limit; one epsilon keeps it finite when singular."""
    damping = eps if spec["solver_type"] == "pseudo_inverse" else _SINGLE_STEP_DAMPING
    return {"damping": damping, "tolerance": tolerance_m(spec, eps)}


def _single_step(
    rows: int, xp: Arrays, values: Values, models: Sequence[Model], request: Request
) -> Solved:
    """Stock takes the turn's Euler angles for a twist. With 3 ``rows``, the orientation is free."""
    (target,), (jacobian_t,) = request.targets, request.jacobians_t
    euler = (
        rotations.to_euler_xyz(xp, target.turn) if target.euler_xyz is None else target.euler_xyz
    )
    move = xp.concat([target.translation, euler])
    jacobian_t = jacobian_t if rows == 6 else jacobian_t[:, :rows]
    return Solved(request.start + joint_change(xp, jacobian_t, move, values["damping"]))


def joint_change(xp: Arrays, jacobian_t: Array, move: Array, damping: Array) -> Array:
    """``(JᵀJ + damping I)⁻¹ Jᵀ e`` as ``(N,)``, from the ``(N, 6)`` transpose of ``J``.

    Given only ``(N, 3)``, it solves for the position alone.
    """
    error = move[: len(jacobian_t[0])]
    diagonal = damping * xp.constant((1.0,) * min(len(jacobian_t), len(error)))
    # The two forms are equal, but only the smaller Gram matrix has full rank.
    if len(jacobian_t) < len(error):
        gradient = xp.sum(jacobian_t * error, axis=1)
        return xp.solve_damped(gram(xp, xp.transpose(jacobian_t)), diagonal, gradient)
    return xp.sum(jacobian_t * xp.solve_damped(gram(xp, jacobian_t), diagonal, error), axis=1)


def _closed_loop_uniforms(spec: Spec, eps: float) -> Numbers:
    """A row stops within ``tolerance``, and stays still unless it ends within ``accepted``."""
    tolerance = spec["tolerance"] or _TOLERANCE
    return {
        "damping": _DAMPING,
        "max_iterations": _ITERATIONS,
        "tolerance": tolerance,
        "accepted": tolerance,
    }


class _Iterate(NamedTuple):
    active: Array
    q: Array
    """``(N,)``"""
    twist: Array
    """``(6,)`` from the last joint's frame to its goal, in base axes."""
    jacobian_t: Array
    """``(N, 6)`` of that frame."""


class _Invariants(NamedTuple):
    problem: Problem
    q_locked: Array
    joint_in_tip: Array
    """``(3,)`` the last joint's origin."""
    goal_position: Array
    """``(3,)`` of the last joint."""
    turn_to_goal: Array
    """``(4, 4)``"""


def _closed_loop(xp: Arrays, values: Values, models: Sequence[Model], request: Request) -> Solved:
    """For one tip: the joints that reach the goal, or else the start."""

    def is_far(twist: Array) -> Array:
        """Not for a NaN, so that a row which has overflowed stops."""
        return xp.less_equal(values["tolerance"], xp.soft_norm(twist))

    def iteration(at: _Iterate, fixed: _Invariants) -> _Iterate:
        # Stock also multiplies the Jacobian by that of the logarithm. That matrix maps the twist
        # to itself, so it acts only through the damping, at poses within 1e-3 of singular.
        change = joint_change(xp, at.jacobian_t, at.twist, values["damping"])
        q = xp.where(at.active, xp.add_product(at.q, xp.constant(_STEP_SIZE), change), at.q)
        (tip,), (jacobian_t,) = evaluate(xp, models, fixed.problem, q, fixed.q_locked)
        twist, jacobian_t = _at_last_joint(xp, fixed, tip, jacobian_t)
        twist = xp.where(at.active, twist, at.twist)
        return _Iterate(is_far(twist), q, twist, jacobian_t)

    goal = request.targets[0].goal
    joint_in_tip = models[0].last_joint_in_tip(request.problem.variants[0])
    fixed = _Invariants(
        request.problem,
        request.q_locked,
        joint_in_tip,
        goal.position + _in_base_axes(xp, goal, joint_in_tip),
        rotations.turn_to(xp, goal.quaternion),
    )
    twist, jacobian_t = _at_last_joint(xp, fixed, request.tips[0], request.jacobians_t[0])
    first = _Iterate(is_far(twist), request.start, twist, jacobian_t)
    last = xp.iterate(iteration, first, fixed, values["max_iterations"])
    converged = xp.less(xp.soft_norm(last.twist), values["accepted"])
    return Solved(xp.where(converged, last.q, request.start), converged=converged)


def _in_base_axes(xp: Arrays, tip: Pose, vector: Array) -> Array:
    return rotations.rotate(xp, rotations.normalize(xp, tip.quaternion), vector)


def _at_last_joint(
    xp: Arrays, fixed: _Invariants, tip: Pose, jacobian_t: Array
) -> tuple[Array, Array]:
    """The twist to the goal, which is the logarithm in SE(3), and the transposed Jacobian."""
    lever = _in_base_axes(xp, tip, fixed.joint_in_tip)
    turn = xp.sum(fixed.turn_to_goal * tip.quaternion, axis=1)
    rotation = rotations.to_vector_and_half_angle(xp, turn)[0]
    translation = fixed.goal_position - (tip.position + lever)
    square, factor = xp.sum(rotation * rotation), xp.constant(_LOGARITHM_SERIES[-1])
    for coefficient in reversed(_LOGARITHM_SERIES[:-1]):
        factor = xp.add_product(xp.constant(coefficient), square, factor)
    once = xp.cross(rotation, translation)
    linear = xp.add_product(translation - 0.5 * once, factor, xp.cross(rotation, once))
    return xp.concat([linear, rotation]), jacobian.at_offset(xp, jacobian_t, lever)


SINGLE_STEP, SINGLE_STEP_TO_POSITION = (
    Solver(
        partial(_single_step, rows),
        _single_step_uniforms,
        {"damping": 0.1, "tolerance": 1e-5},
        takes_one_step=True,
    )
    for rows in (6, 3)
)
CLOSED_LOOP = Solver(
    _closed_loop,
    _closed_loop_uniforms,
    # Any answer is accepted, or every row would fail and show only its start.
    {"damping": 0.1, "max_iterations": 2, "tolerance": _TOLERANCE, "accepted": math.inf},
)
