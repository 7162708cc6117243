"""Anti-windup against contacts: a virtual target leads a blocked hand by one full action at most.

The controller sees no contact. But a drive with stiffness k and damping d trails its target by
d / k times its speed, and a hand that trails much further than that is pressing on something. Each
base axis is judged and bounded by itself, so a hand that presses down can still slide.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ee_control.control.command import PoseTarget
from ee_control.control.terms.base import Shape, Term
from ee_control.mechanics import rotations
from ee_control.mechanics.forward_kinematics import Pose, move_between
from ee_control.program.arrays import Array, Arrays

# Inertia and force limits also make a free hand trail. So a contact begins where it trails by this
# many times the lag that its speed along the axis explains, and by about that of its whole speed,
# for these seconds. It lasts while the hand trails by the third factor.
_STALLED, _OF_WHOLE_SPEED, _STILL_STALLED = 8.0, 0.8, 2.0
_PATIENCE_S = (0.099,) * 3 + (0.149,) * 3
_LEAST_TRAIL = 2e-3  # Metres or radians.
_LEAST_LEAD = 0.25  # Of a full action. Less may be sag under a load, before a move starts.
# A heavy load can explain these metres and radians, so such a lead stays unless it is pushed on.
_MOST_SAG = (0.1,) * 3 + (1.0,) * 3
_LEAST_PUSH = 1e-6  # Above rounding.


class BlockedTarget(Term):
    """A full action's metres and radians, then the drives' lag in control steps."""

    name = "blocked_target"

    @property
    def shape(self) -> Shape:
        return (3,)

    def example(self) -> Any:
        return 0.1, 0.2, 0.01


class LastStep(NamedTuple):
    """What one tip remembers. Zeros stand for no last step."""

    tip: Array
    """``(7,)``"""
    goal: Array
    """``(7,)``"""
    stalled_s: Array
    """``(6,)``: for how long it has stalled along, then about, each base axis."""

    @classmethod
    def of(cls, memory: Array) -> LastStep:
        return cls(memory[:7], memory[7:14], memory[14:])


LAST_STEP_WIDTH = 20


def stalled_s(
    xp: Arrays, value: Array, period_s: Array, last: LastStep, tip: Pose, lead: Array, trail: Array
) -> Array:
    """``LastStep.stalled_s`` as of now. ``lead`` and ``trail`` are ``(6,)`` twists from the tip: to
    the last goal, and to the last joint targets."""
    full, lag_steps = _full_action(xp, value), value[2]
    toward = xp.where(xp.less(lead, xp.constant(0.0)), -1.0, 1.0)
    travel = twist(xp, *move_between(xp, Pose(last.tip[:3], last.tip[3:]), tip))
    lag, trail = lag_steps * xp.abs(travel), toward * trail - _LEAST_TRAIL
    whole = xp.take(xp.stack([xp.largest(lag[:3]), xp.largest(lag[3:])]), (0, 0, 0, 1, 1, 1))
    begins = xp.less(xp.maximum(_STALLED * lag, _OF_WHOLE_SPEED * whole), trail)
    lasts = xp.less(_STILL_STALLED * lag_steps * xp.maximum(toward * travel, 0.0), trail)
    is_stalled = begins | (lasts & _is_blocked(xp, last.stalled_s))
    is_stalled = is_stalled & xp.less(_LEAST_LEAD * full, xp.abs(lead))
    # One step alone can be a turning point, however long it is.
    counted = xp.minimum(period_s, 0.05)
    return xp.where(is_stalled, xp.minimum(last.stalled_s + counted, 1.0), 0.0)


def held_back(
    xp: Arrays, value: Array, stalled: Array, target: PoseTarget, tip: Pose, lead: Array
) -> PoseTarget:
    """``target``, but bounded along the axes that have ``stalled`` for long enough."""
    wanted = twist(xp, target.translation, target.turn)
    most = xp.maximum(_full_action(xp, value), xp.abs(wanted - lead))
    is_pushed_on = xp.less(xp.constant(_LEAST_PUSH), xp.abs(wanted) - xp.abs(lead))
    most = xp.where(is_pushed_on, most, xp.maximum(most, xp.constant(_MOST_SAG)))
    is_beyond = _is_blocked(xp, stalled) & xp.less(most, xp.abs(wanted))
    bounded = xp.where(is_beyond, xp.clamp(wanted, -most, most), wanted)

    is_turned = xp.any(is_beyond[3:])
    turn = xp.where(is_turned, rotations.from_rotation_vector(xp, bounded[3:]), target.turn)
    turned = rotations.multiply(xp, turn, rotations.normalize(xp, tip.quaternion))
    goal = Pose(
        xp.where(is_beyond[:3], tip.position + bounded[:3], target.goal.position),
        xp.where(is_turned, turned, target.goal.quaternion),
    )
    return PoseTarget(goal, bounded[:3], turn)


def twist(xp: Arrays, translation: Array, turn: Array) -> Array:
    """``(6,)`` metres, then a rotation vector."""
    return xp.concat([translation, rotations.to_vector_and_half_angle(xp, turn)[0]])


def _full_action(xp: Arrays, value: Array) -> Array:
    return xp.take(value, (0, 0, 0, 1, 1, 1))


def _is_blocked(xp: Arrays, stalled: Array) -> Array:
    return xp.less(xp.constant(_PATIENCE_S), stalled)
