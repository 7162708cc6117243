"""A robot as a tree of links: what every reader produces and a chain is cut from."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ee_control.errors import RobotError, unknown_choice

Floats = NDArray[np.float64]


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


@dataclass(frozen=True)
class Tree:
    source: str
    """What error messages call the robot, such as its file."""
    links: Sequence[str]
    edges: Sequence[Edge]
    read_joint: Callable[[str], Joint]
    """Joints are read on demand, so that a fault off the requested chain does no harm."""

    def error(self, message: str) -> RobotError:
        return RobotError(f"{self.source}: {message}")

    def path_from_root(self, link: str, role: str) -> list[Edge]:
        """The edges from the root down to ``link``; ``role`` names the link in errors."""
        if link not in self.links:
            raise self.error(unknown_choice(f"{role} link", link, self.links))
        edges_into: dict[str, list[Edge]] = {}
        for edge in self.edges:
            edges_into.setdefault(edge.child, []).append(edge)
        path: list[Edge] = []
        while link in edges_into:
            edge, *others = edges_into[link]
            if others:
                raise self.error(
                    f"Link {link!r} is the child of both {edge.joint!r} and "
                    f"{others[0].joint!r}. A link can have only one parent joint."
                )
            if len(path) == len(self.edges):
                raise self.error(f"The joints form a loop through {edge.joint!r}.")
            if edge.parent not in self.links:
                problem = unknown_choice("parent link", edge.parent, self.links)
                raise self.error(f"Joint {edge.joint!r}: {problem}")
            path.append(edge)
            link = edge.parent
        return path[::-1]

    def resolve_mimic(self, name: str) -> Mimic:
        """Express a joint by the independent joint that drives it, which may be itself."""
        moving_as = Mimic(name, 1.0, 0.0)
        visited = [name]
        while (mimic := self.read_joint(moving_as.driver).mimic) is not None:
            where = f"Joint {moving_as.driver!r}, <mimic joint>"
            names = [edge.joint for edge in self.edges]
            if mimic.driver not in names:
                raise self.error(f"{where}: {unknown_choice('joint', mimic.driver, names)}")
            if mimic.driver in visited:
                raise self.error(f"{where}: the joints {visited} mimic each other in a loop.")
            if self.read_joint(mimic.driver).kind == "fixed":
                raise self.error(f"{where}: {mimic.driver!r} is fixed, so it can drive nothing.")
            visited.append(mimic.driver)
            moving_as = Mimic(
                mimic.driver,
                moving_as.multiplier * mimic.multiplier,
                moving_as.multiplier * mimic.offset + moving_as.offset,
            )
        return moving_as
