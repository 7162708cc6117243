"""The target modes' virtual target, and the anti-windup that keeps it near the hand.

A target that the arm cannot reach is reset to the pose that it can, and one that a contact blocks
leads the hand by one full action at most.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ee_control.control.actions import PoseTarget
from ee_control.control.parameters import (
    Numeric,
    supplied,
)
from ee_control.control.problem import (
    Bounds,
    Problem,
    Task,
)
from ee_control.control.term import GOAL, Result, Row, Spec, Stage, State, Term, Tip
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Pose, move_between
from ee_control.program.arrays import Array, Arrays, pieces
from ee_control.program.fields import Values

# Metres, then radians. A goal that is missed by less counts as reachable.
_REACHED = (1e-3, 1e-2)
# How far a rate-limited target may lead. Two of ManiSkill's full actions take up the first. The
# second stays well short of a half turn, at which the shortest way to the goal would flip.
_MAX_LEAD = (0.2, 1.0)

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
_NO_BOUND = 1e6


class VirtualTarget(Term):
    """Each move starts at the last goal, rather than at the tip."""

    stage, rank = Stage.GOAL, -1

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        return cls(spec.arm) if spec.command.from_last_goal else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {}

    @property
    def states(self) -> tuple[State, ...]:
        return (State(GOAL, 7 * self.arm.tips, "tool_pose", "target_pose", is_observed=True),)


def _winds_up(kind: type[Term], spec: Spec) -> bool:
    return kind in spec.preset.terms and spec.command.relative and spec.command.from_last_goal


@dataclass(frozen=True)
class AntiWindup(Term):
    """A target that only a step bound or a velocity limit holds back may run some way ahead."""

    keeps_orientation: bool = False
    """As no action could turn it back."""

    stage = Stage.GOAL

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        keeps = spec.command.rotation == "keep_orientation" or bool(spec["keeps_orientation"])
        return cls(spec.arm, keeps) if _winds_up(cls, spec) else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {}

    def remembered_goals(self, row: Row, result: Result) -> Sequence[Pose]:
        """Only a velocity limit or an obstacle makes the filtered move's miss count: a step that
        is merely scaled down still gets there."""
        xp, (problem, tips, goals, solved, move, error_at, bounded) = row.xp, result
        assert move.box is not None
        task, miss = Task(xp, problem), error_at(solved.q)
        may_lead = solved.may_be_reachable | _is_step_bound(xp, problem, solved.q, move.box)
        if move.is_slowed is not None:
            miss = xp.where(move.is_slowed, error_at(move.target), miss)
            may_lead = may_lead | move.is_slowed
        if move.is_blocked is not None:
            miss = xp.where(move.is_blocked, error_at(move.target), miss)
            may_lead = xp.unless(may_lead, move.is_blocked)
        miss, kept = task.unweighted(miss), []
        misses = zip(pieces(miss, len(tips)), pieces(task.lengths(miss), len(tips)))
        for goal, tip, each in zip(goals, tips, misses):
            # A turn that the hand has not followed must not walk the target away.
            pulled = _pulled_back(xp, goal, *each, may_lead)
            undoes = problem.mostly_turns & xp.any(xp.not_equal(pulled.position, goal.position))
            goal = pulled._replace(
                position=xp.where(undoes, tip.last_goal.position, pulled.position)
            )
            # The pose that the joints reach need not be one that is allowed as a goal.
            goal = bounded(goal, tip.pose)
            turn = (tip.last_goal if self.keeps_orientation else goal).quaternion
            kept.append(Pose(goal.position, turn))
        return kept


def _is_step_bound(xp: Arrays, problem: Problem, q: Array, box: Bounds) -> Array:
    """Whether the step bound, rather than a limit, holds one of the ``(N,)`` joints back."""
    lower, upper = problem.inner_limits
    below = xp.less_equal(q, box.lower) & xp.less(lower, box.lower)
    return xp.any(below | (xp.less_equal(box.upper, q) & xp.less(box.upper, upper)))


def _pulled_back(xp: Arrays, goal: Pose, error: Array, lengths: Array, may_lead: Array) -> Pose:
    """``error`` is the ``(6,)`` twist from the pose that the joint targets reach to ``goal``, and
    ``lengths`` has those of its two halves."""
    allowed = xp.where(may_lead, xp.constant(_MAX_LEAD), 0.0)
    too_far = xp.less(xp.maximum(allowed, xp.constant(_REACHED)), lengths)

    def shortened() -> tuple[Array, ...]:
        share = allowed / lengths - 1.0
        back = rotations.from_rotation_vector(xp, share[1] * error[3:])
        return (
            xp.where(too_far[0], goal.position + share[0] * error[:3], goal.position),
            xp.where(too_far[1], rotations.multiply(xp, back, goal.quaternion), goal.quaternion),
        )

    return Pose(*xp.only_if(too_far, shortened, lambda: goal))


class _LastStep(NamedTuple):
    """What one tip remembers. Zeros stand for no last step."""

    tip: Array
    """``(7,)``"""
    goal: Array
    """``(7,)``"""
    stalled_s: Array
    """``(6,)``: for how long it has stalled along, then about, each base axis."""


class BlockedTarget(Term):
    """The controller sees no contact. But a drive with stiffness k and damping d trails its target
    by d / k times its speed, and a hand that trails much further than that is pressing on
    something. Each base axis is bounded by itself, so a hand that presses down can still slide.
    """

    stage = Stage.GOAL
    param = supplied("full_action_and_lag", (0.1, 0.2, 0.01))
    """A full action's metres and radians, then the drives' lag in control steps."""

    @classmethod
    def given_for(cls, metres: float, radians: float | None, lag_steps: float) -> dict[str, Any]:
        """Without a rotation in the action, nothing could turn the target back."""
        # The target jumps once in each step, which adds half a step.
        value = metres, math.inf if radians is None else radians, lag_steps + 0.5
        return {cls.param.name: tuple(min(x, _NO_BOUND) for x in value)}

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        is_on = _winds_up(cls, spec) and not spec.is_set("max_target_lead")
        return cls(spec.arm) if is_on else None

    @property
    def states(self) -> tuple[State, ...]:
        """The joint targets, then each tip's ``_LastStep``."""
        return (State("contact", self.arm.joints + 20 * self.arm.tips),)

    def probe_state(self, values: dict[str, Any]) -> None:
        steps, goals = values[self.states[0].input.name], values[f"last_{GOAL}"]
        for tip in range(self.arm.tips):  # Or each goal would count as new.
            first = self.arm.joints + 20 * tip + 7
            steps[:, first : first + 7] = goals[:, 7 * tip : 7 * tip + 7]

    def goal(self, row: Row, target: PoseTarget, tip: Tip) -> PoseTarget:
        xp, joints, state = row.xp, self.arm.joints, row.last(self.states[0])
        own = pieces(state[joints:], self.arm.tips)[tip.number]
        last = _LastStep(own[:7], own[7:14], own[14:])
        lead = _twist(xp, *move_between(xp, tip.pose, tip.last_goal))
        trail = xp.dot(tip.jacobian_t, (state[:joints] - row.values["q"][:joints])[:, None])
        stalled = _stalled_s(xp, row[self.param], row.period_s, last, tip.pose, lead, trail)
        # A goal that was reset, restored or assigned has not had a step to move the hand.
        as_given = pieces(row.values[f"last_{GOAL}"], self.arm.tips)[tip.number]
        stalled = xp.where(xp.any(xp.not_equal(last.goal, as_given)), 0.0, stalled)
        row.for_update.setdefault(BlockedTarget, []).append((tip.pose, stalled))
        return _held_back(xp, row[self.param], stalled, target, tip.pose, lead)

    def update(self, row: Row, outputs: Values) -> Values:
        each = zip(row.for_update[BlockedTarget], pieces(outputs[GOAL], self.arm.tips))
        steps = (part for (tip, stalled), goal in each for part in (*tip, goal, stalled))
        return {self.states[0].name: row.xp.concat([outputs["q_target"], *steps])}


def _stalled_s(
    xp: Arrays, value: Array, period_s: Array, last: _LastStep, tip: Pose, lead: Array, trail: Array
) -> Array:
    """``_LastStep.stalled_s`` as of now. ``lead`` and ``trail`` are ``(6,)`` twists from the tip:
    to the last goal, and to the last joint targets."""
    full, lag_steps = _full_action(xp, value), value[2]
    toward = xp.where(xp.less(lead, xp.constant(0.0)), -1.0, 1.0)
    travel = _twist(xp, *move_between(xp, Pose(last.tip[:3], last.tip[3:]), tip))
    lag, trail = lag_steps * xp.abs(travel), toward * trail - _LEAST_TRAIL
    whole = xp.take(xp.stack([xp.largest(lag[:3]), xp.largest(lag[3:])]), (0, 0, 0, 1, 1, 1))
    begins = xp.less(xp.maximum(_STALLED * lag, _OF_WHOLE_SPEED * whole), trail)
    lasts = xp.less(_STILL_STALLED * lag_steps * xp.maximum(toward * travel, 0.0), trail)
    is_stalled = begins | (lasts & _is_blocked(xp, last.stalled_s))
    is_stalled = is_stalled & xp.less(_LEAST_LEAD * full, xp.abs(lead))
    # One step alone can be a turning point, however long it is.
    counted = xp.minimum(period_s, 0.05)
    return xp.where(is_stalled, xp.minimum(last.stalled_s + counted, 1.0), 0.0)


def _held_back(
    xp: Arrays, value: Array, stalled: Array, target: PoseTarget, tip: Pose, lead: Array
) -> PoseTarget:
    """``target``, but bounded along the axes that have ``stalled`` for long enough."""
    wanted = _twist(xp, target.translation, target.turn)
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


def _twist(xp: Arrays, translation: Array, turn: Array) -> Array:
    """``(6,)`` metres, then a rotation vector."""
    return xp.concat([translation, rotations.to_vector_and_half_angle(xp, turn)[0]])


def _full_action(xp: Arrays, value: Array) -> Array:
    return xp.take(value, (0, 0, 0, 1, 1, 1))


def _is_blocked(xp: Arrays, stalled: Array) -> Array:
    return xp.less(xp.constant(_PATIENCE_S), stalled)
