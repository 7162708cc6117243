"""End-effector modes for arms that ManiSkill gives none."""

import numpy as np
import pytest
import torch
from mani_skill.agents.base_agent import BaseAgent
from mani_skill.agents.controllers import PDJointPosControllerConfig
from mani_skill.agents.registration import REGISTERED_AGENTS
from mani_skill.agents.robots import Fetch, Panda

import ee_control.maniskill as plugin
from benchmarks.reference import Reference, errors, join_pose, split_pose
from ee_control import Chain, Controller, EEControlError, Kinematics, solve_ik
from tests.maniskill.test_robots import assert_lands
from tests.support import robots
from tests.support.selection import sampled, slow
from tests.support.sim import (
    MODES,
    TORQUE_MODES,
    VARIABLE,
    all_drive_targets,
    arm_action,
    arm_of,
    hand_at_drive_targets,
    needs_release,
    place_arm,
    stock_goal,
)

pytestmark = sampled

needs_small_arms = needs_release("3.0.0b22", "these versions of the SO-100 and Koch")
BENT = {"so100": [0.1, -0.6, 0.9, 0.5, 0.2], "koch-v1.1": [0.1, 1.2, 1.6, 0.3, 0.2]}
ADDED_MODES = [*MODES, *TORQUE_MODES, VARIABLE]
STOCK_MODES = ["pd_joint_delta_pos", "pd_joint_pos", "pd_joint_target_delta_pos"]


@pytest.fixture(autouse=True)
def _no_compiling(_fresh_process_state):
    plugin.configure("torch")


def own_panda():
    class Own(BaseAgent):
        uid, urdf_path = "own", str(robots.PANDA_URDF)

        @property
        def _controller_configs(self):
            names = [joint.name for joint in self.robot.active_joints]
            gains = 100 * np.arange(1, 10)
            config = PDJointPosControllerConfig(names, None, None, gains, 50, 80)
            config.normalize_action = False
            return {"pd_joint_pos": config}

    return Own


def joint_modes_of(stock):
    class Own(stock):
        @property
        def _controller_configs(self):
            return {m: c for m, c in super()._controller_configs.items() if "_ee_" not in m}

    return Own


@needs_small_arms
def test_a_task_that_reads_the_whole_robots_targets_runs(make_one):
    env = make_one(task="SO100GraspCube-v1", robot_uids="so100")
    env.step(torch.ones(1, 7))
    assert torch.equal(env.agent.controller._target_qpos, all_drive_targets(env.agent.robot))
    assert not hasattr(make_one("pd_joint_pos").agent.controller, "_target_qpos")


def gains(env):
    joints = [joint._objs[0] for joint in env.agent.robot.active_joints]
    return [(j.stiffness, j.damping, j.force_limit, j.friction, j.drive_mode) for j in joints]


def joints_by_part(env):
    return {key: list(c.config.joint_names) for key, c in env.agent.controller.controllers.items()}


@needs_small_arms
@pytest.mark.parametrize("uid", BENT)
def test_the_small_arms_get_the_five_modes(make, uid):
    joint_gains = gains(make("pd_joint_pos", "Empty-v1", robot_uids=uid))
    for mode in MODES:
        env = make(mode, "Empty-v1", robot_uids=uid)
        assert gains(env) == joint_gains
        assert env.single_action_space.shape == (7 if mode.endswith("pose") else 4,)
        assert (env.single_action_space.low[-1], env.single_action_space.high[-1]) == (-1, 1)
        place_arm(env, torch.tensor(BENT[uid]))
        arm = arm_of(env)
        action = arm_action(arm, 0.1)
        goal = split_pose(stock_goal(arm, action))
        arm.set_action(action)
        assert errors(hand_at_drive_targets(env), goal)[0].max() < 1e-3, mode
        assert env.step(torch.zeros(env.action_space.shape))[0].isfinite().all()


@needs_small_arms
def test_the_so100_follows_its_target_under_physics(make):
    env = make("pd_ee_target_delta_pos", robot_uids="so100")
    start = env.agent.finger1_tip.pose.p.clone()
    for rise in [0.1] * 3 + [0] * 20:
        env.step(torch.tensor([0, 0, rise, 1.0]).repeat(env.num_envs, 1))
    moved = (env.agent.finger1_tip.pose.p - start).cpu()
    assert (moved - torch.tensor([0, 0, 0.03])).norm(dim=1).max() < 1e-3
    jaw_open = env.agent.robot.get_qlimits()[:, -1, 1]
    assert (env.agent.robot.get_qpos()[:, -1] - jaw_open).abs().max() < 0.01


@needs_small_arms
@pytest.mark.parametrize("uid", BENT)
def test_stock_modes_stay_and_unregister_removes_ours(make_one, uid):
    stock = make_one(None, "Empty-v1", stock=True, robot_uids=uid)
    ours = make_one(None, "Empty-v1", robot_uids=uid)
    assert stock.agent.supported_control_modes == STOCK_MODES
    assert ours.agent.supported_control_modes == STOCK_MODES + ADDED_MODES
    assert ours.agent.controller.config == stock.agent.controller.config


@needs_small_arms
def test_subclasses_of_a_bundled_arm_keep_working(make_one):
    so100 = REGISTERED_AGENTS["so100"].agent_cls

    class Softer(so100):
        @property
        def _controller_configs(self):
            configs = super()._controller_configs
            for config in configs.values():
                config.stiffness = 10
            return configs

    class OtherLinks(so100):
        urdf_path, urdf_config = REGISTERED_AGENTS["koch-v1.1"].agent_cls.urdf_path, None
        _after_loading_articulation = BaseAgent._after_loading_articulation

    same = type("Same", (so100,), {})
    for agent, added in ((Softer, []), (OtherLinks, []), (same, ADDED_MODES)):
        env = make_one(None, "Empty-v1", robot_uids=agent)
        assert env.agent.supported_control_modes == STOCK_MODES + added
    plugin.add_ee_modes(Softer, "Fixed_Jaw")
    arm = arm_of(make_one("pd_ee_delta_pos", "Empty-v1", robot_uids=Softer))
    assert (arm.ee_link.name, arm.config.stiffness) == ("Fixed_Jaw", [10] * 5)


@slow
@needs_small_arms
@pytest.mark.parametrize("orientation", ["reachable", "held", "random"])
@pytest.mark.parametrize("start", ["within 0.5 rad", "solve_ik"])
def test_the_so100_reaches_99_percent_of_positions_within_a_millimetre(start, orientation):
    path = robots.maniskill_urdf("so100/so100.urdf")
    chain = Chain.from_urdf(path, "Fixed_Jaw_tip")
    reference, controller, hand = Reference(path, chain), Controller(chain), Kinematics(chain)
    solution = robots.anywhere(chain, 4000)
    goal = reference.pose(solution)
    pose = join_pose(goal)
    if orientation == "random":
        pose[:, 3:] = torch.randn(4000, 4)
    q = (solution + torch.rand(4000, 5) - 0.5).clamp(*robots.limits(chain))
    if start == "solve_ik":
        if orientation == "held":
            pose[:, 3:] = hand.pose(torch.tensor(BENT["so100"]))[3:]
        q = solve_ik(chain, pose, starts=32).q
    for _ in range(0 if start == "solve_ik" else 50):
        if orientation == "held":
            pose[:, 3:] = hand.pose(q)[:, 3:]
        q = controller.reach(q, pose)
    share = (reference.errors(q, goal)[0] < 1e-3).mean()
    print(f"{share:.1%} within 1 mm")
    assert share >= 0.99


def test_one_call_gives_an_own_agent_the_modes(make):
    agent = own_panda()
    plugin.add_ee_modes(agent, ee_link="panda_hand_tcp", max_translation=0.05)
    default = make(None, "Empty-v1", robot_uids=agent)
    assert default.agent.supported_control_modes == ["pd_joint_pos", *ADDED_MODES]
    for mode in MODES:
        env = make(mode, "Empty-v1", robot_uids=agent)
        assert gains(env) == gains(default)
        assert joints_by_part(env)["gripper"] == ["panda_finger_joint1", "panda_finger_joint2"]
        assert arm_of(env).config.pos_upper == (2 if mode == "pd_ee_pose" else 0.05)
        place_arm(env, robots.near_rest(env.num_envs))
        assert_lands(env)
        assert env.step(torch.zeros(env.action_space.shape))[0].isfinite().all()


@pytest.mark.parametrize(("stock", "link"), [(Panda, "panda_hand_tcp"), (Fetch, "gripper_link")])
def test_derived_modes_have_the_parts_that_maniskill_wrote(make_one, stock, link):
    agent = joint_modes_of(stock)
    plugin.add_ee_modes(agent, link)
    derived, written = (make_one(task="Empty-v1", robot_uids=a) for a in (agent, stock))
    assert list(joints_by_part(derived).items()) == list(joints_by_part(written).items())
    assert derived.single_action_space == written.single_action_space
    assert gains(derived) == gains(written)


def test_joints_left_out_of_the_arm_keep_a_controller(make_one):
    agent, names = joint_modes_of(Panda), [f"panda_joint{i}" for i in (1, 2, 4, 5, 6, 7)]
    plugin.add_ee_modes(agent, "panda_hand_tcp", arm_joints=names)
    parts = joints_by_part(make_one(task="Empty-v1", robot_uids=agent))
    assert list(parts) == ["arm", "rest_of_arm", "gripper"]
    assert (parts["arm"], parts["rest_of_arm"]) == (names, ["panda_joint3"])


def test_a_joint_under_velocity_control_is_not_called_unknown(make_one):
    agent = joint_modes_of(Fetch)
    plugin.add_ee_modes(agent, "gripper_link", arm_joints=["root_x_axis_joint", "elbow_flex_joint"])
    words = "'root_x_axis_joint' is not position-controlled in the mode 'pd_joint_pos'.*'elbow_flex"
    with pytest.raises(EEControlError, match=words):
        make_one(task="Empty-v1", robot_uids=agent)


def test_a_mode_that_the_agent_has_is_kept(make_one):
    agent = type("Own", (Panda,), {})
    plugin.add_ee_modes(agent, "panda_link7")
    assert arm_of(make_one(task="Empty-v1", robot_uids=agent)).ee_link.name == "panda_hand_tcp"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"agent_cls": "panda"}, "subclass of BaseAgent"),
        ({"ee_link": None}, "ee_link must be a name"),
        ({"max_rotation": -1}, "max_rotation must be a positive"),
        ({"arm_joints": "panda_joint1"}, "list of distinct joint names"),
        ({"ee_link": "panda_tcp"}, r"Own.*'panda_tcp'. Did you mean.*'panda_hand_tcp'"),
        ({"ee_link": "panda_link0"}, "No joint above 'panda_link0'"),
        ({"joint_mode": "joints"}, "joint_mode 'joints'.*'pd_joint_pos'"),
        ({"arm_joints": ["panda_finger_joint1"]}, "_joint1' does not move.*'panda_joint7'"),
        ({"arm_joints": ["panda_joint8"]}, "'panda_joint8' is fixed.*'panda_joint7'"),
        ({"arm_joints": ["panda_joint9"]}, "Unknown arm joint 'panda_joint9'"),
    ],
)
def test_wrong_arguments_are_named(make_one, arguments, words):
    agent = own_panda()
    with pytest.raises(EEControlError, match=words):
        plugin.add_ee_modes(**{"agent_cls": agent, "ee_link": "panda_hand_tcp", **arguments})
        make_one(task="Empty-v1", robot_uids=agent)
