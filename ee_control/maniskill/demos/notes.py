"""What a recording's JSON notes about ee_control. docs/demonstrations.md gives the format."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cache
from typing import Any, Callable

from ee_control.backends.versions import installed_version
from ee_control.control.collision.settings import as_json
from ee_control.control.settings import Settings
from ee_control.maniskill import defaults
from ee_control.maniskill.control import rotation_field
from ee_control.maniskill.control.controllers import EEPosController
from ee_control.maniskill.control.subcontrollers import OUR_ARMS, beside_our_arms
from ee_control.program.per_env import PerEnv

KEY = "ee_control"
# A file has the second only if its episodes have notes too, so earlier releases read all others.
_PLAIN_FORMAT, _FORMAT_WITH_EPISODES = 1, 2


def of_file(settings: Settings) -> dict[str, Any]:
    return {
        "format_version": _PLAIN_FORMAT,
        "version": installed_version("ee-control") or "unknown",
        "settings": _as_read_back(settings.as_dict()),
    }


def of_episodes(env: Any, env_indices: Iterable[int]) -> dict[int, dict[str, Any]]:
    """For each environment: by robot and arm, what its arms have now beyond the file's settings."""
    found: dict[int, dict[str, Any]] = {index: {} for index in env_indices}
    rows_of = cache(lambda value: value.tensor.tolist())
    for robot, name, arm in beside_our_arms(env) if found else ():
        if not isinstance(arm, OUR_ARMS):
            continue
        own = arm._arm_settings.own()
        if isinstance(arm, EEPosController):
            arm._current_route()
            stocks = {
                "alpha": arm._fields.alpha,
                rotation_field.in_use(): arm._fields.rotation_scale,
            }
            own.update({k: x for k, x in stocks.items() if isinstance(x, PerEnv)})
        for index, note in found.items() if own else ():
            arms = note if robot is None else note.setdefault(robot, {})
            arms[name or "arm"] = _as_read_back(own, lambda x, env=index: rows_of(x)[env])
    return found


def add_to_episode(file_note: dict[str, Any], entry: dict[str, Any], note: dict[str, Any]) -> None:
    if note:
        entry[KEY], file_note["format_version"] = note, _FORMAT_WITH_EPISODES


def _as_read_back(values: dict[str, Any], row_of: Callable[..., Any] = repr) -> Any:
    """Tuples become lists, and infinity, which JSON lacks, becomes "Infinity"."""
    text = json.dumps(values, default=lambda x: row_of(x) if isinstance(x, PerEnv) else as_json(x))
    return json.loads(text, parse_constant=str)


def problems_with(note: Any) -> list[str]:
    """Why a file with this note may not replay now. Each is the rest of a sentence about it."""
    unchecked = "so its ee_control settings were not compared with the current ones."
    version = note.get("format_version") if isinstance(note, dict) else None
    if isinstance(version, int) and version > _FORMAT_WITH_EPISODES:
        return [f"has a note from a newer ee_control (format {version}), {unchecked}"]
    is_known = version in (_PLAIN_FORMAT, _FORMAT_WITH_EPISODES)
    if not is_known or not isinstance(note.get("settings"), dict):
        return [f"has a damaged {KEY!r} entry, {unchecked}"]
    problems = []
    if differences := _differences(note, of_file(defaults.current().settings)):
        problems.append(
            f"was recorded with another ee_control setup: {'; '.join(differences)}. Its actions "
            f"may move the arm differently. Set settings with configure() or {defaults.VARIABLE}."
        )
    if version == _FORMAT_WITH_EPISODES:
        problems.append(
            f"has episodes with settings of their own, under each one's {KEY!r}. Unless the task "
            "sets those again, give them to arm.configure() before you replay an episode."
        )
    return problems


def _differences(note: dict[str, Any], now: dict[str, Any]) -> list[str]:
    then = {**of_file(Settings())["settings"], **note["settings"], "version": note.get("version")}
    current = {**now["settings"], "version": now["version"]}
    return [
        f"{name!r} was {value!r} and is {repr(current[name]) if name in current else 'unknown'}"
        for name, value in then.items()
        if name not in current or value != current[name]
    ]
