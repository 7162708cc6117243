"""A robot as convex shapes on its bodies, with the pairs of links that self-collision checks.

The module that needs SciPy is imported late, so that importing this one is free.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ee_control.errors import InputError, unknown_choice
from ee_control.robot.bodies import (
    BASE,
    BodyTree,
    DirectedEdge,
    ancestors,
    body_poses,
    body_tree,
    edges_from,
    frozen,
    leading_to,
    moved_links,
    serial,
)
from ee_control.robot.bodies import Body as Body
from ee_control.robot.chain import Chain, source_tree
from ee_control.robot.collision.pairs import Pair, drivers_between, measured
from ee_control.robot.tree import Floats, Geometry, Shape, Tree, along_z, require

Description = tuple[Tree, Geometry]
TOOL = "tool"
"""The name of the link that ``tool_shapes`` make."""


class Link(NamedTuple):
    name: str
    body: int
    shapes: tuple[Shape, ...]
    """In the body's frame."""


@dataclass(frozen=True, eq=False)
class CollisionModel:
    bodies: tuple[Body, ...]
    """Each one's joint turns about its z axis, or slides along it."""
    links: tuple[Link, ...]
    tips: tuple[tuple[int, Floats], ...]
    """Each tip's body, and its ``(4, 4)`` pose in that."""
    pairs: tuple[Pair, ...] = ()

    @property
    def link_pairs(self) -> tuple[tuple[str, str], ...]:
        return tuple((self.links[x.first].name, self.links[x.second].name) for x in self.pairs)

    def meets_what_is_held(self, link: Link, tip: int) -> bool:
        """Not the hand with its fingers, nor the link that the hand is jointed to."""
        hand = self.tips[tip][0]
        is_in_hand = hand in ancestors(self.bodies, link.body)
        return not is_in_hand and len(drivers_between(self.bodies, link.body, hand)) > 1


def collision_model(
    chain: Chain,
    description: Description | None = None,
    locked_at: Mapping[str, float] | None = None,
    with_pairs: bool = True,
) -> CollisionModel:
    """Of the whole robot. ``description`` stands in for the chain's file."""
    require("scipy")
    require("trimesh")
    from ee_control.robot.collision.hulls import simplified

    tree, geometry = description or read_description(chain)
    found, edges = _bodies(tree, geometry, chain, locked_at or {})
    moved = moved_links(tree, edges_from(tree, chain.base), chain.joint_names)
    if bare := [link for link in geometry.only_visual if link in moved]:
        warnings.warn(
            f"{tree.source}: These moving links have a visual but no collision geometry, so "
            f"nothing keeps them clear: {', '.join(map(repr, bare))}.",
            stacklevel=1,
        )
    turns = [*(along_z(joint.axis_in_joint) for _, joint in found.bodies), np.eye(4)]
    bodies = []
    for turn, (parent, joint) in zip(turns, found.bodies):
        in_previous = frozen(turns[parent].T @ np.array(joint.joint_in_previous) @ turn)
        joint = joint._replace(joint_in_previous=in_previous, axis_in_joint=(0.0, 0.0, 1.0))
        bodies.append(Body(parent, joint))
    placed = {name: (body, turns[body].T @ pose) for name, (body, pose) in found.links.items()}
    links = [
        Link(name, body, tuple(simplified(x).moved(pose) for x in shapes))
        for name, (body, pose) in placed.items()
        if (shapes := geometry.shapes_in_link.get(name))
    ]
    model = CollisionModel(tuple(bodies), tuple(links), tuple(placed[tip] for tip in chain.tips))
    if not with_pairs:
        return model

    # Two links are adjacent if only links without shapes lie between them.
    solid, skipped = {link.name for link in links}, set(geometry.skipped)
    last_solid = {chain.base: chain.base}
    for _, near, far, _ in edges:
        last_solid[far] = far if far in solid else last_solid[near]
        skipped.add(frozenset((last_solid[near], far)))
    candidates = [
        (i, j)
        for (i, a), (j, b) in itertools.combinations(enumerate(links), 2)
        if a.body != b.body and frozenset((a.name, b.name)) not in skipped
    ]
    pairs = measured(bodies, links, candidates, (chain.lower, chain.upper))
    return replace(model, pairs=tuple(pairs))


def with_tools(
    model: CollisionModel, chain: Chain, tools: Sequence[Sequence[Shape]], with_pairs: bool
) -> CollisionModel:
    """``tools`` has what each tip holds, in the tip link's frame."""
    links, candidates = list(model.links), []
    for tip, (shapes, (body, pose)) in enumerate(zip(tools, model.tips)):
        if shapes:
            met = (i for i, x in enumerate(links) if model.meets_what_is_held(x, tip))
            candidates += [(i, len(links)) for i in met if with_pairs]
            links.append(Link(TOOL, body, tuple(x.moved(pose) for x in shapes)))
    pairs = measured(model.bodies, links, candidates, (chain.lower, chain.upper))
    return replace(model, links=tuple(links), pairs=(*model.pairs, *pairs))


def other_joints(chain: Chain, description: Description) -> dict[str, tuple[float, float]]:
    """The limits of the joints off the chain that carry a shape, such as the fingers'.

    The model has them standing still, unless ``with_joints`` adds them to the chain.
    """
    joints = {x: description[0].read_joint(x) for x in _bodies(*description, chain, {})[0].locked}
    return {name: (joint.lower, joint.upper) for name, joint in joints.items()}


def read_description(chain: Chain) -> Description:
    tree = source_tree(chain, "collision geometry")
    return tree, tree.read_geometry()


def _bodies(
    tree: Tree, geometry: Geometry, chain: Chain, locked_at: Mapping[str, float]
) -> tuple[BodyTree, list[DirectedEdge]]:
    """Those that carry a shape or a tip, and their edges."""

    def is_wanted(step: DirectedEdge) -> bool:
        # A loop is kept so that it is reported: either way around it could misplace a shape.
        is_solid = bool(geometry.shapes_in_link.get(step.far)) or step.closes_loop
        return is_solid or step.far in chain.tips or step.edge.joint in chain.joint_names

    def position(name: str) -> float:
        joint = tree.read_joint(name)
        return of_drivers.get(name, min(max(0.0, joint.lower), joint.upper))

    edges = leading_to(edges_from(tree, chain.base), is_wanted)
    of_drivers = _of_drivers(tree, {step.edge.joint for step in edges}, locked_at)
    found = body_tree(tree, chain.base, edges, chain.joint_names, position)
    for name in of_drivers.keys() - found.locked:
        choice = unknown_choice("joint off the chain", name, found.locked)
        raise InputError(f"The setting locked_joints: {choice}")

    # Shapes would be misplaced if the bodies moved a tip other than as the chain does.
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
    return found, edges


def _of_drivers(tree: Tree, joints: set[str], locked_at: Mapping[str, float]) -> dict[str, float]:
    """Both fingers may be named, although one only mimics the other."""
    found: dict[str, float] = {}
    for name, position in locked_at.items():
        driver, multiplier, offset = tree.resolve_mimic(name) if name in joints else (name, 1, 0)
        own = (position - offset) / (multiplier or 1.0)
        if abs(found.setdefault(driver, own) - own) > 1e-6:
            raise InputError(
                f"The setting locked_joints gives {driver!r} and a joint that mimics it positions "
                "that do not go together. Name only one of them."
            )
    return found
