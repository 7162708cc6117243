"""``ee-control convert``: a trajectory file from one position mode to another, and its labels."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import torch
from tqdm import tqdm

import ee_control.maniskill as plugin
from ee_control.action_format import ActionFormat
from ee_control.errors import InputError
from ee_control.maniskill.demos import trajectories
from ee_control.maniskill.demos.labels import CLIPPED, Labeller
from ee_control.maniskill.demos.retargeting import (
    CLOSE_M,
    REPORT,
    Converted,
    Retargeter,
    reason_not_to_batch,
)
from ee_control.processes import ending_as_by_ctrl_c

_has_gpu = torch.cuda.is_available
_VERDICTS = {True: "success", False: "failure", None: "not judged by this task"}


def run_convert(
    source: Path,
    destination: Path,
    control_mode: str,
    num_envs: int,
    overwrite: bool,
    modules: Sequence[str],
    action_format: str | None = None,
    chunk_length: int | None = None,
) -> None:
    labeller = _labeller(action_format, chunk_length)
    output = trajectories.Output(destination, source, overwrite)
    recording = trajectories.read(source)
    _import(modules)
    plugin.allow_missing_vulkan()
    arguments = recording, control_mode, num_envs, labeller
    with ending_as_by_ctrl_c(), closing(_start(*arguments)) as retargeter:
        description = retargeter.description()
        total = sum(len(episode.actions) for episode in recording.episodes)
        with output.writing(description) as write, tqdm(total=total, unit="step") as progress:
            for converted in retargeter.convert(progress.update):
                write(converted.source.name, converted.arrays)
                description["episodes"].append(converted.entry)
                progress.write(_report(converted))
    successes = [entry["success"] for entry in description["episodes"] if "success" in entry]
    verdict = f", of which {sum(successes)} succeed" if successes else ""
    print(f"Wrote {str(destination)!r}: {len(description['episodes'])} episodes{verdict}.")
    deviations_m = [entry[REPORT]["max_deviation_m"] for entry in description["episodes"]]
    if strayed := sum(not x <= CLOSE_M for x in deviations_m):
        print(
            f"ee-control: {strayed} of them stray over {1e3 * CLOSE_M:.0f} mm from their recorded "
            f"paths, by up to {1e3 * max(deviations_m):.0f} mm. See {REPORT!r} in the JSON.",
            file=sys.stderr,
        )
    if clipped := sum(entry[REPORT].get(CLIPPED, 0) for entry in description["episodes"]):
        print(
            f"ee-control: {clipped} steps have labels beyond ±1, which this format clips. To keep "
            "all of their motion, raise its translation_scale or rotation_scale.",
            file=sys.stderr,
        )


def _labeller(action_format: str | None, chunk_length: int | None) -> Labeller | None:
    if action_format is None:
        if chunk_length is not None:
            raise InputError("--chunk-length is for labels, so give --action-format too.")
        return None
    is_file = Path(action_format).suffix in (".json", ".h5")
    read = ActionFormat.load if is_file else ActionFormat.preset
    return Labeller(read(action_format), chunk_length)


def _import(modules: Sequence[str]) -> None:
    for module in modules:
        if os.getcwd() not in sys.path:  # As under python -m.
            sys.path.insert(0, os.getcwd())
        try:
            importlib.import_module(module)
        except (ImportError, TypeError, ValueError) as problem:
            raise InputError(f"--import {module!r} failed: {problem}") from problem


def _start(
    recording: trajectories.Recording, control_mode: str, num_envs: int, labeller: Labeller | None
) -> Retargeter:
    num_envs = min(num_envs, len(recording.episodes))
    if num_envs > 1:
        reason = reason_not_to_batch(recording) if _has_gpu() else "torch sees no CUDA GPU"
        if reason is None:
            try:
                retargeter = Retargeter(recording, control_mode, num_envs, labeller)
            except InputError as problem:
                if problem.__cause__ is None:  # The recording is at fault, not the simulator.
                    raise
                reason = f"the GPU simulation did not start ({problem.__cause__})"
            else:
                print(f"Converting {num_envs} episodes at once.")
                return retargeter
        print(f"Converting one episode at a time on the CPU: {reason}.")
    return Retargeter(recording, control_mode, 1, labeller)


def _report(converted: Converted) -> str:
    entry, source = converted.entry, converted.source
    line = f"{source.name}: {_VERDICTS[entry.get('success')]}, {entry['elapsed_steps']} steps"
    if entry["elapsed_steps"] != len(source.actions):
        line += f" ({entry[REPORT]['growth']:.2f} times the recorded {len(source.actions)})"
    line += f", at most {1e3 * entry[REPORT]['max_deviation_m']:.1f} mm off the recorded path"
    if entry.get("success") is False and source.entry.get("success") is False:
        line += "; it was recorded as a failure"
    return line
