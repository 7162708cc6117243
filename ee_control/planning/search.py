"""RRT-Connect for many rows at once.

One tree grows from each row's start and one from its goals. In a round, the smaller reaches toward
some random joints, and the other then runs at each new node until something blocks it. All rows
share the random numbers, so none depends on the others.
"""

from __future__ import annotations

import math
from typing import Callable

import numpy as np
import torch
from torch import Tensor

IsClear = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From ``(E,)`` rows and the ``(E, N)`` two ends of their lines, to ``(E,)`` flags."""

_MOST_SAMPLES = 20_000
_FIRST_SAMPLES, _GROWTH, _MOST_SAMPLES_AT_ONCE = 2, 1.15, 256
# Short reaches get out of a shelf, and long ones cross free space. Radians, or metres.
_SHORTEST_REACH, _LONGEST_REACH = 0.4, 1.2
_RUN = 0.7
_MOST_DISTANCES = 2**22  # At once, which bounds the memory.


class _Forest:
    """Every node of all rows. A root is its own parent."""

    def __init__(self, like: Tensor) -> None:
        self.points, self.count = like.new_empty(1024, like.shape[-1]), 0
        self.parents = torch.empty(1024, dtype=torch.long, device=like.device)

    def add(self, points: Tensor, parents: Tensor | None = None) -> Tensor:
        first, self.count = self.count, self.count + len(points)
        while self.count > len(self.points):
            self.points, self.parents = (torch.cat([x, x]) for x in (self.points, self.parents))
        nodes = torch.arange(first, self.count, device=points.device)
        self.points[first : self.count] = points
        self.parents[first : self.count] = nodes if parents is None else parents
        return nodes

    def to_roots(self, nodes: Tensor) -> Tensor:
        """``(R, K, N)``, padded with the root."""
        way = [nodes]
        while not torch.equal(above := self.parents[way[-1]], way[-1]):
            way.append(above)
        return self.points[torch.stack(way, dim=1)]


class _Trees:
    """The nearest nodes in the trees of R rows. Tree 2 r grows from row r's start.

    Joints are rounded to small whole numbers, whose products are exact. So the nearest is the same
    however a matrix product is summed, and under TF32.
    """

    def __init__(self, lower: Tensor, upper: Tensor) -> None:
        rows, joints = lower.shape
        steps = min(1023, math.isqrt(2**24 // (3 * joints)))
        widest = (upper - lower).amax(1, keepdim=True).clamp(min=1e-6)
        self._middle = ((lower + upper) / 2).repeat_interleave(2, dim=0)
        self._scale = (2 * steps / widest).repeat_interleave(2, dim=0)
        self.counts = torch.zeros(2 * rows, dtype=torch.long, device=lower.device)
        self._nodes = self.counts.new_zeros(2 * rows, 0)
        self._rounded = lower.new_zeros(2 * rows, 0, joints + 1, dtype=torch.float32)

    def keep(self, is_kept: Tensor) -> None:
        trees = is_kept.repeat_interleave(2)
        for name, x in vars(self).items():
            setattr(self, name, x[trees])

    def add(self, trees: Tensor, nodes: Tensor, points: Tensor) -> None:
        """The nodes of one tree follow each other."""
        added = torch.bincount(trees, minlength=len(self.counts))
        places = (self.counts + added - added.cumsum(0))[trees]
        places += torch.arange(len(trees), device=trees.device)
        self.counts = self.counts + added
        if (lacking := int(self.counts.max()) - self._nodes.shape[1]) > 0:
            more = lacking + self._nodes.shape[1] // 2
            empty = self._rounded.new_zeros(len(self.counts), more, self._rounded.shape[2])
            empty[..., -1] = math.inf
            self._rounded = torch.cat([self._rounded, empty], dim=1)
            self._nodes = torch.nn.functional.pad(self._nodes, (0, more))
        rounded = self._round(trees, points[:, None])[:, 0]
        self._rounded[trees, places] = torch.cat([rounded, rounded.square().sum(1, True)], dim=1)
        self._nodes[trees, places] = nodes

    def nearest(self, trees: Tensor, points: Tensor) -> Tensor:
        """``(R, M)`` nodes, for ``(R,)`` trees and ``(R, M, N)`` points."""
        width, found = int(self.counts[trees].max()), []
        size = max(1, _MOST_DISTANCES // (width * points.shape[1]))
        for some, own in zip(trees.split(size), points.split(size)):
            nodes, rounded = self._rounded[some, :width], self._round(some, own)
            with torch.autocast(points.device.type, enabled=False):
                squares = torch.baddbmm(
                    nodes[:, None, :, -1], rounded, nodes[..., :-1].mT, alpha=-2
                )
            found.append(self._nodes[some[:, None], squares.argmin(2)])
        return torch.cat(found)

    def _round(self, trees: Tensor, points: Tensor) -> Tensor:
        return ((points - self._middle[trees, None]) * self._scale[trees, None]).round().float()


def lengths(changes: Tensor) -> Tensor:
    """Euclidean, along the last axis, and added in one order whatever the batch."""
    first, *others = changes.square().unbind(-1)
    return torch.sqrt(sum(others, first))


def search(
    is_clear: IsClear,
    rows: Tensor,
    starts: Tensor,
    goals: tuple[Tensor, Tensor],
    bounds: tuple[Tensor, Tensor],
    seed: int,
) -> tuple[Tensor, Tensor]:
    """Those of the ``(R,)`` rows that find a way, and their ``(F, K, N)`` ways, in which a point
    may be repeated. ``goals`` has ``(R, G, N)`` joints, and which of them count."""
    random, forest, trees = np.random.default_rng(seed), _Forest(starts), _Trees(*bounds)
    (lower, upper), own = bounds, torch.arange(len(rows), device=rows.device)
    trees.add(2 * own, forest.add(starts), starts)
    trees.add(2 * goals[1].nonzero()[:, 0] + 1, forest.add(goals[0][goals[1]]), goals[0][goals[1]])
    solved, samples, count = [rows.new_zeros(3, 0)], 0, float(_FIRST_SAMPLES)

    while len(rows) and samples < _MOST_SAMPLES:
        shares, weights, reaches = (
            starts.new_tensor(random.random((int(count), width)).tolist())
            for width in (starts.shape[1], starts.shape[1], 1)
        )
        reaches = _SHORTEST_REACH * (_LONGEST_REACH / _SHORTEST_REACH) ** reaches[:, 0]
        samples, count = samples + int(count), min(_GROWTH * count, _MOST_SAMPLES_AT_ONCE)
        own = torch.arange(len(rows), device=rows.device)
        growing = 2 * own + (trees.counts[1::2] <= trees.counts[::2])

        # The smaller tree reaches out. Each joint goes a random part of the way, since the moves
        # that lead out of a tight place are mostly those of a few joints.
        aims = lower[:, None] + shares * (upper - lower)[:, None]
        parents = trees.nearest(growing, aims)
        here = forest.points[parents]
        ends = _toward(here, here + weights**2 * (aims - here), reaches)[0]
        each = rows.repeat_interleave(len(shares)), here.flatten(0, 1), ends.flatten(0, 1)
        is_new = is_clear(*each).view_as(parents)
        if not len(place := is_new.nonzero()[:, 0]):
            continue
        aims = ends[is_new]
        new = forest.add(aims, parents[is_new])
        trees.add(growing[place], new, aims)

        # The other runs at each new node, and keeps where it stops.
        order = (is_new.cumsum(1) - 1)[is_new]
        packed = lower[:, None].repeat(1, int(order.max()) + 1, 1)
        packed[place, order] = aims
        last = trees.nearest(growing ^ 1, packed)[place, order]
        first, has_met = last.clone(), torch.zeros_like(place, dtype=torch.bool)
        going = torch.arange(len(place), device=rows.device)
        while len(going):
            here = forest.points[last[going]]
            there, is_there = _toward(here, aims[going], _RUN)
            passes = is_clear(rows[place[going]], here, there)
            going, is_there = going[passes], is_there[passes]
            last[going] = forest.add(there[passes], last[going])
            has_met[going] = is_there
            going = going[~is_there]
        moved = last != first
        trees.add(growing[place[moved]] ^ 1, last[moved], forest.points[last[moved]])

        if len(met := has_met.nonzero()[:, 0]):
            met = met[torch.diff(place[met], prepend=place.new_full((1,), -1)) > 0]
            pair = torch.stack([new[met], last[met]])
            pair = torch.where(growing[place[met]] % 2 == 0, pair, pair.flip(0))
            solved.append(torch.cat([rows[place[met]][None], pair]))
            is_left = torch.ones_like(own, dtype=torch.bool).index_fill(0, place[met], False)
            rows, lower, upper = rows[is_left], lower[is_left], upper[is_left]
            trees.keep(is_left)

    rows, from_start, to_goal = torch.cat(solved, dim=1)
    return rows, torch.cat([forest.to_roots(from_start).flip(1), forest.to_roots(to_goal)], dim=1)


def _toward(starts: Tensor, aims: Tensor, most: Tensor | float) -> tuple[Tensor, Tensor]:
    """At most so far on the way to each aim, and whether that is the aim."""
    shares = (most / lengths(aims - starts))[..., None]
    return torch.where(shares >= 1, aims, starts + shares * (aims - starts)), shares[..., 0] >= 1
