"""Pandas near their rest pose with a goal each, and the torques that they should get."""

from __future__ import annotations

from xml.etree import ElementTree

import numpy as np
import pinocchio as pin
import torch

from benchmarks.reference import Reference, as_array, join_pose
from benchmarks.urdfs import PANDA_REST, PANDA_URDF
from ee_control import Chain

TIP = "panda_hand_tcp"
STIFFNESS, POSTURE_STIFFNESS = 150.0, 10.0
DAMPING, POSTURE_DAMPING = 2 * STIFFNESS**0.5, 2 * POSTURE_STIFFNESS**0.5
REST = as_array(PANDA_REST)
_CHECKED = slice(-256, None)  # The last rows, where a wrong index would show.


class Problem:
    """No torque reaches a limit, as only ee_control would heed it."""

    def __init__(self, rows, scratch):
        self.urdf = scratch / "panda.urdf"
        self.urdf.write_text(_with_fixed_fingers())
        self.chain, self.model = (
            Chain.from_urdf(self.urdf, TIP),
            pin.buildModelFromUrdf(str(self.urdf)),
        )
        rng = np.random.default_rng(0)
        self.q = torch.tensor(REST + rng.uniform(-0.2, 0.2, (rows, 7)), dtype=torch.float32)
        self.qd = torch.tensor(rng.uniform(-0.1, 0.1, (rows, 7)), dtype=torch.float32)
        moves = rng.uniform(-1, 1, (rows, 6)) * ([0.005] * 3 + [0.1] * 3)
        self.goal = Reference(self.urdf, self.chain).goal(self.q, moves)
        self.pose = join_pose(self.goal)

    def checked_rows(self, torques):
        return as_array(torques).reshape(-1, 7)[_CHECKED]

    def states(self):
        """For each checked row: joints, velocities, the tip's error with a rotation vector, the
        Jacobian, the mass matrix, and the torques of gravity without and with Coriolis'."""
        model, data = self.model, self.model.createData()
        tip, (positions, rotations) = model.getFrameId(TIP, pin.BODY), self.goal
        rows = (as_array(self.q), as_array(self.qd), positions, rotations.as_matrix())
        for q, qd, position, rotation in zip(*(x[_CHECKED] for x in rows)):
            jacobian = pin.computeFrameJacobian(model, data, q, tip, pin.LOCAL_WORLD_ALIGNED)
            at, upper = data.oMf[tip].copy(), np.triu(pin.crba(model, data, q))
            error = np.hstack([position - at.translation, pin.log3(rotation @ at.rotation.T)])
            biases = [pin.rnea(model, data, q, v, 0 * q).copy() for v in (0 * qd, qd)]
            yield q, qd, error, jacobian, upper + np.triu(upper, 1).T, *biases


def _posture_torques(q, qd, jacobian, mass, inertia):
    acceleration = POSTURE_STIFFNESS * (REST - q) - POSTURE_DAMPING * qd
    return mass @ acceleration - jacobian.T @ inertia @ jacobian @ acceleration


def robosuites_law(problem):
    """Translation and rotation are decoupled apart, and the rotation error is a sine."""
    found = []
    for q, qd, error, jacobian, mass, _, bias in problem.states():
        error[3:] *= np.sinc(np.linalg.norm(error[3:]) / np.pi)
        mobility = jacobian @ np.linalg.solve(mass, jacobian.T)
        apart = mobility * np.kron(np.eye(2), np.ones((3, 3)))
        wrench = np.linalg.solve(apart, STIFFNESS * error - DAMPING * jacobian @ qd)
        posture = _posture_torques(q, qd, jacobian, mass, np.linalg.inv(mobility))
        found.append(jacobian.T @ wrench + posture + bias)
    return np.array(found)


def newtons_law(problem):
    """Newton has no such pair of decouplings, and no Coriolis torques: this is less work."""
    found = []
    for q, qd, error, jacobian, mass, gravity, _ in problem.states():
        inertia = np.linalg.inv(jacobian @ np.linalg.solve(mass, jacobian.T))
        wrench = inertia @ (STIFFNESS * error - DAMPING * jacobian @ qd)
        found.append(
            jacobian.T @ wrench + _posture_torques(q, qd, jacobian, mass, inertia) + gravity
        )
    return np.array(found)


def _with_fixed_fingers():
    """And without meshes, so that no peer pays for more than seven joints."""
    robot = ElementTree.parse(PANDA_URDF).getroot()
    for joint in robot.findall("joint[@type='prismatic']"):
        joint.set("type", "fixed")
    for element in robot:
        for tag in ("visual", "collision", "mimic", "dynamics"):
            for unwanted in element.findall(tag):
                element.remove(unwanted)
    return ElementTree.tostring(robot, encoding="unicode")
