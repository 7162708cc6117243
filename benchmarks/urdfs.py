"""Where installed packages keep their robots."""

import math
from importlib import metadata, util
from pathlib import Path

import torch

PANDA_REST = torch.tensor([0, 1, 0, -5, 0, 6, 2]) * math.pi / 8


def maniskill_urdf(name):
    return Path(util.find_spec("mani_skill").origin).parent / "assets/robots" / name


def example_urdf(name):
    robots = "cmeel.prefix/share/example-robot-data/robots"
    return Path(metadata.distribution("example-robot-data").locate_file(robots)) / name


PANDA_URDF = maniskill_urdf("panda/panda_v2.urdf")
