"""``JerkLimiter``, judged by finite differences and by Ruckig."""

import math
import pickle
import re

import numpy as np
import pytest
import ruckig
import torch

from benchmarks import jerk as benchmark
from benchmarks.jerk import FRANKA, ruckig_input, share_of_limits
from ee_control import EEControlError, JerkLimiter
from tests.support.gpu import always_on_cuda
from tests.support.selection import sampled, slow

GOOGLE = ((1.5,) * 7, (2.0,) * 7, (50.0,) * 7)
DOUBLE = torch.float64
each_robot = pytest.mark.parametrize(
    ("limits", "period"),
    [(GOOGLE, 0.01), (FRANKA, 0.001), (GOOGLE, 0.002), (FRANKA, 0.05)],
    ids=["google at 100 Hz", "franka at 1 kHz", "google at 500 Hz", "franka at 20 Hz"],
)


def follow(limiter, q, targets):
    """The ``(ticks, ...)`` path, after three ticks at rest, and the last state."""
    state, path = limiter.reset(q), [q] * 3
    for target in targets:
        q, state = limiter.step(target, state)
        path.append(q)
    return torch.stack(path), state


def ticks_to_arrive(path, target):
    return (path[2:] != target).flip(0).cummax(0).values.sum(0)


def ruckigs_seconds(given):
    trajectory = ruckig.Trajectory(given.degrees_of_freedom)
    assert ruckig.Ruckig(given.degrees_of_freedom).calculate(given, trajectory) == ruckig.Working
    return trajectory.duration


def wild_targets(ticks, rows, joints=7):
    """From a new target in every tick to one in 300, at any distance, and at times no number."""
    chance = torch.logspace(-2.5, 0, rows)[torch.randperm(rows), None]
    size, target = torch.logspace(-4, 1, rows, dtype=DOUBLE)[:, None], torch.zeros(rows, joints)
    for _ in range(ticks):
        target = torch.where(torch.rand(rows, 1) < chance, size * torch.randn(rows, joints), target)
        odd = torch.tensor([math.nan, math.inf, -1e30, 1e30])[torch.randint(4, (rows, joints))]
        yield torch.where(torch.rand(rows, joints) < 0.002, odd, target)


@each_robot
@sampled
@pytest.mark.parametrize("dtype", [DOUBLE, torch.float32])
def test_from_rest_it_goes_straight_as_quickly_as_ruckig(limits, period, dtype):
    q = (4 * torch.rand(32, 7) - 2).to(dtype)
    target = q + (2 * torch.rand(32, 7) - 1) * torch.logspace(-3, 0.3, 32)[:, None]
    limiter = JerkLimiter(*limits, period=period, dtype=dtype)
    path, state = follow(limiter, q, [target] * round(2.5 / period))
    assert torch.equal(path[-1], target) and not state["velocity"].any()

    move, gone, rounding = (target - q).double(), path.double() - q, 8 * torch.finfo(dtype).eps
    assert ((path - target) * move.sign()).max() <= rounding
    along = (gone * move).sum(-1, keepdim=True) / move.square().sum(-1, keepdim=True)
    assert (gone - along * move).abs().max() <= 2 * rounding
    for own, ticks in zip(move.abs().numpy(), ticks_to_arrive(path, target).amax(1)):
        # Along the line, the joint that is nearest to each limit sets it.
        of_line = [[min(np.array(limit) / own)] for limit in limits]
        best = ruckigs_seconds(ruckig_input(of_line, [0.0], [1.0])) / period
        assert best - 3 <= ticks <= 1.01 * best + 3


def test_on_its_way_it_is_where_ruckig_is():
    target = torch.tensor([2.0, -1.0, 0.5, 0.0, 0.1, -0.3, 1.2], dtype=DOUBLE)
    given, trajectory = ruckig_input(GOOGLE, [0.0] * 7, target.tolist()), ruckig.Trajectory(7)
    given.synchronization = ruckig.Synchronization.Phase
    ruckig.Ruckig(7).calculate(given, trajectory)
    path = follow(JerkLimiter(*GOOGLE, period=0.002, dtype=DOUBLE), 0 * target, [target] * 1100)[0]
    # A finite difference is centred a tick after the joints that end it.
    theirs = [trajectory.at_time(0.002 * (tick + 2))[0] for tick in range(1100)]
    assert np.abs(path[3:].numpy() - theirs).max() < 3e-3


@each_robot
def test_whatever_the_targets_do_it_keeps_its_limits_and_then_arrives(limits, period):
    lower = -torch.logspace(-3, 0, 7, dtype=DOUBLE)
    limiter = JerkLimiter(*limits, period=period, lower=lower, upper=0.5, dtype=DOUBLE)
    last = lower * torch.rand(32, 7)
    targets = [*wild_targets(1000, 32), *[last] * round(3 / period)]
    path, _ = follow(limiter, torch.zeros(32, 7, dtype=DOUBLE), targets)
    assert 0.99 < max(share_of_limits(path, limits, period)) <= 1
    assert (lower <= path).all() and path.max() <= 0.5
    assert torch.equal(path[-1], last)


@pytest.mark.parametrize("seed", range(6))
def test_any_limits_hold_and_some_may_be_infinite(seed):
    rng = np.random.default_rng(seed)
    limits, period = 10 ** rng.uniform([[-1], [0], [1]], [[1], [3], [6]], (3, 7)), 0.01
    limits[rng.random((3, 7)) < 0.2] = math.inf
    limiter = JerkLimiter(*limits, period=period, lower=-1, upper=1, dtype=DOUBLE)
    last = 0.1 * torch.rand(16, 7, dtype=DOUBLE)
    path, _ = follow(limiter, 0 * last, [*wild_targets(300, 16), *[last] * 1500])
    assert max(share_of_limits(path, limits, period)) <= 1
    assert path.abs().max() <= 1 and torch.equal(path[-1], last)


def test_in_float32_only_the_rounding_of_its_output_is_beyond_the_limits():
    limiter = JerkLimiter(*GOOGLE, period=0.001, lower=1, upper=2)
    targets = (1.5 + x.float() for x in wild_targets(2000, 32))
    path, _ = follow(limiter, torch.full((32, 7), 1.5), targets)
    rounding = [2**n * torch.finfo().eps / 0.001 ** (n + 1) for n in range(3)]
    assert max(share_of_limits(path, np.array(GOOGLE) + np.c_[rounding], 0.001)) <= 1
    assert path.min() >= 1 and path.max() <= 2


@each_robot
@sampled
def test_in_motion_it_reaches_a_new_target_about_as_soon_as_ruckig(limits, period):
    limiter = JerkLimiter(*limits, period=period, dtype=DOUBLE)
    q, first, second = 2 * torch.rand(3, 32, 7, dtype=DOUBLE) - 1
    before = round(0.3 / period)
    state = follow(limiter, q, [first] * before)[1]
    path = follow(limiter, q, [first] * before + [second] * round(3.5 / period))[0]
    ticks, theirs = ticks_to_arrive(path[before:], second).numpy(), []
    for row in range(32):
        given = ruckig_input(limits, state["position"][row].tolist(), second[row].tolist())
        given.current_velocity = state["velocity"][row].tolist()
        given.current_acceleration = state["acceleration"][row].tolist()
        theirs.append(ruckigs_seconds(given) / period)
    # Ruckig's way is the quickest of all. This one first turns toward the target.
    ratios = ticks.max(1) / theirs
    assert np.median(ratios) < 1.05 and ratios.max() < 1.5
    # A joint that must brake at once to stop at its target is there before the others.
    assert np.mean(ticks >= ticks.max(1, keepdims=True) - 3) > 0.95


def test_a_row_with_a_nan_brakes_as_ruckig_does_and_leaves_the_others_alone():
    limiter, target = (
        JerkLimiter(*GOOGLE, period=0.002, dtype=DOUBLE),
        torch.full((2, 7), 3.0, dtype=DOUBLE),
    )
    lost = target.clone()
    lost[0, 3] = math.nan
    path, state = follow(limiter, 0 * target, [target] * 500 + [lost] * 500)
    assert torch.equal(path[:, 1], follow(limiter, 0 * target[1], [target[1]] * 1000)[0])
    given, trajectory = ruckig_input(GOOGLE, path[502, 0].tolist(), [0] * 7), ruckig.Trajectory(7)
    given.current_velocity, given.control_interface = [1.4985] * 7, ruckig.ControlInterface.Velocity
    ruckig.Ruckig(7).calculate(given, trajectory)
    assert np.allclose(path[-1, 0], trajectory.at_time(trajectory.duration)[0], atol=4e-3)
    assert not state["velocity"][0].any()


def test_a_joint_outside_its_limits_moves_in_smoothly():
    limiter, q = (
        JerkLimiter(*GOOGLE, period=0.01, upper=1, dtype=DOUBLE),
        torch.full((7,), 1.5, dtype=DOUBLE),
    )
    path, _ = follow(limiter, q, [q] * 150)
    assert max(share_of_limits(path, GOOGLE, 0.01)) <= 1 and (path[-1] == 1).all()


@always_on_cuda
@sampled
def test_each_backend_and_device_gives_the_same_path_in_any_batch_shape(backend, device):
    targets = [x.reshape(2, 4, 2) for x in wild_targets(20, 8, joints=2)]
    limiter = JerkLimiter(1, [2, 3], 50, period=0.1, backend=backend, device=device, dtype=DOUBLE)
    q = torch.zeros(2, dtype=DOUBLE).expand(2, 4, 2)
    path = follow(
        pickle.loads(pickle.dumps(limiter)), q.to(device), [x.to(device) for x in targets]
    )
    reference = JerkLimiter(1, [2, 3], 50, period=0.1, backend="torch", dtype=DOUBLE)
    for i in range(2):
        alone = follow(reference, q[i, i], [x[i, i] for x in targets])[0]
        assert torch.allclose(path[0][:, i, i].cpu(), alone, rtol=0, atol=1e-9)


@slow
def test_gradients_match_finite_differences_and_are_finite_at_rest(backend):
    limiter = JerkLimiter(1, 4, 50, period=0.05, backend=backend, dtype=DOUBLE)
    q, first, second = (0.1 * torch.randn(2, 2, dtype=DOUBLE).requires_grad_() for _ in range(3))

    def path(q, first, second):
        return follow(limiter, q, [first] * 3 + [second] * 4)[0]

    assert torch.autograd.gradcheck(path, (q, first, second), atol=1e-4, fast_mode=True)
    assert torch.autograd.grad(path(q, q, q).sum(), q)[0].isfinite().all()


def test_writing_into_its_output_leaves_the_state_alone():
    limiter, q = JerkLimiter(*GOOGLE, period=0.01), torch.zeros(7)
    output, state = limiter.step(q, limiter.reset(q))
    output += 1
    assert not state["position"].any()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"max_velocity": 0}, "max_velocity must be a positive number, or one for each joint"),
        ({"max_jerk": math.nan}, "max_jerk must be a positive number"),
        ({"max_acceleration": "fast"}, "max_acceleration must be a positive number"),
        ({"max_velocity": [1, 1], "upper": [1] * 3}, "{'max_velocity': 2, 'upper': 3}"),
        ({"lower": 1, "upper": 0}, "lower must not be above upper"),
        ({"period": math.inf}, "period must be a positive number"),
        ({"backend": "quick"}, "'quick'"),
    ],
)
def test_a_bad_argument_is_named(changes, words):
    usual = {"max_velocity": 1, "max_acceleration": 1, "max_jerk": 1, "period": 0.01}
    with pytest.raises(EEControlError, match=re.escape(words)):
        JerkLimiter(**{**usual, **changes})


def test_bad_tensors_and_states_are_named():
    limiter, q = JerkLimiter(*GOOGLE, period=0.01), torch.zeros(7)
    for call, words in [
        (lambda: limiter.reset(q[:6]), r"q has shape \(6,\)"),
        (lambda: limiter.reset([0.0] * 7), "q must be a torch.Tensor"),
        (lambda: limiter.step(q.double(), limiter.reset(q)), "q_target has dtype"),
        (lambda: limiter.step(q, None), r"the dict that reset\(q\)"),
    ]:
        with pytest.raises(EEControlError, match=words):
            call()


@slow
def test_the_benchmark_times_right_answers_only(capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    benchmark.main(["--rows", "8", "--rounds", "1"])
    assert len(re.findall(r"\d\N{MULTIPLICATION SIGN}", capsys.readouterr().out)) == 4
    monkeypatch.setattr(JerkLimiter, "step", lambda _, target, state: (target, state))
    with pytest.raises(SystemExit, match="of the limits"):
        benchmark.main(["--rows", "8", "--rounds", "1"])
