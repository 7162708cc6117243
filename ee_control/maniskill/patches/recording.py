"""Keep ManiSkill's recordings right: their note of our settings, first states and conversions."""

from __future__ import annotations

from typing import Any

import numpy as np
from mani_skill.utils import common, io_utils

from ee_control.errors import InputError
from ee_control.maniskill.control import default_hold
from ee_control.maniskill.control.subcontrollers import OUR_ARMS, arms_in
from ee_control.maniskill.demos import notes
from ee_control.maniskill.patches import replay
from ee_control.maniskill.patches.patch import argument
from ee_control.maniskill.torque.controller import TorqueController

_STATE_OF_EVERY_MODE = ("actors", "articulations")


def convert(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock's converter would save wrong actions where a setting changes what they mean."""
    env = argument(args, kwargs, 3, "env")
    if arms_in(env, TorqueController):
        raise InputError("Joint targets cannot be converted to a torque mode. Use a pd_ee_* mode.")
    for arm in arms_in(env):
        changed = {
            "rotation_vector_actions": arm._command.rotation == "rotation_vector",
            "tool_offset": arm._tools_in_tips(),
            "tips": len(arm._tip_links) > 1,
        }
        for name in filter(changed.get, changed):
            raise InputError(
                f"ManiSkill's converter does not know the setting {name}. Turn it off, or use: "
                "ee-control convert INPUT.h5 OUTPUT.h5 --control-mode MODE"
            )
    return stock(*args, **kwargs)


def start(stock: Any, recorder: Any, *args: Any, **kwargs: Any) -> None:
    stock(recorder, *args, **kwargs)
    arms = arms_in(recorder, OUR_ARMS)
    if arms and recorder.save_trajectory:
        recorder._json_data[notes.KEY] = notes.of_file(arms[0]._arm_settings.of_environment)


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
    replay.before_reset(recorder)
    result = _settled(stock, recorder, *args, **kwargs)
    states = getattr(recorder._trajectory_buffer, "state", None)
    if isinstance(states, dict) and ("controller" in states or arms_in(recorder, OUR_ARMS)):
        names = [name for name in states if name not in _STATE_OF_EVERY_MODE]
        recorder._ee_control_aside = {name: states.pop(name) for name in names}
    return result


def _settled(stock: Any, recorder: Any, *args: Any, **kwargs: Any) -> Any:
    with default_hold.left_out(recorder.unwrapped):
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
