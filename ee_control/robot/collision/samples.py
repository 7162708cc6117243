"""Seeded random joints within the limits, by which a fit is judged."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ee_control.robot.bodies import ancestors, body_poses
from ee_control.robot.collision.distances import segment_distance
from ee_control.robot.collision.enclosing import Cell
from ee_control.robot.collision.solids import Robot
from ee_control.robot.tree import Floats

CLEAR_M = 0.005
"""The default margin."""
_COUNT = 6000
LIKELY_STARTS = slice(2)
"""The samples with all joints nearest to zero, and with all in the middle of their ranges."""
_FEW_JOINTS = 2


class Placed(NamedTuple):
    """One capsule in each of S samples, in the base frame."""

    ends: Floats
    """``(S, 2, 3)``."""
    middles: Floats
    """``(3, S)``."""
    radius_m: float
    reach_m: float
    """From the middle."""


class Samples:
    """S configurations of a robot.

    Attributes:
        lower, upper: ``(N,)`` limits, made finite.
        q: ``(S, N)``.
        poses: ``(B + 1, S, 4, 4)`` of the bodies.
    """

    def __init__(self, robot: Robot) -> None:
        self.bodies, self.random = robot.bodies, np.random.RandomState(0)
        lower, upper = np.array(robot.lower), np.array(robot.upper)
        self.lower = np.where(np.isfinite(lower), lower, np.minimum(upper - np.pi, 0) - np.pi)
        self.upper = np.where(np.isfinite(upper), upper, np.maximum(lower + np.pi, 0) + np.pi)
        # Some are at a limit, where links come nearest.
        shares = self.random.uniform(-0.01, 1.01, (_COUNT, len(lower))).clip(0, 1)
        self.q = self.lower + shares * (self.upper - self.lower)
        self.q[LIKELY_STARTS] = np.clip(0.0, lower, upper), (self.lower + self.upper) / 2
        self.poses = body_poses(robot.bodies, self.q)

    def only(self, is_kept: Any) -> Samples:
        fewer = copy.copy(self)
        fewer.q, fewer.poses = self.q[is_kept], self.poses[:, is_kept]
        return fewer

    def joints_between(self, body: int, other: int) -> int:
        """How many of the chain's joints move one relative to the other."""
        between = {*ancestors(self.bodies, body)} ^ {*ancestors(self.bodies, other)}
        drivers = {self.bodies[index].joint.driver for index in between}
        return sum(bool(self.lower[driver] < self.upper[driver]) for driver in drivers)

    def are_neighbours(self, body: int, other: int) -> bool:
        """So few joints lie between them that they cannot touch unseen between the samples."""
        return self.joints_between(body, other) <= _FEW_JOINTS

    def place(self, body: int, cell: Cell) -> Placed:
        ends = moved_ends(self.poses[body], cell.ends)
        reach_m = cell.radius_m + float(np.linalg.norm(cell.ends[1] - cell.ends[0])) / 2
        return Placed(ends, (ends[:, 0] + ends[:, 1]).T.copy() / 2, cell.radius_m, reach_m)


def nearer_than(gap_m: float, own: Placed, others: Sequence[Placed]) -> list[Any]:
    """For each other capsule: the samples in which it is that near."""
    if not others:
        return []
    rows = []
    for other in others:
        between = other.middles - own.middles
        far_m = own.reach_m + other.reach_m + gap_m
        rows.append(np.flatnonzero(np.einsum("is,is->s", between, between) < far_m**2))
    theirs = np.concatenate([other.ends[some] for other, some in zip(others, rows)])
    axes_m = segment_distance(own.ends[np.concatenate(rows)], theirs)
    return [
        some[axis_m < own.radius_m + other.radius_m + gap_m]
        for other, some, axis_m in zip(others, rows, np.split(axes_m, np.cumsum([*map(len, rows)])))
    ]


def moved_ends(poses: Floats, ends: Floats) -> Floats:
    """``(..., 2, 3)`` ends, moved by ``(..., 4, 4)`` poses."""
    return ends @ poses[..., :3, :3].swapaxes(-1, -2) + poses[..., None, :3, 3]
