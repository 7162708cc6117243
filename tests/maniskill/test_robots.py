"""Every robot and end-effector mode that stock can construct without a download."""

import math
import os
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
import sapien
import torch
from mani_skill.agents.base_agent import BaseAgent
from mani_skill.agents.controllers import PDEEPosControllerConfig
from mani_skill.agents.registration import REGISTERED_AGENTS
from mani_skill.agents.robots import Panda
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.envs.scene import ManiSkillScene
from mani_skill.envs.tasks.empty_env import EmptyEnv
from sapien import physx

import ee_control.maniskill as plugin
from benchmarks.reference import errors, landed, split_pose
from ee_control import EEControlError, Kinematics
from ee_control.backends.fused.source import row_function
from ee_control.maniskill import release
from ee_control.maniskill.simulator.articulation import controlled_robots
from tests.maniskill.conftest import Maker
from tests.support import robots
from tests.support.selection import sampled, slow
from tests.support.sim import (
    MODES,
    all_drive_targets,
    arm_action,
    arm_of,
    hand_at_drive_targets,
    needs_release,
    panda_with,
    place_arm,
    set_qpos,
    stock_goal,
    with_gripper,
)

pytestmark = sampled(make="many on cpu")

BUNDLED = [
    uid
    for uid, spec in REGISTERED_AGENTS.items()
    if spec.agent_cls.__module__.startswith("mani_skill")
    and os.path.exists(str(spec.agent_cls.urdf_path or spec.agent_cls.mjcf_path))
]


@pytest.fixture(scope="module")
def stock_action_shapes():
    """By robot and end-effector mode, for each that stock can construct."""
    shapes, make = {}, Maker("one", None)
    for uid in BUNDLED:
        try:
            env = make(None, "Empty-v1", stock=True, robot_uids=uid)
        except RuntimeError:
            continue  # Some releases ship a robot without its meshes.
        for mode in env.agent.supported_control_modes:
            configs = env.agent._controller_configs[mode]
            parts = configs.values() if isinstance(configs, dict) else [configs]
            if mode == "pd_ee_pose_quat":
                continue  # Stock has no room for the quaternion, and fails at its first step.
            if any(isinstance(part, PDEEPosControllerConfig) for part in parts):
                # Some action spaces have no bounds, which newer Gymnasium refuses.
                with suppress(ValueError):
                    stock = make(mode, "Empty-v1", stock=True, robot_uids=uid)
                    shapes[uid, mode] = stock.single_action_space.shape
    make.close()
    return shapes


def assert_lands(env, size=0.1):
    arm = arm_of(env)
    if arm.config.use_delta and arm.config.normalize_action and hasattr(arm.config, "rot_lower"):
        size *= min(1, 0.1 / abs(arm.config.rot_lower))
    action = arm_action(arm, size)
    goal = split_pose(stock_goal(arm, action))
    arm.set_action(action)
    assert landed(*errors(hand_at_drive_targets(env), goal)).all(), (
        env.robot_uids,
        env.control_mode,
    )


def assert_chain_is_the_simulators(env):
    """Returns the chain, after comparing poses with all of the robot's joints placed at random."""
    arm, robot = arm_of(env), env.agent.robot
    (chain,) = controlled_robots(robot, arm.config).chains
    lower, upper = robot.get_qlimits().cpu().clamp(-2, 2).unbind(-1)
    qpos = lower + (upper - lower) * torch.rand(lower.shape)
    set_qpos(env, qpos)
    names = [joint.name for joint in robot.active_joints]
    pose = Kinematics(chain, "torch").pose(qpos[:, [names.index(n) for n in chain.joint_names]])
    metres, radians = errors(split_pose(pose), split_pose(arm.ee_pose_at_base.raw_pose))
    assert max(metres.max(), radians.max()) < 1e-5
    return chain


@slow
def test_every_bundled_robot_and_mode(stock_action_shapes, make):
    assert {uid for uid, _ in stock_action_shapes} >= {"panda", "panda_stick", "fetch"}
    assert {mode for _, mode in stock_action_shapes} >= {*MODES[:4], "pd_ee_delta_pose_align"}
    for (uid, mode), shape in stock_action_shapes.items():
        env = make(mode, "Empty-v1", robot_uids=uid)
        assert env.single_action_space.shape == shape
        limits = env.agent.robot.get_qlimits().clamp(-1.5, 1.5)
        set_qpos(env, 0.7 * limits[..., 0] + 0.3 * limits[..., 1])
        env.agent.controller.reset()
        if getattr(arm_of(env).config, "rot_lower", 0) is not None:  # Else stock has no goal.
            assert_lands(env)
        assert env.step(torch.zeros(env.action_space.shape))[0].isfinite().all(), (uid, mode)


def test_two_robots_each_get_their_own_controller(make):
    env = make(task="TwoRobotPickCube-v1")
    arms = {uid: arm_of(agent) for uid, agent in env.agent.agents_dict.items()}
    views = {
        uid: SimpleNamespace(agent=agent, scene=env.scene, device=env.device)
        for uid, agent in env.agent.agents_dict.items()
    }
    for view in views.values():
        place_arm(view, robots.near_rest(env.num_envs, 0.1))
    actions = {uid: with_gripper(arm_action(arm, 0.5)) for uid, arm in arms.items()}
    goals = {uid: stock_goal(arm, actions[uid][:, :6]) for uid, arm in arms.items()}
    env.agent.set_action(actions)
    for uid, view in views.items():
        assert landed(*errors(hand_at_drive_targets(view), split_pose(goals[uid]))).all()
    assert env.step(actions)[0].isfinite().all()


@pytest.mark.skipif(release.is_before("3.0.0b10"), reason="early MJCF loaders fail on this file")
def test_an_agent_from_mjcf_with_pivots_off_its_links_origins(make, tmp_path):
    body = (
        '<body name="link{0}" pos="0.02 0 0.15"><geom type="sphere" size="0.01"/>'
        '<joint name="joint{0}" type="hinge" axis="{1}" pos="0.01 0.02 -0.03" range="-170 170"/>'
    )
    axes = ["0 0 1", "0 1 0", "0 1 0", "0 0 1", "0 1 0", "1 0 0"]
    path = tmp_path / "arm.xml"
    path.write_text(
        '<mujoco model="arm"><worldbody><body name="plinth" pos="0 0 0.1">'
        + "".join(body.format(*pair) for pair in enumerate(axes))
        + "</body>" * 7
        + "</worldbody></mujoco>"
    )

    class Arm(BaseAgent):
        uid, mjcf_path = "own_arm", str(path)

        @property
        def _controller_configs(self):
            names = [joint.name for joint in self.robot.active_joints]
            config = PDEEPosControllerConfig(names, -0.1, 0.1, 1e3, 1e2, ee_link="link5")
            return {"pd_ee_delta_pos": config}

    env = make("pd_ee_delta_pos", "Empty-v1", robot_uids=Arm)
    place_arm(env, torch.tensor([0.2, 0.5, 1.0, 0.3, 0.6, 0.2]))
    assert_lands(env)
    assert_chain_is_the_simulators(env)


@pytest.mark.parametrize("has_file", [True, False])
def test_velocity_limits_need_the_urdf_but_geometry_does_not(make, has_file):
    plugin.configure("torch")
    env = make(task="Empty-v1", robot_uids=Panda if has_file else panda_with(urdf_path=None))
    place_arm(env, robots.near_rest(env.num_envs))
    assert_lands(env)
    stated = (2.175,) * 4 + (2.61,) * 3 if has_file else (math.inf,) * 7
    assert assert_chain_is_the_simulators(env).max_velocity == stated


@pytest.mark.parametrize("scale", [0.5, 2.0])
def test_a_scaled_robot(make, monkeypatch, scale):
    def scaled_loader(scene, stock=ManiSkillScene.create_urdf_loader):
        loader = stock(scene)
        loader.scale = scale
        return loader

    plugin.configure("torch")
    monkeypatch.setattr(ManiSkillScene, "create_urdf_loader", scaled_loader)
    joints = [*(f"panda_joint{i}" for i in range(1, 8)), "panda_finger_joint1"]
    agent = panda_with(joint_names=joints, ee_link="panda_leftfinger")
    env = make(task="Empty-v1", robot_uids=agent)
    place_arm(env, torch.cat([robots.PANDA_REST, torch.tensor([0.01])]))
    assert_lands(env)
    assert assert_chain_is_the_simulators(env).upper[-1] == pytest.approx(0.04 * scale)


@pytest.mark.parametrize("numbers", [(1, 2, 4, 5, 6, 7), (7, 6, 3, 2, 4, 1), (4,)], ids=str)
def test_any_subset_of_the_joints_moves_while_the_others_are_read(make, numbers):
    plugin.configure("torch")
    columns = [number - 1 for number in numbers]
    names = [f"panda_joint{number}" for number in numbers]
    agent = panda_with(joint_names=names, use_delta=False, normalize_action=False)
    env = make(task="Empty-v1", robot_uids=agent)
    arm, robot = arm_of(env), env.agent.robot
    start = torch.tensor([0.3, 0.5, 0.6, -1.8, 0.9, 1.7, 0.4, 0, 0]).repeat(env.num_envs, 1)
    start[:, :7] += 0.1 * torch.randn(env.num_envs, 7)
    end = start.clone()
    end[:, columns] += 0.05
    set_qpos(env, end)
    position, rotation = goal = split_pose(arm.ee_pose_at_base.raw_pose)
    set_qpos(env, start)
    before = all_drive_targets(robot).clone()
    arm.set_action(torch.tensor(np.hstack([position, rotation.as_euler("XYZ")])).float())
    assert landed(*errors(hand_at_drive_targets(env), goal)).all()
    assert (all_drive_targets(robot) != before).any(0).nonzero()[:, 0].tolist() == sorted(columns)


@pytest.mark.parametrize(
    "separate", [False, pytest.param(True, marks=needs_release("3.0.0b20", "build_separate"))]
)
@pytest.mark.parametrize("differ", ["nothing", "length", "axis", "limits", "off the chain"])
def test_robots_that_differ_each_land(make_many, monkeypatch, separate, differ):
    def load_separately(env, options):
        BaseEnv._load_agent(env, options, sapien.Pose(), build_separate=True)

    def change_one(agent):
        name = "panda_finger_joint1" if differ == "off the chain" else "panda_joint3"
        joint = agent.robot.joints_map[name]._objs[2]
        if differ == "limits":
            joint.limits = 0.5 * joint.limits
        elif differ == "axis":
            tilt = sapien.Pose([0, 0.02, 0], [0.995, 0, 0.0998749, 0])
            joint.pose_in_parent = joint.pose_in_parent * tilt
            joint.pose_in_child = joint.pose_in_child * tilt
        elif differ != "nothing":
            joint.pose_in_parent = sapien.Pose([0, 0.05, 0]) * joint.pose_in_parent

    if separate:
        monkeypatch.setattr(EmptyEnv, "_load_agent", load_separately)
    monkeypatch.setattr(Panda, "_after_loading_articulation", change_one)
    env = make_many(task="Empty-v1")
    place_arm(env, robots.near_rest(3, 0.1))
    assert_lands(env, 1.0)
    given = arm_of(env).export().spec.given
    assert len(given.keys() & {"link_frames", "joint_limits"}) == (
        differ in ("length", "axis", "limits")
    )


@slow
@pytest.mark.parametrize("preset", ["accurate", "maniskill_cpu"])
def test_random_link_lengths_follow_a_path_with_their_tools(
    make_many, monkeypatch, backend, preset
):
    def stretch(agent):
        rng = np.random.default_rng(0)
        for name in ("panda_joint3", "panda_joint5", "panda_joint7", "panda_hand_tcp_joint"):
            for joint in agent.robot.joints_map[name]._objs:
                usual = joint.pose_in_parent
                joint.pose_in_parent = sapien.Pose(usual.p * rng.uniform(0.8, 1.2), usual.q)

    monkeypatch.setattr(Panda, "_after_loading_articulation", stretch)
    monkeypatch.setattr(Panda, "disable_self_collisions", True)  # Shortened links overlap.
    plugin.configure(backend, preset=preset, tool_offset=(0.02, 0, 0.05))
    env = make_many("pd_ee_target_delta_pose", "Empty-v1")
    place_arm(env, robots.near_rest(3))
    arm = arm_of(env)
    for step in range(200 if backend == "fused" else 10):
        action = 0.03 * torch.tensor([[-math.sin(step / 16), math.cos(step / 16), 0, 0, 0, 0]] * 3)
        env.step(with_gripper(action.to(env.device)))
    goal = split_pose(arm.get_state()["target_pose"])
    assert np.max(errors(hand_at_drive_targets(env), goal)) < 2e-4
    assert not plugin.action_to_follow(env, arm.ee_pose_at_base.raw_pose).saturated.any()


@slow
def test_joints_that_a_task_edits_before_the_first_step_are_seen(make_many):
    for lowest in ([-2.1] * 3, [-2.1, -2.2, -2.05]):
        env = make_many()
        for elbow, lower in zip(env.agent.robot.joints_map["panda_joint4"]._objs, lowest):
            elbow.limits = np.array([[lower, -1.8]], np.float32)
        arm_of(env).set_action(torch.tensor([[-1.0, 0, 0, 0, 0, 0]] * 3))
        assert arm_of(env).diagnostics.q[:, 3].tolist() == pytest.approx(lowest)
        assert arm_of(env).diagnostics.at_limit.all()


@slow
def test_an_interrupted_first_step_does_not_lose_those_edits(make_many, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    env, lowest, back = make_many(), [-2.1, -2.2, -2.05], torch.tensor([[-1.0, 0, 0, 0, 0, 0]] * 3)
    for elbow, lower in zip(env.agent.robot.joints_map["panda_joint4"]._objs, lowest):
        elbow.limits = np.array([[lower, -1.8]], np.float32)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ee_control.maniskill.arm.scene.differences_between", interrupt)
        arm_of(env).set_action(back)
    arm_of(env).set_action(back)
    assert arm_of(env).diagnostics.q[:, 3].tolist() == pytest.approx(lowest)


def test_a_margin_must_fit_every_robot(make_many, monkeypatch):
    def narrow_one(agent):
        agent.robot.joints_map["panda_joint3"]._objs[2].limits = np.float32([[-0.1, 0.1]])

    monkeypatch.setattr(Panda, "_after_loading_articulation", narrow_one)
    plugin.configure("torch")
    with pytest.raises(EEControlError, match=r"0\.2 for 'panda_joint3'.*at most 0\.1"):
        arm_of(make_many(task="Empty-v1")).configure(limit_margin=0.2)


@slow
def test_drawing_new_lengths_and_limits_compiles_nothing(make_many, monkeypatch):
    rng = np.random.default_rng(0)

    def draw(agent):
        for joint in agent.robot.joints_map["panda_joint3"]._objs:
            usual = joint.pose_in_parent
            joint.pose_in_parent = sapien.Pose(usual.p * rng.uniform(0.8, 1.2), usual.q)
            joint.limits = joint.limits * np.float32(rng.uniform(0.8, 1.0))

    monkeypatch.setattr(Panda, "_after_loading_articulation", draw)
    sources = set()
    for _ in range(3):
        env = make_many(task="Empty-v1")
        sources.add(row_function(arm_of(env)._adapter.controller.programs[0], torch.float32))
    assert len(sources) == 1


def test_a_joint_of_another_kind_is_refused(make_many, monkeypatch):
    def change_one(agent):
        # PhysX cannot change the type of a joint that is in a scene.
        odd, real = (
            agent.robot.joints_map["panda_joint3"]._objs[2],
            physx.PhysxArticulationJoint.type,
        )
        kind = property(lambda joint: "prismatic" if joint is odd else real.fget(joint))
        monkeypatch.setattr(physx.PhysxArticulationJoint, "type", kind)

    monkeypatch.setattr(Panda, "_after_loading_articulation", change_one)
    with pytest.raises(EEControlError, match=r"'panda_joint3' has another type.*environment 2"):
        make_many(task="Empty-v1")
