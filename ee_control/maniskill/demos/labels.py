"""Label an episode with the actions that would give its motion in an ``ActionFormat``."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ee_control.action_format import ActionFormat
from ee_control.errors import InputError
from ee_control.maniskill.policy_robot import PolicyRobot

DATASET = "formatted_actions"
"""In each episode's group. Its ``actions`` stay the control mode's, so that it still replays."""
CLIPPED = "labels_beyond_range"
"""In an episode's report."""


class Labeller:
    """With ``chunk_length``, each step's label is the whole chunk that begins there."""

    def __init__(self, format: ActionFormat, chunk_length: int | None) -> None:
        if chunk_length is None and "chunk" in (format.reference, format.gripper_reference):
            raise InputError("This format refers to a chunk's start, so give --chunk-length too.")
        self.format, self._chunk_length = format, chunk_length

    def check(self, env: Any) -> None:
        PolicyRobot(env, self.format)

    def observe(self, env: Any, has_stepped: bool) -> dict[str, Any]:
        """What ``labels`` needs of one state. ``pose`` is what the step to it stands for."""
        robot = PolicyRobot(env, self.format)
        hand = robot.hands()
        return {
            "hand": hand,
            "pose": robot.goals() if has_stepped and self.format.setpoint else hand,
            "opening": robot.openings(),
            "commanded": robot.openings(commanded=True),
        }

    def labels(self, observed: dict[str, Any]) -> tuple[Any, int]:
        """From one episode's ``(steps + 1, ...)`` arrays to ``(steps, width)``, or with chunks to
        ``(steps, H, width)``. A chunk that passes the end stays at the last pose.

        With them comes the number of steps whose own label is beyond the format's range.
        """
        hand, pose, opening, commanded = (
            torch.tensor(observed[name], dtype=torch.float64)
            for name in ("hand", "pose", "opening", "commanded")
        )
        format, steps = self.format, len(hand) - 1
        first = torch.arange(steps)[:, None]
        now = (first + torch.arange(self._chunk_length or 1)).clamp(max=steps)
        then = (now + 1).clamp(max=steps)

        def reference(kind: str, measured: Any, wanted: Any) -> Any:
            return wanted[now] if kind == "target" else measured[first if kind == "chunk" else now]

        of_arm = format.from_pose(pose[then], reference(format.reference, hand, pose), hand[now])
        before = reference(format.gripper_reference, opening, commanded)
        whole = torch.cat([of_arm.flatten(2), format.from_opening(commanded[then], before)], dim=-1)
        labels = (whole if self._chunk_length else whole[:, 0]).float().numpy()
        return labels, self._count_clipped(of_arm[:, 0]) if format.normalized else 0

    def _count_clipped(self, of_arm: Tensor) -> int:
        """Among ``(steps, T, width)`` actions."""
        sizes = of_arm.abs()
        if self.format.clip == "norm":
            sizes = torch.cat([sizes[..., :3], sizes[..., 3:].norm(dim=-1, keepdim=True)], dim=-1)
        return int((sizes > 1.001).flatten(1).any(dim=1).sum())  # Beyond rounding.
