"""EAIK's batched closed-form IK, on the CPU. Choosing among its solutions is not timed.

It solves for at most six joints, so one of seven is locked at its rest position in every row.
"""

from __future__ import annotations

import math

import numpy as np
import torch

from benchmarks.contenders import Entry, Skipped, import_peer, serial_chain
from benchmarks.reference import as_array

_LOCKED = 4  # Of the Panda's joints that leave a closed form, this one lets it land the most.


def _load(robot):
    joints, tip_in_last_joint = serial_chain.read(robot)
    frame, axes, origins = np.eye(4), [], [np.zeros(3)]
    for in_previous, axis in joints:
        frame = frame @ in_previous
        axes.append(frame[:3, :3] @ axis)
        origins.append(frame[:3, 3])
    tip = frame @ tip_in_last_joint
    offsets = np.diff([*origins, tip[:3, 3]], axis=0)
    locked = [(_LOCKED, robot.rest[_LOCKED])] if len(joints) == 7 else []
    library = import_peer("eaik.pybindings.EAIK")
    if len(joints) <= 7:
        solver = library.Robot(np.transpose(axes), offsets.T, tip[:3, :3], locked, True)
        if solver.has_known_decomposition():
            return solver
    raise Skipped("It knows no closed form for this arm.")


def _nearest(robot, q, found):
    """Of the solutions inside the limits, an exact one before a least-squares one; else ``q``."""
    if not found:
        return q
    turned = robot.lower.clip(min=-math.pi)
    solutions = (found.Q - turned) % (2 * math.pi) + turned
    inside = ((solutions >= robot.lower) & (solutions <= robot.upper)).all(axis=1)
    ranked = np.lexsort((np.linalg.norm(solutions - q, axis=1), found.is_LS, ~inside))
    return solutions[ranked[0]] if inside.any() else q


def step(robot, device):
    solver = _load(robot)

    def prepare(commands):
        q, threads = as_array(commands.q), torch.get_num_threads()
        goals = [np.asfortranarray(goal) for goal in serial_chain.matrices(commands.goal)]

        def read(found):
            return np.array([_nearest(robot, *row) for row in zip(q, found)])

        return Entry(lambda: solver.calculate_IK_batched(goals, threads), read)

    return prepare
