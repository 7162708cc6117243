"""CasADi on the CPU: the job for one row as generated C, mapped over preallocated buffers."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.contenders import Entry, damped, import_peer, serial_chain
from benchmarks.reference import as_array

_FLAGS = ("-O3", "-march=native", "-ffast-math", "-fPIC")


def _kinematics(ca, robot, q):
    """The tip's position and rotation matrix, and the ``(6, N)`` Jacobian, as expressions."""
    joints, tip_in_last_joint = serial_chain.read(robot)
    position, rotation, columns = ca.SX.zeros(3), ca.SX.eye(3), []
    for index, (in_previous, axis) in enumerate(joints):
        position = position + rotation @ _constant(ca, in_previous[:3, 3])
        rotation = rotation @ _constant(ca, in_previous[:3, :3])
        columns.append((position, rotation @ _constant(ca, axis)))
        along, across = np.outer(axis, axis), np.cross(np.eye(3), axis)
        rotation = rotation @ (
            _constant(ca, along)
            + ca.cos(q[index]) * _constant(ca, np.eye(3) - along)
            + ca.sin(q[index]) * _constant(ca, across)
        )
    position = position + rotation @ _constant(ca, tip_in_last_joint[:3, 3])
    rotation = rotation @ _constant(ca, tip_in_last_joint[:3, :3])
    jacobian = [ca.vertcat(ca.cross(axis, position - origin), axis) for origin, axis in columns]
    return position, rotation, ca.horzcat(*jacobian)


def _constant(ca, array):
    # A right angle's cosine becomes exactly zero, so that CasADi drops its products.
    return ca.sparsify(ca.DM(np.round(array, 10)))


def _compiled(ca, inputs, output):
    function = ca.Function("row", inputs, [ca.cse(ca.densify(output))])
    with tempfile.TemporaryDirectory() as folder:
        generator = ca.CodeGenerator("row.c")
        generator.add(function)
        Path(folder, "row.c").write_text(generator.dump())
        # Linked without -ffast-math, which would flush denormals for every other contender too.
        for arguments in ([*_FLAGS, "-c", "row.c"], ["-shared", "row.o", "-o", "row.so", "-lm"]):
            command = [*shlex.split(os.environ.get("CC") or "cc"), *arguments]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return ca.external("row", str(Path(folder, "row.so")))


def _mapped(function, inputs, output_shape):
    """CasADi's matrices lie column by column, so a numpy row is one call's argument."""
    buffer, call = function.map(len(inputs[0]), "serial").buffer()
    inputs = [np.ascontiguousarray(x) for x in inputs]
    output = np.empty((len(inputs[0]), *output_shape))
    for index, array in enumerate(inputs):
        buffer.set_arg(index, memoryview(array))
    buffer.set_res(0, memoryview(output))
    # The call holds only addresses, so the default keeps their owners alive.
    return Entry(call, lambda _, owners=(buffer, inputs): output)


def jacobian(robot, device):
    ca = import_peer("casadi")
    q = ca.SX.sym("q", len(robot.rest))
    function = _compiled(ca, [q], _kinematics(ca, robot, q)[2].T)
    return lambda commands: _mapped(function, [as_array(commands.q)], (6, len(robot.rest)))


def step(robot, device):
    ca = import_peer("casadi")
    start, goal = ca.SX.sym("q", len(robot.rest)), ca.SX.sym("goal", 4, 3)
    q = start
    for _ in range(damped.FIXED_ITERATIONS):
        position, rotation, jacobian = _kinematics(ca, robot, q)
        # The axis times the angle's sine, which spares an arctangent.
        turn = sum(ca.cross(rotation[:, i], goal[i, :].T) for i in range(3)) / 2
        error = ca.vertcat(goal[3, :].T - position, turn)
        system = jacobian @ jacobian.T + damped.FIXED_DAMPING * ca.SX.eye(6)
        weights = ca.ldl_solve(error, *ca.ldl(system))
        q = ca.fmin(ca.fmax(q + jacobian.T @ weights, robot.lower), robot.upper)
    function = _compiled(ca, [start, goal], q)

    def prepare(commands):
        inputs = [as_array(commands.q), serial_chain.matrices(commands.goal)[:, :3]]
        return _mapped(function, inputs, robot.rest.shape)

    return prepare
