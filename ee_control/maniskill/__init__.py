"""Importing this module makes ManiSkill's end-effector control modes use ee_control."""

from __future__ import annotations

from ee_control.errors import SimulatorImportError

try:
    import mani_skill.envs  # noqa: F401  Registers ManiSkill's tasks.
except ImportError as problem:
    _advice = (
        'Install ee_control with its "maniskill" extra.'
        if (problem.name or "").split(".")[0] == "mani_skill"
        else "SAPIEN needs libX11, and OpenCV needs libGL and libglib "
        "(on Debian or Ubuntu: apt-get install libx11-6 libgl1 libglib2.0-0)."
        if "shared object" in str(problem)
        else "Reinstalling mani-skill may help."
    )
    raise SimulatorImportError(f"ManiSkill does not import: {problem}. {_advice}") from problem

from ee_control.maniskill.defaults import configure
from ee_control.maniskill.headless import allow_missing_vulkan
from ee_control.maniskill.hooks import register, unregister

__all__ = ["allow_missing_vulkan", "configure", "register", "unregister"]

register()
