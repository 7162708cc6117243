"""``out=`` of ``step`` and ``reach``."""

import math
import pickle

import pytest
import torch

from ee_control import Chain, Controller, Kinematics, PerEnv
from ee_control.backends import runtime
from ee_control.errors import InputError
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.odd_tensors import autograd_zero, each_unreadable, shrink
from tests.support.selection import pairwise, sampled, slow

pytestmark = sampled


@pytest.fixture
def controller(panda, backend):
    """It has just made the usual call, so that a wrong one meets whatever that has left."""
    controller = Controller(panda, backend)
    controller.step(*commands(4), out=torch.empty(4, 7))
    return controller


def commands(rows):
    return robots.near_rest(rows), robots.full_size_deltas(rows)


@pairwise
@always_on_cuda
@pytest.mark.parametrize("batch", [(), (0,), (1,), (37,), (2, 3)])
def test_out_gets_the_targets_and_is_returned(panda, backend, device, batch):
    controller = Controller(panda, backend, device)
    q, delta = (x.reshape(*batch, x.shape[1]).to(device) for x in commands(math.prod(batch)))
    pose = Kinematics(panda, backend, device).pose(q + 0.1)
    for call, command, expected in [
        (controller.step, delta, controller._step.run(q, delta)["q_target"]),
        (controller.reach, pose, controller.solve(q, pose).q),
    ]:
        for _ in range(2):
            out = torch.full_like(q, math.nan)
            assert call(q, command, out=out) is out
            assert torch.equal(out, expected)


@pytest.mark.parametrize("rows", [5, 2500])
def test_in_place_with_quick_slow_and_invalid_rows(panda, backend, rows):
    controller, (q, delta) = Controller(panda, backend), commands(rows)
    q[::3], delta[::3], delta[1::7, 0] = (
        robots.anywhere(panda, len(q[::3])),
        5 * delta[::3],
        math.nan,
    )
    expected = controller.step(controller.step(q, delta), delta)
    for _ in range(2):
        assert controller.step(q, delta, out=q) is q
    assert torch.equal(q, expected)


@pairwise
@pytest.mark.parametrize("shift", [-279, -140, -1, 0, 1, 7, 140, 239, 279])
@pytest.mark.parametrize("shared", ["q", "delta", "margin"])
def test_out_may_overlap_any_input(panda, backend, shared, shift):
    given = dict(zip(("q", "delta"), commands(40)), margin=0.6 * torch.rand(40, 7))
    memory = torch.zeros(900)
    inside = memory[300 : 300 + given[shared].numel()].view(40, -1)
    given[shared] = inside.copy_(given[shared])
    settings = {"limit_margin": PerEnv(inside)} if shared == "margin" else {}
    controller = Controller(panda, backend, **settings)
    expected = controller.step(given["q"], given["delta"], out=torch.empty(40, 7))
    # Through NumPy, so that only the addresses show that the memory is shared.
    out = torch.from_numpy(memory.numpy()[300 + shift : 580 + shift]).view(40, 7)
    assert torch.equal(controller.step(given["q"], given["delta"], out=out), expected)


def test_a_strided_out_is_written_and_nothing_around_it(controller):
    (q, delta), wide = commands(4), torch.zeros(4, 20)
    expected = controller.step(q, delta)
    for out in (wide[:, 3:17:2], torch.empty(7, 4).T, torch.complex(q, q).conj().imag):
        assert torch.equal(controller.step(q, delta, out=out), expected)
    wide[:, 3:17:2] = 0
    assert not wide.any()
    wide[:, :7] = q
    joints = wide[:, :7]
    assert torch.equal(controller.step(joints, delta, out=joints), expected)


def test_out_has_the_shape_that_the_inputs_broadcast_to(controller):
    q, delta = commands(4)
    expected = controller.step(q[0], delta)
    assert torch.equal(controller.step(q[0], delta, out=torch.empty(4, 7)), expected)
    with pytest.raises(InputError, match=r"out has shape \(7,\).*\(4, 7\)"):
        controller.step(q[0], delta, out=q[0])


@slow
def test_several_tips_and_the_implicit_gradient(tmp_path, backend):
    (tmp_path / "snake.urdf").write_text(robots.snake_urdf(4))
    chain = Chain.from_urdf(tmp_path / "snake.urdf", ["l2", "l4"])
    controller = Controller(chain, backend, gradient="implicit")
    q, delta = torch.rand(5, 4), 0.05 * torch.rand(2, 5, 6).transpose(0, 1)
    expected = controller._step.run(q, delta)["q_target"]
    for command in (delta, delta.contiguous()):
        assert torch.equal(controller.step(q, command, out=torch.empty(5, 4)), expected)


@pytest.mark.parametrize(
    ("out", "words"),
    [
        (torch.zeros(5, 7), r"out has shape \(5, 7\).*\(4, 7\)"),
        (torch.zeros(0), r"out has shape \(0,\).*\(4, 7\)"),
        (torch.zeros(4, 7).double(), "out has dtype torch.float64.*torch.float32"),
        (torch.zeros(4, 7).half(), "out has dtype torch.float16.*torch.float32"),
        (torch.zeros(4, 7, device="meta"), "out is on device meta.*cpu"),
        (torch.zeros(4, 7).numpy(), "out must be a torch.Tensor or None, not ndarray"),
        (torch.zeros(7).expand(4, 7), r"strides \(0, 1\).*share memory"),
        (torch.zeros(28).as_strided((4, 7), (6, 1)), r"strides \(6, 1\).*share memory"),
    ],
)
def test_a_wrong_out_is_named(controller, out, words):
    with pytest.raises(InputError, match=words):
        controller.step(*commands(4), out=out)


@each_unreadable
def test_an_out_that_cannot_be_written_is_named(controller, spoil, words):
    words = f"^out .*({words}|dtype torch.float16)"
    with torch.no_grad(), pytest.raises(InputError, match=words):
        controller.step(*commands(4), out=spoil(torch.zeros(4, 7)))


def test_autograds_zero_is_no_out(controller):
    for out in (autograd_zero(torch.ones(4, 7)), autograd_zero(torch.ones(5, 7))[1:]):
        with pytest.raises(InputError, match="out has no memory of its own"):
            controller.step(*commands(4), out=out)


@pytest.mark.parametrize("name", ["q", "delta", "out", "limit_margin's PerEnv"])
def test_a_call_that_needs_a_gradient_is_refused(panda, backend, name):
    (q, delta), out, margin = commands(4), torch.zeros(4, 7), torch.zeros(4, 7)
    settings = {"limit_margin": PerEnv(margin)} if "PerEnv" in name else {}
    controller = Controller(panda, backend, **settings)
    expected = controller.step(q, delta, out=torch.empty(4, 7))
    {"q": q, "delta": delta, "out": out}.get(name, margin).requires_grad_()
    with pytest.raises(InputError, match=f"^{name} requires grad.*no_grad"):
        controller.step(q, delta, out=out)
    assert not out.any()
    with torch.no_grad():
        assert torch.equal(controller.step(q, delta, out=out), expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_autograd_notices_the_write(controller, in_place):
    (q, delta), weight = commands(4), torch.ones(7, requires_grad=True)
    out = q if in_place else torch.zeros(4, 7)
    for _ in range(2):
        loss = (weight * out).sum()
        controller.step(q, delta, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_older_torch_is_told_of_the_write_too():
    x = torch.ones(7)
    runtime._write_nothing_into((x,))
    assert (x._version, x.tolist()) == (1, [1] * 7)


def test_inference_tensors_in_either_mode(controller):
    q, delta = commands(4)
    with torch.inference_mode():
        outs = torch.empty(4, 7), torch.empty(7, 4).T
        expected = controller.step(q, delta, out=torch.empty(4, 7))
    for out in outs:
        assert torch.equal(controller.step(q, delta, out=out), expected)


def test_under_vmap_out_must_be_mapped_too(controller):
    q, delta = commands(4)
    step, out = torch.vmap(controller.step), torch.empty(4, 7)
    step(q, delta, out)
    assert torch.allclose(out, controller.step(q, delta), atol=1e-4)
    with pytest.raises(InputError, match="out cannot be written"):
        torch.vmap(lambda delta: controller.step(q[0], delta, out=out[0]))(delta)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.__version__ < "2.0.1", reason="torch.compile needs torch 2.0.1 here")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_torch_compile_writes_out_in_one_graph(controller, compiler):
    def twice(q, delta, out):
        controller.step(q, delta, out=q)
        return controller.step(q, delta, out=out) + 1

    pytest.importorskip("torch._dynamo").reset()
    compiled, (q, delta) = torch.compile(twice, fullgraph=True, backend=compiler), commands(4)
    first, out = controller.step(q, delta), torch.empty(4, 7)
    assert torch.equal(compiled(q, delta, out), controller.step(first, delta) + 1)
    assert torch.equal(q, first)
    assert torch.equal(out, controller.step(first, delta))
    with pytest.raises(InputError, match=r"out .*was freed"):
        compiled(q, delta, shrink(torch.empty(4, 7)))


@slow
@pytest.mark.filterwarnings("ignore")
def test_a_wrong_out_is_named_after_torch_compile_gives_up(controller):
    pytest.importorskip("torch._dynamo").reset()
    compiled = torch.compile(lambda *given: controller.step(*given), backend="aot_eager")
    q, delta = commands(4)
    with pytest.raises(InputError, match="out has shape"):
        compiled(q, delta, torch.empty(5, 7))
    assert torch.equal(compiled(q, delta, torch.empty(4, 7)), controller.step(q, delta))


def test_a_controller_still_pickles_after_such_calls(controller):
    q, delta = commands(4)
    clone = pickle.loads(pickle.dumps(controller))
    assert torch.equal(clone.step(q, delta, out=torch.empty(4, 7)), controller.step(q, delta))
