"""The presets: each is a solver or a torque law, with its default terms and its action format."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from ee_control.control.solver import Solver, stock
from ee_control.control.solver.levenberg_marquardt import LEVENBERG_MARQUARDT
from ee_control.control.term import Preset, Term
from ee_control.control.terms.hold import Hold
from ee_control.control.terms.joint_bounds import MaxJointStep, StepScale
from ee_control.control.terms.virtual_target import AntiWindup, BlockedTarget
from ee_control.control.terms.weights import FewJoints
from ee_control.control.torque import laws
from ee_control.control.torque.variable_impedance import VariableImpedance


@dataclass(frozen=True, eq=False)
class IkPreset(Preset):
    solver: Solver = LEVENBERG_MARQUARDT
    is_stock: bool = True
    """Whether it reproduces stock: one tip, few settings, and no regard for mimic joints."""
    reads_alpha: bool = True
    """Whether it heeds ManiSkill's ``delta_solver_config``."""
    delta_rotation: Literal["rotation_vector", "euler_XYZ"] = "euler_XYZ"
    """Of ``Controller.step``."""
    position_rotation: Literal["keep_orientation", "identity"] = "identity"
    """Where an absolute position with no rotation aims the hand."""
    corrections: int = 0
    """How often a conversion must aim off by what the solver misses."""


@dataclass(frozen=True, eq=False)
class TorquePreset(Preset):
    law: laws.Law = laws.impedance
    is_robosuites: bool = False
    """Whether it takes the reported velocities as they are, wherever that does not creep."""


_OF_THE_SEARCH: frozenset[type[Term]] = frozenset({MaxJointStep, FewJoints})

ACCURATE = IkPreset(
    "accurate",
    _OF_THE_SEARCH | {Hold, AntiWindup, BlockedTarget},
    is_stock=False,
    delta_rotation="rotation_vector",
    position_rotation="keep_orientation",
)
MANISKILL_GPU = IkPreset(
    "maniskill_gpu", frozenset({StepScale}), solver=stock.SINGLE_STEP, corrections=20
)
MANISKILL_CPU = IkPreset(
    "maniskill_cpu", solver=stock.CLOSED_LOOP, reads_alpha=False, corrections=3
)
IK_PRESETS = {preset.name: preset for preset in (ACCURATE, MANISKILL_GPU, MANISKILL_CPU)}

# Before ManiSkill 3.0.0b22, the many-environment path took its single step only for deltas from the
# measured pose, and iterated otherwise. Its position modes left the orientation free.
EARLY_GPU_ITERATING = IkPreset("early_gpu_iterating", _OF_THE_SEARCH, {"max_joint_step": math.inf})
EARLY_GPU_POSITION = replace(
    MANISKILL_GPU, name="early_gpu_position", solver=stock.SINGLE_STEP_TO_POSITION
)

OSC = TorquePreset(
    "osc",
    values={"stiffness": (150.0, 150.0), "damping_ratio": 1.0},
    law=laws.operational_space,
    is_robosuites=True,
)
IMPEDANCE = TorquePreset(
    "impedance",
    frozenset({Hold}),
    {"stiffness": (1000.0, 20.0), "damping_ratio": 1.0, "approach_speed": 0.025},
)
VARIABLE_IMPEDANCE = replace(
    IMPEDANCE, name="variable_impedance", terms=IMPEDANCE.terms | {VariableImpedance}
)
TORQUE_PRESETS = {preset.name: preset for preset in (OSC, IMPEDANCE)}
"""Those that need no action, but only a goal."""

PRESETS: dict[str, Preset] = {
    **IK_PRESETS,
    **TORQUE_PRESETS,
    VARIABLE_IMPEDANCE.name: VARIABLE_IMPEDANCE,
    **{preset.name: preset for preset in (EARLY_GPU_ITERATING, EARLY_GPU_POSITION)},
}
