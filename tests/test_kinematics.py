import json
import pickle
from importlib import metadata

import numpy as np
import pytest
import torch

from benchmarks.reference import Reference, as_array, errors, split_pose
from ee_control import Chain, Kinematics
from tests.support import robots
from tests.support.selection import sampled

pytestmark = sampled(backend="torch")

TOLERANCES = [
    pytest.param(torch.float64, 1e-9, id="float64"),
    pytest.param(torch.float32, 2e-5, id="float32"),
]
REAL_CHAINS = {
    "panda": (robots.maniskill_urdf, "panda/panda_v2.urdf", None, "panda_hand_tcp"),
    "mimic finger": (robots.maniskill_urdf, "panda/panda_v2.urdf", None, "panda_rightfinger"),
    "tip to root": (robots.maniskill_urdf, "panda/panda_v2.urdf", "panda_hand", "panda_link0"),
    "mobile fetch": (robots.maniskill_urdf, "fetch/fetch.urdf", None, "gripper_link"),
    "head to hand": (robots.maniskill_urdf, "fetch/fetch.urdf", "head_tilt_link", "gripper_link"),
    "ur5": (robots.example_urdf, "ur_description/urdf/ur5_robot.urdf", "base_link", "ee_link"),
}
ORACLE = sorted((robots.SHARED / "oracle").glob("*.json")) or [
    pytest.param(None, marks=pytest.mark.skip(reason="the optional ../shared/oracle is absent"))
]


def assert_matches_pinocchio(path, chain, backend, device, dtype, tolerance):
    kinematics, reference = Kinematics(chain, backend, device, dtype), Reference(path, chain)
    q = robots.anywhere(chain, 40, dtype).to(device)
    pose = kinematics.pose(q)
    assert np.max(errors(split_pose(pose), reference.pose(q))) < tolerance
    assert (pose[:, 3:].norm(dim=1) - 1).abs().max() < tolerance
    assert np.abs(as_array(kinematics.jacobian(q)) - reference.jacobian(q)).max() < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("name", REAL_CHAINS)
def test_real_robots_match_pinocchio(name, backend, device, dtype, tolerance):
    locate, file, base, tip = REAL_CHAINS[name]
    chain = Chain.from_urdf(locate(file), tip, base)
    assert_matches_pinocchio(locate(file), chain, backend, device, dtype, tolerance)


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_match_pinocchio_from_any_base(tmp_path, seed, backend, device):
    path = tmp_path / "tree.urdf"
    path.write_text(robots.random_tree_urdf(seed))
    chain = Chain.from_urdf(path, tip="l8", base=f"l{(0, 2, 5, 7)[seed % 4]}")
    assert_matches_pinocchio(path, chain, backend, device, torch.float64, 1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize("file", ORACLE, ids=lambda file: getattr(file, "stem", "none"))
def test_oracle(file, backend, device, dtype, tolerance):
    oracle = json.loads(file.read_text())
    package, version = oracle["source"]["package"], oracle["source"]["version"]
    if metadata.version(package) != version:
        pytest.skip(f"this file describes a robot of {package} {version}")
    locate = robots.maniskill_urdf if file.stem.startswith("ms_") else robots.example_urdf
    path = locate(oracle["source"]["path"].split("/robots/", 1)[1])
    chain = Chain.from_urdf(path, oracle["tip"], oracle["base"])
    assert list(chain.joint_names) == oracle["joint_names"]
    assert chain.lower == pytest.approx([-np.inf if x is None else x for x in oracle["lower"]])
    assert chain.upper == pytest.approx([np.inf if x is None else x for x in oracle["upper"]])

    kinematics, samples = Kinematics(chain, backend, device, dtype), oracle["samples"]
    q = torch.tensor([s["q"] for s in samples], dtype=dtype, device=device)
    expected = split_pose([s["position"] + s["quaternion_wxyz"] for s in samples])
    assert np.max(errors(split_pose(kinematics.pose(q)), expected)) < tolerance
    jacobians = [s["jacobian"] for s in samples]
    assert np.abs(as_array(kinematics.jacobian(q)) - jacobians).max() < tolerance


def test_jacobian_is_the_finite_difference_of_the_pose(panda, backend):
    kinematics = Kinematics(panda, backend, dtype=torch.float64)
    q, nudge = robots.anywhere(panda, 1, torch.float64), 1e-6 * torch.eye(7, dtype=torch.float64)
    (behind, turned), (ahead, to) = (split_pose(kinematics.pose(q + s * nudge)) for s in (-1, 1))
    difference = np.hstack([ahead - behind, (to * turned.inv()).as_rotvec()]).T / 2e-6
    assert np.abs(difference - as_array(kinematics.jacobian(q[0]))).max() < 1e-8


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_joints_are_not_clamped_even_many_turns_out(panda, backend, device, dtype, tolerance):
    q = 1000 * torch.randn(100, 7, dtype=dtype).to(device)
    pose = split_pose(Kinematics(panda, backend, device, dtype).pose(q))
    assert np.max(errors(pose, Reference(robots.PANDA_URDF, panda).pose(q))) < tolerance


@pytest.mark.parametrize("batch", [(), (0,), (1,), (2, 3), (2, 0, 3)])
def test_any_batch_shape(panda, backend, device, batch):
    kinematics = Kinematics(panda, backend, device)
    q = torch.rand(*batch, 7).to(device)
    pose, jacobian = kinematics.pose(q), kinematics.jacobian(q)
    assert (pose.shape, jacobian.shape) == ((*batch, 7), (*batch, 6, 7))
    assert torch.equal(pose.reshape(-1, 7), kinematics.pose(q.reshape(-1, 7)))


def test_survives_pickling(panda, backend):
    kinematics = Kinematics(panda, backend)
    copy = pickle.loads(pickle.dumps(kinematics))
    assert copy.backend == backend
    assert torch.equal(copy.pose(robots.PANDA_REST), kinematics.pose(robots.PANDA_REST))
