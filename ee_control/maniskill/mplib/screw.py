"""A screw motion: the hand turns about one fixed axis while it slides along it."""

from __future__ import annotations

import math

import numpy as np
import torch
from scipy.interpolate import CubicHermiteSpline, CubicSpline
from scipy.linalg import expm
from scipy.spatial.transform import Rotation

from ee_control.controller import Controller
from ee_control.errors import InputError
from ee_control.robot.tree import Floats

_SPACING_M, _SPACING_RAD = 0.01, 0.03
_MOST_POSES, _GRID_PER_POSE, _MOST_STEPS = 2000, 8, 1_000_000
_TOLERANCE_M, _TOLERANCE_RAD = 1e-3, 1e-2
# Five joints seldom have the very orientation that a script asks for, and mplib lets this pass.
_FEW_JOINTS_TOLERANCE_RAD = 0.1


def as_poses(matrices: Floats) -> Floats:
    """From ``(..., 4, 4)`` to ``(..., 7)``: metres, then a wxyz quaternion."""
    xyzw = Rotation.from_matrix(matrices[..., :3, :3]).as_quat()
    return np.concatenate([matrices[..., :3, 3], np.roll(xyzw, 1, -1)], -1)


def poses_along(start: Floats, goal: Floats) -> Floats:
    """``(P, 7)`` evenly spaced poses between two ``(4, 4)``, without the start."""
    change = np.linalg.solve(start, goal)
    turn = Rotation.from_matrix(change[:3, :3]).as_rotvec()
    cross = np.cross(np.eye(3), turn)
    # The corner of this exponential is the left Jacobian, which takes a twist to its translation.
    jacobian = expm(np.block([[cross, np.eye(3)], [np.zeros((3, 6))]]))[:3, 3:]
    slide = np.linalg.solve(jacobian, change[:3, 3])
    count = max(np.linalg.norm(slide) / _SPACING_M, np.linalg.norm(turn) / _SPACING_RAD)
    count = math.ceil(np.clip(count, 1, _MOST_POSES))
    step = expm(np.block([[cross, slide[:, None]], [np.zeros((1, 4))]]) / count)
    return as_poses(np.array([start := start @ step for _ in range(count)]))


def joints_along(controller: Controller, q: Floats, poses: Floats) -> Floats | None:
    """``(P + 1, N)`` joints from ``q`` through the poses, or None if the hand cannot follow."""
    tolerance_rad = _TOLERANCE_RAD if len(q) >= 6 else _FEW_JOINTS_TOLERANCE_RAD
    path = [torch.tensor(q)]
    for pose in torch.tensor(poses):
        found = controller.solve(path[-1], pose)
        if not (found.position_error < _TOLERANCE_M and found.rotation_error < tolerance_rad):
            return None
        path.append(found.q)
    return torch.stack(path).numpy()


def timed_along(
    path: Floats, period: float, max_velocity: Floats, max_acceleration: Floats
) -> Floats:
    """``(S, N)`` joints on a spline through ``(P, N)``, from rest to rest within the limits."""
    spline = CubicSpline(np.linspace(0, 1, len(path)), path)
    progress = _fastest_progress(spline, max_velocity, max_acceleration)
    seconds = progress.x[-1]
    steps = math.ceil(seconds / period)
    # That keeps the limits only on its grid, so the samples themselves have the last word.
    while steps <= _MOST_STEPS:
        q: Floats = spline(progress(np.linspace(0, seconds, steps + 1)))
        at_rest = np.pad(q, ((1, 1), (0, 0)), "edge")
        too_fast, too_sudden = (
            (np.abs(np.diff(at_rest, order, axis=0)) / (limit * period**order)).max()
            for order, limit in ((1, max_velocity), (2, max_acceleration))
        )
        if (excess := max(too_fast, math.sqrt(too_sudden))) <= 1:
            return q
        steps = math.ceil(steps * excess)
    raise InputError(
        f"The move would have over {_MOST_STEPS:,} steps. Give a longer time_step or higher limits."
    )


def _fastest_progress(
    spline: CubicSpline, max_velocity: Floats, max_acceleration: Floats
) -> CubicHermiteSpline:
    """From seconds to the spline's parameter s, by a forward and a backward pass over ṡ².

    A joint's acceleration is q' s̈ + q'' ṡ², so s̈ gets what the bend leaves of the limit.
    """
    grid = np.linspace(0, 1, _GRID_PER_POSE * len(spline.x) + 1)
    slopes, bends = (np.abs(spline(grid, order)) + 1e-12 for order in (1, 2))
    squares = np.minimum((max_velocity / slopes) ** 2, max_acceleration / bends).min(1)
    squares[[0, -1]] = 0
    for order in (range(len(grid)), range(len(grid))[::-1]):
        for last, own in zip(order, order[1:]):
            left = (max_acceleration - bends[last] * squares[last]) / slopes[last]
            squares[own] = min(squares[own], squares[last] + 2 * grid[1] * max(left.min(), 0))
    rates = np.sqrt(squares)
    return CubicHermiteSpline(np.cumsum([0, *2 * grid[1] / (rates[1:] + rates[:-1])]), grid, rates)
