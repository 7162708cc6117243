"""The public ``replace_mplib``: what ``import mplib`` gives from then on."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any, Callable

from ee_control.errors import InputError
from ee_control.maniskill.mplib.planner import Planner
from ee_control.maniskill.patches.patch import Patch
from ee_control.maniskill.usage import inherited_by_workers


def _absent(name: str) -> Any:
    raise AttributeError(f"After replace_mplib(), mplib has only Planner, and no {name!r}.")


_STAND_IN = module_from_spec(ModuleSpec("mplib", None))
vars(_STAND_IN).update(Planner=Planner, __getattr__=_absent)


def _ours_instead(theirs: type, *args: Any, **kwargs: Any) -> Planner:
    if theirs.__module__.partition(".")[0] != "mplib":
        raise InputError(
            f"{theirs.__name__} is a subclass of the real mplib.Planner. Call replace_mplib() "
            "before importing mplib, outside any __main__ guard."
        )
    return Planner(*args, **kwargs)


def _without_extra_argument(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """In ManiSkill 3.0.1 the stick's solver also passes ``visualize_target_grasp_pose``."""
    has_extra = len(args) == stock.__code__.co_argcount + 1 and isinstance(args[5], bool)
    stock(*(args[:5] + args[6:] if has_extra else args), **kwargs)


_BASE_SOLVER = Patch(
    "mani_skill.examples.motionplanning.base_motionplanner.motionplanner:BaseMotionPlanningSolver",
    "__init__",
    _without_extra_argument,
)


def replace_mplib() -> None:
    """Make the solvers in ``mani_skill.examples.motionplanning`` plan with ee_control.

    Their solution scripts then run unchanged, also under NumPy 2. ``mplib.Planner`` becomes a class
    with the part of mplib 0.1's interface that those use, also in modules that have imported mplib
    already. It holds for the rest of the process and its workers.
    """
    real, sys.modules["mplib"] = sys.modules.get("mplib"), _STAND_IN
    if real is not None and real is not _STAND_IN:
        # Modules hold it by name, and a worker's main module is not even in sys.modules.
        real.Planner.__new__ = staticmethod(_ours_instead)
    if not _BASE_SOLVER.is_missing():
        list(_BASE_SOLVER.apply())
    inherited_by_workers()[__name__] = _Inheritance()


class _Inheritance:
    """Unpickling this replaces mplib in a spawned worker, such as those of ``--num-procs``."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, ()


def _inherit() -> _Inheritance:
    replace_mplib()
    return _Inheritance()
