"""The capsules of real robots, judged on their meshes by Pinocchio, Coal and MuJoCo."""

from functools import cache

import numpy as np
import pytest
import trimesh

from benchmarks.meshes import MeshChecker
from ee_control import Chain
from ee_control.robot.chain import with_joints
from ee_control.robot.collision.model import collision_model, large_other_joints
from tests.support import capsules
from tests.support.robots import PANDA_REST, PANDA_URDF, maniskill_urdf
from tests.support.selection import slow

MARGIN_M = 0.005
ROBOTS = {
    "panda": (PANDA_URDF, "panda_hand_tcp", None),
    "so100": (maniskill_urdf("so100/so100.urdf"), "Fixed_Jaw_tip", None),
    "fetch": (maniskill_urdf("fetch/fetch.urdf"), "gripper_link", "torso_lift_link"),
    "g1": (
        maniskill_urdf("g1_humanoid/g1_simplified_upper_body.urdf"),
        ["left_tcp_link", "right_tcp_link"],
        None,
    ),
}


@cache
def fitted(name):
    path, tip, base = ROBOTS[name]
    if not path.exists():
        pytest.skip(f"this release of ManiSkill does not ship {path.name}")
    chain = Chain.from_urdf(path, tip, base)
    return path, chain, collision_model(chain)


@pytest.mark.parametrize("name", ROBOTS)
@slow
def test_the_capsules_contain_the_links_wherever_the_fingers_are(name):
    path, chain, model = fitted(name)
    real, random = capsules.UrdfPoints(path), np.random.default_rng(0)
    resting = {joint: np.clip(0.0, *limits) for joint, limits in large_other_joints(chain).items()}
    for _ in range(8):
        positions = {**real.anywhere(random), **resting}
        q = [positions[joint] for joint in chain.joint_names]
        assert capsules.outside_m(model, q, real.at(chain.base, positions)) <= 0


def clearances_m(name, rows, other_joints):
    """Of random poses: between the real links, and between the capsules."""
    path, chain, model = fitted(name)
    checker = MeshChecker(path, chain, model.link_pairs, other_joints)
    poses = capsules.random_joints(chain, rows)
    return np.array(
        [(checker.distances(q).min(), capsules.self_clearance_m(model, q)) for q in poses]
    ).T


@pytest.mark.parametrize(
    ("name", "rows", "fingers", "most_refused"),
    [
        ("panda", 3000, {"panda_finger_joint1": 0.04}, 0.03),
        ("panda", 500, {}, 0.06),
        ("so100", 500, {}, 0.07),
        ("fetch", 400, {}, 0.12),
        ("g1", 300, {}, 0.12),
    ],
)
@slow
def test_every_contact_is_seen_and_few_free_poses_are_refused(name, rows, fingers, most_refused):
    real_m, fitted_m = clearances_m(name, rows, fingers)
    assert (real_m < 0).any()
    assert (fitted_m[real_m < MARGIN_M] < MARGIN_M).all()
    assert np.mean(fitted_m[real_m >= MARGIN_M] < MARGIN_M) < most_refused


def test_the_panda_has_few_capsules_and_pairs():
    model = fitted("panda")[2]
    assert len(model.capsules) <= 18
    assert len(model.pairs) < 50


def test_the_pandas_fingertips_are_tight():
    path, chain, model = fitted("panda")
    q = PANDA_REST.double().numpy()  # The hand points down.
    points = capsules.UrdfPoints(path).at(chain.base, dict(zip(chain.joint_names, q)))
    ends, radii_m = capsules.placed(model, q)
    in_hand = ends[:, :, 0].min(axis=1) > 0.5
    lowest_m = (ends[:, :, 2].min(axis=1) - radii_m)[in_hand].min()
    assert 0 <= points[points[:, 0] > 0.5, 2].min() - lowest_m <= 0.003


def test_an_mjcf_robot_is_contained_as_mujoco_places_it():
    mujoco = pytest.importorskip("mujoco", reason='needs the "mjcf" extra')
    path = maniskill_urdf("humanoid/humanoid.xml")
    if not path.exists():
        pytest.skip("this release of ManiSkill does not ship the humanoid")
    chain = Chain.from_mjcf(path, ["left_hand", "right_hand"])
    own = dict(zip(chain.joint_names, zip(chain.lower, chain.upper)))
    others = large_other_joints(chain)
    assert {"left_knee", "right_knee"} <= set(others)
    chain = with_joints(chain, {**own, **others})
    model = collision_model(chain)

    real = mujoco.MjModel.from_xml_path(str(path))
    data, ball = mujoco.MjData(real), trimesh.creation.icosphere(2).vertices
    hinges = real.jnt_type == mujoco.mjtJoint.mjJNT_HINGE
    random = np.random.default_rng(0)
    for _ in range(5):
        data.qpos[real.jnt_qposadr[hinges]] = random.uniform(*real.jnt_range[hinges].T)
        mujoco.mj_kinematics(real, data)
        points = []
        for geom in np.flatnonzero(real.geom_bodyid):  # All are spheres or capsules.
            radius_m, half_length_m, _ = real.geom_size[geom]
            half = half_length_m * data.geom_xmat[geom, 2::3]
            axis = data.geom_xpos[geom] + np.linspace(-half, half, 7)
            points.append((axis[:, None] + radius_m * ball).reshape(-1, 3))
        base = data.body(chain.base)
        in_base = (np.vstack(points) - base.xpos) @ base.xmat.reshape(3, 3)
        q = [data.joint(joint).qpos[0] for joint in chain.joint_names]
        assert capsules.outside_m(model, q, in_base) <= 0
