"""The public ``JerkLimiter``."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.chooser import check_backend_name, choose
from ee_control.control.parameters import POSITIVE, UNREADABLE, Range, read_numbers
from ee_control.control.terms.motion_limits import VALID_LIMIT
from ee_control.errors import InputError
from ee_control.mechanics import jerk
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Field, Numbers, RowFunction, Values
from ee_control.tensors import Argument, Call, Placement

_STATE = jerk.Motion._fields
_LIMITS = tuple(f"max_{name}" for name in jerk.Limits._fields)
_ANY = Range("a number", -math.inf, has_lower=True, has_upper=True)


class JerkLimiter:
    """Follows any joint targets as quickly as limits on velocity, acceleration and jerk allow.

    The limits hold for the finite differences of its output. From rest, it moves on a straight
    line in joint space, and does not overshoot. It is batched and differentiable, and never
    changes: the motion so far is in the ``state`` that you pass on. See docs/real_robot.md.

    Args:
        max_velocity, max_acceleration, max_jerk: Radians or metres per second, per second squared
            and per second cubed: one number, or one for each joint. ``math.inf`` is no limit.
        period: The seconds between two calls of ``step``.
        lower, upper: Position limits in the same form, such as a ``Chain``'s.
        backend, device: As for ``Controller``.
        dtype: Rounding the output adds up to ``4 eps |q| / period³`` to its jerk. In float32 at
            1 kHz that is 500 rad/s³ for each radian, so use float64 for a real arm.
    """

    def __init__(
        self,
        max_velocity: float | Sequence[float] | Tensor,
        max_acceleration: float | Sequence[float] | Tensor,
        max_jerk: float | Sequence[float] | Tensor,
        *,
        period: float,
        lower: float | Sequence[float] | Tensor = -math.inf,
        upper: float | Sequence[float] | Tensor = math.inf,
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        limits = zip(_LIMITS, (max_velocity, max_acceleration, max_jerk))
        self._per_joint = {name: _read(name, x, VALID_LIMIT, 0, 1) for name, x in limits}
        self._per_joint["lower"] = _read("lower", lower, _ANY._replace(has_upper=False), 0, 1)
        self._per_joint["upper"] = _read("upper", upper, _ANY._replace(has_lower=False), 0, 1)
        self._period_s = _read("period", period, POSITIVE, 0)
        check_backend_name(backend)
        self._backend, self._placement = backend, Placement(device, dtype)
        lengths = {name: len(x) for name, x in self._per_joint.items() if np.ndim(x)}
        if len(set(lengths.values())) > 1:
            raise InputError(f"Each limit must have one number for each joint, not {lengths}.")
        if np.any(np.greater(self._per_joint["lower"], self._per_joint["upper"])):
            raise InputError(f"lower must not be above upper, but {lower!r} is above {upper!r}.")
        self._joints = max(lengths.values(), default=None)
        self._calls: dict[int, Call] = {}

    def reset(self, q: Tensor) -> dict[str, Tensor]:
        """The state at rest at the ``(..., N)`` joints ``q``.

        It has the ``(..., N)`` ``"position"``, ``"velocity"`` and ``"acceleration"``, and a
        ``"remainder"`` of rounding. To reset some rows only, take those with ``torch.where``.
        """
        q = self._placement.accept(q, self._call_for("q", q).given[0]._replace(name="q"))
        return {name: torch.zeros_like(q) if i else q.clone() for i, name in enumerate(_STATE)}

    def step(
        self, q_target: Tensor, state: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The ``(..., N)`` joints one period later on the way to ``q_target``, and the next state.

        A row whose target has a NaN or an infinity brakes to rest.
        """
        try:
            motion = [state[name] for name in _STATE]
        except (LookupError, TypeError):
            raise InputError(
                f"state must be the dict that reset(q) or the last step gave, with the keys "
                f"{list(_STATE)}."
            ) from None
        outputs = dict(self._call_for("state['position']", motion[0]).run(q_target, *motion))
        return outputs.pop("q"), outputs

    def _call_for(self, name: str, q: Tensor) -> Call:
        """Limits that are single numbers fit any number of joints."""
        if not (isinstance(q, Tensor) and q.ndim and q.shape[-1]):
            raise InputError(f"{name} must be a torch.Tensor of shape (..., joints), not {q!r}.")
        joints = self._joints or q.shape[-1]
        if joints not in self._calls:
            program, placement = _Program(joints), self._placement
            _, (compiled,) = choose(self._backend, [program], placement.device, placement.dtype)
            values = {name: np.broadcast_to(x, joints) for name, x in self._per_joint.items()}
            names = ("q_target", *(f"state[{name!r}]" for name in _STATE))
            arguments = (Argument(x, (joints,), "one number for each joint") for x in names)
            values = {**values, "period": self._period_s}
            self._calls[joints] = Call(compiled, program, values, placement, *arguments)
        return self._calls[joints]

    def __reduce__(self) -> tuple[Any, ...]:
        # A loaded kernel cannot be pickled, and the other side may have another processor.
        where = {"backend": self._backend, **vars(self._placement)}
        return partial(type(self), **self._per_joint, period=self._period_s, **where), ()


def _read(name: str, value: Any, valid: Range, *ranks: int) -> Any:
    try:
        return read_numbers(value, valid.holds, *ranks)
    except UNREADABLE:
        each = ", or one for each joint" * (1 in ranks)
        raise InputError(f"{name} must be {valid.words}{each}, not {value!r}.") from None


@dataclass(frozen=True)
class _Program:
    joints: int

    @property
    def inputs(self) -> tuple[Field, ...]:
        each = (self.joints,)
        return (
            Field("q_target", each, "joints"),
            *(Field(f"last_{name}", each) for name in _STATE),
            *(Field(name, each, "uniform") for name in (*_LIMITS, "lower", "upper")),
            Field("period", (), "uniform"),
        )

    @property
    def outputs(self) -> tuple[Field, ...]:
        # The joints twice, so that writing into what ``step`` returns cannot change the state.
        return tuple(Field(name, (self.joints,)) for name in ("q", *_STATE))

    def build(self, xp: Arrays, model_class: Any) -> RowFunction:
        def step(values: Values) -> Values:
            now = jerk.Motion(*(values[f"last_{name}"] for name in _STATE))
            limits = jerk.Limits(*(values[name] for name in _LIMITS))
            bounds = values["lower"], values["upper"]
            motion = jerk.advance(xp, now, values["q_target"], limits, values["period"], bounds)
            return {"q": motion.position, **motion._asdict()}

        return step

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        given = {x.name: rng.uniform(-0.5, 0.5, (rows, self.joints)) for x in self.inputs}
        uniform = dict(zip((*_LIMITS, "lower", "upper"), (1.0, 2.0, 5.0, -0.4, 0.4)))
        return {**given, **{k: np.full(self.joints, x) for k, x in uniform.items()}, "period": 0.2}
