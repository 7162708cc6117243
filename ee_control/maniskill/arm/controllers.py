"""The subclasses of ManiSkill's two end-effector controllers, which keep stock's interface."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Callable

import torch
from mani_skill.agents.controllers import (
    PDEEPosController,
    PDEEPoseController,
)
from mani_skill.agents.controllers.pd_joint_pos import PDJointPosController
from mani_skill.utils.geometry import rotation_conversions
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.action_controller import ActionController
from ee_control.backends.base import Outputs
from ee_control.backends.runtime import outside_transforms
from ee_control.control.actions import TO_POSE
from ee_control.control.term import GOAL, Spec
from ee_control.controller import solution_from
from ee_control.errors import InputError
from ee_control.maniskill import poses
from ee_control.maniskill.arm import routes
from ee_control.maniskill.arm.adapter import ArmController
from ee_control.maniskill.arm.config import action_space_of_arm, frame_of, with_infinite_bounds
from ee_control.maniskill.arm.overrides import Watch, overridden, stock_class
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.arm.state import resetting
from ee_control.maniskill.simulator import drives
from ee_control.maniskill.simulator.buffers import (
    as_rows,
)


class _Stored:
    """An attribute that lives in the arm's ``StateStore``."""

    def __init__(self, name: str, make: Callable[[Outputs], Any] | None = None) -> None:
        self._name, self._make = name, make

    def __get__(self, part: Any, owner: type | None = None) -> Any:
        return None if part is None else part._adapter.store.get(self._name, self._make)

    def __set__(self, part: Any, value: Any) -> None:
        part._adapter.store.set(self._name, value)


class EEPosController(ArmController, PDEEPosController):
    """Stock's position controller, with ee_control between the action and the drive targets.

    Attributes:
        diagnostics: The last step's ``Solution``. It is None before the first step, and where an
            override makes stock's solver run.
    """

    config: Any
    _adapter: PositionArm
    _target_qpos, _start_qpos = _Stored("q_target"), _Stored("q_measured")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adapter.prepare()

    @property
    def diagnostics(self) -> Any:
        arm = self._adapter
        return arm.store.get("diagnostics", partial(solution_from, values=arm.stepped_with))

    @diagnostics.setter
    def diagnostics(self, value: Any) -> None:
        self._adapter.store.set("diagnostics", value)

    def attach(self, actor: Any, env_idx: Any = None, *, tip: str | None = None) -> None:
        """Tell collision avoidance that the hand holds ``actor``, until ``detach`` or a reset.

        The actor then moves with the hand, in the grasp that it has at each step. It keeps clear of
        the arm, and may come right up to an obstacle. It is no obstacle itself meanwhile.

        Args:
            env_idx: The environments, as indices or a mask. By default all.
            tip: With several tips, the one that holds it. By default the first.
        """
        self._adapter.attach(actor, env_idx, tip)

    def detach(self, env_idx: Any = None) -> None:
        """Undo every ``attach`` in these environments, by default in all."""
        self._adapter.surroundings.detach(self._adapter.mask_of(env_idx))

    def _is_patched(self, name: str) -> bool:
        """Whether someone has replaced a method of stock's that ours would not call."""
        return bool(overridden(stock_class(self), [name]))

    def _initialize_joints(self) -> None:
        # Past the stock end-effector class, which builds its own solver and refuses most frames.
        PDJointPosController._initialize_joints(self)
        self.initial_qpos = None
        self._adapter = arm = PositionArm(self)
        self.ee_link, self.root_link = arm.tip_links[0], arm.base_link
        self.ee_link_idx = self.articulation.links.index(self.ee_link)
        if self._is_patched("_initialize_joints"):
            super()._initialize_joints()

    def _initialize_action_space(self) -> None:
        config, arm = self.config, self._adapter
        self.config = with_infinite_bounds(config)
        try:
            super()._initialize_action_space()
        finally:
            self.config = config
        self.single_action_space: Any = action_space_of_arm(
            self.single_action_space, arm.takes_quaternion, arm.arm.tips
        )

    @property
    def kinematics(self) -> Any:
        """Stock's solver, for code that calls it. Steps use it only once it has been changed."""
        arm = self._adapter
        if arm.stock_solver is None:
            from mani_skill.agents.controllers.utils.kinematics import Kinematics  # Not in b5.

            config, joints = arm.config_as_built, self.active_joint_indices
            with outside_transforms():
                solver = Kinematics(config.urdf_path, config.ee_link, self.articulation, joints)
            arm.stock_solver, arm.solver_watch = solver, Watch([(solver, routes.SOLVER_STATE)])
        return arm.stock_solver

    @kinematics.setter
    def kinematics(self, solver: Any) -> None:
        if solver is not self._adapter.stock_solver:
            self._adapter.stock_solver, self._adapter.solver_watch = solver, None

    @property
    def ee_pos(self) -> Any:
        return super().ee_pos if self._is_patched("ee_pos") else self.ee_pose.p

    @property
    def ee_pose(self) -> Any:
        """The tool in the world. With T tips, its ``raw_pose`` is ``(num_envs, T, 7)``."""
        tips = [super().ee_pose, *(link.pose for link in self._adapter.tip_links[1:])]
        return _stacked([tip * tool for tip, tool in zip(tips, self._adapter.tools())] or tips)

    @property
    def ee_pose_at_base(self) -> Any:
        if self._is_patched("ee_pose_at_base"):
            return super().ee_pose_at_base
        world_in_base, tools = self.root_link.pose.inv(), self.ee_pose
        each = [tools] if self._adapter.arm.tips == 1 else map(Pose, tools.raw_pose.unbind(1))
        return _stacked([world_in_base * tool for tool in each])

    @property
    def _target_pose(self) -> Any:
        arm = self._adapter
        goal = arm.store.get(GOAL)
        if goal is None and arm.store.outputs is not None:
            goal = arm.goal()
        if isinstance(goal, Tensor):
            goal = Pose(raw_pose=goal if arm.arm.tips == 1 else goal.unflatten(1, (-1, 7)))
            if not arm.store.fixed:  # So that a change to this object reaches the next step.
                arm.store.set(GOAL, goal)
        return goal

    @_target_pose.setter
    def _target_pose(self, pose: Any) -> None:
        self._adapter.store.set(GOAL, pose)

    def reset(self) -> None:
        arm = self._adapter
        arm.settings.write_recorded_values(self.config)
        with resetting(self.scene, [self]):
            PDJointPosController.reset(self)
        mask = arm.mask_to_reset()
        arm.restart(arm.states, mask)
        arm.surroundings.detach(mask)
        if self._is_patched("reset"):
            with resetting(self.scene, [self], mask):
                super().reset()

    def get_state(self) -> dict[str, Tensor]:
        """What is observed."""
        if self._is_patched("get_state"):
            return dict(super().get_state())
        return {"target_pose": self._adapter.goal().clone()} if self.config.use_target else {}

    def set_state(self, state: dict[str, Any] | None) -> None:
        is_patched = self._is_patched("set_state")
        if self.config.use_target and not is_patched and "target_pose" not in (state or {}):
            raise InputError("This mode moves from a virtual target: its state needs target_pose.")
        if not (self.config.use_target and is_patched):
            self._adapter.restore(state)
        if is_patched:
            super().set_state(state)

    def set_action(self, action: Any) -> None:
        """Set the arm's drive targets for a ``(num_envs, 3, 6 or 7 for each tip)`` action.

        docs/maniskill.md gives its frames and units in each mode.
        """
        self._adapter.set_action(action)

    def _set_action_as_stock(self, action: Tensor) -> None:
        if self.device.type == "cuda":
            self._check_gpu_sim_works()
        self.diagnostics = None
        super().set_action(action)

    def set_drive_targets(self, targets: Tensor) -> None:
        with drives.writing_targets(self.articulation):
            super().set_drive_targets(targets)

    def before_simulation_step(self) -> None:
        super().before_simulation_step()
        if self._adapter.substeps is not None:
            self._adapter.substeps()
        elif self._adapter.shift_wrapped_targets is not None:
            self._adapter.shift_wrapped_targets()
        elif self.config.interpolate and self._adapter.is_gpu_sim:
            drives.apply_targets(self.scene)

    def _clip_and_scale_action(self, action: Tensor) -> Any:
        scaled = super()._clip_and_scale_action(action)
        if self._adapter.command.rotation == "rotation_vector":
            scaled[:, 3:] = scaled[:, 3:].copysign(action[:, 3:])
        return scaled

    def compute_target_pose(self, prev_ee_pose_at_base: Any, action: Tensor) -> Any:
        """The goal that ``set_action`` aims at, for an action that is already scaled."""
        keeps_turn = (
            not self.config.use_delta and self._adapter.command.rotation == "keep_orientation"
        )
        if keeps_turn and not self._is_patched("compute_target_pose"):
            return Pose.create_from_pq(action, prev_ee_pose_at_base.q)
        if self._adapter.command.rotation == "rotation_vector":
            turn = rotation_conversions.axis_angle_to_matrix(action[:, 3:])
            angles = rotation_conversions.matrix_to_euler_angles(turn, "XYZ")
            action = torch.cat([action[:, :3], angles], dim=1)
        elif self._adapter.command.rotation == "quaternion_wxyz":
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
            arm = self._adapter
            spec, q = arm.current().spec, arm.joints()
            pose = as_rows("target_pose", target_pose.raw_pose, (len(q), 7), q.device)
            if self._to_pose is None or self._to_pose[0] is not spec:
                self._to_pose = spec, arm.controller_for(replace(spec, command=TO_POSE))
            return self._to_pose[1].step(q, pose, {})[0]

        _to_pose: tuple[Spec, ActionController] | None = None

        @cached_property
        def _with_stocks_model(self) -> Any:
            twin = copy.copy(self)
            super(EEPosController, twin)._initialize_joints()
            return twin


class EEPoseController(EEPosController, PDEEPoseController):
    """The same for stock's pose controller."""


def _stacked(tips: list[Any]) -> Any:
    """One pose for T tips, whose ``raw_pose`` is ``(num_envs, T, 7)`` unless T is 1."""
    return tips[0] if len(tips) == 1 else Pose(torch.stack([x.raw_pose for x in tips], 1))
