"""``obstacles`` and ``self_collision``: their settings, and the terms that measure and avoid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ee_control.control.collision.avoidance import ITERATIONS, avoid
from ee_control.control.collision.obstacles import Obstacle, in_base
from ee_control.control.collision.shapes import FIELDS, SHAPES, Attached, Box, Plane, Shape
from ee_control.control.collision.sweep import Drives, Robot, Start, pairs_of
from ee_control.control.parameters import (
    NOT_NEGATIVE,
    Numeric,
    Param,
    Range,
    Use,
    read_switch,
    require,
)
from ee_control.control.problem import (
    Bounds,
    JointMove,
    Problem,
)
from ee_control.control.term import Row, Spec, Stage, Term
from ee_control.errors import InputError
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Field, Values
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.robot.collision.model import CollisionModel, Hull, collision_model
from ee_control.robot.tree import pose_matrix

if TYPE_CHECKING:
    from ee_control.control.settings import Settings

STATIC = "static"
LAGGING_DRIVES = Drives(
    margin_m_per_square_rad=0.08, most_added_margin_m=0.04, braking_m=0.04, most_retreat_m=0.01
)
"""For the modes. Chosen on the Panda with ManiSkill's gains, under random and held actions."""
Tools = tuple[tuple[Hull, ...], ...]
_MOST_SELF_MARGIN_M = 0.05  # The fit drops the pairs of links that never come much nearer.
_UNSEEN_M = 0.02  # A pair's least distance comes from samples, so the true one may be lower.


@dataclass(frozen=True)
class NamedActor:
    """One of ManiSkill's actors. Only its name is kept, as reconfiguring builds it anew."""

    actor: str


def _read_obstacles(value: Any) -> tuple[Shape | NamedActor, ...] | str | None:
    if isinstance(value, str):
        require(value == STATIC)
        return STATIC
    require(isinstance(value, (list, tuple)))
    return tuple(map(_read_obstacle, value)) or None


def _read_tool_shapes(value: Any) -> tuple[Any, ...] | None:
    """Shapes for every tip, or a tuple of them for each."""
    require(isinstance(value, (list, tuple)))
    if value and all(isinstance(x, (list, tuple)) for x in value):
        return tuple(tuple(map(_read_tool_shape, each)) for each in value)
    return tuple(map(_read_tool_shape, value)) or None


def needs_scene(obstacles: Any) -> bool:
    return obstacles == STATIC or any(isinstance(x, NamedActor) for x in obstacles or ())


def as_json(obstacle: Shape | NamedActor) -> dict[str, Any]:
    """For ``json.dumps``. A shape reads back from this."""
    kind = {"shape": type(obstacle).__name__} if isinstance(obstacle, Shape) else {}
    return {**kind, **vars(obstacle)}


def _per_env_fields(obstacles: Any) -> dict[str, PerEnv]:
    shapes = enumerate(obstacles if isinstance(obstacles, tuple) else ())
    return {
        f"obstacles[{index}].{name}": value
        for index, shape in shapes
        for name, value in (vars(shape) if isinstance(shape, Shape) else {}).items()
        if isinstance(value, PerEnv)
    }


def _read_obstacle(value: Any) -> Shape | NamedActor:
    if hasattr(value, "px_body_type"):
        return NamedActor(value.name)
    return value if isinstance(value, NamedActor) else _read_shape(value)


def _read_shape(value: Any) -> Shape:
    if isinstance(value, Mapping) and value.get("shape") in SHAPES:
        return SHAPES[value["shape"]](**{k: v for k, v in value.items() if k != "shape"})
    require(isinstance(value, Shape))
    shape: Shape = value
    return shape


def _read_tool_shape(value: Any) -> Shape:
    shape = _read_shape(value)
    if isinstance(shape, Plane) or _per_env_fields((shape,)):
        raise InputError(f"The setting tool_shapes must be {TOOL_SHAPES.wanted}, not {shape!r}.")
    return shape


class _Obstacles(Param):
    def per_envs_in(self, value: Any) -> dict[str, PerEnv]:
        return _per_env_fields(value)


OBSTACLES = _Obstacles(
    "obstacles",
    "What the robot's links keep clear of, in the base frame.",
    Use.IK,
    wanted="a list of Plane, Box, Sphere and Capsule. In ManiSkill it may also hold actors, or be "
    "'static'",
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
TOOL_SHAPES = Param(
    "tool_shapes",
    "What the hand holds, in the tip's frame. It keeps clear as the links do.",
    Use.IK,
    wanted="a list of constant Box, Sphere and Capsule, or one such list for each tip",
    reader=_read_tool_shapes,
)


def model_from_file(chain: Chain, settings: Settings) -> CollisionModel | None:
    """Without a simulator, the robot's geometry is in its chain's file."""
    if not settings.avoids_collisions:
        return None
    if needs_scene(settings[OBSTACLES.name]):
        raise InputError(
            "Only in ManiSkill can the setting obstacles hold actors or be 'static'. Here it must "
            "be a list of Plane, Box, Sphere and Capsule."
        )
    return _model_of(chain, id(chain._file), tools_of(chain, settings))


@lru_cache(maxsize=8)
def _model_of(chain: Chain, reading: int, tools: Tools) -> CollisionModel:
    """A chain that is read again may be equal, although its meshes have changed. ``reading`` tells
    those apart, and stays the same in a chain's copies."""
    return collision_model(chain, tools)


def tools_of(chain: Chain, settings: Settings) -> Tools:
    given, tips = settings[TOOL_SHAPES.name] or (), chain.tips
    if given and isinstance(given[0], Shape):
        given = (given,) * len(tips)
    if given and len(given) != len(tips):
        raise InputError(
            f"The setting tool_shapes has {len(given)} lists, but must have one for each of "
            f"{', '.join(tips)}."
        )
    return tuple(tuple(map(_hull, each)) for each in given)


def _hull(shape: Any) -> Hull:
    if type(shape) is not Box:
        *points, radius_m = vars(shape).values()
        return Hull(tuple(points), radius_m)
    position, half_size, quaternion = map(np.array, vars(shape).values())
    pose = pose_matrix(position, quaternion / np.linalg.norm(quaternion))
    corners = np.array(list(itertools.product((-1, 1), repeat=3))) * half_size
    return Hull(tuple(map(tuple, (corners @ pose[:3, :3].T + pose[:3, 3]).tolist())))


@dataclass(frozen=True)
class Clearance(Term):
    """Measures the targets, and leaves them as they are."""

    model: CollisionModel
    obstacles: tuple[Obstacle, ...]
    drives: Drives

    stage, rank = Stage.FILTER, 2
    outputs = (Field("clearance"),)

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        if (model := spec.collision_model) is None:
            return None
        # The way from a random start means nothing, so solve_ik only measures its answers.
        kind = Clearance if spec.use is Use.SOLVE_IK else Avoidance
        model = model._replace(pairs=_pairs_to_check(model, spec))
        return kind(spec.arm, model, _obstacles_of(spec)[0], Drives(*spec["drives"] or ()))

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        valid = Range("", 0.0, _MOST_SELF_MARGIN_M if self.model.pairs else 1e3, True, True)
        margin = replace(MARGIN, uses=Use.NONE, valid=valid)
        return {**_obstacles_of(spec)[1], margin: spec[MARGIN.name]}

    def diagnostics(self, row: Row, move: JointMove) -> Values:
        if (robot := self._robot(row.xp)) is None:
            return {"clearance": row.xp.constant(math.inf)}
        q = row.xp.concat([move.target, move.q_locked])
        return {"clearance": robot.clearance(q, in_base(row.xp, self.obstacles, row.values))}

    def _robot(self, xp: Arrays) -> Robot | None:
        """None if nothing can collide."""
        pairs = pairs_of(self.model, self.arm.joints, tuple(x.kind for x in self.obstacles))
        return Robot(xp, self.model, pairs, self.arm.joints, self.drives) if pairs.tables else None


# The probe makes one correction and its check. More would amplify rounding.
_CHECKS = Numeric("collision_iterations", example=2, valid=None)


class Avoidance(Clearance):
    """Also keeps the way to the targets clear."""

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {**super().values(spec), _CHECKS: ITERATIONS}

    def filter(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        xp, q, robot = row.xp, move.measured, self._robot(row.xp)
        if robot is None:
            return move
        assert move.box is not None
        # Staying must always be allowed, even inside a limit's margin.
        lower, upper = xp.minimum(move.box.lower, q), xp.maximum(move.box.upper, q)
        if problem.inverse_max_change is not None:
            most = 1.0 / xp.maximum(problem.inverse_max_change, xp.eps)
            lower, upper = xp.maximum(lower, q - most), xp.minimum(upper, q + most)
        positions = robot.bodies.positions(xp.concat([q, move.q_locked]))
        start = Start(positions, in_base(xp, self.obstacles, row.values), row[MARGIN])
        target, is_blocked = avoid(
            *(xp, robot, row.models, problem, Bounds(lower, upper), start),
            (q, move.q_locked, move.target),
            row[_CHECKS],
        )
        return move._replace(target=target, is_blocked=is_blocked)


def _obstacles_of(spec: Spec) -> tuple[tuple[Obstacle, ...], dict[Numeric, Any]]:
    """What is compiled of them, and their numbers. Those on one actor share its pose."""
    given = (x for x in spec[OBSTACLES.name] or () if isinstance(x, Shape))
    compiled, values, shared = [], {}, dict[PerEnv, str]()
    for index, obstacle in enumerate((*given, *(spec["actor_obstacles"] or ()))):
        shape, *poses = obstacle if isinstance(obstacle, Attached) else (obstacle,)
        fields = []
        for own, value in (*vars(shape).items(), *zip(Attached._fields[1:], poses)):
            name = f"obstacles[{index}].{own}"
            first = name if own in vars(shape) else shared.setdefault(value, name)
            if first == name:
                values[replace(FIELDS.get(own) or FIELDS[own.partition("_")[2]], name=name)] = value
            fields.append((own, first))
        compiled.append(Obstacle(type(shape).__name__, tuple(fields)))
    return tuple(compiled), values


def _pairs_to_check(model: CollisionModel, spec: Spec) -> Any:
    margin = spec[MARGIN.name]
    if not spec[SELF_COLLISION.name]:
        return ()
    if isinstance(margin, PerEnv):
        margin = _MOST_SELF_MARGIN_M
    elif margin > _MOST_SELF_MARGIN_M:
        raise InputError(
            f"With self_collision, the setting collision_margin must be at most "
            f"{_MOST_SELF_MARGIN_M} m, not {margin}. Make the obstacles larger instead."
        )
    # In whole centimetres, so that most changes of the margin compile nothing.
    within_m = np.ceil(100 * margin - 1e-9) / 100 + _UNSEEN_M
    return tuple(pair for pair in model.pairs if pair.least_m < within_m)
