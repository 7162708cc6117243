"""The default solver's state, and the policies that steer it: active set, centering, restart."""

from __future__ import annotations

import math
from typing import NamedTuple

from ee_control.control.problem import Bounds, Problem, toward_middle
from ee_control.program.arrays import Array, Arrays, Results

# What one row of the default solver carries from iteration to iteration, and what stays fixed.
#
# N counts the joints that may move, L the locked ones, and T the tips.


FIRST_DAMPING_SCALE = 0.2


class Search(NamedTuple):
    active: Array
    q: Array
    """``(N,)`` the last joints that were accepted."""
    error: Array
    """``(6 T,)`` the task's error there."""
    lengths: Array
    """``(2 T,)`` the weighted lengths of each tip's position error and rotation error."""
    distance: Array
    """Their sum, which the search lowers."""
    jacobian_t: Array
    """``(N, 6 T)``"""
    damping_scale: Array
    last_candidate: Array
    """``(N,)`` the joints that the last iteration tried."""
    active_set: Array
    """``(N,)`` flags: the joints that it pushed into a bound."""
    restarting: Array
    """Whether the next iteration is the restart."""
    restarted: Array
    iterations: Array
    cost: Array
    """Metres: what ``motion_cost`` holds against ``q``."""
    kept_q: Array
    """With the next three, the best iterate before the last one that had a cost."""
    kept_error: Array
    kept_distance: Array
    kept_cost: Array


class Prices(NamedTuple):
    """What ``motion_cost`` charges one row."""

    leap: Array
    """Metres for each radian."""
    nearness: Array
    """Metres for each unit by which the nearness to the limits passes ``first_nearness``."""
    first_nearness: Array
    charges_nearness: Array
    """Whether that price is above zero."""
    first_turns: Array
    """The start's weighted rotation error."""
    free_rates: Array
    """``(2 T,)`` the radians that a joint may move for each metre and radian of a tip's move."""
    free_per_gain: Array
    """The fewest of those that a metre less of distance implies."""


class Invariants(NamedTuple):
    problem: Problem
    box: Bounds
    """What the limits and the step bound allow."""
    q_locked: Array
    """``(L,)``"""
    goal_positions: Array
    """``(3 T,)``"""
    turns_to_goals: Array
    """``(4 T, 4)``, from ``rotations.turn_to``."""
    inverse_square_weights: Array
    """``(2 T,)`` Dividing a part's damping by its weight squared equals weighting its rows."""
    least_damping: Array
    """Before that division."""
    rounding: Array
    """How far from its goal rounding alone can leave a row."""
    largest_offset: Array
    """Of a joint, at a restart."""
    half_way: Array
    """The distance above which a row may restart."""
    first_q: Array
    """With the next two, where the search began."""
    first_error: Array
    first_distance: Array
    prices: Prices
    lean: Array | None
    """``(N,)`` from ``centering.lean``."""


# Keep a damped step inside the box of joint bounds.
#
# A joint that a step pushes into a bound joins the *active set*. The next step leaves it on that
# bound, and the other joints make up the rest.


_ON_BOUND = 1e-4  # Nearer than this, a joint would shorten the step to nothing.


def reduced_system(xp: Arrays, at: Search) -> Results:
    """The ``(6 T,)`` error that is left for the free joints, and their ``(N, 6 T)`` jacobian_t."""

    def reduced() -> Results:
        forced = xp.where(at.active_set, at.last_candidate - at.q, 0.0)
        remaining = at.error - xp.sum(at.jacobian_t * forced[:, None])
        return remaining, xp.where(at.active_set[:, None], 0.0, at.jacobian_t)

    return xp.only_if(at.active_set, reduced, lambda: (at.error, at.jacobian_t))


def bounded_step(
    xp: Arrays, at: Search, fixed: Invariants, change: Array, clamped: Array, is_cut: Array
) -> tuple[Array, Array]:
    """The ``(N,)`` joints to try, and the next active set. ``clamped`` is ``q + change``, boxed,
    and ``is_cut`` flags the joints that this has changed.

    For a joint in the active set, ``change`` is its Lagrange multiplier. It stays in the set while
    that points past the same bound. Moving it to the opposite bound would make the set cycle.
    """
    shortened = _shortened(xp, at, fixed, change, clamped, xp.unless(is_cut, at.active_set))
    candidate = xp.where(at.active_set, at.last_candidate, shortened)
    return candidate, xp.unless(is_cut, xp.not_equal(candidate, clamped))


def _shortened(
    xp: Arrays, at: Search, fixed: Invariants, change: Array, clamped: Array, meets: Array
) -> Array:
    """The step, shortened as a whole to where its first joint meets the step bound.

    Cutting off many joints at once turns it aside, so that a tight bound would stall the hand.
    """
    room, (lower, upper) = clamped - at.q, fixed.problem.inner_limits
    meets = meets & xp.less(lower, clamped) & xp.less(clamped, upper)
    meets = meets & xp.less(xp.constant(_ON_BOUND), xp.abs(room))
    shares = xp.where(meets, room / xp.where(meets, change, 1.0), 1.0)
    share = xp.smallest(shares)
    shortened = xp.clamp(xp.add_product(at.q, share, change), *fixed.box)
    return xp.where(xp.less(share, shares), shortened, clamped)


# Lean the first step of an arm with few joints toward the middle of their ranges.
#
# Such an arm misses most orientations, and stretches out straight to come nearer. When it is called
# back, its elbow could bend either way, and the wrong way ends on a limit. The lean settles that
# tie. It grows with the command, and the later iterations take out what the goal does not allow.


# Each pair is for the position error, then the rotation error: the metres and radians below which
# there is no lean, the radians of lean for each one beyond, and the most.
_LEAST_ERROR, _RAD_PER_ERROR, _MOST_RAD = (1e-4, 1e-3), (300.0, 0.3), (0.07, 0.3)


def centering_step(xp: Arrays, problem: Problem, q: Array, lengths: Array) -> Array:
    """The ``(N,)`` joint change that the damping pulls the first step toward, in place of none.

    ``lengths`` has the ``(2,)`` weighted errors at the start ``q``.
    """
    excess = lengths / problem.part_weights - xp.constant(_LEAST_ERROR)
    sizes = xp.clamp(excess * xp.constant(_RAD_PER_ERROR), 0.0, xp.constant(_MOST_RAD))
    way = problem.centering * toward_middle(problem, q)
    return xp.sum(sizes) * (way if problem.mobility is None else way * problem.mobility)


# A second search for a row that is stuck, from joints moved toward the middle of their limits.
#
# An outstretched arm that is called back sits on a saddle, where no step shows a gain. Just past
# it, the elbow would bend the wrong way, into its limit. ``motion_cost`` chooses between the two
# answers.


# A row that is nearer than the first never restarts. A predicted decrease below the second is a
# stall.
_LEAST_DISTANCE_M, _STALL_M = 1e-4, 1e-5
# Near a straight elbow the hand retreats by the square of the bend, so the offset that frees a
# stuck row goes as the root of its distance.
_OFFSET_PER_ROOT_M, _MAX_OFFSET = 3.0, 0.8
_LEAST_WAY = 0.1


def latest_restart(max_iterations: int) -> float:
    """When a row that has not come half way restarts: half time, if both searches have enough."""
    return max_iterations / 2 if max_iterations >= 12 else math.inf


def half_way(xp: Arrays, first_distance: Array) -> Array:
    return xp.maximum(xp.constant(0.5) * first_distance, _LEAST_DISTANCE_M)


def largest_restart_offset(xp: Arrays, problem: Problem) -> Array:
    return _MAX_OFFSET * xp.minimum(problem.max_joint_step, 1.0)


def with_restart_decided(
    xp: Arrays, at: Search, may_restart: Array, predicted_decrease: Array, latest: Array
) -> Search:
    """After an iteration: whether the next one is the restart."""
    gives_up = xp.less(predicted_decrease, xp.constant(_STALL_M))
    gives_up = gives_up | xp.less_equal(latest, at.iterations)
    restarting = xp.unless(may_restart, at.restarted) & gives_up
    return at._replace(
        active=at.active | restarting,
        restarting=restarting,
        damping_scale=xp.where(restarting, FIRST_DAMPING_SCALE, at.damping_scale),
    )


def or_restart(xp: Arrays, at: Search, fixed: Invariants, candidate: Array) -> Array:
    """``candidate``, or in a row that is restarting, the ``(N,)`` joints to restart from."""
    problem = fixed.problem

    def offset() -> Results:
        way = toward_middle(problem, at.q)
        # Some arms' elbows are straight in the very middle.
        is_down = xp.less(way, -(xp.eps**0.5))
        way = xp.where(is_down, xp.minimum(way, -_LEAST_WAY), xp.maximum(way, _LEAST_WAY))
        # The search would never bring back a joint that does not move a tip.
        has_effect = xp.less(xp.constant(xp.eps**0.5), xp.sum(xp.abs(at.jacobian_t), axis=1))
        way = xp.where(has_effect, way if problem.mobility is None else way * problem.mobility, 0.0)
        size = xp.minimum(_OFFSET_PER_ROOT_M * xp.sqrt(at.distance), fixed.largest_offset)
        return (
            xp.where(
                at.restarting, xp.clamp(xp.add_product(at.q, size, way), *fixed.box), candidate
            ),
        )

    return xp.only_if(at.restarting, offset, lambda: (candidate,))[0]
