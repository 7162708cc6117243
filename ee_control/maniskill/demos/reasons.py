"""Say why a hand does not get to its goal. Poses are ``(num_envs, T, 7)`` in the base frame."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ee_control.controller import solution_from
from ee_control.maniskill import poses
from ee_control.maniskill.conversions import ArmState
from ee_control.maniskill.demos.queries import Queries
from ee_control.maniskill.demos.tracking import step_toward
from ee_control.maniskill.simulator.buffers import in_order_for
from ee_control.maniskill.simulator.contacts import force_on
from ee_control.program.per_env import PerEnv

_PROBE = (0.02, 0.1)  # The metres and radians of a trial move.
_MOST_PROBE_RAD = 0.5  # More is another branch, or a stretched arm.
_AT_LIMIT_RAD, _AT_MARGIN_M, _ROUNDING_M = 0.02, 0.01, 2e-5


class Aim(NamedTuple):
    """A goal, and what counts as being there."""

    arm: ArmState
    goal: Tensor
    tolerance: Tensor
    """``(2,)`` metres and radians. The second is infinite where the turn does not count."""

    @property
    def frees_turn(self) -> bool:
        """Any other arm keeps its orientation when it is given none."""
        return self.arm.adapter.arm.has_few_joints and bool(self.tolerance[1].isinf())

    def misses(self, joints: Tensor) -> Tensor:
        """``(num_envs, T, 2)``: the position's and the turn's, in tolerances."""
        return self.arm.distances(self.arm.hand_at(joints), self.goal) / self.tolerance

    def is_met(self, joints: Tensor) -> Tensor:
        return self.misses(joints).amax(dim=(1, 2)) <= 1


def why_stopped(aim: Aim) -> list[str]:
    """For hands that still try. A short trial move tells what is in the way from what the joints
    cannot do."""
    arm, free = aim.arm, Queries.of(aim.arm.adapter, aim.frees_turn)
    hand, before = arm.hand_at(arm.start), aim.misses(arm.start)
    share = 1 / (before * (aim.tolerance.nan_to_num(posinf=0.0) / before.new_tensor(_PROBE)))
    share = share.amin(dim=(1, 2)).clamp(max=1.0)
    probe = poses.between(hand, aim.goal, share)

    def gains(joints: Tensor) -> Tensor:
        gain = before - aim.misses(joints)
        is_gain = (before > 1) & (gain >= 0.5 * share[:, None, None] * before)
        if arm.adapter.arm.has_few_joints:  # Its turn gives way.
            gain = gain[..., :1]
        return is_gain.flatten(1).any(dim=1) & (gain.amin(dim=(1, 2)) > -1)

    near = free.given(max_joint_step=_MOST_PROBE_RAD)
    tried = near.solve(free.rows, free.start, probe)["q_target"]
    touches = _is_touching(arm.adapter.part.articulation).tolist()
    causes = ["contact" if x else "stalled" for x in touches]
    own = solution_from(step_toward(arm, probe), arm.adapter.controller.values)
    if own.clearance is not None:
        margin = arm.adapter.settings.now["collision_margin"]
        margin_m = margin.tensor.flatten() if isinstance(margin, PerEnv) else margin
        is_kept_away = (own.clearance < margin_m + _AT_MARGIN_M) & ~gains(own.q)
        pairs = own.nearest_pair
        for row in is_kept_away.nonzero()[:, 0].tolist():
            causes[row] = f"obstacle: {pairs[row][0]}"
    unlimited = _unlimited(aim, free)
    # A stretched arm can still trade its position for a turn, and so seems able to go on.
    parts = 1 if arm.adapter.arm.has_few_joints else 2
    is_in_reach = aim.misses(unlimited)[..., :parts].amax(dim=(1, 2)) <= 1
    return _where(gains(tried) & is_in_reach, causes, _why_unreachable(aim, free, unlimited, tried))


def why_unplanned(
    aim: Aim, free: Queries, among: Queries, starts: Tensor, rows: Tensor
) -> list[str]:
    """For the ``(num_envs,)`` mask ``rows``, which have no way from the joints ``starts``."""
    anyhow = free.plan(starts, aim.goal, rows, 0)
    ends = torch.where(anyhow.found[:, None], anyhow.waypoints[:, -1], starts)
    is_stuck = among.place(starts)["clearance"] < -_ROUNDING_M
    failures = among.plan(starts, aim.goal, rows & anyhow.found & ~is_stuck, 0).reason
    is_taken = rows.new_tensor([x == "goal" for x in failures])
    names = among.nearest(torch.where(is_stuck[:, None], starts, ends))
    causes = _where(is_stuck | is_taken, [f"obstacle: {x}" for x in names], ["no path"] * len(rows))
    return _where(anyhow.found, causes, _why_unreachable(aim, free, _unlimited(aim, free), None))


def _unlimited(aim: Aim, free: Queries) -> Tensor:
    """The joints for the goal, if they had no limits."""
    return free.without_limits().solve(free.rows, free.start, aim.goal)["q_target"]


def _why_unreachable(
    aim: Aim, free: Queries, unlimited: Tensor, stopped_at: Tensor | None
) -> list[str]:
    """A limit is to blame if the goal could be had without the limits. A hand that has set out
    must also have stopped at that limit."""
    arm, limits = aim.arm, free.place(free.start)
    lower, upper = limits["lower"], limits["upper"]
    blame = torch.maximum(lower - unlimited, unlimited - upper)
    is_suspect = blame > 0
    if stopped_at is None:
        turn_free = Queries.of(arm.adapter, frees_turn=True)
        is_in_place = turn_free.plan(free.start, aim.goal, free.rows >= 0, 0).found
    else:
        is_suspect = torch.minimum(stopped_at - lower, upper - stopped_at) < _AT_LIMIT_RAD
        is_in_place = aim.misses(stopped_at)[..., 0].amax(dim=1) <= 1
    would_arrive = aim.is_met(unlimited)
    if arm.adapter.arm.has_few_joints:
        would_arrive |= ~is_in_place & (aim.misses(unlimited)[..., 0].amax(dim=1) <= 1)

    names = arm.adapter.arm.joint_names
    joints = blame.masked_fill(~is_suspect, -torch.inf).argmax(dim=1).tolist()
    causes = ["out of reach: orientation" if x else "out of reach" for x in is_in_place.tolist()]
    at_limit = [f"joint limit: {names[x]}" for x in joints]
    causes = _where(would_arrive & is_suspect.any(dim=1), at_limit, causes)
    if (box := arm.adapter.settings.now["workspace"]) is None:
        return causes
    box = box.tensor if isinstance(box, PerEnv) else lower.new_tensor(box)[None]
    beyond = torch.maximum(box[:, :1] - aim.goal[..., :3], aim.goal[..., :3] - box[:, 1:])
    is_outside = beyond.amax(dim=(1, 2)) > aim.tolerance[0]
    return _where(is_outside, ["out of reach: workspace"] * len(causes), causes)


def _is_touching(robot: Any) -> Tensor:
    with in_order_for(robot):
        forces = torch.cat([force_on(robot, [link.name]) for link in robot.links], dim=1)
    return (forces != 0).any(dim=1)


def _where(flags: Tensor, these: list[str], others: list[str]) -> list[str]:
    return [a if flag else b for flag, a, b in zip(flags.tolist(), these, others)]
