import gc
import os

import pytest
import torch

from ee_control.backends import chooser
from ee_control.backends.fused import cpu, cuda
from tests.support import robots
from tests.support.gpu import needs_gpu

pytest_plugins = ["tests.support.selection", "tests.support.pretend_cuda.plugin"]


@pytest.fixture(scope="session", autouse=True)
def _own_kernel_cache(pytestconfig):
    """One for all workers and all runs. It is keyed by the source, so nothing in it goes stale."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EE_CONTROL_CACHE_DIR", str(pytestconfig.rootpath / "build" / "test-kernels"))
        patch.delenv("EE_CONTROL_BACKEND", raising=False)
        patch.delenv("EE_CONTROL_SETTINGS", raising=False)
        yield


@pytest.fixture(autouse=True)
def _fresh_process_state(monkeypatch):
    monkeypatch.setattr(chooser, "_warned", set())
    torch.manual_seed(0)
    yield
    os.environ.pop("EE_CONTROL_SETTINGS", None)


@pytest.fixture(params=["fused", "torch"])
def backend(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def panda():
    return robots.panda()


@pytest.fixture
def launches(monkeypatch):
    """The launches of fused kernels that are built from now on."""
    made = []
    for module in (cpu, cuda):

        def launcher(*arguments, real=module.launcher):
            launch = real(*arguments)
            return lambda *call: (made.append(call), launch(*call))

        monkeypatch.setattr(module, "launcher", launcher)
    return made


def pytest_configure():
    if "PYTEST_XDIST_WORKER" in os.environ:  # Each core has a worker already.
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup():
    # ManiSkill collects garbage whenever it builds or closes a scene. Setting aside everything that
    # has been imported or cached so far makes that quick.
    gc.collect()
    gc.freeze()
