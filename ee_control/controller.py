"""The public ``Controller``."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ee_control.backends.base import Outputs, working_eps
from ee_control.backends.chooser import choose
from ee_control.backends.runtime import is_dynamo_compiling
from ee_control.control.actions import TO_POSE, Command
from ee_control.control.parameters import Use
from ee_control.control.problem import Arm
from ee_control.control.settings import settings_for
from ee_control.control.step import StepProgram
from ee_control.control.term import Spec
from ee_control.control.terms.collisions import WORLD, model_from_file
from ee_control.program.fields import Numbers
from ee_control.robot.chain import Chain
from ee_control.tensors import Argument, Call, Placement, joints_argument, per_env_arguments


@dataclass(frozen=True, eq=False)
class Solution:
    """Joint targets, and how well each row did. All but ``q`` have the batch's shape.

    With T tips, the two errors have one more axis of length T.
    """

    q: Tensor
    """``(..., N)`` joint targets, in radians or metres."""
    position_error: Tensor
    """Metres from the tip at ``q`` to the goal; NaN in an invalid row."""
    rotation_error: Tensor
    """Radians from the tip at ``q`` to the goal; NaN in an invalid row."""
    converged: Tensor
    """Whether the goal was reached within the ``tolerance`` setting."""
    at_limit: Tensor
    """Whether any target lies on or beyond a joint limit, or its margin."""
    invalid: Tensor
    """Whether the row's input had a NaN, an infinity, a zero quaternion or a bad ``PerEnv``
    value. Such a row stays where it is."""
    # Not a field here, so that code that goes through the fields meets only tensors.
    clearance = cast("Tensor | None", None)
    """Metres from the robot at ``q`` to the nearest obstacle or link of its own; NaN in an invalid
    row. None without the settings ``obstacles`` and ``self_collision``."""

    @property
    def nearest_pair(self) -> Any:
        """The names of those two, as a tuple in nested lists of the batch's shape: an obstacle or
        a link, and then a link. None where ``clearance`` is not finite, or is None."""
        if self.clearance is None or (nearest := vars(self).get("_nearest")) is None:
            return None
        names, numbers = nearest

        def named(distance_m: Any, pair: Any) -> Any:
            if isinstance(distance_m, list):
                return list(map(named, distance_m, pair))
            return tuple(names[int(x)] for x in pair) if math.isfinite(distance_m) else None

        return named(self.clearance.tolist(), numbers.tolist())


@dataclass(frozen=True, eq=False)
class SolutionWithClearance(Solution):
    clearance: Tensor | None = None


def solution_from(outputs: Outputs, values: Numbers) -> Solution:
    """``values`` are those of the program that gave ``outputs``."""
    usual = {name: outputs[name] for name in _DIAGNOSTICS}
    if (clearance := outputs.get("clearance")) is None:
        return Solution(outputs["q_target"], **usual)
    solution = SolutionWithClearance(outputs["q_target"], **usual, clearance=clearance)
    object.__setattr__(solution, "_nearest", (values[WORLD].names, outputs["nearest"]))
    return solution


_DIAGNOSTICS = ("position_error", "rotation_error", "converged", "at_limit", "invalid")


class Controller:
    """Turns commands for a chain's tip into joint targets. It keeps no state between calls.

    Joint positions ``q`` are ``(..., N)`` radians or metres, in the order of ``chain.joint_names``.
    The leading axes of the arguments broadcast. With T tips, a command has an axis of length T
    after the batch.

    Inputs are never changed, except ``out``. A sparse or nested tensor raises, as does one whose
    storage was freed. A spawned worker gets a copy of any ``PerEnv``. ``device="cuda"`` is the
    current device at construction.

    Args:
        chain: The joints to move.
        backend: ``"auto"``, or a name from docs/compatibility.md. Only ``"auto"`` falls back.
        device, dtype: Those of every tensor given and returned.
        settings: See docs/settings.md. Most may be a ``PerEnv``.

    Attributes:
        backend: The name of the backend that was chosen.
    """

    def __init__(
        self,
        chain: Chain,
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        **settings: Any,
    ) -> None:
        q, placement = joints_argument(chain), Placement(device, dtype)
        self._arguments = (chain, backend, placement.device, dtype)
        parsed = settings_for(Use.CONTROLLER, "Controller", settings)
        self._settings = {name: parsed[name] for name in settings}
        chain, preset = parsed.chain_for(chain), parsed.preset
        turn = "rotation_vector" if parsed["rotation_vector_actions"] else preset.delta_rotation
        arm, model = Arm(chain, len(chain.joint_names)), model_from_file(chain, parsed)
        move = Command(rotation=turn)
        spec = Spec(arm, parsed, preset, Use.CONTROLLER, move, collision_model=model)
        step, values = StepProgram.of(spec, "targets", working_eps(dtype))
        programs = (step, replace(step, command=TO_POSE, report="solution"))
        for argument, tensor in per_env_arguments(step, values):
            placement.accept(tensor, argument)
        self.backend, compiled = choose(backend, programs, placement.device, dtype)
        commands = (
            Argument("delta", (*chain._tip_axis, 6), "a translation, then a rotation"),
            Argument("pose", (*chain._tip_axis, 7), "a position, then a wxyz quaternion"),
        )
        self._step, self._solve = (
            Call(bind, program, values, placement, q, command)
            for bind, program, command in zip(compiled, programs, commands)
        )
        self._direct_step, self._direct_reach = self._step.direct(), self._solve.direct()

    def step(self, q: Tensor, delta: Tensor, out: Tensor | None = None) -> Tensor:
        """The ``(..., N)`` joint targets that move the tip by ``delta`` from joints ``q``.

        ``delta`` is ``(..., 6)``: metres, then a rotation vector, both in base axes. Under the
        ``maniskill_cpu`` and ``maniskill_gpu`` presets, the rotation is XYZ Euler angles.

        With ``out``, the targets are written into that ``(..., N)`` tensor, which is returned. It
        may be ``q`` itself. Such a call has no gradient.

        ``out`` has the result's shape, device and dtype. It may be strided or share memory with an
        input, but not be expanded. After one warm-up, a step and its backward pass can be captured
        in a CUDA graph, though that has not run on a GPU.
        """
        targets = None if is_dynamo_compiling() else self._direct_step.call(q, delta, out)
        return self._step.first_output(q, delta, out) if targets is None else targets

    def reach(self, q: Tensor, pose: Tensor, out: Tensor | None = None) -> Tensor:
        """The ``(..., N)`` joint targets that bring the tip to ``pose`` from joints ``q``.

        ``pose`` is ``(..., 7)``: metres, then a wxyz quaternion, in the base frame. ``out`` is as
        in ``step``.
        """
        targets = None if is_dynamo_compiling() else self._direct_reach.call(q, pose, out)
        return self._solve.first_output(q, pose, out) if targets is None else targets

    def solve(self, q: Tensor, pose: Tensor) -> Solution:
        """``reach`` for ``(..., N)`` joints and a ``(..., 7)`` pose, with diagnostics by row."""
        return solution_from(self._solve.run(q, pose), self._solve.values)

    def __reduce__(self) -> tuple[Any, ...]:
        # A loaded kernel cannot be pickled, and the other side may have another processor.
        return partial(type(self), **self._settings), self._arguments
