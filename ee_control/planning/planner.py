"""Plan for rows of joints: check the start, find the goals, search, and shorten."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ee_control.backends.base import Compiled, working_eps
from ee_control.backends.chooser import compiled_for
from ee_control.control.parameters import (
    POSITIVE,
    POSITIVE_OR_INFINITE,
    UNREADABLE,
    Range,
    read_numbers,
)
from ee_control.control.step import StepProgram
from ee_control.control.term import Spec
from ee_control.errors import InputError
from ee_control.ik import ITERATIONS, random_starts
from ee_control.planning import timing
from ee_control.planning.programs import EdgeProgram, PlaceProgram, RowKernel
from ee_control.planning.search import lengths, search
from ee_control.planning.shortcuts import shortened
from ee_control.program.fields import Numbers, Program
from ee_control.tensors import Placement

_REASONS = (None, "start", "goal", "search")
_STARTS_AT_ONCE, _MOST_STARTS, _MOST_GOALS = 32, 256, 8
_DISTINCT_RAD, _ROUNDING_M, _ROUNDING_RAD = 0.3, 2e-5, 1e-6


@dataclass(frozen=True, eq=False)
class Plan:
    """A way through joint space for each row, or why there is none."""

    found: Tensor
    """``(...,)``"""
    waypoints: Tensor
    """``(..., K, N)``, joined by straight lines and padded with the last. A row that has found no
    way stays at its start."""
    _failures: Tensor

    @property
    def reason(self) -> Any:
        """In nested lists of the batch's shape, None or what failed.

        ``"start"``: it touches something, or a number of the row is not valid. ``"goal"``: it is
        within the margin, beyond a joint limit or out of reach. ``"search"``: no way was found.
        """

        def named(x: Any) -> Any:
            return list(map(named, x)) if isinstance(x, list) else _REASONS[x]

        return named(self._failures.tolist())

    def timed(self, period: float, max_velocity: Any, max_acceleration: Any) -> timing.Trajectory:
        """The joints every ``period`` seconds. It rests at each waypoint, to keep to the lines.

        The limits are per second and per second squared: one number, or one for each joint.
        """
        batch, ways = self.found.shape, self.waypoints.reshape(-1, *self.waypoints.shape[-2:])

        def numbers(name: str, value: Any, valid: Range, *shapes: tuple[int, ...]) -> Tensor:
            try:
                own = read_numbers(value, lambda x: x.shape in shapes and valid.holds(x), 0, 1)
            except UNREADABLE:
                per_joint = f", or {ways.shape[2]} of them" * (len(shapes) > 1)
                raise InputError(
                    f"{name} must be {valid.words}{per_joint}, not {value!r}."
                ) from None
            return ways.new_tensor(own, dtype=torch.float64).expand(ways.shape[2])

        q, steps = timing.timed(
            ways,
            float(numbers("period", period, POSITIVE, ())[0]),
            numbers("max_velocity", max_velocity, POSITIVE_OR_INFINITE, (), ways.shape[2:]),
            numbers("max_acceleration", max_acceleration, POSITIVE, (), ways.shape[2:]),
        )
        return timing.Trajectory(q.reshape(*batch, *q.shape[1:]), steps.reshape(batch))


class Planner:
    """For a ``Spec`` with ``Use.SOLVE_IK``. Its first N joints move, and the others stay."""

    def __init__(self, spec: Spec, backend: str, placement: Placement) -> None:
        self._spec, self._where = spec, (backend, placement.device, placement.dtype)
        place, self._values = PlaceProgram.of(spec)
        self._programs = place, EdgeProgram(place.arm, place.terms)
        self._compiled = compiled_for(self._programs, *self._where)

    @cached_property
    def _solver(self) -> tuple[Program, Compiled, Numbers]:
        spec = self._spec
        given = {"max_joint_step": math.inf, **spec.given}
        given["rotation_weight"] = spec["rotation_weight"] or spec.arm.usual_rotation_weight
        given["max_iterations"] = spec.settings.changed.get("max_iterations", ITERATIONS)
        free = replace(spec, given=given, collision_model=None)
        program, values = StepProgram.of(free, "solution", working_eps(self._where[2]))
        return program, compiled_for((program,), *self._where)[0], values

    @torch.no_grad()
    def plan(
        self,
        q: Tensor,
        goal_q: Tensor | None = None,
        goal_pose: Tensor | None = None,
        seed: int = 0,
    ) -> Plan:
        """From ``(rows, K)`` joints, to ``(rows, N)`` joints or ``(rows, 7 T)`` poses."""
        joints, rows = self._spec.arm.joints, torch.arange(len(q), device=q.device)
        starts = q[:, :joints]
        place, edge = (RowKernel(*x, self._values) for x in zip(self._programs, self._compiled))

        def whole(own: Tensor, points: Tensor) -> Tensor:
            return torch.cat([points, q[own, joints:]], dim=1) if q.shape[1] > joints else points

        def is_clear(own: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return edge(own, whole(own, a), b - a)["is_clear"] if len(own) else own.bool()

        def is_goal(own: Tensor, points: Tensor) -> Tensor:
            there = place(own, whole(own, points.nan_to_num(0.0, 0.0, 0.0)))
            beyond = torch.maximum(there["lower"] - points, points - there["upper"]).amax(1)
            return (beyond <= _ROUNDING_RAD) & (there["clearance"] >= there["margin"] - _ROUNDING_M)

        here = place(rows, q.nan_to_num(0.0, 0.0, 0.0))
        can_start = q.isfinite().all(1) & ~here["invalid"] & (here["clearance"] >= -_ROUNDING_M)
        if goal_q is not None:
            goals, counts = goal_q[:, None], is_goal(rows, goal_q)[:, None]
        else:
            assert goal_pose is not None
            solve = RowKernel(*self._solver)
            goals, counts = self._branches(solve, is_goal, q, goal_pose, can_start, seed)
        failures = torch.where(can_start, torch.where(counts.any(1), 3, 2), 1)
        counts = counts & can_start[:, None]

        # The straight line to the nearest goal, or else a search.
        goals = torch.where(counts[..., None], goals, starts[:, None])
        own = counts[:, 0].nonzero()[:, 0]
        is_straight = is_clear(own, starts[own], goals[own, 0])
        ways = torch.stack([starts, starts], dim=1)
        ways[own[is_straight], 1], failures[own[is_straight]] = goals[own[is_straight], 0], 0
        if len(own := own[~is_straight]):
            ends = torch.cat([starts[own, None], goals[own]], dim=1)
            # Half a turn beyond the ends gives every angle, and wider bounds only slow the search.
            lower = torch.maximum(here["lower"][own], ends.amin(1) - math.pi)
            upper = torch.minimum(here["upper"][own], ends.amax(1) + math.pi)
            own, found = search(
                is_clear, own, starts[own], (goals[own], counts[own]), (lower, upper), seed
            )
        if len(own):
            found, failures[own] = shortened(is_clear, own, found, seed), 0
            ways = torch.cat([ways[:, :1], ways[:, 1:].expand(-1, found.shape[1] - 1, -1)], dim=1)
            ways[own] = found
        return Plan(failures == 0, ways, failures)

    def _branches(
        self, solve: RowKernel, is_goal: Any, q: Tensor, poses: Tensor, is_wanted: Tensor, seed: int
    ) -> tuple[Tensor, Tensor]:
        """``(rows, G, N)`` distinct answers for the poses, the nearest first, and which count."""
        joints, count = self._spec.arm.joints, _STARTS_AT_ONCE
        table = q.new_tensor(random_starts(self._spec.arm.chain, seed, _MOST_STARTS).tolist())
        answers = q.new_zeros(len(q), count, joints)
        distances = q.new_full((len(q), count), math.inf)
        for starts in table.split(count):
            if not len(own := (is_wanted & distances.isinf().all(1)).nonzero()[:, 0]):
                break
            tried, each = q[own, None].repeat(1, count, 1), own.repeat_interleave(count)
            tried[:, 1:, :joints] = starts[1:, :joints]
            found = solve(each, tried.flatten(0, 1), poses[each])
            targets, is_good = found["q_target"], found["converged"].clone()
            is_good[found["converged"]] = is_goal(each[is_good], targets[is_good])
            answers[own] = targets.view(len(own), count, joints)
            far = lengths(targets - q[each, :joints]).masked_fill(~is_good, math.inf)
            distances[own] = far.view(len(own), count)
        goals, counts, rows = [], [], torch.arange(len(q), device=q.device)
        for _ in range(_MOST_GOALS):
            least, nearest = distances.min(1)
            goals.append(answers[rows, nearest])
            counts.append(least < math.inf)
            distances[lengths(answers - goals[-1][:, None]) < _DISTINCT_RAD] = math.inf
        return torch.stack(goals, dim=1), torch.stack(counts, dim=1)
