"""Hold the whole robot still in a row whose action is not finite.

The arm does that by itself. But a diverged policy emits NaN for the gripper too, and stock's
joint controllers would pass it on to the physics.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from torch import Tensor

from ee_control.maniskill.controllers import EEPosController


def hold_bad_rows(combined: Any, action: Tensor) -> Tensor:
    """``action`` of a ``CombinedController``, with each bad row changed to "stay as you are"."""
    parts = combined.controllers.values()
    good = action.isfinite().all(dim=1, keepdim=True)
    # With many environments, looking first would make the host wait for the GPU.
    if len(action) == 1 and action.device.type == "cpu" and good.all():
        return action
    return torch.where(good, action, torch.cat([_holding(part, action) for part in parts], dim=1))


def _holding(controller: Any, like: Tensor) -> Tensor:
    """The ``(num_envs, width)`` action that keeps one controller's targets."""
    shape = (len(like), *controller.single_action_space.shape)
    if isinstance(controller, EEPosController):
        return like.new_full(shape, math.nan)  # So that the arm holds, and reports the row.
    action = like.new_zeros(shape)
    if isinstance(controller, PDJointPosController) and not controller.config.use_delta:
        # The last target rather than the position, or a gripper would let go.
        targets = controller.qpos if controller._target_qpos is None else controller._target_qpos
        # A mimic controller has fewer actions than joints; before b21, only the first.
        targets = targets[:, getattr(controller, "control_joint_indices", slice(shape[1]))]
        action[:, : targets.shape[1]] = targets
    if getattr(controller, "_normalize_action", False):
        low, high = controller.action_space_low, controller.action_space_high
        action = ((2 * action - high - low) / (high - low)).nan_to_num(0.0, 0.0, 0.0)
    return action
