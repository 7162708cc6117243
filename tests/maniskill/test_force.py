"""Force as an action and the measured contact force, judged by the simulator's contacts."""

import copy
import math
import pickle

import numpy as np
import pytest
import sapien
import torch
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

import ee_control.maniskill as plugin
from ee_control import ActionController, EEControlError, PerEnv
from ee_control.maniskill import DiagnosticsWrapper
from ee_control.maniskill.simulator import contacts
from tests.maniskill import demonstrations
from tests.maniskill.test_export import play, replay
from tests.maniskill.torque import IMPEDANCE, OSC, arm_of, clear_table, random_actions, run
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import sampled, slow
from tests.support.sim import VARIABLE, needs_release, set_qpos

pytestmark = sampled(make="many on cpu")


def action_for(env, down=0.0, press_n=None, gripper=-1.0):
    """With ``press_n``, one force or one for each environment, there is no vertical stiffness."""
    action = torch.zeros(env.num_envs, env.agent.single_action_space.shape[0])
    action[:, 2], action[:, -1] = -down, gripper
    if press_n is not None:
        action[:, 8], action[:, 14] = -1, -torch.tensor(press_n) / 20
    return action.to(env.device)


def on_table(env):
    fingers, table = (env.agent.finger1_link, env.agent.finger2_link), env.table_scene.table
    return sum(env.scene.get_pairwise_contact_forces(finger, table) for finger in fingers)


def mean_force(env):
    """Over 40 substeps. PhysX's solver shakes a single one's by about a newton."""
    forces = []
    env._after_simulation_step = lambda: forces.append(arm_of(env).diagnostics.contact_force)
    run(env, None, 8)
    return torch.stack(forces).mean(dim=0)


@always_on_cuda
def test_each_environment_presses_with_its_actions_force_and_measures_it(make):
    env = make(VARIABLE)
    assert env.action_space.shape[-1] == 16 and (env.action_space.high == 1).all()
    clear_table(env)
    arm, forces = arm_of(env), [10.0, 4.0, 18.0][: env.num_envs]
    env.step(action_for(env, 0.6))
    assert not arm.diagnostics.contact_force.any()  # Though the closed fingers may touch.
    run(env, action_for(env, 0.6), 25)
    run(env, action_for(env, press_n=forces), 10)
    assert mean_force(env)[:, 2].tolist() == pytest.approx(forces, rel=0.05)
    torch.testing.assert_close(arm.diagnostics.contact_force, on_table(env), rtol=0, atol=1e-3)


@needs_release("3.0.1", "the Panda with a stick")
@slow
def test_on_a_tilted_base_it_presses_along_the_tool_and_measures_in_base_axes(make_one):
    plugin.configure("torch", compliance_frame="tool")
    env, tilt = make_one(VARIABLE, "Empty-v1", robot_uids="panda_stick"), 0.2
    robot, arm = env.agent.robot, arm_of(env)
    q = torch.zeros(1, robot.max_dof)
    q[0, :7], q[0, 5] = robots.PANDA_REST, robots.PANDA_REST[5] + tilt  # The tool is upright.
    set_qpos(env, q)
    robot.set_pose(sapien.Pose([0, 0, 1], [math.cos(tilt / 2), 0, math.sin(tilt / 2), 0]))
    builder = env.scene.create_actor_builder()
    builder.add_box_collision(half_size=[0.1, 0.1, 0.05])
    builder.initial_pose = sapien.Pose(arm.ee_pos[0].numpy() - [0, 0, 0.07])
    builder.build_static("block")
    env.agent.controller.reset()
    action = action_for(env)
    action[:, 8], action[:, 14] = -1, 0.5
    run(env, action, 30)
    expected = [-10 * math.sin(tilt), 0, 10 * math.cos(tilt)]
    assert mean_force(env)[0].tolist() == pytest.approx(expected, abs=0.3)
    assert (-arm.diagnostics.wrench[0, :3]).tolist() == pytest.approx(expected, abs=1)


def test_the_contact_force_is_measured_only_when_read_and_never_late(make, monkeypatch):
    reads, real = [], contacts.force_on
    monkeypatch.setattr(contacts, "force_on", lambda *x: (reads.append(x[1]), real(*x))[1])
    task = make(OSC)
    env, arm = DiagnosticsWrapper(task), arm_of(task)
    env.step(action_for(task))
    read, unread = arm.diagnostics, arm.diagnostics
    assert torch.equal(pickle.loads(pickle.dumps(unread)).wrench.cpu(), unread.wrench.cpu())
    assert not reads
    force = read.contact_force
    assert {"panda_link7", "panda_hand", "panda_leftfinger"} <= set(reads[0])
    assert "panda_link6" not in reads[0]
    env.step(action_for(task))
    assert read.contact_force is force and len(reads) == 1
    assert torch.equal(copy.deepcopy(read).contact_force.cpu(), force.cpu())
    with pytest.raises(EEControlError, match="Read it before the next step"):
        unread.contact_force  # noqa: B018


@slow
def test_zeros_for_stiffness_and_force_give_the_impedance_mode(make_one):
    plain, variable = make_one(IMPEDANCE), make_one(VARIABLE)
    start = arm_of(plain).qpos.clone()
    for action in random_actions(plain, 100, 0.3):
        plain.step(action)
        variable.step(torch.cat([action[:, :6], torch.zeros(1, 9), action[:, 6:]], dim=1))
    assert (arm_of(plain).qpos - start).abs().max() > 0.1
    assert torch.allclose(arm_of(variable).qpos, arm_of(plain).qpos, atol=1e-3)


@needs_release("3.0.1", "this layout of recordings")
@slow
def test_a_recorded_press_replays_with_its_force(tmp_path):
    plugin.configure(max_feedforward_force=40, compliance_frame="tool")
    path = tmp_path / "press.h5"
    env = demonstrations.recorder(demonstrations.make_env(VARIABLE, "PushCube-v1"), path)
    env.reset(seed=3)
    for step in range(45):
        action = action_for(env.unwrapped, 0.6 * (step < 25))
        action[:, 8], action[:, 14] = (0, 0) if step < 25 else (-1, 0.25)
        env.step(action)
    env.close()
    plugin.configure()
    recorded = demonstrations.arrays(path)
    saved = demonstrations.replay(path, "--allow-failure")
    np.testing.assert_allclose(demonstrations.arrays(saved)["obs"], recorded["obs"], atol=1e-4)

    again = demonstrations.make_env(VARIABLE, "PushCube-v1").unwrapped
    plugin.use_recorded_settings(again, path, 0)
    again.reset(seed=3)
    for action in recorded["actions"]:
        again.step(action)
    assert float(mean_force(again)[0, 2]) == pytest.approx(10, abs=0.5)
    again.close()


@slow
@pytest.mark.filterwarnings("ignore:The stiffness or damping_ratio is more")
def test_exported_saved_and_loaded_it_gives_the_simulators_torques(make_one, tmp_path):
    plugin.configure(compliance_frame="tool")
    controller, calls, torques = play(make_one(VARIABLE), 40)
    controller.save(tmp_path / "arm.json")
    assert torques.std(dim=0).max() > 1
    loaded = ActionController.load(tmp_path / "arm.json")
    assert (replay(loaded, *calls) - torques).abs().max() < 1e-4


def test_stiffness_and_force_are_restored_and_reset_for_each_environment(make_many):
    task = make_many(VARIABLE)
    env, arm = ManiSkillVectorEnv(task), arm_of(task)
    env.step(action_for(task, press_n=-2.0))
    saved, before = task.get_state_dict(), arm.ee_pos[:, 2].clone()
    env.step(action_for(task))
    task.set_state_dict(saved)
    env.reset(options={"env_idx": torch.tensor([1], device=task.device)})
    before[1] = arm.ee_pos[1, 2]
    run(task, None, 20)
    assert (arm.ee_pos[:, 2] - before).tolist() == pytest.approx([0.025, 0, 0.025], abs=0.003)


@pytest.mark.parametrize("column", [7, 14])
def test_a_row_with_a_bad_stiffness_or_force_brakes_and_recovers(make_many, column):
    env = make_many(VARIABLE)
    arm, action = arm_of(env), action_for(env, press_n=-10.0)
    action[0, column], action[2, column] = math.nan, math.inf
    run(env, action, 5)
    assert arm.diagnostics.invalid.tolist() == [True, False, True]
    assert (arm.qvel.abs().amax(dim=1) > 0.02).tolist() == [False, True, False]
    assert env.get_state().isfinite().all()
    env.step(action_for(env))
    assert not arm.diagnostics.invalid.any()


@slow
def test_a_step_has_the_launches_of_the_impedance_mode(make_many, launches):
    env = make_many(VARIABLE)
    most = torch.tensor([5.0, 10, 20], device=env.device)
    arm_of(env).configure(max_feedforward_force=PerEnv(most))
    action = action_for(env, press_n=-20.0)
    env.step(action)
    env.reset(seed=0)
    launches.clear()
    env.agent.set_action(action)
    env.agent.before_simulation_step()
    assert len(launches) == 3
    torch.testing.assert_close(arm_of(env).diagnostics.wrench[:, 2], most, rtol=0, atol=1e-2)


def test_what_the_variable_mode_cannot_take_is_named(make_one):
    arm = arm_of(make_one(VARIABLE))
    with pytest.raises(EEControlError, match=r"must have shape \(1, 15\)"):
        arm.set_action(torch.zeros(1, 6))
    arm._clip_and_scale_action = lambda x: x
    with pytest.raises(EEControlError, match="_clip_and_scale_action is replaced"):
        arm.set_action(torch.zeros(1, 15))
