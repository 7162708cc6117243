"""The inertias of the B bodies that a chain's joints move.

Each body's frame is turned so that z lies along its joint's axis, which lets robots with different
axes share a kernel. Stored pickles name ``Skeleton`` and ``Body`` in this module.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from ee_control.robot.bodies import (
    BASE,
    Segment,
    Transform,
    ancestors,
    body_tree,
    edges_from,
    frozen,
    leading_to,
    moved_links,
)
from ee_control.robot.bodies import Body as TreeBody
from ee_control.robot.chain import Chain, cut_chain, source_tree
from ee_control.robot.tree import Floats, Inertial, Masses, Tree, read_file
from ee_control.robot.urdf import max_efforts, parse_xml

# The columns of a row of inertias.
MASS, CENTRE, TENSOR, ARMATURE, HAS_WEIGHT = 0, slice(1, 4), slice(4, 10), 10, 11
COLUMNS = 12
TENSOR_ENTRIES = (0, 4, 8, 1, 2, 5)
"""Where xx, yy, zz, xy, xz and yz are in a flattened matrix."""


class Body(NamedTuple):
    parent: int
    """``BASE``, or an earlier body."""
    prismatic: bool
    driver: int
    """Its joint's position is ``multiplier * q[driver] + offset``."""
    multiplier: float
    offset: float


class Skeleton(NamedTuple):
    """The bodies without their masses, which is all that a kernel is compiled for."""

    bodies: tuple[Body, ...]
    frames: tuple[Transform, ...]
    """Each body's joint in its parent, then the tip in its body."""
    tip_body: int

    @property
    def tree_bodies(self) -> tuple[TreeBody, ...]:
        """In the form that forward kinematics takes."""
        return tuple(
            TreeBody(
                x.parent,
                Segment(frame, (0.0, 0.0, 1.0), x.prismatic, x.driver, x.multiplier, x.offset),
            )
            for x, frame in zip(self.bodies, self.frames)
        )

    @property
    def length_m(self) -> float:
        """Of all links from the first joint to the tip."""
        links = [-1, *ancestors(self.bodies, self.tip_body)[:-1]]
        return float(np.linalg.norm(np.array(self.frames)[links, :3, 3], axis=1).sum())


class Multibody(NamedTuple):
    skeleton: Skeleton
    joint_names: tuple[str, ...]
    """Each body's."""
    links: Mapping[str, tuple[int, Floats]]
    """For each link that moves: its body, and its ``(4, 4)`` pose in that."""
    locked: tuple[str, ...]
    """The independent joints that ride on the bodies, and are not the chain's."""


def assemble(tree: Tree, chain: Chain, locked_at: Mapping[str, float]) -> Multibody:
    """A joint that is not the chain's stands at its value in ``locked_at``, or else at zero."""
    edges = edges_from(tree, chain.base)
    moved = moved_links(tree, edges, chain.joint_names)
    edges = leading_to(edges, lambda step: step.far in moved)
    found = body_tree(tree, chain.base, edges, chain.joint_names, lambda x: locked_at.get(x, 0.0))

    turns = [*(_z_along(joint.axis_in_joint) for _, joint in found.bodies), np.eye(4)]
    links = {k: (i, turns[i].T @ pose) for k, (i, pose) in found.links.items() if i != BASE}
    bodies, frames = [], []
    for (parent, joint), turn in zip(found.bodies, turns):
        bodies.append(Body(parent, joint.prismatic, joint.driver, joint.multiplier, joint.offset))
        frames.append(turns[parent].T @ np.array(joint.joint_in_previous) @ turn)
    tip_body, tip_in_body = links[chain.tip]
    skeleton = Skeleton(tuple(bodies), tuple(map(frozen, [*frames, tip_in_body])), tip_body)
    return Multibody(skeleton, found.joint_names, links, found.locked)


def inertia_table(
    multibody: Multibody, inertial_of: Callable[[str], Inertial], armature_of: Callable[[str], Any]
) -> Floats:
    """``(..., B, COLUMNS)``: each body's mass in kg, its centre of mass in metres, its inertia
    about that in kg·m², its joint's armature, and 1 to say that gravity acts on it."""
    parts: list[list[Inertial]] = [[] for _ in multibody.joint_names]
    for link, (body, link_in_body) in multibody.links.items():
        mass, frame, tensor = inertial_of(link)
        parts[body].append(Inertial(np.asarray(mass), link_in_body @ frame, tensor))
    rows = []
    for joint, own in zip(multibody.joint_names, parts):
        mass, centre, tensor = _combined(own)
        row = np.ones((*mass.shape, COLUMNS))
        row[..., MASS], row[..., CENTRE], row[..., ARMATURE] = mass, centre, armature_of(joint)
        row[..., TENSOR] = tensor.reshape(*mass.shape, 9)[..., TENSOR_ENTRIES]
        rows.append(row)
    return np.stack(rows, axis=-2)


def joints_without_inertia(multibody: Multibody, table: Floats) -> list[str]:
    """Those that move no mass at all, by a ``(B, COLUMNS)`` table."""
    weighed = np.flatnonzero(table[:, MASS] + table[:, TENSOR][:, :3].sum(axis=1) > 0)
    loaded = {x for body in weighed.tolist() for x in ancestors(multibody.skeleton.bodies, body)}
    loaded.update(np.flatnonzero(table[:, ARMATURE]))
    return [name for body, name in enumerate(multibody.joint_names) if body not in loaded]


def _combined(parts: Sequence[Inertial]) -> tuple[Floats, Floats, Floats]:
    """Their mass, their centre of mass, and their inertia about it by the parallel axis theorem."""
    masses, frames, tensors = (np.array(x, dtype=float) for x in zip(*parts))
    total, turns = masses.sum(axis=0), frames[..., :3, :3]
    moment = (masses[..., None] * frames[..., :3, 3]).sum(axis=0)
    centre = moment / np.where(total > 0, total, 1.0)[..., None]
    arms = frames[..., :3, 3] - centre
    outer = masses[..., None, None] * arms[..., :, None] * arms[..., None, :]
    shifts = np.trace(outer, axis1=-2, axis2=-1)[..., None, None] * np.eye(3) - outer
    return total, centre, (turns @ tensors @ turns.swapaxes(-1, -2) + shifts).sum(axis=0)


def _z_along(axis: Sequence[float]) -> Floats:
    """A ``(4, 4)`` rotation whose z is the unit ``axis``. For a link's own axis it is exact."""
    y, turn = np.cross(axis, np.eye(3)[np.argmin(np.abs(axis))]), np.eye(4)
    y /= np.linalg.norm(y)
    turn[:3, :3] = np.column_stack([np.cross(y, axis), y, axis])
    return turn


def read_masses(chain: Chain) -> Masses:
    tree = source_tree(chain, "inertias")
    if cut_chain(tree, chain.tips, chain.base)._branches != chain._branches:
        raise tree.error("The file has changed since the chain was read. Read it again.")
    return tree.read_masses(tree)


def urdf_max_efforts(path: str) -> dict[str, float]:
    """In N·m or N, for the joints that state one."""
    return max_efforts(parse_xml(*read_file(path, "URDF")))
