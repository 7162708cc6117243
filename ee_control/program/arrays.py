"""The small array interface that all the mathematics is written in.

The mathematics describes one row (one environment), and its shapes never show the batch. The
torch backend keeps the batch as a hidden last axis and executes each operation. The fused backend
has no batch axis and records each operation, to print it as C.

Arrays support ``+ - * /``, negation, ``& | ^ ~`` on flags, slicing and broadcasting, as in NumPy.
Axes are counted from the front only: a negative axis or ``...`` would reach the hidden batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, Protocol, TypeVar, cast

import numpy as np

Array = Any
"""A tensor, or the tracer's symbols. The two share operators but no base class."""

Results = tuple[Array, ...]
State = TypeVar("State", bound=tuple[Any, ...])
Invariants = TypeVar("Invariants")


class Arrays(Protocol):
    """The operations that have no operator. Conventionally named ``xp``."""

    eps: float
    """The machine epsilon of the working dtype."""

    def constant(self, values: Any) -> Array:
        """A number or nested tuples, which are quick to ask for again, or a NumPy array."""

    def flags(self, value: bool, shape: tuple[int, ...] = ()) -> Array:
        """Constant flags."""

    def take(self, x: Array, indices: tuple[int, ...], axis: int = 0) -> Array: ...
    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array: ...
    def flatten(self, x: Array) -> Array: ...
    def stack(self, parts: Sequence[Array]) -> Array: ...
    def concat(self, parts: Sequence[Array], axis: int = 0) -> Array: ...
    def transpose(self, matrix: Array) -> Array: ...
    def sum(self, x: Array, axis: int = 0) -> Array: ...
    def smallest(self, x: Array) -> Array: ...
    def largest(self, x: Array) -> Array: ...
    def any(self, flags: Array) -> Array: ...

    def add_product(self, x: Array, a: Array, b: Array) -> Array:
        """``x + a * b``."""

    def dot(self, a: Array, b: Array, axis: int = 0) -> Array:
        """``sum(a * b, axis)``, for products too large to be worth keeping."""

    def cross(self, a: Array, b: Array, axis: int = 0) -> Array:
        """The cross product of two arrays of one shape, along an axis of length 3."""

    def row_of_largest_diagonal(self, matrix: Array) -> Array: ...

    def solve_damped(self, gram: Array, damping: Array, rhs: Array) -> Array:
        """Solve ``(gram + diag(damping)) x = rhs`` for a positive semidefinite ``(M, M)`` matrix.

        The result stays finite where rounding makes the matrix indefinite.
        """

    def where(self, flag: Array, if_true: Array, if_false: Array) -> Array: ...
    def less(self, a: Array, b: Array) -> Array: ...
    def less_equal(self, a: Array, b: Array) -> Array: ...
    def not_equal(self, a: Array, b: Array) -> Array: ...

    def minimum(self, x: Array, bound: Array) -> Array:
        """NaN in ``x`` stays NaN."""

    def maximum(self, x: Array, bound: Array) -> Array:
        """NaN in ``x`` stays NaN."""

    def clamp(self, x: Array, lower: Array, upper: Array) -> Array:
        """``minimum(maximum(x, lower), upper)``."""

    def unless(self, flag: Array, exception: Array) -> Array:
        """``flag & ~exception``."""

    def soft_norm(self, x: Array, axis: int = 0) -> Array:
        """The Euclidean norm, but at least ``eps``: safe to divide by and to differentiate at 0."""

    def abs(self, x: Array) -> Array: ...
    def sqrt(self, x: Array) -> Array: ...
    def sin(self, x: Array) -> Array: ...
    def cos(self, x: Array) -> Array: ...
    def atan2(self, y: Array, x: Array) -> Array: ...

    def detach(self, x: Array) -> Array:
        """The same values, through which no gradient passes."""

    def with_gradient_of(self, surrogate: Array, x: Array) -> Array:
        """The values of ``x``, whose gradient goes to the finite ``surrogate`` instead."""

    def only_if(
        self, flags: Array, compute: Callable[[], Results], otherwise: Callable[[], Results]
    ) -> Results:
        """``compute()``, which must equal ``otherwise()`` exactly in a row that has no flag set.

        So a backend may take the cheaper ``otherwise`` when no row has one.
        """

    def pick(self, x: Array, index: Array) -> Array:
        """``x[index]`` for a whole number that may differ between rows; past the end, the last."""

    # The collision queries. ``world`` and ``numbers`` are the fields of ``program/tables.py``, and
    # ``q`` has all K joints. Gradients pass only from an obstacle's vertices to ``numbers``.

    def has_bad_numbers(self, world: Any, numbers: Array) -> Array:
        """A flag: whether one of the row's obstacles has a number that is not valid."""

    def nearest(
        self, world: Any, numbers: Array, q: Array, margin_m: Array, most_m: Array
    ) -> Array:
        """The ``Contact`` of the nearest pair within ``most_m``, with minus its distance."""

    def is_clear(
        self, world: Any, numbers: Array, q: Array, change: Array, margin_m: Array
    ) -> Array:
        """A flag: whether ``contact`` would find no depth. It need not find the worst pair."""

    def contact(
        self,
        world: Any,
        numbers: Array,
        q: Array,
        change: Array,
        margins: Array,
        least_m: Array,
        active: Array,
    ) -> Array:
        """The ``Contact`` of the worst pair on the way to ``q + change``, if it is deeper than
        ``least_m`` in an active row. ``margins`` has the margin in metres, and then what is added
        to it and the braking distance, for each metre of links between a pair."""

    def iterate(
        self,
        body: Callable[[State, Invariants], State],
        state: State,
        invariants: Invariants,
        at_most: Array,
    ) -> State:
        """Apply ``body`` once, then again while a row is active, ``at_most`` times in all.

        ``state`` is a named tuple of arrays whose first field is the flag "active". A backend may
        keep finished rows in the loop, so ``body`` must not change a finished row's results.

        ``invariants`` has, in nested tuples, whatever else differs between rows and is read by
        ``body``. A backend needs to know them to drop finished rows, and to differentiate. If
        ``body`` captures such a value instead, building the program raises ``CapturedValue``.
        """


class CapturedValue(TypeError):
    def __init__(self, body: Callable[..., Any]) -> None:
        super().__init__(
            f"The loop body {getattr(body, '__qualname__', body)} reads a per-row value that is "
            "neither in its state nor among its invariants. Pass it to iterate() as an invariant."
        )


def map_arrays(function: Callable[[Array], Array], nested: Invariants) -> Invariants:
    """Apply ``function`` to each array in nested tuples, named or not. None stays None."""
    mapped: Any = nested
    if isinstance(nested, tuple):
        mapped = getattr(nested, "_make", tuple)(map_arrays(function, part) for part in nested)
    elif nested is not None:
        mapped = function(nested)
    return cast(Invariants, mapped)


def arrays_in(nested: Any) -> list[Array]:
    """In the order in which ``map_arrays`` visits them."""
    found: list[Array] = []
    map_arrays(found.append, nested)
    return found


def as_tuples(array: Any) -> Any:
    """Nested tuples, which a backend can look up instead of uploading them again."""
    return tuple(map(as_tuples, array)) if np.ndim(array) else float(array)


def is_not_finite(xp: Arrays, x: Array) -> Array:
    return ~xp.less(xp.abs(x), xp.constant(float("inf")))


def gram(xp: Arrays, vectors: Array) -> Array:
    """``Vᵀ V`` as ``(M, M)``, from ``(K, M)``."""
    return xp.dot(vectors[:, :, None], vectors[:, None])


def joined(xp: Arrays, parts: Sequence[Array], axis: int = 0) -> Array:
    """Concatenate, at no cost for one part."""
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis)


def pieces(x: Array, count: int) -> list[Array]:
    """The inverse of ``joined``, for pieces of one length."""
    width = len(x) // count
    return [x] if count == 1 else [x[i * width : (i + 1) * width] for i in range(count)]
