"""Targets for mimic joints that have drives of their own, which would otherwise fight the tie."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ee_control.control.problem import JointMove, Problem
from ee_control.control.terms.base import Arm, Row, Shape, Term
from ee_control.robot.tree import Floats, Mimic


@dataclass(frozen=True)
class MimicTargets(Term):
    """The N joints' multipliers, then their offsets. In the chain a mimic joint moves nothing, as
    its driver does that for it, so the solver leaves its target to this term."""

    drivers: tuple[int, ...] = ()
    """The joint that each of the N follows, which may be itself."""

    name = "mimic_targets"

    @classmethod
    def of_mimics(cls, arm: Arm, mimics: Mapping[str, Mimic]) -> tuple[MimicTargets, Floats]:
        """The term, and its value."""
        names = arm.joint_names
        each = [mimics.get(name, Mimic(name, 1.0, 0.0)) for name in names]
        term = cls(arm, drivers=tuple(names.index(mimic.driver) for mimic in each))
        return term, np.array([[x.multiplier for x in each], [x.offset for x in each]])

    @property
    def shape(self) -> Shape:
        return (2, self.arm.joints)

    def example(self) -> Any:
        return np.repeat([[0.9], [0.01]], self.arm.joints, axis=1)

    def set_up(self, row: Row, problem: Problem) -> Problem:
        """If this term comes after a velocity limit, a mimic joint's limit must bind its driver."""
        if (own := problem.inverse_max_change) is None:
            return problem
        xp, joints = row.xp, range(self.arm.joints)
        through_tie, bound = xp.abs(row.value[0]) * own, own
        for mimic in (j for j in joints if self.drivers[j] != j):
            source = tuple(mimic if j == self.drivers[mimic] else j for j in joints)
            bound = xp.maximum(bound, xp.take(through_tie, source))
        return problem._replace(inverse_max_change=bound)

    def finish(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        xp, multipliers, offsets = row.xp, row.value[0], row.value[1]
        targets = xp.add_product(offsets, multipliers, xp.take(move.target, self.drivers))
        return move._replace(target=xp.clamp(targets, *problem.limits))
