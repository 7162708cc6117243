"""The moves that the scripted policies are made of, for the Panda in all environments at once.

Poses are in the world frame, and tensors have a row for each environment: a position is
``(num_envs, 3)`` metres, and a yaw ``(num_envs,)`` radians. The hand points along its z axis, and
its fingers close along its y axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.maniskill.demos.moving import move_to_pose

OPEN, CLOSED = 1.0, -1.0
HOVER_M = 0.06
TRANSIT: dict[str, Any] = {
    "max_linear_speed": 0.5,
    "max_angular_speed": 2.0,
    "tolerance": (0.005, 0.05),
}
_GRIPPER_STEPS = 6
_BEFORE_HOLE_M, _MOST_SAG_M, _INSERTION_ATTEMPTS = 0.008, 0.003, 3
_FINGER_OFFSET_M = 0.045  # From the middle of the hand to that of an open finger.
_ENOUGH_ROOM_M = 0.065  # From there to the centre of a cube that it cannot touch.
_WRIST_JOINT, _EASY_WRIST_RAD = 6, 0.8


def grasp(env: Any, grip: Pose, opening: float = OPEN) -> None:
    """From above. ``opening`` is the gripper's action on the way down."""
    move_to_pose(env, raised(grip, HOVER_M), gripper=opening, **TRANSIT)
    move_to_pose(env, grip)
    move_to_pose(env, grip, gripper=CLOSED, min_steps=_GRIPPER_STEPS)


def lift(env: Any, metres: float = HOVER_M) -> None:
    move_to_pose(env, raised(hand(env), metres), **TRANSIT)


def carry(env: Any, actor: Any, goal: Pose, **limits: Any) -> None:
    """Take a grasped actor to ``goal``, however it sits in the fingers now."""
    move_to_pose(env, goal * actor.pose.inv() * hand(env), **limits)


def put_down(env: Any, actor: Any, goal: Pose, opening: float = OPEN) -> None:
    """Lower a grasped actor to ``goal``, let go, and back away."""
    carry(env, actor, raised(goal, 0.02), **TRANSIT)
    carry(env, actor, goal)
    move_to_pose(env, hand(env), gripper=opening, min_steps=_GRIPPER_STEPS)
    move_to_pose(env, shifted(hand(env), z=-HOVER_M), **TRANSIT)


def insert(env: Any, actor: Any, goal: Pose, depth_m: float | Tensor, speed: float) -> None:
    """Push a grasped actor along its x axis into a tight hole, to ``goal`` at that depth.

    It enters at ``speed``, in metres a second. Where it catches on the rim, it tries again.
    """
    before_hole = shifted(goal, x=-depth_m - _BEFORE_HOLE_M)
    carry(env, actor, shifted(before_hole, x=-0.01), **TRANSIT)
    aim, is_out = hand(env).raw_pose.clone(), torch.ones_like(goal.p[:, 0], dtype=torch.bool)

    def push(rows: Tensor, place: Pose, **limits: Any) -> None:
        wanted = (place * actor.pose.inv() * hand(env)).raw_pose
        # The load keeps the hand a millimetre below its aim, so the next aim is that much higher.
        wanted[:, 2] += (aim[:, 2] - hand(env).p[:, 2]).clamp(0.0, _MOST_SAG_M)
        aim.copy_(torch.where(rows[:, None], wanted, aim))
        move_to_pose(env, aim, **limits)

    for _ in range(_INSERTION_ATTEMPTS):
        push(is_out, before_hole, max_linear_speed=0.1)
        push(is_out, before_hole, min_steps=3)  # The actor has slipped in the fingers on its way.
        push(is_out, shifted(before_hole, x=2 * _BEFORE_HOLE_M), max_linear_speed=speed)
        is_out = (goal.inv() * actor.pose).p[:, 0] < -depth_m + _BEFORE_HOLE_M / 2
        if not is_out.any():
            break
    push(~is_out, goal, max_linear_speed=3 * speed, tolerance=(0.003, 0.05))


def hand(env: Any) -> Pose:
    return env.unwrapped.agent.tcp.pose


def pointing_down(position: Tensor, yaw: Tensor, lean_rad: float | Tensor = 0.0) -> Pose:
    """A hand with its x axis at that heading. It leans so that its fingers point that way too."""
    half_lean = torch.zeros_like(yaw) + lean_rad / 2
    zero = torch.zeros_like(yaw)
    # Half a turn about x, and then the lean about the hand's own y.
    leaning = torch.stack([zero, half_lean.cos(), zero, half_lean.sin()], dim=1)
    return upright(position, yaw) * Pose.create_from_pq(q=leaning, device=yaw.device)


def grip_on_cube(env: Any, cube: Any, others: Sequence[Any] = ()) -> Pose:
    """On the faces that need the least turn, unless the other two leave the fingers more room."""
    position, near = cube.pose.p, nearest_yaw(env, yaw_of(cube.pose), math.pi / 2)
    across = nearest_yaw(env, near + math.pi / 2, math.pi)

    def room(yaw: Tensor) -> Tensor:
        least = torch.full_like(yaw, _ENOUGH_ROOM_M)
        for side in (-_FINGER_OFFSET_M, _FINGER_OFFSET_M):
            finger = shifted(upright(position, yaw), y=side).p
            for other in others:
                least = torch.minimum(least, (other.pose.p - finger).norm(dim=1))
        return least

    return pointing_down(position, torch.where(room(across) > room(near), across, near))


def nearest_yaw(env: Any, yaw: Tensor, period: float) -> Tensor:
    """Of the headings that are a multiple of ``period`` from ``yaw``, the nearest to the hand's.

    A wrist that is far round counts as less so, or turn after turn could take it to its limit.
    """
    wrist = env.unwrapped.agent.robot.get_qpos()[:, _WRIST_JOINT]
    now = yaw_of(hand(env)) + wrist - wrist.clamp(-_EASY_WRIST_RAD, _EASY_WRIST_RAD)
    nearest: Tensor = now + wrapped(yaw - now, period)
    return nearest


def wrapped(angle: Tensor, period: float) -> Tensor:
    return (angle + period / 2) % period - period / 2


def yaw_of(pose: Pose) -> Tensor:
    """The heading of a frame's x axis."""
    return heading(pose.to_transformation_matrix()[:, :3, 0])


def heading(vector: Tensor) -> Tensor:
    return torch.atan2(vector[:, 1], vector[:, 0])


def upright(position: Tensor, yaw: Tensor) -> Pose:
    """A frame with z up, and x at that heading."""
    zero = torch.zeros_like(yaw)
    turn = torch.stack([torch.cos(yaw / 2), zero, zero, torch.sin(yaw / 2)], dim=1)
    return Pose.create_from_pq(position.clone(), turn)


def raised(pose: Pose, metres: float | Tensor) -> Pose:
    position = pose.p.clone()
    position[:, 2] += metres
    return Pose.create_from_pq(position, pose.q)


def shifted(
    pose: Pose, x: float | Tensor = 0.0, y: float | Tensor = 0.0, z: float | Tensor = 0.0
) -> Pose:
    """Moved by so many metres along its own axes."""
    offset = torch.zeros_like(pose.p)
    offset[:, 0], offset[:, 1], offset[:, 2] = x, y, z
    return pose * Pose.create_from_pq(offset)
