"""``Arrays`` on NumPy arrays of symbols: running a program on it records the program."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, Callable

import numpy as np

from ee_control.backends.fused.graph import Graph, Symbol, needed_for
from ee_control.program.arrays import (
    Array,
    CapturedValue,
    Invariants,
    Results,
    State,
    arrays_in,
    map_arrays,
)
from ee_control.program.fields import Field
from ee_control.program.tables import Contact

# More would each wait in memory for their sum, where they should be fused with it.
_MOST_PRODUCTS_AT_ONCE = 128


class Tracer:
    def __init__(self, eps: float) -> None:
        self.eps, self.graph = eps, Graph()

    def leaves(self, op: str, fields: Sequence[Field]) -> dict[str, Array]:
        """Symbols for ``fields``, which lie end to end in the ``"input"`` or ``"parameter"``s."""
        symbols = self.graph.leaves(op, sum(field.size for field in fields))
        arrays = _shaped_like([np.empty(field.shape) for field in fields], symbols)
        return {field.name: array for field, array in zip(fields, arrays)}

    def _each(self, op: str, *operands: Array) -> Array:
        each: Any = np.frompyfunc(lambda *args: self.graph.apply(op, *args), len(operands), 1)
        return each(*operands)

    def constant(self, values: Any) -> Array:
        return np.frompyfunc(self.graph.scalar, 1, 1)(np.asarray(values))

    def flags(self, value: bool, shape: tuple[int, ...] = ()) -> Array:
        return self.constant(np.full(shape, value))

    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        return _objects(x).reshape(shape)[()]

    def flatten(self, x: Array) -> Array:
        return _objects(x).ravel()

    def take(self, x: Array, indices: tuple[int, ...], axis: int = 0) -> Array:
        return np.take(x, indices, axis)

    def stack(self, parts: Sequence[Array]) -> Array:
        return np.stack([_objects(part) for part in parts])

    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array:
        return np.concatenate(parts, axis)

    def transpose(self, matrix: Array) -> Array:
        return matrix.swapaxes(0, 1)

    def sum(self, x: Array, axis: int = 0) -> Array:
        return reduce(operator.add, np.moveaxis(x, axis, 0))

    def smallest(self, x: Array) -> Array:
        return reduce(self.minimum, x)

    def largest(self, x: Array) -> Array:
        return reduce(self.maximum, x)

    def any(self, flags: Array) -> Array:
        return reduce(operator.or_, flags)

    def add_product(self, x: Array, a: Array, b: Array) -> Array:
        return x + a * b

    def dot(self, a: Array, b: Array, axis: int = 0) -> Array:
        if np.broadcast(a, b).size <= _MOST_PRODUCTS_AT_ONCE:
            return self.sum(a * b, axis)
        a, b = (np.moveaxis(x, axis, -1) for x in np.broadcast_arrays(a, b))
        sums = [self.sum(a[place] * b[place]) for place in np.ndindex(a.shape[:-1])]
        return _objects(sums).reshape(a.shape[:-1])[()]

    def cross(self, a: Array, b: Array, axis: int = 0) -> Array:
        def rolled(x: Array) -> Array:
            return np.roll(x, -1, axis)

        return rolled(a * rolled(b) - rolled(a) * b)

    def row_of_largest_diagonal(self, matrix: Array) -> Array:
        return self._largest([(row, row[index]) for index, row in enumerate(matrix)])[0]

    def _largest(self, entries: list[tuple[Array, Symbol]]) -> tuple[Array, Symbol]:
        """A tournament, whose matches a processor can play side by side."""
        if len(entries) == 1:
            return entries[0]
        half = len(entries) // 2
        (row, size), (other, other_size) = map(self._largest, (entries[:half], entries[half:]))
        return self.where(self.less(size, other_size), other, row), self.maximum(size, other_size)

    def solve_damped(self, gram: Array, damping: Array, rhs: Array) -> Array:
        # LDL elimination. It reads the upper triangle only, so the lower one is never computed.
        remaining = np.concatenate([gram, rhs[:, None]], axis=1)
        scaled_rows = []
        for least in damping:
            row = remaining[0, 1:]
            scaled_rows.append(row * (1.0 / (self.maximum(remaining[0, 0], 0.0) + least)))
            remaining = remaining[1:, 1:] - row[:-1, None] * scaled_rows[-1]
        solution: list[Symbol] = []
        for scaled in reversed(scaled_rows):
            # The newest unknown comes last, so that the other terms need not wait for it.
            terms = [factor * known for factor, known in zip(scaled, solution)]
            solution.insert(0, reduce(operator.sub, reversed(terms), scaled[-1]))
        return _objects(solution)

    def where(self, flag: Array, if_true: Array, if_false: Array) -> Array:
        return self._each("where", flag, if_true, if_false)

    def less(self, a: Array, b: Array) -> Array:
        return self._each("less", a, b)

    def less_equal(self, a: Array, b: Array) -> Array:
        return self._each("less_equal", a, b)

    def not_equal(self, a: Array, b: Array) -> Array:
        return self._each("not_equal", a, b)

    def minimum(self, x: Array, bound: Array) -> Array:
        return self._each("minimum", x, bound)

    def maximum(self, x: Array, bound: Array) -> Array:
        return self._each("maximum", x, bound)

    def clamp(self, x: Array, lower: Array, upper: Array) -> Array:
        return self.minimum(self.maximum(x, lower), upper)

    def unless(self, flag: Array, exception: Array) -> Array:
        return flag & ~exception

    def soft_norm(self, x: Array, axis: int = 0) -> Array:
        return self.sqrt(self.sum(x * x, axis) + self.eps**2)

    def abs(self, x: Array) -> Array:
        return self._each("abs", x)

    def sqrt(self, x: Array) -> Array:
        return self._each("sqrt", x)

    def sin(self, x: Array) -> Array:
        return self._each("sin", x)

    def cos(self, x: Array) -> Array:
        return self._each("cos", x)

    def atan2(self, y: Array, x: Array) -> Array:
        return self._each("atan2", y, x)

    def detach(self, x: Array) -> Array:
        return self.with_gradient_of(0.0, x)

    def with_gradient_of(self, surrogate: Array, x: Array) -> Array:
        return self._each("with_gradient_of", surrogate, x)

    def only_if(
        self, flags: Array, compute: Callable[[], Results], otherwise: Callable[[], Results]
    ) -> Results:
        seen: list[Results] = []

        def taken() -> list[Symbol]:
            seen.append(compute())
            return flatten(seen[0])

        flag = self.any(flatten([flags]))
        if flag.equals(0):
            return otherwise()
        values = self.graph.branch(flag, taken, lambda: flatten(otherwise()))
        return tuple(_shaped_like(seen[0], values))

    def pick(self, x: Array, index: Array) -> Array:
        picked = x[-1]
        for place in reversed(range(len(x) - 1)):
            picked = self.where(self.less_equal(index, place), x[place], picked)
        return picked

    def has_bad_numbers(self, world: Any, numbers: Array) -> Array:
        return self.less(0.0, self.graph.query("has_bad_numbers", [], 1)[0])

    def nearest(self, world: Any, numbers: Array, *arrays: Array) -> Array:
        return _objects(self.graph.query("nearest", flatten(arrays), Contact.SIZE))

    def is_clear(self, world: Any, numbers: Array, *arrays: Array) -> Array:
        return self.less(0.0, self.graph.query("is_clear", flatten(arrays), 1)[0])

    def contact(self, world: Any, numbers: Array, *arrays: Array) -> Array:
        *others, active = arrays
        arguments = flatten([*others, self.where(active, 1.0, 0.0)])
        return _objects(self.graph.query("contact", arguments, Contact.SIZE))

    def iterate(
        self,
        body: Callable[[State, Invariants], State],
        state: State,
        invariants: Invariants,
        at_most: Array,
    ) -> State:
        """The invariants become variables that no pass changes, so gradients reach them."""
        arrays, length = arrays_in((state, invariants)), len(flatten(state))

        def nested(values: list[Symbol]) -> tuple[State, Invariants]:
            shaped = iter(_shaped_like(arrays, values))
            return map_arrays(lambda _: next(shaped), (state, invariants))

        def one_pass(values: list[Symbol]) -> list[Symbol]:
            return [*flatten(body(*nested(values))), *values[length:]]

        last = self.graph.loop(one_pass, flatten(arrays), at_most)
        variables = [x for x in last if x.op == "variable"]
        read = needed_for([x.args[1] for x in variables], known=variables)
        if any(x.per_row and x.number < variables[0].number for x in read):
            raise CapturedValue(body)
        return nested(last)[0]


def flatten(arrays: Sequence[Array]) -> list[Symbol]:
    return [symbol for array in arrays for symbol in _objects(array).flat]


def _shaped_like(arrays: Sequence[Array], symbols: Sequence[Symbol]) -> list[Array]:
    """The inverse of ``flatten``."""
    parts = np.split(_objects(symbols), np.cumsum([np.size(array) for array in arrays], dtype=int))
    return [part.reshape(np.shape(array))[()] for array, part in zip(arrays, parts)]


def _objects(x: Any) -> Any:
    return np.asarray(x, dtype=object)
