"""``obstacles`` and ``self_collision``: their settings, and the terms that measure and avoid."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ee_control.control.collision.avoidance import ITERATIONS, avoid
from ee_control.control.collision.shapes import SHAPES, Mesh, Plane, Shape, Sphere, leaves_of
from ee_control.control.collision.sweep import Drives, Robot, Start
from ee_control.control.collision.world import NO_SCENE, world_of
from ee_control.control.parameters import (
    NOT_NEGATIVE,
    Numeric,
    Param,
    Range,
    Use,
    read_numbers,
    read_switch,
    require,
)
from ee_control.control.problem import Arm, Bounds, JointMove, Problem
from ee_control.control.term import Row, Spec, Stage, Term
from ee_control.errors import InputError
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Field, Values
from ee_control.program.per_env import PerEnv
from ee_control.program.tables import Gathered, World
from ee_control.robot import tree
from ee_control.robot.bodies import Body
from ee_control.robot.chain import Chain
from ee_control.robot.collision.model import (
    CollisionModel,
    Link,
    collision_model,
    read_description,
    with_tools,
)
from ee_control.robot.collision.pairs import MOST_MARGIN_M, Pair

if TYPE_CHECKING:
    from ee_control.control.settings import Settings

STATIC = "static"
OTHER_JOINTS = "other_joints"
"""What an export is given: the positions of the last joints, which only collisions read."""
LAGGING_DRIVES = Drives(
    margin_per_square_rad=0.07,
    most_added_margin=0.035,
    braking=0.035,
    most_retreat_m=0.01,
    most_blocked_rad=0.25,
)
"""For the modes. Chosen on the Panda with ManiSkill's gains, under random and held actions."""
_DRIVES_RATE_HZ = 20.0


@dataclass(frozen=True)
class NamedActor:
    """One of ManiSkill's actors or articulations, or one link of such. Only the names are kept, as
    reconfiguring builds it anew."""

    actor: str
    link: str | None = None


def _read_obstacles(value: Any) -> tuple[Shape | NamedActor | str, ...] | str | None:
    if isinstance(value, str):
        require(value == STATIC)
        return STATIC
    require(isinstance(value, (list, tuple)))
    return tuple(map(_read_obstacle, value)) or None


def _read_obstacle(value: Any) -> Shape | NamedActor | str:
    if isinstance(value, NamedActor) or (isinstance(value, str) and value == STATIC):
        return value
    if hasattr(value, "articulation"):
        return NamedActor(value.articulation.name, value.name)
    if hasattr(value, "px_body_type") or hasattr(value, "links_map"):
        return NamedActor(value.name)
    return _read_shape(value)


def _read_shape(value: Any) -> Shape:
    if isinstance(value, Mapping) and value.get("shape") in SHAPES:
        return SHAPES[value["shape"]](**{k: v for k, v in value.items() if k != "shape"})
    require(isinstance(value, Shape))
    shape: Shape = value
    return shape


def _read_tool_shapes(value: Any) -> tuple[Any, ...] | None:
    """Shapes for every tip, or a tuple of them for each."""
    require(isinstance(value, (list, tuple)))
    if value and all(isinstance(x, (list, tuple)) for x in value):
        return tuple(tuple(map(_read_tool_shape, each)) for each in value)
    return tuple(map(_read_tool_shape, value)) or None


def _read_tool_shape(value: Any) -> Shape:
    shape = _read_shape(value)
    if isinstance(shape, Plane):
        raise InputError(f"The setting tool_shapes must be {TOOL_SHAPES.wanted}, not {shape!r}.")
    if any(x.tensor.requires_grad for x in shape.per_env_fields().values()):
        raise InputError("The setting tool_shapes passes no gradient. Detach its PerEnv's tensor.")
    return replace(shape, faces=None) if isinstance(shape, Mesh) else shape


def _read_pairs(value: Any) -> tuple[tuple[str, str], ...] | None:
    require(isinstance(value, (list, tuple)) and all(isinstance(x, (list, tuple)) for x in value))
    pairs = [(getattr(a, "name", a), getattr(b, "name", b)) for a, b in value]
    require(all(isinstance(name, str) for pair in pairs for name in pair))
    return tuple(pairs) or None


def _read_positions(value: Any) -> dict[str, float] | None:
    require(isinstance(value, Mapping) and all(isinstance(name, str) for name in value))
    return {name: read_numbers(x, np.isfinite, 0) for name, x in value.items()} or None


def listed(obstacles: Any) -> tuple[Any, ...]:
    """The setting as a tuple."""
    return (STATIC,) if obstacles == STATIC else obstacles or ()


def in_scene(obstacles: Any) -> list[NamedActor | str]:
    """Those that only a simulator can find."""
    return [x for x in listed(obstacles) if not isinstance(x, Shape)]


def as_json(obstacle: Shape | NamedActor) -> dict[str, Any]:
    """For ``json.dumps``. A shape reads back from this."""
    kind = {"shape": type(obstacle).__name__} if isinstance(obstacle, Shape) else {}
    own = ((k, x.tolist() if isinstance(x, np.ndarray) else x) for k, x in vars(obstacle).items())
    return {**kind, **{name: x for name, x in own if x is not None}}


class _Shapes(Param):
    def per_envs_in(self, value: Any) -> dict[str, PerEnv]:
        def within(name: str, x: Any) -> dict[str, PerEnv]:
            if isinstance(x, Shape):
                return {f"{name}.{field}": own for field, own in x.per_env_fields().items()}
            each = enumerate(x if isinstance(x, tuple) else ())
            return {k: own for i, item in each for k, own in within(f"{name}[{i}]", item).items()}

        return within(self.name, value)


OBSTACLES = _Shapes(
    "obstacles",
    "What the robot's links keep clear of, in the base frame.",
    Use.IK,
    wanted="a list of Plane, Box, Sphere, Capsule, Cylinder and Mesh. In ManiSkill it may also "
    "hold actors, articulations and links, and be or hold 'static'",
    reader=_read_obstacles,
)
SELF_COLLISION = Param(
    "self_collision", "Keep the robot's links apart.", Use.IK, False, "True or False", read_switch
)
MARGIN = Numeric(
    "collision_margin",
    "The metres that links keep clear: at most 0.05 with self_collision.",
    Use.IK,
    0.005,
    example=0.01,
    valid=NOT_NEGATIVE,
)
TOOL_SHAPES = _Shapes(
    "tool_shapes",
    "What the hand holds, in the tip's frame. It keeps clear as a link called 'tool', and a "
    "mesh counts as its hull.",
    Use.IK,
    wanted="a list of shapes other than Plane, or one such list for each tip",
    reader=_read_tool_shapes,
)
ALLOWED = Param(
    "allowed_collisions",
    "Links and obstacles that may touch. The third in the list of obstacles is 'obstacles[2]'.",
    Use.IK,
    wanted="a list of pairs of names",
    reader=_read_pairs,
)
LOCKED_JOINTS = Param(
    "locked_joints",
    "Where collision avoidance takes the joints off the chain to be, such as fingers: by default "
    "nearest to zero, and in ManiSkill where they are.",
    Use.IK,
    wanted="a dict of finite numbers by joint name",
    reader=_read_positions,
)


def model_from_file(chain: Chain, settings: Settings) -> CollisionModel | None:
    """Without a simulator, the robot's geometry is in its chain's file."""
    if not settings.avoids_collisions:
        return None
    if in_scene(settings[OBSTACLES.name]):
        raise InputError(
            "Only in ManiSkill can the setting obstacles hold actors or be 'static'. Here it must "
            "be a list of Plane, Box, Sphere, Capsule, Cylinder and Mesh."
        )
    return model_for(chain, settings, _Reading(chain._file))


class _Reading:
    """A chain that is read again may be equal, although its meshes have changed. This tells those
    apart, and stays the same for a chain's copies."""

    description = None

    def __init__(self, file: Any) -> None:
        self._file = file

    def __hash__(self) -> int:
        return id(self._file)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reading) and other._file is self._file


def _tools_of(chain: Chain, settings: Settings) -> Any:
    """Each tip's shapes, or nothing."""
    tools, tips = settings[TOOL_SHAPES.name] or (), chain.tips
    if tools and isinstance(tools[0], Shape):
        tools = (tools,) * len(tips)
    if tools and len(tools) != len(tips):
        raise InputError(
            f"The setting tool_shapes has {len(tools)} lists, but must have one for each of "
            f"{', '.join(tips)}."
        )
    return tools


def model_for(chain: Chain, settings: Settings, robot: Any) -> CollisionModel:
    """``robot`` is hashable, and has a ``description``, or None for that of the chain's file."""
    tools = tuple(
        tuple(x for x in own if not x.per_env_fields()) for own in _tools_of(chain, settings)
    )
    locked = tuple(sorted((settings[LOCKED_JOINTS.name] or {}).items()))
    model = _model(chain, robot, locked, settings[SELF_COLLISION.name], tools)
    if not model.links:
        source = (robot.description or read_description(chain))[0]
        raise source.error("No link has collision geometry, so there is nothing to keep clear.")
    return model


@lru_cache(maxsize=16)
def _model(chain: Chain, robot: Any, locked: Any, with_pairs: bool, tools: Any) -> CollisionModel:
    if not tools:
        return collision_model(chain, robot.description, dict(locked), with_pairs)
    shapes = [[tree.Shape(x.vertices[0], x.radius_m) for x in map(leaves_of, own)] for own in tools]
    return with_tools(_model(chain, robot, locked, with_pairs, ()), chain, shapes, with_pairs)


@dataclass(frozen=True)
class _Table(Numeric):
    """The ``World``, or with ``is_per_env`` its ``Gathered``."""

    is_per_env: bool = False
    bodies: tuple[Body, ...] = ()

    def fitted(self, arm: Arm, value: Any) -> tuple[Any, Any]:
        return _TableInput(self, arm), value


class _TableInput(NamedTuple):
    param: _Table
    arm: Arm

    @property
    def field(self) -> Field:
        source: Any = "per_env" if self.param.is_per_env else "uniform"
        return Field(self.param.name, (0,), source, "table")

    def probe_value(self, rng: np.random.Generator, rows: int) -> Any:
        if self.param.is_per_env:
            return rng.uniform(-0.4, 0.4, (rows, 3))
        return _probe_world(self.param.bodies, self.arm.joints)

    def checked(self, xp: Arrays, values: Values) -> tuple[Array, Array | None]:
        own = values[self.param.name]
        return own, xp.has_bad_numbers(values[WORLD], own) if self.param.is_per_env else None


@lru_cache(maxsize=8)
def _probe_world(bodies: tuple[Body, ...], joints: int) -> World:
    """Round shapes with small cores, since rounding can decide how two cores that overlap part."""
    cores = np.random.default_rng(0).uniform(-0.002, 0.002, (len(bodies) + 1, 6, 3)) + np.array(
        [0.03, 0.02, 0]
    )
    links = [Link("", body, (tree.Shape(core, 0.04),)) for body, core in enumerate(cores, start=-1)]
    model = CollisionModel(bodies, tuple(links), (), (Pair(0, len(bodies)),))
    obstacles = Plane((0, 0, -0.1), (0.1, 0.2, 1)), Sphere(PerEnv(torch.zeros(1, 3)), 0.1)
    return world_of.__wrapped__(model, joints, obstacles, (), True, ())[0]


WORLD, NUMBERS = "world", "numbers of obstacles"


def world_for(spec: Spec) -> tuple[World, Gathered]:
    assert spec.collision_model is not None
    obstacles, allowed = listed(spec[OBSTACLES.name]), spec[ALLOWED.name] or ()
    tools = _tools_of(spec.arm.chain, spec.settings)
    own = (
        spec.collision_model,
        spec.arm.joints,
        obstacles,
        tools,
        spec[SELF_COLLISION.name],
        allowed,
    )
    return world_of(*own, spec["scene"] or NO_SCENE)


@dataclass(frozen=True)
class Clearance(Term):
    """Measures the targets, and leaves them as they are."""

    bodies: tuple[Body, ...]
    drives: Drives

    stage, rank = Stage.FILTER, 2
    outputs = (Field("clearance"), Field("nearest", (2,)))

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        if (model := spec.collision_model) is None:
            return None
        # The way from a random start means nothing, so solve_ik only measures its answers.
        kind = Clearance if spec.use is Use.SOLVE_IK else Avoidance
        return kind(spec.arm, model.bodies, Drives(*spec["drives"] or ()))

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        margin, most_m = spec[MARGIN.name], MOST_MARGIN_M if spec[SELF_COLLISION.name] else 1e3
        if isinstance(margin, float) and margin > most_m == MOST_MARGIN_M:
            raise InputError(
                f"With self_collision, the setting collision_margin must be at most {most_m} m, "
                f"not {margin}. Make the obstacles larger instead."
            )
        # Only a PerEnv is checked in the kernel.
        valid = Range("", 0.0, most_m, True, True) if isinstance(margin, PerEnv) else NOT_NEGATIVE
        world, numbers = world_for(spec)
        return {
            _Table(WORLD, bodies=self.bodies): world,
            _Table(NUMBERS, is_per_env=True): numbers,
            replace(MARGIN, uses=Use.NONE, valid=valid): margin,
        }

    def diagnostics(self, row: Row, move: JointMove) -> Values:
        start = self._start(row, move.target, move.q_locked)
        return dict(zip(("clearance", "nearest"), self._robot(row).nearest(start)))

    def _robot(self, row: Row) -> Robot:
        return Robot(row.xp, self.bodies, self.arm.joints, self.drives, row.values[WORLD])

    def _start(self, row: Row, q: Array, q_locked: Array) -> Start:
        return Start(row.xp.concat([q, q_locked]), row.values[NUMBERS], row[MARGIN])


# The probe makes one correction and its check. More would amplify rounding.
_CHECKS = Numeric("collision_iterations", example=2, valid=None)


class Avoidance(Clearance):
    """Also keeps the way to the targets clear."""

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {**super().values(spec), _CHECKS: ITERATIONS}

    def filter(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        xp, q = row.xp, move.measured
        assert move.box is not None
        # Staying must always be allowed, even inside a limit's margin.
        lower, upper = xp.minimum(move.box.lower, q), xp.maximum(move.box.upper, q)
        if problem.inverse_max_change is not None:
            most = 1.0 / xp.maximum(problem.inverse_max_change, xp.eps)
            lower, upper = xp.maximum(lower, q - most), xp.minimum(upper, q + most)
        target, is_blocked = avoid(
            *(xp, self._robot(row), row.models, problem, Bounds(lower, upper)),
            self._start(row, q, move.q_locked),
            (q, move.q_locked, move.target),
            row[_CHECKS],
        )
        if (most_rad := self.drives.most_blocked_rad) < math.inf:
            # A shorter step strays less before it is corrected, and may need the lead to brake.
            share = xp.minimum(row.period_s * _DRIVES_RATE_HZ, 1.0)
            excess = xp.maximum(xp.largest(xp.abs(target - q)) * share * (1.0 / most_rad), 1.0)
            is_cut = is_blocked & xp.less(xp.constant(1.0), excess)
            target = xp.where(is_cut, q + (target - q) / excess, target)
        return move._replace(target=target, is_blocked=is_blocked)
