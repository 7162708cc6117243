"""Read an arm's rigid bodies from the robot as the simulator has it, in every environment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ee_control.errors import RobotError
from ee_control.maniskill.simulator import articulation
from ee_control.robot.bodies import ancestors
from ee_control.robot.chain import Chain, with_joints
from ee_control.robot.inertia import multibody
from ee_control.robot.inertia.multibody import Multibody, Skeleton
from ee_control.robot.tree import Floats, Inertial


class SimulatedBodies(NamedTuple):
    chain: Chain
    """Its joints are the arm's, then all others that move a body."""
    skeletons: tuple[Skeleton, ...]
    """Each one once. They differ only in their frames."""
    of_env: tuple[int, ...]
    """Each environment's place in ``skeletons``."""
    bodies: tuple[Multibody, ...]
    """Of each environment."""


def read_bodies(robot: Any, arm: Chain) -> SimulatedBodies:
    # The simulator knows where the fingers are, so they are read too and none is locked.
    riding = multibody.assemble(articulation.read_tree(robot), arm, {}).locked
    limits = dict(zip(arm.joint_names, zip(arm.lower, arm.upper)))
    chain = with_joints(arm, {**limits, **dict.fromkeys(riding, (-np.inf, np.inf))})
    found, of_env = articulation.for_each_robot(robot, lambda x: multibody.assemble(x, chain, {}))

    skeletons: dict[Skeleton, int] = {}
    places = [skeletons.setdefault(bodies.skeleton, len(skeletons)) for bodies in found]
    return SimulatedBodies(
        chain, tuple(skeletons), tuple(places[i] for i in of_env), tuple(found[i] for i in of_env)
    )


def hand_links(bodies: Multibody) -> tuple[str, ...]:
    """Those that are fixed to the tip, and all beyond them."""
    tree, tip = bodies.skeleton.bodies, bodies.skeleton.tip_body
    return tuple(name for name, (body, _) in bodies.links.items() if tip in ancestors(tree, body))


def read_inertias(robot: Any, bodies: Sequence[Multibody], envs: Sequence[int]) -> Floats:
    """``(len(envs), B, COLUMNS)``, as ``inertia_table`` gives them. ``bodies`` is of all."""
    table = np.empty((len(envs), len(bodies[0].joint_names), multibody.COLUMNS))
    alike: dict[int, list[int]] = {}
    for row, env in enumerate(envs):
        alike.setdefault(id(bodies[env]), []).append(row)
    for rows in alike.values():
        table[rows] = _inertias(robot, bodies[envs[rows[0]]], [envs[row] for row in rows])
    return table


def _inertias(robot: Any, bodies: Multibody, envs: Sequence[int]) -> Floats:
    def inertial_of(link: str) -> Inertial:
        copies = _copies(robot.links_map[link], envs)
        frames = [x.cmass_local_pose.to_transformation_matrix() for x in copies]
        tensors = np.array([x.inertia for x in copies])[:, None] * np.eye(3)
        return Inertial([x.mass for x in copies], np.array(frames), tensors)

    def armature_of(joint: str) -> Any:
        return [float(x.armature[0]) for x in _copies(robot.joints_map[joint], envs)]

    table = multibody.inertia_table(bodies, inertial_of, armature_of)
    weighs: dict[int, list[bool]] = {}
    for link, (body, _) in bodies.links.items():
        own = [not x.disable_gravity for x in _copies(robot.links_map[link], envs)]
        if weighs.setdefault(body, own) != own:
            raise RobotError(
                f"Robot {robot.name!r}: gravity is on for only some of the links that are fixed "
                f"to {link!r}. For a torque mode, give them all the same disable_gravity."
            )
        table[:, body, multibody.HAS_WEIGHT] = own
    return table


def _copies(part: Any, envs: Sequence[int]) -> list[Any]:
    return [part._objs[env] for env in envs]


def gravity_in_world(scene: Any) -> tuple[float, ...]:
    """m/s²"""
    return tuple(scene.sub_scenes[0].physx_system.config.gravity.tolist())
