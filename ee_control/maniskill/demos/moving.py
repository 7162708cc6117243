"""``move_to_pose``: step an environment until each hand is at its goal, or gets no nearer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import sapien
import torch
from torch import Tensor

from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill import poses
from ee_control.maniskill.arm.adapter import adapter_of
from ee_control.maniskill.arm.gripper import action_to_hold
from ee_control.maniskill.arm.lookup import arm_of, driver_of
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.conversions import ArmState
from ee_control.maniskill.demos.planned import Pace, PlannedPath
from ee_control.maniskill.demos.reasons import Aim, why_stopped
from ee_control.maniskill.demos.tracking import (
    JointTracker,
    action_to_follow,
    joints_toward,
    most_travel_per_step,
)
from ee_control.maniskill.poses import Line
from ee_control.maniskill.simulator.buffers import DTYPE

_PATIENCE_S = 0.5
# Within that time a distance must shrink by this share of what full speed would cover, or else by
# this share of itself. A distance cannot do so for ever, so every move ends.
_SHARE_OF_FULL_SPEED, _SHARE_OF_REST = 0.01, 0.1


class Progress:
    """Distances and limits are metres and radians, and broadcast to ``(num_envs, T, 2)``.

    Attributes:
        arrived: ``(num_envs,)``: at rest within the tolerance now.
        blocked: ``(num_envs,)``: has stopped coming nearer. It stays set.
    """

    def __init__(
        self, to_goal: Tensor, tolerance: Tensor, most_per_step: Tensor, control_freq: float
    ) -> None:
        self._least, self._tolerance = to_goal, tolerance
        self._patience = max(4, round(_PATIENCE_S * control_freq))
        self._enough = _SHARE_OF_FULL_SPEED * self._patience * most_per_step
        self._idle_steps = torch.zeros(len(to_goal), dtype=torch.long, device=to_goal.device)
        self.arrived = self.blocked = self._idle_steps.bool()

    @property
    def is_stalling(self) -> Tensor:
        """``(num_envs,)``: half-way to being called blocked."""
        return 2 * self._idle_steps >= self._patience

    def restart(self, rows: Tensor, to_goal: Tensor) -> None:
        """These are on their way, even if that leads away from the goal."""
        self._least = torch.where(rows[:, None, None], to_goal, self._least)
        self._idle_steps = self._idle_steps.masked_fill(rows, 0)

    def update(self, to_goal: Tensor, moved: Tensor, is_due: Tensor) -> None:
        """After a step that ``moved`` the hand. ``is_due``: whether it should be at the goal."""
        enough = torch.minimum(self._enough, _SHARE_OF_REST * self._least)
        gains = (to_goal < self._least - enough) & (self._least > self._tolerance)
        self._least = torch.where(gains, to_goal, self._least)
        idle = self._idle_steps + ~self.arrived
        self._idle_steps = idle.masked_fill(gains.flatten(1).any(dim=1), 0)

        is_near, is_still = ((x <= self._tolerance).flatten(1).all(dim=1) for x in (to_goal, moved))
        is_stalled = self._idle_steps >= self._patience
        self.blocked = self.blocked | (is_stalled & ~is_near)
        self.arrived = is_near & ((is_due & is_still) | is_stalled) & ~self.blocked


class WholeAction:
    """``controller`` is the robot's, and ``gripper`` is ``move_to_pose``'s argument.

    A joint controller may drive the gripper too. Its ``arm_columns`` are then the others.
    """

    def __init__(
        self, controller: Any, arm: Any, gripper: Any, arm_columns: Sequence[int] | None = None
    ) -> None:
        self._arm, self._parts = arm, getattr(controller, "controllers", {"arm": arm})
        self._columns = [] if gripper is None else self._gripper_columns(arm_columns)
        self._given = None if gripper is None else self._as_rows(gripper, len(self._columns))

    def __call__(self, arm_action: Tensor, holds_gripper: Tensor) -> Tensor:
        """``(num_envs, A)`` and ``(num_envs,)`` bool, to what ``env.step`` takes."""
        parts = self._parts.values()
        action = torch.cat(
            [arm_action if x is self._arm else action_to_hold(x, arm_action) for x in parts], dim=1
        )
        if self._given is not None:
            held = action[:, self._columns]
            action[:, self._columns] = torch.where(holds_gripper[:, None], held, self._given)
        return action

    def _gripper_columns(self, arm_columns: Sequence[int] | None) -> list[int]:
        found, beside_arm, first = list[int](), list[int](), 0
        for name, part in self._parts.items():
            width = part.single_action_space.shape[0]
            if part is not self._arm and ("gripper" in name or "hand" in name):
                found += range(first, first + width)
            elif part is self._arm and arm_columns is not None:
                beside_arm = [first + x for x in range(len(part.joints)) if x not in arm_columns]
            first += width
        found = found or beside_arm
        if not found:
            raise InputError(
                "gripper must be None, as no subcontroller with 'gripper' or 'hand' in its name "
                f"takes an action. This robot has {', '.join(map(repr, self._parts))}."
            )
        return found

    def _as_rows(self, gripper: Any, width: int) -> Tensor:
        rows = self._arm.scene.num_envs
        wanted = (
            f"gripper must be a finite number, or such numbers as ({rows},) or ({rows}, {width})"
        )
        try:
            given = torch.as_tensor(gripper, dtype=DTYPE, device=self._arm.device)
            table = (given[:, None] if given.ndim == 1 else given).expand(rows, width).clone()
        except (TypeError, ValueError, RuntimeError):
            found = f"shape {tuple(gripper.shape)}" if hasattr(gripper, "shape") else repr(gripper)
            raise InputError(f"{wanted}, not {found}.") from None
        if not table.isfinite().all():
            raise InputError(f"{wanted}, but has NaN or infinity.")
        return table


_FRAMES, _PATHS = ("world", "base"), ("straight", "planned")
# Inertia makes the hand overshoot its setpoint's speed a little, and feedback needs some room.
_SHARE_OF_SPEED_LIMIT, _SHARE_OF_ACTION_RANGE = 0.9, 0.85
_JOINT_SPEED = 2.0  # In a planned move, as a multiple of the hand's angular speed.
_LOOK_AHEAD_STEPS = 2


class _Fields(NamedTuple):
    arrived: Tensor
    """The hand is within the tolerance of its goal."""
    blocked: Tensor
    """It stopped coming nearer: the goal is out of reach, or something is in the way."""
    was_reset: Tensor
    """A wrapper began a new episode during the call."""
    steps: int
    """How often ``env.step`` was called."""
    last_step: tuple[Any, ...]
    """What it last returned: observation, reward, terminated, truncated and info."""


class MoveResult(_Fields):
    """In each environment exactly one of the three ``(num_envs,)`` bool flags is set."""

    reason: Sequence[str | None] = ()
    """For each environment, None or why it is blocked. It is not among the tuple's five fields."""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, reason={self.reason!r})"


def move_to_pose(
    env: Any,
    goal: Any,
    *,
    frame: str = "world",
    gripper: Any = None,
    max_linear_speed: float = 0.25,
    max_angular_speed: float = 1.0,
    tolerance: tuple[float, float] = (0.002, 0.02),
    min_steps: int = 1,
    path: str = "straight",
) -> MoveResult:
    """Take each environment's hand to its goal, along a straight line or around obstacles.

    It calls ``env.step`` until every hand has arrived or is blocked, and those that finish early
    hold still. ``terminated`` and ``truncated`` do not stop it, as they do not stop ManiSkill's
    simulation; a wrapper's reset ends that environment's move.

    It returns three ``(num_envs,)`` flags, of which one is set: ``arrived``; ``blocked``, after
    half a second without coming nearer; and ``was_reset``. With them come ``steps``, and
    ``last_step``, which is what ``env.step`` last returned. Its attribute ``reason`` lists, for
    each environment, None or why it is blocked. The speed profile is a trapezoid with ramps of
    0.25 s, or 0.35 s on each line of a planned way.
    An axis of zero weight does not count for ``tolerance``. It waits for a GPU at every
    step.

    Args:
        env: An environment with one arm in an end-effector or joint position mode. Its wrappers
            see every step, and must pass actions on unchanged.
        goal: A ManiSkill or SAPIEN ``Pose``, or ``(7,)`` or ``(num_envs, 7)`` metres, then wxyz;
            with T tips, ``(num_envs, T, 7)``. Modes without a turn ignore the goal's. Three
            numbers in place of seven ask for a position alone: an arm with fewer than six joints
            then turns its hand as it must, and any other keeps its orientation.
        frame: The goal's: ``"world"``, as an actor's ``pose`` and ``arm.ee_pose``, or ``"base"``,
            as ``arm.ee_pose_at_base``.
        gripper: The gripper's action for every step: a number, ``(num_envs,)`` or
            ``(num_envs, width)``. By default it keeps its targets, as all other joints do.
        max_linear_speed: Metres a second. The mode's action range may allow less.
        max_angular_speed: Radians a second, likewise.
        tolerance: The metres and radians within which a hand has arrived.
        min_steps: Take at least this many steps, such as for the gripper to close.
        path: ``"straight"``, with the shortest turn, or ``"planned"``. A planned way keeps clear of
            the robot itself, and of the arm's ``obstacles`` or else the static scene, as they are
            at the call. A hand that has none is blocked where it is.
    """
    if frame not in _FRAMES:
        raise InputError(unknown_choice("frame", frame, _FRAMES))
    if path not in _PATHS:
        raise InputError(unknown_choice("path", path, _PATHS))
    speeds = (
        _positive("max_linear_speed", max_linear_speed, "metres a second"),
        _positive("max_angular_speed", max_angular_speed, "radians a second"),
    )
    tolerance = _checked_tolerance(tolerance)
    if not isinstance(min_steps, Integral) or min_steps < 1:
        raise InputError(f"min_steps must be a whole number from 1 up, not {min_steps!r}.")
    with torch.no_grad():
        move = _Move(env, goal, frame, gripper, speeds, tolerance, path)
    steps = 0
    while True:
        with torch.no_grad():
            action = move.next_action()
        last_step, steps = env.step(action), steps + 1
        with torch.no_grad():
            arrived, blocked, was_reset = move.observe()
        if was_reset.all() or (steps >= min_steps and (arrived | blocked | was_reset).all()):
            result = MoveResult(arrived, blocked, was_reset, steps, last_step)
            result.reason = [x if flag else None for x, flag in zip(move.reasons, blocked.tolist())]
            return result


class _Move:
    """One call's state. Poses are ``(num_envs, T, 7)`` in the goal's frame."""

    def __init__(
        self,
        env: Any,
        goal: Any,
        frame: str,
        gripper: Any,
        speeds: tuple[float, float],
        tolerance: tuple[float, float],
        path: str,
    ) -> None:
        self._state = state = _arm_state(env)
        self._task, self._arm, self._frame = env.unwrapped, state.adapter.part, frame
        driver = driver_of(self._arm)
        self._joints = None if driver is self._arm else JointTracker(driver, state)
        columns = self._joints.columns if self._joints else None
        self._whole_action = WholeAction(self._task.agent.controller, driver, gripper, columns)
        self._hand = self._resting = hand = self._measured()
        self._goal, has_turn = _checked_goal(state, goal, frame, hand)
        self._tolerance = hand.new_tensor([tolerance[0], tolerance[1] if has_turn else math.inf])
        self._elapsed = self._task.elapsed_steps.clone()
        self._was_reset = torch.zeros(len(hand), dtype=torch.bool, device=hand.device)

        rate, aim = self._arm._control_freq, self._aim()
        most = (_SHARE_OF_SPEED_LIMIT * hand.new_tensor(speeds) / rate).expand(*hand.shape[:2], 2)
        if not self._joints:
            most = torch.minimum(most, _SHARE_OF_ACTION_RANGE * most_travel_per_step(state))
        self._frees_turn = aim.frees_turn
        to_goal = self._distances(hand, self._goal)
        self._progress = Progress(to_goal, self._tolerance, most, rate)
        self._path: Line | PlannedPath
        self.reasons: list[str | None] = [None] * len(hand)
        if path == "straight":
            self._path = Line(hand, self._goal, most, rate, self._distances)
            return
        most_rad = hand.new_tensor(state.adapter.arm.chain.max_velocity[: state.free])
        most_rad = _SHARE_OF_SPEED_LIMIT * most_rad.clamp(max=_JOINT_SPEED * speeds[1]) / rate
        if self._joints:
            most_rad = torch.minimum(most_rad, _SHARE_OF_ACTION_RANGE * self._joints.most_per_step)
        self._path = PlannedPath(aim, Pace(most, most_rad.expand_as(state.start), rate))
        self.reasons = list(self._path.reasons)
        self._progress.blocked = self._was_reset.new_tensor([bool(x) for x in self.reasons])

    def next_action(self) -> Tensor:
        path, has_stopped = self._path, self._has_stopped()
        if isinstance(path, PlannedPath):
            setpoint = path.advance(self._in_base(self._hand))
        else:
            setpoint = path.advance(self._hand, self._progress.is_stalling)
            if self._frees_turn:
                setpoint = torch.cat([setpoint[..., :3], self._hand[..., 3:]], dim=-1)
            setpoint = self._in_base(setpoint)
        setpoint = torch.where(has_stopped[:, None, None], self._in_base(self._resting), setpoint)
        if not self._joints:
            action = action_to_follow(self._arm, setpoint.flatten(1)).action
            return self._whole_action(action, self._was_reset)
        joints = joints_toward(ArmState(self._arm), setpoint)
        if isinstance(path, PlannedPath):
            joints = torch.where(has_stopped[:, None], joints, path.joints)
        return self._whole_action(self._joints.action(joints), self._was_reset)

    def observe(self) -> tuple[Tensor, Tensor, Tensor]:
        """After a step: which environments have arrived, are blocked, and were reset."""
        before, self._elapsed = self._elapsed, self._task.elapsed_steps.clone()
        if (self._elapsed > before + 1).any():
            raise InputError(
                "A wrapper repeats each action, but move_to_pose needs one control step for each "
                "env.step. Pass the environment inside that wrapper."
            )
        is_new = (self._elapsed <= before).to(self._was_reset.device)
        keeps_rest = self._has_stopped() & ~is_new
        self._was_reset = self._was_reset | is_new
        progress, goes_on = self._progress, ~self._was_reset
        if goes_on.any():  # Otherwise the scene may have been rebuilt, and the arm with it.
            last, self._hand = self._hand, self._measured()
            self._resting = torch.where(keeps_rest[:, None, None], self._resting, self._hand)
            to_goal, moved = (self._distances(self._hand, x) for x in (self._goal, last))
            was_blocked = progress.blocked
            if isinstance(self._path, PlannedPath):
                progress.restart(self._path.has_advanced & ~was_blocked, to_goal)
            progress.update(to_goal, moved, self._path.is_over)
            self._explain(progress.blocked & ~was_blocked & goes_on)
        return progress.arrived & goes_on, progress.blocked & goes_on, self._was_reset

    def _explain(self, is_newly_blocked: Tensor) -> None:
        """Now, while they still press on what stops them."""
        if rows := is_newly_blocked.nonzero()[:, 0].tolist():
            aim = self._aim()
            if isinstance(self._path, PlannedPath):
                aim = aim._replace(goal=self._path.ahead(_LOOK_AHEAD_STEPS))
            causes = why_stopped(aim)
            for row in rows:
                self.reasons[row] = causes[row]

    def _aim(self) -> Aim:
        return Aim(ArmState(self._arm), self._in_base(self._goal), self._tolerance)

    def _has_stopped(self) -> Tensor:
        """These hands stay where they were then, so a blocked one presses no longer."""
        return self._progress.blocked | self._was_reset

    def _measured(self) -> Tensor:
        pose = self._arm.ee_pose if self._frame == "world" else self._arm.ee_pose_at_base
        hand: Tensor = pose.raw_pose.reshape(-1, self._state.tips, 7).clone()
        return hand

    def _in_base(self, pose: Tensor) -> Tensor:
        if self._frame == "base":
            return pose
        return poses.in_frame(self._arm.root_link.pose.raw_pose[:, None], pose)

    def _distances(self, start: Tensor, goal: Tensor) -> Tensor:
        """``axis_weights``, which may leave an axis out, is in the base's axes."""
        if "axis_weights" in self._state.values:
            start, goal = self._in_base(start), self._in_base(goal)
        lengths = self._state.distances(start, goal)
        return lengths * lengths.new_tensor([1.0, 0.0]) if self._frees_turn else lengths


def _arm_state(env: Any) -> ArmState:
    if not hasattr(env, "step"):
        raise InputError(f"env must be an environment to step, not {type(env).__name__}.")
    if not isinstance(adapter_of(arm := arm_of(env)), PositionArm):
        raise InputError(
            "move_to_pose needs a pd_ee mode or a joint position mode, not the torque mode "
            f"{env.unwrapped.control_mode!r}."
        )
    return ArmState(arm)


def _checked_goal(state: ArmState, goal: Any, frame: str, hand: Tensor) -> tuple[Tensor, bool]:
    """A copy, since an actor's pose may be a view of the simulator's buffer; and whether its turn
    counts. One that does not is the hand's."""
    if isinstance(goal, sapien.Pose):
        goal = [*goal.p, *goal.q]
    num_envs, numbers = len(hand), state.as_numbers("goal", getattr(goal, "raw_pose", goal))
    if is_position := numbers.shape[-1:] == (3,):
        numbers = torch.nn.functional.pad(numbers, (0, 4), value=0.5)
    given = state.checked_pose("goal", numbers, frame)
    if given.shape[:-2] not in ((), (1,), (num_envs,)):
        raise InputError(
            f"goal must be one pose, or one for each of the {num_envs} environments, but its "
            f"batch shape is {tuple(given.shape[:-2])}."
        )
    given = given.expand(num_envs, state.tips, 7)
    turn = given[..., 3:] / given[..., 3:].norm(dim=-1, keepdim=True)
    is_sound = (given[..., :3].norm(dim=-1) + turn.norm(dim=-1)).isfinite().all(dim=1)
    for row in (~is_sound).nonzero()[:1, 0].tolist():
        raise InputError(
            f"goal must be finite, with a quaternion that is not zero, but in environment {row} it "
            f"is {given[row].flatten().tolist()}."
        )
    has_turn = state.command.width > 3 and not is_position
    return torch.cat([given[..., :3], turn if has_turn else hand[..., 3:]], dim=-1), has_turn


def _positive(name: str, value: Any, unit: str) -> float:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive, finite number of {unit}, not {value!r}.")
    return float(value)


def _checked_tolerance(tolerance: Any) -> tuple[float, float]:
    try:
        metres, radians = tolerance
    except (TypeError, ValueError):
        raise InputError(
            f"tolerance must be a pair (metres, radians), not {tolerance!r}."
        ) from None
    return (
        _positive("tolerance[0]", metres, "metres"),
        _positive("tolerance[1]", radians, "radians"),
    )
