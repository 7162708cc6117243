"""``ee-control demo``: the same scripted pick with ee_control and with stock, side by side."""

from __future__ import annotations

import math
import statistics
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import ee_control.maniskill as plugin
from ee_control import Chain, Kinematics
from ee_control.cli import pictures
from ee_control.errors import InputError
from ee_control.machine import now
from ee_control.maniskill import cpu_batches, release, status
from ee_control.maniskill.arm import rotation_field

STEPS = 50
_DESCEND_AT, _CLOSE_AT, _LIFT_AT = 12, 22, 26
_HOVER_M = 0.05
_M_PER_UNIT = 0.1


def pick_action(env: Any, step: int) -> Tensor:
    """The ``(num_envs, 7)`` action for this step: hover, descend, close, carry to the goal."""
    hand, cube = env.agent.tcp.pose, env.cube.pose
    action = torch.zeros(env.num_envs, 7, device=env.device)
    action[:, 6] = 1.0 if step < _CLOSE_AT else -1.0
    if step >= _LIFT_AT:
        move = env.goal_site.pose.p - cube.p
    else:
        move = cube.p - hand.p
        if step < _DESCEND_AT:
            move[:, 2] += _HOVER_M
        # A cube looks the same every quarter turn, so take the nearest face.
        quarter = math.pi / 2
        turn = (_yaw(cube.q) - _yaw(hand.q) + quarter / 2) % quarter - quarter / 2
        action[:, 5] = turn / rotation_field.value_in(env.agent.controller.configs["arm"])
    action[:, :3] = move / _M_PER_UNIT
    return action.clamp(-1.0, 1.0)


def _yaw(quaternion: Tensor) -> Tensor:
    """The heading of a frame's x axis, in radians."""
    w, x, y, z = quaternion.unbind(-1)
    return torch.atan2(2 * (x * y + w * z), 1 - 2 * (y * y + z * z))


_EPISODES_ON_GPU, _EPISODES_ON_CPU = 256, 16
_MOST_IN_A_CPU_BATCH = 256  # Ours and stock's must fit in one process.
_has_gpu = torch.cuda.is_available


@dataclass
class _Record:
    backend: str
    successes: list[bool] = field(default_factory=list)
    errors_m: list[Tensor] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    first_pick: pictures.Pick = field(default_factory=pictures.Pick)


def run_demo(episodes: int | None, plot: Path | None = None, video: Path | None = None) -> None:
    """Print the comparison. ``plot`` and ``video`` are files for each controller's first pick."""
    pictures.check_can_save(plot, video)
    renders = video is not None
    if plugin.allow_missing_vulkan():
        if renders:
            raise InputError(
                "A video needs a Vulkan driver, and there is none. Install your GPU's, or Mesa's "
                "lavapipe, which needs no GPU. A plot needs no driver."
            )
        print("There is no Vulkan driver, so nothing is rendered.")
    env = _many_environments(episodes, renders)
    if env is None:
        env, resets, sim_backend = _make(1, "cpu", renders), episodes or _EPISODES_ON_CPU, "cpu"
    else:
        resets, sim_backend = 1, "gpu"
    records = {"ee_control": _run(env, resets, "ee_control")}
    plugin.unregister()
    try:
        with status.with_compiled_solver():
            records["stock"] = _run(_make(env.num_envs, sim_backend, renders), resets, "stock")
    except RuntimeError as problem:
        # ManiSkill 3.0.0b5 does on a GPU, with torch 2.0 or 2.1.
        print(f"Stock's controller failed: {str(problem).splitlines()[0]}")
    finally:
        plugin.register()
    print(_table(records))
    picks = {name: record.first_pick for name, record in records.items()}
    for path, save in ((plot, pictures.save_plot), (video, pictures.save_video)):
        if path is not None:
            save(picks, env.control_freq, path)
            print(f"Saved the first pick of {' and '.join(picks)} in {path}.")


def _many_environments(episodes: int | None, renders: bool) -> Any:
    """An environment on ManiSkill's many-environment path, or None. It says which, and why."""
    reason = "a video needs only one" if renders else "torch sees no CUDA GPU"
    if _has_gpu() and not renders:
        try:
            env = _make(episodes or _EPISODES_ON_GPU, "gpu", renders)
        except cpu_batches.GPU_FAILURES as problem:
            reason = f"PhysX's GPU simulation did not start ({problem.__cause__ or problem})"
        else:
            print(f"Running {env.num_envs} environments at once on {env.device}.")
            return env
    count = episodes or _EPISODES_ON_CPU
    if renders or count > _MOST_IN_A_CPU_BATCH or release.is_before(cpu_batches.SINCE):
        print(f"Running one environment at a time on the CPU: {reason}.")
        return None
    print(f"Running {count} environments at once in a CPU batch, without a GPU's speed: {reason}.")
    plugin.allow_cpu_batches()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "GPU physics did not start")
        return _make(count, "gpu", renders)


def _make(num_envs: int, sim_backend: str, renders: bool) -> Any:
    if not renders:
        return status.pick_cube(num_envs, sim_backend)
    # ManiSkill's default renderer needs CUDA. Its first releases have no other to ask for.
    on_cpu = {"render_backend": "cpu"} if release.state_only_arguments() and not _has_gpu() else {}
    return status.pick_cube(num_envs, sim_backend, {"render_mode": "rgb_array", **on_cpu})


def _run(env: Any, resets: int, label: str) -> _Record:
    arm = env.agent.controller.controllers["arm"]
    record = _Record(getattr(arm, "backend", "its own"))
    _measure(arm, record)
    with tqdm(total=resets * STEPS, desc=f"{label:>10}", unit="step") as progress:
        for seed in range(resets):
            env.reset(seed=seed)
            for step in range(STEPS):
                info = env.step(pick_action(env, step))[-1]
                if seed == 0:
                    record.first_pick.reached.append(arm.ee_pose_at_base.raw_pose[0].cpu())
                    if env.render_mode is not None:
                        record.first_pick.frames.append(env.render()[0].cpu())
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
        if hasattr(arm, "backend"):  # Ours holds the axes whose action is zero.
            goal = arm._target_pose
        else:
            goal = arm.compute_target_pose(arm.ee_pose_at_base, arm._preprocess_action(action))
        targeted = kinematics.pose(arm._target_qpos)
        record.errors_m.append((targeted[:, :3] - goal.p).norm(dim=1))
        if len(record.errors_m) <= STEPS:
            record.first_pick.commanded.append(goal.raw_pose[0].cpu())
            record.first_pick.targeted.append(targeted[0].cpu())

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
    notes = [
        "Tracking error: from the commanded position to where the joint targets put the hand.",
        "Controller time: the arm's set_action, median per step.",
    ]
    return "\n".join(["", *rows, "", *notes])
