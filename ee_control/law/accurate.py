"""The default preset: Levenberg-Marquardt inside a box of joint bounds.

It lowers the distance ``position error + rotation_weight * rotation error``. A sum of the two
lengths, unlike a sum of their squares, is least where one of them is exactly zero. So a hand that
is pushed out of reach keeps its orientation, where least squares would tilt it a little further
at every step.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Callable, NamedTuple

from ee_control.arrays import Array, Arrays, clamp, soft_norm
from ee_control.law.command import Aim
from ee_control.law.kinematics import Pose, move_between, twist
from ee_control.law.linear import solve_damped_gram

LEAST_DAMPING = 1e-6
"""Keeps a float32 solve meaningful where the Jacobian has lost rank. In any dtype, it keeps a half
of the error that is exactly zero from becoming a hard constraint, which could freeze the arm."""

# Caution scales the damping, and is what a row has learnt from its own trials.
_FIRST_CAUTION = 0.2
_CAUTION_AFTER_GAIN = 0.5
_CAUTION_AFTER_LOSS = 8.0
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
    """``(6,)`` the weighted twist from there to the goal."""
    lengths: Array
    """``(2,)`` its ``part_lengths``."""
    columns: Array
    """``(N, 6)`` the weighted Jacobian there."""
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
    goal_quaternion: Array


class _Proposal(NamedTuple):
    trial: Array
    """``(N,)``"""
    pinned: Array
    """``(N,)`` the joints that it pushes into a bound."""
    expected_gain: Array
    """By how much the distance would fall if the arm were linear."""


def part_lengths(xp: Arrays, twist: Array) -> Array:
    """``(2,)``: the lengths of a twist's halves. For a weighted twist they sum to the distance."""
    return xp.stack([soft_norm(xp, twist[:3]), soft_norm(xp, twist[3:])])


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
    is its answer at ``start``. Returns the joints, and the ``(6,)`` weighted twist that remains.
    """
    weights = parameters["task_weights"]

    def try_step(at: _Search) -> _Search:
        proposal = _propose(xp, at, parameters["damping"])
        tip, columns = evaluate(proposal.trial, at.held)
        goal = Pose(at.goal_position, at.goal_quaternion)
        error = weights * twist(xp, *move_between(xp, tip, goal))
        lengths = part_lengths(xp, error)

        # A command smaller than the rounding cannot show a gain, and must still be carried out.
        # A NaN fails the comparison, so a trial that overflowed is rejected.
        rounding = _ROUNDING_EPS * xp.eps * (1.0 + xp.sum(xp.abs(tip.position)))
        accepted = at.active & xp.less(xp.sum(lengths), xp.maximum(xp.sum(at.lengths), rounding))
        lengths = xp.where(accepted, lengths, at.lengths)

        distance = xp.sum(lengths)
        pins_changed = xp.any((proposal.pinned & ~at.pinned) | (at.pinned & ~proposal.pinned))
        may_gain = xp.less(xp.eps * (1.0 + distance), xp.abs(proposal.expected_gain)) | pins_changed
        return at._replace(
            active=at.active & xp.less(parameters["tolerance"], distance) & may_gain,
            q=xp.where(accepted, proposal.trial, at.q),
            error=xp.where(accepted, error, at.error),
            lengths=lengths,
            columns=xp.where(accepted, weights * columns, at.columns),
            caution=at.caution * xp.where(accepted, _CAUTION_AFTER_GAIN, _CAUTION_AFTER_LOSS),
            last_trial=proposal.trial,
            pinned=proposal.pinned,
        )

    error = weights * twist(xp, aim.translation, aim.turn)
    first = _Search(
        active=xp.constant(True),
        q=start,
        error=error,
        lengths=part_lengths(xp, error),
        columns=weights * columns,
        caution=xp.constant(_FIRST_CAUTION),
        last_trial=start,
        pinned=xp.constant((False,) * len(start)),
        lower=box[0],
        upper=box[1],
        held=held,
        goal_position=aim.goal.position,
        goal_quaternion=aim.goal.quaternion,
    )
    last = xp.iterate(try_step, first, parameters["max_iterations"])
    return last.q, last.error


def _propose(xp: Arrays, at: _Search, floor: Array) -> _Proposal:
    """One damped step, in which pinned joints go to their bound and the others make up the rest."""
    forced = xp.where(at.pinned, at.last_trial - at.q, 0.0)
    remaining = at.error - xp.sum(at.columns * forced[:, None])
    free_columns = xp.where(at.pinned[:, None], 0.0, at.columns)

    # Damping each half by its own length is the reweighting that minimises a sum of lengths.
    distance = xp.sum(at.lengths)
    damping = at.lengths * (at.caution * xp.minimum(distance, _FAR_M)) + floor
    damping = xp.take(damping, _PART_OF_ROW)
    pull = solve_damped_gram(xp, free_columns, damping, remaining)

    # A pinned joint's wish is its Lagrange multiplier: it stays pinned while it wishes to pass
    # that same bound. Pinning it at the opposite one instead would make the pins cycle.
    wished = at.q + xp.sum(at.columns * pull, axis=1)
    trial = xp.where(at.pinned, at.last_trial, clamp(xp, wished, at.lower, at.upper))
    pinned = (xp.less(wished, at.lower) & xp.less_equal(trial, at.lower)) | (
        xp.less(at.upper, wished) & xp.less_equal(at.upper, trial)
    )
    return _Proposal(trial, pinned, distance - xp.sum(part_lengths(xp, damping * pull)))
