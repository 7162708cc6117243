"""A controller's settings, checked as far as they can be without a robot.

Those of the solver and the action are declared here, and every other one by its term.
"""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ee_control.control.parameters import (
    POSITIVE,
    SETTINGS,
    Numeric,
    Param,
    Use,
    read_numbers,
    read_switch,
    require,
)
from ee_control.control.presets import ACCURATE, IK_PRESETS, IkPreset
from ee_control.control.torque import parameters as _declares_its_settings  # noqa: F401
from ee_control.errors import InputError, unknown_choice
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain, with_tips

_MOST_ITERATIONS = 100_000


def _preset(value: Any) -> str:
    if not (isinstance(value, str) and value in IK_PRESETS):
        raise InputError(unknown_choice("preset", value, IK_PRESETS))
    return value


def _iterations(value: Any) -> int:
    require(isinstance(value, numbers.Integral) and not isinstance(value, bool))
    require(1 <= value <= _MOST_ITERATIONS)
    return int(value)


def _positive(value: Any) -> Any:
    return read_numbers(value, POSITIVE.holds, 0)


def _tips(value: Any) -> tuple[str, ...]:
    require(isinstance(value, (list, tuple)) and all(isinstance(name, str) for name in value))
    require(0 < len(set(value)) == len(value))
    return tuple(value)


def _gradient(value: Any) -> str:
    require(isinstance(value, str) and value in ("exact", "implicit"))
    return str(value)


PRESET = Param(
    "preset",
    "The default solver, or a copy of one of stock's two.",
    Use.STEP | Use.STOCK_PRESETS | Use.HARMLESS_TO_TORQUES,
    ACCURATE.name,
    " or ".join(map(repr, IK_PRESETS)),
    _preset,
)
Param(
    "max_iterations",
    "The most iterations of the solver in one call.",
    Use.IK | Use.HARMLESS_TO_TORQUES,
    12,
    f"a whole number from 1 to {_MOST_ITERATIONS}",
    _iterations,
    default_is_off=False,
)
Param(
    "tolerance",
    "Metres from the goal at which the solver stops: by default 1e-5, or 1e-11 in float64, or "
    "1e-4 under maniskill_cpu. An arm with few joints must also come within 0.01°.",
    Use.IK | Use.STOCK_PRESETS | Use.HARMLESS_TO_TORQUES,
    wanted=POSITIVE.words,
    reader=_positive,
)
Param(
    "control_period",
    "Seconds between two calls. In ManiSkill it is by default the environment's.",
    Use.STEP | Use.IMPEDANCE_CONTROLLER | Use.HARMLESS_TO_TORQUES,
    wanted=POSITIVE.words,
    reader=_positive,
)
Param(
    "tips",
    "The links to control together. On a Controller, some of the chain's tips, in this order.",
    Use.IK | Use.TORQUE_MODES,
    wanted="a list of distinct link names",
    reader=_tips,
)
Param(
    "rotation_vector_actions",
    "Read an action's rotation as a right-handed rotation vector, in place of Euler angles.",
    Use.IK | Use.STOCK_PRESETS | Use.HARMLESS_TO_TORQUES,
    False,
    "True or False",
    read_switch,
)
Param(
    "gradient",
    "Differentiate through the search, or only its answer.",
    Use.IK | Use.HARMLESS_TO_TORQUES,
    "exact",
    "'exact' or 'implicit'",
    _gradient,
)


@dataclass(frozen=True)
class Settings:
    """Checked values. All but a ``PerEnv`` can be stored as JSON, with ``collisions.as_json``."""

    changed: Mapping[str, Any] = field(default_factory=dict)
    """Those that differ from their defaults."""

    def __getitem__(self, name: str) -> Any:
        return self.changed.get(name, SETTINGS[name].default)

    def as_dict(self) -> dict[str, Any]:
        return {name: self[name] for name in sorted(SETTINGS)}

    def per_env(self) -> dict[str, PerEnv]:
        each = (SETTINGS[name].per_envs_in(value) for name, value in self.changed.items())
        return {name: value for found in each for name, value in found.items()}

    @property
    def preset(self) -> IkPreset:
        return IK_PRESETS[self[PRESET.name]]

    @property
    def avoids_collisions(self) -> bool:
        return self["obstacles"] is not None or self["self_collision"]

    def chain_for(self, chain: Chain) -> Chain:
        """The chain with the tips that they ask for."""
        for name in self["tips"] or ():
            if name not in chain.tips:
                raise InputError(
                    f"The setting tips: {unknown_choice('tip', name, chain.tips)} "
                    "Give the chain more with tip=[...]."
                )
        chain = with_tips(chain, self["tips"] or chain.tips)
        if self.preset.is_stock and len(chain.tips) > 1:
            raise InputError(
                f"Several tips need preset={ACCURATE.name!r}: {self.preset.name!r} moves one."
            )
        return chain


def parse_settings(given: Mapping[str, Any]) -> Settings:
    preset, changed = IK_PRESETS[PRESET.checked(given.get(PRESET.name, PRESET.default))], {}
    for name, value in given.items():
        if name not in SETTINGS:
            raise InputError(unknown_choice("setting", name, sorted(SETTINGS)))
        param = SETTINGS[name]
        value = None if value is None and param.default is None else param.checked(value)
        is_default = value == param.default
        is_off = value is False or (is_default and param.default_is_off)
        if preset.is_stock and not (is_off or _goes_with_stock(param)):
            raise InputError(
                f"The setting {name!r} needs preset={ACCURATE.name!r}: "
                f"preset={preset.name!r} is stock's solver, which has no weights and no bounds."
            )
        if not is_default:
            changed[name] = value
    return Settings(changed)


def _goes_with_stock(param: Param) -> bool:
    """One that no position mode reads waits for a change to a torque mode."""
    return bool(param.uses & Use.STOCK_PRESETS or not param.uses & Use.POSITION_MODES)


def settings_for(use: Use, who: str, given: Mapping[str, Any]) -> Settings:
    """For a caller that has one use for them."""
    for name in given.keys() - SETTINGS.keys():
        raise InputError(unknown_choice("setting", name, _names_for(use)))
    refuse_others(use, who, given)
    return parse_settings(given)


def refuse_others(use: Use, who: str, given: Mapping[str, Any]) -> None:
    """A setting that is dropped in silence may be the one that keeps a robot safe."""
    on = (name for name, value in given.items() if value is not None and value is not False)
    if lost := [name for name in on if not SETTINGS[name].uses & use]:
        raise InputError(
            f"{who} cannot honour {', '.join(lost)}. The setting {lost[0]} is for "
            f"{_places(SETTINGS[lost[0]].uses)}. {who} takes these settings: "
            f"{', '.join(_names_for(use))}."
        )


def _names_for(use: Use) -> list[str]:
    return sorted(name for name, param in SETTINGS.items() if param.uses & use)


def _places(uses: Use) -> str:
    names = {
        Use.POSITION_MODES: "position modes",
        Use.TORQUE_MODES: "torque modes",
        Use.CONTROLLER: "Controller",
        Use.SOLVE_IK: "solve_ik",
        Use.IMPEDANCE_CONTROLLER: "ImpedanceController",
    }
    return ", ".join(name for use, name in names.items() if use & uses)


def as_markdown() -> str:
    """The manual's table of settings."""
    rows = [("Setting", "Default", "Value", "Applies to", "Meaning"), ("---",) * 5]
    for name, param in sorted(SETTINGS.items()):
        value = param.wanted + "; or a `PerEnv`" * isinstance(param, Numeric)
        places = _places(param.uses) + "; under any preset" * bool(param.uses & Use.STOCK_PRESETS)
        rows.append((f"`{name}`", f"`{param.default!r}`", value, places, param.meaning))
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
