"""The default step on generated chains of growing length."""

from functools import partial

from benchmarks.checks import judge_targets
from benchmarks.contenders import Contender, ours
from benchmarks.levels import Level, Suite

LEVEL = Level(
    position=80,
    title="Controller.step by length of chain",
    error="Median error (mm)",
    contenders=lambda device: [
        Contender(f"{backend}, accurate", "ours", partial(ours.step, backend, "accurate"))
        for backend in ("fused", "torch")
    ],
    judge=judge_targets,
    full=(Suite(("chain9", "chain18", "chain35", "chain70"), (4096,)),),
    sizes=(4096,),
)
