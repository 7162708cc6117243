"""The step of a whole robot whose arm is ours. On a GPU, none of it makes the host wait."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable

import torch
from mani_skill.agents.controllers import PassiveController
from torch import Tensor

from ee_control.maniskill import release
from ee_control.maniskill.gripper import GripperStep, has_simple_mimics, is_plain
from ee_control.maniskill.joint_actions import hold_bad_rows
from ee_control.maniskill.joints import as_rows, write_columns
from ee_control.maniskill.parts import arms_of

StockStep = Callable[[Any, Any], Any]


def set_action(stock_set_action: StockStep, combined: Any, action: Any) -> Any:
    """Wraps ``CombinedController.set_action``."""
    robot = _robot_of(combined)
    # Stock reports a wrong shape.
    if not robot.arms or getattr(action, "shape", None) != robot.action_shape:
        return stock_set_action(combined, action)
    return robot.step(combined, action, stock_set_action)


def before_simulation_step(stock: Callable[[Any], Any], combined: Any) -> Any:
    """Wraps that of ``CombinedController``. The arm hands on its own substep targets, but any
    other part's would not reach PhysX, which gets the buffer only once per control step."""
    robot = _robot_of(combined)
    if not (robot.arms and robot.others_interpolate() and release.many_path(combined.scene)):
        return stock(combined)
    with _writing_without_masks(combined.articulation):
        result = stock(combined)
    combined.scene.px.gpu_apply_articulation_target_position()
    return result


class JointTargets:
    """A ``CombinedController``'s ``_target_qpos``, in the order of its joints. Tasks read that of
    robots whose stock modes are one controller, and the modes that we add have several."""

    def __get__(self, combined: Any, owner: type | None = None) -> Tensor:
        if not arms_of(combined):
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
        parts = combined.controllers.items()
        self.arms: dict[Any, Any] = arms_of(combined)
        self.action_shape = (combined.scene.num_envs, *combined.single_action_space.shape)
        self._others = {
            name: part
            for name, part in parts
            if name not in self.arms and type(part) is not PassiveController
        }
        self._may_fuse = len(self.arms) == 1 and all(map(has_simple_mimics, self._others.values()))
        self._grippers: dict[tuple[str, bool, bool], GripperStep] = {}

    def others_interpolate(self) -> bool:
        return any(getattr(part.config, "interpolate", False) for part in self._others.values())

    def step(self, combined: Any, action: Any, stock_set_action: StockStep) -> None:
        arm_name, arm = next(iter(self.arms.items()))
        action = as_rows("The action", action, self.action_shape, arm._placement.device)
        if not (self._may_fuse and all(map(is_plain, self._others.values()))):
            with _writing_without_masks(combined.articulation):
                stock_set_action(combined, hold_bad_rows(combined, action.detach()))
            return
        arm_action = action
        for name, part in self._others.items():
            key = (name, part.config.use_delta, part.config.use_target)
            if key not in self._grippers:
                self._grippers[key] = GripperStep(combined, name, arm_name)
            arm_action = self._grippers[key](action)
        arm.set_action(arm_action)


@contextmanager
def _writing_without_masks(robot: Any) -> Iterator[None]:
    """Shadow the two methods through which any other controller sets its targets."""
    if not release.many_path(robot.scene):
        yield
        return

    def writer(method: str, buffer: str) -> Callable[..., None]:
        def write(targets: Any, joints: Any = None, joint_indices: Any = None) -> None:
            if isinstance(targets, Tensor) and isinstance(joint_indices, Tensor):
                write_columns(robot, getattr(robot.scene.px, buffer), targets, joint_indices)
            else:
                getattr(type(robot), method)(robot, targets, joints, joint_indices)

        return write

    buffers = {
        "set_joint_drive_targets": "cuda_articulation_target_qpos",
        "set_joint_drive_velocity_targets": "cuda_articulation_target_qvel",
    }
    shadows = {m: writer(m, buffer) for m, buffer in buffers.items() if m not in vars(robot)}
    vars(robot).update(shadows)
    try:
        yield
    finally:
        for method in shadows:
            delattr(robot, method)
