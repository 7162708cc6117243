"""``Dynamics`` against Pinocchio, MuJoCo and finite differences."""

import pickle
from dataclasses import replace

import mujoco
import numpy as np
import pytest
import torch

from benchmarks.reference import as_array
from ee_control import Chain, Dynamics, EEControlError, ImpedanceController, PerEnv
from tests.support import robots
from tests.support.dynamics import ReferenceDynamics
from tests.support.robots import PANDA_URDF, example_urdf, maniskill_urdf
from tests.support.selection import sampled, slow

pytestmark = sampled(backend="torch")

DOUBLE = torch.float64
LOAD = (1.5, 0.02, -0.03, 0.1, 0.01, 0.02, 0.015, 0.001, -0.002, 0.003)
REAL = {
    "panda": (PANDA_URDF, "panda_hand_tcp"),
    "fetch": (maniskill_urdf("fetch/fetch.urdf"), "gripper_link"),
    "so100": (maniskill_urdf("so100/so100.urdf"), "Fixed_Jaw_tip"),
    "ur5": (example_urdf("ur_description/urdf/ur5_robot.urdf"), "tool0"),
    "ur10": (example_urdf("ur_description/urdf/ur10_robot.urdf"), "tool0"),
    "xarm7": (example_urdf("xarm_description/urdf/xarm7.urdf"), "link_eef"),
    "kinova": (example_urdf("kinova_description/robots/kinova.urdf"), "j2s6s200_end_effector"),
    "z1": (example_urdf("z1_description/urdf/z1.urdf"), "link06"),
    "baxter": (example_urdf("baxter_description/urdf/baxter.urdf"), "left_gripper"),
    "talos": (example_urdf("talos_data/robots/talos_reduced.urdf"), "arm_right_7_link"),
    "anymal": (example_urdf("anymal_c_simple_description/urdf/anymal.urdf"), "LF_FOOT"),
    "g1, two hands": (
        example_urdf("g1_description/urdf/g1_29dof_with_hand_rev_1_0.urdf"),
        ["left_hand_palm_link", "right_hand_palm_link"],
    ),
}


def motion(chain, rows=8, dtype=DOUBLE):
    q = robots.anywhere(chain, rows, dtype)
    return q, torch.randn_like(q), 3 * torch.randn_like(q)


def assert_matches(dynamics, reference, q, qd, qdd, tolerance=1e-9):
    still = torch.zeros_like(q)
    for ours, theirs in (
        (dynamics.mass_matrix(q), reference.mass_matrix(q)),
        (dynamics.inverse_dynamics(q, qd, qdd), reference.inverse_dynamics(q, qd, qdd)),
        (dynamics.gravity_torques(q), reference.inverse_dynamics(q, still, still)),
    ):
        assert np.abs(theirs).max() > 1e-3
        np.testing.assert_allclose(as_array(ours), theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "backend"),
    [*((name, "torch") for name in REAL), ("panda", "fused"), ("so100", "fused")],
)
def test_real_robots_match_pinocchio(name, backend):
    path, tip = REAL[name]
    if not path.exists():
        pytest.skip("this ManiSkill does not have that robot")
    chain = Chain.from_urdf(path, tip)
    dynamics = Dynamics(chain, backend, dtype=DOUBLE)
    assert_matches(dynamics, ReferenceDynamics(path, chain), *motion(chain))


def test_float32_is_accurate_on_each_device(panda, backend, device):
    dynamics, reference = Dynamics(panda, backend, device), ReferenceDynamics(PANDA_URDF, panda)
    inputs = [x.to(device) for x in motion(panda, 50, torch.float32)]
    assert_matches(dynamics, reference, *inputs, tolerance=1e-4)


def with_masses(text, rng):
    def link(index):
        tensor = (x := rng.normal(size=(3, 3))) @ x.T / 20
        entries = " ".join(
            f'i{a}{b}="{tensor["xyz".index(a), "xyz".index(b)]}"'
            for a, b in ("xx", "yy", "zz", "xy", "xz", "yz")
        )
        xyz, rpy = (" ".join(map(str, rng.uniform(-size, size, 3))) for size in (0.2, 3))
        return (
            f'<link name="l{index}"><inertial><origin xyz="{xyz}" rpy="{rpy}"/>'
            f'<mass value="{rng.uniform(0.2, 3)}"/><inertia {entries}/></inertial></link>'
        )

    for index in range(text.count("<link")):
        text = text.replace(f'<link name="l{index}"/>', link(index))
    return text


@pytest.mark.parametrize(
    ("seed", "backend"), [*((seed, "torch") for seed in range(12)), (3, "fused")]
)
def test_random_trees_with_every_kind_of_joint_match_pinocchio(tmp_path, seed, backend):
    path = tmp_path / "tree.urdf"
    path.write_text(with_masses(robots.random_tree_urdf(seed), np.random.default_rng(seed)))
    chain, gravity = Chain.from_urdf(path, ["l8", "l5"] if seed % 2 else "l8"), (1.0, -2.0, -9.0)
    dynamics = Dynamics(chain, backend, dtype=DOUBLE, gravity=gravity)
    assert_matches(dynamics, ReferenceDynamics(path, chain, gravity=gravity), *motion(chain))


def test_a_chain_that_leads_toward_the_root_moves_what_lies_beyond(tmp_path):
    """A rod that hangs from its own tip."""
    path = tmp_path / "rod.urdf"
    path.write_text(
        '<robot name="rod"><link name="rod"><inertial><mass value="2"/>'
        '<inertia ixx="0" iyy="0.1" izz="0"/></inertial></link><link name="wall"/>'
        '<joint name="pin" type="continuous"><parent link="rod"/><child link="wall"/>'
        '<origin xyz="0 0 0.5"/><axis xyz="0 1 0"/></joint></robot>'
    )
    dynamics = Dynamics(Chain.from_urdf(path, "rod", base="wall"), "torch", dtype=DOUBLE)
    q = torch.tensor([0.3], dtype=DOUBLE)
    assert dynamics.mass_matrix(q).item() == pytest.approx(0.1 + 2 * 0.5**2)
    assert dynamics.gravity_torques(q).item() == pytest.approx(2 * 9.81 * 0.5 * np.sin(0.3))


def test_fingers_and_a_payload_count(panda):
    fingers = {"panda_finger_joint1": 0.04}
    reference = ReferenceDynamics(PANDA_URDF, panda, {**fingers, "panda_finger_joint2": 0.04})
    reference.add_payload(*LOAD)
    dynamics = Dynamics(panda, "torch", dtype=DOUBLE, payload=LOAD, locked_joints=fingers)
    assert_matches(dynamics, reference, *motion(panda))


def test_each_row_has_its_own_payload_and_a_bad_one_spoils_only_that(panda):
    kg, (q, _, _) = torch.tensor([0.0, 2.0, -1.0], dtype=DOUBLE), motion(panda, 3)
    torques = Dynamics(panda, "torch", dtype=DOUBLE, payload=PerEnv(kg)).gravity_torques(q)
    for row in (0, 1):
        alone = Dynamics(panda, "torch", dtype=DOUBLE, payload=float(kg[row]))
        assert torch.allclose(torques[row], alone.gravity_torques(q[row]))
    assert torques[2].isnan().all()


MJCF = """<mujoco><asset><mesh name="absent" file="absent.stl"/></asset><worldbody>
<body name="a" pos="0 0 0.3" euler="10 20 30">
  <geom size="0.05" fromto="0 0 0 0.3 0 0" type="capsule"/>
  <joint name="yaw" axis="0 0 1" pos="0.02 0 0" armature="0.3" ref="15"/>
  <joint name="pitch" axis="0 1 1"/>
  <body name="b" pos="0.3 0 0"><joint name="slide" type="slide" axis="1 0 0.2" armature="0.5"/>
    <inertial pos="0.1 0.02 0" mass="1.5" fullinertia="0.02 0.03 0.04 0.001 0.002 0.003"/>
    {mesh}<site name="tip" pos="0.2 0 0"/>
    <body name="flap" pos="0 0.1 0"><joint name="off"/>
      <geom type="box" size="0.1 0.02 0.03"/></body>
  </body></body></worldbody>
<actuator><motor joint="yaw" gear="4" ctrlrange="-0.5 0.5"/>
  <position joint="pitch" kp="10" ctrlrange="-1 1" forcerange="-3 3"/></actuator></mujoco>"""


def test_an_mjcf_robot_matches_mujoco_without_its_meshes(tmp_path):
    path = tmp_path / "arm.xml"
    path.write_text(MJCF.format(mesh='<geom type="mesh" mesh="absent"/>'))
    chain = Chain.from_mjcf(path, "tip")
    q, qd, qdd = motion(chain, 4)
    ours = Dynamics(chain, "torch", dtype=DOUBLE).inverse_dynamics(q, qd, qdd)
    text = MJCF.format(mesh="").replace('<mesh name="absent" file="absent.stl"/>', "")
    model = mujoco.MjModel.from_xml_string(text)
    model.opt.disableflags, data = int(mujoco.mjtDisableBit.mjDSBL_CONSTRAINT), mujoco.MjData(model)
    for torque, *state in zip(ours, q, qd, qdd):
        data.qpos[:3], data.qvel[:3], data.qacc[:3] = map(as_array, state)
        mujoco.mj_inverse(model, data)
        np.testing.assert_allclose(torque, data.qfrc_inverse[:3], rtol=0, atol=1e-9)

    far = torch.tensor([50.0, -50, 50, 1, 0, 0, 0], dtype=DOUBLE)
    torques = ImpedanceController(chain, "torch", dtype=DOUBLE).torques(q, qd, far).abs()
    assert torques[:, :2].amax(dim=0).tolist() == [2, 3]
    assert torques[:, 2].max() > 1000


def test_gradients_match_finite_differences(backend):
    chain = Chain.from_urdf(REAL["ur5"][0], "forearm_link")
    load = torch.tensor([LOAD] * 2, dtype=DOUBLE, requires_grad=True)
    dynamics = Dynamics(chain, backend, dtype=DOUBLE, payload=PerEnv(load))
    q, qd, qdd = (x.requires_grad_() for x in motion(chain, 2))

    def everything(q, qd, qdd, _load):
        at_rest = dynamics.mass_matrix(q), dynamics.gravity_torques(q)
        return (*at_rest, dynamics.inverse_dynamics(q, qd, qdd))

    assert torch.autograd.gradcheck(everything, (q, qd, qdd, load), fast_mode=True)


@slow
def test_batches_broadcast_and_a_pickle_needs_no_file(tmp_path):
    path = tmp_path / "panda.urdf"
    path.write_text(PANDA_URDF.read_text())
    dynamics = Dynamics(Chain.from_urdf(path, "panda_hand_tcp"), payload=LOAD)
    path.unlink()
    q, again = robots.near_rest(6).reshape(2, 3, 7), pickle.loads(pickle.dumps(dynamics))
    assert torch.equal(again.mass_matrix(q), dynamics.mass_matrix(q))
    assert dynamics.inverse_dynamics(q, q[0], q[0, 0]).shape == (2, 3, 7)
    assert dynamics.mass_matrix(q[:0]).shape == (0, 3, 7, 7)


@pytest.mark.parametrize(
    ("inertial", "words"),
    [
        ("", "No link that 'j0' or 'j1' moves has a mass"),
        ('<inertial><mass value="-1"/></inertial>', "Link 'l2': <inertial> needs <mass"),
        ('<inertial><mass value="${m}"/></inertial>', "Link 'l2': <mass value>.*xacro"),
    ],
)
def test_a_file_without_sound_inertias_is_a_chain_but_has_no_dynamics(tmp_path, inertial, words):
    path = tmp_path / "snake.urdf"
    path.write_text(robots.snake_urdf(2).replace('name="l2"/>', f'name="l2">{inertial}</link>'))
    chain = Chain.from_urdf(path, "l2")
    for build in (Dynamics, ImpedanceController):
        with pytest.raises(EEControlError, match=f"snake.urdf: {words}"):
            build(chain)


def test_a_chain_must_still_have_its_file(tmp_path, panda):
    with pytest.raises(EEControlError, match="does not know its file"):
        Dynamics(replace(panda, _file=None))  # As one that an earlier release pickled.
    path = tmp_path / "panda.urdf"
    path.write_text(PANDA_URDF.read_text())
    chain = Chain.from_urdf(path, "panda_hand_tcp")
    path.write_text(PANDA_URDF.read_text().replace("0 0 0.333", "0 0 0.4"))
    with pytest.raises(EEControlError, match="has changed"):
        Dynamics(chain)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"gravity": -9.81}, "gravity must be three finite numbers"),
        ({"payload": -1}, "payload must be a mass"),
        ({"payload": (1, 0, 0)}, "payload must be a mass"),
        ({"payload": PerEnv(torch.ones(4, 3))}, r"shape \(4, 3\), but must have"),
        ({"locked_joints": {"panda_joint1": 0}}, "Valid choices: 'panda_finger_joint1'"),
        ({"locked_joints": [0.04]}, "must be a dict"),
    ],
)
def test_bad_arguments_are_named(panda, arguments, words):
    with pytest.raises(EEControlError, match=words):
        Dynamics(panda, "torch", **arguments)
