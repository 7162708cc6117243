"""A parameter of the step, declared once: its name, shape, validity, default and where it applies.

Parsing, ``PerEnv``, error messages, the kernel's field and the manual's table follow from that.
"""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import numpy as np
from torch import Tensor

from ee_control.control.problem import Arm
from ee_control.errors import InputError, unknown_choice
from ee_control.program.arrays import Array, Arrays, as_tuples
from ee_control.program.fields import Field, Values
from ee_control.program.per_env import PerEnv

Shape = tuple[int, ...]
OR_PER_JOINT = "or one for each joint, or a dict of those by joint name"
UNREADABLE = (ValueError, TypeError, OverflowError, RuntimeError)
"""What reading a value raises when it is of the wrong kind."""


class Use(enum.Flag):
    """Where a setting applies. A parameter that the robot or the mode supplies has none."""

    NONE = 0
    CONTROLLER = enum.auto()
    SOLVE_IK = enum.auto()
    IMPEDANCE_CONTROLLER = enum.auto()
    POSITION_MODES = enum.auto()
    TORQUE_MODES = enum.auto()
    STOCK_PRESETS = enum.auto()
    """Besides the default preset, wherever the setting applies."""
    HARMLESS_TO_TORQUES = enum.auto()
    """It tunes the IK solver, or says what always holds under torque control. So an environment
    that has it may change to a torque mode."""

    STEP = CONTROLLER | POSITION_MODES
    IK = STEP | SOLVE_IK
    TORQUES = IMPEDANCE_CONTROLLER | TORQUE_MODES
    MODES = POSITION_MODES | TORQUE_MODES


class Range(NamedTuple):
    """The valid numbers. NaN is never one."""

    words: str
    lower: float
    upper: float = math.inf
    has_lower: bool = False
    has_upper: bool = False

    def holds(self, x: Any) -> Any:
        above = x >= self.lower if self.has_lower else x > self.lower
        return above & (x <= self.upper if self.has_upper else x < self.upper)

    def flags(self, xp: Arrays, x: Array) -> Array:
        """``holds`` inside a program."""
        above = (xp.less_equal if self.has_lower else xp.less)(xp.constant(self.lower), x)
        return above & (xp.less_equal if self.has_upper else xp.less)(x, xp.constant(self.upper))


FINITE = Range("a finite number", -math.inf)
POSITIVE = Range("a positive number", 0.0)
POSITIVE_OR_INFINITE = POSITIVE._replace(has_upper=True)
NOT_NEGATIVE = Range("a number from 0 up", 0.0, has_lower=True)

SETTINGS: dict[str, Param] = {}
"""Each parameter that users can set. Declaring one adds it."""


@dataclass(frozen=True)
class Param:
    """A setting that is the same in all rows, such as a switch or a name."""

    name: str
    meaning: str = ""
    uses: Use = Use.NONE
    default: Any = None
    wanted: str = ""
    """Ends the sentence "The setting must be ..."."""
    reader: Callable[[Any], Any] | None = None
    """Gives a form that JSON can store, or raises one of ``UNREADABLE``."""
    default_is_off: bool = True
    """If not, a preset that lacks the setting refuses its default too."""

    def __post_init__(self) -> None:
        if self.uses:
            SETTINGS[self.name] = self

    def read(self, value: Any) -> Any:
        assert self.reader is not None
        return self.reader(value)

    def checked(self, value: Any) -> Any:
        """What ``read`` gives, or a ``PerEnv`` as it is. Raises ``InputError``."""
        is_numbers = isinstance(self, Numeric)
        try:
            return value if is_numbers and isinstance(value, PerEnv) else self.read(value)
        except InputError:
            raise
        except UNREADABLE:
            message = f"The setting {self.name} must be {self.wanted}, not {value!r}."
        if isinstance(value, PerEnv):
            message += f" These can differ between environments: {', '.join(per_env_settings())}."
        elif is_numbers and (isinstance(value, Tensor) or "PerEnv(" in repr(value)):
            message += (
                " For a value in each environment, give the whole setting as one PerEnv(tensor)."
            )
        raise InputError(message)

    def per_envs_in(self, value: Any) -> dict[str, PerEnv]:
        """By the names of their fields."""
        return {self.name: value} if isinstance(value, PerEnv) else {}


@dataclass(frozen=True)
class Numeric(Param):
    """Numbers that a kernel takes at run time, as one constant or as a ``PerEnv``. So a new value
    compiles nothing."""

    example: Any = 1.0
    """Gives the shape, and an ``int`` makes it a count. The probe uses it, so it must stay valid
    if it shrinks by a tenth."""
    valid: Range | None = FINITE
    """None for what a file or a simulator has checked already."""
    shorter_rows: tuple[Shape, ...] = ()
    """The other shapes that one row of a ``PerEnv`` may have."""
    stand_in: float | None = None
    """What an invalid row computes with, so that no NaN reaches a gradient. None: the example."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "wanted", self.wanted or self._usual_words())
        super().__post_init__()

    def _usual_words(self) -> str:
        return (self.valid or FINITE).words

    def allows(self, x: Any) -> Any:
        """On the host, for an array of any shape."""
        return (self.valid or FINITE).holds(x)

    def read(self, value: Any) -> Any:
        shape = np.shape(self.example)
        return read_numbers(value, lambda x: x.shape == shape and self.allows(x), len(shape))

    def example_for(self, arm: Arm) -> Any:
        return np.asarray(self.example)

    def shape(self, arm: Arm) -> Shape:
        return tuple(self.example_for(arm).shape)

    def row_shapes(self, arm: Arm) -> list[Shape]:
        return [*self.shorter_rows, self.shape(arm)] if self.shape(arm) else [(), (1,)]

    def constant(self, arm: Arm, value: Any) -> Any:
        """What ``read`` gave, as an array of ``shape``. Raises ``InputError`` if it cannot be."""
        return np.broadcast_to(value, self.shape(arm))

    def expanded(self, xp: Arrays, arm: Arm, row: Array, row_shape: Shape) -> Array:
        """One row of a ``PerEnv``, in the shape of ``shape``."""
        shape = self.shape(arm)
        if row_shape == shape:
            return row
        return row * xp.constant(as_tuples(np.ones(shape))) if shape else row[0]

    def is_valid(self, xp: Arrays, arm: Arm, value: Array, others: Values) -> Array:
        """Flags of any shape, for an expanded row. One that is clear makes the row invalid."""
        return (self.valid or FINITE).flags(xp, value)

    def stand_in_for(self, arm: Arm) -> Any:
        shape = self.shape(arm)
        return self.example_for(arm) if self.stand_in is None else np.full(shape, self.stand_in)

    def fitted(self, arm: Arm, value: Any) -> tuple[Input, Any]:
        """How a kernel takes this value, and the value of its field. A bare tensor is one row that
        all environments share, and that is read in place."""
        if isinstance(value, Tensor):
            return Input(self, arm, tuple(value.shape)), value
        if not isinstance(value, PerEnv):
            return Input(self, arm), self.constant(arm, value)
        given, shapes = tuple(value.tensor.shape), dict.fromkeys(self.row_shapes(arm))
        if given[1:] not in shapes:
            choices = (str(("num_envs", *shape)).replace("'", "") for shape in shapes)
            raise InputError(
                f"The setting {self.name} is a PerEnv of shape {given}, but must have shape "
                f"{' or '.join(choices)}."
            )
        return Input(self, arm, given[1:]), value


@dataclass(frozen=True)
class PerJoint(Numeric):
    """One number for all joints that move, one for each, or some by name."""

    shorter_rows: tuple[Shape, ...] = ((), (1,))
    for_other_joints: float = field(default=math.nan, compare=False)
    """What a joint gets that a dict does not name."""

    def _usual_words(self) -> str:
        return f"{super()._usual_words()}, {OR_PER_JOINT}"

    def read(self, value: Any) -> Any:
        return read_per_joint(value, self.allows)

    def example_for(self, arm: Arm) -> Any:
        return self.example * (1.0 + 0.1 * np.arange(arm.joints))

    def constant(self, arm: Arm, value: Any) -> Any:
        what = f"The setting {self.name}"
        return super().constant(arm, by_joint(what, value, arm.joint_names, self.for_other_joints))


class PerTip(Numeric):
    """One row of numbers for all T tips, or one for each. ``example`` is such a row."""

    def example_for(self, arm: Arm) -> Any:
        return np.tile(self.example, (arm.tips, 1))

    def constant(self, arm: Arm, value: Any) -> Any:
        if np.ndim(value) == 2 and len(value) != arm.tips:
            raise InputError(
                f"The setting {self.name} has {len(value)} rows, but must have one for each of "
                f"{', '.join(arm.chain.tips)}."
            )
        return np.broadcast_to(value, (arm.tips, np.shape(value)[-1]))


class Input(NamedTuple):
    """A parameter as it is compiled."""

    param: Numeric
    arm: Arm
    row_shape: Shape | None = None
    """Of a tensor's one row; None for a constant."""

    @property
    def field(self) -> Field:
        if self.row_shape is None:
            kind: Any = "count" if isinstance(self.param.example, int) else "real"
            return Field(self.param.name, self.param.shape(self.arm), "uniform", kind)
        return Field(self.param.name, self.row_shape, "per_env")

    def probe_value(self, rng: np.random.Generator, rows: int) -> Any:
        example, shape = self.param.example_for(self.arm), self.row_shape
        if shape is None:
            return example
        # As much of the example as the shape holds.
        kept = (1,) * (example.ndim - len(shape)) + shape
        example = example[tuple(map(slice, kept))] if example.ndim else example
        return example.reshape(shape) * rng.uniform(0.9, 1.0, (rows, *(1,) * len(shape)))

    def checked(self, xp: Arrays, values: Values) -> tuple[Array, Array | None]:
        """One row's value in its full shape, or the stand-in; and whether it is that."""
        param, arm, row_shape = self
        if row_shape is None:
            return values[param.name], None
        value = param.expanded(xp, arm, values[param.name], row_shape)
        if param.valid is None:
            return value, None
        is_bad = xp.any(xp.flatten(~param.is_valid(xp, arm, value, values)))
        return xp.where(is_bad, xp.constant(as_tuples(param.stand_in_for(arm))), value), is_bad


def supplied(name: str, example: Any) -> Numeric:
    """A parameter whose values a robot or a mode supplies, in the shape of ``example``."""
    return Numeric(name, example=as_tuples(example), valid=None)


def per_env_settings() -> list[str]:
    return sorted(name for name, param in SETTINGS.items() if isinstance(param, Numeric))


def require(condition: Any) -> None:
    if not condition:
        raise ValueError


def read_switch(value: Any) -> bool:
    require(isinstance(value, (bool, np.bool_)))
    return bool(value)


def read_numbers(value: Any, allowed: Callable[[Any], Any], *ranks: int) -> Any:
    """A number or nested tuples, from those or from lists, arrays or tensors."""
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        array = np.asarray(float(value))
    require(array.dtype.kind in "iuf" and array.ndim in ranks and array.size)
    require(np.all(allowed(array)))
    return as_tuples(array)


def read_per_joint(value: Any, allowed: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Mapping):
        return read_numbers(value, allowed, 0, 1)
    require(all(isinstance(joint, str) for joint in value))
    return {joint: read_numbers(number, allowed, 0) for joint, number in value.items()}


def by_joint(what: str, value: Any, joints: tuple[str, ...], for_others: float) -> Any:
    """What ``read_per_joint`` gave, as one number or one for each of ``joints``."""
    if isinstance(value, dict):
        for joint in sorted(value.keys() - joints):
            raise InputError(f"{what}: {unknown_choice('joint', joint, joints)}")
        return [value.get(joint, for_others) for joint in joints]
    if np.ndim(value) and len(value) != len(joints):
        raise InputError(
            f"{what} has {len(value)} numbers, but must have one for each of {', '.join(joints)}."
        )
    return value
