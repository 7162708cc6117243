"""The public obstacle shapes. Lengths are in metres, in the chain's base frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ee_control.control.parameters import NOT_NEGATIVE, UNREADABLE, Numeric, Range
from ee_control.control.problem import Arm
from ee_control.errors import InputError
from ee_control.mechanics.rotations import SHORTEST
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Values
from ee_control.program.per_env import PerEnv

_Vector = Union[Sequence[float], NDArray[Any], Tensor, PerEnv]


class _Direction(Numeric):
    def allows(self, x: Any) -> Any:
        return SHORTEST < np.linalg.norm(x) < np.inf

    def is_valid(self, xp: Arrays, arm: Arm, value: Array, others: Values) -> Array:
        return Range("", SHORTEST).flags(xp, xp.soft_norm(value))


_POINT = Numeric("", wanted="three finite numbers", example=(0.3, 0.2, -0.1))
FIELDS = {
    **dict.fromkeys(("position", "start", "end"), _POINT),
    "half_size": Numeric(
        "", wanted="three numbers from 0 up", example=(0.1, 0.2, 0.05), valid=NOT_NEGATIVE
    ),
    "radius": Numeric("", example=0.05, valid=NOT_NEGATIVE),
    "normal": _Direction("", wanted="three numbers that are not all zero", example=(0.1, 0.2, 1.0)),
    "quaternion": _Direction(
        "", wanted="a wxyz quaternion that is not zero", example=(1.0, 0.1, 0.2, 0.3)
    ),
}
"""What each field of a shape holds."""


@dataclass(frozen=True)
class Shape:
    """Any field may be a ``PerEnv``, to differ between environments or to move."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checked = _read(f"A {type(self).__name__}'s {name}", FIELDS[name], value)
            object.__setattr__(self, name, checked)


@dataclass(frozen=True)
class Plane(Shape):
    """All that lies behind the plane through ``position``. ``normal`` points to the free side."""

    position: _Vector = (0.0, 0.0, 0.0)
    normal: _Vector = (0.0, 0.0, 1.0)


@dataclass(frozen=True)
class Box(Shape):
    """A box about ``position``, ``half_size`` along its own axes, turned by a wxyz quaternion."""

    position: _Vector
    half_size: _Vector
    quaternion: _Vector = (1.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Sphere(Shape):
    """All points within ``radius`` of ``position``."""

    position: _Vector
    radius: float | PerEnv


@dataclass(frozen=True)
class Capsule(Shape):
    """All points within ``radius`` of the line from ``start`` to ``end``."""

    start: _Vector
    end: _Vector
    radius: float | PerEnv


SHAPES = {shape.__name__: shape for shape in (Plane, Box, Sphere, Capsule)}


class Attached(NamedTuple):
    """An obstacle whose fields are in the frame of a simulator's actor. Each of the four tensors
    has a position or a wxyz quaternion in the world, for every environment."""

    shape: Shape
    actor_position: PerEnv
    actor_quaternion: PerEnv
    base_position: PerEnv
    base_quaternion: PerEnv


def _read(what: str, kind: Numeric, value: Any) -> Any:
    """A ``PerEnv``, a number or a tuple."""
    shape = np.shape(kind.example)
    if isinstance(value, PerEnv):
        given = tuple(value.tensor.shape)
        if given[1:] not in (shape, shape or (1,)):
            wanted = str(("num_envs", *shape)).replace("'", "")
            raise InputError(f"{what} is a PerEnv of shape {given}, but must have shape {wanted}.")
        return value
    try:
        return kind.read(value)
    except UNREADABLE:
        raise InputError(f"{what} must be {kind.wanted}, or a PerEnv; not {value!r}.") from None
