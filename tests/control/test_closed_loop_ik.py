"""The ``maniskill_cpu`` preset against SAPIEN's compiled solver, which stock calls."""

import numpy as np
import pytest
import sapien
import torch
from sapien.pysapien_pinocchio import PinocchioModel
from torch.autograd import gradcheck

from benchmarks.reference import Reference, join_pose
from ee_control import Chain, Controller, EEControlError
from ee_control.backends import eager
from ee_control.backends.probe import probe_inputs
from ee_control.control.actions import TO_POSE
from tests.support import programs, robots
from tests.support.selection import sampled, slow

pytestmark = sampled

ARMS = {
    "panda": (robots.PANDA_URDF, "panda_hand_tcp"),
    "four joints": (robots.PANDA_URDF, "panda_link4"),
}


def sapiens_answers(chain, q, goals):
    """The joints, and whether it found them."""
    model = PinocchioModel(robots.PANDA_URDF.read_text(), [0, 0, -9.81])
    model.set_joint_order(
        [*robots.panda().joint_names, "panda_finger_joint1", "panda_finger_joint2"]
    )
    model.set_link_order([chain.tip])
    joints, answers = q.shape[1], []
    for start, goal in zip(np.pad(q.numpy(), ((0, 0), (0, 9 - joints))), goals.numpy()):
        pose, mask = sapien.Pose(goal[:3], goal[3:]), (np.arange(9) < joints).astype(int)
        answers.append(model.compute_inverse_kinematics(0, pose, start, mask, max_iterations=100))
    found = torch.tensor([answer[1] for answer in answers])
    return torch.tensor(np.array([answer[0][:joints] for answer in answers])).float(), found


@pytest.mark.parametrize("name", ARMS)
def test_it_ends_where_sapien_does_and_fails_where_sapien_does(backend, device, name):
    chain = Chain.from_urdf(*ARMS[name])
    q, reference = robots.anywhere(chain, 400), Reference(ARMS[name][0], chain)
    goals = join_pose(reference.goal(q, robots.full_size_deltas(400)))
    goals[::2] = join_pose(reference.pose(q + 0.1 * torch.randn_like(q)))[::2]
    expected, found = sapiens_answers(chain, q, goals)
    controller = Controller(chain, backend, device, preset="maniskill_cpu")
    solution = controller.solve(q.to(device), goals.to(device))
    ours, converged = solution.q.cpu(), solution.converged.cpu()
    assert 20 < found.sum() < 380
    # Close to a singular pose both are chaotic.
    assert (converged != found).sum() <= 4
    gaps = (ours - expected)[found & converged].abs().amax(dim=1)
    assert gaps.quantile(0.8) < 1e-5
    assert torch.equal(ours[~converged], q[~converged])


def test_a_command_within_the_tolerance_is_dropped_as_stock_drops_it(panda, backend):
    q, delta = robots.near_rest(4), torch.tensor([5e-5, 0, 0, 0, 0, 0])
    assert torch.equal(Controller(panda, backend, preset="maniskill_cpu").step(q, delta), q)
    finer = Controller(panda, backend, preset="maniskill_cpu", tolerance=1e-5)
    assert (finer.step(q, delta) - q).abs().max() > 5e-5


@slow
def test_gradients_match_finite_differences(panda, backend):
    controller = Controller(panda, backend, dtype=torch.float64, preset="maniskill_cpu")
    inputs = [
        x.double().requires_grad_() for x in (robots.near_rest(1), robots.full_size_deltas(1))
    ]
    assert gradcheck(controller.step, inputs, fast_mode=True)


def test_the_probe_sees_the_solver_move(panda):
    program = programs.step(panda, TO_POSE, {"preset": "maniskill_cpu"})
    uniforms, (q, pose) = probe_inputs(program, torch.device("cpu"), torch.float32)
    targets = eager.compile_program(program, q.device, q.dtype)(uniforms)(q, pose)["q_target"]
    assert (targets - q).abs().amax(dim=1).min() > 0.02


def test_settings_that_stock_lacks_are_refused(panda):
    with pytest.raises(
        EEControlError, match=r"'limit_margin' needs preset='accurate'.*maniskill_cpu"
    ):
        Controller(panda, preset="maniskill_cpu", limit_margin=0.1)
