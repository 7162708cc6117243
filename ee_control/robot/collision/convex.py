"""Convex geometry in NumPy: polytopes, distances, and the capsules that enclose a solid.

A solid is cut into cells that get one capsule each. A capsule is convex, so one that holds a cell's
vertices holds the whole cell.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.spatial import ConvexHull, QhullError

from ee_control.robot.tree import Floats, Shape

_THICKNESS_M = 1e-5
_MOST_GROWTH = 1.01
_FEW_VERTICES = 160
_TINY = 1e-18
_GJK_ITERATIONS = 24
_GJK_TOLERANCE_M = 2e-4
_RADIUS_FACTORS = np.array([1.0, 1.04, 1.1, 1.2, 1.35])
_CUTS = (0.3, 0.5, 0.7)
_SOFT_M = 0.004
_SIZE_WEIGHT = 0.4
"""Of a capsule's mean half width in its cost, so that all its sides are tight, not just one."""


class Polytope(NamedTuple):
    vertices: Floats
    """``(V, 3)``."""
    triangles: Any
    """``(F, 3)`` indices of vertices."""
    planes: Floats
    """``(F, 4)``: each triangle's outward normal, and minus its offset along that."""

    def excess_m(self, points: Floats) -> Floats:
        """``(P,)``: how far each point is beyond the planes; negative inside."""
        return np.asarray((points @ self.planes[:, :3].T + self.planes[:, 3]).max(axis=1))


def hull(points: Floats) -> Polytope:
    try:
        found = ConvexHull(points)
    except QhullError:  # Flat, or fewer than four points.
        points = (points[:, None] + Shape.box(_THICKNESS_M).points).reshape(-1, 3)
        found = ConvexHull(points, qhull_options="QJ")
    triangles = np.searchsorted(found.vertices, found.simplices)
    return Polytope(points[found.vertices], triangles, found.equations)


def simplified(points: Floats) -> Floats:
    """Few points whose hull contains that of ``points``, and is at most 1% larger."""
    vertices = hull(points).vertices
    if len(vertices) <= _FEW_VERTICES:
        return vertices
    chosen = np.unique((vertices @ directions(32).T).argmax(axis=0))
    middle = vertices[chosen].mean(axis=0)
    vertices = vertices - middle
    while True:
        inner = hull(vertices[chosen])
        growth = vertices @ (inner.planes[:, :3] / -inner.planes[:, 3:]).T
        farthest = growth.argmax(axis=0)[growth.max(axis=0) > _MOST_GROWTH]
        if not len(np.setdiff1d(farthest, chosen)):
            return np.asarray(middle + inner.vertices * max(growth.max(), 1.0))
        chosen = np.union1d(chosen, farthest)


def common_shape(first: Shape, second: Shape) -> Shape:
    """One that contains both. It is as round as the less round of them."""
    small, large = sorted((first, second), key=lambda shape: shape.radius_m)
    points = large.points
    if large.radius_m > small.radius_m:
        ball = Shape.ellipsoid(large.radius_m - small.radius_m).points
        points = simplified((points[:, None] + ball).reshape(-1, 3))
    return Shape(np.vstack([small.points, points]), small.radius_m)


def directions(count: int) -> Floats:
    """``(count, 3)`` unit vectors, spread evenly as a Fibonacci lattice."""
    index = np.arange(count)
    z, angle = 1 - (2 * index + 1) / count, index * np.pi * (3 - np.sqrt(5))
    return np.stack([np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z], 1)


def halves(polytope: Polytope, normal: Floats, fraction: float) -> tuple[Floats, Floats]:
    """The points of the two parts on either side of a plane, ``fraction`` of the way across."""
    vertices, height = polytope.vertices, polytope.vertices @ normal
    height = height - (height.min() + fraction * np.ptp(height))
    ends = polytope.triangles.ravel(), np.roll(polytope.triangles, 1, axis=1).ravel()
    crosses = (height[ends[0]] < 0) != (height[ends[1]] < 0)
    a, b = ends[0][crosses], ends[1][crosses]
    along = height[a] / (height[a] - height[b])
    section = vertices[a] + along[:, None] * (vertices[b] - vertices[a])
    return np.vstack([vertices[height < 0], section]), np.vstack([vertices[height >= 0], section])


def concavity_m(outer: Polytope, parts: list[Polytope]) -> float:
    """About how far the surface of ``outer`` gets from the parts whose hull it is."""
    weights = np.array([[1, 1, 1], [1.5, 1.5, 0], [1.5, 0, 1.5], [0, 1.5, 1.5]]) / 3
    points = (weights @ outer.vertices[outer.triangles]).reshape(-1, 3)
    return float(np.min([part.excess_m(points) for part in parts], axis=0).max())


def segment_distance(first: Floats, second: Floats) -> Floats:
    """Between segments given by their ends, as ``(..., 2, 3)``."""
    between = segment_offset(first, second)
    return np.sqrt(_dot(between, between))


def segment_offset(first: Floats, second: Floats) -> Floats:
    """``(..., 3)``: the shortest way from the second segment to the first."""
    u, v = first[..., 1, :] - first[..., 0, :], second[..., 1, :] - second[..., 0, :]
    w = first[..., 0, :] - second[..., 0, :]
    uu, vv, uv, uw, vw = _dot(u, u) + _TINY, _dot(v, v) + _TINY, _dot(u, v), _dot(u, w), _dot(v, w)
    s = np.clip((uv * vw - vv * uw) / np.maximum(uu * vv - uv * uv, _TINY), 0, 1)
    t = np.clip((uv * s + vw) / vv, 0, 1)
    s = np.clip((uv * t - uw) / uu, 0, 1)
    return np.asarray(w + s[..., None] * u - t[..., None] * v)


def to_segment(points: Floats, ends: Floats) -> tuple[Floats, Floats]:
    """``(P, 3)`` from the segment's nearest points to ``points``; ``(P,)`` how far along it."""
    axis = ends[1] - ends[0]
    along = np.clip((points - ends[0]) @ axis / (axis @ axis + _TINY), 0, 1)
    return points - ends[0] - along[:, None] * axis, along


def hull_distance(vertices: Sequence[Floats], which: Any, poses: Floats) -> Floats:
    """``(rows,)`` lower bounds, by GJK, that are 0 where the hulls meet.

    Row r places ``vertices[which[side, r]]`` at ``poses[side, r]``, for two sides.
    """

    def farthest(side: int, rows: Any, direction: Floats) -> Floats:
        pose, own = poses[side, rows], which[side, rows]
        local = np.einsum("rij,ri->rj", pose[:, :3, :3], direction)
        for index in np.unique(own):
            here = own == index
            local[here] = vertices[index][(local[here] @ vertices[index].T).argmax(axis=1)]
        return np.asarray(np.einsum("rij,rj->ri", pose[:, :3, :3], local) + pose[:, :3, 3])

    rows, bound = np.arange(which.shape[1]), np.zeros(which.shape[1])
    start = np.ones((len(rows), 3))
    nearest = farthest(0, rows, start) - farthest(1, rows, start)
    simplex = np.repeat(nearest[:, None], 3, axis=1)
    for _ in range(_GJK_ITERATIONS):
        length = np.sqrt(_dot(nearest, nearest)) + _TINY
        new = farthest(0, rows, -nearest) - farthest(1, rows, nearest)
        bound[rows] = np.maximum(bound[rows], _dot(new, nearest) / length)
        previous = length
        nearest, simplex = _nearest_on_new_faces(simplex, new)
        is_nearer = _dot(nearest, nearest) < previous**2 * (1 - 1e-9)
        going = is_nearer & (length - bound[rows] > _GJK_TOLERANCE_M)
        rows, nearest, simplex = rows[going], nearest[going], simplex[going]
        if not len(rows):
            break
    return bound


def _nearest_on_new_faces(triangle: Floats, apex: Floats) -> tuple[Floats, Floats]:
    """Of the three faces that meet at ``apex``: the point nearest the origin, and its face."""
    a, u = apex[:, None], triangle - apex[:, None]
    v = np.roll(u, 1, axis=1)
    uu, vv, uv, au, av = _dot(u, u) + _TINY, _dot(v, v), _dot(u, v), _dot(a, u), _dot(a, v)
    on_edges = a + np.clip(-au / uu, 0, 1)[..., None] * u
    determinant = np.maximum(uu * vv - uv * uv, _TINY)
    s, t = (uv * av - vv * au) / determinant, (uv * au - uu * av) / determinant
    inside = (s > 0) & (t > 0) & (s + t < 1)
    on_faces = np.where(inside[..., None], a + s[..., None] * u + t[..., None] * v, on_edges)
    points = np.concatenate([on_faces, on_edges], axis=1)
    best, rows = _dot(points, points).argmin(axis=1), np.arange(len(apex))
    face = np.stack([apex, triangle[rows, best % 3], triangle[rows, (best - 1) % 3]], axis=1)
    return points[rows, best], face


def _dot(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.einsum("...i,...i->...", a, b))


class Planes(NamedTuple):
    """Planes that touch a solid, beyond which its capsules should not reach."""

    normals: Floats
    offsets_m: Floats
    weights: Floats

    def excess_m(self, ends: Floats, radius_m: Floats | float) -> Floats:
        """The largest weighted one, for capsules with ``(..., 2, 3)`` ends."""
        reach = (ends @ self.normals.T).max(axis=-2) + np.asarray(radius_m)[..., None]
        return np.asarray(((reach - self.offsets_m) * self.weights).max(axis=-1))


class Cell(NamedTuple):
    """A convex part of a solid, and the capsule around it."""

    shape: Shape
    ends: Floats
    """``(2, 3)``."""
    radius_m: float
    excess_m: float


def bounding_capsule(shape: Shape, bounds: Planes, coarse: bool = False) -> Cell:
    """``coarse`` leaves out the optimiser, to compare many candidates."""
    points, padding_m = shape
    bounds = bounds._replace(offsets_m=bounds.offsets_m - padding_m)
    guess = _guess(points, bounds)
    tried = [guess] if coarse else [guess, _optimised(points, bounds, guess, _compactness)]
    found = [(ends, _radius_m(points, ends)) for ends in tried]
    ends, radius_m = min(found, key=lambda capsule: float(_cost(capsule[0], capsule[1], bounds)))
    return Cell(shape, ends, radius_m + padding_m, float(bounds.excess_m(ends, radius_m)))


def cuts(cell: Cell, bounds: Planes) -> list[list[Cell]]:
    """A few ways to make two cells of one, each with a coarse capsule. The tightest is first."""
    polytope, padding_m = hull(cell.shape.points), cell.shape.radius_m
    found = [
        [
            bounding_capsule(Shape(half, padding_m), bounds, True)
            for half in halves(polytope, normal, share)
        ]
        for normal in _frames(polytope.vertices).reshape(-1, 3)
        for share in _CUTS
    ]
    return sorted(found, key=lambda two: sum(_size_m(half) ** 3 for half in two))


def refined(cell: Cell, bounds: Planes) -> Cell:
    """From one with a coarse capsule."""
    return bounding_capsule(cell.shape._replace(points=hull(cell.shape.points).vertices), bounds)


def shifted_away(
    cell: Cell, bounds: Planes, avoided: Planes, most_m: float, cost_per_m: float
) -> Cell:
    """Moves a capsule's slack away from planes, whose weights say what crossing each one costs.

    The excess costs ``cost_per_m``, and stays within ``most_m`` unless it is more already.
    """
    points, padding_m = cell.shape
    most_m, total = max(most_m, cell.excess_m), avoided.weights.sum()

    def cost(x: Floats) -> tuple[float, Floats]:
        """In metres, so that its slopes are of order one."""
        heights_m = x[:6].reshape(2, 3) @ avoided.normals.T
        # Rounded, as a capsule that lies along a plane is a common optimum.
        tilt_m = heights_m[1] - heights_m[0]
        rounded_m = np.sqrt(tilt_m**2 + (0.2 * _SOFT_M) ** 2)
        depth_m = heights_m.mean(axis=0) + rounded_m / 2 + x[6] + padding_m - avoided.offsets_m
        crossed = 1 / (1 + np.exp(np.minimum(-depth_m / _SOFT_M, 50)))
        slopes = avoided.weights * crossed * (1 - crossed) / _SOFT_M
        of_ends = (1 + np.outer((-1, 1), tilt_m / rounded_m)) / 2 * slopes @ avoided.normals
        value, scale = avoided.weights @ crossed + cost_per_m * x[7], 10 * _SOFT_M / total
        return scale * value, scale * np.append(of_ends, (slopes.sum(), cost_per_m))

    inner = bounds._replace(offsets_m=bounds.offsets_m - padding_m)
    ends = _optimised(points, inner, cell.ends, cost, 0.999 * most_m)
    radius_m = _radius_m(points, ends) + padding_m
    new = Cell(cell.shape, ends, radius_m, float(bounds.excess_m(ends, radius_m)))
    costs = [cost(np.append(c.ends, (c.radius_m - padding_m, c.excess_m)))[0] for c in (new, cell)]
    return new if new.excess_m <= most_m and costs[0] < costs[1] else cell


def _radius_m(points: Floats, ends: Floats) -> float:
    return float(np.linalg.norm(to_segment(points, ends)[0], axis=1).max())


def _compactness(x: Floats) -> tuple[float, Floats]:
    """``_cost`` of the optimiser's unknowns, and its gradient."""
    axis = x[3:6] - x[:3]
    length_m = np.sqrt(axis @ axis + 1e-6)
    slope = _SIZE_WEIGHT / 4 * axis / length_m
    value = x[7] + _SIZE_WEIGHT * (x[6] + length_m / 4)
    return float(value), np.concatenate([-slope, slope, (_SIZE_WEIGHT, 1.0)])


def _size_m(cell: Cell) -> float:
    length_m = float(np.linalg.norm(cell.ends[1] - cell.ends[0]))
    return cell.excess_m + _SIZE_WEIGHT * (cell.radius_m + length_m / 4)


def _cost(ends: Floats, radius_m: Floats | float, bounds: Planes) -> Floats:
    length_m = np.linalg.norm(ends[..., 1, :] - ends[..., 0, :], axis=-1)
    return np.asarray(bounds.excess_m(ends, radius_m) + _SIZE_WEIGHT * (radius_m + length_m / 4))


def _frames(points: Floats) -> Floats:
    """``(2, 3, 3)``, with axes in rows: the body's own, and the points' principal ones."""
    centred = points - points.mean(axis=0)
    return np.stack([np.eye(3), np.linalg.eigh(centred.T @ centred)[1].T])


def _guess(points: Floats, bounds: Planes) -> Floats:
    """The ends of the best capsule along an axis of a bounding box."""
    frames = _frames(points)
    local = frames @ points.T
    middle = (local.max(axis=2) + local.min(axis=2)) / 2
    local = local - middle[..., None]
    across = ((local**2).sum(axis=1, keepdims=True) - local**2)[:, :, None]
    radii = np.sqrt(across.max(axis=3)) * _RADIUS_FACTORS
    slack = np.sqrt(np.maximum(radii[..., None] ** 2 - across, 0))
    low, high = (local[:, :, None] + slack).min(axis=3), (local[:, :, None] - slack).max(axis=3)
    between = (low + high) / 2
    along = np.stack([np.minimum(low, between), np.maximum(high, between)], axis=-1)
    centres = np.einsum("fa,fai->fi", middle, frames)
    ends = centres[:, None, None, None] + along[..., None] * frames[:, :, None, None]
    costs = _cost(ends.reshape(-1, 2, 3), radii.ravel(), bounds)
    return np.asarray(ends.reshape(-1, 2, 3)[costs.argmin()])


def _optimised(
    points: Floats,
    bounds: Planes,
    guess: Floats,
    cost_m: Callable[[Floats], tuple[float, Floats]],
    most_m: float = np.inf,
) -> Floats:
    """The ends of a capsule around the points that lowers a cost, given with its gradient.

    The unknowns are both ends, the radius and the excess. SLSQP has them in the cell's own size.
    """
    origin, unit = guess.mean(axis=0), float(np.ptp(points, axis=0).max()) + 1e-9
    points, ends = (points - origin) / unit, (guess - origin) / unit
    bounds = bounds._replace(offsets_m=(bounds.offsets_m - bounds.normals @ origin) / unit)
    count = len(bounds.normals)
    linear = np.zeros((2 * count, 8))
    linear[:count, :3] = linear[count:, 3:6] = -bounds.normals
    linear[:, 6], linear[:, 7] = -1, np.tile(1 / bounds.weights, 2)
    offsets, shift = np.tile(bounds.offsets_m, 2), np.concatenate([origin, origin, (0, 0)])

    def cost(x: Floats) -> tuple[float, Floats]:
        value_m, gradient = cost_m(shift + unit * x)
        return value_m / unit, gradient

    def slack(x: Floats) -> Floats:
        away = to_segment(points, x[:6].reshape(2, 3))[0]
        return np.concatenate([x[6] - np.linalg.norm(away, axis=1), linear @ x + offsets])

    def slack_jacobian(x: Floats) -> Floats:
        away, along = to_segment(points, x[:6].reshape(2, 3))
        away /= np.linalg.norm(away, axis=1, keepdims=True) + 1e-12
        rows = np.zeros((len(points), 8))
        rows[:, :3], rows[:, 3:6] = away * (1 - along[:, None]), away * along[:, None]
        rows[:, 6] = 1
        return np.vstack([rows, linear])

    radius = _radius_m(points, ends)
    found = minimize(
        cost,
        np.append(ends, (radius, min(float(bounds.excess_m(ends, radius)), most_m / unit))),
        jac=True,
        method="SLSQP",
        bounds=[(-np.inf, np.inf)] * 7 + [(-np.inf, most_m / unit)],
        constraints={"type": "ineq", "fun": slack, "jac": slack_jacobian},
        options={"maxiter": 25, "ftol": 1e-4},
    ).x[:6]
    return origin + unit * found.reshape(2, 3) if np.isfinite(found).all() else guess
