"""Measure ee_control beside stock ManiSkill and other libraries, on the same inputs.

Every answer is checked before anything is timed. Contenders take turns within one run, so the
ratios hold up on a machine whose speed drifts. docs/benchmarks.md gives the method.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shlex
import sys
import tempfile
from pathlib import Path
from unittest import mock

if not __package__:  # Run as a script: the checkout goes on the path in place of this folder.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

try:
    import torch
    from tqdm import tqdm

    from benchmarks import levels, plot, report, results, robots, runner, versions, workloads
    from ee_control.machine import hardware
except ModuleNotFoundError as problem:
    sys.exit(f"{problem}. The benchmark needs what `scripts/install.sh test` installs.")

LEVELS = levels.discover()


def _families(of_levels, device):
    return sorted({c.family for level in of_levels for c in level.contenders(device)})


_FAMILIES = _families(LEVELS.values(), torch.device("cpu"))


def _positive(kind):
    def convert(text):
        if not kind(text) > 0:
            raise ValueError
        return kind(text)

    convert.__name__ = f"positive {kind.__name__}"  # argparse puts this in its error.
    return convert


def _robot(name):
    if name in robots.NAMES or robots.GENERATED.fullmatch(name):
        return name
    raise argparse.ArgumentTypeError(
        f"choose from {', '.join(robots.NAMES)}, or chainN for N joints"
    )


def _device(name):
    valid = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    valid += ["cuda"] if len(valid) > 1 else []
    if name not in (*valid, "cpu:0"):
        raise argparse.ArgumentTypeError(
            f"torch has no {name!r} here: choose from {', '.join(valid)}"
        )
    return torch.device({"cuda": "cuda:0", "cpu:0": "cpu"}.get(name, name))


def _image(name):
    if Path(name).suffix not in (".png", ".svg"):
        raise argparse.ArgumentTypeError("choose a name that ends in .png or .svg")
    return Path(name)


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, _positive(int)
    add("--device", type=_device, default="cpu")
    add("--environments", type=count, nargs="+", help="batch sizes; for a step, 16 and 4096")
    add("--threads", type=count, default=1)
    add("--json", type=Path, help="also write the results to this file")
    add(
        "--levels",
        nargs="+",
        choices=list(LEVELS),
        metavar="LEVEL",
        help="%(choices)s; default step",
    )
    add(
        "--robots", type=_robot, nargs="+", help=f"{', '.join(robots.NAMES)}, chainN; default panda"
    )
    add(
        "--workloads",
        nargs="+",
        choices=list(workloads.TITLES),
        metavar="WORKLOAD",
        help=f"%(choices)s; default {workloads.NEAR_REST}",
    )
    add(
        "--contenders",
        nargs="+",
        choices=_FAMILIES,
        metavar="NAME",
        help="%(choices)s; default all",
    )
    add("--full", action="store_true", help="the published run; the flags above narrow it")
    add(
        "--budget", type=_positive(float), default=2.0, help="skip calls of more seconds; default 2"
    )
    add("--plot", type=_image, help="also draw times against batch size, as PNG or SVG")
    add("--show", type=Path, nargs="+", metavar="FILE", help="report stored runs; measure nothing")
    add(
        "--docs",
        action="store_true",
        help="write the docs' tables and plot from benchmarks/results",
    )
    return parser


def plan(options):
    """Names ``(level, robot, workload)`` to the contenders and batch sizes to measure there."""
    planned = {}
    for name in options.levels or (LEVELS if options.full else ["step"]):
        level = LEVELS[name]
        asked = levels.Suite(
            options.robots or ["panda"], level.sizes, (), options.workloads or [workloads.NEAR_REST]
        )
        for suite in level.full if options.full else [asked]:
            contenders = [
                contender
                for contender in level.contenders(options.device)
                if contender.family in (suite.families or _FAMILIES)
                and contender.family in (options.contenders or _FAMILIES)
            ]
            for robot, workload in itertools.product(suite.robots, suite.workloads):
                is_asked = robot in (options.robots or suite.robots)
                is_asked &= workload in (options.workloads or suite.workloads)
                if contenders and is_asked and workload in level.workloads:
                    sizes = set(options.environments or suite.sizes)
                    planned[name, robot, workload] = contenders, sizes
    return planned


def measure(planned, options, arguments, scratch):
    """Yields the run each time that it has grown."""
    torch.set_num_threads(options.threads)
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device)
    run = {
        "format_version": results.FORMAT_VERSION,
        "command": results.without_paths(shlex.join(["python", "benchmarks/step.py", *arguments])),
        "device": options.device.type,
        "hardware": hardware(options.device),
        "threads": options.threads,
        "versions": versions.installed(),
        "results": [],
    }
    loaded = {name: robots.load(name, scratch) for name in {robot for _, robot, _ in planned}}
    with tqdm(total=sum(len(sizes) for _, sizes in planned.values()), unit="batch") as bar:
        for (name, robot, workload), (contenders, sizes) in planned.items():
            bar.set_description(f"{name}, {robot}, {workload}")
            for records in runner.measure(
                LEVELS[name],
                contenders,
                loaded[robot],
                workload,
                sizes,
                options.device,
                options.budget,
            ):
                run["results"] += [{"level": name, **record} for record in records]
                bar.update()
                yield run


def run_benchmark(planned, options, arguments):
    # A crash in a peer's native code then loses neither this run nor the one before.
    partial = options.json and options.json.with_name(options.json.name + ".partial")
    # The cache starts empty, so that our first calls include compiling.
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, EE_CONTROL_CACHE_DIR=scratch),
    ):
        for run in measure(planned, options, arguments, Path(scratch)):
            if partial:
                results.save(run, partial)
    if partial and results.failures(run):
        print(f"The run failed, so its results are in {partial}.", file=sys.stderr)
    elif partial:
        partial.replace(options.json)
    return run


def main(arguments):
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        if options.docs:
            return report.publish()
        runs = [results.load(path) for path in options.show or ()]
    except results.ResultsError as problem:
        parser.error(str(problem))
    if not runs:
        if not (planned := plan(options)):
            asked = [LEVELS[name] for name in options.levels or LEVELS]
            offered = ", ".join(_families(asked, options.device)) or "none"
            on = ", ".join(w for w in workloads.TITLES if any(w in x.workloads for x in asked))
            parser.error(f"nothing to measure. These levels offer: {offered}; workloads: {on}")
        runs = [run_benchmark(planned, options, arguments)]
    print(report.text(runs))
    if options.plot:
        plot.draw(runs, options.plot)
    failures = [record for run in runs for record in results.failures(run)]
    return "\n".join(map(report.failure, failures)) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
