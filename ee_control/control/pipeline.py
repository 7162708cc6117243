"""What a ``StepProgram`` computes for one row: action, goal, solver, joint targets."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Callable

from ee_control.control import anti_windup, blocked_target, diagnostics, implicit_gradient
from ee_control.control.blocked_target import BlockedTarget, LastStep
from ee_control.control.command import PoseTarget, pose_target, scaled
from ee_control.control.latched_goal import latched
from ee_control.control.problem import JointMove, Problem
from ee_control.control.set_up import SetUp, plain_problem, set_up, start_of_search
from ee_control.control.solver import SOLVERS
from ee_control.control.solver.base import Request, Solved, evaluate
from ee_control.control.task import Task
from ee_control.control.terms.base import Term
from ee_control.mechanics import rotations
from ee_control.mechanics.forward_kinematics import Pose, move_between
from ee_control.mechanics.model import Model
from ee_control.program.arrays import Array, Arrays, is_not_finite, joined, pieces
from ee_control.program.fields import Values

if TYPE_CHECKING:
    from ee_control.control.step import StepProgram

_IDENTITY_POSE = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)


class Pipeline:
    def __init__(self, program: StepProgram, xp: Arrays, models: Sequence[Model]) -> None:
        self._program, self._xp, self._models, self._tips = program, xp, models, len(models)
        self._plain_problem = plain_problem(xp, program.arm)
        # Then nothing reads the goal, and torch need not compute it.
        self._takes_action_as_twist = (
            program.preset == "maniskill_gpu"
            and program.command.is_euler_move
            and not (program.diagnose or program.report)
        )

    def __call__(self, values: Values) -> Values:
        xp, program, joints = self._xp, self._program, self._program.arm.joints
        prepared = set_up(xp, self._plain_problem, program.terms, self._models, values)
        problem = prepared.problem

        # Bad numbers are replaced before any arithmetic, so that they reach no gradient either.
        unknown = is_not_finite(xp, values["q"])
        q = xp.where(unknown, 0.0, values["q"])
        invalid = reduce(operator.or_, prepared.is_bad, xp.any(unknown))
        invalid, action, last_goal = self._cleaned(values, invalid)

        measured, start, box = start_of_search(xp, problem, q[:joints])
        tips, jacobians_t = evaluate(xp, self._models, problem, start, q[joints:])
        if program.position_only:
            jacobians_t = [jacobian_t[:, :3] for jacobian_t in jacobians_t]
        before = last_goal or tips
        if not self._takes_action_as_twist:
            before = [self._unit(pose) for pose in before]
        targets, remembered = self._targets(values, prepared, action, tips, before, jacobians_t)

        def null_space(project: Callable[[Array], Array]) -> list[Array]:
            changes = (x.null_space(row, problem, start, project) for x, row in prepared.terms)
            return [change for change in changes if change is not None]

        request = Request(problem, start, q[joints:], box, tips, jacobians_t, targets, null_space)
        if program.stage == "linear":
            found = xp.where(invalid, start, values["q_found"])
            solved = implicit_gradient.linearised(xp, self._models, request, found)
        else:
            solved = SOLVERS[program.preset].solve(xp, values, self._models, request)
        move = JointMove(measured, start, solved.q, q[joints:], box)
        for term, row in prepared.terms:
            move = term.finish(row, problem, move)
        if program.preset == "maniskill_gpu":  # The others reject a step that overflows.
            overflowed = xp.any(is_not_finite(xp, move.target))
            move = move._replace(target=xp.where(overflowed, start, move.target))

        # A joint whose position is unknown cannot stay where it is, and any number would be a jump.
        fallback_q = xp.where(unknown[:joints], math.nan, measured)
        outputs = {"q_target": xp.where(invalid, fallback_q, move.target), "q_found": solved.q}
        error, goals = solved.error, [target.goal for target in targets]
        if (program.diagnose or program.anti_windup) and (
            error is None or move.target is not solved.q
        ):
            error = self._error_at(move.target, request)
        if program.anti_windup:
            goals = self._without_windup(goals, before, problem, solved, move, error)
            goals = [self._within_terms(prepared, *pair) for pair in zip(goals, tips)]
        if program.keep_orientation and program.anti_windup:
            goals = [Pose(new.position, old.quaternion) for new, old in zip(goals, before)]
        if program.diagnose:
            outputs.update(
                diagnostics.of_step(
                    xp, problem, outputs["q_target"], error, solved, values["tolerance"], invalid
                )
            )
            for term, row in prepared.terms:
                own = term.diagnostics(row, move)
                outputs.update({name: xp.where(invalid, math.nan, x) for name, x in own.items()})
        if program.report:
            kept = [self._as_vector(invalid, *pair) for pair in zip(before, goals)]
            outputs.update(goal=joined(xp, kept), q_measured=values["q"][:joints])
            if program.command.latches_goal:
                outputs["memory"] = xp.where(invalid, values["last_memory"], joined(xp, remembered))
            elif program.memory is not None:
                steps = (xp.concat([*tip, *own]) for tip, *own in zip(tips, kept, remembered))
                outputs["memory"] = xp.concat([outputs["q_target"], *steps])
        return outputs

    def _cleaned(self, values: Values, invalid: Array) -> tuple[Array, Array, list[Pose] | None]:
        """Whether the row is invalid; then its action and its last goals, made harmless if so."""
        xp, command, last_goals = self._xp, self._program.command, None
        invalid = invalid | self._is_unusable(values["action"], command.rotation)
        if "last_goal" in values:
            is_lost = self._is_unusable(values["last_goal"], "quaternion")
            poses = xp.where(is_lost, xp.constant(_IDENTITY_POSE * self._tips), values["last_goal"])
            last_goals = [Pose(pose[:3], pose[3:]) for pose in pieces(poses, self._tips)]
            invalid = invalid | is_lost
        harmless = xp.constant(_IDENTITY_POSE[: command.width] * self._tips)
        return invalid, xp.where(invalid, harmless, values["action"]), last_goals

    def _is_unusable(self, pose_like: Array, rotation: str) -> Array:
        xp = self._xp
        unusable = xp.any(is_not_finite(xp, pose_like))
        for pose in pieces(pose_like, self._tips) if rotation == "quaternion" else ():
            unusable = unusable | xp.less(xp.soft_norm(pose[3:]), rotations.SHORTEST)
        return unusable

    def _unit(self, pose: Pose) -> Pose:
        return Pose(pose.position, rotations.normalize(self._xp, pose.quaternion))

    def _targets(
        self,
        values: Values,
        prepared: SetUp,
        action: Array,
        tips: list[Pose],
        before: list[Pose],
        jacobians_t: Sequence[Array],
    ) -> tuple[list[PoseTarget], list[Array]]:
        """Each tip's, and its part of ``memory``. ``before`` has the last goals where there are
        any, and else the tips."""
        xp, command, targets, remembered = self._xp, self._program.command, [], []
        bounds = (values["action_low"], values["action_high"]) if command.normalized else ()
        per_tip = zip(*(pieces(x, self._tips) for x in (action, *bounds)))
        for index, (own, tip, last) in enumerate(zip(per_tip, tips, before)):
            move = scaled(xp, command, prepared.problem.rotation_scale, *own)
            if self._takes_action_as_twist:
                return [PoseTarget(tip, move[:3], None, move[3:])], []
            origin = self._unit(tip) if command.latches_goal else last
            target = pose_target(xp, command, move, tip, origin)
            if command.latches_goal:
                was_zero = pieces(values["last_memory"], self._tips)[index]
                target, now = latched(xp, target, tip, last, was_zero)
                remembered.append(now)
            elif self._program.memory is not None:
                target, now = self._held_back(values, index, target, tip, last, jacobians_t[index])
                remembered.append(now)
            for term, row in prepared.terms:
                target = term.goal(row, target, tip)
            targets.append(target)
        return targets, remembered

    def _held_back(
        self,
        values: Values,
        index: int,
        target: PoseTarget,
        tip: Pose,
        last: Pose,
        jacobian_t: Array,
    ) -> tuple[PoseTarget, Array]:
        """One tip's target under ``blocked_target``, and its ``stalled_s``."""
        xp, joints, value = self._xp, self._program.arm.joints, values[BlockedTarget.name]
        before = LastStep.of(pieces(values["last_memory"][joints:], self._tips)[index])
        behind = values["last_memory"][:joints] - values["q"][:joints]
        lead = blocked_target.twist(xp, *move_between(xp, tip, last))
        trail = xp.dot(jacobian_t, behind[:, None])
        stalled = blocked_target.stalled_s(
            xp, value, values["control_period"], before, tip, lead, trail
        )
        # A goal that was reset, restored or assigned has not had a step to move the hand.
        is_new = xp.any(xp.not_equal(before.goal, pieces(values["last_goal"], self._tips)[index]))
        stalled = xp.where(is_new, 0.0, stalled)
        return blocked_target.held_back(xp, value, stalled, target, tip, lead), stalled

    def _error_at(self, q: Array, request: Request) -> Array:
        xp, problem = self._xp, request.problem
        tips, jacobians_t = evaluate(xp, self._models, problem, q, request.q_locked)
        moves = [move_between(xp, tip, target.goal) for tip, target in zip(tips, request.targets)]
        return Task(xp, problem).system(moves, jacobians_t)[0]

    def _without_windup(
        self,
        goals: list[Pose],
        before: list[Pose],
        problem: Problem,
        solved: Solved,
        move: JointMove,
        error: Array,
    ) -> list[Pose]:
        """``error`` is that of the finished move. Only a velocity limit or an obstacle makes it
        count: a step that is merely scaled down still gets there."""
        xp, task = self._xp, Task(self._xp, problem)
        assert move.box is not None
        miss = solved.error
        may_lead = solved.may_be_reachable | anti_windup.is_step_bound(
            xp, problem, solved.q, move.box
        )
        if move.is_slowed is not None:
            miss, may_lead = xp.where(move.is_slowed, error, miss), may_lead | move.is_slowed
        if move.is_blocked is not None:
            miss = xp.where(move.is_blocked, error, miss)
            may_lead = xp.unless(may_lead, move.is_blocked)
        miss = task.unweighted(miss)
        misses = zip(pieces(miss, self._tips), pieces(task.lengths(miss), self._tips))
        return [
            anti_windup.pulled_back(xp, goal, last, *each, may_lead, problem.part_weights[1])
            for goal, last, each in zip(goals, before, misses)
        ]

    def _within_terms(self, prepared: SetUp, goal: Pose, tip: Pose) -> Pose:
        """The pose that the joints reach need not be one that the terms allow as a goal."""
        terms = [(x, row) for x, row in prepared.terms if type(x).goal is not Term.goal]
        if not terms:
            return goal
        target = PoseTarget(goal, *move_between(self._xp, tip, goal))
        for term, row in terms:
            target = term.goal(row, target, tip)
        return target.goal

    def _as_vector(self, invalid: Array, before: Pose, goal: Pose) -> Array:
        xp = self._xp
        position, quaternion = (xp.where(invalid, *pair) for pair in zip(before, goal))
        return xp.concat([position, rotations.with_positive_w(xp, quaternion)])
