"""``rot_lower`` and ``alpha``, which stock multiplies by a ``(num_envs, width)`` tensor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.runtime import outside_transforms
from ee_control.maniskill.control import rotation_field
from ee_control.maniskill.simulator.buffers import DTYPE, is_readable
from ee_control.program.per_env import PerEnv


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


def replace(config: Any, values: Mapping[str, Any]) -> None:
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
