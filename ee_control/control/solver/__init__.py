"""Inverse kinematics for one control step: one solver for each preset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable

from ee_control.control.problem import Request, Solved
from ee_control.control.term import Spec
from ee_control.mechanics.kinematics import Model
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Numbers, Values


@dataclass(frozen=True, eq=False)
class Solver:
    solve: Callable[[Arrays, Values, Sequence[Model], Request], Solved]
    uniforms: Callable[[Spec, float], Numbers]
    """Its fields' values, for a dtype with this machine epsilon."""
    probe_values: Numbers
    """The same fields. Few, well-damped iterations, as long searches amplify rounding."""
    takes_one_step: bool = False
    """Whether it reads only the move, as Euler angles, and never looks at where that leads."""


def tolerance_m(spec: Spec, eps: float) -> float:
    """The stopping distance, by default well above the dtype's rounding."""
    return float(spec["tolerance"] or (1e-5 if eps > 1e-10 else 1e-11))
