"""The ways in which training loops differentiate, and the failures that they keep meeting."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from ee_control import Controller, EEControlError, Kinematics
from ee_control.backends import torch_arrays
from tests.support import heap, robots
from tests.support.gpu import always_on_cuda, needs_gpu, needs_real_gpu
from tests.support.selection import pairwise, sampled, slow
from tests.test_gradients import CALLS, call_and_inputs, gradients

pytestmark = sampled


def single(name, chain, backend, device="cpu", rows=3):
    call, inputs = call_and_inputs(name, chain, backend, device, rows, torch.float32)
    return call, [x.detach() for x in inputs]


@pairwise
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("first", [torch.inference_mode, torch.enable_grad])
def test_any_mode_can_follow_any_other(panda, backend, name, first):
    call, inputs = single(name, panda, backend)
    expected, expected_gradients = call(*inputs), gradients(call, *inputs)
    torch_arrays.arrays_on.cache_clear()
    with first():
        call, _ = single(name, panda, backend)
        call(*inputs)
    assert torch.equal(gradients(call, *inputs), expected_gradients)
    with torch.inference_mode():
        assert torch.equal(call(*inputs), expected)
        with torch.inference_mode(False), torch.enable_grad():
            assert torch.equal(gradients(call, *inputs), expected_gradients)
    assert not call(*inputs).is_inference()


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", ["step", "reach"])
def test_inputs_made_in_inference_mode(panda, backend, name, rows):
    call, inputs = single(name, panda, backend, rows=rows)
    expected = gradients(call, *inputs).split([7, inputs[1].shape[1]], dim=1)
    for index in range(2):
        with torch.inference_mode():
            given = [x.clone() for x in inputs]
        given[index] = inputs[index].clone().requires_grad_()
        (found,) = torch.autograd.grad(
            call(*given) @ torch.linspace(1, 2, 7), given[index], torch.ones(rows)
        )
        assert torch.allclose(found, expected[index], atol=1e-5)


@pairwise
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("name", CALLS)
def test_inputs_and_outputs_are_the_callers_to_overwrite(panda, backend, name, rows):
    call, inputs = single(name, panda, backend, rows=rows)
    leaves = [x.clone().requires_grad_() for x in inputs]
    expected = torch.autograd.grad(call(*leaves).sum(), leaves)

    given = [x.clone() for x in leaves]
    output = call(*given)
    kept = output.clone()
    call(*(x + 0.01 for x in given))
    assert torch.equal(output, kept)
    assert all(map(torch.equal, given, inputs))
    for x in (*given, output):
        x += 1
    assert all(map(torch.equal, torch.autograd.grad(output.sum(), leaves), expected))


def test_several_losses_go_backward_one_after_another(panda, backend):
    step, (q, delta) = single("step", panda, backend)
    delta.requires_grad_()
    pose = Kinematics(panda, backend).pose(step(step(q, delta), delta))
    losses = pose[:, :3].square().sum(), pose[:, 3].sum(), pose[:, 2].sum()
    for loss in losses:
        loss.backward(retain_graph=True)
    assert torch.allclose(delta.grad, torch.autograd.grad(sum(losses), delta)[0], atol=1e-4)


def test_checkpointing(panda, backend):
    step, inputs = single("step", panda, backend)
    found = gradients(lambda *given: checkpoint(step, *given, use_reentrant=False), *inputs)
    assert torch.equal(found, gradients(step, *inputs))


def bytes_gained(step, windows):
    """By truncated backpropagation through windows of ten steps, after the first tenth of them."""
    gain, q = torch.ones(6, requires_grad=True), robots.near_rest(16)
    delta, used = 0.1 * robots.full_size_deltas(16), []
    for window in range(windows):
        for index in range(10):
            q = step(q, (-1) ** index * gain * delta)
        q.sum().backward()
        q = q.detach()
        if window + 1 in (windows // 10, windows):
            used.append(heap.held_bytes())
    assert gain.grad.isfinite().all()
    return used[1] - used[0]


FLAT_BYTES = 500_000


@slow
def test_truncated_backpropagation_keeps_memory_flat(panda, backend):
    # The single step keeps the reference quick.
    preset = "accurate" if backend == "fused" else "maniskill_gpu"
    assert bytes_gained(Controller(panda, backend, preset=preset).step, 1000) < FLAT_BYTES


@pytest.mark.parametrize("leak", [lambda q: q.detach(), lambda q: float(q.detach()[0, 0])])
def test_a_leak_of_one_tensor_or_one_number_a_step_would_show(panda, leak):
    controller, leaked = Controller(panda, "fused"), []

    def step(q, delta):
        leaked.append(leak(q))
        return controller.step(q, delta)

    assert bytes_gained(step, 200) > FLAT_BYTES


@pytest.mark.parametrize("name", CALLS)
def test_autocast_does_not_lower_the_precision(panda, backend, device, name):
    call, inputs = single(name, panda, backend, device)
    expected = call(*inputs), gradients(call, *inputs)
    with torch.autocast(device, torch.bfloat16):
        found = call(*inputs), gradients(call, *inputs)
    assert all(map(torch.equal, found, expected))


@needs_gpu
@always_on_cuda
@pytest.mark.parametrize("backend", ["fused", "torch", "pytorch_kinematics"])
@pytest.mark.parametrize("name", ["jacobian", "step"])
def test_tf32_does_not_lower_the_precision(panda, backend, name, request):
    call, inputs = single(name, panda, backend, "cuda", rows=64)
    matrix = torch.rand(64, 64, device="cuda")
    exact = call(*inputs), gradients(call, *inputs), matrix @ matrix
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    if torch.equal(matrix @ matrix, exact[2]):
        pytest.skip("this GPU has no TF32")
    assert torch.equal(call(*inputs), exact[0])
    assert torch.allclose(gradients(call, *inputs), exact[1], rtol=0, atol=1e-5)


@pairwise
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", CALLS)
def test_half_precision_inputs_are_computed_in_full(panda, backend, name, half):
    call, (*others, last) = single(name, panda, backend)
    last = last.to(half).requires_grad_()
    output = call(*others, last)
    assert torch.equal(output, call(*others, last.float()))
    assert torch.autograd.grad(output.sum(), last)[0].dtype == half


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
@needs_real_gpu("torch.compile")
def test_torch_compile_takes_a_rollout_as_one_graph(panda, backend, device, compiler):
    controller, kinematics = Controller(panda, backend, device), Kinematics(panda, backend, device)

    def rollout(q, delta):
        q = controller.step(q, 0.5 * delta)
        q = controller.reach(q, kinematics.pose(q + 0.05))
        return q + kinematics.jacobian(q)[..., 0, :]

    pytest.importorskip("torch._dynamo").reset()
    compiled = torch.compile(rollout, fullgraph=True, backend=compiler)
    for rows in (4, 9) if compiler == "aot_eager" else (4,):
        inputs = robots.near_rest(rows).to(device), robots.full_size_deltas(rows).to(device)
        assert torch.allclose(compiled(*inputs), rollout(*inputs), atol=1e-5)
        assert torch.allclose(gradients(compiled, *inputs), gradients(rollout, *inputs), atol=1e-3)


def tangent_of(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.__version__ < "2.6", reason="torch.compile cannot see these before 2.6")
@pytest.mark.parametrize("way", ["jacfwd", "jacrev", "vmap", "dual"])
def test_forward_mode_and_torch_func_inside_torch_compile(panda, way):
    step, (q, delta) = single("step", panda, "fused")

    def transformed(delta):
        if way == "dual":
            return tangent_of(lambda delta: step(q[0], delta), delta)
        return getattr(torch.func, way)(lambda delta: step(q[0], delta))(delta)

    pytest.importorskip("torch._dynamo").reset()
    found = torch.compile(transformed, backend="aot_eager")(delta)
    assert torch.allclose(found, transformed(delta), atol=1e-4)


def test_a_compiled_graphs_operator_does_not_drop_a_tangent(panda):
    controller = Controller(panda, "fused")
    q, delta = robots.near_rest(2), robots.full_size_deltas(2)
    with pytest.raises(EEControlError, match="compiled without forward mode"):
        tangent_of(lambda delta: controller._step._node.run(q, delta)["q_target"], delta)


def test_tracers_record_the_computation(panda, backend):
    from torch.fx.experimental.proxy_tensor import make_fx

    pose, (q,) = single("pose", panda, backend)
    assert torch.allclose(make_fx(lambda q: pose(q))(q + 1)(q), pose(q), atol=1e-5)


@slow
@needs_gpu
@always_on_cuda
@pytest.mark.parametrize(
    "backend", ["fused", pytest.param("torch", marks=needs_real_gpu("autograd's own kernels"))]
)
def test_a_cuda_graph_replays_a_step_and_its_backward(panda, backend):
    step, inputs = single("step", panda, backend, "cuda", rows=100)
    inputs = [x.requires_grad_() for x in inputs]
    weights, graph = torch.linspace(1, 2, 7, device="cuda").expand(100, 7), torch.cuda.CUDAGraph()
    for context in (torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph)):
        torch.cuda.synchronize()
        with context:  # The first is the warm-up that every capture needs.
            found = torch.autograd.grad(step(*inputs), inputs, weights)
    inputs[1].detach().neg_()
    graph.replay()
    assert torch.allclose(torch.cat(found, 1), gradients(step, *inputs), atol=1e-4)
