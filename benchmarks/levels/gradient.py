"""A step, then the gradient of a weighted sum of its targets with respect to both inputs."""

from functools import cache, partial

import numpy as np
import torch

from benchmarks.checks import judge_targets
from benchmarks.contenders import Contender, Entry, ours, stock
from benchmarks.levels import BOTH_WORKLOADS, Level, Suite, Verdict
from benchmarks.reference import as_array, landed, split_pose

_CHECKED = slice(-64, None)
_DAMPED_GAP = 0.5
FORWARD_ONLY = "fused, accurate, forward only"


def preset_of(name):
    """Stock computes the same function as ``maniskill_gpu``."""
    return "accurate" if "accurate" in name else "maniskill_gpu"


def differentiable_step(name, robot, device):
    """The function from ``(q, delta)`` to targets of the contender with this name."""
    if name == "stock":
        solver = stock.solver(robot, device, batched=True)
        return lambda q, delta: solver.compute_ik(delta, q, is_delta_pose=True)
    settings = {"gradient": "implicit"} if _is_implicit(name) else {}
    return ours.controller(name.split(",")[0], preset_of(name), robot, device, **settings).step


def _is_implicit(name):
    return name.endswith("implicit")


def _weights(name, robot, commands):
    """``(rows, N)`` in float64 on the CPU: the gradient of the loss with respect to the targets."""
    rows, joints = commands.q.shape
    weights = torch.linspace(1, -1, joints, dtype=torch.float64).repeat(rows, 1)
    if _is_implicit(name):
        # It is exact for a loss on the tip's pose, and approximate in the null space.
        q, delta = (x[_CHECKED].cpu().double() for x in (commands.q, commands.delta))
        jacobian = robot.reference.jacobian(_twin("accurate", robot).step(q, delta))
        weights[_CHECKED] = torch.tensor(np.linspace(1, -1, 6) @ jacobian)
    return weights


@cache
def _twin(preset, robot):
    """In float64, since differences in float32 are mostly rounding."""
    return ours.controller("torch", preset, robot, "cpu", dtype=torch.float64)


def _load(name, robot, device):
    step = differentiable_step(name, robot, device)

    def prepare(commands):
        delta = ours.delta_for(preset_of(name), commands)
        inputs = [x.detach().requires_grad_() for x in (commands.q, delta)]
        weights = _weights(name, robot, commands).to(commands.q)
        return Entry(
            lambda: torch.autograd.grad(step(*inputs), inputs, weights), partial(torch.cat, dim=1)
        )

    return prepare


def contenders(device):
    variants = (*ours.PRESETS, "accurate, implicit")
    names = [f"{backend}, {variant}" for backend in ("fused", "torch") for variant in variants]
    return [
        *(Contender(name, "ours", partial(_load, name)) for name in names),
        Contender(FORWARD_ONLY, "ours", partial(ours.step, "fused", "accurate")),
        Contender("stock", "stock", partial(_load, "stock")),
    ]


def _finite_differences(name, robot, commands):
    """``(rows, N + 6)``"""
    twin, delta = _twin(preset_of(name), robot), ours.delta_for(preset_of(name), commands)
    inputs = torch.cat([commands.q, delta], dim=1)[_CHECKED]
    nudges = 1e-6 * torch.eye(inputs.shape[1], dtype=torch.float64)
    above, below = (inputs.cpu().double()[:, None] + sign * nudges for sign in (1, -1))
    change = twin.step(above[..., :-6], above[..., -6:]) - twin.step(
        below[..., :-6], below[..., -6:]
    )
    return ((change * _weights(name, robot, commands)[_CHECKED, None]).sum(2) / 2e-6).numpy()


def judge(contender, robot, commands, gradient):
    if contender.name == FORWARD_ONLY:
        return Verdict(None, judge_targets(contender, robot, commands, gradient).problem)
    expected = _finite_differences(contender.name, robot, commands)
    gaps = np.linalg.norm(as_array(gradient[_CHECKED]) - expected, axis=1)
    gaps /= np.linalg.norm(expected, axis=1)
    if _is_implicit(contender.name):
        # Out of reach it is damped on purpose, so there it need only point the same way.
        q, goal = commands.q[_CHECKED], commands.goal[_CHECKED]
        best = robot.reference.errors(robot.reference_targets(q, goal), split_pose(goal))
        allowed = np.where(landed(*best), 0.01, _DAMPED_GAP)
    else:
        allowed = 0.01
    # Not every row: there is no derivative where a limit or a rejection switches.
    share = np.mean(gaps < allowed)
    right = share >= 0.95 and bool(gradient.isfinite().all())
    problem = f"{share:.0%} of rows agree with finite differences, or one is not finite."
    return Verdict(float(np.median(gaps)), "" if right else problem)


LEVEL = Level(
    position=50,
    title="Controller.step, forward and backward",
    error="Median relative error",
    contenders=contenders,
    judge=judge,
    full=(Suite(("panda",), (16, 4096), workloads=BOTH_WORKLOADS),),
    workloads=BOTH_WORKLOADS,
)
