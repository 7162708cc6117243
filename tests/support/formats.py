"""What each preset's numbers mean, written again with SciPy from the sources' descriptions.

A pose is a pair: ``(rows, 3)`` positions and a ``Rotation``.
"""

import numpy as np
import torch
from scipy.spatial.transform import Rotation


def as_tensor(pose, dtype=torch.float64):
    position, turn = pose
    return torch.tensor(np.hstack([position, np.roll(turn.as_quat(), 1, axis=1)]), dtype=dtype)


def as_pair(pose):
    numbers = pose.detach().cpu().double().numpy().reshape(-1, 7)
    return numbers[:, :3], Rotation.from_quat(np.roll(numbers[:, 3:], -1, axis=1))


def worst(pose, other):
    """Metres and radians."""
    metres = np.linalg.norm(pose[0] - other[0], axis=1).max()
    return metres, (pose[1] * other[1].inv()).magnitude().max()


def _from_columns(first, second):
    """By a QR decomposition, which is Gram-Schmidt but for the signs."""
    q, r = map(np.stack, zip(*map(np.linalg.qr, np.stack([first, second], axis=2))))
    q = q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]
    return Rotation.from_matrix(np.dstack([q, np.cross(q[..., 0], q[..., 1])]))


def _flat(matrices):
    return matrices.reshape(len(matrices), 6)


# How to read each, and how to write it.
ENCODINGS = {
    "rotation_vector": (Rotation.from_rotvec, Rotation.as_rotvec),
    "euler_XYZ": (lambda x: Rotation.from_euler("XYZ", x), lambda r: r.as_euler("XYZ")),
    "euler_xyz": (lambda x: Rotation.from_euler("xyz", x), lambda r: r.as_euler("xyz")),
    "quaternion_wxyz": (
        lambda x: Rotation.from_quat(x[:, [1, 2, 3, 0]]),
        lambda r: r.as_quat()[:, [3, 0, 1, 2]],
    ),
    "quaternion_xyzw": (Rotation.from_quat, Rotation.as_quat),
    "rot6d_rows": (
        lambda x: _from_columns(x[:, :3], x[:, 3:]).inv(),
        lambda r: _flat(r.as_matrix()[:, :2]),
    ),
    "rot6d_columns": (
        lambda x: _from_columns(x[:, :3], x[:, 3:]),
        lambda r: _flat(r.inv().as_matrix()[:, :2]),
    ),
    "rot6d_interleaved": (
        lambda x: _from_columns(x[:, ::2], x[:, 1::2]),
        lambda r: _flat(r.as_matrix()[:, :, :2]),
    ),
}


def _maniskill(action, start, hand):
    length = np.maximum(np.linalg.norm(action[:, 3:], axis=1, keepdims=True), 1)
    turn = Rotation.from_euler("XYZ", -0.1 * action[:, 3:] / length)
    return start[0] + 0.1 * action[:, :3].clip(-1, 1), turn * start[1]


def _robosuite(action, start, hand):
    action = action.clip(-1, 1)
    return start[0] + 0.05 * action[:, :3], Rotation.from_rotvec(0.5 * action[:, 3:]) * start[1]


def _matrices(position, turn):
    whole = np.tile(np.eye(4), (len(position), 1, 1))
    whole[:, :3, :3], whole[:, :3, 3] = turn.as_matrix(), position
    return whole


def _pose_of(matrices):
    return matrices[:, :3, 3], Rotation.from_matrix(matrices[:, :3, :3])


def _widowx(action, start, hand):
    to_hand = _matrices(hand[0], Rotation.identity(len(action)))
    move = _matrices(action[:, :3], Rotation.from_euler("xyz", action[:, 3:]))
    return _pose_of(to_hand @ move @ np.linalg.inv(to_hand) @ _matrices(*start))


def _umi(action, start, hand):
    move = _matrices(action[:, :3], ENCODINGS["rot6d_rows"][0](action[:, 3:]))
    return _pose_of(_matrices(*start) @ move)


def _absolute(encoding):
    return lambda action, *_: (action[:, :3], ENCODINGS[encoding][0](action[:, 3:]))


# From an action, the reference and the measured hand to the pose.
PRESETS = {
    "maniskill": _maniskill,
    "maniskill_target": _maniskill,
    "robosuite": _robosuite,
    "simpler_widowx": _widowx,
    "simpler_google_robot": lambda action, start, _: (
        start[0] + action[:, :3],
        Rotation.from_euler("xyz", action[:, 3:]) * start[1],
    ),
    "xvla_libero": _absolute("rot6d_columns"),
    "xvla_robotwin": _absolute("rot6d_interleaved"),
    "umi": _umi,
    "lerobot_teleop": lambda action, start, _: (
        start[0] + 0.5 * action[:, :3],
        start[1] * Rotation.from_rotvec(action[:, 3:]),
    ),
    "lerobot_relative": lambda action, start, _: (
        start[0] + action[:, :3],
        Rotation.from_rotvec(start[1].as_rotvec() + action[:, 3:]),
    ),
    "robotwin": _absolute("quaternion_wxyz"),
}


def hard_turns(rng):
    """Random ones; none; half turns; and both Euler orders at and near gimbal lock."""
    axes = np.vstack([np.eye(3), -np.eye(3), rng.normal(size=(20, 3))])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    turns = [Rotation.from_quat(rng.normal(size=(100, 4)))]
    turns += [Rotation.from_rotvec(angle * axes) for angle in (0, 1e-9, np.pi - 1e-6, np.pi)]
    for order in ("XYZ", "xyz"):
        for off in (0, 1e-12, 1e-7, 1e-4):
            angles = rng.uniform(-np.pi, np.pi, (12, 3))
            angles[:, 1] = np.resize([1, -1], 12) * (np.pi / 2 - off)
            turns.append(Rotation.from_euler(order, angles))
    return Rotation.from_quat(np.vstack([turn.as_quat() for turn in turns]))
