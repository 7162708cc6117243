"""The physics of a CPU batch, made as strict as SAPIEN's source says that the GPU's is.

``test_harness.py`` has a test for each point. Rows are shuffled, so that a row is never taken for
an environment's index, and joint rows are wider than any articulation.
"""

from contextlib import contextmanager

import numpy as np
from sapien import physx

from ee_control.maniskill.simulator import cpu_physics
from ee_control.maniskill.simulator.cpu_physics import CpuPhysics

PADDING = 2
_FREED = 12345.0
_own_accesses = []


def _shuffled(things):
    return [things[i] for i in np.random.default_rng(0).permutation(len(things))]


@contextmanager
def _own_access():
    _own_accesses.append(True)
    try:
        yield
    finally:
        _own_accesses.pop()


class StrictPhysics(CpuPhysics):
    """``waits`` has the name of each call that has blocked the host."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._freed, self._component_count, self._stale_link_poses = [], None, None
        self.waits = []

    def step(self):
        if self._count_components() != self._component_count:
            raise RuntimeError("failed to step: gpu simulation is not initialized.")
        self._stale_link_poses = None
        super().step()

    def _count_components(self):
        kinds = ("rigid_dynamic", "rigid_static", "articulation_link")
        return sum(len(getattr(s, f"{kind}_components")) for s in self._systems for kind in kinds)

    def gpu_init(self):
        self._component_count = self._count_components()
        # Freed memory is kept, so that a write to it is an error instead of a crash.
        buffers = (x for name, x in vars(self).items() if name.startswith("cuda_"))
        self._freed += [buffer.torch().fill_(_FREED) for buffer in buffers]
        super().gpu_init()

    def _give_rows(self, known, things):
        super()._give_rows(known, _shuffled(things))

    def _joint_width(self):
        return super()._joint_width() + PADDING

    def _read(self, buffer):
        with self._on_own_stream():
            if any((freed != _FREED).any() for freed in self._freed):
                raise RuntimeError("Something wrote to a buffer that gpu_init has freed.")
        return super()._read(buffer)

    def _poses(self, bodies):
        stale = self._stale_link_poses or {}
        poses = np.array([stale.get(x, now) for x, now in zip(bodies, super()._poses(bodies))])
        # PhysX has all scenes in one world, so a position is rounded at its scene's offset.
        offsets = np.array([self._offsets[body.entity.scene.physx_system] for body in bodies])
        poses[:, :3] = (poses[:, :3] + offsets) - offsets
        return poses

    def _keep_link_poses(self):
        """CPU PhysX moves the links as soon as a joint or a root is set. The GPU's does not."""
        if self._stale_link_poses is None:
            links = [link for link in self._links if not link.is_root]
            self._stale_link_poses = dict(zip(links, super()._poses(links)))

    def gpu_apply_articulation_root_pose(self):
        self._keep_link_poses()
        super().gpu_apply_articulation_root_pose()

    def gpu_apply_articulation_qpos(self):
        self._keep_link_poses()
        super().gpu_apply_articulation_qpos()

    def gpu_update_articulation_kinematics(self):
        self._stale_link_poses = None


def _blocking(name, method):
    def noted(self, *arguments):
        self.waits.append(name)
        with _own_access():
            return method(self, *arguments)

    return noted


for _name in dir(StrictPhysics):
    if _name.startswith(("gpu_fetch", "gpu_apply", "gpu_query")):
        setattr(StrictPhysics, _name, _blocking(_name, getattr(StrictPhysics, _name)))


def refuse_cpu_access(monkeypatch):
    def guarded(function, name):
        def checked(articulation, *arguments):
            if articulation in cpu_physics.rows and not _own_accesses:
                raise RuntimeError(f"{name} is not supported in GPU simulation.")
            return function(articulation, *arguments)

        return checked

    owner = physx.PhysxArticulation
    for name in ("qvel", "qacc", "qf"):
        real = getattr(owner, name)
        getter, setter = guarded(real.fget, name), guarded(real.fset, name)
        monkeypatch.setattr(owner, name, property(getter, setter))
        monkeypatch.setattr(owner, f"get_{name}", getter)
        monkeypatch.setattr(owner, f"set_{name}", setter)
