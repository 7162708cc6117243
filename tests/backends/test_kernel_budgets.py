"""What the Panda's CUDA kernels take of a GPU, as the real NVRTC reports it.

docs/compatibility.md has the table. The budgets leave room for NVRTC's versions to differ.
"""

import re
from typing import NamedTuple

import pytest
import torch

import ee_control.maniskill as plugin
from ee_control import Box, Controller, Dynamics, ImpedanceController, PerEnv, Plane, Sphere
from ee_control.backends.fused.source import Reversed, kernel_source
from tests.backends.test_cuda_without_gpu import PROGRAMS, nvrtc  # noqa: F401
from tests.maniskill.conftest import Maker

_DRIVERS_CONSTANTS = 352  # On sm_80, the bytes of cmem[0] that come before the parameters.


class Bytes(NamedTuple):
    stack: int
    spills: int
    """The larger of the stores and the loads."""
    parameters: int = 1024


IN_REGISTERS, OF_TORQUES = Bytes(0, 0), Bytes(256, 384)
OF_COLLISIONS, OF_EXACT_GRADIENT = Bytes(512, 2048), Bytes(2048, 4096)


def in_maniskill(mode, **settings):
    def programs(panda):
        plugin.configure("torch", **settings)
        with pytest.MonkeyPatch.context() as patch:
            make = Maker("one", patch)
            controller = make(mode).agent.controller
            controller.set_action(torch.zeros(1, 7))
            make.close()
        arm = controller.controllers["arm"]
        return [*arm._adapter.controller.programs, *controller._ee_control_robot._compiled]

    return programs


def dynamics(panda):
    own = Dynamics(panda, "torch", payload=PerEnv(torch.ones(2)))
    gradient = Reversed(Dynamics(panda, "torch")._gravity_torques.program)
    return own._mass_matrix.program, own._inverse_dynamics.program, gradient


def avoiding(panda):
    obstacles = [Plane(), Box((0.5, 0, 0), (0.1, 0.1, 0.1)), Sphere((0, 0.5, 0), 0.1)]
    return [Controller(panda, "torch", obstacles=obstacles, self_collision=True)._solve.program]


def backward(*names, stage=lambda program: program):
    return lambda panda: [Reversed(stage(PROGRAMS[name](panda))) for name in names]


KERNELS = {
    **{name: (lambda x, make=make: [make(x)], IN_REGISTERS) for name, make in PROGRAMS.items()},
    "gradients of poses": (backward("pose", "jacobian"), IN_REGISTERS),
    "implicit gradient": (backward("step", "solve", stage=lambda x: x.linear_part), IN_REGISTERS),
    "exact gradient": (backward("step", "per environment"), OF_EXACT_GRADIENT),
    "delta mode": (in_maniskill("pd_ee_delta_pose"), IN_REGISTERS),
    "target mode": (in_maniskill("pd_ee_target_delta_pose"), IN_REGISTERS),
    "dynamics": (dynamics, IN_REGISTERS),
    "torques": (lambda x: [ImpedanceController(x, "torch")._torques.program], OF_TORQUES),
    "osc mode": (in_maniskill("osc_ee_delta_pose"), OF_TORQUES),
    "impedance mode": (in_maniskill("impedance_ee_delta_pose"), OF_TORQUES),
    "three obstacles": (avoiding, OF_COLLISIONS),
    "PickCube's obstacles": (
        in_maniskill("pd_ee_delta_pose", obstacles="static", self_collision=True),
        OF_COLLISIONS,
    ),
}


def taken_by(source, compiler):
    _, log = compiler.compile(source, "sm_80", ["--ptxas-options=--verbose"])
    stack, stores, loads, constants = (
        int(re.search(rf"(\d+) bytes {what}", log)[1])
        for what in ("stack frame", "spill stores", "spill loads", r"cmem\[0\]")
    )
    return Bytes(stack, max(stores, loads), constants - _DRIVERS_CONSTANTS)


@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_keeps_to_its_budget(nvrtc, panda, name):  # noqa: F811
    programs, budget = KERNELS[name]
    for program in programs(panda):
        taken = taken_by(kernel_source(program, torch.float32, "cuda"), nvrtc)
        print(f"\n{name}, NVRTC {nvrtc.version}: {taken}")
        assert all(x <= most for x, most in zip(taken, budget)), (taken, budget)


def test_a_planted_array_and_parameter_are_measured(nvrtc):  # noqa: F811
    source = """
    struct call { float *out; int index[100]; };
    extern "C" __global__ void kernel(call c) {
        float local[500];
        for (int i = 0; i < 500; i++) local[i] = c.out[i];
        local[c.index[0]] = 0;
        c.out[0] = local[c.index[1]];
    }
    """
    taken = taken_by(source, nvrtc)
    assert (taken.stack, taken.parameters) == (2000, 408)
