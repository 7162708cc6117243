"""The controller's settings, checked once at construction."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ee_control.errors import InputError, unknown_choice

PRESETS = ("accurate", "maniskill_gpu")
_MOST_ITERATIONS = 100_000


@dataclass(frozen=True)
class Settings:
    """See docs/api.md for what each one means."""

    preset: str = "accurate"
    max_joint_step: float = 1.0
    max_iterations: int = 12
    rotation_weight: float | None = None
    tolerance: float | None = None

    def rotation_weight_for(self, joints: int) -> float:
        """Metres per radian. An arm with too few joints for a whole pose puts position first."""
        if self.rotation_weight is not None:
            return self.rotation_weight
        return 0.3 if joints >= 6 else 0.01

    def tolerance_for(self, eps: float) -> float:
        """The stopping distance in metres, by default well above the dtype's rounding."""
        if self.tolerance is not None:
            return self.tolerance
        return 1e-5 if eps > 1e-10 else 1e-11


def parse_settings(given: Mapping[str, Any]) -> Settings:
    names = [field.name for field in fields(Settings)]
    preset = given.get("preset", Settings.preset)
    if preset not in PRESETS:
        raise InputError(unknown_choice("preset", preset, PRESETS))
    checked: dict[str, Any] = {}
    for name, value in given.items():
        if name not in names:
            raise InputError(unknown_choice("setting", name, names))
        if name == "preset" or (value is None and getattr(Settings, name) is None):
            continue
        if preset == "maniskill_gpu" and name != "tolerance":
            raise InputError(
                f"The setting {name!r} needs preset='accurate': "
                "preset='maniskill_gpu' takes one unweighted, unbounded step."
            )
        checked[name] = _positive(name, value)
    return Settings(preset=preset, **checked)


def _positive(name: str, value: Any) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if name == "max_iterations":
        if (
            is_number
            and isinstance(value, numbers.Integral)
            and 1 <= int(value) <= _MOST_ITERATIONS
        ):
            return int(value)
        wanted = f"a whole number from 1 to {_MOST_ITERATIONS}"
    else:
        may_be_infinite = name == "max_joint_step"
        if is_number and value > 0 and (may_be_infinite or math.isfinite(value)):
            return float(value)
        wanted = "a positive number" + (", or math.inf for no bound" if may_be_infinite else "")
    raise InputError(f"The setting {name} must be {wanted}, not {value!r}.")
