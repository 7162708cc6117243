"""The subclasses of ManiSkill's two end-effector controllers."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import torch
from mani_skill.agents.controllers import PDEEPosController, PDEEPoseController
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from mani_skill.agents.controllers.utils.kinematics import Kinematics as StockKinematics
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.base import working_eps
from ee_control.backends.chooser import choose
from ee_control.controller import Solution
from ee_control.errors import InputError
from ee_control.law.step import StepProgram
from ee_control.maniskill.actions import LiveFields, frame_of
from ee_control.maniskill.articulation import controlled_chain
from ee_control.maniskill.defaults import defaults_for
from ee_control.tensors import Placement

_DTYPE = torch.float32  # ManiSkill's only one.


class EEPosController(PDEEPosController):
    """Stock's position controller, with ee_control between the action and the drive targets.

    Attributes:
        backend: The name of the backend that was chosen.
        diagnostics: The last step's ``Solution``, or None before the first step.
    """

    diagnostics: Solution | None = None
    _start_qpos: Any
    _target_qpos: Any
    _target_pose: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement = Placement(self.device, _DTYPE)
        self._defaults = defaults_for(self.scene)
        self._compile(self._live_fields())

    def _initialize_joints(self) -> None:
        # Past the stock end-effector class, which builds its own solver and refuses most frames.
        PDJointPosController._initialize_joints(self)
        self.initial_qpos = None
        self._chain = controlled_chain(self.articulation, self.config)
        self.ee_link = self.articulation.links_map[self._chain.tip]
        self.root_link = self.articulation.links_map[self._chain.base]
        active = [joint.name for joint in self.articulation.active_joints]
        columns = [active.index(name) for name in self._chain.joint_names]
        self._qpos_columns = torch.tensor(columns, device=self.device)

    @cached_property
    def kinematics(self) -> Any:
        """Stock's solver, for code that calls it directly. Steps do not use it."""
        return StockKinematics(
            self.config.urdf_path, self.config.ee_link, self.articulation, self.active_joint_indices
        )

    def _live_fields(self) -> LiveFields:
        return LiveFields.of(self.config, isinstance(self, PDEEPoseController))

    def _compile(self, fields: LiveFields) -> None:
        fields.check()
        backend, settings = self._defaults
        self._command = fields.command(bool(self._normalize_action), settings.preset)
        program = StepProgram(
            self._chain,
            self._command,
            settings.preset,
            held_joints=len(self._chain.joint_names) - len(self.joints),
            scaled=fields.alpha != 1,
            diagnose=True,
            report_goal=True,
        )
        parameters = program.parameters(
            settings, working_eps(_DTYPE), fields.solver_type, float(fields.alpha)
        )
        if self._normalize_action:
            scaling = fields.scaling(self.action_space_low, self.action_space_high)
            parameters = {**parameters, **scaling}
        self.backend, (bind,) = choose(backend, [program], self._placement.device, _DTYPE)
        self._kernel, self._compiled_for = bind(parameters), fields
        self._action_shape = (self.scene.num_envs, self._command.width)

    def set_action(self, action: Any) -> None:
        """Take a ``(num_envs, 3 or 6)`` action and set the arm's drive targets."""
        fields = self._live_fields()
        if fields != self._compiled_for:
            self._compile(fields)
        q = self.articulation.get_qpos().index_select(1, self._qpos_columns)
        inputs = [q, self._rows("The action", action, self._action_shape)]
        if fields.use_target:
            last_goal = self.ee_pose_at_base if self._target_pose is None else self._target_pose
            inputs.append(self._rows("target_pose", last_goal.raw_pose, (len(q), 7)))
        *solution, goal = self._kernel(*inputs)

        self.diagnostics = Solution(*solution)
        self._step = 0
        self._start_qpos = q[:, : len(self.joints)]
        self._target_qpos = self.diagnostics.q
        self._target_pose = Pose(raw_pose=goal)
        if self.config.interpolate:
            self._step_size = (self._target_qpos - self._start_qpos) / self._sim_steps
        else:
            self.set_drive_targets(self._target_qpos)

    def _rows(self, name: str, values: Any, shape: tuple[int, int]) -> Tensor:
        """Converted as ``env.step`` would, and checked, because the kernel reads raw memory."""
        rows = torch.as_tensor(values, dtype=_DTYPE, device=self._placement.device)
        if rows.shape != shape:
            raise InputError(f"{name} has shape {tuple(rows.shape)}, but must have shape {shape}.")
        return rows.detach()

    def set_drive_targets(self, targets: Tensor) -> None:
        if not self.scene.gpu_sim_enabled:
            super().set_drive_targets(targets)
            return
        # Stock selects the rows with a boolean mask, which makes the host wait for the GPU.
        cells = self.articulation.get_joint_target_indices(self.joints)
        self.scene.px.cuda_articulation_target_qpos.torch()[cells] = targets

    def before_simulation_step(self) -> None:
        super().before_simulation_step()
        if self.config.interpolate and self.scene.gpu_sim_enabled:
            # ManiSkill hands the buffer to PhysX only once per control step.
            self.scene.px.gpu_apply_articulation_target_position()

    def reset(self) -> None:
        # Stock resets these in place, which would change diagnostics and states handed out before.
        if self._target_qpos is not None:
            self._start_qpos, self._target_qpos = self.qpos, self._target_qpos.clone()
        if self._target_pose is not None:
            self._target_pose = Pose(raw_pose=self._target_pose.raw_pose.clone())
        super().reset()

    def compute_target_pose(self, prev_ee_pose_at_base: Any, action: Tensor) -> Any:
        """The goal that ``set_action`` aims at, for an action that is already scaled."""
        if not self.config.use_delta and self._command.rotation == "held":
            return Pose.create_from_pq(action, prev_ee_pose_at_base.q)
        renamed = copy.copy(self)
        renamed.config = copy.copy(self.config)
        renamed.config.frame = frame_of(self.config)
        return super(EEPosController, renamed).compute_target_pose(prev_ee_pose_at_base, action)


class EEPoseController(EEPosController, PDEEPoseController):
    """The same for stock's pose controller."""
