"""What a torque mode reports of a control step: what it commanded, and what the hand met."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from typing import Any, Callable

import torch
from torch import Tensor

from ee_control.backends.base import Outputs
from ee_control.control.torque.step import FLAGS
from ee_control.impedance import TorqueSolution


class TorqueDiagnostics(TorqueSolution):
    """A ``TorqueSolution`` in a simulator, which can measure the contact force too."""

    __slots__ = ("_measure",)  # So that ``vars`` has only tensors.
    _measure: Callable[[], Tensor]

    @classmethod
    def of(cls, substeps: Sequence[Outputs], measure: Callable[[], Tensor]) -> TorqueDiagnostics:
        """The last substep's values, with each flag set that any substep has set."""
        last = {x.name: substeps[-1][x.name] for x in fields(TorqueSolution)}
        flags = {name: torch.stack([x[name] for x in substeps]).any(0) for name in FLAGS}
        diagnostics = cls(**{**last, **flags})
        diagnostics._measure = measure
        return diagnostics

    @cached_property
    def contact_force(self) -> Tensor:
        """``(num_envs, 3)``: the N with which contacts pushed on the hand in the last substep, in
        base axes. The hand is all that is fixed to the tip, and the fingers.

        PhysX reports no friction. The first read asks the simulator, which makes the host wait for
        a GPU, and must come before the next step.
        """
        return self._measure()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy has no simulator, and so keeps the contact force only if that has been read.
        own = tuple(getattr(self, x.name) for x in fields(TorqueSolution))
        return TorqueSolution, own, vars(self)
