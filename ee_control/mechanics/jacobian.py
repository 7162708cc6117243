"""The geometric Jacobian of a serial chain, batched, in plain torch operations.

The Jacobian ``J`` maps joint velocities to the velocity of the tip: ``[v; ω] = J q̇``. Here ``v``
is the linear velocity of the tip's origin in m/s, and ``ω`` the angular velocity in rad/s. Both
are in base axes, which is Pinocchio's ``LOCAL_WORLD_ALIGNED``. For a joint with unit axis ``z``
through the point ``p``, the column is

    revolute:   [cross(z, p_tip - p); z]
    prismatic:  [z; 0]

All joints of all environments are computed at once, with no loop over either. On the ``torch``
backend each line below is one differentiable tensor operation, with the batch as a hidden last
axis. The ``fused`` backend prints the same lines as C. ``Kinematics.jacobian`` is the public call.

The solver works with the transpose, ``jacobian_t``, in which each joint has one row.
"""

from __future__ import annotations

from ee_control.program.arrays import Array, Arrays


def geometric_jacobian_t(
    xp: Arrays,
    frames: Array,
    tip_position: Array,
    axes_in_joint: Array,
    is_prismatic: Array | None,
) -> Array:
    """``(S, 6)``: for each of the S moving joints, the tip's velocity per unit of its own.

    Args:
        frames: ``(S, 3, 4)``: each joint's in the base, from ``forward_kinematics``.
        tip_position: ``(3,)`` metres in the base.
        axes_in_joint: ``(S, 1, 3)`` unit axes.
        is_prismatic: ``(S, 1)`` ones and zeros, or None if every joint is revolute.
    """
    axes = xp.dot(frames[:, :, :3], axes_in_joint, axis=2)
    linear = xp.cross(axes, tip_position - frames[:, :, 3], axis=1)
    if is_prismatic is not None:
        is_revolute = 1.0 - is_prismatic
        linear, axes = linear * is_revolute + axes * is_prismatic, axes * is_revolute
    return xp.concat([linear, axes], axis=1)


def for_independent_joints(xp: Arrays, jacobian_t: Array, coupling: Array) -> Array:
    """``(N, 6)``, by the chain rule: a mimic joint adds its row to that of the joint it follows.

    ``coupling`` is ``(S, N)``: each moving joint's velocity per unit of each independent one's.
    """
    return xp.sum(coupling[:, :, None] * jacobian_t[:, None])


def at_offset(xp: Arrays, jacobian_t: Array, lever: Array) -> Array:
    """The same ``(S, 6)`` for a point of the tip's body, ``(3,)`` metres away in base axes."""
    angular = jacobian_t[:, 3:]
    linear = jacobian_t[:, :3] + xp.cross(angular, xp.stack([lever] * len(jacobian_t)), axis=1)
    return xp.concat([linear, angular], axis=1)
