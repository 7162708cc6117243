import json

import pytest

from benchmarks import planning
from tests.support.selection import slow

SIDES = [[x, 0.39, 0, -1.96, 0, 2.36, 0.79] for x in (-0.6, 0.6)]
PLACE = {"position": [0.6, 0, 0.2], "quaternion_wxyz": [1, 0, 0, 0]}
SHAPES = [{"type": "box", "size": [0.4, 0.02, 0.4]}, {"type": "cylinder", "size": [0.4, 0.05]}]


@pytest.fixture
def arguments(tmp_path):
    problems = [
        {
            "start": SIDES[0],
            "goal": SIDES[1],
            "clearance": clearance,
            "objects": [{**shape, **PLACE}],
        }
        for shape, clearance in zip([*SHAPES, SHAPES[0]], (0.1, 0.1, 0.001))
    ]
    (tmp_path / "problems.json").write_text(json.dumps(problems))
    return [str(tmp_path / "problems.json"), "--mplib", str(tmp_path / "absent")]


@slow
def test_it_plans_the_problems_that_have_room(arguments, capsys):
    planning.main(arguments)
    printed = capsys.readouterr().out
    assert "2 of 2 solved, 0 touch" in printed and "mplib is missing" in printed


@slow
def test_ways_that_touch_are_not_timed(arguments, monkeypatch):
    real = planning.plan_motion
    monkeypatch.setattr(planning, "plan_motion", lambda *x, obstacles, **rest: real(*x, **rest))
    with pytest.raises(SystemExit, match="2 of plan_motion's ways touch"):
        planning.main(arguments)
