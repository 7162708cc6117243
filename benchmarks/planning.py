"""Time ``plan_motion`` beside mplib on MotionBenchMaker's Panda problems, on one thread.

Coal judges every way on the links' real hulls before anything is timed.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

if not __package__:  # Run as a script: the checkout goes on the path in place of this folder.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import torch

from benchmarks import planning_problems, ways
from benchmarks.meshes import MeshChecker
from benchmarks.planning_problems import FINGERS, SETTINGS
from benchmarks.reference import as_array
from benchmarks.urdfs import PANDA_URDF
from ee_control import Chain, plan_motion
from ee_control.robot.collision.model import collision_model

CHECKOUT = Path(__file__).resolve().parents[1]
_TURNS = 3


def judged(checker, problems, paths):
    """How many are solved, how many of those touch something, and their mean length."""
    solved = [(x, np.array(path)) for x, path in zip(problems, paths) if len(path)]
    touching = 0
    for problem, path in solved:
        assert np.allclose(path[[0, -1]], [problem["start"], problem["goal"]], atol=1e-5)
        obstacles = planning_problems.obstacles_of(problem)
        touching += (
            ways.intrusions(checker, path[:-1], path[1:], obstacles, 0.0)[0].max() > ways.ROUNDING_M
        )
    lengths = [np.linalg.norm(np.diff(path, axis=0), axis=1).sum() for _, path in solved]
    return len(solved), int(touching), float(np.mean(lengths)) if solved else float("nan")


def ours(chain, checker, problems, device):
    """What ``judged`` gives, and the seconds for each problem."""
    starts, goals, obstacles = planning_problems.as_batch(problems, device)

    def planned():
        before = time.perf_counter()
        plan = plan_motion(chain, starts, goal_q=goals, obstacles=obstacles, **SETTINGS)
        return plan.found.tolist(), as_array(plan.waypoints), time.perf_counter() - before

    found, waypoints, _ = planned()
    verdict = judged(checker, problems, [x if has else [] for x, has in zip(waypoints, found)])
    if verdict[1]:
        raise SystemExit(f"{verdict[1]} of plan_motion's ways touch something.")
    return *verdict, float(np.median([planned()[2] for _ in range(_TURNS)])) / len(problems)


def mplib(python, file, checker, problems):
    script = CHECKOUT / "benchmarks" / "contenders" / "mplib.py"
    command = [python, script, file, PANDA_URDF, *map(str, problems)]
    each = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    seconds = [x["cpu_seconds"] for x in each]
    verdict = judged(checker, problems.values(), [x["path"] for x in each])
    return *verdict, float(np.mean(seconds)), float(np.median(seconds))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="the JSON file: see planning_problems.py")
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--mplib",
        type=Path,
        default=CHECKOUT / "build/peers/mplib/bin/python",
        help="a Python that has it",
    )
    parser.add_argument(
        "--every", type=int, default=4, help="compare with mplib on every Nth problem"
    )
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    problems, chain = (
        planning_problems.read(options.problems),
        Chain.from_urdf(PANDA_URDF, "panda_hand_tcp"),
    )
    checker = MeshChecker(PANDA_URDF, chain, collision_model(chain).link_pairs, FINGERS)

    def show(name, count, solved, touching, length, seconds):
        found = f"{solved} of {count} solved, {touching} touch"
        print(f"{name}: {found}, {length:.2f} rad, {1e3 * seconds:.4g} ms each")

    show(
        "plan_motion", len(problems), *ours(chain, checker, list(problems.values()), options.device)
    )
    if not options.mplib.exists():
        print(f"mplib is missing: scripts/benchmark.sh installs it as {options.mplib}.")
        return
    some = dict(list(problems.items())[:: options.every])
    own = ours(chain, checker, list(some.values()), options.device)
    *theirs, median = mplib(options.mplib, options.problems, checker, some)
    show("plan_motion, on mplib's share", len(some), *own)
    show("mplib", len(some), *theirs)
    print(f"mplib's median, which its failures hardly move, is {1e3 * median:.0f} ms.")
    print(
        f"Speed-up: {theirs[-1] / own[-1]:.0f} of the mean, {median / own[-1]:.0f} of the median."
    )


if __name__ == "__main__":
    main()
