"""This process among others: calls in a child, signals from a parent, and ``torchrun``'s ranks."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_TIMEOUT_S = 120
# Native libraries print to standard output too, so the result's line is marked.
_MARK = "ee_control result: "
_CHILD = f"""
import importlib, json, sys
sys.path[:], module, function, arguments = json.load(sys.stdin)
try:
    answer = [None, getattr(importlib.import_module(module), function)(*arguments)]
except Exception as problem:
    answer = [type(problem).__name__ + ": " + str(problem), None]
print("\\n" + {_MARK!r} + json.dumps(answer), flush=True)
"""


class Failed(Exception):
    """The function raised, crashed or hung. The message is one line that says which."""


def call_in_subprocess(module: str, function: str, *arguments: Any) -> Any:
    """The arguments and the result travel as JSON."""
    request = json.dumps([list(map(str, sys.path)), module, function, arguments])
    try:
        done = subprocess.run(
            [sys.executable, "-c", _CHILD],
            input=request,
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise Failed(f"no answer in {_TIMEOUT_S} s") from None
    except OSError as problem:
        raise Failed(str(problem)) from None
    if done.returncode < 0:
        raise Failed(f"the process died: {signal.strsignal(-done.returncode)}")
    if done.returncode != 0 or _MARK not in done.stdout:
        last_words = done.stderr.strip().rpartition("\n")[2]
        raise Failed(f"the process exited with status {done.returncode}. {last_words}".rstrip())
    error, result = json.loads(done.stdout.rpartition(_MARK)[2].splitlines()[0])
    if error is not None:
        raise Failed(error.splitlines()[0])
    return result


@contextmanager
def ending_as_by_ctrl_c() -> Iterator[None]:
    """So that a job scheduler's SIGTERM, or a closed terminal, also removes unfinished files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, x)]
    # One that is ignored, as under nohup, stays so.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    """A closing terminal sends two signals, and the second must not stop the cleaning up."""
    if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
        raise KeyboardInterrupt


def rank_count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if rank_count() > 1 else 0


def local_rank() -> int:
    """Among this machine's ranks."""
    return int(os.environ.get("LOCAL_RANK", 0))


def gpu_index() -> int:
    """A machine's ranks take its GPUs in turn."""
    return local_rank() % torch.cuda.device_count()


def sim_backend() -> str:
    """ManiSkill's name for GPU simulation on this rank's GPU."""
    return f"physx_cuda:{gpu_index()}" if rank_count() > 1 else "gpu"


def share_of_rank(seeds: range) -> range:
    """This rank's part. No two ranks have a seed in common."""
    return seeds[rank() :: rank_count()]
