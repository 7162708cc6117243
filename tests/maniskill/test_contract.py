"""A drop-in keeps what stock's actions mean and what other code reads from the controller."""

from importlib import import_module

import gymnasium as gym
import numpy as np
import pytest
import sapien
import torch
from mani_skill.agents.controllers import PDEEPosController, PDEEPoseController

import ee_control.maniskill as plugin
from benchmarks.reference import errors, landed, split_pose
from ee_control import EEControlError
from ee_control.cli import demo
from ee_control.maniskill import release
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import (
    MODES,
    arm_action,
    arm_of,
    drive_targets,
    hand_at_drive_targets,
    needs_release,
    panda_with,
    place_arm,
    set_qpos,
    stock_goal,
    with_gripper,
)

pytestmark = sampled(make="many on cpu")

FRAMES = [
    *((mode, "body_translation") for mode in ("pd_ee_delta_pos", "pd_ee_target_delta_pos")),
    *(
        (mode, frame)
        for mode in ("pd_ee_delta_pose", "pd_ee_target_delta_pose")
        for frame in (
            "body_translation:root_aligned_body_rotation",
            "root_translation:body_aligned_body_rotation",
            "body_translation:body_aligned_body_rotation",
        )
    ),
]


def assert_follows_stocks_goals(env, size=1.3):
    """Over a few steps, the drive targets put the simulated hand where stock's code aims it."""
    arm = arm_of(env)
    action = arm_action(arm, size)
    for sign in (1, -1, -1):
        action = sign * action if arm.config.use_delta else action
        goal, given = stock_goal(arm, action), action.clone()
        arm.set_action(action)
        assert torch.equal(action, given)
        assert landed(*errors(hand_at_drive_targets(env), split_pose(goal))).all()
        assert np.max(errors(split_pose(arm._target_pose.raw_pose), split_pose(goal))) < 1e-5
        env.step(None)


def skip_unless_stock_has(fields):
    if release.is_before("3.0.0b22") and {"root_link_name", "delta_solver_config"} & set(fields):
        pytest.skip("this config field came in ManiSkill 3.0.0b22")


def custom(make, mode="pd_ee_delta_pose", **fields):
    env = make(mode, "Empty-v1", robot_uids=panda_with(**fields))
    env.agent.robot.set_pose(sapien.Pose([0.3, -0.2, 0.5], [0.8, 0, 0, 0.6]))
    place_arm(env, robots.near_rest(env.num_envs, 0.05))
    return env


@always_on_cuda
def test_the_headline_runs_on_the_fused_kernel(make_many):
    arguments = release.state_only_arguments()
    env = gym.make(
        "PickCube-v1", obs_mode="state", control_mode="pd_ee_delta_pose", num_envs=16, **arguments
    )
    env.reset(seed=0)
    env.action_space.seed(0)
    arm, (lower, upper) = arm_of(env.unwrapped), robots.limits(robots.panda())
    for _ in range(200):
        observation = env.step(env.action_space.sample())[0]
        assert torch.equal(drive_targets(arm), arm.diagnostics.q.cpu().clamp(lower, upper))
    assert (arm.backend, release.is_gpu_sim(arm.scene)) == ("fused", True)
    assert observation.shape == (16, 42)
    assert observation.isfinite().all()
    env.close()


@pairwise
@always_on_cuda
@pytest.mark.parametrize("mode", MODES)
@sampled("mode", make="many on cpu")
def test_every_mode_means_what_stocks_does(make, backend, mode):
    plugin.configure(backend)
    env = make(mode)
    assert arm_of(env).backend == backend
    assert_follows_stocks_goals(env)


@slow
@pairwise
@pytest.mark.parametrize(("mode", "frame"), FRAMES)
def test_every_frame_on_a_moved_and_turned_base(make, mode, frame):
    assert_follows_stocks_goals(custom(make, mode, frame=frame))


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"pos_lower": [-0.01, -0.02, 0.0], "pos_upper": [0.05, 0.02, 0.03]}, 1.3),
        ({"rot_lower": -0.25, "rot_upper": 0.05}, 1.3),
        ({"normalize_action": False, "use_target": True}, 0.05),
        ({"ee_link": "panda_link7"}, 0.5),
        ({"ee_link": "panda_leftfinger"}, 0.5),
        ({"root_link_name": "panda_link1"}, 0.05),
        ({"joint_names": [f"panda_joint{i}" for i in (7, 2, 1, 4, 6, 5)]}, 0.2),
    ],
    ids=["bounds", "rot_lower", "unnormalised", "link", "held finger", "root", "some joints"],
)
def test_config_fields_are_honoured(make, fields, size):
    skip_unless_stock_has(fields)
    env = make(task="Empty-v1", robot_uids=panda_with(**fields))
    q = robots.PANDA_REST + torch.tensor([0.0, 0.3, 0.5, 0.0, 0.4, 0.0, 0.0])
    set_qpos(env, torch.cat([q, torch.tensor([0.02, 0.02])]).repeat(env.num_envs, 1))
    env.agent.controller.reset()
    assert_follows_stocks_goals(env, size)


def test_a_positive_rotation_action_turns_the_hand_the_negative_way(make):
    env = custom(make, rot_lower=[-0.1, -0.1, -0.2])
    arm = arm_of(env)
    before = split_pose(arm.ee_pose_at_base.raw_pose)[1]
    arm.set_action(torch.tensor([[0.0, 0, 0, 0, 0, 1]] * env.num_envs))
    turn = (hand_at_drive_targets(env)[1] * before.inv()).as_rotvec()
    assert np.abs(turn - [0, 0, -0.2]).max() < 1e-4


@slow
def test_an_absolute_position_holds_the_orientation(make):
    env = custom(make, "pd_ee_delta_pos", use_delta=False, normalize_action=False)
    arm = arm_of(env)
    action, before = arm_action(arm), arm.ee_pose_at_base
    goal = torch.cat([action, before.q], dim=1)
    arm.set_action(action)
    assert landed(*errors(hand_at_drive_targets(env), split_pose(goal))).all()
    assert torch.equal(arm.compute_target_pose(before, action).raw_pose, goal)


@slow
@needs_release("3.0.0b22", "delta_solver_config")
def test_alpha_scales_the_change_and_type_changes_nothing(make):
    env = make()
    arm = arm_of(env)
    action, changes = arm_action(arm), []
    for solver in ({}, {"type": "pseudo_inverse", "alpha": 1.0}, {"alpha": 0.25}):
        # Stock reads its config at every step, so changing it on a live controller must work.
        arm.config.delta_solver_config = solver
        arm.set_action(action)
        changes.append(drive_targets(arm) - arm.qpos.cpu())
    assert torch.equal(changes[1], changes[0])
    assert torch.allclose(changes[2], 0.25 * changes[0], atol=1e-6)
    missed = errors(hand_at_drive_targets(env), split_pose(stock_goal(arm, action)))[0]
    assert np.abs(arm.diagnostics.position_error.cpu().numpy() - missed).max() < 1e-5


@slow
def test_the_limits_of_the_solvers_urdf_apply(make, tmp_path):
    narrow = tmp_path / "narrow.urdf"
    narrow.write_text(robots.PANDA_URDF.read_text().replace('upper="2.8973"', 'upper="0.02"', 1))
    env = custom(make, urdf_path=str(narrow))
    for _ in range(5):
        env.step(torch.tensor([[0.0, 1, 0, 0, 0, 0, 1]] * env.num_envs))
    assert drive_targets(arm_of(env))[:, 0].tolist() == pytest.approx([0.02] * env.num_envs)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"ee_link": "panda_hand_tpc"}, "'panda_hand_tpc'. Did you mean 'panda_hand_tcp'"),
        ({"root_link_name": "torso"}, "base link 'torso'.*'panda_link0'"),
        ({"frame": "ee"}, "frame 'ee'.*'root_translation:root_aligned_body_rotation'"),
        ({"delta_solver_config": {"type": "lm"}}, "type 'lm'.*'pseudo_inverse'"),
        ({"delta_solver_config": {"alpha": -1}}, "alpha must be"),
        ({"joint_names": ["panda_finger_joint1"]}, "None of the controlled joints"),
    ],
)
def test_wrong_config_fields_are_named(make_one, fields, words):
    skip_unless_stock_has(fields)
    with pytest.raises(EEControlError, match=words):
        make_one(task="Empty-v1", robot_uids=panda_with(**fields))


def test_a_wrong_action_shape_is_named(make_one):
    with pytest.raises(EEControlError, match=r"shape \(1, 3\).*\(1, 6\)"):
        arm_of(make_one()).set_action(torch.zeros(1, 3))


@pytest.mark.parametrize("mode", MODES)
def test_spaces_drives_and_state_are_stocks(make, mode):
    ours, stock = make(mode), make(mode, stock=True)
    assert type(arm_of(stock)) in (PDEEPosController, PDEEPoseController)
    assert type(arm_of(ours)) is not type(arm_of(stock))
    assert isinstance(arm_of(ours), type(arm_of(stock)))
    assert ours.control_mode == mode
    # Where a config has no bound, as in some betas' pd_ee_pose, stock's is NaN.
    low, high = stock.action_space.low, stock.action_space.high
    np.testing.assert_equal(ours.action_space.low, np.where(np.isnan(low), -np.inf, low))
    np.testing.assert_equal(ours.action_space.high, np.where(np.isnan(high), np.inf, high))
    assert ours.single_observation_space.shape == (49 if "target" in mode else 42,)
    for a, b in zip(arm_of(ours).joints, arm_of(stock).joints):
        for gain in ("stiffness", "damping", "force_limit", "friction"):
            assert torch.equal(getattr(a, gain), getattr(b, gain))

    for _ in range(4):
        action = with_gripper(arm_action(arm_of(ours), 0.5))
        ours.step(action)
        stock.step(action)
        # The quaternion's sign too, since it is part of the observation.
        torch.testing.assert_close(arm_of(ours).get_state(), arm_of(stock).get_state())


def test_saved_state_restores_the_virtual_target_and_outlives_a_reset(make):
    env = make("pd_ee_target_delta_pose")
    arm = arm_of(env)
    env.step(with_gripper(arm_action(arm)))
    state, diagnostics = arm.get_state(), arm.diagnostics
    copies = state["target_pose"].clone(), diagnostics.q.clone()
    env.reset(seed=1)
    assert torch.equal(state["target_pose"], copies[0])
    assert torch.equal(diagnostics.q, copies[1])
    arm.set_state(state)
    arm.set_action(torch.zeros(env.num_envs, 6))
    assert landed(*errors(hand_at_drive_targets(env), split_pose(copies[0]))).all()


@needs_release("3.0.0b22", "this signature of compute_ik")
def test_stocks_solver_is_still_there_to_call(make):
    ours, stock = arm_of(make()), arm_of(make(stock=True))
    goal = ours.compute_target_pose(ours.ee_pose_at_base, 0.02 * arm_action(ours))
    answers = [
        arm.kinematics.compute_ik(goal, arm.articulation.get_qpos()) for arm in (ours, stock)
    ]
    assert torch.equal(*answers)
    assert torch.equal(ours.ee_pos, stock.ee_pos)
    assert ours.root_link.name == stock.root_link.name


@pytest.mark.skipif(not release.is_before("3.0.0b7"), reason="only ManiSkill 3.0.0b5 has these")
def test_the_oldest_release_never_reaches_fast_kinematics(make, monkeypatch):
    monkeypatch.setattr("mani_skill.agents.controllers.pd_ee_pose.fast_kinematics", None)
    env = custom(make, ee_link=None)
    arm = arm_of(env)
    assert arm.articulation.links[arm.ee_link_idx].name == "panda_link7"
    action = arm_action(arm)
    env.step(with_gripper(0 * action))
    arm.set_action(action)
    assert torch.allclose(arm.compute_ik(arm._target_pose, action), arm._target_qpos, atol=1e-4)


@pytest.mark.parametrize("mode", MODES)
def test_the_trajectory_converter_still_succeeds(make_one, mode):
    # Every release has the converter here, some by importing it.
    replay = import_module("mani_skill.trajectory.replay_trajectory")
    convert = getattr(replay, "action_conversion", replay).from_pd_joint_pos
    teacher, joint_actions = make_one(), []
    for step in range(demo.STEPS):
        action = demo.pick_action(teacher, step)
        action[:, 3:6] = 0
        action[:, :3] *= 0.8
        teacher.step(action)
        joint_actions.append(torch.cat([arm_of(teacher)._target_qpos[0], action[0, 6:]]).numpy())
    assert convert(mode, joint_actions, make_one("pd_joint_pos"), make_one(mode))["success"]
