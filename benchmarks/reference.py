"""Poses, Jacobians and errors from Pinocchio and SciPy, sharing no code with the product."""

from xml.etree import ElementTree

import numpy as np
import pinocchio as pin
import torch
from scipy.spatial.transform import Rotation


class Reference:
    """One chain in float64. Pinocchio moves every joint freely; mimic joints are coupled here."""

    def __init__(self, path, chain):
        self._model = model = pin.buildModelFromUrdf(str(path))
        self._data = model.createData()
        self._frames = [model.getFrameId(name, pin.BODY) for name in (chain.base, chain.tip)]
        mimics = {
            joint.get("name"): joint.find("mimic")
            for joint in ElementTree.parse(path).getroot().findall("joint")
        }
        self._coupling = np.zeros((model.nv, len(chain.joint_names)))
        self._offset = np.zeros(model.nv)
        for name, joint in list(zip(model.names, model.joints))[1:]:
            factor = 1.0
            while (mimic := mimics[name]) is not None:
                self._offset[joint.idx_v] += factor * float(mimic.get("offset", 0))
                factor *= float(mimic.get("multiplier", 1))
                name = mimic.get("joint")
            if name in chain.joint_names:
                self._coupling[joint.idx_v, chain.joint_names.index(name)] = factor

    def _place(self, q):
        model = self._model
        full = pin.integrate(model, pin.neutral(model), self._coupling @ q + self._offset)
        pin.computeJointJacobians(model, self._data, full)
        pin.updateFramePlacements(model, self._data)
        return [self._data.oMf[frame] for frame in self._frames]

    def pose(self, q):
        """``(rows, 3)`` positions, and rotations."""
        matrices = np.array([a.actInv(b).homogeneous for a, b in map(self._place, as_array(q))])
        return matrices[:, :3, 3], Rotation.from_matrix(matrices[:, :3, :3])

    def jacobian(self, q):
        return np.array([self._jacobian(row) for row in as_array(q)])

    def _jacobian(self, q):
        base, tip = self._place(q)
        of_base, of_tip = (
            pin.getFrameJacobian(self._model, self._data, frame, pin.LOCAL_WORLD_ALIGNED).reshape(
                6, -1
            )
            for frame in self._frames
        )
        relative = of_tip - of_base
        relative[:3] += pin.skew(tip.translation - base.translation) @ of_base[3:]
        return np.kron(np.eye(2), base.rotation.T) @ relative @ self._coupling

    def goal(self, q, delta):
        position, rotation = self.pose(q)
        delta = as_array(delta)
        return position + delta[:, :3], Rotation.from_rotvec(delta[:, 3:]) * rotation

    def delta(self, q, other):
        """The command that leads from the pose at ``q`` to the pose at ``other``."""
        (start, turned), (end, to) = self.pose(q), self.pose(other)
        return torch.tensor(np.hstack([end - start, (to * turned.inv()).as_rotvec()])).to(q)

    def errors(self, q, goal):
        return errors(self.pose(q), goal)


def as_array(x):
    return x.detach().cpu().double().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


def split_pose(pose):
    """``(rows, 7)`` as positions and rotations."""
    pose = as_array(pose)
    return pose[:, :3], Rotation.from_quat(pose[:, [4, 5, 6, 3]])


def join_pose(pose, dtype=torch.float32):
    return torch.tensor(np.hstack([pose[0], pose[1].as_quat()[:, [3, 0, 1, 2]]]), dtype=dtype)


def errors(pose, goal):
    """Metres and radians between two batches of poses."""
    return np.linalg.norm(pose[0] - goal[0], axis=1), (pose[1] * goal[1].inv()).magnitude()


def landed(position_error, rotation_error):
    return (position_error < 1e-4) & (rotation_error < np.radians(0.01))
