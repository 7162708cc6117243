import json

import pytest
import torch

from ee_control.cli import doctor, main


@pytest.fixture(autouse=True)
def _few_rows(monkeypatch):
    monkeypatch.setattr(doctor, "_ROWS", 32)


def test_json_has_versions_devices_and_every_backend(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["torch"] == torch.__version__
    assert report["maniskill"]["plugin"] == "works"
    assert "unknown" not in report["maniskill"].values()
    on_cpu = {entry["name"]: entry for entry in report["backends"] if entry["device"] == "cpu"}
    assert "cuda:0 only" in on_cpu.pop("fast_kinematics")["reason"]
    assert set(on_cpu) == {"fused", "torch", "pytorch_kinematics"}
    for entry in on_cpu.values():
        assert entry["usable"]
        assert 0 < entry["error"] < 2e-4
        assert entry["step_microseconds"] > 0


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ModuleNotFoundError('gone', name='mani_skill')", '"maniskill" extra'),
        ("raise ValueError('numpy.dtype size changed')", "numpy.dtype size changed"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGKILL)", "the process died"),
    ],
    ids=["missing", "raises", "dies"],
)
def test_it_works_without_maniskill_or_a_compiler(tmp_path, monkeypatch, capsys, source, words):
    (tmp_path / "mani_skill.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert main(["doctor"]) == 0
    output = " ".join(capsys.readouterr().out.split())
    assert words in output
    assert "c No C compiler was found" in output
    assert "torch on cpu usable; error" in output
