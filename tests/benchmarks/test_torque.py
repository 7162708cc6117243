"""The benchmark of torque control, and the example that inserts a peg."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import torque
from benchmarks.contenders import Entry
from benchmarks.torque_control.problem import robosuites_law
from tests.support.selection import slow
from tests.support.sim import needs_release

ROOT = Path(__file__).parents[2]
QUICK = ["--environments", "20", "--rounds", "1", "--contenders"]


@pytest.fixture(autouse=True)
def _own_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_right_answers_are_timed(capsys):
    assert torque.main([*QUICK, "ee_control-torch", "pinocchio"]) == 0
    assert len(re.findall(r"\| [\d.,]+\N{MULTIPLICATION SIGN} \|", capsys.readouterr().out)) == 2


def test_a_wrong_answer_is_not_timed_and_fails_the_run(capsys, monkeypatch, tmp_path):
    def off_by_a_little(problem, device):
        return Entry(lambda: robosuites_law(problem) + 0.01), robosuites_law

    monkeypatch.setitem(torque.CONTENDERS, "ee_control-torch", off_by_a_little)
    monkeypatch.setattr(torque, "STORED", tmp_path)
    assert torque.main(["--store", *QUICK, "ee_control-torch"]) == 1
    assert "| wrong |" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_the_manual_has_the_stored_figures():
    assert torque.table(torque.stored_runs()) in (ROOT / "docs/compliance.md").read_text("utf-8")


@slow
@needs_release("3.0.1", "the task as the example knows it")
def test_the_example_inserts_the_peg_in_both_modes_and_draws(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["insert_peg", "--episodes", "1", "--errors-mm", "2"])
    runpy.run_path(str(ROOT / "examples/insert_peg.py"), run_name="__main__")
    assert capsys.readouterr().out.count("1 of 1 in") == 2
    assert (tmp_path / "insert_peg.png").read_bytes().startswith(b"\x89PNG")
