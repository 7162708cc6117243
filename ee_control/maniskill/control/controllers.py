"""The subclasses of ManiSkill's two end-effector controllers."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from mani_skill.agents.controllers import PDEEPosController, PDEEPoseController
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from mani_skill.utils.geometry import rotation_conversions
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.base import Compiled, Kernel
from ee_control.backends.chooser import choose
from ee_control.backends.fused.launch import as_next_input
from ee_control.backends.runtime import outside_transforms
from ee_control.control.blocked_target import BlockedTarget
from ee_control.control.collision.settings import needs_scene
from ee_control.control.command import Command
from ee_control.control.fitting import fitted_chain
from ee_control.control.step import StepProgram
from ee_control.maniskill import poses, release
from ee_control.maniskill.control import (
    action_spaces,
    differing_robots,
    graphs,
    own_goals,
    rotation_field,
    routes,
)
from ee_control.maniskill.control.actions import LiveFields, blocked_target, frame_of, step_program
from ee_control.maniskill.control.arm_settings import ArmSettings, check_per_env
from ee_control.maniskill.control.collisions import Collisions
from ee_control.maniskill.control.configurable import ConfigurableController
from ee_control.maniskill.control.on_tensors import OnTensors
from ee_control.maniskill.control.stock_values import as_field_value
from ee_control.maniskill.control.watch import Watch
from ee_control.maniskill.simulator import drives, edits
from ee_control.maniskill.simulator.buffers import DTYPE, as_rows, connect
from ee_control.maniskill.simulator.drives import DriveLags
from ee_control.program.per_env import PerEnv
from ee_control.tensors import Argument, Call, Placement, joints_argument, per_env_arguments


class EEPosController(ConfigurableController):
    """Stock's position controller, with ee_control between the action and the drive targets.

    Attributes:
        backend: The name of the backend that was chosen.
        diagnostics: The last step's ``Solution``. It is None before the first step, and where an
            override makes stock's solver run.
    """

    config: Any
    _solver: Any = None
    _solver_watch: Watch | None = None
    _program: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._compiled_programs: dict[StepProgram, tuple[str, Compiled]] = {}
        self._router, self._has_stepped = routes.Router(self), False
        self._watch, self._collisions = Watch([]), Collisions(self)
        self._prepare()

    def _initialize_joints(self) -> None:
        # Past the stock end-effector class, which builds its own solver and refuses most frames.
        PDJointPosController._initialize_joints(self)
        self.initial_qpos = self.kinematics = None
        self._is_gpu_sim = release.is_gpu_sim(self.scene)
        self._placement = Placement(self.device, DTYPE)
        self._arm_settings, self._config_as_built = ArmSettings.of(self), copy.copy(self.config)
        self._edits = edits.follow(self.articulation)
        self._use_robots(self._read_robots())
        self._drive_lags = DriveLags(self.articulation, self._arm.joint_names)
        self._tip_links = [self.articulation.links_map[name] for name in self._chain.tips]
        self.ee_link = self._tip_links[0]
        self.ee_link_idx = self.articulation.links.index(self.ee_link)
        self.root_link = self._base_link = self.articulation.links_map[self._chain.base]
        self._shift_wrapped_targets = drives.target_shifter(self.articulation, self.joints)
        if self._is_patched("_initialize_joints"):
            super()._initialize_joints()

    def _initialize_action_space(self) -> None:
        config = self.config
        self._takes_quaternion = action_spaces.takes_quaternion(config)
        self.config = action_spaces.with_infinite_bounds(config)
        try:
            super()._initialize_action_space()
        finally:
            self.config = config
        self.single_action_space: Any = action_spaces.of_arm(
            self.single_action_space, self._takes_quaternion, len(self._tip_links)
        )

    @property
    def kinematics(self) -> Any:
        """Stock's solver, for code that calls it. Steps use it only once it has been changed."""
        if self._solver is None:
            from mani_skill.agents.controllers.utils.kinematics import Kinematics  # Not in b5.

            config, joints = self._config_as_built, self.active_joint_indices
            with outside_transforms():
                self._solver = Kinematics(
                    config.urdf_path, config.ee_link, self.articulation, joints
                )
            self._solver_watch = Watch([(self._solver, routes.SOLVER_STATE)])
        return self._solver

    @kinematics.setter
    def kinematics(self, solver: Any) -> None:
        if solver is not self._solver:
            self._solver, self._solver_watch = solver, None

    def _follow_edits(self) -> None:
        """The robot's joints or drives were set. Masses do not matter here."""
        if edits.JOINTS in self._edits:
            self._what_was_read = None
            self._watch.expire()
        if edits.DRIVES in self._edits:
            self._drive_lags.unread |= self._edits[edits.DRIVES]
            in_use = self._values.get(BlockedTarget.name)
            if in_use is not None and in_use != blocked_target(self)[1]:
                self._watch.expire()
        self._edits.clear()

    def _current_route(self) -> routes.Route:
        if self._edits:
            self._follow_edits()
        if self._watch.sees_change():
            self._prepare()
        self._collisions.refresh()
        return self._route

    def _prepare(self) -> None:
        """Choose the route and the kernel for the controller as it is now."""
        self._watch.expire()  # So that the next step does not run on what an error leaves here.
        graphs.warn_if_outdated(self)
        fitted_chain(self._chain, self._settings)
        if self._what_was_read != self._what_to_read():
            self._use_robots(self._read_robots())
        differing_robots.check_settings(self._robots, self._arm, self._settings)
        check_per_env(self._settings, self.scene.num_envs, self._placement.device)
        self._fields = fields = LiveFields.of(self, isinstance(self, PDEEPoseController))
        self._command = fields.command(bool(self._normalize_action), self._settings, self._arm)
        self._route = route = self._router.choose(fields)
        program, self._values = step_program(self, fields, takes_goal=route.name != "kernel")
        self.backend, self._compiled = self._compile(program)
        self._program, self._reads_actors = program, needs_scene(self._settings.obstacles)
        self._adopt_state()
        width = program.command.width * len(self._tip_links)
        if route.name != "kernel":
            width = self.single_action_space.shape[0]
        self._action_shape = (self.scene.num_envs, width)
        # The kernel sets the drive targets, unless something is to happen on their way there.
        self._drives = not (self.config.interpolate or route.calls_setter)
        self._kernel: Kernel | None = None
        self._on_tensors = OnTensors(self._compiled, program, self._values, self._placement)
        self.__dict__.pop("_reach", None)
        self._watch = self._router.watch(route)

    def _changed_stock_values(self) -> dict[str, Any]:
        """For a recording's note: ``alpha``, and the rotation's scale if it is not as built."""
        self._current_route()
        alpha, scale, field = (
            self._fields.alpha,
            self._fields.rotation_scale,
            rotation_field.in_use(),
        )
        found = {} if not isinstance(alpha, PerEnv) and set(alpha) == {1} else {"alpha": alpha}
        if isinstance(scale, tuple):
            as_built = rotation_field.value_in(self._config_as_built)
            scale = None if scale == as_field_value(as_built, 1, 3, self.device) else scale
        return found if scale is None else {**found, field: scale}

    def _compile(self, program: StepProgram) -> tuple[str, Compiled]:
        if program not in self._compiled_programs:
            backend, device = self._arm_settings.backend, self._placement.device
            name, (compiled,) = choose(backend, [program], device, DTYPE, on_buffers=True)
            self._compiled_programs[program] = name, compiled
        return self._compiled_programs[program]

    def set_action(self, action: Any) -> None:
        """Set the arm's drive targets for a ``(num_envs, 3, 6 or 7 for each tip)`` action.

        docs/actions.md gives its frames and units in each mode.
        """
        if self._edits:
            self._follow_edits()
        if graphs.is_capturing(self._placement.device):
            graphs.refuse_unless_ready(self._kernel is not None and not self._watch.sees_change())
            graphs.fix_addresses(self, self._carried(), self._kernel)
        elif self._watch.sees_change():
            self._prepare()
        action = as_rows("The action", action, self._action_shape, self._placement.device)
        if self._route.name == "kernel":
            self._solve(action)
            return
        step = self._step_by_methods if self._route.name == "methods" else self._step_as_stock
        with drives.writing_targets(self.articulation):
            step(action.detach())

    def _solve(self, command: Tensor) -> None:
        kernel = self._kernel or self._connect()
        if self._reads_actors:
            self._collisions.refresh()
        if self._outputs is not None and not self._from_outputs:
            state = [as_next_input(self._outputs, name) for name in self._state_outputs]
        else:
            state = self._state_inputs()
        outputs = kernel(command, *state)
        self._outputs, self._from_outputs, self._step = outputs, {}, 0
        if graphs.was_captured(self):
            for name in self._carried():
                setattr(self, name, getattr(self, name))  # From the outputs to the fixed address.
        if self._drives:
            return
        if self.config.interpolate:
            self._step_size = (self._target_qpos - self._start_qpos) / self._sim_steps
        else:
            self.set_drive_targets(self._target_qpos)

    def _step_by_methods(self, action: Tensor) -> None:
        start = self._last_goal() if self.config.use_target else self.ee_pose_at_base.raw_pose
        self._solve(own_goals.as_command(self, own_goals.goal_of(self, action, start), start))

    def _step_as_stock(self, action: Tensor) -> None:
        if self.device.type == "cuda":
            self._check_gpu_sim_works()
        self.diagnostics = None
        super().set_action(action)

    def _connect(self) -> Kernel:
        # A task builds its scene after the controller, and may have changed the robot since.
        if not self._has_stepped:
            robots, self._has_stepped = self._read_robots(), True
            if robots != self._robots or self._reads_actors:
                self._watch.expire()
                self._use_robots(robots)
                self._prepare()
        joints, driven = self._chain.joint_names, len(self.joints) if self._drives else 0
        per_env = [bound.expand(self.scene.num_envs, -1) for bound in self._bounds()]
        per_env += [tensor for _, tensor in per_env_arguments(self._program, self._values)]
        self._kernel = connect(
            self._compiled, self._values, self.articulation, joints, driven, per_env
        )
        return self._kernel

    def _bounds(self) -> list[Tensor]:
        """The fields ``action_low`` and ``action_high``, if the program has them."""
        is_scaled = self._program.command.normalized
        return [getattr(self, name) for name in routes.BOUNDS] if is_scaled else []

    def set_drive_targets(self, targets: Tensor) -> None:
        with drives.writing_targets(self.articulation):
            super().set_drive_targets(targets)

    def before_simulation_step(self) -> None:
        super().before_simulation_step()
        if self._shift_wrapped_targets is not None:
            self._shift_wrapped_targets()
        elif self.config.interpolate and self._is_gpu_sim:
            drives.apply_targets(self.scene)

    def _clip_and_scale_action(self, action: Tensor) -> Any:
        scaled = super()._clip_and_scale_action(action)
        if self._command.rotation == "rotation_vector":
            scaled[:, 3:] = scaled[:, 3:].copysign(action[:, 3:])
        return scaled

    def compute_target_pose(self, prev_ee_pose_at_base: Any, action: Tensor) -> Any:
        """The goal that ``set_action`` aims at, for an action that is already scaled."""
        keeps_turn = not self.config.use_delta and self._command.rotation == "keep_orientation"
        if keeps_turn and not self._is_patched("compute_target_pose"):
            return Pose.create_from_pq(action, prev_ee_pose_at_base.q)
        if self._command.rotation == "rotation_vector":
            turn = rotation_conversions.axis_angle_to_matrix(action[:, 3:])
            angles = rotation_conversions.matrix_to_euler_angles(turn, "XYZ")
            action = torch.cat([action[:, :3], angles], dim=1)
        elif self._command.rotation == "quaternion":
            turn = action[:, 3:] / action[:, 3:].norm(dim=1, keepdim=True)  # NaN if it is zero.
            action = torch.cat([action[:, :3], poses.to_euler_xyz(turn)], dim=1)
        named = self
        if frame_of(self.config) != self.config.frame:
            named = copy.copy(self)
            named.config = copy.copy(self.config)
            named.config.frame = frame_of(self.config)
        return super(EEPosController, named).compute_target_pose(prev_ee_pose_at_base, action)

    if hasattr(PDEEPosController, "compute_ik"):

        def compute_ik(self, target_pose: Any, *args: Any, **kwargs: Any) -> Any:
            """3.0.0b5's method, whose stock version calls fast_kinematics."""
            if self._is_patched("compute_ik"):
                return super(EEPosController, self._with_stocks_model).compute_ik(
                    target_pose, *args, **kwargs
                )
            self._current_route()
            q = self._chain_qpos()
            pose = as_rows("target_pose", target_pose.raw_pose, (len(q), 7), q.device)
            return self._reach.run(q, pose)["q_target"]

        @cached_property
        def _with_stocks_model(self) -> Any:
            twin = copy.copy(self)
            super(EEPosController, twin)._initialize_joints()
            return twin

        @cached_property
        def _reach(self) -> Call:
            reach = Command("quaternion", relative=False)
            program = replace(self._program, command=reach, anti_windup=False)
            arguments = joints_argument(self._chain), Argument("target_pose", (7,), "a pose")
            return Call(
                self._compile(program)[1], program, self._values, self._placement, *arguments
            )


class EEPoseController(EEPosController, PDEEPoseController):
    """The same for stock's pose controller."""
