"""Enclose a mesh's convex hull with few vertices and a thin skin. It needs SciPy and trimesh."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.spatial import ConvexHull, QhullError
from trimesh.triangles import closest_point

from ee_control.robot.tree import Floats, Shape

SKIN_M = 0.001
"""About the most that a simplified hull sticks out."""
_POINTS_AT_ONCE = 4096  # Bounds the memory for a fine mesh.
_ROUNDING_M = 1e-7


def simplified(shape: Shape, few: int = 64) -> Shape:
    """A shape that contains this one. A hull of up to ``few`` vertices stays as it is."""
    points = np.unique(shape.points, axis=0)
    if len(points) <= 8:
        return shape._replace(points=points)
    points = points[_hull(points).vertices]
    if len(points) <= few:
        return shape._replace(points=points)
    # The farthest point beyond each face joins the hull, until all others are within the skin.
    chosen, left = np.unique([points.argmin(axis=0), points.argmax(axis=0)]), np.arange(len(points))
    while len(left):
        if len(chosen) < 4:
            chosen = np.union1d(chosen, np.arange(4))
        distances_m, faces = _outside(points[chosen], points[left])
        order = np.argsort(-distances_m, kind="stable")
        order = order[distances_m[order] > SKIN_M]
        # Only the worse ones at a time, as each also brings its neighbours in.
        worse = order[distances_m[order] >= 0.7 * distances_m.max()]
        chosen = np.union1d(chosen, left[worse[np.unique(faces[worse], return_index=True)[1]]])
        left = np.setdiff1d(left[order], chosen)
    skin_m = float(_outside(points[chosen], points)[0].max()) + _ROUNDING_M
    return Shape(points[chosen], shape.radius_m + skin_m)


def _hull(points: Floats) -> Any:
    try:
        return ConvexHull(points)
    except QhullError:  # It is flat.
        return ConvexHull(points, qhull_options="QJ")


def _outside(vertices: Floats, points: Floats) -> tuple[Floats, Any]:
    """``(P,)`` distances from the hull of ``vertices``, and the face that each is most above."""
    hull = _hull(vertices)
    triangles, planes = vertices[hull.simplices], hull.equations

    def parts() -> Iterator[tuple[Floats, Any]]:
        for some in np.array_split(points, 1 + len(points) // _POINTS_AT_ONCE):
            heights = some @ planes[:, :3].T + planes[:, 3]
            # The nearest point lies on a face that the point is above.
            point, face = np.nonzero(heights > -_ROUNDING_M)
            with np.errstate(all="ignore"):
                offsets = closest_point(triangles[face], some[point]) - some[point]
            distances = np.full(len(some), np.inf)
            np.fmin.at(distances, point, np.linalg.norm(offsets, axis=1))
            yield np.where(distances < np.inf, distances, 0.0), heights.argmax(axis=1)

    distances, faces = zip(*parts())
    return np.concatenate(distances), np.concatenate(faces)
