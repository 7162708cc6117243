"""MotionBenchMaker's Panda problems, from a JSON file, as one batch with a world in each row.

The file is a list. Each entry has ``start`` and ``goal`` joints, their ``clearance`` in metres, and
``objects`` in the base frame, each with a ``type``, ``size``, ``position`` and ``quaternion_wxyz``.
A box's size is its extents, and a cylinder's is its length and its radius.
"""

import json
from pathlib import Path

import torch

from ee_control import Box, Cylinder, PerEnv

FINGERS = {"panda_finger_joint1": 0.04}
SETTINGS = {"self_collision": True, "collision_margin": 0.0, "locked_joints": FINGERS}
_LEAST_CLEARANCE_M = 0.005
_FAR = (0.0, 0.0, -100.0)
_ABSENT = {Box: Box(_FAR, (0, 0, 0)), Cylinder: Cylinder(_FAR, 0, 0)}


def read(path):
    """The problems that have room, by their place in the file."""
    problems = enumerate(json.loads(Path(path).read_bytes()))
    return {index: x for index, x in problems if x["clearance"] >= _LEAST_CLEARANCE_M}


def obstacles_of(problem):
    return [
        Box(x["position"], [side / 2 for side in x["size"]], x["quaternion_wxyz"])
        if x["type"] == "box"
        else Cylinder(x["position"], x["size"][1], x["size"][0] / 2, x["quaternion_wxyz"])
        for x in problem["objects"]
    ]


def as_batch(problems, device="cpu"):
    """The starts, the goals and the obstacles. Rows with fewer shapes have the rest far away."""
    worlds, obstacles = list(map(obstacles_of, problems)), []
    for kind, absent in _ABSENT.items():
        own = [[x for x in world if type(x) is kind] for world in worlds]
        for place in range(max(map(len, own))):
            rows = (vars(x[place] if place < len(x) else absent).values() for x in own)
            obstacles.append(kind(*(PerEnv(torch.tensor(x, device=device)) for x in zip(*rows))))
    starts, goals = (
        torch.tensor([x[key] for x in problems], device=device) for key in ("start", "goal")
    )
    return starts, goals, obstacles
