import math
import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from ee_control import Controller, Kinematics
from ee_control.backends import fused
from ee_control.backends.fused import cpu
from ee_control.program.fields import Field
from tests.support import robots
from tests.support.selection import slow


@dataclass(frozen=True)
class Trigonometry:
    inputs, outputs = (Field("x", (2,)),), (Field("y", (3,)),)

    def build(self, xp, model_class):
        def row(values):
            a, b = values["x"]
            return {"y": xp.stack([xp.sin(a), xp.cos(a), xp.atan2(a, b)])}

        return row


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_polynomials_match_the_c_library(device, dtype):
    special = torch.tensor([0, 1e-30, 1, -1, math.pi / 2, math.pi, -math.pi, math.nan])
    x = torch.randn(20_000, 2, dtype=dtype) * 10 ** (5 * torch.rand(20_000, 1) - 2)
    x = torch.cat([x, torch.cartesian_prod(special, special).to(dtype)]).to(device)
    ours = fused.compile_program(Trigonometry(), x.device, dtype)({})(x)["y"]
    a, b = x.cpu().double().numpy().T
    expected = np.stack([np.sin(a), np.cos(a), np.arctan2(a, b)], axis=1)
    np.testing.assert_allclose(ours.cpu(), expected, rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_one_call_per_step_on_torchs_thread_count(panda, monkeypatch, three_threads):
    calls, load = [], cpu._load

    def spy(binary):
        return lambda call, threads: (calls.append(threads), load(binary)(call, threads))

    monkeypatch.setattr(cpu, "_load", spy)
    controller = Controller(panda, "fused")
    q, delta = robots.anywhere(panda, 10_001), robots.full_size_deltas(10_001)
    calls.clear()
    threaded = controller.step(q, delta)
    in_parts = [controller.step(*part) for part in zip(q.split(2000), delta.split(2000))]
    assert calls == [3] + [1] * 6
    assert torch.equal(threaded, torch.cat(in_parts))


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_a_large_result_asks_for_huge_pages(panda):
    kinematics, q = Kinematics(panda, "fused"), robots.near_rest(1024)
    jacobians = kinematics.jacobian(q.repeat(256, 1))
    assert torch.equal(jacobians, kinematics.jacobian(q).repeat(256, 1, 1))
    maps = Path("/proc/self/smaps").read_text(errors="replace")
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
    middle = jacobians[len(jacobians) // 2].data_ptr()
    (flags,) = (flags for start, end, flags in areas if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()


@slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are for x86-64")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_narrower_vectors_and_both_compilers(panda, monkeypatch, compiler, flag):
    if shutil.which(compiler) is None:
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setitem(cpu._TUNING, "x86_64", ("-march=native", flag))
    q, delta = robots.near_rest(101), robots.full_size_deltas(101)
    targets, expected = (Controller(panda, name).step(q, delta) for name in ("fused", "torch"))
    assert torch.allclose(targets, expected, rtol=0, atol=2e-4)
