"""Choose how much of ManiSkill's own code an arm's step must run, and say so.

========  ======================================================================================
kernel    One launch does everything, from the action to the drive targets.
methods   The controller's methods turn the action into a goal, and the kernel solves for it.
stock     Stock's ``set_action`` runs, with stock's solver.
========  ======================================================================================
"""

from __future__ import annotations

import copy
import sys
import warnings
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from mani_skill.utils import gym_utils
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control.control.actions import Command
from ee_control.control.settings import Settings
from ee_control.errors import InputError
from ee_control.maniskill import poses, release
from ee_control.maniskill.arm import rotation_field
from ee_control.maniskill.arm.goal_check import method_that_differs
from ee_control.maniskill.arm.overrides import Watch, overridden, stock_class
from ee_control.maniskill.simulator.buffers import as_rows, is_readable
from ee_control.program.per_env import PerEnv

if TYPE_CHECKING:
    from ee_control.maniskill.arm.position import PositionArm

BOUNDS = ("action_space_low", "action_space_high")
SCALING_METHODS = ("_preprocess_action", "_clip_and_scale_action")
SCALING_FUNCTIONS = (gym_utils, ("clip_and_scale_action",))
_GOAL_METHODS = (*SCALING_METHODS, "compute_target_pose")
_MEASUREMENTS = ("ee_pose", "ee_pose_at_base", "qpos")
_LAYOUT = ("ee_link", "root_link", "joints", "active_joint_indices", "articulation")
_CONFIG_FIELDS = (
    *("frame", "use_delta", "use_target"),
    *(*rotation_field.DEFAULTS, "interpolate", "delta_solver_config"),
)
SOLVER_STATE = ("__dict__", "qmask._version")
"""What shows that stock's ``Kinematics`` has been edited."""
# 3.0.0b5 has no such class.
_SOLVER_CLASS = getattr(
    sys.modules.get("mani_skill.agents.controllers.utils.kinematics"), "Kinematics", object
)
_WAYS = {
    "kernel": "the kernel computes the joint targets, and that method sets them",
    "methods": "the controller's own methods compute each goal, and ee_control solves for it",
    "stock": "stock's set_action and solver run, without ee_control's limits or preset",
}


class Route(NamedTuple):
    name: Literal["kernel", "methods", "stock"] = "kernel"
    reasons: tuple[str, ...] = ()
    """Why it is not the one launch."""
    calls_setter: bool = False
    """Whether ``set_drive_targets`` must be called."""

    def __str__(self) -> str:
        if not self.reasons:
            return "kernel: one launch from the action to the drive targets"
        return f"{self.name}: {_WAYS[self.name]}, because {' and '.join(self.reasons)}"


class Router:
    """Chooses one arm's route, again after each change to it."""

    def __init__(self, arm: PositionArm) -> None:
        self._arm, self._as_built = arm, {"ee_link": arm.tip_links[0], "root_link": arm.base_link}
        self._as_built.update({name: getattr(arm.part, name) for name in _LAYOUT[2:]})
        self._differing: dict[tuple[Any, ...], str | None] = {}
        self._announced = {Route()}

    def choose(self) -> Route:
        arm, part = self._arm, self._arm.part
        setters = are_replaced(
            overridden(part, ["set_drive_targets"])
            + overridden(part.articulation, ["set_joint_drive_targets"])
        )
        replaced = overridden(part, _GOAL_METHODS) + overridden(*SCALING_FUNCTIONS)
        if reasons := self.reasons_for_stock():
            route = Route("stock", reasons)
        elif reasons := are_replaced(replaced) + unreadable_scales(arm):
            route = Route("methods", reasons + setters, bool(setters))
        elif method := self._method_that_differs():
            reasons = (f"{method} of ManiSkill {release.VERSION} is not as ee_control knows it",)
            name: Any = "stock" if method == "set_action" else "methods"
            route = Route(name, reasons + setters, bool(setters))
        else:
            route = Route("kernel", setters, bool(setters))
        _check_settings(route, arm.settings.now, arm.arm.tips)
        if route not in self._announced:
            self._announced.add(route)
            warnings.warn(f"ee_control's arm takes the slower route {route}.", stacklevel=1)
        return route

    def reasons_for_stock(self) -> tuple[str, ...]:
        """Whatever changes the solver, or what it is told of the robot."""
        part, as_built = self._arm.part, self._arm.solver_watch
        names = [
            *overridden(stock_class(part), ["set_action"]),
            *overridden(part, [*_MEASUREMENTS, *(["compute_ik"] * (_SOLVER_CLASS is object))]),
            *overridden(part.articulation, ["get_qpos", "qpos"]),
            *overridden(_SOLVER_CLASS, ["compute_ik"]),
            *(name for name, built in self._as_built.items() if getattr(part, name) is not built),
        ]
        if self._arm.stock_solver is not None and (as_built is None or as_built.sees_change()):
            names.append("kinematics")
        return are_replaced(names)

    def _method_that_differs(self) -> str | None:
        """Kept, since a curriculum may change a number at every step."""
        part, mode = self._arm.part, self._arm.fields.mode
        mode.check_frame()
        key = (mode, *(getattr(stock_class(part), x) for x in ("set_action", *_GOAL_METHODS)))
        if key not in self._differing:
            self._differing[key] = method_that_differs(part, mode)
        return self._differing[key]

    def watch(self) -> Watch:
        """For all that ``choose`` and ``LiveFields`` read."""
        arm, part = self._arm, self._arm.part
        own = (
            *("__class__", "_normalize_action", "set_drive_targets", "compute_ik"),
            *("_adapter.stock_solver", "_adapter.settings.current"),
            *(["_adapter.surroundings.state"] if arm.reads_actors else []),
            *_GOAL_METHODS,
            *_LAYOUT,
            *(f"config.{name}" for name in _CONFIG_FIELDS),
        )
        shadowed = ["set_action", "set_drive_targets", "compute_ik", *_GOAL_METHODS[1:]]
        shadowed.append("__base__.compute_ik")  # In 3.0.0b5 the pose controller's calls it.
        reads_bounds = arm.route.name == "kernel" and arm.command.normalized
        in_place = [
            arm.fields.alpha,
            arm.fields.rotation_scale,
            *arm.settings.now.per_env().values(),
        ]
        return Watch(
            [
                (part, own),
                (type(part), _MEASUREMENTS),
                (stock_class(part), (*shadowed, *_MEASUREMENTS[:2])),
                (part.articulation, ("get_qpos", "set_joint_drive_targets", "__class__.qpos")),
                (_SOLVER_CLASS, ["compute_ik"]),
                (arm.stock_solver, SOLVER_STATE if arm.solver_watch is not None else ()),
                SCALING_FUNCTIONS,
            ],
            [
                (part, BOUNDS if reads_bounds else ()),
                *((value, ["tensor"]) for value in in_place if isinstance(value, PerEnv)),
            ],
        )


def unreadable_scales(arm: PositionArm) -> tuple[str, ...]:
    """Why the kernel could not scale an action by the arm's bounds."""
    if not arm.command.normalized:
        return ()
    width = arm.command.width * arm.arm.tips
    reasons = [
        f"{name} is not a tensor of {width} float32 numbers on the arm's device"
        for name in BOUNDS
        if not is_readable(getattr(arm.part, name, None), (width,), arm.placement.device)
    ]
    if arm.fields.mode.rotates and arm.fields.rotation_scale is None:
        name = rotation_field.in_use()
        reasons.append(f"{name} is not float32, or does not broadcast to (num_envs, 3)")
    return tuple(reasons)


def are_replaced(names: list[str]) -> tuple[str, ...]:
    return tuple(f"{name} is replaced" for name in names)


def _check_settings(route: Route, settings: Settings, tips: int) -> None:
    """A setting that the route cannot honour must not be dropped, as it may keep a robot safe."""
    lost = ["several tips"] if tips > 1 and route.name != "kernel" else []
    if route.name == "stock":
        lost += [k for k, value in settings.changed.items() if k != "preset" and value is not False]
    if lost:
        raise InputError(
            f"ee_control cannot honour {', '.join(lost)} on the route {route}. "
            "Give up one or the other."
        )


def goal_of(part: Any, action: Tensor, start: Tensor) -> Tensor:
    """The ``(num_envs, 7)`` goal in the base for an action from the ``(num_envs, 7)`` pose
    ``start``. It is NaN where the action is not finite."""
    is_good = action.isfinite().all(dim=1, keepdim=True)
    # A method may write into its arguments, or remember a NaN for good.
    scaled = part._preprocess_action(torch.where(is_good, action, 0.0))
    goal = part.compute_target_pose(Pose(raw_pose=start.clone()), scaled).raw_pose
    goal = as_rows("compute_target_pose's result", goal, (len(action), 7), action.device)
    return torch.where(is_good, goal, torch.nan)


def goals_of_any_rows(part: Any, action: Tensor, start: Tensor) -> Tensor:
    """The same for any number of rows, on a copy of the arm. Stock's methods insist on one row for
    each environment, so they get the rows in such groups."""
    twin, size, rows = copy.copy(part), part.scene.num_envs, len(action)
    padded = torch.arange(rows + -rows % size, device=action.device).clamp(max=rows - 1)
    groups = padded.view(-1, size)
    return torch.cat([start[:0], *(goal_of(twin, action[i], start[i]) for i in groups)])[:rows]


def as_command(command: Command, goal: Tensor, start: Tensor) -> Tensor:
    """The kernel's ``(rows, 7)`` input: the goal in an absolute mode, and else the move to it.

    A move leaves out the rounding of the simulator's link poses, and keeps a zero exact.
    """
    if not command.relative:
        return goal
    translation, turn = poses.move_between(start, goal)
    same, opposite = ((q == start[:, 3:]).all(1, keepdim=True) for q in (goal[:, 3:], -goal[:, 3:]))
    return torch.cat([translation, turn[:, :1], turn[:, 1:].masked_fill(same | opposite, 0)], dim=1)
