"""The arm's controller in a torque mode."""

from __future__ import annotations

import warnings
from collections import deque
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from mani_skill.agents.controllers import PDEEPoseControllerConfig
from mani_skill.utils.structs import Pose
from torch import Tensor
from typing_extensions import Unpack

from ee_control.backends.base import Outputs
from ee_control.backends.runtime import outside_transforms
from ee_control.backends.torch_arrays import arrays_on
from ee_control.control.settings import ControllerSettings, Settings
from ee_control.control.torque.fitting import limited_gains_message
from ee_control.control.torque.step import FLAGS
from ee_control.impedance import TorqueSolution
from ee_control.maniskill import release
from ee_control.maniskill.control import default_hold, graphs, routes
from ee_control.maniskill.control.arm_settings import ArmSettings
from ee_control.maniskill.control.overrides import overridden
from ee_control.maniskill.control.tools import Tools, retooled
from ee_control.maniskill.control.watch import Watch
from ee_control.maniskill.simulator import buffers, edits, inertias, torques
from ee_control.maniskill.simulator.buffers import DTYPE, as_rows
from ee_control.maniskill.torque.kernels import Kernels, SimulatedArm
from ee_control.maniskill.torque.state import StatefulTorqueController
from ee_control.mechanics import rotations
from ee_control.tensors import Placement

_WIDE = 1024.0  # Bounds that pass a scaled action through the kernel as it is.


class TorqueController(StatefulTorqueController):
    """Turns each action into a goal pose, and that into joint torques before every substep.

    Attributes:
        backend: The name of the backend that was chosen.
        action_space_low, action_space_high: ``(6,)`` metres and radians for actions of -1 and 1.
    """

    config: TorqueControllerConfig
    sets_target_qpos = sets_target_qvel = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement, self._arm_settings = Placement(self.device, DTYPE), ArmSettings.of(self)
        self._compiled: dict[Any, Any] = {}
        self._drives: torques.ReleasedDrives | None = None
        self._substeps: deque[Outputs] = deque(maxlen=self._sim_steps)
        self._substep, self._has_warned, self._are_joints_fetched = 0, False, False
        # A task builds its scene after the controller, and may change the robot then or later.
        self._edits = edits.follow(self.articulation)
        self._read_robot()
        default_hold.watch(self)
        chain = self._robot.arm.chain
        self.ee_link, self.root_link = (
            self.articulation.links_map[x] for x in (chain.tip, chain.base)
        )

    def _initialize_action_space(self) -> None:
        config = self.config
        low, high = (
            np.hstack([np.broadcast_to(metres, 3), np.broadcast_to(radians, 3)]).astype(np.float32)
            for metres, radians in (
                (config.pos_lower, config.rot_lower),
                (config.pos_upper, config.rot_upper),
            )
        )
        self.single_action_space = spaces.Box(low, high, dtype=np.float32)

    @property
    def _settings(self) -> Settings:
        return self._arm_settings.current.settings

    def _read_robot(self) -> None:
        device = self._placement.device
        self._robot = SimulatedArm(self.articulation, self.config, self._settings, device)
        # Not yet, as ManiSkill turns the links' gravity off after it has built a controller.
        self._edits[edits.MASSES] = set(range(self.scene.num_envs))
        with outside_transforms():
            self._gravity_in_world = torch.tensor(
                inertias.gravity_in_world(self.scene), device=device
            )
        self._prepare()

    def _prepare(self) -> None:
        self._watch = Watch([])
        self._watch.expire()  # So that nothing runs on what an error leaves here.
        graphs.warn_if_outdated(self)
        self._kernels = Kernels(self, self._robot, self._compiled)
        self.backend, self._is_unchecked = self._kernels.backend, True
        tool, per_env = self._settings.of_terms.get("tool_offset"), self._settings.per_env()
        self._tools = Tools(tool, self._robot.arm, self.scene.num_envs, self._placement.device)
        replaced = overridden(self, routes.SCALING_METHODS) + overridden(*routes.SCALING_FUNCTIONS)
        self._scales_by_methods = bool(replaced) or not self._normalize_action
        own = ("_arm_settings.current", "config.frame", "_normalize_action")
        self._watch = Watch(
            [(self, (*own, *routes.SCALING_METHODS)), routes.SCALING_FUNCTIONS],
            [(value, ["tensor"]) for value in per_env.values()],
        )

    def _current_kernels(self) -> Kernels:
        if self._edits:
            self._follow_edits()
        if self._watch.sees_change():
            self._prepare()
        return self._kernels

    def _follow_edits(self) -> None:
        """Each is forgotten only afterwards, so one that raises does so at every step."""
        if edits.JOINTS in self._edits:
            self._read_robot()
        if edits.MASSES in self._edits:
            had_weight = self._robot.has_weight
            self._robot.read_masses(sorted(self._edits[edits.MASSES]))
            self._is_unchecked = True
            if self._robot.has_weight != had_weight:
                self._prepare()
        if self._drives is not None and edits.DRIVES in self._edits:
            self._drives.release(sorted(self._edits[edits.DRIVES]))
        self._edits.clear()

    def _kernels_to_step(self) -> Kernels:
        kernels = self._current_kernels()
        if self._is_unchecked:
            self._is_unchecked = False
            self._turn_gravity()
            self._check_gains()
        return kernels

    def configure(self, **settings: Unpack[ControllerSettings]) -> None:
        """Change these settings of this arm from its next substep on, and keep the others.

        They last through resets, reconfiguration and changes of the control mode. If anything is
        wrong, nothing changes. See docs/compliance.md.
        """
        self._arm_settings.change(settings, self)
        if self._memory is not None and settings.keys() & {"stiffness", "damping_ratio"}:
            self._check_gains()

    def _tools_in_tips(self) -> list[Any]:
        return self._tools.in_tips()

    def _retool(self, old_tools: list[Any]) -> None:
        """The same pose of the arm, or the goal would pull the new tool to the old one."""
        if self._memory is not None:
            goal = retooled(self._target_pose, old_tools, self._tools.in_tips()).raw_pose
            self._remember(self._memory._replace(goal_pose=goal))

    def set_drive_property(self) -> None:
        """Switch the arm's drives off. Leaving the mode switches them on again."""
        if self._drives is None:
            self._drives = torques.ReleasedDrives(
                self.articulation, self.joints, self.active_joint_indices
            )
        self._drives.release(range(self.scene.num_envs))
        self._edits.pop(edits.DRIVES, None)
        for joint, friction in zip(
            self.joints, np.broadcast_to(self.config.friction, len(self.joints))
        ):
            joint.set_friction(friction)

    def _enter_mode(self) -> None:
        self.set_drive_property()
        self._substep, self._are_joints_fetched = 0, False
        self._substeps.clear()

    def _leave_mode(self) -> None:
        if self._drives is not None:
            self._drives.restore()
        self._drives = None

    def reset(self) -> None:
        self._warn_if(self._substeps and not self._has_warned and self._was_limited())
        self._arm_settings.write_recorded_values(self.config)
        super().reset()
        self._turn_gravity()

    def set_action(self, action: Any) -> None:
        """Set the goal for a ``(num_envs, 6)`` action: a translation, then a rotation vector."""
        shape, device = (self.scene.num_envs, 6), self._placement.device
        action = as_rows("The action", action, shape, device)
        if graphs.is_capturing(device):
            has_changed = self._edits or self._is_unchecked or self._watch.sees_change()
            graphs.refuse_unless_ready(not has_changed)
            graphs.fix_addresses(self, ("_memory", "_commanded"), self._kernels)
        kernels, memory = self._kernels_to_step(), self._remembered()
        if self._scales_by_methods:
            scaled = as_rows("The scaled action", self._preprocess_action(action), shape, device)
            action, wide = scaled / _WIDE, torch.full_like(scaled, _WIDE)
            bounds = [-wide, wide]
        else:
            each = ((x, _expanded(getattr(self, x), shape)) for x in routes.BOUNDS)
            bounds = [as_rows(name, bound, shape, device) for name, bound in each]
        outputs = kernels.goal(action, *bounds, memory.goal_pose, memory.zero_axes)
        self._memory = memory._replace(goal_pose=outputs["goal"], zero_axes=outputs["is_zero"])
        self._commanded = outputs["commanded"]
        self._turn_gravity()
        if self._substeps and not (self._has_warned or release.is_gpu_sim(self.scene)):
            self._warn_if(self._was_limited())
        self._substeps.clear()
        # ManiSkill has fetched them after its last substep, for the observation and for this.
        self._substep, self._are_joints_fetched = 0, True

    def before_simulation_step(self) -> None:
        kernels, memory = self._kernels_to_step(), self._remembered()
        if self._is_gravity_stale:
            self._turn_gravity()
        if not self._are_joints_fetched:
            torques.fetch_joints(self.articulation)
        self._are_joints_fetched = False
        # Between control steps anything may move the joints. With an explicit hold, robosuite's
        # law takes qvel as it is.
        is_continued = self._substep > 0 and (
            self.config.law != "osc" or self._settings.hold is None
        )
        q_before = self._substeps[-1]["q_measured"] if is_continued else kernels.unknown_q
        outputs = kernels.substep(self._commanded, *memory[1:], q_before)
        self._memory = memory._replace(velocity_bias=outputs["velocity_bias"])
        self._substeps.append(outputs)
        self._substep = (self._substep + 1) % self._sim_steps

    def _turn_gravity(self) -> None:
        """Into the axes of the base, which a reset or a mobile robot may turn."""
        self._is_gravity_stale = False
        if (in_base := self._kernels.gravity_in_base) is not None:
            # ManiSkill's own functions copy a constant to the GPU, and so wait for it.
            xp = arrays_on(self._placement.device, DTYPE)
            with buffers.in_order_for(self.articulation):
                w, xyz = self.root_link.pose.q.T.split([1, 3])
                world_in_base = torch.cat([w, -xyz])
                in_base.copy_(
                    rotations.rotate(xp, world_in_base, self._gravity_in_world[:, None]).T
                )

    def _check_gains(self) -> None:
        if not self._has_warned:
            self._warn_if(self._kernels.limits_gains(*self._remembered()))

    def _holds_by_default(self) -> bool:
        return self.config.law == "impedance" and self._settings.hold is None

    def _was_limited(self) -> bool:
        return bool(self._substeps[-1]["gain_limited"].any())

    def _warn_if(self, is_limited: Any) -> None:
        if is_limited:
            self._has_warned = True
            message = limited_gains_message(self._kernels.period_s, "raise sim_freq")
            warnings.warn(message, stacklevel=1)

    @property
    def diagnostics(self) -> TorqueSolution | None:
        """The last substep's, or None before it. A flag is set if any substep of the last control
        step set it."""
        if not self._substeps:
            return None
        last = {x.name: self._substeps[-1][x.name] for x in fields(TorqueSolution)}
        flags = {name: torch.stack([x[name] for x in self._substeps]).any(0) for name in FLAGS}
        return TorqueSolution(**{**last, **flags})

    @property
    def _target_pose(self) -> Any:
        return Pose(raw_pose=self._remembered().goal_pose)

    @property
    def ee_pose(self) -> Any:
        """The tool in the world."""
        self._current_kernels()
        tools = self._tools.in_tips()
        return self.ee_link.pose * tools[0] if tools else self.ee_link.pose

    @property
    def ee_pos(self) -> Any:
        return self.ee_pose.p

    @property
    def ee_pose_at_base(self) -> Any:
        return self.root_link.pose.inv() * self.ee_pose


def _expanded(bound: Any, shape: tuple[int, int]) -> Any:
    return bound.expand(shape) if isinstance(bound, Tensor) and bound.shape == shape[1:] else bound


@dataclass
class TorqueControllerConfig(PDEEPoseControllerConfig):
    """Its ``stiffness`` and ``damping`` are the position mode's, and are not used."""

    law: str = "impedance"
    controller_cls = TorqueController
