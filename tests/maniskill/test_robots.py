"""Every robot and end-effector mode that stock can construct without a download."""

import os
from contextlib import suppress
from types import SimpleNamespace

import pytest
import sapien
import torch
from mani_skill.agents.base_agent import BaseAgent
from mani_skill.agents.controllers import PDEEPosControllerConfig
from mani_skill.agents.registration import REGISTERED_AGENTS
from mani_skill.agents.robots import Panda
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.envs.tasks.empty_env import EmptyEnv

import ee_control.maniskill as plugin
from ee_control import EEControlError
from ee_control.maniskill import release
from tests.maniskill.conftest import Maker
from tests.support import robots
from tests.support.reference import errors, landed, split_pose
from tests.support.sim import (
    MODES,
    arm_action,
    arm_of,
    hand_at_drive_targets,
    needs_release,
    place_arm,
    set_qpos,
    stock_goal,
    with_gripper,
)

BUNDLED = [
    uid
    for uid, spec in REGISTERED_AGENTS.items()
    if os.path.exists(str(spec.agent_cls.urdf_path or spec.agent_cls.mjcf_path))
]


@pytest.fixture(scope="module")
def stock_action_shapes():
    """By robot and end-effector mode, for each that stock can construct."""
    shapes, make = {}, Maker("one", None)
    plugin.allow_missing_vulkan()
    for uid in BUNDLED:
        try:
            env = make(None, "Empty-v1", stock=True, robot_uids=uid)
        except RuntimeError:
            continue  # Some releases ship a robot without its meshes.
        for mode, configs in env.agent._controller_configs.items():
            parts = configs.values() if isinstance(configs, dict) else [configs]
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


@needs_release("3.0.0b20", "build_separate")
@pytest.mark.parametrize("differ", [False, True])
def test_separately_built_robots_work_or_are_refused(make_many, monkeypatch, differ):
    def load_separately(env, options):
        BaseEnv._load_agent(env, options, sapien.Pose(), build_separate=True)

    def lengthen_one(agent):
        joint = agent.robot.joints_map["panda_joint3"]._objs[2]
        joint.pose_in_parent = sapien.Pose([0, 0.01, 0]) * joint.pose_in_parent

    monkeypatch.setattr(EmptyEnv, "_load_agent", load_separately)
    if differ:
        monkeypatch.setattr(Panda, "_after_loading_articulation", lengthen_one)
        with pytest.raises(
            EEControlError, match="'panda_joint3' differs between environments 0 and 2"
        ):
            make_many(task="Empty-v1")
    else:
        env = make_many(task="Empty-v1")
        place_arm(env, robots.near_rest(3))
        assert_lands(env, 1.0)
