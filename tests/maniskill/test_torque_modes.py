"""The torque modes' launches, state, settings and changes of mode, and the tools around them."""

import math
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

import ee_control.maniskill as plugin
from ee_control import EEControlError, PerEnv, Plane, Sphere
from ee_control.cli import main
from ee_control.maniskill import DiagnosticsWrapper, release
from tests.maniskill import demonstrations
from tests.maniskill.torque import (
    IMPEDANCE,
    OSC,
    action_for,
    arm_of,
    each_mode,
    random_actions,
    run,
)
from tests.support.gpu import Operations, always_on_cuda, no_synchronisation
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import TORQUE_MODES, VARIABLE, needs_release

pytestmark = sampled


def without_sapiens_copies(make, env, monkeypatch):
    """The stand-in's are torch's operations, which would be taken for ours."""
    for name in ("fetch_articulation_qpos", "fetch_articulation_qvel", "apply_articulation_qf"):
        if make.path != "physx_cuda":
            monkeypatch.setattr(env.scene.px, f"gpu_{name}", lambda: None)


def test_only_the_later_substeps_fetch_the_joints(make_many):
    if make_many.path == "physx_cuda":
        pytest.skip("only the stand-in counts its waits")
    env = make_many(IMPEDANCE)
    waits, substeps = env.scene.px.waits, []

    def substep(before=env.agent.before_simulation_step):
        waits.clear()
        before()
        substeps.append([name.rpartition("_")[2] for name in waits])

    env.agent.before_simulation_step = substep
    run(env, action_for(env, 0.2), 2)
    assert substeps == [["qf"], *[["qpos", "qvel", "qf"]] * 4] * 2
    waits.clear()
    env.agent.set_action(action_for(env))
    assert waits == []


@always_on_cuda
@sampled("mode")
@each_mode
def test_a_substep_is_one_launch_and_only_sapien_waits(make_many, launches, monkeypatch, mode):
    env = make_many(mode)
    action = action_for(env, 0.2, 0, 0.2)
    env.step(action)
    without_sapiens_copies(make_many, env, monkeypatch)
    for step, count in (
        (lambda: env.agent.set_action(action), 2),
        (env.agent.before_simulation_step, 1),
    ):
        for _ in range(2):
            launches.clear()
            with no_synchronisation() if action.is_cuda else nullcontext(), Operations() as seen:
                step()
            assert len(launches) == count
            assert set(seen.names) <= {"new_empty", "as_strided", "expand"}
    assert torch.equal(env.agent.robot.get_qf()[:, :7], arm_of(env).diagnostics.torque)


@always_on_cuda
def test_nothing_waits_with_a_weight_to_carry_or_on_the_torch_backend(make_many, monkeypatch):
    if make_many.path == "many on cpu":
        pytest.skip("on a CPU the torch backend looks at its values, which costs nothing")
    plugin.configure("torch", payload=0.5)
    env = make_many(IMPEDANCE)
    action = action_for(env, 0.2, 0, 0.2)
    env.step(action)
    without_sapiens_copies(make_many, env, monkeypatch)
    with no_synchronisation():
        env.agent.set_action(action)
        env.agent.before_simulation_step()
    assert arm_of(env).diagnostics.torque.abs().max() > 1


@always_on_cuda
def test_steps_go_on_after_another_gpu_init_and_on_another_stream(make_many, backend):
    plugin.configure(backend)
    ends = []
    for is_disturbed in (False, True):
        env = make_many(IMPEDANCE)
        action = action_for(env, 0, 0, 0.5)
        env.step(action_for(env))
        if is_disturbed:
            env.scene.px.gpu_init()
            env.scene._gpu_fetch_all()
        if is_disturbed and action.is_cuda:
            stream, substep = torch.cuda.Stream(), env.agent.before_simulation_step

            def on_that_stream(stream=stream, substep=substep):
                with torch.cuda.stream(stream):
                    substep()

            env.agent.before_simulation_step = on_that_stream
        run(env, action, 3)
        ends.append(arm_of(env).qpos)
    assert torch.allclose(*ends, atol=1e-4)


def skip_unless_modes_can_change(make):
    if make.many and release.is_before("3.0.0b20"):
        pytest.skip("early releases build no further controller once GPU simulation has started")


def gains(env):
    return [
        (x.stiffness, x.damping) for joint in env.agent.robot.active_joints for x in joint._objs
    ]


@pytest.mark.parametrize("first", ["pd_ee_delta_pose", OSC])
def test_changing_modes_leaves_no_torque_and_no_zeroed_drive(make, first):
    skip_unless_modes_can_change(make)
    usual, env = gains(make()), make(first)
    for mode in (
        IMPEDANCE,
        "pd_ee_delta_pose",
        OSC,
        IMPEDANCE,
        "pd_joint_pos",
        OSC,
        "pd_ee_delta_pose",
    ):
        env.agent.set_control_mode(mode)
        env.agent.controller.reset()  # Stock's gripper cannot step before that.
        start = env.agent.tcp.pose.p.clone()
        if mode in TORQUE_MODES:
            assert gains(env) == [(0, 0)] * (7 * env.num_envs) + usual[7 * env.num_envs :]
            env.step(None)
            assert (env.agent.tcp.pose.p - start).abs().max() < 0.01
            run(env, action_for(env, 0, 0.3, 0.3), 4)
            assert env.agent.robot.get_qf().abs().max() > 0.01
        else:
            assert gains(env) == usual
            run(env, None, 10)
            assert not env.agent.robot.get_qf().any()
            assert (env.agent.tcp.pose.p - start).abs().max() < 0.002


def test_a_tasks_own_gains_come_back(make_one):
    env = make_one()
    env.agent.robot.active_joints[2].set_drive_properties(123.0, 45.0)
    own = gains(env)
    for mode in (OSC, "pd_ee_delta_pose"):
        env.step({"control_mode": mode, "action": action_for(env)})
    assert gains(env) == own

    env.agent.set_control_mode(OSC)
    env.reset()
    env.agent.robot.active_joints[2].set_drive_properties(678.0, 9.0)
    env.step(action_for(env))
    assert gains(env)[2] == (0, 0)
    env.agent.set_control_mode("pd_ee_delta_pose")
    assert gains(env)[2] == (678, 9)


@pytest.mark.parametrize("made_in_it", [False, True])
def test_inference_mode_may_come_and_go(make, made_in_it):
    plugin.configure("torch", payload=0.1)
    with torch.inference_mode(made_in_it and not make.many):  # Stock's buffers could not follow.
        env = make(IMPEDANCE)
    with torch.inference_mode():
        env.step(action_for(env, 0, 0, 0.5))
    for action in (action_for(env, 0, 0, 0.5), action_for(env, 0, 0, 0.5).requires_grad_()):
        arm_of(env).set_action(action[:, :6])
        env.agent.before_simulation_step()
        assert arm_of(env).diagnostics.wrench[:, 2].min() > 1


@pytest.mark.parametrize("way", ["dict", "flat", "agent", "reset"])
def test_a_restored_state_goes_on_as_it_did(make, way):
    if way in ("agent", "reset") and release.is_before("3.0.1"):
        pytest.skip("early releases lack reset_to_env_states, and their agent.get_state raises")
    env = make(IMPEDANCE)
    arm_of(env).configure(hold=True)
    for action in (*random_actions(env, 10), action_for(env)):
        env.step(action)
    save, restore = {
        "dict": (env.get_state_dict, env.set_state_dict),
        "flat": (env.get_state, env.set_state),
        "agent": (env.agent.get_state, env.agent.set_state),
        "reset": (
            env.get_state_dict,
            lambda x: env.reset(options={"reset_to_env_states": {"env_states": x}}),
        ),
    }[way]
    if way == "agent" and make.many and env.device.type == "cpu":
        pytest.skip("stock's agent.set_state applies the state only on CUDA")
    state, ends = save(), []
    for _ in range(2):
        run(env, action_for(env), 10)
        ends.append(arm_of(env).qpos.clone())
        env.reset(seed=5)
        restore(state)
    assert torch.allclose(*ends, atol=1e-4)


def test_a_state_from_another_mode_restarts_the_goal_at_the_hand(make):
    source, env = make(), make(OSC)
    run(source, action_for(source, 0.5, 0, 0.5, 1, 0, 0), 5)
    env.set_state_dict(source.get_state_dict())
    assert torch.allclose(arm_of(env)._target_pose.p, arm_of(env).ee_pose_at_base.p, atol=1e-4)
    assert torch.equal(env.get_state_dict()["controller"]["arm"]["posture"], arm_of(env).qpos)


def test_a_partial_reset_leaves_the_other_environments_alone(make_many):
    envs = make_many(IMPEDANCE), make_many(IMPEDANCE)
    for env in envs:
        env.step(action_for(env, 0.5, 0, 0.5, 0.5))
    envs[0].reset(options={"env_idx": torch.tensor([1], device=envs[0].device)})
    fresh = arm_of(envs[0]).qpos[1].clone()
    for env in envs:
        run(env, action_for(env), 10)
    reset, untouched = (arm_of(env).qpos for env in envs)
    assert torch.allclose(reset[::2], untouched[::2], atol=1e-5)
    assert torch.allclose(reset[1], fresh, atol=1e-4)


@needs_release("3.0.1", "this layout of recordings")
@each_mode
def test_a_recording_notes_its_settings_and_replays(tmp_path, mode):
    plugin.configure("torch", stiffness=(300, 30))
    path = tmp_path / "run.h5"
    env = demonstrations.recorder(demonstrations.make_env(mode), path)
    env.reset(seed=3)
    for action in random_actions(env.unwrapped, 15):
        env.step(action)
    arm_of(env.unwrapped).configure(damping_ratio=PerEnv(torch.ones(1)))
    env.reset(seed=4)
    env.step(action)
    env.close()
    description = demonstrations.description(path)
    assert description["ee_control"]["settings"]["stiffness"] == [300, 30]
    assert description["episodes"][1]["ee_control"] == {"arm": {"damping_ratio": 1}}
    plugin.configure("torch")
    again = demonstrations.replay(path, "--use-first-env-state", "--allow-failure")
    recorded, replayed = map(demonstrations.arrays, (path, again))
    goal = "env_states/controller/arm/goal_pose"
    np.testing.assert_allclose(replayed[goal], recorded[goal], atol=1e-4)
    np.testing.assert_allclose(replayed["obs"][:, :9], recorded["obs"][:, :9], atol=1e-4)


@needs_release("3.0.1", "this converter")
def test_what_needs_joint_targets_refuses_a_torque_mode(make_one, tmp_path, capsys):
    path = demonstrations.record_picks(tmp_path / "picks.h5", [0], steps=4)
    with pytest.raises(EEControlError, match="cannot be converted to a torque mode"):
        demonstrations.replay(path, "-c", OSC)
    assert main(["convert", str(path), str(tmp_path / "out.h5"), "-c", OSC]) != 0
    assert "cannot become torques" in capsys.readouterr().err
    env = make_one(OSC)
    with pytest.raises(EEControlError, match=OSC):
        plugin.action_to_joint_targets(env, torch.zeros(1, 6))
    from mani_skill.envs.sim2real_env import Sim2RealEnv

    with pytest.raises(EEControlError, match="position targets"):
        Sim2RealEnv._step_action(SimpleNamespace(base_sim_env=env), action_for(env))


def test_the_vector_environment_reports_the_wrench_and_saturation(make_many):
    plugin.configure("torch")
    task = make_many(IMPEDANCE)
    most = torch.tensor([100, 0.5, 100], device=task.device)
    arm_of(task).configure(max_torque=PerEnv(most))
    env = ManiSkillVectorEnv(DiagnosticsWrapper(task))
    env.reset(seed=0)
    info = env.step(action_for(task, 0, 0, 0.4))[-1]["ee_control"]["arm"]
    assert info["saturated"].tolist() == [False, True, False]
    assert info["torque"][1].abs().max() == 0.5
    assert info["wrench"].shape == (3, 6) and (info["wrench"][:, 2] > 1).all()


def test_two_robots_each_have_their_own_mode(make_many):
    skip_unless_modes_can_change(make_many)
    plugin.configure("torch")
    env = make_many(OSC, "TwoRobotPickCube-v1")
    env.agent.set_control_mode([OSC, "pd_ee_delta_pose"])
    env.reset(seed=0)
    before = [agent.tcp.pose.p[:, 2].clone() for agent in env.agent.agents]
    up = torch.tensor([[0, 0, 0.5, 0, 0, 0, 1.0]] * 3, device=env.device)
    run(env, dict.fromkeys(env.agent.agents_dict, up), 10)
    for agent, start in zip(env.agent.agents, before):
        assert (agent.tcp.pose.p[:, 2] - start).min() > 0.03


@slow
def test_a_tool_and_a_workspace_shape_the_goal(make_one):
    plugin.configure("torch")
    env = make_one(IMPEDANCE)
    arm = arm_of(env)
    hand = arm.ee_link.pose.p.clone()
    arm.configure(tool_offset=(0, 0, 0.05), workspace=((-1, -1, 0.08), (1, 1, 1)))
    run(env, None, 5)
    assert torch.allclose(arm.ee_link.pose.p, hand, atol=1e-4)
    run(env, action_for(env, 0, 0, -1), 40)
    assert float(arm.ee_pose_at_base.p[0, 2]) == pytest.approx(0.08, abs=1e-3)


UNSAFE = {
    "obstacles": [Plane((0, 0, 0), (0, 0, 1))],
    "self_collision": True,
    "collision_margin": 0.02,
    "tool_shapes": [Sphere((0, 0, 0), 0.1)],
    "max_joint_velocity": 1.0,
    "max_joint_step": 0.1,
    "axis_weights": (1, 1, 1, 1, 1, 0),
    "joint_weights": 2.0,
}


@pytest.mark.parametrize("name", UNSAFE)
def test_a_setting_that_torques_cannot_honour_is_refused(make_one, name):
    env = make_one(OSC)
    with pytest.raises(EEControlError, match=f"cannot honour {name}"):
        arm_of(env).configure(**{name: UNSAFE[name]})
    env.step(action_for(env))
    assert arm_of(env)._adapter.settings.now.changed == {}
    plugin.configure(**{name: UNSAFE[name]})
    with pytest.raises(EEControlError, match=f"cannot honour {name}"):
        make_one(OSC)


@slow
@pytest.mark.parametrize("was_built", [False, True])
def test_a_refused_change_of_mode_changes_nothing(make_one, was_built):
    env = make_one(OSC if was_built else "pd_ee_delta_pose")
    env.agent.set_control_mode("pd_ee_delta_pose")
    arm_of(env).configure(max_joint_velocity=1.0, stiffness=(500, 10))
    before = gains(env)
    with pytest.raises(EEControlError, match="cannot honour max_joint_velocity"):
        env.agent.set_control_mode(OSC)
    assert (env.agent.control_mode, gains(env)) == ("pd_ee_delta_pose", before)


def test_bad_input_is_named(make_one):
    env = make_one(OSC)
    for settings, words in (
        ({"stiffness": math.inf}, "stiffness must be"),
        ({"stiffness": PerEnv(torch.ones(2, 6))}, "one row for each of the 1 environments"),
        ({"max_torque": (1, 2)}, "must have one for each of panda_joint1"),
    ):
        with pytest.raises(EEControlError, match=words):
            arm_of(env).configure(**settings)
    with pytest.raises(EEControlError, match=r"must have shape \(1, 6\)"):
        arm_of(env).set_action(torch.zeros(1, 7))
    with pytest.raises(EEControlError, match="is a PerEnv"):
        plugin.configure(stiffness=PerEnv(torch.ones(1, 2)))
    plugin.configure(tips=["panda_leftfinger", "panda_rightfinger"])
    with pytest.raises(EEControlError, match="controls one tip"):
        make_one(OSC)


def test_stock_has_no_torque_modes(make_one):
    stock, ours = (make_one(stock=x).agent.supported_control_modes for x in (True, False))
    assert ours == [*stock, *TORQUE_MODES, VARIABLE]


@pairwise
@each_mode
@pytest.mark.parametrize("name", ["_preprocess_action", "_clip_and_scale_action"])
def test_a_replaced_scaling_method_is_called(make, mode, name):
    env = make(mode)
    arm, action = arm_of(env), action_for(env, 0.5, 0, 1)

    def commanded():
        arm.set_action(action[:, :6])
        return arm._target_pose.p - arm.ee_pose_at_base.p

    usual = commanded()
    stock = getattr(arm, name)
    setattr(arm, name, lambda x: -3 * stock(x))
    torch.testing.assert_close(commanded(), -3 * usual, rtol=0, atol=1e-5)
    delattr(arm, name)
    torch.testing.assert_close(commanded(), usual, rtol=0, atol=1e-6)
