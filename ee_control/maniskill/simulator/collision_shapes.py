"""Read the collision shapes of robots and actors as the simulator loaded them."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import sapien
from sapien import physx

from ee_control.control.collision.shapes import CYLINDER_SIDES
from ee_control.control.collision.table import HALF_SPACE, Leaves
from ee_control.errors import InputError
from ee_control.maniskill.simulator.articulation import pose_matrix_of, read_tree, tree_with_mimics
from ee_control.robot.collision.model import Description
from ee_control.robot.tree import Geometry, Mimic, Shape

_X_AXIS = 0
"""PhysX's capsules and cylinders lie along it, and its planes face it."""
_Z_ALONG_X = sapien.Pose(q=np.array([1, 0, 1, 0]) / np.sqrt(2))
_SIZES = ("half_size", "radius", "half_length", "scale", "vertices", "triangles")


class Shapes(NamedTuple):
    """One plane of a body, or all of its other shapes."""

    each: Sequence[Any]
    key: bytes
    """The same for equal ones, of which thousands of environments may have a copy each."""
    offset: Any = None
    """For a plane, the pose in its body whose z axis is the normal."""

    def leaves(self) -> list[Leaves]:
        return [HALF_SPACE] if self.offset is not None else list(map(_leaves, self.each))


def description_of(
    articulation: Any, mimics: Mapping[str, Mimic] | None = None, env: int = 0
) -> Description:
    """One environment's robot, for ``collision_model``. ``mimics`` are those that its chain has."""
    tree = tree_with_mimics(read_tree(articulation, env), mimics or {})
    loaded = {link.name: _colliding_shapes(link._objs[env]) for link in articulation.links}
    shapes = {}
    for name, own in loaded.items():
        try:
            shapes[name] = [_convex_shape(shape).checked() for shape in own]
        except ValueError as problem:
            raise tree.error(f"A collision shape of link {name!r}: {problem}") from None
    groups = {name: {tuple(s.get_collision_groups()) for s in own} for name, own in loaded.items()}
    skipped = frozenset(
        frozenset((a, b))
        for a, b in itertools.combinations(filter(groups.get, groups), 2)
        if not any(itertools.starmap(_groups_collide, itertools.product(groups[a], groups[b])))
    )
    return tree, Geometry(shapes, skipped)


def shapes_of(name: str, thing: Any) -> Iterator[tuple[int, Any, Shapes]]:
    """For an actor or a link: each environment's number, with a body and shapes in its frame."""
    envs = thing._scene_idxs.tolist()
    if len(set(envs)) < len(envs):
        raise InputError(
            f"Obstacle {name!r} merges several objects of one environment. "
            "List the actors that it was merged from instead."
        )
    if not collides(thing):
        raise InputError(f"Obstacle {name!r} cannot be used: it has no collision shapes.")
    for env, body in zip(envs, thing._bodies):
        if body is None or body.entity.scene is None:  # It has been removed.
            continue
        own, planes = _planes_apart(body)
        # ManiSkill gives a plane only to the first copy, as it is endless and all meet it.
        for index, plane in enumerate(planes or _planes_apart(thing._bodies[0])[1]):
            yield env, body, Shapes((), b"plane" * (index + 1), plane.local_pose * _Z_ALONG_X)
        if own:
            yield env, body, Shapes(own, _digest(own))


def collides(thing: Any) -> bool:
    return any(map(_colliding_shapes, thing._bodies))


def static_bodies(scene: Any, robot: Any) -> list[Any]:
    """The static and kinematic actors that collide, and other articulations' fixed root links.

    A merged view stands for its members, of which a task may have one for each environment.
    """
    in_scene = {entity for actor in scene.actors.values() for entity in actor._objs}
    found = []
    for actor in (*getattr(scene, "actor_views", {}).values(), *scene.actors.values()):
        envs = actor._scene_idxs.tolist()
        if (
            in_scene.issuperset(actor._objs)
            and len(set(envs)) == len(envs)
            and all(getattr(body, "kinematic", True) for body in actor._bodies)
        ):
            found.append(actor)
            in_scene.difference_update(actor._objs)
    others = (x for x in scene.articulations.values() if x._objs[0] not in robot._objs)
    found += [x.root for x in others if x._objs[0].root.joint.type == "fixed"]
    return list(filter(collides, found))


def _planes_apart(body: Any) -> tuple[list[Any], list[Any]]:
    shapes = _colliding_shapes(body)
    planes = [x for x in shapes if isinstance(x, physx.PhysxCollisionShapePlane)]
    return [x for x in shapes if x not in planes], planes


def _digest(shapes: Sequence[Any]) -> bytes:
    content = hashlib.sha256()
    for shape in shapes:
        content.update(type(shape).__name__.encode())
        for numbers in (
            shape.local_pose.p,
            shape.local_pose.q,
            *(getattr(shape, x, 0) for x in _SIZES),
        ):
            content.update(np.asarray(numbers).tobytes())
    return content.digest()


def _colliding_shapes(body: Any) -> list[Any]:
    """A purely visual actor may have no body."""
    shapes = [] if body is None else body.get_collision_shapes()
    return [shape for shape in shapes if any(shape.get_collision_groups()[:2])]


def _groups_collide(a: Sequence[int], b: Sequence[int]) -> bool:
    """SAPIEN's four groups are the contact type, the affinity, bits to ignore, and an id."""
    is_ignored = a[2] & b[2] and a[3] & 0xFFFF == b[3] & 0xFFFF
    return bool(a[0] & b[1] or a[1] & b[0]) and not is_ignored


def _convex_shape(shape: Any) -> Shape:
    """In its link's frame. A triangle mesh counts as its hull."""
    if isinstance(shape, physx.PhysxCollisionShapePlane):
        raise ValueError("it is a plane, which has no bounds.")
    if isinstance(shape, physx.PhysxCollisionShapeBox):
        own = Shape.box(shape.half_size)
    elif isinstance(shape, physx.PhysxCollisionShapeSphere):
        own = Shape.sphere(shape.radius)
    elif isinstance(shape, physx.PhysxCollisionShapeCapsule):
        own = Shape.capsule(shape.radius, shape.half_length, _X_AXIS)
    elif isinstance(shape, physx.PhysxCollisionShapeCylinder):
        own = Shape.cylinder(shape.radius, shape.half_length, _X_AXIS)
    else:
        own = Shape(np.asarray(shape.vertices, dtype=np.float64) * shape.scale)
    return own.moved(pose_matrix_of(shape.local_pose))


def _leaves(shape: Any) -> Leaves:
    if isinstance(shape, physx.PhysxCollisionShapeTriangleMesh):
        own = Leaves((np.asarray(shape.vertices, np.float64) * shape.scale)[shape.triangles])
    elif isinstance(shape, physx.PhysxCollisionShapeCylinder):
        own = Leaves.of(Shape.cylinder(shape.radius, shape.half_length, _X_AXIS, CYLINDER_SIDES))
    else:
        return Leaves.of(_convex_shape(shape))
    return own.moved(pose_matrix_of(shape.local_pose))
