"""What a stock controller config says about its actions, as the program that its steps run."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ee_control.backends.base import working_eps
from ee_control.control.blocked_target import BlockedTarget
from ee_control.control.command import Command
from ee_control.control.fitting import fitted_terms
from ee_control.control.settings import Settings
from ee_control.control.solver.single_step import SOLVER_TYPES
from ee_control.control.step import StepProgram
from ee_control.control.terms import RotationScale, StepScale, Term
from ee_control.control.terms.base import Arm
from ee_control.control.terms.max_target_lead import MaxTargetLead
from ee_control.control.terms.mimic_targets import MimicTargets
from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill import release
from ee_control.maniskill.control import default_hold, rotation_field
from ee_control.maniskill.control.stock_values import as_field_value
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.program.per_env import PerEnv

_POSITION_FRAMES = ("root_translation", "body_translation")
_POSE_FRAMES = tuple(
    f"{translation}:{rotation}_aligned_body_rotation"
    for translation in _POSITION_FRAMES
    for rotation in ("root", "body")
)
_NO_BOUND = 1e6
_SOLVER_BEFORE_B22 = {"type": "pseudo_inverse"}


def frame_of(config: Any) -> str:
    """The config's frame, with the two ManiSkill 2 names that bundled robots still use renamed.

    Stock constructs those modes, and fails at their first step.
    """
    if config.frame == "ee_align" or (config.frame == "base" and not config.use_delta):
        return (_POSE_FRAMES if hasattr(config, "rot_lower") else _POSITION_FRAMES)[0]
    return str(config.frame)


class LiveFields(NamedTuple):
    """The config fields that stock reads at every step, so that users may change them any time."""

    frame: str
    use_delta: bool
    use_target: bool
    has_rotation: bool
    rotation_scale: Any
    """What ``as_field_value`` makes of ``rot_lower``, or of ``rot_upper`` if stock uses that."""
    solver_type: str
    alpha: Any
    takes_quaternion: bool = False
    """Not live, since it decides the action space."""

    @classmethod
    def of(cls, arm: Any, has_rotation: bool) -> LiveFields:
        config, rows, device = arm.config, arm.scene.num_envs, arm._placement.device
        rotation_scale = None
        if has_rotation:
            rotation_scale = as_field_value(rotation_field.value_in(config), rows, 3, device)
        solver = getattr(config, "delta_solver_config", _SOLVER_BEFORE_B22)
        return cls(
            frame_of(config),
            config.use_delta,
            config.use_target,
            has_rotation,
            rotation_scale,
            solver.get("type", SOLVER_TYPES[0]),
            as_field_value(solver.get("alpha", 1.0), rows, len(arm.joints), device),
            arm._takes_quaternion,
        )

    def check_frame(self) -> None:
        frames = _POSE_FRAMES if self.has_rotation else _POSITION_FRAMES
        if self.frame not in frames:
            raise InputError(unknown_choice("frame", self.frame, frames))
        if not self.use_delta and self.frame != frames[0]:
            raise InputError(
                f"With use_delta=False an action is a pose in the root frame, so frame must be "
                f"{frames[0]!r}, not {self.frame!r}."
            )

    def check_solver(self, config: Any) -> None:
        if self.solver_type not in SOLVER_TYPES:
            raise InputError(
                unknown_choice("delta_solver_config type", self.solver_type, SOLVER_TYPES)
            )
        if self.alpha is None or (
            isinstance(self.alpha, tuple) and not all(0 <= x < math.inf for x in self.alpha)
        ):
            raise InputError(
                "delta_solver_config alpha must be a number from 0 up, or such numbers in a shape "
                "that broadcasts to (num_envs, joints), and float32 if they are on a GPU; "
                f"not {config.delta_solver_config['alpha']!r}."
            )

    def command(self, normalized: bool, settings: Settings, arm: Arm) -> Command:
        # Stock aims an absolute position at the identity orientation, unlike its delta modes.
        as_stock = settings.preset != "accurate" and not self.use_delta
        turned: Any = "rotation_vector" if settings.rotation_vector_actions else "euler_xyz"
        if self.takes_quaternion:
            if normalized:
                raise InputError("A quaternion cannot be scaled: _normalize_action must be False.")
            turned = "quaternion"
        holds = settings.preset == "accurate" and default_hold.is_on(settings, arm)
        return Command(
            turned if self.has_rotation else "identity" if as_stock else "keep_orientation",
            relative=bool(self.use_delta),
            from_last_goal=bool(self.use_target),
            translation_in_tip_axes="body_translation" in self.frame,
            rotation_in_tip_axes="body_aligned" in self.frame,
            normalized=normalized,
            latches_goal=holds and bool(self.use_delta) and not self.use_target,
        )


def step_program(
    controller: Any, fields: LiveFields, takes_goal: bool
) -> tuple[StepProgram, dict[str, Any]]:
    """What a controller's ``set_action`` runs, and the values of its fields.

    With ``takes_goal``, its action is what ``own_goals.as_command`` gives.
    """
    fields.check_solver(controller.config)
    arm, (settings, own_names) = controller._arm, controller._arm_settings.current
    command = fields.command(bool(controller._normalize_action), settings, arm)
    keep_orientation = command.rotation == "keep_orientation"
    if takes_goal:
        command = Command(
            "quaternion",
            command.relative,
            command.from_last_goal,
            latches_goal=command.latches_goal,
        )
    anti_windup = settings.preset == "accurate" and command.relative and command.from_last_goal
    period = settings.control_period or 1 / controller.control_freq
    settings = replace(settings, control_period=period)
    # Before b22, the many-environment path took its single step only for deltas from the
    # measured pose, and iterated otherwise. Its position modes left the orientation free.
    old_solver = release.is_before("3.0.0b22") and settings.preset == "maniskill_gpu"
    if old_solver and (fields.use_target or not fields.use_delta):
        unbounded = {**settings.of_terms, "max_joint_step": math.inf}
        settings = replace(settings, preset="accurate", of_terms=unbounded)

    terms: list[tuple[Term, Any]] = list(controller._robot_terms)
    if command.normalized and fields.has_rotation:
        terms.append(RotationScale.fitted(arm, fields.rotation_scale))
    # Stock's one-environment solver does not read delta_solver_config.
    is_one = not isinstance(fields.alpha, PerEnv) and set(fields.alpha) == {1}
    if settings.preset == "maniskill_gpu" or (settings.preset == "accurate" and not is_one):
        terms.append(StepScale.fitted(arm, fields.alpha))
    if anti_windup and MaxTargetLead.name not in settings.of_terms:
        terms.append(blocked_target(controller))
    compiled = {x.name: x for x in controller._program.terms} if controller._program else {}
    for term, value in fitted_terms(arm, settings):
        is_live = term.name in own_names
        terms.append((term.for_live_changes(compiled.get(term.name)) if is_live else term, value))
    if last := controller._collisions.terms(settings):
        # A mimic joint must follow the target that its driver ends with.
        terms = sorted([*terms, *last], key=lambda x: isinstance(x[0], MimicTargets))

    program = StepProgram(
        arm,
        command,
        settings.preset,
        tuple(term for term, _ in terms),
        diagnose=True,
        report=True,
        position_only=old_solver and settings.preset != "accurate" and not fields.has_rotation,
        anti_windup=anti_windup,
        keep_orientation=keep_orientation,
        stage=settings.stage,
    )
    return program, program.values(settings, terms, working_eps(DTYPE), fields.solver_type)


def blocked_target(controller: Any) -> tuple[Term, Any]:
    """The term for the arm's action range and its drives' gains, and its value."""

    def largest(*sides: Any) -> float:
        return max(_NO_BOUND if x is None else float(torch.as_tensor(x).abs().max()) for x in sides)

    config = controller._config_as_built
    # Without a rotation in the action, nothing could turn the target back.
    radians = rotation_field.value_in(config) if hasattr(config, "rot_lower") else None
    # The target jumps once in each step, which adds half a step.
    lag_steps = controller._drive_lags.longest_s() * controller.control_freq + 0.5
    value = largest(config.pos_lower, config.pos_upper), largest(radians), lag_steps
    return BlockedTarget(controller._arm), tuple(min(x, _NO_BOUND) for x in value)
