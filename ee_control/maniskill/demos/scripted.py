"""Scripted policies for the Panda. Each plays one episode in all of its environments at once.

They read the objects' true poses. Poses are in the world frame, and tensors have a row for each
environment: a position is ``(num_envs, 3)`` metres, and a yaw ``(num_envs,)`` radians.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.maniskill.demos.moving import move_to_pose

OPEN, CLOSED = 1.0, -1.0
_GRIPPER_STEPS, _SETTLING_STEPS = 6, 3
_HOVER_M = 0.06
_TRANSIT: dict[str, Any] = {
    "max_linear_speed": 0.5,
    "max_angular_speed": 2.0,
    "tolerance": (0.005, 0.05),
}
_FINGERS_REACH_M = 0.11  # From a cube's centre to that of another which open fingers could touch.
_PEG_GRIP_M = 0.062  # Behind its middle, which ends at the box's face, so that the hand is clear.
_BEFORE_HOLE_M = 0.015


def pick_cube(env: Any) -> None:
    task = env.unwrapped
    _grasp(env, task.cube.pose.p, _nearest(task, _yaw(task.cube.pose), math.pi / 2))
    _carry(env, task.cube, Pose.create_from_pq(task.goal_site.pose.p, task.cube.pose.q), **_TRANSIT)
    move_to_pose(env, _hand(task), min_steps=_SETTLING_STEPS)  # Success needs the arm at rest.


def stack_cube(env: Any) -> None:
    task = env.unwrapped
    top, bottom = task.cubeA, task.cubeB
    _grasp(env, top.pose.p, _yaw_clear_of(task, top.pose, bottom.pose))
    _carry(env, top, _raised(top.pose, _HOVER_M), **_TRANSIT)
    stacked = _raised(Pose.create_from_pq(bottom.pose.p, top.pose.q), 2 * task.cube_half_size[2])
    _carry(env, top, _raised(stacked, 0.02), **_TRANSIT)
    _carry(env, top, stacked)
    move_to_pose(env, _hand(task), gripper=OPEN, min_steps=_GRIPPER_STEPS)
    move_to_pose(env, _raised(_hand(task), _HOVER_M), **_TRANSIT)


def insert_peg(env: Any) -> None:
    task = env.unwrapped
    peg, half_length = task.peg, task.peg_half_sizes[:, 0]
    _grasp(env, _along(peg.pose, -_PEG_GRIP_M).p, _nearest(task, _yaw(peg.pose), math.pi))
    before_hole = _along(task.goal_pose, -half_length - _BEFORE_HOLE_M)
    # Back from the box as it rises, or a peg that lies near the box would swing into it.
    _carry(env, peg, _raised(_along(peg.pose, -0.02), _HOVER_M), **_TRANSIT)
    _carry(env, peg, before_hole, **_TRANSIT)
    _carry(env, peg, before_hole)  # The peg has sagged and slipped in the fingers on its way.
    _carry(env, peg, task.goal_pose, max_linear_speed=0.15, tolerance=(0.005, 0.05))


POLICIES = {"PickCube-v1": pick_cube, "StackCube-v1": stack_cube, "PegInsertionSide-v1": insert_peg}


def _grasp(env: Any, position: Tensor, yaw: Tensor) -> None:
    """From above, with the hand's x axis at that heading. The fingers close along its y axis."""
    zero = torch.zeros_like(yaw)
    down = torch.stack([zero, torch.cos(yaw / 2), torch.sin(yaw / 2), zero], dim=1)
    grip = Pose.create_from_pq(position.clone(), down)
    move_to_pose(env, _raised(grip, _HOVER_M), gripper=OPEN, **_TRANSIT)
    move_to_pose(env, grip)
    move_to_pose(env, grip, gripper=CLOSED, min_steps=_GRIPPER_STEPS)


def _carry(env: Any, actor: Any, goal: Pose, **limits: Any) -> None:
    """Take a grasped actor to ``goal``, however it sits in the fingers now."""
    move_to_pose(env, goal * actor.pose.inv() * _hand(env.unwrapped), **limits)


def _yaw_clear_of(task: Any, cube: Pose, other: Pose) -> Tensor:
    """The nearest grip on a cube's faces that keeps the fingers off the other cube."""
    apart = other.p - cube.p
    bearing = torch.atan2(apart[:, 1], apart[:, 0])
    facing_it = bearing + _wrapped(_yaw(cube) - bearing, math.pi / 2)
    return torch.where(
        apart.norm(dim=1) < _FINGERS_REACH_M,
        _nearest(task, facing_it, math.pi),
        _nearest(task, facing_it, math.pi / 2),
    )


def _nearest(task: Any, yaw: Tensor, period: float) -> Tensor:
    """Of the headings that are a multiple of ``period`` from ``yaw``, the nearest to the hand's."""
    now = _yaw(_hand(task))
    return now + _wrapped(yaw - now, period)


def _wrapped(angle: Tensor, period: float) -> Tensor:
    return (angle + period / 2) % period - period / 2


def _yaw(pose: Pose) -> Tensor:
    """The heading of a frame's x axis, in radians."""
    x_axis = pose.to_transformation_matrix()[:, :3, 0]
    return torch.atan2(x_axis[:, 1], x_axis[:, 0])


def _hand(task: Any) -> Pose:
    return task.agent.tcp.pose


def _raised(pose: Pose, metres: float | Tensor) -> Pose:
    position = pose.p.clone()
    position[:, 2] += metres
    return Pose.create_from_pq(position, pose.q)


def _along(pose: Pose, metres: float | Tensor) -> Pose:
    """Moved along its own x axis."""
    offset = torch.zeros_like(pose.p)
    offset[:, 0] = metres
    return pose * Pose.create_from_pq(offset)
