"""The self-test passes on a sound machine, and each of its checks can fail."""

import json
import sys

import pytest
import torch

import ee_control.maniskill as plugin
from ee_control import Controller
from ee_control.backends.fused import backward, cpu, nvrtc
from ee_control.cli import main, selftest
from ee_control.errors import BackendError
from ee_control.maniskill import status
from ee_control.maniskill.arm.controllers import EEPosController
from ee_control.maniskill.simulator import buffers
from tests.support import many_envs
from tests.support.gpu import HAS_GPU, always_on_cuda, needs_gpu
from tests.support.selection import sampled, slow

pytestmark = sampled

ON_CUDA = [name for name, check in selftest.CHECKS.items() if check.device_types != ("cpu",)]
only_pretend = pytest.mark.skipif(HAS_GPU, reason="on a real GPU a race is a matter of luck")


@pytest.fixture(autouse=True)
def _restore_precision():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def with_physx_cuda(monkeypatch):
    many_envs.install(monkeypatch, "cuda")
    monkeypatch.setattr(status, "_reasons_against_physx_gpu", list)


def report(capfd, *words):
    code = main(["selftest", "--json", *words])
    found = json.loads(capfd.readouterr().out)
    assert (found["format_version"], found["passed"]) == (1, code == 0)
    assert all(check["detail"] for check in found["checks"])
    return code, {check["name"]: check for check in found["checks"]}


@slow
def test_it_passes_on_the_cpu_and_says_what_it_left_out(capfd):
    plugin.configure("pytorch_kinematics", max_joint_step=1e-3)  # A user's settings are not its.
    code, checks = report(capfd, "--device", "cpu")
    left_out = {name for name, check in checks.items() if check["status"] != "passed"}
    assert (code, {checks[name]["status"] for name in left_out}) == (0, {"not run"})
    assert left_out == {
        *("fast_kinematics accuracy", "physx_cuda link poses"),
        *("stream order", "graph capture", "synchronisation"),
    }
    assert "stock's takes" in checks["time beside stock"]["detail"]


@pytest.mark.parametrize("name", ["cuda:99", "gpu"])
def test_an_absent_device_fails(capfd, name):
    code, checks = report(capfd, "--device", name)
    assert (code, checks.pop("device")["status"]) == (1, "failed")
    assert {check["status"] for check in checks.values()} == {"not run"}


@slow
def test_a_crash_takes_no_other_check_along(tmp_path, monkeypatch, capsys):
    (tmp_path / "mani_skill.py").write_text(
        "import os, signal; os.kill(os.getpid(), signal.SIGKILL)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CC", "no-such-compiler")
    names = ("physx_cpu link poses", "fused accuracy", "torch accuracy")
    monkeypatch.setattr(selftest, "CHECKS", {name: selftest.CHECKS[name] for name in names})
    assert main(["selftest", "--device", "cpu"]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "link poses failed: the process died" in output
    assert "fused accuracy not run: No C compiler was found" in output
    assert output.endswith("2 passed, 1 failed, 1 not run")


def test_without_maniskill_its_checks_are_not_run(monkeypatch):
    monkeypatch.delitem(sys.modules, "ee_control.maniskill")
    monkeypatch.setitem(sys.modules, "mani_skill.envs", None)
    status, detail = selftest.run_check("physx_cpu link poses", "cpu")
    assert (status, '"maniskill" extra' in detail) == ("not run", True)


@slow
@needs_gpu
@always_on_cuda
@pytest.mark.parametrize("name", [name for name in ON_CUDA if "fast_kinematics" not in name])
def test_each_check_passes_on_cuda(with_physx_cuda, name):
    status, detail = selftest.run_check(name, "cuda:0")
    assert status == "passed", detail
    assert "accuracy" in name or detail.startswith("fused")


@needs_gpu
@always_on_cuda
def test_without_physxs_library_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(status, "has_physx_gpu_library", lambda: False)
    found, detail = selftest.run_check("physx_cuda link poses", "cuda:0")
    assert (found, "ee-control demo" in detail) == ("not run", True)


def remove_the_compilers(monkeypatch):
    def missing():
        raise BackendError("It was not found.")

    monkeypatch.setattr(nvrtc, "load_nvrtc", missing)
    monkeypatch.setattr(cpu, "find_compiler", missing)


def assert_only_torch_was_checked(name, device):
    status, detail = selftest.run_check(name, device)
    assert status == "not run"
    assert detail.startswith("fused was not checked. It was not found. Without it: torch")


@pytest.mark.parametrize("name", ["gradients", "physx_cpu link poses", "time beside stock"])
def test_a_check_without_the_kernel_is_not_run(monkeypatch, name):
    remove_the_compilers(monkeypatch)
    assert_only_torch_was_checked(name, "cpu")


@needs_gpu
@always_on_cuda
@pytest.mark.parametrize("name", ["stream order", "graph capture", "synchronisation"])
def test_a_check_without_nvrtc_is_not_run(monkeypatch, name):
    remove_the_compilers(monkeypatch)
    assert_only_torch_was_checked(name, "cuda:0")


def spoil_step(change):
    def plant(patch, right=Controller.step):
        def step(self, q, delta):
            targets = right(self, q, delta)
            return change(targets) if self.backend == "fused" else targets

        patch.setattr(Controller, "step", step)

    return plant


def refuse_the_backward_kernel(patch):
    patch.setattr(
        backward.torch, "isclose", lambda a, b, **_: torch.zeros_like(a, dtype=torch.bool)
    )


def shorten_actions(patch, right=EEPosController.set_action):
    patch.setattr(EEPosController, "set_action", lambda arm, action: right(arm, 0.95 * action))


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("fused accuracy", spoil_step(lambda x: x + 1e-3)),
        ("fused accuracy", spoil_step(lambda x: x * torch.nan)),
        ("gradients", spoil_step(lambda x: x + 0.05 * (x - x.detach()))),
        ("gradients", refuse_the_backward_kernel),
        ("physx_cpu link poses", shorten_actions),
    ],
)
def test_a_planted_fault_fails_its_check(monkeypatch, name, plant):
    plant(monkeypatch)
    assert selftest.run_check(name, "cpu")[0] == "failed"


def launch_on_the_default_stream(patch):
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0)


@needs_gpu
@always_on_cuda
@only_pretend
@pytest.mark.parametrize(
    ("name", "plant"),
    [
        ("stream order", launch_on_the_default_stream),
        ("graph capture", launch_on_the_default_stream),
        ("synchronisation", spoil_step(lambda x: x.cpu().cuda())),
        (
            "physx_cuda link poses",
            lambda x: x.setattr(buffers, "ordered", lambda kernel, *_: kernel),
        ),
    ],
)
def test_a_planted_fault_fails_its_check_on_cuda(with_physx_cuda, monkeypatch, name, plant):
    plant(monkeypatch)
    assert selftest.run_check(name, "cuda:0")[0] == "failed"
