from contextlib import contextmanager, nullcontext

import gymnasium as gym
import pytest
import torch
from sapien import physx

import ee_control.maniskill as plugin
from ee_control.maniskill import release, status
from tests.support import many_envs
from tests.support.gpu import needs_gpu

_HAS_PHYSX_CUDA = torch.cuda.is_available() and status.has_physx_gpu_library()
if _HAS_PHYSX_CUDA:
    physx.enable_gpu()  # PhysX allows this only before its first use.

_MANY = [
    "many on cpu",
    pytest.param("many on cuda", marks=needs_gpu),
    pytest.param(
        "physx_cuda",
        marks=pytest.mark.skipif(
            not _HAS_PHYSX_CUDA,
            reason="needs a CUDA GPU and PhysX's GPU library, which `ee-control demo` downloads",
        ),
    ),
]


class Maker:
    """Makes unwrapped environments on one of ManiSkill's paths."""

    def __init__(self, path, monkeypatch):
        self.path, self.many, self._made = path, path != "one", []
        plugin.allow_missing_vulkan()
        if path.startswith("many on"):
            many_envs.install(monkeypatch, path.split()[-1])

    def __call__(self, mode="pd_ee_delta_pose", task="PickCube-v1", stock=False, **arguments):
        arguments.setdefault("num_envs", 3 if self.many else 1)
        if release.is_before("3.0.0b12") and self.many and arguments["num_envs"] == 1:
            pytest.skip("before ManiSkill 3.0.0b12 a process can be on only one path")
        if release.is_before("3.0.0b7") and self.many and stock:
            pytest.skip("stock's many-environment path needs fast_kinematics on a GPU here")
        if release.is_before("3.0.0b10") and mode == "pd_ee_pose":
            pytest.skip("the Panda got this mode in ManiSkill 3.0.0b10")
        if release.is_before("3.0.0b10") and self.many and stock and "ee_delta" not in mode:
            pytest.skip("this release's many-environment path has only the delta modes")
        with _stock() if stock else nullcontext():
            env = gym.make(
                task,
                obs_mode="state",
                control_mode=mode,
                **release.state_only_arguments(),
                **arguments,
            ).unwrapped
        self._made.append(env)
        env.reset(seed=0)
        return env

    def close(self):
        for env in self._made:
            env.close()


@contextmanager
def _stock():
    plugin.unregister()
    try:
        yield
    finally:
        plugin.register()


def _maker(path, monkeypatch):
    maker = Maker(path, monkeypatch)
    yield maker
    maker.close()


@pytest.fixture(params=["one", *_MANY])
def make(request, monkeypatch):
    yield from _maker(request.param, monkeypatch)


@pytest.fixture(params=_MANY)
def make_many(request, monkeypatch):
    yield from _maker(request.param, monkeypatch)


@pytest.fixture
def make_one(monkeypatch):
    yield from _maker("one", monkeypatch)
