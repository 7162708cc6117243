"""A clock that counts a GPU's work too."""

import time

import torch


def now(device: torch.device) -> float:
    """Seconds, once the device has finished what was queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
