"""Cover a robot with as few capsules as are tight and seldom block free motion.

Each solid starts as one capsule. Capsules are cut where they stick out too far, and where they
give false positives: they touch in a random configuration in which the real links are clear. Then
all that can do without a capsule of their own are merged, and the pairs to check are chosen.
"""

from __future__ import annotations

import copy
import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ee_control.robot.bodies import BASE, ancestors, body_poses
from ee_control.robot.collision.convex import (
    Cell,
    Planes,
    bounding_capsule,
    common_shape,
    cuts,
    directions,
    hull_distance,
    refined,
    segment_distance,
    segment_offset,
    shifted_away,
)
from ee_control.robot.collision.model import CollisionModel, LinkCapsule, Pair
from ee_control.robot.collision.solids import (
    Robot,
    Solid,
    allowed_excess_m,
    solids_of,
    support_planes,
)
from ee_control.robot.tree import Floats, Shape

_MOST_CAPSULES_PER_SOLID = 4
"""To be tight. False positives may ask for more."""
_FALSE_POSITIVES = 0.012
"""As a share of the clear samples, this many are not worth another capsule."""
_COSTS_PER_PAIR = (4e-5, 1.5e-4, 5e-4)
"""The share of false positives that a capsule must prevent, for each distance it adds to a step.
It rises in rounds, so that the cheapest merges come first."""
_COST_OF_SLACK = 0.001
"""The share of false positives that is worth sticking out by all of the tolerance."""
_USUAL_OBSTACLES = 2
_START_WEIGHT = 0.02
_CUTS_PER_BODY = 3
_CUT_CANDIDATES = 2
_MOST_ROWS = 400
_BASE_LOOSENESS = 3.0
"""The base meets no obstacle, so it needs to be tight only where the arm comes near it."""
_ROUNDING_M = 1e-6
_CLEAR_M = 0.005
"""The default margin."""
_SAMPLES = 6000
_LIKELY_STARTS = slice(2)
"""The samples with all joints nearest to zero, and with all in the middle of their ranges."""
_FEW_JOINTS = 2
_FAR_M = 0.07
_ALWAYS = 0.95
_SEARCH_STEPS = 80
_SEARCH_STARTS = 3


def fit(robot: Robot) -> CollisionModel:
    fitting = _CapsuleFit(robot)
    fitting.cut_until_tight()
    fitting.shift_slack()
    fitting.cut_false_positives()
    for cost in _COSTS_PER_PAIR:
        fitting.merge(cost)
        fitting.shift_slack()
    return fitting.model()


@dataclass(eq=False)
class _Capsule:
    body: int
    solids: tuple[int, ...]
    """Those of which the cell holds a part."""
    bounds: Planes
    cell: Cell
    samples: _Samples

    @cached_property
    def placed(self) -> _Placed:
        return self.samples.place(self.body, self.cell)

    @cached_property
    def cuts(self) -> list[list[Cell]]:
        return cuts(self.cell, self.bounds)

    def cut(self, index: int) -> list[_Capsule]:
        halves = [refined(half, self.bounds) for half in self.cuts[index]]
        return [replace(self, cell=half) for half in halves]


class _CapsuleFit:
    def __init__(self, robot: Robot) -> None:
        self.robot, self.samples = robot, _Samples(robot)
        self.tolerance_m = allowed_excess_m(robot)
        self.solids = solids_of(robot, self.tolerance_m)
        bounds = [support_planes([solid]) for solid in self.solids]
        shapes = [Shape(solid.polytope.vertices, solid.radius_m) for solid in self.solids]
        cells = list(map(bounding_capsule, shapes, bounds))
        fine_m = self.tolerance_m / 2
        self.checked, gaps_m = _solids_to_check(robot, self.solids, cells, self.samples, fine_m)
        is_clear = gaps_m >= _CLEAR_M
        weights = is_clear.astype(float)
        roomy = gaps_m[_LIKELY_STARTS] > self.tolerance_m
        weights[_LIKELY_STARTS] += roomy * _START_WEIGHT * weights.sum()
        # From here on only the clear samples count, as only they can have false positives.
        self.weights, clear = weights[is_clear] / (weights.sum() or 1), self.samples.only(is_clear)
        self.whole = [
            _Capsule(solid.body, (index,), bounds[index], cells[index], clear)
            for index, solid in enumerate(self.solids)
        ]
        # For each capsule: each other one that it falsely touches, and in which samples.
        self.contacts: dict[_Capsule, dict[_Capsule, Any]] = {}
        self.contacts_in_sample = np.zeros(len(self.weights))

    def cut_until_tight(self) -> None:
        for whole in self.whole:
            parts = [whole]
            while whole.body != BASE and len(parts) < _MOST_CAPSULES_PER_SOLID:
                parts.sort(key=lambda part: part.cell.excess_m)
                if parts[-1].cell.excess_m <= self.tolerance_m:
                    break
                parts += parts.pop().cut(0)
            for part in parts:
                self._add(part)

    def shift_slack(self) -> None:
        for capsule in list(self.contacts):
            if self.contacts[capsule]:
                self._remove(capsule)
                self._add(self._shifted(capsule))

    def cut_false_positives(self) -> None:
        for _ in range(_CUTS_PER_BODY * (len(self.robot.bodies) + 1)):
            if self._false_positives() <= _FALSE_POSITIVES:
                return
            shares = self.weights / np.maximum(self.contacts_in_sample, 1)
            met = {c: _contacts(c, own, shares) for c, own in self.contacts.items() if own}
            candidates = heapq.nlargest(
                _CUT_CANDIDATES, met, key=lambda c: _overreach(c.cell, met[c])
            )
            gains = np.array([_gains(capsule, met[capsule]) for capsule in candidates])
            worst, cut = np.unravel_index(gains.argmax(), gains.shape)
            self._remove(candidates[worst])
            for half in candidates[worst].cut(int(cut)):
                self._add(self._shifted(half))

    def merge(self, cost: float) -> None:
        """Tries each two capsules of a body, first those whose common one is hardly larger."""
        waiting: list[tuple[float, int, _Capsule, _Capsule, Cell]] = []
        order = itertools.count()

        def propose(a: _Capsule, b: _Capsule) -> None:
            if a.body != b.body:
                return
            gap_m = segment_distance(a.cell.ends, b.cell.ends) - a.cell.radius_m - b.cell.radius_m
            if gap_m < self._allowed_m(a.body):
                both = bounding_capsule(
                    common_shape(a.cell.shape, b.cell.shape), a.bounds, coarse=True
                )
                growth = _volume(both) / (_volume(a.cell) + _volume(b.cell))
                heapq.heappush(waiting, (growth, next(order), a, b, both))

        for a, b in itertools.combinations(self.contacts, 2):
            propose(a, b)
        while waiting:
            *_, a, b, cell = heapq.heappop(waiting)
            if (
                a in self.contacts
                and b in self.contacts
                and (both := self._merged(a, b, cell, cost))
            ):
                self._remove(a)
                self._remove(b)
                for other in self.contacts:
                    propose(both, other)
                self._add(both)

    def model(self) -> CollisionModel:
        found = sorted(self.contacts, key=lambda capsule: (capsule.body, capsule.solids))
        capsules = []
        for capsule in found:
            start, end = map(tuple, capsule.cell.ends.round(6).tolist())
            radius_m = round(capsule.cell.radius_m + 2 * _ROUNDING_M, 6)
            link = self.solids[capsule.solids[0]].links[0]
            capsules.append(LinkCapsule(link, capsule.body, start, end, radius_m))
        candidates = itertools.combinations(range(len(found)), 2)
        pairs = [(i, j) for i, j in candidates if self._are_checked(found[i], found[j])]
        names = {
            pair
            for i, j in np.argwhere(self.checked)
            for pair in _link_pairs(self.robot, self.solids[i], self.solids[j])
        }
        bodies, cells = [c.body for c in found], [c.cell for c in found]
        return CollisionModel(
            tuple(self.robot.bodies),
            tuple(capsules),
            _pairs_in_reach(self.samples, bodies, cells, pairs),
            tuple(sorted(names)),
        )

    def _are_checked(self, a: _Capsule, b: _Capsule) -> bool:
        return any(self.checked[i, j] for i in a.solids for j in b.solids)

    def _near(self, capsule: _Capsule, gap_m: float = _CLEAR_M) -> dict[_Capsule, Any]:
        """The capsules that come so near, and in which samples."""
        others = [other for other in self.contacts if self._are_checked(capsule, other)]
        near = _nearer_than(gap_m, capsule.placed, [other.placed for other in others])
        return {other: rows for other, rows in zip(others, near) if len(rows)}

    def _add(self, capsule: _Capsule) -> None:
        self.contacts[capsule] = self._near(capsule)
        for other, rows in self.contacts[capsule].items():
            self.contacts[other][capsule] = rows
            self.contacts_in_sample[rows] += 1

    def _remove(self, capsule: _Capsule) -> None:
        for other, rows in self.contacts.pop(capsule).items():
            del self.contacts[other][capsule]
            self.contacts_in_sample[rows] -= 1

    def _false_positives(self) -> float:
        return float(self.weights[self.contacts_in_sample > 0].sum())

    def _shifted(self, capsule: _Capsule) -> _Capsule:
        """The same cell in a capsule whose slack lies where other links seldom come."""
        near = self._near(capsule, _CLEAR_M + self.tolerance_m)
        if not near:
            return capsule
        counts = np.bincount(np.concatenate(list(near.values())), minlength=len(self.weights))
        met = _contacts(capsule, near, self.weights / np.maximum(counts, 1))
        offsets_m = np.einsum("rei,ri->re", met.ends, met.normals).min(axis=1) - met.radii_m
        avoided = Planes(met.normals, offsets_m - _CLEAR_M, met.weights)
        allowed_m = self._allowed_m(capsule.body)
        cell = shifted_away(
            capsule.cell, capsule.bounds, avoided, allowed_m, _COST_OF_SLACK / allowed_m
        )
        return replace(capsule, cell=cell)

    def _allowed_m(self, body: int) -> float:
        return self.tolerance_m * (_BASE_LOOSENESS if body == BASE else 1.0)

    def _merged(self, a: _Capsule, b: _Capsule, quick: Cell, cost: float) -> _Capsule | None:
        """None if one capsule for both is too loose, or blocks too much."""
        allowed_m = max(self._allowed_m(a.body), a.cell.excess_m, b.cell.excess_m)
        if self._sticks_out_m(a.body, quick) > 2 * allowed_m:
            return None
        solids = tuple(dict.fromkeys(itertools.chain(*(c.solids for c in _by_volume(a, b)))))
        bounds = support_planes([self.solids[index] for index in solids])
        cell = refined(quick, bounds)
        if max(cell.excess_m, self._sticks_out_m(a.body, cell)) > allowed_m:
            return None
        both = _Capsule(a.body, solids, bounds, cell, a.samples)
        saved = _USUAL_OBSTACLES + min(len(self._near(old, self.tolerance_m)) for old in (a, b))
        affordable = max(cost * saved, _FALSE_POSITIVES - self._false_positives())
        added = self._added_contacts(both, a, b)
        if affordable < added < 10 * affordable:
            both = self._shifted(both)
            added = self._added_contacts(both, a, b)
        return both if added <= affordable else None

    def _added_contacts(self, new: _Capsule, *replaced: _Capsule) -> float:
        """Also counts a part of those that others hide, as the others may yet go."""
        is_new, theirs = np.zeros(len(self.weights)), np.zeros(len(self.weights))
        for rows in self._near(new).values():
            is_new[rows] = 1
        for rows in itertools.chain(*(self.contacts[old].values() for old in replaced)):
            theirs[rows] += 1
        change = is_new - (theirs > 0)
        return float(change @ (self.weights / (1 + self.contacts_in_sample - theirs)))

    def _sticks_out_m(self, body: int, cell: Cell) -> float:
        """About how far a capsule's surface gets from the body, which may have hollows."""
        axis = np.linspace(cell.ends[0], cell.ends[1], 5)
        points = (axis[:, None] + cell.radius_m * directions(32)).reshape(-1, 3)
        own = [solid for solid in self.solids if solid.body == body]
        return float(np.min([s.polytope.excess_m(points) - s.radius_m for s in own], axis=0).max())


class _Contacts(NamedTuple):
    """R placements of other capsules around one, in its body's frame."""

    ends: Floats
    """``(R, 2, 3)``."""
    radii_m: Floats
    normals: Floats
    """``(R, 3)``, toward the other capsule."""
    weights: Floats


def _contacts(capsule: _Capsule, near: dict[_Capsule, Any], sample_weights: Floats) -> _Contacts:
    rows = np.concatenate(list(near.values()))
    ends = np.concatenate([other.placed.ends[some] for other, some in near.items()])
    radii_m = np.repeat([other.cell.radius_m for other in near], [*map(len, near.values())])
    chosen, weights = _subsampled(sample_weights[rows])
    poses = capsule.samples.poses[capsule.body, rows[chosen]]
    ends = (ends[chosen] - poses[:, None, :3, 3]) @ poses[:, :3, :3]
    normals = segment_offset(ends, capsule.cell.ends)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    return _Contacts(ends, radii_m[chosen], normals, weights)


def _overreach(cell: Cell, met: _Contacts) -> float:
    """False positives, each by how far this capsule sticks out toward the other."""
    reach_m = (cell.ends @ met.normals.T).max(axis=0) + cell.radius_m
    real_m = (cell.shape.points @ met.normals.T).max(axis=0) + cell.shape.radius_m
    return float((reach_m - real_m) @ met.weights)


def _gains(capsule: _Capsule, met: _Contacts) -> Floats:
    """How much each cut reduces a capsule's false positives.

    Ending one may take several cuts, so a thinner capsule counts as progress too. Otherwise a stout
    solid is cut into ever more slices, each as stout as the last.
    """

    def harm(cell: Cell) -> Floats:
        gaps_m = segment_distance(cell.ends, met.ends) - cell.radius_m - met.radii_m
        return np.asarray(np.sqrt(np.maximum(_CLEAR_M - gaps_m, 0)) * cell.radius_m)

    before = harm(bounding_capsule(capsule.cell.shape, capsule.bounds, coarse=True))
    after = np.array([np.maximum(*map(harm, cut)) for cut in capsule.cuts])
    return np.asarray((before - after) @ met.weights / capsule.cell.radius_m)


def _subsampled(weights: Floats) -> tuple[Any, Floats]:
    """Evenly spread indices, among them all the heavy ones, and the weights that they stand for."""
    total = weights.cumsum()
    chosen = np.flatnonzero(np.diff((_MOST_ROWS * total / total[-1]).round(), prepend=0))
    return chosen, np.diff(total[chosen], prepend=0)


def _volume(cell: Cell) -> float:
    length_m = float(np.linalg.norm(cell.ends[1] - cell.ends[0]))
    return np.pi * cell.radius_m**2 * (length_m + 4 / 3 * cell.radius_m) + 1e-18


def _by_volume(*capsules: _Capsule) -> list[_Capsule]:
    """The largest first, which gives a merged capsule its name."""
    return sorted(capsules, key=lambda capsule: -_volume(capsule.cell))


class _Placed(NamedTuple):
    """One capsule in each of S samples, in the base frame."""

    ends: Floats
    """``(S, 2, 3)``."""
    middles: Floats
    """``(3, S)``."""
    radius_m: float
    reach_m: float
    """From the middle."""


class _Samples:
    """S seeded random configurations within the limits, by which a fit is judged.

    Attributes:
        lower, upper: ``(N,)`` limits, made finite.
        q: ``(S, N)``.
        poses: ``(B + 1, S, 4, 4)`` of the bodies.
    """

    def __init__(self, robot: Robot) -> None:
        self.bodies, self.random = robot.bodies, np.random.RandomState(0)
        lower, upper = np.array(robot.lower), np.array(robot.upper)
        self.lower = np.where(np.isfinite(lower), lower, np.minimum(upper - np.pi, 0) - np.pi)
        self.upper = np.where(np.isfinite(upper), upper, np.maximum(lower + np.pi, 0) + np.pi)
        # Some are at a limit, where links come nearest.
        shares = self.random.uniform(-0.01, 1.01, (_SAMPLES, len(lower))).clip(0, 1)
        self.q = self.lower + shares * (self.upper - self.lower)
        self.q[_LIKELY_STARTS] = np.clip(0.0, lower, upper), (self.lower + self.upper) / 2
        self.poses = body_poses(robot.bodies, self.q)

    def only(self, is_kept: Any) -> _Samples:
        fewer = copy.copy(self)
        fewer.q, fewer.poses = self.q[is_kept], self.poses[:, is_kept]
        return fewer

    def joints_between(self, body: int, other: int) -> int:
        """How many of the chain's joints move one relative to the other."""
        between = {*ancestors(self.bodies, body)} ^ {*ancestors(self.bodies, other)}
        drivers = {self.bodies[index].joint.driver for index in between}
        return sum(bool(self.lower[driver] < self.upper[driver]) for driver in drivers)

    def are_neighbours(self, body: int, other: int) -> bool:
        """So few joints lie between them that they cannot touch unseen between the samples."""
        return self.joints_between(body, other) <= _FEW_JOINTS

    def place(self, body: int, cell: Cell) -> _Placed:
        ends = _moved_ends(self.poses[body], cell.ends)
        reach_m = cell.radius_m + float(np.linalg.norm(cell.ends[1] - cell.ends[0])) / 2
        return _Placed(ends, (ends[:, 0] + ends[:, 1]).T.copy() / 2, cell.radius_m, reach_m)


def _nearer_than(gap_m: float, own: _Placed, others: Sequence[_Placed]) -> list[Any]:
    """For each other capsule: the samples in which it is that near."""
    if not others:
        return []
    rows = []
    for other in others:
        between = other.middles - own.middles
        far_m = own.reach_m + other.reach_m + gap_m
        rows.append(np.flatnonzero(np.einsum("is,is->s", between, between) < far_m**2))
    theirs = np.concatenate([other.ends[some] for other, some in zip(others, rows)])
    axes_m = segment_distance(own.ends[np.concatenate(rows)], theirs)
    return [
        some[axis_m < own.radius_m + other.radius_m + gap_m]
        for other, some, axis_m in zip(others, rows, np.split(axes_m, np.cumsum([*map(len, rows)])))
    ]


def _moved_ends(poses: Floats, ends: Floats) -> Floats:
    """``(..., 2, 3)`` ends, moved by ``(..., 4, 4)`` poses."""
    return ends @ poses[..., :3, :3].swapaxes(-1, -2) + poses[..., None, :3, 3]


def _link_pairs(robot: Robot, first: Solid, second: Solid) -> list[tuple[str, str]]:
    """Those that are neither adjacent nor excluded by the description."""
    both = itertools.product(first.links, second.links)
    return [(min(pair), max(pair)) for pair in both if frozenset(pair) not in robot.skipped]


def _solids_to_check(
    robot: Robot, solids: Sequence[Solid], cells: Sequence[Cell], samples: _Samples, fine_m: float
) -> tuple[Any, Floats]:
    """Which solids to keep apart, ``(n, n)``; and ``(S,)`` distances of those, where they are near.

    Leaves out links that nearly always touch. Of close neighbours, also those that never touch, and
    those that are never ``fine_m`` apart, a gap that capsules would fill.
    ``cells`` has a capsule around each solid.
    """
    checked = np.zeros((len(solids),) * 2, dtype=bool)
    for (i, a), (j, b) in itertools.combinations(enumerate(solids), 2):
        checked[i, j] = bool(samples.joints_between(a.body, b.body) and _link_pairs(robot, a, b))
    placed = [samples.place(solid.body, cell) for solid, cell in zip(solids, cells)]
    near = [np.empty((3, 0), dtype=int)]
    for i, row in enumerate(checked):
        others = np.flatnonzero(row).tolist()
        for j, rows in zip(others, _nearer_than(_CLEAR_M, placed[i], [placed[j] for j in others])):
            near.append(np.stack(np.broadcast_arrays(i, j, rows)))
    which, sample = np.hstack(near)[:2], np.hstack(near)[2]
    body_of, part_of = np.array([(solid.body, solid.part) for solid in solids]).T
    vertices = [solid.polytope.vertices for solid in solids]
    real_m = hull_distance(vertices, which, samples.poses[body_of[which], sample])
    real_m -= np.array([solid.radius_m for solid in solids])[which].sum(axis=0)

    gaps_m, parts = np.full(len(samples.q), np.inf), part_of[which]
    for a, b in sorted(set(zip(*parts.tolist()))):
        own = np.flatnonzero((parts[0] == a) & (parts[1] == b))
        own_m = np.full(len(gaps_m), np.inf)
        np.minimum.at(own_m, sample[own], real_m[own])
        is_left_out = np.mean(own_m < _CLEAR_M) >= _ALWAYS
        if samples.are_neighbours(*body_of[which[:, own[0]]]):
            is_left_out |= own_m.min() > 0 or np.mean(own_m < fine_m) >= _ALWAYS
        if is_left_out:
            checked &= ~np.outer(part_of == a, part_of == b)
        else:
            gaps_m = np.minimum(gaps_m, own_m)
    return checked | checked.T, gaps_m


def _pairs_in_reach(
    samples: _Samples,
    bodies: Sequence[int],
    cells: Sequence[Cell],
    pairs: Sequence[tuple[int, int]],
) -> tuple[Pair, ...]:
    """Those of the pairs of capsules that can come near each other."""
    if not pairs:
        return ()
    placed = [samples.place(body, cell) for body, cell in zip(bodies, cells)]
    starts = []
    for a, b in pairs:
        between = placed[a].middles - placed[b].middles
        some = np.argpartition(np.einsum("is,is->s", between, between), 100)[:100]
        axes_m = segment_distance(placed[a].ends[some], placed[b].ends[some])
        starts.append(some[np.argsort(axes_m, kind="stable")[:_SEARCH_STARTS]])
    q = samples.q[np.concatenate(starts)]
    own = np.repeat(pairs, _SEARCH_STARTS, axis=0).T
    ends, radii_m = np.array([cell.ends for cell in cells]), np.array([c.radius_m for c in cells])

    # Samples miss rare contacts, so a random search goes on from each pair's nearest.
    least_m, rows = np.full(len(q), np.inf), np.arange(len(q))
    for size in (0.0, *np.geomspace(0.3, 0.01, _SEARCH_STEPS)):
        step = samples.random.standard_normal(q[rows].shape) * (samples.upper - samples.lower)
        step *= size * (samples.random.uniform(size=step.shape) < 0.5)
        tried, both = np.clip(q[rows] + step, samples.lower, samples.upper), own[:, rows]
        poses = body_poses(samples.bodies, tried)[np.array(bodies)[both], np.arange(len(rows))]
        gaps_m = segment_distance(*_moved_ends(poses, ends[both])) - radii_m[both].sum(axis=0)
        is_nearer = gaps_m < least_m[rows]
        least_m[rows[is_nearer]], q[rows[is_nearer]] = gaps_m[is_nearer], tried[is_nearer]
        of_pair_m = least_m.reshape(len(pairs), -1).min(axis=1)
        is_apart = np.repeat(of_pair_m > 0, _SEARCH_STARTS)
        rows = np.flatnonzero(is_apart & (least_m < _FAR_M + (2 * size or np.inf)))
    found = zip(pairs, of_pair_m.round(4).tolist())
    return tuple(Pair(a, b, least) for (a, b), least in found if least <= _FAR_M)
