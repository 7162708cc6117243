"""Time ``JerkLimiter`` beside Ruckig, and one tick of a ``SetPointStream``.

Every row gets a new target in every tick. Both generators' outputs are checked against the limits
before anything is timed. They take turns, and each one's best turn in CPU time counts.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from pathlib import Path

if not __package__:  # Run as a script: the checkout goes on the path in place of this folder.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import numpy as np
import ruckig
import torch

from benchmarks import tables, timing
from benchmarks.urdfs import PANDA_REST, PANDA_URDF
from ee_control import ActionController, Chain, JerkLimiter, SetPointStream

PERIOD_S = 0.001
FRANKA = (
    (2.175, 2.175, 2.175, 2.175, 2.61, 2.61, 2.61),
    (15.0, 7.5, 10.0, 12.5, 15.0, 20.0, 20.0),
    (7500.0, 3750.0, 5000.0, 6250.0, 7500.0, 10000.0, 10000.0),
)
"""The Panda's published limits on velocity, acceleration and jerk."""
_TICKS = 40


def share_of_limits(path, limits, period_s):
    """The most of each limit that the finite differences of ``(ticks, ..., N)`` joints use."""
    path = np.asarray(path, np.float64)
    differences = (np.abs(np.diff(path, n, axis=0)) / period_s**n for n in (1, 2, 3))
    return [float((x / np.asarray(limit)).max()) for x, limit in zip(differences, limits)]


def ruckig_input(limits, q, q_target):
    given = ruckig.InputParameter(len(q))
    given.max_velocity, given.max_acceleration, given.max_jerk = map(list, limits)
    given.current_position, given.target_position = list(q), list(q_target)
    return given


def ours(targets, dtype):
    """A function that makes one tick of all rows, and gives their joints."""
    limiter = JerkLimiter(*FRANKA, period=PERIOD_S, dtype=dtype)
    each = itertools.cycle(torch.tensor(targets, dtype=dtype).unbind())
    state = limiter.reset(torch.zeros(targets.shape[1:], dtype=dtype))

    def tick():
        nonlocal state
        q, state = limiter.step(next(each), state)
        return q

    return tick


def ruckigs(targets, inside_s):
    """The same. ``inside_s`` gets Ruckig's own measure of each tick, which leaves Python out."""
    generator, output, rest = ruckig.Ruckig(7, PERIOD_S), ruckig.OutputParameter(7), [0.0] * 7
    rows, each = (
        [ruckig_input(FRANKA, rest, rest) for _ in targets[0]],
        itertools.cycle(targets.tolist()),
    )

    def tick(reads=False):
        joints, microseconds = [], 0.0
        for given, target in zip(rows, next(each)):
            given.target_position = target
            generator.update(given, output)
            output.pass_to_input(given)
            if reads:
                joints.append(output.new_position)
                microseconds += output.calculation_duration
        if reads:
            inside_s.append(1e-6 * microseconds)
        return joints

    return tick


def stream_of_one_arm():
    chain, q = Chain.from_urdf(PANDA_URDF, "panda_hand_tcp"), PANDA_REST
    limits = {"max_joint_acceleration": FRANKA[1], "max_joint_jerk": FRANKA[2]}
    stream = SetPointStream(ActionController(chain, **limits), q, period=PERIOD_S, timeout=1e6)
    stream.act(q, torch.ones(6))
    return stream.tick


def check(name, tick, rounding=0.0):
    shares = share_of_limits([np.asarray(tick()) for _ in range(_TICKS)], FRANKA, PERIOD_S)
    if not 0.1 < max(shares) <= 1 + 1e-6 + rounding:
        raise SystemExit(f"{name} uses {shares} of the limits on velocity, acceleration and jerk.")


def cpu_seconds(call):
    calls, started = 0, time.process_time()
    while (elapsed := time.process_time() - started) < timing.TURN_SECONDS:
        for _ in range(calls // 4 + 1):  # Reading the clock takes a share of one arm's tick.
            call()
        calls += calls // 4 + 1
    return elapsed / calls


def main(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=timing.ROUNDS)
    options = parser.parse_args(arguments)
    if min(options.rows, options.rounds) < 1:
        parser.error("--rows and --rounds must be at least 1")
    torch.set_num_threads(1)
    rng, inside_s = np.random.default_rng(0), []
    targets = rng.uniform(-1, 1, (options.rows, 7)) + rng.normal(0, 0.05, (4, options.rows, 7))
    peer, stream = ruckigs(targets, inside_s), stream_of_one_arm()
    ticks = {f"JerkLimiter, {x}": ours(targets, getattr(torch, x)) for x in ("float32", "float64")}
    for name, tick in {**ticks, "SetPointStream": stream}.items():
        check(name, tick, rounding=0.01 * name.endswith("32"))
    check("Ruckig", lambda: peer(reads=True))

    calls = {**ticks, f"Ruckig {ruckig.__version__}": peer, "stream": stream}
    turns = [{name: cpu_seconds(x) for name, x in calls.items()} for _ in range(options.rounds)]
    best_s = {name: min(turn[name] for turn in turns) for name in calls}
    stream_s, best_s["Ruckig, by its own clock"] = best_s.pop("stream"), min(inside_s)
    first = next(iter(best_s.values()))
    rows = [
        [name, tables.number(1e6 * x / options.rows), tables.number(x / first) + tables.TIMES]
        for name, x in best_s.items()
    ]
    print(tables.table([f"{options.rows:,} rows of 7 joints", "µs for each row", "Relative"], rows))
    print(f"One arm's SetPointStream.tick: {1e6 * stream_s:.1f} µs")


if __name__ == "__main__":
    main(sys.argv[1:])
