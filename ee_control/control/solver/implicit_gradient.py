"""The setting ``gradient="implicit"``: differentiate the answer, not the search that found it.

At the answer ``q``, the joints follow a small change of the goal by the pseudo-inverse of the
Jacobian there, and keep the rest of any change of the start:

    dq = db + J⁺ (de - J db)

``e`` is the error from the tip at ``q`` to the goal. ``b`` is where a joint would be without a
goal: on its bound if it is on one, else at the start. ``J⁺`` moves only the joints that are free.
"""

from __future__ import annotations

from collections.abc import Sequence

from ee_control.control.problem import Request, Solved, Task, evaluate
from ee_control.mechanics.kinematics import Model, move_between
from ee_control.program.arrays import Array, Arrays

# J⁺ is damped, or its gain would have no bound at a singular pose. Beside the least damping, one
# share grows with the joints' squared move, which bounds how far J has changed since the start.
_LEAST_DAMPING, _DAMPING_PER_SQUARE_RAD = 1e-6, 2e-4
# The other grows with each part's miss. It stands for the curvature of the edge of the reach.
_DAMPING_PER_MISS = (0.3, 0.5)
_ON_BOUND = 1e-5  # The last iterations may take a joint this far off a bound that holds it.
_LEAST_WEIGHT = 0.03  # A lighter rotation would be damped so much that it had no gradient.


def linearised(xp: Arrays, models: Sequence[Model], request: Request, found: Array) -> Solved:
    """``found``, the search's ``(N,)`` answer, with the gradient above."""
    problem, task, q = request.problem, Task(xp, request.problem), xp.detach(found)
    tips, jacobians_t = evaluate(xp, models, problem, q, request.q_locked)
    moves = [move_between(xp, tip, target.goal) for tip, target in zip(tips, request.targets)]
    error, _, jacobian_t = task.system(moves, [xp.detach(x) for x in jacobians_t])

    assert request.box is not None
    (lower, upper), moved = request.box, xp.detach(q - request.start)
    on_lower, on_upper = xp.less(q - lower, _ON_BOUND), xp.less(upper - q, _ON_BOUND)
    mobility = xp.constant((1.0,) * len(q)) if problem.mobility is None else problem.mobility
    damping = xp.detach(_damping(xp, task, problem.part_weights, error, moved))

    def in_null_space(change: Array) -> Array:
        at_start = xp.detach(task.system(moves, request.jacobians_t)[2])
        tips_move = xp.sum(at_start * change[:, None])
        return change - _pseudo_inverse(xp, at_start, mobility, damping, tips_move)

    # A joint's share of the move is in proportion to its mobility.
    unconstrained = request.start + mobility * (moved / xp.detach(mobility))
    unconstrained = sum(request.null_space(in_null_space), unconstrained)
    base = xp.where(on_lower, lower, xp.where(on_upper, upper, unconstrained))
    left = error - xp.sum(jacobian_t * (base - xp.detach(base))[:, None])
    free = xp.where(on_lower | on_upper, 0.0, mobility)
    return Solved(
        xp.with_gradient_of(base + _pseudo_inverse(xp, jacobian_t, free, damping, left), q)
    )


def _damping(xp: Arrays, task: Task, part_weights: Array, error: Array, moved: Array) -> Array:
    """``(6 T,)``"""
    weights, parts = xp.maximum(part_weights, _LEAST_WEIGHT), len(part_weights)
    shared = _LEAST_DAMPING + _DAMPING_PER_SQUARE_RAD * xp.sum(moved * moved)
    of_misses = task.lengths(error) * xp.constant(_DAMPING_PER_MISS * (parts // 2))
    return xp.take(
        shared / (weights * weights) + of_misses, tuple(i // 3 for i in range(3 * parts))
    )


def _pseudo_inverse(
    xp: Arrays, jacobian_t: Array, mobility: Array, damping: Array, error: Array
) -> Array:
    """``M Jᵀ (J M Jᵀ + Λ)⁻¹ e``, solved once more for what it leaves, which squares its bias."""
    mobile = jacobian_t * mobility[:, None]
    system = xp.sum(mobile[:, :, None] * jacobian_t[:, None])
    once = xp.solve_damped(system, damping, error)
    return xp.sum(mobile * (once + xp.solve_damped(system, damping, damping * once)), axis=1)
