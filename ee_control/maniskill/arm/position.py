"""An arm in a position mode: each action becomes drive targets, in one launch where it can."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.action_controller import ActionController
from ee_control.backends.base import Kernel, Outputs
from ee_control.backends.fused.launch import as_next_input
from ee_control.backends.runtime import outside_transforms
from ee_control.control import presets
from ee_control.control.actions import Command
from ee_control.control.drive_model import DRIVE_INERTIAS, DRIVE_LAGS
from ee_control.control.parameters import Use
from ee_control.control.problem import Arm
from ee_control.control.substep import SUBSTEP_PERIOD
from ee_control.control.term import GOAL, Spec, State
from ee_control.control.terms import action_range
from ee_control.control.terms.collisions import (
    LAGGING_DRIVES,
    OTHER_JOINTS,
    STATIC,
    in_scene,
    model_for,
)
from ee_control.control.terms.geometry import MimicTargets
from ee_control.control.terms.virtual_target import BlockedTarget
from ee_control.errors import InputError, RobotError, unknown_choice
from ee_control.maniskill import release
from ee_control.maniskill.arm import graphs, rotation_field, routes, scene
from ee_control.maniskill.arm.adapter import ArmAdapter
from ee_control.maniskill.arm.config import LiveFields, as_field_value, takes_quaternion
from ee_control.maniskill.arm.overrides import Watch
from ee_control.maniskill.arm.substeps import Substeps
from ee_control.maniskill.arm.surroundings import Described, Surroundings
from ee_control.maniskill.simulator import buffers, drives, edits
from ee_control.maniskill.simulator.articulation import Robots, controlled_robots
from ee_control.maniskill.simulator.buffers import (
    as_rows,
)
from ee_control.maniskill.simulator.mass_matrix import MassMatrix
from ee_control.program.arrays import as_tuples
from ee_control.program.per_env import PerEnv


class PositionArm(ArmAdapter):
    """The adapter behind ``EEPosController``.

    Attributes:
        command: What the mode's action means. Off the kernel's route, the controller takes a goal.
        stock_solver: ManiSkill's ``Kinematics``, once someone has asked for it or assigned it.
        stepped_with: The parameters of the last step.
        solver_watch: Shows whether that has been edited, if it was built here.
    """

    fields: LiveFields
    command: Command
    route: routes.Route

    def __init__(self, part: Any) -> None:
        super().__init__(part)
        self.config_as_built, self.is_gpu_sim = (
            copy.copy(part.config),
            release.is_gpu_sim(self.scene),
        )
        self.takes_quaternion = takes_quaternion(part.config)
        self.stock_solver: Any = None
        self.solver_watch: Watch | None = None
        self._has_stepped = False
        self.stepped_with: Any = {}
        self._use_robots(self._read_robots())
        robot, chain = part.articulation, self.arm.chain
        self.tip_links = [robot.links_map[name] for name in chain.tips]
        self.base_link = robot.links_map[chain.base]
        self.shift_wrapped_targets = drives.target_shifter(robot, part.joints)
        self._drive_lags = drives.DriveLags(robot, self.arm.joint_names)
        links = [self.base_link, *self.tip_links]
        self.surroundings = Surroundings(robot, links, self.placement.device)
        self._router = routes.Router(self)

    # The robot.

    def _what_to_read(self) -> tuple[bool, frozenset[str] | None]:
        """Whether the mimic joints, which stock's solvers and the presets that copy them ignore;
        and, if the joints of the fingers and other limbs, those that are locked instead."""
        now = self.settings.now
        locked = frozenset(now["locked_joints"] or ()) if now.avoids_collisions else None
        return not now.preset.is_stock, locked

    def _read_robots(self) -> Robots:
        robot, (wants_mimics, locked) = self.part.articulation, self._what_to_read()
        tips = self.settings.now["tips"]
        robots = controlled_robots(robot, self.config_as_built, tips, wants_mimics)
        if locked is None:
            return robots
        self._described = Described(robot, robots)
        self._own_joints = len(robots.chains[0].joint_names)
        return self._described.with_other_joints(robots, locked)

    def _use_robots(self, robots: Robots) -> None:
        self._what_was_read: Any = None  # After an error, they are read again.
        arm, self.of_robots = self._arm_of(robots)
        self._use_arm(arm)
        self._robots, self._what_was_read = robots, self._what_to_read()

    def _arm_of(self, robots: Robots) -> tuple[Arm, dict[str, Any]]:
        """With what a ``Spec`` is given about it."""
        arm = Arm(self.settings.now.chain_for(robots.chains[0]), len(self.part.joints))
        given = scene.differences_between(robots, arm, self.placement.device)
        return arm, {**given, **MimicTargets.given_for(arm, robots.mimics)}

    def with_other_joints(self) -> tuple[Arm, dict[str, Any], Described, Tensor]:
        """The arm as collision avoidance reads it, whether or not that is on: also what a ``Spec``
        is given, the robot's shapes, and the ``(num_envs, K)`` joints."""
        robot, now = self.part.articulation, self.settings.now
        robots = controlled_robots(robot, self.config_as_built, now["tips"])
        described = Described(robot, robots)
        arm, given = self._arm_of(described.with_other_joints(robots, now["locked_joints"] or ()))
        active = [joint.name for joint in robot.active_joints]
        q = robot.get_qpos()[:, [active.index(name) for name in arm.chain.joint_names]]
        return arm, given, described, q

    def _see_finished_scene(self) -> None:
        """Before the first step. The task may have changed the robot, and built its actors."""
        if not self._has_stepped:
            robots, self._has_stepped = self._read_robots(), True
            if robots != self._robots or self.reads_actors:
                self.watch.expire()
                self._use_robots(robots)
                self.prepare()

    def _follow_edits(self) -> None:
        """The robot's joints or drives were set. Masses do not matter here."""
        if edits.JOINTS in self.edits:
            self._what_was_read = None
            self.watch.expire()
        if edits.DRIVES in self.edits:
            self._drive_lags.unread |= self.edits[edits.DRIVES]
            name = BlockedTarget.param.name
            in_use = self.controller.spec[name]
            if in_use is not None and in_use != self._for_blocked_target()[name]:
                self.watch.expire()
        self.edits.clear()

    def _for_blocked_target(self) -> dict[str, Any]:
        def largest(*sides: Any) -> float:
            return max(
                math.inf if x is None else float(torch.as_tensor(x).abs().max()) for x in sides
            )

        config = self.config_as_built
        radians = largest(rotation_field.value_in(config)) if hasattr(config, "rot_lower") else None
        lag_steps = float(self._drive_lags.seconds().max()) * self.part.control_freq
        return BlockedTarget.given_for(
            largest(config.pos_lower, config.pos_upper), radians, lag_steps
        )

    # The controller.

    def current(self) -> ActionController:
        controller = super().current()
        self.surroundings.refresh()
        return controller

    def _spec(self) -> Spec:
        part, settings = self.part, self.settings.now
        settings.chain_for(self.arm.chain)
        if self._what_was_read != self._what_to_read():
            self._use_robots(self._read_robots())
        scene.check_margin(self._robots, self.arm, settings)
        self.fields = live = LiveFields.of(part, self.takes_quaternion, self.placement.device)
        self.command = command = live.mode.command(settings)
        self.route = self._router.choose()
        live.check_solver(part.config)

        preset, given = self._preset(), dict(self.of_robots)
        given["control_period"] = settings["control_period"] or 1 / part.control_freq
        given[SUBSTEP_PERIOD.name] = 1 / (part.control_freq * part._sim_steps)
        given["solver_type"] = live.solver_type
        if preset.reads_alpha and live.scales_steps:
            given["alpha"] = live.alpha
        if command.from_last_goal:
            given.update(self._for_blocked_target())
        if self.route.name != "kernel":  # The action is what ``routes.as_command`` gives.
            given["keeps_orientation"] = command.rotation == "keep_orientation"
            command = Command(command.reference, rotation="quaternion_wxyz")
        elif command.normalized:
            given.update(zip(action_range.BOUNDS, (getattr(part, x) for x in routes.BOUNDS)))
            given[action_range.ROTATION_SCALE.name] = live.rotation_scale

        self.reads_actors, model = bool(in_scene(settings["obstacles"])), None
        if settings.avoids_collisions:
            self.reads_actors |= self.surroundings.has_held
            model, given["drives"] = (
                model_for(self.arm.chain, settings, self._described),
                tuple(LAGGING_DRIVES),
            )
        if self.reads_actors and (self.scene.actors or self._has_stepped):
            given["scene"] = self.surroundings.read(settings)
        elif self.reads_actors:  # A task builds its actors after the controller.
            given["allowed_collisions"] = None

        terms = self.controller.programs[0].terms.each if hasattr(self, "controller") else ()
        running = {term.param.name: term for term in terms if hasattr(term, "param")}
        changed = {name: running.get(name) for name in self.settings.current.own_names}
        use = Use.POSITION_MODES
        return Spec(self.arm, settings, preset, use, command, given, model, live=changed)

    def _preset(self) -> presets.IkPreset:
        preset, mode = self.settings.now.preset, self.fields.mode
        if preset is not presets.MANISKILL_GPU or not release.is_before("3.0.0b22"):
            return preset
        if mode.use_target or not mode.use_delta:
            return presets.EARLY_GPU_ITERATING
        return preset if mode.rotates else presets.EARLY_GPU_POSITION

    def _adopt(self) -> Watch:
        width = self.controller.action_width
        if self.route.name != "kernel":
            width = self.part.single_action_space.shape[0]
        self._action_shape = (self.scene.num_envs, width)
        self._state_names = [state.name for state in self.controller.states]
        program = self.controller.substep
        self.substeps = None if program is None else Substeps(self, program)
        # The kernel sets the drive targets, unless something is to happen on their way there.
        self.drives = not (self.part.config.interpolate or self.route.calls_setter or self.substeps)
        self.kernel: Kernel | None = None
        self._unscaled: ActionController | None = None
        return self._router.watch()

    def unscaled(self) -> ActionController:
        """The controller with an ``alpha`` of 1, on the same kernel."""
        spec = self.controller.spec
        if (alpha := spec["alpha"]) is None:
            return self.controller
        if self._unscaled is None:
            with outside_transforms():
                ones = PerEnv(torch.ones_like(alpha.tensor)) if isinstance(alpha, PerEnv) else 1.0
            self._unscaled = self.controller_for(replace(spec, given={**spec.given, "alpha": ones}))
        return self._unscaled

    def _reasons_not_to_export(self) -> list[str]:
        self.current()
        self._see_finished_scene()
        self._describe_drives()
        self._note_other_joints()
        reasons = list(self.route.reasons)
        for x in in_scene(self.settings.now["obstacles"]):
            static = f"obstacles={STATIC!r} stands for the scene's actors"
            reasons.append(
                static if isinstance(x, str) else f"the obstacle {x.actor!r} is an actor"
            )
        if self.reads_actors and self.surroundings.has_held:
            reasons.append("an actor has been attached (describe it by tool_shapes instead)")
        return reasons

    def attach(self, actor: Any, env_idx: Any, tip: str | None) -> None:
        tips = self.arm.chain.tips
        if tip is not None and tip not in tips:
            raise InputError(unknown_choice("tip", tip, tips))
        had_held, mask = self.surroundings.has_held, self.mask_of(env_idx)
        self.surroundings.attach(actor, 0 if tip is None else tips.index(tip), mask)
        if not had_held:  # From now on the scene is watched.
            self.watch.expire()

    def mask_of(self, env_idx: Any) -> Tensor:
        """``(num_envs,)``, from None for all, or from indices or a mask."""
        count, device = self.scene.num_envs, self.placement.device
        mask = torch.zeros(count, dtype=torch.bool, device="cpu")
        try:
            own = env_idx.tolist() if hasattr(env_idx, "tolist") else env_idx
            mask[slice(None) if own is None else own] = True
        except (IndexError, TypeError, RuntimeError, ValueError):
            raise InputError(
                f"env_idx must be None, indices below {count}, or a mask of that length; "
                f"not {env_idx!r}."
            ) from None
        return mask.to(device)

    def _note_other_joints(self) -> None:
        """As a mean over the environments, for a real arm that does not measure its fingers."""
        spec = self.controller.spec
        if spec.collision_model is not None:
            others = as_tuples(self.joints()[:, self._own_joints :].mean(0).tolist())
            self.controller = self.controller_for(
                replace(spec, given={**spec.given, OTHER_JOINTS: others})
            )

    def _describe_drives(self) -> None:
        """As a mean over the environments. Only a real arm needs that, so only an export pays."""
        spec, lags_s = self.controller.spec, as_tuples(self._drive_lags.seconds().mean(0))
        if spec[DRIVE_LAGS] == lags_s:
            return
        robot, names = self.part.articulation, self.arm.joint_names
        given, stiffness = {**spec.given, DRIVE_LAGS: lags_s}, drives.drive_gains(robot, names)[0]
        if stiffness.all() and not self._robots.mimics:  # Or the lags alone must do.
            with contextlib.suppress(RobotError):
                masses = np.array(MassMatrix(robot, names).now().tolist())
                given[DRIVE_INERTIAS] = as_tuples((masses / stiffness[..., None]).mean(0))
        self.controller = self.controller_for(replace(spec, given=given))

    def changed_stock_values(self) -> dict[str, Any]:
        """For a recording's note: ``alpha``, and the rotation's scale if it is not as built."""
        self.current()
        scale, found = self.fields.rotation_scale, {}
        if self.fields.scales_steps:
            found["alpha"] = self.fields.alpha
        if isinstance(scale, tuple):
            as_built = rotation_field.value_in(self.config_as_built)
            scale = (
                None if scale == as_field_value(as_built, 1, 3, self.placement.device) else scale
            )
        return found if scale is None else {**found, rotation_field.in_use(): scale}

    # Its state.

    @property
    def states(self) -> Sequence[State]:
        if bool(self.part.config.use_target) != self.command.from_last_goal:
            self.current()
        return self.controller.states

    def _initial(self, states: Sequence[State]) -> dict[str, Tensor]:
        if not any(x.is_pose for x in states) or not self._must_measure_hand():
            return super()._initial(states)
        hand = self.part.ee_pose_at_base.raw_pose.flatten(1)
        return {**super()._initial([x for x in states if not x.is_pose]), GOAL: hand}

    def _must_measure_hand(self) -> bool:
        """Whether the controller's own kinematics may be out of date, or are overridden."""
        if self.is_gpu_sim and release.is_before("3.0.0b10"):
            return False  # These reset the controller before the link poses follow the joints.
        return edits.JOINTS in self.edits or bool(self._router.reasons_for_stock())

    def goal(self) -> Tensor:
        """``(num_envs, 7 T)``: the last step's, or else the hand's pose."""
        return self.state([State(GOAL, 7 * self.arm.tips, "tool_pose")])[GOAL]

    def state_inputs(self) -> list[Tensor]:
        """What the program takes after the action."""
        rows, device = self.scene.num_envs, self.placement.device
        return [
            as_rows(x.saved_as or x.name, self.state([x])[x.name], (rows, x.width), device)
            for x in self.controller.states
        ]

    # The step.

    def get_ready(self) -> None:
        """For a step, or for its capture in a CUDA graph."""
        if self.edits:
            self._follow_edits()
        if graphs.is_capturing(self.placement.device):
            graphs.refuse_unless_ready(self.kernel is not None and not self.watch.sees_change())
            graphs.fix_addresses(self.part, (), self.kernel)
            self.store.fix_addresses(["q_target", *self._state_names])
        elif self.watch.sees_change():
            self.prepare()

    def set_action(self, action: Any) -> None:
        part = self.part
        self.get_ready()
        action = as_rows("The action", action, self._action_shape, self.placement.device)
        if self.route.name == "kernel":
            self._solve(action)
            return
        with drives.writing_targets(part.articulation):
            if self.route.name == "stock":
                part._set_action_as_stock(action.detach())
                return
            start = self.goal() if part.config.use_target else part.ee_pose_at_base.raw_pose
            goal = routes.goal_of(part, action.detach(), start)
            self._solve(routes.as_command(self.command, goal, start))

    def launch(self, kernel: Kernel, action: Tensor, *others: Tensor) -> Outputs:
        """The arm's own kernel, or one that takes ``others`` after the arm's state."""
        store = self.store
        if self.reads_actors:
            self.surroundings.refresh()
        if store.outputs is not None and not store.assigned:
            state = [as_next_input(store.outputs, name) for name in self._state_names]
        else:
            state = self.state_inputs()
        outputs = kernel(action, *state, *others)
        store.advance(outputs)
        self.stepped_with = self.controller.values
        self.part._step = 0
        return outputs

    def _solve(self, action: Tensor) -> None:
        part = self.part
        self.launch(self.kernel or self.connect(), action)
        if self.drives or self.substeps:
            return
        if part.config.interpolate:
            part._step_size = (part._target_qpos - part._start_qpos) / part._sim_steps
        else:
            part.set_drive_targets(part._target_qpos)

    def connect(self) -> Kernel:
        self._see_finished_scene()
        controller, driven = self.controller, self.arm.joints if self.drives else 0
        self.kernel = buffers.connect(
            controller.compiled[0],
            controller.values,
            self.part.articulation,
            self.arm.chain.joint_names,
            driven,
            self.per_env_tensors(),
        )
        return self.kernel
