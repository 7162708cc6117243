"""Follow a path of poses, although the drives cover only a part of each commanded move."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.base import Outputs
from ee_control.errors import InputError
from ee_control.maniskill.arm import routes
from ee_control.maniskill.arm.gripper import action_to_hold, action_to_set
from ee_control.maniskill.conversions import ArmAction, ArmState
from ee_control.maniskill.simulator.drives import drive_gains

# Aiming further past a distant pose would swing the hand wide, as joints move it along arcs.
_MOST_OVERSHOOT_RAD = 0.25
_MOST_MISS_M = 1e-3


def action_to_follow(env: Any, next_pose: Any) -> ArmAction:
    """The action after which the hand is at ``next_pose``. Call it before every step of a path.

    Gains are read at every call, so they may be randomised. At a stiffness of 250, the action range
    of ``pd_ee_delta_pose`` is enough for about 0.2 m/s.

    Args:
        env: An environment, wrapped or not; or, if it has several arms, one arm's controller.
        next_pose: ``(..., 7)`` metres, then wxyz: the hand in the base frame one control step from
            now; with T tips, ``(..., T, 7)``. Leading axes broadcast with ``(num_envs,)``.
            Position modes ignore the turn.

    Returns:
        It is saturated if it had to be clipped, meets a joint limit, or is expected to leave a
        tip more than 1 mm from ``next_pose``.
    """
    arm = ArmState(env)
    goal = arm.checked_pose("next_pose", next_pose)
    arm.check_batch("next_pose", goal.flatten(-2))
    change = joints_toward(arm, goal) - arm.start
    lead = steps_of_lead(arm.adapter.part, change)
    # An arm that cannot stop at once would swing about a pose that it aims past.
    overshoot = (lead - 1) * change * (arm.adapter.substeps is None)
    action, clipped = arm.action_for(arm.start + change + bounded_overshoot(overshoot))

    outputs = arm.step(action)
    expected = arm.hand_at(arm.start + (outputs["q_target"] - arm.start) / lead)
    arrives = (arm.distances(expected, goal)[..., 0] <= _MOST_MISS_M).all(dim=-1)
    return ArmAction(action, clipped | outputs["at_limit"] | ~arrives)


def joints_toward(arm: ArmState, goal: Tensor) -> Tensor:
    """The ``(..., N)`` joints for ``(..., T, 7)`` poses, or as far as one action goes that way."""
    return step_toward(arm, goal)["q_target"]


def step_toward(arm: ArmState, goal: Tensor) -> Outputs:
    """All outputs of that step."""
    from_hand = copy.copy(arm)
    from_hand.forget_target()
    return from_hand.step(from_hand.aimed_at(goal).action, unscaled=True)


class JointTracker:
    """``action_to_follow`` for a joint position controller, which may have more joints than the
    ``arm``. Those keep their targets.

    Attributes:
        most_per_step: ``(num_envs, N)``: the travel that the action's range allows.
    """

    def __init__(self, part: Any, arm: ArmState) -> None:
        names = [joint.name for joint in part.joints]
        self._part, self.columns = part, [names.index(x) for x in arm.adapter.arm.joint_names]
        self._lead = steps_of_lead(part, arm.start)[:, self.columns]
        space = getattr(part, "_original_single_action_space", part.single_action_space)
        self._low, self._high = (
            arm.start.new_tensor(x[self.columns]) for x in (space.low, space.high)
        )
        self.most_per_step = torch.full_like(self._lead, math.inf)
        if part.config.use_delta:
            most = torch.minimum(-self._low, self._high).expand_as(self._lead)
            self.most_per_step = most if part.config.use_target else most / self._lead

    def action(self, joints: Tensor) -> Tensor:
        """For the ``(num_envs, N)`` joints of one control step from now."""
        part, columns, targets = self._part, self.columns, self._part.qpos.clone()
        change = joints - targets[:, columns]
        # All slow down alike, or the hand would leave its path.
        change = change / (change.abs() / self.most_per_step).amax(1, keepdim=True).clamp(min=1.0)
        targets[:, columns] += change + bounded_overshoot((self._lead - 1) * change)
        action = action_to_hold(part, targets)
        own = action_to_set(part, targets)[:, columns]
        action[:, columns] = own if part._normalize_action else own.clamp(self._low, self._high)
        return action


def bounded_overshoot(overshoot: Tensor) -> Tensor:
    """``(..., N)`` radians by which to aim past some joints."""
    excess = overshoot.abs().amax(dim=-1, keepdim=True) / _MOST_OVERSHOOT_RAD
    return overshoot / excess.clamp(min=1.0)


def most_travel_per_step(arm: ArmState) -> Tensor:
    """``(num_envs, T, 2)``: the metres and radians that the hand can follow in any direction."""
    controller = arm.adapter.part
    most: Tensor = arm.start.new_full((len(arm.start), arm.tips, 2), math.inf)
    if not (arm.command.normalized and arm.command.relative):
        return most
    low, high = (arm._per_tip(getattr(controller, name))[..., :3] for name in routes.BOUNDS)
    most[..., 0] = torch.minimum(-low, high).amin(dim=-1)
    if arm.command.width > 3:
        most[..., 1] = arm._rotation_scale().abs().amin(dim=-1, keepdim=True)
    if not arm.command.from_last_goal:  # Each action must then hold the whole lead.
        most = most / steps_of_lead(controller, most).amax(dim=-1)[:, None, None]
    # A range that forbids some direction says nothing about the speed in the others.
    return most.masked_fill(most <= 0, math.inf)


def steps_of_lead(controller: Any, like: Tensor) -> Tensor:
    """``(num_envs, N)``: how many steps' travel a steadily moving joint's target must be ahead.

    Its spring then balances its damper: stiffness times the mean distance to the target is damping
    times velocity. What inertia adds is small, and the next step's feedback takes it up.
    """
    config, substeps = controller.config, controller._sim_steps
    stiffness, damping = drive_gains(controller.articulation, [x.name for x in controller.joints])
    if not (stiffness > 0).all():
        env, joint = np.argwhere(~(stiffness > 0))[0]
        raise InputError(
            f"Following needs a positive stiffness, but {controller.joints[joint].name!r} has "
            f"{stiffness[env, joint]} in environment {env}."
        )
    # The joint is half-way on average, and so, substep by substep, is an interpolated target.
    lead = damping / stiffness * controller._control_freq + 0.5
    if config.interpolate:
        lead = lead * 2 * substeps / (substeps + 1)
    return like.new_tensor(np.maximum(lead, 1.0))
