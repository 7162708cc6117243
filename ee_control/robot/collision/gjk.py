"""The plane that best parts two convex hulls, for P pairs at once, by GJK in NumPy.

Whatever the normal, the gap along it is at most the distance. So a search that ends early is still
safe. ``backends/fused/c/contacts.h`` has the same for one pair.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ee_control.robot.tree import Floats

ITERATIONS, PUSHES = 24, 3
TOUCHING_M, PUSH_M = 1e-5, 2e-3
_TOLERANCE_M, _TINY = 1e-10, 1e-30


class Separation(NamedTuple):
    normals: Floats
    """``(P, 3)`` unit vectors, from the first hull to the second."""
    gaps_m: Floats
    """``(P,)`` along those. A negative one is a depth."""
    most_m: Floats
    """``(P,)`` the distance is no more than this."""
    simplex: Any
    """``(P, 3, 2)``: up to three pairs of vertices, between which the nearest points lie. The
    first is repeated where there are fewer, and in all three where the normal is not theirs."""
    is_nearest: Any
    """``(P,)`` whether the normal is that of the nearest points."""


def separation(firsts: Floats, seconds: Floats, guesses: Floats) -> Separation:
    """For ``(P, V, 3)`` vertices each, from ``(P, 3)`` unit normals.

    Hulls that overlap are pushed just apart along the best normal so far, and searched again. That
    ends at a local least depth.
    """
    found = _search(firsts, seconds, guesses)
    (rows,) = np.nonzero(~(found.gaps_m > TOUCHING_M))
    for _ in range(PUSHES if len(rows) else 0):
        normals = found.normals[rows]
        pushes = (PUSH_M - found.gaps_m[rows, None]) * normals
        apart = _search(firsts[rows], seconds[rows] + pushes[:, None], normals)
        found.normals[rows] = apart.normals
        found.gaps_m[rows] = apart.gaps_m - dot(apart.normals, pushes)
    found.most_m[rows], found.is_nearest[rows] = found.gaps_m[rows], False
    (rows,) = np.nonzero(~found.is_nearest)
    found.simplex[rows] = support(firsts[rows], seconds[rows], found.normals[rows])[1][:, None]
    return found


def _search(firsts: Floats, seconds: Floats, normals: Floats) -> Separation:
    count = len(normals)
    newest, pair = support(firsts, seconds, normals)
    points, simplex = np.repeat(newest[:, None], 3, 1), np.repeat(pair[:, None], 3, 1)
    found = Separation(
        normals.copy(),
        dot(normals, newest),
        np.full(count, np.inf),
        simplex.copy(),
        np.zeros(count, bool),
    )
    rows, nearest = np.arange(count), newest
    for _ in range(ITERATIONS):
        length = np.sqrt(dot(nearest, nearest))
        # Once the simplex holds the origin, it gets no nearer.
        is_apart = (length > 0.1 * TOUCHING_M) & (length <= 1.001 * found.most_m[rows])
        found.most_m[rows] = np.minimum(found.most_m[rows], length)
        normals = nearest / (length[:, None] + _TINY)
        newest, pair = support(firsts[rows], seconds[rows], normals)
        gaps = dot(normals, newest)
        is_better = is_apart & (gaps > found.gaps_m[rows])
        found.normals[rows[is_better]] = normals[is_better]
        found.gaps_m[rows[is_better]] = gaps[is_better]
        is_known = (simplex == pair[:, None]).all(2).any(1)
        is_done = is_apart & (is_known | (length - gaps <= _TOLERANCE_M))
        found.simplex[rows[is_done]], found.is_nearest[rows[is_done]] = simplex[is_done], True
        if not (going := is_apart & ~is_done).any():
            break
        rows, newest, pair = rows[going], newest[going], pair[going]
        nearest, kept = _nearest_on_new_faces(points[going], newest)
        each = np.arange(len(rows))[:, None]
        points = np.concatenate([points[going], newest[:, None]], axis=1)[each, kept]
        simplex = np.concatenate([simplex[going], pair[:, None]], axis=1)[each, kept]
    return found


def support(firsts: Floats, seconds: Floats, normals: Floats) -> tuple[Floats, Any]:
    """From the first hull's highest vertex to the second's lowest, and their ``(P, 2)`` indices."""
    rows, normals = np.arange(len(normals)), normals[:, :, None]
    top, bottom = (firsts @ normals)[..., 0].argmax(1), (seconds @ normals)[..., 0].argmin(1)
    return seconds[rows, bottom] - firsts[rows, top], np.stack([top, bottom], axis=1)


# The corners of each face and edge that has the newest point, which is number 3.
_KEPT = np.array([[3, 0, 2], [3, 1, 0], [3, 2, 1], [3, 0, 3], [3, 1, 3], [3, 2, 3], [3, 3, 3]])


def _nearest_on_new_faces(triangle: Floats, apex: Floats) -> tuple[Floats, Any]:
    """Of the faces that meet at ``apex``: the point nearest the origin, and its row of _KEPT."""
    a, u = apex[:, None], triangle - apex[:, None]
    v = u[:, [2, 0, 1]]
    uu, vv, uv, au, av = dot(u, u), dot(v, v), dot(u, v), dot(a, u), dot(a, v)
    area = uu * vv - uv * uv
    s, t = (uv * av - vv * au) / (area + _TINY), (uv * au - uu * av) / (area + _TINY)
    along = np.minimum(-au / (uu + _TINY), 1.0)
    on_faces, on_edges = a + s[..., None] * u + t[..., None] * v, a + along[..., None] * u
    points = np.concatenate([on_faces, on_edges, a], axis=1)
    is_inside = (area > 1e-12 * uu * vv) & (s > 0) & (t > 0) & (s + t < 1)
    is_valid = np.concatenate([is_inside, along > 0, np.ones((len(a), 1), bool)], axis=1)
    # Near its edge a face is nearer only by rounding, but its normal is the right one.
    squares = dot(points, points) * np.repeat([1 - 1e-12, 1.0], [3, 4])
    best = np.where(is_valid, squares, np.inf).argmin(axis=1)
    return points[np.arange(len(apex)), best], _KEPT[best]


def dot(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.einsum("...i,...i->...", a, b))
