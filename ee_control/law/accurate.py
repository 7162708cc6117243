"""The default preset: Levenberg-Marquardt inside a box of joint bounds.

It lowers the distance ``position error + rotation_weight * rotation error``. A sum of the two
lengths, unlike a sum of their squares, is least where one of them is exactly zero. So a hand that
is pushed out of reach keeps its orientation, where least squares would tilt it a little further
at every step.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable, NamedTuple

from ee_control import rotations
from ee_control.arrays import Array, Arrays, Results, clamp, gram, soft_norm
from ee_control.law.command import Aim
from ee_control.law.kinematics import Pose, twist

LEAST_DAMPING = 1e-6
"""Keeps a float32 solve meaningful where the Jacobian has lost rank. In any dtype, it keeps a half
of the error that is exactly zero from becoming a hard constraint, which could freeze the arm."""

# Caution scales the damping, and is what a row has learnt from its own trials.
_FIRST_CAUTION = 0.2
_CAUTION_AFTER_GAIN = 0.5
_CAUTION_AFTER_LOSS = 8.0
_MOST_CAUTION = 1e12  # A finished row that a backend keeps must not overflow into a gradient.
# The damping grows as the error squared, so that the last trials converge quadratically. Beyond
# this distance it grows only linearly, as the error's curvature does.
_FAR_M = 0.3
_ROUNDING_EPS = 8.0
_PART_OF_ROW = (0, 0, 0, 1, 1, 1)


class _Search(NamedTuple):
    """N counts the joints that may move, and H the held ones."""

    active: Array
    q: Array
    """``(N,)`` the best joints so far."""
    error: Array
    """``(6,)`` the twist from there to the goal."""
    lengths: Array
    """``(2,)`` its weighted ``part_lengths``."""
    distance: Array
    """Their sum."""
    columns: Array
    """``(N, 6)`` the Jacobian there."""
    caution: Array
    last_trial: Array
    """``(N,)``"""
    pinned: Array
    """``(N,)`` the joints that the last trial pushed into a bound."""
    lower: Array
    upper: Array
    held: Array
    """``(H,)``"""
    goal_position: Array
    turn_to_goal: Array
    """``(4, 4)``"""


class _Proposal(NamedTuple):
    trial: Array
    """``(N,)``"""
    pinned: Array
    """``(N,)`` the joints that it pushes into a bound."""
    may_gain: Array
    """Whether the distance would fall if the arm were linear, or the pins have changed."""


def part_lengths(xp: Arrays, twist: Array) -> Array:
    """``(2,)``: the lengths of a twist's halves."""
    return soft_norm(xp, xp.reshape(twist, (2, 3)), axis=1)


def descend(
    xp: Arrays,
    parameters: Mapping[str, Array],
    evaluate: Callable[[Array, Array], tuple[Pose, Array]],
    start: Array,
    held: Array,
    columns: Array,
    aim: Aim,
    box: tuple[Array, Array],
) -> tuple[Array, Array]:
    """Move the ``(N,)`` joints from ``start`` toward the goal, staying inside ``box``.

    ``evaluate(q, held)`` gives the tip's pose and the ``(N, 6)`` Jacobian columns; ``columns``
    is its answer at ``start``. Returns the joints, and the ``(6,)`` twist that remains.
    """
    weights = parameters["part_weights"]
    # Weighting the rows of the system would give the same step as dividing their damping.
    per_damping = xp.constant(1.0) / (weights * weights)

    def try_step(at: _Search) -> _Search:
        proposal = _propose(xp, at, parameters["damping"], weights, per_damping)
        tip, columns = evaluate(proposal.trial, at.held)
        turn = xp.sum(at.turn_to_goal * tip.quaternion, axis=1)
        error = twist(xp, at.goal_position - tip.position, turn)
        lengths = weights * part_lengths(xp, error)
        distance = xp.sum(lengths)

        # A command smaller than the rounding cannot show a gain, and must still be carried out.
        # A NaN fails the comparison, so a trial that overflowed is rejected.
        unit = xp.constant(_ROUNDING_EPS * xp.eps)
        rounding = xp.add_product(unit, unit, xp.sum(xp.abs(tip.position)))
        accepted = at.active & xp.less(distance, xp.maximum(at.distance, rounding))
        distance = xp.where(accepted, distance, at.distance)
        caution = at.caution * xp.where(accepted, _CAUTION_AFTER_GAIN, _CAUTION_AFTER_LOSS)
        return at._replace(
            active=at.active & xp.less(parameters["tolerance"], distance) & proposal.may_gain,
            q=xp.where(accepted, proposal.trial, at.q),
            error=xp.where(accepted, error, at.error),
            lengths=xp.where(accepted, lengths, at.lengths),
            distance=distance,
            columns=xp.where(accepted, columns, at.columns),
            caution=xp.minimum(caution, _MOST_CAUTION),
            last_trial=proposal.trial,
            pinned=proposal.pinned,
        )

    error = twist(xp, aim.translation, aim.turn)
    lengths = weights * part_lengths(xp, error)
    first = _Search(
        active=xp.flags(True),
        q=start,
        error=error,
        lengths=lengths,
        distance=xp.sum(lengths),
        columns=columns,
        caution=xp.constant(_FIRST_CAUTION),
        last_trial=start,
        pinned=xp.flags(False, (len(start),)),
        lower=box[0],
        upper=box[1],
        held=held,
        goal_position=aim.goal.position,
        turn_to_goal=rotations.turn_to(xp, aim.goal.quaternion),
    )
    last = xp.iterate(try_step, first, parameters["max_iterations"])
    return last.q, last.error


def _propose(
    xp: Arrays, at: _Search, floor: Array, weights: Array, per_damping: Array
) -> _Proposal:
    """One damped step, in which pinned joints go to their bound and the others make up the rest."""

    def without_pinned() -> Results:
        forced = xp.where(at.pinned, at.last_trial - at.q, 0.0)
        remaining = at.error - xp.sum(at.columns * forced[:, None])
        return remaining, xp.where(at.pinned[:, None], 0.0, at.columns)

    remaining, free_columns = xp.only_if(at.pinned, without_pinned, lambda: (at.error, at.columns))

    # Damping each half by its own length is the reweighting that minimises a sum of lengths.
    damping = xp.add_product(floor, at.lengths, at.caution * xp.minimum(at.distance, _FAR_M))
    damping = xp.take(damping * per_damping, _PART_OF_ROW)
    pull = xp.solve_damped(gram(xp, free_columns), damping, remaining)
    wished = at.q + xp.sum(at.columns * pull, axis=1)
    allowed = clamp(xp, wished, at.lower, at.upper)

    def with_pins() -> Results:
        # A pinned joint's wish is its Lagrange multiplier: it stays pinned while it wishes to pass
        # that same bound. Pinning it at the opposite one instead would make the pins cycle.
        trial = xp.where(at.pinned, at.last_trial, allowed)
        pinned = cut_short & ~xp.not_equal(trial, allowed)
        return trial, pinned, xp.any(pinned ^ at.pinned)

    cut_short = xp.not_equal(wished, allowed)
    unpinned = (allowed, xp.flags(False, (len(allowed),)), xp.flags(False))
    trial, pinned, pins_changed = xp.only_if(at.pinned | cut_short, with_pins, lambda: unpinned)

    expected_gain = at.distance - xp.sum(weights * part_lengths(xp, damping * pull))
    eps = xp.constant(xp.eps)
    shows = xp.less(xp.add_product(eps, eps, at.distance), xp.abs(expected_gain))
    return _Proposal(trial, pinned, shows | pins_changed)
