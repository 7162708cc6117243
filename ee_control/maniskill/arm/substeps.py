"""Move an arm's drive targets in every substep, for a controller that has terms at that stage."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ee_control.backends.base import Kernel
from ee_control.control.substep import SubstepProgram
from ee_control.errors import InputError
from ee_control.maniskill.simulator import buffers, drives

if TYPE_CHECKING:
    from ee_control.maniskill.arm.position import PositionArm


class Substeps:
    """Calling it is one launch. It is good until the arm gets another controller."""

    def __init__(self, arm: PositionArm, program: SubstepProgram) -> None:
        self._arm, self._states = arm, program.states
        self._kernel: Kernel | None = None
        settings = arm.settings.now.changed
        own = " and ".join(x.param.name for x in program.terms.params if x.param.name in settings)
        if arm.part.config.interpolate:
            raise InputError(
                f"ee_control cannot honour {own} with interpolate=True, as both move the drive "
                "targets in each substep. Give up one or the other."
            )
        if arm.shift_wrapped_targets is not None:
            raise InputError(
                f"ee_control cannot honour {own} for a joint whose position jumps at ±2π. Make "
                "the environment in an end-effector mode, in which the joint counts on."
            )

    def __call__(self) -> None:
        arm, part = self._arm, self._arm.part
        if (targets := arm.store.get("q_target")) is None:
            return  # It has been neither reset nor given an action.
        shape, device = (arm.scene.num_envs, arm.arm.joints), arm.placement.device
        targets = buffers.as_rows("target_qpos", targets, shape, device)
        outputs = (self._kernel or self._connect())(targets, *arm.state(self._states).values())
        for state in self._states:
            arm.store.set(state.name, outputs[state.name])
        if arm.route.calls_setter:
            part.set_drive_targets(outputs["q_set"])
        if arm.is_gpu_sim:
            drives.apply_targets(arm.scene)

    def _connect(self) -> Kernel:
        """Only now, as a GPU's buffers do not exist while an arm is built."""
        arm, controller = self._arm, self._arm.controller
        self._kernel = buffers.connect(
            controller.compiled[-1],
            controller.values,
            arm.part.articulation,
            arm.arm.chain.joint_names,
            0 if arm.route.calls_setter else arm.arm.joints,
            arm.per_env_tensors(-1),
        )
        return self._kernel
