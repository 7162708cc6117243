"""Whether joint targets are right, by Pinocchio in float64."""

from __future__ import annotations

import math

import numpy as np

from benchmarks.levels import Verdict
from benchmarks.reference import as_array, landed, split_pose
from benchmarks.reference_solver import distance
from benchmarks.workloads import NEAR_REST

CHECKED = slice(-1024, None)
"""The rows that are compared with the reference: the last, where a wrong index would show."""
_ROUNDING_M = 1e-5


def judge_targets(contender, robot, commands, targets):
    """Ours must keep its preset's promise. Any other must at least halve the distance."""
    targets = as_array(targets)
    if targets.shape != commands.q.shape or not np.isfinite(targets).all():
        return Verdict(None, "Its targets are not finite, or have the wrong shape.")
    # Limits as float32 rounds them, which is the precision of a simulator.
    lower, upper = robot.lower.astype(np.float32), robot.upper.astype(np.float32)
    rounded = targets.astype(np.float32)
    outside = ((rounded < lower) | (rounded > upper)).any(axis=1)
    violations = int(outside.sum())

    q, targets, pose = as_array(commands.q[CHECKED]), targets[CHECKED], commands.goal[CHECKED]
    miss_m, miss_rad = miss = robot.reference.errors(targets, split_pose(pose))
    share = float(np.mean(landed(*miss) & ~outside[CHECKED]))
    problem = ""
    if contender.kind != "ours":
        start_m, start_rad = robot.reference.errors(q, split_pose(pose))
        if not np.median((miss_m + miss_rad) / (start_m + start_rad)) < 0.5:
            problem = "Its targets do not halve the distance to the goal."
    elif "maniskill_gpu" in contender.name:
        expected = _stocks_step(robot, q, as_array(commands.delta_euler[CHECKED]))
        # Near a singular pose it jumps by several radians, and float32's error grows with that.
        scale = np.abs(expected - q).max(axis=1, keepdims=True).clip(min=1)
        if (np.abs(targets - expected) > 1e-3 * scale).any():
            gap = np.abs(targets - expected).max()
            problem = f"It is up to {gap:.2g} rad from stock's damped step."
    elif violations:
        problem = f"{violations} rows leave the joint limits."
    elif commands.workload != NEAR_REST:
        problem = _against_reference_solver(robot, q, pose, miss)
    elif share < 0.995:
        problem = f"Only {share:.2%} land within 0.1 mm and 0.01°."
    return Verdict(1e3 * float(np.median(miss_m)), problem, violations, share)


def _against_reference_solver(robot, q, pose, miss):
    """For goals that may be out of reach. ``miss`` is our ``(rows,)`` metres and radians."""
    goal = split_pose(pose)
    at_start = distance(*robot.reference.errors(q, goal))
    if lost := int((distance(*miss) > at_start + _ROUNDING_M).sum()):
        return f"{lost} rows end further from the goal than they start."
    best = robot.reference.errors(robot.reference_targets(q, pose), goal)
    missed = landed(*best) & ~landed(*miss)
    short = distance(*miss) > distance(*best) + 0.1 * at_start
    # Not none: both searches are local, and may part at a limit or a singular pose.
    if (missed | short).sum() > min(math.ceil(len(q) / 100), len(q) // 2):
        return (
            f"Of {len(q)} rows, {missed.sum()} miss a goal that the reference solver lands, "
            f"and {short.sum()} end behind it by a tenth of the command."
        )
    return ""


def _stocks_step(robot, q, twist):
    jacobian = robot.reference.jacobian(q)
    transposed = jacobian.transpose(0, 2, 1)
    normal = transposed @ jacobian + 1e-4 * np.eye(q.shape[1])
    return q + np.linalg.solve(normal, transposed @ twist[:, :, None])[:, :, 0]
