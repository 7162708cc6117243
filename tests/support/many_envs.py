"""CPU batches for one test: strict, on a given device, and on every release of ManiSkill."""

import sapien
import torch
from mani_skill.envs import sapien_env
from mani_skill.utils.structs import base
from sapien import physx

from ee_control.maniskill import cpu_batches, release
from ee_control.maniskill.cpu_batches import SIM_DEVICE, ModuleView
from tests.support import gpu_buffers


class _StrictBatches(cpu_batches.CpuBatches):
    """They stand in even where GPU physics would start."""

    physics = gpu_buffers.StrictPhysics

    def __init__(self, device):
        self._reason, self._device = "a test asked for them", device

    def tensor_device(self):
        return self._device

    def _setup_scene(self, stock, env):
        if release.is_before("3.0.0b7"):
            env._sim_device = SIM_DEVICE if physx.is_gpu_enabled() else None
        super()._setup_scene(stock, env)
        if hasattr(env, "physx_system"):
            env.physx_system = env.scene.px


def undo_afterwards(monkeypatch):
    """For a test that calls ``allow_cpu_batches``, which otherwise holds for the process."""
    monkeypatch.setattr(cpu_batches, "_is_allowed", False)
    for owner, name, _ in cpu_batches.CpuBatches().replacements():
        monkeypatch.setattr(owner, name, getattr(owner, name))


def install(monkeypatch, device):
    device = torch.device(device)
    for replacement in _StrictBatches(device).replacements():
        monkeypatch.setattr(*replacement)
    gpu_buffers.refuse_cpu_access(monkeypatch)
    if release.is_before(cpu_batches.SINCE):
        _redirect_cuda(monkeypatch, device)
    else:
        monkeypatch.setattr(cpu_batches, "_is_allowed", True)


def _redirect_cuda(monkeypatch, device):
    """Early releases name "cuda" outright, and before b12 ask the process which path it is on."""
    enabled = []

    def sapien_device(name):
        return SIM_DEVICE if name == "cuda" else sapien.Device(name)

    def torch_device(name):
        if name == "cuda" and release.is_before("3.0.0b12"):
            enabled.append(True)
        return device if name == "cuda" else torch.device(name)

    def tensor(data, **options):
        if options.get("device") == "cuda":
            options["device"] = device
        return torch.tensor(data, **options)

    monkeypatch.setattr(sapien_env, "sapien", ModuleView(sapien, Device=sapien_device))
    for module in (sapien_env, base):
        monkeypatch.setattr(module, "torch", ModuleView(torch, device=torch_device, tensor=tensor))
    monkeypatch.setattr(physx, "is_gpu_enabled", lambda: bool(enabled))
    if device.type == "cpu":
        monkeypatch.setattr(torch.Tensor, "cuda", lambda self: self, raising=False)
