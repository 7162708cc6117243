"""The step stays right under what PhysX's GPU system does: new buffers, streams and rounding."""

import pytest
import sapien
import torch
from mani_skill.agents.robots import Panda

import ee_control.maniskill as plugin
from benchmarks.reference import errors, landed, split_pose
from tests.support.gpu import always_on_cuda, no_synchronisation
from tests.support.selection import pairwise, sampled
from tests.support.sim import (
    all_drive_targets,
    arm_action,
    arm_of,
    hand_at_drive_targets,
    needs_release,
    panda_with,
    stock_goal,
    with_gripper,
)

pytestmark = sampled

UP_AND_CLOSE = torch.tensor([[0, 0, 0.5, 0, 0, 0, -1.0]] * 3)


@always_on_cuda
def test_steps_go_on_after_another_gpu_init(make_many, backend):
    plugin.configure(backend)
    ends = []
    for starts_again in (False, True):
        env = make_many()
        env.step(with_gripper(torch.zeros(3, 6)))
        start = env.agent.tcp.pose.p.clone()
        if starts_again:
            env.scene.px.gpu_init()
            env.scene._gpu_fetch_all()
        for _ in range(5):
            env.step(UP_AND_CLOSE)
        ends.append(env.agent.robot.get_qpos())
    assert (env.agent.tcp.pose.p - start)[:, 2].tolist() == pytest.approx([0.09] * 3, abs=0.003)
    assert torch.allclose(*ends, atol=2e-3)


@pairwise
@always_on_cuda
@pytest.mark.parametrize("sapien_has_a_stream", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        "fused",
        "torch",
        "override",
        pytest.param("fetch", marks=needs_release("3.0.0b22", "Fetch's root link")),
    ],
)
@pytest.mark.filterwarnings("ignore:ee_control's arm")
def test_a_step_on_another_stream_is_ordered_with_physx(make_many, kind, sapien_has_a_stream):
    if make_many.path == "many on cpu":
        pytest.skip("a CPU has no streams")
    plugin.configure("torch" if kind == "torch" else "fused")
    env = make_many(robot_uids="fetch" if kind == "fetch" else "panda")
    arm, px = arm_of(env), env.scene.px
    if kind == "override":
        arm._preprocess_action = lambda action: 0.1 * action
    action = torch.rand(env.action_space.shape, device=env.device)
    env.agent.set_action(action)
    expected = all_drive_targets(env.agent.robot).clone()
    env.agent.set_action(0 * action)
    torch.cuda.synchronize()
    theirs = torch.cuda.Stream()
    if sapien_has_a_stream:
        px.gpu_set_cuda_stream(theirs.cuda_stream)

    px.gpu_fetch_articulation_qpos()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        if kind == "override":  # Stock's own methods may wait.
            env.agent.set_action(action)
        else:
            with no_synchronisation():
                env.agent.set_action(action)
    px.gpu_apply_articulation_target_position()
    px.gpu_apply_articulation_target_velocity()
    px.gpu_fetch_articulation_target_qpos()
    torch.cuda.synchronize()
    assert torch.allclose(all_drive_targets(env.agent.robot), expected, atol=1e-6)


@always_on_cuda
@needs_release("3.0.0b12", "interpolation")
def test_substep_targets_on_another_stream_are_ordered_too(make_many):
    if make_many.path == "many on cpu":
        pytest.skip("a CPU has no streams")
    env = make_many(task="Empty-v1", robot_uids=panda_with(interpolate=True))
    arm, action = arm_of(env), UP_AND_CLOSE.to(env.device)
    env.agent.set_action(action)
    with torch.cuda.stream(torch.cuda.Stream()):
        env.agent.set_action(action)
        torch.cuda._sleep(10**8)
        env.agent.before_simulation_step()
    env.scene.px.gpu_fetch_articulation_target_qpos()
    torch.cuda.synchronize()
    expected = arm._start_qpos + arm._step_size
    assert torch.allclose(all_drive_targets(env.agent.robot)[:, :7], expected)


@pytest.mark.parametrize("turned", [False, True])
def test_a_centre_of_mass_may_differ_between_environments(make_many, monkeypatch, turned):
    def randomise(agent):
        for link in agent.robot.links:
            for body in link._objs:
                turn = torch.nn.functional.normalize(torch.rand(4), dim=0) if turned else None
                offset = sapien.Pose(
                    0.03 * torch.randn(3).numpy(), [1, 0, 0, 0] if turn is None else turn.numpy()
                )
                body.cmass_local_pose = body.cmass_local_pose * offset

    usual = arm_of(make_many())._adapter.arm.chain
    monkeypatch.setattr(Panda, "_after_loading_articulation", randomise)
    env = make_many()
    arm = arm_of(env)
    frames = {x.pose_in_parent.p.tobytes() for x in arm.joints[3]._objs}
    assert len(frames) > 1
    action = arm_action(arm)
    goal = stock_goal(arm, action)
    arm.set_action(action)
    assert landed(*errors(hand_at_drive_targets(env), split_pose(goal))).all()
    assert turned or arm._adapter.arm.chain == usual  # So no new kernel is compiled.
