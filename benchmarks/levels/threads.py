"""The fused step on one CPU thread and on two, whatever ``--threads`` says."""

from contextlib import contextmanager
from functools import partial

import torch

from benchmarks.checks import judge_targets
from benchmarks.contenders import Contender, ours
from benchmarks.levels import Level, Suite


@contextmanager
def _threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _step(threads, robot, device):
    prepare = ours.step("fused", "accurate", robot, device)
    return lambda commands: prepare(commands)._replace(turn=partial(_threads, threads))


def contenders(device):
    if device.type != "cpu":
        return []
    return [
        Contender("fused, one thread", "ours", partial(_step, 1)),
        Contender("fused, two threads", "ours", partial(_step, 2)),
    ]


LEVEL = Level(
    position=70,
    title="Controller.step by threads",
    error="Median error (mm)",
    contenders=contenders,
    judge=judge_targets,
    full=(Suite(("panda",), (65_536,)),),
    baseline="fused, one thread",
    sizes=(65_536,),
)
