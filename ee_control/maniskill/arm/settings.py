"""One arm's settings: those that its environment was made with, and ``arm.configure``'s on top.

While an episode is replayed, its noted settings take the place of all that the user did not give.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ee_control.control.settings import Settings, parse_settings
from ee_control.errors import InputError
from ee_control.maniskill import release, usage
from ee_control.maniskill.arm.config import replace_stock_values
from ee_control.maniskill.arm.state import IN_RESET, is_flagged
from ee_control.maniskill.defaults import Defaults, defaults_for
from ee_control.maniskill.simulator.buffers import DTYPE, is_readable
from ee_control.program.per_env import PerEnv

if TYPE_CHECKING:
    from ee_control.maniskill.arm.adapter import ArmAdapter


class Configured(NamedTuple):
    settings: Settings
    own_names: frozenset[str] = frozenset()
    """Those that ``arm.configure`` has set."""


class Recorded(NamedTuple):
    settings: dict[str, Any]
    """All that are not defaults."""
    stock_values: dict[str, Any]
    """``alpha`` and ``rotation_scale``, where they are not the config's."""


class ArmSettings:
    """Shared by an arm's controllers in every mode, and by those that reconfiguring builds.

    Attributes:
        explicit: What the user gave to either ``configure``. A task's own calls do not count.
    """

    def __init__(self, defaults: Defaults) -> None:
        self.backend, self.of_environment = defaults.backend, defaults.settings
        self.current, self.explicit = Configured(defaults.settings), dict(defaults.given)
        self.warned_of: set[str] = set()
        self._recorded: Recorded | None = None
        self._tasks_tensors: dict[str, PerEnv] = {}

    @classmethod
    def of(cls, part: Any) -> ArmSettings:
        usage.note_use()
        # Reconfiguring rebuilds the scene, agent and controllers, but hands on this one object.
        arms = vars(release.sim_config(part.scene)).setdefault("_ee_control_arms", {})
        key = (part.articulation.name, frozenset(part.config.joint_names))
        found: ArmSettings = arms.setdefault(key, cls(defaults_for(part.scene)))
        return found

    @property
    def now(self) -> Settings:
        return self.current.settings

    def change(self, changes: Mapping[str, Any], arm: ArmAdapter) -> None:
        """For ``arm.configure``. If it raises, the old settings return."""
        is_by_task = is_flagged(arm.scene, IN_RESET)
        tensors = {name: x for name, x in changes.items() if isinstance(x, PerEnv)}
        if is_by_task and self._recorded is not None:
            changes = tensors
        self._replace({**self.current.settings.changed, **changes}, changes, arm)
        self._tasks_tensors = {k: x for k, x in self._tasks_tensors.items() if k not in changes}
        if is_by_task:
            self._tasks_tensors.update(tensors)
        else:
            self.explicit.update(changes)

    def replay(self, recorded: Recorded, arm: ArmAdapter) -> None:
        """A task keeps its ``PerEnv``s, as it may write into them during the episode."""
        self._tasks_tensors = {
            name: x for name, x in self._tasks_tensors.items() if name in recorded.settings
        }
        settings = {**recorded.settings, **self._tasks_tensors}
        if self._recorded is None or recorded.settings != self._recorded.settings:
            self._replace(settings, settings.keys() - self.of_environment.changed.keys(), arm)
        self._recorded = recorded
        self.write_recorded_values(arm.part.config)

    def write_recorded_values(self, config: Any) -> None:
        """Call it at each reset, when the task has drawn its own and may have rebuilt the arm."""
        if self._recorded is None:
            return
        for name, own in self._tasks_tensors.items():
            if (value := self._recorded.settings.get(name)) is not None:
                rows = value.tensor if isinstance(value, PerEnv) else own.tensor.new_tensor([value])
                own.tensor.detach().copy_(rows.reshape(len(rows), *own.tensor.shape[1:]))
        replace_stock_values(config, self._recorded.stock_values)

    def _replace(self, values: Mapping[str, Any], changed: Iterable[str], arm: ArmAdapter) -> None:
        before, names = self.current
        settings = parse_settings(values)
        if settings["tips"] != before["tips"]:
            raise InputError(
                "The setting tips decides the action space, so a live arm cannot change it. "
                "Give it to ee_control.maniskill.configure before making the environment."
            )
        old_tools = arm.tools()
        old, self.current = self.current, Configured(settings, names.union(changed))
        try:
            arm.prepare()
        except BaseException:
            self.current = old
            arm.prepare()
            raise
        if settings["tool_offset"] != before["tool_offset"]:
            arm.retool(old_tools)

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
