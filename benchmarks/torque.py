"""Time one step of operational-space control beside Newton, frax and Pinocchio in a loop.

Every answer is checked before anything is timed. Contenders take turns, and each one's best turn
counts, so the ratios hold up on a shared machine. docs/compliance.md gives the method.
"""

from __future__ import annotations

import argparse
import shlex
import sys
import tempfile
import time
from pathlib import Path

if not __package__:  # Run as a script: the checkout goes on the path in place of this folder.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch

from benchmarks import results, tables, timing, versions
from benchmarks.contenders import Missing, Skipped
from benchmarks.torque_control.contenders import CONTENDERS
from benchmarks.torque_control.problem import Problem
from ee_control.machine import hardware

STORED = Path(__file__).with_name("results") / "torque"
_MOST_ERROR_NM = 5e-3


def checked(name, problem, device):
    """The contender's record, and its call if its answers are right."""
    load, kind = CONTENDERS[name], "ours" if name.startswith("ee_control") else "peer"
    record = {"contender": name, "kind": kind}
    try:
        entry, law = load(problem, device)
        error = float(np.abs(problem.checked_rows(entry.read(entry.call())) - law(problem)).max())
    except (Missing, Skipped) as reason:
        return {**record, "status": "missing", "reason": results.without_paths(str(reason))}, None
    if not error <= _MOST_ERROR_NM:
        return {**record, "status": "wrong", "reason": f"It is off by {error:.2g} N·m."}, None
    return {**record, "status": "ok", "error_nm": error}, entry.call


def seconds_per_call(call, device):
    """On a CPU, the time that this process had a core. Others would slow a long call the most."""
    if device.type == "cuda":
        return timing.seconds_per_call(call, device)
    calls, started = 0, time.process_time()
    while (elapsed := time.process_time() - started) < timing.TURN_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def measure(names, rows, device, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        problem = Problem(rows, Path(scratch))
        found = [checked(name, problem, device) for name in names]
    for _ in range(rounds):
        for record, call in found:
            if call is not None:
                microseconds = 1e6 * seconds_per_call(call, device)
                record["microseconds"] = min(microseconds, record.get("microseconds", np.inf))
    return [record for record, _ in found]


def table(runs):
    """A column of times for each run, and one of how many times the first contender's they are."""
    header, rows = ["Contender"], {}
    for run in runs:
        where = "GPU" if run["device"] == "cuda" else "CPU"
        header += [f"{where} (µs)", f"{where}, relative", f"{where} error (N·m)"]
        first = run["results"][0].get("microseconds")
        for record in run["results"]:
            cells = [record["status"], "", ""]
            if own := record.get("microseconds"):
                ratio = tables.number(own / first) + tables.TIMES if first else ""
                cells = [tables.number(own), ratio, f"{record['error_nm']:.0e}"]
            rows.setdefault(record["contender"], {})[where] = cells
    places = [title.split()[0] for title in header[1::3]]
    lines = [
        [name, *(cell for place in places for cell in own.get(place, [""] * 3))]
        for name, own in rows.items()
    ]
    if "GPU" not in places:
        header, lines = [*header, "GPU (µs)"], [[*line, "not run"] for line in lines]
    return tables.table(header, lines)


def stored_runs():
    return [results.load(path) for path in sorted(STORED.glob("*.json"))]


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--environments", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    parser.add_argument("--contenders", nargs="+", choices=list(CONTENDERS), metavar="NAME")
    parser.add_argument("--store", action="store_true", help="write benchmarks/results/torque")
    options = parser.parse_args(arguments)
    if min(options.environments, options.rounds) < 1:
        parser.error("--environments and --rounds must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch has no CUDA device here")
    torch.set_num_threads(1)
    device, names = torch.device(options.device), options.contenders or CONTENDERS
    run = {
        "format_version": results.FORMAT_VERSION,
        "command": shlex.join(["python", "benchmarks/torque.py", *arguments]),
        "device": device.type,
        "hardware": hardware(device),
        "environments": options.environments,
        "versions": versions.installed(),
        "results": measure(names, options.environments, device, options.rounds),
    }
    if options.store and not results.failures(run):
        results.save(run, STORED / f"{device.type}.json")
    print(table(stored_runs() if options.store and not results.failures(run) else [run]))
    for record in (x for x in run["results"] if "reason" in x):
        print(f"{record['contender']}: {record['reason']}")
    return 1 if results.failures(run) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
