"""The mass matrix of some of a simulated robot's joints, with all others standing still."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ee_control.backends import eager
from ee_control.control.parameters import Input
from ee_control.control.problem import Arm
from ee_control.control.term import Terms
from ee_control.control.torque.parameters import body_inertias
from ee_control.control.torque.programs import MassMatrixProgram
from ee_control.maniskill.simulator import inertias
from ee_control.maniskill.simulator.articulation import controlled_robots


class MassMatrix:
    """It has the links' inertias as they were when it was made."""

    def __init__(self, robot: Any, joint_names: Sequence[str]) -> None:
        config = SimpleNamespace(joint_names=list(joint_names), ee_link=None, urdf_path=None)
        own = controlled_robots(robot, config, with_mimics=False).chains[0]
        chain, (skeleton, *_), _, bodies = inertias.read_bodies(robot, own)
        table = inertias.read_inertias(robot, bodies, range(len(bodies)))
        arm, device = Arm(chain, len(joint_names)), robot.get_qpos().device
        masses = Input(body_inertias(skeleton), arm, table.shape[1:])
        program = MassMatrixProgram(arm, skeleton, Terms((), (masses,)))
        self._kernel = eager.compile_program(program, device, torch.float64)({})
        self._table = torch.tensor(table, device=device)
        active = [joint.name for joint in robot.active_joints]
        self._robot, self._columns = robot, list(map(active.index, chain.joint_names))

    def now(self) -> Tensor:
        """``(num_envs, N, N)`` in float64."""
        q = self._robot.get_qpos()[:, self._columns].double()
        return self._kernel(q, self._table)["mass_matrix"]
