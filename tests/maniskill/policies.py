"""Smooth chunks for a wrapped environment, and where the simulator says that its hand is."""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from tests.support.formats import as_pair, as_tensor, worst

TWIST = np.array([-0.05, 0.06, 0.06, 0.15, -0.15, 0.2])


def hand_of(env, in_world=False):
    agent = env.unwrapped.agent
    arm = agent.controller.controllers["arm"]
    pose = arm.ee_link.pose if in_world else arm.root_link.pose.inv() * arm.ee_link.pose
    return as_pair(pose.raw_pose)


def path_from(pose, twist=TWIST, steps=16):
    """From rest to rest, beginning with ``pose``."""
    shares = 0.5 - 0.5 * np.cos(np.linspace(0, np.pi, steps + 1))
    return [
        (pose[0] + x * twist[:3], Rotation.from_rotvec(x * twist[3:]) * pose[1]) for x in shares
    ]


def chunk_along(format, path, opening=1.0):
    poses = torch.stack([as_tensor(x) for x in path], dim=1)
    references = poses[:, :1] if format.reference == "chunk" else poses[:, :-1]
    of_arm = format.from_pose(poses[:, 1:], references)
    openings = torch.full_like(of_arm[..., :1], opening)
    return torch.cat([of_arm, format.from_opening(openings, openings)], dim=-1).float()


def assert_at(hand, pose, metres=2e-3, degrees=0.5):
    found = worst(hand, pose)
    assert found[0] < metres
    assert math.degrees(found[1]) < degrees


def rows_of(pose, rows):
    return pose[0][rows], pose[1][rows]
