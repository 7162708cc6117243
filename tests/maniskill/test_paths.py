"""One environment and many behave alike, also when a command cannot be carried out."""

import math

import numpy as np
import pytest
import torch

import ee_control.maniskill as plugin
from benchmarks.reference import Reference, as_array, errors, landed, split_pose
from ee_control.cli import demo
from ee_control.maniskill import release
from tests.support import robots
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import (
    MODES,
    all_drive_targets,
    arm_action,
    arm_of,
    drive_targets,
    hand_at_drive_targets,
    needs_release,
    panda_with,
    place_arm,
    stock_goal,
    with_gripper,
)

pytestmark = sampled


@pytest.mark.parametrize("mode", MODES)
def test_both_paths_give_the_same_targets(make_many, mode):
    one, many = make_many(mode, num_envs=1), make_many(mode)
    assert (release.is_gpu_sim(one.scene), release.is_gpu_sim(many.scene)) == (False, True)
    for _ in range(10):
        q = robots.near_rest(3, 0.1)
        place_arm(many, q)
        place_arm(one, q[1:2])
        action = arm_action(arm_of(many), 0.7)
        arm_of(many).set_action(action)
        arm_of(one).set_action(action[1:2])
        assert (drive_targets(arm_of(one)) - drive_targets(arm_of(many))[1]).abs().max() < 1e-4


@slow
def test_picks_recorded_with_one_environment_replay_with_many(make_many):
    one, many = make_many(num_envs=1), make_many(num_envs=32)
    states, recordings = [], []
    for seed in range(32):
        one.reset(seed=seed)
        states.append(one.get_state())
        actions = []
        for step in range(demo.STEPS):
            actions.append(demo.pick_action(one, step))
            success = one.step(actions[-1])[-1]["success"]
        assert success
        recordings.append(torch.cat(actions))
    many.set_state(torch.cat(states).to(many.device))
    for action in torch.stack(recordings, dim=1):
        success = many.step(action)[-1]["success"]
    assert success.sum() >= 31


@pairwise
@needs_release("3.0.0b22", "delta_solver_config")
@pytest.mark.parametrize("solver", ["levenberg_marquardt", "pseudo_inverse"])
@pytest.mark.parametrize("mode", MODES)
def test_the_maniskill_gpu_preset_matches_stock(make_many, backend, mode, solver):
    plugin.configure(backend, preset="maniskill_gpu")
    ours, stock = (make_many(mode, num_envs=8, stock=flag) for flag in (False, True))
    for alpha in (1.0, 0.5):
        q = robots.near_rest(8)
        for env in (ours, stock):
            arm_of(env).config.delta_solver_config = {"type": solver, "alpha": alpha}
            place_arm(env, q)
        action = arm_action(arm_of(ours), 1.2)
        for env in (ours, stock):
            arm_of(env).set_action(action)
        assert (drive_targets(arm_of(stock)) - q).abs().max() > 0.05
        assert (drive_targets(arm_of(ours)) - drive_targets(arm_of(stock))).abs().max() < 1e-3


@pytest.mark.skipif(not release.is_before("3.0.0b22"), reason="for ManiSkill before 3.0.0b22")
@pytest.mark.parametrize("mode", MODES)
def test_the_maniskill_gpu_preset_follows_the_older_solvers(make_many, mode):
    plugin.configure(preset="maniskill_gpu")
    env, q = make_many(mode), robots.near_rest(3)
    arm = arm_of(env)
    place_arm(env, q)
    action = arm_action(arm, 1.2)
    goal, twist = stock_goal(arm, action), action.clone()
    arm.set_action(action)
    if not mode.startswith("pd_ee_delta"):
        # Stock iterates to the goal here, within a tolerance of its own.
        assert landed(*errors(hand_at_drive_targets(env), split_pose(goal))).all()
        return
    if release.is_before("3.0.0b7"):
        # Stock's own step needs fast_kinematics on a GPU, so this is its formula on Pinocchio.
        twist = as_array(arm._preprocess_action(twist))
        jacobian = Reference(robots.PANDA_URDF, robots.panda()).jacobian(q)[:, : twist.shape[1]]
        expected = q + torch.tensor(np.linalg.pinv(jacobian) @ twist[..., None])[..., 0]
    else:
        stock = make_many(mode, stock=True)
        place_arm(stock, q)
        arm_of(stock).set_action(action)
        expected = drive_targets(arm_of(stock))
    assert (drive_targets(arm) - expected).abs().max() < 1e-3


@needs_release("3.0.0b22", "the single step for absolute goals")
def test_the_maniskill_gpu_preset_aims_an_absolute_position_as_stock_does(make_many):
    plugin.configure(preset="maniskill_gpu")
    robot, targets = panda_with(use_delta=False, normalize_action=False), []
    for stock in (False, True):
        env = make_many("pd_ee_delta_pos", "Empty-v1", stock, robot_uids=robot)
        # The hand points nearly up, close to the identity orientation that stock aims at.
        place_arm(env, torch.tensor([0.0, 0.2, 0.1, -1.3, 3.0, 1.5, 0.9]))
        arm_of(env).set_action(arm_of(env).ee_pose_at_base.p)
        targets.append(drive_targets(arm_of(env)) - arm_of(env).qpos.cpu())
    assert targets[1].abs().max() > 0.05
    assert (targets[0] - targets[1]).abs().max() < 1e-3


@pytest.mark.parametrize("mode", MODES)
def test_out_of_reach_the_hand_stretches_and_settles_without_tilting(make, mode):
    env = make(mode)
    arm = arm_of(env)
    start = split_pose(arm.ee_pose_at_base.raw_pose)
    action = arm_action(arm, 0.0)
    action[:, 0] += 1
    path = []
    for _ in range(100):
        env.step(with_gripper(action))
        path.append(arm.ee_pos.clone())
    moved, tilted = errors(split_pose(arm.ee_pose_at_base.raw_pose), start)
    assert moved.min() > 0.15
    assert tilted.max() < np.radians(2)
    assert torch.stack(path[60:]).diff(dim=0).norm(dim=2).max() < 1e-3
    assert not arm.diagnostics.converged.any()


def test_interpolation_moves_alike_on_both_paths(make_many):
    ends = []
    for num_envs, interpolate in ((1, True), (2, True), (1, False)):
        robot = panda_with(interpolate=interpolate)
        env = make_many(task="Empty-v1", robot_uids=robot, num_envs=num_envs)
        place_arm(env, robots.PANDA_REST)
        for _ in range(5):
            env.step(torch.tensor([[0.0, 1, 1, 0, 0, 0, 1]] * num_envs))
        ends.append(arm_of(env).ee_pos[0].cpu())
    assert (ends[1] - ends[0]).norm() < 1e-3
    assert (ends[2] - ends[0]).norm() > 1e-2


@pairwise
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("columns", [slice(1, 2), slice(-1, None), slice(None)], ids=str)
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pos"])
def test_a_bad_action_holds_its_row_gripper_included(make_many, mode, columns, bad):
    env, untouched = make_many(mode), make_many(mode)
    arm, robot = arm_of(env), env.agent.robot
    action = with_gripper(arm_action(arm), -0.5)
    for each in (env, untouched):
        each.step(action)
    grip, state, q = all_drive_targets(robot)[1, 7:], arm.get_state(), arm.qpos[1]
    action[:, -1] = 1
    untouched.step(action)
    action[1, columns] = bad
    observation = env.step(action)[0]
    assert arm.diagnostics.invalid.tolist() == [False, True, False]
    assert torch.equal(all_drive_targets(robot)[1, :7], q)
    assert torch.allclose(all_drive_targets(robot)[1, 7:], grip, atol=1e-7)
    assert torch.allclose(
        all_drive_targets(robot)[::2], all_drive_targets(untouched.agent.robot)[::2]
    )
    assert observation.isfinite().all()
    for name, saved in state.items():
        assert torch.allclose(arm.get_state()[name][1], saved[1])


@needs_release("3.0.0b22", "a working Articulation.drive_velocities")
def test_a_bad_action_stops_a_mobile_base_too(make_many):
    env = make_many(robot_uids="fetch")
    action = torch.full(env.action_space.shape, 0.5)
    action[0] = math.nan
    assert env.step(action)[0].isfinite().all()
    moving = env.agent.robot.drive_velocities[:, :3].abs().sum(1) > 0
    assert moving.tolist() == [False, True, True]


def test_with_one_environment_nan_raises_as_in_stock_and_infinity_holds(make_one):
    env = make_one()
    with pytest.raises(ValueError, match="NaN"):
        env.step(torch.full((7,), math.nan))
    q = arm_of(env).qpos
    env.step(torch.full((7,), math.inf))
    assert torch.equal(drive_targets(arm_of(env)), q)
