"""Keep the goal that a delta mode holds by default from changing what works with stock.

Stock has no such goal. So it is not in flat states or recordings, whose layout programs rely on,
and it does not pull back an arm whose joints someone has placed. With ``hold=True`` it does both.
"""

from __future__ import annotations

import weakref
from contextlib import AbstractContextManager
from typing import Any

from ee_control.control.settings import Settings
from ee_control.control.terms.base import Arm
from ee_control.maniskill.control.resetting import flagged, is_flagged

_ARMS, _LEFT_OUT = "_ee_control_holding", "without the default hold"


def is_on(settings: Settings, arm: Arm, is_usual: bool = True) -> bool:
    """Not by default in an arm that other joints carry: it would undo their motion."""
    return is_usual and not arm.is_carried if settings.hold is None else settings.hold


def watch(arm: Any) -> None:
    vars(arm.articulation).setdefault(_ARMS, weakref.WeakSet()).add(arm)


def letting_go(_: Any, qpos: property) -> property:
    """Replaces ``Articulation.qpos``, which ``set_qpos`` and ``set_state`` assign to."""

    def place(robot: Any, positions: Any) -> None:
        qpos.__set__(robot, positions)
        for arm in vars(robot).get(_ARMS, ()):
            if arm._holds_by_default():
                arm._let_go(robot.scene._reset_mask)

    return qpos.setter(place)


def left_out(env: Any) -> AbstractContextManager[None]:
    """Of the states that the block gets from a ``BaseEnv``."""
    return flagged(env, _LEFT_OUT)


def is_left_out(scene: Any) -> bool:
    return is_flagged(scene, _LEFT_OUT)


def get_flat_state(stock: Any, env: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``BaseEnv.get_state``."""
    with left_out(env):
        return stock(env, *args, **kwargs)
