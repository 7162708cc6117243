"""frax's kinematics under JAX's ``jit`` and ``vmap``, in float32."""

from __future__ import annotations

import os
import warnings
from unittest import mock

import numpy as np
import torch

from benchmarks.contenders import Entry, Missing, damped, import_peer, serial_chain
from benchmarks.reference import as_array


def _load(robot, device):
    threads = torch.get_num_threads()
    # XLA reads these once, as it starts. By default it takes every core and most of a GPU.
    settings = {
        "XLA_FLAGS": f"--xla_cpu_multi_thread_eigen={str(threads > 1).lower()}",
        "NPROC": str(threads),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    with mock.patch.dict(os.environ, settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\[frax\]")  # It asks for float64, which is slower.
        jax = import_peer("jax")
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        frax = import_peer("frax")
    try:
        place = jax.devices(device.type)[device.index or 0]
    except RuntimeError:
        raise Missing("Its JAX has no CUDA support.") from None
    return jax, place, frax.Manipulator(str(robot.urdf), ee_offset=serial_chain.read(robot)[1])


def _entry(jax, place, function, *inputs):
    inputs = [jax.device_put(x.astype(np.float32), place) for x in inputs]
    return Entry(lambda: function(*inputs).block_until_ready(), np.asarray)


def jacobian(robot, device):
    jax, place, arm = _load(robot, device)
    function = jax.jit(jax.vmap(arm.ee_jacobian))
    return lambda commands: _entry(jax, place, function, as_array(commands.q))


def _damped_step(jnp, jacobian, error):
    """``Jᵀ (J Jᵀ + λ I)⁻¹ e`` by Gauss-Jordan elimination. JAX's solvers call LAPACK for each row,
    which takes longer."""
    identity = jnp.eye(6)
    system = (jacobian[:, None] * jacobian).sum(axis=2) + damped.FIXED_DAMPING * identity
    system = jnp.concatenate([system, error[:, None]], axis=1)
    for pivot in range(6):
        row = system[pivot] / system[pivot, pivot]
        system = system - (system[:, pivot] - identity[pivot])[:, None] * row
    return (jacobian * system[:, 6:]).sum(axis=0)


def step(robot, device):
    jax, place, arm = _load(robot, device)
    jnp, rotations = jax.numpy, import_peer("frax.utils.rotation_utils")

    def solve(q, goal):
        for _ in range(damped.FIXED_ITERATIONS):
            jacobian, tip = arm.velocity_control_matrices(q)
            turn = -rotations.orientation_error_3D(tip[:3, :3], goal[:3, :3])
            error = jnp.concatenate([goal[:3, 3] - tip[:3, 3], turn])
            q = jnp.clip(q + _damped_step(jnp, jacobian, error), robot.lower, robot.upper)
        return q

    function = jax.jit(jax.vmap(solve))

    def prepare(commands):
        goals = serial_chain.matrices(commands.goal)
        return _entry(jax, place, function, as_array(commands.q), goals)

    return prepare
