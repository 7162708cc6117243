"""The body tree and its forward kinematics.

A *body* is all the links that one joint moves rigidly. ``body_tree`` gathers links into B bodies,
outward from a base that need not be the robot's root. A ``Chain`` is the paths from that base to
its tips. Dynamics adds up the inertias of each body's links, and collisions enclose their shapes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Callable, NamedTuple, Protocol

import numpy as np

from ee_control.errors import RobotError
from ee_control.robot.tree import Edge, Floats, Tree

BASE = -1
"""In place of a body's index: the base link, and all that is fixed to it."""

Transform = tuple[tuple[float, ...], ...]
"""A ``(4, 4)`` homogeneous transform, as tuples so that it can be hashed."""


class Segment(NamedTuple):
    """One moving joint, with the fixed joints before it folded in."""

    joint_in_previous: Transform
    axis_in_joint: tuple[float, ...]
    prismatic: bool
    driver: int
    """The joint's position is ``multiplier * q[driver] + offset``."""
    multiplier: float
    offset: float


class Body(NamedTuple):
    """Its frame is that of its joint, and moves with it."""

    parent: int
    """``BASE``, or an earlier body."""
    joint: Segment


class BodyTree(NamedTuple):
    bodies: tuple[Body, ...]
    joint_names: tuple[str, ...]
    """Each body's."""
    drivers: tuple[str, ...]
    """The N independent joints, which ``Segment.driver`` counts."""
    links: dict[str, tuple[int, Floats]]
    """Each link's body, and its ``(4, 4)`` pose in that."""
    locked: tuple[str, ...]
    """The other independent joints that were met, which stand still."""


class DirectedEdge(NamedTuple):
    """An edge as it is crossed, from the link that is nearer to the base."""

    edge: Edge
    near: str
    far: str
    closes_loop: bool = False

    @property
    def is_downward(self) -> bool:
        """Whether it leads away from the robot's root too."""
        return self.far == self.edge.child


@np.errstate(over="ignore", invalid="ignore")
def body_tree(
    tree: Tree,
    base: str,
    edges: Iterable[DirectedEdge],
    drivers: Sequence[str] | None = None,
    locked_at: Callable[[str], float] = lambda joint: 0.0,
) -> BodyTree:
    """The bodies along ``edges``, each of which starts at ``base`` or at an earlier one's end.

    No other joint is read, so a fault in one does no harm. Joints that do not follow one of
    ``drivers`` are locked. By default none is, and the drivers are in the order that they are met.
    """
    bodies: dict[str, Body] = {}
    links: dict[str, tuple[int, Floats]] = {base: (BASE, np.eye(4))}
    moving, locked = list(drivers or ()), []
    for step in edges:
        name, is_downward = step.edge.joint, step.is_downward
        if step.closes_loop:
            raise tree.error(f"The joints form a loop through {name!r}.")
        joint, (body, pose) = tree.read_joint(name), links[step.near]
        numbers: list[float] = []
        if is_downward:
            pose = pose @ joint.child_in_parent
        if joint.kind != "fixed":
            driver, multiplier, offset = tree.resolve_mimic(name)
            if drivers is None and driver not in moving:
                moving.append(driver)
            pivot_in_child = np.eye(4)
            pivot_in_child[:3, 3] = joint.pivot_in_child
            pose = pose @ pivot_in_child
            # Seen from its child, a joint moves the parent the opposite way.
            axis = tuple(x if is_downward else -x for x in joint.axis_in_child)
            segment = Segment(frozen(pose), axis, joint.kind == "prismatic", 0, multiplier, offset)
            numbers += [*pose.flat, *axis, multiplier, offset]
            if driver in moving:
                bodies[name] = Body(body, segment._replace(driver=moving.index(driver)))
                body, pose = len(bodies) - 1, np.eye(4)
            else:
                locked.append(driver)
                pose = pose @ joint_motion(segment, multiplier * locked_at(driver) + offset)
            pose = pose @ np.linalg.inv(pivot_in_child)
        if not is_downward:
            pose = pose @ np.linalg.inv(joint.child_in_parent)
        if not np.isfinite([*numbers, *pose.flat]).all():
            raise tree.error(f"Joint {name!r}: its origin, axis or mimic is not finite.")
        links[step.far] = body, pose
    return BodyTree(
        tuple(bodies.values()), tuple(bodies), tuple(moving), links, tuple(dict.fromkeys(locked))
    )


def edges_from(tree: Tree, link: str, came_by: Edge | None = None) -> list[DirectedEdge]:
    """All that can be reached without crossing ``came_by``, depth first."""
    found, reached, crossed = [], {link}, {came_by}
    waiting = [(link, edge) for edge in reversed(tree.edges_at.get(link, ()))]
    while waiting:
        near, edge = waiting.pop()
        if edge not in crossed:
            far = edge.child if edge.parent == near else edge.parent
            found.append(DirectedEdge(edge, near, far, far in reached))
            crossed.add(edge)
            reached.add(far)
            waiting += [(far, onward) for onward in reversed(tree.edges_at[far])]
    return found


def leading_to(
    edges: Sequence[DirectedEdge], is_wanted: Callable[[DirectedEdge], bool]
) -> list[DirectedEdge]:
    """The wanted edges, and those between them and the base."""
    kept, needed = [], set()
    for step in reversed(edges):
        if is_wanted(step) or (step.far in needed and not step.closes_loop):
            kept.append(step)
            needed.add(step.near)
    return kept[::-1]


def moved_links(tree: Tree, edges: Iterable[DirectedEdge], drivers: Collection[str]) -> set[str]:
    """Those that ``drivers`` move. A joint that cannot be read is taken to stand still."""
    moved: set[str] = set()
    for step in edges:
        with suppress(RobotError):
            if step.near in moved or (
                tree.read_joint(step.edge.joint).kind != "fixed"
                and tree.resolve_mimic(step.edge.joint).driver in drivers
            ):
                moved.add(step.far)
    return moved


def ancestors(bodies: Sequence[Any], body: int) -> list[int]:
    """A body, then those between it and the base. ``bodies`` need only have a ``parent``."""
    path = []
    while body != BASE:
        path.append(body)
        body = bodies[body].parent
    return path


def serial(segments: Iterable[Segment]) -> tuple[Body, ...]:
    """The bodies of a tree without branches."""
    return tuple(Body(BASE + index, segment) for index, segment in enumerate(segments))


def frozen(transform: Floats) -> Transform:
    return tuple(tuple(row) for row in transform.tolist())


class Operations(Protocol):
    """The part of the array interface ``xp`` that forward kinematics needs."""

    def reshape(self, x: Any, shape: tuple[int, ...]) -> Any: ...
    def sin(self, x: Any) -> Any: ...
    def cos(self, x: Any) -> Any: ...
    def add_product(self, x: Any, a: Any, b: Any) -> Any: ...
    def dot(self, a: Any, b: Any, axis: int = 0) -> Any: ...


_NUMPY: Operations = SimpleNamespace(
    reshape=np.reshape,
    sin=np.sin,
    cos=np.cos,
    add_product=lambda x, a, b: x + a * b,
    dot=lambda a, b, axis=0: (a * b).sum(axis),
)


class JointTerms(NamedTuple):
    """Each is ``(B, 4, 4)``. At joint position ``q``, a body's frame in its parent's is
    ``fixed + by_sin sin(q) + by_cos cos(q) + by_slide q``."""

    fixed: Any
    by_sin: Any
    by_cos: Any
    by_slide: Any | None
    """None if no joint is prismatic."""


def forward_kinematics(
    xp: Operations, bodies: Sequence[Body], terms: JointTerms, positions: Any, samples: int = 0
) -> list[Any]:
    """Each body's ``(3, 4)`` frame in the base, at its joint's ``(B,)`` radians or metres.

    With K ``samples``, the positions are ``(B, K)`` and each frame is ``(K, 3, 4)``.
    """
    fixed, by_sin, by_cos, by_slide = (
        x[:, None] if samples and x is not None else x for x in terms
    )
    q = xp.reshape(positions, (len(bodies), samples, 1, 1) if samples else (len(bodies), 1, 1))
    in_parents = xp.add_product(xp.add_product(fixed, xp.sin(q), by_sin), xp.cos(q), by_cos)
    if terms.by_slide is not None:
        in_parents = xp.add_product(in_parents, q, by_slide)
    frames: list[Any] = []
    for (parent, _), own in zip(bodies, in_parents):
        if parent == BASE:
            frames.append(own[:, :3] if samples else own[:3])
        elif samples:
            frames.append(xp.dot(frames[parent][:, :, :, None], own[:, None], axis=2))
        else:
            frames.append(compose(xp, frames[parent], own))
    return frames


def compose(xp: Operations, a: Any, b: Any) -> Any:
    """The matrix product."""
    return xp.dot(a[:, :, None], b, axis=1)


def motion_terms(joint: Segment) -> Floats:
    """``(4, 4, 4)``: a joint's own motion as the factors of ``1, sin q, cos q, q``."""
    axis = np.array(joint.axis_in_joint)
    motion = np.zeros((4, 4, 4))
    motion[0] = np.eye(4)
    if joint.prismatic:
        motion[3, :3, 3] = axis
    else:  # Rodrigues' formula.
        motion[0, :3, :3] = np.outer(axis, axis)
        motion[1, :3, :3] = np.cross(np.eye(3), axis)
        motion[2, :3, :3] = np.eye(3) - np.outer(axis, axis)
    return motion


def joint_terms(bodies: Sequence[Body]) -> Floats:
    """``(4, B, 4, 4)``: the fields of ``JointTerms``."""
    return np.stack([np.array(x.joint_in_previous) @ motion_terms(x) for _, x in bodies], axis=1)


def body_poses(bodies: Sequence[Body], q: Floats) -> Floats:
    """``forward_kinematics`` in NumPy: ``(B + 1, K, 4, 4)`` at ``(K, N)`` positions of the
    independent joints. ``BASE`` is the last."""
    poses = np.tile(np.eye(4), (len(bodies) + 1, len(q), 1, 1))
    if len(bodies) and len(q):
        positions = np.array([x.multiplier * q[:, x.driver] + x.offset for _, x in bodies])
        terms = JointTerms(*joint_terms(bodies))
        poses[:BASE, :, :3] = forward_kinematics(_NUMPY, bodies, terms, positions, len(q))
    return poses


def joint_motion(joint: Segment, positions: Any) -> Floats:
    """``(..., 4, 4)``: how a joint alone moves its body, at ``(...)`` positions of its own."""
    alone = Segment(frozen(np.eye(4)), joint.axis_in_joint, joint.prismatic, 0, 1.0, 0.0)
    poses: Floats = body_poses(serial([alone]), np.reshape(positions, (-1, 1)))[0]
    return poses.reshape(*np.shape(positions), 4, 4)
