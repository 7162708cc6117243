"""Gradients against finite differences, and at the points where they tend to break."""

import math

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from ee_control import Chain, Controller, FallbackWarning, Kinematics
from ee_control.backends.fused import adjoint, source
from tests.support import robots
from tests.support.gpu import Operations, always_on_cuda
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

CALLS = ["pose", "jacobian", "step", "reach"]


def call_and_inputs(name, chain, backend, device="cpu", rows=2, dtype=torch.float64, **settings):
    q = robots.near_rest(rows, 0.1).to(device, dtype)
    if name in ("pose", "jacobian"):
        return getattr(Kinematics(chain, backend, device, dtype), name), (q.requires_grad_(),)
    command = robots.full_size_deltas(rows).to(q)
    if name != "step":
        command = Kinematics(chain, "torch", device, dtype).pose(q + 0.1)
    call = getattr(Controller(chain, backend, device, dtype, **settings), name)
    return call, (q.requires_grad_(), command.requires_grad_())


def gradients(call, *inputs):
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    output = call(*inputs)
    weights = torch.linspace(1, 2, output.shape[-1]).to(output)
    return torch.cat(torch.autograd.grad(output, inputs, weights.expand_as(output)), dim=-1)


@pytest.mark.parametrize("name", CALLS)
def test_first_derivatives(panda, backend, device, name):
    call, inputs = call_and_inputs(name, panda, backend, device)
    assert gradcheck(call, inputs, check_batched_grad=True)


@pytest.mark.parametrize("name", CALLS)
def test_forward_mode_and_second_derivatives(panda, backend, name):
    call, inputs = call_and_inputs(name, panda, backend)
    assert gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("name", ["step", "reach"])
def test_the_single_step_preset(panda, backend, name):
    assert gradcheck(*call_and_inputs(name, panda, backend, preset="maniskill_gpu"))


@pytest.mark.parametrize("settings", [{"max_iterations": 1}, {"max_joint_step": 0.05}], ids=str)
def test_a_solve_that_is_cut_short_has_the_gradient_of_what_it_returns(panda, backend, settings):
    call, inputs = call_and_inputs("solve", panda, backend, **settings)
    assert not call(*inputs).converged.any()

    def targets_and_errors(*inputs):
        solution = call(*inputs)
        return solution.q, solution.position_error, solution.rotation_error

    assert gradcheck(targets_and_errors, inputs)


def test_mimic_and_prismatic_joints(tmp_path, backend):
    path = tmp_path / "tree.urdf"
    path.write_text(robots.random_tree_urdf(1, links=11))
    chain = Chain.from_urdf(path, tip="l10", base="l9")
    q = 0.5 * robots.anywhere(chain, 2, torch.float64).requires_grad_()
    assert gradcheck(Kinematics(chain, backend, dtype=torch.float64).jacobian, q)


@slow
@always_on_cuda
def test_the_backends_agree_through_rejections_and_pins(panda, device):
    q = robots.anywhere(panda, 300, torch.float64).to(device)
    delta = 2 * robots.full_size_deltas(300).to(q)
    fused, eager = (Controller(panda, name, device, q.dtype) for name in ("fused", "torch"))
    ours = gradients(fused.step, q, delta)
    close = torch.isclose(ours, gradients(eager.step, q, delta), rtol=1e-5, atol=1e-6).all(1)
    assert close.float().mean() > 0.98
    apart = [gradients(fused.step, *part) for part in zip(q.split(7), delta.split(7))]
    assert torch.equal(torch.cat(apart), ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_zero_action_has_the_gradient_of_a_small_one(panda, backend, dtype):
    step, q = Controller(panda, backend, dtype=dtype).step, robots.near_rest(1)[0].to(dtype)
    by_q, by_delta = torch.autograd.functional.jacobian(step, (q, torch.zeros(6, dtype=dtype)))
    inverse = torch.linalg.pinv(Kinematics(panda, "torch", dtype=dtype).jacobian(q))
    assert torch.allclose(by_delta, inverse, atol=2e-3)
    assert torch.allclose(by_q, torch.eye(7, dtype=dtype), atol=1e-4)


@pytest.mark.parametrize("preset", ["accurate", "maniskill_gpu"])
def test_finite_at_the_hard_points(panda, backend, device, preset):
    controller = Controller(panda, backend, device, preset=preset)
    kinematics = Kinematics(panda, backend, device)
    starts = torch.stack([robots.PANDA_REST, torch.zeros(7), *robots.limits(panda)])
    turns = [0, 1e-20, math.pi - 1e-4, math.pi, -math.pi, 2 * math.pi]
    deltas = torch.tensor([[x, 0, 0, 0, 0, turn] for x in (0, 0.05, 5) for turn in turns])
    q, delta = starts.repeat_interleave(len(deltas), 0).to(device), deltas.repeat(4, 1).to(device)
    pose = kinematics.pose(q)
    half_turned = torch.cat(
        [pose[..., :3], pose[..., [6, 5, 4, 3]] * pose.new_tensor([-1, -1, 1, 1])], -1
    )
    for found in (
        gradients(controller.step, q, delta),
        gradients(controller.reach, q, pose),
        gradients(controller.reach, q, half_turned),
        gradients(kinematics.pose, q),
    ):
        assert found.isfinite().all()


def test_a_joint_beyond_its_limit_has_no_gradient(panda, backend):
    q = robots.near_rest(1)
    q[0, 5] = panda.upper[5] + 0.01
    found = gradients(Controller(panda, backend).step, q, robots.full_size_deltas(1))[0]
    assert (found == 0).tolist() == [index == 5 for index in range(13)]


@always_on_cuda
@pytest.mark.parametrize("name", ["step", "reach"])
def test_a_nan_row_reaches_no_gradient(panda, backend, device, name):
    call, inputs = call_and_inputs(name, panda, backend, device, rows=9, dtype=torch.float32)
    expected = gradients(call, *inputs)
    q, command = (x.detach() for x in inputs)
    command[0, 1], command[1, 4], q[2, 3] = math.nan, math.inf, math.nan
    found = gradients(call, q, command)
    assert found.isfinite().all()
    assert not found[:3, 7:].any()
    assert torch.allclose(found[3:], expected[3:], atol=1e-3)


def test_finished_rows_stay_finite_beside_one_that_never_finishes(panda, backend):
    step = Controller(panda, backend, max_iterations=80, tolerance=1e-30).step
    delta = robots.full_size_deltas(8) * torch.tensor([0, 1, 1, 1, 9, 9, 30, 30])[:, None]
    assert gradients(step, robots.near_rest(8), delta).isfinite().all()


@pytest.mark.parametrize("name", CALLS)
def test_torch_func(panda, backend, name):
    call, inputs = call_and_inputs(name, panda, backend, rows=3)
    inputs = tuple(x.detach() for x in inputs)
    assert torch.allclose(torch.func.vmap(call)(*inputs), call(*inputs), atol=1e-9)
    expected = torch.autograd.functional.jacobian(call, tuple(x[1] for x in inputs))[-1]
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        found = torch.func.vmap(jacobian(call, argnums=len(inputs) - 1))(*inputs)
        assert torch.allclose(found[1], expected, atol=1e-7)
    # Nothing of the transforms stays behind in the controller.
    assert torch.allclose(torch.from_numpy(call(*inputs).numpy()), torch.func.vmap(call)(*inputs))


def saved_numbers(call, *inputs):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda _: 0):
        call(*inputs)
    return sum(sizes)


@pytest.mark.parametrize("max_iterations", [1, 50])
def test_the_fused_step_saves_only_its_inputs(panda, max_iterations):
    call, inputs = call_and_inputs("step", panda, "fused", rows=5, max_iterations=max_iterations)
    assert saved_numbers(call, *inputs) == 5 * (7 + 6)


@always_on_cuda
def test_the_fused_backward_is_one_launch(panda, device, launches):
    call, inputs = call_and_inputs("step", panda, "fused", device, dtype=torch.float32)
    gradients(call, *inputs)
    targets = call(*inputs)
    launches.clear()
    with Operations() as operations:
        torch.autograd.grad(targets, inputs, targets)
    assert len(launches) == 1
    assert set(operations.names) <= {"new_empty", "view", "detach", "is_same_size"}


def test_a_wrong_fused_backward_is_not_used(panda, monkeypatch):
    monkeypatch.setattr(source, "row_function", source.row_function.__wrapped__)
    monkeypatch.setattr(adjoint, "_shares", lambda y, gradient: [gradient] * len(y.args))
    call, inputs = call_and_inputs("pose", panda, "fused")
    with pytest.warns(FallbackWarning, match="Gradients use the slower 'torch' backend"):
        assert gradcheck(call, inputs)
