"""Read the collision shapes of robots and actors as the simulator loaded them."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Union

import numpy as np
import sapien
from sapien import physx
from trimesh.bounds import oriented_bounds

from ee_control.errors import InputError
from ee_control.maniskill.simulator.articulation import pose_matrix_of, read_tree, tree_with_mimics
from ee_control.robot.collision.model import Description, Point
from ee_control.robot.tree import Geometry, Mimic, Shape

_X_AXIS = 0
"""PhysX's capsules and cylinders lie along it, and its planes face it."""
_SLENDER = 2.44
"""The half length, in radii, from which a cylinder's capsule has less volume than its box."""


class Plane(NamedTuple):
    position: Point
    normal: Point


class Box(NamedTuple):
    position: Point
    half_size: Point
    quaternion: Point
    """wxyz."""


class Sphere(NamedTuple):
    position: Point
    radius: float


class Capsule(NamedTuple):
    start: Point
    end: Point
    radius: float


PlainShape = Union[Plane, Box, Sphere, Capsule]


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


def shapes_of(actor: Any) -> list[list[PlainShape]]:
    """For each of the scene's environments, shapes that contain an actor or a link, in its frame.

    The list is empty where it is absent. Its poses have rows only for ``actor._scene_idxs``.
    """
    envs = actor._scene_idxs.tolist()
    if len(set(envs)) < len(envs):
        raise InputError(
            f"Obstacle {actor.name!r} merges several objects of one environment. "
            "List the actors that it was merged from instead."
        )
    try:
        copies = [list(map(_plain_shape, _colliding_shapes(body))) for body in actor._bodies]
    except ValueError as problem:
        raise InputError(f"Obstacle {actor.name!r} cannot be used: {problem}") from None
    if not any(copies):
        raise InputError(f"Obstacle {actor.name!r} cannot be used: it has no collision shapes.")
    # ManiSkill gives a plane only to the first copy, as it is endless and all environments meet it.
    planes: list[PlainShape] = [shape for shape in copies[0] if isinstance(shape, Plane)]
    shapes: list[list[PlainShape]] = [[] for _ in range(actor.scene.num_envs)]
    for env, own in zip(envs, copies):
        others = [shape for shape in own if not isinstance(shape, Plane)]
        shapes[env] = ([shape for shape in own if isinstance(shape, Plane)] or planes) + others
    return shapes


def static_actors(scene: Any) -> list[Any]:
    """The static and kinematic actors that collide, with each object in one of them.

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
            and any(map(_colliding_shapes, actor._bodies))
        ):
            found.append(actor)
            in_scene.difference_update(actor._objs)
    return found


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
        raise ValueError("it is a plane, which no capsule can contain.")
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


def _plain_shape(shape: Any) -> PlainShape:
    pose = shape.local_pose
    position, axis = _point(pose.p), pose_matrix_of(pose)[:3, _X_AXIS]
    if isinstance(shape, physx.PhysxCollisionShapePlane):
        return Plane(position, _point(axis))
    if isinstance(shape, physx.PhysxCollisionShapeBox):
        return Box(position, _point(shape.half_size), _point(pose.q))
    if isinstance(shape, physx.PhysxCollisionShapeSphere):
        return Sphere(position, shape.radius)
    if isinstance(shape, physx.PhysxCollisionShapeConvexMesh):
        box_in_mesh, half_size = _bounding_box((shape.vertices * shape.scale).tobytes())
        box = pose * box_in_mesh
        return Box(_point(box.p), half_size, _point(box.q))
    is_cylinder = isinstance(shape, physx.PhysxCollisionShapeCylinder)
    if is_cylinder and shape.half_length < _SLENDER * shape.radius:
        return Box(position, (shape.half_length, shape.radius, shape.radius), _point(pose.q))
    if is_cylinder or isinstance(shape, physx.PhysxCollisionShapeCapsule):
        half = shape.half_length * axis
        return Capsule(_point(pose.p - half), _point(pose.p + half), shape.radius)
    raise ValueError(
        "it has a triangle mesh, which may be hollow. Load it as convex parts, or describe it by "
        "planes, boxes, spheres and capsules."
    )


@lru_cache(maxsize=4096)  # Thousands of environments often load the same mesh.
def _bounding_box(float32_vertices: bytes) -> tuple[Any, Point]:
    """Its pose and its half size."""
    vertices = np.frombuffer(float32_vertices, np.float32).reshape(-1, 3).astype(np.float64)
    mesh_in_box, size = oriented_bounds(vertices)
    return sapien.Pose(np.linalg.inv(mesh_in_box).astype(np.float32)), _point(size / 2)


def _point(numbers: Any) -> Point:
    return tuple(map(float, numbers))
