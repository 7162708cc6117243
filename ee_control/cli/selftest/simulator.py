"""The self-test's checks inside ManiSkill, on real physics."""

from __future__ import annotations

import statistics
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from ee_control.cli.selftest.backends import (
    BUSY_CYCLES,
    NotRun,
    default_backend,
    refusing_to_wait,
    within,
)
from ee_control.errors import SimulatorImportError
from ee_control.machine import now

_ENVIRONMENTS_ON_GPU, _MOVES, _STEPS_TO_SETTLE, _TIMED_STEPS = 16, 4, 25, 30


def _start(device: torch.device) -> Any:
    """The plugin, with its default settings."""
    try:
        import ee_control.maniskill as plugin
        from ee_control.maniskill import status
    except SimulatorImportError as problem:
        raise NotRun(str(problem)) from None
    if reason := status.reason_not_to_start(on_gpu=device.type == "cuda"):
        raise NotRun(reason)
    plugin.configure(default_backend(device))
    return plugin


def _pick_cube(device: torch.device) -> Any:
    from ee_control.maniskill import status

    on_gpu = (_ENVIRONMENTS_ON_GPU, f"physx_cuda:{device.index}" if device.index else "gpu")
    env = status.pick_cube(*(on_gpu if device.type == "cuda" else (1, "cpu")))
    env.reset(seed=0)
    return closing(env)


def _actions(env: Any, count: int) -> Tensor:
    """``(count, num_envs, 7)``: of up to 4 cm and 0.04 rad per axis, and never down."""
    generator = torch.Generator().manual_seed(0)
    actions = 0.8 * (torch.rand(count, env.num_envs, 7, generator=generator) - 0.5)
    actions[..., 2] = actions[..., 2].abs()
    return actions.to(env.device)


def link_poses(device: torch.device) -> str:
    """The drives bring the simulator's own hand to the goal that ManiSkill's own code computes."""
    _start(device)
    misses = []
    with _pick_cube(device) as env:
        arm = env.agent.controller.controllers["arm"]
        for move, action in enumerate(_actions(env, _MOVES)):
            scaled = arm._preprocess_action(action[:, :6])
            goal = arm.compute_target_pose(arm.ee_pose_at_base, scaled)
            if device.type == "cuda" and move % 2:
                _set_action_on_a_busy_stream(env, action)
            else:
                env.step(action)
            for _ in range(_STEPS_TO_SETTLE):
                env.step(None)
            miss = goal.inv() * arm.ee_pose_at_base
            misses.append(torch.stack([miss.p.norm(dim=1), 2 * miss.q[:, 1:].norm(dim=1)], dim=1))
        metres, radians = torch.cat(misses).amax(dim=0).tolist()
        findings = within(5e-4, metres, "metres"), within(2e-3, radians, "radians")
        return f"{arm.backend}, PickCube with num_envs={env.num_envs}: {'; '.join(findings)}"


def _set_action_on_a_busy_stream(env: Any, action: Tensor) -> None:
    from ee_control.maniskill.simulator import drives

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), refusing_to_wait():
        torch.cuda._sleep(BUSY_CYCLES)
        env.agent.set_action(action)
    drives.apply_targets(env.scene)


def time_beside_stock(device: torch.device) -> str:
    """It reports, and fails for no time."""
    plugin = _start(device)
    from ee_control.maniskill import status

    ours, rows = _microseconds(device)
    finding = f"{default_backend(device)}, agent.set_action with num_envs={rows}"
    finding += f", median: {ours:,.0f} us"
    plugin.unregister()
    try:
        with status.with_compiled_solver():
            theirs = _microseconds(device)[0]
    except RuntimeError as problem:  # ManiSkill 3.0.0b5 does on a GPU, with torch 2.0 or 2.1.
        return f"{finding}; stock's failed: {str(problem).splitlines()[0]}"
    finally:
        plugin.register()
    return f"{finding}; stock's takes {theirs:,.0f} us, {theirs / ours:.0f} times as long"


def _microseconds(device: torch.device) -> tuple[float, int]:
    seconds = []
    with _pick_cube(device) as env:
        for action in _actions(env, _TIMED_STEPS):
            started = now(device)
            env.agent.set_action(action)
            seconds.append(now(device) - started)
        return 1e6 * statistics.median(seconds), env.num_envs
