"""Compile a kernel with the system's C compiler, load it and call it."""

from __future__ import annotations

import ctypes
import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Callable

import torch

from ee_control.backends.fused.graph import statements_in
from ee_control.backends.fused.source import ENTRY_POINT
from ee_control.backends.supervision import run_process
from ee_control.cache import cache_directory, cached
from ee_control.errors import BackendError

# Never -ffast-math: it would remove the NaN checks and the exact range reduction.
_FLAGS = (
    *("-O2", "-std=gnu11", "-shared", "-fPIC", "-pthread", "-fopenmp-simd"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"),
)
_TUNING = {"x86_64": ("-march=native", "-mprefer-vector-width=512")}
# Ordering instructions to keep few values alive saves a tenth of a step in spills. Clang does that
# by itself, and does not know the flags.
_GCC_TUNING = ("-fschedule-insns", "-fsched-pressure")
# In a longer kernel most values live in memory whatever the compiler does, and its search for
# registers takes most of the time. These flags cut that to a fifth, and cost little speed.
_LONG_KERNEL_STATEMENTS = 20_000
_LONG_KERNEL_FLAGS = ("-DEE_LONG", "-O1")
_NO_CONFLICT_TABLE = "--param=ira-max-conflict-table-size=0"  # It pays from half that length on.
_GCC_LONG_KERNEL_FLAGS = (
    "-fexpensive-optimizations",  # Has fused multiply-add, on which the range reduction relies.
    *(_NO_CONFLICT_TABLE, "-ftrack-macro-expansion=0"),
    # A trace has no repeats and no pointers, so these passes find little.
    *("-fno-tree-pta", "-fno-tree-fre", "-fno-tree-dominator-opts", "-fno-dse"),
    *("-fno-forward-propagate", "-fno-move-loop-invariants"),
)
# Starting a thread costs about as much as a few hundred rows.
_ROWS_PER_THREAD = 1024


def find_compiler() -> tuple[str, ...]:
    """The compiler's command: ``CC`` if that is set, else the first usual one on the path."""
    chosen = os.environ.get("CC", "").strip()
    try:
        commands = [shlex.split(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError as problem:
        raise BackendError(f"CC={chosen!r} is not a command: {problem}.") from None
    for program, *arguments in commands:
        path = shutil.which(program)
        if path is not None:
            return (path, *arguments)
    tried = f"CC is {chosen!r}" if chosen else "tried cc, gcc and clang"
    raise BackendError(
        f"No C compiler was found ({tried}). Install GCC or Clang, or set CC to one."
    )


def launcher(source: str) -> Callable[[bytes, int], None]:
    """A function that runs ``source`` on a packed ``ee_call`` with the given number of rows."""
    compiler = find_compiler()
    command = (*compiler, *_FLAGS, *_TUNING.get(platform.machine(), ()))
    version = compiler_version(compiler)
    is_gcc = "Free Software Foundation" in version
    if statements_in(source) > _LONG_KERNEL_STATEMENTS:
        command += (*_LONG_KERNEL_FLAGS, *(_GCC_LONG_KERNEL_FLAGS if is_gcc else ()))
    elif is_gcc:
        command += _GCC_TUNING
        command += (_NO_CONFLICT_TABLE,) * (statements_in(source) > _LONG_KERNEL_STATEMENTS / 2)
    identity = (source, *command, version, _processor())
    function = _load(cached(identity, lambda: _compile(command, source)))

    def launch(call: bytes, rows: int) -> None:
        if rows < _ROWS_PER_THREAD:
            function(call, 1)
        else:
            function(call, min(rows // _ROWS_PER_THREAD, torch.get_num_threads()))

    return launch


def _compile(command: Sequence[str], source: str) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="ee_control") as folder:
            c_file, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
            c_file.write_text(source, encoding="utf-8")
            # Its own temporary files go there too, as it cannot remove them when it is killed.
            _run(
                [*command, str(c_file), "-o", str(library), "-lm"], {**os.environ, "TMPDIR": folder}
            )
            return library.read_bytes()
    except OSError as problem:
        raise BackendError(f"Compiling failed: {problem}. Check CC and TMPDIR.") from None


def _run(command: Sequence[str], environment: Mapping[str, str] | None = None) -> str:
    try:
        done = run_process(command, environment)
    except OSError as problem:
        raise BackendError(f"The C compiler {command[0]} did not run: {problem}") from None
    if done.returncode != 0:
        raise BackendError(
            f"The C compiler {command[0]} failed with status {done.returncode}. "
            f"Set CC to a working GCC or Clang. {done.stderr.strip()[:1000]}".rstrip()
        )
    return done.stdout


@cache
def compiler_version(compiler: tuple[str, ...]) -> str:
    return _run([*compiler, "--version"])


@cache
def _processor() -> str:
    """What ``-march=native`` depends on. Cluster nodes share a home but not an instruction set."""
    try:
        first_core = Path("/proc/cpuinfo").read_text(errors="replace").split("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    wanted = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part")
    lines = [line for line in first_core.splitlines() if line.startswith(wanted)]
    return "\n".join([platform.machine(), *lines])


@cache
def _load(binary: bytes) -> Any:
    """Load from a private copy: a mapped cache file that someone truncates would crash us."""
    problems = []
    # The second place is for systems that forbid executing from the temporary directory.
    for parent in (None, cache_directory()):
        try:
            with tempfile.TemporaryDirectory(prefix="ee_control", dir=parent) as folder:
                path = Path(folder, "kernel.so")
                path.write_bytes(binary)
                function = getattr(ctypes.CDLL(str(path)), ENTRY_POINT)
        except (OSError, AttributeError) as problem:
            problems.append(str(problem))
        else:
            # Bytes and a small int need no argtypes, and those double the cost of a call.
            function.restype = None
            return function
    raise BackendError(
        f"The compiled kernel did not load ({'; '.join(problems)}). "
        "Set TMPDIR to a directory that allows executing."
    )
