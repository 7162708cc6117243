"""``ee-control doctor``: what is installed, and which backends work with it."""

from __future__ import annotations

import json
import statistics
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ee_control import Chain, Controller, EEControlError, Kinematics, cache
from ee_control.backends.chooser import BACKENDS
from ee_control.backends.fused import cpu, direct, nvrtc
from ee_control.machine import hardware, line, now, versions
from ee_control.processes import Failed, call_in_subprocess
from ee_control.robot.chain import cut_chain
from ee_control.robot.tree import Edge, Joint, Tree


def chain() -> Chain:
    """Seven joints that alternately roll and bend."""
    links = [f"link{index}" for index in range(8)]
    edges = [Edge(str(index), *links[index : index + 2]) for index in range(7)]

    def joint(name: str) -> Joint:
        child_in_parent = np.eye(4)
        child_in_parent[2, 3] = 0.2
        axis = (0.0, 1.0, 0.0) if int(name) % 2 else (0.0, 0.0, 1.0)
        return Joint("revolute", child_in_parent, axis, -2.8, 2.8)

    return cut_chain(Tree("The example arm", links, edges, joint), links[-1], None)


def commands(rows: int, device: str | torch.device) -> tuple[Tensor, Tensor]:
    """``(rows, 7)`` joints, and ``(rows, 6)`` moves that are in reach from them."""
    generator = torch.Generator().manual_seed(0)
    q = 0.6 + 0.4 * torch.rand(rows, 7, generator=generator)
    delta = 0.04 * (torch.rand(rows, 6, generator=generator) - 0.5)
    return q.to(device), delta.to(device)


def largest_error(
    kinematics: Kinematics, controller: Controller, q: Tensor, delta: Tensor
) -> float:
    """Of a Jacobian entry or a joint target, against ``torch`` in float64 on the CPU."""
    exact_q, exact_delta = q.cpu().double(), delta.cpu().double()
    exact = (
        Kinematics(chain(), "torch", dtype=torch.float64).jacobian(exact_q),
        Controller(chain(), "torch", dtype=torch.float64).step(exact_q, exact_delta),
    )
    answers = kinematics.jacobian(q), controller.step(q, delta)
    return float(torch.stack([(a.cpu() - b).abs().max() for a, b in zip(answers, exact)]).max())


_FORMAT_VERSION = 1
_ROWS, _REPEATS = 1024, 7


def run_doctor(as_json: bool) -> None:
    report = _examine()
    print(json.dumps(report, indent=1) if as_json else _as_text(report))


def _examine() -> dict[str, Any]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    devices = {
        "cpu": f"{hardware(torch.device('cpu'))}, {torch.get_num_threads()} threads",
        **{f"cuda:{index}": hardware(torch.device("cuda", index)) for index in gpus},
    }
    arm = chain()
    return {
        "format_version": _FORMAT_VERSION,
        "versions": versions(),
        "devices": devices,
        "compilers": {
            "c": _or_reason(lambda: cpu.compiler_version(cpu.find_compiler()).partition("\n")[0]),
            "nvrtc": _or_reason(lambda: nvrtc.load_nvrtc().version),
            "cache": str(cache.cache_directory()),
            "guard": direct.guard_status(),
        },
        "maniskill": _maniskill(),
        "rows": _ROWS,
        # One GPU speaks for all, and the others may be busy with someone's training.
        "backends": [_try(name, arm, device) for device in list(devices)[:2] for name in BACKENDS],
    }


def _or_reason(find: Callable[[], str]) -> str:
    try:
        return find()
    except EEControlError as reason:
        return str(reason)


def _maniskill() -> dict[str, str]:
    """From another process, because a broken simulator can take its process down."""
    try:
        return dict(call_in_subprocess("ee_control.maniskill.status", "describe"))
    except Failed as problem:
        return {
            "plugin": str(problem),
            **dict.fromkeys(("route", "vulkan", "physx_gpu"), "unknown"),
        }


def _try(name: str, arm: Chain, device: str) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": name, "device": device, "usable": False, "reason": None}
    try:
        kinematics, controller = Kinematics(arm, name, device), Controller(arm, name, device)
    except EEControlError as reason:
        return {**entry, "reason": str(reason), "error": None, "step_microseconds": None}

    q, delta = commands(_ROWS, device)
    error = largest_error(kinematics, controller, q, delta)
    seconds = []
    for _ in range(_REPEATS):
        started = now(q.device)
        controller.step(q, delta)
        seconds.append(now(q.device) - started)
    microseconds = 1e6 * statistics.median(seconds)
    return {**entry, "usable": True, "error": error, "step_microseconds": microseconds}


def _as_text(report: dict[str, Any]) -> str:
    lines = []
    for section in ("versions", "devices", "compilers", "maniskill"):
        lines.append(f"{section}:")
        lines += [line(label, text) for label, text in report[section].items()]
    lines.append(f"backends (7 joints, {report['rows']} rows, error against torch in float64):")
    for entry in report["backends"]:
        text = entry["reason"] or (
            f"usable; error {entry['error']:.1e}, {entry['step_microseconds']:,.0f} us a step"
        )
        lines.append(line(f"{entry['name']} on {entry['device']}", text))
    return "\n".join(lines)
