"""Every attribute of ManiSkill that the plugin replaces, and how to put them back."""

from __future__ import annotations

import functools
from typing import Any

from mani_skill.agents.controllers import PDEEPosControllerConfig, PDEEPoseControllerConfig
from mani_skill.agents.controllers.base_controller import CombinedController

from ee_control.maniskill.controllers import EEPosController, EEPoseController
from ee_control.maniskill.holding import hold_bad_rows

_replaced: list[tuple[type, str, Any]] = []


def register() -> None:
    """Make controllers built from now on use ee_control. Importing the plugin calls this."""
    if _replaced:
        return
    stock_set_action = CombinedController.set_action

    @functools.wraps(stock_set_action)
    def set_action(self: Any, action: Any) -> Any:
        return stock_set_action(self, hold_bad_rows(self, action))

    for owner, name, ours in (
        (PDEEPosControllerConfig, "controller_cls", EEPosController),
        (PDEEPoseControllerConfig, "controller_cls", EEPoseController),
        (CombinedController, "set_action", set_action),
    ):
        _replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, ours)


def unregister() -> None:
    """Make controllers built from now on stock's again. Reconfiguring builds new ones."""
    while _replaced:
        setattr(*_replaced.pop())
