"""Importing this module makes ManiSkill's end-effector control modes use ee_control."""

from __future__ import annotations

from ee_control.errors import SimulatorImportError


def _advice(problem: Exception) -> str:
    missing = str(problem.name) if isinstance(problem, ModuleNotFoundError) else ""
    if missing.startswith("mani_skill"):
        return 'Install ee_control with its "maniskill" extra.'
    if missing in ("six", "pkg_resources"):
        return "This SAPIEN does not declare all that it needs: pip install six 'setuptools<82'."
    if "shared object" in str(problem):
        return (
            "SAPIEN needs libX11, and OpenCV needs libGL and libglib "
            "(on Debian or Ubuntu: apt-get install libx11-6 libgl1 libglib2.0-0)."
        )
    return "Reinstalling mani-skill may help."


try:
    import mani_skill.envs  # noqa: F401  Registers ManiSkill's tasks.
except Exception as problem:
    raise SimulatorImportError(
        f"ManiSkill does not import: {problem}. {_advice(problem)}"
    ) from problem

from ee_control.maniskill.release import check_supported

check_supported()

from ee_control.maniskill.arm.lookup import arm_of
from ee_control.maniskill.conversions import action_to_joint_targets, joint_targets_to_action
from ee_control.maniskill.cpu_batches import allow_cpu_batches
from ee_control.maniskill.defaults import configure
from ee_control.maniskill.demos.moving import move_to_pose
from ee_control.maniskill.demos.recorded_settings import use_recorded_settings
from ee_control.maniskill.demos.tracking import action_to_follow
from ee_control.maniskill.format_wrapper import ActionFormatWrapper
from ee_control.maniskill.headless import allow_missing_vulkan
from ee_control.maniskill.modes import add_ee_modes
from ee_control.maniskill.mplib.replacement import replace_mplib
from ee_control.maniskill.patches.registration import register, unregister
from ee_control.maniskill.wrapper import DiagnosticsWrapper

__all__ = [
    "ActionFormatWrapper",
    "DiagnosticsWrapper",
    "action_to_follow",
    "action_to_joint_targets",
    "add_ee_modes",
    "allow_cpu_batches",
    "allow_missing_vulkan",
    "arm_of",
    "configure",
    "joint_targets_to_action",
    "move_to_pose",
    "register",
    "replace_mplib",
    "unregister",
    "use_recorded_settings",
]

register()
