"""One tick of an online trajectory generator with limits on velocity, acceleration and jerk.

Time is discrete, so the limits hold for the finite differences that a robot's driver checks:

    a' = a + j h        v' = v + a' h        q' = q + v' h

An axis has a *rest point*, where it would stop if it braked as hard as it may. The quickest way to
a target is to move the rest point as near to it as each tick allows. A tick does so along the line
from the joints to their targets. Each joint then takes only as much of that as moves its own rest
point toward its target, and not past it. So it never leaves the range of its start and its targets.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ee_control.program.arrays import Array, Arrays, is_not_finite

# Room for rounding: the share of the limits that a joint uses, and of that, what a move plans with.
_ALLOWED, _PLANNED = 0.9999, 0.999
_FARTHEST = 1e4  # Radians or metres. It stands for infinity, and its powers do not overflow.
_NOTHING = 1e-15
_NEWTON_STEPS = 4


class Motion(NamedTuple):
    """Each is ``(N,)``, in radians or metres, and seconds."""

    position: Array
    velocity: Array
    acceleration: Array
    remainder: Array
    """What rounding has left out of ``position``. A short tick may move less than its last bit."""


class Limits(NamedTuple):
    """Each is ``(N,)`` and positive, and may be infinite."""

    velocity: Array
    acceleration: Array
    jerk: Array


Bounds = tuple[Array, Array]
"""The lower and the upper position limits. A joint that is outside them moves in."""


def advance(
    xp: Arrays,
    now: Motion,
    target: Array,
    limits: Limits,
    period_s: Array,
    bounds: Bounds = (-math.inf, math.inf),
) -> Motion:
    """The motion one tick later. If any of the ``(N,)`` targets is not finite, all joints brake."""
    return _tick(xp, now, target, _per_tick(xp, limits, period_s), period_s, bounds, True)


def follow(
    xp: Arrays, now: Motion, ahead: Motion, limits: Limits, period_s: Array, bounds: Bounds
) -> Motion:
    """The same toward a moving target, which is ``ahead`` after this tick.

    Each joint aims at that motion's rest point. So it makes the very same motion if that keeps the
    limits, where aiming at its position would trail it by the distance that braking takes.
    """
    limits = _per_tick(xp, limits, period_s)
    v, a = ahead.velocity * period_s, ahead.acceleration * period_s * period_s
    v, a = (xp.clamp(x, -most, most) for x, most in zip((v, a), limits))
    target = ahead.position + _Axes(xp, v, a, limits).braking_distance()
    return _tick(xp, now, target, limits, period_s, bounds, False)


def _tick(
    xp: Arrays,
    now: Motion,
    target: Array,
    limits: Limits,
    period_s: Array,
    bounds: Bounds,
    together: bool,
) -> Motion:
    brakes = xp.any(is_not_finite(xp, target))
    target = xp.minimum(xp.maximum(xp.where(brakes, 0.0, target), bounds[0]), bounds[1])
    target = xp.where(brakes, now.position, target)
    to_go = (target - now.position) - now.remainder
    to_go = to_go / xp.maximum(xp.largest(xp.abs(to_go)) / _FARTHEST, 1.0)
    # From here on, the unit of time is one tick.
    square_s = period_s * period_s
    v, a = now.velocity * period_s, now.acceleration * square_s

    joints = _Axes(xp, v, a, limits)
    if together:
        a = joints.toward(to_go, at_most=_heading_for(xp, to_go, v, a, limits))
    else:
        a = joints.toward(to_go)
    a = xp.where(brakes, joints.to_rest(), a)

    v = v + a
    change = v + now.remainder
    position = now.position + change
    remainder = change - (position - now.position)
    # Only rounding can have taken it across a bound.
    lower, upper = xp.minimum(now.position, bounds[0]), xp.maximum(now.position, bounds[1])
    moved = Motion(xp.clamp(position, lower, upper), v / period_s, a / square_s, remainder)
    # Rounding would leave ever smaller corrections to make.
    left = xp.abs(to_go) + xp.abs(v) + xp.abs(a)
    is_there = xp.less(left, 0.1 * (1 - _ALLOWED) * xp.minimum(limits.jerk, 1e-3))
    return Motion(*(xp.where(is_there, *pair) for pair in zip((target, 0.0, 0.0, 0.0), moved)))


def _per_tick(xp: Arrays, limits: Limits, period_s: Array) -> Limits:
    """Finite too: a difference is at most twice the bound on what it is a difference of."""
    limits = Limits(*(_ALLOWED * xp.minimum(x, 1e18) for x in limits))
    velocity = xp.minimum(limits.velocity * period_s, _FARTHEST)
    acceleration = xp.minimum(limits.acceleration * period_s * period_s, 2.0 * velocity)
    jerk = limits.jerk * period_s * period_s * period_s
    return Limits(velocity, acceleration, xp.minimum(jerk, 2.0 * acceleration))


def _heading_for(xp: Arrays, to_go: Array, v: Array, a: Array, limits: Limits) -> Array:
    """The next acceleration that is quickest along the line to the target, and that stops all
    motion across that line. So the joints arrive together."""
    distance = xp.sqrt(xp.sum(to_go * to_go) + _NOTHING**2)
    direction = to_go / distance
    share = xp.abs(direction) + 1e-9
    of_line = Limits(*(_PLANNED / xp.largest(share / x) for x in limits))
    v_along, a_along = xp.sum(direction * v), xp.sum(direction * a)
    along = _Axes(xp, v_along, a_along, of_line).toward(distance)
    across = _Axes(xp, v - direction * v_along, a - direction * a_along, limits).to_rest()
    return across + direction * along


class _Axes:
    """One or more axes, each by itself. Inside, the unit of length makes its jerk limit 1."""

    def __init__(self, xp: Arrays, v: Array, a: Array, limits: Limits) -> None:
        self._xp, self._jerk, self._per_jerk = xp, limits.jerk, 1.0 / limits.jerk
        self._v, self._a, self._max_v, self._max_a = (
            x * self._per_jerk for x in (v, a, limits.velocity, limits.acceleration)
        )
        self._per_max_a = 1.0 / self._max_a
        self._of_longest_ramp = self._max_a + self._of_ramp(self._max_a)
        self._braking = self._to_velocity(0.0)

    def to_rest(self) -> Array:
        """The next acceleration on the quickest way to rest."""
        return self._braking * self._jerk

    def braking_distance(self) -> Array:
        """From the axis to its rest point."""
        return self._rest() * self._jerk

    def toward(self, to_go: Array, at_most: Array | None = None) -> Array:
        """The next acceleration that moves the rest point toward the target but not past it, and
        no further than the acceleration ``at_most`` would."""
        xp, to_go, rest = self._xp, to_go * self._per_jerk, self._rest()
        # Mirrored, so that the target lies beyond the rest point.
        side = self._sign(to_go - rest)
        v, to_go, rest, least = (side * x for x in (self._v, to_go, rest, self._braking))
        a = most = side * self._to_velocity(side * self._max_v)
        if at_most is not None:
            a = most = xp.clamp(side * at_most * self._per_jerk, least, most)

        # The rest point is convex and piecewise linear in the acceleration. So a step along a
        # tangent ends too far, if it misses at all, and the last one, along a chord, too near.
        reached, slope = self._rest_point(v, a)
        for _ in range(_NEWTON_STEPS if at_most is None else 0):
            a = xp.clamp(a + (to_go - reached) / slope, least, most)
            reached, slope = self._rest_point(v, a)
        excess = xp.maximum(reached - to_go, 0.0) / xp.maximum(reached - rest, _NOTHING)
        return side * (a - excess * (a - least)) * self._jerk

    def _rest(self) -> Array:
        ahead = self._sign(self._v + self._braking + self._of_ramp(self._braking))
        return ahead * self._rest_point(ahead * self._v, ahead * self._braking)[0]

    def _to_velocity(self, velocity: Array) -> Array:
        """The next acceleration on the quickest way to a steady velocity."""
        xp, change = self._xp, velocity - self._v
        ticks = self._ticks_of_ramp(xp.abs(change))
        a = change / ticks + self._sign(change) * 0.5 * (ticks - 1.0)
        return xp.clamp(xp.clamp(a, -self._max_a, self._max_a), self._a - 1.0, self._a + 1.0)

    def _rest_point(self, v: Array, a: Array) -> tuple[Array, Array]:
        """How far a joint goes in a tick with acceleration ``a`` and in braking after it, and the
        derivative of that by ``a``. It must come to rest moving forward.

        The acceleration falls for some ticks, holds at its limit for some, and ramps up to zero.
        """
        xp, v = self._xp, v + a
        peak = xp.sqrt(xp.maximum(xp.detach(v + 0.5 * a * (a - 1.0) - self._off_grid(a)), 0.0))
        falls = xp.maximum(self._rounded(xp.minimum(peak, self._max_a) + a - 0.5), 0.0)
        lost = 0.5 * falls * (falls + 1.0)
        distance = (falls + 1.0) * v + lost * (a - (falls + 2.0) * (1 / 3))
        v = v + falls * a - lost

        holds = xp.maximum(self._rounded((v - self._of_longest_ramp) * self._per_max_a + 0.5), 0.0)
        distance = distance + holds * (v - 0.5 * (holds + 1.0) * self._max_a)
        v = v - holds * self._max_a

        ramps = self._ticks_of_ramp(xp.maximum(v, 0.0))
        distance = distance + (ramps - 1.0) * (0.5 * v - ramps * (ramps + 1.0) * (1 / 12))
        return distance, (falls + 1.0) * (holds + 0.5 * (falls + ramps + 1.0))

    def _of_ramp(self, a: Array) -> Array:
        """The velocity that is added after this tick, as the acceleration ramps to zero."""
        size = self._xp.abs(a)
        ticks = self._xp.maximum(self._rounded(size - 0.5), 0.0)
        return self._sign(a) * ticks * (size - 0.5 * (ticks + 1.0))

    def _ticks_of_ramp(self, change: Array) -> Array:
        """Of the ramp to zero acceleration that changes the velocity by so much."""
        xp = self._xp
        return xp.maximum(self._rounded(xp.sqrt(2.0 * xp.detach(change) + 0.25)), 1.0)

    def _off_grid(self, a: Array) -> Array:
        """What a ramp adds to the velocity because ``a`` is no whole number."""
        fraction = self._xp.abs(a - self._rounded(a))
        return 0.5 * fraction * (1.0 - fraction)

    def _rounded(self, x: Array) -> Array:
        """Adding so large a number pushes the fraction out."""
        shift = 1.5 / self._xp.eps
        return self._xp.detach((x + shift) - shift)

    def _sign(self, x: Array) -> Array:
        return self._xp.where(self._xp.less(x, self._xp.constant(0.0)), -1.0, 1.0)
