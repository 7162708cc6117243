"""Each link's collision geometry as convex shapes: what every reader produces."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ee_control.robot.tree import Floats

_CYLINDER_SIDES = 24
_LARGEST_M = 1000.0


class Shape(NamedTuple):
    """All points within ``radius_m`` of the convex hull of ``points``, which is ``(V, 3)``."""

    points: Floats
    radius_m: float = 0.0

    def moved(self, pose: Floats) -> Shape:
        return Shape(transformed(pose, self.points), self.radius_m)


class Geometry(NamedTuple):
    shapes_in_link: Mapping[str, Sequence[Shape]]
    skipped: frozenset[frozenset[str]] = frozenset()
    """The pairs of links that the description excludes from collisions."""
    only_visual: tuple[str, ...] = ()
    """The links that can be seen, and have no collision geometry."""


def transformed(pose: Floats, points: Floats) -> Floats:
    return points @ pose[:3, :3].T + pose[:3, 3]


def box(half_size: Any) -> Shape:
    return Shape(np.array(list(itertools.product((-1.0, 1.0), repeat=3))) * half_size)


def sphere(radius_m: float) -> Shape:
    return Shape(np.zeros((1, 3)), float(radius_m))


def capsule(radius_m: float, half_length_m: float, axis: int = 2) -> Shape:
    return Shape(np.outer((-half_length_m, half_length_m), np.eye(3)[axis]), float(radius_m))


def cylinder(radius_m: float, half_length_m: float, axis: int = 2) -> Shape:
    """A prism that contains the cylinder."""
    angles = np.arange(_CYLINDER_SIDES) * 2 * np.pi / _CYLINDER_SIDES
    ring = np.c_[np.cos(angles), np.sin(angles)] * radius_m / np.cos(np.pi / _CYLINDER_SIDES)
    ends = [np.c_[ring, np.full(len(ring), z)] for z in (-half_length_m, half_length_m)]
    return Shape(np.roll(np.vstack(ends), axis - 2, axis=1))


def ellipsoid(radii_m: Any) -> Shape:
    """A polytope that contains the ellipsoid: a polygon around a circle, turned about z."""
    ring = cylinder(1.0, 0.0).points[:_CYLINDER_SIDES]
    meridian = ring[ring[:, 0] > -1e-9]
    return Shape(np.vstack([ring * across + (0, 0, z) for across, z, _ in meridian]) * radii_m)


def checked(shape: Shape) -> Shape:
    """Raises a ``ValueError``, to which the caller adds whose shape it is."""
    if shape.points.ndim != 2 or shape.points.shape[1] != 3 or not len(shape.points):
        raise ValueError("it has no points in three dimensions.")
    if not (np.abs(shape.points).max() < _LARGEST_M and 0 <= shape.radius_m < _LARGEST_M):
        raise ValueError(f"its size is negative, not finite, or over {_LARGEST_M:.0f} m.")
    return shape
