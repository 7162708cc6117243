"""What the scene gives a controller: each environment's own robot, and the obstacles in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ee_control.backends.runtime import outside_transforms
from ee_control.control.collision.shapes import SHAPES, Attached
from ee_control.control.problem import Arm
from ee_control.control.settings import Settings
from ee_control.control.terms.collisions import (
    STATIC,
    NamedActor,
    tools_of,
)
from ee_control.control.terms.geometry import LinkFrames
from ee_control.control.terms.joint_bounds import JointLimits, LimitMargin
from ee_control.errors import InputError, RobotError, unknown_choice
from ee_control.maniskill.simulator.articulation import Robots
from ee_control.maniskill.simulator.buffers import (
    DTYPE,
    BodyPoses,
    buffer_address,
    is_fixed_on_gpu,
)
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain, with_joints
from ee_control.robot.collision.model import CollisionModel, collision_model, large_other_joints

_FAR_BELOW = (0.0, 0.0, -1e3)
_STAND_INS = {
    **dict.fromkeys(("position", "start", "end"), _FAR_BELOW),
    "normal": (0, 0, 1),
    "quaternion": (1, 0, 0, 0),
    "half_size": (0, 0, 0),
    "radius": 0,
}
"""The fields of a shape in an environment that lacks it."""


def per_env(rows: Any, device: torch.device) -> PerEnv:
    with outside_transforms():
        return PerEnv(torch.tensor(np.asarray(rows).tolist(), dtype=DTYPE, device=device))


def differences_between(robots: Robots, arm: Arm, device: torch.device) -> dict[str, Any]:
    """The link dimensions and limits that are not the same in all environments, for a ``Spec``."""
    given, of_env = dict[str, Any](), list(robots.of_env)
    varying, frames = LinkFrames.of_robots(arm, robots.chains)
    if varying:
        given.update({"varying_frames": varying, LinkFrames.name: per_env(frames[of_env], device)})
    limits = np.array([(chain.lower, chain.upper) for chain in robots.chains])[..., : arm.joints]
    if (limits != limits[0]).any():
        given[JointLimits.name] = per_env(limits[of_env], device)
    return given


def check_margin(robots: Robots, arm: Arm, settings: Settings) -> None:
    """A constant margin must fit every robot's limits, not only the first's."""
    if (margin := settings[LimitMargin.param.name]) is not None:
        for chain in robots.chains[1:]:
            LimitMargin.param.fitted(arm._replace(chain=chain), margin)


def with_large_other_joints(robots: Robots, articulation: Any) -> Robots:
    """Its chain also reads the joints that carry other limbs, to know where those are."""
    from ee_control.maniskill.simulator.collision_shapes import description_of  # Needs the extra.

    chain, *others = robots.chains
    if others:
        raise RobotError(
            f"Robot {articulation.name!r} has other link dimensions or limits in environment "
            f"{robots.of_env.index(1)} than in environment 0, but one set of shapes must fit all. "
            "Give up that, or the settings obstacles and self_collision."
        )
    limits = dict(zip(chain.joint_names, zip(chain.lower, chain.upper)))
    limits.update(large_other_joints(chain, description_of(articulation, robots.mimics)))
    return robots._replace(chains=(with_joints(chain, limits),))


class Collisions:
    """Keeps what it has read of the scene, as a curriculum may change a setting at every step.

    Attributes:
        attached: The obstacles on actors.
    """

    def __init__(self, scene: Any, base_link: Any, device: torch.device) -> None:
        self._scene, self._base_link, self._device = scene, base_link, device
        self._poses, self._models = BodyPoses(scene, device), dict[Any, CollisionModel]()
        self.attached: list[Attached] = []
        self._attached_for: Any = None

    @property
    def scene_state(self) -> tuple[int, int | None]:
        """``attached`` is out of date when this changes."""
        return len(self._scene.actors), buffer_address(self._scene)

    def refresh(self) -> None:
        """Before each use of ``attached``."""
        self._poses.refresh()

    def read_actors(self, given: Any, is_built: bool) -> None:
        """Those that the setting ``obstacles`` names. A task builds them after the controller."""
        scene, device = self._scene, self._device
        names = given if given == STATIC else [x.actor for x in given if isinstance(x, NamedActor)]
        wanted = names and (names, self.scene_state, is_built)
        if wanted == self._attached_for:
            return
        found, attached = BodyPoses(scene, device), []
        if names and is_built:
            from ee_control.maniskill.simulator.collision_shapes import static_actors

            actors = static_actors(scene) if names == STATIC else actors_named(scene, names)
            attached = attached_shapes(actors, self._base_link, found, device)
        self._poses, self.attached, self._attached_for = found, attached, wanted

    def model(self, robot: Any, robots: Robots, chain: Chain, settings: Settings) -> CollisionModel:
        from ee_control.maniskill.simulator.collision_shapes import description_of

        key = chain, tools_of(chain, settings)
        if key not in self._models:
            self._models[key] = collision_model(*key, description_of(robot, robots.mimics))
        return self._models[key]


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
    return of_envs[0] if len(set(of_envs)) == 1 else per_env(of_envs, device)
