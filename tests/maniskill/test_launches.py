"""``set_action`` works on the simulator's own buffers, and moves the gripper as stock does."""

import dataclasses
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from mani_skill.agents.robots import Panda

import ee_control.maniskill as plugin
from benchmarks.reference import errors, split_pose
from tests.support.gpu import Operations, always_on_cuda, no_synchronisation
from tests.support.selection import pairwise, sampled
from tests.support.sim import (
    MODES,
    all_drive_targets,
    arm_action,
    arm_of,
    drive_targets,
    needs_release,
    with_gripper,
)

pytestmark = sampled(make="many on cpu")


@always_on_cuda
@pytest.mark.parametrize("mode", MODES)
def test_the_arm_is_one_launch_and_so_is_the_whole_robot(make_many, launches, mode):
    env = make_many(mode)
    arm = arm_of(env)
    action = arm_action(arm)
    whole = with_gripper(action)
    env.agent.set_action(whole)
    arm.set_action(action)
    for step, given in ((arm.set_action, action), (env.agent.set_action, whole)):
        launches.clear()
        with Operations() as operations:
            step(given)
        assert len(launches) == 1
        assert set(operations.names) <= {"new_empty", "as_strided"}
        assert torch.equal(drive_targets(arm), arm.diagnostics.q.cpu())


@always_on_cuda
@pytest.mark.parametrize(
    "robot", ["panda", pytest.param("fetch", marks=needs_release("3.0.0b22", "Fetch's root link"))]
)
def test_the_whole_agent_never_waits_for_the_device(make_many, robot):
    env = make_many(robot_uids=robot)
    action = torch.rand(env.action_space.shape, device=env.device)
    env.agent.set_action(action)
    action[0] = math.nan
    with no_synchronisation() if action.is_cuda else nullcontext(), Operations() as operations:
        env.agent.set_action(action)
    assert operations.waiting == []
    assert arm_of(env).diagnostics.invalid.tolist() == [True, False, False]


def test_the_recorder_notices_a_write_through_a_mask_as_stock_makes_it():
    with Operations() as operations:
        torch.zeros(3, 2)[torch.ones(3, dtype=torch.bool)] = torch.ones(3, 2)
    assert operations.waiting


def panda_with_gripper(**fields):
    class Custom(Panda):
        @property
        def _controller_configs(self):
            configs = super()._controller_configs
            for mode in ("pd_ee_delta_pose", "pd_ee_target_delta_pose", "pd_joint_delta_pos"):
                configs[mode]["gripper"] = dataclasses.replace(configs[mode]["gripper"], **fields)
            return configs

    return Custom


MIMIC = {"panda_finger_joint1": {"joint": "panda_finger_joint2", "multiplier": 0.5, "offset": 0.01}}


@pairwise
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"normalize_action": False},
        {"use_delta": True},
        {"use_delta": True, "use_target": True},
        {"interpolate": True},
        pytest.param({"mimic": MIMIC}, marks=needs_release("3.0.0b21", "the mimic field")),
    ],
    ids=lambda fields: ",".join(fields),
)
def test_the_gripper_gets_the_targets_that_stock_gives_it(make, backend, fields):
    plugin.configure(backend)
    robot = panda_with_gripper(**fields)
    envs = [
        make(m, "Empty-v1", robot_uids=robot) for m in ("pd_ee_delta_pose", "pd_joint_delta_pos")
    ]
    for opening in 3 * torch.rand(4, envs[0].num_envs) - 1.5:
        seen = []
        for env in envs:
            action = torch.zeros(env.num_envs, env.single_action_space.shape[0])
            action[:, -1] = opening
            env.agent.set_action(action.to(env.device))
            env.agent.before_simulation_step()
            gripper = env.agent.controller.controllers["gripper"]
            targets = all_drive_targets(env.agent.robot)[:, 7:]
            seen.append((targets, gripper._target_qpos, gripper._start_qpos, gripper.get_state()))
        torch.testing.assert_close(*seen, rtol=0, atol=1e-7)


@needs_release("3.0.0b12", "interpolation")
def test_an_interpolated_gripper_moves_alike_on_both_paths(make_many):
    robot, openings = panda_with_gripper(interpolate=True), []
    for num_envs in (1, 2):
        env = make_many(task="Empty-v1", robot_uids=robot, num_envs=num_envs)
        for opening in (1.0, 1.0, 1.0, -1.0):
            env.step(with_gripper(torch.zeros(num_envs, 6), opening))
        openings.append(env.agent.robot.get_qpos()[0, -1].item())
    assert openings[0] > 0.005
    assert openings[1] == pytest.approx(openings[0], abs=2e-4)


def test_a_steps_results_can_be_saved_together(make, tmp_path):
    arm = arm_of(make("pd_ee_target_delta_pose"))
    arm.set_action(arm_action(arm))
    results = {**vars(arm.diagnostics), **arm.get_state()}
    torch.save(results, tmp_path / "step.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "step.pt"), results, rtol=0, atol=0, check_device=False
    )


def test_a_replaced_set_drive_targets_is_still_called(make):
    arm = arm_of(make())
    arm.set_action(arm_action(arm))
    before, received = drive_targets(arm), []
    arm.set_drive_targets = received.append
    arm.set_action(arm_action(arm))
    assert torch.equal(received[0], arm.diagnostics.q)
    assert torch.equal(drive_targets(arm), before)


def test_an_action_that_requires_grad_leaves_no_graph(make, backend):
    plugin.configure(backend)
    for robot in (panda_with_gripper(), panda_with_gripper(interpolate=True)):
        env = make("pd_ee_target_delta_pose", "Empty-v1", robot_uids=robot)
        action = torch.rand(env.num_envs, 7, device=env.device, requires_grad=True)
        # Past the agent, whose NaN check on one environment refuses any such tensor.
        for given in (action.half(), action):
            env.agent.controller.set_action(given)
        arm_of(env).set_action(action[:, :6])
        kept = [arm_of(env)._target_pose.raw_pose, *vars(arm_of(env).diagnostics).values()]
        for part in env.agent.controller.controllers.values():
            kept += [part._target_qpos, part._start_qpos]
        assert not any(x.requires_grad for x in (*kept, all_drive_targets(env.agent.robot)))


def test_steps_in_inference_mode_and_resets_outside_it(make):
    env = make("pd_ee_target_delta_pose")
    with torch.inference_mode():
        env.agent.set_action(torch.rand(env.num_envs, 7, device=env.device))
    env.agent.controller.reset()
    arm = arm_of(env)
    poses = arm.get_state()["target_pose"], arm.ee_pose_at_base.raw_pose
    assert np.max(errors(*map(split_pose, poses))) < 1e-5
