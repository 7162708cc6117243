import dataclasses
import json
import math

import pytest
import torch

from ee_control import Chain, Controller, EEControlError, Kinematics
from ee_control.backends.fused.source import kernel_source
from ee_control.mechanics.kinematics import PoseProgram
from ee_control.robot.chain import with_joints
from tests.support import robots

ARM = """<?xml version="1.0" encoding="utf-8"?>
<robot name="gantry">
  <!-- 90° apart -->
  <link name="floor"/> <link name="cart"/> <link name="boom"/> <link name="hook"/>
  <joint name="rail" type="prismatic">
    <parent link="floor"/> <child link="cart"/>
    <limit lower="-0.5" upper="1.5"/>
  </joint>
  <joint name="slew" type="continuous">
    <parent link="cart"/> <child link="boom"/>
    <origin xyz="0 0 0.25"/> <axis xyz="0 0 2"/>
  </joint>
  <joint name="jib" type="fixed">
    <parent link="boom"/> <child link="hook"/> <origin xyz="0.75 0 0"/>
  </joint>
</robot>
"""
ODDITIES = robots.SHARED / "oddities"


@pytest.fixture
def read(tmp_path):
    def read(text, tip="hook", base=None):
        path = tmp_path / "arm.urdf"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return Chain.from_urdf(path, tip, base)

    return read


def test_defaults_limits_and_axis_length(read):
    chain = read(ARM)
    assert (chain.base, chain.joint_names) == ("floor", ("rail", "slew"))
    assert (chain.lower, chain.upper) == ((-0.5, -math.inf), (1.5, math.inf))
    pose = Kinematics(chain, "torch").pose(torch.tensor([1.0, math.pi / 2]))
    assert pose.tolist() == pytest.approx([1, 0.75, 0.25, 0.5**0.5, 0, 0, 0.5**0.5], abs=1e-6)


@pytest.mark.parametrize("velocity", ["2.5", "0", "-1", "", "nan", "inf", "${speed}", "1,5"])
def test_a_velocity_limit_is_a_positive_number_or_not_stated(read, velocity):
    chain = read(ARM.replace("<axis", f'<limit velocity="{velocity}"/><axis'))
    assert chain.max_velocity == (math.inf, 2.5 if velocity == "2.5" else math.inf)


def test_velocity_limits_follow_their_joints(panda):
    names = ("spare", *panda.joint_names[::-1])
    reordered = with_joints(panda, dict.fromkeys(names, (-1.0, 1.0)))
    assert reordered.max_velocity == (math.inf, *[2.61] * 3, *[2.175] * 4)


def test_a_chain_is_immutable(read):
    with pytest.raises(dataclasses.FrozenInstanceError):
        read(ARM).lower = (0.0, 0.0)


@pytest.mark.parametrize(
    "saved",
    [
        ARM.encode("utf-8-sig"),
        ARM.encode("utf-16"),
        ARM.encode("cp1252"),
        ARM.replace("\n", "\r\n"),
        "\n  <!-- licence -->" + ARM,
        ARM.replace("0 0 0.25", "\t0.  +0\n 2.5E-1 "),
        ARM.replace("</robot>", "<gazebo><sensor:camera/></gazebo></robot>"),
        ARM.replace("</robot>", '<transmission><joint name="rail"/></transmission></robot>'),
        ARM.replace(
            "</robot>",
            '<link name="lamp"/><joint name="off_chain" type="ball"><parent link="cart"/>'
            '<child link="lamp"/><origin xyz="oops"/></joint></robot>',
        ),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "indent", "numbers", "prefix", "nested", "off chain"],
)
def test_files_as_people_save_them_read_like_the_clean_one(read, saved):
    assert read(saved) == read(ARM)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0 0 0.25", "0, 0, 0.25", "'slew'.*<origin xyz>.*3 numbers"),
        ("0 0 0.25", "0 0 nan", "'slew'.*<origin xyz>"),
        ("0 0 0.25", "0 0 ${height}", "'slew'.*xacro"),
        ("0 0 2", "0 0 0", "'slew'.*<axis xyz> is zero"),
        ('"-0.5"', '"2"', "'rail'.*lower=2.0 above upper=1.5"),
        ('<limit lower="-0.5" upper="1.5"/>', "", "'rail'.*needs <limit"),
        ('"continuous"', '"planar"', "'slew'.*'planar'.*'revolute'"),
        ('"jib"', '"slew"', "'slew'.*unique"),
        ('<parent link="cart"/>', '<parent link="kart"/>', "'slew'.*'kart'.*mean 'cart'"),
        ('<parent link="floor"/>', '<parent link="hook"/>', "loop"),
        ('<child link="cart"/>', '<child link="boom"/>', "'boom' is the child of both"),
        ("<axis", '<mimic joint="rial"/><axis', "'slew'.*'rial'.*'rail'"),
        ("<axis", '<mimic joint="slew"/><axis', "'slew'.*loop"),
        ("<axis", '<mimic joint="jib"/><axis', "'jib' is fixed"),
        ("</robot>", "", "XML.*line 17"),
        ("<robot ", '<!DOCTYPE r [<!ENTITY e "x">]><robot ', "entity 'e'"),
        ("<robot ", '<!DOCTYPE r [<!ATTLIST axis xyz CDATA "0 1 0">]><robot ', "<axis xyz>"),
        ("0 0 0.25", "0 0 &height;1", "undefined entity in line 11"),
        (ARM, "\n", "empty"),
        ("robot", "mujoco", "<mujoco>.*from_mjcf"),
    ],
)
def test_faults_name_the_file_and_the_cause(read, old, new, words):
    with pytest.raises(EEControlError, match=f"arm.urdf.*{words}"):
        read(ARM.replace(old, new))


@pytest.mark.parametrize(
    ("tip", "base", "words"),
    [
        ("hok", None, "tip link 'hok'. Did you mean 'hook'.*'floor', 'cart'"),
        ("hook", "flor", "base link 'flor'. Did you mean 'floor'"),
        ("hook", "boom", "No moving joint"),
        ("hook", "island", "No joints connect"),
    ],
)
def test_wrong_links_are_named(read, tip, base, words):
    with pytest.raises(EEControlError, match=words):
        read(ARM.replace("</robot>", '<link name="island"/></robot>'), tip, base)


def mount(name, parent, child):
    ends = f'<parent link="{parent}"/><child link="{child}"/>'
    return f'<joint name="{name}" type="fixed">{ends}<origin xyz="1 2 3"/></joint>'


@pytest.mark.parametrize(
    ("above", "words"),
    [
        (mount("a", "world", "floor"), "'a'.*parent link 'world'.*base='floor'"),
        (mount("a", "world", "pad") + mount("b", "pad", "floor"), "'world'.*base='pad'"),
        (mount("a", "pad", "floor") + mount("b", "pad", "floor"), "child of both"),
        (mount("a", "pad", "pad") + mount("b", "pad", "floor"), "loop"),
    ],
    ids=["undeclared", "undeclared higher up", "two parents", "loop"],
)
def test_a_fault_above_the_base_is_off_the_chain(read, above, words):
    text = ARM.replace("</robot>", f'<link name="pad"/>{above}</robot>')
    for tip, base in (("hook", "floor"), ("hook", "cart"), ("floor", "hook")):
        assert read(text, tip, base) == read(ARM, tip, base)
    with pytest.raises(EEControlError, match=words):
        read(text)


def test_a_chain_cannot_pass_through_an_undeclared_link(read):
    mounts = mount("a", "world", "floor") + mount("b", "world", "pad")
    with pytest.raises(EEControlError, match=r"'a'.*parent link 'world'"):
        read(ARM.replace("</robot>", f'<link name="pad"/>{mounts}</robot>'), base="pad")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(EEControlError, match=r"absent\.urdf.*Cannot read"):
        Chain.from_urdf(tmp_path / "absent.urdf", "hook")


def test_names_never_reach_the_generated_source(read):
    renamed = read(ARM.replace("rail", "*/ #error ø").replace("hook", "a');\\"), tip="a');\\")
    for target in ("cpu", "cuda"):
        sources = [
            kernel_source(PoseProgram(c), torch.float32, target) for c in (renamed, read(ARM))
        ]
        assert sources[0] == sources[1]
    assert Controller(renamed).backend == "fused"


@pytest.mark.skipif(not ODDITIES.exists(), reason="the optional ../shared/oddities is absent")
def test_oddities():
    clean = Chain.from_urdf(ODDITIES / "clean.urdf", "tool", "base")
    # These two state other velocity limits than the clean file's (2, 2, inf).
    velocities = {
        "limit_without_effort.urdf": (math.inf, 2, math.inf),
        "continuous_with_limit.urdf": (2, 2, 2),
    }
    for name, expected in json.loads((ODDITIES / "expected.json").read_text()).items():
        if expected == "same as clean":
            same = dataclasses.replace(clean, max_velocity=velocities.get(name, (2, 2, math.inf)))
            assert Chain.from_urdf(ODDITIES / name, "tool", "base") == same, name
        else:
            with pytest.raises(EEControlError) as raised:
                Chain.from_urdf(ODDITIES / name, "tool", "base")
            assert all(word in str(raised.value).split(name)[1] for word in expected), name
