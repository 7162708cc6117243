"""Stock ManiSkill's own ``Kinematics``, on both of its paths."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import torch

from benchmarks.contenders import Entry


def solver(robot, device, batched):
    """Stock reads only names and indices from an articulation, so it needs no simulator here."""
    from mani_skill.agents.controllers.utils.kinematics import Kinematics

    from ee_control.maniskill.status import with_compiled_solver

    names = list(robot.chain.joint_names)
    root = SimpleNamespace(active_index=None, parent_link=None)
    links = [SimpleNamespace(name=robot.chain.base, joint=root)]
    for element in ElementTree.parse(robot.urdf).getroot().findall("joint"):
        name = element.get("name")
        index = torch.tensor([names.index(name)]) if name in names else None
        joint = SimpleNamespace(name=name, active_index=index, parent_link=links[-1])
        links.append(SimpleNamespace(name=element.find("child").get("link"), joint=joint))
    articulation = SimpleNamespace(
        device=device,
        links=links,
        links_map={link.name: link for link in links},
        active_joints=[link.joint for link in links if link.joint.active_index is not None],
    )
    with with_compiled_solver():
        stock = Kinematics(str(robot.urdf), robot.chain.tip, articulation, torch.arange(len(names)))
    if batched and device.type != "cuda":
        stock._setup_gpu()  # What it does by itself when its simulation is on a GPU.
    return stock


def jacobian(robot, device):
    chain = solver(robot, device, batched=True).pk_chain
    return lambda commands: Entry(partial(chain.jacobian, commands.q))


def batched_step(robot, device):
    stock = solver(robot, device, batched=True)
    return lambda c: Entry(partial(stock.compute_ik, c.delta_euler, c.q, is_delta_pose=True))


def one_environment_step(robot, device):
    from mani_skill.utils.structs.pose import Pose

    stock = solver(robot, torch.device("cpu"), batched=False)

    def prepare(commands):
        starts = commands.q.cpu().split(1)
        goals = [Pose.create(goal) for goal in commands.goal.cpu().split(1)]

        def read(targets):  # Stock's controller holds still when the solver gives up.
            return torch.cat([q if found is None else found for q, found in zip(starts, targets)])

        return Entry(lambda: list(map(stock.compute_ik, goals, starts)), read)

    return prepare
