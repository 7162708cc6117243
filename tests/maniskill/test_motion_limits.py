"""``max_joint_acceleration`` and ``max_joint_jerk``, judged by PhysX's drive targets."""

import math
from types import SimpleNamespace

import pytest
import torch

import ee_control.maniskill as plugin
from benchmarks.jerk import share_of_limits
from ee_control import ActionController, EEControlError, JerkLimiter, PerEnv, Plane
from ee_control.maniskill.simulator import drives
from tests.maniskill.test_continuous_joints import fetch_with
from tests.maniskill.test_export import play, replay
from tests.support.gpu import Operations, always_on_cuda
from tests.support.selection import sampled, slow
from tests.support.sim import (
    arm_action,
    arm_of,
    drive_targets,
    needs_release,
    set_qpos,
    with_gripper,
)

pytestmark = sampled(make="many on cpu")

GOOGLE = {"max_joint_velocity": 1.5, "max_joint_acceleration": 2.0, "max_joint_jerk": 50.0}
"""SimplerEnv's for its Google robot."""
TARGET = "pd_ee_target_delta_pose"
ROUNDING = 1.02  # Of a float32 under 4 rad, in the third difference at 100 Hz.


def watch(env):
    """A list that gets the arm's drive targets in PhysX, for each substep."""
    arm, seen = arm_of(env), []
    joints = [joint._objs for joint in arm.joints]

    def record():
        seen.append(torch.tensor([[x.drive_target[0] for x in own] for own in joints]).T)

    env._after_simulation_step = record
    return seen


def act(env, action, steps=1):
    whole = torch.zeros(env.num_envs, *env.agent.controller.single_action_space.shape)
    whole[:, : action.shape[-1]] = action.cpu()
    for _ in range(steps):
        env.step(whole.to(env.device))


def shares(seen, limits=GOOGLE, period=0.01):
    return share_of_limits(torch.stack(seen), list(limits.values()), period)


@pytest.mark.parametrize(
    ("mode", "robot"),
    [
        ("pd_ee_delta_pose", "panda"),
        (TARGET, "panda"),
        pytest.param("pd_ee_delta_pos", "fetch", marks=needs_release("3.0.0b22", "Fetch's root")),
    ],
)
def test_under_any_actions_the_drive_targets_keep_the_limits(make, mode, robot):
    plugin.configure(**GOOGLE)
    env = make(mode, robot_uids=robot)
    arm, seen = arm_of(env), watch(env)
    seen += [arm.qpos.cpu()] * 3
    for turn in range(20):
        action = arm_action(arm, 1.5)
        if turn % 7 == 3 and make.many:
            action[1] = math.nan
        act(env, action, 1 + turn % 6)
    assert min(shares(seen)[1:]) > 0.9 and max(shares(seen)) < ROUNDING
    lower, upper = (
        torch.tensor(x) for x in (arm._adapter.arm.chain.lower, arm._adapter.arm.chain.upper)
    )
    assert ((lower - 1e-6 <= torch.stack(seen)) & (torch.stack(seen) <= upper + 1e-6)).all()


@needs_release("3.0.0b10", "the Panda's absolute mode")
@slow
def test_the_google_robots_limits_at_3_hz_are_reached_and_are_the_limiters(make):
    plugin.configure(**GOOGLE, max_joint_step=math.inf)
    env = make("pd_ee_pose", sim_config={"sim_freq": 102, "control_freq": 3})
    arm, seen, limiter = arm_of(env), watch(env), JerkLimiter(*GOOGLE.values(), period=1 / 102)
    state, expected = limiter.reset(arm.qpos.cpu()), []
    for y in [0.5] * 6 + [-0.5] * 14:
        goal = torch.tensor([0.2, y, 0.3, math.pi, 0, -2 * y])
        act(env, goal)
        for _ in range(34):
            q, state = limiter.step(arm._target_qpos.cpu(), state)
            expected.append(q)
    assert (torch.stack(seen) - torch.stack(expected)).abs().max() < 1e-5
    assert 0.99 < min(shares(seen, period=1 / 102)) <= max(shares(seen, period=1 / 102)) < ROUNDING
    assert (arm.ee_pose_at_base.p.cpu() - goal[:3]).abs().max() < 1e-3


@slow
def test_a_slow_start_does_not_count_as_a_contact(make):
    plugin.configure(max_joint_acceleration=0.3)
    env = make(TARGET)
    start = arm_of(env).ee_pose_at_base.p.cpu()
    act(env, torch.tensor([0, 0.5, 0.25]), 5)
    act(env, torch.zeros(3), 70)
    moved = arm_of(env).ee_pose_at_base.p.cpu() - start
    assert (moved - torch.tensor([0, 0.25, 0.125])).abs().max() < 1e-3


@always_on_cuda
def test_a_substep_is_one_launch_and_each_environment_has_its_own_limits(
    make_many, launches, monkeypatch
):
    env = make_many()
    arm, seen, own = arm_of(env), watch(env), torch.tensor([0.5, 2, 4], device=env.device)
    arm.configure(max_joint_acceleration=PerEnv(own))
    seen += [arm.qpos.cpu()] * 2
    act(env, torch.tensor([0, 1.0, 1]), 2)
    reached = torch.stack(seen).double().diff(n=2, dim=0).abs().amax((0, 2)) / 0.01**2
    assert reached.tolist() == pytest.approx([0.5, 2, 4], rel=0.01)

    launches.clear()
    with monkeypatch.context() as patch, Operations() as operations:
        patch.setattr(drives, "apply_targets", lambda _: None)  # PhysX's stand-in uses torch.
        arm.before_simulation_step()
    assert len(launches) == 1 and set(operations.names) <= {"new_empty", "as_strided"}

    own[1] = math.nan
    act(env, torch.tensor([0, 1.0, 1]), 10)
    assert arm.diagnostics.invalid.tolist() == [False, True, False]
    assert (seen[-1] != seen[-2]).any(1).tolist() == [True, False, True]


@needs_release("3.0.0b22", "the controller's saved state")
def test_the_motion_is_restored_and_reset_with_its_environment(make_many):
    plugin.configure(**GOOGLE)
    env, up = make_many(), torch.tensor([0.1, 0.1, 1, 0.1, 0, 0])  # A flat state has no held axes.
    arm, seen = arm_of(env), watch(env)
    act(env, up, 6)
    saved, flat = env.get_state_dict(), env.get_state()
    act(env, up, 2)
    expected = torch.stack(seen[-10:])
    for restore in (lambda: env.set_state_dict(saved), lambda: env.set_state(flat)):
        act(env, -up, 4)
        restore()
        act(env, up, 2)
        assert (torch.stack(seen[-10:]) - expected).abs().max() < 1e-4

    env.reset(options={"env_idx": torch.tensor([1], device=env.device)})
    placed = arm.qpos.cpu()
    act(env, up)
    assert (seen[-5][1] - placed[1]).abs().max() < 6e-5  # One substep's jerk, from rest.
    assert (seen[-5][0] - seen[-6][0]).abs().max() > 1e-3
    assert max(shares([x[[0, 2]] for x in seen[-15:]])) < ROUNDING


@slow
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", TARGET])
def test_move_to_pose_arrives_under_low_limits(make, mode):
    plugin.configure(**GOOGLE)
    env = make(mode)
    goal = arm_of(env).ee_pose.raw_pose.clone()
    goal[:, :3] += goal.new_tensor([-0.1, 0.2, 0.1])
    assert plugin.move_to_pose(env, goal).arrived.all()


def test_placing_the_joints_restarts_the_set_points_there(make):
    plugin.configure(**GOOGLE)
    env = make()
    seen = watch(env)
    act(env, torch.ones(3), 4)
    set_qpos(env, env.agent.robot.get_qpos().cpu() - 0.2 * torch.eye(9)[0])
    placed = arm_of(env).qpos.cpu()
    act(env, torch.zeros(3))
    assert (torch.stack(seen[-5:]) - placed).abs().max() < 1e-5


def test_it_can_be_turned_on_and_off_while_running(make):
    env = make()
    arm, seen = arm_of(env), watch(env)
    for limit in (2.0, None, 2.0):
        arm.configure(max_joint_acceleration=limit)
        q = arm.qpos.cpu()
        act(env, torch.tensor([0, 1.0, 0]))
        if limit:
            assert (seen[-5] - q).abs().max() == pytest.approx(2e-4, rel=0.01)
        else:
            assert torch.equal(seen[-5], arm._target_qpos.cpu())


@needs_release("3.0.0b22", "stock's present solver")
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", TARGET])
@slow
def test_a_saved_controllers_step_ends_at_the_simulators_set_points(make_one, mode, tmp_path):
    plugin.configure(**GOOGLE)
    controller, calls, expected = play(make_one(mode), 30)
    controller.save(tmp_path / "arm.json")
    loaded = ActionController.load(tmp_path / "arm.json")
    assert (replay(loaded, *calls) - expected).abs().max() < 1e-5


@slow
def test_the_torch_backend_does_the_same(make_many):
    ends = []
    for backend in ("fused", "torch"):
        plugin.configure(backend, **GOOGLE)
        env = make_many()
        act(env, torch.ones(6), 4)
        ends.append(drive_targets(arm_of(env)))
    assert (ends[0] - ends[1]).abs().max() < 1e-4


@slow
def test_a_replaced_setter_gets_each_substeps_set_points(make):
    plugin.configure(**GOOGLE)
    env = make()
    arm, seen, given = arm_of(env), watch(env), []
    arm.set_drive_targets = lambda x, real=arm.set_drive_targets: (given.append(x.cpu()), real(x))
    with pytest.warns(UserWarning, match="set_drive_targets is replaced"):
        env.step(with_gripper(arm_action(arm)))
    assert len(given) == 5 and torch.equal(torch.stack(given), torch.stack(seen))


def test_what_would_break_the_limits_or_their_own_promise_is_refused(make_one):
    arm = arm_of(make_one())
    for others, words in [
        ({"obstacles": [Plane((0, 0, -0.01))]}, "cannot go with obstacles"),
        ({"preset": "maniskill_gpu"}, "needs preset='accurate'"),
    ]:
        with pytest.raises(EEControlError, match=words):
            arm.configure(max_joint_jerk=50, **others)
    arm.config.interpolate = True
    with pytest.raises(EEControlError, match="cannot honour max_joint_jerk with interpolate"):
        arm.configure(max_joint_jerk=50)
    plugin.configure(max_joint_jerk=50)
    with pytest.raises(EEControlError, match="cannot honour max_joint_jerk"):
        make_one("osc_ee_delta_pose")


@slow
@needs_release("3.0.0b22", "Sim2RealEnv and Fetch's root link")
def test_so_are_sim2real_and_joints_that_wrap(make_one):
    from mani_skill.envs.sim2real_env import Sim2RealEnv

    env = make_one()
    arm_of(env).configure(**GOOGLE)
    with pytest.raises(EEControlError, match="SetPointStream"):
        Sim2RealEnv._step_action(SimpleNamespace(base_sim_env=env), torch.zeros(7))
    env = make_one("pd_joint_pos", "Empty-v1", robot_uids=fetch_with())
    env.agent.set_control_mode("pd_ee_delta_pose")
    with pytest.raises(EEControlError, match="jumps at"):
        arm_of(env).configure(**GOOGLE)
