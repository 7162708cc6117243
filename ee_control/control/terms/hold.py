"""``hold`` prevents sag under load: while an axis's action is exactly zero, its goal stays fixed.

The first zero action aims at the tip, so the hand stops where it would without the setting.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ee_control.control.actions import PoseTarget
from ee_control.control.parameters import Numeric, Param, Use, read_switch
from ee_control.control.term import GOAL, Row, Spec, Stage, State, Term, Tip
from ee_control.mechanics.kinematics import Pose, move_between
from ee_control.program.arrays import Array, joined, pieces
from ee_control.program.fields import Values

HOLD = Param(
    "hold",
    "Keep the goal along an axis whose action is zero, so that a load does not sag. By default "
    "it is on in the delta modes and the impedance mode, unless other joints carry the arm.",
    Use.MODES,
    wanted="True, False or None",
    reader=read_switch,
)
HELD_AXES = "held_axes"
"""For each tip, ``(4,)``: 1 where the last action was zero along x, y, z and in its rotation."""


@dataclass(frozen=True)
class Hold(Term):
    is_default: bool = False
    """Stock has no such goal. So by default it is not in recordings, and does not pull back an
    arm whose joints someone has placed."""

    stage = Stage.GOAL

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        is_default = spec[HOLD.name] is None and Hold in spec.preset.terms
        # In an arm that other joints carry, it would undo their motion.
        is_on = bool(spec[HOLD.name]) or (is_default and not spec.arm.is_carried)
        if spec.use & Use.TORQUE_MODES:
            return HoldForTorques(spec.arm, is_default, is_on)
        from_tip = spec.command.relative and not spec.command.from_last_goal
        return cls(spec.arm, is_default) if is_on and from_tip and spec.keeps_state else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {}

    @property
    def states(self) -> tuple[State, ...]:
        tips, is_recorded = self.arm.tips, not self.is_default
        axes = State(HELD_AXES, 4 * tips, saved_as=HELD_AXES, is_recorded=is_recorded)
        return (
            State(GOAL, 7 * tips, "tool_pose", "held_pose", is_recorded=is_recorded),
            axes._replace(resets_when_placed=self.is_default),
        )

    def _was_zero(self, row: Row, tip: Tip) -> Array:
        return pieces(row.last(self.states[1]), self.arm.tips)[tip.number]

    def goal(self, row: Row, target: PoseTarget, tip: Tip) -> PoseTarget:
        xp = row.xp
        moved = xp.concat([target.translation, xp.stack([xp.sum(xp.abs(target.turn[1:]))])])
        is_zero = ~xp.not_equal(moved, 0.0)
        row.for_update.setdefault(Hold, []).append(xp.where(is_zero, 1.0, 0.0))
        keeps = is_zero & xp.not_equal(self._was_zero(row, tip), 0.0)
        goal = Pose(
            xp.where(keeps[:3], tip.last_goal.position, target.goal.position),
            xp.where(keeps[3], tip.last_goal.quaternion, target.goal.quaternion),
        )
        # The other axes keep the action's own move, which going through the goal would round.
        translation, turn = move_between(xp, tip.pose, goal)
        return PoseTarget(
            goal,
            xp.where(keeps[:3], translation, target.translation),
            xp.where(keeps[3], turn, target.turn),
        )

    def update(self, row: Row, outputs: Values) -> Values:
        return {HELD_AXES: joined(row.xp, row.for_update[Hold])}


@dataclass(frozen=True)
class HoldForTorques(Hold):
    """As in robosuite, the orientation is always kept, from the first zero action on."""

    keeps_position: bool = False

    @property
    def states(self) -> tuple[State, ...]:
        axes = State(HELD_AXES, 4, saved_as="zero_axes", resets_when_placed=self.is_default)
        return State(GOAL, 7, "tool_pose", "goal_pose"), axes

    def _was_zero(self, row: Row, tip: Tip) -> Array:
        may_keep = row.xp.constant((float(self.keeps_position),) * 3 + (0.0,))
        always = row.xp.constant((0.0, 0.0, 0.0, 1.0))
        return row.xp.add_product(always, may_keep, super()._was_zero(row, tip))
