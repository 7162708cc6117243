"""Choose how much of ManiSkill's own code an arm's step must run, and say so.

========  ======================================================================================
kernel    One launch does everything, from the action to the drive targets.
methods   The controller's methods turn the action into a goal, and the kernel solves for it.
stock     Stock's ``set_action`` runs, with stock's solver.
========  ======================================================================================
"""

from __future__ import annotations

import sys
import warnings
from typing import Any, Literal, NamedTuple

from mani_skill.utils import gym_utils

from ee_control.control.settings import Settings
from ee_control.errors import InputError
from ee_control.maniskill import release
from ee_control.maniskill.control import rotation_field
from ee_control.maniskill.control.actions import LiveFields
from ee_control.maniskill.control.goal_check import method_that_differs
from ee_control.maniskill.control.overrides import overridden, stock_class
from ee_control.maniskill.control.watch import Watch
from ee_control.maniskill.simulator.buffers import is_readable
from ee_control.program.per_env import PerEnv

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

    def __init__(self, arm: Any) -> None:
        self._arm, self._as_built = arm, {name: getattr(arm, name) for name in _LAYOUT}
        self._as_built.update(ee_link=arm._tip_links[0], root_link=arm._base_link)
        self._differing: dict[tuple[Any, ...], str | None] = {}
        self._announced = {Route()}

    def choose(self, fields: LiveFields) -> Route:
        arm = self._arm
        setters = are_replaced(
            overridden(arm, ["set_drive_targets"])
            + overridden(arm.articulation, ["set_joint_drive_targets"])
        )
        if reasons := self._reasons_for_stock():
            route = Route("stock", reasons)
        elif reasons := self._reasons_for_methods(fields):
            route = Route("methods", reasons + setters, bool(setters))
        elif method := self._method_that_differs(fields):
            reasons = (f"{method} of ManiSkill {release.VERSION} is not as ee_control knows it",)
            name: Any = "stock" if method == "set_action" else "methods"
            route = Route(name, reasons + setters, bool(setters))
        else:
            route = Route("kernel", setters, bool(setters))
        _check_settings(route, arm._settings, len(arm._tip_links))
        if route not in self._announced:
            self._announced.add(route)
            warnings.warn(f"ee_control's arm takes the slower route {route}.", stacklevel=1)
        return route

    def _reasons_for_stock(self) -> tuple[str, ...]:
        """Whatever changes the solver, or what it is told of the robot."""
        arm = self._arm
        names = [
            *overridden(stock_class(arm), ["set_action"]),
            *overridden(arm, [*_MEASUREMENTS, *(["compute_ik"] * (_SOLVER_CLASS is object))]),
            *overridden(arm.articulation, ["get_qpos", "qpos"]),
            *overridden(_SOLVER_CLASS, ["compute_ik"]),
            *(name for name, built in self._as_built.items() if getattr(arm, name) is not built),
        ]
        as_built = arm._solver_watch
        if arm._solver is not None and (as_built is None or as_built.sees_change()):
            names.append("kinematics")
        return are_replaced(names)

    def _reasons_for_methods(self, fields: LiveFields) -> tuple[str, ...]:
        arm = self._arm
        reasons = are_replaced(overridden(arm, _GOAL_METHODS) + overridden(*SCALING_FUNCTIONS))
        return reasons + unreadable_scales(arm, fields)

    def _method_that_differs(self, fields: LiveFields) -> str | None:
        """Kept, since a curriculum may change a number at every step."""
        fields.check_frame()
        arm, stock = self._arm, stock_class(self._arm)
        methods = (getattr(stock, name) for name in ("set_action", *_GOAL_METHODS))
        key = (fields.frame, fields.use_delta, fields.use_target, arm._normalize_action, *methods)
        if key not in self._differing:
            self._differing[key] = method_that_differs(arm, fields)
        return self._differing[key]

    def watch(self, route: Route) -> Watch:
        """For all that ``choose`` and ``LiveFields`` read."""
        arm, cls = self._arm, type(self._arm)
        own = (
            *("__class__", "_normalize_action", "_solver", "set_drive_targets", "compute_ik"),
            "_arm_settings.current",
            *(["_collisions.scene_state"] if arm._reads_actors else []),
            *_GOAL_METHODS,
            *_LAYOUT,
            *(f"config.{name}" for name in _CONFIG_FIELDS),
        )
        shadowed = ["set_action", "set_drive_targets", "compute_ik", *_GOAL_METHODS[1:]]
        shadowed.append("__base__.compute_ik")  # In 3.0.0b5 the pose controller's calls it.
        reads_bounds = route.name == "kernel" and arm._normalize_action
        read_in_place = [
            arm._fields.alpha,
            arm._fields.rotation_scale,
            *arm._settings.per_env().values(),
        ]
        return Watch(
            [
                (arm, own),
                (cls, _MEASUREMENTS),
                (stock_class(arm), (*shadowed, *_MEASUREMENTS[:2])),
                (arm.articulation, ("get_qpos", "set_joint_drive_targets", "__class__.qpos")),
                (_SOLVER_CLASS, ["compute_ik"]),
                (arm._solver, SOLVER_STATE if arm._solver_watch is not None else ()),
                SCALING_FUNCTIONS,
            ],
            [
                (arm, BOUNDS if reads_bounds else ()),
                *((value, ["tensor"]) for value in read_in_place if isinstance(value, PerEnv)),
            ],
        )


def unreadable_scales(arm: Any, fields: LiveFields) -> tuple[str, ...]:
    """Why the kernel could not scale an action by the arm's bounds."""
    if not arm._normalize_action:
        return ()
    width = (6 if fields.has_rotation else 3) * len(arm._tip_links)
    reasons = [
        f"{name} is not a tensor of {width} float32 numbers on the arm's device"
        for name in BOUNDS
        if not is_readable(getattr(arm, name, None), (width,), arm._placement.device)
    ]
    if fields.has_rotation and fields.rotation_scale is None:
        name = rotation_field.in_use()
        reasons.append(f"{name} is not float32, or does not broadcast to (num_envs, 3)")
    return tuple(reasons)


def are_replaced(names: list[str]) -> tuple[str, ...]:
    return tuple(f"{name} is replaced" for name in names)


def _check_settings(route: Route, settings: Settings, tips: int) -> None:
    """A setting that the route cannot honour must not be dropped, as it may keep a robot safe."""
    lost = ["several tips"] if tips > 1 and route.name != "kernel" else []
    if route.name == "stock":
        lost += [
            k for k, value in settings.changed().items() if k != "preset" and value is not False
        ]
    if lost:
        raise InputError(
            f"ee_control cannot honour {', '.join(lost)} on the route {route}. "
            "Give up one or the other."
        )
