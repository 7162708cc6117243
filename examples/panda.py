"""The Panda that ManiSkill ships, found without starting the simulator."""

from importlib import util
from pathlib import Path

import torch

from ee_control import Chain

REST = torch.tensor([0, 1, 0, -5, 0, 6, 2]) * torch.pi / 8


def panda():
    package = util.find_spec("mani_skill")
    if package is None:
        raise SystemExit('This example reads the Panda from ManiSkill: pip install ".[maniskill]".')
    urdf = Path(package.origin).parent / "assets/robots/panda/panda_v2.urdf"
    return Chain.from_urdf(urdf, tip="panda_hand_tcp")
