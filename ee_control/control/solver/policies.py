"""The default solver's state, and the policies that steer its search.

N counts the joints that may move, and T the tips. A *part* is one tip's position or its rotation.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ee_control.control.problem import (
    WEIGHT_FOR_WHOLE_POSES,
    Bounds,
    Problem,
    Task,
    toward_middle,
)
from ee_control.program.arrays import Array, Arrays, Results


class Search(NamedTuple):
    """What one row carries from iteration to iteration."""

    active: Array
    q: Array
    """``(N,)`` the last joints that were accepted."""
    error: Array
    """``(6 T,)`` the task's error there."""
    lengths: Array
    """``(2 T,)`` each part's weighted length. Their sum is the distance."""
    jacobian_t: Array
    """``(N, 6 T)``"""
    damping_scale: Array
    last_candidate: Array
    """``(N,)`` the joints that the last iteration tried."""
    active_set: Array
    """``(N,)`` flags: the joints that it pushed into a bound."""
    iterations: Array
    gives_way: Array
    """``(2,)`` flags: whether the positions, or the rotations, have been given up."""
    restart: Array
    """After how many iterations it restarts; zero if it has not decided to."""
    fallback: Array
    """``(N + 6 T,)`` joints and their error: the last that had moved as asked when the row gave
    way or restarted, and at first the start's."""


class Invariants(NamedTuple):
    """What stays fixed in one row's search."""

    problem: Problem
    box: Bounds
    """The trust region, within what the limits and the step bound allow."""
    q_locked: Array
    goal_positions: Array
    """``(3 T,)``"""
    turns_to_goals: Array
    """``(4 T, 4)``, from ``rotations.turn_to``."""
    rounding: Array
    """How far from its goal rounding alone can leave a row."""
    start: Array
    start_error: Array
    asked: Array
    """``(2,)`` the start's weighted position error and rotation error."""


def by_kind(xp: Arrays, lengths: Array) -> Array:
    """From ``(2 T,)`` to the ``(2,)`` sums over the positions and over the rotations."""
    return lengths if len(lengths) == 2 else xp.sum(xp.reshape(lengths, (len(lengths) // 2, 2)))


LARGE = 0.2
"""Metres or radians: more than a delta mode's action asks for. Such a move may need a detour."""


# The trust region. Near a singular pose, the last millimetres could take a leap of the joints. So
# a joint may move by the first number, and by the others for each metre and each radian asked.
_LEAST_RAD, _RAD_PER_M, _RAD_PER_RAD = 0.13, 30.0, 6.0
# Lagging joints cut the corner of a long move, which would take a hand that only turns far aside.
_RAD_PER_TURNED_RAD = 1.5


def trust_region(
    xp: Arrays, problem: Problem, q: Array, box: Bounds, metres: Array, radians: Array
) -> Bounds:
    """Around the ``(N,)`` start, and inside ``box``. Without a step bound it is that."""
    most = _LEAST_RAD + _RAD_PER_M * metres + _RAD_PER_RAD * radians
    if problem.mostly_turns is not None:
        most = xp.where(problem.mostly_turns, _LEAST_RAD + _RAD_PER_TURNED_RAD * radians, most)
    most = xp.where(_is_local(xp, problem), xp.detach(most), math.inf)
    return Bounds(xp.maximum(box.lower, q - most), xp.minimum(box.upper, q + most))


def _is_local(xp: Arrays, problem: Problem) -> Array:
    return xp.less(problem.max_joint_step, math.inf)


# The active set. A joint that a step pushes into a bound joins it. The next step leaves that joint
# on the bound, and the other joints make up the rest.
_ON_BOUND = 1e-4  # Nearer than this, a joint would shorten the step to nothing.


def reduced_system(xp: Arrays, at: Search, error: Array) -> Results:
    """The ``(6 T,)`` error that is left for the free joints, and their ``(N, 6 T)`` jacobian_t."""

    def reduced() -> Results:
        forced = xp.where(at.active_set, at.last_candidate - at.q, 0.0)
        remaining = error - xp.sum(at.jacobian_t * forced[:, None])
        return remaining, xp.where(at.active_set[:, None], 0.0, at.jacobian_t)

    return xp.only_if(at.active_set, reduced, lambda: (error, at.jacobian_t))


def bounded_step(
    xp: Arrays, at: Search, fixed: Invariants, change: Array, clamped: Array, is_cut: Array
) -> tuple[Array, Array]:
    """The ``(N,)`` joints to try, and the next active set. ``clamped`` is ``q + change``, boxed,
    and ``is_cut`` flags the joints that this has changed.

    For a joint in the active set, ``change`` is its Lagrange multiplier. It stays in the set while
    that points past the same bound. Moving it to the opposite bound would make the set cycle.
    """
    # Cutting off many joints at once turns a step aside, so that a tight step bound would stall the
    # hand. So it is shortened as a whole, to where its first joint meets that bound.
    limits, box = fixed.problem.inner_limits, fixed.box
    room, meets = clamped - at.q, xp.unless(is_cut, at.active_set)
    meets = meets & xp.less(limits.lower, clamped) & xp.less(clamped, limits.upper)
    meets = meets & xp.less(xp.constant(_ON_BOUND), xp.abs(room))
    shares = xp.where(meets, room / xp.where(meets, change, 1.0), 1.0)
    share = xp.smallest(shares)
    shortened = xp.clamp(xp.add_product(at.q, share, change), *box)
    shortened = xp.where(xp.less(share, shares), shortened, clamped)
    candidate = xp.where(at.active_set, at.last_candidate, shortened)
    return candidate, xp.unless(is_cut, xp.not_equal(candidate, clamped))


# The limit barrier. An arm that chases an orientation far out of reach winds into its limits, from
# where no local search brings it back. So with a LARGE rotation error, nearing the limits costs in
# proportion to the excess, and each step leans away from them.
_BARRIER_COST = 2.0


def barrier_strength(xp: Arrays, problem: Problem, lengths: Array) -> Array:
    radians = by_kind(xp, lengths)[1] / problem.part_weights[1]
    return xp.where(_is_local(xp, problem), xp.maximum(radians - LARGE, 0.0), 0.0)


def barrier_lean(xp: Arrays, at: Search, problem: Problem, strength: Array) -> Array:
    """The ``(N,)`` change that the damping pulls a step toward, in place of none."""
    way = toward_middle(problem, at.q)
    return _spared(xp, at, problem, strength * (way * way * way))


def barrier_cost(xp: Arrays, at: Search, problem: Problem, strength: Array, q: Array) -> Array:
    """Metres, for going on to ``q``. A joint counts next to nothing in the middle of its range."""
    new, old = (x * x for x in (toward_middle(problem, q), toward_middle(problem, at.q)))
    return (_BARRIER_COST * problem.part_weights[1] * strength) * xp.sum(new * new - old * old)


def _spared(xp: Arrays, at: Search, problem: Problem, change: Array) -> Array:
    """Less for a heavy joint, and none for one that moves no tip: nothing would bring it back."""
    has_effect = xp.less(xp.constant(xp.eps**0.5), xp.sum(xp.abs(at.jacobian_t), axis=1))
    return xp.where(
        has_effect, change if problem.mobility is None else change * problem.mobility, 0.0
    )


# Centering. An arm with few joints misses most orientations, and stretches out straight to come
# nearer. When it is called back, its elbow could bend either way, and the wrong way ends on a
# limit. Its first step settles that tie: it leans by this much for each metre of distance, up to a
# bound.
_CENTERING_RAD_PER_M, _MOST_CENTERING_RAD = 300.0, 0.15
NEAR_M = 1e-4
"""A row that is nearer its goal is neither centred nor restarted."""


def centering_lean(xp: Arrays, at: Search, problem: Problem) -> Array:
    """As ``barrier_lean``."""
    size = (xp.sum(at.lengths) - NEAR_M) * _CENTERING_RAD_PER_M
    size = xp.where(xp.less(at.iterations, 1.0), xp.clamp(size, 0.0, _MOST_CENTERING_RAD), 0.0)
    return _spared(xp, at, problem, (problem.centering * size) * toward_middle(problem, at.q))


# Giving way. A row that cannot land gives up the position or the rotation, and spends its last
# iterations on meeting the other exactly. An answer is refused if it has travelled or turned by
# more than this many times what was asked.
_MOST_OF_ASKED = 1.1
_OVERSHOOT, _SLIGHT = 1.02, 0.1
# On the way to a far goal, many joints end on the step bound, and the rest may not quite undo a
# tilt. Refusing that at every call would freeze the arm.
_TILT_RAD_PER_FAR_M = 0.1


def _lengths(xp: Arrays, fixed: Invariants, error: Array) -> Array:
    return by_kind(xp, fixed.problem.part_weights * Task(xp, fixed.problem).lengths(error))


def _moved(xp: Arrays, fixed: Invariants, error: Array) -> Array:
    """``(2,)``: how far the tips have travelled and turned from the start, weighted."""
    return _lengths(xp, fixed, fixed.start_error - error)


def _only_turns(xp: Arrays, fixed: Invariants) -> Array:
    """Whether the position error is no command, but what lagging joints have left."""
    is_slight, told = xp.less(fixed.asked[0], _SLIGHT * fixed.asked[1]), fixed.problem.mostly_turns
    return is_slight if told is None else is_slight | told


def regains_position(xp: Arrays, at: Search, fixed: Invariants, slack: Array) -> Array:
    """Whether a row that only turns has come back, which is worth losing some of the turn.
    Otherwise it would keep each step's lag."""
    if not fixed.problem.gives_way:
        return xp.flags(False)
    is_back = xp.less(by_kind(xp, at.lengths)[0] + slack, 0.5 * fixed.asked[0])
    is_within = _only_turns(xp, fixed) & is_as_asked(xp, fixed, at.error, slack)
    told = fixed.problem.mostly_turns
    return is_back & (is_within if told is None else is_within | told)


def is_as_asked(xp: Arrays, fixed: Invariants, error: Array, slack: Array) -> Array:
    """Whether the tips have moved no further than they were asked to. A LARGE part is free, and so
    is the rotation of an arm with few joints."""
    problem, (metres, turn) = fixed.problem, fixed.asked
    if not problem.gives_way:
        return xp.flags(True)
    weight, slack = problem.part_weights[1], slack + fixed.rounding
    travelled, turned = _moved(xp, fixed, error)
    is_beyond = xp.less(_MOST_OF_ASKED * metres + slack, travelled) & xp.less(metres, LARGE)
    drifts = xp.less(xp.maximum(metres, slack), _lengths(xp, fixed, error)[0])
    is_beyond = is_beyond | (drifts & _only_turns(xp, fixed))
    if problem.rotation_tolerance is not None:
        return ~is_beyond
    tilt = (_TILT_RAD_PER_FAR_M * weight) * xp.maximum(metres - LARGE, 0.0)
    has_tilted = xp.less(_MOST_OF_ASKED * turn + tilt + slack, turned)
    return ~(is_beyond | (has_tilted & xp.less(turn, LARGE * weight)))


def keeps_position(xp: Arrays, at: Search, fixed: Invariants, slack: Array) -> Array:
    """The part that was asked for less is kept. So is a position that the turn has pushed along."""
    if fixed.problem.rotation_tolerance is not None:
        return xp.flags(True)
    metres, turn = fixed.asked
    has_overshot = xp.less(_OVERSHOOT * metres + slack, _moved(xp, fixed, at.error)[0])
    is_from_turn = has_overshot & xp.less(by_kind(xp, at.lengths)[0], turn)
    keeps = xp.less(metres, turn) | is_from_turn | at.gives_way[1]
    return keeps if fixed.problem.mostly_turns is None else keeps | fixed.problem.mostly_turns


# The restart. An outstretched arm that is called back sits on a saddle, where no step shows a gain.
# Just past it, the elbow would bend the wrong way, into its limit. So a row that ends with more
# than this share of its distance searches once more, from nearer the middle of its limits.
STUCK_SHARE = 0.8
# Near a straight elbow the hand retreats by the square of the bend, so the offset that frees it
# goes as the root of the distance.
_OFFSET_PER_ROOT_M, _MOST_OFFSET = 3.5, 0.8
_LEAST_WAY = 0.1  # Some arms' elbows are straight in the very middle.


def restart_from(xp: Arrays, at: Search, fixed: Invariants) -> Array:
    """``(N,)``"""
    problem, way = fixed.problem, toward_middle(fixed.problem, at.q)
    is_down = xp.less(way, -(xp.eps**0.5))
    way = xp.where(is_down, xp.minimum(way, -_LEAST_WAY), xp.maximum(way, _LEAST_WAY))
    metres, turn = by_kind(xp, at.lengths)
    distance = metres + turn * (WEIGHT_FOR_WHOLE_POSES / problem.part_weights[1])
    most = _MOST_OFFSET * xp.minimum(problem.max_joint_step, 1.0)
    size = xp.minimum(_OFFSET_PER_ROOT_M * xp.sqrt(distance), most)
    return xp.clamp(at.q + _spared(xp, at, problem, size * way), *fixed.box)


# The cost of motion. An answer that misses must gain this much, in radians of rotation error, for
# each squared radian that the joints move. Otherwise the arm would swing about for next to nothing.
_COST_PER_SQUARE_RAD = 0.008


def motion_cost(xp: Arrays, fixed: Invariants, q: Array, distance: Array) -> Array:
    """Metres, for going to ``q`` from a row with this distance. Half of that always pays."""
    change, weight = q - fixed.start, fixed.problem.part_weights[1]
    return xp.minimum((_COST_PER_SQUARE_RAD * weight) * xp.sum(change * change), 0.5 * distance)
