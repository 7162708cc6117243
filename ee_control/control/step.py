"""One step of position control as a program: from joints, an action and a state to joint targets.

``_Step.__call__`` lists its stages.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Callable, Literal

import numpy as np

from ee_control.control import actions
from ee_control.control.actions import Command, PoseTarget
from ee_control.control.presets import IkPreset
from ee_control.control.problem import (
    Arm,
    JointMove,
    Problem,
    Request,
    Solved,
    Task,
    evaluate,
    plain_problem,
    start_of_search,
)
from ee_control.control.solver import Solver, implicit_gradient
from ee_control.control.term import GOAL, Result, Row, Spec, State, Terms, Tip, build
from ee_control.control.terms.action_range import scaled_action
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import (
    Model,
    Pose,
    joints_field,
    move_between,
    pose_vector,
    sample_joints,
)
from ee_control.program.arrays import Array, Arrays, is_not_finite, joined, pieces
from ee_control.program.fields import Field, Numbers, RowFunction, Values, arguments_of

CONTROL_PERIOD = Field("control_period", source="uniform")
Report = Literal["targets", "solution", "state"]
_IDENTITY_POSE = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_MAY_BE_REACHABLE = Field("may_be_reachable", (1,))


@dataclass(frozen=True)
class StepProgram:
    """All that decides which kernel is compiled. Per-tip inputs and goals are concatenated."""

    arm: Arm
    command: Command
    solver: Solver
    terms: Terms
    report: Report = "targets"
    """Each has all before it: the joint targets, a whole ``Solution``, and what a mode keeps."""
    part: Literal["whole", "search", "linear"] = "whole"
    """Under ``gradient="implicit"``, a step is the last two. The linear one is given the
    ``answers`` of the search, and computes the real outputs again with ``implicit_gradient``."""

    @classmethod
    def of(cls, spec: Spec, report: Report, eps: float) -> tuple[StepProgram, dict[str, Any]]:
        """The program, and its parameters' values for a dtype with this machine epsilon."""
        assert isinstance(spec.preset, IkPreset)
        solver, (terms, values) = spec.preset.solver, build(spec)
        part: Any = "search" if spec["gradient"] == "implicit" else "whole"
        values[CONTROL_PERIOD.name] = spec[CONTROL_PERIOD.name] or 0.0
        values.update(solver.uniforms(spec, eps))
        return cls(spec.arm, spec.command, solver, terms, report, part), values

    @property
    def linear_part(self) -> StepProgram:
        return replace(self, part="linear")

    @cached_property
    def states(self) -> tuple[State, ...]:
        return self.terms.states

    @property
    def answers(self) -> tuple[Field, ...]:
        """The search's outputs that the linear part takes: its joints before any filter, first."""
        name = "q_found" if self.terms.overriding("filter") else "q_target"
        needs_more = bool(self.terms.overriding("remembered_goals"))
        return (Field(name, (self.arm.joints,)), *[_MAY_BE_REACHABLE] * needs_more)

    @property
    def inputs(self) -> tuple[Field, ...]:
        action = Field("action", (self.command.width * self.arm.tips,))
        fields = [joints_field(self.arm.chain), action, *(state.input for state in self.states)]
        fields += self.answers if self.part == "linear" else ()
        for name, value in self.solver.probe_values.items():
            fields.append(Field(name, (), "uniform", "count" if isinstance(value, int) else "real"))
        return (*fields, CONTROL_PERIOD, *self.terms.fields)

    @property
    def outputs(self) -> tuple[Field, ...]:
        joints, each_tip = (self.arm.joints,), self.arm.chain._tip_axis
        fields = [Field("q_target", joints)]
        if self.report != "targets":
            fields += [Field("position_error", each_tip), Field("rotation_error", each_tip)]
            fields += [field for term in self.terms.each for field in term.outputs]
        if self.report != "targets" and self.part != "linear":
            fields += [Field(name, kind="flag") for name in ("converged", "at_limit", "invalid")]
        if self.report == "state":
            fields += [Field(GOAL, (7 * self.arm.tips,), kind="pose"), Field("q_measured", joints)]
            fields += [state.output for state in self.states]
        fields += self.answers if self.part == "search" else ()
        return tuple(dict.fromkeys(fields))

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        return _Step(self, xp, model_class.of_each_tip(xp, self.arm.chain))

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        given = {x.name: rng.uniform(-0.5, 0.5, (rows, *x.shape)) for x in arguments_of(self)[1:]}
        given["q"] = q = sample_joints(self.arm.chain, rng, rows)
        if self.part == "linear":
            given[self.answers[0].name] += q[:, : self.arm.joints]
        for term in self.terms.each:
            term.probe_state(given)
        uniforms = {**self.solver.probe_values, CONTROL_PERIOD.name: 0.2}
        return {**given, **uniforms, **self.terms.probe_values(rng, rows)}


class _Step:
    def __init__(self, program: StepProgram, xp: Arrays, models: Sequence[Model]) -> None:
        self._program, self._xp, self._models, self._tips = program, xp, models, len(models)
        self._terms, self._plain_problem = program.terms, plain_problem(xp, program.arm)
        # Then nothing reads the goal, and torch need not compute it.
        self._takes_action_as_twist = (
            program.solver.takes_one_step
            and program.command.is_euler_move
            and program.report == "targets"
        )

    def __call__(self, values: Values) -> Values:
        xp, joints = self._xp, self._program.arm.joints
        row, problem = self._terms.set_up(xp, self._plain_problem, self._models, values)
        q, is_unknown, action, invalid = self._cleaned(row)
        measured, start, box = start_of_search(xp, problem, q[:joints])
        poses, jacobians_t = evaluate(xp, self._models, problem, start, q[joints:])
        hands = poses if start is measured else self._poses(problem, measured, q[joints:])
        tips = [Tip(i, x, self._last_goal(row, i, x), jacobians_t[i]) for i, x in enumerate(hands)]

        targets = [self._decoded(row, x, tip) for x, tip in zip(pieces(action, len(tips)), tips)]
        if self._program.command.relative and f"last_{GOAL}" in row.values:
            problem = problem._replace(mostly_turns=self._mostly_turns(problem, tips, targets))

        targets = [self._terms.goal(row, *pair) for pair in zip(targets, tips)]
        # Leaving a margin moves the hand, and the search takes that back.
        if start is not measured:
            has_left = xp.any(xp.not_equal(start, measured))
            targets = [self._from(*pair, has_left) for pair in zip(poses, targets)]

        def null_space(project: Callable[[Array], Array]) -> list[Array]:
            changes = (x.null_space(row, problem, start, project) for x in self._terms.each)
            return [change for change in changes if change is not None]

        request = Request(problem, start, q[joints:], box, poses, jacobians_t, targets, null_space)
        solved = self._solve(row, request, invalid)

        move = self._filter(row, request, JointMove(measured, start, solved.q, q[joints:], box))

        # A joint whose position is unknown cannot stay where it is, and any number would be a jump.
        q_target = xp.where(invalid, xp.where(is_unknown[:joints], math.nan, measured), move.target)
        outputs = {"q_target": q_target, "q_found": solved.q}
        if self._program.report == "targets":
            return outputs
        result = self._result(row, request, tips, solved, move)
        outputs.update(self._diagnostics(row, result, q_target, invalid))
        if self._program.report == "state":
            outputs.update(self._next_state(row, result, q_target, invalid))
        return outputs

    def _cleaned(self, row: Row) -> tuple[Array, Array, Array, Array]:
        """The joints, which of them are unknown, the action, and whether the row is invalid.

        Bad numbers are replaced before any arithmetic, so that they reach no gradient either.
        """
        xp, command, values = self._xp, self._program.command, row.values
        is_unknown = is_not_finite(xp, values["q"])
        invalid = xp.any(is_unknown) | self._is_unusable(values["action"], command.rotation)
        if f"last_{GOAL}" in values:
            invalid = invalid | self._is_unusable(values[f"last_{GOAL}"], "quaternion")
        invalid = row.is_invalid(invalid)
        harmless = xp.constant(_IDENTITY_POSE[: command.width] * self._tips)
        action = xp.where(invalid, harmless, values["action"])
        return xp.where(is_unknown, 0.0, values["q"]), is_unknown, action, invalid

    def _is_unusable(self, pose_like: Array, rotation: str) -> Array:
        xp = self._xp
        unusable = xp.any(is_not_finite(xp, pose_like))
        for pose in pieces(pose_like, self._tips) if rotation == "quaternion" else ():
            unusable = unusable | xp.less(xp.soft_norm(pose[3:]), rotations.SHORTEST)
        return unusable

    def _last_goal(self, row: Row, number: int, tip: Pose) -> Pose:
        """The tip stands in for one that is not kept, or that is no pose."""
        xp, goal = self._xp, tip
        if (goals := row.values.get(f"last_{GOAL}")) is not None:
            own = pieces(goals, self._tips)[number]
            own = xp.where(self._is_unusable(goals, "quaternion"), xp.concat(tip), own)
            goal = Pose(own[:3], own[3:])
        return goal if self._takes_action_as_twist else self._unit(goal)

    def _unit(self, pose: Pose) -> Pose:
        return Pose(pose.position, rotations.normalize(self._xp, pose.quaternion))

    def _decoded(self, row: Row, action: Array, tip: Tip) -> PoseTarget:
        command = self._program.command
        move = scaled_action(row, command, action, tip.number, self._tips)
        if self._takes_action_as_twist:
            return PoseTarget(tip.pose, move[:3], None, move[3:])
        is_elsewhere = f"last_{GOAL}" in row.values and not command.from_last_goal
        origin = self._unit(tip.pose) if is_elsewhere else tip.last_goal
        return actions.pose_target(self._xp, command, move, tip.pose, origin)

    def _mostly_turns(self, problem: Problem, tips: list[Tip], targets: list[PoseTarget]) -> Array:
        """Whether the action turns more than it travels, by the task's weights."""
        xp, metres, radians = self._xp, 0.0, 0.0
        for tip, target in zip(tips, targets):
            origin = tip.last_goal if self._program.command.from_last_goal else tip.pose
            translation, turn = move_between(xp, origin, target.goal)
            metres = metres + xp.soft_norm(translation)
            radians = radians + 2.0 * rotations.to_vector_and_half_angle(xp, turn)[1]
        return xp.less(metres, problem.part_weights[1] * radians)

    def _poses(self, problem: Problem, q: Array, q_locked: Array) -> list[Pose]:
        whole = self._xp.concat([q, q_locked]) if len(q_locked) else q
        return [model.pose(whole, own) for model, own in zip(self._models, problem.variants)]

    def _from(self, pose: Pose, target: PoseTarget, is_elsewhere: Array) -> PoseTarget:
        """The same goal, with the move to it from ``pose``."""
        moves = zip(move_between(self._xp, pose, target.goal), (target.translation, target.turn))
        return PoseTarget(target.goal, *(self._xp.where(is_elsewhere, *pair) for pair in moves))

    def _solve(self, row: Row, request: Request, invalid: Array) -> Solved:
        xp, program = self._xp, self._program
        if program.part != "linear":
            return program.solver.solve(xp, row.values, self._models, request)
        found = xp.where(invalid, request.start, row.values[program.answers[0].name])
        solved = implicit_gradient.linearised(xp, self._models, request, found)
        if (flag := row.values.get(_MAY_BE_REACHABLE.name)) is None:
            return solved
        return solved._replace(may_be_reachable=xp.less(xp.constant(0.0), flag[0]))

    def _filter(self, row: Row, request: Request, move: JointMove) -> JointMove:
        for term in self._terms.each:
            move = term.filter(row, request.problem, move)
        if not self._program.solver.takes_one_step:  # It has rejected a step that overflows.
            return move
        overflowed = self._xp.any(is_not_finite(self._xp, move.target))
        return move._replace(target=self._xp.where(overflowed, move.start, move.target))

    def _result(
        self, row: Row, request: Request, tips: list[Tip], solved: Solved, move: JointMove
    ) -> Result:
        xp, problem, goals = self._xp, request.problem, [x.goal for x in request.targets]
        errors = {} if solved.error is None else {id(solved.q): solved.error}

        def error_at(q: Array) -> Array:
            if id(q) not in errors:
                poses, jacobians_t = evaluate(xp, self._models, problem, q, request.q_locked)
                moves = [move_between(xp, *pair) for pair in zip(poses, goals)]
                errors[id(q)] = Task(xp, problem).system(moves, jacobians_t)[0]
            return errors[id(q)]

        def bounded(goal: Pose, tip: Pose) -> Pose:
            if not self._terms.overriding("bound_goal"):
                return goal
            target = PoseTarget(goal, *move_between(xp, tip, goal))
            return self._terms.bound_goal(row, target, tip).goal

        return Result(problem, tips, goals, solved, move, error_at, bounded)

    def _diagnostics(self, row: Row, result: Result, q_target: Array, invalid: Array) -> Values:
        """The fields of a ``Solution`` beside its joint targets."""
        xp, problem, error = self._xp, result.problem, result.error_at(result.move.target)
        task, tips, (lower, upper) = Task(xp, problem), self._tips, problem.inner_limits
        lengths = xp.maximum(task.lengths(task.unweighted(error)) - xp.eps, 0.0)
        lengths = xp.where(invalid, math.nan, lengths)
        metres, radians = lengths if tips == 1 else xp.transpose(xp.reshape(lengths, (tips, 2)))
        if (converged := result.solved.converged) is None:
            weighted = problem.part_weights * task.lengths(error)
            distance = xp.sum(weighted)
            is_beyond = task.is_beyond(row.values["tolerance"], distance, weighted)
            converged = ~is_beyond & ~is_not_finite(xp, distance)
        of_terms = (
            x for term in self._terms.each for x in term.diagnostics(row, result.move).items()
        )
        return {
            "position_error": metres,
            "rotation_error": radians,
            "converged": converged & ~invalid,
            "at_limit": xp.any(xp.less_equal(q_target, lower) | xp.less_equal(upper, q_target)),
            "invalid": invalid,
            **{name: xp.where(invalid, math.nan, value) for name, value in of_terms},
        }

    def _next_state(self, row: Row, result: Result, q_target: Array, invalid: Array) -> Values:
        xp, goals = self._xp, []
        for term in self._terms.each:
            result = result._replace(goals=term.remembered_goals(row, result))
        for tip, goal in zip(result.tips, result.goals):
            position, quaternion = (xp.where(invalid, *pair) for pair in zip(tip.last_goal, goal))
            goals += [position, rotations.with_positive_w(xp, quaternion)]
        # Without its joints, a row has no tip to restart a lost goal at.
        is_lost = xp.any(is_not_finite(xp, row.values["q"]))
        goal = xp.where(is_lost, row.values.get(f"last_{GOAL}", math.nan), xp.concat(goals))
        outputs = {"q_target": q_target, GOAL: goal}
        outputs["q_measured"] = row.values["q"][: self._program.arm.joints]
        for term in self._terms.each:
            for name, value in term.update(row, outputs).items():
                outputs[name] = xp.where(invalid, row.values[f"last_{name}"], value)
        if _MAY_BE_REACHABLE in self._program.answers:
            outputs[_MAY_BE_REACHABLE.name] = xp.stack(
                [xp.where(result.solved.may_be_reachable, 1.0, 0.0)]
            )
        return outputs


@dataclass(frozen=True)
class ToolPoseProgram:
    """From ``q`` to each tool's pose there, and to the joints within their limits. It has
    a step's own terms, for code that must see the arm as the step does."""

    step: StepProgram

    @property
    def inputs(self) -> tuple[Field, ...]:
        return (joints_field(self.step.arm.chain), CONTROL_PERIOD, *self.step.terms.fields)

    @property
    def outputs(self) -> tuple[Field, ...]:
        arm = self.step.arm
        return (Field("pose", (7 * arm.tips,), kind="pose"), Field("start", (arm.joints,)))

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        arm = self.step.arm
        models, plain = model_class.of_each_tip(xp, arm.chain), plain_problem(xp, arm)

        def row(values: Values) -> Values:
            q, problem = values["q"], self.step.terms.set_up(xp, plain, models, values)[1]
            poses = [pose_vector(xp, x.pose(q, each)) for x, each in zip(models, problem.variants)]
            start = start_of_search(xp, problem, q[: arm.joints])[0]
            return {"pose": joined(xp, poses), "start": start}

        return row

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        return self.step.probe_values(rng, rows)
