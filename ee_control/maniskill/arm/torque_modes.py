"""Give the torque modes to every agent that has ``pd_ee_delta_pose``, whoever defined it."""

from __future__ import annotations

import copy
from dataclasses import fields
from typing import Any

from mani_skill.agents.controllers import PDEEPoseControllerConfig

from ee_control.control.modes import MODES
from ee_control.errors import InputError
from ee_control.maniskill.arm.adapter import arms_of
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.arm.torque import TorqueArm, TorqueControllerConfig
from ee_control.maniskill.patches.patch import argument
from ee_control.maniskill.simulator import drives

LAW_OF_MODE = {name: mode.preset.name for name, mode in MODES.items() if mode.preset}
_SOURCE = "pd_ee_delta_pose"
_ADDED = "_ee_control_torque_modes"
_AS_DELTAS = {
    "use_delta": True,
    "use_target": False,
    "normalize_action": True,
    "interpolate": False,
}


def init_agent(stock: Any, agent: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``BaseAgent.__init__``, to build the robot as for the mode that these derive from."""
    scene, mode = argument(args, kwargs, 0, "scene"), argument(args, kwargs, 2, "control_mode")
    like = _SOURCE if isinstance(mode, str) and mode in LAW_OF_MODE else mode
    return drives.init_agent(lambda *_: stock(agent, *args, **kwargs), agent, scene, None, like)


def set_control_mode(stock: Any, agent: Any, *args: Any, **kwargs: Any) -> Any:
    """As ``stock``, which sets a controller's drives only when it builds that controller."""
    added = _add_modes(agent)
    mode = argument(args, kwargs, 0, "control_mode") or agent._default_control_mode
    before = getattr(agent, "_control_mode", None)
    if mode == before or mode not in agent.supported_control_modes:
        return stock(agent, *args, **kwargs)
    for arm in arms_of(agent.controllers.get(mode), TorqueArm).values():
        arm.current()  # Raises for a setting that it cannot honour.
    leaving = arms_of(agent.controllers.get(before), TorqueArm).values()
    for arm in leaving:
        arm.leave_mode()
    try:
        if mode in added and mode not in agent.controllers:
            stock(_WithConfigs(agent, {mode: _configs(agent, mode)}), mode)
        result = stock(agent, *args, **kwargs)
    except BaseException:
        for arm in leaving:
            arm.enter_mode()
        if leaving:
            agent._control_mode = before
        raise
    for arm in arms_of(agent.controller, TorqueArm).values():
        arm.enter_mode()
    return result


def _add_modes(agent: Any) -> list[str]:
    """Those that are ours. An agent may have a mode of its own under such a name."""
    if _ADDED not in vars(agent):
        own = agent.supported_control_modes
        vars(agent)[_ADDED] = [mode for mode in LAW_OF_MODE if _SOURCE in own and mode not in own]
        agent.supported_control_modes = [*own, *vars(agent)[_ADDED]]
    added: list[str] = vars(agent)[_ADDED]
    return added


class _WithConfigs:
    """An agent as stock is to see it while it builds a controller. The agent's own configs are a
    property of its class, which subclasses read and edit."""

    def __init__(self, agent: Any, configs: dict[str, Any]) -> None:
        self._agent, self._controller_configs = agent, configs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._agent, name)


def _configs(agent: Any, mode: str) -> dict[str, Any]:
    source = agent._controller_configs[_SOURCE]
    parts = dict(source) if isinstance(source, dict) else {"arm": source}
    arms = [name for name, part in parts.items() if isinstance(part, PDEEPoseControllerConfig)]
    if not arms:
        raise InputError(
            f"The mode {mode!r} takes its arm from the PDEEPoseControllerConfig in {_SOURCE!r}, "
            f"and that of {type(agent).__name__} has none."
        )
    metres, radians = MODES[mode].metres, MODES[mode].radians
    for name in arms:
        own = {x.name: getattr(parts[name], x.name) for x in fields(PDEEPoseControllerConfig)}
        own.update(_AS_DELTAS, pos_lower=-metres, pos_upper=metres)
        own.update(rot_lower=-radians, rot_upper=radians)
        parts[name] = TorqueControllerConfig(**own, law=LAW_OF_MODE[mode])
    return {name: copy.copy(part) for name, part in parts.items()}


def refuse_real_robot(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``Sim2RealEnv._step_action``, which would send the arm's stale drive targets."""
    if arms_of(env.base_sim_env.agent.controller, TorqueArm):
        raise InputError(
            "Sim2RealEnv sends position targets, and a torque mode has none. Use a pd_ee_* mode, "
            "or send the torques of an ImpedanceController yourself."
        )
    if any(x.substeps for x in arms_of(env.base_sim_env.agent.controller, PositionArm).values()):
        raise InputError(
            "Sim2RealEnv sends one target in each step, so it cannot honour max_joint_acceleration "
            "or max_joint_jerk. Give arm.export() to a SetPointStream instead."
        )
    return stock(env, *args, **kwargs)
