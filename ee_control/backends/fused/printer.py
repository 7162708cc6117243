"""Print a trace as the statements of one C function, valid for vector lanes and CUDA alike.

Only numbers and names made here reach the text: nothing that a user wrote does.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

from ee_control.backends.fused.graph import Branch, Loop, Query, Statement, Symbol, needed_for

# Ending a block costs a little speed, so this is above the length of a seven-joint arm's loop.
_STATEMENTS_PER_BLOCK = 1600
_STATEMENTS_PER_SHORT_BLOCK = 12  # These end only in a long kernel: see cpu.py.
_SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "ee_not({})",
    "less": "ee_less({}, {})",
    "less_equal": "ee_less_equal({}, {})",
    "not_equal": "ee_not_equal({}, {})",
    "where": "ee_where({}, {}, {})",
    "minimum": "ee_minimum({}, {})",
    "maximum": "ee_maximum({}, {})",
    "abs": "ee_abs({})",
    "sqrt": "ee_sqrt({})",
    "sin": "ee_sin({})",
    "cos": "ee_cos({})",
    "atan2": "ee_atan2({}, {})",
    "with_gradient_of": "{1}",
}


def print_body(statements: Sequence[Statement], results: Sequence[Symbol]) -> str:
    """Statements that read ``in`` and ``parameter`` and write ``results`` to ``out``.

    A flag is written as 1 or 0. Whatever no result depends on is left out.
    """
    printer = Printer(results)
    return "\n".join([*printer.block(statements), *printer.stores()])


class Printer:
    def __init__(self, results: Sequence[Symbol]) -> None:
        self._results, self.needed = results, needed_for(results)

    def computed_by(self, statement: Statement) -> list[Symbol]:
        symbols = [statement] if isinstance(statement, Symbol) else statement.variables
        return [symbol for symbol in symbols if symbol in self.needed]

    def block(self, statements: Sequence[Statement]) -> Iterator[str]:
        statements = list(filter(self.computed_by, statements))
        for count, statement in enumerate(statements, start=1):
            if isinstance(statement, Loop):
                yield from indented(self._loop(statement))
            elif isinstance(statement, Branch):
                yield from indented(self._branch(statement))
            elif isinstance(statement, Query):
                yield from indented(self._query(statement))
            else:
                name = name_of(statement)
                if count % _STATEMENTS_PER_BLOCK == 0:
                    yield f"    EE_END_BLOCK(before_{name})"
                elif count % _STATEMENTS_PER_SHORT_BLOCK == 0:
                    yield f"    EE_END_SHORT_BLOCK(before_{name})"
                yield f"    const {type_of(statement)} {name} = {_expression(statement)};"

    def stores(self) -> Iterator[str]:
        for slot, result in enumerate(self._results):
            value = name_of(result)
            value = f"ee_where({value}, EE_REAL(1), EE_REAL(0))" if result.is_flag else value
            yield f"    out[{slot}] = {value};"

    def _branch(self, branch: Branch) -> Iterator[str]:
        variables = self.computed_by(branch)
        yield from (f"{type_of(variable)} {name_of(variable)};" for variable in variables)
        openings = (f"if (EE_RARELY(ee_any({name_of(branch.flag)}))) {{", "} else {")
        for side, statements in enumerate((branch.taken, branch.skipped)):
            yield openings[side]
            yield from self.block(statements)
            yield from (f"    {name_of(v)} = {name_of(v.args[side])};" for v in variables)
        yield "}"

    def _query(self, query: Query) -> Iterator[str]:
        first, count = name_of(query.variables[0]), len(query.variables)
        arguments = ", ".join(map(name_of, query.variables[0].args)) or "EE_REAL(0)"
        yield f"real {first}_in[] = {{{arguments}}}, {first}_out[{count}];"
        yield f"EE_QUERY({query.name}, {first}_in, {first}_out)"
        for index, variable in enumerate(query.variables):
            if variable in self.needed:
                yield f"const real {name_of(variable)} = {first}_out[{index}];"

    def _loop(self, loop: Loop) -> Iterator[str]:
        yield from declarations(self.computed_by(loop))
        yield from self.passes(loop)

    def read_from(self, loop: Loop) -> set[Symbol]:
        """What the loop and all that follows it read, but for its changing variables' starts."""
        read, variables = set(self._results), set(loop.variables)
        for x in self.needed:
            if x.number >= loop.numbers.start:
                is_changing = x in variables and x.args[1] is not x
                read.update(x.args[is_changing or x.op == "with_gradient_of" :])
        return read

    def passes(self, loop: Loop) -> Iterator[str]:
        yield f"for (int left = (int)parameter[{loop.at_most.value}]; left > 0; --left) {{"
        yield from self.one_pass(loop)
        yield "}"

    def one_pass(self, loop: Loop) -> Iterator[str]:
        """The last pass leaves before it computes what only another pass would read."""
        variables = self.computed_by(loop)
        read_outside = {x for s in self.needed if s.number not in loop.numbers for x in s.args}
        read_outside &= self.needed
        kept = [v for v in variables if v in read_outside or v in self._results]
        early = needed_for([v.args[1] for v in (variables[0], *kept)], known=variables)
        for statement in reversed(loop.body):
            if not early.isdisjoint(computed := self.computed_by(statement)) and computed[1:]:
                early = needed_for(computed, known=early)
        is_early = [not early.isdisjoint(self.computed_by(s)) for s in loop.body]

        yield from self.block(list(compress(loop.body, is_early)))
        yield f"    if (!ee_any({name_of(variables[0].args[1])})) {{"
        yield from indented(indented([*_advance(kept), "break;"]))
        yield "    }"
        yield from self.block([s for s, done in zip(loop.body, is_early) if not done])
        yield from indented(_advance(variables))


def declarations(variables: Iterable[Symbol]) -> Iterator[str]:
    """Of a loop's variables, with their first values."""
    return (f"{type_of(v)} {name_of(v)} = {name_of(v.args[0])};" for v in variables)


def _advance(variables: Sequence[Symbol]) -> Iterator[str]:
    """In two rounds, because one variable's next value may be another's current one."""
    changing = [v for v in variables if v.args[1] is not v]
    yield from (f"const {type_of(v)} next_{name_of(v)} = {name_of(v.args[1])};" for v in changing)
    yield from (f"{name_of(v)} = next_{name_of(v)};" for v in changing)


def indented(lines: Iterable[str]) -> Iterator[str]:
    return ("    " + line for line in lines)


def _expression(symbol: Symbol) -> str:
    if symbol.op == "input":
        return f"in[{symbol.value}]"
    if symbol.op == "parameter":
        return f"EE_REAL(parameter[{symbol.value}])"
    return _SPELLINGS[symbol.op].format(*map(name_of, symbol.args))


def type_of(symbol: Symbol) -> str:
    return "flag" if symbol.is_flag else "real"


def name_of(symbol: Symbol) -> str:
    if symbol.op != "constant":
        return f"v{symbol.number}"
    if symbol.is_flag:
        return "ee_not(EE_FALSE)" if symbol.value else "EE_FALSE"
    if math.isnan(symbol.value):
        return "EE_REAL(EE_NAN)"
    if math.isinf(symbol.value):
        return "EE_REAL(EE_INFINITY)" if symbol.value > 0 else "EE_REAL(-EE_INFINITY)"
    return f"EE_REAL({symbol.value!r})"


# Print a trace whose loop can set its unfinished rows aside, and resume them side by side.
#
# On a CPU one slow row would hold all the lanes of its vector. ``c/cpu_queues.h`` decides when rows
# are set aside, and keeps them. This file lists the values that they must take with them.


class Resumable(NamedTuple):
    body: str
    saved_width: int = 0
    """How many values a row takes with it."""
    first_check: int = 4
    """After this many passes, which most rows do not outlast, the others may be set aside."""
    queues: int = 3
    """There is one for that check, and one for each doubling of the passes."""


def print_resumable(statements: Sequence[Statement], results: Sequence[Symbol]) -> Resumable:
    """``print_body`` with one loop resumable: one that checks collisions, or else the first."""
    printer = Printer(results)
    statements = [x for x in statements if printer.computed_by(x)]
    places = [i for i, x in enumerate(statements) if isinstance(x, Loop)]
    if not places:
        return Resumable("\n".join([*printer.block(statements), *printer.stores()]))
    place = max(places, key=lambda i: _checks_collisions(statements[i]))
    before, loop, after = statements[:place], statements[place], statements[place + 1 :]
    assert isinstance(loop, Loop)

    shared = _shared_by_all_rows(before)
    variables = printer.computed_by(loop)
    changing = [v for v in variables if v.args[1] is not v]
    read_later = printer.read_from(loop)
    own = [x for x in before if not (isinstance(x, Symbol) and x in shared)]
    fixed = [symbol for x in own for symbol in printer.computed_by(x) if symbol in read_later]
    names = [*(f"kept_{name_of(x)}" for x in fixed), *map(name_of, changing)]
    saved = list(zip(names, map(type_of, (*fixed, *changing))))

    def lines() -> Iterator[str]:
        yield from printer.block(list(shared))
        yield from (f"    {kind} {name};" for name, kind in saved)
        yield "    if (EE_RARELY(tile->passes)) {"
        for slot, (name, kind) in enumerate(saved):
            yield f"        {name} = ee_saved_{kind}(tile, {slot});"
        yield "    } else {"
        yield from indented(printer.block(own))
        for name, first in zip(names, (*fixed, *(v.args[0] for v in changing))):
            yield f"        {name} = {name_of(first)};"
        yield "    }"
        yield from (f"    const {type_of(x)} {name_of(x)} = kept_{name_of(x)};" for x in fixed)
        yield from indented(declarations(v for v in variables if v.args[1] is v))
        at_most = f"(int)parameter[{loop.at_most.value}]"
        yield f"    for (int left = {at_most} - tile->passes; left > 0; --left) {{"
        yield from indented(printer.one_pass(loop))
        active = name_of(variables[0])
        yield f"        if (EE_RARELY(ee_sets_aside(tile, {active}, {at_most}, left - 1))) {{"
        yield "            const ee_place place = tile->place;"
        for slot, (name, kind) in enumerate(saved):
            yield f"            ee_save_{kind}(place, {slot}, {name});"
        yield from ("            break;", "        }", "    }")
        yield from printer.block(after)
        yield from printer.stores()

    text = "\n".join(lines())
    # A check costs far more than moving a row, and most rows need only one.
    return (
        Resumable(text, len(saved), 1, 4)
        if _checks_collisions(loop)
        else Resumable(text, len(saved))
    )


def _checks_collisions(loop: Statement) -> bool:
    return isinstance(loop, Loop) and any(isinstance(x, Query) for x in loop.body)


def _shared_by_all_rows(statements: Sequence[Statement]) -> dict[Symbol, None]:
    """In order, those that come from the parameters alone, and so need no saving."""
    shared: dict[Symbol, None] = {}
    for x in statements:
        if not isinstance(x, Symbol) or x.per_row:
            continue
        if all(a.op == "constant" or a in shared for a in x.args):
            shared[x] = None
    return shared


def print_parking(statements: Sequence[Statement], results: Sequence[Symbol], most: int) -> str:
    """``print_body`` for CUDA. Up to ``most`` values wait in shared memory for a loop that checks
    collisions, whose search needs the registers."""
    printer = Printer(results)
    statements = [x for x in statements if printer.computed_by(x)]
    place = next((i for i, x in enumerate(statements) if _checks_collisions(x)), None)
    if place is None:
        return print_body(statements, results)
    before, loop, after = statements[:place], statements[place], statements[place + 1 :]
    assert isinstance(loop, Loop)
    variables, later = printer.computed_by(loop), printer.read_from(loop)
    changing = [v for v in variables if v.args[1] is not v]
    fixed = [x for each in before for x in printer.computed_by(each) if x in later and x.per_row]
    slots = {
        x: slot for slot, x in enumerate([x for x in fixed + changing if not x.is_flag][:most])
    }

    def lines() -> Iterator[str]:
        yield from printer.block(before)
        yield f"    EE_PARKING({len(slots)})"
        for x, slot in slots.items():
            yield f"    EE_PARKED({slot}) = {name_of(x.args[0] if x in changing else x)};"
        yield "    {"
        for x in (*fixed, *variables):
            if (own := x if x in fixed or x in changing else x.args[0]) in slots:
                yield f"    volatile real &{name_of(x)} = EE_PARKED({slots[own]});"
            elif x not in fixed:
                yield from indented(declarations([x]))
        yield from indented(printer.passes(loop))
        yield from printer.block(after)
        yield from printer.stores()
        yield "    }"

    return "\n".join(lines())
