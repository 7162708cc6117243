"""The whole control step as one program: action, goal pose, solver, joint targets."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ee_control import rotations
from ee_control.arrays import Array, Arrays, clamp, is_not_finite, soft_norm
from ee_control.law import accurate, single_step
from ee_control.law.command import Aim, Command, aim, scaled
from ee_control.law.kinematics import Model, Pose, move_between, twist
from ee_control.law.program import Output, Parameters, RowFunction, Values, sample_joints
from ee_control.law.settings import Settings
from ee_control.robot.chain import Chain
from ee_control.robot.tree import Floats

_IDENTITY_POSE = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
_SHORTEST_QUATERNION = 1e-3


@dataclass(frozen=True)
class StepProgram:
    """Inputs: ``q``, the action and, if the command moves from it, the last goal ``(7,)``.

    Outputs: the targets of the joints that may move; with ``diagnose``, the other fields of
    ``Solution`` in order; with ``report``, the goal ``(7,)`` and those joints' ``q``.
    """

    chain: Chain
    command: Command
    preset: str
    held_joints: int = 0
    """How many of the chain's joints, counted from the end, are read but never moved."""
    scaled: bool = False
    """Whether the parameter ``alpha`` scales the final joint change."""
    diagnose: bool = False
    report: bool = False
    position_only: bool = False
    """Whether the ``maniskill_gpu`` preset leaves the orientation free."""

    @property
    def free_joints(self) -> int:
        return len(self.chain.joint_names) - self.held_joints

    @property
    def input_widths(self) -> tuple[int, ...]:
        last_goal = (7,) if self.command.from_last_goal else ()
        return (len(self.chain.joint_names), self.command.width, *last_goal)

    @property
    def outputs(self) -> tuple[Output, ...]:
        diagnostics = (Output(()),) * 2 + (Output((), is_flag=True),) * 3 if self.diagnose else ()
        joints = Output((self.free_joints,))
        report = (Output((7,), is_pose=True), joints) if self.report else ()
        return (joints, *diagnostics, *report)

    def build(self, xp: Arrays, parameters: Values, model_class: type[Model]) -> RowFunction:
        return _Step(self, xp, parameters, model_class(xp, self.chain))

    def parameters(
        self,
        settings: Settings,
        eps: float,
        solver_type: str = "levenberg_marquardt",
        alpha: float = 1.0,
    ) -> Parameters:
        """All but the two that a normalized command adds."""
        return {
            "part_weights": (1.0, settings.rotation_weight_for(self.free_joints)),
            "tolerance": settings.tolerance_for(eps),
            "max_iterations": settings.max_iterations,
            "max_joint_step": settings.max_joint_step,
            "damping": (
                accurate.LEAST_DAMPING
                if self.preset == "accurate"
                else single_step.damping_for(solver_type, eps)
            ),
            "alpha": alpha,
        }

    def probe_parameters(self) -> Parameters:
        # Few, well-damped trials: long searches and singular steps amplify rounding.
        settings = Settings(max_iterations=2, rotation_weight=0.3)
        parameters = {**self.parameters(settings, eps=1.0, alpha=0.5), "damping": 0.1}
        if self.command.normalized:
            parameters["action_scale"] = (0.9,) * self.command.width
            parameters["action_offset"] = (0.01,) * self.command.width
        return parameters

    def probe_inputs(self, rng: np.random.Generator, rows: int) -> list[Floats]:
        others = [rng.uniform(-0.5, 0.5, (rows, width)) for width in self.input_widths[1:]]
        return [sample_joints(self.chain, rng, rows), *others]


class _Step:
    """A ``StepProgram`` on one implementation of the arrays."""

    def __init__(self, program: StepProgram, xp: Arrays, parameters: Values, model: Model) -> None:
        self._program, self._xp, self._parameters = program, xp, parameters
        self._model = model
        self._free = program.free_joints
        self._lower = xp.constant(np.array(program.chain.lower[: self._free]))
        self._upper = xp.constant(np.array(program.chain.upper[: self._free]))

    def __call__(self, q: Array, action: Array, last_goal: Array = None) -> tuple[Array, ...]:
        xp, program = self._xp, self._program
        # Bad numbers are replaced before any arithmetic, so that they reach no gradient either.
        given_q, unknown = q, is_not_finite(xp, q)
        q = xp.where(unknown, 0.0, q)
        invalid = xp.any(unknown) | self._is_unusable(action, program.command.rotation)
        if last_goal is not None:
            no_last_goal = self._is_unusable(last_goal, "quaternion")
            last_goal = xp.where(no_last_goal, xp.constant(_IDENTITY_POSE), last_goal)
            invalid = invalid | no_last_goal
        action = xp.where(invalid, xp.constant(_IDENTITY_POSE[: len(action)]), action)

        start, held = q[: self._free], q[self._free :]
        if program.preset == "accurate":
            start = clamp(xp, start, self._lower, self._upper)
        tip, columns = self._evaluate(start, held)
        action = scaled(xp, program.command, self._parameters, action)
        # A joint whose position is unknown has none to hold, and any number would be a jump.
        holding = xp.where(unknown[: self._free], math.nan, start)
        needs_goal = program.preset == "accurate" or program.diagnose or program.report
        if program.command.is_euler_move and not needs_goal:
            return (xp.where(invalid, holding, self._single_step(start, columns, action)),)

        origin = tip if last_goal is None else Pose(last_goal[:3], last_goal[3:])
        origin = Pose(origin.position, rotations.normalize(xp, origin.quaternion))
        aimed = aim(xp, program.command, action, tip, origin)
        target, error = self._solve(start, held, columns, aimed)
        target = xp.where(invalid, holding, target)
        outputs = [target]
        if program.diagnose:
            if error is None:
                remaining = move_between(xp, self._evaluate(target, held)[0], aimed.goal)
                error = twist(xp, *remaining)
            outputs += self._diagnose(target, error, invalid)
        if program.report:
            position, quaternion = (xp.where(invalid, *pair) for pair in zip(origin, aimed.goal))
            outputs.append(xp.concat([position, rotations.with_positive_w(xp, quaternion)]))
            outputs.append(given_q[: self._free])
        return tuple(outputs)

    def _is_unusable(self, pose_like: Array, rotation: str) -> Array:
        xp = self._xp
        unusable = xp.any(is_not_finite(xp, pose_like))
        if rotation == "quaternion":
            unusable = unusable | xp.less(soft_norm(xp, pose_like[3:]), _SHORTEST_QUATERNION)
        return unusable

    def _evaluate(self, free: Array, held: Array) -> tuple[Pose, Array]:
        tip, columns = self._model.evaluate(self._xp.concat([free, held]) if len(held) else free)
        return tip, columns[: self._free] if len(held) else columns

    def _single_step(self, start: Array, columns: Array, move: Array) -> Array:
        xp, parameters = self._xp, self._parameters
        if self._program.position_only:
            columns = columns[:, :3]
        change = single_step.joint_change(xp, columns, move, parameters["damping"])
        target = xp.add_product(start, parameters["alpha"], change)
        return xp.where(xp.any(is_not_finite(xp, target)), start, target)

    def _solve(self, start: Array, held: Array, columns: Array, aimed: Aim) -> tuple[Array, Array]:
        """The joint targets, and the twist that remains if the solver knows it, else None."""
        xp, parameters = self._xp, self._parameters
        if self._program.preset == "maniskill_gpu":
            return self._single_step(start, columns, single_step.euler_move(xp, aimed)), None
        box = (
            xp.maximum(start - parameters["max_joint_step"], self._lower),
            xp.minimum(start + parameters["max_joint_step"], self._upper),
        )
        target, error = accurate.descend(
            xp, parameters, self._evaluate, start, held, columns, aimed, box
        )
        if self._program.scaled:
            return clamp(xp, start + parameters["alpha"] * (target - start), *box), None
        return target, error

    def _diagnose(self, target: Array, error: Array, invalid: Array) -> list[Array]:
        xp = self._xp
        lengths = accurate.part_lengths(xp, error)
        exact_lengths = xp.maximum(lengths - xp.eps, 0.0)
        position_error, rotation_error = xp.where(invalid, math.nan, exact_lengths)
        distance = xp.sum(self._parameters["part_weights"] * lengths)
        close = xp.less_equal(distance, self._parameters["tolerance"])
        at_limit = xp.any(xp.less_equal(target, self._lower) | xp.less_equal(self._upper, target))
        return [position_error, rotation_error, close & ~invalid, at_limit, invalid]
