"""Stock's joint controllers beside the arm, such as a gripper's: their step in one launch, and
the actions under which they hold still or set given targets.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import torch
from mani_skill.agents.controllers import PDJointPosController, PDJointPosMimicController
from torch import Tensor

from ee_control.backends import eager
from ee_control.backends.base import Kernel
from ee_control.backends.chooser import choose
from ee_control.control.gripper import ArmAndGripperProgram, GripperProgram
from ee_control.control.step import StepProgram
from ee_control.maniskill import release
from ee_control.maniskill.arm import routes
from ee_control.maniskill.arm.adapter import ArmAdapter, adapter_of
from ee_control.maniskill.arm.overrides import overridden
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.simulator.buffers import DTYPE, as_rows, connect, is_readable

_METHODS = ("set_action", "set_drive_targets", *routes.SCALING_METHODS)
_ROBOT_METHODS = ("get_qpos", "set_joint_drive_targets")
_MIMIC_TENSORS = ("_multiplier", "_offset")
_LAYOUT = ("joints", "control_joint_indices", "mimic_joint_indices", "mimic_control_joint_indices")


def is_plain(part: Any) -> bool:
    """Whether it is a kind of controller that ``GripperStep`` can stand in for."""
    if type(part) not in (PDJointPosController, PDJointPosMimicController):
        return False
    if part.config.interpolate or part._target_qpos is None:
        return False
    if not hasattr(part, "control_joint_indices"):
        return True
    # Each joint is either driven by the action or mimics one that is.
    named = part.control_joint_indices.tolist() + part.mimic_joint_indices.tolist()
    return sorted(named) == list(range(len(part.joints)))


def changes_to(part: Any, device: torch.device) -> tuple[str, ...]:
    """What a plain controller has that ``GripperStep`` would miss."""
    names = overridden(part, (*_METHODS, "qpos")) + overridden(*routes.SCALING_FUNCTIONS)
    names += overridden(part.articulation, (*_ROBOT_METHODS, "qpos"))
    for name, width in _tensors_of(part).items():
        if not is_readable(getattr(part, name, None), (width,), device):
            names.append(name)
    return routes.are_replaced(names)


def watched(part: Any) -> list[tuple[Any, tuple[str, ...]]]:
    """For a ``Watch``: what the two functions above read, but for the tensors."""
    config = (f"config.{name}" for name in ("use_delta", "use_target", "interpolate"))
    own = (*_METHODS, *_LAYOUT, *config, "_normalize_action", "__class__", "__class__.qpos")
    return [(part, own), (part.articulation, (*_ROBOT_METHODS, "__class__.qpos"))]


def _tensors_of(part: Any) -> dict[str, int]:
    """The widths of those that stock reads at every step, in the order of the program's inputs."""
    bounds = dict.fromkeys(routes.BOUNDS, part.single_action_space.shape[0])
    mimics = len(getattr(part, "mimic_joint_indices", ()))
    return {
        **(bounds if part._normalize_action else {}),
        **(dict.fromkeys(_MIMIC_TENSORS, mimics) if mimics else {}),
    }


class GripperStep:
    def __init__(self, combined: Any, name: str, arm_name: str | None, arm: ArmAdapter) -> None:
        self.part = part = combined.controllers[name]
        self._device = arm.placement.device
        self._shape = (combined.scene.num_envs, len(part.joints))
        self.tensors = (part, tuple(_tensors_of(part)))
        self.per_env = [getattr(part, x).expand(self._shape[0], -1) for x in _tensors_of(part)]
        relative_to: Any = "target" if part.config.use_target else "position"
        self.program = GripperProgram(
            combined.single_action_space.shape[0],
            range(*combined.action_mapping[arm_name]),
            range(*combined.action_mapping[name]),
            *_layout(part),
            relative_to if part.config.use_delta else "zero",
            bool(part._normalize_action),
        )
        self._backend = "fused" if arm.controller.backend == "fused" else "torch"

    def connect(self, compiled: dict[GripperProgram, Any]) -> str | None:
        """Make it ready to call, or say why it must not be. ``compiled`` keeps what is checked."""
        if self.program not in compiled:
            if not self._agrees_with_stock():
                return f"set_action of ManiSkill {release.VERSION} is not as ee_control knows it"
            _, (bind,) = choose(self._backend, [self.program], self._device, DTYPE, on_buffers=True)
            compiled[self.program] = bind
        robot, joints = self.part.articulation, [joint.name for joint in self.part.joints]
        self._kernel = connect(compiled[self.program], {}, robot, joints, len(joints), self.per_env)
        return None

    def _agrees_with_stock(self) -> bool:
        reference = eager.compile_program(self.program, self._device, DTYPE)({})
        rows, rng = self._shape[0], np.random.default_rng(0)
        per_env = [x.detach() for x in self.per_env]
        for size in (-1.5, -0.5, 0.5, 1.5):
            values = size * rng.uniform(0.8, 1.0, (rows, self.program.action_width))
            action = torch.tensor(values, dtype=DTYPE, device=self._device)
            twin, given = copy.copy(self.part), list[Tensor]()
            twin.set_drive_targets = given.append
            twin._target_qpos = self.last_targets().clone()
            ours = reference(twin.qpos, action, twin._target_qpos, *per_env)["q_target"]
            twin.set_action(action[:, list(self.program.own_columns)])
            if len(given) != 1 or not torch.allclose(given[0], ours, atol=1e-6, equal_nan=True):
                return False
        return True

    def last_targets(self) -> Tensor:
        return as_rows("target_qpos", self.part._target_qpos, self._shape, self._device)

    def __call__(self, action: Tensor) -> Tensor:
        """Take the whole robot's action, and return the arm's part."""
        part, outputs = self.part, self._kernel(action, self.last_targets())
        part._target_qpos, part._start_qpos = outputs["q_target"], outputs["q_measured"]
        part._step = 0
        return outputs["arm_action"]


class ArmAndGripperStep:
    """The two in one launch, wherever the arm's kernel sets its own drive targets."""

    def __init__(self, arm: PositionArm, gripper: GripperStep, compiled: dict[Any, Any]) -> None:
        self._arm, self._gripper, self._compiled = arm, gripper, compiled
        self._in_place_of: Kernel | None = None
        self.kernel: Kernel | None = None

    def __call__(self, action: Tensor) -> bool:
        """Take the whole robot's action; or do nothing, and return False."""
        arm, gripper = self._arm, self._gripper
        arm.get_ready()
        if arm.route.name != "kernel" or not arm.drives:
            return False
        if (arm.kernel or arm.connect()) is not self._in_place_of:
            self.kernel, self._in_place_of = self._connect(), arm.kernel
        if self.kernel is None:
            return False
        outputs, part = arm.launch(self.kernel, action, gripper.last_targets()), gripper.part
        part._target_qpos = outputs["gripper_q_target"]
        part._start_qpos, part._step = outputs["gripper_q_measured"], 0
        return True

    def _connect(self) -> Kernel | None:
        arm, gripper, controller = self._arm, self._gripper, self._arm.controller
        # A collision kernel takes long to compile, and so long to run that a launch is nothing.
        if controller.backend != "fused" or controller.spec.collision_model is not None:
            return None
        assert isinstance(controller.programs[0], StepProgram)
        program = ArmAndGripperProgram(controller.programs[0], gripper.program)
        if program not in self._compiled:
            device = arm.placement.device
            self._compiled[program] = choose("fused", [program], device, DTYPE, True)[1][0]
        joints, own = arm.arm.chain.joint_names, [joint.name for joint in gripper.part.joints]
        driven = [*joints[: arm.arm.joints], *own]
        return connect(
            self._compiled[program],
            controller.values,
            arm.part.articulation,
            [*driven, *joints[arm.arm.joints :]],
            len(driven),
            [*arm.per_env_tensors(), *gripper.per_env],
        )


def _layout(part: Any) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """Each joint's column in the controller's own action and the joint that it mimics; and the
    joints that mimic another, in the order of their multipliers."""
    count, width = len(part.joints), part.single_action_space.shape[0]
    if not hasattr(part, "control_joint_indices"):
        # Before b21, a mimic controller gives its one action to all of its joints.
        return tuple(min(joint, width - 1) for joint in range(count)), tuple(range(count)), ()
    mimics = dict(zip(part.mimic_joint_indices.tolist(), part.mimic_control_joint_indices.tolist()))
    drivers = tuple(mimics.get(joint, joint) for joint in range(count))
    controlled = part.control_joint_indices.tolist()
    return tuple(map(controlled.index, drivers)), drivers, tuple(mimics)


def hold_bad_rows(combined: Any, action: Tensor) -> Tensor:
    """``action`` of a ``CombinedController``, with each bad row changed to "stay as you are".

    The arm does that by itself. But a diverged policy emits NaN for the gripper too, and stock's
    joint controllers would pass it on to the physics.
    """
    good = action.isfinite().all(dim=1, keepdim=True)
    # With many environments, looking first would make the host wait for the GPU.
    if len(action) == 1 and action.device.type == "cpu" and good.all():
        return action
    holding = [
        action[:, slice(*combined.action_mapping[name])]
        if _steps_as_stock(part)
        else action_to_hold(part, action)
        for name, part in combined.controllers.items()
    ]
    return torch.where(good, action, torch.cat(holding, dim=1))


def _steps_as_stock(part: Any) -> bool:
    """Such an arm would not hold for a NaN, so it must not get one that it was not sent."""
    if not isinstance(arm := adapter_of(part), PositionArm):
        return False
    arm.current()
    return arm.route.name == "stock"


def action_to_hold(part: Any, like: Tensor) -> Tensor:
    """The ``(num_envs, width)`` action that keeps one controller's targets."""
    shape = (len(like), *part.single_action_space.shape)
    if isinstance(adapter_of(part), PositionArm):
        return like.new_full(shape, math.nan)  # So that the arm holds, and reports the row.
    action = like.new_zeros(shape)
    if isinstance(part, PDJointPosController) and not part.config.use_delta:
        # The last target rather than the position, or a gripper would let go.
        targets = _driven(part, part.qpos if part._target_qpos is None else part._target_qpos)
        action[:, : targets.shape[1]] = targets
    return _normalized(part, action)


def action_to_set(part: Any, targets: Tensor) -> Tensor:
    """The action, within its range, for a joint position controller's ``(..., K)`` targets."""
    if part.config.use_delta:
        targets = targets - (part._target_qpos if part.config.use_target else part.qpos)
    driven = _driven(part, targets)
    # A mode that also takes velocities gets zeros for them.
    rest = part.single_action_space.shape[0] - driven.shape[-1]
    action = _normalized(part, torch.nn.functional.pad(driven, (0, rest)))
    return action.clamp(-1.0, 1.0) if part._normalize_action else action


def _driven(part: Any, per_joint: Tensor) -> Tensor:
    """A mimic controller has fewer actions than joints; before b21, only the first."""
    first = slice(part.single_action_space.shape[0])
    return per_joint[..., getattr(part, "control_joint_indices", first)]


def _normalized(part: Any, action: Tensor) -> Tensor:
    """Zero for a joint whose range is empty."""
    if not getattr(part, "_normalize_action", False):
        return action
    low, high = part.action_space_low, part.action_space_high
    scaled: Tensor = (2 * action - high - low) / (high - low)
    return scaled.nan_to_num(0.0, 0.0, 0.0)
