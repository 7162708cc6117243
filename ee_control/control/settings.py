"""The controller's settings, checked as far as they can be without a robot."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Callable, Literal, TypedDict, Union

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ee_control.control.collision import settings as collisions
from ee_control.control.collision.shapes import Shape
from ee_control.control.terms import FROM_SETTINGS, Term
from ee_control.control.terms.values import is_positive, read_numbers, require
from ee_control.control.torque.terms import TORQUE_TERMS
from ee_control.errors import InputError, unknown_choice
from ee_control.program.per_env import PerEnv

PRESETS = ("accurate", "maniskill_gpu", "maniskill_cpu")
TERMS = {term.name: term for term in FROM_SETTINGS}
_MOST_ITERATIONS = 100_000

_Vector = Union[Sequence[float], NDArray[Any], Tensor]
_Rows = Union[_Vector, Sequence[_Vector], PerEnv]
_PerJoint = Union[float, _Vector, Mapping[str, float], PerEnv]


class IKSettings(TypedDict, total=False):
    """The keyword settings of ``solve_ik``, for editors and type checkers."""

    max_iterations: int
    tolerance: float | None
    rotation_weight: float | PerEnv | None
    axis_weights: _Rows | None
    joint_weights: _PerJoint | None
    tool_offset: _Rows | None
    limit_margin: _PerJoint | None
    workspace: _Rows | None
    tips: Sequence[str] | None
    gradient: Literal["exact", "implicit"]
    obstacles: Sequence[Shape | Any] | Literal["static"] | None
    self_collision: bool
    collision_margin: float | PerEnv
    tool_shapes: Sequence[Shape] | Sequence[Sequence[Shape]] | None


class _TorqueSettings(TypedDict, total=False):
    stiffness: float | _Vector | PerEnv | None
    damping_ratio: float | _Vector | PerEnv | None
    feedforward_wrench: _Vector | PerEnv | None
    payload: float | _Vector | PerEnv | None
    max_torque: _PerJoint | None


class ImpedanceSettings(_TorqueSettings, total=False):
    """Those of ``ImpedanceController``. docs/compliance.md explains each."""

    control_period: float | None
    rest_posture: _PerJoint | None
    tool_offset: _Rows | None
    limit_margin: _PerJoint | None
    workspace: _Rows | None
    max_target_lead: _Vector | PerEnv | None


class ControllerSettings(IKSettings, _TorqueSettings, total=False):
    """Those of both ``configure``s, and but for the torque modes' own, of ``Controller``.
    docs/settings.md explains each."""

    preset: Literal["accurate", "maniskill_gpu", "maniskill_cpu"]
    max_joint_step: float | PerEnv
    max_joint_velocity: _PerJoint | bool | None
    control_period: float | None
    max_target_lead: _Vector | PerEnv | None
    rest_posture: _PerJoint | None
    rotation_vector_actions: bool
    hold: bool | None


@dataclass(frozen=True)
class Settings:
    """Checked values. All but a ``PerEnv`` can be stored as JSON, with ``collisions.as_json``."""

    preset: str = "accurate"
    max_iterations: int = 12
    tolerance: float | None = None
    control_period: float | None = None
    tips: tuple[str, ...] | None = None
    rotation_vector_actions: bool = False
    hold: bool | None = None
    """None leaves it to the mode."""
    gradient: str = "exact"
    obstacles: tuple[Shape | collisions.NamedActor, ...] | str | None = None
    self_collision: bool = False
    collision_margin: float | PerEnv = collisions.DEFAULT_MARGIN_M
    tool_shapes: tuple[Any, ...] | None = None
    of_terms: Mapping[str, Any] = field(default_factory=dict)
    """Those that belong to a term, and are set."""
    of_torques: Mapping[str, Any] = field(default_factory=dict)
    """The same for the terms that only the torque modes have."""

    def as_dict(self) -> dict[str, Any]:
        """Every setting by name."""
        own = {x.name: getattr(self, x.name) for x in fields(self) if not x.name.startswith("of_")}
        unset = {name: term.default for name, term in (TERMS | TORQUE_TERMS).items()}
        return {**own, **unset, **self.of_terms, **self.of_torques}

    def changed(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        return {name: value for name, value in self.as_dict().items() if value != DEFAULTS[name]}

    def per_env(self) -> dict[str, PerEnv]:
        each = {**self.of_terms, **self.of_torques, "collision_margin": self.collision_margin}
        own = {name: value for name, value in each.items() if isinstance(value, PerEnv)}
        return {**own, **collisions.per_env_fields(self.obstacles)}

    @property
    def avoids_collisions(self) -> bool:
        return self.obstacles is not None or self.self_collision

    @property
    def stage(self) -> Literal["whole", "search"]:
        """That of the ``StepProgram`` to ask a backend for."""
        return "search" if self.gradient == "implicit" else "whole"

    def tolerance_for(self, eps: float) -> float:
        """The stopping distance in metres, by default well above the dtype's rounding."""
        if self.tolerance is not None:
            return self.tolerance
        return 1e-5 if eps > 1e-10 else 1e-11


DEFAULTS = Settings().as_dict()


def parse_settings(given: Mapping[str, Any], with_torques: bool = False) -> Settings:
    """``with_torques`` is for a caller that has torque control, or may change to it."""
    preset = given.get("preset", Settings.preset)
    if preset not in PRESETS:
        raise InputError(unknown_choice("preset", preset, PRESETS))
    checked: dict[str, Any] = {}
    of_torques: dict[str, Any] = {}
    for name, value in given.items():
        if name not in DEFAULTS:
            raise InputError(unknown_choice("setting", name, DEFAULTS))
        is_off = value is None or value is False
        is_usual = name in _USUAL and type(value) in (str, float) and value == DEFAULTS[name]
        if name == "preset" or is_usual or (is_off and value is DEFAULTS[name]):
            continue
        if name in TORQUE_TERMS:
            if not with_torques:
                raise InputError(
                    f"The setting {name} is for torque control, and this gives joint positions. "
                    "Use ImpedanceController."
                )
            of_torques[name] = read_term(TORQUE_TERMS[name], value)
            continue
        if name == "hold" and value is False:  # As every preset and mode can.
            checked[name] = value
            continue
        if preset != "accurate" and name not in _IN_EVERY_PRESET:
            raise InputError(
                f"The setting {name!r} needs preset='accurate': "
                f"preset={preset!r} is stock's solver, which has no weights and no bounds."
            )
        if name in TERMS:
            checked[name] = read_term(TERMS[name], value)
        else:
            checked[name] = _read(name, value, *_READERS[name])
    of_terms = {name: checked.pop(name) for name in TERMS if name in checked}
    of_terms = {name: value for name, value in of_terms.items() if value is not None}
    return Settings(preset, of_terms=of_terms, of_torques=of_torques, **checked)


def read_term(term: type[Term], value: Any) -> Any:
    """A checked constant, or a ``PerEnv`` as it is."""
    return value if isinstance(value, PerEnv) else _read(term.name, value, term.read, term.wanted)


def _read(name: str, value: Any, read: Callable[[Any], Any], wanted: str) -> Any:
    try:
        return read(value)
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, RuntimeError):
        message = f"The setting {name} must be {wanted}, not {value!r}."
    if isinstance(value, PerEnv):
        message += f" These can differ between environments: {', '.join(TERMS | TORQUE_TERMS)}."
    elif name not in _READERS and (isinstance(value, Tensor) or "PerEnv(" in repr(value)):
        message += " For a value in each environment, give the whole setting as one PerEnv(tensor)."
    raise InputError(message)


def _iterations(value: Any) -> int:
    require(isinstance(value, numbers.Integral) and not isinstance(value, bool))
    require(1 <= value <= _MOST_ITERATIONS)
    return int(value)


def _tips(value: Any) -> tuple[str, ...]:
    require(isinstance(value, (list, tuple)) and all(isinstance(name, str) for name in value))
    require(0 < len(set(value)) == len(value))
    return tuple(value)


def _gradient(value: Any) -> str:
    require(isinstance(value, str) and value in ("exact", "implicit"))
    return str(value)


def _switch(value: Any) -> bool:
    require(isinstance(value, (bool, np.bool_)))
    return bool(value)


_POSITIVE = (lambda value: read_numbers(value, is_positive, 0), "a positive number")
_READERS: dict[str, tuple[Callable[[Any], Any], str]] = {
    "max_iterations": (_iterations, f"a whole number from 1 to {_MOST_ITERATIONS}"),
    "tolerance": _POSITIVE,
    "control_period": _POSITIVE,
    "tips": (_tips, "a list of distinct link names"),
    "rotation_vector_actions": (_switch, "True or False"),
    "hold": (_switch, "True, False or None"),
    "gradient": (_gradient, "'exact' or 'implicit'"),
    "obstacles": (collisions.read_obstacles, collisions.WANTED_OBSTACLES),
    "self_collision": (_switch, "True or False"),
    "collision_margin": (collisions.read_margin, ""),
    "tool_shapes": (collisions.read_tool_shapes, collisions.WANTED_TOOL),
}
_USUAL = ("gradient", "collision_margin")  # Any preset takes their defaults.
_IN_EVERY_PRESET = (
    *("tolerance", "rotation_vector_actions"),
    *(name for name, term in TERMS.items() if term.in_every_preset),
)
