"""The same as ``tests/test_memory.py``, for the tensors that reach a kernel inside ManiSkill."""

import pytest
import torch

import ee_control.maniskill as plugin
from ee_control import PerEnv
from ee_control.errors import InputError
from tests.support.odd_tensors import autograd_zero, each_unreadable, shrink
from tests.support.selection import sampled, slow
from tests.support.sim import all_drive_targets, arm_of

pytestmark = sampled(make="many on cpu")


def zeros(env, width):
    return torch.zeros(env.num_envs, width, device=env.device)


def test_autograds_zero_is_a_zero_action(make):
    plugin.configure(hold=False)  # Or a second zero action would depend on the first.
    env = make()
    env.agent.set_action(zeros(env, 7))
    expected = all_drive_targets(env.agent.robot).clone()
    env.agent.set_action(zeros(env, 7) + 0.5)
    env.agent.controller.set_action(autograd_zero(zeros(env, 7)))
    assert torch.equal(all_drive_targets(env.agent.robot), expected)
    arm_of(env).set_action(autograd_zero(zeros(env, 6)))
    assert torch.equal(all_drive_targets(env.agent.robot), expected)


@each_unreadable
def test_an_unreadable_action_is_named(make_one, spoil, words):
    env = make_one()
    with pytest.raises(InputError, match=f"The action .*{words}"):
        arm_of(env).set_action(spoil(zeros(env, 6)))


@slow
@pytest.mark.parametrize(
    "name", ["action", "PerEnv", "arm's bound", "gripper's bound", "gripper's target", "goal"]
)
def test_a_tensor_that_is_freed_between_steps_is_refused(make, name):
    env = make("pd_ee_target_delta_pose")
    arm, gripper = arm_of(env), env.agent.controller.controllers["gripper"]
    action, margin = zeros(env, 7), zeros(env, 7)
    arm.configure(limit_margin=PerEnv(margin))
    # Stock's bounds lie in NumPy's memory, which cannot be freed.
    for part in (arm, gripper):
        part.action_space_low = part.action_space_low.clone()
    env.agent.controller.set_action(action)
    tensors = {
        "action": action,
        "PerEnv": margin,
        "arm's bound": arm.action_space_low,
        "gripper's bound": gripper.action_space_low,
        "gripper's target": gripper._target_qpos,
        "goal": arm._target_pose.raw_pose,
    }
    shrink(tensors[name])
    for _ in range(2):
        with pytest.raises(InputError, match="was freed"):
            env.agent.controller.set_action(action)
