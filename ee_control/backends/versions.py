"""The one table of torch versions on which a backend's package is known to fail.

A version that is not listed is not assumed to work: the chooser still tries it and checks it.
"""

from __future__ import annotations

import sys
from importlib import metadata, util
from typing import NamedTuple

import torch
from packaging.version import InvalidVersion, Version


class Rule(NamedTuple):
    package: str
    up_to: str
    """The newest release of the package that is known to have the fault."""
    first_torch: tuple[int, int]
    last_torch: tuple[int, int]
    fault: str
    evidence: str


_FAST_KINEMATICS_ADVICE = "Use another backend, or a CUDA build of torch 2.2 to 2.6."
RULES = (
    Rule(
        "fast_kinematics",
        up_to="0.2.2",
        first_torch=(2, 0),
        last_torch=(2, 1),
        fault='raises "The deleter and context arguments are mutually exclusive" in mid-step. '
        + _FAST_KINEMATICS_ADVICE,
        evidence="Its wheel has torch 2.2's layout of TensorMaker, where OptionalIntArrayRef grew "
        "from 16 to 24 bytes. The compatibility matrix reproduces the error.",
    ),
    Rule(
        "fast_kinematics",
        up_to="0.2.2",
        first_torch=(2, 7),
        last_torch=(2, 16),
        fault="fails at import. " + _FAST_KINEMATICS_ADVICE,
        evidence="Its wheel uses the C++ ABI from before C++11, which torch's wheels left at 2.7. "
        "The compatibility matrix reproduces the error.",
    ),
)


def installed_version(package: str) -> str | None:
    """Read without importing the package, which could crash the process."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def system_reasons() -> list[str]:
    if sys.platform != "win32":
        return []
    return ["ee_control does not support Windows; use Linux, for example under WSL 2."]


def package_reasons(package: str) -> list[str]:
    """Why an optional package cannot be used beside the installed torch."""
    if util.find_spec(package) is None:
        return [f"{package} is not installed; to use it, pip install {package}."]
    return known_faults(package, installed_version(package) or "0", torch.__version__)


def known_faults(package: str, version: str, torch_version: str) -> list[str]:
    try:
        # By release alone, so that 2.2.0a0+git1234 counts as 2.2 rather than as just before it.
        series, release = Version(torch_version).release[:2], Version(version).release
    except InvalidVersion:
        return []
    return [
        f"On torch {torch_version}, {package} {version} {rule.fault}"
        for rule in RULES
        if rule.package == package
        and release <= Version(rule.up_to).release
        and rule.first_torch <= series <= rule.last_torch
    ]
