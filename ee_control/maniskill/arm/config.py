"""What a stock controller's config says about its actions."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from mani_skill.agents.controllers import (
    PDEEPoseController,
)
from torch import Tensor

from ee_control.backends.runtime import outside_transforms
from ee_control.control.modes import POSE_FRAMES, POSITION_FRAMES, Mode
from ee_control.control.solver.stock import SOLVER_TYPES
from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill.arm import rotation_field
from ee_control.maniskill.simulator.buffers import (
    DTYPE,
    is_readable,
)
from ee_control.program.per_env import PerEnv

_UNBOUNDED = {
    "pos_lower": -math.inf,
    "pos_upper": math.inf,
    "rot_lower": -math.inf,
    "rot_upper": math.inf,
}


def takes_quaternion(config: Any) -> bool:
    """Whether an action is a position and a wxyz quaternion.

    ``floating_panda_gripper`` asks for that with an attribute that stock never reads. A quaternion
    cannot be scaled as a delta is, so only a plain absolute pose gets one.
    """
    is_plain_pose = hasattr(config, "rot_lower") and not (
        config.use_delta or config.normalize_action
    )
    return is_plain_pose and getattr(config, "rotation_convention", None) == "quaternion"


def with_infinite_bounds(config: Any) -> Any:
    """A copy with no bound where the config has None, which stock would turn into NaN."""
    config = copy.copy(config)
    for name in (name for name in _UNBOUNDED if getattr(config, name, 0) is None):
        if not config.normalize_action:
            setattr(config, name, _UNBOUNDED[name])
        elif name.startswith("pos"):
            raise InputError(
                f"The controller's {name} is None, so an action cannot be scaled to it. Give it in "
                "metres, or set normalize_action=False."
            )
    return config


def action_space_of_arm(stocks: Any, quaternion: bool, tips: int) -> Any:
    """From stock's ``Box``, which is for one tip and Euler angles."""
    low, high = stocks.low, stocks.high
    if quaternion:
        ones = np.ones(4, stocks.dtype)
        low, high = np.hstack([low[:3], -ones]), np.hstack([high[:3], ones])
    return type(stocks)(np.tile(low, tips), np.tile(high, tips), dtype=stocks.dtype)


def as_field_value(
    value: Any, num_envs: int, width: int, device: torch.device
) -> tuple[float, ...] | PerEnv | None:
    """``width`` numbers for all environments, or a ``PerEnv``; None if it can be neither.

    A float32 tensor on ``device`` is read in place where a copy would take time, or wait for a GPU.
    """
    if isinstance(value, Tensor):
        is_on_host = value.device.type == "cpu"
        has_rows = value.ndim == 2 and len(value) > 1
        if is_readable(value, value.shape, device) and (has_rows or not is_on_host):
            return _per_env(value, num_envs) if _broadcasts(value.shape, num_envs, width) else None
        if not is_on_host:
            return None
        value = value.tolist()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        return None
    if array.dtype.kind not in "biuf" or not _broadcasts(array.shape, num_envs, width):
        return None
    if array.ndim < 2 or len(array) == 1:
        return tuple(np.broadcast_to(array.astype(float), (1, width))[0].tolist())
    with outside_transforms():
        return _per_env(torch.tensor(array.tolist(), dtype=DTYPE, device=device), num_envs)


def replace_stock_values(config: Any, values: Mapping[str, Any]) -> None:
    """Set ``alpha`` and ``rotation_scale``. One that an earlier call set and this lacks returns."""
    before = vars(config).setdefault("_ee_control_replaced", {})
    vars(config).update(before)
    fields = {}
    if "alpha" in values:
        solver = getattr(config, "delta_solver_config", {})
        fields["delta_solver_config"] = {**solver, "alpha": values["alpha"]}
    if "rotation_scale" in values:
        fields[rotation_field.in_use()] = values["rotation_scale"]
    config._ee_control_replaced = {name: getattr(config, name, {}) for name in fields}
    vars(config).update(fields)


def _broadcasts(shape: tuple[int, ...], num_envs: int, width: int) -> bool:
    return len(shape) <= 2 and all(n in (1, m) for n, m in zip(shape[::-1], (width, num_envs)))


def _per_env(value: Tensor, num_envs: int) -> PerEnv:
    return PerEnv(value.detach().expand(num_envs, value.shape[-1] if value.ndim else 1))


_SOLVER_BEFORE_B22 = {"type": "pseudo_inverse"}


def frame_of(config: Any) -> str:
    """The config's frame, with the two ManiSkill 2 names that bundled robots still use renamed.

    Stock constructs those modes, and fails at their first step.
    """
    if config.frame == "ee_align" or (config.frame == "base" and not config.use_delta):
        return (POSE_FRAMES if hasattr(config, "rot_lower") else POSITION_FRAMES)[0]
    return str(config.frame)


class LiveFields(NamedTuple):
    """The config fields that stock reads at every step, so that users may change them any time."""

    mode: Mode
    rotation_scale: Any
    """What ``as_field_value`` makes of ``rot_lower``, or of ``rot_upper`` if stock uses that."""
    solver_type: str
    alpha: Any

    @classmethod
    def of(cls, part: Any, takes_quaternion: bool, device: torch.device) -> LiveFields:
        config, rows, rotates = (
            part.config,
            part.scene.num_envs,
            isinstance(part, PDEEPoseController),
        )
        mode = Mode(
            frame_of(config),
            rotates,
            bool(config.use_delta),
            bool(config.use_target),
            bool(part._normalize_action),
            takes_quaternion=takes_quaternion,
        )
        solver = getattr(config, "delta_solver_config", _SOLVER_BEFORE_B22)
        return cls(
            mode,
            as_field_value(rotation_field.value_in(config), rows, 3, device) if rotates else None,
            solver.get("type", SOLVER_TYPES[0]),
            as_field_value(solver.get("alpha", 1.0), rows, len(part.joints), device),
        )

    @property
    def scales_steps(self) -> bool:
        return isinstance(self.alpha, PerEnv) or set(self.alpha) != {1}

    def check_solver(self, config: Any) -> None:
        if self.solver_type not in SOLVER_TYPES:
            raise InputError(
                unknown_choice("delta_solver_config type", self.solver_type, SOLVER_TYPES)
            )
        if self.alpha is None or (
            isinstance(self.alpha, tuple) and not all(0 <= x < math.inf for x in self.alpha)
        ):
            raise InputError(
                "delta_solver_config alpha must be a number from 0 up, or such numbers in a shape "
                "that broadcasts to (num_envs, joints), and float32 if they are on a GPU; "
                f"not {config.delta_solver_config['alpha']!r}."
            )
