"""How ``fused`` runs ``gradient="implicit"``: the search, and then only a backward kernel."""

import pytest
import torch

from ee_control import Controller, Kinematics, PerEnv
from ee_control.backends.fused import cpu
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import sampled, slow

pytestmark = sampled


def leaves(rows=5, device="cpu"):
    inputs = robots.near_rest(rows), robots.full_size_deltas(rows)
    return [x.to(device).requires_grad_() for x in inputs]


def both(panda, **settings):
    return [Controller(panda, name, gradient="implicit", **settings) for name in ("fused", "torch")]


@always_on_cuda
def test_forward_and_backward_are_one_launch_each(panda, device, launches):
    controller, inputs = Controller(panda, "fused", device, gradient="implicit"), leaves(5, device)
    controller.step(*inputs).sum().backward()
    launches.clear()
    targets = controller.step(*inputs)
    assert len(launches) == 1
    targets.sum().backward()
    assert len(launches) == 2


def test_nothing_more_is_compiled_before_the_first_backward_pass(panda, monkeypatch):
    sources, launcher = [], cpu.launcher
    monkeypatch.setattr(cpu, "launcher", lambda source: sources.append(source) or launcher(source))
    Controller(panda, "fused", gradient="implicit").step(*leaves())
    assert len(sources) == 2


def test_inputs_and_targets_may_be_overwritten_before_the_backward_pass(panda):
    controller, inputs = both(panda)[0], leaves()
    expected = torch.autograd.grad(controller.step(*inputs).sum(), inputs)
    given = [x.clone() for x in inputs]
    targets = controller.step(*given)
    for x in (*given, targets):
        x += 1
    assert all(map(torch.equal, torch.autograd.grad(targets.sum(), inputs), expected))


@slow
def test_a_solutions_gradients_are_those_of_the_reference(panda):
    q, scale = leaves()[0], torch.full((5,), 0.5, requires_grad=True)
    pose = Kinematics(panda).pose(q.detach() + 0.05).requires_grad_()
    velocity = PerEnv(scale[:, None].expand(5, 7))
    found = []
    for controller in both(panda, max_joint_velocity=velocity, control_period=0.05):
        solution = controller.solve(q, pose)
        loss = solution.q.sum() + solution.position_error.sum() + solution.rotation_error.sum()
        found.append(torch.autograd.grad(loss, (q, pose, scale)))
    assert all(x.any() for x in found[0])
    torch.testing.assert_close(*found, rtol=1e-2, atol=1e-2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["double backward", "jacrev", "jacfwd", "compile"])
def test_torchs_other_ways_to_differentiate(panda, way):
    q, delta = leaves()

    def derivative(controller):
        def loss(delta):
            return controller.step(q.detach(), delta).square().sum()

        if way == "compile":
            if torch.__version__ < "2.0.1":
                pytest.skip("a call is one operator only from torch 2.0.1 on")
            pytest.importorskip("torch._dynamo").reset()
            compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
            return torch.autograd.grad(compiled(delta), delta)[0]
        if way == "double backward":
            (first,) = torch.autograd.grad(loss(delta), delta, create_graph=True)
            return torch.autograd.grad(first.sum(), delta)[0]
        return getattr(torch.func, way)(loss)(delta.detach())

    # At a miss as small as rounding, the second derivative of its rotation vector is mostly noise.
    ours, reference = map(derivative, both(panda, max_iterations=1, rotation_weight=0.3))
    assert ours.any()
    torch.testing.assert_close(ours, reference, rtol=1e-2, atol=1e-2)
