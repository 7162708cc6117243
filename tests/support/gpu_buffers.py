"""``PhysxGpuSystem``'s buffer interface, over one CPU physics scene per environment.

As on a GPU, writes reach the physics only on ``gpu_apply_*`` and results reach the buffers only
on ``gpu_fetch_*``. Rows are shuffled, so that a row is never taken for an environment's index,
and joint rows are wider than any articulation.
"""

from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import sapien
import torch

JOINT_BUFFERS = ("qpos", "qvel", "qacc", "qf", "target_qpos", "target_qvel")
PADDING = 2

# SAPIEN's objects take no new attributes. Each entry keeps its object, and so its id, alive.
ROWS = {}


def row_of(thing):
    return ROWS[id(thing)][1]


def _buffer(tensor):
    return SimpleNamespace(torch=lambda: tensor)


def _shuffled(things):
    things = [things[i] for i in np.random.default_rng(0).permutation(len(things))]
    ROWS.update({id(thing): (thing, row) for row, thing in enumerate(things)})
    return things


class BufferedCpuSystems:
    def __init__(self, scenes, device):
        self._scenes, self._device = scenes, device
        self._systems = [scene.physx_system for scene in scenes]

    @property
    def timestep(self):
        return self._systems[0].timestep

    @timestep.setter
    def timestep(self, seconds):
        for system in self._systems:
            system.timestep = seconds

    def step(self):
        for system in self._systems:
            system.step()

    def gpu_init(self):
        links = [link for s in self._systems for link in s.articulation_link_components]
        dynamics = [body for s in self._systems for body in s.rigid_dynamic_components]
        self._bodies = _shuffled(links + dynamics)
        self._links, self._dynamics = links, dynamics
        self._roots = [link for link in links if link.is_root]
        self._articulations = _shuffled([root.articulation for root in self._roots])
        self._joints = [articulation.active_joints for articulation in self._articulations]
        width = max((len(joints) for joints in self._joints), default=0) + PADDING
        self.cuda_rigid_body_data = self._zeros(len(self._bodies), 13)
        for name in JOINT_BUFFERS:
            setattr(self, f"cuda_articulation_{name}", self._zeros(len(self._joints), width))
        self._fetch_bodies(self._bodies, slice(0, 13))
        self.gpu_fetch_articulation_qpos()

    def _zeros(self, *shape):
        return _buffer(torch.zeros(shape, device=self._device))

    # Bodies: a row is position, quaternion, linear velocity, angular velocity.

    def _fetch_bodies(self, bodies, columns):
        if bodies:
            poses = [body.entity_pose for body in bodies]
            data = np.array(
                [
                    np.concatenate([pose.p, pose.q, body.linear_velocity, body.angular_velocity])
                    for pose, body in zip(poses, bodies)
                ]
            )
            rows = [row_of(body) for body in bodies]
            fetched = torch.from_numpy(data[:, columns]).to(self._device)
            self.cuda_rigid_body_data.torch()[rows, columns] = fetched

    def _body_rows(self, bodies):
        data = self.cuda_rigid_body_data.torch().cpu().numpy()
        return [(body, data[row_of(body)]) for body in bodies]

    def gpu_fetch_rigid_dynamic_data(self):
        self._fetch_bodies(self._dynamics, slice(0, 13))

    def gpu_fetch_articulation_link_pose(self):
        self._fetch_bodies(self._links, slice(0, 7))

    def gpu_fetch_articulation_link_velocity(self):
        self._fetch_bodies(self._links, slice(7, 13))

    def gpu_apply_rigid_dynamic_data(self):
        for body, row in self._body_rows(self._dynamics):
            body.entity.pose = sapien.Pose(row[:3], row[3:7])
            if not body.kinematic:
                body.linear_velocity, body.angular_velocity = row[7:10], row[10:]

    def gpu_apply_articulation_root_pose(self):
        for root, row in self._body_rows(self._roots):
            root.articulation.root_pose = sapien.Pose(row[:3], row[3:7])

    def gpu_apply_articulation_root_velocity(self):
        for root, row in self._body_rows(self._roots):
            root.articulation.root_linear_velocity = row[7:10]
            root.articulation.root_angular_velocity = row[10:]

    def gpu_update_articulation_kinematics(self):
        """CPU PhysX has already moved the links when a joint position was set."""

    # Joints: a row is one articulation.

    def _fetch_joints(self, name):
        buffer = getattr(self, f"cuda_articulation_{name}").torch()
        data = np.zeros(tuple(buffer.shape), np.float32)
        for row, articulation, joints in zip(data, self._articulations, self._joints):
            if name.startswith("target"):
                row[: len(joints)] = [getattr(j, _DRIVE_FIELDS[name])[0] for j in joints]
            else:
                row[: len(joints)] = getattr(articulation, name)
        buffer.copy_(torch.from_numpy(data))

    def _apply_joints(self, name):
        data = getattr(self, f"cuda_articulation_{name}").torch().detach().cpu().numpy()
        for row, articulation, joints in zip(data, self._articulations, self._joints):
            if name.startswith("target"):
                for joint, value in zip(joints, row):
                    setattr(joint, _DRIVE_FIELDS[name], np.array([value]))
            else:
                setattr(articulation, name, row[: len(joints)])

    # Contacts

    def gpu_create_contact_pair_impulse_query(self, pairs):
        return SimpleNamespace(pairs=list(pairs), cuda_impulses=self._zeros(len(pairs), 3))

    def gpu_create_contact_body_impulse_query(self, bodies):
        return self.gpu_create_contact_pair_impulse_query([(body, None) for body in bodies])

    def gpu_query_contact_pair_impulses(self, query):
        impulses = np.zeros((len(query.pairs), 3), np.float32)
        for total, (body, other) in zip(impulses, query.pairs):
            for contact in body.entity.scene.physx_system.get_contacts():
                first, second = contact.bodies
                for sign, (mine, theirs) in ((1, (first, second)), (-1, (second, first))):
                    if mine is body and (other is None or theirs is other):
                        total += sign * sum(point.impulse for point in contact.points)
        query.cuda_impulses.torch().copy_(torch.from_numpy(impulses))

    gpu_query_contact_body_impulses = gpu_query_contact_pair_impulses


_DRIVE_FIELDS = {"target_qpos": "drive_target", "target_qvel": "drive_velocity_target"}
_APPLY_NAMES = {"target_qpos": "target_position", "target_qvel": "target_velocity"}
for _name in JOINT_BUFFERS:
    for _method, _function in (
        (f"gpu_fetch_articulation_{_name}", "_fetch_joints"),
        (f"gpu_apply_articulation_{_APPLY_NAMES.get(_name, _name)}", "_apply_joints"),
    ):
        setattr(
            BufferedCpuSystems,
            _method,
            partialmethod(getattr(BufferedCpuSystems, _function), _name),
        )
