"""Scalar operations, branches and loops, with constants and repeats folded as they are added."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, Callable, NamedTuple, TypeVar, Union

import numpy as np

from ee_control.backends import supervision
from ee_control.errors import BackendError

# Each takes its compiler about half a minute. NVRTC's time grows with the square of the length.
_MOST_STATEMENTS = {"cpu": 140_000, "cuda": 45_000}
# A trace records more than is printed: unused results, and a loop's body until it has settled.
_MOST_RECORDED = 3 * max(_MOST_STATEMENTS.values())
_ADVICE = "to compile in a minute. Ask for backend='fused' to wait for it."


def statements_in(source: str) -> int:
    return source.count(";")


def check_source(source: str, target: str) -> None:
    count, most = statements_in(source), _MOST_STATEMENTS[target]
    if count > most and not supervision.is_patient():
        raise BackendError(
            f"The kernel has {count:,} statements, over the {most:,} allowed {_ADVICE}"
        )


def check_trace(recorded: int) -> None:
    """Tracing alone would take minutes for the largest robots."""
    supervision.check()
    if recorded > _MOST_RECORDED and not supervision.is_patient():
        raise BackendError(f"The kernel has over {_MOST_RECORDED:,} operations, too many {_ADVICE}")


_FLAG_OPS = frozenset({"and", "or", "xor", "not", "less", "less_equal", "not_equal"})
_COMMUTATIVE_OPS = frozenset({"add", "mul", "and", "or", "xor"})
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "not": operator.not_,
    "less": operator.lt,
    "less_equal": operator.le,
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "sqrt": math.sqrt,
    "with_gradient_of": lambda _, value: value,
}
_IDENTITIES = {
    **dict.fromkeys(("add", "sub", "or", "xor"), 0.0),
    **dict.fromkeys(("mul", "div", "and"), 1.0),
    "minimum": math.inf,
    "maximum": -math.inf,
}
_Result = TypeVar("_Result")


def _operator(op: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return NotImplemented  # NumPy then calls back for each element.
        return self.graph.apply(op, *((other, self) if reflected else (self, other)))

    return method


class Symbol:
    """One scalar: a constant, an input, a parameter, or the result of a statement.

    Attributes:
        value: A constant's value, or the index of an input or a parameter.
        per_row: Whether it can differ between rows.
    """

    __slots__ = ("args", "graph", "is_flag", "number", "op", "per_row", "value")

    def __init__(
        self,
        graph: Graph,
        number: int,
        op: str,
        args: tuple[Symbol, ...],
        value: Any,
        is_flag: bool,
    ) -> None:
        self.graph, self.number, self.op, self.args = graph, number, op, args
        self.value, self.is_flag = value, is_flag
        self.per_row: bool = op in ("input", "variable", "found")
        for x in args:
            self.per_row |= x.per_row

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Symbol:
        return self.graph.apply("neg", self)

    def __invert__(self) -> Symbol:
        return self.graph.apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("A traced value cannot steer Python's control flow; use xp.where.")

    def equals(self, constant: float) -> bool:
        return self.op == "constant" and bool(self.value == constant)


class Loop(NamedTuple):
    """Passes of ``body`` while the first variable, a flag, is set in any row."""

    variables: list[Symbol]
    """Each one's ``args`` are its first value, its value after a pass, and that flag."""
    body: list[Statement]
    at_most: Symbol
    """A parameter."""
    numbers: range
    """Those of the variables, and of all that the body computes."""
    step: Callable[[list[Symbol]], Sequence[Symbol]]
    """Records a pass again, from other ``values``."""
    values: list[Symbol]
    """The variables, with the shared values that turned out not to vary in their places."""
    passes: Symbol
    """One more variable: in how many passes a row was active."""


class Branch(NamedTuple):
    """``taken`` if ``flag`` is set in any row, else ``skipped``."""

    variables: list[Symbol]
    """Each one's ``args`` are its value after either of the two, and the flag."""
    flag: Symbol
    taken: list[Statement]
    skipped: list[Statement]


class Query(NamedTuple):
    """A call of one of the functions at the end of ``c/contacts.h``."""

    variables: list[Symbol]
    """Its results. Each one's ``args`` are its arguments."""
    name: str


Statement = Union[Symbol, Loop, Branch, Query]


class Graph:
    """``statements`` lists what was added, in order."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self._count = 0
        self._known: dict[tuple[Any, ...], Symbol] = {}
        self._constants: dict[str, Symbol] = {}

    def leaves(self, op: str, count: int) -> list[Symbol]:
        """Symbols for all ``"input"`` or all ``"parameter"`` slots."""
        return [self._record(op, value=index) for index in range(count)]

    def scalar(self, value: Any) -> Symbol:
        is_flag = isinstance(value, (bool, np.bool_))
        value = bool(value) if is_flag else float(value) + 0.0  # Adding zero turns -0 into 0.
        if repr(value) not in self._constants:
            self._constants[repr(value)] = self._new("constant", (), is_flag, value)
        return self._constants[repr(value)]

    def apply(self, op: str, *operands: Any) -> Symbol:
        args = operands
        for x in operands:
            if type(x) is not Symbol:
                args = tuple([x if type(x) is Symbol else self.scalar(x) for x in operands])
                break
        if op in _COMMUTATIVE_OPS:
            a, b = args
            if (a.op == "constant", a.number) > (b.op == "constant", b.number):
                args = b, a
        simpler = self._simplify(op, args)
        if simpler is not None:
            return simpler
        return self._record(op, args, None, op in _FLAG_OPS)

    def _simplify(self, op: str, args: tuple[Symbol, ...]) -> Symbol | None:
        """A cheaper equivalent, if any. Commutative operations have their constant last."""
        first, last = args[0], args[-1]
        if last.op == "constant":
            if op in _ON_CONSTANTS and first.op == "constant":
                return self.scalar(_ON_CONSTANTS[op](*(x.value for x in args)))
            if op in _IDENTITIES and last.value == _IDENTITIES[op]:
                return first
            if op in ("mul", "and") and last.value == 0:
                return last
            if op == "mul" and last.value == -1:
                return -first
        if op == "where" and (args[1] is last or first.op == "constant"):
            return args[1] if first.equals(1) else last
        if op == "where" and last.is_flag:
            either: Symbol = (first & args[1]) | (~first & last)
            return either
        if op == "sub" and first is last:
            return self.scalar(0.0)
        if op == "sub" and first.equals(0):
            return -last
        if op == "neg" and first.op == "neg":
            return first.args[0]
        return None

    def loop(
        self,
        body: Callable[[list[Symbol]], Sequence[Symbol]],
        first: Sequence[Symbol],
        at_most: Symbol,
    ) -> list[Symbol]:
        """The values that ``first`` ends with. ``body`` may be traced more than once."""
        # What all rows share is taken to stay as it is until a pass shows otherwise. That carries
        # the zeros of a Jacobian into the loop.
        varies = [index == 0 or x.per_row for index, x in enumerate(first)]
        while True:
            start = self._count + 1
            values = [
                self._new("variable", (x,), x.is_flag) if v else x for x, v in zip(first, varies)
            ]
            statements, following = self._scoped(body, values)
            settled = varies
            varies = [v or x is not y for v, x, y in zip(varies, values, following)]
            if varies == settled:
                break
        passes = self._new("variable", (self.scalar(0.0),), False)
        counting, counted = self._scoped(lambda: passes + self.apply("where", values[0], 1.0, 0.0))
        changes = [*compress(zip(values, following), varies), (passes, counted)]
        for variable, next_value in changes:
            variable.args += (next_value, values[0])
        variables, numbers = [variable for variable, _ in changes], range(start, self._count + 1)
        self.statements.append(
            Loop(variables, statements + counting, at_most, numbers, body, values, passes)
        )
        return values

    def branch(
        self,
        flag: Symbol,
        if_any: Callable[[], Sequence[Symbol]],
        if_none: Callable[[], Sequence[Symbol]],
    ) -> list[Symbol]:
        (taken, these), (skipped, those) = self._scoped(if_any), self._scoped(if_none)
        values = [
            a if a is b else self._new("merged", (a, b, flag), a.is_flag)
            for a, b in zip(these, those)
        ]
        variables = [value for value, a in zip(values, these) if value is not a]
        self.statements.append(Branch(variables, flag, taken, skipped))
        return values

    def query(self, name: str, arguments: Sequence[Symbol], results: int) -> list[Symbol]:
        variables = [self._new("found", tuple(arguments), False) for _ in range(results)]
        self.statements.append(Query(variables, name))
        return variables

    def _scoped(
        self, function: Callable[..., _Result], *arguments: Any
    ) -> tuple[list[Statement], _Result]:
        """What a block computes goes out of scope with it, so nothing later may reuse it."""
        outside = self.statements, self._known
        self.statements, self._known = [], dict(self._known)
        result, inside = function(*arguments), self.statements
        self.statements, self._known = outside
        return inside, result

    def _record(
        self, op: str, args: tuple[Symbol, ...] = (), value: Any = None, is_flag: bool = False
    ) -> Symbol:
        key = (op, args, value)
        symbol = self._known.get(key)
        if symbol is None:
            symbol = self._known[key] = self._new(op, args, is_flag, value)
            self.statements.append(symbol)
        return symbol

    def _new(self, op: str, args: tuple[Symbol, ...], is_flag: bool, value: Any = None) -> Symbol:
        self._count += 1
        if self._count % 1024 == 0:
            check_trace(self._count)
        return Symbol(self, self._count, op, args, value, is_flag)


def needed_for(results: Iterable[Symbol], known: Iterable[Symbol] = ()) -> set[Symbol]:
    """``results``, ``known``, and all that the results depend on other than through ``known``."""
    needed, waiting = set(known), list(results)
    while waiting:
        symbol = waiting.pop()
        if symbol not in needed:
            needed.add(symbol)
            # A surrogate is read only by the gradient's own statements.
            waiting.extend(symbol.args[symbol.op == "with_gradient_of" :])
    return needed
