"""Keep an arm's state between steps, and reset it in some environments but not in the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Callable

import torch
from torch import Tensor

from ee_control.backends.base import Outputs
from ee_control.maniskill import release
from ee_control.maniskill.arm import graphs

IN_RESET = "in a reset"
"""The flag of an environment whose task, and not its user, is at work."""
RESETTING = "_ee_control_resetting"
"""A scene's attribute for the ``env_idx`` of the partial reset that is under way."""
WITHOUT_UNRECORDED = "without unrecorded states"
"""The flag of an environment whose state is being flattened or recorded."""


class StateStore:
    """The last step's outputs by name, and whatever has been assigned in their place since.

    A step leaves its state in new tensors, as stock's does, so that what it has handed out stays
    as it was. Each is made only when it is read, as making all would take longer than the step.
    Once a CUDA graph has captured a step, they are copied to fixed addresses instead.
    """

    def __init__(self) -> None:
        self.outputs: Outputs | None = None
        self.assigned: dict[str, Any] = {}
        self.fixed: dict[str, Tensor] = {}

    def get(self, name: str, make: Callable[[Outputs], Any] | None = None) -> Any:
        """None before the first step. ``make`` is for what is not an output itself."""
        if name in self.assigned or self.outputs is None:
            return self.assigned.get(name)
        value = self.outputs.get(name) if make is None else make(self.outputs)
        if not self.fixed:  # A replay changes the outputs unseen.
            self.assigned[name] = value
        return value

    def rows(self, name: str) -> Tensor | None:
        """``(num_envs, width)``, also for a goal that is kept as a ManiSkill pose."""
        value: Tensor | None = getattr(found := self.get(name), "raw_pose", found)
        return value if value is None or value.ndim < 3 else value.flatten(1)

    def set(self, name: str, value: Any) -> None:
        fixed = self.fixed.get(name)
        self.assigned[name] = value if fixed is None else graphs.written(fixed, value)

    def advance(self, outputs: Outputs) -> None:
        self.outputs, self.assigned = outputs, {}
        for name in self.fixed:
            self.set(name, outputs.get(name))

    def fix_addresses(self, names: Iterable[str]) -> None:
        for name in names:
            rows = self.rows(name)
            graphs.refuse_unless_ready(rows is not None)
            if rows is not None and name not in self.fixed:
                self.assigned[name] = self.fixed[name] = graphs.writable(rows)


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


def without_unrecorded(env: Any) -> AbstractContextManager[None]:
    """For the states that the block gets from a ``BaseEnv``."""
    return flagged(env, WITHOUT_UNRECORDED)
