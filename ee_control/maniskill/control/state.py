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
from ee_control.maniskill.control import graphs
from ee_control.maniskill.control.overrides import overridden, stock_class
from ee_control.maniskill.control.resetting import resetting
from ee_control.maniskill.simulator.joints import DTYPE, as_rows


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
    _is_zero = _FromOutputs(lambda _, outputs: outputs.get("is_zero"))
    _restored_in_reset: Tensor | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._outputs: Outputs | None = None
        self._from_outputs: dict[_FromOutputs, Any] = {}
        super().__init__(*args, **kwargs)

    def _is_patched(self, name: str) -> bool:
        """Whether someone has replaced a method of stock's that ours would not call."""
        return bool(overridden(stock_class(self), [name]))

    def reset(self) -> None:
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
        self._is_zero = self._was_zero().masked_fill(mask[:, None], 0.0)

    def get_state(self) -> dict[str, Tensor]:
        """What is observed."""
        if self._is_patched("get_state"):
            return dict(super().get_state())
        return {"target_pose": self._last_goal().clone()} if self.config.use_target else {}

    def _saved_state(self) -> dict[str, Tensor]:
        """What an environment's ``get_state_dict`` holds."""
        if self._program.command.latches_goal and not self.config.use_target:
            return {"held_pose": self._last_goal(), "held_axes": self._was_zero()}
        return self.get_state()

    def set_state(self, state: dict[str, Any] | None) -> None:
        def rows(name: str) -> Tensor:
            given = torch.as_tensor((state or {})[name], dtype=DTYPE, device=self._placement.device)
            return given.detach().clone()

        if self.config.use_target:
            if not self._is_patched("set_state"):
                self._target_pose = self._as_pose(rows("target_pose"))
        elif "held_pose" in (state or {}):
            self._target_pose, self._is_zero = self._as_pose(rows("held_pose")), rows("held_axes")
        else:
            self._unlatch_goal()
        if self._is_patched("set_state"):
            super().set_state(state)

    def _unlatch_goal(self) -> None:
        self._is_zero = None

    def _last_goal(self) -> Tensor:
        """``(num_envs, 7 T)``"""
        goal: Tensor = (
            self.ee_pose_at_base if self._target_pose is None else self._target_pose
        ).raw_pose
        return goal if goal.ndim == 2 else goal.flatten(1)

    def _was_zero(self) -> Tensor:
        """``(num_envs, 4 T)``"""
        if self._is_zero is not None:
            return torch.as_tensor(self._is_zero)
        shape = (self.scene.num_envs, 4 * len(self._tip_links))
        return torch.zeros(shape, dtype=DTYPE, device=self._placement.device)

    def _carried(self) -> list[str]:
        """The attributes that a step hands on, to the next one or to an observation."""
        command = self._program.command
        goal = ["_target_pose"] * (command.from_last_goal or command.latches_goal)
        return ["_target_qpos", *goal, *["_is_zero"] * command.latches_goal]

    def _state_inputs(self) -> list[Tensor]:
        """What the program takes after the action."""
        command, device = self._program.command, self._placement.device
        if not (command.from_last_goal or command.latches_goal):
            return []
        rows, tips = self._action_shape[0], len(self._tip_links)
        goal = as_rows("target_pose", self._last_goal(), (rows, 7 * tips), device)
        if not command.latches_goal:
            return [goal]
        return [goal, as_rows("held_axes", self._was_zero(), (rows, 4 * tips), device)]

    def _as_pose(self, rows: Tensor) -> Any:
        return Pose(raw_pose=rows if len(self._tip_links) == 1 else rows.unflatten(1, (-1, 7)))

    def _chain_qpos(self) -> Tensor:
        """``(num_envs, N)``: the controlled joints, then the locked ones."""
        qpos: Tensor = self.articulation.get_qpos()
        return qpos.index_select(1, self._qpos_columns)
