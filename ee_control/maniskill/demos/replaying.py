"""Make the environment of ManiSkill's ``replay_trajectory``, with what a file cannot tell it."""

from __future__ import annotations

from functools import partial
from typing import Any

import gymnasium
import sapien

from ee_control.errors import InputError
from ee_control.maniskill.headless import allow_missing_vulkan

_WITHOUT_CAMERAS = (None, "none", "state", "state_dict")


def make_env(*args: Any, **kwargs: Any) -> Any:
    """As ``gymnasium.make``. The tool has no option for the renderer, and takes the file's."""
    if kwargs.get("render_backend") == "none":  # As a machine without a driver records.
        has_no_driver = allow_missing_vulkan()
        if kwargs.get("obs_mode") not in _WITHOUT_CAMERAS:
            if has_no_driver:
                raise InputError(
                    f"The cameras of obs_mode {kwargs['obs_mode']!r} need a Vulkan driver, and "
                    "this machine has none. Mesa's lavapipe is one that needs no GPU."
                )
            kwargs["render_backend"] = "gpu"  # Without one, ManiSkill falls back on the CPU.
    env: Any = gymnasium.make(*args, **kwargs)
    if type(task := env.unwrapped).__name__ == "PlugChargerEnv":
        task.set_state_dict = partial(_set_state_and_goal, task.set_state_dict, task)
    return env


def _set_state_and_goal(stock: Any, task: Any, *args: Any, **kwargs: Any) -> None:
    """PlugCharger works out its goal only at a reset, and would judge by another scene's socket."""
    stock(*args, **kwargs)
    task.goal_pose = task.receptacle.pose * sapien.Pose(q=[0.0, 0.0, 0.0, 1.0])
