"""Make ManiSkill's recorder note our settings, and its trajectory tools heed that note."""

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
import numpy as np
from mani_skill.utils import common, io_utils

from ee_control.errors import InputError
from ee_control.maniskill.arm.adapter import (
    ArmAdapter,
    arms_in,
)
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.arm.state import without_unrecorded
from ee_control.maniskill.arm.torque import TorqueArm
from ee_control.maniskill.cpu_batches import ModuleView
from ee_control.maniskill.demos import notes, recorded_settings, replaying
from ee_control.maniskill.patches.patch import argument

# Make ManiSkill's trajectory tools heed each episode's note, and warn whoever else reads one.
#
# ``replay_trajectory`` and ``merge_trajectory`` often run as ``__main__``, also in spawned workers,
# where no patch of their modules reaches. But each first loads its JSON, so that call finds them.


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
    is_in_its_mode = first and kwargs.get("control_mode") in (None, first[0]["control_mode"])
    with recorded_settings.for_making(noted[0] if is_in_its_mode else None):
        return replaying.make_env(*args, **kwargs)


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


_STATE_OF_EVERY_MODE = ("actors", "articulations")


def convert(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock's converter would save wrong actions where a setting changes what they mean."""
    env = argument(args, kwargs, 3, "env")
    if arms_in(env, TorqueArm):
        raise InputError("Joint targets cannot be converted to a torque mode. Use a pd_ee_* mode.")
    for arm in arms_in(env, PositionArm):
        changed = {
            "rotation_vector_actions": arm.command.rotation == "rotation_vector",
            "tool_offset": arm.tools(),
            "tips": arm.arm.tips > 1,
        }
        for name in filter(changed.get, changed):
            raise InputError(
                f"ManiSkill's converter does not know the setting {name}. Turn it off, or use: "
                "ee-control convert INPUT.h5 OUTPUT.h5 --control-mode MODE"
            )
    return stock(*args, **kwargs)


def start(stock: Any, recorder: Any, *args: Any, **kwargs: Any) -> None:
    stock(recorder, *args, **kwargs)
    arms = arms_in(recorder, ArmAdapter)
    if arms and recorder.save_trajectory:
        recorder._json_data[notes.KEY] = notes.of_file(arms[0].settings.of_environment)


def step(stock: Any, recorder: Any, *args: Any, **kwargs: Any) -> Any:
    """Note the arms' settings in the environments whose episode begins with this step."""
    if _has_note(recorder):
        (starting,) = np.nonzero(_steps_so_far(recorder) == 0)
        _episode_notes(recorder).update(notes.of_episodes(recorder, starting.tolist()))
    return _settled(stock, recorder, *args, **kwargs)


def flush(stock: Any, recorder: Any, *args: Any, **kwargs: Any) -> Any:
    """Add those notes to the episodes that stock saves, which it does in the order given."""
    if not _has_note(recorder):
        return _settled(stock, recorder, *args, **kwargs)
    steps, episodes = _steps_so_far(recorder), recorder._json_data["episodes"]
    chosen, before = argument(args, kwargs, 2, "env_idxs_to_flush"), len(episodes)
    envs = list(range(len(steps))) if chosen is None else [int(index) for index in chosen]
    result = _settled(stock, recorder, *args, **kwargs)
    if len(episodes) - before < len(envs):  # It has left out the empty ones.
        envs = [index for index in envs if steps[index] > 0]
    known = {
        **_episode_notes(recorder),
        **notes.of_episodes(recorder, (i for i in envs if not steps[i])),
    }
    for entry, index in zip(episodes[before:], envs):
        notes.add_to_episode(recorder._json_data[notes.KEY], entry, known.get(index, {}))
    if episodes[before:]:
        io_utils.dump_json(recorder._json_path, recorder._json_data, indent=2)
    return result


def _has_note(recorder: Any) -> bool:
    is_recording = vars(recorder).get("_trajectory_buffer") is not None
    return is_recording and notes.KEY in vars(recorder).get("_json_data", ())


def _steps_so_far(recorder: Any) -> Any:
    """``(num_envs,)``, in each one's current episode."""
    buffer = recorder._trajectory_buffer
    return len(buffer.done) - 1 - buffer.env_episode_ptr


def _episode_notes(recorder: Any) -> dict[int, dict[str, Any]]:
    found: dict[int, dict[str, Any]] = vars(recorder).setdefault("_ee_control_notes", {})
    return found


def reset(stock: Any, recorder: Any, *args: Any, **kwargs: Any) -> Any:
    """Set the controller's part of the recorded states aside until the episode starts.

    Between reset and step, ``replay_trajectory`` overwrites each entry of the last recorded state
    with the source file's, which has no such part if it is from another mode or release.
    """
    before_reset(recorder)
    result = _settled(stock, recorder, *args, **kwargs)
    states = getattr(recorder._trajectory_buffer, "state", None)
    if isinstance(states, dict) and ("controller" in states or arms_in(recorder, ArmAdapter)):
        names = [name for name in states if name not in _STATE_OF_EVERY_MODE]
        recorder._ee_control_aside = {name: states.pop(name) for name in names}
    return result


def _settled(stock: Any, recorder: Any, *args: Any, **kwargs: Any) -> Any:
    with without_unrecorded(recorder.unwrapped):
        aside = vars(recorder).pop("_ee_control_aside", None)
        if aside is not None:
            states = recorder._trajectory_buffer.state
            states.update(aside)
            # All of it: with one environment, replay_trajectory has put the second state here.
            _replace_last(states, common.to_numpy(recorder.base_env.get_state_dict()))
        return stock(recorder, *args, **kwargs)


def _replace_last(states: Any, state: Any) -> None:
    if isinstance(states, np.ndarray):
        states[-1] = state
    elif isinstance(states, dict):
        for name in states.keys() & state.keys():
            _replace_last(states[name], state[name])
