"""Goals from an arm's own methods, for the route on which the kernel does not compute them."""

from __future__ import annotations

import copy
from typing import Any

import torch
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.maniskill import poses
from ee_control.maniskill.simulator.buffers import as_rows


def goal_of(arm: Any, action: Tensor, start: Tensor) -> Tensor:
    """The ``(num_envs, 7)`` goal in the base for an action from the ``(num_envs, 7)`` pose
    ``start``. It is NaN where the action is not finite."""
    is_good = action.isfinite().all(dim=1, keepdim=True)
    # A method may write into its arguments, or remember a NaN for good.
    scaled = arm._preprocess_action(torch.where(is_good, action, 0.0))
    goal = arm.compute_target_pose(Pose(raw_pose=start.clone()), scaled).raw_pose
    goal = as_rows("compute_target_pose's result", goal, (len(action), 7), action.device)
    return torch.where(is_good, goal, torch.nan)


def goals_of_any_rows(arm: Any, action: Tensor, start: Tensor) -> Tensor:
    """The same for any number of rows, on a copy of the arm. Stock's methods insist on one row for
    each environment, so they get the rows in such groups."""
    twin, size, rows = copy.copy(arm), arm.scene.num_envs, len(action)
    padded = torch.arange(rows + -rows % size, device=action.device).clamp(max=rows - 1)
    groups = padded.view(-1, size)
    return torch.cat([start[:0], *(goal_of(twin, action[i], start[i]) for i in groups)])[:rows]


def as_command(arm: Any, goal: Tensor, start: Tensor) -> Tensor:
    """The kernel's ``(rows, 7)`` input: the goal in an absolute mode, and else the move to it.

    A move leaves out the rounding of the simulator's link poses, and keeps a zero exact.
    """
    if not arm._command.relative:
        return goal
    translation, turn = poses.move_between(start, goal)
    same, opposite = ((q == start[:, 3:]).all(1, keepdim=True) for q in (goal[:, 3:], -goal[:, 3:]))
    return torch.cat([translation, turn[:, :1], turn[:, 1:].masked_fill(same | opposite, 0)], dim=1)
