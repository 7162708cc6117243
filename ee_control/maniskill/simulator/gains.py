"""Read the gains that the joint drives have now, which a task may have changed or randomised."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ee_control.robot.tree import Floats


def drive_gains(robot: Any, joint_names: Sequence[str]) -> Floats:
    """``(2, num_envs, N)``: the stiffness, then the damping."""
    joints = [robot.joints_map[name]._objs for name in joint_names]
    stiffness = [[own.stiffness for own in copies] for copies in joints]
    damping = [[own.damping for own in copies] for copies in joints]
    return np.array([stiffness, damping], dtype=np.float64).transpose(0, 2, 1)


class DriveLags:
    """Damping over stiffness: the seconds by which a steadily moving joint trails its target."""

    def __init__(self, robot: Any, joint_names: Sequence[str]) -> None:
        self._joints = [robot.joints_map[name]._objs for name in joint_names]
        self._seconds = np.zeros((len(robot._objs), len(joint_names)))
        self.unread = set(range(len(robot._objs)))
        """The environments whose gains have been set since they were read."""

    def longest_s(self) -> float:
        """Of all joints and environments."""
        for env in self.unread:
            drives = (copies[env] for copies in self._joints)
            self._seconds[env] = [x.damping / x.stiffness if x.stiffness else 0.0 for x in drives]
        self.unread.clear()
        return float(self._seconds.max())
