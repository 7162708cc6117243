"""Launches, streams and graphs on CUDA. Tests with the ``device`` fixture check the answers."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from ee_control import Controller
from tests.support import robots
from tests.support.gpu import (
    Operations,
    always_on_cuda,
    needs_gpu,
    needs_real_gpu,
    no_synchronisation,
)
from tests.support.selection import slow

pytestmark = [needs_gpu, always_on_cuda]


@pytest.fixture
def inputs():
    return robots.near_rest(1000).cuda(), robots.full_size_deltas(1000).cuda()


@needs_real_gpu("the profiler")
def test_a_step_is_one_kernel(panda, inputs):
    controller = Controller(panda, "fused", "cuda")
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        controller.step(*inputs)
        torch.cuda.synchronize()
    on_gpu = [e.name for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert on_gpu == ["ee_kernel"]


@slow
def test_nothing_synchronises_even_for_a_nan(panda, backend, inputs):
    controller, (q, delta) = Controller(panda, backend, "cuda"), inputs
    delta[3] = math.nan
    with no_synchronisation():
        targets = controller.step(q, delta)
    assert torch.equal(targets[3], q[3])


def test_runs_in_order_on_the_current_stream(panda, inputs):
    controller, (q, delta) = Controller(panda, "fused", "cuda"), inputs
    expected, late = controller.step(q, delta), torch.zeros_like(delta)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(delta)
        targets = controller.step(q, late)
    torch.cuda.synchronize()
    assert torch.equal(targets, expected)


def test_a_cuda_graph_replays_a_step(panda, backend, inputs):
    controller, (q, delta) = Controller(panda, backend, "cuda"), inputs
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        targets = controller.step(q, delta)
    delta.neg_()
    graph.replay()
    assert torch.equal(targets, controller.step(q, delta))


@needs_real_gpu("a queue that can fall behind")
def test_the_reference_stops_early_only_if_the_gpu_keeps_up(panda, inputs):
    controller, counts, targets = Controller(panda, "torch", "cuda", max_iterations=30), [], []
    for busy_cycles in (0, 10**10):
        torch.cuda.synchronize()
        torch.cuda._sleep(busy_cycles)
        with Operations() as operations:
            targets.append(controller.step(inputs[0], 0.1 * inputs[1]))
        counts.append(len(operations.names))
    assert counts[0] < counts[1]
    assert torch.equal(*targets)


def test_steps_from_another_thread(panda, inputs):
    controller = Controller(panda, "fused", "cuda")
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(controller.step, *inputs).result(), controller.step(*inputs))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_steps_on_a_device_that_is_not_current(panda, inputs):
    targets = Controller(panda, "fused", "cuda:1").step(*(x.to("cuda:1") for x in inputs))
    assert (targets.device.index, torch.cuda.current_device()) == (1, 0)
    expected = Controller(panda, "fused", "cuda:0").step(*inputs)
    assert torch.allclose(targets.cpu(), expected.cpu(), rtol=0, atol=2e-4)
