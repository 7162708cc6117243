"""Stock's controller at its best, for comparisons."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

_MODULES_WITH_SOLVER = (
    "sapien.wrapper.pinocchio_model",
    "mani_skill.agents.controllers.utils.kinematics",
)


@contextmanager
def with_compiled_solver() -> Iterator[None]:
    """Stock controllers built in here get the one-environment solver that a plain install has.

    Once the ``pin`` package is installed, SAPIEN takes a loop in Python instead, which is tens of
    times slower.
    """
    with ExitStack() as stack:
        if sys.platform == "linux":  # Only there does SAPIEN bring its own.
            from sapien.pysapien_pinocchio import PinocchioModel

            for name in _MODULES_WITH_SOLVER:
                if hasattr(sys.modules.get(name), "PinocchioModel"):
                    stack.enter_context(mock.patch(f"{name}.PinocchioModel", PinocchioModel))
        yield
