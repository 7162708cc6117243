"""A robot as a tree of links, with joints, shapes and masses: what every reader produces."""

from __future__ import annotations

import importlib
import itertools
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Literal, NamedTuple

import numpy as np
from bs4 import UnicodeDammit
from numpy.typing import NDArray

from ee_control.errors import RobotError, SimulatorImportError, unknown_choice

Floats = NDArray[np.float64]

# Each is over ten times what the robots of ManiSkill and example-robot-data need.
MOST_BYTES = 8 * 2**20
MOST_JOINTS = 2000
MOST_DEPTH = 256
"""Of nested XML elements, of joints below the root, and of mimic joints that follow each other."""
_CYLINDER_SIDES = 24
_LARGEST_SHAPE_M = 1000.0


class Edge(NamedTuple):
    """Where a joint sits in the tree."""

    joint: str
    parent: str
    child: str


class Mimic(NamedTuple):
    """This joint's position is ``multiplier * driver + offset``."""

    driver: str
    multiplier: float
    offset: float


@dataclass(frozen=True)
class Joint:
    """How a joint moves. Limits are in radians or metres, and infinite where there is none."""

    kind: Literal["fixed", "revolute", "prismatic"]
    child_in_parent: Floats
    """``(4, 4)``, with the joint at zero."""
    axis_in_child: tuple[float, ...] = (1.0, 0.0, 0.0)
    lower: float = -np.inf
    upper: float = np.inf
    mimic: Mimic | None = None
    pivot_in_child: tuple[float, ...] = (0.0, 0.0, 0.0)
    """A point on the axis. In URDF it is always the child's origin."""
    max_velocity: float = np.inf


class Shape(NamedTuple):
    """All points within ``radius_m`` of the convex hull of ``points``, which is ``(V, 3)``."""

    points: Floats
    radius_m: float = 0.0

    @classmethod
    def box(cls, half_size: Any) -> Shape:
        return cls(np.array(list(itertools.product((-1.0, 1.0), repeat=3))) * half_size)

    @classmethod
    def sphere(cls, radius_m: float) -> Shape:
        return cls(np.zeros((1, 3)), float(radius_m))

    @classmethod
    def capsule(cls, radius_m: float, half_length_m: float, axis: int = 2) -> Shape:
        return cls(np.outer((-half_length_m, half_length_m), np.eye(3)[axis]), float(radius_m))

    @classmethod
    def cylinder(
        cls, radius_m: float, half_length_m: float, axis: int = 2, sides: int = _CYLINDER_SIDES
    ) -> Shape:
        """A prism that contains the cylinder."""
        angles = np.arange(sides) * 2 * np.pi / sides
        ring = np.c_[np.cos(angles), np.sin(angles)] * radius_m / np.cos(np.pi / sides)
        ends = [np.c_[ring, np.full(len(ring), z)] for z in (-half_length_m, half_length_m)]
        return cls(np.roll(np.vstack(ends), axis - 2, axis=1))

    @classmethod
    def ellipsoid(cls, radii_m: Any) -> Shape:
        """A polytope that contains the ellipsoid: a polygon around a circle, turned about z."""
        ring = cls.cylinder(1.0, 0.0).points[:_CYLINDER_SIDES]
        meridian = ring[ring[:, 0] > -1e-9]
        return cls(np.vstack([ring * across + (0, 0, z) for across, z, _ in meridian]) * radii_m)

    def moved(self, pose: Floats) -> Shape:
        return Shape(self.points @ pose[:3, :3].T + pose[:3, 3], self.radius_m)

    def checked(self) -> Shape:
        """Raises a ``ValueError``, to which the caller adds whose shape it is."""
        points, largest_m = self.points, _LARGEST_SHAPE_M
        if points.ndim != 2 or points.shape[1] != 3 or not len(points):
            raise ValueError("it has no points in three dimensions.")
        if not (np.abs(points).max() < largest_m and 0 <= self.radius_m < largest_m):
            raise ValueError(f"its size is negative, not finite, or over {largest_m:.0f} m.")
        return self


class Geometry(NamedTuple):
    shapes_in_link: Mapping[str, Sequence[Shape]]
    skipped: frozenset[frozenset[str]] = frozenset()
    """The pairs of links that the description excludes from collisions."""
    only_visual: tuple[str, ...] = ()
    """The links that can be seen, and have no collision geometry."""


class Inertial(NamedTuple):
    """One link's mass properties. Each may have leading axes, as for many environments."""

    mass_kg: Any
    frame_in_link: Floats
    """``(..., 4, 4)``, with its origin at the centre of mass."""
    tensor: Floats
    """``(..., 3, 3)`` kg·m², about that origin and in that frame's axes."""


MASSLESS = Inertial(0.0, np.eye(4), np.zeros((3, 3)))


class Masses(NamedTuple):
    """Links and joints are read on demand, so that a fault in one that stands still is harmless."""

    tree: Tree
    inertial_of: Callable[[str], Inertial] = lambda link: MASSLESS
    armature_of: Callable[[str], float] = lambda joint: 0.0
    """A joint's rotor inertia, in kg·m² or kg."""
    max_effort_of: Callable[[str], float] = lambda joint: math.inf
    """In N·m or N, and infinite where none is stated."""
    without_inertial: frozenset[str] = frozenset()
    """The links that have geometry, and are massless only because they state no mass."""


@dataclass(frozen=True)
class Tree:
    source: str
    """What error messages call the robot, such as its file."""
    links: Sequence[str]
    edges: Sequence[Edge]
    read_joint: Callable[[str], Joint]
    """Joints are read on demand, so that a fault off the requested chain does no harm."""
    unnamed_links: Collection[str] = ()
    """Links that a reader made up, which cannot be a base or a tip."""
    floating_links: Collection[str] = ()
    """Links that move freely in the root's frame. Each is the default base of those below it."""
    read_geometry: Callable[[], Geometry] = lambda: Geometry({})
    read_masses: Callable[[Tree], Masses] = Masses
    """These two may open meshes, which kinematics never needs."""

    def error(self, message: str) -> RobotError:
        return RobotError(f"{self.source}: {message}")

    def path_from_root(self, link: str, role: str) -> list[Edge]:
        """The edges from the root down to ``link``; ``role`` names the link in errors."""
        path, fault = self.path_below_fault(link, role)
        if fault is not None:
            raise self.error(fault)
        return path

    def path_below_fault(self, link: str, role: str) -> tuple[list[Edge], str | None]:
        """The same from below the nearest fault above ``link``; and that fault, if there is one."""
        if link not in self.links:
            raise self.error(_unknown(f"{role} link", link, self.links))
        edges_into: dict[str, list[Edge]] = {}
        for edge in self.edges:
            edges_into.setdefault(edge.child, []).append(edge)
        path: list[Edge] = []
        while link in edges_into:
            edge, *others = edges_into[link]
            if others:
                return path[::-1], (
                    f"Link {link!r} is the child of both {edge.joint!r} and "
                    f"{others[0].joint!r}. A link can have only one parent joint."
                )
            if edge in path:
                return path[::-1], f"The joints form a loop through {edge.joint!r}."
            if len(path) == MOST_DEPTH:
                raise self.error(
                    f"The {role} link is more than {MOST_DEPTH} joints below the root, the limit."
                )
            if edge.parent not in self.links and edge.parent not in self.unnamed_links:
                problem = _unknown("parent link", edge.parent, self.links)
                advice = f"Declare that link, or start the chain below it with base={link!r}."
                return path[::-1], f"Joint {edge.joint!r}: {problem} {advice}"
            path.append(edge)
            link = edge.parent
        return path[::-1], None

    def resolve_mimic(self, name: str) -> Mimic:
        """Express a joint by the independent joint that drives it, which may be itself."""
        moving_as = Mimic(name, 1.0, 0.0)
        visited = {name: None}  # An ordered set.
        while (mimic := self.read_joint(moving_as.driver).mimic) is not None:
            where = f"Joint {moving_as.driver!r}, <mimic joint>"
            if mimic.driver not in self._joint_names:
                raise self.error(f"{where}: {_unknown('joint', mimic.driver, self._joint_names)}")
            if mimic.driver in visited:
                raise self.error(f"{where}: the joints {[*visited]} mimic each other in a loop.")
            if len(visited) > MOST_DEPTH:
                raise self.error(f"{where}: over {MOST_DEPTH} mimic joints in a row, the limit.")
            if self.read_joint(mimic.driver).kind == "fixed":
                raise self.error(f"{where}: {mimic.driver!r} is fixed, so it can drive nothing.")
            visited[mimic.driver] = None
            moving_as = Mimic(
                mimic.driver,
                moving_as.multiplier * mimic.multiplier,
                moving_as.multiplier * mimic.offset + moving_as.offset,
            )
        return moving_as

    @cached_property
    def edges_at(self) -> dict[str, list[Edge]]:
        """By link. What lies across a free joint is not this robot, but its world."""
        found: dict[str, list[Edge]] = {}
        for edge in self.edges:
            if edge.child not in self.floating_links:
                for link in (edge.parent, edge.child):
                    found.setdefault(link, []).append(edge)
        return found

    @cached_property
    def _joint_names(self) -> Collection[str]:
        return dict.fromkeys(edge.joint for edge in self.edges)


def pose_matrix(position: Any, quaternion_wxyz: Any) -> Floats:
    w, *xyz = quaternion_wxyz
    skew = np.cross(np.eye(3), xyz)
    transform = np.eye(4)
    transform[:3, :3] += 2 * (w * skew + skew @ skew)
    transform[:3, 3] = position
    return transform


def along_z(unit: Any) -> Floats:
    """A ``(4, 4)`` rotation whose z axis is this vector. It is exact for a coordinate axis."""
    x = np.cross(np.eye(3)[np.abs(np.roll(unit, 1)).argmax()], unit)
    x /= np.linalg.norm(x)
    transform = np.eye(4)
    transform[:3, :3] = np.column_stack([x, np.cross(unit, x), unit])
    return transform if np.asarray(unit)[2] < 1 else np.eye(4)


def read_file(path: str | os.PathLike[str], kind: str) -> tuple[str, str]:
    """What errors call the file, and its text. ``kind`` names the format."""
    if not isinstance(path, (str, os.PathLike)):
        raise RobotError(f"The {kind} path must be a str or a Path, not {type(path).__name__}.")
    source = os.fspath(path)
    try:
        with Path(os.path.expanduser(source)).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError) as problem:
        raise RobotError(f"{source}: Cannot read the file: {problem}") from None
    if len(data) > MOST_BYTES:
        raise RobotError(f"{source}: The file is larger than {MOST_BYTES >> 20} MiB, the limit.")
    # By the bytes: editors change a file's encoding and leave its declaration as it was.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    return source, text or ""


def check_count(source: str, count: int, what: str) -> None:
    if count > MOST_JOINTS:
        raise RobotError(f"{source}: The robot has {count} {what}; the limit is {MOST_JOINTS}.")


def require(package: str) -> None:
    """One of the "collision" extra, which is imported only when shapes are needed."""
    try:
        importlib.import_module(package)
    except ImportError as problem:
        raise SimulatorImportError(
            f"Collision shapes need {package}, which does not import: {problem}. "
            'Install ee_control with its "collision" extra.'
        ) from problem


def _unknown(what: str, name: object, choices: Iterable[str]) -> str:
    # The search for close names takes time quadratic in the name's length.
    return unknown_choice(what, name[:100] if isinstance(name, str) else name, choices)
