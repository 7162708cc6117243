"""Each takes ``(problem, device)``, and gives an ``Entry`` and the law that it must agree with."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace

import numpy as np
import pinocchio as pin

from benchmarks.contenders import Entry, Skipped, import_peer, serial_chain
from benchmarks.contenders import frax as frax_adapter
from benchmarks.reference import as_array
from benchmarks.torque_control.problem import (
    DAMPING,
    POSTURE_DAMPING,
    POSTURE_STIFFNESS,
    REST,
    STIFFNESS,
    TIP,
    newtons_law,
    robosuites_law,
)
from ee_control import ImpedanceController


def ours(backend, problem, device):
    controller = ImpedanceController(problem.chain, backend, device, mode="osc", rest_posture=REST)
    inputs = [x.to(device) for x in (problem.q, problem.qd, problem.pose)]
    return Entry(partial(controller.torques, *inputs)), robosuites_law


def newton(problem, device):
    """Its own ``ControllerOperationalSpace``, in a graph."""
    wp = import_peer("warp")
    wp.config.log_level = wp.LOG_WARNING
    library, controllers = import_peer("newton"), import_peer("newton.controllers")
    robot, rows = library.ModelBuilder(), len(problem.q)
    robot.add_urdf(str(problem.urdf), floating=False, collapse_fixed_joints=True)
    tip = problem.model.frames[problem.model.getFrameId(TIP, pin.BODY)].placement
    robot.add_site(robot.body_count - 1, xform=wp.transform(*pin.SE3ToXYZQUAT(tip)), label="tip")
    builder = library.ModelBuilder()
    builder.replicate(robot, rows)
    controller = controllers.ControllerOperationalSpace(
        builder.finalize(device=str(device)),
        tool_sites="tip",
        motion_stiffness=STIFFNESS,
        motion_damping=DAMPING,
        use_null_space_control=True,
        null_space_stiffness=POSTURE_STIFFNESS,
        null_space_damping=POSTURE_DAMPING,
    )
    inputs, outputs = controller.input(), controller.output()
    inputs.joint_q.assign(problem.q.numpy().ravel())
    inputs.joint_qd.assign(problem.qd.numpy().ravel())
    inputs.joint_q_des_null.assign(np.tile(REST, rows).astype(np.float32))
    inputs.desired_tool_pose_operational.assign(problem.pose[:, [0, 1, 2, 4, 5, 6, 3]].numpy())
    step = partial(controller.step, inputs=inputs, outputs=outputs, dt=0.01)
    step()
    with wp.ScopedCapture(controller.device) as capture:
        step()

    # The graph holds only addresses, so the default keeps their owners alive.
    def call(owners=step):
        wp.capture_launch(capture.graph)

    return Entry(call, lambda _: outputs.joint_f.numpy()), newtons_law


def _eliminated(jnp, matrix, columns):
    """``matrix⁻¹ columns``, by Gauss-Jordan. JAX's solvers call LAPACK for each row, and take
    longer."""
    size, system = len(matrix), jnp.concatenate([matrix, columns], axis=1)
    for pivot, unit in enumerate(np.eye(size, dtype=np.float32)):
        system = system - (system[:, pivot] - unit)[:, None] * (
            system[pivot] / system[pivot, pivot]
        )
    return system[:, size:]


def frax(problem, device):
    """Its kinematics and dynamics, under JAX's ``jit`` and ``vmap``."""
    robot = SimpleNamespace(urdf=problem.urdf, chain=problem.chain)
    jax, place, arm = frax_adapter._load(robot, device)
    jnp, rotations = jax.numpy, import_peer("frax.utils.rotation_utils")
    solve = partial(_eliminated, jnp)

    def times(matrix, vector):
        return (matrix * vector).sum(axis=1)

    def torques(q, qd, goal):
        frames = arm.joint_to_world_transforms(q)
        mass, jacobian, tip = (
            arm._mass_matrix(frames),
            arm._ee_jacobian(frames),
            arm._ee_transform(frames),
        )
        mobility = (jacobian[:, :, None] * solve(mass, jacobian.T)).sum(axis=1)
        turn = -rotations.orientation_error_3D(tip[:3, :3], goal[:3, :3])
        error = jnp.concatenate([goal[:3, 3] - tip[:3, 3], turn])
        wanted = (STIFFNESS * error - DAMPING * times(jacobian, qd))[:, None]
        parts = [solve(mobility[x, x], wanted[x]) for x in (slice(3), slice(3, 6))]
        posture = POSTURE_STIFFNESS * (REST - q) - POSTURE_DAMPING * qd
        wrench = jnp.concatenate(parts) - solve(mobility, times(jacobian, posture)[:, None])
        bias = arm._nonlinear_bias(qd, frames)
        return times(jacobian.T, wrench[:, 0]) + times(mass, posture) + bias

    inputs = as_array(problem.q), as_array(problem.qd), serial_chain.matrices(problem.pose)
    return frax_adapter._entry(jax, place, jax.jit(jax.vmap(torques)), *inputs), robosuites_law


def pinocchio(problem, device):
    """Its dynamics in a loop over rows. NumPy then does the algebra for all rows at once."""
    if device.type != "cpu":
        raise Skipped("It runs only on a CPU.")
    model, data = problem.model, problem.model.createData()
    tip, axes = model.getFrameId(TIP, pin.BODY), pin.LOCAL_WORLD_ALIGNED
    q, qd, goals = as_array(problem.q), as_array(problem.qd), serial_chain.matrices(problem.pose)
    mass, jacobian = np.empty((len(q), 7, 7)), np.empty((len(q), 6, 7))
    bias, tips = np.empty_like(q), np.empty_like(goals)

    def call():
        for row, (position, velocity) in enumerate(zip(q, qd)):
            jacobian[row] = pin.computeFrameJacobian(model, data, position, tip, axes)
            tips[row] = data.oMf[tip].homogeneous
            mass[row] = pin.crba(model, data, position)
            bias[row] = pin.nonLinearEffects(model, data, position, velocity)
        transposed = jacobian.transpose(0, 2, 1)
        mobility = jacobian @ np.linalg.solve(mass, transposed)
        turn = 0.5 * np.cross(tips[:, :3, :3], goals[:, :3, :3], axis=1).sum(axis=2)
        error = np.hstack([goals[:, :3, 3] - tips[:, :3, 3], turn])[:, :, None]
        wanted = STIFFNESS * error - DAMPING * jacobian @ qd[:, :, None]
        parts = [np.linalg.solve(mobility[:, x, x], wanted[:, x]) for x in (slice(3), slice(3, 6))]
        posture = (POSTURE_STIFFNESS * (REST - q) - POSTURE_DAMPING * qd)[:, :, None]
        wrench = np.hstack(parts) - np.linalg.solve(mobility, jacobian @ posture)
        return (transposed @ wrench + mass @ posture)[:, :, 0] + bias

    return Entry(call), robosuites_law


CONTENDERS = {
    "ee_control-fused": partial(ours, "fused"),
    "ee_control-torch": partial(ours, "torch"),
    "newton": newton,
    "frax": frax,
    "pinocchio": pinocchio,
}
