import copy
import math
import pickle

import numpy as np
import pytest
import torch

from benchmarks.reference import Reference, as_array, join_pose
from ee_control import Controller, EEControlError, Kinematics
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import pairwise, sampled, slow

pytestmark = sampled

PRESETS = ["accurate", "maniskill_gpu"]
BAD_NUMBERS = [math.nan, math.inf, -math.inf]


def commands(rows, device="cpu"):
    return robots.near_rest(rows).to(device), robots.full_size_deltas(rows).to(device)


@pytest.mark.parametrize("preset", PRESETS)
def test_diagnostics_describe_the_returned_targets(panda, backend, device, preset):
    reference = Reference(robots.PANDA_URDF, panda)
    q = robots.anywhere(panda, 500).to(device)
    goal = reference.goal(q, robots.full_size_deltas(500) * torch.rand(500, 1) ** 6)
    controller = Controller(panda, backend, device, preset=preset)
    solution = controller.solve(q, join_pose(goal).to(device))
    assert torch.equal(solution.q, controller.reach(q, join_pose(goal).to(device)))

    position_error, rotation_error = reference.errors(solution.q, goal)
    assert np.abs(as_array(solution.position_error) - position_error).max() < 2e-6
    assert np.abs(as_array(solution.rotation_error) - rotation_error).max() < 2e-6
    distance, converged = position_error + 0.3 * rotation_error, solution.converged.cpu().numpy()
    assert distance[converged].max() < 1.1e-5
    assert distance[~converged].min() > 0.9e-5
    lower, upper = (x.to(device) for x in robots.limits(panda))
    assert torch.equal(solution.at_limit, ((solution.q <= lower) | (solution.q >= upper)).any(1))
    assert solution.at_limit.any()
    assert not solution.invalid.any()


def test_a_quaternion_of_either_sign_and_any_length_is_the_same_pose(panda, backend):
    q, controller = robots.near_rest(20), Controller(panda, backend)
    pose = Kinematics(panda, backend).pose(q + 0.1)
    scaled = torch.cat([pose[:, :3], -3 * pose[:, 3:]], dim=1)
    assert torch.allclose(controller.reach(q, scaled), controller.reach(q, pose), atol=1e-4)


@pairwise
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("bad", BAD_NUMBERS)
def test_a_bad_action_holds_its_row_alone(panda, backend, device, preset, bad):
    controller = Controller(panda, backend, device, preset=preset)
    q, delta = commands(20, device)
    expected = controller.step(q, delta)
    for row in range(6):
        delta[row, row], expected[row] = bad, q[row]
    assert torch.equal(controller.step(q, delta), expected)


@pairwise
@always_on_cuda
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("bad", BAD_NUMBERS)
def test_bad_rows_are_flagged(panda, backend, device, preset, bad):
    controller = Controller(panda, backend, device, preset=preset)
    q = robots.near_rest(6).to(device)
    pose = Kinematics(panda, backend, device).pose(q + 0.05)
    expected = controller.reach(q, pose)
    pose[0, 1], pose[1, 5], pose[2, 3:], q[3, 2] = bad, bad, 0, bad
    expected[:4] = q[:4]
    expected[3, 2] = math.nan
    solution = controller.solve(q, pose)
    assert solution.invalid.tolist() == [True] * 4 + [False] * 2
    assert not solution.converged[:4].any()
    assert torch.equal(solution.position_error.isnan(), solution.invalid)
    torch.testing.assert_close(solution.q, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("preset", PRESETS)
def test_huge_actions_give_finite_targets(panda, backend, preset):
    q, delta = commands(39)
    delta = delta.sign() * torch.logspace(0, 38, 39)[:, None]
    assert Controller(panda, backend, preset=preset).step(q, delta).isfinite().all()


@pytest.mark.parametrize("batch", [(), (0,), (1,), (2, 3), (2, 0, 3)])
def test_any_batch_shape(panda, backend, device, batch):
    controller = Controller(panda, backend, device)
    q, delta = commands(math.prod(batch), device)
    shaped = q.reshape(*batch, 7)
    targets = controller.step(shaped, delta.reshape(*batch, 6))
    assert torch.equal(targets, controller.step(q, delta).reshape(*batch, 7))
    solution = controller.solve(shaped, Kinematics(panda, backend, device).pose(targets))
    assert solution.q.shape == (*batch, 7)
    assert {x.shape for name, x in vars(solution).items() if name != "q"} == {batch}


def test_strided_and_broadcast_inputs_are_read_and_left_unchanged(panda, backend, device):
    controller = Controller(panda, backend, device)
    q, delta = commands(37, device)
    expected = controller.step(q, delta)
    wide = torch.full((75, 20), math.nan, device=device)
    wide[1::2, 3:17:2] = q
    before = delta.clone()
    assert torch.equal(controller.step(wide[1::2, 3:17:2], delta.T.contiguous().T), expected)
    assert torch.equal(controller.step(q, delta[0]), controller.step(q, delta[:1].repeat(37, 1)))
    lazily_negated = torch.complex(delta, -delta).conj().imag
    assert torch.allclose(controller.step(q, lazily_negated), expected, atol=1e-4)
    assert torch.equal(delta, before)
    assert torch.equal(wide[1::2, 3:17:2], q)


def test_a_row_does_not_depend_on_its_batch(panda, backend, device):
    controller = Controller(panda, backend, device)
    q, delta = commands(600, device)
    q[::3], delta[::3] = robots.anywhere(panda, 200).to(device), 3 * delta[::3]
    together = controller.step(q, delta)
    if backend == "fused":
        for size in (1, 7, 33):
            apart = [controller.step(*part) for part in zip(q.split(size), delta.split(size))]
            assert torch.equal(torch.cat(apart), together)
    else:
        assert torch.allclose(controller.step(q[1::3], delta[1::3]), together[1::3], atol=1e-4)


@always_on_cuda
@pytest.mark.parametrize("preset", PRESETS)
def test_backends_agree(panda, device, preset):
    q, delta = commands(1000, device)
    fused, eager = (Controller(panda, name, device, preset=preset) for name in ("fused", "torch"))
    assert torch.allclose(fused.step(q, delta), eager.step(q, delta), rtol=0, atol=2e-4)


@slow
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore")
def test_a_traced_step_computes_its_answers(panda, backend):
    controller, (q, delta) = Controller(panda, backend), commands(4)
    traced = torch.jit.trace(lambda q, delta: controller.step(q, delta), (q, 0 * delta))
    assert torch.allclose(traced(q, delta), controller.step(q, delta), atol=2e-4)


def test_survives_pickling_and_copying_with_its_settings(panda, backend):
    controller = Controller(panda, backend, max_joint_step=0.01)
    q, delta = commands(5)
    for clone in (pickle.loads(pickle.dumps(controller)), copy.deepcopy(controller)):
        assert torch.equal(clone.step(q, delta), controller.step(q, delta))


@pytest.mark.parametrize(
    ("q", "delta", "words"),
    [
        (
            torch.zeros(4, 9),
            torch.zeros(4, 6),
            r"q has shape \(4, 9\).*\(\.\.\., 7\).*panda_joint7",
        ),
        (torch.zeros(4, 7), torch.zeros(4, 7), r"delta has shape \(4, 7\).*\(\.\.\., 6\)"),
        (
            torch.zeros(4, 7),
            torch.zeros(5, 6),
            r"q has shape \(4, 7\) and delta has shape \(5, 6\)",
        ),
        (torch.zeros(()), torch.zeros(6), r"q has shape \(\)"),
        (torch.zeros(7).double(), torch.zeros(6), "q has dtype torch.float64.*torch.float32"),
        (torch.zeros(7), torch.zeros(6, device="meta"), "delta is on device meta.*cpu"),
        (np.zeros(7), torch.zeros(6), "q must be a torch.Tensor, not ndarray"),
    ],
)
def test_wrong_tensors_are_named(panda, backend, q, delta, words):
    with pytest.raises(EEControlError, match=words):
        Controller(panda, backend).step(q, delta)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"backend": "fuzed"}, "backend 'fuzed'.*'auto', 'fused', .*'torch'"),
        ({"preset": "fast"}, "preset 'fast'.*'accurate', 'maniskill_gpu'"),
        ({"max_iteration": 3}, "setting 'max_iteration'. Did you mean 'max_iterations'"),
        ({"max_iterations": 2.5}, "max_iterations must be a whole number"),
        ({"max_iterations": 0}, "max_iterations must be a whole number"),
        ({"max_joint_step": -1}, "max_joint_step must be a positive number"),
        ({"tolerance": math.nan}, "tolerance must be a positive number"),
        ({"rotation_weight": "1"}, "rotation_weight must be a positive number"),
        ({"preset": "maniskill_gpu", "max_joint_step": 1}, "needs preset='accurate'"),
        ({"dtype": torch.int32}, "dtype torch.int32.*torch.float32"),
        ({"device": "gpu"}, "device 'gpu'.*available here: cpu"),
        ({"device": "cuda:99"}, "device 'cuda:99'.*available here: cpu"),
        ({"chain": "panda.urdf"}, "must be a Chain, not str"),
    ],
)
def test_wrong_arguments_are_named(panda, arguments, words):
    with pytest.raises(EEControlError, match=words):
        Controller(**{"chain": panda, **arguments})
