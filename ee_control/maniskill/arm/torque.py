"""An arm in a torque mode: each action becomes a goal, and that becomes torques in each substep."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from mani_skill.agents.controllers import (
    PDEEPoseControllerConfig,
)
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.backends.base import Kernel, Outputs
from ee_control.backends.runtime import outside_transforms
from ee_control.backends.torch_arrays import arrays_on
from ee_control.control import presets
from ee_control.control.modes import Mode
from ee_control.control.parameters import SETTINGS, Use
from ee_control.control.problem import Arm
from ee_control.control.settings import refuse_others
from ee_control.control.term import GOAL, Spec, State
from ee_control.control.terms import action_range
from ee_control.control.terms.joint_bounds import JointLimits
from ee_control.control.torque import parameters, variable_impedance
from ee_control.control.torque.laws import limited_gains_message
from ee_control.control.torque.step import NOWHERE, Q_BEFORE
from ee_control.errors import InputError
from ee_control.maniskill import release
from ee_control.maniskill.arm import graphs, routes, scene
from ee_control.maniskill.arm.adapter import ArmAdapter, ArmController
from ee_control.maniskill.arm.config import frame_of
from ee_control.maniskill.arm.overrides import Watch, overridden
from ee_control.maniskill.arm.torque_diagnostics import TorqueDiagnostics
from ee_control.maniskill.simulator import buffers, contacts, edits, inertias, torques
from ee_control.maniskill.simulator.articulation import controlled_robots
from ee_control.maniskill.simulator.buffers import (
    DTYPE,
    as_rows,
    is_readable,
)
from ee_control.mechanics import rotations
from ee_control.program.per_env import PerEnv
from ee_control.robot.inertia import multibody
from ee_control.robot.inertia.multibody import urdf_max_efforts
from ee_control.stateful import with_velocities


class TorqueArm(ArmAdapter):
    """The adapter behind ``TorqueController``."""

    def __init__(self, part: Any) -> None:
        super().__init__(part)
        self._released: torques.ReleasedDrives | None = None
        self.substeps: deque[Outputs] = deque(maxlen=part._sim_steps)
        self._substep, self._has_warned, self._has_new_action = 0, False, False
        self._is_gravity_stale = True
        self._read_robot()

    # The robot.

    def _read_robot(self) -> None:
        robot, config, device = self.part.articulation, self.part.config, self.placement.device
        self._robots = robots = controlled_robots(robot, config, self.settings.now["tips"])
        if len(tips := robots.chains[0].tips) > 1:
            raise InputError(f"A torque mode controls one tip, not {', '.join(tips)}.")
        if robots.mimics:
            raise InputError(
                f"A torque mode cannot move an arm with the mimic joints {list(robots.mimics)}: "
                "the simulator's tendons do not pass forces on as a gear does. Use a pd_ee_* mode."
            )
        driven = config.joint_names
        chain, skeletons, of_env, self._bodies = inertias.read_bodies(robot, robots.chains[0])
        self._use_arm(Arm(chain, len(driven)))
        self._skeleton, columns = skeletons[0], multibody.COLUMNS
        self._table = np.zeros((len(of_env), len(self._bodies[0].joint_names), columns))
        stated = urdf_max_efforts(config.urdf_path) if config.urdf_path else {}
        efforts = np.minimum(config.force_limit, [stated.get(name, np.inf) for name in driven])
        self._of_robots = {
            parameters.BODY_INERTIAS: scene.per_env(self._table, device),
            parameters.MAX_EFFORT.name: efforts,
        }
        if len(skeletons) > 1:
            frames = np.array([x.frames for x in skeletons])[list(of_env), :, :3]
            frames = frames.reshape(len(of_env), -1, 12)
            self._of_robots[parameters.BODY_FRAMES] = scene.per_env(frames, device)
        if limits := scene.differences_between(robots, self.arm, device).get(JointLimits.name):
            self._of_robots[JointLimits.name] = limits
        # Not yet, as ManiSkill turns the links' gravity off after it has built a controller.
        self.edits[edits.MASSES] = set(range(self.scene.num_envs))
        with outside_transforms():
            gravity = inertias.gravity_in_world(self.scene)
            self._gravity_in_world = torch.tensor(gravity, device=device)
        self.prepare()

    @property
    def _has_weight(self) -> bool:
        return bool(self._table[..., multibody.HAS_WEIGHT].any())

    def _follow_edits(self) -> None:
        """Each is forgotten only afterwards, so one that raises does so at every step."""
        if edits.JOINTS in self.edits:
            self._read_robot()
        if edits.MASSES in self.edits:
            had_weight, envs = self._has_weight, sorted(self.edits[edits.MASSES])
            rows = inertias.read_inertias(self.part.articulation, self._bodies, envs)
            in_kernels = self._of_robots[parameters.BODY_INERTIAS].tensor
            self._table[envs], in_kernels[envs] = rows, in_kernels.new_tensor(rows)
            self._is_unchecked = True
            if self._has_weight != had_weight:
                self.prepare()
        if self._released is not None and edits.DRIVES in self.edits:
            self._released.release(sorted(self.edits[edits.DRIVES]))
        self.edits.clear()

    def turn_gravity(self) -> None:
        """Into the axes of the base, which a reset or a mobile robot may turn."""
        self._is_gravity_stale = False
        if self._gravity_in_base is not None:
            with buffers.in_order_for(self.part.articulation):
                self._gravity_in_base.copy_(self._in_base_axes(self._gravity_in_world[None]))

    def _in_base_axes(self, in_world: Tensor) -> Tensor:
        """``(num_envs, 3)``. ManiSkill's own functions copy a constant to the GPU, and so wait."""
        xp = arrays_on(self.placement.device, DTYPE)
        w, xyz = self.part.root_link.pose.q.T.split([1, 3])
        in_base: Tensor = rotations.rotate(xp, torch.cat([w, -xyz]), in_world.T).T
        return in_base

    def contact_force(self, after: Outputs) -> Tensor:
        """``(num_envs, 3)`` N on the hand in base axes, in the substep that had these outputs."""
        if not (self.substeps and self.substeps[-1] is after):
            raise InputError(
                "contact_force is measured when it is first read, and the simulation has moved on "
                "since these diagnostics. Read it before the next step."
            )
        robot = self.part.articulation
        with buffers.in_order_for(robot):
            return self._in_base_axes(
                contacts.force_on(robot, inertias.hand_links(self._bodies[0]))
            )

    def release_drives(self) -> None:
        part = self.part
        if self._released is None:
            columns = part.active_joint_indices
            self._released = torques.ReleasedDrives(part.articulation, part.joints, columns)
        self._released.release(range(self.scene.num_envs))
        self.edits.pop(edits.DRIVES, None)

    def enter_mode(self) -> None:
        self.part.set_drive_property()
        self._substep, self._has_new_action = 0, False
        self.substeps.clear()

    def leave_mode(self) -> None:
        if self._released is not None:
            self._released.restore()
        self._released = None

    # The controller.

    def _spec(self) -> Spec:
        part, settings, device = self.part, self.settings.now, self.placement.device
        idle = Use.HARMLESS_TO_TORQUES
        asked = {k: x for k, x in settings.changed.items() if not SETTINGS[k].uses & idle}
        refuse_others(Use.TORQUE_MODES, "A torque mode", asked)
        scene.check_margin(self._robots, self.arm, settings)
        gravity = scene.per_env(np.zeros((self.scene.num_envs, 3)), device)
        has_weight = self._has_weight or settings[parameters.PAYLOAD.name] is not None
        self._gravity_in_base = gravity.tensor if has_weight else None
        given = {**self._of_robots, parameters.GRAVITY.name: gravity}
        given["control_period"] = 1 / (part.control_freq * part._sim_steps)

        replaced = overridden(part, routes.SCALING_METHODS) + overridden(*routes.SCALING_FUNCTIONS)
        self._reasons_for_methods = list(routes.are_replaced(replaced))
        for name, own in zip(action_range.BOUNDS, routes.BOUNDS) if part._normalize_action else ():
            bound: Any = getattr(part, own, None)
            if is_readable(bound, (self.scene.num_envs, 6), device):
                given[name] = PerEnv(bound)
            elif is_readable(bound, (6,), device):
                given[name] = bound
            else:
                self._reasons_for_methods.append(f"{own} is not a float32 tensor of 6 numbers")
        preset = part.config.preset
        if self._reasons_for_methods and variable_impedance.action_width(preset):
            raise InputError(
                f"The variable impedance mode scales its action itself, but "
                f"{' and '.join(self._reasons_for_methods)}. Change the action in a wrapper."
            )
        is_scaled = bool(part._normalize_action) and not self._reasons_for_methods
        command = Mode(frame_of(part.config), normalized=is_scaled, preset=preset).command(settings)
        use = Use.TORQUE_MODES
        return Spec(self.arm, settings, preset, use, command, given, skeleton=self._skeleton)

    def _adopt(self) -> Watch:
        self._is_unchecked = True
        self._kernels: tuple[Kernel, Kernel] | None = None
        own = ("config.frame", "_normalize_action", *routes.SCALING_METHODS)
        bounds = routes.BOUNDS if self.controller.spec.command.normalized else ()
        return Watch(
            [(self.part, own), (self.settings, ["current"]), routes.SCALING_FUNCTIONS],
            [(self.part, bounds), *((x, ["tensor"]) for x in self.settings.now.per_env().values())],
        )

    def _reasons_not_to_export(self) -> list[str]:
        self.current()
        self.turn_gravity()
        return self._reasons_for_methods

    def _kernels_to_step(self) -> tuple[Kernel, Kernel]:
        """For the goal and for the torques. A GPU's buffers do not exist while an arm is built."""
        controller, robot = self.current(), self.part.articulation
        if self._kernels is None:
            (to_goal, to_torques), values = controller.compiled, controller.values
            joints, active = self.arm.chain.joint_names, [x.name for x in robot.active_joints]
            in_place, columns = self.per_env_tensors(1), tuple(map(active.index, joints))
            substep = torques.TorqueKernel(
                controller.backend, to_torques, values, in_place, columns
            )
            goal = buffers.connect(to_goal, values, robot, joints, 0, self.per_env_tensors(0))
            self._kernels = goal, torques.connect(substep, robot)
        if self._is_unchecked:
            self._is_unchecked = False
            self.turn_gravity()
            self._check_gains()
        return self._kernels

    def configure(self, changes: Mapping[str, Any]) -> None:
        super().configure(changes)
        if self.store.get(GOAL) is not None and changes.keys() & {"stiffness", "damping_ratio"}:
            self._check_gains()

    def _check_gains(self) -> None:
        """In any environment, at the joints' present positions. It waits for a GPU."""
        if not self._has_warned:
            q, state = self.joints(), self.state(self.states)
            with torch.no_grad():
                outputs = self.controller.run(1, state, with_velocities(q, torch.zeros_like(q)))
            self._warn_if_limited(outputs)

    def warn_of_last_substep(self) -> None:
        if self.substeps and not self._has_warned:
            self._warn_if_limited(self.substeps[-1])

    def _warn_if_limited(self, outputs: Outputs) -> None:
        if outputs["gain_limited"].any():
            self._has_warned = True
            message = limited_gains_message(self.controller.control_period, "raise sim_freq")
            warnings.warn(message, stacklevel=1)

    # Its state.

    def _initial(self, states: Sequence[State]) -> dict[str, Tensor]:
        if states:
            self.current()
        return super()._initial(states)

    def state(self, states: Sequence[State]) -> dict[str, Tensor]:
        """All of it starts at once and stays, since a substep may come before any action."""
        if self.store.get(GOAL) is None:
            self._is_gravity_stale = True
            self.store.assigned.update(super().state(self.states))
        return {state.name: self.store.assigned[state.name] for state in states}

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        self._is_gravity_stale = True  # It may have turned the base.
        super().restore(saved)
        if self.store.get(GOAL) is not None:
            self.store.assigned.update(super().state(self.states))

    # The step.

    def set_action(self, action: Any) -> None:
        shape, device = (self.scene.num_envs, self.controller.action_width), self.placement.device
        action = as_rows("The action", action, shape, device)
        if graphs.is_capturing(device):
            has_changed = self.edits or self._is_unchecked or self.watch.sees_change()
            graphs.refuse_unless_ready(not has_changed)
            graphs.fix_addresses(self.part, (), self._kernels)
            self.store.fix_addresses(state.name for state in self.states)
        to_goal, program = self._kernels_to_step()[0], self.controller.programs[0]
        if self._reasons_for_methods:
            scaled = self.part._preprocess_action(action)
            action = as_rows("The scaled action", scaled, shape, device)
        for name, rows in to_goal(action, *self.state(program.states).values()).items():
            self.store.set(name, rows)
        self.turn_gravity()
        if not release.is_gpu_sim(self.scene):
            self.warn_of_last_substep()
        self.substeps.clear()
        self._substep, self._has_new_action = 0, True

    def substep(self) -> None:
        to_torques, state = self._kernels_to_step()[1], self.state(self.controller.states)
        if self._is_gravity_stale:
            self.turn_gravity()
        # For an action, ManiSkill has fetched the joints after its last substep.
        if not self._has_new_action:
            torques.fetch_joints(self.part.articulation)
            if self._substep == 0:  # A control step without an action.
                state[Q_BEFORE] = torch.full_like(state[Q_BEFORE], NOWHERE)
        outputs = to_torques(*state.values())
        for name in ("velocity_bias", Q_BEFORE):
            self.store.set(name, outputs[name])
        self.substeps.append(outputs)
        self._substep, self._has_new_action = (self._substep + 1) % self.part._sim_steps, False


class TorqueController(ArmController):
    """Turns each action into a goal pose, and that into joint torques before every substep.

    Attributes:
        action_space_low, action_space_high: ``(6,)`` metres and radians for actions of -1 and 1.
    """

    config: TorqueControllerConfig
    action_space: spaces.Space[Any]
    _adapter: TorqueArm
    sets_target_qpos = sets_target_qvel = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._append_actions(variable_impedance.action_width(self.config.preset))
        self._adapter = TorqueArm(self)
        chain, links = self._adapter.arm.chain, self.articulation.links_map
        self.ee_link, self.root_link = links[chain.tip], links[chain.base]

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

    def _append_actions(self, count: int) -> None:
        """From -1 to 1. Settings scale them, and ``action_space_low`` and ``_high`` do not."""
        pose, ones = self.single_action_space, np.ones(count, np.float32)
        low, high = np.hstack([pose.low, -ones]), np.hstack([pose.high, ones])
        self.action_space = self.single_action_space = spaces.Box(low, high, dtype=np.float32)
        if self.scene.num_envs > 1:
            self.action_space = batch_space(self.single_action_space, self.scene.num_envs)

    def set_drive_property(self) -> None:
        """Switch the arm's drives off. Leaving the mode switches them on again."""
        self._adapter.release_drives()
        frictions = np.broadcast_to(self.config.friction, len(self.joints))
        for joint, friction in zip(self.joints, frictions):
            joint.set_friction(friction)

    def reset(self) -> None:
        arm = self._adapter
        arm.warn_of_last_substep()
        arm.settings.write_recorded_values(self.config)
        arm.restart(arm.states, arm.mask_to_reset())
        arm.turn_gravity()

    def set_state(self, state: dict[str, Any] | None) -> None:
        self._adapter.restore(state)

    def set_action(self, action: Any) -> None:
        """Set the goal for a ``(num_envs, 6)`` action: a translation, then a rotation vector.

        The variable impedance mode's has 15 numbers: those, six stiffnesses and a force.
        """
        self._adapter.set_action(action)

    def before_simulation_step(self) -> None:
        self._adapter.substep()

    @property
    def diagnostics(self) -> TorqueDiagnostics | None:
        """The last substep's, or None before it. A flag is set if any substep of the last control
        step set it."""
        if not (substeps := self._adapter.substeps):
            return None
        return TorqueDiagnostics.of(substeps, partial(self._adapter.contact_force, substeps[-1]))

    @property
    def _target_pose(self) -> Any:
        return Pose(raw_pose=self._adapter.state(self._adapter.states)[GOAL])

    @property
    def ee_pose(self) -> Any:
        """The tool in the world."""
        self._adapter.current()
        tools = self._adapter.tools()
        return self.ee_link.pose * tools[0] if tools else self.ee_link.pose

    @property
    def ee_pos(self) -> Any:
        return self.ee_pose.p

    @property
    def ee_pose_at_base(self) -> Any:
        return self.root_link.pose.inv() * self.ee_pose


@dataclass
class TorqueControllerConfig(PDEEPoseControllerConfig):
    """Its ``stiffness`` and ``damping`` are the position mode's, and are not used."""

    law: str = "impedance"
    controller_cls = TorqueController

    @property
    def preset(self) -> presets.TorquePreset:
        found = presets.PRESETS[self.law]
        assert isinstance(found, presets.TorquePreset)
        return found
