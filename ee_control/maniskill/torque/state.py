"""What a torque mode remembers from one step to the next: its goal, and its posture."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from mani_skill.agents.controllers.base_controller import BaseController
from torch import Tensor

from ee_control.maniskill.control import graphs
from ee_control.maniskill.control.resetting import resetting
from ee_control.maniskill.simulator.buffers import DTYPE, as_rows
from ee_control.maniskill.torque.kernels import Kernels, SimulatedArm


class Memory(NamedTuple):
    """Each has one row for each environment."""

    goal_pose: Tensor
    """``(num_envs, 7)`` in the base frame."""
    zero_axes: Tensor
    """``(num_envs, 4)``: whether the last action was zero along x, y, z and in its rotation."""
    posture: Tensor
    """``(num_envs, N)``: the joints at the last reset."""
    velocity_bias: Tensor
    """``(num_envs, N)``: what is taken off the simulator's joint velocities."""


class StatefulTorqueController(BaseController):
    """The part of ``TorqueController`` that keeps, resets, saves and restores its state."""

    _robot: SimulatedArm
    _memory: Memory | None = None
    _commanded: Tensor
    """The goal, but NaN where the last action was bad."""
    _is_gravity_stale = True
    """Whether a state was restored, which may have turned the base, and no action has come."""
    _restored_in_reset: Tensor | None = None

    def _current_kernels(self) -> Kernels:
        raise NotImplementedError

    def _remembered(self) -> Memory:
        if self._memory is None:
            return self._remember(self._as_at_rest())
        return self._memory

    def _remember(self, memory: Memory) -> Memory:
        self._memory, self._commanded = memory, memory.goal_pose.clone()
        self._is_gravity_stale = True
        return self._memory

    def _as_at_rest(self) -> Memory:
        """From the joints, as some releases reset a controller before the links have followed."""
        # A bad action restarts the goal at the tip.
        unknown = torch.full((self.scene.num_envs, 7), math.nan, dtype=DTYPE, device=self.device)
        outputs = self._current_kernels().goal(*[unknown[:, :6]] * 3, unknown, unknown[:, :4])
        posture = outputs["q_measured"]
        return Memory(outputs["goal"], outputs["is_zero"], posture, torch.zeros_like(posture))

    def reset(self) -> None:
        with resetting(self.scene, ()):
            mask, restored = self.scene._reset_mask, self._restored_in_reset
        self._restart_goal(mask if restored is None else mask & ~restored)

    def _restart_goal(self, mask: Tensor) -> None:
        """Put the goal at the hand and the posture at the joints, where ``mask`` is set."""
        fresh, kept, rows = self._as_at_rest(), self._remembered(), mask[:, None]
        self._memory = Memory(*(torch.where(rows, *pair) for pair in zip(fresh, kept)))
        self._commanded = torch.where(rows, fresh.goal_pose, self._commanded)

    def _unlatch_goal(self) -> None:
        """Both restart wherever the arm is when they are next needed."""
        if graphs.was_captured(self):  # A replay would not ask.
            self._remember(self._as_at_rest())
        else:
            self._memory = None

    def _let_go(self, mask: Tensor) -> None:
        """The next zero translation aims at wherever the hand is then, where ``mask`` is set."""
        if self._memory is not None:
            zero_axes = self._memory.zero_axes.masked_fill(mask[:, None], 0.0)
            self._memory = self._memory._replace(zero_axes=zero_axes)

    def _saved_state(self) -> dict[str, Tensor]:
        """What an environment's ``get_state_dict`` holds. None of it is observed."""
        return self._remembered()._asdict()

    def set_state(self, state: dict[str, Any] | None) -> None:
        if not (state and all(name in state for name in Memory._fields)):
            self._unlatch_goal()  # It is from another mode, whose goal would yank the arm.
            return
        device, joints, rows = self._placement.device, self._robot.arm.joints, []
        for name, width in zip(Memory._fields, (7, 4, joints, joints)):
            given = torch.as_tensor(state[name], dtype=DTYPE, device=device).detach().clone()
            rows.append(as_rows(name, given, (self.scene.num_envs, width), device))
        self._remember(Memory(*rows))
