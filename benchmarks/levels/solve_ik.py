"""Global IK: from a pose anywhere in reach to joints, with no start given."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from benchmarks.contenders import Contender, Entry, pytorch_kinematics
from benchmarks.levels import Level, Suite, Verdict
from benchmarks.reference import as_array, join_pose, split_pose
from benchmarks.workloads import NEAR_REST
from ee_control import solve_ik

WITHIN_M, WITHIN_RAD = 1e-3, np.radians(0.1)


def poses(robot, rows, device, workload):
    q = np.random.default_rng(2).uniform(robot.lower, robot.upper, (rows, len(robot.rest)))
    return nullcontext(join_pose(robot.reference.pose(q)).to(device))


def _ours(robot, device):
    call = partial(solve_ik, robot.chain, backend="fused")
    return lambda pose: Entry(partial(call, pose), lambda solution: solution.q)


def judge(contender, robot, pose, q):
    miss_m, miss_rad = robot.reference.errors(torch.nan_to_num(q), split_pose(pose))
    outside = ((as_array(q) < robot.lower - 1e-6) | (as_array(q) > robot.upper + 1e-6)).any(axis=1)
    solved = np.mean((miss_m < WITHIN_M) & (miss_rad < WITHIN_RAD) & ~outside)
    least = 0.999 if contender.kind == "ours" else 0.1
    problem = "" if solved >= least else f"Only {solved:.2%} are within 1 mm and 0.1°."
    return Verdict(100 * (1 - float(solved)), problem, int(outside.sum()))


LEVEL = Level(
    position=65,
    title="solve_ik",
    error="Poses missed (%)",
    contenders=lambda device: [
        Contender("fused", "ours", _ours),
        Contender(
            "pytorch-kinematics",
            "peer",
            partial(pytorch_kinematics.global_ik, within_m=WITHIN_M, within_rad=WITHIN_RAD),
        ),
    ],
    judge=judge,
    # The peer takes a minute on each robot.
    full=(Suite(("panda",), (10_000,)), Suite(("ur5", "xarm7"), (10_000,), ("fused",))),
    job=poses,
    workloads=(NEAR_REST,),
    baseline="pytorch-kinematics",
    sizes=(1000,),
    budgets=30,
)
