"""``ee-control run``: an unchanged script or module, as ``python`` runs it, with the plugin on."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import util
from itertools import takewhile
from types import ModuleType

from ee_control.errors import InputError

USAGE = "ee-control run [--cpu-batches] [--replace-mplib] (SCRIPT | -m MODULE) [ARGS...]"
_FLAGS = ("--cpu-batches", "--replace-mplib")


def run_program(words: Sequence[str]) -> None:
    """Everything after the script or module belongs to it, and so does its exit status."""
    flags = list(takewhile(_FLAGS.__contains__, words))
    words = words[len(flags) :]
    is_module = words[:1] == ["-m"]
    target, *arguments = words[is_module:] or [""]
    if not target or target.startswith("-"):
        raise InputError(f"Name a script or a module: {USAGE}")
    if not is_module and not os.path.exists(target):
        raise InputError(f"There is no script {target!r}. For a module, put -m before its name.")
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))

    # This turns the plugin on.
    from ee_control.maniskill import allow_cpu_batches, replace_mplib, usage

    if "--replace-mplib" in flags:  # First, as looking for a module imports its packages.
        replace_mplib()
    if is_module and not _exists(target):
        raise InputError(f"There is no module {target!r}.")
    if "--cpu-batches" in flags:
        allow_cpu_batches()

    # Spawned workers name the program's classes by "__mp_main__", which multiprocessing has
    # already bound to this command's module. Unpickling their results would hang a Pool.
    alias = ModuleType("__mp_main__")
    vars(alias)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)
    sys.modules[alias.__name__] = alias

    sys.argv = [target, *arguments]
    with nullcontext() if {"-h", "--help"} & {*arguments} else usage.saying_if_unused():
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")


def _exists(module: str) -> bool:
    try:
        return util.find_spec(module) is not None
    except ModuleNotFoundError as problem:
        if module.startswith(f"{problem.name}."):
            return False
        raise
