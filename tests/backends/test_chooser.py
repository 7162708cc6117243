"""Each fallback is tested by breaking the backend above it."""

import sys

import pytest
import torch

from ee_control import Controller, EEControlError, FallbackWarning, Kinematics
from ee_control.backends import eager
from ee_control.backends.fused import printer, source
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import sampled, slow

pytestmark = sampled


def no_compiler(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    return "No C compiler was found.*Install GCC"


def failing_compiler(monkeypatch, tmp_path):
    script = tmp_path / "cc"
    script.write_text('#!/bin/sh\n[ "$1" = --version ] && exit\necho "disk on fire" >&2; exit 1\n')
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    return "failed with status 1.*disk on fire"


def wrong_answers(monkeypatch, tmp_path):
    monkeypatch.setattr(source, "row_function", source.row_function.__wrapped__)
    monkeypatch.setitem(printer._SPELLINGS, "cos", "ee_sin({})")
    return "differ from the reference"


@pytest.fixture(params=[no_compiler, failing_compiler, wrong_answers])
def reason(request, monkeypatch, tmp_path):
    return request.param(monkeypatch, tmp_path)


@always_on_cuda
def test_auto_prefers_fused(panda, device):
    assert Controller(panda, device=device).backend == "fused"
    assert Kinematics(panda, device=device).backend == "fused"


def test_auto_warns_once_and_steps_on_torch(panda, reason):
    with pytest.warns(FallbackWarning, match=reason) as caught:
        controllers = [Controller(panda), Controller(panda), Kinematics(panda)]
    assert [w.filename for w in caught] == [__file__]
    assert {controller.backend for controller in controllers} == {"torch"}
    q, delta = robots.near_rest(4), robots.full_size_deltas(4)
    assert torch.equal(controllers[0].step(q, delta), Controller(panda, "torch").step(q, delta))


def test_with_torch_broken_too_auto_steps_on_pytorch_kinematics(panda, monkeypatch, tmp_path):
    no_compiler(monkeypatch, tmp_path)
    monkeypatch.setattr(eager, "reasons_not_to_run", lambda device, dtype: ["Broken."])
    with pytest.warns(FallbackWarning, match=r"(?s)'fused'.*'fast_kinematics'.*'torch'.*Broken"):
        assert Controller(panda).backend == "pytorch_kinematics"
    monkeypatch.setitem(sys.modules, "pytorch_kinematics", None)
    with pytest.raises(EEControlError, match=r"(?s)No C compiler.*Broken.*pip install pytorch_kin"):
        Controller(panda)


def test_a_named_backend_raises_instead(panda, reason, monkeypatch):
    with pytest.raises(EEControlError, match=reason):
        Controller(panda, "fused")
    monkeypatch.setenv("EE_CONTROL_BACKEND", "fused")
    with pytest.raises(EEControlError, match=reason):
        Controller(panda)


def test_the_environment_overrides_auto_only(panda, monkeypatch):
    monkeypatch.setenv("EE_CONTROL_BACKEND", "torch")
    assert Controller(panda).backend == "torch"
    assert Controller(panda, "fused").backend == "fused"
    monkeypatch.setenv("EE_CONTROL_BACKEND", "cuda")
    with pytest.raises(EEControlError, match=r"EE_CONTROL_BACKEND 'cuda'.*'fused'"):
        Controller(panda)


def test_half_precision_is_computed_in_float32_on_torch(panda):
    with pytest.warns(FallbackWarning, match="not torch.float16"):
        controller = Controller(panda, dtype=torch.float16)
    q, delta = robots.near_rest(4).half(), robots.full_size_deltas(4).half()
    expected = Controller(panda, "torch").step(q.float(), delta.float()).half()
    assert torch.equal(controller.step(q, delta), expected)


@slow
@pytest.mark.parametrize("preset", ["accurate", "maniskill_gpu"])
def test_off_the_cpu_the_torch_backend_never_reads_a_value(panda, preset):
    # Meta tensors hold no data, so anything that would synchronise on a GPU raises here.
    with pytest.warns(FallbackWarning, match="not 'meta'"):
        controller = Controller(panda, device="meta", preset=preset)
    q = torch.empty(300, 7, device="meta")
    assert controller.step(q, q[:, :6]).shape == (300, 7)
    assert controller.solve(q, q).invalid.shape == (300,)
