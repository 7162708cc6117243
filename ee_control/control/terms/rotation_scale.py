"""The radians that a normalised rotation action of 1 stands for."""

from __future__ import annotations

from typing import Any

from ee_control.control.problem import Problem
from ee_control.control.terms.base import Row, Shape, Term
from ee_control.program.arrays import Array, Arrays, is_not_finite


class RotationScale(Term):
    name = "rotation_scale"

    @property
    def shape(self) -> Shape:
        return (3,)

    def per_env_shapes(self) -> list[Shape]:
        return [(1,), (3,)]

    def example(self) -> Any:
        return (0.9, 0.8, 0.7)

    def is_valid(self, xp: Arrays, value: Array, problem: Problem) -> Array:
        return ~is_not_finite(xp, value)

    def set_up(self, row: Row, problem: Problem) -> Problem:
        return problem._replace(rotation_scale=row.value)
