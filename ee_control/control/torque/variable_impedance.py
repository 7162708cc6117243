"""Stiffness and feed-forward force as a part of the action, after its pose.

    stiffness = (1 + a[:6]) · the setting stiffness
    force     = a[6:] · max_feedforward_force + the setting feedforward_wrench's force

The nine numbers are clipped to [-1, 1], so zeros give the plain impedance mode.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from ee_control.control.actions import PoseTarget
from ee_control.control.parameters import POSITIVE, Numeric, Use
from ee_control.control.term import Preset, Row, Spec, Stage, State, Term, Tip
from ee_control.control.terms.hold import Hold
from ee_control.control.torque import parameters
from ee_control.control.torque.axes import ComplianceAxes
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose
from ee_control.program.arrays import Array, Arrays, is_not_finite
from ee_control.program.fields import Values

IN_ACTION = State("stiffness_and_force", 9, saved_as="stiffness_and_force")
"""That part of the last action, clipped. It acts until the next."""


@dataclass(frozen=True)
class VariableImpedance(Term):
    in_tool_axes: bool = False

    stage, rank = Stage.GOAL, 1  # After the hold.
    param = Numeric(
        "max_feedforward_force",
        "Newtons for a force action of 1, in variable_impedance_ee_delta_pose.",
        Use.TORQUE_MODES,
        20.0,
        valid=POSITIVE,
    )

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm, parameters.in_tool_axes(spec)) if cls in spec.preset.terms else None

    @property
    def states(self) -> tuple[State, ...]:
        return (IN_ACTION,)

    def goal(self, row: Row, target: PoseTarget, tip: Tip) -> PoseTarget:
        """Along an axis that had no stiffness, a held goal follows the hand. The spring would
        otherwise come back stretched by all that the hand has moved meanwhile."""
        xp = row.xp
        is_limp = xp.less_equal(row.last(IN_ACTION)[:6], -1.0)
        axes, turn = ComplianceAxes(xp, tip.pose, self.in_tool_axes), target.turn
        move = xp.concat([target.translation, rotations.to_vector_and_half_angle(xp, turn)[0]])
        held = move * xp.take(row.for_update[Hold][0], (0, 1, 2, 3, 3, 3))
        slack = axes.to_base(xp.where(is_limp, axes.from_base(held), 0.0))

        is_turned = xp.any(xp.not_equal(slack[3:], 0.0))
        turn = xp.where(is_turned, rotations.from_rotation_vector(xp, (move - slack)[3:]), turn)
        turned = rotations.multiply(xp, turn, rotations.normalize(xp, tip.pose.quaternion))
        quaternion = xp.where(is_turned, turned, target.goal.quaternion)
        goal = Pose(target.goal.position - slack[:3], quaternion)
        return PoseTarget(goal, target.translation - slack[:3], turn)

    def update(self, row: Row, outputs: Values) -> Values:
        return {IN_ACTION.name: row.values[IN_ACTION.name]}


def action_width(preset: Preset) -> int:
    """How many numbers follow the pose in a preset's action."""
    return IN_ACTION.width if VariableImpedance in preset.terms else 0


def split_action(xp: Arrays, action: Array) -> Values:
    """The pose's part, which is NaN unless the rest is finite; and that rest, clipped."""
    pose, own = action[: -IN_ACTION.width], action[-IN_ACTION.width :]
    is_bad = xp.any(is_not_finite(xp, own))
    return {
        "action": xp.where(is_bad, math.nan, pose),
        IN_ACTION.name: xp.clamp(xp.where(is_bad, 0.0, own), -1.0, 1.0),
    }


def stiffness_and_wrench(row: Row) -> tuple[Array, Array | None]:
    """Each ``(6,)``: the settings, as the last action has changed them if it has a say."""
    xp, stiffness = row.xp, row[parameters.STIFFNESS]
    wrench = row.values.get(parameters.FEEDFORWARD_WRENCH.name)
    if (own := row.values.get(IN_ACTION.input.name)) is None:
        return stiffness, wrench
    own = xp.clamp(own, -1.0, 1.0)  # A restored state may hold anything.
    pressed = xp.concat([own[6:] * row[VariableImpedance.param], xp.constant((0.0,) * 3)])
    return stiffness * (1.0 + own[:6]), pressed if wrench is None else wrench + pressed
