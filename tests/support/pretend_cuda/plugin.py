"""Give the CUDA tests the pretend device where there is no GPU."""

from contextlib import nullcontext

import pytest

from tests.support import pretend_cuda
from tests.support.gpu import HAS_GPU

_PRETENDS = pytest.StashKey[bool]()


def pytest_addoption(parser):
    parser.addoption(
        "--pretend-cuda",
        choices=("chosen", "all"),
        default="chosen",
        help="without a GPU, which CUDA tests run on the pretend device (default: %(default)s)",
    )


def pytest_configure(config):
    for marker in (
        "needs_gpu: runs on CUDA tensors",
        "always_on_cuda: without a GPU, its CUDA cases run on the pretend device",
        "needs_real_gpu(why): the pretend device cannot run its CUDA cases",
    ):
        config.addinivalue_line("markers", marker)


def _reason_to_skip(item):
    if real := item.get_closest_marker("needs_real_gpu"):
        return f"needs a real CUDA GPU, for {real.args[0]}"
    if not pretend_cuda.IS_POSSIBLE:
        return "needs a CUDA GPU, or torch 2.6 for the pretend device"
    is_chosen = item.get_closest_marker("always_on_cuda")
    if not is_chosen and item.config.getoption("pretend_cuda") != "all":
        return "needs a CUDA GPU, or --pretend-cuda=all"
    return None


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and item.get_closest_marker("needs_gpu"):
            reason = _reason_to_skip(item)
            item.stash[_PRETENDS] = reason is None
            if reason is not None:
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item):
    """Around the fixtures too."""
    with pretend_cuda.installed() if item.stash.get(_PRETENDS, False) else nullcontext():
        yield
