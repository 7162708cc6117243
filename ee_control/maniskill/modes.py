"""Give an agent the five end-effector modes, derived from its joint-position mode."""

from __future__ import annotations

import copy
import inspect
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mani_skill import format_path
from mani_skill.agents.base_agent import BaseAgent
from mani_skill.agents.controllers import (
    PDEEPosControllerConfig,
    PDEEPoseControllerConfig,
    PDJointPosControllerConfig,
)

from ee_control.errors import EEControlError, InputError, unknown_choice
from ee_control.maniskill.simulator.articulation import read_tree

_CONFIGS = "_controller_configs"
_DRIVE_FIELDS = ("stiffness", "damping", "force_limit", "friction", "drive_mode")


def add_ee_modes(
    agent_cls: type,
    ee_link: str | Sequence[str],
    *,
    arm_joints: Sequence[str] | None = None,
    joint_mode: str = "pd_joint_pos",
    max_translation: float = 0.1,
    max_rotation: float = 0.1,
) -> None:
    """Give an agent class those of the five end-effector modes that it lacks.

    Names are checked when the agent is built, since its modes can depend on the loaded robot.

    The arm's action comes first. Joints that shared its config get one action each, from -1 to 1 if
    all have limits, under the name ``"gripper"``, or ``"rest_of_arm"`` if they were in ``"arm"``.
    Subclasses inherit the modes unless they override ``_controller_configs``. ``unregister()``
    leaves them, on stock's controller. In these modes none of the agent's continuous joints wraps.

    Args:
        agent_cls: A subclass of ManiSkill's ``BaseAgent``.
        ee_link: The link to control, or a list of links to control together.
        arm_joints: The joints that move. By default those above ``ee_link`` that
            ``joint_mode`` controls by position; if it has a part "arm", only that part's.
        joint_mode: The mode that gives the gains, and the controllers of all other joints.
        max_translation, max_rotation: Metres and radians for a delta action of 1.
    """
    if not (isinstance(agent_cls, type) and issubclass(agent_cls, BaseAgent)):
        raise InputError(f"agent_cls must be a subclass of BaseAgent, not {agent_cls!r}.")
    if not (isinstance(ee_link, str) or _are_names(ee_link)):
        raise InputError(f"ee_link must be a name or a list of distinct names, not {ee_link!r}.")
    if not isinstance(joint_mode, str):
        raise InputError(f"joint_mode must be a name, not {joint_mode!r}.")
    for name, size in (("max_translation", max_translation), ("max_rotation", max_rotation)):
        if not (isinstance(size, numbers.Real) and 0 < float(size) < math.inf):
            raise InputError(f"{name} must be a positive number, not {size!r}.")
    if arm_joints is not None and not _are_names(arm_joints):
        raise InputError(f"arm_joints must be a list of distinct joint names, not {arm_joints!r}.")
    arm = _Arm(ee_link, tuple(arm_joints or ()), joint_mode, max_translation, max_rotation)
    setattr(agent_cls, _CONFIGS, _WithModes(agent_cls, arm, bundled=False))


def _are_names(given: Any) -> bool:
    is_list = isinstance(given, (list, tuple)) and all(isinstance(name, str) for name in given)
    return is_list and 0 < len(set(given)) == len(given)


def with_bundled_modes(ee_link: str, agent_cls: type, _: Any) -> property:
    """Patches the ``_controller_configs`` of an arm that ManiSkill ships without the modes."""
    own = inspect.getattr_static(agent_cls, _CONFIGS)
    return (
        own if isinstance(own, _WithModes) else _WithModes(agent_cls, _Arm(ee_link), bundled=True)
    )


@dataclass(frozen=True)
class _Arm:
    ee_link: str | Sequence[str]
    joints: tuple[str, ...] = ()
    joint_mode: str = "pd_joint_pos"
    max_translation: float = 0.1
    max_rotation: float = 0.1


class _WithModes(property):
    """Stands in for a class's ``_controller_configs``."""

    def __init__(self, cls: type, arm: _Arm, bundled: bool) -> None:
        super().__init__(self._configs)
        self.original = inspect.getattr_static(cls, _CONFIGS)
        self.arm, self.bundled = arm, bundled

    def _configs(self, agent: Any) -> Any:
        original = self.original
        own = original if isinstance(original, dict) else original.__get__(agent, type(agent))
        # A subclass that edits the result of super() expects only the modes that it knows.
        if inspect.getattr_static(type(agent), _CONFIGS) is not self:
            return own
        try:
            added = _modes(agent, own, self.arm)
        except EEControlError as problem:
            if self.bundled:
                return own  # Such as a subclass with another URDF, whose joint modes must work.
            raise InputError(f"add_ee_modes({type(agent).__name__}): {problem}") from None
        # The first mode is the agent's default.
        return {**own, **{mode: parts for mode, parts in added.items() if mode not in own}}


def _modes(agent: Any, own: dict[str, Any], arm: _Arm) -> dict[str, dict[str, Any]]:
    if arm.joint_mode not in own:
        raise InputError(unknown_choice("joint_mode", arm.joint_mode, own))
    mode = own[arm.joint_mode]
    parts = mode if isinstance(mode, dict) else {"gripper": mode}
    # The exact type: joints that mimic others, or that take velocities too, cannot be split off.
    plain = {key: part for key, part in parts.items() if type(part) is PDJointPosControllerConfig}
    config_of = {name: part for part in plain.values() for name in part.joint_names}
    joints = _arm_joints(agent, arm, plain["arm"].joint_names if "arm" in plain else (), config_of)

    others = {}
    for key, part in parts.items():
        if key in plain and set(part.joint_names) & set(joints):
            part = _without(joints, part, agent.robot)
        if part is not None:
            others["rest_of_arm" if key == "arm" else key] = part

    common = {field: [_value(config_of[j], field, j) for j in joints] for field in _DRIVE_FIELDS}
    urdf_path = agent.urdf_path and format_path(str(agent.urdf_path))
    shared = dict(common, joint_names=joints, ee_link=arm.ee_link, urdf_path=urdf_path)
    step = dict(shared, pos_lower=-arm.max_translation, pos_upper=arm.max_translation)
    position = PDEEPosControllerConfig(**step)
    pose = PDEEPoseControllerConfig(**step, rot_lower=-arm.max_rotation, rot_upper=arm.max_rotation)
    bounds = {"pos_lower": -2.0, "pos_upper": 2.0, "rot_lower": -math.tau, "rot_upper": math.tau}
    arms = {
        "pd_ee_delta_pos": position,
        "pd_ee_delta_pose": pose,
        "pd_ee_target_delta_pos": replace(position, use_target=True),
        "pd_ee_target_delta_pose": replace(pose, use_target=True),
        "pd_ee_pose": replace(pose, **bounds, use_delta=False, normalize_action=False),
    }
    return {name: copy.deepcopy({"arm": config, **others}) for name, config in arms.items()}


def _arm_joints(
    agent: Any, arm: _Arm, called_arm: Sequence[str], by_position: dict[str, Any]
) -> list[str]:
    tree, links = (
        read_tree(agent.robot),
        [arm.ee_link] if isinstance(arm.ee_link, str) else arm.ee_link,
    )
    above = dict.fromkeys(edge.joint for link in links for edge in tree.path_from_root(link, "ee"))
    choices = [name for name in above if name in by_position]
    if not choices:
        raise InputError(
            f"No joint above {arm.ee_link!r} has a PDJointPosControllerConfig in the mode "
            f"{arm.joint_mode!r}. Choose another ee_link or joint_mode."
        )
    for name in arm.joints:
        if name not in choices:
            raise InputError(_why_not_in_arm(name, agent.robot, arm, name in above, choices))
    return list(arm.joints) or [name for name in choices if name in called_arm] or choices


def _why_not_in_arm(name: str, robot: Any, arm: _Arm, is_above: bool, choices: list[str]) -> str:
    if name not in {joint.name for joint in robot.joints}:
        return unknown_choice("arm joint", name, choices)
    if name not in {joint.name for joint in robot.active_joints}:
        reason = "is fixed"
    elif not is_above:
        reason = f"does not move {arm.ee_link!r}"
    else:
        reason = (
            f"is not position-controlled in the mode {arm.joint_mode!r}: "
            "it needs a plain PDJointPosControllerConfig there"
        )
    return f"The arm joint {name!r} {reason}. Valid choices: {', '.join(map(repr, choices))}."


def _without(arm_joints: list[str], config: Any, robot: Any) -> Any:
    """``config`` over its other joints, with actions in [-1, 1] as the Panda's gripper has."""
    names = [name for name in config.joint_names if name not in arm_joints]
    if not names:
        return None
    fields = {
        field: [_value(config, field, name) for name in names]
        for field in ("lower", "upper", *_DRIVE_FIELDS)
        if getattr(config, field) is not None
    }
    bounded = all(math.isfinite(robot.joints_map[name]._objs[0].limits[0, 1]) for name in names)
    normalize = bounded or config.normalize_action
    return replace(config, joint_names=names, normalize_action=normalize, **fields)


def _value(config: Any, field: str, joint: str) -> Any:
    """One joint's share of a field that is either one value or one for each joint."""
    values = np.broadcast_to(getattr(config, field), len(config.joint_names))
    return values[list(config.joint_names).index(joint)].item()
