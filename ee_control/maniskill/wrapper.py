"""A gymnasium wrapper that reports how well each action could be carried out."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
from mani_skill.envs.sapien_env import BaseEnv

from ee_control.errors import InputError
from ee_control.maniskill.arm.adapter import (
    ArmAdapter,
    arms_in,
    named_arms_in,
)

_KEY = "ee_control"


class DiagnosticsWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Adds each arm's diagnostics to a step's ``info``, without synchronising.

    ``info["ee_control"]["arm"]["position_error"]`` is ``(num_envs,)``, on the simulation's device.
    "arm" is the arm's name in the control mode. With several robots, the robot's name comes first.

    A reset with ``env_idx`` repeats the last step's entry, since ``ManiSkillVectorEnv`` returns
    that reset's ``info`` in place of the step's. Other resets have no entry.

    The entry has the fields of ``Solution``, or in a torque mode that mode's own. After an
    automatic reset, ``info`` and ``info["final_info"]`` both describe the step just taken.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        task: Any = env.unwrapped if isinstance(env, gym.Env) else None
        if isinstance(env, gym.vector.VectorEnv) or not isinstance(task, BaseEnv):
            raise InputError(
                f"DiagnosticsWrapper takes a ManiSkill environment, not {type(env).__name__}. "
                "Wrap what gym.make returns, and put any vector environment around that."
            )
        if not arms_in(task, ArmAdapter):
            raise InputError(
                f"No arm uses ee_control in the mode {getattr(task.agent, 'control_mode', None)!r}."
                " Choose a pd_ee_* or torque mode, and make the environment with the plugin on."
            )
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self._task = task
        self._last: dict[str, Any] = {}

    def step(self, action: Any) -> Any:
        """The environment's step. Errors in ``info`` are in metres and radians."""
        *results, info = self.env.step(action)
        # Found anew, because reconfiguring or changing the mode replaces the controllers.
        self._last = _diagnostics(self._task)
        return (*results, self._added_to(info))

    def reset(self, **arguments: Any) -> Any:
        """The environment's reset."""
        obs, info = self.env.reset(**arguments)  # Early RecordEpisodes fail on options=None.
        if "env_idx" not in (arguments.get("options") or {}):
            self._last = {}
        return obs, self._added_to(info)

    def _added_to(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, _KEY: self._last} if self._last else info


def _diagnostics(task: Any) -> dict[str, Any]:
    """Plain dictionaries, which ManiSkill's wrappers know how to clone and convert."""
    found: dict[str, Any] = {}
    for robot, name, arm in named_arms_in(task):
        if (solution := arm.part.diagnostics) is not None:
            arms = found if robot is None else found.setdefault(robot, {})
            arms[name or "arm"] = dict(vars(solution))
    return found
