"""Plan a way that the arm's mode can carry out, time it, and lead the hand along it.

A joint mode follows a plan in joint space as it is. An end-effector mode commands only the hand,
so there the controller is run along the hand's path beforehand, and the joints that it chooses are
checked. A mode that cannot turn the hand searches among the hand's positions.

Poses are ``(num_envs, T, 7)`` in the base frame, and a *way* is ``(num_envs, K, N)`` joints.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ee_control.maniskill import poses
from ee_control.maniskill.arm.lookup import driver_of
from ee_control.maniskill.demos.queries import Queries
from ee_control.maniskill.demos.reasons import Aim, why_unplanned
from ee_control.maniskill.demos.tracking import joints_toward
from ee_control.planning.search import search
from ee_control.planning.shortcuts import shortened, without_repeats
from ee_control.planning.timing import timed

# A shortened way grazes its margin, and drives stray. So a way has this much more where it can.
_ROOM_M = 0.015
_LIFT_M = 0.035  # Into that room, from a grasp or a place on a surface.
_LEAST_GAIN_M = 0.002
_SHORT_MOVE = (0.06, 0.3)  # Metres and radians.
_SEEDS = 6
_RAMP_S = 0.35  # Longer than a ``Line``'s, as a swinging arm overshoots its speed more.
_SAMPLES_PER_LINE = 12
_PIECES_PER_LINE = 64  # For timing. The hand's speed changes within a piece.
_MOST_JUMP_RAD = 0.25  # In one step. More is a singularity, at which drives leave the path.
_MOST_SAMPLE_RAD = 0.6  # Between two samples of a line. More is another branch.
_RAD_PER_M = 5.0  # The search's reaches are sized for joints.
_DETOUR_M = 0.5
_SETTLING_STEPS = 3
_JOINT_SLACK_RAD = 0.03


class Pace(NamedTuple):
    """The most travel in one control step."""

    hand: Tensor
    """``(num_envs, T, 2)`` metres and radians."""
    joints: Tensor
    """``(num_envs, N)``"""
    control_freq: float


class PlannedPath:
    """The setpoints of one move. Unlike a ``Line``'s, they wait for a hand that is held back.

    Attributes:
        reasons: For each environment, None or why it has no way. Then its setpoints stand still.
        joints, has_advanced: ``(num_envs, N)`` and ``(num_envs,)``, of the last setpoint.
    """

    def __init__(self, aim: Aim, pace: Pace) -> None:
        self._aim, self._pace, search = aim, pace, _Search(aim, pace)
        self._joints, self._steps, self.reasons = search.run()
        self._poses, self._in_joints = aim.arm.hand_at(self._joints), search.in_joints
        self._rows, self._step = search.free.rows, torch.zeros_like(self._steps)
        self.joints, self.has_advanced = self._joints[0], self._step > 0

    @property
    def is_over(self) -> Tensor:
        return self._step >= self._steps

    def ahead(self, steps: int) -> Tensor:
        return self._poses[torch.minimum(self._step + steps, self._steps), self._rows]

    def advance(self, hand: Tensor) -> Tensor:
        arm, pace = self._aim.arm, self._pace
        leash = 0.5 * pace.hand + hand.new_tensor(poses.SLACK)
        keeps_up = (arm.distances(hand, self.ahead(0)) <= leash).flatten(1).all(dim=1)
        if self._in_joints:
            lag = (self.joints - arm.adapter.part.qpos).abs()
            keeps_up &= (lag <= 0.5 * pace.joints + _JOINT_SLACK_RAD).all(dim=1)
        self.has_advanced = keeps_up & ~self.is_over
        self._step = self._step + self.has_advanced
        self.joints = self._joints[self._step, self._rows]
        return self.ahead(0)


class _Search:
    def __init__(self, aim: Aim, pace: Pace) -> None:
        self._aim, self._arm, self._pace, adapter = aim, aim.arm, pace, aim.arm.adapter
        self.in_joints = driver_of(adapter.part) is not adapter.part
        self._only_translates = aim.arm.command.width == 3
        self.free = Queries.of(adapter, aim.frees_turn)
        if adapter.arm.has_few_joints and not aim.frees_turn:  # Hardly any pose is exact for it.
            metres, radians = aim.tolerance.tolist()
            self.free = self.free.given(tolerance=metres / 2, rotation_weight=metres / radians)
        self._tight = self.free.among_obstacles()
        self._roomy, self._checked = self._tight.with_room(_ROOM_M), self._tight.with_margin(0.5)
        self._rows, self._start = self.free.rows, self.free.start
        self._joints, self._steps = self._start[None], torch.zeros_like(self._rows)
        self._lacks = self._rows >= 0

    def run(self) -> tuple[Tensor, Tensor, list[str | None]]:
        """The ``(S, num_envs, N)`` joints at each step, each one's last step, and the reasons."""
        start, goal, hand = self._start, self._aim.goal, self._arm.hand_at(self._start)
        is_short = self._arm.distances(hand, goal) <= hand.new_tensor(_SHORT_MOVE)
        if (is_short := is_short.flatten(1).all(dim=1)).any():
            end, is_clear = self._straight(start, goal)
            self._take(torch.stack([start, end], dim=1), is_short & is_clear)
        lifted = self._lifted(hand)
        for queries, lift_m in ((self._roomy, 0.0), (self._roomy, _LIFT_M), (self._tight, 0.0)):
            is_wanted = self._lacks
            for seed in range(_SEEDS):  # Another way may suit the controller.
                if not is_wanted.any():
                    break
                plan = self._among_positions if self._only_translates else self._among_joints
                ways, is_found = plan(queries, lifted, _raised(goal, lift_m), is_wanted, seed)
                ways = torch.where(is_found[:, None, None], ways, lifted[:, None])
                if lift_m:
                    end, is_clear = self._straight(ways[:, -1], goal)
                    ways, is_found = torch.cat([ways, end[:, None]], dim=1), is_found & is_clear
                self._take(torch.cat([start[:, None], ways], dim=1), is_found)
                is_wanted = is_found & self._lacks
        reasons: list[str | None] = [None] * len(start)
        if self._lacks.any():
            causes = why_unplanned(self._aim, self.free, self._tight, lifted, self._lacks)
            reasons = [x if lacks else None for x, lacks in zip(causes, self._lacks.tolist())]
        return self._joints, self._steps, reasons

    def _straight(self, start: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """The joints for a pose near by, and whether the line to them is clear."""
        end = self._tight.solve(self._rows, start, goal)["q_target"]
        is_near = (end - start).abs().amax(dim=1) <= _MOST_SAMPLE_RAD
        is_there = self._aim._replace(goal=goal).is_met(end)
        return end, is_near & is_there & self._tight.is_clear(self._rows, start, end)

    def _lifted(self, hand: Tensor) -> Tensor:
        """Where the search starts: higher up, if that gives a hand the room that it lacks."""
        here = self._roomy.place(self._start)
        if not (is_close := here["clearance"] < here["margin"]).any():
            return self._start
        end, is_clear = self._straight(self._start, _raised(hand, _LIFT_M))
        helps = self._roomy.place(end)["clearance"] > here["clearance"] + _LEAST_GAIN_M
        return torch.where((is_close & is_clear & helps)[:, None], end, self._start)

    def _among_joints(
        self, queries: Queries, start: Tensor, goal: Tensor, is_wanted: Tensor, seed: int
    ) -> tuple[Tensor, Tensor]:
        """The ways, and which of them are found."""
        plan = queries.plan(start, goal, is_wanted, seed)
        return plan.waypoints, plan.found

    def _among_positions(
        self, queries: Queries, start: Tensor, goal: Tensor, is_wanted: Tensor, seed: int
    ) -> tuple[Tensor, Tensor]:
        """The same, with straight lines of the hand between the corners."""
        hand = self._arm.hand_at(start)

        def joints_at(rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
            """For ``(E, M, 3 T)`` points: ``(E, M, N)``, and whether all M are in reach."""
            each = rows.repeat_interleave(points.shape[1])
            positions = points.reshape(len(each), -1, 3) / _RAD_PER_M
            wanted = torch.cat([positions, hand[each, :, 3:]], dim=-1)
            found = queries.solve(each, start[each], wanted)
            joints = found["q_target"].unflatten(0, points.shape[:2])
            return joints, found["converged"].view(points.shape[:2]).all(dim=1)

        def is_clear(rows: Tensor, a: Tensor, b: Tensor) -> Tensor:
            if not len(rows):
                return rows.bool()
            shares = torch.linspace(0, 1, _SAMPLES_PER_LINE + 1, device=a.device)[:, None]
            joints, passes = joints_at(rows, torch.lerp(a[:, None], b[:, None], shares))
            passes &= joints.diff(dim=1).abs().amax(dim=(1, 2)) <= _MOST_SAMPLE_RAD
            passes[passes.clone()] = _is_all_clear(queries, rows[passes], joints[passes])
            return passes

        ends = _RAD_PER_M * torch.stack([hand, goal], dim=1)[..., :3].flatten(2)
        joints, is_in_reach = joints_at(self._rows, ends)
        here, there = (queries.place(x) for x in joints.unbind(1))
        is_wanted = is_wanted & is_in_reach & (there["clearance"] >= there["margin"])
        is_wanted &= here["clearance"] >= 0
        is_found = is_wanted & is_clear(self._rows, *ends.unbind(1))
        if len(rows := (is_wanted & ~is_found).nonzero()[:, 0]):
            own, detour = ends[rows], _RAD_PER_M * _DETOUR_M
            bounds = own.amin(dim=1) - detour, own.amax(dim=1) + detour
            goals = own[:, 1:], is_wanted[rows, None]
            rows, found = search(is_clear, rows, own[:, 0], goals, bounds, seed)
        if len(rows):
            found, is_found[rows] = shortened(is_clear, rows, found, seed), True
            ends = _padded(ends.transpose(0, 1), found.shape[1]).transpose(0, 1).clone()
            ends[rows] = found
        return joints_at(self._rows, ends)[0], is_found

    def _take(self, ways: Tensor, is_found: Tensor) -> None:
        """Those that the mode can carry out."""
        if not (is_found := is_found & self._lacks).any():
            return
        ways = without_repeats(torch.where(is_found[:, None, None], ways, self._start[:, None]))
        joints, hands, steps = self._timed(ways)
        if not self.in_joints:
            joints, steps = self._rehearsed(hands), steps + _SETTLING_STEPS
            is_found &= joints.diff(dim=0).abs().amax(dim=(0, 2)) <= _MOST_JUMP_RAD
            is_found &= self._aim.is_met(joints[steps, self._rows])
            is_found &= _is_all_clear(self._checked, self._rows, joints.transpose(0, 1))
        count = max(len(joints), len(self._joints))
        both = _padded(joints, count), _padded(self._joints, count)
        self._joints = torch.where(is_found[:, None], *both)
        self._steps, self._lacks = (
            torch.where(is_found, steps, self._steps),
            self._lacks & ~is_found,
        )

    def _timed(self, ways: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The joints and the poses at S steps, and each one's last step. It rests at corners."""
        pace, rows, lines = self._pace, self._rows, ways.shape[1] - 1

        def along(places: Tensor) -> tuple[Tensor, Tensor]:
            """``(M, num_envs)`` places, which count the lines."""
            line = places.long().clamp(max=lines - 1)
            share, a, b = places - line, ways[rows, line], ways[rows, line + 1]
            joints = torch.lerp(a, b, share[..., None])
            if self._only_translates:
                return joints, poses.between(self._arm.hand_at(a), self._arm.hand_at(b), share)
            return joints, self._arm.hand_at(joints)

        places = torch.arange(lines * _PIECES_PER_LINE + 1, device=rows.device) / _PIECES_PER_LINE
        joints, hands = along(places[:, None].expand(-1, len(rows)))
        # The steps that each piece takes at the full speed of whatever is slowest.
        costs = (
            torch.maximum(
                (self._arm.distances(hands[:-1], hands[1:]) / pace.hand).amax(dim=(2, 3)),
                (joints.diff(dim=0).abs() / pace.joints).amax(dim=2),
            ).T
            * (joints.diff(dim=0) != 0).any(dim=2).T
        )
        spent = torch.nn.functional.pad(costs.cumsum(dim=1), (1, 0))
        ramp = max(1.0, _RAMP_S * pace.control_freq)
        corners, one = spent[:, ::_PIECES_PER_LINE, None], spent.new_ones(1)
        due, steps = timed(corners, 1.0, one, one / ramp)
        due = due[..., 0].contiguous()
        piece = (torch.searchsorted(spent, due) - 1).clamp(0, costs.shape[1] - 1)
        share = (due - spent.gather(1, piece)) / costs.gather(1, piece)
        share = share.nan_to_num(0.0, 0.0, 0.0).clamp(0.0, 1.0)
        return (*along(((piece + share) / _PIECES_PER_LINE).T), steps)

    def _rehearsed(self, hands: Tensor) -> Tensor:
        """The joints that the controller takes, if they keep up with their targets."""
        joints = [self._start]
        for hand in _padded(hands, len(hands) + _SETTLING_STEPS)[1:]:
            joints.append(joints_toward(self._arm.at(joints[-1]), hand))
        return torch.stack(joints)


def _is_all_clear(queries: Queries, rows: Tensor, ways: Tensor) -> Tensor:
    lines = ways.shape[1] - 1
    ends = ways[:, :-1].flatten(0, 1), ways[:, 1:].flatten(0, 1)
    return queries.is_clear(rows.repeat_interleave(lines), *ends).view(len(rows), lines).all(dim=1)


def _padded(each: Tensor, count: int) -> Tensor:
    """With its last, along the first axis."""
    return torch.cat([each, each[-1:].expand(count - len(each), *each.shape[1:])])


def _raised(pose: Tensor, metres: float) -> Tensor:
    return pose + pose.new_tensor([0, 0, metres, 0, 0, 0, 0])
