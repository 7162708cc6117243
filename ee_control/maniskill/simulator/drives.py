"""The joints' drives: their targets, their gains, and joints that turn without end."""

from __future__ import annotations

import copy
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable

import numpy as np
import torch
from mani_skill.agents.controllers import PDEEPosControllerConfig
from torch import Tensor

from ee_control.maniskill import release
from ee_control.maniskill.arm import overrides
from ee_control.maniskill.patches.patch import argument
from ee_control.maniskill.simulator import buffers
from ee_control.robot.tree import Floats

_UNMASKED = "_ee_control_unmasked"


@contextmanager
def writing_targets(robot: Any) -> Iterator[None]:
    """For a block that sets targets of all of a robot's environments.

    Stock selects a buffer's rows with a boolean mask. That makes the host wait for the GPU, which
    is also all that orders stock's writes with PhysX.
    """
    if _UNMASKED in vars(robot) or not release.is_gpu_sim(robot.scene):
        yield
        return
    vars(robot)[_UNMASKED] = True
    try:
        with buffers.in_order_for(robot):
            yield
    finally:
        del vars(robot)[_UNMASKED]


def apply_targets(scene: Any) -> None:
    """Hand the position targets to PhysX now. ManiSkill does that only once per control step."""
    scene.px.gpu_apply_articulation_target_position()


def _set(buffer: str, stock: Any, robot: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock's controllers pass the targets, the joints and those joints' indices."""
    if _UNMASKED in vars(robot) and len(args) == 3 and not kwargs and overrides.is_stock(stock):
        targets, _, columns = args
        if isinstance(targets, Tensor) and isinstance(columns, Tensor):
            memory = getattr(robot.scene.px, buffer).torch()
            memory[robot._data_index.long()[:, None], columns.long()] = targets.to(memory)
            return None
    return stock(robot, *args, **kwargs)


# Patches of ``Articulation``. They change nothing outside ``writing``.
set_positions = partial(_set, "cuda_articulation_target_qpos")
set_velocities = partial(_set, "cuda_articulation_target_qvel")


def drive_gains(robot: Any, joint_names: Sequence[str]) -> Floats:
    """``(2, num_envs, N)``: the stiffness, then the damping."""
    joints = [robot.joints_map[name]._objs for name in joint_names]
    stiffness = [[own.stiffness for own in copies] for copies in joints]
    damping = [[own.damping for own in copies] for copies in joints]
    return np.array([stiffness, damping], dtype=np.float64).transpose(0, 2, 1)


class DriveLags:
    """Damping over stiffness: the seconds by which a steadily moving joint trails its target."""

    def __init__(self, robot: Any, joint_names: Sequence[str]) -> None:
        self._joints = [robot.joints_map[name]._objs for name in joint_names]
        self._seconds = np.zeros((len(robot._objs), len(joint_names)))
        self.unread = set(range(len(robot._objs)))
        """The environments whose gains have been set since they were read."""

    def seconds(self) -> Floats:
        """``(num_envs, N)``"""
        for env in self.unread:
            drives = (copies[env] for copies in self._joints)
            self._seconds[env] = [x.damping / x.stiffness if x.stiffness else 0.0 for x in drives]
        self.unread.clear()
        return self._seconds


# Let a controlled joint turn without end.
#
# PhysX moves the position of a continuous joint by 4π when it passes ±2π, in the middle of a
# control step, and leaves its drive target where it is. The drive then spins the joint at full
# force. No target that is set once per step can prevent that, since none beyond ±2π is ever
# reached.
#
# So the joints of an end-effector mode are built as PhysX's other revolute type, which counts on.
# The type is fixed once the robot is in a scene. A joint that still wraps, as when the robot was
# built in a joint mode, has its target moved along with it before each substep.


_LOADING = "_ee_control_loading"
"""A scene's attribute for the agent that is being built in it, and its control mode."""
_JUMP = 4 * math.pi


def init_agent(stock: Any, agent: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``BaseAgent.__init__``, to tell ``build`` whose robot it builds."""
    memory = getattr(argument(args, kwargs, 0, "scene"), "__dict__", {})
    memory[_LOADING] = agent, argument(args, kwargs, 2, "control_mode")
    try:
        return stock(agent, *args, **kwargs)
    finally:
        memory.pop(_LOADING, None)


def build(ours: type, stock: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches ``ArticulationBuilder.build``. ``ours`` is the class of our controllers."""
    if loading := getattr(builder.scene, _LOADING, None):
        records = (link.joint_record for link in builder.link_builders)
        if wrapping := {x.name: x for x in records if _wraps(x.joint_type, x.limits)}:
            controlled = _controlled_joints(ours, loading[0], loading[1], wrapping)
            for record in (x for name, x in wrapping.items() if name in controlled):
                if record.joint_type == "continuous":
                    record.limits = (-math.inf, math.inf)
                record.joint_type = "revolute_unwrapped"
    return stock(builder, *args, **kwargs)


def _wraps(joint_type: str, limits: Any) -> bool:
    if joint_type != "revolute":
        return joint_type == "continuous"
    return bool((torch.as_tensor(limits, device="cpu").abs() >= math.tau).any())


def _controlled_joints(
    ours: type, agent: Any, mode: str | None, candidates: Container[str]
) -> Container[str]:
    """Those that the mode gives to ``ours``. Wheels and such must go on wrapping, as their
    positions are observed."""
    try:
        configs = copy.copy(agent)._controller_configs
        parts = configs[next(iter(configs)) if mode is None else mode]
    except Exception:  # The agent derives its modes from the robot, which does not exist yet.
        return candidates if "_ee_" in str(mode) else ()
    return {
        name
        for part in (parts.values() if isinstance(parts, dict) else [parts])
        if isinstance(part, PDEEPosControllerConfig) and issubclass(part.controller_cls, ours)
        for name in part.joint_names
    }


def target_shifter(robot: Any, joints: Sequence[Any]) -> Callable[[], None] | None:
    """A function that moves the drive targets of ``joints`` by as much as PhysX has moved their
    positions, and hands them to PhysX. None if they do not wrap."""
    own = [joint._objs[0] for joint in joints]
    active = robot._objs[0].active_joints
    columns = [active.index(joint) for joint in own if _wraps(joint.type, joint.limits)]
    if not columns:
        return None
    if release.is_gpu_sim(robot.scene):
        indices = torch.tensor(columns, device=robot.device)
        return lambda: _shift_in_buffers(robot, indices)

    def shift() -> None:
        qpos = robot._objs[0].qpos
        for column in columns:
            target = float(active[column].drive_target[0])
            if math.isfinite(lead := target - qpos[column]) and (jumps := round(lead / _JUMP)):
                active[column].set_drive_target(target - _JUMP * jumps)

    return shift


def _shift_in_buffers(robot: Any, columns: Tensor) -> None:
    px = robot.scene.px
    px.gpu_fetch_articulation_qpos()  # ManiSkill does so only after the last substep.
    with buffers.in_order_for(robot):
        places = robot._data_index.long()[:, None], columns
        targets = px.cuda_articulation_target_qpos.torch()
        lead = targets[places] - px.cuda_articulation_qpos.torch()[places]
        targets[places] -= _JUMP * (lead / _JUMP).round().nan_to_num(0.0, 0.0, 0.0)
    apply_targets(robot.scene)
