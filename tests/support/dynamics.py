"""Dynamics from Pinocchio in float64, sharing no code with the product."""

import numpy as np
import pinocchio as pin
import torch

from benchmarks.reference import Reference, as_array


def add_inertia(model, frame_id, inertia):
    frame = model.frames[frame_id]
    joint = frame.parentJoint if hasattr(frame, "parentJoint") else frame.parent  # Pinocchio 2
    model.appendBodyToJoint(joint, inertia, frame.placement)


class ReferenceDynamics(Reference):
    """For a chain from the root. Every other joint stands at zero, or at its ``locked`` value."""

    def __init__(self, path, chain, locked=None, gravity=(0, 0, -9.81)):
        super().__init__(path, chain)
        self._model.gravity.linear = np.array(gravity, float)
        for name, position in (locked or {}).items():
            self._offset[self._model.joints[self._model.getJointId(name)].idx_v] += position

    def add_payload(self, mass, x, y, z, xx, yy, zz, xy, xz, yz):
        tensor = np.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])
        load = pin.Inertia(mass, np.array([x, y, z]), tensor)
        add_inertia(self._model, self._frames[1], load)

    def _full(self, q):
        model = self._model
        return pin.integrate(model, pin.neutral(model), self._coupling @ q + self._offset)

    def mass_matrix(self, q):
        uppers = [np.triu(pin.crba(self._model, self._data, self._full(x))) for x in as_array(q)]
        full = np.array([upper + np.triu(upper, 1).T for upper in uppers])
        return self._coupling.T @ full @ self._coupling

    def inverse_dynamics(self, q, qd, qdd):
        couple = self._coupling
        return np.array(
            [
                pin.rnea(self._model, self._data, self._full(x), couple @ v, couple @ a) @ couple
                for x, v, a in zip(*map(as_array, (q, qd, qdd)))
            ]
        )

    def simulate(self, controller, q, pose, steps, period_s=0.01, wrench=None):
        """Semi-implicit Euler from rest, under ``wrench`` on the tip. Gives ``(steps, rows, N)``
        positions, and the last velocities."""
        dtype, q, path = q.dtype, as_array(q), []
        qd = zeros = np.zeros_like(q)
        for _ in range(steps):
            torque = as_array(
                controller.torques(*(torch.tensor(x).to(dtype) for x in (q, qd)), pose)
            )
            if wrench is not None:
                torque = torque + np.asarray(wrench) @ self.jacobian(q)
            net = torque - self.inverse_dynamics(q, qd, zeros)
            qd = qd + period_s * np.linalg.solve(self.mass_matrix(q), net[:, :, None])[:, :, 0]
            q = q + period_s * qd
            path.append(q)
        return np.array(path), qd
