import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.selection import sampled, slow
from tests.support.sim import needs_release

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


@slow
@needs_release("3.0.0b22", "an environment without a renderer")
@pytest.mark.parametrize(
    ("arguments", "at_most_mm"),
    [(["--largest-action", "1"], 10), (["--largest-action", "0.2", "--limits-only-on-robot"], 20)],
)
def test_a_second_model_of_the_arm_retraces_the_simulated_path_within_its_limits(
    arguments, at_most_mm, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["real_arm", *arguments])
    runpy.run_path(str(EXAMPLES / "real_arm.py"), run_name="__main__")
    printed = capsys.readouterr().out
    without_lag_mm, with_lag_mm = map(float, re.findall(r"([\d.]+) mm", printed))
    assert without_lag_mm > 100 and with_lag_mm < at_most_mm
    percents = [float(x) for x in re.findall(r"([\d.]+)%", printed)]
    assert len(percents) == 3 and max(percents) <= 100
    assert (tmp_path / "real_arm.png").read_bytes().startswith(b"\x89PNG")
