"""Times of calls that take turns, so that ratios hold on a machine whose speed drifts."""

from __future__ import annotations

import time

import torch

ROUNDS, TURN_SECONDS = 15, 0.02
_FEWEST_TURNS, _SECONDS_PER_CONTENDER = 3, 0.6


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def rounds_for(seconds_per_call):
    """The rounds in which a contender has a turn. A slow one has fewer, spread over the run."""
    turns = min(ROUNDS, max(_FEWEST_TURNS, int(_SECONDS_PER_CONTENDER / seconds_per_call)))
    return {int((turn + 0.5) * ROUNDS / turns) for turn in range(turns)}


def seconds_per_call(call, device):
    """The mean over one turn. The device is waited for only as the count of calls doubles."""
    calls, total, started = 1, 0, now(device)
    while True:
        for _ in range(calls):
            call()
        total += calls
        elapsed = now(device) - started
        if elapsed >= TURN_SECONDS:
            return elapsed / total
        calls = total
