"""Cut out of a batch's episode the steps in which it only waited for the other environments.

Each move of a script ends when the slowest hand arrives, and the others hold still until then. A
policy that learns from those steps learns to stop. They are told by the simulator's state alone, so
a script needs to say nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

# In metres and radians. Cutting larger steps than the first would make a replay by actions miss a
# tight hole. At an episode's end nothing follows, so the sway of a loaded hand can go too.
_STILL, _SWAY = 1e-4, 2e-3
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
    """Their indices, of which the first is always one."""
    flags = [episode[name] for name in ("success", "fail") if name in episode]
    outcomes = [np.append(False, flag)[:, None] for flag in flags]
    scenes = np.concatenate([*_positions(episode["env_states"]), *outcomes], axis=1)
    moves = ~(np.abs(np.diff(scenes, axis=0)).max(axis=1) <= _STILL)
    counts = moves | np.append(True, moves[:-1])  # With the step in which it comes to rest.
    is_unlike_the_end = ~(np.abs(scenes - scenes[-1]).max(axis=1) <= _SWAY)
    counts[np.flatnonzero(is_unlike_the_end).max(initial=-1) + 2 :] = False
    return np.flatnonzero(counts)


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
