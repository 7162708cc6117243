"""A robot as capsules on rigid bodies, which is what the control step keeps clear."""

from __future__ import annotations

from typing import NamedTuple

from ee_control.robot.bodies import Body as Body

Point = tuple[float, ...]


class LinkCapsule(NamedTuple):
    """All points within ``radius_m`` of a line segment, whose ends may coincide."""

    link: str
    body: int
    start_in_body: Point
    end_in_body: Point
    radius_m: float


class Pair(NamedTuple):
    """Two capsules that may collide. The first one's body has the lower index."""

    first: int
    second: int
    least_m: float
    """The nearest that they were seen to come, within the joint limits."""


class CollisionModel(NamedTuple):
    bodies: tuple[Body, ...]
    capsules: tuple[LinkCapsule, ...]
    pairs: tuple[Pair, ...]
    link_pairs: tuple[tuple[str, str], ...] = ()
    """The links that ``pairs`` keep apart. A capsule may enclose more links than it names."""


class Hull(NamedTuple):
    """All points within ``radius_m`` of the convex hull of ``points``."""

    points: tuple[Point, ...]
    radius_m: float = 0.0
