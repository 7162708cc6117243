"""Damped linear solves of one row, for any number of task rows."""

from __future__ import annotations

from ee_control.arrays import Array, Arrays


def solve_damped_gram(xp: Arrays, vectors: Array, damping: Array, rhs: Array) -> Array:
    """Solve ``(Vᵀ V + diag(damping)) x = rhs``. ``V`` is ``(K, M)``; the others are ``(M,)``.

    This is LDLᵀ elimination written out, because torch's batched solvers may synchronise with
    the host on CUDA. It reads the upper triangle only, so the tracer drops the lower one.
    """
    gram = xp.sum(vectors[:, :, None] * vectors[:, None])
    remaining = xp.concat([gram, rhs[:, None]], axis=1)
    scaled_rows = []
    for index in range(len(rhs)):
        # In exact arithmetic the undamped pivot is never negative; rounding can make it so.
        pivot = xp.maximum(remaining[0, 0], 0.0) + damping[index]
        row = remaining[0, 1:]
        scaled = row * (1.0 / pivot)
        scaled_rows.append(scaled)
        remaining = remaining[1:, 1:] - row[:-1, None] * scaled

    solution = scaled_rows.pop()
    for scaled in reversed(scaled_rows):
        solution = xp.concat([scaled[-1:] - xp.sum(scaled[:-1] * solution), solution])
    return solution
