"""``ee-control demo``: the same scripted pick with ee_control and with stock, side by side."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from typing import Any
from zipfile import BadZipFile

import torch
from torch import Tensor
from tqdm import tqdm

import ee_control.maniskill as plugin
from ee_control import Chain, Kinematics
from ee_control.cli import pick
from ee_control.cli.timing import now
from ee_control.maniskill import release

_EPISODES_ON_GPU, _EPISODES_ON_CPU = 256, 16
_has_gpu = torch.cuda.is_available


@dataclass
class _Record:
    backend: str
    successes: list[bool] = field(default_factory=list)
    errors_m: list[Tensor] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


def run_demo(episodes: int | None) -> None:
    if plugin.allow_missing_vulkan():
        print("There is no Vulkan driver, so nothing is rendered.")
    env = _many_environments(episodes or _EPISODES_ON_GPU)
    if env is None:
        env, resets, sim_backend = _make(1, "cpu"), episodes or _EPISODES_ON_CPU, "cpu"
    else:
        print(f"Running {env.num_envs} environments at once on {env.device}.")
        resets, sim_backend = 1, "gpu"
    records = {"ee_control": _run(env, resets, "ee_control")}
    plugin.unregister()
    try:
        records["stock"] = _run(_make(env.num_envs, sim_backend), resets, "stock")
    except RuntimeError as problem:
        # ManiSkill 3.0.0b5 does on a GPU, with torch 2.0 or 2.1.
        print(f"Stock's controller failed: {str(problem).splitlines()[0]}")
    finally:
        plugin.register()
    print(_table(records))


def _many_environments(count: int) -> Any:
    """A GPU environment; or None, having said why."""
    reason = "torch sees no CUDA GPU"
    if _has_gpu():
        try:
            return _make(count, "gpu")
        except (RuntimeError, OSError, BadZipFile) as problem:
            # SAPIEN downloads and unzips PhysX's GPU library at first use.
            reason = f"PhysX's GPU simulation did not start ({problem})"
    print(f"Running one environment at a time on the CPU: {reason}.")
    return None


def _make(num_envs: int, sim_backend: str) -> Any:
    import gymnasium  # After the plugin, whose error says what to install.

    return gymnasium.make(
        "PickCube-v1",
        obs_mode="state",
        control_mode="pd_ee_delta_pose",
        num_envs=num_envs,
        sim_backend=sim_backend,
        **release.state_only_arguments(),
    ).unwrapped


def _run(env: Any, resets: int, label: str) -> _Record:
    arm = env.agent.controller.controllers["arm"]
    record = _Record(getattr(arm, "backend", "its own"))
    _measure(arm, record)
    with tqdm(total=resets * pick.STEPS, desc=f"{label:>10}", unit="step") as progress:
        for seed in range(resets):
            env.reset(seed=seed)
            for step in range(pick.STEPS):
                info = env.step(pick.pick_action(env, step))[-1]
                progress.update()
            record.successes += info["success"].tolist()
    env.close()
    return record


def _measure(arm: Any, record: _Record) -> None:
    """Record how long each of the arm's actions takes, and where its joint targets put the hand."""
    chain = Chain.from_urdf(arm.config.urdf_path, arm.config.ee_link)
    kinematics = Kinematics(chain, backend="torch", device=arm.device)
    set_action = arm.set_action

    def measured(action: Tensor) -> None:
        started = now(arm.device)
        set_action(action)
        record.seconds.append(now(arm.device) - started)
        goal = arm.compute_target_pose(arm.ee_pose_at_base, arm._preprocess_action(action))
        record.errors_m.append((kinematics.pose(arm._target_qpos)[:, :3] - goal.p).norm(dim=1))

    arm.set_action = measured


def _table(records: dict[str, _Record]) -> str:
    labels = (
        "",
        "success rate",
        "backend",
        "tracking error, median",
        "tracking error, worst",
        "controller time",
    )
    columns = []
    for name, record in records.items():
        errors_mm = 1e3 * torch.cat(record.errors_m)
        columns.append(
            (
                name,
                f"{sum(record.successes)}/{len(record.successes)}",
                record.backend,
                f"{errors_mm.median():.4f} mm",
                f"{errors_mm.max():.4f} mm",
                f"{1e6 * statistics.median(record.seconds):.0f} us",
            )
        )
    rows = [
        f"{label:<24}" + "".join(f"{cell:>14}" for cell in cells)
        for label, *cells in zip(labels, *columns)
    ]
    notes = (
        "Tracking error: from the commanded position to where the joint targets put the hand.",
        "Controller time: the arm's set_action, median per step.",
    )
    return "\n".join(["", *rows, "", *notes])
