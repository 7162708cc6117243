"""Move a joint target the least that clears the way to it: first for the tips, then for the joints.

Each iteration checks the way. If it is not clear, the worst pair becomes a linear inequality, and a
small quadratic program with the last few of those gives the next target. Only a target whose way
has been checked is ever returned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ee_control.control.collision.sweep import Robot, Start
from ee_control.control.problem import Bounds, Problem, Task, evaluate
from ee_control.mechanics.kinematics import Model, Pose, move_between
from ee_control.program.arrays import Array, Arrays, Results, gram, pieces

_CORRECTIONS, _HALVINGS = 8, 3
ITERATIONS = 1 + _CORRECTIONS + _HALVINGS
_INEQUALITIES, _SWEEPS = 4, 4
# An inequality is linear and the arm is not, so it asks for more: metres, and a share of the depth.
_BUFFER_M, _BUFFER_SHARE = 5e-4, 0.05
# A blocked hand must not tilt to get a little further, as a delta mode would keep each tilt.
_ROTATION_STIFFNESS = 5.0
_LEAST_DAMPING, _DAMPING_PER_SQUARE_M, _DAMPING_ON_BOUND = 2e-4, 0.3, 1e3
# A joint move that is free by the inequalities is not free by the arm's curvature, and the tips'
# miss is what that gets multiplied by.
_DAMPING_PER_MISS_M = 0.3
_MOST_CORRECTION_RAD = 0.5
# Least squares would trade the move along a surface for a little of a deep push into it. So the
# wished position follows most of the first correction's way back.
_GIVEN_UP_SHARE = 0.7
_NEAR_M, _NO_MISS = 0.05, 1e9
# A clear target is final once a correction would move the tips by less: metres, and a share of
# what they miss.
_SETTLED_M, _SETTLED_SHARE = 3e-5, 0.03


class _Search(NamedTuple):
    active: Array
    candidate: Array
    """``(N,)`` the target to check next."""
    clear: Array
    """``(N,)`` the best one whose way was clear, at first the start."""
    clear_miss: Array
    """How far its tips are from the wished poses."""
    on_bound: Array
    gradients: Array
    """``(K, N)``. With the next, the inequalities ``gradients @ (target - start) >= floors``."""
    floors: Array
    given_up: Array
    """``(T, 3)`` how far the wished positions have been moved out of what blocks them."""
    most_retreat_m: Array
    """After the first check, no more than the pair that blocked it has to retreat."""
    iterations: Array


class _Invariants(NamedTuple):
    problem: Problem
    box: Bounds
    q: Array
    q_locked: Array
    start: Start
    wished: tuple[Pose, ...]
    """The tips at the target that knows no obstacles."""


def avoid(
    xp: Arrays,
    robot: Robot,
    models: Sequence[Model],
    problem: Problem,
    box: Bounds,
    start: Start,
    joints: tuple[Array, Array, Array],
    at_most: Array,
) -> tuple[Array, Array]:
    """The ``(N,)`` target, and whether it is not the wished one. ``joints`` has the start, the
    locked joints and that target."""
    q, q_locked, target = joints
    wished = tuple(evaluate(xp, models, problem, target, q_locked)[0])
    first = _Search(
        active=xp.flags(True),
        candidate=target,
        clear=q,
        clear_miss=xp.constant(_NO_MISS),
        on_bound=xp.flags(False, (len(q),)),
        gradients=xp.constant(((0.0,) * len(q),) * _INEQUALITIES),
        floors=xp.constant((0.0,) * _INEQUALITIES),
        given_up=xp.constant(((0.0,) * 3,) * len(models)),
        most_retreat_m=xp.constant(robot.drives.most_retreat_m),
        iterations=xp.constant(0.0),
    )

    def iteration(at: _Search, fixed: _Invariants) -> _Search:
        return _iteration(xp, robot, models, at, fixed)

    fixed = _Invariants(problem, box, q, q_locked, start, wished)
    found = xp.iterate(iteration, first, fixed, at_most).clear
    return found, xp.any(xp.not_equal(found, target))


def _iteration(
    xp: Arrays, robot: Robot, models: Sequence[Model], at: _Search, fixed: _Invariants
) -> _Search:
    change = at.candidate - fixed.q
    is_first, may_correct = (xp.less(at.iterations, x) for x in (1.0, float(_CORRECTIONS)))
    least_m = xp.where(is_first, 0.0, -_NEAR_M)
    worst = robot.worst(fixed.start, change, least_m, at.active)
    is_clear = at.active & xp.less_equal(worst.depth, 0.0)
    is_clear = is_clear & xp.less(xp.sum(xp.abs(change)), xp.constant(1e6))
    goes_on = xp.unless(at.active, is_clear & is_first)
    zero = xp.constant(0.0)
    unchanged: Results = (at.candidate, at.on_bound, at.gradients, at.floors, at.given_up)
    unchanged += (at.most_retreat_m, xp.flags(False), zero)

    def corrected() -> Results:
        is_near, nothing = xp.less(least_m, worst.depth), (least_m, 0.0, 0.0, 0.0)
        linear = zip((*robot.linearised(fixed.start, change, worst), worst.within_m), nothing)
        depth, gradient, normal, within_m = (xp.where(is_near, *each) for each in linear)
        retreat_m = xp.minimum(within_m, at.most_retreat_m)
        buffer_m = _BUFFER_M + _BUFFER_SHARE * xp.abs(depth) + retreat_m
        floor = xp.sum(gradient * change) + depth + buffer_m
        # Once the way is clear, the nearest pair is most likely the last one, and is seen better.
        gradients, floors = (
            xp.concat([xp.stack([new]), xp.where(is_clear, old[1:], old[:-1])])
            for new, old in ((gradient, at.gradients), (floor, at.floors))
        )
        lacks = floors - xp.sum(gradients * change, axis=1)
        step, tips_move, miss = _correction(xp, models, at, fixed, depth, gradients, lacks)
        is_settled = xp.less(xp.soft_norm(tips_move), _SETTLED_M + _SETTLED_SHARE * miss)
        backward = xp.stack(
            [xp.sum(x[:3] * normal) * normal for x in pieces(tips_move, len(models))]
        )
        given_up = xp.where(is_first, _GIVEN_UP_SHARE * backward, at.given_up)
        wished = at.candidate + step
        candidate = xp.clamp(wished, *fixed.box)
        on_bound = at.on_bound | xp.not_equal(wished, candidate)
        candidate = xp.where(may_correct, candidate, fixed.q + 0.5 * change)
        most_m = xp.where(is_first, retreat_m, at.most_retreat_m)
        results = (candidate, on_bound, gradients, floors, given_up, most_m, is_settled, miss)
        return tuple(xp.where(goes_on, *each) for each in zip(results, unchanged))

    candidate, on_bound, gradients, floors, given_up, most_retreat_m, is_settled, miss = xp.only_if(
        goes_on, corrected, lambda: unchanged
    )
    is_better = is_clear & xp.less(miss, at.clear_miss)
    clear_miss = xp.where(is_better, miss, at.clear_miss)
    is_done = is_clear & (is_settled | ~is_better)
    is_done = is_done | xp.unless(xp.less(clear_miss, _NO_MISS), may_correct)
    return _Search(
        active=xp.unless(goes_on, is_done),
        candidate=candidate,
        clear=xp.where(is_better, at.candidate, at.clear),
        clear_miss=clear_miss,
        on_bound=on_bound,
        gradients=gradients,
        floors=floors,
        given_up=given_up,
        most_retreat_m=most_retreat_m,
        iterations=at.iterations + 1.0,
    )


def _correction(
    xp: Arrays,
    models: Sequence[Model],
    at: _Search,
    fixed: _Invariants,
    depth: Array,
    gradients: Array,
    lacks: Array,
) -> Results:
    """The ``(N,)`` damped step toward the wished poses for which ``gradients @ step >= lacks``;
    the tips' weighted ``(6 T,)`` move in it; and how far they are from those poses."""
    problem, tips = fixed.problem, len(models)
    poses, jacobians_t = evaluate(xp, models, problem, at.candidate, fixed.q_locked)
    goals = (Pose(x.position + shift, x.quaternion) for x, shift in zip(fixed.wished, at.given_up))
    moves = [move_between(xp, *pair) for pair in zip(poses, goals)]
    error, _, jacobian_t = Task(xp, problem).system(moves, jacobians_t)
    weights = problem.part_weights * xp.constant((1.0, _ROTATION_STIFFNESS) * tips)
    weights = xp.take(weights, tuple(row // 3 for row in range(6 * tips)))
    error, jacobian_t = weights * error, weights * jacobian_t
    miss = xp.soft_norm(error)

    damping = _LEAST_DAMPING + _DAMPING_PER_SQUARE_M * depth * depth + _DAMPING_PER_MISS_M * miss
    damping = damping if problem.mobility is None else damping / problem.mobility
    damping = xp.where(at.on_bound, _DAMPING_ON_BOUND, damping)
    hessian = gram(xp, xp.transpose(jacobian_t))
    step = xp.solve_damped(hessian, damping, xp.sum(jacobian_t * error, axis=1))
    responses = xp.stack([xp.solve_damped(hessian, damping, row) for row in gradients])

    # Projected Gauss-Seidel on the inequalities' multipliers.
    couplings = xp.sum(responses[:, None] * gradients, axis=2)
    rates = [1.0 / (couplings[k, k] + 1e-6) for k in range(_INEQUALITIES)]
    lacks = lacks - xp.sum(gradients * step, axis=1)
    multipliers = [xp.constant(0.0)] * _INEQUALITIES
    for k in list(range(_INEQUALITIES)) * _SWEEPS:
        multiplier = xp.maximum(xp.add_product(multipliers[k], lacks[k], rates[k]), 0.0)
        lacks, multipliers[k] = lacks - (multiplier - multipliers[k]) * couplings[k], multiplier
    step = step + xp.sum(responses * xp.stack(multipliers)[:, None])
    step = step * (1.0 / xp.maximum(xp.largest(xp.abs(step)) * (1.0 / _MOST_CORRECTION_RAD), 1.0))
    return step, xp.sum(jacobian_t * step[:, None]), miss
