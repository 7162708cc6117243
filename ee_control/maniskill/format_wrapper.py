"""A gymnasium wrapper that takes a policy's own actions, one at a time or in chunks."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space
from mani_skill.envs.sapien_env import BaseEnv
from torch import Tensor

from ee_control.action_format import ActionFormat, checked_format
from ee_control.control.parameters import Param, read_numbers
from ee_control.errors import InputError
from ee_control.maniskill import poses
from ee_control.maniskill.conversions import ArmAction
from ee_control.maniskill.feedforward import Feedforward
from ee_control.maniskill.policy_robot import PolicyRobot
from ee_control.maniskill.simulator.buffers import DTYPE

_KEY = "action_format"
# A hand within these metres and radians of its last goal is on its path. A move from the measured
# hand then starts at that goal, or every step's small miss, and its sag under a load, would add up.
_ON_PATH = (5e-3, 2e-2)
_PLACED = 1e-4  # Joints that differ by more between two steps were moved by someone else.
_JOINT_RANGE = Param(
    "gripper_joint_range",
    wanted="two different numbers: the joints' position when closed, then when open",
    reader=lambda value: read_numbers(
        value, lambda x: x.size == 2 and np.isfinite(x) & (x[0] != x[1]), 1
    ),
)


class _Memory(NamedTuple):
    """Each has a row for every environment. Poses and openings are ``PolicyRobot``'s."""

    goal: Tensor
    chunk_start: Tensor
    opening: Tensor
    opening_at_chunk_start: Tensor
    gripper_state: Tensor


class ActionFormatWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Takes actions in an ``ActionFormat``, and steps the environment with its mode's own.

    ``step`` takes ``(num_envs, width)``, or a chunk ``(num_envs, H, width)`` for H control steps.
    The gripper's number is last, after each tip's part. Other joints hold still. Unless the format
    has ``setpoint``, it aims past each pose by as much as the arm lags. See docs/policies.md.

    A chunk gives the last observation. Rewards are summed, and ``info`` is taken, up to the step at
    which an episode ends. An environment that is reset within a chunk holds still for the rest.

    ``info["action_format"]`` has four ``(num_envs,)`` tensors. ``position_error`` and
    ``rotation_error`` are the metres and radians from the hand to its last pose, or NaN after a
    reset. ``saturated`` is set if the mode's range or the solver's bounds kept the hand from a
    pose, and ``invalid`` if an action was none, such as NaN. The pose before it then stands.

    Args:
        env: An environment with one arm in an end-effector or a torque mode. It may be wrapped, by
            ``RecordEpisode`` or ``ManiSkillVectorEnv`` too, which then see every control step.
        format: An ``ActionFormat``, or a preset's name.
        chunk_length: With H, the action space has that axis, as a ``RecordEpisode`` around this
            wrapper needs. Only such chunks are then taken.
        starts_chunks: Whether each ``step`` begins a chunk. Otherwise only a reset and
            ``start_chunk`` do, so that a chunk can be sent action by action.
        gripper_joint_range: The gripper's joint position when closed, then when open. By default
            the ends of its controller's range, of which the upper one is open but for a Robotiq.
    """

    def __init__(
        self,
        env: Any,
        format: ActionFormat | str,
        *,
        chunk_length: int | None = None,
        starts_chunks: bool = True,
        gripper_joint_range: Sequence[float] | None = None,
    ) -> None:
        task = getattr(env, "unwrapped", None)
        if not isinstance(task, BaseEnv):
            raise InputError(
                f"ActionFormatWrapper takes a ManiSkill environment, not {type(env).__name__}."
            )
        if not (chunk_length is None or (isinstance(chunk_length, Integral) and chunk_length > 0)):
            raise InputError(f"chunk_length must be None or from 1 up, not {chunk_length!r}.")
        if gripper_joint_range is not None:
            gripper_joint_range = _JOINT_RANGE.checked(gripper_joint_range)
        gym.utils.RecordConstructorArgs.__init__(
            self,
            format=format,
            chunk_length=chunk_length,
            starts_chunks=starts_chunks,
            gripper_joint_range=gripper_joint_range,
        )
        gym.Wrapper.__init__(self, task)  # gymnasium 1 would refuse a vector environment.
        self.env, self.format, self._task = env, checked_format(format), task
        self._chunk_length, self._starts_chunks = chunk_length, starts_chunks
        self._gripper_joint_range = gripper_joint_range
        self.single_action_space = _space(self.format, self._robot(), chunk_length)
        self.action_space = self.single_action_space
        if task.num_envs > 1:  # As ManiSkill's own.
            self.action_space = batch_space(self.single_action_space, task.num_envs)
        self._memory: _Memory | None = None
        self._joints_left_at: Tensor | None = None
        self._feedforward: Feedforward | None = None
        self._is_chunk_new = self._is_rate_unchecked = True

    def _robot(self) -> PolicyRobot:
        return PolicyRobot(self._task, self.format, self._gripper_joint_range)

    def start_chunk(self) -> None:
        """Take the hand as the next ``step`` finds it for the reference of ``"chunk"``."""
        self._is_chunk_new = True

    def reset(self, **arguments: Any) -> Any:
        """The environment's reset."""
        return self.env.reset(**arguments)  # Early RecordEpisodes fail on options=None.

    def step(self, action: Any) -> Any:
        """One control step for an action, and H for a chunk."""
        chunk, task = self._checked(action), self._task
        self._is_chunk_new |= self._starts_chunks
        was_reset = saturated = invalid = torch.zeros_like(chunk[:, 0, 0], dtype=torch.bool)
        result = None
        for each in chunk.unbind(1):
            with torch.no_grad():
                own, falls_short, is_bad = self._own_action(each, was_reset)
            before = task.elapsed_steps.clone()
            result = _joined(result, self.env.step(own), was_reset)
            self._check_rate(before)
            was_reset = was_reset | (task.elapsed_steps <= before).to(chunk.device)
            saturated, invalid = saturated | falls_short, invalid | is_bad
            self._joints_left_at = task.agent.robot.get_qpos().clone()
        assert result is not None and self._memory is not None
        miss = _miss(self._robot().hands(), self._memory.goal)
        metres, radians = miss.masked_fill(was_reset[:, None], np.nan).unbind(1)
        report = {"position_error": metres, "rotation_error": radians}
        report.update(saturated=saturated, invalid=invalid)
        return (*result[:4], {**result[4], _KEY: report})

    def _checked(self, action: Any) -> Tensor:
        """As ``(num_envs, H, width)``."""
        rows, single = self._task.num_envs, self.single_action_space.shape
        try:
            given = torch.as_tensor(action, dtype=DTYPE, device=self._task.device).detach()
        except (TypeError, ValueError, RuntimeError) as problem:
            raise InputError(
                f"The action must be a tensor or array of numbers: {problem}"
            ) from None
        chunk = given[None] if rows == 1 and given.shape == single else given
        chunk = chunk[:, None] if chunk.ndim == 2 else chunk
        is_chunk = chunk.ndim == 3 and chunk.shape[::2] == (rows, single[-1]) and chunk.numel()
        if not (is_chunk and self._chunk_length in (None, chunk.shape[1])):
            shapes = f"{(rows, *single)}" + f" or ({rows}, H, {single[-1]})" * (len(single) == 1)
            raise InputError(
                f"The action has shape {tuple(given.shape)}, but must have shape {shapes}: a "
                f"translation and {self.format.rotation} for each tip, then any gripper's number."
            )
        return chunk

    def _check_rate(self, elapsed_before: Tensor) -> None:
        """Once, as it waits for a GPU."""
        if self._is_rate_unchecked and (self._task.elapsed_steps > elapsed_before + 1).any():
            raise InputError(
                "A wrapper inside ActionFormatWrapper repeats each action, but every control step "
                "needs its own. For a slower policy, lower control_freq in the task's sim_config."
            )
        self._is_rate_unchecked = False

    def _own_action(self, action: Tensor, holds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The environment's action, and in which rows the policy's is saturated and is invalid."""
        format, robot = self.format, self._robot()
        hand, measured_opening = robot.hands(), robot.openings()
        last, is_new = self._recalled(robot, hand, measured_opening)
        metres, radians = _miss(hand, last.goal).unbind(1)
        is_on_path = (metres <= _ON_PATH[0]) & ((radians <= _ON_PATH[1]) | (format.width == 3))
        references = {
            "measured": hand if format.setpoint else _where(is_on_path, last.goal, hand),
            "chunk": last.chunk_start,
        }
        of_arm, numbers = action.tensor_split([robot.tips * format.width], dim=1)
        of_tips = of_arm.unflatten(1, (robot.tips, -1))
        goal = format.to_pose(of_tips, references.get(format.reference, last.goal), hand)
        openings = {"measured": measured_opening, "chunk": last.opening_at_chunk_start}
        reference = openings.get(format.gripper_reference, last.opening)
        opening, state = format.to_opening(numbers, reference, last.gripper_state)

        is_bad = ~(goal.flatten(1).isfinite().all(dim=1) & numbers.isfinite().all(dim=1))
        wanted = last._replace(goal=goal, opening=opening, gripper_state=state)
        self._memory = now = _Memory(*_where(is_bad | holds, last, wanted))
        # Where the reference is the measured hand, a path that it has left is forgotten.
        follows_hand = format.reference == "measured" or (
            format.reference == "chunk" and self._is_chunk_new
        )
        self._is_chunk_new = False
        restarts = is_new | (~is_on_path & follows_hand)
        own, saturated = self._arm_action(robot, robot.in_base(now.goal), restarts)
        return robot.action(own, now.opening), saturated & ~holds, is_bad & ~holds

    def _recalled(
        self, robot: PolicyRobot, hand: Tensor, opening: Tensor
    ) -> tuple[_Memory, Tensor]:
        """The memory, and the rows in which it begins anew: after a reset, wherever that came from,
        and after someone else has placed or stepped the robot."""
        commanded, joints = robot.openings(commanded=True), self._task.agent.robot.get_qpos()
        state = commanded.new_zeros((*commanded.shape, 4))
        fresh = _Memory(hand, hand, commanded, opening, state)
        if self._memory is None or self._joints_left_at is None:
            return fresh, torch.ones_like(joints[:, 0], dtype=torch.bool)
        is_new = (self._task.elapsed_steps == 0).to(joints.device)
        is_new = is_new | ((joints - self._joints_left_at).abs() > _PLACED).any(dim=1)
        memory = self._memory
        if self.format.setpoint and robot.arm.part.config.use_target:
            memory = memory._replace(goal=robot.goals())  # Which the mode's anti-windup has moved.
        memory = _Memory(*_where(is_new, fresh, memory))
        if self._is_chunk_new:
            memory = memory._replace(chunk_start=hand, opening_at_chunk_start=opening)
        return memory, is_new

    def _arm_action(self, robot: PolicyRobot, goal: Tensor, restarts: Tensor) -> ArmAction:
        """For ``(num_envs, T, 7)`` poses in the base frame."""
        if self._feedforward is None or self._feedforward.arm is not robot.arm:
            self._feedforward = Feedforward.of(robot.arm)
        if self.format.setpoint:
            return self._feedforward.action_to_aim(goal)
        return self._feedforward.action_to_arrive(goal, restarts)


def _space(format: ActionFormat, robot: PolicyRobot, chunk_length: int | None) -> gym.spaces.Box:
    """Unbounded where the format takes any number."""
    of_arm = [1.0 if format.normalized else np.inf] * (robot.tips * format.width)
    low, high = sorted((format.gripper_closed, format.gripper_open))
    if format.gripper_reference != "absolute":
        low, high = low - high, high - low
    grippers, shape = robot.width - len(of_arm), (chunk_length, 1) if chunk_length else 1
    sides = [-x for x in of_arm] + [low] * grippers, of_arm + [high] * grippers
    lows, highs = (np.tile(side, shape).astype(np.float32) for side in sides)
    return gym.spaces.Box(lows, highs, dtype=np.float32)


def _miss(hands: Tensor, goals: Tensor) -> Tensor:
    """``(num_envs, 2)``: the most metres and radians of any tip."""
    lengths: Tensor = poses.twist(hands, goals).unflatten(-1, (2, 3)).norm(dim=-1)
    return lengths.amax(dim=1)


def _where(rows: Tensor, these: Any, others: Any) -> Any:
    """By the ``(num_envs,)`` flags, through tuples and dictionaries of tensors."""
    if isinstance(these, dict) and isinstance(others, dict):
        both = {key: _where(rows, x, others[key]) for key, x in these.items() if key in others}
        return {**these, **others, **both}
    if isinstance(these, tuple):
        return tuple(_where(rows, *pair) for pair in zip(these, others))
    if not (isinstance(these, Tensor) and isinstance(others, Tensor)):
        return others
    if these.shape != others.shape or these.shape[:1] != rows.shape:
        return others
    return torch.where(rows.to(these.device).view(-1, *[1] * (these.ndim - 1)), these, others)


def _joined(so_far: Any, step: Any, was_reset: Tensor) -> tuple[Any, ...]:
    """A chunk's five results, after one more step."""
    if so_far is None:
        return (*step[:4], _copied(step[4]))
    obs, *totals, info = step
    reward, terminated, truncated = (torch.as_tensor(x, device=was_reset.device) for x in totals)
    _, earned, was_terminated, was_truncated, earlier = so_far
    has_ended = was_reset | was_terminated | was_truncated
    return (
        obs,
        earned + reward * ~has_ended,
        was_terminated | (terminated & ~has_ended),
        was_truncated | (truncated & ~has_ended),
        _where(has_ended, earlier, info),
    )


def _copied(info: Any) -> Any:
    """ManiSkill counts ``elapsed_steps`` in place."""
    if isinstance(info, dict):
        return {key: _copied(value) for key, value in info.items()}
    return info.clone() if isinstance(info, Tensor) else info
