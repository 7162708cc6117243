"""Rotations of one row. Quaternions are ``(4,)`` in ``wxyz`` order; angles are in radians.

Products are written with constant tables. That takes torch few calls, and the tracer folds the
tables' zeros and ones away.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ee_control.program.arrays import Array, Arrays, as_tuples

SHORTEST = 1e-3
"""A quaternion that is shorter than this is taken for a mistake, not for a rotation."""
_LOCKED = 4  # Machine epsilons from gimbal lock.

# Entry (i, j) of the matrix that multiplies by a quaternion is a sign times its component i ^ j.
_PRODUCT_INDICES = tuple(i ^ j for i in range(4) for j in range(4))
_PRODUCT_SIGNS = np.array([[1, -1, -1, -1], [1, 1, -1, 1], [1, 1, 1, -1], [1, -1, 1, 1]])
_TIMES, _TIMES_INVERSE = as_tuples(_PRODUCT_SIGNS), as_tuples(_PRODUCT_SIGNS * [1, -1, -1, -1])


def _outer_product_terms() -> Any:
    """``(9, 4, 4)``: what each entry of a rotation matrix adds to ``4 q qᵀ - I``."""
    terms = np.zeros((9, 4, 4))
    for term, matrix in zip(terms, np.eye(9).reshape(9, 3, 3)):
        skew = matrix - matrix.T
        term[0, 0] = np.trace(matrix)
        term[0, 1:] = term[1:, 0] = skew[2, 1], skew[0, 2], skew[1, 0]
        term[1:, 1:] = matrix + matrix.T - np.trace(matrix) * np.eye(3)
    return as_tuples(terms)


_OUTER_PRODUCT_TERMS, _IDENTITY = _outer_product_terms(), as_tuples(np.eye(4))


def _product_matrix(xp: Arrays, a: Array, signs: Any) -> Array:
    return xp.reshape(xp.take(a, _PRODUCT_INDICES), (4, 4)) * xp.constant(signs)


def multiply(xp: Arrays, a: Array, b: Array) -> Array:
    """The rotation ``b`` followed by ``a``."""
    return xp.sum(_product_matrix(xp, a, _TIMES) * b, axis=1)


def turn_to(xp: Arrays, goal: Array) -> Array:
    """The ``(4, 4)`` matrix that takes a quaternion to the rotation from it to ``goal``."""
    return _product_matrix(xp, goal, _TIMES_INVERSE)


def rotate(xp: Arrays, unit_quaternion: Array, vector: Array) -> Array:
    """Turn a ``(3,)`` vector."""
    twice = 2.0 * xp.cross(unit_quaternion[1:], vector)
    return vector + unit_quaternion[0] * twice + xp.cross(unit_quaternion[1:], twice)


def normalize(xp: Arrays, quaternion: Array) -> Array:
    return quaternion * (xp.constant(1.0) / xp.soft_norm(quaternion))


def conjugate(xp: Arrays, quaternion: Array) -> Array:
    """The inverse rotation."""
    return quaternion * xp.constant((1.0, -1.0, -1.0, -1.0))


def with_positive_w(xp: Arrays, quaternion: Array) -> Array:
    """Of the two quaternions of a rotation, the one that ManiSkill reports."""
    return xp.where(xp.less(quaternion[0], 0.0), -quaternion, quaternion)


def from_matrix(xp: Arrays, matrix: Array) -> Array:
    """The quaternion of a ``(3, 3)`` rotation, scaled to a length between 2 and 4.

    Every row of ``4 q qᵀ`` is linear in the matrix and parallel to ``q``. The row with the
    largest diagonal entry stays accurate at any angle, half turns included.
    """
    terms = xp.dot(xp.reshape(matrix, (9, 1, 1)), xp.constant(_OUTER_PRODUCT_TERMS))
    return xp.row_of_largest_diagonal(terms + xp.constant(_IDENTITY))


def to_matrix(xp: Arrays, unit_quaternion: Array) -> Array:
    """The ``(3, 3)`` rotation."""
    products = unit_quaternion[:, None] * unit_quaternion
    entries = xp.sum(xp.sum(xp.constant(_OUTER_PRODUCT_TERMS) * products, axis=2), axis=1)
    return xp.reshape(entries, (3, 3))


def from_rotation_vector(xp: Arrays, vector: Array) -> Array:
    angle = xp.soft_norm(vector)
    half = xp.constant(0.5) * angle
    return xp.concat([xp.stack([xp.cos(half)]), vector * (xp.sin(half) / angle)])


def to_vector_and_half_angle(xp: Arrays, quaternion: Array) -> tuple[Array, Array]:
    """The shortest ``(3,)`` rotation vector, and half its length. The quaternion's may be any."""
    w, xyz = quaternion[0], quaternion[1:]
    sine = xp.soft_norm(xyz)
    twice = xp.where(xp.less(w, xp.constant(0.0)), -2.0, 2.0)
    half_angle = xp.atan2(sine, xp.abs(w))
    return (xyz * (twice / sine)) * half_angle, half_angle


def from_euler_xyz(xp: Arrays, angles: Array) -> Array:
    """ManiSkill's Euler convention: ``Rx(angles[0]) Ry(angles[1]) Rz(angles[2])``."""
    sx, sy, sz = xp.sin(0.5 * angles)
    cx, cy, cz = xp.cos(0.5 * angles)
    w, x, y, z = cx * cy, sx * cy, cx * sy, sx * sy
    return xp.stack([w * cz - z * sz, x * cz + y * sz, y * cz - x * sz, z * cz + w * sz])


def to_euler_xyz(xp: Arrays, quaternion: Array) -> Array:
    """The inverse of ``from_euler_xyz``. The quaternion need not have unit length."""
    w, x, y, z = quaternion
    cos_y_sin_x, cos_y_cos_x = 2.0 * (w * x - y * z), w * w - x * x - y * y + z * z
    cos_y_sin_z, cos_y_cos_z = 2.0 * (w * z - x * y), w * w + x * x - y * y - z * z
    cos_y = xp.soft_norm(xp.stack([cos_y_sin_x, cos_y_cos_x]))
    return xp.atan2(
        xp.stack([cos_y_sin_x, 2.0 * (x * z + w * y), cos_y_sin_z]),
        xp.stack([cos_y_cos_x, cos_y, cos_y_cos_z]),
    )


def to_euler_xyz_anywhere(xp: Arrays, quaternion: Array) -> Array:
    """The same where the middle angle is a quarter turn, too. There the last one is zero.

    Half the sum and half the difference of the outer angles are the arguments of two complex
    numbers. At gimbal lock one of them vanishes, and the rotation does not depend on its argument.
    """
    w, x, y, z = quaternion
    of_sum, of_difference = xp.stack([w + y, x + z]), xp.stack([w - y, x - z])
    sizes = xp.soft_norm(of_sum), xp.soft_norm(of_difference)
    a, b = xp.where(xp.less(sizes[0], _LOCKED * xp.eps), of_difference, of_sum)
    c, d = xp.where(xp.less(sizes[1], _LOCKED * xp.eps), of_sum, of_difference)
    return xp.atan2(
        xp.stack([a * d + b * c, 2.0 * (x * z + w * y), b * c - a * d]),
        xp.stack([a * c - b * d, sizes[0] * sizes[1], a * c + b * d]),
    )


def orthonormal_rows(xp: Arrays, first: Array, second: Array) -> Array:
    """The ``(3, 3)`` rotation whose first two rows Gram-Schmidt makes of two ``(3,)`` vectors."""
    first = normalize(xp, first)
    second = normalize(xp, second - xp.sum(first * second) * first)
    return xp.stack([first, second, xp.cross(first, second)])
