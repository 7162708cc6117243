"""The subclasses of ManiSkill's two end-effector controllers."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from mani_skill.agents.controllers import PDEEPosController, PDEEPoseController
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.base import Kernel, working_eps
from ee_control.backends.chooser import choose
from ee_control.controller import Solution
from ee_control.errors import InputError
from ee_control.kinematics import Kinematics
from ee_control.law.command import Command
from ee_control.law.step import StepProgram
from ee_control.maniskill import release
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
        self._many_path = release.many_path(self.scene)
        self._chain = controlled_chain(self.articulation, self.config)
        self.ee_link = self.articulation.links_map[self._chain.tip]
        self.ee_link_idx = self.articulation.links.index(self.ee_link)
        self.root_link = self.articulation.links_map[self._chain.base]
        active = [joint.name for joint in self.articulation.active_joints]
        columns = [active.index(name) for name in self._chain.joint_names]
        self._qpos_columns = torch.tensor(columns, device=self.device)

    @cached_property
    def kinematics(self) -> Any:
        """Stock's solver, for code that calls it directly. Steps do not use it."""
        from mani_skill.agents.controllers.utils import kinematics  # Not in 3.0.0b5.

        return kinematics.Kinematics(
            self.config.urdf_path, self.config.ee_link, self.articulation, self.active_joint_indices
        )

    def _live_fields(self) -> LiveFields:
        return LiveFields.of(self.config, isinstance(self, PDEEPoseController))

    def _compile(self, fields: LiveFields) -> None:
        fields.check()
        backend, settings = self._defaults
        self._command = fields.command(bool(self._normalize_action), settings.preset)
        # Before b22, the many-environment path took its single step only for deltas from the
        # measured pose, and iterated otherwise. Its position modes left the orientation free.
        old_solver = release.is_before("3.0.0b22") and settings.preset == "maniskill_gpu"
        if old_solver and (fields.use_target or not fields.use_delta):
            settings = replace(settings, preset="accurate", max_joint_step=math.inf)
        program = StepProgram(
            self._chain,
            self._command,
            settings.preset,
            held_joints=len(self._chain.joint_names) - len(self.joints),
            position_only=old_solver and fields.rot_lower is None,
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
        self._program, self._kernel, self._compiled_for = program, bind(parameters), fields
        self._action_shape = (self.scene.num_envs, self._command.width)

    def set_action(self, action: Any) -> None:
        """Take a ``(num_envs, 3 or 6)`` action and set the arm's drive targets."""
        fields = self._live_fields()
        if fields != self._compiled_for:
            self._compile(fields)
        q = self._chain_qpos()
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
        if not self._many_path:
            super().set_drive_targets(targets)
            return
        # Stock selects the rows with a boolean mask, which makes the host wait for the GPU.
        self.scene.px.cuda_articulation_target_qpos.torch()[self._target_cells] = targets

    @cached_property
    def _target_cells(self) -> tuple[Tensor, Tensor]:
        """The rows, known only once the simulation has started, and the columns of our joints."""
        return self.articulation._data_index.long()[:, None], self.active_joint_indices.long()

    def before_simulation_step(self) -> None:
        super().before_simulation_step()
        if self.config.interpolate and self._many_path:
            # ManiSkill hands the buffer to PhysX only once per control step.
            self.scene.px.gpu_apply_articulation_target_position()

    def reset(self) -> None:
        # Stock resets these in place, which would change diagnostics and states handed out before.
        if self._target_qpos is not None:
            self._start_qpos, self._target_qpos = self.qpos, self._target_qpos.clone()
        if self._target_pose is not None:
            self._target_pose = Pose(raw_pose=self._target_pose.raw_pose.clone())
        super().reset()
        if self.config.use_target and self._many_path and release.is_before("3.0.0b10"):
            # These releases reset the controller before the link poses follow the new joints.
            hand = self._forward_kinematics.pose(self._chain_qpos())
            kept = self.get_state()["target_pose"]
            self._target_pose = Pose(torch.where(self.scene._reset_mask[:, None], hand, kept))

    @cached_property
    def _forward_kinematics(self) -> Kinematics:
        return Kinematics(self._chain, "torch", self._placement.device)

    def _chain_qpos(self) -> Tensor:
        """``(num_envs, N)``: the controlled joints, then the held ones."""
        qpos: Tensor = self.articulation.get_qpos()
        return qpos.index_select(1, self._qpos_columns)

    def compute_target_pose(self, prev_ee_pose_at_base: Any, action: Tensor) -> Any:
        """The goal that ``set_action`` aims at, for an action that is already scaled."""
        if not self.config.use_delta and self._command.rotation == "held":
            return Pose.create_from_pq(action, prev_ee_pose_at_base.q)
        renamed = copy.copy(self)
        renamed.config = copy.copy(self.config)
        renamed.config.frame = frame_of(self.config)
        return super(EEPosController, renamed).compute_target_pose(prev_ee_pose_at_base, action)

    if hasattr(PDEEPosController, "compute_ik"):

        def compute_ik(self, target_pose: Any, *_: Any, **__: Any) -> Tensor:
            """3.0.0b5's method, whose stock version calls fast_kinematics."""
            q = self._chain_qpos()
            return self._reach(q, self._rows("target_pose", target_pose.raw_pose, (len(q), 7)))[0]

        @cached_property
        def _reach(self) -> Kernel:
            backend, settings = self._defaults
            program = replace(self._program, command=Command("quaternion", relative=False))
            (bind,) = choose(backend, [program], self._placement.device, _DTYPE)[1]
            return bind(program.parameters(settings, working_eps(_DTYPE), "pseudo_inverse"))


class EEPoseController(EEPosController, PDEEPoseController):
    """The same for stock's pose controller."""
