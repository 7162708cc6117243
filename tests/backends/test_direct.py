"""The quick call remembers a layout. Nothing that only resembles that layout may pass for it."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad

from ee_control import Controller, PerEnv
from ee_control.backends.fused import direct
from ee_control.errors import InputError
from tests.support import robots
from tests.support.odd_tensors import autograd_zero, each_unreadable
from tests.support.selection import pairwise, slow


@pytest.fixture(autouse=True, params=["guard", "no guard"])
def _each_way(request, monkeypatch):
    if request.param == "no guard":
        monkeypatch.setattr(direct, "_HAS_GUARD", False)
    elif not direct._HAS_GUARD:
        pytest.skip("the guard is not used on this torch")


@pytest.fixture
def given():
    return [robots.near_rest(6), robots.full_size_deltas(6)]


@pytest.fixture
def controller(panda, given):
    controller = Controller(panda, "fused")
    controller.step(*given)
    return controller


def general(controller, q, delta):
    return controller._step.run(q, delta)["q_target"]


def test_usual_calls_do_not_take_the_general_way(panda, controller, given):
    (q, delta), margin = given, PerEnv(0.6 * torch.rand(7, 6).T)
    wide = torch.cat(given, 1)
    calls = [(q, delta), (wide[:, :7], wide[:, 7:]), (q[0], delta[0]), (q, delta[:1].expand(6, 6))]
    calls += [(q.view(2, 3, 7), delta.view(2, 3, 6)), (q.T.contiguous().T, delta.T)]
    with_margin = Controller(panda, "fused", limit_margin=margin)
    for each, inputs in [*((controller, x) for x in calls), (with_margin, given)]:
        for out in (None, None, torch.empty(inputs[0].shape), torch.empty(inputs[0].shape)):
            found = each._direct_step.call(*inputs, out)
            assert found.is_contiguous()
            assert torch.equal(found, general(each, *inputs))


def test_a_repeated_layout_is_not_described_again(controller, given, monkeypatch):
    if not direct._HAS_GUARD:
        pytest.skip("only the guard saves that")
    q, delta = given
    for out in (None, q, torch.empty(6, 7)):
        controller.step(q, delta, out)
        with monkeypatch.context() as patch:
            patch.setattr(direct, "description", lambda x: pytest.fail("It was described."))
            controller.step(q, delta.clone(), out)


@pairwise
@each_unreadable
@pytest.mark.parametrize("index", range(2))
def test_unreadable_inputs_are_still_named(controller, given, index, spoil, words):
    given[index] = spoil(given[index])
    with pytest.raises(InputError, match=f"^{('q', 'delta')[index]} .*{words}"):
        controller.step(*given)


@pytest.mark.parametrize("convert", ["to_sparse_csr", "to_mkldnn", "double", "numpy"])
def test_other_kinds_of_tensor_are_still_refused(controller, given, convert):
    if convert == "to_mkldnn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no MKL-DNN")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That CSR is in beta.
        delta = getattr(given[1], convert)()
    with pytest.raises(InputError, match=r"^delta "):
        controller.step(given[0], delta)


def test_the_same_shape_with_another_meaning(controller, given):
    q, delta = given
    for other in (delta.T, delta._neg_view(), autograd_zero(delta), delta.half()):
        controller.step(q, delta)
        expected = general(controller, q, other.clone().float().contiguous())
        assert torch.allclose(controller.step(q, other), expected, atol=1e-4)


def test_a_tensor_that_is_reshaped_in_place(controller, given):
    q, delta = given
    delta.t_()
    assert torch.equal(controller.step(q, delta), general(controller, q, delta))
    q.resize_(3, 7)
    with pytest.raises(InputError, match="must match or broadcast"):
        controller.step(q, delta)


@slow
def test_no_derivative_is_lost(controller, given):
    q, delta = given
    with forward_ad.dual_level():
        dual = controller.step(q, forward_ad.make_dual(delta, delta))
        assert forward_ad.unpack_dual(dual).tangent.any()
    assert torch.func.jvp(lambda x: controller.step(q, x), (delta,), (delta,))[1].any()
    with torch.no_grad():
        controller.step(q, delta.requires_grad_())
    assert controller.step(q, delta).requires_grad


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["make_fx", "jit"])
def test_a_tracer_still_sees_the_computation(panda, given, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    controller, (q, delta) = Controller(panda, "fused", preset="maniskill_gpu"), given
    expected = controller.step(q, delta)

    def step(q, delta):
        return controller.step(q, delta)

    example = (q, 0 * delta)
    traced = torch.jit.trace(step, example) if tracer == "jit" else make_fx(step)(*example)
    assert torch.allclose(traced(q, delta), expected, atol=2e-4)


def test_layouts_are_not_kept_without_end(controller, monkeypatch):
    monkeypatch.setattr(direct, "_MOST_LAYOUTS", 4)
    for rows in range(1, 12):
        q, delta = robots.near_rest(rows), robots.full_size_deltas(rows)
        assert torch.equal(controller.step(q, delta), general(controller, q, delta))
    assert len(controller._direct_step._plans) <= 4


def test_a_per_env_that_is_changed_in_place(panda, given):
    margins = 0.6 * torch.rand(6, 7)
    controller = Controller(panda, "fused", limit_margin=PerEnv(margins))
    controller.step(*given)
    for change in (lambda: margins.set_(0.6 * torch.rand(7, 6).T), lambda: margins.mul_(0.5)):
        change()
        assert torch.equal(controller.step(*given), general(controller, *given))
    margins.requires_grad_()
    assert controller.step(*given).requires_grad
    margins.requires_grad_(False).untyped_storage().resize_(0)
    with pytest.raises(InputError, match="freed"):
        controller.step(*given)
