"""mink in a Python loop over rows, on the CPU: a quadratic program with joint limits per trial."""

from __future__ import annotations

import numpy as np

from benchmarks.contenders import Entry, damped, import_peer
from benchmarks.reference import as_array


def step(robot, device):
    import_peer("mink")
    spec = import_peer("mujoco").MjSpec.from_file(str(robot.urdf))
    spec.compiler.fusestatic = False  # The tip often hangs on a fixed joint.
    return in_a_loop(spec.compile(), robot.chain.tip)


def in_a_loop(model, tip, more_limits=(), stalled_rad=None):
    """A row stops when it lands, or when no joint moves by ``stalled_rad``."""
    mink = import_peer("mink")
    configuration = mink.Configuration(model)
    limits = [mink.ConfigurationLimit(model), *more_limits]
    task = mink.FrameTask(tip, "body", position_cost=1.0, orientation_cost=1.0)

    def solve(q, goal):
        configuration.update(q)
        task.set_target(goal)
        for _ in range(damped.MAX_ITERATIONS):
            velocity = mink.solve_ik(configuration, [task], 1.0, "daqp", 1e-6, limits=limits)
            configuration.integrate_inplace(velocity, 1.0)
            error = task.compute_error(configuration)
            if error @ error < damped.TOLERANCE_M**2:
                break
            if stalled_rad and np.abs(velocity).max() < stalled_rad:
                break
        return configuration.q

    def prepare(commands):
        starts = list(as_array(commands.q))
        goals = [mink.SE3(g) for g in as_array(commands.goal)[:, [3, 4, 5, 6, 0, 1, 2]]]
        return Entry(lambda: list(map(solve, starts, goals)), np.array)

    return prepare
