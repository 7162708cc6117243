"""Read the chain that a controller moves from the robot as the simulator loaded it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Callable, NamedTuple, TypeVar

import numpy as np

from ee_control.errors import RobotError
from ee_control.maniskill.patches.patch import argument
from ee_control.robot.chain import Chain, cut_chain, with_joints
from ee_control.robot.tree import Edge, Floats, Joint, Mimic, Tree
from ee_control.robot.urdf import read_urdf

# Which joints the simulator ties together.
#
# ManiSkill builds a mimic joint as a stiff tendon, and an articulation cannot be asked for those.
# The URDF would mislead: the loader skips a mimic joint that is neither the child nor the sibling
# of its driver, swaps the roles of two siblings, and does not scale an offset. So tendons are noted
# as they are made.


# A tenth of the loader's. A softer tendon is a spring, which a drive can stretch.
_LEAST_STIFFNESS = 1e4


class _Tendon(NamedTuple):
    """The sum of the two joints' positions, each times its coefficient, is ``length``."""

    coefficients: dict[str, float]
    """By SAPIEN's name of the joint."""
    length: float


# SAPIEN's objects take no new attributes.
_tendons: weakref.WeakKeyDictionary[Any, list[_Tendon]] = weakref.WeakKeyDictionary()


def note_tendon(stock: Any, articulation: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``PhysxArticulation.create_fixed_tendon``."""
    result = stock(articulation, *args, **kwargs)
    names = ("link_chain", "coefficients", "", "rest_length", "offset", "stiffness")
    links, factors, _, rest_length, offset, stiffness = (
        argument(args, kwargs, index, name) for index, name in enumerate(names)
    )
    # The first link only anchors the tendon.
    coefficients = {link.joint.name: float(x) for link, x in zip(links[1:], factors[1:]) if x}
    if len(coefficients) == 2 and (stiffness or 0) >= _LEAST_STIFFNESS:
        length = float((rest_length or 0) - (offset or 0))
        _tendons.setdefault(articulation, []).append(_Tendon(coefficients, length))
    return result


def mimics_of(robot: Any, env: int, controlled: Sequence[str]) -> dict[str, Mimic]:
    """Each joint that tendons tie to a ``controlled`` one, as a function of the first such.

    A tendon pulls both ways, so it does not matter which joint the URDF calls the driver.
    """
    tendons = _tendons.get(robot._objs[env])
    if not tendons:
        return {}
    names = {joint._objs[env].name: joint.name for joint in robot.active_joints}
    ties: dict[str, list[tuple[str, float, float]]] = {}
    for coefficients, length in tendons:
        if coefficients.keys() <= names.keys():
            pair = list(coefficients.items())
            for (known, own), (other, its) in (pair, pair[::-1]):
                ties.setdefault(names[known], []).append((names[other], -own / its, length / its))

    found: dict[str, Mimic] = {}
    for driver in controlled:
        found.setdefault(driver, Mimic(driver, 1.0, 0.0))
        reached = [driver]
        for name in reached:
            first, scale, shift = found[name]
            for other, multiplier, offset in ties.get(name, ()):
                if other not in found:
                    found[other] = Mimic(first, multiplier * scale, multiplier * shift + offset)
                    reached.append(other)
    return {name: mimic for name, mimic in found.items() if mimic.driver != name}


# SAPIEN keeps joint frames in float32. Restoring exact zeros and ones lets the tracer fold them.
_SIMULATOR_ROUNDING = 5e-7
# PhysX keeps a joint's frames relative to the links' centres of mass, so moving one of those
# rounds the frames anew. Frames that agree this closely, in metres or as matrices, are the same.
_SAME_FRAME = 2e-6
_Result = TypeVar("_Result")


class Robots(NamedTuple):
    """The chains of all environments, which may differ in their link dimensions and limits."""

    chains: tuple[Chain, ...]
    """Each one once. The first is that of environment 0."""
    of_env: tuple[int, ...]
    """Each environment's place in ``chains``."""
    mimics: Mapping[str, Mimic]
    """The joints that move with a controlled one."""


def controlled_robots(
    articulation: Any, config: Any, tips: Sequence[str] | None = None, with_mimics: bool = True
) -> Robots:
    """The chains from the config's root link to ``tips``, by default its ``ee_link``.

    Their joints are ``config.joint_names`` in order, then the others that move the tip. Geometry
    is the simulator's; limits are the narrower of the simulator's and ``config.urdf_path``'s.
    Velocity limits are that file's. Without ``with_mimics``, all joints count as independent.
    """
    urdf = None if config.urdf_path is None else read_urdf(config.urdf_path)
    mimics = _common_mimics(articulation, config.joint_names) if with_mimics else {}

    def chain_of(tree: Tree) -> Chain:
        return _chain(tree_with_mimics(tree, mimics), articulation, config, tips, urdf, mimics)

    found, of_env = for_each_robot(articulation, chain_of)
    chains: dict[Chain, int] = {}
    places = [chains.setdefault(chain, len(chains)) for chain in found]
    return Robots(tuple(chains), tuple(places[index] for index in of_env), mimics)


def for_each_robot(
    articulation: Any, function: Callable[[Tree], _Result]
) -> tuple[list[_Result], list[int]]:
    """Its results, and each environment's place among them. Environments share one if they agree
    in all the joints that ``function`` reads."""
    used: dict[str, Any] = {}
    results, of_env = [function(read_tree(articulation, 0, used))], [0]
    copies = zip(*(joint._objs for joint in used.values()))
    known = {tuple(map(_fingerprint, next(copies))): 0}
    for env, joints in enumerate(copies, start=1):
        key = tuple(map(_fingerprint, joints))
        if key not in known:
            known[key] = len(results)
            results.append(function(read_tree(articulation, env)))
        of_env.append(known[key])
    return results, of_env


def _common_mimics(articulation: Any, controlled: Sequence[str]) -> dict[str, Mimic]:
    first = mimics_of(articulation, 0, controlled)
    for env in range(1, len(articulation._objs)):
        if (own := mimics_of(articulation, env, controlled)) != first:
            raise RobotError(
                f"Robot {articulation.name!r} has the mimic joints {own} in environment {env}, but "
                f"{first} in environment 0. Only link dimensions and limits may differ."
            )
    return first


def tree_with_mimics(tree: Tree, mimics: Mapping[str, Mimic]) -> Tree:
    def read_joint(name: str) -> Joint:
        return replace(tree.read_joint(name), mimic=mimics.get(name))

    return replace(tree, read_joint=read_joint)


def _chain(
    tree: Tree,
    articulation: Any,
    config: Any,
    tips: Sequence[str] | None,
    urdf: Tree | None,
    mimics: Mapping[str, Mimic],
) -> Chain:
    base = getattr(config, "root_link_name", None) or articulation.root.name
    # The default is 3.0.0b5's; later releases require the field.
    tip = tips or config.ee_link or articulation.joints_map[config.joint_names[-1]].child_link.name
    chain = cut_chain(tree, tip, base)
    if not set(config.joint_names) & set(chain.joint_names):
        raise tree.error(
            f"None of the controlled joints {list(config.joint_names)} moves {chain.tip!r} "
            f"relative to {base!r}. These do: {list(chain.joint_names)}."
        )
    names = dict.fromkeys((*config.joint_names, *chain.joint_names))
    joints = {name: tree.read_joint(name) for name in (*names, *mimics)}
    limits = {name: (joint.lower, joint.upper) for name, joint in joints.items()}
    speeds = dict.fromkeys(limits, math.inf)
    if urdf is not None:
        for name in (edge.joint for edge in urdf.edges if edge.joint in joints):
            if name in config.joint_names:
                scale = _scale(tree, urdf) if joints[name].kind == "prismatic" else 1.0
                limits[name] = _narrowed(limits[name], urdf, name, scale)
            with suppress(RobotError):  # The file need not be right about a joint that is held.
                speeds[name] = urdf.read_joint(name).max_velocity
    for name, mimic in mimics.items():
        limits[mimic.driver] = _within_mimics_limits(tree, limits, name, mimic)
        speeds[mimic.driver] = min(speeds[mimic.driver], speeds[name] / abs(mimic.multiplier))
    chain = with_joints(chain, {name: limits[name] for name in names})
    return replace(chain, max_velocity=tuple(speeds[name] for name in names))


def _within_mimics_limits(
    tree: Tree, limits: Mapping[str, tuple[float, float]], name: str, mimic: Mimic
) -> tuple[float, float]:
    """The limits of a mimic joint's driver, which stops where either of the two does."""
    ends = sorted((limit - mimic.offset) / mimic.multiplier for limit in limits[name])
    own = limits[mimic.driver]
    lower, upper = max(own[0], ends[0]), min(own[1], ends[1])
    if lower > upper:
        raise tree.error(
            f"Joint {name!r} is tied to {mimic.driver!r} with multiplier {mimic.multiplier} and "
            f"offset {mimic.offset}, but then its limits {limits[name]} rule out all of that "
            f"joint's {own}."
        )
    return lower, upper


def _scale(simulated: Tree, urdf: Tree) -> float:
    """The loader's ``scale``, which also stretches sliding joints. The robot keeps no record."""
    ratios = []
    for edge in set(simulated.edges) & set(urdf.edges):
        with suppress(RobotError):
            origins = [t.read_joint(edge.joint).child_in_parent[:3, 3] for t in (simulated, urdf)]
            loaded, stated = np.linalg.norm(origins, axis=1)
            if stated > 1e-3:
                ratios.append(loaded / stated)
    return round(float(np.median(ratios)), 5) if ratios else 1.0


def _narrowed(
    simulated: tuple[float, float], urdf: Tree, name: str, scale: float
) -> tuple[float, float]:
    stated = urdf.read_joint(name)
    # Rounded as the simulator's are, so that equal limits compare equal.
    lower = max(simulated[0], float(np.float32(scale * stated.lower)))
    upper = min(simulated[1], float(np.float32(scale * stated.upper)))
    if lower > upper:
        raise urdf.error(
            f"Joint {name!r} has limits {(stated.lower, stated.upper)}, which do not overlap "
            f"the simulated robot's {simulated}."
        )
    return lower, upper


def read_tree(articulation: Any, env: int = 0, used: dict[str, Any] | None = None) -> Tree:
    """One environment's robot. ``used`` collects ManiSkill's joints as they are read."""
    source = f"Robot {articulation.name!r}"
    joints = [joint for joint in articulation.joints if joint.parent_link is not None]
    edges = [Edge(j.name, j.parent_link.name, j.child_link.name) for j in joints]
    # Unnamed joints, as the fixed ones of an MJCF robot can be, go by their child link.
    names = [edge.joint for edge in edges]
    edges = [e if names.count(e.joint) == 1 else e._replace(joint=f"to {e.child}") for e in edges]
    by_name = {edge.joint: joint for edge, joint in zip(edges, joints)}
    known: dict[str, Joint] = {}

    def read_joint(name: str) -> Joint:
        if name not in known:
            if used is not None:
                used[name] = by_name[name]
            first, own = by_name[name]._objs[0], by_name[name]._objs[env]
            if _topology(own) != _topology(first):
                raise RobotError(
                    f"{source}: Joint {name!r} has another type or parent in environment {env} "
                    "than in environment 0. Only link dimensions and limits may differ."
                )
            known[name] = _joint(first if _has_same_frames(own, first) else own, own.limits)
        return known[name]

    return Tree(source, [link.name for link in articulation.links], edges, read_joint)


def _fingerprint(joint: Any) -> tuple[Any, ...]:
    frames = (joint.pose_in_parent, joint.pose_in_child)
    numbers = (joint.limits, *(frame.p for frame in frames), *(frame.q for frame in frames))
    return (*_topology(joint), *(array.tobytes() for array in numbers))


def _topology(joint: Any) -> tuple[str, int]:
    """A revolute joint is named differently once it has wide limits."""
    return joint.type.partition("_")[0].replace("continuous", "revolute"), joint.parent_link.index


def _has_same_frames(a: Any, b: Any) -> bool:
    frames = [[pose_matrix_of(x.pose_in_parent), pose_matrix_of(x.pose_in_child)] for x in (a, b)]
    return np.allclose(frames[0], frames[1], rtol=_SAME_FRAME, atol=_SAME_FRAME)


def _joint(joint: Any, limits: Any) -> Joint:
    """PhysX moves a joint along or about the x axis of a frame that both of its links carry."""
    joint_in_child = pose_matrix_of(joint.pose_in_child)
    child_in_parent = _snapped(pose_matrix_of(joint.pose_in_parent) @ np.linalg.inv(joint_in_child))
    if joint.type == "fixed":
        return Joint("fixed", child_in_parent)
    lower, upper = limits[0].tolist()
    return Joint(
        "prismatic" if joint.type == "prismatic" else "revolute",
        child_in_parent,
        tuple(_snapped(joint_in_child)[:3, 0].tolist()),
        lower,
        upper,
        pivot_in_child=tuple(_snapped(joint_in_child)[:3, 3].tolist()),
    )


def pose_matrix_of(pose: Any) -> Floats:
    return np.asarray(pose.to_transformation_matrix(), dtype=np.float64)


def _snapped(transform: Floats) -> Floats:
    """Also restores lengths of whole hundredths of a millimetre, as most files give them. A new
    centre of mass then leaves the chain as it is, and compiles no new kernel."""
    whole, lengths = np.round(transform), np.round(transform[:3, 3], 5)
    whole[:3, 3] = lengths
    return np.where(abs(transform - whole) < _SIMULATOR_ROUNDING, whole, transform)
