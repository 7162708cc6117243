"""``Arrays`` on NumPy arrays whose last axis is the batch, for a CPU without gradients.

There much of the ``torch`` backend's time is in calling operations, and NumPy's cost half as much.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np

from ee_control.backends import contacts, tables
from ee_control.program.arrays import Array, Invariants, Results, State, map_arrays
from ee_control.program.tables import World

_NEXT = np.array([1, 2, 0])
_FEW_ROWS = 64


class NumpyArrays:
    less, less_equal, not_equal, unless = np.less, np.less_equal, np.not_equal, np.greater
    minimum, maximum, abs, sqrt = np.minimum, np.maximum, np.abs, np.sqrt
    sin, cos, atan2 = np.sin, np.cos, np.arctan2
    sum, any = np.add.reduce, np.logical_or.reduce
    smallest, largest = np.minimum.reduce, np.maximum.reduce

    def __init__(self, dtype: Any) -> None:
        self.eps, self._dtype = float(np.finfo(dtype).eps), dtype
        self._constants: dict[Any, Array] = {}
        self._indices: dict[Any, Array] = {}

    def constant(self, values: Any) -> Array:
        if isinstance(values, np.ndarray):
            return values.astype(self._dtype)[..., None]
        if (known := self._constants.get(values)) is None:
            known = self._constants[values] = self.constant(np.array(values))
        return known

    def flags(self, value: bool, shape: tuple[int, ...] = ()) -> Array:
        return (np.ones if value else np.zeros)((*shape, 1), bool)

    def take(self, x: Array, indices: tuple[int, ...], axis: int = 0) -> Array:
        if (known := self._indices.get(indices)) is None:
            known = self._indices[indices] = np.array(indices, np.intp)
        return x.take(known, axis)

    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x.reshape(*shape, x.shape[-1])

    def flatten(self, x: Array) -> Array:
        return x.reshape(-1, x.shape[-1])

    def stack(self, parts: Sequence[Array]) -> Array:
        return np.array(_same_batch(parts))

    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate(_same_batch(parts), axis)

    def transpose(self, matrix: Array) -> Array:
        return matrix.swapaxes(0, 1)

    def add_product(self, x: Array, a: Array, b: Array) -> Array:
        return x + a * b

    def dot(self, a: Array, b: Array, axis: int = 0) -> Array:
        return np.add.reduce(a * b, axis)

    def cross(self, a: Array, b: Array, axis: int = 0) -> Array:
        return (a * b.take(_NEXT, axis) - a.take(_NEXT, axis) * b).take(_NEXT, axis)

    def row_of_largest_diagonal(self, matrix: Array) -> Array:
        return matrix[matrix.diagonal().argmax(1), :, np.arange(matrix.shape[-1])].T

    def solve_damped(self, gram: Array, damping: Array, rhs: Array) -> Array:
        size = len(rhs)
        system = np.empty(
            (size, size + 1, max(x.shape[-1] for x in (gram, damping, rhs))), self._dtype
        )
        system[:, :size], system[:, size] = gram, rhs
        system.reshape(size * (size + 1), -1)[:: size + 2] += damping
        for index, least in enumerate(damping):  # Gauss-Jordan.
            row = system[index] / np.maximum(system[index, index], least)
            system -= system[:, index, None] * row
            system[index] = row
        return system[:, size]

    def where(self, flag: Array, if_true: Array, if_false: Array) -> Array:
        if type(if_true) is float:  # Or two numbers would give float64.
            if_true = self.constant(if_true)
        return np.where(flag, if_true, if_false)

    def clamp(self, x: Array, lower: Array, upper: Array) -> Array:
        return np.minimum(np.maximum(x, lower), upper)

    def soft_norm(self, x: Array, axis: int = 0) -> Array:
        return np.maximum(np.sqrt(np.add.reduce(x * x, axis)), self.eps)

    def detach(self, x: Array) -> Array:
        return x

    def with_gradient_of(self, surrogate: Array, x: Array) -> Array:
        return x

    def only_if(
        self, flags: Array, compute: Callable[[], Results], otherwise: Callable[[], Results]
    ) -> Results:
        return compute() if np.count_nonzero(flags) else otherwise()

    def pick(self, x: Array, index: Array) -> Array:
        x, index = _same_batch([x, np.clip(index.astype(np.intp), 0, len(x) - 1)])
        return np.moveaxis(x[index, ..., np.arange(len(index))], 0, -1)

    def has_bad_numbers(self, world: World, numbers: Array) -> Array:
        return tables.in_numpy(contacts.has_bad_numbers, world, numbers)[0] > 0

    def nearest(self, world: World, *arrays: Array) -> Array:
        return tables.in_numpy(contacts.nearest, world, *arrays).astype(self._dtype)

    def is_clear(self, world: World, *arrays: Array) -> Array:
        return tables.in_numpy(contacts.is_clear, world, *arrays)[0] > 0

    def contact(self, world: World, *arrays: Array) -> Array:
        return tables.in_numpy(contacts.contact, world, *arrays).astype(self._dtype)

    def iterate(
        self,
        body: Callable[[State, Invariants], State],
        state: State,
        invariants: Invariants,
        at_most: int,
    ) -> State:
        """Drops the finished rows whenever they are half of many."""
        for done in range(1, at_most + 1):
            state = body(state, invariants)
            rows, left = len(state[0]), np.count_nonzero(state[0])
            if left == 0:
                break
            if rows >= _FEW_ROWS and 2 * left <= rows:
                make: Any = type(state)
                whole, kept = make(*map(np.array, _same_batch(state))), np.flatnonzero(state[0])
                rest = self.iterate(body, *_only_rows(kept, (whole, invariants)), at_most - done)
                for x, y in zip(whole, rest):
                    x[..., kept] = y
                state = whole
                break
        return state


def _only_rows(rows: Array, nested: Invariants) -> Invariants:
    return map_arrays(lambda x: x if x.shape[-1] == 1 else x.take(rows, -1), nested)


def _same_batch(parts: Sequence[Array]) -> Sequence[Array]:
    """Give constants, whose batch axis has length 1, the length that the others have."""
    lengths = [part.shape[-1] for part in parts]
    if (rows := max(lengths)) == min(lengths):
        return parts
    return [x if length == rows else x.repeat(rows, -1) for x, length in zip(parts, lengths)]
