"""The part of mplib 0.1's ``Planner`` that ManiSkill's solvers use, with mplib's own names."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ee_control.control.collision.shapes import Box, Shape, Sphere
from ee_control.control.parameters import UNREADABLE, Use
from ee_control.control.problem import Arm
from ee_control.control.settings import settings_for
from ee_control.control.term import Spec
from ee_control.control.terms.collisions import model_from_file
from ee_control.controller import Controller
from ee_control.errors import InputError, unknown_choice
from ee_control.kinematics import Kinematics
from ee_control.maniskill import usage
from ee_control.maniskill.mplib import screw
from ee_control.planning import planner
from ee_control.robot.chain import Chain, with_joints
from ee_control.robot.collision.model import other_joints, read_description
from ee_control.robot.tree import Floats, pose_matrix
from ee_control.tensors import Placement

Result = dict[str, Any]
"""``status``, and if that is "Success": ``duration``, ``(S,)`` ``time``, and ``(S, N)``
``position``, ``velocity`` and ``acceleration``."""

_FAILURES = {
    "start": "the arm touches something at its start",
    "goal": "the goal is out of reach, or touches something",
    "search": "no way was found",
}
# More between two close poses of a screw would be a jump to another branch.
_MAX_JOINT_STEP = 0.3


class _Robot(NamedTuple):
    arm: Arm
    """Its chain has the joints that move the tip, and then the others that carry a shape."""
    kinematics: Kinematics
    controller: Controller


@lru_cache(maxsize=4)  # A script makes a new planner for each episode.
def _robot(urdf: str, tip: str, srdf: str | None, modified_ns: int) -> _Robot:
    chain = Chain.from_urdf(urdf, tip, srdf=srdf)
    limits = dict(zip(chain.joint_names, zip(chain.lower, chain.upper)))
    whole = with_joints(chain, {**limits, **other_joints(chain, read_description(chain))})
    return _Robot(
        Arm(whole, len(limits)),
        Kinematics(chain, dtype=torch.float64),
        Controller(chain, dtype=torch.float64, max_joint_step=_MAX_JOINT_STEP),
    )


class Planner:
    """Plans for the joints from the URDF's root to the link ``move_group``.

    A pose is metres, then a wxyz quaternion. Joint positions are those of ``user_joint_names``, or
    only those that move. Every way is certified clear of the robot itself, and if asked, of the
    point cloud and with what is attached. An answer is always the same, and the effort is bounded
    by a count, so ``rrt_range``, ``planning_time`` and ``planner_name`` change nothing.
    """

    def __init__(
        self,
        urdf: str,
        move_group: str,
        srdf: str = "",
        *,
        user_link_names: Sequence[str] = (),
        user_joint_names: Sequence[str] = (),
        joint_vel_limits: Any = None,
        joint_acc_limits: Any = None,
    ) -> None:
        usage.note_use()
        # ManiSkill's solvers name an SRDF beside the URDF, whether or not there is one.
        is_guess = srdf == str(urdf).replace(".urdf", ".srdf") and not os.path.exists(srdf)
        modified_ns = os.stat(urdf).st_mtime_ns if os.path.exists(urdf) else 0
        own_srdf = os.path.abspath(srdf) if srdf and not is_guess else None
        self._robot = _robot(os.path.abspath(urdf), move_group, own_srdf, modified_ns)
        chain, count = self._robot.arm.chain, self._robot.arm.joints
        self.move_group, self.user_link_names = move_group, list(user_link_names)
        self.user_joint_names = list(user_joint_names or chain.joint_names)
        for name in (x for x in chain.joint_names[:count] if x not in self.user_joint_names):
            raise InputError(f"user_joint_names lacks {name!r}, which moves {move_group!r}.")
        self.move_group_joint_indices = [
            *map(self.user_joint_names.index, chain.joint_names[:count])
        ]
        self.joint_vel_limits = np.ones(count) if joint_vel_limits is None else joint_vel_limits
        self.joint_acc_limits = np.ones(count) if joint_acc_limits is None else joint_acc_limits
        self._world_in_base: NDArray[Any] = np.eye(4)
        self._points_in_world, self._point_radius_m = np.zeros((0, 3)), 0.0
        self._obstacles: list[Shape] | None = None
        self._attached: list[Shape] = []

    def __getattr__(self, name: str) -> Any:
        known = [x for x in (*vars(Planner), *vars(self)) if not x.startswith("_")]
        choice = unknown_choice("attribute of mplib.Planner", name, known)
        raise AttributeError(f"After replace_mplib(): {choice}")

    def set_base_pose(self, pose: Any) -> None:
        """Where the robot's root is in the world."""
        self._world_in_base, self._obstacles = np.linalg.inv(_matrix("pose", pose)), None

    def update_point_cloud(self, pc: Any, radius: float = 1e-3) -> None:
        """``(P, 3)`` metres in the world, which ``use_point_cloud`` avoids as spheres."""
        self._points_in_world = _numbers("pc", pc, "rows of three finite numbers", (len(pc), 3))
        self._point_radius_m, self._obstacles = radius, None

    def update_attached_box(self, size: Any, pose: Any) -> None:
        """What ``use_attach`` carries, by its full extents and its pose in ``move_group``."""
        size = _numbers("size", size, "three finite numbers", (3,))
        pose = screw.as_poses(_matrix("pose", pose))
        self._attached = [Box(pose[:3], size / 2, pose[3:])]

    def update_attached_sphere(self, radius: float, pose: Any) -> None:
        """As ``update_attached_box``."""
        self._attached = [Sphere(_matrix("pose", pose)[:3, 3], radius)]

    def plan_screw(
        self,
        target_pose: Any,
        qpos: Any,
        *,
        time_step: float = 0.1,
        use_point_cloud: bool = False,
        use_attach: bool = False,
        wrt_world: bool = True,
    ) -> Result:
        """Along the screw to the pose, which is a straight line if the hand does not turn."""
        (arm, kinematics, controller), start = self._robot, self._start(qpos)
        q, limits = start[: arm.joints], self._limits(time_step)
        here = _matrix("pose", kinematics.pose(torch.tensor(q)).numpy())
        poses = screw.poses_along(here, self._goal("target_pose", target_pose, wrt_world))
        if (path := screw.joints_along(controller, q, poses)) is None:
            return {"status": "screw plan failed: the way leaves the arm's reach or joint limits"}
        # A spline overshoots a little where a joint comes to its limit.
        lower, upper = arm.chain.lower[: arm.joints], arm.chain.upper[: arm.joints]
        samples = screw.timed_along(path, *limits).clip(lower, upper)
        starts, ends = torch.tensor(start).repeat(len(samples), 1), torch.tensor(samples)
        starts[1:, : arm.joints] = ends[:-1]
        # Where the line between two samples is clear, that line is its plan.
        lines = self._planner(use_point_cloud, use_attach).plan(starts, goal_q=ends)
        if not (lines.found.all() and torch.equal(lines.waypoints[:, 1], ends)):
            return {"status": "screw plan failed: the arm would touch itself or the point cloud"}
        return _success(samples, time_step)

    def plan_qpos_to_pose(
        self, goal_pose: Any, current_qpos: Any, *, wrt_world: bool = True, **options: Any
    ) -> Result:
        """Around the obstacles, to any solution of the pose."""
        pose = screw.as_poses(self._goal("goal_pose", goal_pose, wrt_world))
        return self._search(current_qpos, "goal_pose", pose[None], **options)

    def plan_qpos_to_qpos(self, goal_qposes: Any, current_qpos: Any, **options: Any) -> Result:
        """Around the obstacles, to whichever of the goals has the shortest way."""
        goals = [self._joints("Each of goal_qposes", x) for x in goal_qposes]
        if not goals:
            raise InputError("goal_qposes must list at least one goal.")
        moving = np.array(goals)[:, : self._robot.arm.joints]
        return self._search(current_qpos, "goal_q", moving, **options)

    def _search(
        self,
        qpos: Any,
        kind: str,
        goals: Floats,
        *,
        time_step: float = 0.1,
        use_point_cloud: bool = False,
        use_attach: bool = False,
        rrt_range: float = 0.1,
        planning_time: float = 1.0,
        planner_name: str = "RRTConnect",
    ) -> Result:
        starts = torch.tensor(self._start(qpos)).repeat(len(goals), 1)
        given: dict[str, Any] = {kind: torch.tensor(goals)}
        plan = self._planner(use_point_cloud, use_attach).plan(starts, **given)
        if not plan.found.any():
            return {"status": f"RRT Failed: {_FAILURES[plan.reason[0]]}"}
        q, steps = plan.timed(*self._limits(time_step))
        best = int(steps.masked_fill(~plan.found, q.shape[1]).argmin())
        return _success(q[best, : steps[best] + 1].numpy(), time_step)

    def _planner(self, use_point_cloud: bool, use_attach: bool) -> planner.Planner:
        if use_point_cloud and self._obstacles is None:
            points = self._points_in_world @ self._world_in_base[:3, :3].T
            points += self._world_in_base[:3, 3]
            self._obstacles = [Sphere(x, self._point_radius_m) for x in points]
        given = {
            "obstacles": self._obstacles if use_point_cloud else [],
            "tool_shapes": self._attached if use_attach else [],
            "self_collision": True,
            "collision_margin": 0.0,
        }
        arm, settings = self._robot.arm, settings_for(Use.SOLVE_IK, "mplib.Planner", given)
        model = model_from_file(arm.chain, settings)
        spec = Spec(arm, settings, settings.preset, Use.SOLVE_IK, collision_model=model)
        return planner.Planner(spec, "auto", Placement("cpu", torch.float64))

    def _joints(self, name: str, qpos: Any) -> Floats:
        """In the chain's order. One that is not given is at zero."""
        names, count = self._robot.arm.chain.joint_names, self._robot.arm.joints
        total = len(self.user_joint_names)
        wanted = f"{total} finite numbers, or the {count} that move"
        q = _numbers(name, qpos, wanted, (total,), (count,))
        by_name = dict(zip(self.user_joint_names if len(q) == total else names, q))
        return np.array([by_name.get(x, 0.0) for x in names])

    def _start(self, qpos: Any) -> Floats:
        """A simulated joint can be a little beyond its limit."""
        chain = self._robot.arm.chain
        return self._joints("qpos", qpos).clip(chain.lower, chain.upper)

    def _goal(self, name: str, pose: Any, wrt_world: bool) -> Floats:
        return self._world_in_base @ _matrix(name, pose) if wrt_world else _matrix(name, pose)

    def _limits(self, time_step: float) -> tuple[float, Floats, Floats]:
        count = self._robot.arm.joints
        velocity, acceleration = (
            _numbers(name, getattr(self, name), f"{count} positive numbers", (count,), above=0)
            for name in ("joint_vel_limits", "joint_acc_limits")
        )
        period = _numbers("time_step", time_step, "a positive number", (), above=0)
        return float(period), velocity, acceleration


def _numbers(
    name: str, value: Any, wanted: str, *shapes: tuple[int, ...], above: float = -np.inf
) -> Floats:
    try:
        array = np.array(value.tolist() if torch.is_tensor(value) else value, np.float64)
        if array.shape in shapes and ((above < array) & (array < np.inf)).all():
            return array
    except UNREADABLE:
        pass
    raise InputError(f"{name} must be {wanted}, not {value!r}.")


def _matrix(name: str, pose: Any) -> Floats:
    wanted = "a position, then a wxyz quaternion that is not zero"
    own = _numbers(name, pose, wanted, (7,), (7, 1)).ravel()
    if not (length := np.linalg.norm(own[3:])):
        raise InputError(f"{name} must be {wanted}, not {pose!r}.")
    return pose_matrix(own[:3], own[3:] / length)


def _success(q: Floats, period: float) -> Result:
    at_rest = np.pad(q, ((1, 1), (0, 0)), "edge")
    velocity = (at_rest[2:] - at_rest[:-2]) / (2 * period)
    velocity[[0, -1]] = 0  # A solver may repeat the last sample, to let the arm settle.
    return {
        "status": "Success",
        "time": np.arange(len(q)) * period,
        "position": q,
        "velocity": velocity,
        "acceleration": np.diff(at_rest, 2, axis=0) / period**2,
        "duration": (len(q) - 1) * period,
    }
