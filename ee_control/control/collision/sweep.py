"""Check the whole straight line in joint space to a target, not samples of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from ee_control.control.collision import obstacles
from ee_control.mechanics import distances
from ee_control.mechanics.distances import Separation, lower_end
from ee_control.mechanics.kinematics import KinematicTree
from ee_control.program.arrays import Array, Arrays, LookUp, Results, Table, as_tuples
from ee_control.robot.bodies import BASE, ancestors
from ee_control.robot.collision.model import CollisionModel

# List all that must stay apart, and measure it.
#
# A pair's *second* shape is a capsule of the robot. Its *first* is another capsule or an obstacle.


KIND, SECOND, FIRST, FIRST_BODY, BODY_PAIR = range(5)
"""The columns of a pair's row. ``FIRST`` counts the capsules, or the obstacles of its kind.
The last two count ``Pairs.first_bodies`` and ``Pairs.paths``."""
LINKS = "links"
_NO_DISTANCE_M = 1e9
Path = tuple[tuple[int, int], ...]
"""The bodies whose joints lie between two bodies, each with -1 going up and 1 going down."""


class Pairs(NamedTuple):
    tables: dict[str, Table]
    """By the kind of their first shapes: ``LINKS`` or one of ``obstacles.KINDS``."""
    paths: dict[tuple[int, int], Path]
    """For the first and the second body of any pair. Obstacles lie on the base."""

    @property
    def first_bodies(self) -> list[int]:
        return _first_bodies(self.paths)


def _first_bodies(paths: dict[tuple[int, int], Path]) -> list[int]:
    return list(dict.fromkeys(first for first, _ in paths))


@lru_cache(maxsize=16)
def pairs_of(model: CollisionModel, joints: int, kinds: tuple[str, ...]) -> Pairs:
    """Those that one of the chain's first ``joints`` can move. ``kinds`` has each obstacle's."""
    capsules, (tables, paths) = model.capsules, Pairs({}, {})
    candidates = {LINKS: [(a, capsules[a].body, b) for a, b, _ in model.pairs]}
    for kind in dict.fromkeys(kinds):
        each = np.ndindex(kinds.count(kind), len(capsules))
        candidates[kind] = [(obstacle, BASE, capsule) for obstacle, capsule in each]
    for kind, of_kind in candidates.items():
        rows = []
        for first, first_body, second in of_kind:
            bodies = first_body, capsules[second].body
            path = _path(model, *bodies)
            if any(model.bodies[body].joint.driver < joints for body, _ in path):
                paths[bodies] = path
                places = _first_bodies(paths).index(first_body), list(paths).index(bodies)
                rows.append((len(tables), second, first, *places))
        if rows:
            tables[kind] = tuple(rows)
    return Pairs(tables, paths)


def _path(model: CollisionModel, first: int, second: int) -> Path:
    up, down = ancestors(model.bodies, first), ancestors(model.bodies, second)
    return (*((x, -1) for x in up if x not in down), *((x, 1) for x in down[::-1] if x not in up))


def capsule_ends(xp: Arrays, model: CollisionModel, frames: Array) -> Array:
    """``(C, K, 2, 3)`` in the base frame, from what ``sampled_frames`` gives."""
    ends = as_tuples([[(*x.start_in_body, 1), (*x.end_in_body, 1)] for x in model.capsules])
    own_frames = xp.take(frames, tuple(x.body + 1 for x in model.capsules))
    return xp.dot(own_frames[:, :, None], xp.constant(ends)[:, None, :, None], axis=4)


class Scene:
    """One row's capsules, with ``(C, 2, 3)`` ends, among its obstacles."""

    def __init__(
        self, xp: Arrays, model: CollisionModel, pairs: Pairs, ends: Array, around: Sequence[Array]
    ) -> None:
        self._xp, self._tables, self._ends = xp, pairs.tables, ends
        self._around = dict(zip(obstacles.KINDS, around))
        self._radii = xp.constant(tuple(x.radius_m for x in model.capsules))

    def separation(self, kind: str, look_up: LookUp) -> Separation:
        """Between the surfaces of pairs of one kind, in the base frame."""
        xp, ends, radii = self._xp, look_up(self._ends, SECOND), look_up(self._radii, SECOND)
        if kind == LINKS:
            normals, heights = distances.from_segments(xp, ends, look_up(self._ends, FIRST))
            radii = radii + look_up(self._radii, FIRST)
        else:
            normals, heights = obstacles.KINDS[kind](xp, ends, look_up(self._around[kind], FIRST))
        return Separation(normals, heights - radii[:, None])

    def separation_of(self, pair: Array) -> Separation:
        """For the row of one pair of any kind, which may differ between environments."""
        xp, look_up = self._xp, look_up_of(self._xp, pair)
        each = [self.separation(kind, look_up) for kind in self._tables]
        return Separation(*(look_up(xp.concat(parts), KIND) for parts in zip(*each)))

    def clearance(self) -> Array:
        """Metres between the nearest pair."""
        xp = self._xp

        def nearness(kind: str, look_up: LookUp) -> Array:
            return -distances.lower_end(xp, self.separation(kind, look_up).heights)

        searches = [(table, partial(nearness, kind)) for kind, table in self._tables.items()]
        _, nearest = xp.argmax(searches, xp.constant(-_NO_DISTANCE_M))
        return distances.lower_end(xp, self.separation_of(nearest).heights)[0]


def look_up_of(xp: Arrays, pair: Array) -> LookUp:
    """What ``argmax`` gives a score, but for its winner alone, and with gradients."""
    return lambda x, column: xp.stack([xp.pick(x, pair[column])])


class FifthDerivatives:
    """Of any point of a pair's second body, seen from its first, along a motion of length 1.

    Each link between the two adds its length times the fifth power of the joint moves that turn it.
    """

    def __init__(self, xp: Arrays, model: CollisionModel, pairs: Pairs) -> None:
        self._xp, joints = xp, [body.joint for body in model.bodies]
        self._shape = (len(pairs.paths), 1 + max(map(len, pairs.paths.values())))
        lengths_m, is_sliding = np.zeros((2, *self._shape))
        turned_by, body_of_link = np.zeros((2, *self._shape), int)
        sets: dict[tuple[bool, ...], int] = {}  # Many pairs share the joints that turn a link.
        for row, ((_, second), path) in enumerate(pairs.paths.items()):
            turning = np.zeros((len(path) + 1, len(joints)), bool)
            for link, (body, sign) in enumerate(path):
                joint, body_of_link[row, link] = joints[body], body
                lengths_m[row, link] = np.linalg.norm(np.array(joint.joint_in_previous)[:3, 3])
                is_sliding[row, link] = joint.prismatic
                turning[link + (sign > 0) :, body] = not joint.prismatic
            ends = [(x.start_in_body, x.end_in_body) for x in model.capsules if x.body == second]
            lengths_m[row, len(path)] = np.linalg.norm(ends, axis=2).max()
            turned_by[row, : len(turning)] = [sets.setdefault(tuple(x), len(sets)) for x in turning]
        self._sets, self._lengths_m = as_tuples(list(sets)), as_tuples(lengths_m)
        self._is_sliding = as_tuples(is_sliding) if is_sliding.any() else None
        self._turned_by = tuple(turned_by.ravel().tolist())
        self._body_of_link = tuple(body_of_link.ravel().tolist())

    def bounds(self, positions: Array, sizes: Array) -> Array:
        """Metres for each of ``Pairs.paths``, from the bodies' ``(B,)`` joint positions at the
        start and the sizes of their moves."""
        xp = self._xp

        def of_links(x: Array, indices: tuple[int, ...]) -> Array:
            return xp.reshape(xp.take(x, indices), self._shape)

        angles = xp.dot(xp.constant(self._sets), sizes, axis=1)
        fourths = (angles * angles) * (angles * angles)
        fifths = of_links(fourths * angles, self._turned_by)
        each = xp.constant(self._lengths_m) * fifths
        if self._is_sliding is not None:
            slides, offsets = (of_links(x, self._body_of_link) for x in (sizes, xp.abs(positions)))
            sliding = (offsets + slides) * fifths + 5 * slides * of_links(fourths, self._turned_by)
            each = xp.add_product(each, xp.constant(self._is_sliding), sliding)
        return xp.sum(each, axis=1)


# Prove that the straight joint-space motion to a target is clear, or say how it is not.
#
# At the start, a plane parts the two shapes of each pair, and it stays fixed to the first body. The
# motion is clear if both ends of the capsule stay on their side of it. Each end's height over time
# is a quartic through five samples, up to a remainder that the joints' moves bound. A quartic stays
# above its least Bézier control value, so those are checked, and not the samples.


_DEGREE = 4
_SHARES = (1 - np.cos(np.linspace(0, math.pi, _DEGREE + 1))) / 2  # Chebyshev-Lobatto nodes.
_BERNSTEIN = [math.comb(_DEGREE, k) * _SHARES**k * _SHARES[::-1] ** (_DEGREE - k) for k in range(5)]
_TO_CONTROL_VALUES = as_tuples(np.linalg.inv(np.transpose(_BERNSTEIN))[1:, 1:].round(12))
# The remainder is at most t (1 - t) / (16 · 5!) times the fifth derivative, and the three inner
# Bernstein polynomials sum to at least 3.5 t (1 - t).
_REMAINDER = (1 / (16 * 120 * 3.5),) * 3 + (0.0,)
# Control value k moves by k / 4 of the target's move, along a blend of the two ends' gradients.
_LEVERS = tuple(_DEGREE / k for k in range(1, _DEGREE + 1))
_BLENDS = tuple((1 - k / (_DEGREE - 1), k / (_DEGREE - 1)) for k in range(_DEGREE))
_ROUNDING_M = 4e-6  # Without it, float32 would stop a link that slides at a constant height.


class Start(NamedTuple):
    """What one row knows before it moves."""

    positions: Array
    """``(B,)`` of the bodies' joints."""
    around: tuple[Array, ...]
    """What ``obstacles.in_base`` gives."""
    margin_m: Array


class Drives(NamedTuple):
    """Allowances for joints that do not follow the straight motion exactly. By default they do."""

    margin_m_per_square_rad: float = 0.0
    """A long move is a fast one, and overshoots. The margin grows with its squared length."""
    most_added_margin_m: float = 0.0
    braking_m: float = 0.0
    """Within this of the margin, a step may use only half of the gap, so that the arm slows."""
    most_retreat_m: float = 0.0
    """A blocked link that has drifted into the margin is asked this far back out. Otherwise each
    step would start from the last one's error, until the link touches."""


class Robot:
    """What is the same for all motions of one robot."""

    def __init__(
        self, xp: Arrays, model: CollisionModel, pairs: Pairs, joints: int, drives: Drives
    ) -> None:
        self.xp, self.model, self.pairs, self.drives = xp, model, pairs, drives
        self.bodies = KinematicTree(xp, model.bodies)
        self.fifth_derivatives = FifthDerivatives(xp, model, pairs)
        coupling = self.bodies.coupling(joints)
        self.coupling = xp.constant(as_tuples(coupling))
        signs = [[dict(x).get(i, 0) for i in range(len(coupling))] for x in pairs.paths.values()]
        self.signs = xp.constant(as_tuples(signs))

    def clearance(self, q: Array, around: tuple[Array, ...]) -> Array:
        """Metres between the nearest pair, at all of the chain's joints."""
        frames = self.bodies.sampled_frames(self.bodies.positions(q)[None])
        ends = capsule_ends(self.xp, self.model, frames)
        return Scene(self.xp, self.model, self.pairs, ends[:, 0], around).clearance()


class LinearMotion:
    """From a start, by an ``(N,)`` joint change."""

    def __init__(self, robot: Robot, start: Start, change: Array) -> None:
        xp = self._xp = robot.xp
        added_m = robot.drives.margin_m_per_square_rad * xp.sum(change * change)
        self._margin_m = start.margin_m + xp.minimum(added_m, robot.drives.most_added_margin_m)
        self._robot, self._given_margin_m, self._change = robot, start.margin_m, change
        moves = xp.dot(robot.coupling, change, axis=1)
        shares = xp.constant(as_tuples(_SHARES[:, None]))
        self._frames = robot.bodies.sampled_frames(xp.add_product(start.positions, shares, moves))
        self._first_frames = xp.take(self._frames, tuple(x + 1 for x in robot.pairs.first_bodies))
        self._ends = capsule_ends(xp, robot.model, self._frames)
        self._scene = Scene(xp, robot.model, robot.pairs, self._ends[:, 0], start.around)
        self._fifth_derivatives = robot.fifth_derivatives.bounds(start.positions, xp.abs(moves))

    def worst(self, least_m: Array) -> Results:
        """The metres that the target must move to clear the worst pair, but at least ``least_m``;
        and that pair. The motion is clear if the first is not positive."""
        tables = self._robot.pairs.tables.items()
        return self._xp.argmax(
            [(rows, partial(self._depth, kind)) for kind, rows in tables], least_m
        )

    def linearised(self, pair: Array) -> Results:
        """That depth again, now with a gradient; the ``(N,)`` metres that each joint gains per
        unit; the pair's normal in the base frame; and how far within the margin it starts."""
        xp, robot, look_up = self._xp, self._robot, look_up_of(self._xp, pair)
        at_start = self._scene.separation_of(pair)
        normals, gaps = (x[0] for x in self._gaps(at_start, look_up, turns=True))
        remainders = self._remainders(look_up)[0]
        depths = (remainders - xp.smallest(gaps)) * xp.constant(_LEVERS)
        depth = xp.largest(depths)

        control = _shares_of(xp, xp.less_equal(depth, depths))
        at_control = xp.sum(gaps * control, axis=1)
        end = _shares_of(xp, xp.less_equal(at_control, xp.smallest(at_control)))
        first_and_last = (0, _DEGREE)
        points = xp.sum(xp.take(look_up(self._ends, SECOND)[0], first_and_last) * end[:, None], 1)
        blend = xp.sum(xp.constant(_BLENDS) * control[:, None])
        forces = xp.take(normals, first_and_last) * blend[:, None]
        wrenches = xp.concat([forces, xp.cross(points, forces, axis=1)], axis=1)
        origin = xp.constant((0.0, 0.0, 0.0))
        screws = xp.stack(
            [robot.bodies.screws(self._frames[1:, k], origin) for k in first_and_last]
        )
        torques = xp.sum(xp.sum(screws * wrenches[:, None], axis=2))
        torques = torques * look_up(robot.signs, BODY_PAIR)[0]
        gradient = xp.sum(robot.coupling * torques[:, None])
        # The remainder goes as the fifth power of the change.
        remainder, change = xp.sum(remainders * xp.constant(_LEVERS) * control), self._change
        shrinking = (_DEGREE + 1) * remainder / (xp.sum(change * change) + xp.eps)
        within_m = xp.maximum(self._margin_m - lower_end(xp, at_start.heights)[0], 0.0)
        return depth, gradient - shrinking * change, xp.sum(forces), within_m

    def _depth(self, kind: str, look_up: LookUp) -> Array:
        xp = self._xp
        _, gaps = self._gaps(self._scene.separation(kind, look_up), look_up, kind == LINKS)
        depths = (self._remainders(look_up) - lower_end(xp, gaps)) * xp.constant(_LEVERS)
        return xp.largest(xp.transpose(depths))

    def _remainders(self, look_up: LookUp) -> Array:
        return look_up(self._fifth_derivatives, BODY_PAIR)[:, None] * self._xp.constant(_REMAINDER)

    def _gaps(self, at_start: Separation, look_up: LookUp, turns: bool) -> Results:
        """The planes' ``(P, 5, 3)`` normals over time, and the ``(P, 2, 4)`` control values of
        how far each end is above the lowest that it may go: the margin, or the start."""
        xp, ends, normals = self._xp, look_up(self._ends, SECOND), at_start.normals[:, None]
        if turns:
            frames = look_up(self._first_frames, FIRST_BODY)
            in_body = xp.dot(frames[:, 0, :, :3], at_start.normals[:, :, None], axis=1)
            later = xp.dot(frames[:, 1:, :, :3], in_body[:, None, None], axis=3)
            normals = xp.concat([normals, later], axis=1)
            origins = xp.dot(frames[:, :, :, 3], normals, axis=2)
        heights = xp.dot(ends, normals[:, :, None], axis=3)
        heights = heights - origins[:, :, None] if turns else heights
        rises = heights[:, 1:] - heights[:, :1]
        weights = xp.transpose(xp.constant(_TO_CONTROL_VALUES))
        controls = xp.dot(rises[:, :, :, None], weights[:, None], axis=1)
        nearest, least_m = lower_end(xp, at_start.heights), self._margin_m
        if braking_m := self._robot.drives.braking_m:
            kept_m = 0.5 * xp.minimum(nearest - self._given_margin_m, braking_m)
            least_m = xp.maximum(self._given_margin_m + kept_m, least_m)
        floors = xp.minimum(nearest, least_m + 2 * _ROUNDING_M) - _ROUNDING_M
        return normals, (at_start.heights - floors[:, None])[:, :, None] + controls


def _shares_of(xp: Arrays, flags: Array) -> Array:
    """Equal shares for those that are set."""
    ones = xp.where(flags, 1.0, 0.0)
    return ones * (1.0 / xp.maximum(xp.sum(ones), 1.0))
