"""The interface of PhysX's GPU system, over one CPU physics scene for each environment.

As on a GPU, the state is in buffers with a row for each body or articulation. A write reaches the
physics on ``gpu_apply_*``, a result reaches the buffer on ``gpu_fetch_*``, and both block the host.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partialmethod
from types import SimpleNamespace
from typing import Any

import numpy as np
import sapien
import torch
from sapien import physx

from ee_control.errors import InputError
from ee_control.maniskill.simulator import buffers

# Each PhysX scene takes one of a process's 1,024 thread-local keys, and does not check that it got
# one. The rest are left to Python and other libraries, which abort without.
MOST_SCENES = 900
_JOINT_BUFFERS = ("qpos", "qvel", "qacc", "qf", "target_qpos", "target_qvel")
_DRIVE_FIELDS = {"target_qpos": "drive_target", "target_qvel": "drive_velocity_target"}
_POSE, _TWIST, _POSE_AND_TWIST = slice(0, 7), slice(7, 13), slice(0, 13)

rows: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""Each body's and articulation's row in its buffers. SAPIEN's objects take no new attributes."""
_alive: weakref.WeakSet[CpuPhysics] = weakref.WeakSet()


def check_room_for(scenes: int) -> None:
    def in_use() -> int:
        return sum(len(physics._systems) for physics in _alive)

    if in_use() + scenes > MOST_SCENES:
        gc.collect()  # A closed environment's scenes are in reference cycles.
    if in_use() + scenes > MOST_SCENES:
        others = f", and {in_use()} are in use" if in_use() else ""
        raise InputError(
            f"CPU batches take at most {MOST_SCENES} environments in one process, but "
            f"{scenes} were asked for{others}. Lower num_envs. An environment that reconfigures "
            "counts twice while it does."
        )


class _Buffer:
    """As SAPIEN's ``CudaArray``."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self.ptr = tensor, tensor.data_ptr()

    def torch(self) -> torch.Tensor:
        return self._tensor.detach()


class CpuPhysics:
    """Takes the place of a ``ManiSkillScene``'s ``px``. Its buffers are on ``device``."""

    def __init__(self, scenes: Sequence[Any], offsets: Sequence[Any], device: torch.device) -> None:
        self._systems, self._device = [scene.physx_system for scene in scenes], device
        self._offsets = dict(zip(self._systems, np.array(offsets, np.float32)))
        self._bodies: list[Any] = []
        self._articulations: list[Any] = []
        self._forces: list[tuple[Any, Any]] = []
        self._stream_handle = 0
        _alive.add(self)

    @classmethod
    def install(cls, scene: Any, offsets: Sequence[Any]) -> CpuPhysics:
        """Put a ``ManiSkillScene`` of CPU scenes on ManiSkill's many-environment path."""
        timestep, physics = scene.px.timestep, cls(scene.sub_scenes, offsets, scene.device)
        scene.px, physics.timestep = physics, timestep
        if hasattr(scene, "gpu_sim_enabled"):
            scene.gpu_sim_enabled = True
        return physics

    @staticmethod
    def simulates(scene: Any) -> bool:
        return isinstance(scene.px, CpuPhysics)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For ``isinstance``, by which ManiSkill and users' tasks choose their path."""
        return physx.PhysxGpuSystem

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The physics system of a CPU batch has no {name!r}. It has the part of "
            "PhysxGpuSystem that ManiSkill uses, and its buffers once gpu_init has run."
        )

    @property
    def config(self) -> Any:
        return self._systems[0].config

    @property
    def timestep(self) -> float:
        return float(self._systems[0].timestep)

    @timestep.setter
    def timestep(self, seconds: float) -> None:
        for system in self._systems:
            system.timestep = seconds

    def get_scene_offset(self, scene: Any) -> Any:
        return self._offsets[scene.physx_system].copy()

    def step(self) -> None:
        for body, force in self._forces:
            body.add_force_torque(force, np.zeros(3, np.float32))
        self._forces = []
        for system in self._systems:
            system.step()

    def gpu_init(self) -> None:
        self._links = [x for system in self._systems for x in system.articulation_link_components]
        self._dynamics = [x for system in self._systems for x in system.rigid_dynamic_components]
        self._roots = [link for link in self._links if link.is_root]
        self._give_rows(self._bodies, self._dynamics + self._links)
        self._give_rows(self._articulations, [root.articulation for root in self._roots])
        self._joints = [articulation.active_joints for articulation in self._articulations]
        for name in _JOINT_BUFFERS:
            buffer = self._zeros(len(self._joints), self._joint_width())
            setattr(self, f"cuda_articulation_{name}", buffer)
        self.cuda_rigid_body_data = self._zeros(len(self._bodies), 13)
        self.cuda_rigid_body_force = self._zeros(len(self._bodies), 4)
        most_links = max((len(x.links) for x in self._articulations), default=0)
        self.cuda_articulation_link_incoming_joint_forces = self._zeros(
            len(self._articulations), most_links, 6
        )
        self._fetch_bodies(self._bodies, _POSE_AND_TWIST)
        self._fetch_joints("qpos")

    def _give_rows(self, known: list[Any], things: list[Any]) -> None:
        """ManiSkill remembers rows, so those from an earlier ``gpu_init`` stay."""
        for thing in (thing for thing in things if thing not in rows):
            rows[thing] = len(known)
            known.append(thing)

    def _joint_width(self) -> int:
        return max(map(len, self._joints), default=0)

    def _zeros(self, *shape: int) -> _Buffer:
        return _Buffer(torch.zeros(shape, dtype=torch.float32, device=self._device))

    # Copies are ordered only against SAPIEN's own stream.

    def gpu_set_cuda_stream(self, stream: int) -> None:
        self._stream_handle = stream
        buffers.note_handle(self, stream)

    def _on_own_stream(self) -> AbstractContextManager[Any]:
        if self._device.type != "cuda":
            return nullcontext()
        return torch.cuda.stream(buffers.with_handle(self._stream_handle, self._device))

    def _read(self, buffer: _Buffer) -> Any:
        with self._on_own_stream():
            return buffer.torch().cpu().numpy().copy()

    def _write(self, buffer: _Buffer, values: Any) -> None:
        with self._on_own_stream():
            buffer.torch().copy_(torch.from_numpy(values))

    # Bodies: a row is position, quaternion, linear velocity, angular velocity.

    def _poses(self, bodies: list[Any]) -> Any:
        return [np.concatenate([pose.p, pose.q]) for pose in (x.entity_pose for x in bodies)]

    def _fetch_bodies(self, bodies: list[Any], columns: slice) -> None:
        if not bodies:
            return
        data, own = self._read(self.cuda_rigid_body_data), [rows[body] for body in bodies]
        if columns != _TWIST:
            data[own, _POSE] = self._poses(bodies)
        if columns != _POSE:
            data[own, 7:10] = [body.linear_velocity for body in bodies]
            data[own, 10:] = [body.angular_velocity for body in bodies]
        self._write(self.cuda_rigid_body_data, data)

    def _with_rows(self, bodies: list[Any], buffer: _Buffer) -> list[tuple[Any, Any]]:
        data = self._read(buffer)
        return [(body, data[rows[body]]) for body in bodies]

    def gpu_fetch_rigid_dynamic_data(self) -> None:
        self._fetch_bodies(self._dynamics, _POSE_AND_TWIST)

    def gpu_fetch_articulation_link_pose(self) -> None:
        self._fetch_bodies(self._links, _POSE)

    def gpu_fetch_articulation_link_velocity(self) -> None:
        self._fetch_bodies(self._links, _TWIST)

    def gpu_apply_rigid_dynamic_data(self) -> None:
        for body, row in self._with_rows(self._dynamics, self.cuda_rigid_body_data):
            body.entity.pose = sapien.Pose(row[:3], row[3:7])
            if not body.kinematic:
                body.linear_velocity, body.angular_velocity = row[7:10], row[10:]

    def gpu_apply_rigid_dynamic_force(self) -> None:
        """The whole buffer acts in the next step, once however often this is called."""
        forces = self._with_rows(self._dynamics, self.cuda_rigid_body_force)
        self._forces = [(body, row[:3]) for body, row in forces if row.any() and not body.kinematic]

    def gpu_apply_articulation_root_pose(self) -> None:
        for root, row in self._with_rows(self._roots, self.cuda_rigid_body_data):
            root.articulation.root_pose = sapien.Pose(row[:3], row[3:7])

    def gpu_apply_articulation_root_velocity(self) -> None:
        for root, row in self._with_rows(self._roots, self.cuda_rigid_body_data):
            root.articulation.root_linear_velocity = row[7:10]
            root.articulation.root_angular_velocity = row[10:]

    def gpu_update_articulation_kinematics(self) -> None:
        """On a CPU the links have moved already, as their joints or their root were set."""

    # Joints: a row is one articulation.

    def _fetch_joints(self, name: str) -> None:
        data = np.zeros((len(self._joints), self._joint_width()), np.float32)
        for row, articulation, joints in zip(data, self._articulations, self._joints):
            if name in _DRIVE_FIELDS:
                row[: len(joints)] = [getattr(joint, _DRIVE_FIELDS[name])[0] for joint in joints]
            else:
                row[: len(joints)] = getattr(articulation, name)
        self._write(getattr(self, f"cuda_articulation_{name}"), data)

    def _apply_joints(self, name: str) -> None:
        data = self._read(getattr(self, f"cuda_articulation_{name}"))
        for row, articulation, joints in zip(data, self._articulations, self._joints):
            if name in _DRIVE_FIELDS:
                for joint, value in zip(joints, row[:, None]):
                    setattr(joint, _DRIVE_FIELDS[name], value)
            else:
                setattr(articulation, name, row[: len(joints)])

    gpu_fetch_articulation_qpos = partialmethod(_fetch_joints, "qpos")
    gpu_fetch_articulation_qvel = partialmethod(_fetch_joints, "qvel")
    gpu_fetch_articulation_qacc = partialmethod(_fetch_joints, "qacc")
    gpu_fetch_articulation_target_qpos = partialmethod(_fetch_joints, "target_qpos")
    gpu_fetch_articulation_target_qvel = partialmethod(_fetch_joints, "target_qvel")
    gpu_apply_articulation_qpos = partialmethod(_apply_joints, "qpos")
    gpu_apply_articulation_qvel = partialmethod(_apply_joints, "qvel")
    gpu_apply_articulation_qf = partialmethod(_apply_joints, "qf")
    gpu_apply_articulation_target_position = partialmethod(_apply_joints, "target_qpos")
    gpu_apply_articulation_target_velocity = partialmethod(_apply_joints, "target_qvel")

    def gpu_fetch_articulation_link_incoming_joint_forces(self) -> None:
        buffer = self.cuda_articulation_link_incoming_joint_forces
        data = np.zeros(tuple(buffer.torch().shape), np.float32)
        for row, articulation in zip(data, self._articulations):
            wrenches = articulation.get_link_incoming_joint_forces()
            row[: len(wrenches)] = wrenches
        self._write(buffer, data)

    # Contacts: a row is the impulse on one body, from one other or from all.

    def gpu_create_contact_pair_impulse_query(self, pairs: Sequence[tuple[Any, Any]]) -> Any:
        return SimpleNamespace(pairs=list(pairs), cuda_impulses=self._zeros(len(pairs), 3))

    def gpu_create_contact_body_impulse_query(self, bodies: Sequence[Any]) -> Any:
        return self.gpu_create_contact_pair_impulse_query([(body, None) for body in bodies])

    def gpu_query_contact_pair_impulses(self, query: Any) -> None:
        impulses = np.zeros((len(query.pairs), 3), np.float32)
        for total, (body, other) in zip(impulses, query.pairs):
            for contact in body.entity.scene.physx_system.get_contacts():
                first, second = contact.bodies
                for sign, mine, theirs in ((1, first, second), (-1, second, first)):
                    if mine is body and (other is None or theirs is other):
                        total += sign * sum(point.impulse for point in contact.points)
        self._write(query.cuda_impulses, impulses)

    gpu_query_contact_body_impulses = gpu_query_contact_pair_impulses
