"""Joints that the simulator ties together, judged by where its physics takes the hand."""

import itertools

import pytest
import sapien
import torch
from mani_skill.agents.base_agent import BaseAgent
from mani_skill.agents.controllers import PassiveControllerConfig, PDEEPosControllerConfig
from mani_skill.envs.sapien_env import BaseEnv
from mani_skill.envs.scene import ManiSkillScene
from mani_skill.envs.tasks.empty_env import EmptyEnv
from sapien import physx

import ee_control.maniskill as plugin
from ee_control import Chain, Controller, EEControlError, Kinematics, Sphere
from tests.support.selection import pairwise, sampled
from tests.support.sim import arm_of, drive_targets, needs_release, set_qpos

pytestmark = sampled(make="many on cpu")

MODE = "pd_ee_target_delta_pos"
_INERTIAL = (
    '<inertial><mass value="0.1"/>'
    '<inertia ixx="0.01" iyy="0.01" izz="0.01" ixy="0" ixz="0" iyz="0"/></inertial>'
)


def joint(name, parent, child, kind="prismatic", axis="1 0 0", mimic=None, limits=(-1, 1)):
    tie = '<mimic joint="{}" multiplier="{}" offset="{}"/>'.format(*mimic) if mimic else ""
    return (
        f'<link name="{child}">{_INERTIAL}</link><joint name="{name}" type="{kind}">'
        f'<parent link="{parent}"/><child link="{child}"/><origin xyz="0.2 0 0.1"/>'
        f'<axis xyz="{axis}"/>{tie}'
        f'<limit lower="{limits[0]}" upper="{limits[1]}" effort="100" velocity="1"/></joint>'
    )


def telescope(multiplier=1, offset=0, **second):
    mimic = ("first", multiplier, offset)
    return [joint("first", "base", "a"), joint("second", "a", "hand", mimic=mimic, **second)]


@pytest.fixture
def build(make, tmp_path):
    """Makes a robot whose arm has the ``driven`` joints. The others are passive."""

    def built(joints, driven=("first",), start=None, names_file=True, damping=0):
        path = tmp_path / "robot.urdf"
        path.write_text(
            f'<robot name="r"><link name="base">{_INERTIAL}</link>{"".join(joints)}</robot>'
        )

        class Own(BaseAgent):
            uid, urdf_path = "own", str(path)

            @property
            def _controller_configs(self):
                where = {"ee_link": "hand", "urdf_path": self.urdf_path if names_file else None}
                arm = PDEEPosControllerConfig(
                    list(driven), -0.1, 0.1, 1e3, 1e2, use_target=True, **where
                )
                others = [x.name for x in self.robot.active_joints if x.name not in driven]
                rest = {"rest": PassiveControllerConfig(others, damping)} if others else {}
                return {MODE: {"arm": arm, **rest}}

        env = make(MODE, "Empty-v1", robot_uids=Own)
        qpos = [(start or {}).get(x.name, 0.0) for x in env.agent.robot.active_joints]
        set_qpos(env, torch.tensor(qpos).repeat(env.num_envs, 1))
        env.agent.controller.reset()
        return env

    return built


def assert_moves_by(env, move):
    """Returns the first step's joint targets."""
    arm, move = arm_of(env), torch.as_tensor(move)
    action, start = (10 * move).repeat(env.num_envs, 1).to(env.device), arm.ee_pose_at_base.p.cpu()
    env.step(action)
    assert arm.diagnostics.converged.all()
    targets, furthest = drive_targets(arm), 0.0
    for _ in range(20):
        env.step(0 * action)
        moved = arm.ee_pose_at_base.p.cpu() - start
        furthest = max(furthest, moved.norm(dim=1).max())
    assert furthest - move.norm() < 0.005
    assert (moved - move).norm(dim=1).max() < 0.001
    return targets


@pairwise
@pytest.mark.parametrize("names_file", [True, False])
def test_a_telescope_gets_half_of_the_move(build, backend, names_file):
    plugin.configure(backend)
    env = build(telescope(), names_file=names_file)
    targets = assert_moves_by(env, [0.04, 0, 0])
    alone = Controller(Chain.from_urdf(env.agent.urdf_path, "hand"), backend="torch")
    expected = alone.step(torch.zeros(1), torch.tensor([0.04, 0, 0, 0, 0, 0]))
    assert expected.item() == pytest.approx(0.02, abs=1e-4)
    assert (targets - expected).abs().max() < 1e-4


@pairwise
@pytest.mark.parametrize(
    "driven", [("first",), ("second",), ("first", "second"), ("second", "first")], ids="+".join
)
def test_a_multiplier_and_an_offset_whichever_joints_have_drives(build, backend, driven):
    plugin.configure(backend)
    # PhysX's tendon is unstable if a joint with a multiplier of 1 or more has a drive.
    env = build(telescope(0.25, 0.05), driven, {"second": 0.05})
    expected = torch.tensor([{"first": 0.032, "second": 0.058}[name] for name in driven])
    assert (assert_moves_by(env, [0.04, 0, 0]) - expected).abs().max() < 1e-4


def test_the_loader_does_not_scale_an_offset(build, monkeypatch):
    def scaled_loader(scene, stock=ManiSkillScene.create_urdf_loader):
        loader = stock(scene)
        loader.scale = 2.0
        return loader

    monkeypatch.setattr(ManiSkillScene, "create_urdf_loader", scaled_loader)
    assert_moves_by(build(telescope(1, 0.05), start={"second": 0.05}), [0.04, 0, 0])


def test_a_finger_of_three_revolute_joints(build):
    plugin.configure("torch", axis_weights=(1, 1, 1, 0, 0, 0))
    hinge = {"kind": "revolute", "axis": "0 0 1"}
    joints = [
        joint("first", "base", "a", **hinge),
        joint("second", "a", "b", mimic=("first", 0.8, 0.1), **hinge),
        joint("third", "b", "c", mimic=("second", 1.2, 0), **hinge),
        joint("tip", "c", "hand", "fixed"),
    ]
    env = build(joints, start={"second": 0.1, "third": 0.12})
    kinematics = Kinematics(Chain.from_urdf(env.agent.urdf_path, "hand"), "torch")
    start, end = kinematics.pose(torch.tensor([[0.0], [0.04]]))[:, :3]
    assert (assert_moves_by(env, end - start) - 0.04).abs().max() < 1e-3


def test_siblings_move_as_the_simulator_ties_them(build):
    """Which is the other way round from the URDF, in all releases so far."""
    joints = [joint("first", "base", "a"), joint("second", "base", "hand", mimic=("first", 2, 0))]
    assert_moves_by(build(joints), [0.04, 0, 0])


def test_a_mimic_joint_that_the_loader_leaves_free_is_only_read(build):
    joints = [
        joint("first", "base", "a"),
        joint("spacer", "a", "b", "fixed"),
        joint("second", "b", "hand", mimic=("first", 1, 0)),
    ]
    targets = assert_moves_by(build(joints, damping=1e4), [0.04, 0, 0])
    assert (targets - 0.04).abs().max() < 1e-4


@pytest.mark.parametrize(("stiffness", "expected"), [(1e5, 0.02), (1.0, 0.04)])
def test_a_tendon_of_ones_own_counts_unless_it_is_soft(build, monkeypatch, stiffness, expected):
    def tie(articulation, links, *factors, stock=physx.PhysxArticulation.create_fixed_tendon, **_):
        stock(articulation, links, *factors, offset=-0.05, stiffness=stiffness)

    monkeypatch.setattr(physx.PhysxArticulation, "create_fixed_tendon", tie)
    env = build(telescope(), start={"second": 0.05}, damping=0 if stiffness > 1 else 1e4)
    assert (assert_moves_by(env, [0.04, 0, 0]) - expected).abs().max() < 1e-4


def test_a_mimic_joints_limits_bind_its_driver(build):
    arm = arm_of(build(telescope(2, limits=(-0.5, 0.01))))
    arm.set_action(torch.tensor([[0.4, 0, 0]]).repeat(arm.scene.num_envs, 1))
    assert (drive_targets(arm) - 0.005).abs().max() < 1e-6
    assert arm.diagnostics.at_limit.all()
    assert not arm.diagnostics.converged.any()
    with pytest.raises(EEControlError, match=r"'second' is tied to 'first'.*limits"):
        build(telescope(1, 3.0))


@pairwise
@pytest.mark.parametrize("obstacles", [None, [Sphere((5, 5, 5), 0.1)]], ids=["free", "obstacle"])
def test_a_mimic_joints_velocity_limit_binds_its_driver(build, backend, obstacles):
    plugin.configure(backend)
    arm = arm_of(build(telescope(0.5), ("first", "second")))
    ball = [Sphere((0, 0, 0), 0.01)] if obstacles else None
    arm.configure(max_joint_velocity=(1.0, 0.1), obstacles=obstacles, tool_shapes=ball)
    arm.set_action(torch.tensor([[1.0, 0, 0]]).repeat(arm.scene.num_envs, 1))
    assert (drive_targets(arm) / 0.05 - torch.tensor([0.2, 0.1])).abs().max() < 1e-4


def test_stocks_presets_ignore_the_tie_as_stock_does(build):
    plugin.configure("torch")
    env = build(telescope())
    arm = arm_of(env)
    for preset, expected in (("maniskill_cpu", 0.04), ("accurate", 0.02)):
        arm.configure(preset=preset)
        targets = plugin.action_to_joint_targets(env, [0.4, 0, 0])
        assert (targets - expected).abs().max() < 2e-4


@needs_release("3.0.0b20", "build_separate")
def test_robots_that_are_built_one_by_one(build, monkeypatch):
    def load_separately(env, options):
        BaseEnv._load_agent(env, options, sapien.Pose(), build_separate=True)

    monkeypatch.setattr(EmptyEnv, "_load_agent", load_separately)
    assert_moves_by(build(telescope()), [0.04, 0, 0])


@needs_release("3.0.0b20", "build_separate")
def test_mimic_joints_that_differ_between_environments_are_refused(build, make, monkeypatch):
    def load_separately(env, options):
        BaseEnv._load_agent(env, options, sapien.Pose(), build_separate=True)

    def tie(*arguments, stock=physx.PhysxArticulation.create_fixed_tendon, **options):
        stock(*arguments, **{**options, "rest_length": next(offsets)})

    if not make.many:
        pytest.skip("one environment cannot differ")
    offsets = itertools.cycle([0.0, 0.0, 0.01])
    monkeypatch.setattr(EmptyEnv, "_load_agent", load_separately)
    monkeypatch.setattr(physx.PhysxArticulation, "create_fixed_tendon", tie)
    with pytest.raises(EEControlError, match=r"mimic joints.*in environment 2"):
        build(telescope())


@pytest.mark.parametrize("driven", [("first",), ("first", "second")], ids="+".join)
def test_the_follower_moves_a_telescope(build, driven):
    env = build(telescope(0.5), driven)
    arm = arm_of(env)
    pose = arm.ee_pose_at_base.raw_pose.clone()
    for step in range(15):
        pose[:, 0] += 0.0007 * (step + 0.5)
        action, saturated = plugin.action_to_follow(env, pose)
        env.step(action)
        assert not saturated.any()
        assert (arm.ee_pose_at_base.p - pose[:, :3]).norm(dim=1).max() < 0.002
