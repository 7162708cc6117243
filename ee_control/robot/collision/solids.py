"""The geometry of a body tree as convex solids, and how far capsules may stick out of them.

A *finger* is a small limb off the chain. Its shapes are swept over all of its joints' positions.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ee_control.robot.bodies import (
    BASE,
    Body,
    BodyTree,
    DirectedEdge,
    Segment,
    ancestors,
    body_poses,
    body_tree,
    edges_from,
    joint_motion,
    leading_to,
    moved_links,
    serial,
)
from ee_control.robot.chain import Chain
from ee_control.robot.collision.convex import (
    Planes,
    Polytope,
    concavity_m,
    directions,
    hull,
    simplified,
)
from ee_control.robot.collision.model import Hull, Point
from ee_control.robot.tree import Floats, Geometry, Shape, Tree

_TOLERANCE = 0.02
"""How far a capsule may stick out, as a share of the robot's size."""
_FINGERTIP_TOLERANCE_M = 0.0025
_SMALLEST_ROBOT_M = 0.6
_LARGEST_FACES = 32
_FINGER_M = 0.16
"""A finger reaches no farther than this from its joint, and slides no farther."""
_SWEEP_STEP_RAD = 0.3


class Piece(NamedTuple):
    """One convex shape of a link, in its body's frame."""

    link: str
    body: int
    shape: Shape
    is_swept: bool = False


class Robot(NamedTuple):
    """All that a fit depends on."""

    bodies: Sequence[Body]
    pieces: Sequence[Piece]
    lower: Point
    upper: Point
    tips: Sequence[tuple[int, Point]]
    """Each tip's body, and its position in that."""
    skipped: frozenset[frozenset[str]]


class Solid(NamedTuple):
    """All points within ``radius_m`` of a polytope, which contains one piece or several."""

    links: tuple[str, ...]
    body: int
    part: int
    """Numbers the links, with all the fingers on one body as one."""
    polytope: Polytope
    radius_m: float
    far_ends: tuple[tuple[float, ...], ...] = ()
    """In a hand: the planes that touch its fingertips, as normal, offset and weight."""


def collision_bodies(
    tree: Tree, geometry: Geometry, chain: Chain
) -> tuple[BodyTree, list[tuple[DirectedEdge, BodyTree | None]]]:
    """The bodies that carry a shape or a tip, and their edges. An edge that leads to a finger comes
    with that finger's own bodies. All other joints off the chain are locked."""
    shapes, tips = geometry.shapes_in_link, chain.tips

    def is_wanted(step: DirectedEdge) -> bool:
        is_solid = bool(shapes.get(step.far))
        return is_solid or step.far in tips or step.edge.joint in chain.joint_names

    # A loop is kept so that it is reported: either way around it could misplace a shape.
    edges = leading_to(edges_from(tree, chain.base), lambda x: x.closes_loop or is_wanted(x))
    found, in_fingers = [], set[str]()
    for step in edges:
        if step.near not in in_fingers:
            finger = _finger(tree, geometry, chain, step)
            in_fingers.update(finger.links.keys() - {step.near} if finger else ())
            found.append((step, finger))
    rigid = [step for step, finger in found if finger is None]
    return body_tree(tree, chain.base, rigid, chain.joint_names, partial(_rest, tree)), found


def collision_robot(
    tree: Tree, geometry: Geometry, chain: Chain, tools: Sequence[Sequence[Hull]]
) -> Robot:
    """``tools`` has what each tip holds, in the tip link's frame, or is empty."""
    shapes, (found, edges) = geometry.shapes_in_link, collision_bodies(tree, geometry, chain)
    _check_against_chain(tree, found, chain)
    moved = moved_links(tree, edges_from(tree, chain.base), chain.joint_names)
    if bare := [link for link in geometry.only_visual if link in moved]:
        warnings.warn(
            f"{tree.source}: These moving links have a visual but no collision geometry, so "
            f"nothing keeps them clear: {', '.join(map(repr, bare))}.",
            stacklevel=1,
        )

    pieces = [Piece(chain.base, BASE, shape) for shape in shapes.get(chain.base, ())]
    # Two links are adjacent if only links without shapes lie between them.
    last_solid, adjacent = {chain.base: chain.base if pieces else None}, set()
    for (_, near, far, _), finger in edges:
        body, pose = found.links[near if finger else far]
        if finger:
            swept = _swept_shapes(tree, geometry, finger)
            pieces += [Piece(link, body, shape.moved(pose), True) for link, shape in swept]
        elif shapes.get(far):
            pieces += [Piece(far, body, shape.moved(pose)) for shape in shapes[far]]
            if (above := last_solid[near]) is not None:
                adjacent.add(frozenset((above, far)))
        last_solid[far] = far if shapes.get(far) else last_solid[near]

    if tools and len(tools) != len(chain.tips):
        raise tree.error(f"There are {len(chain.tips)} tips, but tools for {len(tools)}.")
    for tip, hulls in zip(chain.tips, tools):
        body, tip_in_body = found.links[tip]
        for points, radius_m in hulls:
            try:
                shape = Shape(np.array(points, dtype=np.float64), float(radius_m)).checked()
            except ValueError as problem:
                raise tree.error(f"A shape of the tool at {tip!r}: {problem}") from None
            pieces.append(Piece("tool", body, shape.moved(tip_in_body)))
    if not pieces:
        raise tree.error("No link has collision geometry, so there is nothing to keep clear.")
    placements = (found.links[tip] for tip in chain.tips)
    tips = [(body, tuple(pose[:3, 3].tolist())) for body, pose in placements]
    return Robot(found.bodies, pieces, chain.lower, chain.upper, tips, geometry.skipped | adjacent)


def _check_against_chain(tree: Tree, found: BodyTree, chain: Chain) -> None:
    """Capsules would be misplaced if the bodies moved a tip other than as the chain does."""
    q = np.linspace(0.3, 0.9, len(chain.joint_names))[None]
    poses = body_poses(found.bodies, q)
    for tip, segments, tip_in_last_joint in chain._branches:
        wanted = body_poses(serial(segments), q)[len(segments) - 1] @ np.array(tip_in_last_joint)
        body, tip_in_body = found.links.get(tip, (BASE, np.full((4, 4), np.nan)))
        if not np.allclose(poses[body] @ tip_in_body, wanted, rtol=0, atol=1e-4):
            raise tree.error(
                f"The joints from {chain.base!r} to {tip!r} are not those of the chain. "
                "If the robot has changed, read the chain again."
            )


def _rest(tree: Tree, name: str) -> float:
    """An independent joint's position nearest to zero."""
    joint = tree.read_joint(name)
    return min(max(0.0, joint.lower), joint.upper)


def _range(tree: Tree, found: BodyTree, joint: Segment) -> tuple[float, float]:
    """The lowest and highest position that a joint's driver can give it."""
    driver, factor = tree.read_joint(found.drivers[joint.driver]), joint.multiplier
    a, b = (joint.offset + (factor * x if factor else 0.0) for x in (driver.lower, driver.upper))
    return min(a, b), max(a, b)


def _finger(tree: Tree, geometry: Geometry, chain: Chain, first: DirectedEdge) -> BodyTree | None:
    """All beyond a joint off the chain, if it is small enough to enclose its whole sweep."""
    if tree.read_joint(first.edge.joint).kind == "fixed":
        return None
    edges = [first, *edges_from(tree, first.far, first.edge)]
    if any(not step.is_downward or step.far in chain.tips for step in edges):
        return None
    if moved_links(tree, edges, chain.joint_names):
        return None
    found = body_tree(tree, first.near, edges)
    travels_m = [np.ptp(_range(tree, found, x)) for _, x in found.bodies if x.prismatic]
    poses = body_poses(found.bodies, np.array([[_rest(tree, x) for x in found.drivers]]))[:, 0]
    reaches_m = [
        np.linalg.norm(shape.moved(poses[body] @ pose).points - poses[0, :3, 3], axis=1).max()
        + shape.radius_m
        for link, (body, pose) in found.links.items()
        for shape in geometry.shapes_in_link.get(link, ())
        if body != BASE
    ]
    return found if all(x <= _FINGER_M for x in (*travels_m, *reaches_m)) else None


def _swept_shapes(tree: Tree, geometry: Geometry, finger: BodyTree) -> Iterator[tuple[str, Shape]]:
    """Each shape of a finger, wherever its joints may be, in the frame of the finger's base."""
    for link, (body, pose) in finger.links.items():
        for shape in geometry.shapes_in_link.get(link, ()) if body != BASE else ():
            shape = shape.moved(pose)
            for above in ancestors(finger.bodies, body):
                joint = finger.bodies[above].joint
                shape = _sweep(shape, joint, *_range(tree, finger, joint))
                shape = shape.moved(np.array(joint.joint_in_previous))
            yield link, shape


def _sweep(shape: Shape, joint: Segment, lower: float, upper: float) -> Shape:
    """Contains a shape of a joint's body at all of its positions between those two."""

    def at(positions: Any, points: Floats) -> Floats:
        return np.vstack([Shape(points).moved(m).points for m in joint_motion(joint, positions)])

    points = simplified(shape.points)
    if joint.prismatic:
        return Shape(simplified(at([lower, upper], points)), shape.radius_m)
    if upper - lower > 2 * math.pi:
        lower, upper = 0.0, 2 * math.pi
    count = max(1, math.ceil((upper - lower) / _SWEEP_STEP_RAD))
    half_step = (upper - lower) / count / 2
    # A point's arc lies within its ends and the corners where the tangents along it meet.
    radial = points - np.outer(points @ joint.axis_in_joint, joint.axis_in_joint)
    corners = points + radial * (1 / math.cos(half_step) - 1)
    middles = lower + half_step * (2 * np.arange(count) + 1)
    swept = np.vstack([at([lower, upper], points), at(middles, corners)])
    return Shape(simplified(swept), shape.radius_m)


def allowed_excess_m(robot: Robot) -> float:
    """By the longest way through the joints to a tip, or the robot's extent if that is more."""
    steps = [np.linalg.norm(np.array(b.joint.joint_in_previous)[:3, 3]) for b in robot.bodies]
    lengths = [
        np.linalg.norm(position) + sum(steps[i] for i in sorted(ancestors(robot.bodies, body)))
        for body, position in robot.tips
    ]
    poses = _poses_at_rest(robot)
    points = np.vstack([piece.shape.moved(poses[piece.body]).points for piece in robot.pieces])
    return _TOLERANCE * float(max(_SMALLEST_ROBOT_M, np.ptp(points, axis=0).max(), *lengths))


def solids_of(robot: Robot, tolerance_m: float) -> list[Solid]:
    parts: dict[tuple[int, str | None], list[Piece]] = {}
    for piece in robot.pieces:
        parts.setdefault((piece.body, None if piece.is_swept else piece.link), []).append(piece)
    solids = [
        Solid(links, pieces[0].body, part, polytope, radius_m)
        for part, pieces in enumerate(parts.values())
        for links, polytope, radius_m in _joined(pieces, tolerance_m / 2)
    ]
    for body, position in robot.tips:
        solids = _with_tight_fingertips(robot, solids, body, position, tolerance_m)
    return solids


def support_planes(solids: Sequence[Solid]) -> Planes:
    """Of some solids of one body together: planes all around, and along their largest faces."""
    a, b, c = np.vstack([s.polytope.vertices[s.polytope.triangles] for s in solids]).swapaxes(0, 1)
    largest = np.argsort(-np.linalg.norm(np.cross(b - a, c - a), axis=1), kind="stable")
    faces = np.vstack([solid.polytope.planes[:, :3] for solid in solids])[largest[:_LARGEST_FACES]]
    normals = np.vstack([directions(64), faces])
    reach_m = [(s.polytope.vertices @ normals.T).max(axis=0) + s.radius_m for s in solids]
    around = np.column_stack([normals, np.max(reach_m, axis=0), np.ones(len(normals))])
    planes = np.vstack([around, *solids[0].far_ends])
    return Planes(planes[:, :3], planes[:, 3], planes[:, 4])


def _poses_at_rest(robot: Robot) -> Floats:
    return body_poses(robot.bodies, np.clip(0.0, robot.lower, robot.upper)[None])[:, 0]


def _joined(
    pieces: Sequence[Piece], tolerance_m: float
) -> list[tuple[tuple[str, ...], Polytope, float]]:
    """Replaces pieces by their common hull wherever that adds little."""
    groups: list[tuple[tuple[str, ...], Polytope, float, list[Polytope]]] = []
    for piece in pieces:
        polytope = hull(simplified(piece.shape.points))
        groups.append(((piece.link,), polytope, piece.shape.radius_m, [polytope]))
    count = None
    while count != len(groups):
        count, waiting, groups = len(groups), groups, []
        for links, polytope, radius_m, members in waiting:
            for index, (other_links, other, other_radius_m, others) in enumerate(groups):
                if radius_m != other_radius_m or _are_apart(polytope, other, 2 * tolerance_m):
                    continue
                both = hull(np.vstack([polytope.vertices, other.vertices]))
                if concavity_m(both, members + others) <= tolerance_m:
                    names = tuple(dict.fromkeys(itertools.chain(other_links, links)))
                    groups[index] = names, both, radius_m, members + others
                    break
            else:
                groups.append((links, polytope, radius_m, members))
    return [group[:3] for group in groups]


def _are_apart(a: Polytope, b: Polytope, gap_m: float) -> bool:
    gaps = [x.vertices.min(axis=0) - y.vertices.max(axis=0) for x, y in ((a, b), (b, a))]
    return bool(np.max(gaps) > gap_m)


def _with_tight_fingertips(
    robot: Robot, solids: list[Solid], body: int, tip_in_body: Point, tolerance_m: float
) -> list[Solid]:
    """Adds a strict bound at the far end of the hand, which works close to surfaces."""
    poses = _poses_at_rest(robot)
    in_hand: dict[int, Floats] = {
        index: np.linalg.inv(poses[body]) @ poses[solid.body]
        for index, solid in enumerate(solids)
        if body in ancestors(robot.bodies, solid.body)
    }
    if not in_hand:
        return solids
    points = {
        i: Shape(solids[i].polytope.vertices).moved(pose).points for i, pose in in_hand.items()
    }
    forward = np.array(tip_in_body)
    if np.linalg.norm(forward) < 0.01:
        every = np.vstack(list(points.values()))
        forward = every.min(axis=0) + every.max(axis=0)
    if np.linalg.norm(forward) < 0.01:
        return solids
    forward /= np.linalg.norm(forward)
    end_m = max((points[i] @ forward).max() + solids[i].radius_m for i in in_hand)
    solids = list(solids)
    for index, pose in in_hand.items():
        offset_m, weight = end_m - forward @ pose[:3, 3], tolerance_m / _FINGERTIP_TOLERANCE_M
        plane = (*(forward @ pose[:3, :3]), offset_m, weight)
        solids[index] = solids[index]._replace(far_ends=(*solids[index].far_ends, plane))
    return solids
