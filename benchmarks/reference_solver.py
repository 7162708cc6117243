"""How near a slow, plain solver in float64 gets to each goal. It shares no code with the product.

Where goals may be out of reach, this says which can be landed and how much can be gained.
"""

from __future__ import annotations

import numpy as np

from benchmarks.reference import split_pose

# The default preset's rotation_weight and max_joint_step, so that both solve the same problem.
METRES_PER_RAD, MAX_JOINT_STEP = 0.3, 1.0
_ITERATIONS, _NEAR_ENOUGH_M = 40, 1e-6
_WEIGHTS = np.repeat([1, METRES_PER_RAD], 3)


def distance(miss_m, miss_rad):
    return miss_m + METRES_PER_RAD * miss_rad


def solve(robot, q, goal):
    """``(rows, N)`` joints, from ``(rows, N)`` starts and ``(rows, 7)`` goals, all in numpy.

    Levenberg-Marquardt inside the bounds. It keeps only the steps that lower ``distance``.
    """
    q = q.clip(robot.lower, robot.upper)
    lower = np.maximum(robot.lower, q - MAX_JOINT_STEP)
    upper = np.minimum(robot.upper, q + MAX_JOINT_STEP)
    error, damping = _error(robot, q, goal), np.full(len(q), 1e-3)
    for _ in range(_ITERATIONS):
        (rows,) = np.nonzero(_length(error) > _NEAR_ENOUGH_M)
        if not len(rows):
            break
        jacobian = _WEIGHTS[:, None] * robot.reference.jacobian(q[rows])
        downhill = np.einsum("rij,ri->rj", jacobian, error[rows])
        blocked = np.where(downhill > 0, q[rows] >= upper[rows], q[rows] <= lower[rows])
        jacobian = jacobian * ~blocked[:, None]
        system = jacobian @ jacobian.transpose(0, 2, 1) + damping[rows, None, None] * np.eye(6)
        move = np.einsum("rij,rik->rj", jacobian, np.linalg.solve(system, error[rows, :, None]))
        tried = (q[rows] + move).clip(lower[rows], upper[rows])
        error_there = _error(robot, tried, goal[rows])
        gains = _length(error_there) < _length(error[rows])
        q[rows[gains]], error[rows[gains]] = tried[gains], error_there[gains]
        damping[rows] = np.maximum(damping[rows] * np.where(gains, 0.25, 4), 1e-10)
    return q


def _error(robot, q, goal):
    """``(rows, 6)``, with the rotation in metres."""
    (position, rotation), (to_position, to_rotation) = robot.reference.pose(q), split_pose(goal)
    turn = (to_rotation * rotation.inv()).as_rotvec()
    return _WEIGHTS * np.hstack([to_position - position, turn])


def _length(error):
    return np.linalg.norm(error.reshape(-1, 2, 3), axis=2).sum(axis=1)
