"""The backend and settings that new environments get."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from ee_control.backends.chooser import check_backend_name
from ee_control.control.settings import Settings, parse_settings
from ee_control.control.terms.collisions import STATIC, as_json, in_scene
from ee_control.errors import InputError
from ee_control.maniskill import release

# The process environment is the one store, so that it can also be set from outside.
VARIABLE = "EE_CONTROL_SETTINGS"
_MOST_CHARACTERS = 130_000  # With a longer variable, Linux starts no process.


class Defaults(NamedTuple):
    backend: str
    settings: Settings
    given: Mapping[str, Any]
    """The settings that the user has named."""


_underlaid: list[Mapping[str, Any]] = []


@contextmanager
def underlaid(settings: Mapping[str, Any]) -> Iterator[None]:
    """Environments made in the block get these settings, without their counting as the user's."""
    _underlaid.append(settings)
    try:
        yield
    finally:
        _underlaid.pop()


def configure(backend: str = "auto", **settings: Any) -> None:
    """Set the backend and ``Controller`` settings of environments made from now on.

    Each call replaces the one before, so ``configure()`` restores the defaults. Existing
    environments keep what they have, and workers spawned later inherit the new values.
    For a ``PerEnv`` or an actor, or to change one live arm, use that arm's own ``configure``.
    """
    checked = _check(backend, **settings).settings
    live = dict.fromkeys(checked.per_env(), "is a PerEnv")
    if set(in_scene(checked["obstacles"])) - {STATIC}:
        live["obstacles"] = "holds an actor"
    for name, what in live.items():
        setting, value = (
            name.partition("[")[0],
            "[...]" if "[" in name or name == "obstacles" else "PerEnv(...)",
        )
        raise InputError(
            f"The setting {name} {what}, but this function stores constants for environments "
            "that do not exist yet. Make the environment, and then use "
            f'env.unwrapped.agent.controller.controllers["arm"].configure({setting}={value}).'
        )
    plain = {name: checked[name] for name in settings}
    text = json.dumps({"backend": backend, **plain}, default=as_json)
    if len(text) > _MOST_CHARACTERS:
        raise InputError(
            f"These settings take {len(text):,} characters, but workers inherit at most "
            f"{_MOST_CHARACTERS:,}. Give so many obstacles to the arm's own configure."
        )
    os.environ[VARIABLE] = text


def defaults_for(scene: Any) -> Defaults:
    """The defaults as they were when the environment of this ``ManiSkillScene`` first asked."""
    # Reconfiguring rebuilds the scene, agent and controllers, but hands on this one object.
    memory = vars(release.sim_config(scene))
    if "_ee_control_defaults" not in memory:
        now = current()
        if _underlaid:
            now = now._replace(settings=parse_settings(_underlaid[-1]))
        memory["_ee_control_defaults"] = now
    defaults: Defaults = memory["_ee_control_defaults"]
    return defaults


def current() -> Defaults:
    text = os.environ.get(VARIABLE, "").strip() or "{}"
    try:
        return _check(**json.loads(text))
    except (ValueError, TypeError) as problem:
        raise InputError(
            f"{VARIABLE}={text!r} must be a JSON object of configure()'s arguments: {problem}"
        ) from None


def _check(backend: str = "auto", **settings: Any) -> Defaults:
    check_backend_name(backend)
    return Defaults(backend, parse_settings(settings), settings)
