"""What a backend is asked to run: a function of one row, with named inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, Callable, Literal, NamedTuple, Protocol

import numpy as np

from ee_control.program.arrays import Array, Arrays

Source = Literal["joints", "row", "per_env", "uniform"]


class Field(NamedTuple):
    """One input or output of a program. Its ``source`` says where an input comes from:

    ========  ==============================================================================
    joints    Joint positions: the first argument of a call, or a simulator's buffer.
    row       An argument of each call.
    per_env   A tensor with one row for each environment, which every call reads in place.
    uniform   The same numbers in every row. They change without compiling.
    ========  ==============================================================================
    """

    name: str
    shape: tuple[int, ...] = ()
    """In one row. An input has at most two axes."""
    source: Source = "row"
    kind: Literal["real", "flag", "pose", "count", "table"] = "real"

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Values = Mapping[str, Array]
"""One row's fields, by name."""

Numbers = Mapping[str, Any]
"""Fields by name, on the host: each a number, a sequence of them, or a NumPy array."""

RowFunction = Callable[[Values], Values]


class Signature(Protocol):
    @property
    def inputs(self) -> tuple[Field, ...]: ...

    @property
    def outputs(self) -> tuple[Field, ...]: ...


class Program(Signature, Protocol):
    """A hashable description of such a function. Equal programs share one kernel."""

    def __hash__(self) -> int: ...

    def build(self, xp: Arrays, model_class: Any) -> RowFunction:
        """``model_class`` is ``mechanics.kinematics.Model``, or a backend's own subclass of it."""

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        """Every input, with values under which two correct backends agree closely. All but the
        uniform ones have a leading axis of length ``rows``."""


def from_source(fields: Iterable[Field], *sources: Source) -> tuple[Field, ...]:
    return tuple(field for source in sources for field in fields if field.source == source)


def arguments_of(signature: Signature) -> tuple[Field, ...]:
    """The inputs that a kernel takes as tensors, in its order."""
    return from_source(signature.inputs, "joints", "row", "per_env")


def uniforms_of(signature: Signature) -> tuple[Field, ...]:
    return from_source(signature.inputs, "uniform")
