"""The subclasses of ManiSkill's two end-effector controllers."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Callable

import torch
from mani_skill.agents.controllers import PDEEPosController, PDEEPoseController
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.base import Kernel, working_eps
from ee_control.backends.chooser import choose
from ee_control.backends.fused.launch import as_next_input
from ee_control.controller import Solution
from ee_control.kinematics import Kinematics
from ee_control.law.command import Command
from ee_control.maniskill import release
from ee_control.maniskill.actions import LiveFields, frame_of, step_program
from ee_control.maniskill.articulation import controlled_chain
from ee_control.maniskill.defaults import defaults_for
from ee_control.maniskill.joints import DTYPE, as_rows, connect, write_columns
from ee_control.tensors import Placement


class _FromOutputs:
    """An attribute that is made from the last step's outputs when it is first read.

    Making them all would take longer than the step. It is None before the first step, and
    assigning it holds until the next.
    """

    def __init__(self, make: Callable[[Sequence[Tensor]], Any]) -> None:
        self._make = make

    def __get__(self, controller: Any, owner: type | None = None) -> Any:
        if controller is None:
            return None
        made = controller._from_outputs
        if self not in made:
            made[self] = None if controller._outputs is None else self._make(controller._outputs)
        return made[self]

    def __set__(self, controller: Any, value: Any) -> None:
        controller._from_outputs[self] = value


class EEPosController(PDEEPosController):
    """Stock's position controller, with ee_control between the action and the drive targets.

    Attributes:
        backend: The name of the backend that was chosen.
        diagnostics: The last step's ``Solution``, or None before the first step.
    """

    diagnostics = _FromOutputs(lambda outputs: Solution(*(outputs[i] for i in range(6))))
    _target_qpos = _FromOutputs(lambda outputs: outputs[0])
    _target_pose = _FromOutputs(lambda outputs: Pose(raw_pose=outputs[6]))
    _start_qpos = _FromOutputs(lambda outputs: outputs[7])

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._outputs: Sequence[Tensor] | None = None
        self._from_outputs: dict[_FromOutputs, Any] = {}
        super().__init__(*args, **kwargs)
        self._placement = Placement(self.device, DTYPE)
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
        backend, settings = self._defaults
        self._program, self._parameters = step_program(self, self._chain, fields, settings)
        self.backend, (self._compiled,) = choose(
            backend, [self._program], self._placement.device, DTYPE, on_buffers=True
        )
        self._compiled_for = fields
        self._target_pose = self._target_pose  # As a tensor, which any backend can read.
        self._action_shape = (self.scene.num_envs, self._program.command.width)
        self._kernels: dict[bool, Kernel] = {}

    def set_action(self, action: Any) -> None:
        """Take a ``(num_envs, 3 or 6)`` action and set the arm's drive targets."""
        fields, device = self._live_fields(), self._placement.device
        if fields != self._compiled_for:
            self._compile(fields)
        inputs = [as_rows("The action", action, self._action_shape, device)]
        if fields.use_target and self._outputs is not None and not self._from_outputs:
            inputs.append(as_next_input(self._outputs, 6))
        elif fields.use_target:
            last_goal = self.ee_pose_at_base if self._target_pose is None else self._target_pose
            shape = (self._action_shape[0], 7)
            inputs.append(as_rows("target_pose", last_goal.raw_pose, shape, device))
        # The kernel sets the drive targets, unless something is to happen on their way there.
        interpolate = self.config.interpolate
        setter = getattr(self.set_drive_targets, "__func__", None)
        drives = not interpolate and setter is _OWN_SET_DRIVE_TARGETS
        kernel = self._kernels.get(drives) or self._connect(drives)
        self._outputs, self._from_outputs, self._step = kernel(*inputs), {}, 0
        if interpolate:
            self._step_size = (self._target_qpos - self._start_qpos) / self._sim_steps
        elif not drives:
            self.set_drive_targets(self._target_qpos)

    def _connect(self, drives: bool) -> Kernel:
        joints, driven = self._chain.joint_names, len(self.joints) if drives else 0
        kernel = connect(self._compiled, self._parameters, self.articulation, joints, driven)
        return self._kernels.setdefault(drives, kernel)

    def set_drive_targets(self, targets: Tensor) -> None:
        if self._many_path:
            buffer = self.scene.px.cuda_articulation_target_qpos
            write_columns(self.articulation, buffer, targets, self.active_joint_indices)
        else:
            super().set_drive_targets(targets)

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
        if not self.config.use_delta and self._program.command.rotation == "held":
            return Pose.create_from_pq(action, prev_ee_pose_at_base.q)
        renamed = copy.copy(self)
        renamed.config = copy.copy(self.config)
        renamed.config.frame = frame_of(self.config)
        return super(EEPosController, renamed).compute_target_pose(prev_ee_pose_at_base, action)

    if hasattr(PDEEPosController, "compute_ik"):

        def compute_ik(self, target_pose: Any, *_: Any, **__: Any) -> Tensor:
            """3.0.0b5's method, whose stock version calls fast_kinematics."""
            q = self._chain_qpos()
            pose = as_rows("target_pose", target_pose.raw_pose, (len(q), 7), q.device)
            return self._reach(q, pose)[0]

        @cached_property
        def _reach(self) -> Kernel:
            backend, settings = self._defaults
            program = replace(self._program, command=Command("quaternion", relative=False))
            (bind,) = choose(backend, [program], self._placement.device, DTYPE)[1]
            return bind(program.parameters(settings, working_eps(DTYPE), "pseudo_inverse"))


_OWN_SET_DRIVE_TARGETS = EEPosController.set_drive_targets


class EEPoseController(EEPosController, PDEEPoseController):
    """The same for stock's pose controller."""
