"""Apply the table of patches, in this process and in the workers that it spawns."""

from __future__ import annotations

import os
import warnings
from typing import Any

from ee_control.errors import SimulatorImportError
from ee_control.maniskill import cpu_batches, defaults, headless, release
from ee_control.maniskill.patches.patch import Applied, Patch
from ee_control.maniskill.patches.table import TABLE
from ee_control.maniskill.usage import inherited_by_workers

_applied: list[Applied] = []


def register() -> None:
    """Make controllers built from now on use ee_control. Importing the plugin calls this.

    If ManiSkill lacks something that must be patched, this raises and changes nothing.
    """
    if _applied:
        return
    usable: list[Patch] = []
    for group in TABLE:
        missing = [str(patch) for patch in group.patches if patch.is_missing()]
        problem = f"ManiSkill {release.VERSION} has no {' and no '.join(missing)}"
        if not missing:
            usable += group.patches
        elif group.required:
            raise SimulatorImportError(
                f"{problem}, which ee_control needs to {group.purpose}. {release.ADVICE}"
            )
        elif group.is_expected():
            warnings.warn(f"{problem}, so ee_control cannot {group.purpose}.", stacklevel=2)
    for patch in usable:
        _applied.extend(patch.apply())
    inherited_by_workers()[__name__] = _Inheritance()


def unregister() -> None:
    """Make controllers built from now on stock's again. Reconfiguring builds new ones.

    A patch that another library has put on top of one of ours stays.
    """
    while _applied:
        _applied.pop().undo()
    inherited_by_workers().pop(__name__, None)


class _Inheritance:
    """Unpickling this turns the plugin on. A worker would otherwise silently use stock whenever
    the import sits under a ``__main__`` guard, or came from ``ee-control run``."""

    def __reduce__(self) -> tuple[Any, ...]:
        # The settings too, since a fork server's environment dates from its start.
        settings = os.environ.get(defaults.VARIABLE, "")
        return _inherit, (settings, headless.uses_inert_classes(), cpu_batches.are_allowed())


def _inherit(settings: str, without_vulkan: bool, with_cpu_batches: bool) -> _Inheritance:
    register()
    os.environ[defaults.VARIABLE] = settings
    if without_vulkan:
        headless.allow_missing_vulkan()
    if with_cpu_batches:
        cpu_batches.allow_cpu_batches()
    return _Inheritance()
