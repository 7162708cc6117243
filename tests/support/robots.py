"""Robots from installed packages, seeded commands for them, and small URDFs made on the spot."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.urdfs import PANDA_REST as PANDA_REST
from benchmarks.urdfs import PANDA_URDF as PANDA_URDF
from benchmarks.urdfs import example_urdf as example_urdf
from benchmarks.urdfs import maniskill_urdf as maniskill_urdf
from ee_control import Chain

SHARED = Path(__file__).resolve().parents[3] / "shared"


def panda():
    return Chain.from_urdf(PANDA_URDF, "panda_hand_tcp")


def limits(chain, dtype=torch.float32):
    return torch.tensor(chain.lower, dtype=dtype), torch.tensor(chain.upper, dtype=dtype)


def anywhere(chain, rows, dtype=torch.float32):
    lower, upper = (x.clamp(-7, 7) for x in limits(chain, dtype))
    return lower + (upper - lower) * torch.rand(rows, len(lower), dtype=dtype)


def near_rest(rows, spread=0.02):
    return PANDA_REST + spread * torch.randn(rows, 7)


def full_size_deltas(rows):
    """Uniform actions after ManiSkill's clip and scale."""
    action = 2 * torch.rand(rows, 6) - 1
    action[:, 3:] /= action[:, 3:].norm(dim=1, keepdim=True).clamp(min=1)
    return 0.1 * action


def random_tree_urdf(seed, links=9):
    """A branching robot with every joint type, oblique axes and mimic joints."""
    rng = np.random.default_rng(seed)

    def numbers(scale):
        return " ".join(map(repr, rng.uniform(-scale, scale, 3).tolist()))

    parts, bounded = [f'<link name="l{i}"/>' for i in range(links)], []
    for i in range(1, links):
        kind = ("revolute", "prismatic", "continuous", "fixed", "revolute")[(i + seed) % 5]
        extra = ""
        if kind in ("revolute", "prismatic"):
            extra = '<limit lower="-1" upper="1.5" effort="1" velocity="1"/>'
            if bounded and rng.random() < 0.4:
                multiplier, offset, _ = numbers(1.5).split()
                driver = rng.choice(bounded)
                extra += f'<mimic joint="{driver}" multiplier="{multiplier}" offset="{offset}"/>'
            bounded.append(f"j{i}")
        parts.append(
            f'<joint name="j{i}" type="{kind}"><parent link="l{max(0, i - 2)}"/>'
            f'<child link="l{i}"/><origin xyz="{numbers(0.3)}" rpy="{numbers(3)}"/>'
            f'<axis xyz="{numbers(2)}"/>{extra}</joint>'
        )
    return f'<robot name="tree">{"".join(parts)}</robot>'


def snake_urdf(joints):
    """A serial chain from ``l0`` to ``l<joints>``, a metre long, turning about z, y and x."""
    parts = [f'<link name="l{i}"/>' for i in range(joints + 1)]
    for i in range(joints):
        parts.append(
            f'<joint name="j{i}" type="revolute"><parent link="l{i}"/><child link="l{i + 1}"/>'
            f'<origin xyz="0.01 0 {1 / joints}"/><axis xyz="{("0 0 1", "0 1 0", "1 0 0")[i % 3]}"/>'
            '<limit lower="-2" upper="2" effort="1" velocity="1"/></joint>'
        )
    return f'<robot name="snake">{"".join(parts)}</robot>'
