"""MuJoCo's own kinematics of the untouched file is the oracle."""

import itertools
import math
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from benchmarks.reference import errors, split_pose
from ee_control import Chain, EEControlError, Kinematics
from tests.support import robots

mujoco = pytest.importorskip("mujoco", reason='needs the "mjcf" extra')

ARM = """<mujoco>
  <compiler eulerseq="zyx"/>
  <default>
    <joint axis="0 1 0" range="-90 45"/> <geom size="0.01"/>
    <default class="rail"><joint type="slide" axis="1 2 0" range="-0.1 0.3" ref="0.05"/></default>
  </default>
  <asset/>
  <worldbody>
    <site name="corner" pos="1 2 0" euler="30 0 0"/>
    <body name="plinth" pos="0 0.1 0.2" euler="10 20 30"><geom pos="0.1 0 0"/><!-- root -->
      <body name="upper" pos="0 0 0.3" axisangle="1 1 0 40"><geom name="shell"/>
        <joint name="yaw" axis="0 0 2" pos="0.1 0 0" ref="25" limited="false"/>
        <joint name="reach" class="rail"/>
        <joint name="pitch" pos="0 0.02 -0.1" ref="-10"/>
        <frame pos="0.1 0 0" euler="0 15 0">
          <body pos="0.2 0 0"><geom/><joint axis="1 0 0"/><include file="parts/hand.xml"/></body>
        </frame>
      </body>
      <body name="lamp" pos="0 1 0"><geom/><joint name="swivel" type="ball" range="0 30"/></body>
    </body>
    <body name="cube"><freejoint/><geom/></body>
  </worldbody>
  <equality>
    <joint joint1="curl" joint2="pitch" polycoef="0.1 -0.5 0 0 0"/>
    <joint joint1="latch" polycoef="0.3 0 0 0 0"/>
    <joint joint1="yaw" joint2="reach" active="false"/>
    <weld body1="cube" body2="lamp"/>
  </equality>
  <tendon><fixed name="cord"><joint joint="yaw" coef="1"/></fixed></tendon>
  <actuator><motor name="winch" tendon="cord"/></actuator>
  <sensor><actuatorfrc actuator="winch"/><framepos objtype="geom" objname="shell"/></sensor>
  <keyframe><key ctrl="1"/></keyframe>
</mujoco>"""
HAND = """<mujoco><body name="hand" pos="0.1 0 0" zaxis="1 0 1"><geom/>
  <joint name="curl" ref="5" pos="0.01 0 0"/> <joint name="latch" axis="1 0 0" ref="20"/>
  <site name="tcp" pos="0 0.01 0.1" xyaxes="0 1 0 -1 0 1"/> <site name="hand" pos="0.05 0 0"/>
</body></mujoco>"""
FLOATING = ARM.replace("<!-- root -->", '<freejoint name="drift"/>')
SHIPPED = [
    path
    for path in sorted(robots.maniskill_urdf("../..").resolve().rglob("*.xml"))
    if b"<worldbody" in path.read_bytes()
]


@pytest.fixture
def save(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/hand.xml").write_text(HAND)

    def save(text, name="arm.xml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def mujoco_pose(model, chain, q):
    data = mujoco.MjData(model)
    names = [model.joint(i).name or f"joint #{i}" for i in range(model.njnt)]
    data.qpos[model.jnt_qposadr[[names.index(name) for name in chain.joint_names]]] = q
    # MuJoCo's residual of a linear joint equality is how far joint1 is from where it should be.
    mujoco.mj_fwdPosition(model, data)
    for kind, index, residual in zip(data.efc_type, data.efc_id, data.efc_pos):
        is_equality = kind == int(mujoco.mjtConstraint.mjCNSTR_EQUALITY)
        if is_equality and model.eq_type[index] == int(mujoco.mjtEq.mjEQ_JOINT):
            data.qpos[model.jnt_qposadr[model.eq_obj1id[index]]] -= residual
    mujoco.mj_kinematics(model, data)
    bodies = {model.body(i).name for i in range(model.nbody)}
    base, tip = (
        data.body(name) if name in bodies else data.site(name.removeprefix("site:"))
        for name in (chain.base, chain.tip)
    )
    into_base = base.xmat.reshape(3, 3).T
    turn = Rotation.from_matrix([into_base @ tip.xmat.reshape(3, 3)])
    return (into_base @ (tip.xpos - base.xpos))[None], turn


def assert_matches_mujoco(path, chain):
    model = mujoco.MjModel.from_xml_path(str(path))
    kinematics = Kinematics(chain, "torch", dtype=torch.float64)
    for q in robots.anywhere(chain, 3, torch.float64):
        pose = split_pose(kinematics.pose(q[None]))
        assert np.max(errors(pose, mujoco_pose(model, chain, q.numpy()))) < 1e-12, chain


def test_joints_and_limits(save):
    chain = Chain.from_mjcf(save(ARM), "tcp")
    assert (chain.base, chain.joint_names) == ("world", ("yaw", "reach", "pitch", "joint #3"))
    assert chain.lower == pytest.approx((-math.inf, -0.1, -math.pi / 2, -math.pi / 2))
    assert chain.upper == pytest.approx((math.inf, 0.3, math.pi / 4, math.pi / 4))
    assert chain.max_velocity == (math.inf,) * 4


@pytest.mark.parametrize("compiler", ["", 'angle="radian"'])
def test_poses_between_bodies_and_sites_in_both_directions(save, compiler):
    path = save(ARM.replace("<compiler", f"<compiler {compiler}"))
    for ends in itertools.product(("world", "corner", "plinth"), ("hand", "site:hand", "tcp")):
        for tip, base in (ends, ends[::-1]):
            assert_matches_mujoco(path, Chain.from_mjcf(path, tip, base))


def test_a_joint_that_follows_a_locked_one_is_locked_too(save):
    follows = ARM.replace('joint2="pitch"', 'joint2="latch"')
    locked = ARM.replace('joint2="pitch" polycoef="0.1 -0.5', 'polycoef="-0.05 0')
    chain = Chain.from_mjcf(save(follows), "tcp")
    assert_matches_mujoco(save(locked), chain)


def test_a_floating_robot_starts_at_its_free_body(save):
    path = save(FLOATING)
    chain = Chain.from_mjcf(path, "tcp")
    assert chain == Chain.from_mjcf(path, "tcp", "plinth")
    assert_matches_mujoco(path, chain)
    with pytest.raises(EEControlError, match=r"arm\.xml.*'drift' of body 'plinth'.*free"):
        Chain.from_mjcf(path, "tcp", "world")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_the_files_that_maniskill_ships(path):
    if b'type="fixed"' in path.read_bytes():  # The hopper, in ManiSkill's own dialect.
        with pytest.raises(EEControlError, match=r"MuJoCo cannot read.*'fixed'.*line"):
            Chain.from_mjcf(path, "foot")
        return
    model = mujoco.MjModel.from_xml_path(str(path))
    hinged = set(model.jnt_bodyid[model.jnt_type == int(mujoco.mjtJoint.mjJNT_HINGE)].tolist())
    tips = {model.body(i).name for i in hinged} - {""}
    assert tips
    for tip in tips:
        assert_matches_mujoco(path, Chain.from_mjcf(path, tip))


ABSENT_ASSETS = (
    '<asset><mesh name="m" file="absent.stl"/><texture name="t" type="2d" file="absent.png"/>'
    '<material name="paint" texture="t"/></asset>'
)


@pytest.mark.parametrize(
    "saved",
    [
        ARM.replace("<asset/>", ABSENT_ASSETS)
        .replace('geom name="shell"', 'geom name="shell" type="mesh" mesh="m" material="paint"')
        .replace('name="corner"', 'name="corner" material="paint"'),
        ARM.replace("<geom/>", ""),
        ARM.replace("<compiler", '<compiler fusestatic="true" inertiafromgeom="true"'),
        ARM.replace("\n", "\r\n").encode("utf-8-sig"),
        '\n<?xml version="1.0"?>' + ARM,
    ],
    ids=["absent assets", "no mass", "compiler", "windows", "blank line"],
)
def test_what_is_not_kinematics_does_not_matter(save, saved):
    clean = Chain.from_mjcf(save(ARM), "tcp", "plinth")
    assert Chain.from_mjcf(save(saved), "tcp", "plinth") == clean


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_names_with_accents(save, encoding):
    chain = Chain.from_mjcf(save(ARM.replace("yaw", "épaule").encode(encoding)), "tcp")
    assert chain.joint_names[0] == "épaule"


def test_an_include_that_is_not_utf_8_is_named(save):
    save(HAND.replace("tcp", "extrémité").encode("cp1252"), "parts/hand.xml")
    with pytest.raises(EEControlError, match=r"arm\.xml.*extr.*not UTF-8"):
        Chain.from_mjcf(save(ARM), "hand")


@pytest.mark.parametrize("name", ["arm.mjcf", "ARM.XML", "bras articulé", "hand.xml"])
def test_the_files_name_does_not_matter(save, name):
    assert Chain.from_mjcf(save(ARM, name), "tcp") == Chain.from_mjcf(save(ARM), "tcp")


@pytest.mark.parametrize(
    ("old", "new", "tip", "words"),
    [
        ("", "", "lamp", "'swivel' of body 'lamp'.*ball.*hinge and slide"),
        ("", "", "tpc", "tip link 'tpc'. Did you mean 'tcp'"),
        ("", "", "cube", "No moving joint"),
        ("-0.5 0", "-0.5 1", "tcp", "'curl'.*polycoef.*linear"),
        ('joint1="latch"', 'joint1="curl"', "tcp", "'curl'.*2 equalities"),
        ('axis="0 0 2"', 'axis="0, 0, 2"', "tcp", "axis.*line 12"),
        ('axis="0 0 2"', 'axis="0 0 0"', "tcp", "axis.*yaw"),
        ("hand.xml", "absent.xml", "tcp", "absent.xml"),
        ("</mujoco>", "", "tcp", "MuJoCo cannot read"),
        ("<freejoint/>", "<joint/>" * 2000, "tcp", "2007 joints; the limit is 2000"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_name_the_file_and_the_cause(save, old, new, tip, words):
    with pytest.raises(EEControlError, match=f"arm.xml.*{words}"):
        Chain.from_mjcf(save(ARM.replace(old, new)), tip)


def test_many_geoms_are_not_deleted_one_by_one(save, monkeypatch):
    """Each deletion walks the whole model, so the time would grow with their square."""
    deleted, delete = [], mujoco.MjSpec.delete
    monkeypatch.setattr(mujoco.MjSpec, "delete", lambda *given: deleted.append(delete(*given)))
    clutter = "<body><joint/>" + "<geom/>" * 10 + "</body>"
    chain = Chain.from_mjcf(
        save(ARM.replace("</worldbody>", clutter * 500 + "</worldbody>")), "tcp"
    )
    assert 0 < len(deleted) < 50
    assert chain == Chain.from_mjcf(save(ARM), "tcp")


def test_without_mujoco_the_error_says_what_to_install(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "mujoco", None)
    with pytest.raises(EEControlError, match='"mjcf" extra'):
        Chain.from_mjcf(save(ARM), "tcp")
