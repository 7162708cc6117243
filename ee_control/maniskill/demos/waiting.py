"""Cut out of a batch's episode the steps in which it only waited for the other environments.

Each move of a script ends when the slowest hand arrives, and the others hold still until then. A
policy that learns from those steps learns to stop. They are told by the simulator's state alone, so
a script needs to say nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

# In metres and radians. A waiting scene stays within the first, as a loaded hand sways a little.
# The two sides of a cut agree within the second, which is what a replay by actions is then off by.
_SWAY, _SAME = 2e-3, 1e-4
_BODY_WIDTH, _POSE_WIDTH = 13, 7  # A body's state is its pose, and then its velocities.


def cut_out(episode: dict[str, Any]) -> dict[str, Any]:
    """From and to a trajectory's nested arrays, of ``steps`` or ``steps + 1`` rows each."""
    if "env_states" not in episode:  # ManiSkill records none if the environments' actors differ.
        return episode
    steps = _steps_that_count(episode)
    kept = {
        name: _rows(part, np.append(0, steps + 1) if name in ("obs", "env_states") else steps)
        for name, part in episode.items()
    }
    return {**kept, "truncated": episode["truncated"][: len(steps)]}  # It counts the steps.


def _steps_that_count(episode: dict[str, Any]) -> Any:
    """A cut goes from a scene to the last like it, or to the end, with only swaying between."""
    flags = [episode[name] for name in ("success", "fail") if name in episode]
    outcomes = [np.append(False, flag)[:, None] for flag in flags]
    scenes = np.concatenate([*_positions(episode["env_states"]), *outcomes], axis=1)
    steps = [0]
    while True:
        now = steps[-1] + 1
        apart = np.abs(scenes[now:] - scenes[now]).max(axis=1)
        (moved,) = np.nonzero(~(apart <= _SWAY))
        if not len(moved) or now == len(scenes) - 1:
            return np.array(steps)
        steps.append(now + np.flatnonzero(apart[: moved[0]] <= _SAME).max(initial=0))


def _positions(states: dict[str, Any]) -> Iterator[Any]:
    """``(steps + 1, width)`` tables, without the velocities, which are noisy in a resting grasp."""
    for name, part in states.items():
        if name == "actors":
            yield from (rows[:, :_POSE_WIDTH] for rows in part.values())
        elif name == "articulations":
            for rows in part.values():
                joints = (rows.shape[1] - _BODY_WIDTH) // 2
                yield from (rows[:, :_POSE_WIDTH], rows[:, _BODY_WIDTH : _BODY_WIDTH + joints])
        else:  # A controller's targets, or a task's own state, such as a timer.
            yield from _tables(part)


def _tables(part: Any) -> Iterator[Any]:
    if isinstance(part, dict):
        for inner in part.values():
            yield from _tables(inner)
    else:
        yield part.reshape(len(part), -1)


def _rows(part: Any, rows: Any) -> Any:
    if isinstance(part, dict):
        return {name: _rows(inner, rows) for name, inner in part.items()}
    return part[rows]
