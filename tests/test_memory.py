"""A kernel reads raw memory, so a tensor without any must be mended or refused."""

import pytest
import torch

from ee_control import Controller, Kinematics, PerEnv, solve_ik
from ee_control.errors import InputError
from tests.support import robots
from tests.support.odd_tensors import autograd_zero, each_unreadable, shrink
from tests.support.selection import sampled

pytestmark = sampled


@pytest.fixture
def controller(panda, backend):
    return Controller(panda, backend)


@pytest.fixture
def q():
    return robots.near_rest(4)


def test_autograds_zero_is_a_zero(panda, backend, controller, q):
    zero, kinematics = autograd_zero(torch.ones(5, 6)), Kinematics(panda, backend)
    for delta in (zero[:4], zero[1:], zero[2]):
        assert torch.equal(controller.step(q, delta), q)
    assert torch.equal(kinematics.pose(autograd_zero(q)), kinematics.pose(0 * q))
    with_margin = Controller(panda, backend, limit_margin=PerEnv(autograd_zero(q)))
    assert torch.equal(with_margin.step(q, zero[1:]), q)
    moved = controller.step(q.requires_grad_(), zero[1:])
    assert torch.equal(torch.autograd.grad(moved.sgn().sum(), q)[0], 0 * q)


@each_unreadable
def test_unreadable_arguments_are_named(panda, backend, controller, q, spoil, words):
    kinematics = Kinematics(panda, backend)
    pose, delta = kinematics.pose(q), torch.zeros(4, 6)
    for name, call in [
        ("q", lambda: controller.step(spoil(q), delta)),
        ("delta", lambda: controller.step(q, spoil(delta))),
        ("pose", lambda: controller.solve(q[None], spoil(pose))),
        ("q", lambda: kinematics.jacobian(spoil(q))),
        ("pose", lambda: solve_ik(panda, spoil(pose), backend=backend)),
        ("q", lambda: solve_ik(panda, pose, q=spoil(q), backend=backend)),
    ]:
        with pytest.raises(InputError, match=f"^{name} .*{words}"):
            call()


@each_unreadable
def test_an_unreadable_per_env_is_refused(panda, spoil, words):
    with pytest.raises(InputError, match=f"PerEnv (.*{words}|takes a dense tensor)"):
        Controller(panda, "torch", limit_margin=PerEnv(spoil(torch.zeros(4, 7))))


@pytest.mark.parametrize("size", [0, 8])
def test_a_per_env_may_be_freed_and_filled_again(panda, backend, q, size):
    margin, delta = torch.zeros(4, 7), robots.full_size_deltas(4)
    controller = Controller(panda, backend, limit_margin=PerEnv(margin))
    expected = controller.step(q, delta)
    shrink(shrink(margin), size)
    with pytest.raises(InputError, match=r"limit_margin's PerEnv.*was freed"):
        controller.step(q, delta)
    margin.untyped_storage().resize_(4 * margin.numel())
    margin.zero_()
    assert torch.equal(controller.step(q, delta), expected)


def test_a_freed_limit_is_refused(panda):
    for upper in (torch.ones(7), torch.tensor(1.0)):
        given = shrink(upper) if upper.ndim else {"panda_joint1": shrink(upper)}
        with pytest.raises(InputError, match=r"upper.*was freed"):
            solve_ik(panda, torch.ones(7), upper=given)


def test_a_freed_cotangent_is_refused(controller, q):
    targets = controller.step(q.requires_grad_(), torch.zeros(4, 6))
    with pytest.raises(InputError, match=r"gradient of an output.*was freed"):
        targets.backward(shrink(torch.ones(4, 7)))


def test_a_freed_tensor_is_refused_under_vmap(controller, q):
    with pytest.raises(InputError, match=r"delta.*was freed"):
        torch.vmap(lambda delta: controller.step(q, delta))(shrink(torch.zeros(2, 4, 6)))


def test_a_tensor_kept_from_inside_vmap_is_refused(controller, q):
    kept = []
    torch.vmap(lambda x: kept.append(x) or x)(torch.zeros(2, 4, 6))
    with pytest.raises(InputError, match="delta has no memory of its own"):
        controller.step(q, kept[0])
