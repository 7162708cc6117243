"""One arm's settings: those that its environment was made with, and ``arm.configure``'s on top."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import torch

from ee_control.control.settings import Settings, parse_settings
from ee_control.errors import InputError
from ee_control.maniskill import release, usage
from ee_control.maniskill.defaults import defaults_for
from ee_control.maniskill.simulator.joints import DTYPE, is_readable


class Configured(NamedTuple):
    settings: Settings
    own_names: frozenset[str] = frozenset()
    """Those that ``arm.configure`` has set."""


class ArmSettings:
    """Shared by an arm's controllers in every mode, and by those that reconfiguring builds."""

    def __init__(self, backend: str, settings: Settings) -> None:
        self.backend, self.of_environment = backend, settings
        self.current = Configured(settings)

    @classmethod
    def of(cls, arm: Any) -> ArmSettings:
        usage.note_use()
        # Reconfiguring rebuilds the scene, agent and controllers, but hands on this one object.
        arms = vars(release.sim_config(arm.scene)).setdefault("_ee_control_arms", {})
        key = (arm.articulation.name, frozenset(arm.config.joint_names))
        found: ArmSettings = arms.setdefault(key, cls(*defaults_for(arm.scene)))
        return found

    def change(self, changes: Mapping[str, Any], prepare: Callable[[], None]) -> None:
        """``prepare`` readies the arm for ``current``. If it raises, the old settings return."""
        before, names = self.current
        settings = parse_settings({**before.changed(), **changes}, with_torques=True)
        if settings.tips != before.tips:
            raise InputError(
                "The setting tips decides the action space, so a live arm cannot change it. "
                "Give it to ee_control.maniskill.configure before making the environment."
            )
        old, self.current = self.current, Configured(settings, names.union(changes))
        try:
            prepare()
        except BaseException:
            self.current = old
            prepare()
            raise

    def own(self) -> dict[str, Any]:
        """Those that differ from the environment's."""
        now, usual = self.current.settings.as_dict(), self.of_environment.as_dict()
        return {name: value for name, value in now.items() if value != usual[name]}


def check_per_env(settings: Settings, num_envs: int, device: torch.device) -> None:
    """A kernel reads their memory in place."""
    for name, value in settings.per_env().items():
        tensor = value.tensor
        if not is_readable(tensor, (num_envs, *tensor.shape[1:]), device):
            raise InputError(
                f"The setting {name} is a PerEnv of shape {tuple(tensor.shape)} and dtype "
                f"{tensor.dtype} on {tensor.device}, but must be a plain {DTYPE} tensor on "
                f"{device}, with one row for each of the {num_envs} environments."
            )
