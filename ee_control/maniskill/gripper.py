"""Step one of stock's joint position controllers, such as a gripper's, in one launch."""

from __future__ import annotations

from typing import Any

import torch
from mani_skill.agents.controllers import PDJointPosController, PDJointPosMimicController
from torch import Tensor

from ee_control.backends.chooser import choose
from ee_control.law.gripper import GripperProgram
from ee_control.law.program import Parameters
from ee_control.maniskill.joints import DTYPE, as_rows, connect


def is_plain(part: Any) -> bool:
    """Whether ``GripperStep`` does all that this controller's own ``set_action`` would."""
    return (
        type(part) in (PDJointPosController, PDJointPosMimicController)
        and not part.config.interpolate
        and part._target_qpos is not None
        and "set_action" not in vars(part)
        and "set_drive_targets" not in vars(part)
    )


def has_simple_mimics(part: Any) -> bool:
    """Whether each joint is either driven by the action or mimics one that is."""
    if not hasattr(part, "control_joint_indices"):
        return True
    named = part.control_joint_indices.tolist() + part.mimic_joint_indices.tolist()
    return sorted(named) == list(range(len(part.joints)))


class GripperStep:
    def __init__(self, combined: Any, name: str, arm_name: str) -> None:
        self._part, arm = combined.controllers[name], combined.controllers[arm_name]
        self._device = arm._placement.device
        self._shape = (combined.scene.num_envs, len(self._part.joints))
        config, start = self._part.config, combined.action_mapping[name][0]
        columns, drivers, parameters = _describe(self._part)
        program = GripperProgram(
            combined.single_action_space.shape[0],
            tuple(range(*combined.action_mapping[arm_name])),
            tuple(start + column for column in columns),
            drivers,
            ("target" if config.use_target else "position") if config.use_delta else "zero",
            bool(self._part._normalize_action),
        )
        backend = "fused" if arm.backend == "fused" else "torch"
        (compiled,) = choose(backend, [program], self._device, DTYPE, on_buffers=True)[1]
        joints = [joint.name for joint in self._part.joints]
        self._kernel = connect(compiled, parameters, combined.articulation, joints, len(joints))

    def __call__(self, action: Tensor) -> Tensor:
        """Take the whole robot's action, and return the arm's part."""
        part = self._part
        last_targets = as_rows("target_qpos", part._target_qpos, self._shape, self._device)
        outputs = self._kernel(action, last_targets)
        part._step, part._target_qpos, part._start_qpos = 0, outputs[0], outputs[1]
        return outputs[2]


def _describe(part: Any) -> tuple[list[int], tuple[int, ...], Parameters]:
    """Each joint's column in the controller's own action, the joint it mimics, and its scaling."""
    count, width = len(part.joints), part.single_action_space.shape[0]
    drivers, multiplier, offset = list(range(count)), [1.0] * count, [0.0] * count
    # Before b21, a mimic controller gives its one action to all of its joints.
    columns = [min(joint, width - 1) for joint in drivers]
    if hasattr(part, "control_joint_indices"):
        fields = ("mimic_joint_indices", "mimic_control_joint_indices", "_multiplier", "_offset")
        for joint, *mimics in zip(*(getattr(part, field).tolist() for field in fields)):
            drivers[joint], multiplier[joint], offset[joint] = mimics
        controlled = part.control_joint_indices.tolist()
        columns = [controlled.index(driver) for driver in drivers]
    low, high = -torch.ones(width), torch.ones(width)
    if part._normalize_action:
        low, high = part.action_space_low, part.action_space_high
    scaling = {
        "action_scale": tuple((0.5 * (high - low))[columns].tolist()),
        "action_offset": tuple((0.5 * (high + low))[columns].tolist()),
        "multiplier": tuple(multiplier),
        "offset": tuple(offset),
    }
    return columns, tuple(drivers), scaling
