"""Check the whole straight line in joint space to a target, not samples of it.

A plane parts the two convex shapes of a pair, and stays fixed to the first. The motion is clear if
every vertex of the second stays on its side. A vertex's height over time is a quartic through five
samples, up to a remainder that the joints' moves bound, and a quartic stays above its least Bézier
control value. Where that fails, the pair advances as far as it is proved clear, and takes the plane
there. It is blocked once it heads into that plane. Of all the planes that it took, the one with the
least depth counts. A triangle first tries its own, or its edges would trip a hand that slides.

``xp.contact`` makes this search. It passes no gradient, so this file computes its answer again from
the vertices that it names.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ee_control.mechanics.kinematics import KinematicTree
from ee_control.program import tables
from ee_control.program.arrays import Array, Arrays, Results, as_tuples
from ee_control.program.tables import Contact as At
from ee_control.robot.bodies import BASE, Body, ancestors

DEGREE = 4
SHARES = (1 - np.cos(np.linspace(0, math.pi, DEGREE + 1))) / 2  # Chebyshev-Lobatto nodes.
_BERNSTEIN = [math.comb(DEGREE, k) * SHARES**k * SHARES[::-1] ** (DEGREE - k) for k in range(5)]
TO_CONTROL_VALUES = np.linalg.inv(np.transpose(_BERNSTEIN))[1:, 1:].round(12)
"""From the rises of the last four samples over the first, to those of the control values."""
# The remainder is at most t (1 - t) / (16 · 5!) times the fifth derivative, and the three inner
# Bernstein polynomials sum to at least 3.5 t (1 - t).
REMAINDER = 1 / (16 * 120 * 3.5)
ROUNDING_M = 4e-6  # Without it, float32 would stop a link that slides at a constant height.
MOST_PLANES = 48
HEADING_IN = 0.05
"""A pair is blocked when its gap is under this share of the depth that its velocity leads to."""
NO_DISTANCE_M = 1e9


class Contact(NamedTuple):
    """Of the worst pair. Each vector is in the frame of its own shape's body."""

    depth: Array
    """The metres that the target must move to clear it. Unless positive, the motion is clear."""
    names: Array
    """``(2,)`` numbers among ``World.names``."""
    bodies: Array
    """``(2,)``, counted from the base, which is 0."""
    time: Array
    """The share of the motion at which the plane was taken. The controls are of the rest."""
    control: Array
    """From 1 to 4: the deepest."""
    follows: Array
    """How the lowest height that is allowed changes with the distance at the start."""
    within_m: Array
    """How far within the margin it starts."""
    radius_m: Array
    """Zero, with the gradient of the first shape's radius."""
    is_nearest: Array
    """1 if the normal follows from the last two, and 0 if it is a plane's or the shapes overlap."""
    normal: Array
    vertex: Array
    """The second shape's deepest."""
    firsts: Array
    """``(3, 3)``. With the next, the vertices between which the nearest points lie."""
    seconds: Array

    @classmethod
    def of(cls, xp: Arrays, numbers: Array) -> Contact:
        each = [numbers[a] if b == a + 1 else numbers[a:b] for a, b in zip(At, list(At)[1:])]
        return cls(*each[:-2], *(xp.reshape(x, (3, 3)) for x in each[-2:]))


class Drives(NamedTuple):
    """Allowances for joints that do not follow the straight motion exactly. By default they do.

    The margins are for each metre of links between a pair.
    """

    margin_per_square_rad: float = 0.0
    """A long move is a fast one, and overshoots. The margin grows with its squared length."""
    most_added_margin: float = 0.0
    braking: float = 0.0
    """Within this of the margin, a step may use only half of the gap, so that the arm slows."""
    most_retreat_m: float = 0.0
    """A blocked link that has drifted into the margin is asked this far back out. Otherwise each
    step would start from the last one's error, until the link touches."""
    most_blocked_rad: float = math.inf
    """The longest blocked move at 20 Hz. Such a way passes close by, and in a long move the light
    joints outrun the heavy ones."""


class Start(NamedTuple):
    """What one row knows before it moves."""

    q: Array
    """``(K,)`` all of the chain's joints."""
    numbers: Array
    """The environment's own table."""
    margin_m: Array


class Robot:
    """What is the same for all motions of one robot."""

    def __init__(
        self, xp: Arrays, bodies: tuple[Body, ...], joints: int, drives: Drives, world: tables.World
    ) -> None:
        self.xp, self.drives, self._world = xp, drives, world
        self._tree = KinematicTree(xp, bodies)
        self._coupling = xp.constant(as_tuples(self._tree.coupling(joints)))
        each = (ancestors(bodies, body) for body in range(BASE, len(bodies)))
        self._is_moved_by = xp.constant(as_tuples([np.isin(range(len(bodies)), x) for x in each]))

    def nearest(self, start: Start) -> tuple[Array, Array]:
        """Metres between the nearest pair, and its ``(2,)`` names."""
        xp = self.xp
        arguments = start.numbers, start.q, start.margin_m, xp.constant(NO_DISTANCE_M)
        found = Contact.of(xp, xp.nearest(self._world, *arguments))
        frames = self._tree.sampled_frames(self._tree.positions(start.q)[None])
        first, second = (xp.pick(frames, body)[0] for body in found.bodies)
        distance_m = xp.with_gradient_of(self._plane(found, first, second)[1], -found.depth)
        return xp.where(xp.less(distance_m, NO_DISTANCE_M), distance_m, math.inf), found.names

    def worst(self, start: Start, change: Array, least_m: Array, active: Array) -> Contact:
        """For an ``(N,)`` change. Its depth is at least ``least_m``, and is that unless active."""
        xp, locked = self.xp, len(start.q) - len(change)
        change = xp.concat([change, xp.constant((0.0,) * locked)]) if locked else change
        margins = xp.stack([start.margin_m, self._added(change), xp.constant(self.drives.braking)])
        found = xp.contact(self._world, start.numbers, start.q, change, margins, least_m, active)
        return Contact.of(xp, found)

    def linearised(self, start: Start, change: Array, found: Contact) -> Results:
        """The depth, now with a gradient; the ``(N,)`` metres that each joint gains per unit; and
        the pair's normal in the base frame."""
        xp, positions = self.xp, self._tree.positions(start.q)
        moves, rest = xp.dot(self._coupling, change, axis=1), 1.0 - found.time
        times = xp.add_product(found.time, rest, xp.constant(as_tuples(SHARES[:, None])))
        frames = self._tree.sampled_frames(xp.add_product(positions, times, moves))
        first, second = (xp.pick(frames, body) for body in found.bodies)
        normal, distance_m = self._plane(found, first[0], second[0])
        ends = zip(first, second)
        heights = xp.stack([xp.sum(normal * _seen_from(xp, a, b, found.vertex)) for a, b in ends])
        weights = xp.pick(xp.constant(as_tuples(TO_CONTROL_VALUES)), found.control - 1.0)
        control = heights[0] + xp.sum(weights * (heights[1:] - heights[0]))
        lowest = found.follows * distance_m + (1.0 - found.follows) * start.margin_m
        lowest = lowest + xp.sum(normal * found.firsts[0]) + found.radius_m
        # A control value moves by its own share of the target's move.
        share = xp.maximum(xp.add_product(found.time, rest, found.control * (1 / DEGREE)), xp.eps)
        depth = xp.with_gradient_of((lowest - control) / share, found.depth)

        # The first control moves as the start of the rest does, and the last as its end.
        time = xp.add_product(found.time, rest, (found.control - 1.0) * (1 / (DEGREE - 1)))
        frames = self._tree.sampled_frames(xp.add_product(positions, time, moves)[None])[:, 0]
        first, second = (xp.pick(frames, body) for body in found.bodies)
        force = xp.sum(first[:, :3] * xp.with_gradient_of(normal, found.normal), axis=1)
        wrench = xp.concat([force, xp.cross(_in_base(xp, second, found.vertex), force)])
        screws = self._tree.screws(frames[1:], xp.constant((0.0, 0.0, 0.0)))
        moves_first, moves_second = (xp.pick(self._is_moved_by, body) for body in found.bodies)
        torques = xp.sum(screws * wrench, axis=1) * (moves_second - moves_first)
        return depth, xp.sum(self._coupling * torques[:, None]), force

    def _added(self, change: Array) -> Array:
        added = self.drives.margin_per_square_rad * self.xp.sum(change * change)
        return self.xp.minimum(added, self.drives.most_added_margin)

    def _plane(self, found: Contact, first: Array, second: Array) -> Results:
        """The normal in the first body's frame, and the distance of the shapes' cores along it."""
        xp = self.xp
        corners = [
            _seen_from(xp, first, second, b) - a for a, b in zip(found.firsts, found.seconds)
        ]
        nearest, sides = corners[0], [corner - corners[0] for corner in corners[1:]]
        for _ in range(2):  # Gram-Schmidt. A corner that is repeated has no side.
            side = sides.pop()
            square = xp.sum(side * side)
            is_side = xp.less(xp.constant(1e-12), square)
            scaled = xp.where(is_side, side, 0.0) * (1.0 / xp.where(is_side, square, 1.0))
            nearest, *sides = (x - xp.sum(x * side) * scaled for x in (nearest, *sides))
        is_nearest = xp.not_equal(found.is_nearest, 0.0)
        normal = xp.where(is_nearest, nearest * (1.0 / xp.soft_norm(nearest)), found.normal)
        return normal, xp.sum(normal * corners[0]) - found.radius_m


def _in_base(xp: Arrays, frame: Array, point: Array) -> Array:
    return xp.sum(frame[:, :3] * point, axis=1) + frame[:, 3]


def _seen_from(xp: Arrays, first: Array, second: Array, point: Array) -> Array:
    """A point of the second ``(3, 4)`` frame, in the first."""
    return xp.sum(first[:, :3] * (_in_base(xp, second, point) - first[:, 3])[:, None])
