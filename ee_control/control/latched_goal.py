"""The setting ``hold``, which prevents sag under load: while an axis's action is exactly zero, its
goal stays fixed."""

from __future__ import annotations

from ee_control.control.command import PoseTarget
from ee_control.mechanics.forward_kinematics import Pose, move_between
from ee_control.program.arrays import Array, Arrays


def latched(
    xp: Arrays, target: PoseTarget, tip: Pose, last_goal: Pose, was_zero: Array
) -> tuple[PoseTarget, Array]:
    """The target, and ``(4,)`` ones and zeros for the next step's ``was_zero``: whether the action
    is zero along x, y and z, and in its rotation.

    The first zero action aims at the tip, so the hand stops where it would without the setting.
    """
    moved = xp.concat([target.translation, xp.stack([xp.sum(xp.abs(target.turn[1:]))])])
    is_zero = ~xp.not_equal(moved, 0.0)
    keeps = is_zero & xp.not_equal(was_zero, 0.0)
    goal = Pose(
        xp.where(keeps[:3], last_goal.position, target.goal.position),
        xp.where(keeps[3], last_goal.quaternion, target.goal.quaternion),
    )
    # The other axes keep the action's own move, which going through the goal would round.
    translation, turn = move_between(xp, tip, goal)
    move = (
        xp.where(keeps[:3], translation, target.translation),
        xp.where(keeps[3], turn, target.turn),
    )
    return PoseTarget(goal, *move), xp.where(is_zero, 1.0, 0.0)
