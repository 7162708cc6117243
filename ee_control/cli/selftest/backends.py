"""The self-test's checks of the backends, which need no simulator."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable

import torch
from torch import Tensor

from ee_control import Controller, FallbackWarning, Kinematics
from ee_control.backends.chooser import BACKENDS
from ee_control.backends.fused import cpu, nvrtc
from ee_control.cli import doctor
from ee_control.errors import BackendError


class NotRun(Exception):
    """This machine lacks what the check needs. The message says what."""


class CheckFailed(Exception):
    """An answer was wrong."""


def within(limit: float, value: float, what: str) -> str:
    """The finding in words. It raises if ``value`` is over ``limit``, or NaN."""
    finding = f"{what} {value:.1e} (limit {limit:.0e})"
    if not value <= limit:
        raise CheckFailed(finding)
    return finding


_ROWS = 1000  # Not a whole number of vectors or of blocks.
BUSY_CYCLES = 200_000_000  # A tenth of a second, so that work which does not wait comes too soon.


def _require(backend: str, device: torch.device) -> None:
    """What is not installed is no failure. What is installed must work."""
    if reasons := BACKENDS[backend].reasons_not_to_run(device, torch.float32):
        raise NotRun(" ".join(reasons))
    if backend == "fused":
        try:
            nvrtc.load_nvrtc() if device.type == "cuda" else cpu.find_compiler()
        except BackendError as reason:
            raise NotRun(str(reason)) from None


def of_the_kernel(check: Callable[[torch.device], str], device: torch.device) -> str:
    """For a check that also runs on ``torch``. Passing there says nothing about the kernel."""
    finding = check(device)
    try:
        _require("fused", device)
    except NotRun as reason:
        raise NotRun(f"fused was not checked. {reason} Without it: {finding}") from None
    return finding


def default_backend(device: torch.device) -> str:
    """By name, so that a kernel that fails cannot fall back unnoticed."""
    try:
        _require("fused", device)
    except NotRun:
        return "torch"
    return "fused"


def _own_controllers(device: torch.device) -> Iterator[Controller]:
    for backend in dict.fromkeys((default_backend(device), "torch")):
        yield Controller(doctor.chain(), backend, device)


def accuracy(backend: str, device: torch.device) -> str:
    _require(backend, device)
    torch.set_float32_matmul_precision("high")  # TF32, as training scripts turn it on.
    arm = doctor.chain()
    objects = Kinematics(arm, backend, device), Controller(arm, backend, device)
    error = doctor.largest_error(*objects, *doctor.commands(_ROWS, device))
    return within(2e-4, error, "largest error against float64")


def gradients(device: torch.device) -> str:
    """Of a weighted sum of the joint targets, against central differences in float64."""
    given = torch.cat(doctor.commands(64, "cpu"), dim=1)
    weights, offsets = torch.linspace(1, 2, 7), 1e-5 * torch.eye(13, dtype=torch.float64)[:, None]
    exact = Controller(doctor.chain(), "torch", dtype=torch.float64)
    above, below = (exact.step(*(given + x).split([7, 6], dim=-1)) for x in (offsets, -offsets))
    expected = ((above - below) * weights).sum(dim=-1).T / 2e-5
    findings = []
    for controller in _own_controllers(device):
        leaf = given.to(device).detach().requires_grad_()
        loss = (controller.step(*leaf.split([7, 6], dim=1)) * weights.to(device)).sum()
        with warnings.catch_warnings():
            warnings.simplefilter("error", FallbackWarning)  # Or the reference would stand in.
            (found,) = torch.autograd.grad(loss, leaf)
        error = ((found.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max()
        findings.append(within(1e-2, float(error), f"{controller.backend}: relative error"))
    return "; ".join(findings)


def _expect_same(controller: Controller, found: Tensor, expected: Tensor, when: str) -> str:
    if not torch.equal(found, expected):
        raise CheckFailed(f"{controller.backend} gives other targets {when}.")
    return controller.backend


def stream_order(device: torch.device) -> str:
    (q, delta), names = doctor.commands(_ROWS, device), []
    for controller in _own_controllers(device):
        expected, late = controller.step(q, delta), torch.zeros_like(delta)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            found = controller.step(q, late.copy_(delta))
        torch.cuda.synchronize()
        names.append(_expect_same(controller, found, expected, "on a busy stream"))
    return f"{' and '.join(names)}: a step waits for its inputs on a busy stream"


def graph_capture(device: torch.device) -> str:
    (q, delta), names = doctor.commands(_ROWS, device), []
    for controller in _own_controllers(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = controller.step(q, delta)
        delta.neg_()
        graph.replay()
        names.append(_expect_same(controller, found, controller.step(q, delta), "in a graph"))
    return f"{' and '.join(names)}: a captured step replays on new inputs"


def synchronisation(device: torch.device) -> str:
    (q, delta), names = doctor.commands(_ROWS, device), []
    delta[0] = math.nan
    for controller in _own_controllers(device):
        with refusing_to_wait():
            found = controller.step(q, delta)
        names.append(_expect_same(controller, found[0], q[0], "than the start for a NaN"))
    return f"{' and '.join(names)}: a step never makes the host wait"


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
