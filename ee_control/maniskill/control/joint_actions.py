"""The actions under which stock's joint controllers hold still, or set given targets."""

from __future__ import annotations

import math
from typing import Any

import torch
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from torch import Tensor

from ee_control.maniskill.control.controllers import EEPosController


def hold_bad_rows(combined: Any, action: Tensor) -> Tensor:
    """``action`` of a ``CombinedController``, with each bad row changed to "stay as you are".

    The arm does that by itself. But a diverged policy emits NaN for the gripper too, and stock's
    joint controllers would pass it on to the physics.
    """
    good = action.isfinite().all(dim=1, keepdim=True)
    # With many environments, looking first would make the host wait for the GPU.
    if len(action) == 1 and action.device.type == "cpu" and good.all():
        return action
    holding = [
        action[:, slice(*combined.action_mapping[name])]
        if _steps_as_stock(part)
        else action_to_hold(part, action)
        for name, part in combined.controllers.items()
    ]
    return torch.where(good, action, torch.cat(holding, dim=1))


def _steps_as_stock(part: Any) -> bool:
    """Such an arm would not hold for a NaN, so it must not get one that it was not sent."""
    return isinstance(part, EEPosController) and part._current_route().name == "stock"


def action_to_hold(part: Any, like: Tensor) -> Tensor:
    """The ``(num_envs, width)`` action that keeps one controller's targets."""
    shape = (len(like), *part.single_action_space.shape)
    if isinstance(part, EEPosController):
        return like.new_full(shape, math.nan)  # So that the arm holds, and reports the row.
    action = like.new_zeros(shape)
    if isinstance(part, PDJointPosController) and not part.config.use_delta:
        # The last target rather than the position, or a gripper would let go.
        targets = _driven(part, part.qpos if part._target_qpos is None else part._target_qpos)
        action[:, : targets.shape[1]] = targets
    return _normalized(part, action)


def action_to_set(part: Any, targets: Tensor) -> Tensor:
    """The action, within its range, for a joint position controller's ``(..., K)`` targets."""
    if part.config.use_delta:
        targets = targets - (part._target_qpos if part.config.use_target else part.qpos)
    driven = _driven(part, targets)
    # A mode that also takes velocities gets zeros for them.
    rest = part.single_action_space.shape[0] - driven.shape[-1]
    action = _normalized(part, torch.nn.functional.pad(driven, (0, rest)))
    return action.clamp(-1.0, 1.0) if part._normalize_action else action


def _driven(part: Any, per_joint: Tensor) -> Tensor:
    """A mimic controller has fewer actions than joints; before b21, only the first."""
    first = slice(part.single_action_space.shape[0])
    return per_joint[..., getattr(part, "control_joint_indices", first)]


def _normalized(part: Any, action: Tensor) -> Tensor:
    """Zero for a joint whose range is empty."""
    if not getattr(part, "_normalize_action", False):
        return action
    low, high = part.action_space_low, part.action_space_high
    scaled: Tensor = (2 * action - high - low) / (high - low)
    return scaled.nan_to_num(0.0, 0.0, 0.0)
