"""``move_to_pose``: step an environment until each hand is at its goal, or gets no nearer."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import sapien
import torch
from torch import Tensor

from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill import poses
from ee_control.maniskill.arm.adapter import (
    arms_in,
)
from ee_control.maniskill.arm.gripper import action_to_hold
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.conversions import ArmState
from ee_control.maniskill.demos.tracking import action_to_follow, most_travel_per_step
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
    """``controller`` is the robot's, and ``gripper`` is ``move_to_pose``'s argument."""

    def __init__(self, controller: Any, arm: Any, gripper: Any) -> None:
        self._arm, self._parts = arm, getattr(controller, "controllers", {"arm": arm})
        self._given: dict[str, Tensor] = {}
        if gripper is not None:
            widths = self._gripper_widths()
            rows = self._as_rows(gripper, sum(widths.values()))
            self._given = dict(zip(widths, rows.split(list(widths.values()), dim=1)))

    def __call__(self, arm_action: Tensor, holds_gripper: Tensor) -> Tensor:
        """``(num_envs, A)`` and ``(num_envs,)`` bool, to what ``env.step`` takes."""
        pieces = []
        for name, part in self._parts.items():
            piece = arm_action if part is self._arm else action_to_hold(part, arm_action)
            if name in self._given:
                piece = torch.where(holds_gripper[:, None], piece, self._given[name])
            pieces.append(piece)
        return torch.cat(pieces, dim=1)

    def _gripper_widths(self) -> dict[str, int]:
        others = {
            name: part.single_action_space.shape[0]
            for name, part in self._parts.items()
            if part is not self._arm and part.single_action_space.shape[0]
        }
        found = {name: x for name, x in others.items() if "gripper" in name or "hand" in name}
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


_FRAMES = ("world", "base")
# Inertia makes the hand overshoot its setpoint's speed a little, and feedback needs some room.
_SHARE_OF_SPEED_LIMIT, _SHARE_OF_ACTION_RANGE = 0.9, 0.85


class MoveResult(NamedTuple):
    """In each environment exactly one of the three ``(num_envs,)`` bool flags is set."""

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
) -> MoveResult:
    """Take each environment's hand along a straight line and the shortest turn to its goal.

    It calls ``env.step`` until every hand has arrived or is blocked, and those that finish early
    hold still. It plans no way around anything. ``terminated`` and ``truncated`` do not stop it,
    as they do not stop ManiSkill's simulation; a wrapper's reset ends that environment's move.

    It returns three ``(num_envs,)`` flags, of which one is set: ``arrived``; ``blocked``, after
    half a second without coming nearer; and ``was_reset``. With them come ``steps``, and
    ``last_step``, which is what ``env.step`` last returned. The speed profile is a trapezoid with
    ramps of 0.25 s. An axis of zero weight does not count for ``tolerance``. It waits for a GPU at
    every step.

    Args:
        env: An environment with one arm in an end-effector mode. Its wrappers see every step, and
            must pass actions on unchanged.
        goal: A ManiSkill or SAPIEN ``Pose``, or ``(7,)`` or ``(num_envs, 7)`` metres, then wxyz;
            with T tips, ``(num_envs, T, 7)``. Position modes ignore the turn.
        frame: The goal's: ``"world"``, as an actor's ``pose`` and ``arm.ee_pose``, or ``"base"``,
            as ``arm.ee_pose_at_base``.
        gripper: The gripper's action for every step: a number, ``(num_envs,)`` or
            ``(num_envs, width)``. By default it keeps its targets, as all other joints do.
        max_linear_speed: Metres a second. The mode's action range may allow less.
        max_angular_speed: Radians a second, likewise.
        tolerance: The metres and radians within which a hand has arrived.
        min_steps: Take at least this many steps, such as for the gripper to close.
    """
    if frame not in _FRAMES:
        raise InputError(unknown_choice("frame", frame, _FRAMES))
    speeds = (
        _positive("max_linear_speed", max_linear_speed, "metres a second"),
        _positive("max_angular_speed", max_angular_speed, "radians a second"),
    )
    tolerance = _checked_tolerance(tolerance)
    if not isinstance(min_steps, Integral) or min_steps < 1:
        raise InputError(f"min_steps must be a whole number from 1 up, not {min_steps!r}.")
    with torch.no_grad():
        move = _Move(env, goal, frame, gripper, speeds, tolerance)
    steps = 0
    while True:
        with torch.no_grad():
            action = move.next_action()
        last_step, steps = env.step(action), steps + 1
        with torch.no_grad():
            arrived, blocked, was_reset = move.observe()
        if was_reset.all() or (steps >= min_steps and (arrived | blocked | was_reset).all()):
            return MoveResult(arrived, blocked, was_reset, steps, last_step)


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
    ) -> None:
        self._state = state = _arm_state(env)
        self._task, self._arm, self._frame = env.unwrapped, state.adapter.part, frame
        self._whole_action = WholeAction(self._task.agent.controller, self._arm, gripper)
        self._hand = self._resting = hand = self._measured()
        self._goal = _checked_goal(state, goal, frame, len(hand))
        self._elapsed = self._task.elapsed_steps.clone()
        self._was_reset = torch.zeros(len(hand), dtype=torch.bool, device=hand.device)

        rate = self._arm._control_freq
        most = torch.minimum(
            _SHARE_OF_SPEED_LIMIT * hand.new_tensor(speeds) / rate,
            _SHARE_OF_ACTION_RANGE * most_travel_per_step(state),
        )
        self._line = Line(hand, self._goal, most, rate, self._distances)
        to_goal = self._distances(hand, self._goal)
        self._progress = Progress(to_goal, hand.new_tensor(tolerance), most, rate)

    def next_action(self) -> Tensor:
        setpoint = self._line.advance(self._hand, self._progress.is_stalling)
        setpoint = torch.where(self._has_stopped()[:, None, None], self._resting, setpoint)
        in_base = self._in_base(setpoint).flatten(1)
        return self._whole_action(action_to_follow(self._arm, in_base).action, self._was_reset)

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
            progress.update(to_goal, moved, self._line.is_over)
        return progress.arrived & goes_on, progress.blocked & goes_on, self._was_reset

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
        base = self._arm.root_link.pose.raw_pose[:, None]
        to_base = poses.inverse(base[..., 3:])
        position = poses.rotate(to_base, pose[..., :3] - base[..., :3])
        return torch.cat([position, poses.multiply(to_base, pose[..., 3:])], dim=-1)

    def _distances(self, start: Tensor, goal: Tensor) -> Tensor:
        """``axis_weights``, which may leave an axis out, is in the base's axes."""
        if "axis_weights" in self._state.values:
            start, goal = self._in_base(start), self._in_base(goal)
        return self._state.distances(start, goal)


def _arm_state(env: Any) -> ArmState:
    if not hasattr(env, "step"):
        raise InputError(f"env must be an environment to step, not {type(env).__name__}.")
    arms, agent = arms_in(env, PositionArm), getattr(getattr(env, "unwrapped", None), "agent", None)
    if len(arms) > 1 or hasattr(agent, "agents_dict"):
        raise InputError(
            "move_to_pose moves one robot with one arm controller, but this environment has "
            "several. Give each arm's controller to action_to_follow instead."
        )
    if not arms:
        mode = getattr(agent, "control_mode", None)
        modes = [x for x in getattr(agent, "supported_control_modes", ()) if x.startswith("pd_ee")]
        raise InputError(
            "move_to_pose needs a ManiSkill environment that was made with the plugin on, in a "
            f"pd_ee mode, not {type(env).__name__}{f' in {mode!r}' if mode else ''}."
            + (f" This robot has {', '.join(map(repr, modes))}." if modes else "")
        )
    return ArmState(env)


def _checked_goal(state: ArmState, goal: Any, frame: str, num_envs: int) -> Tensor:
    """A copy, since an actor's pose may be a view of the simulator's buffer."""
    if isinstance(goal, sapien.Pose):
        goal = [*goal.p, *goal.q]
    given = state.checked_pose("goal", goal, frame)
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
    return torch.cat([given[..., :3], turn], dim=-1)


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
