"""How far a controller's joints move in one step, by their drives' gains and the links' inertia."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ee_control.backends import eager
from ee_control.control.terms.base import Arm
from ee_control.control.torque.dynamics_programs import MassMatrixProgram
from ee_control.control.torque.terms import BodyInertias
from ee_control.maniskill.simulator import inertias
from ee_control.maniskill.simulator.articulation import controlled_robots
from ee_control.maniskill.simulator.gains import drive_gains

_LEAST_INERTIA = 1e-4  # In kg·m² or kg, so that a joint without any has a response too.


class DriveResponse:
    """The linear model ``M q̈ = K (target - q) - D q̇``, with all other joints standing still."""

    def __init__(self, part: Any) -> None:
        robot, names = part.articulation, [joint.name for joint in part.joints]
        config = SimpleNamespace(joint_names=names, ee_link=None, urdf_path=None)
        of_part = controlled_robots(robot, config, with_mimics=False).chains[0]
        chain, (skeleton, *_), _, bodies = inertias.read_bodies(robot, of_part)
        table = inertias.read_inertias(robot, bodies, range(len(bodies)))
        arm, device = Arm(chain, len(names)), part.qpos.device
        program = MassMatrixProgram(arm, skeleton, (BodyInertias(arm, table.shape[1:], skeleton),))
        self._mass_matrix = eager.compile_program(program, device, torch.float64)({})
        self._table = torch.tensor(table, device=device)
        self._gains = torch.tensor(drive_gains(robot, names), device=device)
        active = [joint.name for joint in robot.active_joints]
        self._part, self._columns = part, list(map(active.index, chain.joint_names))

    def now(self) -> tuple[Tensor, Tensor]:
        """``(num_envs, N, N)`` twice: the move for each unit by which the targets lead, and for
        each unit of velocity times the control period."""
        part, count = self._part, len(self._part.joints)
        q = part.articulation.get_qpos()[:, self._columns].double()
        eye = torch.eye(count, dtype=q.dtype, device=q.device).expand(len(q), -1, -1)
        mass = self._mass_matrix(q, self._table)["mass_matrix"] + _LEAST_INERTIA * eye
        spring, damper = (torch.linalg.inv(mass) * x[:, None] for x in self._gains)
        # Of the offset from the target, and the velocity.
        rates = torch.cat([torch.cat([0 * eye, eye], 2), torch.cat([-spring, -damper], 2)], 1)
        substeps = part._sim_steps if part.config.interpolate else 1
        over_substep = torch.linalg.matrix_exp(rates / (part._control_freq * substeps))
        # An interpolated target rises by an equal share in each substep.
        powers = [torch.linalg.matrix_power(over_substep, k + 1) for k in range(substeps)]
        moved = torch.stack(powers)[:, :, :count]
        per_lead = eye - moved.mean(dim=0)[..., :count]
        return per_lead.float(), (moved[-1, ..., count:] * part._control_freq).float()
