"""Gather the robot's links, the obstacles and what is held into one ``World``, pair by pair."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ee_control.control.collision import shapes
from ee_control.control.collision.table import (
    HALF_SPACE,
    Column,
    Leaves,
    Part,
    Second,
    Table,
    reach_of,
)
from ee_control.errors import InputError, unknown_choice
from ee_control.mechanics.rotations import SHORTEST
from ee_control.program.per_env import PerEnv
from ee_control.program.tables import Gathered, Kind, World
from ee_control.robot.bodies import BASE, ancestors
from ee_control.robot.collision.model import TOOL, CollisionModel
from ee_control.robot.collision.pairs import drivers_between
from ee_control.robot.tree import Shape

MOST_MOVING = 4096
_LOWEST = -3e38  # Any finite float32 is above it.
_VALID = {
    **dict.fromkeys(("half_size", "radius", "half_length"), (0.0, 0.0)),
    **dict.fromkeys(("normal", "quaternion"), (_LOWEST, SHORTEST**2)),
}
_UNIT_BOX = Shape.box(1.0)


class Simulated(NamedTuple):
    """An obstacle that a simulator moves. It may be another object in each environment."""

    names: frozenset[str]
    """All that ``allowed_collisions`` may call it by."""
    tree: int | Column
    name: int | Column
    pose: Column
    holder: Column | None = None
    """0, or 1 more than the number of the tip that holds it."""
    is_obstacle: bool = True
    """If not, it counts only while it is held."""


@dataclass(frozen=True, eq=False)
class Scene:
    """What a simulator adds. Its columns are those of ``numbers``."""

    objects: Sequence[Simulated] = ()
    trees: Sequence[Sequence[Leaves]] = ()
    names: Sequence[str] = ()
    base_and_tips: Sequence[Column] = ()
    """The poses of those links."""
    numbers: PerEnv | None = None
    poses: Tensor | None = None
    other_names: frozenset[str] = field(default_factory=frozenset)
    """Those of its objects that are no obstacles."""
    held_keeps_margin: bool = False


NO_SCENE = Scene()


@lru_cache(maxsize=8)  # A curriculum may change another setting at every step.
def world_of(
    model: CollisionModel,
    joints: int,
    obstacles: tuple[Any, ...],
    tools: tuple[tuple[Any, ...], ...],
    self_collision: bool,
    allowed: tuple[tuple[str, str], ...],
    scene: Scene = NO_SCENE,
) -> tuple[World, Gathered]:
    """With the pairs that one of the chain's first ``joints`` can move.

    ``tools`` has each tip's ``tool_shapes``. The model has those without a ``PerEnv`` already.
    """
    world = _World(model, joints, allowed, scene)
    world.add_held(tools)
    world.add_obstacles(obstacles)
    if self_collision:
        world.add_own_pairs()
    known = {*world.names, *scene.other_names}.union(*(x.names for x in scene.objects))
    for name in (name for pair in allowed for name in pair if name not in known):
        choice = unknown_choice("link or obstacle", name, sorted(known))
        raise InputError(f"The setting allowed_collisions: {choice}")
    reach_m = math.inf if world.held else _reach_m(model)
    table = world.table.finished(world.checks, reach_m)
    return World(table, tuple(world.names), scene.poses), Gathered(world.per_env)


class _World:
    def __init__(
        self, model: CollisionModel, joints: int, allowed: Sequence[Sequence[str]], scene: Scene
    ) -> None:
        self._model, self._joints, self._scene = model, joints, scene
        self._allowed = {(a, b) for pair in allowed for a, b in (pair, pair[::-1])}
        self.table, self.names = Table(model.bodies), list(scene.names)
        self.per_env = {"the scene": scene.numbers} if scene.numbers else {}
        self._columns = scene.numbers.tensor.shape[1] if scene.numbers else 0
        self.checks: list[tuple[float, ...]] = []
        self._unit_trees: dict[Any, int] = {}
        for leaves in scene.trees:  # First, as the scene has numbered them.
            self.table.tree(leaves)
        self._links = [
            Second(
                Part(
                    self.table.tree([*map(Leaves.of, x.shapes)], True), self._named(x.name), x.body
                ),
                reach_of(x.shapes),
            )
            for x in model.links
        ]
        self.held: list[tuple[frozenset[str], int, Second]] = []
        self._moving = [
            ({link.name}, second)
            for link, second in zip(model.links, self._links)
            if self._can_move(BASE, link.body)
        ]

    def add_held(self, tools: Sequence[Sequence[Any]]) -> None:
        for tip, (body, pose) in enumerate(self._model.tips):
            reach_m = float(np.linalg.norm(pose[:3, 3]))
            for x in (x for x in self._scene.objects if x.holder):
                self.held.append((x.names, tip, Second(self._simulated(x, tip), reach_m)))
                # It has no margin from obstacles, or it could not be put down.
                most_m = math.inf if self._scene.held_keeps_margin else -math.inf
                self._moving.append((set(x.names), self.held[-1][2]._replace(most_m=most_m)))
            for index, shape in enumerate(tools[tip] if tools else ()):
                if shape.per_env_fields():
                    part = self._placed(shape, TOOL, f"tool_shapes[{tip}][{index}]")
                    part = part._replace(body=body, frame=tuple(pose[:3].flat))
                    self.held.append((frozenset([TOOL]), tip, Second(part, reach_m)))
                    self._moving.append(({TOOL}, self.held[-1][2]))

    def add_obstacles(self, obstacles: Sequence[Any]) -> None:
        """Those that stand still share one tree, so that far ones cost next to nothing."""
        still: dict[tuple[Second, ...], list[Leaves]] = {}
        moving = [(x.names, self._simulated(x)) for x in self._scene.objects if x.is_obstacle]
        for index, shape in enumerate(obstacles):
            if not isinstance(shape, shapes.Shape):
                continue
            name = f"obstacles[{index}]"
            if isinstance(shape, shapes.Plane) or shape.per_env_fields():
                moving.append((frozenset([name]), self._placed(shape, name, name)))
            else:
                leaves = shapes.leaves_of(shape)._replace(name=self._named(name))
                still.setdefault(self._meeting({name}), []).append(leaves)
        if len(moving) > MOST_MOVING:
            raise InputError(
                f"There are {len(moving):,} planes, actors and obstacles with a PerEnv, over the "
                f"limit of {MOST_MOVING:,}. Constant shapes have a far higher one."
            )
        for seconds, each in still.items():
            self.table.group(Part(self.table.tree(each), -1), seconds)
        for names, part in moving:
            self.table.group(part, self._meeting(names))

    def add_own_pairs(self) -> None:
        links, groups = self._model.links, dict[Part, list[Second]]()
        for (a, b, least_m, most_m, share), names in zip(self._model.pairs, self._model.link_pairs):
            if names in self._allowed or not self._can_move(links[a].body, links[b].body):
                continue
            if share > 0.5:
                warnings.warn(
                    f"The links {names[0]!r} and {names[1]!r} overlap in most poses, so "
                    "self_collision will hold the arm. If they may touch, give the robot an SRDF "
                    f"that says so, or set allowed_collisions=[{names!r}].",
                    stacklevel=1,
                )
            # Links that are always close have too few joints between them for the drives to stray.
            second = Second(*self._links[b][:2], least_m, most_m, most_m == math.inf)
            groups.setdefault(self._links[a].part, []).append(second)
        for held_names, tip, held in self.held:
            for link, own in zip(links, self._links):
                if self._model.meets_what_is_held(link, tip) and self._meets(
                    held_names, {link.name}
                ):
                    earlier, later = sorted([own, held], key=lambda x: x.part.body)
                    groups.setdefault(earlier.part, []).append(later)
        for first, seconds in groups.items():
            self.table.group(first, seconds)

    def _can_move(self, first: int, second: int) -> bool:
        return any(x < self._joints for x in drivers_between(self._model.bodies, first, second))

    def _meets(self, names: Any, others: Any) -> bool:
        return not any(a in names and b in others for a, b in self._allowed)

    def _meeting(self, names: Any) -> tuple[Second, ...]:
        return tuple(second for own, second in self._moving if self._meets(names, own))

    def _named(self, name: str) -> int:
        self.names.append(name)
        return len(self.names) - 1

    def _simulated(self, x: Simulated, tip: int = -1) -> Part:
        """As an obstacle, or as held by a tip."""
        body, frame = self._model.tips[tip] if tip >= 0 else (BASE, np.eye(4))
        poses = x.pose, self._scene.base_and_tips[tip + 1]
        part = Part(x.tree, x.name, body, Kind.SIMULATED, *poses, frame=tuple(frame[:3].flat))
        return part._replace(switch=x.holder, when=tip + 1) if x.holder else part

    def _placed(self, shape: Any, name: str, place_in_setting: str) -> Part:
        """A unit shape, which the kernel scales and places in each environment."""
        own = {
            key: self._value(f"{place_in_setting}.{key}", key, x) for key, x in vars(shape).items()
        }
        kind = Kind.POSED
        pose = own.get("position"), own.get("quaternion", (1.0, 0.0, 0.0, 0.0))
        scale: Any = (1.0, 1.0, 1.0)
        radius_m = 0.0
        if isinstance(shape, shapes.Plane):
            unit, kind, pose = HALF_SPACE, Kind.PLANE, (own["position"], own["normal"])
        elif isinstance(shape, shapes.Box):
            unit, scale = Leaves.of(_UNIT_BOX), own["half_size"]
            if isinstance(scale, Column):
                scale = tuple(Column(scale.number + axis) for axis in range(3))
        elif isinstance(shape, shapes.Cylinder):
            unit = Leaves.of(Shape.cylinder(1.0, 1.0, sides=shapes.CYLINDER_SIDES))
            scale = own["radius"], own["radius"], own["half_length"]
        elif isinstance(shape, shapes.Sphere):
            unit, radius_m = Leaves.of(Shape.sphere(0.0)), own["radius"]
        elif isinstance(shape, shapes.Capsule):
            unit, radius_m = Leaves.of(Shape.capsule(0.0, 1.0)), own["radius"]
            kind, pose = Kind.SEGMENT, (own["start"], own["end"])
        else:
            unit = shape.leaves()
        if (
            key := shape if isinstance(shape, shapes.Mesh) else type(shape)
        ) not in self._unit_trees:
            self._unit_trees[key] = self.table.tree([unit])
        return Part(self._unit_trees[key], self._named(name), BASE, kind, *pose, scale, radius_m)

    def _value(self, name: str, kind: str, value: Any) -> Any:
        if not isinstance(value, PerEnv):
            return value
        first, count = self._columns, math.prod(value.tensor.shape[1:])
        self.per_env[name], self._columns = value, first + count
        self.checks.append((first, count, *_VALID.get(kind, (_LOWEST, 0.0))))
        return Column(first)


def _reach_m(model: CollisionModel) -> float:
    """From the base's origin, wherever the joints are."""
    steps_m = [
        math.inf if x.prismatic else float(np.linalg.norm(np.array(x.joint_in_previous)[:3, 3]))
        for _, x in model.bodies
    ]
    return max(
        reach_of(link.shapes) + sum(steps_m[i] for i in ancestors(model.bodies, link.body))
        for link in model.links
    )
