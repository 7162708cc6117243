"""``ee-control selftest``: whether the installed package gives right answers on this machine."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable, NamedTuple

import torch

from ee_control import machine
from ee_control.backends.chooser import BACKENDS
from ee_control.cli.selftest import backends, simulator
from ee_control.cli.selftest.backends import CheckFailed, NotRun
from ee_control.errors import InputError
from ee_control.machine import hardware
from ee_control.processes import Failed, call_in_subprocess
from ee_control.tensors import Placement

_FORMAT_VERSION = 1
_PASSED, _FAILED, _NOT_RUN = "passed", "failed", "not run"


class _Check(NamedTuple):
    function: Callable[[torch.device], str]
    """Returns what it measured, or raises."""
    device_types: tuple[str, ...] = ()
    """Those on which it means something; none for all."""


def _of_the_kernel(check: Callable[[torch.device], str], *device_types: str) -> _Check:
    return _Check(partial(backends.of_the_kernel, check), device_types)


CHECKS = {
    **{f"{name} accuracy": _Check(partial(backends.accuracy, name)) for name in BACKENDS},
    "gradients": _of_the_kernel(backends.gradients),
    "stream order": _of_the_kernel(backends.stream_order, "cuda"),
    "graph capture": _of_the_kernel(backends.graph_capture, "cuda"),
    "synchronisation": _of_the_kernel(backends.synchronisation, "cuda"),
    "physx_cuda link poses": _of_the_kernel(simulator.link_poses, "cuda"),
    "physx_cpu link poses": _of_the_kernel(simulator.link_poses, "cpu"),
    "time beside stock": _of_the_kernel(simulator.time_beside_stock, "cpu", "cuda"),
}


def run_selftest(device_name: str | None, as_json: bool) -> int:
    """Print the report, and return the exit status. By default the device is a GPU if any."""
    device_name = device_name or ("cuda" if torch.cuda.is_available() else "cpu")
    versions, results = machine.versions(), []
    if not as_json:
        print("versions:", *(machine.line(*entry) for entry in versions.items()), sep="\n")
        print(f"checks on {device_name}:", flush=True)
    for result in _results(device_name):
        results.append(result)
        if not as_json:
            text = f"{result['status']}: {result['detail']}"
            print(machine.line(result["name"], text), flush=True)
    counts = Counter(result["status"] for result in results)
    if as_json:
        report = {"format_version": _FORMAT_VERSION, "versions": versions, "device": device_name}
        print(json.dumps({**report, "passed": not counts[_FAILED], "checks": results}, indent=1))
    else:
        print(", ".join(f"{counts[status]} {status}" for status in (_PASSED, _FAILED, _NOT_RUN)))
    return int(counts[_FAILED] > 0)


def _results(device_name: str) -> Iterator[dict[str, Any]]:
    def result(name: str, status: str, detail: str, seconds: float = 0.0) -> dict[str, Any]:
        return {"name": name, "status": status, "detail": detail, "seconds": round(seconds, 1)}

    try:
        device = Placement(device_name, torch.float32).device
    except InputError as problem:
        yield result("device", _FAILED, str(problem))
        yield from (result(name, _NOT_RUN, "The device cannot be used.") for name in CHECKS)
        return
    yield result("device", _PASSED, hardware(device))
    for name, check in CHECKS.items():
        if check.device_types and device.type not in check.device_types:
            yield result(name, _NOT_RUN, f"It needs --device {' or '.join(check.device_types)}.")
            continue
        started = time.perf_counter()
        try:
            # A CUDA error or a crash spoils a process for good.
            status, detail = call_in_subprocess(__name__, "run_check", name, str(device))
        except Failed as problem:
            status, detail = _FAILED, str(problem)
        yield result(name, status, detail, time.perf_counter() - started)


def run_check(name: str, device_name: str) -> tuple[str, str]:
    """Its status and what it found. It may change torch's and ManiSkill's global state."""
    device = torch.device(device_name)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return _PASSED, CHECKS[name].function(device)
    except NotRun as reason:
        return _NOT_RUN, str(reason)
    except CheckFailed as problem:
        return _FAILED, str(problem)
    except Exception as problem:
        return _FAILED, f"{type(problem).__name__}: {problem}"
