"""The chain and its goals as homogeneous matrices, for the peers that need them so."""

from __future__ import annotations

import numpy as np
import pinocchio as pin

from benchmarks.contenders import Skipped
from benchmarks.reference import split_pose


def read(robot):
    """Each joint's ``(4, 4)`` pose in the one before and ``(3,)`` axis; the tip's in the last."""
    model = pin.buildModelFromUrdf(str(robot.urdf))
    data, zero = model.createData(), pin.neutral(model)
    joints = []
    for index in range(1, model.njoints):
        motion = pin.computeJointJacobian(model, data, zero, index).reshape(6, -1)[:, index - 1]
        if not motion[3:].any():
            raise Skipped("Its adapter takes only revolute joints.")
        joints.append((model.jointPlacements[index].homogeneous, motion[3:].copy()))
    return joints, model.frames[model.getFrameId(robot.chain.tip, pin.BODY)].placement.homogeneous


def matrices(pose):
    """``(rows, 7)`` poses as ``(rows, 4, 4)``."""
    position, rotation = split_pose(pose)
    found = np.tile(np.eye(4), (len(position), 1, 1))
    found[:, :3, :3], found[:, :3, 3] = rotation.as_matrix(), position
    return found
