"""From the collision settings and a robot's geometry to the step's terms."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ee_control.control.collision import shapes
from ee_control.control.collision.avoidance import ITERATIONS
from ee_control.control.collision.fields import Iterations, ObstacleField
from ee_control.control.collision.obstacles import Obstacle
from ee_control.control.collision.settings import needs_scene
from ee_control.control.collision.shapes import Attached, Shape
from ee_control.control.collision.sweep import Drives
from ee_control.control.collision.terms import (
    EXACT_DRIVES,
    MOST_SELF_MARGIN_M,
    Avoidance,
    Clearance,
)
from ee_control.control.settings import Settings
from ee_control.control.terms.base import Arm, Term
from ee_control.errors import InputError
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.robot.collision.build import collision_model
from ee_control.robot.collision.model import CollisionModel, Hull
from ee_control.robot.tree import pose_matrix

Tools = tuple[tuple[Hull, ...], ...]
# A pair's least distance comes from samples, so the true one may be lower.
_UNSEEN_M = 0.02


def terms_from_file(
    arm: Arm, settings: Settings, kind: type[Clearance] = Avoidance
) -> list[tuple[Term, Any]]:
    """Without a simulator: the robot's geometry is in its chain's file."""
    if not settings.avoids_collisions:
        return []
    if needs_scene(settings.obstacles):
        raise InputError(
            "Only in ManiSkill can the setting obstacles hold actors or be 'static'. Here it must "
            "be a list of Plane, Box, Sphere and Capsule."
        )
    model = _model_of(arm.chain, id(arm.chain._file), tools_of(arm.chain, settings))
    given: Any = settings.obstacles or ()
    return collision_terms(arm, settings, model, given, kind)


@lru_cache(maxsize=8)
def _model_of(chain: Chain, reading: int, tools: Tools) -> CollisionModel:
    """A chain that is read again may be equal, although its meshes have changed. ``reading`` tells
    those apart, and stays the same in a chain's copies."""
    return collision_model(chain, tools)


def collision_terms(
    arm: Arm,
    settings: Settings,
    model: CollisionModel,
    obstacles: Sequence[Shape | Attached],
    kind: type[Clearance] = Avoidance,
    drives: Drives = EXACT_DRIVES,
) -> list[tuple[Term, Any]]:
    """Each with its value. They come after all others."""
    terms: list[tuple[Term, Any]] = []
    shared: dict[PerEnv, str] = {}
    compiled = []
    for index, obstacle in enumerate(obstacles):
        shape, *poses = obstacle if isinstance(obstacle, Attached) else (obstacle,)
        fields = []
        for own, value in (*vars(shape).items(), *zip(Attached._fields[1:], poses)):
            name = f"obstacles[{index}].{own}"
            first = name if own in vars(shape) else shared.setdefault(value, name)
            if first == name:
                of_field = shapes.KINDS.get(own) or shapes.KINDS[own.partition("_")[2]]
                terms.append((ObstacleField.of(arm, name, of_field, value), value))
            fields.append((own, first))
        compiled.append(Obstacle(type(shape).__name__, tuple(fields)))
    term, margin = kind.fitted(arm, settings.collision_margin)
    model = model._replace(pairs=_pairs_to_check(model, settings))
    term = replace(term, model=model, obstacles=tuple(compiled), drives=drives)
    return [*terms, (Iterations(arm), ITERATIONS), (term, margin)]


def _pairs_to_check(model: CollisionModel, settings: Settings) -> Any:
    margin = settings.collision_margin
    if not settings.self_collision:
        return ()
    if isinstance(margin, PerEnv):
        margin = MOST_SELF_MARGIN_M
    elif margin > MOST_SELF_MARGIN_M:
        raise InputError(
            f"With self_collision, the setting collision_margin must be at most "
            f"{MOST_SELF_MARGIN_M} m, not {margin}. Make the obstacles larger instead."
        )
    # In whole centimetres, so that most changes of the margin compile nothing.
    within_m = np.ceil(100 * margin - 1e-9) / 100 + _UNSEEN_M
    return tuple(pair for pair in model.pairs if pair.least_m < within_m)


def tools_of(chain: Chain, settings: Settings) -> Tools:
    given, tips = settings.tool_shapes or (), chain.tips
    if given and isinstance(given[0], Shape):
        given = (given,) * len(tips)
    if given and len(given) != len(tips):
        raise InputError(
            f"The setting tool_shapes has {len(given)} lists, but must have one for each of "
            f"{', '.join(tips)}."
        )
    return tuple(tuple(map(_hull, each)) for each in given)


def _hull(shape: Any) -> Hull:
    if type(shape) is not shapes.Box:
        *points, radius_m = vars(shape).values()
        return Hull(tuple(points), radius_m)
    position, half_size, quaternion = map(np.array, vars(shape).values())
    pose = pose_matrix(position, quaternion / np.linalg.norm(quaternion))
    corners = np.array(list(itertools.product((-1, 1), repeat=3))) * half_size
    return Hull(tuple(map(tuple, (corners @ pose[:3, :3].T + pose[:3, 3]).tolist())))
