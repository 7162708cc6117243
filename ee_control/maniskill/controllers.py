"""The subclasses of ManiSkill's two end-effector controllers."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Callable

import numpy as np
import torch
from mani_skill.agents.controllers import PDEEPosController, PDEEPoseController
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from mani_skill.utils.geometry import rotation_conversions
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.base import Kernel, working_eps
from ee_control.backends.chooser import choose
from ee_control.backends.fused.launch import as_next_input
from ee_control.law.command import Command
from ee_control.law.tuning import fitted_chain, tools_in_tips
from ee_control.maniskill import release
from ee_control.maniskill.actions import LiveFields, frame_of, step_program, with_control_period
from ee_control.maniskill.articulation import controlled_chain
from ee_control.maniskill.defaults import defaults_for
from ee_control.maniskill.joints import DTYPE, as_rows, connect, write_columns
from ee_control.maniskill.state import StatefulController
from ee_control.robot.chain import Chain
from ee_control.tensors import Placement


class EEPosController(StatefulController):
    """Stock's position controller, with ee_control between the action and the drive targets.

    Attributes:
        backend: The name of the backend that was chosen.
        diagnostics: The last step's ``Solution``, or None before the first step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement = Placement(self.device, DTYPE)
        self._compile(self._live_fields())

    def _initialize_joints(self) -> None:
        # Past the stock end-effector class, which builds its own solver and refuses most frames.
        PDJointPosController._initialize_joints(self)
        self.initial_qpos = None
        self._many_path = release.many_path(self.scene)
        self._defaults = defaults_for(self.scene)
        settings = self._defaults.settings
        self._chain = chain = self._read_chain()
        self._tip_links = [self.articulation.links_map[name] for name in chain.tips]
        self._tools_in_tips = []
        if settings.tool_offset is not None:
            tools = torch.tensor(tools_in_tips(chain, settings), dtype=DTYPE, device=self.device)
            self._tools_in_tips = [Pose(tool.expand(self.scene.num_envs, 7)) for tool in tools]
        self.ee_link = self._tip_links[0]
        self.ee_link_idx = self.articulation.links.index(self.ee_link)
        self.root_link = self.articulation.links_map[self._chain.base]
        active = [joint.name for joint in self.articulation.active_joints]
        columns = [active.index(name) for name in self._chain.joint_names]
        self._qpos_columns = torch.tensor(columns, device=self.device)

    def _read_chain(self) -> Chain:
        settings = self._defaults.settings
        return fitted_chain(
            controlled_chain(self.articulation, self.config, settings.tips), settings
        )

    def _initialize_action_space(self) -> None:
        super()._initialize_action_space()
        one: Any = self.single_action_space
        low, high = (np.tile(bound, len(self._tip_links)) for bound in (one.low, one.high))
        self.single_action_space: Any = type(one)(low, high, dtype=one.dtype)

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
        self._action_shape = (self.scene.num_envs, self._program.input_widths[1])
        self._kernels: dict[bool, Kernel] = {}
        self._kernels_on_tensors: dict[float, Kernel] = {}

    def set_action(self, action: Any) -> None:
        """Take a ``(num_envs, 3 or 6 for each tip)`` action and set the arm's drive targets."""
        fields, device = self._live_fields(), self._placement.device
        if fields != self._compiled_for:
            self._compile(fields)
        inputs = [as_rows("The action", action, self._action_shape, device)]
        if fields.use_target and self._outputs is not None and not self._from_outputs:
            inputs.append(as_next_input(self._outputs, 6))
        else:
            inputs += self._state_inputs()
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
        # A task builds its scene after the controller, and may have changed the robot since.
        chain = self._read_chain()
        if chain != self._chain:
            self._chain = chain
            self.__dict__.pop("_forward_kinematics", None)
            self._compile(self._compiled_for)
        joints, driven = self._chain.joint_names, len(self.joints) if drives else 0
        kernel = connect(self._compiled, self._parameters, self.articulation, joints, driven)
        return self._kernels.setdefault(drives, kernel)

    def _on_tensors(self, alpha: float) -> Kernel:
        """The step with no simulator behind it. Kept, as binding copies constants to a GPU."""
        if alpha not in self._kernels_on_tensors:
            self._kernels_on_tensors[alpha] = self._compiled({**self._parameters, "alpha": alpha})
        return self._kernels_on_tensors[alpha]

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

    @property
    def ee_pos(self) -> Any:
        return self.ee_pose.p

    @property
    def ee_pose(self) -> Any:
        """The tool in the world. With T tips, its ``raw_pose`` is ``(num_envs, T, 7)``."""
        return self._of_each_tool(lambda in_world: in_world)

    @property
    def ee_pose_at_base(self) -> Any:
        world_in_base = self.root_link.pose.inv()
        return self._of_each_tool(lambda in_world: world_in_base * in_world)

    def _of_each_tool(self, express: Callable[[Any], Any]) -> Any:
        poses = [link.pose for link in self._tip_links]
        if self._tools_in_tips:
            poses = [pose * tool for pose, tool in zip(poses, self._tools_in_tips)]
        first, *others = map(express, poses)
        return Pose(torch.stack([p.raw_pose for p in (first, *others)], 1)) if others else first

    def _clip_and_scale_action(self, action: Tensor) -> Any:
        scaled = super()._clip_and_scale_action(action)
        if self._program.command.rotation == "rotation_vector":
            scaled[:, 3:] = scaled[:, 3:].copysign(action[:, 3:])
        return scaled

    def compute_target_pose(self, prev_ee_pose_at_base: Any, action: Tensor) -> Any:
        """The goal that ``set_action`` aims at, for an action that is already scaled."""
        if not self.config.use_delta and self._program.command.rotation == "held":
            return Pose.create_from_pq(action, prev_ee_pose_at_base.q)
        if self._program.command.rotation == "rotation_vector":
            turn = rotation_conversions.axis_angle_to_matrix(action[:, 3:])
            angles = rotation_conversions.matrix_to_euler_angles(turn, "XYZ")
            action = torch.cat([action[:, :3], angles], dim=1)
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
            reach = Command("quaternion", relative=False)
            program = replace(self._program, command=reach, anti_windup=False)
            (bind,) = choose(backend, [program], self._placement.device, DTYPE)[1]
            settings = with_control_period(settings, self)
            return bind(program.parameters(settings, working_eps(DTYPE), "pseudo_inverse"))


_OWN_SET_DRIVE_TARGETS = EEPosController.set_drive_targets


class EEPoseController(EEPosController, PDEEPoseController):
    """The same for stock's pose controller."""
