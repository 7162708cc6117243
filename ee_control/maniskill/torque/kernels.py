"""An arm's two kernels, for its robot and its settings as they are now."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.base import Compiled, Kernel
from ee_control.backends.chooser import choose
from ee_control.backends.runtime import outside_transforms
from ee_control.control.command import Command
from ee_control.control.settings import Settings
from ee_control.control.step import CONTROL_PERIOD
from ee_control.control.terms import JointLimits
from ee_control.control.terms.base import Arm
from ee_control.control.torque import fitting, terms
from ee_control.control.torque.goal import GoalProgram
from ee_control.control.torque.robot import FittedTerms, RobotProgram
from ee_control.control.torque.step import TorqueProgram
from ee_control.errors import InputError
from ee_control.maniskill.control import default_hold, differing_robots
from ee_control.maniskill.control.actions import frame_of
from ee_control.maniskill.control.arm_settings import check_per_env
from ee_control.maniskill.simulator import buffers, inertias, torques
from ee_control.maniskill.simulator.articulation import controlled_robots
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.program.per_env import PerEnv
from ee_control.robot.inertia import multibody
from ee_control.robot.inertia.readers import urdf_max_efforts
from ee_control.tensors import per_env_arguments

_HONOURED = (*fitting.OF_TORQUES, *fitting.OF_GOAL, "hold", "tips")
# These tune the position modes' solver, or say what always holds here.
_UNUSED = (
    *("preset", "tolerance", "max_iterations", "gradient", "rotation_weight"),
    *("control_period", "rotation_vector_actions"),
)


class SimulatedArm:
    """What the kernels need of the robot in every environment, once ``read_masses`` has run."""

    def __init__(self, robot: Any, config: Any, settings: Settings, device: torch.device) -> None:
        self._robots = robots = controlled_robots(robot, config, settings.tips)
        if len(tips := robots.chains[0].tips) > 1:
            raise InputError(f"A torque mode controls one tip, not {', '.join(tips)}.")
        if robots.mimics:
            raise InputError(
                f"A torque mode cannot move an arm with the mimic joints {list(robots.mimics)}: "
                "the simulator's tendons do not pass forces on as a gear does. Use a pd_ee_* mode."
            )
        driven = config.joint_names
        chain, skeletons, of_env, self._bodies = inertias.read_bodies(robot, robots.chains[0])
        self._robot = robot
        self._table = np.zeros((len(of_env), len(self._bodies[0].joint_names), multibody.COLUMNS))
        self.arm, self.skeleton = Arm(chain, len(driven)), skeletons[0]
        active = [joint.name for joint in robot.active_joints]
        self.columns = tuple(map(active.index, chain.joint_names))

        def per_env(kind: Any, rows: Any) -> Any:
            with outside_transforms():
                value = PerEnv(torch.tensor(rows.tolist(), dtype=DTYPE, device=device))
            return kind(self.arm, rows.shape[1:], self.skeleton), value

        self.geometry: FittedTerms = []
        if len(skeletons) > 1:
            frames = np.array([x.frames for x in skeletons])[list(of_env), :, :3]
            self.geometry.append(per_env(terms.BodyFrames, frames.reshape(len(of_env), -1, 12)))
        self.dynamics: FittedTerms = [per_env(terms.BodyInertias, self._table)]

        stated = urdf_max_efforts(config.urdf_path) if config.urdf_path else {}
        efforts = np.minimum(config.force_limit, [stated.get(name, np.inf) for name in driven])
        self.dynamics.append(terms.MaxEffort.fitted(self.arm, efforts))

        differing = differing_robots.terms_for(robots, self.arm, device)
        self.dynamics += [pair for pair in differing if isinstance(pair[0], JointLimits)]

    @property
    def has_weight(self) -> bool:
        return bool(self._table[..., multibody.HAS_WEIGHT].any())

    def read_masses(self, envs: list[int]) -> None:
        """For these environments, into the tensor that the kernels read."""
        self._table[envs] = rows = inertias.read_inertias(self._robot, self._bodies, envs)
        in_kernels = self.dynamics[0][1].tensor
        in_kernels[envs] = in_kernels.new_tensor(rows)

    def check(self, settings: Settings) -> None:
        differing_robots.check_settings(self._robots, self.arm, settings)


class Kernels:
    """Checked against the settings of ``owner``, the arm's controller.

    Attributes:
        gravity_in_base: ``(num_envs, 3)``, which ``substep`` reads; None if nothing has weight.
    """

    def __init__(self, owner: Any, robot: SimulatedArm, known: dict[Any, Any]) -> None:
        """``known`` keeps what has been compiled."""
        settings, config, arm = owner._settings, owner.config, robot.arm
        device, num_envs = owner._placement.device, owner.scene.num_envs
        given = [name for name in settings.changed() if name not in _UNUSED]
        fitting.refuse_others(given, _HONOURED, "A torque mode")
        check_per_env(settings, num_envs, device)
        robot.check(settings)
        with outside_transforms():
            gravity = torch.zeros(num_envs, 3, dtype=DTYPE, device=device)
            self.unknown_q = gravity.new_full((num_envs, arm.joints), math.nan)
        has_weight = robot.has_weight or terms.Payload.name in settings.of_torques
        self.gravity_in_base = gravity if has_weight else None

        of_goal = robot.geometry + fitting.fitted_terms(arm, settings, config.law, fitting.OF_GOAL)
        of_torques = [
            *robot.geometry,
            *robot.dynamics,
            terms.Gravity.fitted(arm, PerEnv(gravity)),
            *fitting.fitted_terms(arm, settings, config.law, fitting.OF_TORQUES),
        ]
        command = Command(
            "rotation_vector",
            relative=True,
            translation_in_tip_axes="body_translation" in frame_of(config),
            rotation_in_tip_axes="body_aligned" in frame_of(config),
            latches_goal=default_hold.is_on(settings, arm, config.law == "impedance"),
        )
        goal_terms, torque_terms = (tuple(x for x, _ in own) for own in (of_goal, of_torques))
        programs = (
            GoalProgram(arm, robot.skeleton, goal_terms, command),
            TorqueProgram(arm, robot.skeleton, torque_terms, config.law, True, in_simulator=True),
        )
        if programs not in known:
            backend = owner._arm_settings.backend
            known[programs] = choose(backend, programs, device, DTYPE, on_buffers=True)
        self.backend: str = known[programs][0]
        compiled: list[Compiled] = known[programs][1]
        values = {term.name: value for term, value in (*of_goal, *of_torques)}
        values[CONTROL_PERIOD.name] = self.period_s = 1 / (owner.control_freq * owner._sim_steps)

        def tensors(program: RobotProgram) -> tuple[Tensor, ...]:
            return tuple(x.detach() for _, x in per_env_arguments(program, values))

        self._robot, self._names = owner.articulation, arm.chain.joint_names
        self._goal = compiled[0], values, tensors(programs[0])
        self._torque = torques.TorqueKernel(
            self.backend, compiled[1], values, tensors(programs[1]), robot.columns
        )

    @cached_property
    def goal(self) -> Kernel:
        """Runs the ``GoalProgram``. A GPU's buffers do not exist while the controller is built."""
        compiled, values, per_env = self._goal
        return buffers.connect(compiled, values, self._robot, self._names, 0, per_env)

    @cached_property
    def substep(self) -> Kernel:
        """Runs the ``TorqueProgram``, and applies its torques."""
        return torques.connect(self._torque, self._robot)

    def limits_gains(self, *inputs: Tensor) -> bool:
        """In any environment, at the joints' present positions. It waits for a GPU."""
        _, compiled, values, per_env, columns = self._torque
        q = self._robot.get_qpos()[:, list(columns)]
        state = torch.cat([q, torch.zeros_like(q)], dim=1)
        outputs = compiled(values)(state, *inputs, self.unknown_q, *per_env)
        return bool(outputs["gain_limited"].any())
