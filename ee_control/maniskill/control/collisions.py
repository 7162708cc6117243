"""The collision terms of an arm's step, from the robot and the actors in its scene."""

from __future__ import annotations

from typing import Any

from ee_control.control.collision.fitting import collision_terms, tools_of
from ee_control.control.collision.settings import STATIC, NamedActor, needs_scene
from ee_control.control.collision.shapes import Attached, Shape
from ee_control.control.collision.sweep import Drives
from ee_control.control.settings import Settings
from ee_control.control.terms.base import Term
from ee_control.errors import RobotError
from ee_control.maniskill.control.scene_obstacles import actors_named, attached_shapes
from ee_control.maniskill.simulator.articulation import Robots
from ee_control.maniskill.simulator.buffers import BodyPoses, buffer_address
from ee_control.robot.chain import with_joints
from ee_control.robot.collision.build import collision_model, large_other_joints
from ee_control.robot.collision.model import CollisionModel

# Chosen on the Panda with ManiSkill's gains, under random and held actions.
_DRIVES = Drives(
    margin_m_per_square_rad=0.08, most_added_margin_m=0.04, braking_m=0.04, most_retreat_m=0.01
)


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
    """Keeps what it has read of the scene, as a curriculum may change a setting at every step."""

    def __init__(self, arm: Any) -> None:
        self._arm, self._poses = arm, BodyPoses(arm.scene, arm._placement.device)
        self._models: dict[Any, CollisionModel] = {}
        self._attached: list[Attached] = []
        self._attached_for: Any = None

    @property
    def scene_state(self) -> tuple[int, int | None]:
        """Terms with actors are out of date when this changes."""
        return len(self._arm.scene.actors), buffer_address(self._arm.scene)

    def refresh(self) -> None:
        """Before each use of the terms."""
        self._poses.refresh()

    def terms(self, settings: Settings) -> list[tuple[Term, Any]]:
        arm, given = self._arm, settings.obstacles or ()
        self._read_actors(given)
        # A task builds its actors after the controller, and a kernel without them is of no use.
        is_early = needs_scene(given) and not (arm.scene.actors or arm._has_stepped)
        if is_early or not settings.avoids_collisions:
            return []
        obstacles: list[Any] = [*(x for x in given if isinstance(x, Shape)), *self._attached]
        model = self._model(settings)
        return collision_terms(arm._arm, settings, model, obstacles, drives=_DRIVES)

    def _read_actors(self, given: Any) -> None:
        arm, scene, device = self._arm, self._arm.scene, self._arm._placement.device
        names = given if given == STATIC else [x.actor for x in given if isinstance(x, NamedActor)]
        wanted = names and (names, self.scene_state, arm._has_stepped)
        if wanted == self._attached_for:
            return
        poses, attached = BodyPoses(scene, device), []
        if names and (scene.actors or arm._has_stepped):
            from ee_control.maniskill.simulator.collision_shapes import static_actors

            actors = static_actors(scene) if names == STATIC else actors_named(scene, names)
            attached = attached_shapes(actors, arm._base_link, poses, device)
        self._poses, self._attached, self._attached_for = poses, attached, wanted

    def _model(self, settings: Settings) -> CollisionModel:
        from ee_control.maniskill.simulator.collision_shapes import description_of

        arm = self._arm
        key = arm._chain, tools_of(arm._chain, settings)
        if key not in self._models:
            description = description_of(arm.articulation, arm._robots.mimics)
            self._models[key] = collision_model(*key, description)
        return self._models[key]
