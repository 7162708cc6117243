"""The arm's robots, settings and tools, which ``arm.configure`` changes while it runs."""

from __future__ import annotations

from typing import Any

import torch
from mani_skill.utils.structs import Pose
from typing_extensions import Unpack

from ee_control.backends.runtime import outside_transforms
from ee_control.control.fitting import fitted_chain
from ee_control.control.settings import ControllerSettings, Settings
from ee_control.control.terms.base import Arm
from ee_control.control.terms.mimic_targets import MimicTargets
from ee_control.maniskill.control import differing_robots
from ee_control.maniskill.control.arm_settings import ArmSettings
from ee_control.maniskill.control.collisions import with_large_other_joints
from ee_control.maniskill.control.state import StatefulController
from ee_control.maniskill.control.tools import Tools, retooled, stacked
from ee_control.maniskill.simulator.articulation import Robots, controlled_robots


class ConfigurableController(StatefulController):
    """The part of ``EEPosController`` that knows what it controls, and under which settings."""

    _arm_settings: ArmSettings

    def _read_robots(self) -> Robots:
        config, tips = self._config_as_built, self._settings.tips
        wants_mimics, wants_other_limbs = self._what_to_read()
        robots = controlled_robots(self.articulation, config, tips, wants_mimics)
        return with_large_other_joints(robots, self.articulation) if wants_other_limbs else robots

    def _what_to_read(self) -> tuple[bool, bool]:
        """Whether the mimic joints, which stock's solvers and the presets that copy them ignore;
        and whether the joints of other limbs."""
        return self._settings.preset == "accurate", self._settings.avoids_collisions

    def _use_robots(self, robots: Robots) -> None:
        self._what_was_read: tuple[bool, bool] | None = None  # After an error, they are read again.
        self._robots, self._chain = robots, fitted_chain(robots.chains[0], self._settings)
        self._arm = Arm(self._chain, len(self.joints))
        self._robot_terms = differing_robots.terms_for(robots, self._arm, self._placement.device)
        if robots.mimics.keys() & self._arm.joint_names:
            self._robot_terms.append(MimicTargets.of_mimics(self._arm, robots.mimics))
        self._what_was_read = self._what_to_read()
        self._tools = Tools(None, self._arm, self.scene.num_envs, self._placement.device)
        active = [joint.name for joint in self.articulation.active_joints]
        columns = [active.index(name) for name in self._chain.joint_names]
        with outside_transforms():
            self._qpos_columns = torch.tensor(columns, device=self.device)

    @property
    def _settings(self) -> Settings:
        return self._arm_settings.current.settings

    def configure(self, **settings: Unpack[ControllerSettings]) -> None:
        """Change these settings of this arm from its next step on, and keep the others.

        They last through resets, reconfiguration and changes of the control mode. A ``PerEnv``
        takes a float32 ``(num_envs, ...)`` tensor on the simulation's device. If anything is
        wrong, nothing changes. See docs/settings.md for the meanings, frames and units.
        """
        self._arm_settings.change(settings, self)

    def _retool(self, old_tools: list[Any]) -> None:
        """The same pose of the arm, or a virtual target would pull the new tool to the old one."""
        if self._target_pose is not None:
            self._target_pose = retooled(self._target_pose, old_tools, self._tools_in_tips())

    def _tools_in_tips(self) -> list[Any]:
        setting = self._settings.of_terms.get("tool_offset")
        if setting is not self._tools.setting:
            self._tools = Tools(setting, self._arm, self.scene.num_envs, self._placement.device)
        return self._tools.in_tips()

    @property
    def ee_pos(self) -> Any:
        return super().ee_pos if self._is_patched("ee_pos") else self.ee_pose.p

    @property
    def ee_pose(self) -> Any:
        """The tool in the world. With T tips, its ``raw_pose`` is ``(num_envs, T, 7)``."""
        poses = [super().ee_pose, *(link.pose for link in self._tip_links[1:])]
        if tools := self._tools_in_tips():
            poses = [pose * tool for pose, tool in zip(poses, tools)]
        return stacked(poses)

    @property
    def ee_pose_at_base(self) -> Any:
        if self._is_patched("ee_pose_at_base"):
            return super().ee_pose_at_base
        world_in_base, tools = self.root_link.pose.inv(), self.ee_pose
        each = [tools] if len(self._tip_links) == 1 else map(Pose, tools.raw_pose.unbind(1))
        return stacked([world_in_base * tool for tool in each])
