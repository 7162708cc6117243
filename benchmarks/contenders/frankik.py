"""frankik, the Panda's closed-form IK, in a loop over rows. Each row keeps its last joint."""

from __future__ import annotations

import numpy as np

from benchmarks.contenders import Entry, Skipped, import_peer, serial_chain
from benchmarks.reference import as_array

_FLANGE_M = 0.107  # Along the last joint's axis. Its goals are poses of the flange.


def step(robot, device):
    if robot.name != "panda":
        raise Skipped("It solves only Franka's arms.")
    solve = import_peer("frankik").ik  # The compiled function, without the class around it.
    flange_in_last_joint = np.eye(4)
    flange_in_last_joint[2, 3] = _FLANGE_M
    flange_in_tip = np.linalg.solve(serial_chain.read(robot)[1], flange_in_last_joint)

    def prepare(commands):
        q = as_array(commands.q)
        # Eigen's order, so that the binding need not rearrange them.
        goals = list(map(np.asfortranarray, serial_chain.matrices(commands.goal) @ flange_in_tip))
        starts, last_joints = list(q), q[:, -1].tolist()

        def read(found):  # A row with no solution holds still.
            return np.where(np.isnan(found).any(axis=1, keepdims=True), q, found)

        return Entry(lambda: list(map(solve, goals, starts, last_joints)), read)

    return prepare
