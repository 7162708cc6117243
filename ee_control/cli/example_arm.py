"""A robot and commands for it that need no file, to try the backends on."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ee_control import Chain, Controller, Kinematics
from ee_control.robot.chain import cut_chain
from ee_control.robot.tree import Edge, Joint, Tree


def chain() -> Chain:
    """Seven joints that alternately roll and bend."""
    links = [f"link{index}" for index in range(8)]
    edges = [Edge(str(index), *links[index : index + 2]) for index in range(7)]

    def joint(name: str) -> Joint:
        child_in_parent = np.eye(4)
        child_in_parent[2, 3] = 0.2
        axis = (0.0, 1.0, 0.0) if int(name) % 2 else (0.0, 0.0, 1.0)
        return Joint("revolute", child_in_parent, axis, -2.8, 2.8)

    return cut_chain(Tree("The example arm", links, edges, joint), links[-1], None)


def commands(rows: int, device: str | torch.device) -> tuple[Tensor, Tensor]:
    """``(rows, 7)`` joints, and ``(rows, 6)`` moves that are in reach from them."""
    generator = torch.Generator().manual_seed(0)
    q = 0.6 + 0.4 * torch.rand(rows, 7, generator=generator)
    delta = 0.04 * (torch.rand(rows, 6, generator=generator) - 0.5)
    return q.to(device), delta.to(device)


def largest_error(
    kinematics: Kinematics, controller: Controller, q: Tensor, delta: Tensor
) -> float:
    """Of a Jacobian entry or a joint target, against ``torch`` in float64 on the CPU."""
    exact_q, exact_delta = q.cpu().double(), delta.cpu().double()
    exact = (
        Kinematics(chain(), "torch", dtype=torch.float64).jacobian(exact_q),
        Controller(chain(), "torch", dtype=torch.float64).step(exact_q, exact_delta),
    )
    answers = kinematics.jacobian(q), controller.step(q, delta)
    return float(torch.stack([(a.cpu() - b).abs().max() for a, b in zip(answers, exact)]).max())
