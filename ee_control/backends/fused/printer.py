"""Print a trace as the statements of one C function, valid for vector lanes and CUDA alike.

Only numbers and names made here reach the text: nothing that a user wrote does.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ee_control.backends.fused.trace import Loop, Symbol

# Ending a block costs a little speed, so this is above the length of a seven-joint arm's loop.
_STATEMENTS_PER_BLOCK = 1600
_SPELLINGS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "ee_not({})",
    "less": "ee_less({}, {})",
    "less_equal": "ee_less_equal({}, {})",
    "where": "ee_where({}, {}, {})",
    "minimum": "ee_minimum({}, {})",
    "maximum": "ee_maximum({}, {})",
    "abs": "ee_abs({})",
    "sqrt": "ee_sqrt({})",
    "sin": "ee_sin({})",
    "cos": "ee_cos({})",
    "atan2": "ee_atan2({}, {})",
}


def print_body(statements: Sequence[Symbol | Loop], results: Sequence[Symbol]) -> str:
    """Statements that read ``in`` and ``parameter`` and write ``results`` to ``out``.

    A flag is written as 1 or 0. Whatever no result depends on is left out.
    """
    conditions = [s.variables[0] for s in statements if isinstance(s, Loop)]
    lines = list(_block(statements, _needed([*results, *conditions]), "    "))
    for slot, result in enumerate(results):
        value = _name(result)
        value = f"ee_where({value}, EE_REAL(1), EE_REAL(0))" if result.is_flag else value
        lines.append(f"    out[{slot}] = {value};")
    return "\n".join(lines)


def _needed(results: Sequence[Symbol]) -> set[Symbol]:
    needed, waiting = set(), list(results)
    while waiting:
        symbol = waiting.pop()
        if symbol not in needed:
            needed.add(symbol)
            waiting.extend(symbol.args)
    return needed


def _block(statements: Sequence[Symbol | Loop], needed: set[Symbol], pad: str) -> Iterator[str]:
    kept = [s for s in statements if isinstance(s, Loop) or (s in needed and s.op != "constant")]
    for count, statement in enumerate(kept, start=1):
        if isinstance(statement, Loop):
            yield from _loop(statement, needed, pad)
        else:
            if count % _STATEMENTS_PER_BLOCK == 0:
                yield f"{pad}EE_END_BLOCK(before_{_name(statement)})"
            yield f"{pad}const {_type(statement)} {_name(statement)} = {_expression(statement)};"


def _loop(loop: Loop, needed: set[Symbol], pad: str) -> Iterator[str]:
    variables = [variable for variable in loop.variables if variable in needed]
    changing = [variable for variable in variables if variable.args[1] is not variable]
    inner = pad + "    "
    for variable in variables:
        yield f"{pad}{_type(variable)} {_name(variable)} = {_name(variable.args[0])};"
    yield f"{pad}for (int left = (int)parameter[{loop.at_most.value}]; left > 0; --left) {{"
    yield from _block(loop.body, needed, inner)
    # Two rounds, because one variable's next value may be another's current one.
    for variable in changing:
        yield f"{inner}const {_type(variable)} next_{_name(variable)} = {_name(variable.args[1])};"
    for variable in changing:
        yield f"{inner}{_name(variable)} = next_{_name(variable)};"
    yield f"{inner}if (!ee_any({_name(loop.variables[0])})) break;"
    yield f"{pad}}}"


def _expression(symbol: Symbol) -> str:
    if symbol.op == "input":
        return f"in[{symbol.value}]"
    if symbol.op == "parameter":
        return f"EE_REAL(parameter[{symbol.value}])"
    return _SPELLINGS[symbol.op].format(*map(_name, symbol.args))


def _type(symbol: Symbol) -> str:
    return "flag" if symbol.is_flag else "real"


def _name(symbol: Symbol) -> str:
    if symbol.op != "constant":
        return f"v{symbol.number}"
    if symbol.is_flag:
        return "ee_not(EE_FALSE)" if symbol.value else "EE_FALSE"
    if math.isnan(symbol.value):
        return "EE_REAL(EE_NAN)"
    if math.isinf(symbol.value):
        return "EE_REAL(EE_INFINITY)" if symbol.value > 0 else "EE_REAL(-EE_INFINITY)"
    return f"EE_REAL({symbol.value!r})"
