"""Plan some problems with mplib's RRTConnect and its simplification, and print the ways as JSON.

mplib needs NumPy 1, so this is a script for the environment that scripts/benchmark.sh makes:

    build/peers/mplib/bin/python benchmarks/contenders/mplib.py PROBLEMS URDF INDEX...

The output is a list, with ``index``, ``success``, OMPL's ``status``, ``cpu_seconds`` and the
``(K, 7)`` ``path`` of each problem. The seconds are those of the search and its simplification.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

FINGERS_M = (0.04, 0.04)
LIMIT_S = 5.0


def import_mplib():
    # This file's folder is first on the path, where the file would hide the package.
    sys.path[:] = [x for x in sys.path if Path(x).resolve() != Path(__file__).resolve().parent]
    import mplib

    return mplib


def collision_object(mplib, shape):
    fcl, size = mplib.collision_detection.fcl, shape["size"]
    if shape["type"] == "box":
        geometry = fcl.Box(*size)
    elif shape["type"] == "cylinder":
        geometry = fcl.Cylinder(radius=size[1], lz=size[0])
    else:
        raise ValueError(f"An object must be a box or a cylinder, not {shape['type']!r}.")
    return fcl.CollisionObject(geometry, mplib.Pose(shape["position"], shape["quaternion_wxyz"]))


def solve(mplib, planner, problem):
    world, names = planner.planning_world, [f"object {i}" for i in range(len(problem["objects"]))]
    for name, shape in zip(names, problem["objects"]):
        world.add_object(name, collision_object(mplib, shape))
    planner.robot.set_qpos([*problem["start"], *FINGERS_M], True)
    before = time.process_time()
    # What plan_qpos calls, with its default range, before it fits a spline to the path.
    status, path = planner.planner.plan(
        problem["start"], [problem["goal"]], time=LIMIT_S, range=0.1, simplify=True
    )
    seconds = time.process_time() - before
    for name in names:
        world.remove_object(name)
    success = status == "Exact solution"
    way = path.tolist() if success else []
    return {"success": success, "status": status, "cpu_seconds": seconds, "path": way}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", type=Path, help="the JSON file of problems")
    parser.add_argument("urdf", type=Path, help="ManiSkill's panda_v2.urdf")
    parser.add_argument("indices", type=int, nargs="+", help="the problems to plan, from 0")
    options = parser.parse_args()
    problems = json.loads(options.problems.read_text(encoding="utf-8"))
    if not all(0 <= index < len(problems) for index in options.indices):
        parser.error(f"An index must be from 0 to {len(problems) - 1}.")

    # mplib and OMPL print to standard output from C++.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    mplib = import_mplib()
    mplib.set_global_seed(1)
    planner = mplib.Planner(
        options.urdf, "panda_hand_tcp", srdf=options.urdf.with_suffix(".srdf"), use_convex=True
    )
    with output:
        found = [{"index": i, **solve(mplib, planner, problems[i])} for i in options.indices]
        print(json.dumps(found), file=output)


if __name__ == "__main__":
    main()
