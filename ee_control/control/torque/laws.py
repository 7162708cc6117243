"""The two control laws: from the tip's error and velocity to the wrench that it is to exert.

Torques are constant over a period ``dt``, and simulators integrate them with semi-implicit Euler.
A mode of motion with stiffness ``k`` and damping ``d``, both per unit of its inertia, is then
stable if ``k dt² + 2 d dt < 4``. Each law limits its gains to keep that, and says where it had to.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

from ee_control.control.torque import pressing
from ee_control.mechanics import rotations
from ee_control.mechanics.dynamics import Inverse, diagonal_of, invert, plus_diagonal
from ee_control.mechanics.kinematics import Pose
from ee_control.program.arrays import Array, Arrays, Results

# At a singular pose the tip's inertia is infinite in some direction. It is cut off at this many
# times that of the arm's whole mass, held at the arm's whole length.
_HEAVIEST = 10.0
_SHORTEST_ARM_M = 0.1
_ROUNDING = 32  # Machine epsilons. A pivot below this share of its diagonal entry is noise.


class TaskSpace(NamedTuple):
    """What a control law is given. Vectors are ``(6,)`` in the gains' axes, linear part first."""

    error: Pose
    """The move from the tip to the goal, with a unit quaternion."""
    velocity: Array
    mobility: Array
    """``(6, 6)``: ``J M⁻¹ Jᵀ``, the tip's acceleration per unit of wrench."""
    damped_mobility: Array
    """The same, but invertible near a singular pose too."""
    inertia: Inverse
    """Λ, the inverse of that."""


def pivot_floor(xp: Arrays, matrix: Array) -> Array:
    """For ``invert``, where nothing but rounding sets a bound."""
    return xp.maximum((_ROUNDING * xp.eps) * diagonal_of(xp, matrix), xp.eps**2)


def damped(xp: Arrays, mobility: Array, mass_kg: Array, length_m: float) -> tuple[Array, Inverse]:
    """The damped mobility and its inverse. Away from singular poses the damping is exactly zero."""
    per_kg = (1.0,) * 3 + (max(length_m, _SHORTEST_ARM_M) ** -2,) * 3
    least = xp.constant(per_kg) * (1.0 / (_HEAVIEST * xp.maximum(mass_kg, xp.eps)))
    least = xp.maximum(least, pivot_floor(xp, mobility))
    # The trace of the inverse is between one and six times its largest eigenvalue.
    heaviness = xp.dot(invert(xp, mobility, 0.01 * least).diagonal(xp), least)
    matrix = plus_diagonal(xp, mobility, least * (1.0 - 1.0 / xp.maximum(heaviness, 1.0)))
    return matrix, invert(xp, matrix, 0.5 * least)


class Gains(NamedTuple):
    stiffness: Array
    """``(6,)``"""
    damping_ratio: Array
    """``(6,)``"""
    period_s: Array
    force_damping: Array | None = None
    """``(3,)``, as ``pressing.force_damping`` gives it. None without a feed-forward force."""


# Decoupling translation and rotation apart can double a mode's gains, so these are for half of 4.
_OSC_MOST_K_DT2, _OSC_MOST_D_DT = 0.4, 0.7


def operational_space(xp: Arrays, task: TaskSpace, gains: Gains) -> tuple[Array, Array]:
    """robosuite's ``OSC_POSE``: a spring and a damper on the tip's acceleration."""
    dt, turn = gains.period_s, task.error.quaternion
    most_stiffness, most_damping = _OSC_MOST_K_DT2 / (dt * dt), _OSC_MOST_D_DT / dt
    stiffness = xp.minimum(gains.stiffness, most_stiffness)
    damping = 2.0 * gains.damping_ratio * _root(xp, stiffness)
    is_limited = xp.less(most_stiffness, gains.stiffness) | xp.less(most_damping, damping)

    # Its rotation error is the axis times the sine of the angle.
    error = xp.concat([task.error.position, (2.0 * turn[0]) * turn[1:]])
    acceleration = stiffness * error - xp.minimum(damping, most_damping) * task.velocity
    turning = task.damped_mobility[3:, 3:]
    force = task.inertia.of_first(3).times(xp, acceleration[:3])
    moment = invert(xp, turning, pivot_floor(xp, turning)).times(xp, acceleration[3:])
    return xp.concat([force, moment]), xp.any(is_limited)


# The sum of all modes' k dt², which no single one can exceed.
_MOST_K_DT2 = 1.3
_LEVELLING_STEPS = 4
# With y = ζ √k dt, the damping d dt that is critical for ζ = 1 is 2 y - y². It is fitted by the sum
# of weight y² / (y² + knee²), which needs no square root of a matrix, and never exceeds the sum of
# the weights. The fit is within 2% from y = 0.002 to 1.
_WEIGHTS_AND_KNEES = ((0.00631, 0.002), (0.03, 0.0136), (0.165, 0.0757), (0.957, 0.422))
_MOST_Y2 = 1.4
_SHORTEST_FITTED_S = 2e-3  # For a shorter period, an arm's slow modes would lie below that range.


def impedance(xp: Arrays, task: TaskSpace, gains: Gains) -> tuple[Array, Array]:
    """A real spring at the tip, with a damper that fits the inertia which each mode has here."""
    dt, mobility = gains.period_s, task.mobility
    of_axes = diagonal_of(xp, mobility)
    shares = gains.stiffness * of_axes * (dt * dt)
    is_too_stiff = xp.less(xp.constant(_MOST_K_DT2), xp.sum(shares))

    def softened() -> Results:
        level = _level(xp, shares)
        return (gains.stiffness * xp.where(is_too_stiff, level / xp.maximum(shares, level), 1.0),)

    (stiffness,) = xp.only_if(is_too_stiff, softened, lambda: (gains.stiffness,))
    turn = rotations.to_vector_and_half_angle(xp, task.error.quaternion)[0]
    spring = stiffness * xp.concat([task.error.position, turn])

    dt = xp.maximum(dt, _SHORTEST_FITTED_S)
    scales = gains.damping_ratio * _root(xp, stiffness) * dt
    squares = scales[:, None] * scales * mobility  # Its eigenvalues are the modes' y².
    velocity, damper = scales * task.velocity, xp.constant((0.0,) * 6)
    for weight, knee in _WEIGHTS_AND_KNEES:
        shift = xp.maximum(pivot_floor(xp, squares), knee**2)
        shifted = invert(xp, plus_diagonal(xp, squares, shift), shift)
        damper = damper + weight * shifted.times(xp, velocity)
    is_too_damped = xp.less(xp.constant(_MOST_Y2), xp.sum(diagonal_of(xp, squares)))
    carried = gains._replace(stiffness=stiffness)
    damper = pressing.damper(xp, task, carried, damper * scales * (1.0 / dt))
    return spring - damper, is_too_stiff | is_too_damped


def _level(xp: Arrays, shares: Array) -> Array:
    """Where to cut off the largest of ``(6,)`` shares, so that they sum to the most allowed. A
    wrist that is too stiff thus costs the translation nothing. Newton's method, from below."""
    level = xp.constant(_MOST_K_DT2 / 6)
    for _ in range(_LEVELLING_STEPS):
        above = xp.sum(xp.where(xp.less(level, shares), 1.0, 0.0))
        level = level + (_MOST_K_DT2 - xp.sum(xp.minimum(shares, level))) / xp.maximum(above, 1.0)
    return level


def _root(xp: Arrays, stiffness: Array) -> Array:
    """With a finite gradient at zero."""
    return xp.sqrt(stiffness + xp.eps**2)


Law = Callable[[Arrays, TaskSpace, Gains], tuple[Array, Array]]
"""Gives the ``(6,)`` wrench, and whether a gain was limited."""


def limited_gains_message(period_s: float, remedy: str) -> str:
    return (
        f"The stiffness or damping_ratio is more than this arm can carry with torques that change "
        f"every {period_s:g} s, so ee_control limits it wherever gain_limited is set. Lower it, "
        f"or {remedy}."
    )
