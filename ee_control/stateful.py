"""A mode's controller with its kernels compiled: what an arm runs, in a simulator or outside."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Union

import torch
from torch import Tensor

from ee_control.backends import eager
from ee_control.backends.base import Compiled, Outputs, working_eps
from ee_control.backends.chooser import choose
from ee_control.backends.tables import gathering
from ee_control.control.presets import TorquePreset
from ee_control.control.step import StepProgram, ToolPoseProgram
from ee_control.control.substep import SUBSTEP_PERIOD, SubstepProgram
from ee_control.control.term import GOAL, Spec, State
from ee_control.control.torque.step import GoalProgram, TorqueProgram
from ee_control.errors import InputError
from ee_control.tensors import Argument, Call, Placement, joints_argument

ModeProgram = Union[StepProgram, GoalProgram, TorqueProgram, SubstepProgram]
Known = dict[tuple[ModeProgram, ...], tuple[str, list[Compiled]]]
"""The backend and the kernels of programs that have been compiled."""


class StatefulController:
    """It never changes. Its state is a dict of ``(..., width)`` tensors, which the caller keeps.

    Attributes:
        programs: One ``StepProgram``; or a ``GoalProgram`` and a ``TorqueProgram``.
        substep: What runs between two steps of a ``StepProgram``, if it has terms for that.
        all_programs, compiled: All of these, and a kernel for each.
        values: Their parameters, by name.
    """

    def __init__(self, spec: Spec, backend: str, placement: Placement, known: Known) -> None:
        """``known`` is looked in, and added to."""
        self.spec, self.placement, self.requested_backend = spec, placement, backend
        self.programs: tuple[ModeProgram, ...]
        self.substep: SubstepProgram | None = None
        if isinstance(spec.preset, TorquePreset):
            goal, of_goal = GoalProgram.of(spec)
            torque, of_torque = TorqueProgram.of(spec, goal)
            self.programs, self.values = (goal, torque), {**of_goal, **of_torque}
        else:
            step, self.values = StepProgram.of(spec, "state", working_eps(placement.dtype))
            self.programs, self.substep = (step,), SubstepProgram.of(spec)[0]
        self.all_programs = each = (*self.programs, *filter(None, [self.substep]))
        if each not in known:
            known[each] = choose(backend, each, placement.device, placement.dtype, on_buffers=True)
        self.backend, self.compiled = known[each]
        self.states: tuple[State, ...] = self.programs[-1].states
        self.action_width = next(x.shape[0] for x in self.programs[0].inputs if x.name == "action")

    @property
    def gives_torques(self) -> bool:
        return len(self.programs) > 1

    def initial_state(self, q: Tensor, states: Sequence[State]) -> dict[str, Tensor]:
        """These of its states, for an arm at rest at the ``(..., K)`` joints."""
        q, found = self.placement.accept(q, joints_argument(self.spec.arm.chain)), {}
        for state in states:
            if state.is_pose:
                found[state.name] = self._tool_pose(q)
            elif state.initial == "joints":
                found[state.name] = q[..., : state.width].clone()
            else:
                found[state.name] = q.new_full((*q.shape[:-1], state.width), float(state.initial))
        return found

    def _tool_pose(self, q: Tensor) -> Tensor:
        if not self.gives_torques:
            return self.kinematics.run(q)["pose"]
        # A bad action restarts the goal at the tip.
        unknown, own = q.new_full((self.action_width,), math.nan), self.programs[0].states
        return self.calls[0].run(q, unknown, *(q.new_ones(x.width) for x in own))[GOAL]

    def run(self, index: int, state: Mapping[str, Tensor], *inputs: Tensor) -> Outputs:
        """One of the programs, on inputs of any batch shape."""
        own = self.programs[index].states
        if not isinstance(state, Mapping) or any(x.name not in state for x in own):
            given = list(state) if isinstance(state, Mapping) else type(state).__name__
            raise InputError(
                f"state must be the dict that reset(q) or the last step gave, with the keys "
                f"{[x.name for x in self.states]}, not {given}."
            )
        return self.calls[index].run(*inputs, *(state[x.name] for x in own))

    def after_substeps(self, q: Tensor, outputs: Outputs) -> Outputs:
        """A position step's outputs as a simulator has them one control period later."""
        if self.substep is None:
            return outputs
        target, call = outputs["q_target"], self._substep_call
        substeps = max(1, round(self.spec["control_period"] / self.values[SUBSTEP_PERIOD.name]))
        for _ in range(substeps):
            outputs = {
                **outputs,
                **call.run(q, target, *(outputs[x.name] for x in self.substep.states)),
            }
        return {**outputs, "q_target": outputs["q_set"]}

    # Each is made when it is first needed, and kept, as binding copies constants to a GPU.

    @cached_property
    def calls(self) -> list[Call]:
        q = joints_argument(self.spec.arm.chain)
        action = Argument("action", (self.action_width,), "the arm's part of an action")
        motion = Argument("q and qd", (2 * q.shape[0],), "positions, then velocities")
        return [
            Call(
                compiled,
                program,
                self.values,
                self.placement,
                *own,
                *map(_argument, program.states),
            )
            for compiled, program, own in zip(self.compiled, self.programs, ([q, action], [motion]))
        ]

    @cached_property
    def _substep_call(self) -> Call:
        assert self.substep is not None
        joints = (Argument(x.name, x.shape, "one for each joint") for x in self.substep.inputs[:2])
        arguments = (*joints, *map(_argument, self.substep.states))
        return Call(self.compiled[-1], self.substep, self.values, self.placement, *arguments)

    @cached_property
    def kinematics(self) -> Call:
        """A position mode's ``ToolPoseProgram``."""
        (step,), placement = self.programs, self.placement
        assert isinstance(step, StepProgram)
        program = ToolPoseProgram(step)
        compiled = eager.compile_program(program, placement.device, placement.dtype)
        compiled = gathering(program, compiled)
        return Call(compiled, program, self.values, placement, joints_argument(step.arm.chain))


def _argument(state: State) -> Argument:
    return Argument(f"state[{state.name!r}]", (state.width,), "as reset(q) gives it")


def with_velocities(q: Tensor, qd: Tensor) -> Tensor:
    """A ``TorqueProgram``'s first input."""
    try:
        return torch.cat(torch.broadcast_tensors(q, qd), dim=-1)
    except RuntimeError:
        raise InputError(
            f"q has shape {tuple(q.shape)} and qd has shape {tuple(qd.shape)}, but their batch "
            "shapes must match or broadcast."
        ) from None
