"""Make one controller's joints, or its hand, follow a recorded path, more slowly where it must.

In one step the joints move by A lead + B velocity, which ``drive_response`` gives. To cover a
fraction f of a recorded step, the targets therefore lead by

    f (recorded lead) + A⁻¹ (error + B (f (recorded velocity) - velocity))

At full speed and on the path that is the recorded lead, and so it also presses as hard as it did.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ee_control.maniskill import poses
from ee_control.maniskill.arm.gripper import action_to_set
from ee_control.maniskill.conversions import ArmState
from ee_control.maniskill.demos.tracking import steps_of_lead
from ee_control.maniskill.simulator.drives import drive_gains
from ee_control.maniskill.simulator.mass_matrix import MassMatrix

_LEAST_INERTIA = 1e-4  # In kg·m² or kg, so that a joint without any has a response too.


class DriveResponse:
    """The linear model ``M q̈ = K (target - q) - D q̇``, with all other joints standing still."""

    def __init__(self, part: Any) -> None:
        robot, names = part.articulation, [joint.name for joint in part.joints]
        self._part, self._mass_matrix = part, MassMatrix(robot, names)
        self._gains = torch.tensor(drive_gains(robot, names), device=part.qpos.device)

    def now(self) -> tuple[Tensor, Tensor]:
        """``(num_envs, N, N)`` twice: the move for each unit by which the targets lead, and for
        each unit of velocity times the control period."""
        per_lead, per_travel = (x[:, : len(self._part.joints)] for x in self.with_velocity())
        return per_lead, per_travel

    def with_velocity(self) -> tuple[Tensor, Tensor]:
        """The same with N more rows: the velocity afterwards, times the control period."""
        part, count = self._part, len(self._part.joints)
        mass = self._mass_matrix.now()
        eye = torch.eye(count, dtype=mass.dtype, device=mass.device).expand_as(mass)
        mass = mass + _LEAST_INERTIA * eye
        spring, damper = (torch.linalg.inv(mass) * x[:, None] for x in self._gains)
        # Of the offset from the target, and the velocity.
        rates = torch.cat([torch.cat([0 * eye, eye], 2), torch.cat([-spring, -damper], 2)], 1)
        substeps = part._sim_steps if part.config.interpolate else 1
        over_substep = torch.linalg.matrix_exp(rates / (part._control_freq * substeps))
        # An interpolated target rises by an equal share in each substep.
        powers = [torch.linalg.matrix_power(over_substep, k + 1) for k in range(substeps)]
        moved = torch.stack(powers)
        moved[:, :, count:] /= part._control_freq
        per_lead = torch.cat([eye, 0 * eye], 1) - moved.mean(dim=0)[..., :count]
        return per_lead.float(), (moved[-1, ..., count:] * part._control_freq).float()


# In metres and radians. A larger error is more likely a contact, which pressing would not mend.
_MOST_HAND_ERROR, _MOST_JOINT_ERROR = (0.02,) * 3 + (0.1,) * 3, 0.1
_PRESSING = 0.05  # A joint that covers less than this share of its lead is held by something.
_NUDGE = 0.02  # For central differences in float32.
_DAMPING = 1e-5  # For singular poses, and arms with fewer than six joints.


class RecordedStep(NamedTuple):
    """Each is ``(num_envs, dof)``, for all of the robot's joints."""

    q: Tensor
    q_next: Tensor
    travel: Tensor
    """The velocity at ``q``, times the control period."""
    lead: Tensor
    """From ``q`` to the drives' targets."""

    def of(self, part: Any) -> RecordedStep:
        return RecordedStep(*(x[:, part.active_joint_indices.long()] for x in self))

    def q_at(self, done: Tensor) -> Tensor:
        return torch.lerp(self.q, self.q_next, done[:, None])


class Follower:
    """For a controller with position targets.

    Its ``action`` takes the ``(num_envs,)`` fraction of the step that is ``done``, and the
    ``(..., num_envs)`` fraction to cover now. It gives the action, and whether that is enough.
    """

    def __init__(self, part: Any, recorded_steps_of_lead: Tensor) -> None:
        """The last is ``(num_envs, dof)``, as ``steps_of_lead`` gives it for the recorded mode."""
        self._part, self._response = part, DriveResponse(part)
        recorded = recorded_steps_of_lead[:, part.active_joint_indices.long()]
        self._lead_scale = steps_of_lead(part, recorded) / recorded

    def action(self, step: RecordedStep, done: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        part, step, f = self._part, step.of(self._part), share[..., None]
        error = (step.q_at(done) - part.qpos).clamp(-_MOST_JOINT_ERROR, _MOST_JOINT_ERROR)
        slip = f * step.travel - part.qvel / part._control_freq
        per_lead, per_travel = self._response.now()
        feedback = times(torch.linalg.inv(per_lead), error + times(per_travel, slip))
        lead = f * self._lead_scale * step.lead + feedback
        # Such as a gripper's. Going slower would loosen its grip, and would not help its range.
        moves = torch.maximum((step.q_next - step.q).abs(), step.travel.abs())
        is_pressing = moves < _PRESSING * step.lead.abs()
        action = action_to_set(part, part.qpos + torch.where(is_pressing, step.lead, lead))
        if not (part._normalize_action and part.config.use_delta):
            return action, torch.ones_like(share, dtype=torch.bool)
        moving = action_to_set(part, part.qpos + lead.masked_fill(is_pressing, 0.0))
        return action, (moving.abs() < 1).all(dim=-1) | (action.abs() < 1).all(dim=-1)


class HandFollower(Follower):
    """For an end-effector controller. A redundant arm's elbow may take another way."""

    def action(self, step: RecordedStep, done: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        part, step, f = self._part, step.of(self._part), share[..., None]
        arm, q = ArmState(part), step.q_at(done)
        per_lead, per_travel = self._response.now()
        (hand, jacobian), (wanted, recorded) = (_linearised(arm, x) for x in (arm.start, q))
        error, most = poses.twist(hand, wanted), hand.new_tensor(_MOST_HAND_ERROR)
        carried = times(jacobian @ per_travel, part.qvel / part._control_freq)
        miss = error.clamp(-most, most).flatten(1) - carried
        lead = f * self._lead_scale * step.lead
        # The solver's change of the joints is Jᵀ y for some y. A position mode asks for no turn.
        eye = torch.eye(jacobian.shape[1], device=q.device)
        is_asked = torch.arange(len(eye), device=q.device) % 6 < arm.command.width
        gram = jacobian @ jacobian.mT + _DAMPING * eye
        moves = jacobian @ per_lead @ jacobian.mT + _DAMPING * eye
        per_goal = moves @ torch.linalg.inv(gram) * is_asked * is_asked[:, None]
        # The recorded lead also moved the elbow, whose inertia pushed the hand.
        miss = miss + times(recorded @ per_lead - per_goal @ recorded, lead)
        miss = miss + f * times(recorded @ per_travel, step.travel)
        feedback = times(torch.linalg.inv(per_goal + ~is_asked * eye), miss * is_asked)
        # From the recorded pose, which is off by the error already.
        shift = feedback.unflatten(-1, (-1, 6)) - error
        goal = poses.moved(arm.hand_at(q + lead), shift)
        action, is_clipped = arm.action_for_hand(goal)
        if "max_joint_velocity" in arm.values:
            outputs = arm.step(action)
            is_slowed = arm.misses_pose(outputs["q_target"], goal) & outputs["converged"]
            is_clipped = is_clipped | is_slowed
        return action, ~is_clipped


def _linearised(arm: ArmState, q: Tensor) -> tuple[Tensor, Tensor]:
    """The ``(num_envs, T, 7)`` poses, and their ``(num_envs, 6 T, N)`` Jacobian."""
    nudges = _NUDGE * torch.eye(q.shape[1], device=q.device)[:, None]
    found = arm.hand_at(torch.cat([q[None], q - nudges, q + nudges]))
    return found[0], poses.twist(*found[1:].chunk(2)).flatten(2).permute(1, 2, 0) / (2 * _NUDGE)


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix * vector[..., None, :]).sum(dim=-1)
