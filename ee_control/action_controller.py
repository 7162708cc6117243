"""The public ``ActionController``."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control import action_file
from ee_control.action_format import ActionFormat, checked_format
from ee_control.backends.chooser import check_backend_name
from ee_control.backends.runtime import outside_transforms
from ee_control.control import modes
from ee_control.control.parameters import (
    NOT_NEGATIVE,
    POSITIVE,
    Numeric,
    Param,
    Use,
    read_numbers,
    require,
)
from ee_control.control.presets import TorquePreset
from ee_control.control.problem import Arm
from ee_control.control.settings import settings_for
from ee_control.control.term import Spec
from ee_control.control.terms.action_range import BOUNDS, CHUNK_START, ROTATION_SCALE, BasePose
from ee_control.control.terms.collisions import LAGGING_DRIVES, OTHER_JOINTS, model_from_file
from ee_control.control.terms.virtual_target import BlockedTarget
from ee_control.control.torque.parameters import GRAVITY
from ee_control.dynamics import EARTH_GRAVITY, LoadedRobot, velocities_argument
from ee_control.errors import BackendError, InputError, unknown_choice
from ee_control.impedance import DEFAULT_PERIOD_S
from ee_control.mechanics.rotations import SHORTEST
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.stateful import Known, StatefulController, with_velocities
from ee_control.tensors import Placement, joints_argument

_CONTROL_PERIOD_S, _DRIVE_LAG_S = 0.05, 0.1  # ManiSkill's, and its Panda's.


class ActionController(StatefulController):
    """One arm's whole way from a policy's action to joint targets or torques, with no simulator.

    ``arm.export()`` gives the one that a ManiSkill arm runs. Built from a chain, it acts as that
    mode does on ManiSkill 3.0.1's Panda. It is batched and differentiable, and never changes: what
    a mode remembers is in the ``state`` that you pass on. See docs/real_robot.md.

    Args:
        chain: The joints to move. A torque mode reads the inertias from its file.
        backend, device, dtype: As for ``Controller``.
        mode: The name of one of the five ``pd_ee_*`` modes, or of the three torque modes.
        format, base_pose: As in ``with_format``. ``mode`` then only chooses a torque law.
        frame: As ManiSkill's config field of that name. By default the base's axes.
        max_translation: Metres for an action of 1: by default 0.1, or 0.05 in a torque mode.
        max_rotation: Radians for an action of 1: by default 0.1, or 0.5 in a torque mode. A
            position mode turns by the negative of its Euler angles, as ManiSkill does.
        drive_lag: For a target mode, the seconds by which a moving joint trails its target:
            damping over stiffness, by default 0.1. A hand that trails much more counts as blocked.
        gravity: For a torque mode, as for ``ImpedanceController``.
        locked_joints: Positions by name for joints off the chain, for torques and collisions.
        settings: See docs/settings.md. ``control_period`` is the seconds between two calls of
            ``step``: by default 0.05, or 0.01 in a torque mode.

    Attributes:
        backend: The name of the backend that was chosen.
    """

    def __init__(
        self,
        chain: Chain,
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        mode: str = "pd_ee_delta_pose",
        format: ActionFormat | str | None = None,
        base_pose: Sequence[float] | Tensor | None = None,
        frame: str | None = None,
        max_translation: float | None = None,
        max_rotation: float | None = None,
        drive_lag: float | None = None,
        gravity: Sequence[float] | Tensor | PerEnv | None = None,
        locked_joints: Mapping[str, float] | None = None,
        **settings: Any,
    ) -> None:
        joints_argument(chain)
        if not (isinstance(mode, str) and mode in modes.MODES):
            raise InputError(unknown_choice("mode", mode, modes.MODES))
        usual, placement = modes.MODES[mode], Placement(device, dtype)
        is_torque = usual.preset is not None
        if format is not None:
            format = checked_format(format)
            of_mode = {
                "mode": None if is_torque or mode == "pd_ee_delta_pose" else mode,
                "frame": frame,
                "max_translation": max_translation,
                "max_rotation": max_rotation,
                "rotation_vector_actions": settings.get("rotation_vector_actions"),
            }
            for name in (name for name, value in of_mode.items() if value is not None):
                raise InputError(f"format says what an action means, so leave {name} out.")
            usual = usual._replace(use_target=format.from_last_goal and not is_torque)
        unused = {
            "max_translation": not usual.use_delta and max_translation is not None,
            "max_rotation": not (usual.use_delta and usual.rotates) and max_rotation is not None,
            "drive_lag": not usual.use_target and drive_lag is not None,
            "base_pose": format is None and base_pose is not None,
            "gravity": not is_torque and gravity is not None,
        }
        for name in (name for name, is_unused in unused.items() if is_unused):
            raise InputError(f"The mode {mode!r} has no use for {name}. Leave it out.")
        own = usual._replace(
            frame=usual.frame if frame is None else frame,
            metres=_number("max_translation", max_translation, usual.metres),
            radians=_number("max_rotation", max_rotation, usual.radians),
        )
        own.check_frame()
        who = f"The mode {mode!r}"
        if usual.preset is None:
            lag_s = _number("drive_lag", drive_lag, _DRIVE_LAG_S, NOT_NEGATIVE)
            spec = _position_spec(
                chain, own, who, lag_s, {**settings, "locked_joints": locked_joints}
            )
        else:
            robot = LoadedRobot.to_drive(chain, locked_joints)
            weight = GRAVITY.checked(EARTH_GRAVITY if gravity is None else gravity)
            spec = _torque_spec(robot, weight, own, usual.preset, who, settings)
        sizes = ((own.metres,) * 3 + (own.radians,) * 3)[: spec.command.width] * spec.arm.tips
        with outside_transforms():  # Tensors as in a simulator, so that both have one kernel.
            high = torch.tensor(sizes, dtype=dtype, device=placement.device)
            bounds = dict(zip(BOUNDS, (-high, high))) if own.use_delta else {}
        spec = replace(spec, given={**spec.given, **bounds})
        spec = spec if format is None else _formatted(spec, format, base_pose, placement)
        super().__init__(spec, backend, placement, {})
        self.calls  # noqa: B018  It checks each PerEnv's device and dtype.

    @classmethod
    def _of(cls, spec: Spec, backend: str, placement: Placement, known: Known) -> ActionController:
        controller = cls.__new__(cls)
        StatefulController.__init__(controller, spec, backend, placement, known)
        return controller

    @property
    def joint_names(self) -> tuple[str, ...]:
        """The K joints of ``q``. The output is for the first N, and the others are only read, as a
        torso's that carries the arm, or the fingers' in an exported torque mode. Those that only
        collision avoidance reads come last. Left out of ``q``, they count as they were exported."""
        return self.spec.arm.chain.joint_names

    @property
    def control_period(self) -> float:
        """The seconds that it expects between two calls of ``step``."""
        return float(self.spec["control_period"])

    @property
    def format(self) -> ActionFormat | None:
        """The one that it was given, or None if it takes a mode's actions."""
        return self.spec.command if isinstance(self.spec.command, ActionFormat) else None

    def with_format(
        self, format: ActionFormat | str, base_pose: Sequence[float] | Tensor | None = None
    ) -> ActionController:
        """The same arm, solver and settings, for the arm's part of actions in another format.

        Its output is for the action's pose itself, whatever the format's ``setpoint``.

        Args:
            format: An ``ActionFormat``, or a preset's name.
            base_pose: For ``frame="world"``, the base in the world: metres, then a wxyz quaternion.
        """
        spec = _formatted(self.spec, checked_format(format), base_pose, self.placement)
        return self._of(spec, self.requested_backend, self.placement, {})

    def start_chunk(self, q: Tensor, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """``state``, with the hand at the ``(..., K)`` joints as the reference of what follows.

        Give it the joints that the policy observed. Only ``reference="chunk"`` has use for it.
        """
        own = [x for x in self.states if x.name == CHUNK_START]
        return {**state, **self.initial_state(self._whole(q), own)}

    def _whole(self, q: Tensor) -> Tensor:
        """With the joints that only collision avoidance reads, if they were left out."""
        others = self.spec[OTHER_JOINTS] or ()
        if not (
            others
            and isinstance(q, Tensor)
            and q.shape[-1:] == (len(self.joint_names) - len(others),)
        ):
            return q
        return torch.cat([q, q.new_tensor(others).expand(*q.shape[:-1], -1)], dim=-1)

    def reset(self, q: Tensor) -> dict[str, Tensor]:
        """The state in which an episode begins at the ``(..., K)`` joints ``q``.

        It is a dict of ``(..., width)`` tensors, and is empty in a mode that remembers nothing. To
        reset some rows only, take those with ``torch.where``.
        """
        return self.initial_state(self._whole(q), self.states)

    def step(
        self,
        q: Tensor,
        action: Tensor | None,
        state: Mapping[str, Tensor],
        qd: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The ``(..., N)`` joint targets or torques for an action, and the next state.

        Args:
            q: ``(..., K)`` measured radians or metres, in the order of ``joint_names``.
            action: ``(..., width)``, the arm's part only. A torque mode is called several times for
                each action, and gets None after the first.
            state: From ``reset`` or the last ``step``. It is left as it is.
            qd: ``(..., K)`` measured velocities, for a torque mode only.
        """
        if not self.gives_torques:
            if qd is not None:
                raise InputError("qd is for a torque mode, and this controller gives positions.")
            q = self._whole(q)
            outputs = self.after_substeps(q, self.run(0, state, q, action))  # type: ignore[arg-type]
            return outputs["q_target"], {x.name: outputs[x.name] for x in self.states}
        if qd is None:
            raise InputError("A torque mode needs the joint velocities too: give qd.")
        of_joints = joints_argument(self.spec.arm.chain)
        q = self.placement.accept(q, of_joints)
        qd = self.placement.accept(qd, velocities_argument(of_joints))
        if action is not None:
            of_goal = self.run(0, state, q, action)
            state = {**state, **of_goal}
        outputs = self.run(1, state, with_velocities(q, qd))
        return outputs["torque"], {x.name: outputs.get(x.name, state[x.name]) for x in self.states}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that defines it as versioned JSON, with each ``PerEnv`` as it is now."""
        text, target = action_file.dumps(self.spec), _path(path)
        draft = target.parent / f".{uuid.uuid4().hex}.json"
        try:  # A full disk must not cost the file that was there.
            draft.write_text(text, encoding="utf-8")
            draft.replace(target)
        except OSError as problem:
            if draft.exists():
                draft.unlink()
            raise InputError(f"Cannot write {str(target)!r}: {problem.strerror}.") from None

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> ActionController:
        """Read what ``save`` wrote. That needs neither a simulator nor the robot's files."""
        source = _path(path)
        try:
            text = source.read_bytes()
        except OSError as problem:
            raise InputError(f"Cannot read {str(source)!r}: {problem.strerror}.") from None
        return cls._from_text(repr(str(source)), text, backend, device, dtype)

    @classmethod
    def _from_text(
        cls, name: str, text: str | bytes, backend: str, device: Any, dtype: torch.dtype
    ) -> ActionController:
        check_backend_name(backend)
        placement = Placement(device, dtype)
        try:
            spec = action_file.loads(text, placement)
        except InputError as problem:
            raise InputError(f"{name} {problem}") from None
        try:
            return cls._of(spec, backend, placement, {})
        except BackendError:
            raise
        except action_file.DAMAGED as problem:
            raise InputError(f"{name} is damaged: {problem!r}.") from None

    def __reduce__(self) -> tuple[Any, ...]:
        # A loaded kernel cannot be pickled, and the other side may have another processor.
        text, placement = action_file.dumps(self.spec), self.placement
        arguments = (self.requested_backend, placement.device, placement.dtype)
        return self._from_text, ("The pickle", text, *arguments)


def _path(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"path must be a str or a Path, not {type(path).__name__}.")
    return Path(path).expanduser()


def _number(name: str, value: Any, default: float, valid: Any = POSITIVE) -> float:
    constant = Param(name, wanted=valid.words, reader=Numeric(name, valid=valid).read)
    return default if value is None else float(constant.checked(value))


def _formatted(spec: Spec, format: ActionFormat, base_pose: Any, placement: Placement) -> Spec:
    """``spec``, without all that it had for its own actions."""
    if format.needs_base_pose != (base_pose is not None):
        raise InputError(
            "base_pose, the base's pose in the world, goes with frame='world' and with no other. "
            "If the two frames are the same, use frame='base'."
        )
    of_action = (*BOUNDS, ROTATION_SCALE.name, BasePose.param.name)
    given = {name: x for name, x in spec.given.items() if name not in of_action}
    if format.is_scaled:
        with outside_transforms():
            scales, device = format.scales * spec.arm.tips, placement.device
            high = torch.tensor(scales, dtype=placement.dtype, device=device)
            given.update(zip(BOUNDS, (-high, high)), rotation_scale=format.scales[3:])
    if base_pose is not None:
        given[BasePose.param.name] = _BASE_POSE.checked(base_pose)
    # An action that is not clipped has no full size, so ManiSkill's stands in for it.
    full = modes.Mode()
    metres, radians = full.metres, full.radians if format.width > 3 else None
    if format.normalized:
        metres = max(map(abs, format.scales[:3]))
        radians = max(map(abs, format.scales[3:]), default=None)
    if spec.use is Use.POSITION_MODES:
        name = BlockedTarget.param.name
        usual = BlockedTarget.given_for(metres, radians, _DRIVE_LAG_S / spec["control_period"])
        given[name] = (*usual[name][:2], given.get(name, usual[name])[2])
    return replace(spec, command=format, given=given)


def _unit_pose(value: Any) -> tuple[float, ...]:
    pose = np.array(read_numbers(value, lambda x: x.size == 7 and np.isfinite(x), 1))
    require((length := np.linalg.norm(pose[3:])) > SHORTEST)
    return (*pose[:3].tolist(), *(pose[3:] / length).tolist())


_BASE_POSE = Param("base_pose", wanted="metres, then a wxyz quaternion", reader=_unit_pose)


def _position_spec(
    chain: Chain, mode: modes.Mode, who: str, lag_s: float, given: Mapping[str, Any]
) -> Spec:
    settings = settings_for(Use.POSITION_MODES, who, given)
    chain, period_s = settings.chain_for(chain), settings["control_period"] or _CONTROL_PERIOD_S
    radians = mode.radians if mode.rotates else None
    return Spec(
        Arm(chain, len(chain.joint_names)),
        settings,
        settings.preset,
        Use.POSITION_MODES,
        mode.command(settings),
        {
            "control_period": period_s,
            "drives": tuple(LAGGING_DRIVES),
            ROTATION_SCALE.name: (-mode.radians,) * 3,
            **BlockedTarget.given_for(mode.metres, radians, lag_s / period_s),
        },
        model_from_file(chain, settings),
    )


def _torque_spec(
    robot: LoadedRobot,
    gravity: Any,
    mode: modes.Mode,
    preset: TorquePreset,
    who: str,
    given: Mapping[str, Any],
) -> Spec:
    settings = settings_for(Use.TORQUES, who, given)
    settings.chain_for(robot.chain)
    spec = robot.spec(gravity, settings.changed, preset, Use.TORQUE_MODES)
    period = {"control_period": settings["control_period"] or DEFAULT_PERIOD_S}
    return replace(spec, command=mode.command(settings), given={**spec.given, **period})
