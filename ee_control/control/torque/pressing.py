"""The impedance law's damper while an axis presses: while its force is more than its spring holds.

The usual damper follows the stiffness and the inertia. In sliding contact that has two faults.
It leaves an axis without stiffness undamped, so friction makes the hand hop. And it couples the
axes, so a steady slide tilts the hand onto one edge. Here each axis has a damper of its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ee_control.mechanics.dynamics import diagonal_of
from ee_control.program.arrays import Array, Arrays, Results

if TYPE_CHECKING:
    from ee_control.control.torque.laws import Gains, TaskSpace

_SPRINGS_REACH_M = 0.05  # A force that the spring holds within this does not press.
_FULL_RATE = 20.0  # In 1/s. Under this damping per unit of inertia, the usual damper fades back in.
_MOST_D_DT = 0.8  # Of one axis. At 1, a period takes all of its velocity.
_STABLE = 3.6  # For k dt² + 2 d dt, which must stay under 4.


def force_damping(xp: Arrays, force: Array, stiffness: Array, speed: Array) -> Array:
    """``(3,)`` N·s/m, against which the part of ``force`` that presses moves at ``speed``."""
    return xp.maximum(xp.abs(force) - _SPRINGS_REACH_M * stiffness[:3], 0.0) * (1.0 / speed)


def damper(xp: Arrays, task: TaskSpace, gains: Gains, usual: Array) -> Array:
    """The ``(6,)`` wrench against the tip's velocity. It is ``usual`` where no axis presses."""
    if gains.force_damping is None:
        return usual
    dt, wanted = gains.period_s, xp.concat([gains.force_damping, xp.constant((0.0,) * 3)])
    is_pressing = xp.any(xp.less(xp.constant(0.0), gains.force_damping))

    def blended() -> Results:
        of_axes = diagonal_of(xp, task.damped_mobility)
        squares = gains.stiffness * (dt * dt)
        y = xp.minimum(gains.damping_ratio * xp.sqrt(squares * of_axes + xp.eps**2), 1.0)
        d_dt = xp.maximum(y * (2.0 - y), xp.minimum(wanted * of_axes * dt, _MOST_D_DT)) / of_axes

        # Inertia adds the axes' dampers up in one mode. Gershgorin's discs bound the largest.
        roots = xp.sqrt(d_dt + xp.eps**2)
        largest = xp.largest(roots * xp.dot(xp.abs(task.mobility), roots, axis=1))
        room = 0.5 * (_STABLE - xp.dot(squares, diagonal_of(xp, task.mobility)))
        own = d_dt * task.velocity * (room / (xp.maximum(largest, room) * dt))

        share = xp.minimum(xp.largest(wanted * of_axes) * (1.0 / _FULL_RATE), 1.0)
        return (xp.where(is_pressing, xp.add_product(usual, share, own - usual), usual),)

    return xp.only_if(is_pressing, blended, lambda: (usual,))[0]
