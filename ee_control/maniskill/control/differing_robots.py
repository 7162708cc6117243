"""The terms for robots whose link dimensions or limits differ between environments."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ee_control.backends.runtime import outside_transforms
from ee_control.control.settings import Settings
from ee_control.control.terms import JointLimits, LimitMargin, LinkFrames, Term
from ee_control.control.terms.base import Arm
from ee_control.maniskill.simulator.articulation import Robots
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.program.per_env import PerEnv


def terms_for(robots: Robots, arm: Arm, device: torch.device) -> list[tuple[Term, Any]]:
    """Each with its value. There are none if all robots are alike."""

    def per_env(of_each_chain: Any) -> PerEnv:
        rows = of_each_chain[list(robots.of_env)].tolist()
        with outside_transforms():
            return PerEnv(torch.tensor(rows, dtype=DTYPE, device=device))

    terms: list[tuple[Term, Any]] = []
    links, frames = LinkFrames.of_robots(arm, robots.chains)
    if links.varying:
        terms.append((links, per_env(frames)))
    limits = np.array([(chain.lower, chain.upper) for chain in robots.chains])[..., : arm.joints]
    if (limits != limits[0]).any():
        terms.append(JointLimits.fitted(arm, per_env(limits)))
    return terms


def check_settings(robots: Robots, arm: Arm, settings: Settings) -> None:
    """A constant margin must fit every robot's limits, not only the first's."""
    if (margin := settings.of_terms.get(LimitMargin.name)) is not None:
        for chain in robots.chains[1:]:
            LimitMargin.fitted(arm._replace(chain=chain), margin)
