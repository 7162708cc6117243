"""Notice a program that has the plugin on, but makes no control mode that the plugin changes."""

from __future__ import annotations

import ctypes
import functools
import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from mani_skill.envs.sapien_env import BaseEnv

# By then a program has made its environments, and a training run should not go on for hours.
_PATIENCE_STEPS = 200
_UNUSED = (
    "ee-control: This program has made no environment in an end-effector control mode, so "
    "ee_control's controller is not in use. Choose one such as pd_ee_delta_pose; ManiSkill's "
    "baselines take --control-mode pd_ee_delta_pose."
)


def inherited_by_workers() -> dict[str, Any]:
    """What multiprocessing pickles into each worker that it spawns, ahead of the worker's task."""
    config: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return config


def note_use() -> None:
    if (is_used := inherited_by_workers().get(__name__)) is not None:
        is_used.value = True


@contextmanager
def saying_if_unused() -> Iterator[None]:
    """Once, on standard error: after the block's first steps, or else if it ends without error."""
    is_settled = inherited_by_workers()[__name__] = multiprocessing.RawValue(ctypes.c_bool)
    stock_step, steps = BaseEnv.step, 0

    def settle() -> None:
        if not is_settled.value:
            print(_UNUSED, file=sys.stderr, flush=True)
        is_settled.value = True

    @functools.wraps(stock_step)
    def step(*args: Any, **kwargs: Any) -> Any:
        nonlocal steps
        if (steps := steps + 1) == _PATIENCE_STEPS:
            settle()
        return stock_step(*args, **kwargs)

    try:
        with mock.patch.object(BaseEnv, "step", step):
            yield
    except SystemExit as ending:
        if not ending.code:
            settle()
        raise
    else:
        settle()
    finally:
        del inherited_by_workers()[__name__]
