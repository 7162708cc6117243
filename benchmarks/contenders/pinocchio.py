"""Pinocchio in a Python loop over rows, on the CPU, with its inputs already in its own types."""

from __future__ import annotations

import numpy as np
import pinocchio as pin

from benchmarks.contenders import Entry, damped
from benchmarks.reference import as_array


def _load(robot):
    model = pin.buildModelFromUrdf(str(robot.urdf))
    return model, model.createData(), model.getFrameId(robot.chain.tip, pin.BODY)


def jacobian(robot, device):
    model, data, tip = _load(robot)
    axes = pin.LOCAL_WORLD_ALIGNED

    def prepare(commands):
        rows = list(as_array(commands.q))
        return Entry(
            lambda: [pin.computeFrameJacobian(model, data, q, tip, axes) for q in rows],
            lambda found: np.reshape(found, (len(rows), 6, -1)),
        )

    return prepare


def step(robot, device):
    model, data, tip = _load(robot)
    damping = 1e-8 * np.eye(6)

    def solve(q, goal):
        for _ in range(damped.MAX_ITERATIONS):
            pin.forwardKinematics(model, data, q)
            error = pin.log6(pin.updateFramePlacement(model, data, tip).actInv(goal)).vector
            if error @ error < damped.TOLERANCE_M**2:
                break
            in_tip_axes = pin.computeFrameJacobian(model, data, q, tip).reshape(6, -1)
            move = np.linalg.solve(in_tip_axes @ in_tip_axes.T + damping, error) @ in_tip_axes
            q = np.minimum(np.maximum(q + move, robot.lower), robot.upper)
        return q

    def prepare(commands):
        starts = list(as_array(commands.q))
        goals = [pin.XYZQUATToSE3(g) for g in as_array(commands.goal)[:, [0, 1, 2, 4, 5, 6, 3]]]
        return Entry(lambda: list(map(solve, starts, goals)), np.array)

    return prepare
