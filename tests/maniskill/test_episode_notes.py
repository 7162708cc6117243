"""A recording notes the settings that an arm had in each episode."""

import math

import pytest
import torch
from mani_skill.utils import io_utils

import ee_control.maniskill as plugin
from ee_control import PerEnv
from tests.maniskill.demonstrations import description, recorder
from tests.support.selection import slow
from tests.support.sim import arm_of, needs_release


def test_each_episode_has_the_values_of_its_first_step(make_many, tmp_path):
    plugin.configure("torch", max_iterations=20)
    task, path = make_many(), tmp_path / "moves.h5"
    env, lengths = recorder(task, path), torch.zeros(3, 3, device=task.device)
    arm_of(task).configure(tool_offset=PerEnv(lengths), max_joint_step=math.inf)

    def step_with(*values):
        lengths[:, 2] = torch.tensor(values) / 64
        env.step(torch.zeros(3, 7, device=task.device))

    env.reset(seed=0)
    step_with(1, 2, 3)
    step_with(4, 5, 6)
    for _ in range(2):  # The second episode of environment 2 is empty, and is not saved.
        env.reset(options={"env_idx": torch.tensor([2], device=task.device)})
    env.reset(options={"env_idx": torch.tensor([2, 1], device=task.device)})
    step_with(7, 8, 9)
    env.close()

    saved = description(path)
    assert [episode["ee_control"] for episode in saved["episodes"]] == [
        {"arm": {"max_joint_step": "Infinity", "tool_offset": [0, 0, length / 64]}}
        for length in (3, 2, 1, 8, 9)
    ]
    note = saved["ee_control"]
    assert (note["format_version"], note["settings"]["max_iterations"]) == (3, 20)
    with pytest.warns(
        UserWarning, match=r"episodes with settings of their own.*use_recorded_settings"
    ):
        io_utils.load_json(path.with_suffix(".json"))


@slow
@needs_release("3.0.0b22", "delta_solver_config")
def test_stocks_own_values_are_noted_too(make_many, tmp_path):
    task, path = make_many(), tmp_path / "moves.h5"
    env = recorder(task, path)
    env.reset(seed=0)
    arm_of(task).config.delta_solver_config["alpha"] = [[0.25], [0.5], [1.0]]
    env.step(torch.zeros(3, 7, device=task.device))
    env.close()
    notes = [episode["ee_control"]["arm"] for episode in description(path)["episodes"]]
    assert notes == [{"alpha": [0.25]}, {"alpha": [0.5]}, {"alpha": [1.0]}]
