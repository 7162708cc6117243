"""The robots that are measured."""

from __future__ import annotations

import copy
import math
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch

from benchmarks import reference_solver, workloads
from benchmarks.reference import Reference, as_array
from benchmarks.urdfs import PANDA_REST, PANDA_URDF, example_urdf, maniskill_urdf
from benchmarks.workloads import DISTINCT_ROWS, NEAR_REST, Commands
from ee_control import Chain

NAMES = ("panda", "fetch", "so100", "g1", "ur5", "xarm7")
GENERATED = re.compile(r"chain([1-9]\d*)")


class Robot:
    def __init__(self, name, source, tip, scratch, base=None, rest=None):
        self.name, self.source, self.chain = name, source, Chain.from_urdf(source, tip, base)
        self.lower, self.upper = np.array(self.chain.lower), np.array(self.chain.upper)
        self.rest = (self.lower + self.upper) / 2 if rest is None else np.array(rest)
        self.reference = Reference(source, self.chain)
        self.urdf = scratch / f"{name}_for_peers.urdf"
        self.urdf.write_text(_serial_urdf(source, self.chain))
        self._commands, self._reference_targets = {}, {}

    def commands(self, rows, device, workload=NEAR_REST):
        key = workload, min(rows, DISTINCT_ROWS)
        if key not in self._commands:
            self._commands[key] = workloads.generate(workload, self, key[1])
        index = torch.arange(rows) % DISTINCT_ROWS
        return Commands(*(x[index].to(device) for x in self._commands[key][:-1]), workload)

    def reference_targets(self, q, goal):
        """``reference_solver.solve``, kept because every contender is judged on the same rows."""
        q, goal = as_array(q), as_array(goal)
        key = q.tobytes(), goal.tobytes()
        if key not in self._reference_targets:
            self._reference_targets[key] = reference_solver.solve(self, q, goal)
        return self._reference_targets[key]


def load(name: str, scratch: Path) -> Robot:
    if name == "panda":
        return Robot(name, PANDA_URDF, "panda_hand_tcp", scratch, rest=PANDA_REST.tolist())
    if name == "fetch":
        rest = [-0.370, -1.032, 0.695, 0.955, -0.1, 1.5, 0]
        source = maniskill_urdf("fetch/fetch.urdf")
        return Robot(name, source, "gripper_link", scratch, "torso_lift_link", rest)
    if name == "so100":
        rest = [0, 0, 0, math.pi / 4, 0]
        return Robot(name, maniskill_urdf("so100/so100.urdf"), "Fixed_Jaw_tip", scratch, rest=rest)
    if name == "g1":
        source = example_urdf("g1_description/urdf/g1_29dof_with_hand_rev_1_0.urdf")
        return Robot(name, source, "left_hand_thumb_2_link", scratch)
    if name == "ur5":
        source = example_urdf("ur_description/urdf/ur5_robot.urdf")
        return Robot(name, source, "tool0", scratch, rest=[0, -1.2, 1.6, -1.9, -1.6, 0])
    if name == "xarm7":
        source = example_urdf("xarm_description/urdf/xarm7.urdf")
        return Robot(name, source, "link_eef", scratch, rest=[0, 0, 0, 1.2, 0, 1.2, 0])
    joints = int(GENERATED.fullmatch(name)[1])
    source = scratch / f"{name}.urdf"
    source.write_text(_generated_urdf(joints))
    return Robot(name, source, f"link{joints}", scratch)


def _generated_urdf(joints):
    """A metre of revolute joints. Their frames are oblique, so a compiler finds little to fold."""
    rng = np.random.default_rng(0)
    parts = [f'<link name="link{i}"/>' for i in range(joints + 1)]
    for i in range(joints):
        rpy = " ".join(map(str, rng.uniform(-math.pi, math.pi, 3)))
        parts.append(
            f'<joint name="joint{i}" type="revolute"><parent link="link{i}"/>'
            f'<child link="link{i + 1}"/><origin xyz="{1 / joints} 0 0" rpy="{rpy}"/>'
            '<axis xyz="0 0 1"/><limit lower="-2" upper="2" effort="1" velocity="1"/></joint>'
        )
    return f'<robot name="generated">{"".join(parts)}</robot>'


def _serial_urdf(source, chain):
    """The file cut down to the chain, so that no peer pays for branches or meshes."""
    joints = ElementTree.parse(source).getroot().findall("joint")
    above = {joint.find("child").get("link"): joint for joint in joints}
    links, parts = [chain.tip], []
    while links[0] != chain.base:
        joint = copy.deepcopy(above[links[0]])
        if joint.get("type") == "continuous":
            # Pinocchio would store a cosine and a sine, and pytorch-kinematics limits of zero.
            joint.set("type", "revolute")
            for limit in joint.findall("limit"):
                joint.remove(limit)
            ElementTree.SubElement(
                joint, "limit", lower="-99", upper="99", effort="1", velocity="1"
            )
        parts.insert(0, ElementTree.tostring(joint, encoding="unicode"))
        links.insert(0, joint.find("parent").get("link"))
    # MuJoCo refuses a moving link without mass.
    inertial = (
        '<inertial><mass value="1"/>'
        '<inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
    )
    bodies = [f'<link name="{link}">{inertial}</link>' for link in links]
    return f'<robot name="chain">{"".join(bodies + parts)}</robot>'
