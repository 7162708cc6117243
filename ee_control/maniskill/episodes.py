"""Keep a controller's state through an environment's resets, saves and restores."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
from mani_skill.agents.controllers.base_controller import DictController
from mani_skill.envs.sapien_env import BaseEnv

from ee_control.maniskill.controllers import EEPosController


def replacements() -> list[tuple[type, str, Any]]:
    """For ``hooks``. None of them changes anything for a robot whose arm is not ours."""
    wrappers: list[tuple[type, str, Callable[..., Any]]] = [
        (BaseEnv, "reset", _reset_env),
        (DictController, "reset", _reset_parts),
        (EEPosController, "reset", _reset_parts),
    ]
    return [(owner, name, _around(getattr(owner, name), ours)) for owner, name, ours in wrappers]


def _around(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return ours(stock, self, *args, **kwargs)

    return method


def parts_of(controller: Any) -> list[Any]:
    return list(getattr(controller, "controllers", {"": controller}).values())


def is_ours(controller: Any) -> bool:
    return any(isinstance(part, EEPosController) for part in parts_of(controller))


def _reset_env(stock: Any, env: Any, seed: Any = None, options: Any = None) -> Any:
    """Stock has forgotten which environments it resets by the time it resets the controllers."""
    if "env_idx" not in (options or {}):
        return stock(env, seed=seed, options=options)
    scene = env.scene
    scene._ee_control_resetting = options["env_idx"]
    try:
        return stock(env, seed=seed, options=options)
    finally:
        del scene._ee_control_resetting


def _reset_parts(stock: Any, controller: Any) -> Any:
    env_idx = getattr(controller.scene, "_ee_control_resetting", None)
    if not is_ours(controller):
        return stock(controller)
    # Stock resets these in place. They may have been handed out, or be inference tensors.
    for part in parts_of(controller):
        for name in ("_start_qpos", "_target_qpos"):
            if isinstance(getattr(part, name, None), torch.Tensor):
                setattr(part, name, getattr(part, name).clone())
    with only_in(controller.scene, env_idx):
        return stock(controller)


@contextmanager
def only_in(scene: Any, env_idx: Any) -> Iterator[None]:
    """Narrow the mask through which ManiSkill's controllers and setters write, unless None."""
    before = scene._reset_mask
    if env_idx is not None:
        scene._reset_mask = torch.zeros_like(before)
        scene._reset_mask[env_idx] = True
    try:
        yield
    finally:
        scene._reset_mask = before
