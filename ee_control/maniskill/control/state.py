"""What the arm's controller remembers from one step to the next."""

from __future__ import annotations

from typing import Any, Callable

import torch
from mani_skill.agents.controllers import PDEEPosController
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.base import Outputs
from ee_control.controller import solution_from
from ee_control.maniskill import release
from ee_control.maniskill.control import default_hold, graphs
from ee_control.maniskill.control.overrides import overridden, stock_class
from ee_control.maniskill.control.resetting import resetting
from ee_control.maniskill.simulator.buffers import DTYPE, as_rows


class _FromOutputs:
    """An attribute that is made from the last step's outputs when it is first read.

    Making them all would take longer than the step. It is None before the first step, and
    assigning it holds until the next.
    """

    def __init__(self, make: Callable[[Any, Outputs], Any]) -> None:
        self._make = make

    def __get__(self, controller: Any, owner: type | None = None) -> Any:
        if controller is None:
            return None
        made = controller._from_outputs
        if self not in made:
            outputs = controller._outputs
            value = None if outputs is None else self._make(controller, outputs)
            if graphs.was_captured(controller):  # A replay changes the outputs unseen.
                return value
            made[self] = value
        return made[self]

    def __set__(self, controller: Any, value: Any) -> None:
        controller._from_outputs[self] = value


class StatefulController(PDEEPosController):
    """The part of ``EEPosController`` that keeps, resets, saves and restores its state."""

    diagnostics = _FromOutputs(lambda _, outputs: solution_from(outputs))
    _target_qpos = _FromOutputs(lambda _, outputs: outputs["q_target"])
    _target_pose = _FromOutputs(lambda self, outputs: self._as_pose(outputs["goal"]))
    _start_qpos = _FromOutputs(lambda _, outputs: outputs["q_measured"])
    _memory = _FromOutputs(lambda _, outputs: outputs.get("memory"))
    """As ``StepProgram.memory`` says. Zeros, or None, stand for none."""
    _restored_in_reset: Tensor | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._outputs: Outputs | None = None
        self._from_outputs: dict[_FromOutputs, Any] = {}
        super().__init__(*args, **kwargs)
        default_hold.watch(self)

    def _adopt_state(self) -> None:
        """For a new program, which may run on another backend and remember other things."""
        command, field = self._program.command, self._program.memory
        has_goal = command.from_last_goal or command.latches_goal
        self._state_outputs = ["goal"] * has_goal + ["memory"] * (field is not None)
        self._target_pose = self._target_pose  # As a tensor, which any backend can read.
        fits = field is not None and getattr(self._memory, "shape", ())[1:] == field.shape
        self._memory = self._memory if fits else None

    def _is_patched(self, name: str) -> bool:
        """Whether someone has replaced a method of stock's that ours would not call."""
        return bool(overridden(stock_class(self), [name]))

    def reset(self) -> None:
        self._arm_settings.write_recorded_values(self.config)
        with resetting(self.scene, [self]):
            PDJointPosController.reset(self)
            mask, restored = self.scene._reset_mask, self._restored_in_reset
        if restored is not None:
            mask = mask & ~restored
        if self.config.use_target or self._program.command.latches_goal:
            self._restart_goal(mask)
        if self._is_patched("reset"):
            with resetting(self.scene, [self], mask):
                super().reset()

    def _restart_goal(self, mask: Tensor) -> None:
        """Put the virtual target at the hand and unlatch the goal, where ``mask`` is set."""
        if self._is_gpu_sim and release.is_before("3.0.0b10"):
            # These releases reset the controller before the link poses follow the new joints.
            hand = self._on_tensors.tool_pose.run(self._chain_qpos())["pose"]
        else:
            hand = self.ee_pose_at_base.raw_pose.flatten(1)
        kept = hand if self._target_pose is None else self._last_goal()
        self._target_pose = self._as_pose(torch.where(mask[:, None], hand, kept))
        self._unlatch_goal(mask)

    def get_state(self) -> dict[str, Tensor]:
        """What is observed."""
        if self._is_patched("get_state"):
            return dict(super().get_state())
        return {"target_pose": self._last_goal().clone()} if self.config.use_target else {}

    def _saved_state(self) -> dict[str, Tensor]:
        """What an environment's ``get_state_dict`` holds."""
        if self._program.command.latches_goal and not self.config.use_target:
            if self._holds_by_default() and default_hold.is_left_out(self.scene):
                return self.get_state()
            return {"held_pose": self._last_goal(), "held_axes": self._last_memory()}
        return self.get_state()

    def _holds_by_default(self) -> bool:
        return bool(self._program.command.latches_goal and self._settings.hold is None)

    def set_state(self, state: dict[str, Any] | None) -> None:
        def rows(name: str) -> Tensor:
            given = torch.as_tensor((state or {})[name], dtype=DTYPE, device=self._placement.device)
            return given.detach().clone()

        if self.config.use_target:
            if not self._is_patched("set_state"):
                self._target_pose = self._as_pose(rows("target_pose"))
        elif "held_pose" in (state or {}) and self._program.command.latches_goal:
            self._target_pose, self._memory = self._as_pose(rows("held_pose")), rows("held_axes")
        else:
            self._unlatch_goal()
        if self._is_patched("set_state"):
            super().set_state(state)

    def _unlatch_goal(self, mask: Tensor | None = None) -> None:
        """By default in all environments."""
        if mask is None or self._memory is None:
            self._memory = None
        else:
            self._memory = self._memory.masked_fill(mask[:, None], 0.0)

    _let_go = _unlatch_goal

    def _last_goal(self) -> Tensor:
        """``(num_envs, 7 T)``"""
        goal: Tensor = (
            self.ee_pose_at_base if self._target_pose is None else self._target_pose
        ).raw_pose
        return goal if goal.ndim == 2 else goal.flatten(1)

    def _last_memory(self) -> Tensor:
        if self._memory is not None:
            return torch.as_tensor(self._memory)
        shape = (self.scene.num_envs, *self._program.memory.shape)
        return torch.zeros(shape, dtype=DTYPE, device=self._placement.device)

    def _carried(self) -> list[str]:
        """The attributes that a step hands on, to the next one or to an observation."""
        return ["_target_qpos", *("_target_pose", "_memory")[: len(self._state_outputs)]]

    def _state_inputs(self) -> list[Tensor]:
        """What the program takes after the action."""
        if not self._state_outputs:
            return []
        rows, device, field = self._action_shape[0], self._placement.device, self._program.memory
        goal = as_rows("target_pose", self._last_goal(), (rows, 7 * len(self._tip_links)), device)
        if field is None:
            return [goal]
        return [goal, as_rows("held_axes", self._last_memory(), (rows, *field.shape), device)]

    def _as_pose(self, rows: Tensor) -> Any:
        return Pose(raw_pose=rows if len(self._tip_links) == 1 else rows.unflatten(1, (-1, 7)))

    def _chain_qpos(self) -> Tensor:
        """``(num_envs, N)``: the controlled joints, then the locked ones."""
        qpos: Tensor = self.articulation.get_qpos()
        return qpos.index_select(1, self._qpos_columns)
