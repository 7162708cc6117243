"""The torque modes, judged by what the simulator's physics does and by robosuite."""

import math
from contextlib import nullcontext

import numpy as np
import pytest
import sapien
import torch
from mani_skill.agents.base_agent import BaseAgent
from mani_skill.agents.robots import Panda

import ee_control.maniskill as plugin
from benchmarks.reference import as_array, errors, split_pose
from ee_control import EEControlError, PerEnv
from ee_control.maniskill.simulator import inertias
from tests.maniskill.test_mimic_joints import joint
from tests.maniskill.torque import (
    IMPEDANCE,
    OSC,
    action_for,
    arm_of,
    clear_table,
    each_mode,
    random_actions,
    run,
)
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.robosuite_osc import robosuites_torques
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release, set_qpos

pytestmark = sampled(make="many on cpu")

LIMITED = "ignore:The stiffness or damping_ratio is more"


def push_on_hand(env, force):
    """In every substep, at the controlled link's origin."""

    def push():
        for link in arm_of(env).ee_link._objs:
            link.add_force_at_point(force, link.entity_pose.p)

    env._before_simulation_step = push


def test_osc_applies_robosuites_torques(make, backend):
    plugin.configure(backend)
    env = make(OSC)
    robot, posture = env.agent.robot, arm_of(env).qpos.clone()
    for earlier, action in zip(random_actions(env, 30), 3 * torch.rand(30, env.num_envs, 7) - 1.5):
        env.step(earlier)
        q, qd = robot.get_qpos().clone(), robot.get_qvel().clone()
        env.agent.set_action(action.to(env.device))
        env.agent.before_simulation_step()
        theirs = robosuites_torques(q, qd, posture, action[:, :6], (0, 0, 0), as_loaded=True)
        np.testing.assert_allclose(as_array(robot.get_qf()[:, :7]), theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("axis", range(3))
def test_five_newtons_move_the_hand_by_force_over_stiffness(make_one, axis):
    env, stiffness = make_one(IMPEDANCE), (400, 1000, 2500, 20, 20, 20)
    arm, force = arm_of(env), 5 * np.eye(3)[axis]
    arm.configure(stiffness=stiffness, hold=True)
    start = arm.ee_pos.clone()
    push_on_hand(env, force)
    run(env, action_for(env), 60)
    expected = force / stiffness[:3]
    assert as_array(arm.ee_pos - start)[0] == pytest.approx(expected, abs=0.02 * expected[axis])


@pytest.mark.parametrize(("depth_m", "gripper"), [(0.005, 1), (0.015, -1), (0.04, 1)])
def test_pressing_on_the_table_gives_stiffness_times_depth(make_one, depth_m, gripper):
    env = make_one(IMPEDANCE)
    clear_table(env)
    run(env, action_for(env, 0, 0, -0.5, gripper=gripper), 40)
    run(env, action_for(env, 0, 0, -depth_m / 0.05, gripper=gripper), 40)
    fingers, table = (env.agent.finger1_link, env.agent.finger2_link), env.table_scene.table
    force = sum(env.scene.get_pairwise_contact_forces(finger, table) for finger in fingers)
    assert float(force[0, 2]) == pytest.approx(1000 * depth_m, rel=0.1)
    assert float(arm_of(env).diagnostics.wrench[0, 2]) == pytest.approx(-1000 * depth_m, rel=0.1)


@slow
def test_a_policy_varies_each_environments_stiffness_and_wrench(make_many):
    if make_many.path == "physx_cuda":
        pytest.skip("the test pushes through the CPU's interface")
    env = make_many(IMPEDANCE)
    stiffness, wrench = torch.ones(3, 2, device=env.device), torch.zeros(3, 6, device=env.device)
    arm = arm_of(env)
    arm.configure(stiffness=PerEnv(stiffness), feedforward_wrench=PerEnv(wrench), hold=True)
    start = arm.ee_pos.clone()
    push_on_hand(env, [0, 0, 5])
    for per_metre, pulls in (([500, 1000, 2000], 0), ([2000, 500, 1000], 3)):
        stiffness[:, 0], stiffness[:, 1], wrench[:, 2] = torch.tensor(per_metre), 20, pulls
        run(env, action_for(env), 30)
        moved = (arm.ee_pos - start)[:, 2].tolist()
        assert moved == pytest.approx([(5 + pulls) / k for k in per_metre], rel=0.02)


@slow
@always_on_cuda
@each_mode
def test_one_environment_and_many_agree_within_a_millimetre(make_many, mode):
    if make_many.path == "physx_cuda":
        pytest.skip("PhysX's GPU solver is another solver")
    one, many = make_many(mode, "Empty-v1", num_envs=1), make_many(mode, "Empty-v1")
    start = torch.cat([robots.PANDA_REST, torch.full((2,), 0.04)])
    for env in (one, many):
        set_qpos(env, start.repeat(env.num_envs, 1))
        env.agent.controller.reset()
    first = arm_of(one).ee_pos.clone()
    for action in random_actions(many, 40 if many.device.type == "cuda" else 200, 0.3):
        one.step(action[:1].cpu())
        many.step(action)
        assert (arm_of(many).ee_pos.cpu() - arm_of(one).ee_pos).norm(dim=1).max() < 1e-3
    assert (arm_of(one).ee_pos - first).norm() > 0.03


@each_mode
def test_actions_move_the_measured_pose_and_zero_keeps_the_orientation_goal(make_one, mode):
    plugin.configure(hold=False)
    env = make_one(mode)
    arm = arm_of(env)
    assert arm.action_space_high.tolist() == pytest.approx([0.05] * 3 + [0.5] * 3)
    assert env.get_obs().shape == make_one().get_obs().shape
    position, rotation = split_pose(arm.ee_pose_at_base.raw_pose)
    env.step(action_for(env, 0.5, 0, 3, 0, 2, 0.4))
    goal, turned = split_pose(arm._target_pose.raw_pose)
    assert (goal - position)[0] == pytest.approx([0.025, 0, 0.05], abs=1e-6)
    assert (turned * rotation.inv()).as_rotvec()[0] == pytest.approx([0, 0.5, 0.2], abs=1e-5)
    for _ in range(100):
        position = arm.ee_pose_at_base.p.clone()
        env.step(action_for(env))
        assert torch.allclose(arm._target_pose.p, position, atol=1e-6)
    assert errors(split_pose(arm.ee_pose_at_base.raw_pose), (goal, turned))[1] < 0.01


class HeavyPanda(Panda):
    """Gravity acts on its links."""

    @property
    def _controller_configs(self):
        configs = super()._controller_configs
        configs["pd_ee_delta_pose"]["balance_passive_force"] = False
        return configs


@pytest.mark.parametrize("differ", ["nothing", "masses", "lengths"])
def test_gravity_is_compensated_on_a_tilted_base_for_each_robots_own_links(
    make, monkeypatch, differ
):
    def change(agent):
        for index, link in enumerate(agent.robot.links_map["panda_link6"]._objs, start=1):
            if differ == "masses":
                link.mass, link.cmass_local_pose = 2.0 * index, sapien.Pose([0.03 * index, 0, 0])
            elif differ == "lengths":
                own = link.joint
                own.pose_in_parent = sapien.Pose([0, 0, 0.03 * index]) * own.pose_in_parent

    plugin.configure("torch" if differ == "lengths" else "auto")
    monkeypatch.setattr(HeavyPanda, "_after_loading_articulation", change)
    env = make(IMPEDANCE, "Empty-v1", robot_uids=HeavyPanda)
    env.agent.robot.set_pose(sapien.Pose([0, 0, 1], [0.9659258, 0.258819, 0, 0]))
    set_qpos(env, torch.cat([robots.PANDA_REST, torch.zeros(2)]).repeat(env.num_envs, 1))
    env.agent.controller.reset()
    start = arm_of(env).ee_pos.clone()
    run(env, action_for(env, gripper=-0.6), 20)
    assert arm_of(env).diagnostics.torque.abs().amax(dim=1).min() > 20
    assert (arm_of(env).ee_pos - start).norm(dim=1).max() < 1e-3


def test_masses_that_change_are_read_at_the_next_reset(make):
    env = make(OSC)
    action = action_for(env, 0, 0, 1)
    torques = []
    for scale in (1, 1.5):
        for own in (x for link in env.agent.robot.links for x in link._objs):
            own.mass, own.inertia = scale * own.mass, scale * own.inertia
        env.reset(seed=0)
        env.agent.set_action(action)
        env.agent.before_simulation_step()
        torques.append(arm_of(env).diagnostics.torque)
    assert torch.allclose(torques[1], 1.5 * torques[0], atol=1e-3)


def test_the_robot_is_read_once_and_no_reset_reads_it_again(make_many, monkeypatch):
    reads = []
    for real in (inertias.read_bodies, inertias.read_inertias):

        def noting(*arguments, real=real):
            reads.append((real.__name__, list(arguments[2]) if arguments[2:] else None))
            return real(*arguments)

        monkeypatch.setattr(inertias, real.__name__, noting)
    env = make_many(IMPEDANCE)
    env.step(action_for(env))
    assert reads == [("read_bodies", None), ("read_inertias", [0, 1, 2])]

    for owner, name in ((LINK, "mass"), (JOINT, "armature"), (JOINT, "stiffness")):
        real = getattr(owner, name)
        getter = lambda x, name=name, real=real: (reads.append(name), real.fget(x))[1]  # noqa: E731
        monkeypatch.setattr(owner, name, property(getter, real.fset))
    reads.clear()
    env.cube._bodies[0].mass = 0.2
    env.reset(seed=1)
    env.step(action_for(env))
    assert reads == []
    env.agent.robot.links[5]._objs[1].mass = 3.0
    env.step(action_for(env))
    assert [x for x in reads if isinstance(x, tuple)] == [("read_inertias", [1])]


LINK, JOINT = sapien.physx.PhysxArticulationLinkComponent, sapien.physx.PhysxArticulationJoint
EDITS = {
    "mass": lambda x: setattr(x, "mass", 9.0),
    "set_mass": lambda x: x.set_mass(9.0),
    "inertia": lambda x: x.set_inertia([0.5, 0.5, 0.5]),
    "centre": lambda x: setattr(x, "cmass_local_pose", sapien.Pose([0.3, 0, 0])),
    "armature": lambda x: x.joint.set_armature([0.5]),
    "length": lambda x: x.joint.set_pose_in_parent(
        sapien.Pose([0, 0, 0.1]) * x.joint.pose_in_parent
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_at_any_time_gives_the_torques_of_a_robot_built_so(make_many, monkeypatch, edit):
    def change(agent):
        EDITS[edit](agent.robot.links_map["panda_link4"]._objs[1])

    def torques(env):
        env.reset(seed=0, options={"env_idx": torch.tensor([1], device=env.device)})
        env.agent.set_action(action_for(env, 0.5, 0.5, 0.5))
        env.agent.before_simulation_step()
        return arm_of(env).diagnostics.torque[1]

    plugin.configure("torch")
    edited = make_many(OSC)
    before = torques(edited)
    change(edited.agent)
    monkeypatch.setattr(Panda, "_after_loading_articulation", change)
    expected = torques(make_many(OSC))
    assert (expected - before).abs().max() > 0.1
    assert torch.allclose(torques(edited), expected, atol=1e-3)


def test_gravity_that_is_turned_on_later_is_compensated(make_many):
    env = make_many(IMPEDANCE)
    env.step(action_for(env))
    start = arm_of(env).ee_pos.clone()
    for link in env.agent.robot.links:
        link._objs[1].disable_gravity = False
    run(env, action_for(env), 20)
    assert (arm_of(env).diagnostics.torque.abs().amax(dim=1) > 20).tolist() == [False, True, False]
    assert (arm_of(env).ee_pos - start).norm(dim=1).max() < 1e-3


@slow
def test_a_payloads_weight_is_carried_though_the_links_have_none(make_one):
    plugin.configure("torch")
    env = make_one(IMPEDANCE)
    arm_of(env).configure(payload=0.5)
    start = arm_of(env).ee_pos.clone()
    push_on_hand(env, [0, 0, -0.5 * 9.81])
    run(env, action_for(env), 40)
    assert (arm_of(env).ee_pos - start).norm() < 1e-3


@each_mode
def test_a_wrist_that_turns_on_and_on_stays_off_its_limit(make_one, mode):
    env, margins = make_one(mode), []
    for _ in range(40):
        env.step(action_for(env, 0, 0, 0, 0, 0, 1))
        margins.append(2.8973 - abs(float(arm_of(env).qpos[0, 6])))
    assert 0.02 < min(margins) < 0.05
    assert arm_of(env).diagnostics.at_limit


@pytest.mark.parametrize(("mode", "when"), [(OSC, "configured"), (IMPEDANCE, "written later")])
def test_a_gain_that_the_substep_cannot_carry_is_limited_with_a_message(make, mode, when):
    env = make(mode)
    arm, stiffness = arm_of(env), torch.full((env.num_envs, 2), 10.0, device=env.device)
    with pytest.warns(UserWarning, match="every 0.01 s.*raise sim_freq"):
        arm.configure(stiffness=(1e5, 1e5) if when == "configured" else PerEnv(stiffness))
        env.step(action_for(env, 0.2, 0, 0.2, 0.1))
        stiffness.fill_(1e5)
        run(env, action_for(env), 60)
        assert arm.diagnostics.gain_limited.all()
        assert arm.qvel.abs().max() < 0.01
        env.reset()


@each_mode
def test_a_nan_row_is_damped_to_rest_and_flagged(make_many, mode):
    env = make_many(mode)
    action = action_for(env, 0, 0.5, 0.5, gripper=-1)
    run(env, action, 4)
    arm, closed = arm_of(env), env.agent.controller.controllers["gripper"]._target_qpos.clone()
    assert arm.qvel.abs().amax(dim=1).min() > 0.1
    action[0, 1], action[1, 6] = math.nan, math.inf
    run(env, action, 8)
    assert arm.diagnostics.invalid.tolist() == [True, True, False]
    before = arm.qpos.clone()  # PhysX reports about 1e-3 rad/s for a gripping arm at rest.
    env.step(action)
    speed = (arm.qpos - before).abs().amax(dim=1) * env.control_freq
    assert (speed < 1e-3).tolist() == [True, True, False]
    assert torch.equal(env.agent.controller.controllers["gripper"]._target_qpos, closed)
    assert env.get_state().isfinite().all()
    env.step(action_for(env))
    assert not arm.diagnostics.invalid.any()


def test_the_gripper_picks_up_the_cube(make_one):
    env = make_one(IMPEDANCE)
    arm = arm_of(env)
    cube = env.cube.pose.p.clone()
    for height, gripper, steps in ((0.08, 1, 30), (0, 1, 30), (0, -1, 10), (0.15, -1, 30)):
        for _ in range(steps):
            move = (cube + torch.tensor([0, 0, height]) - arm.ee_pos)[0] / 0.05
            env.step(action_for(env, *move.tolist(), gripper=gripper))
    assert env.cube.pose.p[0, 2] > 0.15


ARMS = {
    "fetch": [
        0,
        0,
        0,
        0.386,
        0,
        0,
        0,
        -math.pi / 4,
        0,
        math.pi / 4,
        0,
        math.pi / 3,
        0,
        0.015,
        0.015,
    ],
    "panda_stick": robots.PANDA_REST.tolist(),
    "floating_panda_gripper": [0, 0, 0.5, 0, 0, 0, 0.04, 0.04],
    "so100": [0, 0.2, 0.1, 0.6, 0, 0],
    "koch-v1.1": [0, 1.8, 2.2, 0.3, 0, 0.6],
}


@needs_release("3.0.1", "all of these arms")
@pytest.mark.filterwarnings(LIMITED)
@each_mode
@pytest.mark.parametrize("uid", ARMS)
def test_other_bundled_arms_reach_a_goal(make_one, uid, mode):
    plugin.configure("torch")
    env = make_one(mode, "Empty-v1", robot_uids=uid)
    env.agent.robot.set_pose(sapien.Pose([0, 0, 0.2]))
    set_qpos(env, torch.tensor([ARMS[uid]], dtype=torch.float32))
    env.agent.controller.reset()
    arm = arm_of(env)
    goal = arm.ee_pose_at_base.p + torch.tensor([0, 0, 0.02])
    env.step(action_for(env, 0, 0, 0.4, gripper=0))
    run(env, None, 25)
    assert (arm.ee_pose_at_base.p - goal).norm() < 0.003
    assert arm.qvel.abs().max() < 0.1


@pytest.mark.parametrize("mimic", [None, ("first", 1, 0)])
def test_an_own_agent_gets_the_modes_unless_a_tendon_moves_its_arm(make_one, tmp_path, mimic):
    path = tmp_path / "robot.urdf"
    joints = joint("first", "base", "a"), joint("second", "a", "hand", axis="0 1 0", mimic=mimic)
    path.write_text(f'<robot name="r"><link name="base"/>{"".join(joints)}</robot>')
    agent = type("Own", (BaseAgent,), {"uid": "own", "urdf_path": str(path)})
    plugin.add_ee_modes(agent, "hand")
    plugin.configure("torch", stiffness=(100, 1), hold=True)
    with pytest.raises(EEControlError, match="mimic joints") if mimic else nullcontext():
        env = make_one(IMPEDANCE, "Empty-v1", robot_uids=agent)
        env.step(torch.zeros(1, 6))
        start = arm_of(env).ee_pos.clone()
        push_on_hand(env, [5, -2, 0])
        run(env, torch.zeros(1, 6), 20)
        assert (arm_of(env).ee_pos - start)[0, :2].tolist() == pytest.approx(
            [0.05, -0.02], rel=0.02
        )
