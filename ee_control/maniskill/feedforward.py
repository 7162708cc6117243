"""Take a hand along a policy's poses, although drives and springs leave it behind their goals.

The goals are chosen for a model of the arm that nothing touches, and not from the measured hand,
which would multiply the stiffness. A free hand moves as that model does. One in contact presses
as its gains say, and a lag that the model lacks cannot make it swing.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ee_control.action_format import move_to
from ee_control.control.term import GOAL
from ee_control.maniskill import poses
from ee_control.maniskill.arm.adapter import ArmAdapter
from ee_control.maniskill.arm.torque import TorqueArm
from ee_control.maniskill.conversions import NEXT_TO_NOTHING, ArmAction, ArmState
from ee_control.maniskill.demos.following import DriveResponse, times
from ee_control.maniskill.demos.tracking import bounded_overshoot, joints_toward, steps_of_lead
from ee_control.maniskill.simulator import edits
from ee_control.maniskill.simulator.mass_matrix import MassMatrix
from ee_control.stateful import with_velocities

# Metres or radians, and the same a second: well above float32's rounding, below the torque limits.
_NUDGE, _GOAL_NUDGE, _SPEED_NUDGE = 0.02, 0.005, 0.01
_AHEAD_S, _SHARES_OF_LEAD = 0.05, 17
# PhysX's drives act as if the links were somewhat heavier. So their model is drawn toward the real
# joints, but by no more than these radians in a step, which adds little to a contact.
_MOST_CORRECTION = 1e-3
_DAMPING = 1e-8  # For singular poses, free axes, and arms with fewer than six joints.


class Feedforward:
    """For one arm. Poses are ``(num_envs, T, 7)`` in the base frame."""

    def __init__(self, arm: ArmAdapter) -> None:
        self.arm, self._edits = arm, edits.follow(arm.part.articulation)
        self._model: tuple[Tensor, Tensor] | None = None
        self._read_robot()

    @staticmethod
    def of(arm: ArmAdapter) -> Feedforward:
        return _OfSprings(arm) if isinstance(arm, TorqueArm) else _OfDrives(arm)

    def action_to_aim(self, goal: Tensor) -> ArmAction:
        """The action that has these poses as its goal, and leaves the lag as it is."""
        raise NotImplementedError

    def action_to_arrive(self, next_pose: Tensor, restarts: Tensor) -> ArmAction:
        """The action after which a free hand is at these poses.

        In the ``(num_envs,)`` rows of ``restarts``, the model first becomes the measured arm.
        """
        if self._edits:
            self._read_robot()
            self._edits.clear()
        return self._advance(next_pose, restarts)

    def _read_robot(self) -> None:
        raise NotImplementedError

    def _advance(self, next_pose: Tensor, restarts: Tensor) -> ArmAction:
        raise NotImplementedError

    def _modelled(self, restarts: Tensor, *measured: Tensor) -> list[Tensor]:
        """The model's position and velocity."""
        pairs = zip(measured, self._model or measured)
        return [torch.where(restarts[:, None], *pair) for pair in pairs]


class _OfDrives(Feedforward):
    """The model is the joints, and their velocities times the control period."""

    def _read_robot(self) -> None:
        steps_of_lead(self.arm.part, self.arm.part.qpos)  # Raises for a drive without stiffness.
        self._response = DriveResponse(self.arm.part)

    def action_to_aim(self, goal: Tensor) -> ArmAction:
        return ArmState(self.arm.part).aimed_at(goal)

    def _advance(self, next_pose: Tensor, restarts: Tensor) -> ArmAction:
        part, arm = self.arm.part, ArmState(self.arm.part)
        measured = arm.start, part.qvel / part._control_freq
        q, travel = self._modelled(restarts, *measured)
        q = q + math.tau * ((arm.start - q) / math.tau).round()  # The simulator may wrap a joint.
        q, travel = (
            x + (real - x).clamp(-_MOST_CORRECTION, _MOST_CORRECTION)
            for x, real in zip((q, travel), measured)
        )
        per_lead, per_travel = self._response.with_velocity()
        carried, per_move = times(per_travel, travel), torch.linalg.inv(per_lead[:, : arm.free])
        wanted = joints_toward(arm, next_pose)
        lead = times(per_move, wanted - q - carried[:, : arm.free])
        action, clipped = arm.action_for(wanted + bounded_overshoot(q + lead - wanted))

        targets = arm.step(action)["q_target"]
        move, travel = (times(per_lead, targets - q) + carried).chunk(2, dim=1)
        self._model = q + move, travel
        return ArmAction(action, clipped | arm.misses_pose(q + move, next_pose))


class _OfSprings(Feedforward):
    """The model is the hand's pose, and its velocity as a twist in the base's axes."""

    def _read_robot(self) -> None:
        self._mass_matrix = MassMatrix(self.arm.part.articulation, self.arm.arm.joint_names)

    def action_to_aim(self, goal: Tensor) -> ArmAction:
        hand = self.arm.part.ee_pose_at_base.raw_pose
        return self._within_range(hand.double(), goal[:, 0].double())[0]

    def _advance(self, next_pose: Tensor, restarts: Tensor) -> ArmAction:
        hand, velocity, per_offset, per_velocity, drift = self._linearised()
        pose, velocity = self._modelled(restarts, hand, velocity)

        # The move and the velocity, as linear in the goal's offset, the first velocity, and 1.
        eye = torch.eye(13, dtype=hand.dtype, device=hand.device).expand(len(hand), -1, -1)
        move, rate, dt = 0 * eye[:, :6], eye[:, 6:12], self.arm.controller.control_period
        for _ in range(self.arm.part._sim_steps):  # Semi-implicit Euler, as in the simulator.
            pull = per_offset @ (eye[:, :6] - move) + per_velocity @ rate
            rate = rate + dt * (pull + drift[..., None] * eye[:, 12:])
            move = move + dt * rate
        rest = torch.nn.functional.pad(velocity, (0, 1), value=1.0)
        # Solved for the lead, so that the goal is the pose itself along an axis without stiffness.
        direct = poses.twist(pose, next_pose[:, 0].double())
        missing = direct - times(move, torch.cat([direct, rest], dim=-1))
        lead = times(_inverse(move[..., :6]), missing)
        # Out of range, the lead gives way first. With only a part of the move and all of its lead,
        # the hand would swing about a distant pose for ever.
        shares = torch.linspace(1, 0, _SHARES_OF_LEAD, dtype=hand.dtype, device=hand.device)
        goals = poses.moved(pose, direct + shares[:, None, None] * lead)
        (actions, is_beyond), goals = self._within_range(hand, goals)
        chosen = (
            is_beyond[:-1].int().cumprod(dim=0).sum(dim=0),
            torch.arange(len(hand), device=hand.device),
        )
        action, goal = ArmAction(actions[chosen], is_beyond[0]), goals[chosen]

        given = torch.cat([poses.twist(pose, goal), rest], dim=-1)
        self._model = poses.moved(pose, times(move, given)), times(rate, given)
        return action

    def _linearised(self) -> tuple[Tensor, ...]:
        """The hand's pose and velocity; and its acceleration for each unit of its goal's offset,
        for each of its velocity, and from the curve along which the joints carry it.

        They come from the arm's own torques, so they hold for any law, gains and limits on those.
        """
        arm, count = self.arm, self.arm.arm.joints
        controller, q = arm.current(), arm.joints()
        qd = arm.part.articulation.get_qvel().index_select(1, arm.columns)
        each_joint = torch.eye(q.shape[1], device=q.device)[:count, None]
        changes = torch.cat([_NUDGE * each_joint.expand(-1, *q.shape), _AHEAD_S * qd[None]])
        (kept,) = (x for x in controller.states if x.name == GOAL)
        around = torch.cat([q[None], q + changes, q - changes])
        hand, *sides = (
            controller.initial_state(around, [kept])[GOAL].double().split([1, count + 1, count + 1])
        )
        ahead, behind = (poses.twist(hand, side) for side in sides)
        jacobian = (ahead - behind)[:-1].permute(1, 2, 0) / (2 * _NUDGE)
        drift = (ahead + behind)[-1] / _AHEAD_S**2

        nudges = torch.eye(1 + 6 + q.shape[1], device=q.device)[: 7 + count, None, 1:]
        goals = poses.moved(hand, _GOAL_NUDGE * nudges[..., :6].double()).to(q.dtype)
        state = {**controller.reset(q), GOAL: goals}
        motion = with_velocities(q, _SPEED_NUDGE * nudges[..., 6:])
        torques = controller.run(1, state, motion)["torque"].double()
        per_torque = jacobian @ torch.linalg.inv(self._mass_matrix.now())
        response = per_torque @ (torques[1:] - torques[0]).permute(1, 2, 0)
        per_velocity = response[..., 6:] @ _inverse(jacobian) / _SPEED_NUDGE
        velocity = times(jacobian, qd[:, :count].double())
        return hand[0], velocity, response[..., :6] / _GOAL_NUDGE, per_velocity, drift

    def _within_range(self, hand: Tensor, goal: Tensor) -> tuple[ArmAction, Tensor]:
        """The action for a ``(..., num_envs, 7)`` goal, and the goal that it really gives."""
        part = self.arm.part
        move = move_to(self.arm.current().spec.command, goal, hand)
        move = move.masked_fill(move == 0, NEXT_TO_NOTHING)  # A zero would keep the last goal.
        if not part._normalize_action:
            return ArmAction(move.float(), ~move.isfinite().all(dim=-1)), goal
        low, high = part.action_space_low.double(), part.action_space_high.double()
        # It is shortened as a whole, since the force and the moment balance each other's effects.
        bound = torch.where(move < 0, low, high)
        shares = (move / bound).masked_fill(bound == 0, 0.0)
        excess = shares.amax(dim=-1, keepdim=True).clamp(min=1.0)
        action = ((2 * move / excess - (high + low)) / (high - low)).nan_to_num(0.0, 0.0, 0.0)
        within = poses.moved(hand, poses.twist(hand, goal) / excess)
        return ArmAction(action.clamp(-1.0, 1.0).float(), excess[..., 0] > 1), within


def _inverse(matrix: Tensor) -> Tensor:
    """The damped right inverse of ``(..., 6, M)``."""
    eye = torch.eye(6, dtype=matrix.dtype, device=matrix.device)
    inverse: Tensor = matrix.mT @ torch.linalg.inv_ex(matrix @ matrix.mT + _DAMPING * eye)[0]
    return inverse
