"""The pretend device catches the faults that it is there for, when they are planted."""

import pytest
import torch

from ee_control import Controller
from ee_control.backends import eager
from ee_control.backends.fused import launch
from ee_control.backends.torch_arrays import TorchArrays
from tests.support import robots
from tests.support.gpu import HAS_GPU, always_on_cuda, needs_gpu, no_synchronisation

pytestmark = [needs_gpu, always_on_cuda]
only_pretend = pytest.mark.skipif(HAS_GPU, reason="a real GPU would crash or race instead")


@pytest.fixture
def inputs():
    return robots.near_rest(8).cuda(), robots.full_size_deltas(8).cuda()


def test_it_catches_a_constant_that_was_left_on_the_host(panda, inputs, monkeypatch):
    controller, right = Controller(panda, "torch", "cuda"), TorchArrays.constant
    assert controller.step(*inputs).is_cuda
    monkeypatch.setattr(TorchArrays, "constant", lambda *arguments: right(*arguments).cpu())
    with pytest.raises(RuntimeError, match="same device"):
        controller.step(*inputs)


@only_pretend
def test_it_catches_a_host_address_in_a_launch(panda, inputs, monkeypatch):
    def on_tensors(*arguments):
        kernel = launch.on_tensors(*arguments)
        return lambda q, delta: kernel(q, delta.cpu())

    monkeypatch.setattr("ee_control.backends.fused.on_tensors", on_tensors)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        Controller(panda, "fused", "cuda")


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x if x.isfinite().all() else x.nan_to_num(),
        lambda x: x[torch.ones_like(x[:, 0], dtype=torch.bool)],
        lambda x: x + x.new_tensor([0.0]),
        lambda x: x.cpu().cuda(),
    ],
    ids=["a branch", "a mask", "an upload", "a round trip"],
)
def test_it_catches_a_synchronisation(panda, inputs, monkeypatch, wait):
    controller, right = Controller(panda, "torch", "cuda"), eager._copied
    with no_synchronisation():
        controller.step(*inputs)
    monkeypatch.setattr(eager, "_copied", lambda x, dtype: wait(right(x, dtype)))
    with no_synchronisation(), pytest.raises(RuntimeError, match="synchronizing"):
        controller.step(*inputs)


@only_pretend
def test_it_catches_a_launch_on_the_wrong_stream(panda, inputs, monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)
    controller = Controller(panda, "fused", "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        late = inputs[1].clone()
        with pytest.raises(RuntimeError, match="may not have written yet"):
            controller.step(inputs[0], late)


def test_numpy_cannot_read_it(inputs):
    with pytest.raises(TypeError, match="cuda"):
        inputs[0].numpy()
