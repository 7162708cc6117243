"""Find an environment's one arm. In a joint mode it is one that drives nothing."""

from __future__ import annotations

import copy
from typing import Any

from mani_skill.agents.controllers import (
    PDEEPosController,
    PDEEPoseControllerConfig,
    PDJointPosController,
)

from ee_control.errors import InputError
from ee_control.maniskill.arm.adapter import ArmAdapter, ArmController, arms_in, parts_of

_IDLE_ARM, _DRIVER = "_ee_control_idle_arm", "_ee_control_driver"


def arm_of(env: Any) -> Any:
    """The controller of an environment's one arm, which has ``configure`` and ``attach``.

    In a joint position mode, ManiSkill's own controller drives the joints. This one then only
    holds the settings and attachments for ``move_to_pose``, and ``env.step`` heeds neither. It
    starts with what the module's ``configure`` has set by the first call. Look it up again after a
    change of mode or a reconfiguration.
    """
    arms, agent = arms_in(env, ArmAdapter), getattr(getattr(env, "unwrapped", None), "agent", None)
    if len(arms) > 1 or hasattr(agent, "agents_dict"):
        raise InputError(
            "This needs one robot with one arm controller, but the environment has several. Take "
            "each from agent.controller.controllers, and move it with action_to_follow."
        )
    if arms:
        return arms[0].part
    if agent is None:
        raise InputError(f"env must be a ManiSkill environment, not {type(env).__name__}.")
    parts = parts_of(agent.controller).values()
    return next((vars(x)[_IDLE_ARM] for x in parts if _IDLE_ARM in vars(x)), None) or _idle(agent)


def driver_of(arm: Any) -> Any:
    """The controller whose actions move the arm's joints: itself, or a joint mode's."""
    return vars(arm).get(_DRIVER, arm)


def _idle(agent: Any) -> Any:
    configs = _pose_configs(agent)
    if len(configs) != 1:
        raise InputError(
            f"The arm's hand is that of its mode 'pd_ee_delta_pose', in which {agent.uid!r} has "
            f"{len(configs)} arms on ee_control. Turn the plugin on, or call add_ee_modes."
        )
    config = copy.copy(configs[0])
    drivers = [
        part
        for part in parts_of(agent.controller).values()
        if isinstance(part, PDJointPosController)
        and not isinstance(part, PDEEPosController)
        and set(config.joint_names) <= set(part.config.joint_names)
    ]
    if not drivers:
        modes = [x for x in agent.supported_control_modes if x.startswith("pd_") and "_pos" in x]
        raise InputError(
            "The environment must be in a position mode, and made with the plugin on, but is in "
            f"{agent.control_mode!r}. This robot has {', '.join(map(repr, modes))}."
        )
    driver, reset = drivers[0], drivers[0].reset
    arm = config.controller_cls(config, agent.robot, driver._control_freq, scene=agent.scene)

    def reset_both() -> None:
        reset()
        arm.reset()  # Which ends its attachments.

    vars(driver).update({_IDLE_ARM: arm, "reset": reset_both})
    vars(arm)[_DRIVER] = driver
    return arm


def _pose_configs(agent: Any) -> list[Any]:
    mode = agent._controller_configs.get("pd_ee_delta_pose")
    return [
        x
        for x in (mode.values() if isinstance(mode, dict) else [mode])
        if isinstance(x, PDEEPoseControllerConfig) and issubclass(x.controller_cls, ArmController)
    ]
