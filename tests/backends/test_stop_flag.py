"""The reference as it runs on a GPU, on CPU tensors: it never looks at a value itself."""

import math

import pytest
import torch

from ee_control import Controller
from ee_control.backends import eager, torch_arrays
from ee_control.backends.torch_arrays import arrays_on
from tests.support import robots
from tests.support.gpu import Operations
from tests.support.selection import slow

NEVER = 10**6


class LateFlag:
    """Host memory in which a copy shows only after ``lag`` more have been queued."""

    def __init__(self, lag):
        self.lag, self.copies = lag, []

    def copy_(self, value, non_blocking):
        assert non_blocking
        self.copies.append(value)

    def tolist(self):
        return self.copies[-1 - self.lag].tolist() if len(self.copies) > self.lag else True


@pytest.fixture
def news_after(monkeypatch):
    """Takes the lag in passes, and returns the flags of the calls from then on."""
    monkeypatch.setattr(arrays_on(torch.device("cpu"), torch.float32), "_on_cpu", False)
    monkeypatch.setattr(eager, "_MOST_NUMPY_ROWS", 0)
    monkeypatch.setattr(torch_arrays, "_runs_now", lambda device: True)

    def news_after(lag):
        flags = []

        def new_flag():
            flags.append(LateFlag(lag))
            return flags[-1]

        monkeypatch.setattr(torch_arrays, "_flag_that_a_gpu_can_write", new_flag)
        return flags

    news_after(NEVER)
    return news_after


@slow
@pytest.mark.parametrize("size", [0.0, 1.0, 10.0])
def test_the_answer_is_the_same_whenever_the_news_comes(panda, news_after, size):
    controller, answers, passes = Controller(panda, "torch", max_iterations=40), [], []
    q, delta = robots.anywhere(panda, 24), size * robots.full_size_deltas(24)
    delta[0] = math.nan
    # How long a row out of reach goes on depends on the processor's rounding. This group ends
    # within a few passes on any, so that there is always one to stop early.
    q[20:], delta[20:] = robots.near_rest(4), 0.5 * robots.full_size_deltas(4)
    for row in range(0, 24, 4):
        for lag in (0, 1, NEVER):
            flags = news_after(lag)
            answers.append(controller.step(q[row : row + 4], delta[row : row + 4]))
            passes.append(len(flags[0].copies))
        assert torch.equal(answers[-1], answers[-2]) and torch.equal(answers[-1], answers[-3])
        assert passes[-2:] == [min(passes[-3] + 1, 40), 43]
    assert passes[-3] < 10


def test_it_gives_the_kernels_answers(panda, news_after):
    q, delta = robots.near_rest(256), robots.full_size_deltas(256)
    news_after(1)
    expected = Controller(panda, "fused").step(q, delta)
    assert torch.allclose(Controller(panda, "torch").step(q, delta), expected, atol=2e-4)


def test_a_step_is_few_operations_and_none_waits(panda, news_after):
    controller, counts = Controller(panda, "torch"), {}
    q, delta = robots.near_rest(4096), robots.full_size_deltas(4096)
    for lag in (1, NEVER):
        flags = news_after(lag)
        with Operations() as operations:
            controller.step(q, delta)
        assert operations.waiting == []
        counts[len(flags[0].copies)] = operations.launches
    print(f"Operations by iterations: {counts}")
    assert len(counts) == 2 and all(
        count < 400 * iterations for iterations, count in counts.items()
    )


def test_a_call_with_gradients_takes_every_iteration(panda, news_after):
    controller = Controller(panda, "torch")
    flags = news_after(0)
    controller.step(robots.near_rest(2), robots.full_size_deltas(2).requires_grad_())
    assert flags == []
