from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.image import imread

from ee_control.cli import main
from ee_control.robot.collision.model import collision_model
from tests.support import robots

ONE_JOINT = """<robot name="r"><link name="base"/>
<link name="{link}"><collision><geometry>{shape}</geometry></collision></link>
<joint name="j" type="continuous"><parent link="base"/><child link="{link}"/></joint></robot>"""
BALL = '<sphere radius="0.05"/>'


def test_it_draws_the_panda_and_lists_its_shapes(panda, tmp_path, capsys):
    picture = tmp_path / "panda.png"
    assert main(["shapes", str(robots.PANDA_URDF), "panda_hand_tcp", "-o", str(picture)]) == 0
    printed, model = capsys.readouterr().out, collision_model(panda)
    assert f"17 convex shapes, {len(model.pairs)} pairs" in printed
    assert all(repr(link.name) in printed for link in model.links)
    rgb = imread(picture)[..., :3]
    is_coloured = rgb.max(axis=2) - rgb.min(axis=2) > 0.02  # Only the moving links are.
    assert is_coloured.mean() > 0.02


def test_names_are_shown_as_text(tmp_path, capsys):
    robot, picture = tmp_path / r"$\oops$ <b>&.urdf", tmp_path / "out.svg"
    robot.write_text(ONE_JOINT.format(link="a&#x9b;2J", shape=BALL))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["shapes", str(robot), "a\x9b2J", "--q", "-1", "-o", str(picture)]) == 0
    assert robot.name in "".join(ElementTree.parse(picture).getroot().itertext())
    printed = capsys.readouterr().out
    assert r"'a\x9b2J'  1" in printed
    assert "\x9b" not in printed


@pytest.mark.parametrize(
    ("shape", "arguments", "words"),
    [
        (BALL, ["hnd"], "Did you mean 'hand'"),
        (BALL, ["hand", "--q", "0", "1"], "--q needs 1 finite numbers, for ['j']"),
        (BALL, ["hand", "-o", "out.gif"], "Valid choices: '.png'"),
        (BALL, ["hand", "-o", "absent/out.png"], "'absent' does not exist"),
        ('<mesh filename="gone.stl"/>', ["hand"], "'gone.stl' is not at"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, capsys, shape, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.urdf").write_text(ONE_JOINT.format(link="hand", shape=shape))
    assert main(["shapes", "r.urdf", *arguments]) == 1
    assert words in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["r.urdf"]
