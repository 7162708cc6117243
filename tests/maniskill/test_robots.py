"""Every robot and end-effector mode that stock can construct without a download."""

import os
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

from ee_control import EEControlError
from tests.support import robots
from tests.support.reference import errors, landed, split_pose
from tests.support.sim import (
    MODES,
    arm_action,
    arm_of,
    hand_at_drive_targets,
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


def end_effector_modes(agent):
    for mode, configs in agent._controller_configs.items():
        parts = configs.values() if isinstance(configs, dict) else [configs]
        if any(isinstance(part, PDEEPosControllerConfig) for part in parts):
            yield mode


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


def test_every_bundled_robot_and_mode(make):
    worked = set()
    for uid in BUNDLED:
        for mode in end_effector_modes(make(None, "Empty-v1", robot_uids=uid, num_envs=1).agent):
            try:
                stock = make(mode, "Empty-v1", robot_uids=uid, stock=True, num_envs=1)
            except (ValueError, TypeError):
                continue  # Its action space has no bounds, which newer Gymnasium refuses.
            env = make(mode, "Empty-v1", robot_uids=uid)
            assert env.single_action_space.shape == stock.single_action_space.shape
            limits = env.agent.robot.get_qlimits().clamp(-1.5, 1.5)
            set_qpos(env, 0.7 * limits[..., 0] + 0.3 * limits[..., 1])
            env.agent.controller.reset()
            assert_lands(env)
            assert env.step(torch.zeros(env.action_space.shape))[0].isfinite().all(), (uid, mode)
            worked.add((uid, mode))
    assert worked >= {
        *((uid, mode) for uid in ("panda", "panda_wristcam", "panda_stick") for mode in MODES),
        *(("fetch", mode) for mode in MODES[:4]),
        *((uid, "pd_ee_delta_pose_align") for uid in ("fetch", "panda_stick")),
        *((uid, "pd_ee_delta_pose") for uid in ("floating_panda_gripper", "xarm7_ability")),
        ("xarm7_ability", "pd_ee_target_delta_pose"),
    }


def test_two_robots_each_get_their_own_controller(make):
    env = make(task="TwoRobotPickCube-v1")
    arms = {uid: arm_of(agent) for uid, agent in env.agent.agents_dict.items()}
    actions = {uid: with_gripper(arm_action(arm, 0.5)) for uid, arm in arms.items()}
    goals = {uid: stock_goal(arm, actions[uid][:, :6]) for uid, arm in arms.items()}
    env.agent.set_action(actions)
    for uid, agent in env.agent.agents_dict.items():
        view = SimpleNamespace(
            agent=agent, scene=env.scene, device=env.device, gpu_sim_enabled=env.gpu_sim_enabled
        )
        assert landed(*errors(hand_at_drive_targets(view), split_pose(goals[uid]))).all()
    assert env.step(actions)[0].isfinite().all()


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
