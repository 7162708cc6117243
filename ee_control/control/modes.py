"""The eight control modes: what each one's action means, in the terms of ManiSkill's configs."""

from __future__ import annotations

from typing import Any, NamedTuple

from ee_control.control.actions import Command
from ee_control.control.presets import IMPEDANCE, OSC, VARIABLE_IMPEDANCE, TorquePreset
from ee_control.control.settings import Settings
from ee_control.errors import InputError, unknown_choice

POSITION_FRAMES = ("root_translation", "body_translation")
POSE_FRAMES = tuple(
    f"{translation}:{rotation}_aligned_body_rotation"
    for translation in POSITION_FRAMES
    for rotation in ("root", "body")
)


class Mode(NamedTuple):
    frame: str = POSE_FRAMES[0]
    rotates: bool = True
    use_delta: bool = True
    use_target: bool = False
    normalized: bool = True
    metres: float = 0.1
    """For an action of 1, as are the radians."""
    radians: float = 0.1
    takes_quaternion: bool = False
    preset: TorquePreset | None = None
    """None in a position mode, whose preset is a setting."""

    def check_frame(self) -> None:
        frames = POSE_FRAMES if self.rotates else POSITION_FRAMES
        if self.frame not in frames:
            raise InputError(unknown_choice("frame", self.frame, frames))
        if not self.use_delta and self.frame != frames[0]:
            raise InputError(
                f"With use_delta=False an action is a pose in the root frame, so frame must be "
                f"{frames[0]!r}, not {self.frame!r}."
            )

    def command(self, settings: Settings) -> Command:
        as_vector = settings["rotation_vector_actions"] or self.preset is not None
        rotation: Any = "rotation_vector" if as_vector else "euler_XYZ"
        if self.takes_quaternion:
            if self.normalized:
                raise InputError("A quaternion cannot be scaled: _normalize_action must be False.")
            rotation = "quaternion_wxyz"
        if not self.rotates:
            rotation = "keep_orientation" if self.use_delta else settings.preset.position_rotation
        references = ("measured", "target") if self.use_delta else ("absolute", "absolute_target")
        return Command(
            references[bool(self.use_target)],
            "tool" if self.use_delta and "body_translation" in self.frame else "base",
            rotation,
            rotation_frame="tool" if self.use_delta and "body_aligned" in self.frame else "base",
            clip=("norm" if self.preset is None else "each") if self.normalized else None,
        )


_POSITION = Mode(POSITION_FRAMES[0], rotates=False)
_AS_ROBOSUITE = Mode(metres=0.05, radians=0.5)
MODES = {
    "pd_ee_delta_pos": _POSITION,
    "pd_ee_delta_pose": Mode(),
    "pd_ee_target_delta_pos": _POSITION._replace(use_target=True),
    "pd_ee_target_delta_pose": Mode(use_target=True),
    "pd_ee_pose": Mode(use_delta=False, normalized=False),
    "osc_ee_delta_pose": _AS_ROBOSUITE._replace(preset=OSC),
    "impedance_ee_delta_pose": _AS_ROBOSUITE._replace(preset=IMPEDANCE),
    "variable_impedance_ee_delta_pose": _AS_ROBOSUITE._replace(preset=VARIABLE_IMPEDANCE),
}
