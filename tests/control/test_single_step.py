"""The ``maniskill_gpu`` preset against its formula. tests/maniskill compares it with stock."""

import numpy as np
import pytest
import torch

from benchmarks.reference import Reference, as_array, join_pose
from ee_control import Chain, Controller
from tests.support import robots
from tests.support.selection import sampled

pytestmark = sampled


def damped_step(jacobian, twist):
    transposed = jacobian.transpose(0, 2, 1)
    gram = transposed @ jacobian + 1e-4 * np.eye(jacobian.shape[2])
    return np.linalg.solve(gram, transposed @ twist[..., None])[..., 0]


@pytest.mark.parametrize("base", ["panda_link0", "panda_link2"], ids=["7 joints", "5 joints"])
def test_one_unbounded_step_on_the_euler_twist(backend, device, base):
    chain = Chain.from_urdf(robots.PANDA_URDF, "panda_hand_tcp", base)
    reference = Reference(robots.PANDA_URDF, chain)
    controller = Controller(chain, backend, device, torch.float64, preset="maniskill_gpu")
    q = 1.1 * robots.anywhere(chain, 200, torch.float64).to(device)
    delta = 5 * robots.full_size_deltas(200).double().to(device)
    expected = as_array(q) + damped_step(reference.jacobian(q), as_array(delta))
    assert np.abs(as_array(controller.step(q, delta)) - expected).max() < 1e-8

    goal = reference.goal(q, delta)
    euler = (goal[1] * reference.pose(q)[1].inv()).as_euler("XYZ")
    twist = np.hstack([as_array(delta[:, :3]), euler])
    expected = as_array(q) + damped_step(reference.jacobian(q), twist)
    targets = controller.reach(q, join_pose(goal, torch.float64).to(device))
    assert np.abs(as_array(targets) - expected).max() < 1e-8
