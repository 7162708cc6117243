"""Make ManiSkill's trajectory tools heed each episode's note, and warn whoever else reads one.

``replay_trajectory`` and ``merge_trajectory`` often run as ``__main__``, also in spawned workers,
where no patch of their modules reaches. But each first loads its JSON, so that call finds them.
"""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import gymnasium

from ee_control.maniskill.cpu_batches import ModuleView
from ee_control.maniskill.demos import notes, recorded_settings
from ee_control.maniskill.headless import allow_missing_vulkan
from ee_control.maniskill.patches.patch import argument

_REPLAY, _MERGE, _NOTES = "replay_trajectory.py", "merge_trajectory.py", "_ee_control_notes"
_MOST_WRAPPERS = 8  # Frames between a tool and our patch.
_warned: set[tuple[str, str]] = set()


def load_json(stock: Any, *args: Any, **kwargs: Any) -> Any:
    data, name = stock(*args, **kwargs), argument(args, kwargs, 0, "filename")
    if not (isinstance(data, dict) and "episodes" in data):  # Such as a task's list of assets.
        return data
    if tool := _frame_of(_REPLAY):
        _take_over(tool.f_globals, name, data)
        if _is_our_batch(data):  # ManiSkill drew all of its scenes from its first seed.
            tool.f_locals["args"].use_first_env_state = True
    elif _frame_of(_MERGE):
        for noted, entry in zip(notes.read_all(name, data), data["episodes"]):
            entry.update({notes.SETUP: noted.setup} if noted else {})
    else:
        for problem in recorded_settings.problems_with(name, data):
            # Python's own "once" is forgotten whenever any library changes the warning filters.
            if (key := (os.path.realpath(name), problem)) not in _warned:
                _warned.add(key)
                warnings.warn(problem, stacklevel=1)
    return data


def _is_our_batch(description: dict[str, Any]) -> bool:
    is_ours = description.items() >= notes.OF_THE_RECORDER.items()
    return is_ours and description["env_info"]["env_kwargs"].get("num_envs", 1) > 1


def _frame_of(tool: str) -> FrameType | None:
    """That of ManiSkill's nearest caller, if it is in this file of ``mani_skill.trajectory``."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_MOST_WRAPPERS):
        if frame is None or frame.f_code.co_name == "<module>":
            break
        path = Path(frame.f_code.co_filename)
        if path.parts[-3:-1] == ("mani_skill", "trajectory"):
            return frame if path.name == tool else None
        frame = frame.f_back
    return None


def _take_over(tool: dict[str, Any], name: Any, description: Any) -> None:
    """Raises now, before the tool writes anything, if a note cannot be honoured."""
    noted = notes.read_all(name, description)
    tool[_NOTES] = {id(entry): own for entry, own in zip(description["episodes"], noted)}
    tool["gym"] = ModuleView(gymnasium, make=partial(_make, description["episodes"][:1], noted))
    if stock := tool.get("replay_parallelized_sim"):
        stock = stock.args[0] if isinstance(stock, partial) else stock
        tool["replay_parallelized_sim"] = partial(_replay_in_batches, stock)


def _make(first: list[Any], noted: list[notes.Noted | None], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("render_backend") == "none":  # As a machine without a driver records.
        allow_missing_vulkan()
    is_in_its_mode = first and kwargs.get("control_mode") in (None, first[0]["control_mode"])
    with recorded_settings.for_making(noted[0] if is_in_its_mode else None):
        return gymnasium.make(*args, **kwargs)


def _replay_in_batches(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Episodes share a batch only if they can share an environment's settings."""
    call = inspect.signature(stock).bind(*args, **kwargs)
    recorder, episodes = call.arguments["env"], call.arguments["episodes"]
    noted = [stock.__globals__[_NOTES].get(id(entry)) for entry in episodes]
    if not any(noted):
        return stock(*args, **kwargs)
    results = []
    for batch in recorded_settings.batches(noted, recorder.unwrapped.num_envs):
        _use(recorder, [noted[index] for index in batch])
        call.arguments["episodes"] = [episodes[index] for index in batch]
        results.append(stock(*call.args, **call.kwargs))
    totals = {name: sum(vars(x)[name] for x in results) for name in vars(results[0])}
    return type(results[0])(**totals)


def before_reset(recorder: Any) -> None:
    """With one environment, the tool resets its recorder for each episode in turn."""
    frame = _frame_of(_REPLAY)
    if frame is None or frame.f_code.co_name == "replay_parallelized_sim":
        return
    entry = frame.f_locals["ep" if "ep" in frame.f_locals else "episode"]
    noted = frame.f_globals.get(_NOTES, {}).get(id(entry))
    if noted and entry["control_mode"] == recorder.unwrapped.control_mode:
        _use(recorder, [noted])


def _use(recorder: Any, batch: list[notes.Noted | None]) -> None:
    recorded_settings.apply(recorder, batch)
    # The tool has saved all that it wants. What is left may have other states than these have.
    recorder._trajectory_buffer = None
    vars(recorder).pop("_ee_control_aside", None)
