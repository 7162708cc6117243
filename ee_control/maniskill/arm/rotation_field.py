"""Which config field the installed ManiSkill multiplies a rotation action by.

Its releases use ``rot_lower``, which is negative. Its pull request 1472 uses ``rot_upper``.
"""

from __future__ import annotations

import math
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from mani_skill.agents.controllers import PDEEPoseController

from ee_control.maniskill.arm.overrides import is_stock

# 3.0.1's defaults. Earlier releases leave the fields None, and then fail at the first step.
DEFAULTS = {"rot_lower": -math.tau, "rot_upper": math.tau}
_AT_IMPORT = PDEEPoseController._clip_and_scale_action


def in_use() -> str:
    """``"rot_lower"`` or ``"rot_upper"``. ``goal_check`` notices a ManiSkill that uses neither."""
    methods = filter(is_stock, (PDEEPoseController._clip_and_scale_action, _AT_IMPORT))
    return next(map(_used_by, methods), "rot_lower")


def value_in(config: Any, field: str | None = None) -> Any:
    """The radians for an action of 1, as the config holds them. By default from ``in_use``."""
    field = field or in_use()
    return DEFAULTS[field] if getattr(config, field) is None else getattr(config, field)


@cache
def _used_by(clip_and_scale_action: Any) -> str:
    ones = torch.ones(6, device="cpu")
    controller = SimpleNamespace(
        config=SimpleNamespace(**DEFAULTS), action_space_low=-ones, action_space_high=ones
    )
    try:
        is_positive = clip_and_scale_action(controller, 0.5 * ones[None])[0, 3] > 0
    except Exception:  # It needs more than this of a controller.
        is_positive = False
    return "rot_upper" if is_positive else "rot_lower"
