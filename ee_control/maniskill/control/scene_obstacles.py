"""Turn a scene's actors into obstacles that every environment's row has alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ee_control.backends.runtime import outside_transforms
from ee_control.control.collision.shapes import SHAPES, Attached
from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill.simulator.buffers import DTYPE, BodyPoses, is_fixed_on_gpu
from ee_control.program.per_env import PerEnv

_FAR_BELOW = (0.0, 0.0, -1e3)
_STAND_INS = {
    **dict.fromkeys(("position", "start", "end"), _FAR_BELOW),
    "normal": (0, 0, 1),
    "quaternion": (1, 0, 0, 0),
    "half_size": (0, 0, 0),
    "radius": 0,
}
"""The fields of a shape in an environment that lacks it."""


def actors_named(scene: Any, names: Sequence[str]) -> list[Any]:
    known = {**getattr(scene, "actor_views", {}), **scene.actors}
    for name in names:
        if name not in known:
            raise InputError(f"The setting obstacles: {unknown_choice('actor', name, known)}")
    return [known[name] for name in names]


def attached_shapes(
    actors: Sequence[Any], base_link: Any, poses: BodyPoses, device: torch.device
) -> list[Attached]:
    """Environments may differ in their actors. Each one's first box is one obstacle, its second
    box the next, and so on, so the kernel has as many as the fullest environment."""
    from ee_control.maniskill.simulator.collision_shapes import shapes_of  # Needs the extra.

    envs = len(base_link._bodies)
    slots: dict[tuple[str, bool], list[list[tuple[Any, Any]]]] = {}
    for actor in actors:
        bodies = dict(zip(actor._scene_idxs.tolist(), actor._bodies))
        for env, shapes in enumerate(shapes_of(actor)):
            for shape in shapes:
                kind = type(shape).__name__, is_fixed_on_gpu(bodies[env])
                if kind not in slots:
                    slots[kind] = [[] for _ in range(envs)]
                slots[kind][env].append((shape, bodies[env]))

    found, base = [], poses.of(base_link._bodies)
    for (name, _), of_envs in slots.items():
        for place in range(max(map(len, of_envs))):
            each = [own[place] if place < len(own) else None for own in of_envs]
            example, any_body = next(filter(None, each))
            absent = [_STAND_INS[field] for field in example._fields], any_body
            shapes, own_bodies = zip(*(x or absent for x in each))
            merged = SHAPES[name](*(_field(values, device) for values in zip(*shapes)))
            found.append(Attached(merged, *poses.of(own_bodies), *base))
    return found


def _field(of_envs: Sequence[Any], device: torch.device) -> Any:
    if len(set(of_envs)) == 1:
        return of_envs[0]
    with outside_transforms():
        return PerEnv(torch.tensor(np.array(of_envs), dtype=DTYPE, device=device))
