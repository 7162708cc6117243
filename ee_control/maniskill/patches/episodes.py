"""Keep a controller's state through an environment's resets, saves and restores.

None of these patches changes anything for a robot whose arm is not ours.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ee_control.errors import InputError
from ee_control.maniskill.arm import graphs, torque_modes
from ee_control.maniskill.arm.adapter import (
    ArmAdapter,
    adapter_of,
    arms_of,
    beside_our_arms,
)
from ee_control.maniskill.arm.state import (
    IN_RESET,
    RESETTING,
    flagged,
    mask_of,
    resetting,
    without_unrecorded,
)
from ee_control.maniskill.patches.patch import argument

_AFTER_RESET = "_ee_control_after_reset"


def _parts(env: Any) -> Iterator[tuple[list[str], Any]]:
    """Each part whose state we keep, after its keys in a state dict."""
    for *names, part in beside_our_arms(env):
        yield ["controller", *(name for name in names if name is not None)], part


def reset(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    scene, options = getattr(env, "scene", None), argument(args, kwargs, 1, "options")
    if "env_idx" in (options or {}) and scene is not None:
        setattr(scene, RESETTING, options["env_idx"])
    if "reset_to_env_states" in (options or {}):
        # Any other restore during a reset is the task's own, and holds the last episode's goal.
        setattr(env, _AFTER_RESET, [])
    try:
        with flagged(env, IN_RESET):
            return stock(env, *args, **kwargs)
    finally:
        getattr(scene, "__dict__", {}).pop(RESETTING, None)
        for part in vars(env).pop(_AFTER_RESET, ()):
            part.restored_in_reset = None


def reset_subcontrollers(stock: Any, controller: Any, *args: Any, **kwargs: Any) -> Any:
    if not arms_of(controller, ArmAdapter):
        return stock(controller, *args, **kwargs)
    parts = controller.controllers.values()
    # The arm sees to this itself, since it can also be a robot's only controller.
    others = (part for part in parts if not adapter_of(part))
    restored = [(x, x.get_state()) for x in others if vars(x).get("restored_in_reset") is not None]
    with resetting(controller.scene, parts):
        result = stock(controller, *args, **kwargs)
    for part, kept in restored:
        mask, now = part.restored_in_reset, part.get_state()
        part.set_state({k: _merged(k, x, mask, kept[k][mask]) for k, x in now.items()})
    return result


def _state_of(part: Any) -> dict[str, Any]:
    return graphs.copied(arm.saved_state() if (arm := adapter_of(part)) else part.get_state())


def get_state_dict(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock saves only what is observed, and before b22 nothing of the controller."""
    state = stock(env, *args, **kwargs)
    for path, part in _parts(env):
        if own := _state_of(part):
            functools.reduce(lambda node, key: node.setdefault(key, {}), path, state).update(own)
    return state


def get_flat_state(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    with without_unrecorded(env):
        return stock(env, *args, **kwargs)


def get_agent_state(stock: Any, agent: Any, *args: Any, **kwargs: Any) -> Any:
    state = stock(agent, *args, **kwargs)
    for name, arm in arms_of(agent.controller, ArmAdapter).items():
        if own := _state_of(arm.part):
            state["controller"].update(own if name is None else {name: own})
    return state


def set_control_mode(stock: Any, agent: Any, *args: Any, **kwargs: Any) -> Any:
    """Another mode may have moved the hand since this one latched its goal."""
    before = getattr(agent, "_control_mode", None)
    result = torque_modes.set_control_mode(stock, agent, *args, **kwargs)
    if agent._control_mode != before:
        for arm in arms_of(agent.controller, ArmAdapter).values():
            arm.forget()
    return result


def set_state_dict(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    result = stock(env, *args, **kwargs)
    state, env_idx = argument(args, kwargs, 0, "state"), argument(args, kwargs, 1, "env_idx")
    _restore(env, state, env_idx)
    return result


def _restore(env: Any, state: Any, env_idx: Any) -> None:
    for path, part in _parts(env):
        saved = functools.reduce(lambda node, key: node.get(key, {}), path, state)
        current, mask = _state_of(part), mask_of(env.scene, env_idx)
        if arm := adapter_of(part):
            saved = arm.completed(saved, mask)
        if current and all(key in saved and isinstance(x, Tensor) for key, x in current.items()):
            merged = {k: _merged(k, x, mask, saved[k]) for k, x in current.items()}
            with resetting(env.scene, (), mask):
                part.set_state(merged)
            if _AFTER_RESET in vars(env):
                # The controller's reset, which follows, must not undo it.
                (arm or part).restored_in_reset = mask
                vars(env)[_AFTER_RESET].append(arm or part)
        elif current and arm and part.articulation.name in state.get("articulations", ()):
            # The state is from another mode or release. The old goal would yank the arm back.
            arm.restart(arm.states, mask)


def _merged(name: str, current: Tensor, mask: Tensor, saved: Any) -> Tensor:
    rows, merged = torch.atleast_2d(torch.as_tensor(saved).to(current)).detach(), current.clone()
    try:
        merged[mask] = rows
    except RuntimeError:
        raise InputError(
            f"The controller's saved {name} has shape {tuple(rows.shape)}, but must have shape "
            f"{tuple(current[mask].shape)}."
        ) from None
    return merged


def set_state(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    """The flat vector holds the controller's state too, where stock stops reading."""
    result = stock(env, *args, **kwargs)
    state, env_idx = argument(args, kwargs, 0, "state"), argument(args, kwargs, 1, "env_idx")
    with without_unrecorded(env):
        like = env.get_state_dict() if any(_state_of(x) for _, x in _parts(env)) else None
    if like is not None:
        unflattened, width = _unflattened(like, state, 0)
        if width == state.shape[1]:
            _restore(env, {"controller": unflattened["controller"]}, env_idx)
    return result


def _unflattened(like: Any, flat: Any, start: int) -> tuple[Any, int]:
    """The columns of ``flat`` from ``start``, nested as ``like`` is, and where they end."""
    if not isinstance(like, Mapping):
        end = start + torch.atleast_1d(torch.as_tensor(like))[0].numel()
        return flat[:, start:end], end
    nested = {}
    for key, value in like.items():
        nested[key], start = _unflattened(value, flat, start)
    return nested, start
