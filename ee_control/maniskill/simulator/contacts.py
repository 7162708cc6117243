"""Read the contact force on a robot's hand from the simulator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.maniskill import release
from ee_control.maniskill.simulator.buffers import DTYPE


def force_on(robot: Any, links: Sequence[str]) -> Tensor:
    """``(num_envs, 3)`` N in world axes: the last substep's contact forces on these links, summed.

    PhysX reports only their normal parts. On a GPU the host waits, and the call belongs
    in a block of ``in_order_for``.
    """
    px = robot.scene.px
    if release.is_gpu_sim(robot.scene):
        total: Tensor = robot.get_net_contact_impulses(links).sum(dim=1) / px.timestep
        return total
    # ManiSkill's own sum counts a contact between two of the links for only one of them.
    bodies, impulse = [robot.links_map[name]._objs[0] for name in links], np.zeros(3)
    for contact in px.get_contacts():
        on_first, on_second = (body in bodies for body in contact.bodies)
        if on_first != on_second:
            impulse += (1 if on_first else -1) * sum(point.impulse for point in contact.points)
    return torch.tensor(impulse[None] / px.timestep, dtype=DTYPE, device=robot.device)
