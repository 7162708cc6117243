"""Repulsion from the position limits, as a soft stop a little inside each.

A spring that could hold the arm's strongest torque would be too stiff for its lightest joint. So a
stop bounds the joint's acceleration instead, and supplies whatever torque that takes.
"""

from __future__ import annotations

from ee_control.control.problem import Bounds
from ee_control.mechanics.dynamics import Inverse, identity
from ee_control.program.arrays import Array, Arrays, Results

# A stop is this far inside its limit, and begins to act as far again before that.
_STANDOFF, _SHARE_OF_RANGE = 0.04, 0.025
_PASSES = 2  # Over the joints, as a torque on one accelerates all.
_NEARLY_OUT = 1e-3


def stopping_torques(
    xp: Arrays,
    limits: Bounds,
    q: Array,
    qd: Array,
    net_torque: Array,
    inverse_mass: Inverse,
    rate: Array,
) -> tuple[Array, Array]:
    """``(N,)`` torques to add, which are exactly zero away from the limits; and whether any is not.

    ``net_torque`` is what accelerates the joints. A joint settles on its stop critically damped, at
    ``rate`` in rad/s.
    """
    zone = xp.maximum(xp.minimum(_SHARE_OF_RANGE * (limits.upper - limits.lower), _STANDOFF), 1e-6)
    ahead = xp.add_product(q, qd, 2.0 / rate)
    gaps = xp.minimum(xp.stack([ahead - limits.lower, limits.upper - ahead]) - zone, zone)
    is_near, zeros = xp.less(gaps, zone), xp.constant((0.0,) * len(q))

    def solve() -> Results:
        # Toward the zone's edge the allowed acceleration grows without bound, so no torque jumps.
        inside = xp.maximum(1.0 - xp.maximum(gaps, 0.0) / zone, _NEARLY_OUT)
        allowed = xp.where(is_near, rate * rate * gaps / inside, float("inf"))
        units = identity(xp, len(q))
        mobility = inverse_mass.between(xp, units)
        accelerations, torques = inverse_mass.times(xp, net_torque), list(zeros)
        for joint in [*range(len(q))] * _PASSES:  # Projected Gauss-Seidel.
            own = mobility[joint, joint]
            free = accelerations[joint] - own * torques[joint]
            needed = (xp.clamp(free, -allowed[0, joint], allowed[1, joint]) - free) / own
            accelerations = xp.add_product(accelerations, mobility[joint], needed - torques[joint])
            torques[joint] = needed
        return (xp.stack(torques),)

    (torques,) = xp.only_if(xp.flatten(is_near), solve, lambda: (zeros,))
    return torques, xp.any(xp.not_equal(torques, 0.0))
