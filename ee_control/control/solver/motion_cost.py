"""Choose the answer of a search that misses its goal: the nearest one is not always the best.

Near a singular pose, the last millimetres can take a leap of the joints. And an arm that chases an
orientation far out of reach winds into its limits, from where no local search brings it back. So
each iterate has a cost beside its distance, and the least sum wins.

Most iterates cost nothing. Only when one does is the best before it kept, in ``Search.kept_*``.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ee_control.control.problem import Problem, Task, toward_middle
from ee_control.control.solver.search import Invariants, Prices, Search
from ee_control.program.arrays import Array, Arrays, Results

# A joint may change by this much for free, and by more as the tip moves further: in radians for
# each arm's length that it travels, and for each radian that it turns.
_FREE_RAD, _FREE_PER_LENGTH, _FREE_PER_TURN = 0.12, 14.0, 3.0
_LEAST_LENGTH_M = 0.05  # For a gantry or a wrist, whose links may have none.
# Each radian beyond that costs the first, in arm's lengths. The second is the most, so that an arm
# which only a leap can free takes it as soon as that gains more than millimetres.
_LEAP_COST, _MOST_LEAP_COST_M = 0.035, 0.012
_LANDED = (1.1e-4, 2e-4)  # Metres and radians. Such an answer is taken whatever it costs,
# unless it leaps by the first more than is free, around a joint within the second of its limit.
_LANDING_LEAP_RAD, _AT_LIMIT_RAD = 0.22, 0.01
# Nearing the limits costs in proportion to the start's rotation error, up to the second number.
# A metre of position error cancels the third, so that the hand always goes to its position.
_LIMIT_COST, _MOST_TURN_RAD, _RAD_PER_M = 2.0, 0.6, 10.0
# An arm with few joints nearly always misses its orientation. There, that cost may cancel all that
# the turn gains, but no more than this of what the position does.
_MOST_POSITION_COST_M = 1.5e-4
# A restart's answer costs the first, and the second for each squared radian that it moves.
_RESTART_COST_M, _RESTART_COST_PER_SQUARE_M = 1e-5, 0.004


def prices(xp: Arrays, problem: Problem, q: Array, lengths: Array, nominal_m: float) -> Prices:
    """From the ``(N,)`` joints and the ``(2 T,)`` weighted lengths at the start, and the length of
    the arm unless the problem has its own."""
    is_on, weight = xp.less(problem.max_joint_step, math.inf), problem.part_weights[1]
    tips = len(problem.variants)
    metres, turns = lengths if tips == 1 else xp.sum(xp.reshape(lengths, (tips, 2)))
    excess = xp.add_product(turns, -_RAD_PER_M * weight, metres)
    # Less rounding, which leaves a zero action without a cost.
    nearness = xp.clamp(excess - xp.eps**0.5, 0.0, _MOST_TURN_RAD * weight)
    nearness = nearness * xp.where(is_on, _LIMIT_COST, 0.0)
    if problem.length_m is None:
        length_m = max(nominal_m, _LEAST_LENGTH_M)
        free_rates = xp.constant((_FREE_PER_LENGTH / length_m, _FREE_PER_TURN) * tips)
        free_per_gain = xp.constant(min(_FREE_PER_LENGTH / length_m, _FREE_PER_TURN / 0.3))
    else:
        length_m = xp.maximum(problem.length_m, _LEAST_LENGTH_M)
        free_rates = xp.stack([_FREE_PER_LENGTH / length_m, xp.constant(_FREE_PER_TURN)] * tips)
        free_per_gain = xp.minimum(free_rates[0], _FREE_PER_TURN / 0.3)
    return Prices(
        xp.where(is_on, _LEAP_COST * length_m, 0.0),
        nearness,
        _nearness_to_limits(xp, problem, q),
        xp.less(xp.constant(0.0), nearness),
        turns,
        free_rates,
        free_per_gain,
    )


def account(
    xp: Arrays, before: Search, after: Search, fixed: Invariants, accepted: Array
) -> Search:
    """``after`` with its cost, and with ``before`` kept if that may yet be the answer."""
    move = _move_to(xp, after, fixed)
    is_leap = xp.less(move.surely_free_rad, move.largest_rad)
    has_cost = accepted & (is_leap | after.restarted | fixed.prices.charges_nearness)
    unchanged = xp.where(accepted, 0.0, before.cost)

    def costly() -> Results:
        is_best = xp.less(before.distance + before.cost, before.kept_distance + before.kept_cost)
        keeps = has_cost & is_best
        kept = [xp.where(keeps, *pair) for pair in zip(_latest(before), _kept(before))]
        cost = _cost(xp, after, fixed, move, kept[2])
        return xp.where(has_cost, cost, unchanged), *kept

    cost, q, error, distance, kept_cost = xp.only_if(
        has_cost, costly, lambda: (unchanged, *_kept(before))
    )
    return after._replace(
        cost=cost, kept_q=q, kept_error=error, kept_distance=distance, kept_cost=kept_cost
    )


def answer(xp: Arrays, last: Search, fixed: Invariants) -> Results:
    """The joints, error and distance of the last iterate, or of the kept one if that is better."""
    has_cost = xp.less(xp.constant(0.0), last.cost)

    def compared() -> Results:
        task, (lower, upper) = Task(xp, fixed.problem), fixed.problem.inner_limits
        landed = xp.constant(_LANDED * (len(last.lengths) // 2))
        misses = xp.any(xp.less(landed, task.lengths(task.unweighted(last.error))))
        at_limit = xp.any(xp.less(xp.minimum(last.q - lower, upper - last.q), _AT_LIMIT_RAD))
        leap = _leap(xp, last, fixed, _move_to(xp, last, fixed))
        leaps = at_limit & xp.less(xp.constant(_LANDING_LEAP_RAD), leap)
        gain = last.kept_distance - last.distance
        is_dearer = xp.unless(has_cost, xp.less(last.cost - last.kept_cost, gain))
        is_worse = is_dearer & (misses | leaps | xp.less(gain, 0.0))
        return tuple(xp.where(is_worse, *pair) for pair in zip(_kept(last)[:3], _latest(last)))

    return xp.only_if(has_cost, compared, lambda: _latest(last)[:3])


class _Move(NamedTuple):
    """From the start to an iterate."""

    joints: Array
    largest_rad: Array
    surely_free_rad: Array
    """What is free at least, as the tip has moved no less than the distance has fallen."""


def _move_to(xp: Arrays, at: Search, fixed: Invariants) -> _Move:
    joints, gain = at.q - fixed.first_q, fixed.first_distance - at.distance
    free = xp.add_product(xp.constant(_FREE_RAD), gain, fixed.prices.free_per_gain)
    return _Move(joints, xp.largest(xp.abs(joints)), free)


def _cost(xp: Arrays, at: Search, fixed: Invariants, move: _Move, best_distance: Array) -> Array:
    prices = fixed.prices
    of_leap = xp.clamp(prices.leap * _leap(xp, at, fixed, move), 0.0, _MOST_LEAP_COST_M)
    of_restart = xp.add_product(
        xp.constant(_RESTART_COST_M),
        xp.constant(_RESTART_COST_PER_SQUARE_M),
        xp.sum(move.joints * move.joints),
    )
    of_restart = xp.where(at.restarted, xp.minimum(of_restart, 0.5 * best_distance), 0.0)
    nearer = xp.maximum(_nearness_to_limits(xp, fixed.problem, at.q) - prices.first_nearness, 0.0)
    of_move = xp.maximum(of_leap, of_restart)  # They charge for the same move.
    if fixed.problem.rotation_tolerance is None:
        return xp.add_product(of_move, prices.nearness, nearer)
    turned = xp.maximum(prices.first_turns - xp.sum(at.lengths[1::2]), 0.0)
    return of_move + xp.minimum(prices.nearness * nearer, turned + _MOST_POSITION_COST_M)


def _leap(xp: Arrays, at: Search, fixed: Invariants, move: _Move) -> Array:
    """How much more than is free the fastest joint has changed."""
    task, tips = Task(xp, fixed.problem), len(fixed.problem.variants)
    travelled = task.lengths(task.unweighted(at.error - fixed.first_error))
    rates = fixed.prices.free_rates
    free = xp.sum(xp.add_product(xp.constant(_FREE_RAD / (2 * tips)), rates, travelled))
    return move.largest_rad - xp.maximum(free, move.surely_free_rad)


def _nearness_to_limits(xp: Arrays, problem: Problem, q: Array) -> Array:
    """Each joint adds 1 on a limit, and next to nothing in the middle half of its range."""
    way = toward_middle(problem, q)
    square = way * way
    return xp.sum(square * square)


def _latest(at: Search) -> Results:
    return at.q, at.error, at.distance, at.cost


def _kept(at: Search) -> Results:
    return at.kept_q, at.kept_error, at.kept_distance, at.kept_cost
