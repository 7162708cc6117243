"""The setting ``tool_offset`` as ManiSkill poses, for the arm's ``ee_pose``."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from mani_skill.utils.structs import Pose

from ee_control.backends.torch_arrays import arrays_on
from ee_control.control.set_up import checked, plain_problem
from ee_control.control.terms.base import Arm
from ee_control.control.terms.tool_offset import ToolOffset
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.program.per_env import PerEnv


class Tools:
    def __init__(self, setting: Any, arm: Arm, num_envs: int, device: torch.device) -> None:
        self.setting, self._xp, self._constant = setting, arrays_on(device, DTYPE), []
        if setting is not None:
            self._term, value = ToolOffset.fitted(arm, setting)
            self._problem = plain_problem(self._xp, arm)
            if not isinstance(value, PerEnv):
                tools = self._xp.constant(np.array(value)).movedim(-1, 1)
                self._constant = [Pose(tool.expand(num_envs, 7)) for tool in tools]

    def in_tips(self) -> list[Any]:
        """Each tool in its tip's frame, as it is now; none without the setting. A row whose offset
        is bad has its tool at the tip, as in the kernel."""
        if not isinstance(self.setting, PerEnv):
            return self._constant
        given = self.setting.tensor.detach().movedim(0, -1)
        tools = checked(self._xp, self._term, given, self._problem)[0].movedim(-1, 1)
        turns = torch.nn.functional.normalize(tools[..., 3:], dim=-1)
        return [Pose(tool) for tool in torch.cat([tools[..., :3], turns], dim=-1)]


def retooled(poses: Any, old_tools: list[Any], new_tools: list[Any]) -> Any:
    """Where the new tools are, when the old ones are at ``poses``."""
    each = [Pose(rows) for rows in poses.raw_pose.reshape(len(poses.raw_pose), -1, 7).unbind(1)]
    if old_tools:
        each = [pose * tool.inv() for pose, tool in zip(each, old_tools)]
    return stacked([pose * tool for pose, tool in zip(each, new_tools)] or each)


def stacked(poses: list[Any]) -> Any:
    """One pose for T tips, whose ``raw_pose`` is ``(num_envs, T, 7)`` unless T is 1."""
    return poses[0] if len(poses) == 1 else Pose(torch.stack([x.raw_pose for x in poses], 1))
