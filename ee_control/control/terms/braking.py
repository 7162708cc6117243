"""Under collision avoidance, keep simulated joints slow enough to brake.

Drives follow the checked line to their targets only while their force limits allow. A goal that
stays far ahead, as at a high control rate, takes them past that speed, and they coast for
decimetres. So the further the joints have lately travelled, the shorter a move may be.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ee_control.control.parameters import Numeric
from ee_control.control.problem import JointMove, Problem
from ee_control.control.term import Row, Spec, Stage, State, Term
from ee_control.program.fields import Values

_LATELY_S = 0.1
# With ManiSkill's gains this lead is 4 rad/s. At half of that speed, a move may be twice as long.
_STEADY_LEAD_RAD = 0.4


@dataclass(frozen=True)
class Braking(Term):
    stage, rank = Stage.FILTER, 0

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm) if spec.keeps_state and spec.collision_model is not None else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {}

    @property
    def states(self) -> tuple[State, ...]:
        """The measured joints through a low-pass filter. They trail by speed times its lag."""
        return (State("trailing_joints", self.arm.joints, "joints", resets_when_placed=True),)

    def filter(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        xp, change = row.xp, move.target - move.measured
        behind = move.measured - row.last(self.states[0])
        kept = _LATELY_S / (_LATELY_S + row.period_s)
        row.for_update[Braking] = [move.measured - kept * behind]
        haste = xp.minimum(kept * xp.largest(xp.abs(behind)), _STEADY_LEAD_RAD)
        excess = xp.largest(xp.abs(change)) * haste * _STEADY_LEAD_RAD**-2
        is_slowed = xp.less(xp.constant(1.0), excess)
        target = xp.where(is_slowed, move.measured + change / xp.maximum(excess, 1.0), move.target)
        return move._replace(target=target, is_slowed=is_slowed)

    def update(self, row: Row, outputs: Values) -> Values:
        return {self.states[0].name: row.for_update[Braking][0]}
