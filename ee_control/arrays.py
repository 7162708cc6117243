"""The small array interface that all the mathematics is written in.

The mathematics describes one row (one environment), and its shapes never show the batch. The
torch backend keeps the batch as a hidden last axis and executes each operation. The fused backend
has no batch axis and records each operation, to print it as C.

Arrays support ``+ - * /``, negation, ``& | ~`` on flags, slicing and broadcasting, as in NumPy.
Axes are counted from the front only: a negative axis or ``...`` would reach the hidden batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, Protocol, TypeVar

Array = Any
"""A tensor, or the tracer's symbols. The two share operators but no base class."""

State = TypeVar("State", bound=tuple[Any, ...])


class Arrays(Protocol):
    """The operations that have no operator. Conventionally named ``xp``."""

    eps: float
    """The machine epsilon of the working dtype."""

    def constant(self, values: Any) -> Array:
        """A number, nested tuples or a NumPy array, the same in every row."""

    def take(self, x: Array, indices: tuple[int, ...], axis: int = 0) -> Array: ...
    def stack(self, parts: Sequence[Array]) -> Array: ...
    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array: ...
    def transpose(self, matrix: Array) -> Array: ...
    def sum(self, x: Array, axis: int = 0) -> Array: ...
    def any(self, flags: Array) -> Array: ...

    def where(self, flag: Array, if_true: Array, if_false: Array) -> Array: ...
    def less(self, a: Array, b: Array) -> Array: ...
    def less_equal(self, a: Array, b: Array) -> Array: ...

    def minimum(self, x: Array, bound: Array) -> Array:
        """NaN in ``x`` stays NaN."""

    def maximum(self, x: Array, bound: Array) -> Array:
        """NaN in ``x`` stays NaN."""

    def abs(self, x: Array) -> Array: ...
    def sqrt(self, x: Array) -> Array: ...
    def sin(self, x: Array) -> Array: ...
    def cos(self, x: Array) -> Array: ...
    def atan2(self, y: Array, x: Array) -> Array: ...

    def iterate(self, body: Callable[[State], State], state: State, at_most: Array) -> State:
        """Apply ``body`` once, then again while a row is active, ``at_most`` times in all.

        ``state`` is a named tuple of arrays whose first field is the flag "active". It holds
        everything per-row that ``body`` reads, so that a backend can drop finished rows. A
        backend may also keep them, so ``body`` must not change a finished row's results.
        """


def clamp(xp: Arrays, x: Array, lower: Array, upper: Array) -> Array:
    return xp.minimum(xp.maximum(x, lower), upper)


def is_finite(xp: Arrays, x: Array) -> Array:
    return xp.less(xp.abs(x), float("inf"))


def soft_norm(xp: Arrays, vector: Array) -> Array:
    """The Euclidean norm, but at least ``eps``: safe to divide by and to differentiate at 0."""
    return xp.sqrt(xp.sum(vector * vector) + xp.eps**2)


def cross(xp: Arrays, a: Array, b: Array) -> Array:
    """The cross product along the first axis of ``(3, ...)`` arrays."""
    turned = a * xp.take(b, (1, 2, 0)) - xp.take(a, (1, 2, 0)) * b
    return xp.take(turned, (1, 2, 0))
