"""A simulated robot as an ``ActionFormat`` sees it: the poses of its hands, and their openings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mani_skill.agents.controllers import PDJointPosController
from torch import Tensor

from ee_control.action_format import ActionFormat
from ee_control.errors import InputError
from ee_control.maniskill import poses
from ee_control.maniskill.arm.adapter import ArmAdapter, arms_in, parts_of
from ee_control.maniskill.arm.gripper import action_to_hold, action_to_set


class PolicyRobot:
    """Poses are ``(num_envs, T, 7)`` in the format's frame, and openings ``(num_envs, G)``.

    It is cheap, and must be made anew after a reset, which may replace the controllers.

    Attributes:
        width: Of an action: each of the T tips' part, then a number for each of the G grippers.
    """

    def __init__(
        self, task: Any, format: ActionFormat, gripper_joint_range: Sequence[float] | None = None
    ) -> None:
        arms, agent = arms_in(task, ArmAdapter), task.agent
        if len(arms) != 1 or hasattr(agent, "agents_dict"):
            raise InputError(
                "An action format needs one robot with one arm that uses ee_control, but the mode "
                f"{task.control_mode!r} has {len(arms)}. Choose a pd_ee_* or torque mode, and make "
                "the environment with the plugin on."
            )
        self.arm, self._format = arms[0], format
        self.tips, self._parts = self.arm.arm.tips, parts_of(agent.controller)
        own_width = self.arm.part.single_action_space.shape[0] // self.tips
        if own_width > 7 or own_width == 3 < format.width:
            lacks = "takes more than a pose" if own_width > 7 else "cannot turn the hand"
            raise InputError(
                f"The mode {task.control_mode!r} {lacks}. For this format, use 'pd_ee_delta_pose'."
            )
        self._grippers = {
            name: _Gripper(name, part, agent.uid, gripper_joint_range)
            for name, part in self._parts.items()
            if "gripper" in str(name) and part.single_action_space.shape[0]
        }
        self.width = self.tips * format.width + len(self._grippers)

    def hands(self) -> Tensor:
        part = self.arm.part
        pose = part.ee_pose if self._format.needs_base_pose else part.ee_pose_at_base
        hands: Tensor = pose.raw_pose.reshape(-1, self.tips, 7).clone()
        return hands

    def goals(self) -> Tensor:
        """Of the arm's last step."""
        in_base: Tensor = self.arm.part._target_pose.raw_pose.reshape(-1, self.tips, 7).clone()
        if not self._format.needs_base_pose:
            return in_base
        base = self.arm.part.root_link.pose
        return poses.in_frame(base.inv().raw_pose[:, None], in_base)

    def in_base(self, pose: Tensor) -> Tensor:
        if not self._format.needs_base_pose:
            return pose
        return poses.in_frame(self.arm.part.root_link.pose.raw_pose[:, None], pose)

    def openings(self, commanded: bool = False) -> Tensor:
        """From 0 when closed to 1: as measured, or as the drives' targets have them."""
        each = [gripper.opening(commanded) for gripper in self._grippers.values()]
        return torch.stack(each, dim=1) if each else self.arm.part.qpos[:, :0]

    def action(self, of_arm: Tensor, openings: Tensor) -> Tensor:
        """The environment's own. All other joints keep their targets."""
        wanted = dict(zip(self._grippers, openings.unbind(1)))
        pieces = [
            of_arm
            if part is self.arm.part
            else self._grippers[name].action(wanted[name])
            if name in wanted
            else action_to_hold(part, of_arm)
            for name, part in self._parts.items()
        ]
        return torch.cat(pieces, dim=1)


class _Gripper:
    """Its joints go from one end of their range to the other together."""

    def __init__(
        self, name: str | None, part: Any, robot: str, joint_range: Sequence[float] | None
    ) -> None:
        if not isinstance(part, PDJointPosController):
            raise InputError(f"The {name!r} must take positions, but is a {type(part).__name__}.")
        self._part = part
        key = None if joint_range is None else tuple(joint_range)
        known = vars(part).setdefault("_ee_control_ends", {})  # Reading limits waits for a GPU.
        if key not in known:
            ends = _usual_ends(part, robot) if key is None else np.array(key)[:, None]
            if not all(0 < abs(travel) < math.inf for travel in ends[1] - ends[0]):
                raise InputError(f"The {name!r} has no range: give gripper_joint_range.")
            known[key] = torch.tensor(ends.tolist(), device=part.device)
        self._closed, self._open = known[key]

    def opening(self, commanded: bool) -> Tensor:
        part = self._part
        joints = part._target_qpos if commanded and part._target_qpos is not None else part.qpos
        driven = getattr(part, "control_joint_indices", slice(None))
        shares: Tensor = ((joints - self._closed) / (self._open - self._closed))[:, driven]
        return shares.mean(dim=1).clamp(0.0, 1.0)

    def action(self, opening: Tensor) -> Tensor:
        targets = self._closed + opening[:, None] * (self._open - self._closed)
        return action_to_set(self._part, targets.expand(-1, len(self._part.joints)))


def _usual_ends(part: Any, robot: str) -> Any:
    """``(2, K)``, closed and then open. A config's range may pass the limits, so as to squeeze."""
    limits = part.articulation.get_qlimits()[0, part.active_joint_indices.long()]
    ends = np.array(limits.T.tolist())
    for end, given in zip(ends, (part.config.lower, part.config.upper)):
        if given is not None and not part.config.use_delta:
            end[:] = given
    return ends[::-1] if "robotiq" in robot else ends  # Its knuckles turn inward from zero.
