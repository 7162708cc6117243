"""``gradient="implicit"``: the same answers, and gradients that stay usable over a horizon."""

import pytest
import torch
from torch.nn.functional import cosine_similarity

from ee_control import Chain, Controller, EEControlError, Kinematics, PerEnv, solve_ik
from tests.support import robots
from tests.support.gpu import Operations
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

DOUBLE = {"dtype": torch.float64}


def implicit(chain, backend="fused", **options):
    return Controller(chain, backend, gradient="implicit", **options)


def rollout_gradient(controller, hand, q, delta, steps):
    """That of the hand's last position along a direction, for a delta that is held."""
    delta = delta.clone().requires_grad_()
    for _ in range(steps):
        q = controller.step(q, delta)
    return torch.autograd.grad((hand.pose(q)[:, :3] * q.new_tensor([1, -2, 2]) / 3).sum(), delta)[0]


def jacobian_by_autograd(function, x):
    """``(rows, outputs, inputs)``, for a function whose rows are independent."""
    x = x.clone().requires_grad_()
    columns = function(x).sum(0)
    return torch.stack([torch.autograd.grad(y, x, retain_graph=True)[0] for y in columns], dim=1)


def jacobian_by_differences(function, x, step=1e-6):
    moves = step * torch.eye(x.shape[1]).to(x)
    return torch.stack([function(x + h) - function(x - h) for h in moves], dim=2) / (2 * step)


def relative_error(function, x):
    """In each row."""
    ours, expected = jacobian_by_autograd(function, x), jacobian_by_differences(function, x)
    return (ours - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))


def test_the_answers_are_those_of_the_exact_setting(panda, backend, device):
    q = robots.anywhere(panda, 200).to(device).requires_grad_()
    pose = Kinematics(panda, "torch", device).pose(q.detach() + 0.3)
    ours = implicit(panda, backend, device=device).solve(q, pose)
    expected = Controller(panda, backend, device).solve(q.detach(), pose)
    assert ours.q.requires_grad and not expected.converged.all()
    for name, value in vars(expected).items():
        assert torch.allclose(getattr(ours, name).float(), value.float(), atol=1e-5), name


@slow
def test_it_stays_small_over_200_steps_out_of_reach(panda, backend):
    rows, hand = (1000 if backend == "fused" else 30), Kinematics(panda)
    q, delta = robots.near_rest(rows), 0.05 * (2 * torch.rand(rows, 6) - 1)
    assert rollout_gradient(implicit(panda, backend), hand, q, delta, 200).norm(dim=1).max() < 1e4


def test_the_exact_one_does_not(panda):
    q, delta = robots.near_rest(100), 0.05 * (2 * torch.rand(100, 6) - 1)
    gradient = rollout_gradient(Controller(panda), Kinematics(panda), q, delta, 50)
    assert not gradient.norm(dim=1).max() < 1e4


def test_within_reach_it_points_the_way_of_the_exact_one(panda, backend):
    rows, hand, exact = (2000 if backend == "fused" else 300), Kinematics(panda), Controller(panda)
    q, delta = robots.near_rest(rows, 0.1), 0.01 * (2 * torch.rand(rows, 6) - 1)
    now, within_reach = q, torch.ones(rows, dtype=bool)
    for _ in range(30):
        before, now = hand.pose(now)[:, :3], exact.step(now, delta)
        within_reach &= (hand.pose(now)[:, :3] - before - delta[:, :3]).norm(dim=1) < 1e-4
    both = (rollout_gradient(x, hand, q, delta, 30) for x in (implicit(panda, backend), exact))
    assert within_reach.float().mean() > 0.5
    assert (cosine_similarity(*both)[within_reach] > 0.99).float().mean() >= 0.99


def test_with_six_joints_it_is_the_true_derivative(backend):
    chain = Chain.from_urdf(robots.example_urdf("ur_description/urdf/ur5_robot.urdf"), "tool0")
    controller = implicit(chain, backend, **DOUBLE)
    q = torch.tensor([0, -1.2, 1.5, -1.8, -1.5, 0]) + 0.1 * torch.randn(20, 6, **DOUBLE)
    both = torch.cat([q, robots.full_size_deltas(20)], dim=1)
    assert relative_error(lambda x: controller.step(x[:, :6], x[:, 6:]), both).max() < 1e-3


@pytest.mark.parametrize(
    "settings",
    [
        {"joint_weights": {"panda_joint1": 20, "panda_joint5": 5}},
        {"axis_weights": (1, 1, 1, 1, 0, 0)},
        {"max_joint_velocity": 0.02, "control_period": 0.1},
        {"max_target_lead": (0.001, 0.001)},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_it_respects_the_settings(panda, settings):
    q, delta = robots.near_rest(20, 0.1).double(), 0.03 * robots.full_size_deltas(20).double()
    controller = implicit(panda, "torch", **DOUBLE, **settings)
    plain = jacobian_by_autograd(lambda x: implicit(panda, "torch", **DOUBLE).step(q, x), delta)
    assert relative_error(lambda x: controller.step(q, x), delta).max() < 0.02
    assert (jacobian_by_autograd(lambda x: controller.step(q, x), delta) - plain).abs().max() > 0.3


def test_a_joint_on_its_limit_stays_there_and_the_others_make_up_for_it(panda, backend):
    q, controller = robots.near_rest(20, 0.1).double(), implicit(panda, backend, **DOUBLE)
    q[:, 0] = panda.upper[0]
    delta = torch.tensor([0, -0.01, 0, 0, 0, 0], **DOUBLE).repeat(20, 1)
    assert (controller.step(q, delta)[:, 0] > panda.upper[0] - 1e-8).all()
    assert not jacobian_by_autograd(lambda x: controller.step(q, x), delta)[:, 0].any()
    assert relative_error(lambda x: controller.step(q, x), delta).max() < 0.01


def test_it_reaches_a_value_in_each_environment(panda, backend):
    q, hand = robots.near_rest(20, 0.1).double(), Kinematics(panda, "torch", **DOUBLE)
    goal = hand.pose(q + 0.02)

    def hands_position(offsets):
        controller = implicit(panda, backend, tool_offset=PerEnv(offsets), **DOUBLE)
        return hand.pose(controller.reach(q, goal))[:, :3]

    assert relative_error(hands_position, 0.02 * torch.randn(20, 3, **DOUBLE)).max() < 1e-3


def test_its_backward_pass_does_not_grow_with_the_iterations(panda):
    counts = []
    for iterations in (1, 30):
        delta = (10 * robots.full_size_deltas(8)).requires_grad_()
        loss = implicit(panda, "torch", max_iterations=iterations).step(robots.near_rest(8), delta)
        with Operations() as operations:
            loss.sum().backward()
        counts.append(len(operations.names))
    assert counts[0] == counts[1] > 0


def test_an_invalid_row_gives_no_nan(panda, backend):
    q, delta = robots.near_rest(3), robots.full_size_deltas(3)
    q[0, 2], delta[1, 4] = torch.nan, torch.inf
    inputs = (q.requires_grad_(), delta.requires_grad_())
    gradients = torch.autograd.grad(implicit(panda, backend).step(*inputs).nansum(), inputs)
    assert all(x.isfinite().all() for x in gradients)
    assert gradients[1].any(dim=1).tolist() == [False, False, True]


def test_torch_func_gives_the_same(panda, backend):
    controller = implicit(panda, backend)
    q, delta = robots.near_rest(4), robots.full_size_deltas(4)
    expected = jacobian_by_autograd(lambda x: controller.step(q, x), delta)
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        ours = torch.func.vmap(transform(controller.step, argnums=1))(q, delta)
        assert torch.allclose(ours, expected, atol=1e-3)


def test_solve_ik_takes_it(panda):
    hand = Kinematics(panda, "torch")
    pose = hand.pose(robots.near_rest(5, 0.2)).requires_grad_()
    hand.pose(solve_ik(panda, pose, gradient="implicit").q)[:, 0].sum().backward()
    assert torch.allclose(pose.grad[:, :3], torch.tensor([1.0, 0, 0]), atol=0.01)


def test_a_wrong_choice_is_named(panda):
    with pytest.raises(EEControlError, match="'exact' or 'implicit', not 'approximate'"):
        Controller(panda, gradient="approximate")
    with pytest.raises(EEControlError, match="'gradient' needs preset='accurate'"):
        implicit(panda, preset="maniskill_gpu")
