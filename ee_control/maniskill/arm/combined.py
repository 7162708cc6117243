"""The step of a whole robot whose arm is ours. On a GPU, none of it makes the host wait."""

from __future__ import annotations

import math
import warnings
from typing import Any, Callable

import torch
from mani_skill.agents.controllers import PassiveController
from torch import Tensor

from ee_control.maniskill import release
from ee_control.maniskill.arm import graphs, gripper, overrides, routes
from ee_control.maniskill.arm.adapter import ArmAdapter, arms_of
from ee_control.maniskill.arm.gripper import hold_bad_rows
from ee_control.maniskill.arm.overrides import Watch
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.arm.torque import TorqueArm
from ee_control.maniskill.simulator import buffers, drives
from ee_control.maniskill.simulator.buffers import as_rows

StockStep = Callable[..., Any]
# These releases do not pass ``before_simulation_step`` on to the parts.
_SKIPS_SUBCONTROLLERS = release.is_before("3.0.0b12")


def set_action(
    stock_set_action: StockStep, combined: Any, action: Any, *args: Any, **kwargs: Any
) -> Any:
    """Patches ``CombinedController.set_action``."""
    robot = _robot_of(combined)
    has_changed = robot.watch.sees_change() or robot.stock_set_action is not stock_set_action
    if robot.arms and graphs.is_capturing(robot.device):
        graphs.refuse_unless_ready(not has_changed)
        robot.fix_addresses()
    elif has_changed:
        robot.prepare(stock_set_action)
    # Stock reports a wrong shape.
    if not robot.arms or getattr(action, "shape", None) != robot.action_shape:
        return stock_set_action(combined, action, *args, **kwargs)
    return robot.step(action, args, kwargs)


def before_simulation_step(stock: StockStep, combined: Any, *args: Any, **kwargs: Any) -> Any:
    """Patches that of ``CombinedController``. The arm hands on its own substep targets, but any
    other part's would not reach PhysX, which gets the buffer only once per control step."""
    robot = _robot_of(combined)
    if _SKIPS_SUBCONTROLLERS:
        for arm in robot.arms.values():
            if isinstance(arm, TorqueArm):
                arm.part.before_simulation_step()
            elif isinstance(arm, PositionArm) and arm.shift_wrapped_targets is not None:
                arm.shift_wrapped_targets()
    if not (robot.arms and robot.others_interpolate() and release.is_gpu_sim(combined.scene)):
        return stock(combined, *args, **kwargs)
    with drives.writing_targets(combined.articulation):
        result = stock(combined, *args, **kwargs)
    drives.apply_targets(combined.scene)
    return result


class JointTargets:
    """A ``CombinedController``'s ``_target_qpos``, in the order of its joints. Tasks read that of
    robots whose stock modes are one controller, and the modes that we add have several."""

    def __get__(self, combined: Any, owner: type | None = None) -> Tensor:
        if not arms_of(combined, ArmAdapter):
            raise AttributeError("'CombinedController' object has no attribute '_target_qpos'")
        parts = combined.controllers.values()
        targets = [(getattr(part, "_target_qpos", None), part) for part in parts]
        return torch.cat([part.qpos if own is None else own for own, part in targets], dim=1)


def _robot_of(combined: Any) -> _Robot:
    robot: _Robot | None = vars(combined).get("_ee_control_robot")
    if robot is None:
        robot = combined._ee_control_robot = _Robot(combined)
    return robot


class _Robot:
    def __init__(self, combined: Any) -> None:
        self._combined, self.watch = combined, Watch([])
        self.stock_set_action: Any = None
        self._compiled: dict[Any, Any] = {}
        self._announced: set[tuple[str, ...]] = {()}
        self._find_parts()

    def _find_parts(self) -> None:
        combined = self._combined
        self.arms, self.device = arms_of(combined, ArmAdapter), combined.scene.device
        self.action_shape = (combined.scene.num_envs, *combined.single_action_space.shape)
        self._others = {
            name: part
            for name, part in combined.controllers.items()
            if name not in self.arms
            and (type(part) is not PassiveController or overrides.overridden(part, ["set_action"]))
        }

    def others_interpolate(self) -> bool:
        return any(getattr(part.config, "interpolate", False) for part in self._others.values())

    def fix_addresses(self) -> None:
        """For a CUDA graph. The arms see to their own."""
        for part in self._others.values():
            names = ["_target_qpos"] if hasattr(part, "_target_qpos") else []
            kernels = self._grippers, self._both and self._both.kernel
            graphs.fix_addresses(part, names, kernels)

    def prepare(self, stock_set_action: StockStep) -> None:
        """Decide, for the robot as it is now, whether kernels may stand in for stock's code."""
        combined = self._combined
        self.watch.expire()
        self._find_parts()
        for part in self._others.values():
            graphs.warn_if_outdated(part)
        self._grippers: list[gripper.GripperStep] | None = None
        self._both: gripper.ArmAndGripperStep | None = None
        watched: list[Any] = [(combined, ("controllers", "action_mapping"))]
        if len(self.arms) == 1:
            with buffers.in_order_for(combined.articulation):
                self._grippers = self._fuse(stock_set_action)
            (arm,), steps = self.arms.values(), self._grippers or ()
            is_plain = not overrides.overridden(arm.part, ["set_action"])
            if is_plain and isinstance(arm, PositionArm) and len(steps) == 1:
                self._both = gripper.ArmAndGripperStep(arm, steps[0], self._compiled)
            watched += [routes.SCALING_FUNCTIONS, (arm.part, ("set_action", "__class__"))]
            for name in combined.controllers.keys() - self.arms:
                watched += gripper.watched(combined.controllers[name])
        self.watch = Watch(watched, [step.tensors for step in self._grippers or ()])
        self.stock_set_action = stock_set_action
        if any(getattr(part, "_target_qpos", ()) is None for part in self._others.values()):
            self.watch.expire()  # That part has never been reset, and this step gives it targets.

    def _fuse(self, stock_set_action: StockStep) -> list[gripper.GripperStep] | None:
        if not all(map(gripper.is_plain, self._others.values())):
            return None
        ((arm_name, arm),), steps = self.arms.items(), []
        is_stock = overrides.is_stock(stock_set_action)
        reasons = routes.are_replaced([] if is_stock else ["CombinedController.set_action"])
        for name, part in self._others.items():
            reasons += gripper.changes_to(part, arm.placement.device)
            if not reasons:
                steps.append(gripper.GripperStep(self._combined, name, arm_name, arm))
                reasons += tuple(filter(None, [steps[-1].connect(self._compiled)]))
        if reasons not in self._announced:
            self._announced.add(reasons)
            warnings.warn(
                "ee_control leaves the robot's other controllers, such as its gripper's, to "
                f"ManiSkill's slower code, because {' and '.join(reasons)}.",
                stacklevel=1,
            )
        return None if reasons else steps

    def step(self, action: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Further arguments are from a later ManiSkill, and only its own code knows their use."""
        combined, arm = self._combined, next(iter(self.arms.values()))
        action = as_rows("The action", action, self.action_shape, arm.placement.device)
        if self._grippers is None or args or kwargs:
            with drives.writing_targets(combined.articulation):
                action = self._with_bad_rows_held(action.detach())
                return self.stock_set_action(combined, action, *args, **kwargs)
        if self._both is not None and self._both(action):
            return None
        arm_action = action
        for step in self._grippers:
            arm_action = step(action)
        return arm.part.set_action(arm_action)

    def _with_bad_rows_held(self, action: Tensor) -> Tensor:
        held = hold_bad_rows(self._combined, action)
        for name, arm in self.arms.items() if held is not action else ():
            if isinstance(arm, TorqueArm):  # It brakes for a NaN, and reports the row.
                is_bad = ~action.isfinite().all(dim=1, keepdim=True)
                held[:, slice(*self._combined.action_mapping[name])].masked_fill_(is_bad, math.nan)
        return held
