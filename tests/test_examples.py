import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.selection import sampled

pytestmark = sampled

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("name", "arguments", "at_most_mm"),
    [
        ("reach_by_backprop", ["--updates", "100"], 5.0),
        ("steer_action_chunk", [], 1.0),
        ("calibrate_tool", [], 0.05),
    ],
)
def test_an_example_reaches_its_goal_and_draws(
    name, arguments, at_most_mm, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    before_mm, after_mm = map(float, re.findall(r"([\d.]+) mm", capsys.readouterr().out))
    assert before_mm > 100
    assert after_mm < at_most_mm
    assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
