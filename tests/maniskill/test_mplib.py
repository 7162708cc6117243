"""ManiSkill's own solvers and scripts on the stand-in, judged by the simulator and Pinocchio."""

import importlib
import sys
from types import ModuleType

import numpy as np
import pinocchio as pin
import pytest
import sapien
from mani_skill import PACKAGE_ASSET_DIR

import ee_control.maniskill as plugin
from benchmarks.meshes import coal
from ee_control import EEControlError
from ee_control.maniskill import usage
from ee_control.maniskill.mplib import replacement
from ee_control.maniskill.mplib.planner import Planner
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release

EXAMPLES = "mani_skill.examples.motionplanning"
URDF, TIP = f"{PACKAGE_ASSET_DIR}/robots/panda/panda_v2.urdf", "panda_hand_tcp"
REST = np.array([0, 0.4, 0, -1.9, 0, 2.3, 0.8])
needs_all_solvers = needs_release("3.0.1", "this solver")


@pytest.fixture(autouse=True)
def replaced():
    plugin.replace_mplib()
    yield
    usage.inherited_by_workers().pop(replacement.__name__)


class Panda:
    """By Pinocchio and Coal."""

    def __init__(self):
        self.model = pin.buildModelFromUrdf(URDF)
        folder = URDF.rpartition("/")[0]
        self.shapes = pin.buildGeomFromUrdf(self.model, URDF, pin.COLLISION, package_dirs=[folder])
        self.data, self.placed = self.model.createData(), self.shapes.createData()

    def hand(self, q):
        pin.framesForwardKinematics(self.model, self.data, np.r_[q, 0, 0])
        return self.data.oMf[self.model.getFrameId(TIP)].copy()

    def touches(self, qs, centre, radius):
        ball, request = coal.Sphere(radius), coal.CollisionRequest()
        place = pin.SE3(np.eye(3), np.array(centre))
        for q in qs:
            whole = np.r_[q, 0, 0]
            pin.updateGeometryPlacements(self.model, self.data, self.shapes, self.placed, whole)
            for shape, pose in zip(self.shapes.geometryObjects, self.placed.oMg):
                if coal.collide(shape.geometry, pose, ball, place, request, coal.CollisionResult()):
                    return True
        return False


@pytest.fixture(scope="module")
def panda():
    return Panda()


def as_pose(placement):
    return pin.SE3ToXYZQUAT(placement)[[0, 1, 2, 6, 3, 4, 5]]


def assert_keeps_limits(result, planner, period):
    q = np.pad(result["position"], ((1, 1), (0, 0)), "edge")
    velocity = np.abs(np.diff(q, axis=0)) / period / planner.joint_vel_limits
    acceleration = np.abs(np.diff(q, 2, axis=0)) / period**2 / planner.joint_acc_limits
    assert 0.9 < max(velocity.max(), acceleration.max()) <= 1 + 1e-9
    covered = result["velocity"].sum(0) * period
    assert np.allclose(covered, q[-1] - q[0], atol=planner.joint_acc_limits.max() * period**2)


@pytest.mark.parametrize("seed", range(8))
def test_a_screw_move_has_one_twist_and_keeps_the_limits(panda, seed):
    random, planner = np.random.default_rng(seed), Planner(URDF, TIP)
    planner.joint_vel_limits, planner.joint_acc_limits = random.uniform(0.2, 2, (2, 7))
    base, start = pin.exp6(random.normal(size=6)), panda.hand(REST)
    twist = random.uniform(-1, 1, 6) * np.repeat([0.1, 0.6 * (seed > 0)], 3)
    planner.set_base_pose(as_pose(base))
    result = planner.plan_screw(as_pose(base * start * pin.exp6(twist)), REST, time_step=0.05)

    twists = np.array([pin.log6(start.actInv(panda.hand(q))).vector for q in result["position"]])
    shares = twists @ twist / (twist @ twist)
    assert np.allclose(twists, shares[:, None] * twist, atol=2e-4)
    assert np.allclose(shares[[0, -1]], [0, 1], atol=1e-3)
    assert_keeps_limits(result, planner, 0.05)


def test_a_screw_move_may_stay_or_turn_by_half_a_turn(panda):
    planner, q = Planner(URDF, TIP), np.r_[REST[:6], 0]
    for turn in (0, np.pi):
        goal = panda.hand(q) * pin.exp6(np.r_[np.zeros(5), turn])
        end = planner.plan_screw(as_pose(goal), q)["position"][-1]
        assert np.allclose(panda.hand(end).homogeneous, goal.homogeneous, atol=1e-3)


def test_a_move_that_cannot_be_made_says_why(panda):
    planner, far = Planner(URDF, TIP), [2, 0, 0.3, 0, 1, 0, 0]
    assert "reach" in planner.plan_screw(far, REST)["status"]
    assert "reach" in planner.plan_qpos_to_pose(far, REST)["status"]
    in_its_base = [0.02, 0, 0.12, 0, 1, 0, 0]
    assert planner.plan_screw(in_its_base, REST)["status"].startswith("screw plan failed")
    planner.update_point_cloud([panda.hand(REST).translation], radius=0.05)
    assert "start" in planner.plan_qpos_to_qpos([REST], REST, use_point_cloud=True)["status"]


def test_a_point_stops_a_screw_move_and_a_search_goes_around_it(panda):
    planner, (start, goal) = Planner(URDF, TIP), REST + np.outer([-0.7, 0.7], np.eye(7)[0])
    ball, pose = panda.hand(REST).translation, as_pose(panda.hand(goal))
    shift = np.array([1.0, 2.0, 3.0])
    planner.update_point_cloud([ball + shift], radius=0.03)
    planner.set_base_pose([*shift, 1, 0, 0, 0])
    straight = planner.plan_screw(pose, start, wrt_world=False)
    assert panda.touches(straight["position"], ball, 0.03)
    stopped = planner.plan_screw(pose, start, wrt_world=False, use_point_cloud=True)
    assert "point cloud" in stopped["status"]

    options = {"use_point_cloud": True, "time_step": 0.02}
    for result in (
        planner.plan_qpos_to_pose(pose, start, wrt_world=False, **options),
        planner.plan_qpos_to_qpos([REST, goal], start, **options),
    ):
        assert not panda.touches(result["position"], ball, 0.03)
        assert np.allclose(as_pose(panda.hand(result["position"][-1]))[:3], pose[:3], atol=1e-3)
        assert_keeps_limits(result, planner, 0.02)


def test_the_fingers_and_what_is_attached_count(panda):
    joints = [*panda.model.names][1:]
    planner, hand = Planner(URDF, TIP, user_joint_names=joints[::-1]), panda.hand(REST)
    down = as_pose(hand * pin.exp6(np.array([0, 0, 0.03, 0, 0, 0])))

    def succeeds(point_in_hand, opening, **options):
        planner.update_point_cloud([hand.act(np.array(point_in_hand))])
        q = np.r_[REST, opening, opening][::-1]
        return planner.plan_screw(down, q, use_point_cloud=True, **options)["status"] == "Success"

    assert succeeds([0, 0, 0.02], 0.04) and not succeeds([0, 0, 0.02], 0.0)
    planner.update_attached_box([0.02, 0.02, 0.1], [0, 0, 0.05, 1, 0, 0, 0])
    assert succeeds([0, 0, 0.12], 0.04) and succeeds([0, 0, 0.14], 0.04, use_attach=True)
    assert not succeeds([0, 0, 0.12], 0.04, use_attach=True)
    planner.update_attached_sphere(0.02, [0, 0, 0.1, 1, 0, 0, 0])
    assert not succeeds([0, 0, 0.14], 0.04, use_attach=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: x.plan_screw([0] * 7, REST), EEControlError, "target_pose must be a position"),
        (lambda x: x.plan_qpos_to_qpos([REST], REST[:3]), EEControlError, "the 7 that move"),
        (lambda x: x.plan_qpos_to_qpos([REST], REST * np.nan), EEControlError, "finite"),
        (lambda x: x.plan_qpos_to_qpos([], REST), EEControlError, "at least one goal"),
        (lambda x: x.plan_qpos_to_qpos([REST], REST, time_step=0), EEControlError, "time_step"),
        (lambda x: x.update_point_cloud([[1, 2]]), EEControlError, "rows of three"),
        (lambda x: x.plan_qpos_to_pose([1] * 7, REST, mask=[1]), TypeError, "mask"),
        (lambda x: x.IK, AttributeError, "replace_mplib.*'IK'"),
        (lambda x: sys.modules["mplib"].Pose, AttributeError, "replace_mplib.*'Pose'"),
        (lambda x: Planner(URDF, TIP, user_joint_names=["a"]), EEControlError, "panda_joint1"),
        (lambda x: Planner(URDF, TIP, srdf="absent.srdf"), EEControlError, "absent.srdf"),
    ],
)
def test_bad_input_and_the_rest_of_mplib_raise(call, error, words):
    with pytest.raises(error, match=words):
        call(Planner(URDF, TIP))


def test_modules_that_have_imported_mplib_get_the_stand_in(monkeypatch):
    real = ModuleType("mplib")
    real.Planner = type("Planner", (), {"__module__": "mplib.planner"})
    own = type("Own", (real.Planner,), {"__module__": "user"})
    monkeypatch.setitem(sys.modules, "mplib", real)
    plugin.replace_mplib()
    assert type(real.Planner(URDF, TIP)) is importlib.import_module("mplib").Planner is Planner
    with pytest.raises(EEControlError, match="Own is a subclass"):
        own(URDF, TIP)


@sampled
@pytest.mark.parametrize(
    ("task", "script", "mode"),
    [
        ("PickCube-v1", "panda.solutions.pick_cube", "pd_joint_pos"),
        ("StackCube-v1", "panda.solutions.stack_cube", "pd_joint_pos"),
        *(
            pytest.param(*case, marks=needs_all_solvers)
            for case in [
                ("StackCube-v1", "panda.solutions.stack_cube", "pd_joint_pos_vel"),
                ("PickCubeSO100-v1", "so100.solutions.pick_cube", "pd_joint_pos"),
            ]
        ),
    ],
)
def test_maniskills_own_script_succeeds(make_one, task, script, mode):
    solve = importlib.import_module(f"{EXAMPLES}.{script}").solve
    assert solve(make_one(mode, task), seed=0)[-1]["success"]


def solver_for(env, module, name, **options):
    solver = getattr(importlib.import_module(f"{EXAMPLES}.panda.{module}"), name)
    return solver(env, vis=False, base_pose=env.agent.robot.pose, print_env_info=False, **options)


@slow
@pytest.mark.parametrize("search", ["RRTConnect", pytest.param("RRTStar", marks=needs_all_solvers)])
def test_a_solver_goes_around_a_box_until_it_is_cleared(make_one, search):
    env = make_one("pd_joint_pos", "PushCube-v1")
    solver = solver_for(env, "motionplanner", "PandaArmMotionPlanningSolver")
    start, goal = (sapien.Pose([0, y, 0.2], [0, 1, 0, 0]) for y in (-0.25, 0.25))
    solver.move_to_pose_with_screw(start, refine_steps=5)
    np.random.seed(0)  # For the points that trimesh samples.
    solver.add_box_collision(np.array([0.15, 0.02, 0.15]), sapien.Pose([0, 0, 0.2]))
    solver.add_collision_pts(np.array([[0, 0, 0.2]]))
    assert solver.move_to_pose_with_screw(goal) == -1
    getattr(solver, f"move_to_pose_with_{search}")(goal, refine_steps=5)
    assert np.allclose(env.agent.tcp.pose.p, goal.p, atol=2e-3)
    assert solver.move_to_pose_with_screw(start, dry_run=True) == -1
    solver.clear_collisions()
    assert solver.move_to_pose_with_screw(start, dry_run=True)["status"] == "Success"


@slow
@needs_all_solvers
def test_the_sticks_solver_starts_with_its_own_limits(make_one):
    env = make_one("pd_joint_pos", "Empty-v1", robot_uids="panda_stick", reward_mode="none")
    env.agent.reset(REST)
    limits = {"joint_vel_limits": 0.3, "joint_acc_limits": 0.6}
    solver = solver_for(env, "motionplanner_stick", "PandaStickMotionPlanningSolver", **limits)
    assert not solver.print_env_info
    assert all((getattr(solver.planner, name) == x).all() for name, x in limits.items())
    goal = sapien.Pose([-0.1, 0.1, 0.1]) * env.agent.tcp.pose.sp
    solver.move_to_pose_with_screw(goal, refine_steps=5)
    assert np.allclose(env.agent.tcp.pose.p, goal.p, atol=2e-3)
