"""Rotations of one row. Quaternions are ``(4,)`` in ``wxyz`` order; angles are in radians."""

from __future__ import annotations

from ee_control.arrays import Array, Arrays, cross, soft_norm

_IDENTITY = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))


def multiply(xp: Arrays, a: Array, b: Array) -> Array:
    """The rotation ``b`` followed by ``a``."""
    w = a[0] * b[0] - xp.sum(a[1:] * b[1:])
    xyz = a[0] * b[1:] + b[0] * a[1:] + cross(xp, a[1:], b[1:])
    return xp.concat([xp.stack([w]), xyz])


def invert(xp: Arrays, quaternion: Array) -> Array:
    return quaternion * xp.constant((1.0, -1.0, -1.0, -1.0))


def rotate(xp: Arrays, unit_quaternion: Array, vector: Array) -> Array:
    """Turn a ``(3,)`` vector."""
    twice = 2.0 * cross(xp, unit_quaternion[1:], vector)
    return vector + unit_quaternion[0] * twice + cross(xp, unit_quaternion[1:], twice)


def normalize(xp: Arrays, quaternion: Array) -> Array:
    return quaternion * (1.0 / soft_norm(xp, quaternion))


def with_positive_w(xp: Arrays, quaternion: Array) -> Array:
    """Of the two quaternions of a rotation, the one that ManiSkill reports."""
    return xp.where(xp.less(quaternion[0], 0.0), -quaternion, quaternion)


def from_matrix(xp: Arrays, matrix: Array) -> Array:
    """The quaternion of a ``(3, 3)`` rotation, scaled to a length between 2 and 4.

    Every row of ``4 q qᵀ`` is linear in the matrix and parallel to ``q``. The row with the
    largest diagonal entry stays accurate at any angle, half turns included.
    """
    trace = matrix[0, 0] + matrix[1, 1] + matrix[2, 2]
    transposed = xp.transpose(matrix)
    skew = matrix - transposed
    w_row = xp.stack([1.0 + trace, skew[2, 1], skew[0, 2], skew[1, 0]])
    xyz_block = matrix + transposed + (1.0 - trace) * xp.constant(_IDENTITY)
    xyz_rows = xp.concat([w_row[1:, None], xyz_block], axis=1)
    best, largest = w_row, w_row[0]
    for axis in range(3):
        diagonal = xyz_block[axis, axis]
        best = xp.where(xp.less(largest, diagonal), xyz_rows[axis], best)
        largest = xp.maximum(largest, diagonal)
    return best


def from_rotation_vector(xp: Arrays, vector: Array) -> Array:
    angle = soft_norm(xp, vector)
    half = 0.5 * angle
    return xp.concat([xp.stack([xp.cos(half)]), vector * (xp.sin(half) / angle)])


def to_rotation_vector(xp: Arrays, quaternion: Array) -> Array:
    """The shortest ``(3,)`` rotation vector. The quaternion need not have unit length."""
    w, xyz = quaternion[0], quaternion[1:]
    sine = soft_norm(xp, xyz)
    scale = 2.0 * xp.atan2(sine, xp.abs(w)) / sine
    return xyz * xp.where(xp.less(w, 0.0), -scale, scale)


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
    cos_y = soft_norm(xp, xp.stack([cos_y_sin_x, cos_y_cos_x]))
    return xp.atan2(
        xp.stack([cos_y_sin_x, 2.0 * (x * z + w * y), cos_y_sin_z]),
        xp.stack([cos_y_cos_x, cos_y, cos_y_cos_z]),
    )
