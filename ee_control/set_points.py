"""The public ``SetPointStream``."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.action_controller import ActionController
from ee_control.backends.chooser import choose
from ee_control.control.drive_model import DRIVE_INERTIAS, DRIVE_LAGS, TICK_PERIOD, DriveModel
from ee_control.control.parameters import NOT_NEGATIVE, POSITIVE, Numeric, Param, PerJoint
from ee_control.control.settings import Settings
from ee_control.control.substep import SUBSTEP_PERIOD, SubstepProgram, substep_period_s
from ee_control.control.term import Spec, Stage, Terms, build
from ee_control.control.terms.joint_bounds import JointLimits
from ee_control.control.terms.motion_limits import LIMITS
from ee_control.control.terms.virtual_target import BlockedTarget
from ee_control.errors import InputError, unknown_choice
from ee_control.program.per_env import PerEnv
from ee_control.tensors import Placement, joints_argument, per_env_arguments

_DRIVE_LAG = PerJoint("drive_lag", valid=NOT_NEGATIVE, for_other_joints=0.0)
_PATIENCE = 3  # Control periods.


class SetPointStream:
    """Takes a policy's actions at its own rate, and gives joint set-points at the robot's.

    The set-points keep within limits on position, velocity, acceleration and jerk, and trail the
    joint targets as the simulator's drives did. Unlike its controller, a stream holds its own
    state, so make one for each episode. One thread may ``act`` while another one ``tick``s. See
    docs/real_robot.md.

    Args:
        controller: An ``ActionController`` in a position mode.
        q: ``(..., K)`` joints at which the arm is at rest, in the order of its ``joint_names``.
        period: The seconds between two calls of ``tick``.
        timeout: After so many seconds of ticks without an action, the arm brakes. By default three
            of the controller's control periods.
        drive_lag: The seconds by which a steadily moving joint trailed its target in training:
            one number, or one for each joint. By default the controller's, and an exported one
            also knows the arm's inertia. With 0, the set-points go straight to the targets.
        limits: ``max_joint_velocity``, ``max_joint_acceleration`` and ``max_joint_jerk`` of
            the real arm. Each is by default the controller's, and the first else the chain's.
    """

    def __init__(
        self,
        controller: ActionController,
        q: Tensor,
        *,
        period: float,
        timeout: float | None = None,
        drive_lag: Any = None,
        **limits: Any,
    ) -> None:
        if not isinstance(controller, ActionController) or controller.gives_torques:
            raise InputError(
                "controller must be an ActionController in one of the pd_ee_* modes. In a torque "
                "mode, call its own step at the robot's rate."
            )
        self._controller, spec = controller, controller.spec
        period_s = _seconds("period", period)
        timeout_s = _PATIENCE * controller.control_period if timeout is None else timeout
        self._patience = max(1, round(_seconds("timeout", timeout_s) / period_s))
        # In float32, rounding alone would be too much jerk at a robot's rate.
        self._placement = placement = Placement(controller.placement.device, torch.float64)
        self._joints = spec.arm.joints
        given = {**spec.given, **_drives(spec, drive_lag), TICK_PERIOD.name: period_s}
        program, values = _program(replace(spec, given=given), limits)
        values = {name: _copied(x, placement) for name, x in values.items()}
        backend = "fused" if controller.backend == "fused" else "torch"
        _, (compiled,) = choose(backend, [program], placement.device, placement.dtype)
        # A tick gives the kernel only tensors that were made here, and so checks none.
        self._kernel = compiled(values)
        self._names = [state.name for state in program.states]

        self._batch = tuple(q.shape[:-1]) if isinstance(q, Tensor) else ()
        self._q = q = self._rows(q, self._placement, joints_argument(spec.arm.chain))
        if not q.isfinite().all():
            raise InputError(f"q must be finite, not {q.tolist()}.")
        for name, value in {**controller.values, **values}.items():
            if isinstance(value, PerEnv) and len(value.tensor) != len(q):
                raise InputError(
                    f"{name} is a PerEnv for {len(value.tensor)} arms, but q is for {len(q)}."
                )
        in_place = per_env_arguments(program, values)
        self._per_env = [x.expand(len(q), *argument.shape) for argument, x in in_place]
        self._bounds = _position_limits(spec, q)
        self._of_step = controller.reset(q.to(controller.placement.dtype))
        start = q[:, : self._joints]
        self._of_ticks = {
            x.name: start if x.initial == "joints" else q.new_zeros(len(q), x.width)
            for x in program.states
        }
        if DriveModel.STATE in self._of_ticks:
            for positions in DriveModel.positions(self._of_ticks[DriveModel.STATE]):
                positions.copy_(start)
        self._ticks, self._nowhere = 0, torch.full_like(start, math.nan)
        self._order = self._nowhere, self._patience
        """The joint targets, and the count of ticks at which they expire."""

    @property
    def is_stale(self) -> bool:
        """Whether ``timeout`` has passed since the last action, so that the arm brakes."""
        return self._ticks >= self._order[1]

    @property
    def state(self) -> dict[str, Tensor]:
        """The controller's, as its ``step`` gives it: a target mode's ``"goal"``, for example."""
        return {k: x.reshape(*self._batch, -1).clone() for k, x in self._of_step.items()}

    def act(self, q: Tensor, action: Tensor) -> None:
        """Head for a new ``(..., width)`` action, from the ``(..., K)`` measured joints ``q``.

        A row with a NaN in either brakes. After a timeout, a virtual target restarts at the hand.
        """
        controller, joints, now = self._controller, self._joints, self._of_ticks
        dtype, arguments = controller.placement.dtype, controller.calls[0].given
        q = self._rows(q, self._placement, arguments[0])
        action = self._rows(action, controller.placement, arguments[1])
        if DriveModel.STATE in now:
            # The simulated arm would be further by what the robot's limits have held back.
            model, set_points = DriveModel.positions(now[DriveModel.STATE])
            q[:, :joints] += model - set_points
        q, state = q.to(dtype), self._of_step
        if self.is_stale:
            is_known, fresh = q.isfinite().all(dim=1, keepdim=True), controller.reset(q)
            state = {name: torch.where(is_known, fresh[name], x) for name, x in state.items()}
        state = {name: now[name].to(dtype) if name in now else x for name, x in state.items()}
        outputs = controller.run(0, state, q, action)
        self._of_step = {name: outputs[name].detach() for name in state}
        targets = outputs["q_target"].detach().double().clamp(*self._bounds)
        targets = torch.where(outputs["invalid"][:, None], self._nowhere, targets)
        self._order = targets, self._ticks + self._patience

    def tick(self) -> Tensor:
        """The next ``(..., N)`` set-points, in float64."""
        (targets, expiry), last = self._order, self._of_ticks
        if self._ticks >= expiry:
            targets = self._nowhere
        now: Any = self._kernel(self._q, targets, *[last[x] for x in self._names], *self._per_env)
        self._of_ticks, self._ticks = now, self._ticks + 1
        set_points: Tensor = now["q_set"].view(*self._batch, self._joints)
        return set_points

    def _rows(self, x: Tensor, placement: Placement, argument: Any) -> Tensor:
        """A ``(rows, width)`` copy. Any precision will do, as set-points may come back as ``q``."""
        if isinstance(x, Tensor) and x.is_floating_point():
            x = x.detach().to(placement.dtype)
        x = placement.accept(x, argument)
        if x.shape[:-1] != self._batch:
            raise InputError(
                f"{argument.name} has shape {tuple(x.shape)}, but this stream was made for the "
                f"shape {(*self._batch, *argument.shape)}."
            )
        return x.reshape(-1, x.shape[-1]).clone()


def _program(spec: Spec, limits: dict[str, Any]) -> tuple[SubstepProgram, dict[str, Any]]:
    """``spec`` is given the robot's period and the drives that it is to imitate."""
    params = {x.name: x for x in LIMITS}
    for name in limits.keys() - params.keys():
        raise InputError(unknown_choice("limit", name, params))
    limits = {name: params[name].checked(x) for name, x in limits.items() if x is not None}
    own = {LIMITS[0].name: spec.arm.chain.max_velocity[: spec.arm.joints]}
    settings = {k: x for k, x in {**spec.settings.changed, **limits}.items() if x is not None}
    tick_s = spec[TICK_PERIOD.name]
    on_robot = replace(_with_substep(spec, tick_s), settings=Settings({**own, **settings}))
    program, values = SubstepProgram.of(on_robot)
    if program is None:
        raise InputError(
            "The controller has no limit on acceleration or jerk, so give the robot's as "
            "max_joint_acceleration and max_joint_jerk."
        )
    if not np.any(spec[DRIVE_LAGS]):
        return program, values
    in_simulation = _with_substep(spec, max(substep_period_s(spec), tick_s))
    simulated, values = build(in_simulation, stages=[Stage.SUBSTEP])
    model = DriveModel(spec.arm, simulated.states)
    fitted = [param.fitted(spec.arm, x) for param, x in model.values(on_robot).items()]
    terms = Terms((*simulated.each, model), (*simulated.params, *(each for each, _ in fitted)))
    return replace(program, terms=terms), {**values, **{x.param.name: v for x, v in fitted}}


def _with_substep(spec: Spec, period_s: float) -> Spec:
    return replace(spec, given={**spec.given, SUBSTEP_PERIOD.name: period_s})


def _drives(spec: Spec, drive_lag: Any) -> dict[str, Any]:
    """What ``spec`` must be given, or not be, for the model of the drives."""
    if isinstance(drive_lag, PerEnv):
        raise InputError(f"drive_lag must be {_DRIVE_LAG.wanted}, not a PerEnv.")
    if drive_lag is not None:
        lags_s = _DRIVE_LAG.constant(spec.arm, _DRIVE_LAG.checked(drive_lag))
        return {DRIVE_LAGS: lags_s, DRIVE_INERTIAS: None}
    if spec[DRIVE_LAGS] is not None:
        return {}
    if (for_contacts := spec[BlockedTarget.param.name]) is not None:  # As built from a chain.
        return {DRIVE_LAGS: (for_contacts[2] - 0.5) * spec["control_period"]}
    raise InputError(
        "This controller does not know the simulator's drives. Export it again, or give drive_lag: "
        "their damping over their stiffness, which is 0.1 for ManiSkill's Panda."
    )


def _copied(value: Any, placement: Placement) -> Any:
    if isinstance(value, PerEnv):
        return PerEnv(value.tensor.detach().to(placement.device, placement.dtype, copy=True))
    # What all rows share goes to the kernel as a tensor too.
    return _copied(PerEnv(value), placement).tensor if isinstance(value, Tensor) else value


def _position_limits(spec: Spec, like: Tensor) -> tuple[Tensor, ...]:
    """For stock's presets, which heed none, and for float32, which rounds them."""
    given, chain = spec[JointLimits.name], spec.arm.chain
    limits = (chain.lower, chain.upper) if given is None else getattr(given, "tensor", given)
    both = torch.as_tensor(limits, dtype=like.dtype, device=like.device)
    return both[..., : spec.arm.joints].unbind(-2)


def _seconds(name: str, value: Any) -> float:
    return float(
        Param(name, wanted=POSITIVE.words, reader=Numeric(name, valid=POSITIVE).read).checked(value)
    )
