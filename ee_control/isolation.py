"""Call a function in another process, for code that could crash or hang this one."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
from typing import Any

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
