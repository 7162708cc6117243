"""Write and read what a recording's JSON notes about ee_control.

docs/demonstrations.md gives the format.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Callable, NamedTuple

from ee_control.backends.versions import installed_version
from ee_control.control.settings import Settings, parse_settings
from ee_control.control.terms.collisions import NamedActor, as_json
from ee_control.errors import InputError
from ee_control.maniskill.arm import rotation_field
from ee_control.maniskill.arm.adapter import (
    named_arms_in,
)
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.cpu_batches import names_gpu
from ee_control.program.per_env import PerEnv

KEY = "ee_control"
"""Of the file's note, and in an episode of its arms' own settings."""
SETUP = "ee_control_setup"
"""Of an episode's copy of the file's note. Merging keeps episodes whole, but only one such note."""
OF_THE_RECORDER = {"source_type": "scripted", "source_desc": "ee-control record"}
"""ManiSkill's own entries for where a file comes from."""
STOCKS_VALUES = ("alpha", *rotation_field.DEFAULTS)
DEFAULTS = Settings().as_dict()
_FORMAT, _STOCK = 3, "stock"


def of_file(settings: Settings) -> dict[str, Any]:
    return {
        "format_version": _FORMAT,
        "version": installed_version("ee-control") or "unknown",
        "rotation_field": rotation_field.in_use(),
        "settings": as_read_back(settings.as_dict()),
    }


def of_episodes(env: Any, env_indices: Iterable[int]) -> dict[int, dict[str, Any]]:
    """For each environment: by robot and arm, what its arms have now beyond the file's settings."""
    found: dict[int, dict[str, Any]] = {index: {} for index in env_indices}
    rows_of = cache(lambda value: value.tensor.tolist())
    for robot, name, arm in named_arms_in(env) if found else ():
        own = arm.settings.own()
        if isinstance(arm, PositionArm):
            own.update(arm.changed_stock_values())
        for index, note in found.items() if own else ():
            arms = note if robot is None else note.setdefault(robot, {})
            arms[name or "arm"] = as_read_back(own, lambda x, env=index: rows_of(x)[env])
    return found


def add_to_episode(file_note: dict[str, Any], entry: dict[str, Any], own: dict[str, Any]) -> None:
    changed = {k: x for k, x in file_note["settings"].items() if x != DEFAULTS[k]}
    entry.pop(KEY, None)
    entry.update({SETUP: {**file_note, "settings": changed}, **({KEY: own} if own else {})})


def as_read_back(values: Any, row_of: Callable[..., Any] = repr) -> Any:
    """Tuples become lists, and infinity, which JSON lacks, becomes "Infinity"."""
    text = json.dumps(values, default=lambda x: row_of(x) if isinstance(x, PerEnv) else as_json(x))
    return json.loads(text, parse_constant=str)


class Noted(NamedTuple):
    """What one episode was recorded with. Values are as the JSON has them."""

    setup: dict[str, Any]
    """The note of the file that it was recorded in."""
    own: dict[str, Any]
    """By robot, if there are several, and by arm."""

    @property
    def is_stocks(self) -> bool:
        return bool(self.setup.get("version") == _STOCK)

    @property
    def is_before_0_2(self) -> bool:
        return bool(self.setup["format_version"] < _FORMAT)

    @property
    def rotation_field(self) -> str:
        """Stock's files do not say, and ManiSkill itself assumes its own."""
        return rotation_field.in_use() if self.is_stocks else self.setup.get(*_ROTATION_FIELD)

    @property
    def settings(self) -> dict[str, Any]:
        """The environment's, where they were not that release's defaults."""
        usual = {**DEFAULTS, "hold": False} if self.is_before_0_2 else DEFAULTS
        return {k: x for k, x in self.setup["settings"].items() if x != usual.get(k, ())}

    def of_arm(self, robot: str | None, name: str | None) -> dict[str, Any]:
        """Its settings and ``STOCKS_VALUES``, as ``arm.configure`` would take them."""
        arms = self.own if robot is None else self.own.get(robot, {})
        return self._values(arms.get(name or "arm", {}))

    def _values(self, own: Mapping[str, Any]) -> dict[str, Any]:
        values = {k: _as_given(k, x) for k, x in {**self.settings, **own}.items()}
        return {k: x for k, x in values.items() if x != DEFAULTS.get(k, ())}


_ROTATION_FIELD = ("rotation_field", "rot_lower")


def _as_given(name: str, value: Any) -> Any:
    if name in ("tips", "actor"):
        return value
    if isinstance(value, dict):
        fields = {key: _as_given(key, item) for key, item in value.items()}
        return NamedActor(**fields) if name == "obstacles" and "actor" in fields else fields
    if isinstance(value, list):
        items = [_as_given(name, item) for item in value]
        # A row of a PerEnv may hold one number for all.
        return items[0] if len(items) == 1 and isinstance(items[0], (int, float)) else items
    if isinstance(value, float) and value.is_integer():  # Some tools write 12 as 12.0.
        return int(value)
    return {"Infinity": math.inf, "-Infinity": -math.inf}.get(value, value)


def read(description: Mapping[str, Any], entry: Mapping[str, Any]) -> Noted | None:
    """None for an episode in a joint mode. Raises if the notes cannot be honoured."""
    # A task with several robots has a mode for each.
    mode = str(entry.get("control_mode") or _env_kwargs(description).get("control_mode"))
    is_noted = SETUP in entry or (KEY in description and "pd_joint" not in mode)
    if not (is_noted or "_ee_" in mode):
        return None
    if KEY in description:
        _checked(description[KEY], {})
    if SETUP in entry:
        return _checked(entry[SETUP], entry.get(KEY, {}))
    if KEY in description and description[KEY]["format_version"] < _FORMAT:
        return _checked(description[KEY], entry.get(KEY, {}))
    if KEY in entry:
        raise InputError(
            "has an episode whose file's note was lost in a merge. Merge the files again with "
            "ee-control run -m mani_skill.trajectory.merge_trajectory."
        )
    preset = "maniskill_gpu" if _was_on_gpu(description, entry) else "maniskill_cpu"
    setup = {"format_version": _FORMAT, "version": _STOCK, "settings": {"preset": preset}}
    return Noted(setup, {})


def _env_kwargs(description: Mapping[str, Any]) -> Mapping[str, Any]:
    info = description.get("env_info")
    arguments = info.get("env_kwargs") if isinstance(info, dict) else None
    return arguments if isinstance(arguments, dict) else {}


def _was_on_gpu(description: Mapping[str, Any], entry: Mapping[str, Any]) -> bool:
    if KEY in description:  # Merged, so the arguments may be another file's.
        return not entry.get("reset_kwargs")  # Stock leaves them empty with many environments.
    arguments = _env_kwargs(description)
    backend, count = arguments.get("sim_backend") or "auto", arguments.get("num_envs")
    return names_gpu(backend) or (
        backend == "auto" and isinstance(count, (int, float)) and count > 1
    )


def _checked(setup: Any, own: Any) -> Noted:
    """An error's message is the rest of a sentence about the file."""
    version = setup.get("format_version") if isinstance(setup, dict) else None
    if isinstance(version, int) and version > _FORMAT:
        raise InputError(f"has a note from a newer ee_control (format {version}). Upgrade to that.")
    is_whole = version in (1, 2, 3) and isinstance(setup.get("settings"), dict)
    if not (is_whole and setup.get(*_ROTATION_FIELD) in tuple(rotation_field.DEFAULTS)):
        raise InputError(f"has a damaged {KEY!r} note: {setup!r:.200}.")
    noted = Noted(setup, own)
    for of_arm in ({}, *_of_each_arm(own)):
        try:
            values = noted._values(of_arm)
            parse_settings({k: x for k, x in values.items() if k not in STOCKS_VALUES})
        except (TypeError, InputError) as problem:
            raise InputError(f"notes a setting that cannot be honoured: {problem}") from None
    return noted


def _of_each_arm(own: Any, depth: int = 0) -> Iterable[Mapping[str, Any]]:
    if not isinstance(own, dict):
        raise InputError(f"has an episode with a damaged {KEY!r} entry: {own!r:.200}.")
    is_one_arms = any(k in DEFAULTS or not isinstance(x, dict) for k, x in own.items())
    if depth == 2 or (depth == 1 and is_one_arms):
        return [own]
    return [arm for inner in own.values() for arm in _of_each_arm(inner, depth + 1)]


def read_all(name: Any, description: Any) -> list[Noted | None]:
    """For each episode of a JSON that may be no recording's at all. ``name`` is the file's."""
    episodes = description.get("episodes") if isinstance(description, dict) else None
    if not (isinstance(episodes, list) and all(isinstance(x, dict) for x in episodes)):
        return []
    known: dict[str, Noted | None] = {}
    try:
        for key, entry in (keyed := [(_notes_in(entry), entry) for entry in episodes]):
            if key not in known:
                known[key] = read(description, entry)
    except InputError as problem:
        raise InputError(f"{str(name)!r} {problem}") from None
    return [known[key] for key, _ in keyed]


def _notes_in(entry: Mapping[str, Any]) -> str:
    return repr([*map(entry.get, ("control_mode", KEY, SETUP)), not entry.get("reset_kwargs")])
