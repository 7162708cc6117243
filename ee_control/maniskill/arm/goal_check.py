"""Check the kernel's reading of an action against the installed ManiSkill's own methods.

A later release or a fork may change a sign, a frame or a clip. Stock's code runs here on a
stand-in with made-up poses, so the simulation need not have started and nothing in it changes.
"""

from __future__ import annotations

import copy
from types import SimpleNamespace
from typing import Any, Callable

import numpy as np
import torch
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.torch_arrays import arrays_on
from ee_control.control.actions import Command, pose_target, scaled
from ee_control.control.modes import Mode
from ee_control.control.presets import MANISKILL_CPU
from ee_control.control.settings import Settings
from ee_control.maniskill.arm import rotation_field
from ee_control.maniskill.arm.overrides import stock_class
from ee_control.mechanics import kinematics

_XP = arrays_on(torch.device("cpu"), torch.float64)
_ROWS = 32
_TOLERANCE = 2e-5  # Metres, quaternion components, or shares of an action's range.


def method_that_differs(part: Any, mode: Mode) -> str | None:
    """The name of a stock method that does not do what the kernel does in its place."""
    check = _Check(part, mode)
    comparisons: dict[str, Callable[[], bool]] = {
        "set_action": check.set_action_only_joins_the_others,
        "_preprocess_action": check.scales_alike,
        "compute_target_pose": check.aims_alike,
    }
    for name, agrees in comparisons.items():
        try:
            if not agrees():
                return name
        except Exception:  # It needs something that the stand-in lacks, and so does the kernel.
            return name
    return None


class _Check:
    """Actions are float64, because TF32 would round the matrix products of stock's rotations."""

    def __init__(self, part: Any, mode: Mode) -> None:
        self._device, self._rng = part.device, np.random.default_rng(0)
        # Stock's methods get Euler angles in any case.
        self._mode = mode._replace(takes_quaternion=False)
        self._command = self._mode.command(Settings({"preset": MANISKILL_CPU.name}))
        self._hand, self._last_goal = self._poses(), self._poses()
        self._low = -0.05 - 0.1 * self._random(self._command.width).abs().float()
        self._high = 0.05 + 0.1 * self._random(self._command.width).abs().float()
        self._rotation_scale = -0.05 - 0.1 * self._random(3).abs().float()
        self._solution = self._random(_ROWS, len(part.joints)).float()
        self._driven: list[Tensor] = []
        self._stock = self._stand_in(part)

    def _random(self, *shape: int) -> Tensor:
        return torch.tensor(self._rng.uniform(-1, 1, shape), device=self._device)

    def _poses(self) -> Any:
        turns = torch.nn.functional.normalize(self._random(_ROWS, 4), dim=1)
        return Pose(raw_pose=torch.cat([self._random(_ROWS, 3), turns], dim=1).float())

    def _actions(self) -> Tensor:
        """From well inside the clip to well beyond it."""
        return 2 * self._random(_ROWS, 1) * self._random(_ROWS, self._command.width)

    def _stand_in(self, part: Any) -> Any:
        stock, qpos = stock_class(part), torch.zeros_like(self._solution)
        stand_in: Any = object.__new__(
            type(stock.__name__, (stock,), {"ee_pose_at_base": self._hand, "qpos": qpos})
        )
        config = copy.copy(part.config)
        config.frame, config.interpolate = self._mode.frame, False
        if self._mode.rotates:
            setattr(config, rotation_field.in_use(), self._rotation_scale)

        def compute_ik(*_: Any, **__: Any) -> Tensor:
            return self._solution

        vars(stand_in).update(
            vars(part),
            config=config,
            scene=SimpleNamespace(num_envs=_ROWS, gpu_sim_enabled=False, device=self._device),
            articulation=SimpleNamespace(get_qpos=lambda: qpos, device=self._device),
            action_space=SimpleNamespace(shape=(_ROWS, self._command.width)),
            action_space_low=self._low,
            action_space_high=self._high,
            kinematics=SimpleNamespace(compute_ik=compute_ik),
            compute_ik=compute_ik,
            set_drive_targets=self._driven.append,
            _target_pose=self._last_goal,
        )
        return stand_in

    def set_action_only_joins_the_others(self) -> bool:
        stock, action = self._stock, self._actions()
        start = self._last_goal if self._mode.use_target else self._hand
        goal = stock.compute_target_pose(start, stock._preprocess_action(action.clone()))
        stock.set_action(action)
        (targets,) = self._driven
        return _is_same_pose(stock._target_pose.raw_pose, goal.raw_pose) and _is_close(
            targets, self._solution
        )

    def scales_alike(self) -> bool:
        action = self._actions()
        ours = _scaled(self._command, self._rotation_scale[None], action, [self._low, self._high])
        size = ours.abs().amax(dim=0).clamp(min=1e-9)
        return _is_close(self._stock._preprocess_action(action).cpu() / size, ours / size)

    def aims_alike(self) -> bool:
        action = 0.5 * self._actions()
        theirs = self._stock.compute_target_pose(self._hand, action)
        return _is_same_pose(theirs.raw_pose, _goal(self._command, action, self._hand.raw_pose))


def is_kernels_goal(
    part: Any, command: Command, action: Tensor, rotation_scale: Tensor, start: Tensor, goal: Tensor
) -> bool:
    """Whether the kernel would aim each row's finite ``action`` from ``start`` at ``goal``."""
    bounds = [part.action_space_low, part.action_space_high] if command.normalized else []
    ours = _goal(command, _scaled(command, rotation_scale, action, bounds), start)
    is_good = action.isfinite().all(dim=1).cpu()
    return _is_same_pose(goal.cpu()[is_good], ours[is_good])


def _scaled(command: Command, rotation_scale: Tensor, rows: Tensor, bounds: list[Tensor]) -> Tensor:
    columns = [_as_columns(x) for x in (rotation_scale, rows, *(bound[None] for bound in bounds))]
    moves: Tensor = scaled(_XP, command, *columns).T
    return moves


def _goal(command: Command, scaled_action: Tensor, start: Tensor) -> Tensor:
    pose = kinematics.Pose(*_as_columns(start).split([3, 4]))
    return _XP.concat(pose_target(_XP, command, _as_columns(scaled_action), pose, pose).goal).T


def _as_columns(rows: Tensor) -> Tensor:
    """As the mathematics takes a batch."""
    return rows.detach().cpu().double().T


def _is_close(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a.cpu().double(), b.cpu().double(), rtol=0, atol=_TOLERANCE)


def _is_same_pose(a: Tensor, b: Tensor) -> bool:
    a, b = a.cpu(), b.cpu()
    sign = (a[:, 3:] * b[:, 3:]).sum(dim=1, keepdim=True).sign()
    return _is_close(a, torch.cat([b[:, :3], sign * b[:, 3:]], dim=1))
