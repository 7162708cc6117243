"""Rows that a CPU backend sets aside and resumes get the results that they get alone."""

import platform
import shutil
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch

from ee_control import Controller, Kinematics
from ee_control.backends import eager, fused
from ee_control.backends.base import JointBuffers
from ee_control.program.fields import Field
from tests.support import robots
from tests.support.selection import sampled

pytestmark = sampled


class Count(NamedTuple):
    active: object
    passes: object


@dataclass(frozen=True)
class Counter:
    """Counts to a row's first number. It also counts the passes that its tile goes on for."""

    inputs = (Field("q", (2,), "joints"), Field("at_most", (), "uniform", "count"))
    outputs = (Field("sum", (2,)), Field("ran_out", kind="flag"))

    def build(self, xp, model_class):
        def body(at, end):
            passes = at.passes + xp.where(at.active, xp.constant((1.0, 1.0)), xp.constant((0, 1)))
            return Count(at.active & xp.less(passes[0], end), passes)

        def row(values):
            end, other = values["q"]
            first = Count(xp.flags(True), xp.constant((0.0, 0.0)))
            last = xp.iterate(body, first, end, values["at_most"])
            return {"sum": last.passes + other * xp.constant((100, 0)), "ran_out": last.active}

        return row


@pytest.fixture(params=["cc", "cc -mno-avx512f", "cc -mno-avx", "clang"])
def compiler(request, monkeypatch):
    if "-mno" in request.param and platform.machine() != "x86_64":
        pytest.skip("narrower vectors are an x86 flag")
    if shutil.which(request.param.split()[0]) is None:
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.setenv("CC", request.param)


def ends_and_labels(rows, slow_share, dtype):
    ends = torch.where(torch.rand(rows) < slow_share, torch.randint(1, 40, (rows,)), 2)
    return torch.stack([ends, torch.arange(rows)], dim=1).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_row_is_finished_and_stored_in_its_own_place(compiler, dtype):
    compiled = fused.compile_program(Counter(), torch.device("cpu"), dtype)
    for at_most in (5, 7, 12, 30):
        for rows, slow_share in ((33, 0.3), (100, 1), (1001, 0.02), (1001, 0.7), (5000, 0.3)):
            q = ends_and_labels(rows, slow_share, dtype)
            outputs = compiled({"at_most": at_most})(q)
            assert torch.equal(outputs["sum"][:, 0], q[:, 0].clamp(max=at_most) + 100 * q[:, 1])
            assert torch.equal(outputs["ran_out"], q[:, 0] > at_most)


def test_numpy_and_torch_drop_finished_rows_and_keep_their_results():
    kernel = eager.compile_program(Counter(), torch.device("cpu"), torch.float32)({"at_most": 30})
    for rows in (200, eager._MOST_NUMPY_ROWS + 1):
        q = ends_and_labels(rows, 0.3, torch.float32)
        outputs = kernel(q)
        assert torch.equal(outputs["sum"][:, 0], q[:, 0].clamp(max=30) + 100 * q[:, 1])
        assert torch.equal(outputs["ran_out"], q[:, 0] > 30)
        assert outputs["sum"][:, 1].median() == 2


def test_numpy_and_torch_give_the_same_targets(panda):
    rows = eager._MOST_NUMPY_ROWS + 1
    q, delta = robots.near_rest(rows), robots.full_size_deltas(rows)
    step = Controller(panda, "torch").step
    assert (step(q, delta)[1:] - step(q[1:], delta[1:])).abs().max() < 1e-4


def test_a_slow_row_does_not_hold_the_others_of_its_vector():
    q = ends_and_labels(4000, 0, torch.float32)
    q[::4, 0] = 30
    kernel = fused.compile_program(Counter(), q.device, q.dtype)({"at_most": 30})
    assert kernel(q)["sum"][1::4, 1].max() == 4


def test_resumed_rows_reach_a_simulators_buffers():
    q, rows = ends_and_labels(500, 0.3, torch.float32), torch.randperm(500)
    positions, targets = torch.zeros(2, 500, 3)
    positions[rows, :2] = q.flip(1)
    buffers = JointBuffers(rows, positions, targets, (1, 0))
    fused.compile_program(Counter(), q.device, q.dtype)({"at_most": 99}, buffers)()
    assert torch.equal(targets[rows, 1], q[:, 0] + 100 * q[:, 1])


@pytest.mark.parametrize("settings", [{}, {"rest_posture": robots.PANDA_REST}], ids=["", "posture"])
def test_a_step_gives_the_same_bits_in_any_batch(panda, settings):
    controller, q = Controller(panda, "fused", **settings), robots.anywhere(panda, 1000)
    pose = Kinematics(panda).pose(q) + 0.05 * torch.randn(1000, 7)
    together = controller.solve(q, pose)
    alone = [controller.solve(*pair) for pair in zip(q, pose)]
    assert 0.2 < together.converged.float().mean() < 0.8
    for name, values in vars(together).items():
        assert torch.equal(values, torch.stack([getattr(x, name) for x in alone])), name
