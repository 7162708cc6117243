"""Keep a controller's state at fixed addresses once a CUDA graph has captured its step.

A graph replays addresses and runs no Python. So from the first capture on, assigning to such a
state copies into the tensor that it had then. Steps, resets and restored states thus all reach the
graph. An arm's ``StateStore`` does that by itself, and stock's controllers are patched to.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from mani_skill.agents.controllers import PDJointPosController
from mani_skill.agents.controllers.base_controller import BaseController
from torch import Tensor

from ee_control.errors import InputError

# Not on the controllers, whose shallow copies must not write into them.
_fixed: weakref.WeakKeyDictionary[Any, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_unless_ready(is_ready: bool) -> None:
    """Work that sets a step up would otherwise be put off until the replay, and repeated in it."""
    if not is_ready:
        raise InputError(
            "Call set_action once before capturing it in a CUDA graph, and once more after any "
            "change to the controller."
        )


def fix_addresses(part: Any, names: Iterable[str], kernel: Any = None) -> None:
    """Call it during a capture, before the step. ``kernel`` and what it reads are kept alive."""
    if getattr(part.config, "interpolate", False):
        raise InputError(
            "A CUDA graph cannot replay a controller with interpolate=True, which counts its "
            "substeps in Python. Turn that off, or call set_action without a graph."
        )
    values = {name: getattr(part, name) for name in names}
    refuse_unless_ready(all(value is not None for value in values.values()))
    fixed = _fixed.setdefault(part, {})
    for name in values.keys() - fixed:
        _patch_controllers()
        fixed[name] = writable(values[name])
        setattr(part, name, fixed[name])
    vars(part).setdefault("_ee_control_captured", []).append(kernel)


def warn_if_outdated(part: Any) -> None:
    """Call it when the part's kernel is replaced."""
    if part in _fixed:
        warnings.warn(
            "The controller has changed since a CUDA graph captured its set_action. That graph "
            "keeps the old settings: capture it again.",
            stacklevel=1,
        )


def writable(x: Tensor) -> Tensor:
    """The same memory. An inference tensor would refuse a reset outside inference mode."""
    with torch.inference_mode(False):
        return x.new_empty(0).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def written(fixed: Tensor, value: Any) -> Tensor:
    """``fixed``, with the numbers of a tensor or a pose, or with zeros for None."""
    rows = getattr(value, "raw_pose", value)
    if rows is None:
        return fixed.zero_()
    return fixed if rows is fixed else fixed.copy_(rows.detach().reshape(fixed.shape))


@functools.cache
def _patch_controllers() -> None:
    """Only now, so that programs without graphs pay nothing."""
    stock_setattr, stock_get_state = BaseController.__setattr__, PDJointPosController.get_state

    def assign(part: Any, name: str, value: Any) -> None:
        fixed = _fixed.get(part, {}).get(name)
        stock_setattr(part, name, value if fixed is None else written(fixed, value))

    @functools.wraps(stock_get_state)
    def get_state(part: Any) -> Any:
        return copied(stock_get_state(part))

    BaseController.__setattr__, PDJointPosController.get_state = assign, get_state


def copied(state: dict[str, Any]) -> dict[str, Any]:
    """A state to hand out, which no later replay can change."""
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in state.items()}
