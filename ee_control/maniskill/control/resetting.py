"""Reset or restore controllers in some environments, and leave the others exactly as they are."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ee_control.maniskill import release

IN_RESET = "in a reset"
"""The flag of an environment whose task, and not its user, is at work."""
RESETTING = "_ee_control_resetting"
"""A scene's attribute for the ``env_idx`` of the partial reset that is under way."""


@contextmanager
def flagged(env: Any, name: str) -> Iterator[None]:
    """Sets a flag of a ``BaseEnv`` for the block. Its scenes see it, also if it reconfigures."""
    flags = vars(release.sim_config(env)).setdefault("_ee_control_flags", [])
    flags.append(name)
    try:
        yield
    finally:
        flags.remove(name)


def is_flagged(scene: Any, name: str) -> bool:
    return name in vars(release.sim_config(scene)).get("_ee_control_flags", ())


def mask_of(scene: Any, env_idx: Any) -> Tensor:
    """``(num_envs,)``. None means the environments that ManiSkill's setters write to now."""
    mask: Tensor = scene._reset_mask
    if env_idx is not None:
        mask = torch.zeros_like(mask)
        mask[env_idx] = True
    return mask


@contextmanager
def resetting(scene: Any, parts: Iterable[Any], env_idx: Any = None) -> Iterator[None]:
    """Stock has widened its mask to all environments by the time that it resets controllers.

    ``env_idx`` is by default that of the reset under way.
    """
    # It resets these in place. They may have been handed out, or be inference tensors.
    for part in parts:
        for name in ("_start_qpos", "_target_qpos"):
            if isinstance(getattr(part, name, None), Tensor):
                setattr(part, name, getattr(part, name).clone())
    before = scene._reset_mask
    scene._reset_mask = mask_of(
        scene, getattr(scene, RESETTING, None) if env_idx is None else env_idx
    )
    try:
        yield
    finally:
        scene._reset_mask = before
