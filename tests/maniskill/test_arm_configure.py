"""Changing a live arm, and values that differ between environments, by the simulator's measure."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from mani_skill.utils.structs import Pose

import ee_control.maniskill as plugin
from benchmarks.reference import errors, landed, split_pose
from ee_control import EEControlError, PerEnv
from ee_control.backends.fused import cpu, cuda
from ee_control.maniskill import release
from tests.support import robots
from tests.support.gpu import always_on_cuda, no_synchronisation
from tests.support.selection import sampled, slow
from tests.support.sim import (
    arm_action,
    arm_of,
    drive_targets,
    hand_at_drive_targets,
    needs_release,
    place_arm,
    stock_goal,
    with_gripper,
)

pytestmark = sampled(make="many on cpu")

needs_alpha = needs_release("3.0.0b22", "delta_solver_config")


def tools_for(env):
    turns = torch.tensor([1.0, 0, 0, 0]) + 0.2 * torch.randn(env.num_envs, 4)
    return torch.cat([0.08 * torch.rand(env.num_envs, 3), turns], dim=1).to(env.device)


def forbid_compiling(monkeypatch):
    for module in (cpu, cuda):
        monkeypatch.setattr(module, "launcher", None)


def assert_the_tool_lands(env, arm, tools):
    turns = torch.nn.functional.normalize(tools[:, 3:], dim=1)
    expected = arm.ee_link.pose * Pose.create_from_pq(tools[:, :3], turns)
    assert np.max(errors(split_pose(arm.ee_pose.raw_pose), split_pose(expected.raw_pose))) < 1e-5
    action = arm_action(arm, 0.5)
    goal = split_pose(stock_goal(arm, action))
    arm.set_action(action)
    assert landed(*errors(hand_at_drive_targets(env), goal)).all()


@always_on_cuda
def test_each_environment_has_the_tool_that_was_last_written(make, backend, launches, monkeypatch):
    plugin.configure(backend)
    env = make()
    arm, tools = arm_of(env), tools_for(env)
    arm.configure(tool_offset=PerEnv(tools))
    assert_the_tool_lands(env, arm, tools)
    forbid_compiling(monkeypatch)
    monkeypatch.setattr(arm._adapter, "prepare", None)
    for _ in range(3):
        tools.copy_(tools_for(env))
        assert_the_tool_lands(env, arm, tools)
    action = arm_action(arm)
    launches.clear()
    with no_synchronisation() if env.device.type == "cuda" else nullcontext():
        tools.mul_(0.5)
        arm.set_action(action)
    assert len(launches) == (backend == "fused")


@slow
def test_a_curriculum_of_workspaces_confines_each_hand(make_many):
    env = make_many()
    arm, floors = arm_of(env), torch.tensor([0.15, 0.2, 0.25], device=env.device)
    boxes = torch.tensor([[-1.0] * 3, [1.0] * 3], device=env.device).repeat(3, 1, 1)
    arm.configure(workspace=PerEnv(boxes))
    down = with_gripper(torch.tensor([[0, 0, -1.0, 0, 0, 0]] * 3, device=env.device))
    for lowered in (0.0, 0.04, 0.08, 0.12):
        boxes[:, 0, 2] = floors - lowered
        for _ in range(50):
            env.step(down)
        assert torch.allclose(arm.ee_pose_at_base.p[:, 2], floors - lowered, atol=5e-4)


@slow
def test_a_bad_tool_stops_its_own_environment_and_no_longer_than_it_is_bad(make_many):
    env = make_many("pd_ee_target_delta_pose")
    arm, tools = arm_of(env), tools_for(env)
    arm.configure(tool_offset=PerEnv(tools))
    tools[1, 0] = math.nan
    assert env.reset(seed=0)[0].isfinite().all()
    arm.set_action(arm_action(arm))
    assert arm.diagnostics.invalid.tolist() == [False, True, False]
    assert torch.equal(drive_targets(arm)[1], arm.qpos[1].cpu())
    tools[1, 0] = 0.0
    arm.set_action(arm_action(arm))
    assert not arm.diagnostics.invalid.any()


@slow
def test_a_new_number_compiles_nothing(make_one, monkeypatch):
    env = make_one()
    arm = arm_of(env)
    arm.configure(tool_offset=(0, 0, 0.1), axis_weights=(1, 1, 1, 1, 1, 0), limit_margin=0.1)
    forbid_compiling(monkeypatch)
    tools = tools_for(env)
    arm.configure(tool_offset=tools[0], axis_weights=(1,) * 6, limit_margin=0.0, max_iterations=20)
    assert_the_tool_lands(env, arm, tools)
    arm.configure(tool_offset=None, axis_weights=None, limit_margin=None)
    assert_the_tool_lands(env, arm, torch.tensor([[0.0, 0, 0, 1, 0, 0, 0]]))


@slow
def test_an_axis_that_the_environment_freed_can_be_controlled_again(make_one):
    plugin.configure(axis_weights=(1, 1, 1, 0, 0, 0))
    env = make_one()
    arm_of(env).configure(axis_weights=(1,) * 6)
    assert_the_tool_lands(env, arm_of(env), torch.tensor([[0.0, 0, 0, 1, 0, 0, 0]]))


def test_it_keeps_the_other_settings_and_lasts_in_that_environment_alone(make):
    plugin.configure("torch", max_joint_step=0.01)
    env, other = make(), make()
    tools = tools_for(env)
    arm_of(env).configure(tool_offset=PerEnv(tools))
    arm_of(env).set_action(arm_action(arm_of(env)))
    change = (drive_targets(arm_of(env)) - arm_of(env).qpos.cpu()).abs().max()
    assert change == pytest.approx(0.01, abs=1e-6)
    arm_of(env).configure(max_joint_step=1.0)
    env.reset(seed=1, options={"reconfigure": True})
    tools.copy_(tools_for(env))
    assert_the_tool_lands(env, arm_of(env), tools)
    assert torch.equal(arm_of(other).ee_pose.p, arm_of(other).ee_link.pose.p)
    if make.many and release.is_before("3.0.0b20"):
        pytest.skip("the rest changes the mode, which this release's GPU simulation refuses")
    env.agent.set_control_mode("pd_ee_target_delta_pose")
    env.agent.controller.reset()
    assert_the_tool_lands(env, arm_of(env), tools)


@slow
def test_two_robots_of_a_task_carry_different_tools(make):
    # ManiSkill 3.0.0b9 never places the task's default pair, which then start inside each other.
    env = make(task="TwoRobotPickCube-v1", robot_uids=("panda", "panda"))
    arms = [arm_of(agent) for agent in env.agent.agents]
    for arm, length in zip(arms, (0.05, 0.15)):
        arm.configure(tool_offset=(0, 0, length))
    env.reset(seed=0, options={"reconfigure": True})
    arms = [arm_of(agent) for agent in env.agent.agents]
    before = [arm.ee_pose.p.clone() for arm in arms]
    turn = with_gripper(torch.tensor([[0, 0, 0, 0, 1.0, 0]] * env.num_envs, device=env.device))
    for _ in range(5):
        env.step(dict.fromkeys(env.agent.agents_dict, turn))
    for arm, start, length in zip(arms, before, (0.05, 0.15)):
        assert torch.allclose(
            (arm.ee_pose.p - arm.ee_link.pose.p).norm(dim=1).cpu(), torch.tensor(length), atol=1e-5
        )
        assert (arm.ee_pose.p - start).norm(dim=1).max() < 0.005  # It turns about its own tool.


@pytest.mark.parametrize("mode", ["pd_ee_target_delta_pose", "pd_ee_delta_pose"])
def test_a_new_tool_does_not_jerk_an_arm_that_has_a_goal(make, mode):
    plugin.configure("torch", hold=True)
    env = make(mode)
    arm, still = arm_of(env), torch.zeros(env.num_envs, 6)
    for tool in ((0, 0, 0.2), PerEnv(tools_for(env)), None):
        arm.set_action(still)
        arm.configure(tool_offset=tool)
        arm.set_action(still)
        assert (drive_targets(arm) - arm.qpos.cpu()).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tool_ofset": (0, 0, 1)}, "Did you mean 'tool_offset'"),
        ({"limit_margin": 3.0}, "limit_margin is 3"),
        ({"tips": ["panda_hand"]}, "action space"),
        ({"preset": "maniskill_gpu"}, "'max_joint_step' needs preset='accurate'"),
        ({"tool_offset": PerEnv(torch.zeros(4, 3))}, r"shape \(4, 3\).*each of the 1 environ"),
        ({"tool_offset": PerEnv(torch.zeros(1, 3).double())}, r"float64.*torch\.float32"),
    ],
)
def test_wrong_settings_change_nothing(make_one, settings, words):
    plugin.configure("torch")
    arm, action = arm_of(make_one()), torch.ones(1, 6)
    arm.configure(max_joint_step=0.02)
    arm.set_action(action)
    before = drive_targets(arm)
    with pytest.raises(EEControlError, match=words):
        arm.configure(workspace=((0, 0, 0), (0.1, 0.1, 0.1)), **settings)
    arm.set_action(action)
    assert torch.equal(drive_targets(arm), before)


def test_the_modules_configure_points_to_the_arms():
    with pytest.raises(EEControlError, match=r'\["arm"\]\.configure\(tool_offset=PerEnv'):
        plugin.configure(tool_offset=PerEnv(torch.zeros(3, 3)))


def test_conversions_use_each_environments_values(make_many):
    plugin.configure("torch")
    env = make_many()
    arm, tools = arm_of(env), tools_for(env).requires_grad_()
    margins = torch.tensor([0.0, 0.1, 0.2], device=env.device)
    arm.configure(tool_offset=PerEnv(tools), limit_margin=PerEnv(margins))
    arm.config.rot_lower = torch.tensor([[-0.05], [-0.1], [-0.2]], device=env.device)
    if hasattr(arm.config, "delta_solver_config"):
        arm.config.delta_solver_config["alpha"] = [[0.5], [0.75], [1.0]]
    actions = torch.stack([arm_action(arm, 0.4), arm_action(arm, 0.4)])
    targets = plugin.action_to_joint_targets(env, actions)
    back = plugin.joint_targets_to_action(env, targets.detach())
    assert torch.allclose(back.action, actions, atol=5e-3) and not back.saturated.any()
    assert torch.autograd.grad(targets.sum(), tools)[0][:, :3].abs().amax(1).min() > 1e-3
    arm.set_action(actions[1])
    assert torch.allclose(drive_targets(arm), targets[1].cpu(), atol=1e-5)


@slow
@needs_alpha
@pytest.mark.parametrize("preset", ["accurate", "maniskill_gpu"])
@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_stocks_alpha_lifts_each_hand_by_its_own_share(make_many, preset, kind):
    plugin.configure(preset=preset)
    shares, lifts = [[0.25], [0.5], [0.75], [1.0]], []
    for stock in (True, False):
        env = make_many(stock=stock, num_envs=4)
        place_arm(env, robots.PANDA_REST)
        arm, alpha = arm_of(env), (torch.tensor if stock else kind)([x[:] for x in shares])
        alpha = alpha.to(env.device) if isinstance(alpha, torch.Tensor) else alpha
        arm.config.delta_solver_config["alpha"] = alpha
        for first in (0.25, 0.1):
            alpha[0][0] = first
            arm.set_action(torch.tensor([[0, 0, 0.5, 0, 0, 0]] * 4, device=env.device))
            lifts.append(
                hand_at_drive_targets(env)[0][:, 2] - arm.ee_pose_at_base.p[:, 2].cpu().numpy()
            )
    assert np.allclose(lifts[2:], lifts[:2], atol=1e-5 if preset == "maniskill_gpu" else 1e-3)
    assert np.allclose(
        lifts[2:], 0.05 * np.array([[0.25, 0.5, 0.75, 1], [0.1, 0.5, 0.75, 1]]), atol=1e-3
    )


@needs_alpha
@pytest.mark.parametrize("alpha", [torch.ones(2, 1), [[1.0], [1.0, 2.0]], "1", -1, [1.0] * 6])
def test_a_wrong_alpha_is_named(make_one, alpha):
    arm = arm_of(make_one())
    arm.config.delta_solver_config["alpha"] = alpha
    with pytest.raises(EEControlError, match=r"alpha must be.*\(num_envs, joints\)"):
        arm.set_action(torch.zeros(1, 6))


@slow
@pytest.mark.parametrize("width", [1, 3])
def test_each_environment_turns_by_its_own_rot_lower(make_many, width, monkeypatch):
    env = make_many()
    arm = arm_of(env)
    arm.config.rot_lower = -0.2 * torch.rand(3, width).to(env.device)
    for change in (lambda x: x, lambda x: x.mul_(0.5), lambda x: x.clone(), lambda x: x.mul_(3)):
        arm.config.rot_lower = change(arm.config.rot_lower)
        action = arm_action(arm)
        goal = split_pose(stock_goal(arm, action))
        arm.set_action(action)
        assert arm._adapter.route.name == "kernel"
        assert landed(*errors(hand_at_drive_targets(env), goal)).all()
        forbid_compiling(monkeypatch)
