"""The Jacobian alone: ``(rows, 6, N)``, in base axes."""

from functools import partial

import numpy as np

from benchmarks.checks import CHECKED
from benchmarks.contenders import (
    Contender,
    casadi,
    fast_kinematics,
    floor,
    frax,
    ours,
    pinocchio,
    pytorch_kinematics,
    stock,
)
from benchmarks.levels import EVERY_SIZE, Level, Suite, Verdict
from benchmarks.reference import as_array


def contenders(device):
    compiled = partial(pytorch_kinematics.jacobian, compiled=True)
    return [
        *(Contender(name, "ours", partial(ours.jacobian, b)) for b, name in ours.FAMILIES.items()),
        Contender("stock", "stock", stock.jacobian),
        Contender("pytorch-kinematics", "peer", pytorch_kinematics.jacobian),
        Contender("pytorch-kinematics-compiled", "peer", compiled),
        Contender("fast-kinematics", "peer", fast_kinematics.jacobian),
        Contender("pinocchio", "peer", pinocchio.jacobian),
        Contender("casadi", "peer", casadi.jacobian),
        Contender("frax", "peer", frax.jacobian),
        *floor.contenders(lambda joints: 7 * joints),
    ]


def judge(contender, robot, commands, jacobian):
    expected = robot.reference.jacobian(commands.q[CHECKED])
    gap = float(np.abs(as_array(jacobian[CHECKED]) - expected).max())
    return Verdict(gap, "" if gap <= 1e-5 else f"An entry is {gap:.2g} from Pinocchio's.")


_QUICK = ("fused", "torch", "stock", "pytorch-kinematics", "fast-kinematics", "pinocchio")

LEVEL = Level(
    position=20,
    title="Jacobian",
    error="Largest error",
    contenders=contenders,
    judge=judge,
    full=(Suite(("panda",), EVERY_SIZE), Suite(("fetch", "so100", "g1"), (4096,), _QUICK)),
)
