"""Find the controllers of an environment's robots. A *part* moves one group of joints."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ee_control.maniskill.controllers import EEPosController


def parts_of(controller: Any) -> list[Any]:
    return list(_by_name(controller).values())


def parts_beside_our_arms(env: Any) -> Iterator[tuple[str | None, str | None, Any]]:
    """Each part of the robots that have an arm of ours, after its robot's name and its own.

    A task's only robot has no name, and neither has a controller that is not a group of parts.
    """
    agent = getattr(getattr(env, "unwrapped", None), "agent", None)
    for robot, each in getattr(
        agent, "agents_dict", {} if agent is None else {None: agent}
    ).items():
        parts = _by_name(each.controller)
        if any(isinstance(part, EEPosController) for part in parts.values()):
            yield from ((robot, name, part) for name, part in parts.items())


def arms_in(env: Any) -> list[Any]:
    return [part for *_, part in parts_beside_our_arms(env) if isinstance(part, EEPosController)]


def _by_name(controller: Any) -> dict[str | None, Any]:
    return getattr(controller, "controllers", {None: controller})
