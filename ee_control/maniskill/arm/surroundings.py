"""What collision avoidance reads of the scene: the robot's shapes, obstacles, and what is held."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ee_control.backends.runtime import outside_transforms
from ee_control.control.collision.table import Column
from ee_control.control.collision.world import NO_SCENE, Scene, Simulated
from ee_control.control.settings import Settings
from ee_control.control.terms.collisions import STATIC, in_scene
from ee_control.errors import InputError, RobotError, unknown_choice
from ee_control.maniskill import release
from ee_control.maniskill.simulator import buffers, collision_shapes
from ee_control.maniskill.simulator.articulation import Robots
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import with_joints
from ee_control.robot.collision.model import other_joints


class Described:
    """A simulated robot's shapes, for ``model_for``."""

    def __init__(self, articulation: Any, robots: Robots) -> None:
        if robots.chains[1:]:
            raise RobotError(
                f"Robot {articulation.name!r} has other link dimensions or limits in environment "
                f"{robots.of_env.index(1)} than in environment 0, but one set of shapes must fit "
                "all. Give up that, or the settings obstacles and self_collision."
            )
        self.description = collision_shapes.description_of(articulation, robots.mimics)
        tree, (shapes, skipped, _) = self.description
        # Reconfiguring builds the same robot anew, and its model is then not made again.
        points = tuple((k, x.points.tobytes(), x.radius_m) for k in shapes for x in shapes[k])
        joints = (tree.read_joint(edge.joint) for edge in tree.edges)
        each = ((x.child_in_parent.tobytes(), x.axis_in_child, x.mimic, x.lower) for x in joints)
        self._key = points, skipped, tuple(tree.edges), tuple(each)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Described) and self._key == other._key

    def with_other_joints(self, robots: Robots, locked: Any) -> Robots:
        """Its chain also reads the joints of the fingers and other limbs, but for those locked."""
        (chain,) = robots.chains
        others = other_joints(chain, self.description)
        limits = dict(zip(chain.joint_names, zip(chain.lower, chain.upper)))
        limits.update({name: x for name, x in others.items() if name not in locked})
        return robots._replace(chains=(with_joints(chain, limits),))


class _Object(NamedTuple):
    """Some shapes of one body in one environment."""

    name: str
    body: Any
    shapes: collision_shapes.Shapes


class Surroundings:
    """Keeps what it has read of the scene, as a curriculum may change a setting at every step."""

    def __init__(self, robot: Any, links: Sequence[Any], device: torch.device) -> None:
        """``links`` are the base and the tips."""
        self._robot, self._scene, self._links, self._device = robot, robot.scene, links, device
        self._read: Scene = NO_SCENE
        self._read_for: Any = None
        self._from_entities: list[tuple[Any, Any, Any]] = []
        self._holders: dict[str, torch.Tensor] = {}
        """For each actor that has been attached, ``(num_envs,)`` as in ``Simulated.holder``."""

    @property
    def has_held(self) -> bool:
        return bool(self._holders)

    @property
    def state(self) -> Any:
        """What has been read is out of date when this changes."""
        scene, held = self._scene, len(self._holders)
        if release.is_gpu_sim(scene):  # Any change of its bodies needs a ``gpu_init``.
            return len(scene.actors), buffers.buffer_address(scene), held
        return tuple(entity.global_id for entity in scene.sub_scenes[0].entities), held

    def refresh(self) -> None:
        """Before each step. One environment has no buffer that a kernel could read in place."""
        for numbers, entity, offset in self._from_entities:
            pose = entity.pose if offset is None else entity.pose * offset
            numbers[:3], numbers[3:] = pose.p, pose.q

    def attach(self, actor: Any, tip: int, mask: torch.Tensor) -> None:
        if not hasattr(actor, "px_body_type") or actor.px_body_type == "static":
            what = f"the static {actor.name!r}" if hasattr(actor, "px_body_type") else repr(actor)
            raise InputError(f"attach takes a dynamic or kinematic actor, not {what}.")
        if self._named(actor.name) is not actor:
            raise InputError(f"The actor {actor.name!r} is from before the scene was reconfigured.")
        list(self._objects_of(actor.name, actor))  # It raises for one that cannot be used.
        with outside_transforms():
            none = torch.zeros(self._scene.num_envs, dtype=DTYPE, device=self._device)
        self._holders.setdefault(actor.name, none).masked_fill_(mask, tip + 1)

    def detach(self, mask: torch.Tensor) -> None:
        for holder in self._holders.values():
            holder.masked_fill_(mask, 0)

    def read(self, settings: Settings) -> Scene:
        given = tuple(in_scene(settings["obstacles"]))
        allowed = frozenset(name for pair in settings["allowed_collisions"] or () for name in pair)
        if (wanted := (given, allowed, self.state)) != self._read_for:
            if given or self._holders:
                self._read = self._gathered(given, allowed)
            else:
                self._read, self._from_entities = NO_SCENE, []
            self._read_for = wanted
        return self._read

    def snapshot(self, settings: Settings) -> Scene:
        """The scene as it is now, under other settings. What the arm reads stays as it is."""
        twin = copy.copy(self)
        twin._read_for = None
        return twin.read(settings)

    def _known(self) -> dict[str, Any]:
        scene, known = self._scene, dict[str, Any]()
        for kind in ("articulation_views", "articulations", "actor_views", "actors"):
            known.update(getattr(scene, kind, {}))
        return known

    def _named(self, name: str) -> Any:
        if name not in (known := self._known()):
            raise InputError(f"The setting obstacles: {unknown_choice('actor', name, known)}")
        return known[name]

    def _obstacles(self, given: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """Each actor or link, after its name."""
        for each in given:
            if each == STATIC:
                found = collision_shapes.static_bodies(self._scene, self._robot)
                yield from ((_name_of(x), x) for x in found)
            elif not hasattr(found := self._named(each.actor), "links_map"):
                yield each.actor, found
            elif found._objs[0] in self._robot._objs:
                raise InputError(
                    f"The setting obstacles has this arm's own robot, {each.actor!r}. Set "
                    "self_collision=True instead."
                )
            elif each.link is None:
                yield from ((_name_of(x), x) for x in found.links if collision_shapes.collides(x))
            elif each.link in found.links_map:
                yield _name_of(link := found.links_map[each.link]), link
            else:
                choice = unknown_choice("link", each.link, found.links_map)
                raise InputError(f"The setting obstacles: {choice}")

    def _objects_of(self, name: str, thing: Any) -> Iterator[tuple[int, _Object]]:
        for env, body, shapes in collision_shapes.shapes_of(name, thing):
            yield env, _Object(name, body, shapes)

    def _gathered(self, given: Sequence[Any], allowed: frozenset[str]) -> Scene:
        """Environments may differ in their actors. Each one's first is one obstacle, its second the
        next, and so on, so there are as many as in the fullest environment."""
        envs, known = self._scene.num_envs, self._known()
        held = {name: known[name] for name in self._holders if name in known}
        holder_of = {body: name for name, actor in held.items() for body in actor._bodies}
        slots: dict[Any, list[list[_Object]]] = {}
        seen, names, trees = set[Any](), dict[str, int](), dict[Any, Any]()
        things = [
            *((*x, True) for x in self._obstacles(given)),
            *((*x, False) for x in held.items()),
        ]
        for name, thing, is_obstacle in things:
            own = {name, getattr(getattr(thing, "articulation", None), "name", name)}
            for env, each in self._objects_of(name, thing):
                if (key := (env, each.body, each.shapes.key)) not in seen:
                    holder = holder_of.get(each.body)
                    kind = allowed & {*own, holder}, holder, is_obstacle
                    if kind not in slots:
                        slots[kind] = [[] for _ in range(envs)]
                    slots[kind][env].append(each)
                    seen.add(key)
                    names.setdefault(name, len(names))
                    trees.setdefault(each.shapes.key, (len(trees), each.shapes))

        columns = _Columns(self._scene, envs)
        holders = {name: columns.add(x.tolist(), varies=True) for name, x in self._holders.items()}
        objects = []
        for (own_names, holder, is_obstacle), of_envs in slots.items():
            for place in range(max(map(len, of_envs))):
                row = [x[place] if place < len(x) else None for x in of_envs]
                tree = columns.add([trees[x.shapes.key][0] if x else -1 for x in row])
                number = columns.add([names[x.name] if x else 0 for x in row])
                pose = columns.poses([x and (x.body, x.shapes.offset) for x in row])
                switch = holders.get(holder)
                objects.append(Simulated(own_names, tree, number, pose, switch, is_obstacle))
        links = [columns.poses([(body, None) for body in x._bodies]) for x in self._links]

        with outside_transforms():
            numbers = torch.tensor(
                np.hstack(columns.each).tolist(), dtype=DTYPE, device=self._device
            )
            self._holders = {name: numbers[:, x.number] for name, x in holders.items()}
        self._from_entities = [(numbers.numpy()[0, at : at + 7], *x) for at, x in columns.copied]
        leaves = [shapes.leaves() for _, shapes in trees.values()]
        others = frozenset({*known, *names})
        poses = buffers.body_poses(self._scene)
        return Scene(objects, leaves, list(names), links, PerEnv(numbers), poses, others)


class _Columns:
    """Each environment's own numbers, as they are added.

    Attributes:
        copied: The column, and the entity and offset, of each pose that must be read at every step.
    """

    def __init__(self, scene: Any, envs: int) -> None:
        self._scene, self._envs, self._count = scene, envs, 0
        self.each: list[Any] = []
        self.copied: list[tuple[int, Any]] = []

    def add(self, rows: Sequence[Any], varies: bool = False) -> Any:
        """A ``Column``, or the one number that all have."""
        if not varies and len(set(rows)) == 1:
            return rows[0]
        self.each.append(np.reshape(rows, (self._envs, -1)))
        self._count += self.each[-1].shape[1]
        return Column(self._count - self.each[-1].shape[1])

    def poses(self, bodies: Sequence[Any]) -> Any:
        """For each environment, None or one of SAPIEN's bodies and a pose in it."""
        has_buffer = buffers.buffer_address(self._scene) is not None
        rows = [buffers.pose_row(x[0]) if x and has_buffer else None for x in bodies]
        if None in rows:
            poses = [(0, 0, 0, 1, 0, 0, 0)] * self._envs
            for env, x in enumerate(bodies):
                if x and rows[env] is None:
                    pose = x[0].entity.pose if x[1] is None else x[0].entity.pose * x[1]
                    poses[env] = (*pose.p, *pose.q)
            at = self.add(poses, varies=True).number
            rows = [-1 - at if row is None else row for row in rows]
            if not release.is_gpu_sim(self._scene):
                self.copied.append((at, (bodies[0][0].entity, bodies[0][1])))
        return self.add(rows, varies=True)


def _name_of(thing: Any) -> str:
    return (
        f"{thing.articulation.name}/{thing.name}" if hasattr(thing, "articulation") else thing.name
    )
