"""``ee-control record``: scripted demonstrations as a ManiSkill trajectory file.

Under ``torchrun``, each rank records its share of the seeds in a file of its own.
"""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

import gymnasium as gym
import torch
from tqdm import tqdm

import ee_control.maniskill as plugin
from ee_control import processes
from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill import cpu_batches, release
from ee_control.maniskill.demos import recorder
from ee_control.maniskill.demos.trajectories import draft_folder
from ee_control.processes import ending_as_by_ctrl_c

Policy = Callable[[Any], None]
_SEEDS_END = 2**32  # NumPy's generators take no larger one.
_has_gpu = torch.cuda.is_available


def _make_env(task: str, control_mode: str, num_envs: int, render_backend: str | None) -> Any:
    """``num_envs`` environments on a GPU; where that does not start, one on the CPU."""
    arguments: dict[str, Any] = {"obs_mode": "state", "control_mode": control_mode}
    arguments.update(release.state_only_arguments())
    if render_backend is not None:
        arguments["render_backend"] = render_backend
    if task == "PegInsertionSide-v1":
        # Its seed also chooses the peg's size, which a batch would otherwise keep for ever.
        arguments["reconfiguration_freq"] = 1
    if num_envs > 1:
        if not (_has_gpu() or cpu_batches.are_allowed()):
            reason = "torch sees no CUDA GPU"
        elif release.is_before("3.0.0b20"):
            reason = "a seed for each environment needs ManiSkill 3.0.0b20 or later"
        else:
            try:
                if processes.rank_count() > 1:
                    torch.cuda.set_device(processes.gpu_index())
                backend = processes.sim_backend()
                return gym.make(task, num_envs=num_envs, sim_backend=backend, **arguments)
            except cpu_batches.GPU_FAILURES as problem:
                reason = f"the GPU simulation did not start ({problem.__cause__ or problem})"
        print(f"Recording one episode at a time on the CPU: {reason}.")
    return gym.make(task, sim_backend="cpu", **arguments)


def _policies_in(source: str) -> Mapping[str, Policy]:
    """An error in the user's own code keeps its traceback."""
    wanted = "--policies must name a .py file, or a module on Python's path, with a dict POLICIES"
    if source.endswith(".py"):
        path = Path(source).resolve()
        if not path.is_file():
            raise InputError(f"{wanted}, but there is no file {source!r}.")
        # As for ``python FILE``, so that it can import the files beside it.
        sys.path.insert(0, str(path.parent))
        names = _run_file(path)
    elif "/" in source or not all(source.split(".")):
        raise InputError(f"{wanted}, but {source!r} is neither.")
    else:
        try:
            names = vars(importlib.import_module(source))
        except ModuleNotFoundError as problem:
            raise InputError(f"{wanted}: {problem}.") from None
    policies = names.get("POLICIES")
    if not (isinstance(policies, Mapping) and policies and all(map(callable, policies.values()))):
        found = f"{policies!r:.80}" if "POLICIES" in names else "none"
        raise InputError(f"{wanted} from tasks to functions, but {source!r} has {found}.")
    return policies


def _run_file(path: Path) -> dict[str, Any]:
    """Under a name of its own, as the file's could be that of a module which is loaded already."""
    loader = SourceFileLoader("ee_control_user_policies", str(path))
    module = sys.modules[loader.name] = ModuleType(loader.name)
    module.__file__ = loader.path
    loader.exec_module(module)
    return vars(module)


def run_record(options: argparse.Namespace) -> None:
    policies = _policies_in(options.policies)
    if options.task not in policies:
        raise InputError(unknown_choice("task", options.task, policies))
    if options.task not in gym.registry:
        raise InputError(
            f"{options.task!r} has a policy, but neither ManiSkill {release.VERSION} nor "
            "--policies registers such a task."
        )
    if refusal := _problem_with(options):
        raise InputError(f"{refusal}.")
    plugin.allow_missing_vulkan()
    seeds = processes.share_of_rank(
        range(options.first_seed, options.first_seed + options.episodes)
    )
    path = _file_of_rank(options.output)
    with ending_as_by_ctrl_c(), draft_folder(path) as drafts:
        earlier = recorder.read_earlier_run(path, seeds)
        entries = earlier["episodes"] if earlier else []
        if entries:
            print(f"{str(path)!r} has {len(entries)} episodes already.")
        rest = seeds[len(entries) :]
        num_envs = min(options.num_envs, max(len(rest), 1))
        env = _make_env(options.task, options.control_mode, num_envs, options.render_backend)
        bar: dict[str, Any] = {
            "desc": path.name,
            "unit": "episode",
            "position": processes.local_rank(),
        }
        progress = tqdm(total=len(entries) + len(rest), initial=len(entries), **bar)
        with progress, recorder.recording(env, path, drafts, earlier) as (recording, save):
            size = env.unwrapped.num_envs
            for batch in (list(rest[first : first + size]) for first in range(0, len(rest), size)):
                padded = batch + batch[-1:] * (size - len(batch))
                recording.reset(seed=padded if size > 1 else batch[0])
                policies[options.task](recording)
                entries = save(len(batch))
                progress.set_postfix(successes=_successes(entries), refresh=False)
                progress.update(len(batch))
    print(f"Wrote {str(path)!r}: {len(entries)} episodes, of which {_successes(entries)} succeed.")


def _successes(entries: Sequence[Mapping[str, Any]]) -> int:
    return sum(bool(entry.get("success")) for entry in entries)


def _file_of_rank(output: Path) -> Path:
    if processes.rank_count() == 1:
        return output
    # Before the first dot, as replay_trajectory drops the rest when it names its own file.
    name, dot, rest = output.name.partition(".")
    return output.with_name(f"{name}-rank{processes.rank()}{dot}{rest}")


def _problem_with(options: argparse.Namespace) -> str | None:
    if options.episodes < processes.rank_count():
        return f"--episodes must be at least {processes.rank_count()}, the number of ranks"
    if not 0 <= options.first_seed <= _SEEDS_END - options.episodes:
        return f"--first-seed must be from 0 to {_SEEDS_END - options.episodes}"
    if options.control_mode == "pd_ee_pose" and release.is_before("3.0.0b10"):
        return "--control-mode pd_ee_pose needs ManiSkill 3.0.0b10 or later"
    if options.render_backend and release.is_before("3.0.0b7"):
        return "--render-backend needs ManiSkill 3.0.0b7 or later"
    if options.render_backend and plugin.allow_missing_vulkan():
        return "--render-backend needs a Vulkan driver, and this machine has none"
    output = options.output
    # ManiSkill finds the JSON by replacing every ".h5" in the path.
    if output.suffix != ".h5" or str(output).count(".h5") > 1:
        return f"The output must end in .h5, and have that nowhere else, but is {str(output)!r}"
    if not output.parent.is_dir():
        return f"The output must be in a folder that exists, not in {str(output.parent)!r}"
    return None
