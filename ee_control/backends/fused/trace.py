"""Record a program as scalar operations, folding constants and repeats on the way."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Callable

import numpy as np

from ee_control.arrays import Array, State

_FLAG_OPS = frozenset({"and", "or", "not", "less", "less_equal"})
_COMMUTATIVE_OPS = frozenset({"add", "mul", "and", "or"})
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "not": operator.not_,
    "less": operator.lt,
    "less_equal": operator.le,
    "abs": abs,
    "sqrt": math.sqrt,
}


def _operator(op: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented  # NumPy then calls back for each element.
        return self.tracer.apply(op, *((other, self) if reflected else (self, other)))

    return method


@dataclass(eq=False, repr=False)
class Symbol:
    """One scalar: a constant, an input, a parameter, a loop variable or an operation's result."""

    tracer: Tracer
    number: int
    op: str
    args: tuple[Symbol, ...] = ()
    value: Any = None
    """A constant's value, or the index of an input or a parameter."""
    is_flag: bool = False

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__ = _operator("and"), _operator("or")

    def __neg__(self) -> Symbol:
        return self.tracer.apply("neg", self)

    def __invert__(self) -> Symbol:
        return self.tracer.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("A traced value cannot steer Python's control flow; use xp.where.")

    def equals(self, constant: float) -> bool:
        return self.op == "constant" and bool(self.value == constant)


@dataclass(eq=False)
class Loop:
    """Each variable's ``args`` are its first value and its value after a pass of ``body``."""

    variables: list[Symbol]
    """The first is the flag "active"."""
    at_most: Symbol
    body: list[Symbol | Loop] = field(default_factory=list)


class Tracer:
    """``Arrays`` on NumPy arrays of symbols. ``statements`` lists what was done, in order."""

    def __init__(self, eps: float) -> None:
        self.eps = eps
        self.statements: list[Symbol | Loop] = []
        self._count = 0
        self._known: dict[tuple[Any, ...], Symbol] = {}

    def leaves(self, op: str, first_index: int, count: int) -> Array:
        """``(count,)`` symbols for consecutive ``"input"`` or ``"parameter"`` slots."""
        return _objects([self._record(op, value=first_index + i) for i in range(count)])

    def apply(self, op: str, *operands: Any) -> Symbol:
        args = tuple(x if isinstance(x, Symbol) else self._scalar(x) for x in operands)
        if op in _COMMUTATIVE_OPS:
            args = tuple(sorted(args, key=lambda x: (x.op == "constant", x.number)))
        simpler = self._simplify(op, *args)
        if simpler is not None:
            return simpler
        is_flag = op in _FLAG_OPS or (op == "where" and args[1].is_flag)
        return self._record(op, args, is_flag=is_flag)

    def _simplify(self, op: str, *args: Symbol) -> Symbol | None:
        """A cheaper equivalent, if any. Commutative operations have their constant last."""
        first, last = args[0], args[-1]
        if op in _ON_CONSTANTS and all(x.op == "constant" for x in args):
            return self._scalar(_ON_CONSTANTS[op](*(x.value for x in args)))
        if (op in ("add", "sub", "or") and last.equals(0)) or (
            op in ("mul", "div", "and") and last.equals(1)
        ):
            return first
        if op in ("mul", "and") and last.equals(0):
            return last
        if op == "mul" and last.equals(-1):
            return -first
        if op == "sub" and first.equals(0):
            return -last
        if op == "neg" and first.op == "neg":
            return first.args[0]
        if op == "where" and (args[1] is last or first.equals(0)):
            return last
        if (op == "minimum" and last.equals(math.inf)) or (
            op == "maximum" and last.equals(-math.inf)
        ):
            return first
        return None

    def _scalar(self, value: Any) -> Symbol:
        if isinstance(value, (bool, np.bool_)):
            return self._record("constant", value=bool(value), is_flag=True)
        return self._record("constant", value=float(value) + 0.0)  # Adding zero turns -0 into 0.

    def _record(
        self, op: str, args: tuple[Symbol, ...] = (), value: Any = None, is_flag: bool = False
    ) -> Symbol:
        key = (op, args, repr(value))
        if key not in self._known:
            self._known[key] = self._new(op, args, value, is_flag)
            self.statements.append(self._known[key])
        return self._known[key]

    def _new(self, op: str, args: tuple[Symbol, ...], value: Any, is_flag: bool) -> Symbol:
        self._count += 1
        return Symbol(self, self._count, op, args, value, is_flag)

    def _each(self, op: str, *operands: Array) -> Array:
        each: Any = np.frompyfunc(lambda *args: self.apply(op, *args), len(operands), 1)
        return each(*operands)

    def constant(self, values: Any) -> Array:
        return np.frompyfunc(self._scalar, 1, 1)(np.asarray(values))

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

    def any(self, flags: Array) -> Array:
        return reduce(operator.or_, flags)

    def where(self, flag: Array, if_true: Array, if_false: Array) -> Array:
        return self._each("where", flag, if_true, if_false)

    def less(self, a: Array, b: Array) -> Array:
        return self._each("less", a, b)

    def less_equal(self, a: Array, b: Array) -> Array:
        return self._each("less_equal", a, b)

    def minimum(self, x: Array, bound: Array) -> Array:
        return self._each("minimum", x, bound)

    def maximum(self, x: Array, bound: Array) -> Array:
        return self._each("maximum", x, bound)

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

    def iterate(self, body: Callable[[State], State], state: State, at_most: Array) -> State:
        make: Any = type(state)
        variable_for = np.frompyfunc(lambda x: self._new("variable", (x,), None, x.is_flag), 1, 1)
        variables: State = make(*(variable_for(part) for part in state))
        loop = Loop(flatten(variables), at_most)

        # What the body computes goes out of scope with it, so nothing later may reuse it.
        outside = self.statements, self._known
        self.statements, self._known = loop.body, dict(self._known)
        for variable, next_value in zip(loop.variables, flatten(body(variables))):
            variable.args += (next_value,)
        self.statements, self._known = outside
        self.statements.append(loop)
        return variables


def flatten(arrays: Sequence[Array]) -> list[Symbol]:
    return [symbol for array in arrays for symbol in _objects(array).flat]


def _objects(x: Any) -> Any:
    return np.asarray(x, dtype=object)
