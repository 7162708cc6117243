"""The settings of torque control, and the robot's numbers that its programs read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ee_control.control.parameters import (
    FINITE,
    NOT_NEGATIVE,
    POSITIVE_OR_INFINITE,
    Numeric,
    Param,
    PerJoint,
    Shape,
    Use,
    read_numbers,
    require,
    supplied,
)
from ee_control.control.problem import (
    Arm,
)
from ee_control.control.term import Spec
from ee_control.program.arrays import Array, Arrays, is_not_finite
from ee_control.program.fields import Values
from ee_control.robot.inertia.multibody import Skeleton

_FOR_EACH_AXIS = {1: (0,) * 6, 2: (0, 0, 0, 1, 1, 1), 6: tuple(range(6))}
_HUGE_GAIN = 1e12  # Far beyond what any period can carry, and its products do not overflow.


class _Gains(Numeric):
    """Along the x, y and z axes of ``compliance_frame``, then about them."""

    def _usual_words(self) -> str:
        return "six numbers from 0 up, a pair of them for translation and rotation, or one for all"

    def read(self, value: Any) -> Any:
        return read_numbers(value, lambda x: x.size in _FOR_EACH_AXIS and self.allows(x), 0, 1)

    def row_shapes(self, arm: Arm) -> list[Shape]:
        return [(), *((width,) for width in _FOR_EACH_AXIS)]

    def constant(self, arm: Arm, value: Any) -> Any:
        return np.minimum(np.ravel(value)[list(_FOR_EACH_AXIS[np.size(value)])], _HUGE_GAIN)

    def expanded(self, xp: Arrays, arm: Arm, row: Array, row_shape: Shape) -> Array:
        gains = xp.take(xp.flatten(row), _FOR_EACH_AXIS[math.prod(row_shape)])
        return xp.where(is_not_finite(xp, gains), gains, xp.minimum(gains, _HUGE_GAIN))


class _Load(Numeric):
    """What is left out is zero."""

    def read(self, value: Any) -> Any:
        numbers = read_numbers(value, lambda x: x.size in (1, 4, 10) and np.isfinite(x), 0, 1)
        require((np.ravel(numbers)[:1] >= 0).all() and (np.ravel(numbers)[4:7] >= 0).all())
        return numbers

    def constant(self, arm: Arm, value: Any) -> Any:
        return np.pad(np.ravel(value), (0, 10 - np.size(value)))

    def expanded(self, xp: Arrays, arm: Arm, row: Array, row_shape: Shape) -> Array:
        return xp.concat([xp.flatten(row), xp.constant((0.0,) * 10)])[:10]

    def is_valid(self, xp: Arrays, arm: Arm, value: Array, others: Values) -> Array:
        sizes = NOT_NEGATIVE.flags(xp, xp.take(value, (0, 4, 5, 6)))
        return xp.concat([sizes, FINITE.flags(xp, value)])


def _frame(value: Any) -> str:
    require(isinstance(value, str) and value in ("base", "tool"))
    return str(value)


STIFFNESS = _Gains(
    "stiffness",
    "Along, then about, the axes of compliance_frame. For impedance it is in N/m and N·m/rad, by "
    "default (1000, 20). For osc it is in 1/s², by default 150.",
    Use.TORQUES,
    example=(3.0, 2.0, 4.0, 0.5, 0.7, 0.6),
    valid=NOT_NEGATIVE,
)
DAMPING_RATIO = _Gains(
    "damping_ratio",
    "For the same axes. The default of 1 is critical damping.",
    Use.TORQUES,
    example=(1.0, 0.9, 0.8, 1.1, 1.0, 0.7),
    valid=NOT_NEGATIVE,
)
FEEDFORWARD_WRENCH = Numeric(
    "feedforward_wrench",
    "What the tip exerts beyond the spring, in the axes of compliance_frame.",
    Use.TORQUES,
    wanted="six finite numbers: a force in N, then a moment in N·m",
    example=(0.2, -0.1, 0.3, 0.01, 0.02, -0.01),
    stand_in=0.0,
)
COMPLIANCE_FRAME = Param(
    "compliance_frame",
    "Whose axes the stiffness, the damping ratio and the feed-forward force are given along.",
    Use.TORQUES,
    "base",
    "'base' or 'tool'",
    _frame,
)
APPROACH_SPEED = Numeric(
    "approach_speed",
    "For impedance: the m/s at which a feed-forward force moves the tip along an axis without "
    "stiffness, by default 0.025. That damping keeps a sliding contact steady. With inf there is "
    "none.",
    Use.TORQUES,
    example=0.5,
    valid=POSITIVE_OR_INFINITE,
)
PAYLOAD = _Load(
    "payload",
    "A rigid load in the tip link's frame, whose weight and inertia are compensated.",
    Use.TORQUES,
    wanted="a mass in kg from 0 up; or that and its centre's x, y, z; or those and its inertia "
    "about that centre: xx, yy, zz from 0 up, then xy, xz, yz",
    example=(0.1, 0.01, -0.02, 0.05, 0.002, 0.003, 0.004, 0.0, 0.0, 0.0),
    shorter_rows=((), (1,), (4,)),
    stand_in=0.0,
)
MAX_TORQUE = PerJoint(
    "max_torque",
    "N·m or N, in place of the robot's own effort limits.",
    Use.TORQUES,
    valid=POSITIVE_OR_INFINITE,
    stand_in=math.nan,  # As for a joint that a dict leaves out, which keeps the robot's own.
)
MAX_EFFORT = PerJoint("max_effort", valid=None)
"""The robot's own limits, in N·m or N."""
GRAVITY = Numeric(
    "gravity",
    wanted="three finite numbers: m/s² in base axes",
    example=(0.1, -0.2, -0.9),
    stand_in=0.0,
)
BODY_INERTIAS, BODY_FRAMES = "body_inertias", "body_frames"


def in_tool_axes(spec: Spec) -> bool:
    return bool(spec[COMPLIANCE_FRAME.name] == "tool")


def body_inertias(skeleton: Skeleton) -> Numeric:
    """As ``inertia_table`` gives them. They are not compiled in, so new masses compile nothing."""
    # Light, because the probe allows the same absolute error for a robot of any size.
    share = 1.0 / (len(skeleton.bodies) * max(1.0, skeleton.length_m) ** 2)
    tensor = np.array([0.03, 0.04, 0.05, 0.004, -0.003, 0.002])
    row = (share, 0.02, -0.01, 0.03, *(share * tensor), 0.01, 1.0)
    return supplied(BODY_INERTIAS, [row] * len(skeleton.bodies))


def body_frames(skeleton: Skeleton) -> Numeric:
    """The top three rows of the skeleton's frames, where link dimensions differ between rows."""
    return supplied(BODY_FRAMES, np.array(skeleton.frames)[:, :3].reshape(-1, 12))
