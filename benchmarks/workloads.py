"""The states and commands that every contender gets."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.reference import join_pose
from ee_control import Controller

NEAR_REST, EXPLORING, ANYWHERE = "near_rest", "exploring", "anywhere"
TITLES = {NEAR_REST: "near rest", EXPLORING: "exploring", ANYWHERE: "anywhere in the limits"}
DISTINCT_ROWS = 4096
"""Larger batches repeat these, so that the work per row is the same at every size."""
_FULL_ACTION = 0.1  # ManiSkill's, in metres and in radians.
_EPISODE_STEPS, _COVERED_PER_STEP = 50, 0.4  # The share of a move that the Panda's drives cover.


class Commands(NamedTuple):
    """One move per row, written in each form that some contender takes."""

    q: torch.Tensor
    """``(rows, N)``"""
    delta: torch.Tensor
    """``(rows, 6)``: metres, then a rotation vector, in base axes."""
    delta_euler: torch.Tensor
    """``(rows, 6)``: the same with XYZ Euler angles."""
    goal: torch.Tensor
    """``(rows, 7)``: where the delta leads, as a position and a ``wxyz`` quaternion."""
    workload: str


def generate(workload, robot, rows, explorer=None):
    """The first ``rows`` of a workload's ``DISTINCT_ROWS`` commands, on the CPU. ``explorer`` is
    a float64 controller to explore with, in place of the default one."""
    exploring = partial(_exploring, controller=explorer)
    make = {NEAR_REST: _near_rest, EXPLORING: exploring, ANYWHERE: _anywhere}[workload]
    q, delta = make(robot, np.random.default_rng(0), rows)
    euler = torch.tensor(Rotation.from_rotvec(delta[:, 3:].numpy()).as_euler("XYZ")).float()
    goal = join_pose(robot.reference.goal(q, delta))
    return Commands(q, delta, torch.cat([delta[:, :3], euler], dim=1), goal, workload)


def uniform_actions(rows):
    """``(rows, 6)``"""
    return _clipped(np.random.default_rng(1).uniform(-1, 1, (rows, 6)))


def _clipped(action):
    """As ManiSkill clips ``(..., 6)`` actions: the translation by axis, the rotation by norm."""
    turn = action[..., 3:] / np.linalg.norm(action[..., 3:], axis=-1, keepdims=True).clip(min=1)
    return np.concatenate([action[..., :3].clip(-1, 1), turn], axis=-1)


def _around_rest(robot, rng, rows):
    noise = rng.standard_normal((DISTINCT_ROWS, len(robot.rest)))[:rows]
    return torch.tensor(robot.rest + 0.02 * noise).float()


def _to_nearby_joints(robot, rng, q, most_rad):
    """``(rows, 6)`` commands that are known to be within reach."""
    moved = q.numpy() + rng.uniform(-most_rad, most_rad, tuple(q.shape))
    return robot.reference.delta(q, moved.clip(robot.lower, robot.upper))


def _near_rest(robot, rng, rows):
    q = _around_rest(robot, rng, rows)
    if robot.name == "panda":
        return q, torch.tensor(_FULL_ACTION * uniform_actions(rows)).float()
    # Most six-axis actions are out of a five-joint arm's reach.
    return q, _to_nearby_joints(robot, rng, q, 0.1)


def _exploring(robot, rng, rows, controller):
    """Each row is a random step of its own episode under an untrained Gaussian policy."""
    q = _around_rest(robot, rng, rows).double()
    last_step = torch.tensor(rng.integers(_EPISODE_STEPS, size=DISTINCT_ROWS)[:rows])
    moves = _FULL_ACTION * _clipped(rng.standard_normal((rows, _EPISODE_STEPS, 6)))
    turns = Rotation.from_euler("XYZ", moves[..., 3:].reshape(-1, 3))
    moves[..., 3:] = turns.as_rotvec().reshape(rows, -1, 3)
    deltas = torch.tensor(moves)
    # In float64, since steps out of reach amplify rounding and every machine should get the same
    # states. Not fused, so that nothing need be compiled.
    controller = controller or Controller(robot.chain, "torch", dtype=torch.float64, tolerance=1e-5)
    for step in range(int(last_step.max())):
        going = step < last_step
        q[going] += _COVERED_PER_STEP * (controller.step(q[going], deltas[going, step]) - q[going])
    return q.float(), deltas[torch.arange(rows), last_step].float()


def _anywhere(robot, rng, rows):
    lower = np.nan_to_num(robot.lower, neginf=-math.pi)
    upper = np.nan_to_num(robot.upper, posinf=math.pi)
    q = torch.tensor(rng.uniform(lower, upper, (DISTINCT_ROWS, len(lower)))[:rows]).float()
    return q, _to_nearby_joints(robot, rng, q, 0.2)
