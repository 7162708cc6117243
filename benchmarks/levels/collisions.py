"""What it costs to keep an exploring arm off its table and off itself, and who manages to."""

from contextlib import nullcontext
from functools import cache, partial

import numpy as np
import torch

from benchmarks import ways, workloads
from benchmarks.checks import CHECKED
from benchmarks.contenders import Contender, Entry, mink_collisions, ours
from benchmarks.levels import Level, Suite, Verdict
from benchmarks.meshes import MeshChecker
from benchmarks.reference import as_array, landed, split_pose
from ee_control import Box, Controller, Plane
from ee_control.robot.collision.model import collision_model

PLAIN, AVOIDING = "fused, plain", "fused, table and self-collision"
_MARGIN_M = 0.005
_SETTINGS = {"obstacles": [Plane()], "self_collision": True, "collision_margin": _MARGIN_M}


def _link_pairs(robot):
    return collision_model(robot.chain).link_pairs


@cache
def _distinct_commands(robot, rows):
    """Episodes that avoid collisions, since a plain one spends its time under the table."""
    explorer = Controller(robot.chain, dtype=torch.float64, tolerance=1e-5, **_SETTINGS)
    return workloads.generate(workloads.EXPLORING, robot, rows, explorer)


def _job(robot, rows, device, workload):
    *tensors, name = _distinct_commands(robot, min(rows, workloads.DISTINCT_ROWS))
    index = torch.arange(rows) % workloads.DISTINCT_ROWS
    return nullcontext(workloads.Commands(*(x[index].to(device) for x in tensors), name))


def _avoiding(robot, device, far_boxes=0):
    random = np.random.default_rng(0)
    places = random.normal(size=(far_boxes, 3))
    places *= random.uniform(1.6, 3, (far_boxes, 1)) / np.linalg.norm(places, axis=1, keepdims=True)
    obstacles = [*_SETTINGS["obstacles"], *(Box(x, (0.05, 0.05, 0.05)) for x in places)]
    settings = {**_SETTINGS, "obstacles": obstacles}
    controller = ours.controller("fused", "accurate", robot, device, **settings)
    return lambda commands: Entry(partial(controller.step, commands.q, commands.delta))


def _judge(contender, robot, commands, targets):
    q, targets, goal = commands.q[CHECKED], as_array(targets)[CHECKED], commands.goal[CHECKED]
    if not np.isfinite(targets).all():
        return Verdict(None, "Its targets are not finite.")
    checker = MeshChecker(robot.source, robot.chain, _link_pairs(robot))
    depths, least = ways.intrusions(checker, q, targets, _SETTINGS["obstacles"], _MARGIN_M)
    intrudes = depths > ways.ROUNDING_M
    misses, before = (robot.reference.errors(x, split_pose(goal)) for x in (targets, q))
    problem = ""
    if not np.median(sum(misses) / sum(before)) < 0.5:
        problem = "Its targets do not halve the distance to the goal."
    if contender.name.startswith(AVOIDING) and intrudes.any():
        problem = f"{intrudes.sum()} rows come up to {depths.max():.2g} m too near."
    return Verdict(
        1e3 * float(np.median(misses[0])),
        problem,
        landed=float(np.mean(landed(*misses))),
        penetrations=int((intrudes & (least < 0)).sum()),
        intrusions=int(intrudes.sum()),
    )


def contenders(device):
    return [
        Contender(PLAIN, "ours", partial(ours.step, "fused", "accurate")),
        Contender(AVOIDING, "ours", _avoiding),
        *(
            Contender(
                f"{AVOIDING}, {count:,} far boxes", "ours", partial(_avoiding, far_boxes=count)
            )
            for count in (10, 1000)
        ),
        Contender("mink", "peer", partial(mink_collisions.step, _link_pairs, _MARGIN_M)),
    ]


LEVEL = Level(
    position=67,
    title="Controller.step with a table and self-collision, exploring",
    error="Median error (mm)",
    contenders=contenders,
    judge=_judge,
    full=(Suite(("panda",), (16, 4096)),),
    job=_job,
    workloads=(workloads.NEAR_REST,),
    baseline=PLAIN,
    budgets=15,
)
