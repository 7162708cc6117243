"""What the position and the torque arms share: one ``ActionController``, and its state.

``ArmController`` is the controller that ManiSkill sees. It hands all to its ``ArmAdapter``, which
is what the rest of ee_control works with.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from mani_skill.agents.controllers.base_controller import BaseController
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.action_controller import ActionController
from ee_control.backends.runtime import outside_transforms
from ee_control.backends.torch_arrays import arrays_on
from ee_control.control.problem import Arm
from ee_control.control.term import GOAL, Spec, State
from ee_control.control.terms.geometry import ToolOffset
from ee_control.errors import InputError
from ee_control.maniskill.arm import graphs
from ee_control.maniskill.arm.overrides import Watch, overridden
from ee_control.maniskill.arm.settings import ArmSettings, check_per_env
from ee_control.maniskill.arm.state import WITHOUT_UNRECORDED, StateStore, is_flagged, resetting
from ee_control.maniskill.simulator import edits
from ee_control.maniskill.simulator.buffers import (
    DTYPE,
    as_rows,
)
from ee_control.program.per_env import PerEnv
from ee_control.stateful import Known
from ee_control.tensors import Placement, per_env_arguments

_ON_ROBOT = "_ee_control_arms"


class ArmAdapter:
    """Runs an ``ActionController`` on a simulated robot, and builds another after each change.

    Attributes:
        part: ManiSkill's controller, which is one part of the robot's.
        arm, columns: The chain, and where its joints are among the robot's active ones.
        edits: What has been set in the robot and not yet followed.
        restored_in_reset: The environments whose state the reset under way must leave alone.
    """

    controller: ActionController
    arm: Arm
    columns: Tensor

    def __init__(self, part: Any) -> None:
        self.part, self.scene, self.placement = part, part.scene, Placement(part.device, DTYPE)
        self.settings, self.store = ArmSettings.of(part), StateStore()
        # A task builds its scene after the controller, and may change the robot then or later.
        self.edits = edits.follow(part.articulation)
        self.restored_in_reset: Tensor | None = None
        self.watch, self._tools = Watch([]), Tools(None, None, 0, self.placement.device)
        self.watch.expire()
        self._known: Known = {}
        vars(part.articulation).setdefault(_ON_ROBOT, weakref.WeakSet()).add(self)

    # The controller.

    def current(self) -> ActionController:
        """For the robot, the config and the settings as they are now."""
        if self.edits:
            self._follow_edits()
        if self.watch.sees_change():
            self.prepare()
        return self.controller

    def prepare(self) -> None:
        self.watch.expire()  # So that the next step does not run on what an error leaves here.
        graphs.warn_if_outdated(self.part)
        check_per_env(self.settings.now, self.scene.num_envs, self.placement.device)
        before = self.controller.states if hasattr(self, "controller") else ()
        self.controller = self.controller_for(self._spec())
        kept = {(x.name, x.width) for x in self.controller.states}
        self.store.set(GOAL, self.store.get(GOAL))  # As a tensor, which any backend can read.
        for state in (x for x in before if x.name != GOAL):
            is_kept = (state.name, state.width) in kept
            self.store.set(state.name, self.store.get(state.name) if is_kept else None)
        self.watch = self._adopt()

    def controller_for(self, spec: Spec) -> ActionController:
        return ActionController._of(spec, self.settings.backend, self.placement, self._known)

    def _follow_edits(self) -> None:
        raise NotImplementedError

    def _spec(self) -> Spec:
        raise NotImplementedError

    def _adopt(self) -> Watch:
        """Take up the new controller, and watch all that it was built from."""
        raise NotImplementedError

    def _use_arm(self, arm: Arm) -> None:
        active = [joint.name for joint in self.part.articulation.active_joints]
        columns = [active.index(name) for name in arm.chain.joint_names]
        with outside_transforms():
            self.arm, self.columns = arm, torch.tensor(columns, device=self.placement.device)

    def joints(self) -> Tensor:
        """``(num_envs, K)``: the controlled joints, then the locked ones."""
        qpos: Tensor = self.part.articulation.get_qpos()
        return qpos.index_select(1, self.columns)

    def per_env_tensors(self, index: int = 0) -> tuple[Tensor, ...]:
        """What one of the controller's kernels reads in place, each ``(num_envs, ...)``."""
        found = per_env_arguments(self.controller.all_programs[index], self.controller.values)
        return tuple(x.detach().expand(self.scene.num_envs, *a.shape) for a, x in found)

    def configure(self, changes: Mapping[str, Any]) -> None:
        self.settings.change(changes, self)

    def export(self) -> ActionController:
        methods = ("set_action", "before_simulation_step")
        replaced = (f"{name} is replaced" for name in overridden(self.part, methods))
        if reasons := dict.fromkeys([*self._reasons_not_to_export(), *replaced]):
            raise InputError(
                f"This arm cannot be exported, because {' and '.join(reasons)}. An "
                "ActionController runs neither a simulator nor code of yours."
            )
        spec = self.controller.spec
        # What all environments' robots have alike fits a batch of any size.
        alike = {
            name: value.tensor[0]
            for name, value in spec.given.items()
            if isinstance(value, PerEnv) and bool((value.tensor == value.tensor[0]).all())
        }
        for_any_batch = replace(spec, given={**spec.given, **alike})
        return self.controller_for(for_any_batch) if alike else self.controller

    def _reasons_not_to_export(self) -> list[str]:
        """It also brings the controller up to date."""
        raise NotImplementedError

    def tools(self) -> list[Any]:
        """Each tool's pose in its tip's frame, as it is now; none without ``tool_offset``."""
        setting = self.settings.now[ToolOffset.param.name]
        if setting is not self._tools.setting:
            self._tools = Tools(setting, self.arm, self.scene.num_envs, self.placement.device)
        return self._tools.in_tips()

    def retool(self, old_tools: list[Any]) -> None:
        """The same pose of the arm, or the goal would pull the new tool to the old one."""
        if (goals := self.store.rows(GOAL)) is not None:
            each = [Pose(rows) for rows in goals.reshape(len(goals), -1, 7).unbind(1)]
            each = [pose * tool.inv() for pose, tool in zip(each, old_tools)] or each
            each = [pose * tool for pose, tool in zip(each, self.tools())] or each
            self.store.set(GOAL, torch.cat([pose.raw_pose for pose in each], dim=1))

    # Its state.

    @property
    def states(self) -> Sequence[State]:
        return self.controller.states

    def _initial(self, states: Sequence[State]) -> dict[str, Tensor]:
        with torch.no_grad():
            return self.controller.initial_state(self.joints(), states) if states else {}

    def state(self, states: Sequence[State]) -> dict[str, Tensor]:
        """One that is not there yet is as after a reset now."""
        found = {x.name: self.store.rows(x.name) for x in states}
        missing = self._initial([x for x in states if found[x.name] is None])
        return {name: missing[name] if rows is None else rows for name, rows in found.items()}

    def restart(self, states: Sequence[State], mask: Tensor) -> None:
        """Reset these where the ``(num_envs,)`` mask is set."""
        for name, fresh in self._initial(states).items():
            kept = self.store.rows(name)
            self.store.set(name, fresh if kept is None else torch.where(mask[:, None], fresh, kept))

    def mask_to_reset(self) -> Tensor:
        with resetting(self.scene, ()):
            mask: Tensor = self.scene._reset_mask
        return mask if self.restored_in_reset is None else mask & ~self.restored_in_reset

    def forget(self) -> None:
        """All that is not observed restarts, wherever the arm is when it is next needed."""
        states = [x for x in self.states if not x.is_observed]
        fresh = self._initial(states) if self.store.fixed else {}  # A replay would not ask.
        for state in states:
            self.store.set(state.name, fresh.get(state.name))

    def saved_state(self) -> dict[str, Any]:
        """What an environment's ``get_state_dict`` holds."""
        is_whole = not is_flagged(self.scene, WITHOUT_UNRECORDED)
        own = [x for x in self.states if x.saved_as and (x.is_recorded or is_whole)]
        rows = self.state([x for x in own if not x.is_observed])
        return {
            **self.part.get_state(),
            **{x.saved_as: rows[x.name] for x in own if x.name in rows},
        }

    def completed(self, saved: Mapping[str, Any], mask: Tensor) -> Mapping[str, Any]:
        """A flat state or a recording of the masked environments, with what those leave out."""
        lost = [x for x in self.states if x.saved_as and not x.is_recorded]
        if not saved or not (lost := [x for x in lost if x.saved_as not in saved]):
            return saved
        fresh = self._initial(lost)
        return {**saved, **{str(x.saved_as): fresh[x.name][mask] for x in lost}}

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        named = [(x.saved_as, x) for x in self.states if x.saved_as]
        if not (saved and all(name in saved for name, _ in named)):
            self.forget()  # It is from another mode, whose goal would yank the arm.
            return
        device, rows = self.placement.device, {}
        for name, state in named:
            given = torch.as_tensor(saved[name], dtype=DTYPE, device=device).detach().clone()
            rows[state.name] = as_rows(name, given, (self.scene.num_envs, state.width), device)
        for name, value in rows.items():
            self.store.set(name, value)
        self._restart_kept([x for x in self.states if not x.saved_as])

    def _restart_kept(self, states: Sequence[State]) -> None:
        """In the environments that ManiSkill's setters write to now."""
        if kept := [x for x in states if self.store.get(x.name) is not None]:
            self.restart(kept, self.scene._reset_mask)


def noticing_placement(_: Any, qpos: property) -> property:
    """Replaces ``Articulation.qpos``, which ``set_qpos`` and ``set_state`` assign to."""

    def place(robot: Any, positions: Any) -> None:
        qpos.__set__(robot, positions)
        for arm in vars(robot).get(_ON_ROBOT, ()):
            if hasattr(arm, "controller"):
                arm._restart_kept([x for x in arm.controller.states if x.resets_when_placed])

    return qpos.setter(place)


class ArmController(BaseController):
    """What users can ask of an arm in any of the eight modes."""

    _adapter: ArmAdapter

    @property
    def backend(self) -> str:
        """The name of the backend that was chosen."""
        return self._adapter.controller.backend

    def configure(self, **settings: Any) -> None:
        """Change these settings of this arm from its next step on, and keep the others.

        They last through resets, reconfiguration and changes of the control mode. A ``PerEnv``
        takes a float32 ``(num_envs, ...)`` tensor on the simulation's device. If anything is
        wrong, nothing changes. See docs/settings.md for the meanings, frames and units.
        """
        self._adapter.configure(settings)

    def export(self) -> ActionController:
        """The ``ActionController`` that this arm runs, to use or to save without the simulator.

        It shares any ``PerEnv`` with the arm, and does not follow later calls of ``configure``.
        Raises for what only a simulator can run, such as an actor or an overridden method.
        """
        return self._adapter.export()


class Tools:
    """The setting ``tool_offset`` as ManiSkill poses."""

    def __init__(self, setting: Any, arm: Arm | None, num_envs: int, device: torch.device) -> None:
        self.setting, self._xp, self._constant = setting, arrays_on(device, DTYPE), []
        if setting is not None and arm is not None:
            self._input, value = ToolOffset.param.fitted(arm, setting)
            if not isinstance(value, PerEnv):
                tools = self._xp.constant(np.array(value)).movedim(-1, 1)
                self._constant = [Pose(tool.expand(num_envs, 7)) for tool in tools]

    def in_tips(self) -> list[Any]:
        """A row whose offset is bad has its tool at the tip, as in the kernel."""
        if not isinstance(self.setting, PerEnv):
            return self._constant
        given = {ToolOffset.param.name: self.setting.tensor.detach().movedim(0, -1)}
        tools = self._input.checked(self._xp, given)[0].movedim(-1, 1)
        turns = torch.nn.functional.normalize(tools[..., 3:], dim=-1)
        return [Pose(tool) for tool in torch.cat([tools[..., :3], turns], dim=-1)]


_Kind = TypeVar("_Kind", bound=ArmAdapter)


def adapter_of(part: Any) -> ArmAdapter | None:
    return part._adapter if isinstance(part, ArmController) else None


def parts_of(controller: Any) -> dict[str | None, Any]:
    """A robot's subcontrollers by name, which is None for one that is not in a group."""
    return getattr(controller, "controllers", {None: controller})


def arms_of(controller: Any, kind: type[_Kind]) -> dict[str | None, _Kind]:
    each = ((name, adapter_of(part)) for name, part in parts_of(controller).items())
    return {name: arm for name, arm in each if isinstance(arm, kind)}


def beside_our_arms(env: Any) -> Iterator[tuple[str | None, str | None, Any]]:
    """Each part of the robots that have an arm of ours, after its robot's name and its own.

    The name of a task's only robot is None.
    """
    agent = getattr(getattr(env, "unwrapped", None), "agent", None)
    if agent is None:
        return
    for robot, each in getattr(agent, "agents_dict", {None: agent}).items():
        if arms_of(each.controller, ArmAdapter):
            yield from ((robot, *named) for named in parts_of(each.controller).items())


def named_arms_in(env: Any) -> Iterator[tuple[str | None, str | None, ArmAdapter]]:
    for robot, name, part in beside_our_arms(env):
        if arm := adapter_of(part):
            yield robot, name, arm


def arms_in(env: Any, kind: type[_Kind]) -> list[_Kind]:
    return [arm for *_, arm in named_arms_in(env) if isinstance(arm, kind)]
