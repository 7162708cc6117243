"""Cover a robot with as few capsules as are tight and seldom block free motion.

Each solid starts as one capsule. Capsules are cut where they stick out too far, and where they
raise false alarms: they touch in a sample in which the real links are clear. Then all that can do
without a capsule of their own are merged.
"""

from __future__ import annotations

import heapq
import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ee_control.robot.bodies import BASE
from ee_control.robot.collision.convex import common_shape, directions
from ee_control.robot.collision.distances import segment_distance, segment_offset
from ee_control.robot.collision.enclosing import Bounds, Cell, cuts, eased, enclosed, finished
from ee_control.robot.collision.geometry import Shape
from ee_control.robot.collision.model import CollisionModel, LinkCapsule
from ee_control.robot.collision.pairs import guarded_solids, link_pairs, pairs_in_reach
from ee_control.robot.collision.samples import CLEAR_M, LIKELY_STARTS, Placed, Samples, nearer_than
from ee_control.robot.collision.solids import Robot, allowed_excess_m, bounds_of, solids_of
from ee_control.robot.tree import Floats

_MOST_CAPSULES_A_SOLID = 4
"""To be tight. False alarms may ask for more."""
_FALSE_ALARMS = 0.012
"""As a share of the clear samples, this many are not worth another capsule."""
_PRICES_A_PAIR = (4e-5, 1.5e-4, 5e-4)
"""The share of false alarms that a capsule must prevent, for each distance it adds to a step.
It rises in rounds, so that the cheapest merges come first."""
_PRICE_OF_SLACK = 0.001
"""The share of false alarms that is worth sticking out by all of the tolerance."""
_USUAL_OBSTACLES = 2
_START_WEIGHT = 0.02
_CUTS_A_BODY = 3
_SUSPECTS = 2
_MOST_ROWS = 400
_BASE_LOOSENESS = 3.0
"""The base meets no obstacle, so it needs to be tight only where the arm comes near it."""
_ROUNDING_M = 1e-6


def fit(robot: Robot) -> CollisionModel:
    cover = _Cover(robot)
    cover.cut_until_tight()
    cover.ease()
    cover.cut_false_alarms()
    for price in _PRICES_A_PAIR:
        cover.merge(price)
        cover.ease()
    return cover.model()


@dataclass(eq=False)
class _Capsule:
    body: int
    solids: tuple[int, ...]
    """Those of which the cell holds a part."""
    bounds: Bounds
    cell: Cell
    samples: Samples

    @cached_property
    def placed(self) -> Placed:
        return self.samples.place(self.body, self.cell)

    @cached_property
    def cuts(self) -> list[list[Cell]]:
        return cuts(self.cell, self.bounds)

    def cut(self, index: int) -> list[_Capsule]:
        halves = [finished(half, self.bounds) for half in self.cuts[index]]
        return [replace(self, cell=half) for half in halves]


class _Cover:
    def __init__(self, robot: Robot) -> None:
        self.robot, self.samples = robot, Samples(robot)
        self.tolerance_m = allowed_excess_m(robot)
        self.solids = solids_of(robot, self.tolerance_m)
        bounds = [bounds_of([solid]) for solid in self.solids]
        shapes = [Shape(solid.polytope.vertices, solid.radius_m) for solid in self.solids]
        cells = list(map(enclosed, shapes, bounds))
        fine_m = self.tolerance_m / 2
        self.guarded, gaps_m = guarded_solids(robot, self.solids, cells, self.samples, fine_m)
        is_clear = gaps_m >= CLEAR_M
        weights = is_clear.astype(float)
        roomy = gaps_m[LIKELY_STARTS] > self.tolerance_m
        weights[LIKELY_STARTS] += roomy * _START_WEIGHT * weights.sum()
        # From here on only the clear samples count, as only they can have false alarms.
        self.weights, clear = weights[is_clear] / (weights.sum() or 1), self.samples.only(is_clear)
        self.whole = [
            _Capsule(solid.body, (index,), bounds[index], cells[index], clear)
            for index, solid in enumerate(self.solids)
        ]
        # For each capsule: each other one that it falsely touches, and in which samples.
        self.alarms: dict[_Capsule, dict[_Capsule, Any]] = {}
        self.alarms_in_sample = np.zeros(len(self.weights))

    def cut_until_tight(self) -> None:
        for whole in self.whole:
            parts = [whole]
            while whole.body != BASE and len(parts) < _MOST_CAPSULES_A_SOLID:
                parts.sort(key=lambda part: part.cell.excess_m)
                if parts[-1].cell.excess_m <= self.tolerance_m:
                    break
                parts += parts.pop().cut(0)
            for part in parts:
                self._add(part)

    def ease(self) -> None:
        for capsule in list(self.alarms):
            if self.alarms[capsule]:
                self._remove(capsule)
                self._add(self._eased(capsule))

    def cut_false_alarms(self) -> None:
        for _ in range(_CUTS_A_BODY * (len(self.robot.bodies) + 1)):
            if self._false_alarms() <= _FALSE_ALARMS:
                return
            shares = self.weights / np.maximum(self.alarms_in_sample, 1)
            met = {c: _contacts(c, own, shares) for c, own in self.alarms.items() if own}
            suspects = heapq.nlargest(_SUSPECTS, met, key=lambda c: _blame(c.cell, met[c]))
            gains = np.array([_gains(capsule, met[capsule]) for capsule in suspects])
            worst, cut = np.unravel_index(gains.argmax(), gains.shape)
            self._remove(suspects[worst])
            for half in suspects[worst].cut(int(cut)):
                self._add(self._eased(half))

    def merge(self, price: float) -> None:
        """Tries each two capsules of a body, first those whose common one is hardly larger."""
        waiting: list[tuple[float, int, _Capsule, _Capsule, Cell]] = []
        order = itertools.count()

        def propose(a: _Capsule, b: _Capsule) -> None:
            if a.body != b.body:
                return
            gap_m = segment_distance(a.cell.ends, b.cell.ends) - a.cell.radius_m - b.cell.radius_m
            if gap_m < self._allowed_m(a.body):
                both = enclosed(common_shape(a.cell.shape, b.cell.shape), a.bounds, quickly=True)
                growth = _volume(both) / (_volume(a.cell) + _volume(b.cell))
                heapq.heappush(waiting, (growth, next(order), a, b, both))

        for a, b in itertools.combinations(self.alarms, 2):
            propose(a, b)
        while waiting:
            *_, a, b, cell = heapq.heappop(waiting)
            if a in self.alarms and b in self.alarms and (both := self._merged(a, b, cell, price)):
                self._remove(a)
                self._remove(b)
                for other in self.alarms:
                    propose(both, other)
                self._add(both)

    def model(self) -> CollisionModel:
        found = sorted(self.alarms, key=lambda capsule: (capsule.body, capsule.solids))
        capsules = []
        for capsule in found:
            start, end = map(tuple, capsule.cell.ends.round(6).tolist())
            radius_m = round(capsule.cell.radius_m + 2 * _ROUNDING_M, 6)
            link = self.solids[capsule.solids[0]].links[0]
            capsules.append(LinkCapsule(link, capsule.body, start, end, radius_m))
        candidates = itertools.combinations(range(len(found)), 2)
        pairs = [(i, j) for i, j in candidates if self._are_guarded(found[i], found[j])]
        names = {
            pair
            for i, j in np.argwhere(self.guarded)
            for pair in link_pairs(self.robot, self.solids[i], self.solids[j])
        }
        bodies, cells = [c.body for c in found], [c.cell for c in found]
        return CollisionModel(
            tuple(self.robot.bodies),
            tuple(capsules),
            pairs_in_reach(self.samples, bodies, cells, pairs),
            tuple(sorted(names)),
        )

    def _are_guarded(self, a: _Capsule, b: _Capsule) -> bool:
        return any(self.guarded[i, j] for i in a.solids for j in b.solids)

    def _near(self, capsule: _Capsule, gap_m: float = CLEAR_M) -> dict[_Capsule, Any]:
        """The capsules that come so near, and in which samples."""
        others = [other for other in self.alarms if self._are_guarded(capsule, other)]
        near = nearer_than(gap_m, capsule.placed, [other.placed for other in others])
        return {other: rows for other, rows in zip(others, near) if len(rows)}

    def _add(self, capsule: _Capsule) -> None:
        self.alarms[capsule] = self._near(capsule)
        for other, rows in self.alarms[capsule].items():
            self.alarms[other][capsule] = rows
            self.alarms_in_sample[rows] += 1

    def _remove(self, capsule: _Capsule) -> None:
        for other, rows in self.alarms.pop(capsule).items():
            del self.alarms[other][capsule]
            self.alarms_in_sample[rows] -= 1

    def _false_alarms(self) -> float:
        return float(self.weights[self.alarms_in_sample > 0].sum())

    def _eased(self, capsule: _Capsule) -> _Capsule:
        """The same cell in a capsule whose slack lies where other links seldom come."""
        near = self._near(capsule, CLEAR_M + self.tolerance_m)
        if not near:
            return capsule
        counts = np.bincount(np.concatenate(list(near.values())), minlength=len(self.weights))
        met = _contacts(capsule, near, self.weights / np.maximum(counts, 1))
        offsets_m = np.einsum("rei,ri->re", met.ends, met.normals).min(axis=1) - met.radii_m
        avoided = Bounds(met.normals, offsets_m - CLEAR_M, met.weights)
        allowed_m = self._allowed_m(capsule.body)
        cell = eased(capsule.cell, capsule.bounds, avoided, allowed_m, _PRICE_OF_SLACK / allowed_m)
        return replace(capsule, cell=cell)

    def _allowed_m(self, body: int) -> float:
        return self.tolerance_m * (_BASE_LOOSENESS if body == BASE else 1.0)

    def _merged(self, a: _Capsule, b: _Capsule, quick: Cell, price: float) -> _Capsule | None:
        """None if one capsule for both is too loose, or blocks too much."""
        allowed_m = max(self._allowed_m(a.body), a.cell.excess_m, b.cell.excess_m)
        if self._sticks_out_m(a.body, quick) > 2 * allowed_m:
            return None
        solids = tuple(dict.fromkeys(itertools.chain(*(c.solids for c in _by_volume(a, b)))))
        bounds = bounds_of([self.solids[index] for index in solids])
        cell = finished(quick, bounds)
        if max(cell.excess_m, self._sticks_out_m(a.body, cell)) > allowed_m:
            return None
        both = _Capsule(a.body, solids, bounds, cell, a.samples)
        saved = _USUAL_OBSTACLES + min(len(self._near(old, self.tolerance_m)) for old in (a, b))
        affordable = max(price * saved, _FALSE_ALARMS - self._false_alarms())
        added = self._added_alarms(both, a, b)
        if affordable < added < 10 * affordable:
            both = self._eased(both)
            added = self._added_alarms(both, a, b)
        return both if added <= affordable else None

    def _added_alarms(self, new: _Capsule, *replaced: _Capsule) -> float:
        """Also counts a part of those that others hide, as the others may yet go."""
        is_new, theirs = np.zeros(len(self.weights)), np.zeros(len(self.weights))
        for rows in self._near(new).values():
            is_new[rows] = 1
        for rows in itertools.chain(*(self.alarms[old].values() for old in replaced)):
            theirs[rows] += 1
        change = is_new - (theirs > 0)
        return float(change @ (self.weights / (1 + self.alarms_in_sample - theirs)))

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
    chosen, weights = _thinned(sample_weights[rows])
    poses = capsule.samples.poses[capsule.body, rows[chosen]]
    ends = (ends[chosen] - poses[:, None, :3, 3]) @ poses[:, :3, :3]
    normals = segment_offset(ends, capsule.cell.ends)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12
    return _Contacts(ends, radii_m[chosen], normals, weights)


def _blame(cell: Cell, met: _Contacts) -> float:
    """False alarms, each by how far this capsule sticks out toward the other."""
    reach_m = (cell.ends @ met.normals.T).max(axis=0) + cell.radius_m
    real_m = (cell.shape.points @ met.normals.T).max(axis=0) + cell.shape.radius_m
    return float((reach_m - real_m) @ met.weights)


def _gains(capsule: _Capsule, met: _Contacts) -> Floats:
    """How much each cut eases a capsule's false alarms.

    Ending one may take several cuts, so a thinner capsule counts as progress too. Otherwise a stout
    solid is cut into ever more slices, each as stout as the last.
    """

    def harm(cell: Cell) -> Floats:
        gaps_m = segment_distance(cell.ends, met.ends) - cell.radius_m - met.radii_m
        return np.asarray(np.sqrt(np.maximum(CLEAR_M - gaps_m, 0)) * cell.radius_m)

    before = harm(enclosed(capsule.cell.shape, capsule.bounds, quickly=True))
    after = np.array([np.maximum(*map(harm, cut)) for cut in capsule.cuts])
    return np.asarray((before - after) @ met.weights / capsule.cell.radius_m)


def _thinned(weights: Floats) -> tuple[Any, Floats]:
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
