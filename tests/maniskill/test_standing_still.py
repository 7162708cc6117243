"""A zero action keeps the hand where it is, also while it grips."""

import dataclasses

import pytest
import sapien
import torch
from mani_skill.agents.controllers import PDJointPosControllerConfig
from mani_skill.agents.robots import Panda

import ee_control.maniskill as plugin
from ee_control.maniskill import release
from tests.maniskill.demonstrations import arrays, recorder
from tests.maniskill.torque import IMPEDANCE, OSC, action_for, arm_of, run
from tests.support import robots
from tests.support.selection import pairwise, sampled, slow
from tests.support.sim import needs_release, set_qpos

pytestmark = sampled

DELTA = "pd_ee_delta_pose"
holding_modes = pytest.mark.parametrize("mode", [DELTA, IMPEDANCE])


def hand(env):
    return env.agent.tcp.pose.p.clone()


def lift_cube(env, mass_kg=None):
    for body in env.cube._bodies if mass_kg else ():
        body.inertia, body.mass = body.inertia * mass_kg / body.mass, mass_kg
    env.cube.set_pose(sapien.Pose([0, 0, 0.02]))
    if release.is_gpu_sim(env.scene):
        env.scene._gpu_apply_all()
        env.scene._gpu_fetch_all()

    def go(height_m, gripper, steps):
        for _ in range(steps):
            action = action_for(env, gripper=gripper)
            offset = hand(env).new_tensor([0, 0, height_m]) - hand(env)
            action[:, :3] = (offset / arm_of(env).config.pos_upper).clamp(-1, 1)
            env.step(action)

    for phase in ((0.08, 1, 25), (0.02, 1, 25), (0.02, -1, 10)):
        go(*phase)
    if env.control_mode == OSC:
        arm_of(env).configure(payload=env.cube._bodies[0].mass)
    go(0.17, -1, 50)
    assert (env.cube.pose.p[:, 2] > 0.1).all()


def drift_m(env, steps):
    start = hand(env)
    run(env, action_for(env, gripper=-1.0), steps)
    return (hand(env) - start).norm(dim=1).max()


@holding_modes
def test_the_hand_holds_the_cube_for_ten_seconds(make, mode):
    lift_cube(env := make(mode))
    assert drift_m(env, 200) < 2e-3


@slow
@holding_modes
def test_with_hold_off_it_sinks(make_one, mode):
    plugin.configure(hold=False)
    lift_cube(env := make_one(mode))
    assert drift_m(env, 200) > 0.02


@slow
@pytest.mark.parametrize("mass_kg", [None, 1.0])
def test_osc_does_not_creep_while_it_grips(make, mass_kg):
    drifts_m = []
    for hold in (
        None,
        False,
    ):  # The second is robosuite's law on the velocities that PhysX reports.
        plugin.configure(hold=hold)
        lift_cube(env := make(OSC), mass_kg)
        drift_m(env, 20)  # A hand without a goal coasts to rest.
        drifts_m.append(drift_m(env, 100))
    assert drifts_m[0] < 1e-3 and drifts_m[1] > 5e-3


@slow
@pytest.mark.parametrize("preset", ["maniskill_cpu", "maniskill_gpu"])
def test_stocks_presets_hold_nothing(make_one, preset):
    plugin.configure(preset=preset)
    lift_cube(env := make_one())
    assert drift_m(env, 200) > 0.02


def test_observations_flat_states_and_recordings_have_stocks_layout(make_one, tmp_path):
    layouts = []
    for index, env in enumerate([make_one(), make_one(stock=True)]):
        recording = recorder(env, path := tmp_path / f"{index}.h5")
        recording.reset(seed=0)
        run(recording, action_for(env), 2)
        state = env.get_state()
        env.set_state(state)
        recording.close()
        layouts.append((state.shape, {name: x.shape for name, x in arrays(path).items()}))
    assert layouts[0] == layouts[1]


@needs_release("3.0.0b22", "the controller's part of a state")
@holding_modes
def test_a_state_dict_brings_the_held_goal_back(make, mode):
    env = make(mode)
    for action in (action_for(env, 0.5), action_for(env), action_for(env)):
        env.step(action)
    state, goal = env.get_state_dict(), arm_of(env)._target_pose.p.clone()
    assert (goal - arm_of(env).ee_pose_at_base.p).norm(dim=1).min() > 1e-4
    run(env, action_for(env, 0, 0.5), 3)
    env.set_state_dict(state)
    env.step(action_for(env))
    torch.testing.assert_close(arm_of(env)._target_pose.p, goal, rtol=0, atol=1e-6)


@pairwise
@holding_modes
@pytest.mark.parametrize("how", ["set_qpos", "set_state"])
def test_an_arm_that_was_placed_stays_there(make, mode, how):
    env = make(mode)
    state, qpos, start = env.get_state().clone(), env.agent.robot.qpos.clone(), hand(env)
    run(env, action_for(env, 0, 0.5, 0.5), 10)
    run(env, action_for(env), 30)
    assert (hand(env) - start).norm(dim=1).min() > 0.03
    set_qpos(env, qpos) if how == "set_qpos" else env.set_state(state)
    run(env, action_for(env), 20)
    assert (hand(env) - start).norm(dim=1).max() < 2e-3


@slow
@holding_modes
def test_an_arm_goes_along_with_the_joints_that_carry_it(make, mode):
    class Carried(Panda):
        @property
        def _controller_configs(self):
            configs = super()._controller_configs[DELTA]
            waist, *others = self.arm_joint_names
            configs["arm"] = dataclasses.replace(configs["arm"], joint_names=others)
            configs["waist"] = PDJointPosControllerConfig([waist], -1.0, 1.0, 1e3, 1e2)
            return {DELTA: configs}

    env = make(mode, "Empty-v1", robot_uids=Carried)
    set_qpos(env, torch.cat([robots.PANDA_REST, torch.zeros(2)]).repeat(env.num_envs, 1))
    env.agent.controller.reset()
    action, start = action_for(env), hand(env)
    for step in range(100):
        action[:, -1] = min(step / 200, 0.25)
        env.step(action)
    assert (hand(env) - start)[:, 1].min() > 0.1
