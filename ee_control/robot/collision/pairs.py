"""Choose what to keep apart for self-collision."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ee_control.robot.bodies import body_poses
from ee_control.robot.collision.distances import hull_distance, segment_distance
from ee_control.robot.collision.enclosing import Cell
from ee_control.robot.collision.model import Pair
from ee_control.robot.collision.samples import CLEAR_M, Samples, moved_ends, nearer_than
from ee_control.robot.collision.solids import Robot, Solid
from ee_control.robot.tree import Floats

_FAR_M = 0.07
_ALWAYS = 0.95
_SEARCH_STEPS = 80
_SEARCH_STARTS = 3


def link_pairs(robot: Robot, first: Solid, second: Solid) -> list[tuple[str, str]]:
    """Those that are neither adjacent nor excluded by the description."""
    both = itertools.product(first.links, second.links)
    return [(min(pair), max(pair)) for pair in both if frozenset(pair) not in robot.skipped]


def guarded_solids(
    robot: Robot, solids: Sequence[Solid], cells: Sequence[Cell], samples: Samples, fine_m: float
) -> tuple[Any, Floats]:
    """Which solids to keep apart, ``(n, n)``; and ``(S,)`` distances of those, where they are near.

    Leaves out links that nearly always touch. Of close neighbours, also those that never touch, and
    those that are never ``fine_m`` apart, a gap that capsules would fill.
    ``cells`` has a capsule around each solid.
    """
    guarded = np.zeros((len(solids),) * 2, dtype=bool)
    for (i, a), (j, b) in itertools.combinations(enumerate(solids), 2):
        guarded[i, j] = bool(samples.joints_between(a.body, b.body) and link_pairs(robot, a, b))
    placed = [samples.place(solid.body, cell) for solid, cell in zip(solids, cells)]
    near = [np.empty((3, 0), dtype=int)]
    for i, row in enumerate(guarded):
        others = np.flatnonzero(row).tolist()
        for j, rows in zip(others, nearer_than(CLEAR_M, placed[i], [placed[j] for j in others])):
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
        is_left_out = np.mean(own_m < CLEAR_M) >= _ALWAYS
        if samples.are_neighbours(*body_of[which[:, own[0]]]):
            is_left_out |= own_m.min() > 0 or np.mean(own_m < fine_m) >= _ALWAYS
        if is_left_out:
            guarded &= ~np.outer(part_of == a, part_of == b)
        else:
            gaps_m = np.minimum(gaps_m, own_m)
    return guarded | guarded.T, gaps_m


def pairs_in_reach(
    samples: Samples, bodies: Sequence[int], cells: Sequence[Cell], pairs: Sequence[tuple[int, int]]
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
        gaps_m = segment_distance(*moved_ends(poses, ends[both])) - radii_m[both].sum(axis=0)
        is_nearer = gaps_m < least_m[rows]
        least_m[rows[is_nearer]], q[rows[is_nearer]] = gaps_m[is_nearer], tried[is_nearer]
        of_pair_m = least_m.reshape(len(pairs), -1).min(axis=1)
        is_apart = np.repeat(of_pair_m > 0, _SEARCH_STARTS)
        rows = np.flatnonzero(is_apart & (least_m < _FAR_M + (2 * size or np.inf)))
    found = zip(pairs, of_pair_m.round(4).tolist())
    return tuple(Pair(a, b, least) for (a, b), least in found if least <= _FAR_M)
