"""Replay a demonstration from ManiSkill on a stand-in for a real Panda, which is in MuJoCo.

The simulated arm's controller is exported. A SetPointStream takes the demonstration's actions at
20 Hz, and gives set-points at 1 kHz, which the second arm tracks closely, as a Franka does. The
replay runs twice: without the lag of the simulator's drives, and with it.
"""

import argparse
from pathlib import Path
from xml.etree import ElementTree

import gymnasium as gym
import mujoco
import numpy as np
import torch
from matplotlib.figure import Figure

import ee_control.maniskill
from ee_control import SetPointStream

PERIOD_S = 0.001
LIMITS = {  # The Panda's published ones.
    "max_joint_velocity": [2.175, 2.175, 2.175, 2.175, 2.61, 2.61, 2.61],
    "max_joint_acceleration": [15, 7.5, 10, 12.5, 15, 20, 20],
    "max_joint_jerk": [7500, 3750, 5000, 6250, 7500, 10000, 10000],
}
WAYPOINTS_M = [(0.45, 0.25, 0.35), (0.6, 0.2, 0.12), (0.4, -0.25, 0.4), (0.55, -0.15, 0.15)]
STEPS_FOR_EACH = 25


def demonstrate(limits, largest_action):
    """The exported controller, the URDF, the first joints, the actions, and the hand's path."""
    ee_control.maniskill.allow_missing_vulkan()
    task = gym.make("PickCube-v1", control_mode="pd_ee_delta_pose", render_backend="none").unwrapped
    task.reset(seed=0)
    arm = task.agent.controller.controllers["arm"]
    arm.configure(**limits)
    first_q, actions, path = arm.qpos[0].clone(), [], [arm.ee_pose_at_base.p[0]]
    for index, waypoint in enumerate(torch.tensor(WAYPOINTS_M)):
        for _ in range(STEPS_FOR_EACH):
            move = (waypoint - path[-1]) / 0.1
            move = move / (move.norm() / largest_action).clamp(min=1)
            actions.append(torch.cat([move, torch.tensor([0, 0, 0.5 * (-1) ** index])]))
            task.step(torch.cat([actions[-1], torch.ones(1)]))
            path.append(arm.ee_pose_at_base.p[0])
    recording = arm.export(), task.agent.urdf_path, first_q, actions, torch.stack(path).numpy()
    task.close()
    return recording


class Robot:
    """What a driver would be: it has the measured ``q``, and takes set-points."""

    def __init__(self, urdf, q):
        robot = ElementTree.parse(urdf).getroot()
        for link in robot.findall("link"):
            link[:] = link.findall("inertial")  # In free motion the meshes do not matter.
        extension = ElementTree.SubElement(robot, "mujoco")
        ElementTree.SubElement(extension, "compiler", fusestatic="false", balanceinertia="true")
        self.model = mujoco.MjModel.from_xml_string(ElementTree.tostring(robot, encoding="unicode"))
        self.model.opt.timestep, self.data = PERIOD_S, mujoco.MjData(self.model)
        self.data.qpos[:7] = q
        self.sent = [self.data.qpos.copy()] * 3
        mujoco.mj_forward(self.model, self.data)

    @property
    def q(self):
        return torch.tensor(self.data.qpos[:7])

    @property
    def hand(self):
        return self.data.body("panda_hand_tcp").xpos.copy()

    def send(self, set_points):
        """One tick under computed-torque control, with closed fingers."""
        before, last, data = *self.sent[-2:], self.data
        self.sent.append(np.append(set_points, [0, 0]))
        error, rate_error = last - data.qpos, (last - before) / PERIOD_S - data.qvel
        ahead = (self.sent[-1] - 2 * last + before) / PERIOD_S**2
        data.qacc = ahead + 1e4 * error + 200 * rate_error
        mujoco.mj_inverse(self.model, data)
        data.qfrc_applied = data.qfrc_inverse
        mujoco.mj_step(self.model, data)


def replay(controller, robot, actions, **options):
    """The hand's path, at the policy's rate."""
    stream, path = SetPointStream(controller, robot.q, period=PERIOD_S, **options), [robot.hand]
    for action in actions:
        stream.act(robot.q, action)
        for _ in range(round(controller.control_period / PERIOD_S)):
            robot.send(stream.tick().numpy())
        path.append(robot.hand)
    return np.array(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--largest-action", type=float, default=0.5, help="1 is 0.1 m")
    parser.add_argument(
        "--limits-only-on-robot", action="store_true", help="record without the robot's limits"
    )
    parser.add_argument("--plot", type=Path, default="real_arm.png")
    options = parser.parse_args()
    in_simulation, on_robot = ({}, LIMITS) if options.limits_only_on_robot else (LIMITS, {})
    controller, urdf, q, actions, simulated = demonstrate(in_simulation, options.largest_action)

    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplot_mosaic([["path", name] for name in LIMITS])
    axes["path"].plot(*simulated[:, 1:].T, color="0.75", linewidth=6, label="ManiSkill")
    for label, colour, drive_lag in (("without the lag", "C3", 0), ("with the lag", "C0", None)):
        robot = Robot(urdf, q)
        path = replay(controller, robot, actions, drive_lag=drive_lag, **on_robot)
        strays_mm = 1e3 * np.linalg.norm(path - simulated, axis=1).max()
        print(f"The hand strays {strays_mm:.1f} mm from the simulated one {label}.")
        axes["path"].plot(*path[:, 1:].T, color=colour, label=f"MuJoCo, {label}")
    axes["path"].set(xlabel="y (m)", ylabel="z (m)", title="The hand's path", aspect="equal")
    axes["path"].legend()

    rates = np.array(robot.sent)[:, :7]
    for name, limit in LIMITS.items():
        rates = np.diff(rates, axis=0) / PERIOD_S
        used = 100 * (np.abs(rates) / limit).max(axis=1)
        print(f"The set-points use at most {used.max():.1f}% of {name}.")
        axes[name].plot(PERIOD_S * np.arange(len(used)), used, linewidth=0.8)
        axes[name].axhline(100, color="black", linestyle="--")
        axes[name].set(ylabel=name.split("_")[-1].capitalize(), ylim=(0, 110))
    axes["max_joint_velocity"].set(title="Percent of the limit, with the lag")
    axes["max_joint_jerk"].set(xlabel="Time (s)")
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
