"""A robot as capsules on its bodies, fitted once and kept in the disk cache.

The modules that need SciPy are imported late, so that importing this one is free.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ee_control.cache import cached
from ee_control.robot.bodies import Body as Body
from ee_control.robot.chain import Chain, source_tree
from ee_control.robot.tree import Geometry, Tree, require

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


# From a robot's description to its collision model, by way of the disk cache.
#
# The modules that need SciPy are imported late, so that importing this one is free.


if TYPE_CHECKING:
    from ee_control.robot.collision.solids import Robot

Tools = Sequence[Sequence[Hull]]
"""For each tip, what it holds, in the tip link's frame. Empty if none holds anything."""
Description = tuple[Tree, Geometry]


def collision_model(
    chain: Chain, tools: Tools = (), description: Description | None = None
) -> CollisionModel:
    """Capsules around all of the robot. ``description`` stands in for the chain's file."""
    robot = robot_to_fit(chain, tools, description)
    from ee_control.robot.collision.fit import fit

    stored = cached(_identity(robot), lambda: json.dumps(fit(robot)[1:]).encode())
    capsules, pairs, link_pairs = json.loads(stored)
    return CollisionModel(
        tuple(robot.bodies),
        tuple(LinkCapsule(link, body, tuple(a), tuple(b), r) for link, body, a, b, r in capsules),
        tuple(Pair(*pair) for pair in pairs),
        tuple(map(tuple, link_pairs)),
    )


def large_other_joints(
    chain: Chain, description: Description | None = None
) -> dict[str, tuple[float, float]]:
    """The limits of the joints off the chain that carry too much to enclose its whole sweep.

    The model has them standing still, unless ``with_joints`` adds them to the chain.
    """
    require("scipy")
    from ee_control.robot.collision.solids import collision_bodies

    tree, geometry = description or read_description(chain)
    joints = {x: tree.read_joint(x) for x in collision_bodies(tree, geometry, chain)[0].locked}
    return {name: (joint.lower, joint.upper) for name, joint in joints.items()}


def read_description(chain: Chain) -> Description:
    tree = source_tree(chain, "collision geometry")
    return tree, tree.read_geometry()


def robot_to_fit(chain: Chain, tools: Tools = (), description: Description | None = None) -> Robot:
    require("scipy")
    from ee_control.robot.collision.solids import collision_robot

    return collision_robot(*(description or read_description(chain)), chain, tools)


def _identity(robot: Robot) -> list[str]:
    """Of the robot, and of the code that fits it, so that no stored fit goes stale."""
    content = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        content.update(path.read_bytes())
    for link, body, (points, radius_m), is_swept in robot.pieces:
        content.update(repr((link, body, len(points), radius_m, is_swept)).encode())
        content.update(points.tobytes())
    rest = robot.bodies, robot.lower, robot.upper, robot.tips, sorted(map(sorted, robot.skipped))
    return ["collision model", content.hexdigest(), repr(rest)]
