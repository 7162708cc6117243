"""The metres and radians that a normalised action stands for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ee_control.control import actions
from ee_control.control.actions import Command
from ee_control.control.parameters import Numeric, supplied
from ee_control.control.term import Row, Spec, Stage, Term
from ee_control.program.arrays import Array, pieces

BOUNDS = ("action_low", "action_high")
ROTATION_SCALE = Numeric("rotation_scale", example=(0.9, 0.8, 0.7), shorter_rows=((1,),))


class ActionRange(Term):
    stage = Stage.DECODE

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm) if spec.command.normalized else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        command, width = spec.command, spec.command.width * self.arm.tips
        params = [supplied(name, (x,) * width) for name, x in zip(BOUNDS, (-0.3, 0.4))]
        params += [ROTATION_SCALE] * (command.width > 3 and not command.clips_each_axis)
        return {param: spec[param.name] for param in params}


def scaled_action(row: Row, command: Command, action: Array, tip: int, tips: int) -> Array:
    """One tip's action in metres and radians."""
    bounds = (pieces(row.values[name], tips)[tip] for name in BOUNDS if command.normalized)
    return actions.scaled(row.xp, command, row.values.get(ROTATION_SCALE.name), action, *bounds)
