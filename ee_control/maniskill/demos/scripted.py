"""Scripted policies for the Panda. Each plays one episode in all of its environments at once.

They read the objects' true poses. ``skills.py`` has their moves, frames and shapes.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from mani_skill.utils.structs import Pose

from ee_control.maniskill.demos.moving import move_to_pose
from ee_control.maniskill.demos.skills import (
    CLOSED,
    HOVER_M,
    TRANSIT,
    carry,
    grasp,
    grip_on_cube,
    hand,
    heading,
    insert,
    lift,
    nearest_yaw,
    pointing_down,
    put_down,
    raised,
    shifted,
    upright,
    wrapped,
    yaw_of,
)

_CUBE_M = 0.04
_AJAR = 0.6  # The gripper's action for 6 cm, with which the fingers fit between close cubes.


def pick_cube(env: Any) -> None:
    task = env.unwrapped
    grasp(env, grip_on_cube(env, task.cube))
    carry(env, task.cube, Pose.create_from_pq(task.goal_site.pose.p, task.cube.pose.q), **TRANSIT)
    move_to_pose(env, hand(env), min_steps=3)  # Success needs the arm at rest.


def push_cube(env: Any) -> None:
    _slide_cube(env, lean_rad=0.4)  # An upright hand does not reach the furthest goals.


def pull_cube(env: Any) -> None:
    _slide_cube(env, lean_rad=0.0)


def _slide_cube(env: Any, lean_rad: float) -> None:
    """With closed fingertips, until the cube is well inside the goal's circle."""
    task = env.unwrapped
    to_goal = (task.goal_region.pose.p - task.obj.pose.p)[:, :2]
    track = upright(task.obj.pose.p, heading(to_goal))
    travel_m = to_goal.norm(dim=1) - task.goal_radius / 2
    yaw = wrapped(heading(to_goal), math.pi)
    start = pointing_down(shifted(track, x=-0.05).p, yaw, lean_rad)
    end = pointing_down(shifted(track, x=travel_m - 0.03).p, yaw, lean_rad)
    move_to_pose(env, raised(start, HOVER_M), gripper=CLOSED, **TRANSIT)
    move_to_pose(env, start, **TRANSIT)
    move_to_pose(env, end, tolerance=TRANSIT["tolerance"])


def stack_cube(env: Any) -> None:
    task = env.unwrapped
    top, bottom = task.cubeA, task.cubeB
    grasp(env, grip_on_cube(env, top, [bottom]), _AJAR)
    lift(env)
    put_down(env, top, raised(Pose.create_from_pq(bottom.pose.p, top.pose.q), _CUBE_M))


def stack_pyramid(env: Any) -> None:
    task = env.unwrapped
    moved, fixed, top = task.cubeA, task.cubeB, task.cubeC
    grasp(env, grip_on_cube(env, moved, [fixed, top]), _AJAR)
    lift(env)
    # At the face that looks away from the third cube, which then is in no finger's way.
    away = heading(fixed.pose.p - top.pose.p)
    row = upright(fixed.pose.p, away + wrapped(yaw_of(fixed.pose) - away, math.pi / 2))
    beside = _turned_to(env, moved, shifted(row, x=_CUBE_M + 0.005), math.pi)
    carry(env, moved, raised(beside, HOVER_M), **TRANSIT)
    put_down(env, moved, beside, _AJAR)
    grasp(env, grip_on_cube(env, top, [fixed, moved]), _AJAR)
    lift(env)
    middle = Pose.create_from_pq((fixed.pose.p + moved.pose.p) / 2, row.q)
    put_down(env, top, _turned_to(env, top, raised(middle, _CUBE_M), math.pi / 2))


def _turned_to(env: Any, cube: Any, place: Pose, period: float) -> Pose:
    """A grasped cube's pose at ``place``, with the hand a multiple of ``period`` from its yaw."""
    turn = nearest_yaw(env, yaw_of(place), period) - yaw_of(hand(env))
    return upright(place.p, turn) * Pose.create_from_pq(q=cube.pose.q, device=turn.device)


def place_sphere(env: Any) -> None:
    task = env.unwrapped
    sphere = task.obj
    grasp(env, pointing_down(sphere.pose.p, yaw_of(hand(env))))
    lift(env, 0.03)
    in_bin = Pose.create_from_pq(task.bin.pose.p, sphere.pose.q)
    put_down(env, sphere, raised(in_bin, task.block_half_size[0] + task.radius))


def lift_peg_upright(env: Any) -> None:
    task = env.unwrapped
    peg = task.peg
    # The hand shares the quarter turn between leaning out and leaning in, as its wrist allows.
    grip = raised(shifted(peg.pose, x=-0.04), 0.008)
    grasp(env, pointing_down(grip.p, yaw_of(peg.pose), lean_rad=0.45))
    place = peg.pose.p.clone()
    place[:, 0], place[:, 2] = -0.12, task.peg_half_length  # Near enough for a hand that leans in.
    near_end_up = place.new_tensor([math.sqrt(0.5), 0.0, math.sqrt(0.5), 0.0])
    standing = Pose.create_from_pq(place, near_end_up) * Pose.create_from_pq(
        q=peg.pose.q, device=place.device
    )
    lift(env, 0.08)
    put_down(env, peg, standing)


def pull_cube_with_tool(env: Any) -> None:
    task = env.unwrapped
    tool, cube = task.l_shape_tool, task.cube
    # The two may start inside each other, and spring apart.
    move_to_pose(env, raised(_grip_on_tool(tool), 1.5 * HOVER_M), **TRANSIT)
    grasp(env, _grip_on_tool(tool))
    height_m = tool.pose.p[:, 2].clone()
    lift(env, 0.1)  # The hook droops, and must pass over the cube.
    outward = (cube.pose.p - task.agent.robot.pose.p)[:, :2]
    # Along the line from the base, with the cube in the corner between the handle and the hook.
    corner_m = task.handle_length - task.hook_length - _CUBE_M
    hooked = shifted(upright(cube.pose.p, heading(outward)), x=-corner_m, y=-0.065)
    hooked = raised(hooked, height_m + 0.003 - hooked.p[:, 2])
    carry(env, tool, raised(hooked, 0.07), **TRANSIT)
    carry(env, tool, hooked, **TRANSIT)
    pulled = shifted(hooked, x=0.53 - outward.norm(dim=1))  # Success is within 0.6 m of the base.
    carry(env, tool, pulled, tolerance=TRANSIT["tolerance"])


def _grip_on_tool(tool: Any) -> Pose:
    """Near the handle's end, and leaning, to reach the furthest cubes."""
    return pointing_down(raised(shifted(tool.pose, x=0.05), 0.005).p, yaw_of(tool.pose), 0.26)


def insert_peg(env: Any) -> None:
    task = env.unwrapped
    peg = task.peg
    # Behind its middle, which ends at the box's face, and leaning back, so that the wrist is clear.
    yaw = nearest_yaw(env, yaw_of(peg.pose), math.pi)
    lean_rad = 0.2 * torch.cos(yaw - yaw_of(peg.pose))
    grasp(env, pointing_down(shifted(peg.pose, x=-0.055).p, yaw, lean_rad))
    # Back from the box as it rises, or a peg that lies near the box would swing into it.
    carry(env, peg, raised(shifted(peg.pose, x=-0.02), HOVER_M), **TRANSIT)
    insert(env, peg, task.goal_pose, task.peg_half_sizes[:, 0], speed=0.06)


def plug_charger(env: Any) -> None:
    task = env.unwrapped
    charger = task.charger
    # The hand leans back from the prongs, or it would meet the wall around the socket.
    grip = raised(shifted(charger.pose, x=-0.025), 0.002)
    grasp(env, pointing_down(grip.p, yaw_of(charger.pose), lean_rad=0.35))
    carry(env, charger, raised(shifted(charger.pose, x=-0.02), HOVER_M), **TRANSIT)
    insert(env, charger, task.goal_pose, 0.016, speed=0.03)  # With half a millimetre of play.


POLICIES = {
    "LiftPegUpright-v1": lift_peg_upright,
    "PegInsertionSide-v1": insert_peg,
    "PickCube-v1": pick_cube,
    "PlaceSphere-v1": place_sphere,
    "PlugCharger-v1": plug_charger,
    "PullCube-v1": pull_cube,
    "PullCubeTool-v1": pull_cube_with_tool,
    "PushCube-v1": push_cube,
    "StackCube-v1": stack_cube,
    "StackPyramid-v1": stack_pyramid,
}
