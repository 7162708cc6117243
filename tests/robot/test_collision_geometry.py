"""What is read from a robot's files, which pairs are kept, and the errors."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh

from ee_control import (
    Capsule,
    Chain,
    Controller,
    Dynamics,
    EEControlError,
    Kinematics,
    Plane,
    solve_ik,
)
from ee_control.robot.collision.hulls import simplified
from ee_control.robot.collision.model import collision_model, other_joints, read_description
from ee_control.robot.tree import Shape
from tests.support import hulls
from tests.support.selection import slow

ROD = '<cylinder radius="0.02" length="0.26"/>'
MESH = '<mesh filename="rod.stl"/>'


def link(name, shape=ROD, xyz="0 0 0.15"):
    collision = f'<collision><origin xyz="{xyz}"/><geometry>{shape}</geometry></collision>'
    return f'<link name="{name}">{collision}</link>'


def joint(parent, child, xyz="0 0 0.3", kind="revolute", axis="0 1 0", limits=(-2.8, 2.8)):
    return (
        f'<joint name="{child}_joint" type="{kind}"><parent link="{parent}"/>'
        f'<child link="{child}"/><origin xyz="{xyz}"/><axis xyz="{axis}"/>'
        f'<limit lower="{limits[0]}" upper="{limits[1]}" effort="1" velocity="1"/></joint>'
    )


@pytest.fixture
def arm(tmp_path):
    """Writes four rods that fold in one plane, with the given shape for the last."""

    def write(hand=ROD, more="", path=tmp_path / "arm.urdf"):
        parts = [
            link("base"),
            link("upper"),
            link("lower"),
            link("hand", hand),
            '<link name="tip"/>',
        ]
        parts += [joint("base", "upper"), joint("upper", "lower"), joint("lower", "hand")]
        parts += [joint("hand", "tip", kind="fixed"), more]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f'<robot name="arm">{"".join(parts)}</robot>')
        return Chain.from_urdf(path, "tip")

    return write


def write_rod(path, size=(0.04, 0.05, 0.26)):
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.creation.box(size).export(str(path))


def size_of_hand(chain):
    (shape,) = read_description(chain)[1].shapes_in_link["hand"]
    return np.ptp(shape.points, axis=0) + 2 * shape.radius_m


def kept_apart(model):
    return {tuple(sorted(pair)) for pair in model.link_pairs}


def assert_contained(chain, model, path, **fixed):
    real, random = hulls.UrdfPoints(path), np.random.default_rng(0)
    for _ in range(5):
        positions = {**real.anywhere(random), **fixed}
        q = [positions[name] for name in chain.joint_names]
        assert hulls.outside_m(model, q, real.at(chain.base, positions)) <= 0


def test_adjacent_links_are_skipped(arm):
    assert kept_apart(collision_model(arm())) == {
        ("base", "lower"),
        ("base", "hand"),
        ("hand", "upper"),
    }


@pytest.mark.parametrize("srdf", ["urdf/arm.srdf", "srdf/arm.srdf", "srdf/for_moveit.srdf"])
@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ('<disable_collisions link1="hand" link2="base"/>', {("base", "lower"), ("hand", "upper")}),
        ('<disable_default_collisions link="base"/>', {("hand", "upper")}),
        (
            '<disable_default_collisions link="base"/>'
            '<enable_collisions link1="hand" link2="base"/>',
            {("base", "hand"), ("hand", "upper")},
        ),
    ],
)
def test_the_srdfs_pairs_are_skipped(arm, tmp_path, srdf, rules, kept):
    chain = arm(path=tmp_path / "urdf/arm.urdf")
    (tmp_path / "srdf").mkdir()
    (tmp_path / srdf).write_text(f'<robot name="arm">{rules}</robot>', encoding="utf-16")
    assert kept_apart(collision_model(chain)) == kept


def test_an_srdf_can_be_given_and_another_robots_is_not_used(arm, tmp_path):
    chain, rule = arm(), '<disable_collisions link1="hand" link2="base"/>'
    (tmp_path / "other.srdf").write_text(f'<robot name="other">{rule}</robot>')
    (tmp_path / "broken.srdf").write_text("<robot")
    assert ("base", "hand") in kept_apart(collision_model(chain))
    chain = Chain.from_urdf(tmp_path / "arm.urdf", "tip", srdf=tmp_path / "other.srdf")
    assert ("base", "hand") not in kept_apart(collision_model(chain))
    with pytest.raises(EEControlError, match=r"absent\.srdf: Cannot read"):
        Chain.from_urdf(tmp_path / "arm.urdf", "tip", srdf=tmp_path / "absent.srdf")


def test_of_several_srdfs_for_the_robot_only_what_all_say_counts(arm, tmp_path):
    rule = '<disable_collisions link1="base" link2="{}"/>'.format
    (tmp_path / "a.srdf").write_text(f'<robot name="arm">{rule("hand")}{rule("lower")}</robot>')
    (tmp_path / "b.srdf").write_text(f'<robot name="arm">{rule("hand")}</robot>')
    assert kept_apart(collision_model(arm())) == {("base", "lower"), ("hand", "upper")}


def test_links_that_always_touch_are_skipped(arm):
    cover = link("cover", '<sphere radius="0.05"/>', "0 0 0") + joint("base", "cover", kind="fixed")
    pairs = kept_apart(collision_model(arm(more=cover)))
    assert ("cover", "hand") in pairs
    assert ("cover", "upper") not in pairs


@pytest.mark.parametrize(
    ("kind", "limits"),
    [("prismatic", (-0.03, 0.06)), ("revolute", (-1, 2)), ("continuous", (0, 0))],
)
def test_a_finger_is_where_it_is_locked(arm, tmp_path, kind, limits):
    box = '<box size="0.01 0.02 0.04"/>'
    finger = link("finger", box, "0.01 0 0.02") + joint("hand", "finger", kind=kind, limits=limits)
    finger += link("nail", box, "0 0 0.02") + joint("finger", "nail", "0 0 0.04", axis="1 0 0")
    chain = arm(more=finger)
    locked = {"finger_joint": 0.05, "nail_joint": -1.0}
    assert_contained(chain, collision_model(chain, None, locked), tmp_path / "arm.urdf", **locked)
    with pytest.raises(AssertionError):
        assert_contained(chain, collision_model(chain), tmp_path / "arm.urdf", **locked)
    with pytest.raises(EEControlError, match=r"locked_joints.*Did you mean 'nail_joint'"):
        Controller(chain, "torch", self_collision=True, locked_joints={"nail_jont": 0})


def test_a_long_limb_off_the_chain_rests_at_its_position_nearest_zero(arm, tmp_path):
    chain = arm(more=link("mast") + joint("base", "mast", "0 0.2 0", limits=(0.5, 2)))
    assert other_joints(chain, read_description(chain)) == {"mast_joint": (0.5, 2)}
    assert_contained(chain, collision_model(chain), tmp_path / "arm.urdf", mast_joint=0.5)


def test_a_base_below_the_root_sees_the_links_above_it(arm, tmp_path):
    arm()
    chain = Chain.from_urdf(tmp_path / "arm.urdf", "base", base="hand")
    assert_contained(chain, collision_model(chain), tmp_path / "arm.urdf")


def test_a_tool_is_kept_off_obstacles_and_the_robot(arm):
    chain, ceiling = arm(), Plane((0, 0, 1.5), (0, 0, -1))
    tool = [Capsule((0, 0, 0), (0, 0, 0.2), 0.01)]
    controller = Controller(
        chain, "torch", tool_shapes=tool, obstacles=[ceiling], self_collision=True
    )
    q = torch.tensor([[0.0, 0, 0], [0, 2.0, 2.0]])
    found = controller.solve(q, Kinematics(chain, "torch").pose(q))
    assert found.nearest_pair[1] in [("base", "tool"), ("upper", "tool")]
    alone = Controller(chain, "torch", tool_shapes=tool, obstacles=[ceiling])
    assert alone.solve(q, Kinematics(chain, "torch").pose(q)).clearance[0] == pytest.approx(
        0.09, abs=1e-6
    )
    with pytest.raises(EEControlError, match="2 lists, but must have one for each of tip"):
        Controller(chain, "torch", tool_shapes=[tool, tool], self_collision=True)


@pytest.mark.parametrize("size", [(0.3, 0.1, 0.05), (0.2, 0.2, 0.0), (0.01, 0.01, 0.01)], ids=str)
def test_a_simplified_hull_holds_the_mesh_and_sticks_out_by_a_millimetre(size):
    points = trimesh.creation.icosphere(4).vertices * size
    shape, directions = simplified(Shape(points)), trimesh.creation.icosphere(5).vertices.T
    excess_m = (shape.points @ directions).max(0) + shape.radius_m - (points @ directions).max(0)
    assert len(shape.points) < 500 and excess_m.min() >= 0 and excess_m.max() < 1.001e-3


@slow
def test_a_fine_mesh_takes_little_memory(arm, tmp_path):
    trimesh.creation.icosphere(7, 0.1).export(str(tmp_path / "rod.stl"))  # 328,000 faces.
    arm(MESH)
    code = (
        "import resource, sys, ee_control as ee; chain = ee.Chain.from_urdf(sys.argv[1], 'tip');"
        "peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss; before = peak();"
        "ee.Controller(chain, 'torch', self_collision=True); print(peak() - before)"
    )
    run = [sys.executable, "-c", code, tmp_path / "arm.urdf"]
    added_kb = int(subprocess.run(run, check=True, capture_output=True).stdout)
    print(f"It adds {added_kb} kB.")
    assert added_kb < 600_000


@pytest.mark.parametrize("suffix", ["stl", "STL", "obj", "ply", "glb", "dae"])
def test_mesh_formats_are_read_and_scaled(arm, tmp_path, suffix):
    write_rod(tmp_path / f"rod.{suffix}", (40, 50, 130))
    chain = arm(f'<mesh filename="rod.{suffix}" scale="0.001 -0.001 0.002"/>')
    assert size_of_hand(chain) == pytest.approx((0.04, 0.05, 0.26))


@pytest.mark.parametrize(
    "filename",
    [
        "../meshes/rod.stl",
        "..\\meshes\\rod.stl",
        "package://description/meshes/rod.stl",
        "package://since_renamed/meshes/rod.stl",
        "package://elsewhere/far.stl",
        "file://{folder}/description/meshes/rod.stl",
        "file://{folder}/my%20meshes/rod.stl",
        "file://{folder}/my meshes/rod.stl",
    ],
)
def test_meshes_are_found(arm, tmp_path, monkeypatch, filename):
    write_rod(tmp_path / "description/meshes/rod.stl")
    write_rod(tmp_path / "workspace/elsewhere/far.stl")
    write_rod(tmp_path / "my meshes/rod.stl")
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(tmp_path / "workspace"))
    mesh = f'<mesh filename="{filename.format(folder=tmp_path)}"/>'
    chain = arm(mesh, path=tmp_path / "description/urdf/arm.urdf")
    assert size_of_hand(chain) == pytest.approx((0.04, 0.05, 0.26))


@pytest.mark.parametrize("folder", ["arm_description", "renamed"])
@pytest.mark.parametrize("has_manifest", [False, True])
def test_an_absent_packages_mesh_is_not_taken_from_the_arms(arm, tmp_path, folder, has_manifest):
    write_rod(tmp_path / folder / "meshes/base.stl")
    if has_manifest:
        (tmp_path / folder / "package.xml").write_text("<p><name> arm_description </name></p>")
    mesh = '<mesh filename="package://{}_description/meshes/base.stl"/>'.format
    path = tmp_path / folder / "urdf/arm.urdf"
    assert size_of_hand(arm(mesh("arm"), path=path)) == pytest.approx((0.04, 0.05, 0.26))
    gripper = link("gripper", mesh("gripper")) + joint("hand", "gripper", kind="fixed")
    with pytest.raises(EEControlError, match=r"'gripper'.*gripper_description.* is not in"):
        collision_model(arm(mesh("arm"), gripper, path))


def seen_only(name, parent):
    visual = f'<link name="{name}"><visual><geometry>{ROD}</geometry></visual></link>'
    return visual + joint(parent, name, kind="fixed")


def test_moving_links_without_collision_geometry_are_named_once(arm):
    chain = arm(more=seen_only("camera", "hand") + seen_only("label", "base"))
    q, settings = torch.zeros(3), {"backend": "torch", "self_collision": True}
    with pytest.warns(UserWarning, match="no collision geometry.*clear: 'camera'.$") as caught:
        controller = Controller(chain, **settings)
        controller.step(q, torch.zeros(6))
        solve_ik(chain, Kinematics(chain, "torch").pose(q), **settings)
    assert len(caught) == 1


def test_solutions_with_a_clearance_compare_as_others_do(arm):
    controller = Controller(arm(), "torch", self_collision=True)
    q, pose = torch.zeros(2, 3), torch.tensor([0, 0, 1.0, 1, 0, 0, 0])
    first, second = controller.solve(q, pose), controller.solve(q, pose)
    assert first.clearance is not None and [second, first].index(first) == 1


def test_moving_links_without_inertia_are_named_once(arm):
    inertia = '<inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>'
    weight = f'<link name="weight"><inertial><mass value="1"/>{inertia}</inertial></link>'
    chain = arm(more=weight + joint("hand", "weight", kind="fixed"))
    with pytest.warns(UserWarning, match="no <inertial>.*: 'upper', 'lower', 'hand'.$") as caught:
        Dynamics(chain, "torch").gravity_torques(torch.zeros(3))
    assert len(caught) == 1


@pytest.mark.parametrize("shape", ['<box size="0.1 0 0.2"/>', '<sphere radius="0"/>'])
def test_a_shape_without_volume_counts(arm, shape):
    model = collision_model(arm(shape))
    assert hulls.outside_m(model, np.zeros(3), np.array([[0, 0, 1.05]])) <= 0


def test_a_chain_that_is_read_again_has_its_new_meshes(arm, tmp_path):
    gaps_m, ceiling = [], Plane((0, 0, 1.5), (0, 0, -1))
    for length_m in (0.26, 0.4):
        write_rod(tmp_path / "rod.stl", (0.04, 0.05, length_m))
        controller = Controller(arm(MESH), "torch", obstacles=[ceiling])
        pose = torch.tensor([0, 0, 1.2, 1, 0, 0, 0])
        gaps_m.append(float(controller.solve(torch.zeros(3), pose).clearance))
    assert gaps_m == pytest.approx([0.32, 0.25], abs=1e-6)


def test_meshes_are_opened_only_for_collisions(arm):
    chain = arm(MESH)
    assert Controller(chain, "torch").step(torch.zeros(3), torch.zeros(6)).shape == (3,)
    with pytest.raises(EEControlError, match=r"arm\.urdf: Link 'hand'.*'rod\.stl' is not at"):
        Controller(chain, "torch", self_collision=True)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        (
            '<mesh filename="package://a/b.stl"/>',
            "'package://a/b.stl' is not in .*ROS_PACKAGE_PATH",
        ),
        ("<mesh/>", "<mesh> has no filename"),
        ('<mesh filename="$(find a)/b.stl"/>', "xacro"),
        ('<mesh filename="empty.stl"/>', r"empty\.stl"),
        ('<mesh filename="pointer.stl"/>', r"pointer\.stl"),
        ('<mesh filename="rod.step"/>', r"rod\.step"),
        ('<mesh filename="rod.stl" scale="1"/>', "<mesh scale> is '1', but must be 3 numbers"),
        ('<mesh filename="rod.stl" scale="1e6 1 1"/>', r"rod\.stl: its size is"),
        ('<box size="1 -1 1"/>', "<box size> is missing or negative"),
        ('<cylinder radius="1"/>', "<cylinder length> is missing or negative"),
        ('<sphere radius="nan"/>', "<sphere radius> is 'nan'"),
        ("<cone/>", "Unknown shape 'cone'.*Valid choices: 'mesh', 'box'"),
        ("", "must hold one shape, not 0"),
    ],
)
def test_a_bad_shape_is_named(arm, tmp_path, shape, words):
    write_rod(tmp_path / "rod.stl")
    (tmp_path / "empty.stl").touch()
    (tmp_path / "pointer.stl").write_text("version 1\noid sha256:0\nsize 684\n")
    (tmp_path / "rod.step").write_text("ISO-10303-21;")
    with pytest.raises(EEControlError, match=f"arm\\.urdf: Link 'hand'.*{words}"):
        collision_model(arm(shape))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("<robot>", "Cannot read the XML"),
        ("<links/>", "not <robot>"),
        ('<robot><disable_collisions link1="hand"/></robot>', "needs link1 and link2"),
    ],
)
def test_a_bad_srdf_is_named(arm, tmp_path, text, words):
    (tmp_path / "arm.srdf").write_text(text)
    with pytest.raises(EEControlError, match=f"arm\\.srdf: .*{words}"):
        collision_model(arm())


def test_a_chain_must_match_a_file_with_geometry(arm, tmp_path):
    chain, path = arm(), tmp_path / "arm.urdf"
    with pytest.raises(EEControlError, match="does not know its file"):
        collision_model(replace(chain, _file=None))
    text = path.read_text()
    path.write_text(text.replace("0 0 0.3", "0 0 0.4"))
    with pytest.raises(EEControlError, match="read the chain again"):
        collision_model(chain)
    path.write_text(text.replace("collision", "visual"))
    with pytest.raises(EEControlError, match="No link has collision geometry"):
        Controller(chain, "torch", self_collision=True)


@pytest.mark.parametrize("package", ["trimesh", "scipy"])
def test_a_missing_library_names_the_extra(arm, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=f'need {package}.*"collision" extra'):
        collision_model(arm())


def test_the_package_and_its_command_import_without_the_extra():
    hide = "import sys; sys.modules.update(trimesh=None, scipy=None, collada=None)"
    subprocess.run([sys.executable, "-c", f"{hide}; import ee_control.cli"], check=True)


MJCF = """<mujoco><asset>{asset}</asset><worldbody>
  <geom type="plane" size="1 1 1"/>
  <body name="base"><geom size="0.02" fromto="0 0 0.03 0 0 0.27" type="capsule"/>
    <body name="upper" pos="0 0 0.3"><joint axis="0 1 0"/><geom size="0.02" pos="0 0 0.1"/>
      <body name="lower" pos="0 0 0.2"><joint axis="0 1 0"/><geom size="0.02" pos="0 0 0.1"/>
        <body name="hand" pos="0 0 0.2"><joint axis="0 1 0"/>
          <geom size="0.5" contype="0" conaffinity="0"/><geom pos="0 0 0.15" {hand}/>
  </body></body></body></body>
</worldbody><contact>{contact}</contact></mujoco>"""


@pytest.fixture
def mjcf(tmp_path):
    pytest.importorskip("mujoco", reason='needs the "mjcf" extra')

    def write(hand='size="0.03"', asset="", contact=""):
        (tmp_path / "arm.xml").write_text(MJCF.format(hand=hand, asset=asset, contact=contact))
        return Chain.from_mjcf(tmp_path / "arm.xml", "hand")

    return write


@pytest.mark.parametrize(
    ("geom", "size"),
    [
        ('type="box" size="0.02 0.03 0.1"', (0.04, 0.06, 0.2)),
        ('type="cylinder" size="0.02 0.1" euler="90 0 0"', (0.04, 0.2, 0.04)),
        ('type="capsule" size="0.02 0.1"', (0.04, 0.04, 0.24)),
        ('type="ellipsoid" size="0.02 0.03 0.1"', (0.04, 0.06, 0.2)),
        ('type="mesh" mesh="rod"', (0.04, 0.05, 0.26)),
    ],
)
def test_mjcf_geoms_that_collide_are_read(mjcf, tmp_path, geom, size):
    write_rod(tmp_path / "rod.stl")
    found = size_of_hand(mjcf(geom, '<mesh file="rod.stl"/>')) / size
    assert found.min() > 1 - 1e-6
    assert found.max() < 1.02  # Polygons lie around what is round.


def test_mjcf_exclusions_are_skipped(mjcf):
    assert ("base", "hand") in kept_apart(collision_model(mjcf()))
    excluded = mjcf(contact='<exclude body1="hand" body2="base"/>')
    assert ("base", "hand") not in kept_apart(collision_model(excluded))
    other_type = mjcf('size="0.03" contype="2" conaffinity="2"')
    assert ("base", "hand") not in kept_apart(collision_model(other_type))


def test_a_missing_mjcf_mesh_is_named(mjcf):
    chain = mjcf('type="mesh" mesh="rod"', '<mesh file="rod.stl"/>')
    with pytest.raises(EEControlError, match=r"arm\.xml: Body 'hand'.*rod\.stl"):
        collision_model(chain)
