"""Record scripted picks, and replay files, with ManiSkill's own tools."""

import json
import warnings

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from mani_skill.trajectory import replay_trajectory
from mani_skill.utils.wrappers.record import RecordEpisode

import ee_control.maniskill as plugin
from ee_control.cli import demo
from ee_control.maniskill import release
from tests.support.sim import arm_of


def make_env(mode, task="PickCube-v1", **arguments):
    plugin.allow_missing_vulkan()
    arguments = {"obs_mode": "state", **release.state_only_arguments(), **arguments}
    return gym.make(task, control_mode=mode, **arguments)


def recorder(env, path):
    return RecordEpisode(env, str(path.parent), trajectory_name=path.stem, save_video=False)


def record_picks(path, seeds, mode="pd_joint_pos", speed=0.8, steps=demo.STEPS):
    """The scripted pick's joint targets, carried out in a joint mode with stock ManiSkill."""
    teacher, env = make_env("pd_ee_delta_pose").unwrapped, recorder(make_env(mode), path)
    for seed in seeds:
        teacher.reset(seed=seed)
        env.reset(seed=seed)
        arm = env.unwrapped.agent.controller.controllers["arm"]
        for step in range(steps - seed % 2):  # So that episodes differ in length.
            action = demo.pick_action(teacher, step)
            action[:, :6] *= speed
            teacher.step(action)
            joints = arm_of(teacher)._target_qpos
            if arm.config.use_delta:
                joints = (joints - (arm._target_qpos if arm.config.use_target else arm.qpos)) / 0.1
            env.step(torch.cat([joints, action[:, 6:]], dim=1))
    env.close()
    teacher.close()
    return path


def replay(path, *options):
    """Returns the file that it saved."""
    if isinstance(description(path)["episodes"][0]["episode_seed"], list):
        pytest.skip("this release's replay_trajectory refuses the seeds that it records")
    before = set(path.parent.glob("*.h5"))
    arguments = ["--traj-path", str(path), "--save-traj", *options]
    replay_trajectory.main(replay_trajectory.parse_args(arguments))
    (saved,) = set(path.parent.glob("*.h5")) - before
    return saved


def description(path):
    return json.loads(path.with_suffix(".json").read_text())


def edit_description(path, change):
    data = description(path)
    change(data)
    path.with_suffix(".json").write_text(json.dumps(data))


def arrays(path, group="traj_0"):
    """Every dataset in a group, by its path."""
    found = {}

    def visit(name, node):
        if isinstance(node, h5py.Dataset):
            found[name] = np.array(node)

    with h5py.File(path, "r") as file:
        file[group].visititems(visit)
    return found


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = call()
    return result, {str(w.message) for w in caught if "ee_control" in w.filename}
