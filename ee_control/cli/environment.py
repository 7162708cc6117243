"""What is installed, for the top of a report."""

from __future__ import annotations

import platform
import textwrap

import torch

from ee_control.backends.versions import installed_version, system_reasons

_PACKAGES = (
    *("ee-control", "numpy", "mani-skill", "sapien", "gymnasium"),
    *("pytorch-kinematics", "fast-kinematics"),
)


def versions() -> dict[str, str | None]:
    """None for a package that is not installed."""
    return {
        "system": ". ".join([platform.platform(), *system_reasons()]),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{package: installed_version(package) for package in _PACKAGES},
    }


def line(label: str, text: str | None) -> str:
    """One entry of a report, wrapped."""
    first, others = f"  {label:<29}", " " * 31
    return textwrap.fill(
        text or "not installed", 100, initial_indent=first, subsequent_indent=others
    )
