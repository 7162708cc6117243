import json
from types import SimpleNamespace

import pytest
import torch
from mani_skill.agents.controllers import pd_ee_pose

from ee_control import Controller, FallbackWarning, machine
from ee_control.backends import versions
from ee_control.backends.fused import direct
from ee_control.cli import doctor, main
from ee_control.maniskill import status
from tests.support.selection import sampled, slow

pytestmark = sampled


@pytest.fixture(autouse=True)
def _few_rows(monkeypatch):
    monkeypatch.setattr(doctor, "_ROWS", 32)


@slow
def test_json_has_versions_devices_and_every_backend(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["versions"]["torch"] == torch.__version__
    assert report["maniskill"]["plugin"] == "works"
    assert report["maniskill"]["route"].startswith("kernel: one launch")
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


def test_a_driver_without_its_unversioned_name_is_noticed(monkeypatch):
    for present, is_noticed in ((["libcuda.so.1"], True), (["libcuda.so.1", "libcuda.so"], False)):
        monkeypatch.setattr(status, "_loads", present.__contains__)
        assert ("SAPIEN loads libcuda.so," in status.describe()["physx_gpu"]) == is_noticed


def test_a_library_is_looked_for_as_sapien_does():
    assert (status._loads("libm.so.6"), status._loads("libabsent.so")) == (True, False)


def test_it_names_the_route_that_this_maniskill_gets(monkeypatch):
    right = pd_ee_pose.euler_angles_to_matrix
    monkeypatch.setattr(pd_ee_pose, "euler_angles_to_matrix", lambda x, _: right(x, "ZYX"))
    with pytest.warns(UserWarning, match="slower route"):
        assert status.describe()["route"].startswith("methods: ")


def test_windows_is_told_that_it_is_not_supported(panda, monkeypatch):
    monkeypatch.setattr(versions, "sys", SimpleNamespace(platform="win32"))
    assert "does not support Windows" in machine.versions()["system"]
    with pytest.warns(FallbackWarning, match="does not support Windows"):
        assert Controller(panda).backend == "torch"


def test_it_says_when_small_calls_are_slower(monkeypatch):
    monkeypatch.setattr(direct, "_HAS_GUARD", False)
    monkeypatch.setattr(doctor, "_maniskill", dict)
    monkeypatch.setattr(doctor, "BACKENDS", {})
    assert "1.7 times as long" in " ".join(doctor._as_text(doctor._examine()).split())
