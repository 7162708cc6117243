"""What planning and diagnosis ask about an arm in its scene, as both are now."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ee_control.backends.base import Outputs, working_eps
from ee_control.backends.chooser import compiled_for
from ee_control.control.parameters import Use
from ee_control.control.presets import ACCURATE
from ee_control.control.settings import PRESET, Settings
from ee_control.control.step import StepProgram
from ee_control.control.term import Spec
from ee_control.control.terms.collisions import MARGIN, NUMBERS, STATIC, WORLD, model_for
from ee_control.control.terms.joint_bounds import JointLimits
from ee_control.ik import ITERATIONS
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.simulator.buffers import DTYPE
from ee_control.mechanics.kinematics import Model
from ee_control.planning.planner import Plan, Planner
from ee_control.planning.programs import EdgeProgram, PlaceProgram, RowKernel
from ee_control.program.arrays import Arrays
from ee_control.program.fields import Field, RowFunction, Values
from ee_control.program.per_env import PerEnv
from ee_control.program.tables import Contact
from ee_control.robot.collision.pairs import MOST_MARGIN_M

_NO_LIMIT = 100.0  # Radians or metres.


class _NearestProgram(PlaceProgram):
    """From joints to the number of the obstacle or link that the robot is nearest to."""

    @property
    def outputs(self) -> tuple[Field, ...]:
        return (Field("name"),)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        def nearest(values: Values) -> Values:
            margin_m = xp.flatten(xp.stack([values[MARGIN.name]]))[0]  # A PerEnv may have a column.
            found = xp.nearest(
                values[WORLD], values[NUMBERS], values["q"], margin_m, xp.constant(1.0)
            )
            return {"name": found[Contact.NAMES]}

        return nearest


class Queries:
    """Joints are ``(E, N)``, of the ``(E,)`` environments ``rows``, or else of each in turn.

    Poses are ``(E, T, 7)`` in the base frame. All other joints stay as they are in ``q``.
    """

    def __init__(self, arm: PositionArm, spec: Spec, q: Tensor) -> None:
        self._arm, self._spec, self._q = arm, spec, q
        self.rows, self.start = torch.arange(len(q), device=q.device), q[:, : spec.arm.joints]

    @classmethod
    def of(cls, arm: PositionArm, frees_turn: bool) -> Queries:
        """With the arm's settings, but with nothing in its way."""
        own = {name: x for name, x in arm.settings.now.changed.items() if name != PRESET.name}
        if frees_turn:
            own["axis_weights"] = (1.0, 1.0, 1.0, 0.0, 0.0, 0.0)
        spec = Spec(arm.arm, Settings(own), ACCURATE, Use.SOLVE_IK, given=arm.of_robots)
        return cls(arm, spec, arm.joints())

    def among_obstacles(self) -> Queries:
        """The robot itself, and the arm's obstacles or else the static scene."""
        spec = self._spec
        own = {"obstacles": STATIC, **spec.settings.changed}
        own["self_collision"] = spec["self_collision"] or self._widest_margin_m <= MOST_MARGIN_M
        settings = Settings(own)
        whole, given, described, q = self._arm.with_other_joints()
        given = {**spec.given, **given, "scene": self._arm.surroundings.snapshot(settings)}
        model = model_for(whole.chain, settings, described)
        spec = replace(spec, arm=whole, settings=settings, given=given, collision_model=model)
        return Queries(self._arm, spec, q)

    def with_room(self, room_m: float) -> Queries:
        """A margin that is wider by so much, and that what the hand holds keeps too."""
        if self._spec["self_collision"]:
            room_m = max(0.0, min(room_m, MOST_MARGIN_M - self._widest_margin_m - 1e-6))
        scene = replace(self._spec["scene"], held_keeps_margin=True)
        return self.with_margin(1.0, room_m).given(scene=scene)

    def with_margin(self, factor: float, added_m: float = 0.0) -> Queries:
        own = self._spec[MARGIN.name]
        is_per_env = isinstance(own, PerEnv)
        margin = factor * (own.tensor.detach() if is_per_env else own) + added_m
        return self.given(collision_margin=PerEnv(margin) if is_per_env else margin)

    def without_limits(self) -> Queries:
        joints = self._spec.arm.joints
        return self.given(joint_limits=((-_NO_LIMIT,) * joints, (_NO_LIMIT,) * joints))

    def given(self, **values: Any) -> Queries:
        spec = replace(self._spec, given={**self._spec.given, **values})
        return Queries(self._arm, spec, self._q)

    def plan(self, starts: Tensor, goals: Tensor, is_wanted: Tensor, seed: int) -> Plan:
        q = self._whole(self.rows, starts).masked_fill(~is_wanted[:, None], math.nan)
        planner = Planner(self._spec, self._arm.settings.backend, self._arm.placement)
        return planner.plan(q, goal_pose=goals.flatten(1), seed=seed)

    def solve(self, rows: Tensor, starts: Tensor, goals: Tensor) -> Outputs:
        """A local search, which passes through anything."""
        return self._solver(rows, self._whole(rows, starts), goals.flatten(1))

    def is_clear(self, rows: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """``(E,)``, for the whole of each straight line."""
        if not len(rows):
            return rows.bool()
        return self._edge(rows, self._whole(rows, starts), ends - starts)["is_clear"]

    def place(self, joints: Tensor) -> Outputs:
        """The ``margin``, the ``clearance`` up to that, and the limits ``lower`` and ``upper``."""
        return self._place(self.rows, self._whole(self.rows, joints))

    def nearest(self, joints: Tensor) -> list[str]:
        """The name of the obstacle or link that is nearest to the robot."""
        place, values = self._terms
        kernel = self._kernel(_NearestProgram(place.arm, place.terms), values)
        numbers = kernel(self.rows, self._whole(self.rows, joints))["name"].tolist()
        return [values[WORLD].names[int(x)] for x in numbers]

    @property
    def _widest_margin_m(self) -> float:
        own = self._spec[MARGIN.name]
        return float(own.tensor.max() if isinstance(own, PerEnv) else own)

    def _whole(self, rows: Tensor, joints: Tensor) -> Tensor:
        return torch.cat([joints, self._q[rows, joints.shape[1] :]], dim=1)

    def _kernel(self, program: Any, values: Any) -> RowKernel:
        where = self._arm.settings.backend, self._q.device, DTYPE
        return RowKernel(program, compiled_for((program,), *where)[0], values)

    @cached_property
    def _terms(self) -> tuple[Any, dict[str, Any]]:
        return PlaceProgram.of(self._spec)

    @cached_property
    def _place(self) -> RowKernel:
        return self._kernel(*self._terms)

    @cached_property
    def _edge(self) -> RowKernel:
        place, values = self._terms
        return self._kernel(EdgeProgram(place.arm, place.terms), values)

    @cached_property
    def _solver(self) -> RowKernel:
        spec, (chain, joints) = self._spec, self._spec.arm
        # The limits are passed at run time, so that one kernel serves with and without them.
        given = {
            JointLimits.name: (chain.lower[:joints], chain.upper[:joints]),
            "max_joint_step": math.inf,
            "max_iterations": ITERATIONS,
        }
        free = replace(spec, given={**given, **spec.given}, collision_model=None)
        return self._kernel(*StepProgram.of(free, "solution", working_eps(DTYPE)))
