"""``obstacles`` and ``self_collision`` as terms of the step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from ee_control.control.collision.avoidance import avoid
from ee_control.control.collision.fields import Iterations
from ee_control.control.collision.obstacles import Obstacle, in_base
from ee_control.control.collision.sweep import Drives, Robot, Start, pairs_of
from ee_control.control.problem import Bounds, JointMove, Problem
from ee_control.control.terms.base import Row, Shape, Term
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Field, Values
from ee_control.robot.collision.model import CollisionModel

MOST_SELF_MARGIN_M = 0.05
"""The fit drops the pairs of links that never come much nearer."""
EXACT_DRIVES = Drives()
_NO_MODEL = CollisionModel((), (), ())


@dataclass(frozen=True)
class Clearance(Term):
    """Measures the targets, and leaves them as they are. Its value is the margin in metres."""

    model: CollisionModel = _NO_MODEL
    obstacles: tuple[Obstacle, ...] = ()
    drives: Drives = EXACT_DRIVES

    name = "collision_margin"
    outputs = (Field("clearance"),)

    def per_env_shapes(self) -> list[Shape]:
        return [(), (1,)]

    def example(self) -> Any:
        return 0.01

    def is_valid(self, xp: Arrays, value: Array, problem: Problem) -> Array:
        most = MOST_SELF_MARGIN_M if self.model.pairs else 1e3
        return xp.less_equal(xp.constant(0.0), value) & xp.less_equal(value, most)

    def diagnostics(self, row: Row, move: JointMove) -> Values:
        if (robot := self._robot(row.xp)) is None:
            return {"clearance": row.xp.constant(math.inf)}
        q = row.xp.concat([move.target, move.q_locked])
        return {"clearance": robot.clearance(q, in_base(row.xp, self.obstacles, row.earlier))}

    def _robot(self, xp: Arrays) -> Robot | None:
        """None if nothing can collide."""
        pairs = pairs_of(self.model, self.arm.joints, tuple(x.kind for x in self.obstacles))
        return Robot(xp, self.model, pairs, self.arm.joints, self.drives) if pairs.tables else None


class Avoidance(Clearance):
    """Also keeps the way to the targets clear. It must finish after all that could move them."""

    def finish(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        xp, q, robot = row.xp, move.measured, self._robot(row.xp)
        if robot is None:
            return move
        assert move.box is not None
        # Staying must always be allowed, even inside a limit's margin.
        lower, upper = xp.minimum(move.box.lower, q), xp.maximum(move.box.upper, q)
        if problem.inverse_max_change is not None:
            most = 1.0 / xp.maximum(problem.inverse_max_change, xp.eps)
            lower, upper = xp.maximum(lower, q - most), xp.minimum(upper, q + most)
        positions = robot.bodies.positions(xp.concat([q, move.q_locked]))
        start = Start(positions, in_base(xp, self.obstacles, row.earlier), row.value)
        target, is_blocked = avoid(
            *(xp, robot, row.models, problem, Bounds(lower, upper), start),
            (q, move.q_locked, move.target),
            row.earlier[Iterations.name],
        )
        return move._replace(target=target, is_blocked=is_blocked)
