"""Between an arm's actions and its joint targets, for any batch, leaving the arm as it is."""

from __future__ import annotations

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ee_control.action_format import move_to
from ee_control.backends.base import Outputs
from ee_control.control.presets import IkPreset
from ee_control.control.term import GOAL
from ee_control.control.terms.hold import HELD_AXES
from ee_control.errors import InputError
from ee_control.maniskill import poses
from ee_control.maniskill.arm import goal_check, routes
from ee_control.maniskill.arm.adapter import (
    adapter_of,
    arms_in,
)
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.poses import between
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.program.per_env import PerEnv
from ee_control.tensors import Argument


class ArmAction(NamedTuple):
    action: Tensor
    """``(..., A)``: the arm's part of an action, inside its range."""
    saturated: Tensor
    """``(...,)`` bool: whether it falls short of what was asked, for any tip."""


# A clip below these, in metres and radians, is the solver's rounding at the edge of the range.
_NEGLIGIBLE_CLIP = (1e-5,) * 3 + (1e-4,) * 3
_MOST_MISS = (1e-3, 1e-2)  # Metres and radians.
NEXT_TO_NOTHING = 1e-12


def action_to_joint_targets(
    env: Any, action: Any, *, qpos: Any = None, target_pose: Any = None
) -> Tensor:
    """The ``(..., N)`` drive targets, in radians or metres, that the arm would set for an action.

    Args:
        env: An environment, wrapped or not; or, if it has several arms, one arm's controller.
        action: ``(..., A)``, the arm's part only, with all tips' in a row. Leading axes broadcast
            with the state's.
        qpos: ``(..., dof)``, the whole robot's joints. By default the current ones. With
            them given, the setting ``hold`` has nothing to keep.
        target_pose: ``(..., 7)``, the virtual target in the base frame, in the modes that have
            one; with T tips, ``(..., T, 7)`` or ``(..., 7 T)``. By default the current one; needed
            if ``qpos`` is given.
    """
    arm = ArmState(env, qpos, target_pose)
    action = arm.checked("action", action, arm.command.width * arm.tips, "the arm's part only")
    return arm.step(action)["q_target"]


def joint_targets_to_action(
    env: Any, joint_targets: Any, *, qpos: Any = None, target_pose: Any = None
) -> ArmAction:
    """The action whose joint targets put each tip where the ``(..., N)`` given ones do.

    The other arguments are ``action_to_joint_targets``'s. Position modes drop the orientation.

    It returns ``(action, saturated)``. With the default preset, a reachable action comes back
    within 0.01 mm and 0.01°. If an override gives that action another goal, it raises.
    """
    arm = ArmState(env, qpos, target_pose)
    meaning = f"one for each of {', '.join(arm.adapter.arm.joint_names)}"
    wanted = arm.checked("joint_targets", joint_targets, arm.free, meaning)
    action, clipped = arm.action_for(wanted)
    return ArmAction(action, clipped | arm.misses(action, wanted))


def _only_arm(env: Any) -> PositionArm:
    arms = [own] if isinstance(own := adapter_of(env), PositionArm) else arms_in(env, PositionArm)
    if not arms:
        mode = getattr(getattr(env, "unwrapped", None), "control_mode", None)
        raise InputError(
            "env must be an environment made in a pd_ee_* mode with the plugin on, or its "
            f"arm controller, not {type(env).__name__}{f' in {mode!r}' if mode else ''}."
        )
    if len(arms) > 1:
        raise InputError(
            f"This environment has {len(arms)} arms. Pass one's controller instead, such as "
            "agent.controller.controllers['arm']."
        )
    return arms[0]


def _as_rows(x: Tensor, batch: torch.Size) -> Tensor:
    return x.expand((*batch, x.shape[-1])).reshape(batch.numel(), x.shape[-1])


class ArmState:
    """An arm's step from one state, as a function that can be run and inverted.

    Poses are ``(..., T, 7)`` in the base frame, also for one tip.
    """

    def __init__(self, env: Any, qpos: Any = None, target_pose: Any = None) -> None:
        self.adapter = arm = _only_arm(env)
        self._controller, self._route = arm.current(), arm.route
        if self._route.name == "stock":
            raise InputError(f"Conversions cannot follow an arm on the route {self._route}.")
        self.command, self.free, self.tips = arm.command, arm.arm.joints, arm.arm.tips
        preset = self._controller.spec.preset
        assert isinstance(preset, IkPreset)
        self.values, self._preset = self._controller.values, preset
        robot, meaning = arm.part.articulation, "the whole robot's joints"
        joints = robot.get_qpos() if qpos is None else qpos
        joints = self.checked("qpos", joints, len(robot.active_joints), meaning)
        q = joints[..., arm.columns]
        # A PerEnv adds its axis to the batch.
        self.start = self._controller.kinematics.run(q)["start"]
        self._q = q.expand(*self.start.shape[:-1], -1)

        self._state = arm.state(arm.states) if qpos is None else self._unlatched()
        self._last_goal: Tensor | None = None
        if self.command.from_last_goal:
            if target_pose is None and qpos is not None:
                raise InputError("This mode moves from a virtual target: give target_pose too.")
            if target_pose is None:
                target_pose = arm.goal()
            self._last_goal = self.checked_pose("target_pose", target_pose)
        elif target_pose is not None:
            raise InputError("This mode has no virtual target, so target_pose must be None.")

    def as_numbers(self, name: str, values: Any) -> Tensor:
        try:
            return torch.as_tensor(values, dtype=DTYPE, device=self.adapter.placement.device)
        except (TypeError, ValueError, RuntimeError) as problem:
            raise InputError(f"{name} must be a tensor or an array of numbers: {problem}") from None

    def checked(self, name: str, values: Any, width: int, meaning: str) -> Tensor:
        argument, placement = Argument(name, (width,), meaning), self.adapter.placement
        accepted: Tensor = placement.accept(self.as_numbers(name, values), argument)
        return accepted

    def checked_pose(self, name: str, pose: Any, frame: str = "base") -> Tensor:
        """Several tips' poses have an axis for them in a ``Pose``, and none in a state dict."""
        given = self.as_numbers(name, getattr(pose, "raw_pose", pose))
        meaning = f"a position, then a wxyz quaternion, in the {frame} frame"
        if self.tips > 1:
            names = ", ".join(self.adapter.arm.chain.tips)
            meaning += f", for each of {names}; or (..., {self.tips}, 7)"
            given = given.flatten(-2) if given.shape[-2:] == (self.tips, 7) else given
        return self._per_tip(self.checked(name, given, 7 * self.tips, meaning))

    def _per_tip(self, concatenated: Tensor) -> Tensor:
        """``(..., T K)`` as ``(..., T, K)``."""
        return concatenated.reshape(
            *concatenated.shape[:-1], self.tips, concatenated.shape[-1] // self.tips
        )

    def step(self, action: Tensor, unscaled: bool = False) -> Outputs:
        """``StepProgram``'s outputs. ``unscaled`` takes ``alpha`` for 1."""
        state = dict(self._state)
        if self._last_goal is not None:
            state[GOAL] = self._last_goal.flatten(-2)
        batch = self.check_batch("action", action)
        if self._route.name == "methods":
            start = _as_rows(self._origin().flatten(-2), batch)
            goal = routes.goals_of_any_rows(self.adapter.part, _as_rows(action, batch), start)
            action = routes.as_command(self.command, goal, start).reshape(*batch, 7)
        controller = self.adapter.unscaled() if unscaled else self._controller
        return controller.run(0, state, self._q, action)

    def _as_tensor(self, value: Any) -> Tensor:
        """A field's value, which broadcasts with the batch."""
        return value.tensor if isinstance(value, PerEnv) else self.start.new_tensor(value)

    def _origin(self) -> Tensor:
        """The poses that a move starts from."""
        return self.hand_at(self.start) if self._last_goal is None else self._last_goal

    def hand_at(self, joint_targets: Tensor) -> Tensor:
        """From ``(..., N)`` to the tips' poses. Locked joints stay as they are."""
        locked = self._q[..., self.free :].expand(*joint_targets.shape[:-1], -1)
        q = torch.cat([joint_targets, locked], -1)
        return self._per_tip(self._controller.kinematics.run(q)["pose"])

    def at(self, joints: Tensor) -> ArmState:
        """The arm with its ``(num_envs, N)`` joints there instead."""
        other = copy.copy(self)
        other.start, other._q = joints, torch.cat([joints, self._q[..., self.free :]], dim=-1)
        return other

    def forget_target(self) -> None:
        """Move the virtual target, if there is one, back to the hand, and unlatch the goal."""
        self._state = self._unlatched()
        if self._last_goal is not None:
            self._last_goal = self.hand_at(self.start)

    def _unlatched(self) -> dict[str, Tensor]:
        """The state with no past."""
        return self._controller.initial_state(self._q, self._controller.states)

    def action_for(self, joint_targets: Tensor) -> ArmAction:
        """It is saturated only by the action's range, not by what ``misses`` finds."""
        self.check_batch("joint_targets", joint_targets)
        alpha = self.values.get("alpha", 1.0)
        if not isinstance(alpha, PerEnv) and not np.any(alpha):
            raise InputError("With delta_solver_config alpha 0, no action moves the arm.")
        alpha = self._as_tensor(alpha)
        alpha = alpha.masked_fill(alpha == 0, 1.0)  # Then ``misses`` tells.
        return self._action_at(self.hand_at(self.start + (joint_targets - self.start) / alpha))

    def action_for_hand(self, wanted: Tensor) -> ArmAction:
        """The same for the poses that the joint targets are to give."""
        alpha = self._as_tensor(self.values.get("alpha", (1.0,))).mean(dim=-1)
        if "alpha" in self.values:
            share = 1 / alpha.masked_fill(alpha == 0, 1.0).expand(wanted.shape[:-2])
            wanted = between(self.hand_at(self.start).expand_as(wanted), wanted, share)
        return self._action_at(wanted)

    def _action_at(self, wanted: Tensor) -> ArmAction:
        first = self.aimed_at(wanted)
        if not self._preset.corrections:
            return first
        corrected = self._corrected(first, wanted)
        # An iterative answer jumps by 0.01 mm with its count of iterations, and is no shortfall.
        is_iterative = not self._preset.solver.takes_one_step
        return corrected._replace(saturated=first.saturated) if is_iterative else corrected

    def misses(self, action: Tensor, joint_targets: Tensor) -> Tensor:
        """``(...,)``: whether a limit or a setting keeps the action from those tips' poses."""
        return self.misses_pose(self.step(action)["q_target"], self.hand_at(joint_targets))

    def misses_pose(self, joint_targets: Tensor, wanted: Tensor) -> Tensor:
        distances = self.distances(self.hand_at(joint_targets), wanted)
        return (distances > distances.new_tensor(_MOST_MISS)).flatten(-2).any(dim=-1)

    def distances(self, reached: Tensor, wanted: Tensor) -> Tensor:
        """``(..., T, 2)`` metres and radians between poses, on the axes that are controlled."""
        miss = self._twist(*poses.move_between(reached, wanted))
        if (weights := self.values.get("axis_weights")) is not None:
            is_controlled = self._as_tensor(weights) > 0
            is_shared = isinstance(weights, PerEnv) and is_controlled.ndim == 2
            miss = miss * (is_controlled[:, None] if is_shared else is_controlled)
        lengths: Tensor = miss.unflatten(-1, (2, 3)).norm(dim=-1)
        return lengths

    def _twist(self, translation: Tensor, turn: Tensor) -> Tensor:
        """A move as ``(..., 6)``, without its rotation in a position mode."""
        rotation = poses.to_rotation_vector(turn) * (self.command.width > 3)
        return torch.cat([translation, rotation], dim=-1)

    def check_batch(self, name: str, given: Tensor) -> torch.Size:
        states = [self._q, *([] if self._last_goal is None else [self._last_goal.flatten(-2)])]
        try:
            return torch.Size(torch.broadcast_shapes(*(x.shape[:-1] for x in (given, *states))))
        except (RuntimeError, ValueError):
            raise InputError(
                f"{name} has shape {tuple(given.shape)}, whose batch shape must match or "
                f"broadcast with the state's: {' and '.join(str(tuple(x.shape)) for x in states)}."
            ) from None

    def aimed_at(self, goal: Tensor) -> ArmAction:
        """The action that the arm reads as these poses."""
        part = self.adapter.part
        if self._route.name == "kernel":
            return self._inverse_of_command(goal)
        if not routes.unreadable_scales(self.adapter):
            found = self._inverse_of_command(goal)
            given = (found.action, self._rotation_scale(), self._origin().flatten(-2))
            action, rotation_scale, start = (_as_rows(x, found.saturated.shape) for x in given)
            own_goal = routes.goals_of_any_rows(part, action, start)
            if goal_check.is_kernels_goal(
                part, self.command, action, rotation_scale, start, own_goal
            ):
                return found
        raise InputError(
            f"ee_control cannot tell which action gives a goal on the route {self._route}."
        )

    def _rotation_scale(self) -> Tensor:
        """``(3,)`` or ``(num_envs, 3)``, and ``(0,)`` where an action has no rotation to scale."""
        is_scaled = self.command.normalized and self.command.width == 6
        value = self._as_tensor(self.adapter.fields.rotation_scale if is_scaled else ())
        return value.expand(*value.shape[:-1], 3) if is_scaled else value

    def _inverse_of_command(self, goal: Tensor) -> ArmAction:
        """The action that ``command.pose_target`` reads as ``goal``."""
        command, part = self.command, self.adapter.part
        holds = any(state.name == HELD_AXES for state in self._controller.states)
        goal, origin = goal.double(), self._origin().double()
        move, as_vector = move_to(command, goal, origin), command.rotation == "rotation_vector"
        if holds:  # An exact zero would keep the latched goal instead.
            move = move.masked_fill(move == 0, NEXT_TO_NOTHING)
        if not command.normalized:
            move = move.flatten(-2)
            return ArmAction(move.to(DTYPE), ~move.isfinite().all(dim=-1))

        low, high = (self._per_tip(getattr(part, name))[:, :3].double() for name in routes.BOUNDS)
        per_turn = self._rotation_scale().double()[..., None, :]
        per_turn = per_turn.expand(*per_turn.shape[:-2], self.tips, -1)
        per_metre = (0.5 * (high - low)).expand(*per_turn.shape[:-1], 3)
        scale = torch.cat([per_metre, per_turn.abs() if as_vector else per_turn], dim=-1)
        offset = torch.nn.functional.pad(0.5 * (high + low), (0, command.width - 3))
        action = (move - offset) / torch.where(scale == 0, math.inf, scale)
        length = action[..., 3:].norm(dim=-1, keepdim=True).clamp(min=1.0)
        action = torch.cat([action[..., :3].clamp(-1.0, 1.0), action[..., 3:] / length], dim=-1)
        negligible = move.new_tensor(_NEGLIGIBLE_CLIP[: command.width])
        is_met = (offset + scale * action - move).abs() <= negligible
        if holds:  # An axis without a range keeps its goal, and ``misses`` tells.
            is_met = is_met | ((scale == 0) & (offset == 0))
        whole = is_met.flatten(-2).all(dim=-1)
        return ArmAction(action.flatten(-2).to(DTYPE), ~whole)

    def _corrected(self, attempt: ArmAction, wanted: Tensor) -> ArmAction:
        """Stock's solvers miss their one tip's goal, so aim off by as much; keep the best."""
        best, least = attempt.action, wanted.new_full((*attempt.saturated.shape, 6), math.inf)
        for _ in range(self._preset.corrections):
            outputs = self.step(attempt.action, unscaled=True)
            translation, turn = poses.move_between(self.hand_at(outputs["q_target"]), wanted)
            miss = self._twist(translation, turn)[..., 0, :] / wanted.new_tensor(_NEGLIGIBLE_CLIP)
            better = miss.norm(dim=-1, keepdim=True) < least.norm(dim=-1, keepdim=True)
            best, least = (
                torch.where(better, attempt.action, best),
                torch.where(better, miss, least),
            )
            goal = self._per_tip(outputs["goal"])
            turned = poses.multiply(turn, goal[..., 3:])
            attempt = self.aimed_at(torch.cat([goal[..., :3] + translation, turned], dim=-1))
        return ArmAction(best, least.norm(dim=-1) > 1)
