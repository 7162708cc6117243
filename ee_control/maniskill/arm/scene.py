"""What a controller is told of the robots that differ between environments."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ee_control.backends.runtime import outside_transforms
from ee_control.control.problem import Arm
from ee_control.control.settings import Settings
from ee_control.control.terms.geometry import LinkFrames
from ee_control.control.terms.joint_bounds import JointLimits, LimitMargin
from ee_control.maniskill.simulator.articulation import Robots
from ee_control.maniskill.simulator.buffers import (
    DTYPE,
)
from ee_control.program.per_env import PerEnv


def per_env(rows: Any, device: torch.device) -> PerEnv:
    with outside_transforms():
        return PerEnv(torch.tensor(np.asarray(rows).tolist(), dtype=DTYPE, device=device))


def differences_between(robots: Robots, arm: Arm, device: torch.device) -> dict[str, Any]:
    """The link dimensions and limits that are not the same in all environments, for a ``Spec``."""
    given, of_env = dict[str, Any](), list(robots.of_env)
    varying, frames = LinkFrames.of_robots(arm, robots.chains)
    if varying:
        given.update({"varying_frames": varying, LinkFrames.name: per_env(frames[of_env], device)})
    limits = np.array([(chain.lower, chain.upper) for chain in robots.chains])[..., : arm.joints]
    if (limits != limits[0]).any():
        given[JointLimits.name] = per_env(limits[of_env], device)
    return given


def check_margin(robots: Robots, arm: Arm, settings: Settings) -> None:
    """A constant margin must fit every robot's limits, not only the first's."""
    if (margin := settings[LimitMargin.param.name]) is not None:
        for chain in robots.chains[1:]:
            LimitMargin.param.fitted(arm._replace(chain=chain), margin)
