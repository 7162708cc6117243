"""Which of a robot's links to keep apart, and how far apart their joints let them be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ee_control.robot.bodies import Body, ancestors, body_poses
from ee_control.robot.collision.gjk import separation
from ee_control.robot.tree import Floats, Shape

if TYPE_CHECKING:
    from ee_control.robot.collision.model import Link

MOST_MARGIN_M = 0.05
_SKINS_M = 0.002  # So that no pair is held by how its two hulls were simplified.
_FEW_SAMPLES, _SAMPLES, _GRID = 4, 128, 24


class Pair(NamedTuple):
    """Two links that may collide. The first one's body has the lower index."""

    first: int
    second: int
    least_m: float = -math.inf
    """They never come nearer. It is known only if at most two joints lie between them."""
    most_m: float = math.inf
    """The widest margin that they can keep, if that is under ``MOST_MARGIN_M``."""
    overlapping_share: float = 0.0
    """Of random poses, for such a close pair."""


def drivers_between(bodies: Sequence[Body], first: int, second: int) -> list[int]:
    between = {*ancestors(bodies, first)} ^ {*ancestors(bodies, second)}
    return sorted({bodies[body].joint.driver for body in between})


def measured(
    bodies: Sequence[Body],
    links: Sequence[Link],
    candidates: Sequence[tuple[int, int]],
    limits: tuple[Sequence[float], Sequence[float]],
) -> list[Pair]:
    """All but those that overlap in every pose, as the two sides of a joint may."""
    lower, upper = np.array(limits)
    lower = np.where(np.isfinite(lower), lower, np.minimum(upper - math.tau, -math.pi))
    upper = np.where(np.isfinite(upper), upper, lower + math.tau)
    # Some are at a limit, where links are nearest or furthest.
    shares = np.random.default_rng(0).uniform(-0.1, 1.1, (_SAMPLES, len(lower))).clip(0, 1)
    poses, found = body_poses(bodies, lower + shares * (upper - lower)), []
    for pair in candidates:
        a, b = sorted(pair, key=lambda index: links[index].body)
        first, second, own = links[a], links[b], Pair(a, b)
        for count in (_FEW_SAMPLES, _SAMPLES):
            gaps_m = _gaps_m(first, second, poses[:, :count], MOST_MARGIN_M + _SKINS_M)
            if gaps_m.max() > MOST_MARGIN_M + _SKINS_M:
                break
        else:
            if gaps_m.max() <= 0:
                continue
            most_m, share = float(gaps_m.max()) - _SKINS_M, float(np.mean(gaps_m <= 0))
            own = own._replace(most_m=most_m, overlapping_share=share)
        drivers = drivers_between(bodies, first.body, second.body)
        if len(drivers) <= 2 and gaps_m.min() > 0:
            own = own._replace(least_m=_least_m(bodies, first, second, drivers, lower, upper))
        found.append(own)
    return [pair for pair in found if pair.least_m <= MOST_MARGIN_M]


def _least_m(
    bodies: Sequence[Body], first: Link, second: Link, drivers: Any, lower: Floats, upper: Floats
) -> float:
    """On a grid of the joints, less what the distance changes from one point to the next."""
    grid = np.stack(np.meshgrid(*np.linspace(lower, upper, _GRID).T[drivers]), axis=-1)
    q = np.tile(lower, (grid[..., 0].size, 1))
    q[:, drivers] = grid.reshape(len(q), -1)
    first, second = (x._replace(shapes=(_hull_of_all(x.shapes),)) for x in (first, second))
    gaps_m = _gaps_m(first, second, body_poses(bodies, q)).reshape(grid.shape[:-1])
    each = (np.moveaxis(gaps_m, axis, 0) for axis in range(gaps_m.ndim))
    return min(float((np.minimum(x[1:], x[:-1]) - np.abs(np.diff(x, axis=0))).min()) for x in each)


def _hull_of_all(shapes: Sequence[Shape]) -> Shape:
    return Shape(np.vstack([x.points for x in shapes]), max(x.radius_m for x in shapes))


def _gaps_m(first: Link, second: Link, poses: Floats, enough_m: float = math.inf) -> Floats:
    """``(S,)`` at the bodies' ``(B + 1, S, 4, 4)`` poses. One over ``enough_m`` may be too low."""
    relative = np.linalg.inv(poses[first.body]) @ poses[second.body]
    least_m = np.full(len(relative), np.inf)
    for a, b in itertools.product(first.shapes, second.shapes):
        points = b.points @ relative[:, :3, :3].swapaxes(1, 2) + relative[:, None, :3, 3]
        guesses = points.mean(axis=1) - a.points.mean(axis=0) + 1e-9
        guesses /= np.linalg.norm(guesses, axis=1, keepdims=True)
        radii_m = a.radius_m + b.radius_m
        bottoms = (points @ guesses[:, :, None]).min(axis=(1, 2))
        gaps_m = bottoms - (a.points @ guesses.T).max(axis=0) - radii_m
        if len(rows := np.flatnonzero(gaps_m <= np.minimum(least_m, enough_m))):
            firsts = np.broadcast_to(a.points, (len(rows), *a.points.shape))
            gaps_m[rows] = separation(firsts, points[rows], guesses[rows]).gaps_m - radii_m
        least_m = np.minimum(least_m, gaps_m)
    return least_m
