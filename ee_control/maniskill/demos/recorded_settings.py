"""Give an environment's arms the settings that episodes were recorded with."""

from __future__ import annotations

import json
import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ee_control.backends.runtime import outside_transforms
from ee_control.control.parameters import per_env_settings
from ee_control.control.settings import parse_settings
from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill import defaults
from ee_control.maniskill.arm import rotation_field
from ee_control.maniskill.arm.adapter import (
    ArmAdapter,
    arms_in,
    named_arms_in,
)
from ee_control.maniskill.arm.settings import Recorded
from ee_control.maniskill.demos import notes
from ee_control.maniskill.demos.notes import DEFAULTS, STOCKS_VALUES, Noted
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.program.per_env import PerEnv

_MAY_DIFFER = (*per_env_settings(), *STOCKS_VALUES)


def use_recorded_settings(
    env: Any, recording: str | os.PathLike[str] | Mapping[str, Any], episode_id: int | Sequence[int]
) -> None:
    """Make ``env`` move as it did in a recorded episode. Call it before that episode's reset.

    Its arms get the settings that the file notes, or for stock's files the preset of the simulation
    that recorded them, until the next call. Settings that you gave to either ``configure`` win,
    with a warning. A note that cannot be honoured raises. A joint mode's episode changes nothing.

    Recordings from 0.1 get that version's defaults, as the changelog lists them.
    Changes within an episode are not noted.

    Args:
        env: A ManiSkill environment in the episode's control mode, wrapped or not.
        recording: The path of the ``.h5`` or of its ``.json``, or that JSON as loaded.
        episode_id: As in the JSON. With many environments, one for all, or one for each.
    """
    name, description = "The recording", recording
    if not isinstance(description, Mapping):
        name = os.fspath(description)
        try:
            description = json.loads(Path(name).with_suffix(".json").read_bytes())
        except (OSError, ValueError) as problem:
            raise InputError(f"Cannot read the JSON of {name!r}: {problem}") from None
    listed = description.get("episodes") if isinstance(description, Mapping) else None
    entries = {x.get("episode_id"): x for x in listed or () if isinstance(x, dict)}
    ids = [episode_id] if isinstance(episode_id, Integral) else np.ravel(episode_id).tolist()
    for missing in (x for x in ids if x not in entries):
        raise InputError(unknown_choice("episode_id", missing, map(str, entries)))
    if len(ids) not in (1, env.unwrapped.num_envs):
        raise InputError(
            f"episode_id must be one number, or one for each of the {env.unwrapped.num_envs} "
            f"environments, but has {len(ids)}."
        )
    batch = notes.read_all(name, {**description, "episodes": [entries[x] for x in ids]})
    if any(x and not x.is_stocks for x in batch) and not arms_in(env, ArmAdapter):
        raise InputError(
            f"The episode is in {entries[ids[0]].get('control_mode')!r}, but no arm of this "
            "environment uses ee_control. Make it in that mode, with the plugin on."
        )
    apply(env, batch)


def for_making(noted: Noted | None, *, yields: bool = True) -> AbstractContextManager[None]:
    """Environments made in the block start with its settings, as ``tips`` cannot change later."""
    settings = _without_stocks_values(noted._replace(own={}).of_arm(None, None)) if noted else {}
    return defaults.underlaid(_yielding_to(defaults.current().given if yields else {}, settings))


def batches(noted: Sequence[Noted | None], size: int) -> Iterator[range]:
    """Runs of up to ``size`` episodes, whose settings one environment can have at once."""
    first = 0
    for index in range(1, len(noted) + 1):
        is_last = index in (len(noted), first + size)
        if is_last or not _can_share(noted[first], noted[index]):
            yield range(first, index)
            first = index


def _can_share(a: Noted | None, b: Noted | None) -> bool:
    def with_shapes(own: Mapping[str, Any]) -> Any:
        return {
            key: shape
            if key in _MAY_DIFFER and (shape := _shape(x)) is not None
            else (with_shapes(x) if isinstance(x, dict) and key not in DEFAULTS else x)
            for key, x in own.items()
        }

    def kind(noted: Noted) -> Any:
        return noted.is_before_0_2, noted.rotation_field, noted.settings, with_shapes(noted.own)

    return a is b or (a is not None and b is not None and kind(a) == kind(b))


def _shape(value: Any) -> tuple[int, ...] | None:
    """Of numbers as the JSON has them; None for anything else."""
    with suppress(TypeError, ValueError):
        return None if value is None or isinstance(value, bool) else np.array(value, float).shape
    return None


def apply(
    env: Any, batch: Sequence[Noted | None], *, yields: bool = True, as_released: bool = True
) -> None:
    """``batch`` has each environment's episode. Its last stands for any further environments.

    Args:
        yields: Whether the user's explicit settings win.
        as_released: Whether an earlier release's episode also gets that release's defaults.
    """
    if not all(_can_share(batch[0], other) for other in batch):
        raise InputError(
            "These episodes differ in settings that all environments share, such as the preset. "
            "Replay them in separate batches."
        )
    episodes = [noted for noted in batch if noted is not None]
    episodes += episodes[-1:] * (env.unwrapped.num_envs - len(episodes))
    for robot, name, arm in named_arms_in(env) if episodes else ():
        values = _in_rows([noted.of_arm(robot, name) for noted in episodes], arm.placement.device)
        stocks = _stocks_values(values, episodes[0], arm.part.config)
        settings = _without_stocks_values(values)
        chosen = _yielding_to(given := arm.settings.explicit if yields else {}, settings)
        _warn_of_differences(arm.settings, given, settings, chosen)
        if as_released and episodes[0].is_before_0_2:
            chosen = _yielding_to(chosen, _defaults_of_0_1(arm))
        arm.settings.replay(Recorded(chosen, stocks), arm)


def _in_rows(each: list[dict[str, Any]], device: torch.device) -> dict[str, Any]:
    """A ``PerEnv`` for whatever differs between the environments."""
    values = dict(each[0])
    for name in {name for own in each for name in own}:
        rows = [own.get(name, DEFAULTS.get(name)) for own in each]
        if any(row != rows[0] for row in rows):
            with outside_transforms():
                values[name] = PerEnv(torch.tensor(rows, dtype=DTYPE, device=device))
    return values


def _without_stocks_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in values.items() if name not in STOCKS_VALUES}


def _stocks_values(values: Mapping[str, Any], noted: Noted, config: Any) -> dict[str, Any]:
    """``alpha`` and the rotation's scale, where the episode had others than the config has."""
    found = {"alpha": values.get("alpha"), "rotation_scale": values.get(noted.rotation_field)}
    is_other_field = noted.rotation_field != rotation_field.in_use()
    if found["rotation_scale"] is None and is_other_field and hasattr(config, "rot_lower"):
        found["rotation_scale"] = rotation_field.value_in(config, noted.rotation_field)
    return {
        k: x.tensor.reshape(len(x.tensor), -1) if isinstance(x, PerEnv) else x
        for k, x in found.items()
        if x is not None
    }


def _defaults_of_0_1(arm: ArmAdapter) -> dict[str, Any]:
    """It held no goal, let a target sink into what blocked the hand, damped no press, and traded
    the position for a turn."""
    config, weight = arm.part.config, 0.01 if arm.arm.has_few_joints else 0.3
    unbounded = {"max_target_lead": (math.inf, math.inf)} if config.use_target else {}
    undamped = {"approach_speed": math.inf} if getattr(config, "law", "") == "impedance" else {}
    return {"hold": False, "rotation_weight": weight, **unbounded, **undamped}


def _yielding_to(first: Mapping[str, Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """``first``, and those of ``others`` that go with it: stock's presets take few settings."""
    chosen = {name: x for name, x in first.items() if not _is_default(name, x)}
    for name in sorted(others.keys() - first.keys(), key=lambda name: name != "preset"):
        with suppress(InputError):
            parse_settings({**chosen, name: others[name]})
            chosen[name] = others[name]
    return chosen


def _is_default(name: str, value: Any) -> bool:
    return bool(type(value) is type(DEFAULTS[name]) and value == DEFAULTS[name])


def _warn_of_differences(
    owner: Any, given: Mapping[str, Any], noted: Mapping[str, Any], chosen: Mapping[str, Any]
) -> None:
    if not given:
        return
    then, now = (parse_settings(x).as_dict() for x in (noted, chosen))
    if (differences := _differences(then, now)) and differences not in owner.warned_of:
        owner.warned_of.add(differences)
        warnings.warn(
            f"The settings that you gave win over the recording's: {differences}. Its actions may "
            "move the arm differently.",
            stacklevel=1,
        )


def _differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    then, now = (notes.as_read_back(x, lambda _: "a PerEnv") for x in (then, now))
    return "; ".join(f"{k!r} was {x!r} and is {now[k]!r}" for k, x in then.items() if x != now[k])


def problems_with(name: Any, description: Any) -> list[str]:
    """Why the actions of a JSON's episodes may not fit an environment that is made now."""
    try:
        episodes = [noted for noted in notes.read_all(name, description) if noted is not None]
    except InputError as problem:
        return [f"{problem} Its settings were not compared with the current ones."]
    now, problems = defaults.current().settings, list[str]()
    for noted in {repr(noted.setup): noted for noted in episodes}.values():
        then = parse_settings(noted._replace(own={}).of_arm(None, None))
        differences = _differences(
            {**then.as_dict(), "rotation_field": noted.rotation_field},
            {**now.as_dict(), "rotation_field": rotation_field.in_use()},
        )
        if differences and not noted.is_stocks:
            problems.append(f"was recorded with another ee_control setup: {differences}.")
        elif noted.is_stocks and then.preset != now.preset:
            problems.append(
                "was recorded with stock ManiSkill's end-effector controller, and its actions "
                f"move the arm differently under preset={now.preset.name!r}. To run a policy that "
                f"learnt from them, use configure(preset={then.preset.name!r}) or "
                f'''{defaults.VARIABLE}='{{"preset": "{then.preset.name}"}}'.'''
            )
    if any(noted.own for noted in episodes):
        problems.append(f"has episodes with settings of their own, under each one's {notes.KEY!r}.")
    advice = "To replay an episode, call ee_control.maniskill.use_recorded_settings first."
    return [f"{str(name)!r} {problem} {advice}" for problem in dict.fromkeys(problems)]
