"""``SetPointStream`` on an arm that tracks perfectly. tests/test_examples.py has one in MuJoCo."""

import math

import numpy as np
import pytest
import torch
from scipy.linalg import expm

from benchmarks.jerk import FRANKA, share_of_limits
from ee_control import ActionController, EEControlError, JerkLimiter, PerEnv, Plane, SetPointStream
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import sampled, slow

NAMES = ("max_joint_velocity", "max_joint_acceleration", "max_joint_jerk")
LIMITS, REST = dict(zip(NAMES, FRANKA)), robots.PANDA_REST
TARGET = "pd_ee_target_delta_pose"
UP = torch.tensor([0, 0.5, 0.5, 0, 0, 0])


def stream_for(chain, q=REST, is_trained_with_limits=True, mode=TARGET, period=0.001, **options):
    learnt, given = (LIMITS, {}) if is_trained_with_limits else ({}, LIMITS)
    controller = ActionController(chain, mode=mode, **learnt)
    return SetPointStream(controller, q, period=period, **given, **options)


def run(stream, path, actions, ticks=50):
    """Adds to the list ``path``. An action of None is one that does not come."""
    for action in actions:
        if action is not None:
            stream.act(path[-1], action)
        path += [stream.tick() for _ in range(ticks)]
    return torch.stack(path)


each_kind = pytest.mark.parametrize(
    "kind",
    [{}, {"is_trained_with_limits": False}, {"drive_lag": 0}, {"mode": "pd_ee_delta_pose"}],
    ids=["trained with limits", "trained without", "no lag", "plain deltas"],
)


@each_kind
@sampled
def test_whatever_comes_and_whenever_the_set_points_keep_all_limits(panda, kind):
    lower, upper = robots.limits(panda, torch.float64)
    q = (1.3 * robots.anywhere(panda, 16, torch.float64)).clamp(lower, upper)  # Many on a limit.
    stream, path = stream_for(panda, q, **kind), [q] * 3
    for _ in range(40):
        action = 2 * torch.randn(16, 6)
        action[torch.rand(16) < 0.05] = math.nan
        run(stream, path, [action] * int(torch.randint(1, 4, ())), int(torch.randint(1, 70, ())))
        run(stream, path, [None] * 4 * bool(torch.rand(()) < 0.1))
    path = torch.stack(path)
    assert 0.99 < max(share_of_limits(path, FRANKA, 0.001)) <= 1
    assert ((lower <= path) & (path <= upper)).all()


@each_kind
@pytest.mark.parametrize("trouble", ["stale", "action", "joints"])
@sampled("trouble")
def test_a_stale_or_nan_input_brakes_at_once_and_the_next_goes_on(panda, kind, trouble):
    stream, path = stream_for(panda, timeout=0.05, **kind), [REST.double()] * 3
    run(stream, path, [UP] * 4)
    speeds = (path[-1] - path[-2]).abs() / 0.001
    assert speeds.max() > 0.2
    if trouble != "stale":
        stream.act(*((path[-1], UP * math.nan) if trouble == "action" else (REST * math.nan, UP)))
    assert stream.is_stale == (trouble == "stale")
    seconds = (speeds / torch.tensor(FRANKA[1])).max() + 0.01
    run(stream, path, [None], int(1000 * seconds))
    stopped = path[-1]
    assert (run(stream, path, [None] * 4)[-200:] - stopped).abs().max() < 1e-12

    # A virtual target was far ahead of the hand, and must not draw it on.
    assert (run(stream, path, [0 * UP] * 4)[-1] - stopped).abs().max() < 1e-4
    assert (run(stream, path, [UP] * 4)[-1] - stopped).abs().max() > 0.02
    assert max(share_of_limits(torch.stack(path), FRANKA, 0.001)) <= 1


@slow
def test_without_a_lag_it_is_the_limiter_behind_the_controller(panda):
    stream, path = stream_for(panda, is_trained_with_limits=False, drive_lag=0), [REST.double()]
    limiter = JerkLimiter(*FRANKA, period=0.001, dtype=torch.float64)
    controller, motion = ActionController(panda, mode=TARGET), limiter.reset(path[0])
    state = controller.reset(REST)
    for action in 0.3 * torch.randn(6, 6):
        targets, state = controller.step(path[-1].float(), action, state)
        for q in run(stream, path, [action])[-50:]:
            expected, motion = limiter.step(targets.double(), motion)
            assert (q - expected).abs().max() < 1e-9
        assert torch.equal(stream.state["goal"], state["goal"])


@pytest.mark.parametrize("period", [0.001, 0.004])
def test_within_its_limits_it_moves_as_a_drive_with_that_lag(panda, period):
    lags = np.linspace(0.05, 0.2, 7)
    controller = ActionController(panda)
    stream = SetPointStream(
        controller, REST, period=period, drive_lag=lags, max_joint_velocity=1e3, max_joint_jerk=1e12
    )
    target = controller.step(REST, UP, controller.reset(REST))[0].double()
    path = run(stream, [REST.double()], [UP], round(0.1 / period))
    left = expm(-0.1 * np.diag(1 / lags)) @ (target - REST).numpy()
    assert np.allclose(target - path[-1], left, rtol=2e-3, atol=1e-8)


@slow
def test_the_simulators_filter_keeps_its_rate_whatever_the_robots(panda):
    controller = ActionController(panda, max_joint_acceleration=2.0)
    ends = []
    for period in (0.001, 0.005):
        stream = SetPointStream(controller, REST, period=period, max_joint_acceleration=100)
        ends.append(run(stream, [REST], [UP] * 20, round(0.05 / period))[-1])
    assert (ends[0] - ends[1]).abs().max() < 2e-3 * (ends[0] - REST).abs().max()


@always_on_cuda
@slow
def test_each_arm_has_its_own_limits_on_any_backend(panda, backend, device):
    own = PerEnv(torch.tensor([1.0, 4.0], device=device))
    controller = ActionController(panda, backend, device, max_joint_acceleration=own)
    q = REST.expand(2, 7).to(device, torch.float64)
    stream = SetPointStream(controller, q, period=0.01, drive_lag=0.01)
    path = run(stream, [q] * 2, [UP.expand(2, 6).to(device)] * 2, 5).cpu()
    reached = path.diff(n=2, dim=0).abs().amax((0, 2)) / 0.01**2
    assert reached.tolist() == pytest.approx([1, 4], rel=0.01)


def test_bad_input_is_named(panda):
    plain = ActionController(panda)

    def made(controller=plain, q=REST, **options):
        return SetPointStream(controller, q, **{"period": 0.001, **LIMITS, **options})

    for call, words in [
        (lambda: SetPointStream(plain, REST, period=0.001), "give the robot's as max_joint_acc"),
        (lambda: made(max_jerk=1), "max_joint_jerk"),
        (lambda: made(max_joint_jerk=-1), "max_joint_jerk must be a positive number"),
        (lambda: made(period=0), "period must be a positive number"),
        (lambda: made(timeout=math.nan), "timeout must be a positive number"),
        (lambda: made(drive_lag=[0.1] * 3), "drive_lag has 3 numbers"),
        (lambda: made(controller="arm.json"), "must be an ActionController"),
        (lambda: made(q=REST * math.nan), "q must be finite"),
        (lambda: made(q=REST.tolist()), "q must be a torch.Tensor"),
        (lambda: made(max_joint_jerk=PerEnv(torch.ones(3))), "PerEnv for 3 arms"),
        (lambda: made().act(REST, torch.zeros(7)), r"action has shape \(7,\)"),
        (lambda: made().act(REST[None], UP), r"made for the shape \(7,\)"),
    ]:
        with pytest.raises(EEControlError, match=words):
            call()


@slow
def test_it_refuses_torques_and_obstacles(panda):
    for options, words in [
        ({"mode": "osc_ee_delta_pose"}, "In a torque mode"),
        ({"obstacles": [Plane((0, 0, -0.01))]}, "cannot go with obstacles"),
    ]:
        with pytest.raises(EEControlError, match=words):
            SetPointStream(ActionController(panda, "torch", **options), REST, period=1, **LIMITS)
