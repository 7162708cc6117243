"""A scripted policy for the Panda in PickCube, in ``pd_ee_delta_pose`` actions."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ee_control.maniskill.control import rotation_field

STEPS = 50
_DESCEND_AT, _CLOSE_AT, _LIFT_AT = 12, 22, 26
_HOVER_M = 0.05
_M_PER_UNIT = 0.1


def pick_action(env: Any, step: int) -> Tensor:
    """The ``(num_envs, 7)`` action for this step: hover, descend, close, carry to the goal."""
    hand, cube = env.agent.tcp.pose, env.cube.pose
    action = torch.zeros(env.num_envs, 7, device=env.device)
    action[:, 6] = 1.0 if step < _CLOSE_AT else -1.0
    if step >= _LIFT_AT:
        move = env.goal_site.pose.p - cube.p
    else:
        move = cube.p - hand.p
        if step < _DESCEND_AT:
            move[:, 2] += _HOVER_M
        # A cube looks the same every quarter turn, so take the nearest face.
        quarter = math.pi / 2
        turn = (_yaw(cube.q) - _yaw(hand.q) + quarter / 2) % quarter - quarter / 2
        action[:, 5] = turn / rotation_field.value_in(env.agent.controller.configs["arm"])
    action[:, :3] = move / _M_PER_UNIT
    return action.clamp(-1.0, 1.0)


def _yaw(quaternion: Tensor) -> Tensor:
    """The heading of a frame's x axis, in radians."""
    w, x, y, z = quaternion.unbind(-1)
    return torch.atan2(2 * (x * y + w * z), 1 - 2 * (y * y + z * z))
