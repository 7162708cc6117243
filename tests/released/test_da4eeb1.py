"""Programs written for a released main keep working, and what they stored opens whole.

The folder beside this file holds that release's public calls, its answers, and files that it wrote.
"""

import inspect
import json
import pickle
import pkgutil
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from mani_skill.utils import io_utils

import ee_control.maniskill as plugin
from ee_control import Chain, Controller, Kinematics, Solution
from ee_control.cli import main
from tests.maniskill.demonstrations import arrays, make_env, replay
from tests.support import robots
from tests.support.sim import arm_of, needs_release

FOLDER = Path(__file__).with_name("da4eeb1")
CALLS, STEPS = (json.loads((FOLDER / name).read_text()) for name in ("calls.json", "steps.json"))
Q, DELTA = torch.tensor(STEPS["q"]), torch.tensor(STEPS["delta"])
STORED_WITH = {
    "target": ("pd_ee_target_delta_pose", {}),
    "hold": ("pd_ee_delta_pose", {"hold": True}),
}
needs_its_maniskill = needs_release("3.0.1", "the layout of these states")


@pytest.mark.parametrize("name", CALLS)
def test_a_call_takes_its_arguments_as_before(name):
    function, names = pkgutil.resolve_name(name), CALLS[name]
    if not names and inspect.isclass(function):
        return  # Users do not construct it. Resolving its name was the check.
    signature = inspect.signature(function)
    assert list(signature.parameters)[: len(names)] == names
    signature.bind(**dict.fromkeys(names))


@pytest.mark.parametrize("case", STEPS["steps"], ids=lambda case: ",".join(case["settings"]))
def test_a_step_gives_the_same_targets(panda, backend, case):
    targets = Controller(panda, backend, **case["settings"]).step(Q, DELTA)
    assert (targets - torch.tensor(case["targets"])).abs().max() < 1e-4


def test_a_pickled_controller_and_its_chain_work(panda):
    controller = pickle.loads((FOLDER / "controller.pickle").read_bytes())
    fresh = Controller(panda, tool_offset=(0, 0, 0.1))
    assert torch.equal(controller.step(Q, DELTA), fresh.step(Q, DELTA))
    assert type(controller._arguments[0]) is Chain
    assert controller._arguments[0] == robots.panda()


def test_a_saved_solution_is_whole(panda):
    solution = torch.load(FOLDER / "solution.pt", weights_only=False)
    assert type(solution) is Solution
    assert all(len(getattr(solution, name)) == 8 for name in CALLS["ee_control:Solution"])
    assert solution.converged.all()
    assert Kinematics(panda).pose(solution.q)[:, :3].std(dim=0).max() < 1e-4


@needs_its_maniskill
@pytest.mark.parametrize("name", STORED_WITH)
def test_a_saved_state_is_restored_whole(name):
    mode, settings = STORED_WITH[name]
    plugin.configure(**settings)
    env, state = make_env(mode).unwrapped, torch.load(FOLDER / f"{name}_state.pt")
    env.reset(seed=0)
    env.set_state_dict(state)
    torch.testing.assert_close(env.get_state_dict(), state, rtol=0, atol=1e-6)
    env.step(torch.zeros(7))
    goal = next(iter(state["controller"]["arm"].values()))
    assert torch.allclose(arm_of(env)._target_pose.p[:, ::2], goal[:, :3:2], atol=1e-6)
    env.close()


@needs_its_maniskill
@pytest.mark.parametrize("name", STORED_WITH)
def test_a_recording_replays_without_a_warning(tmp_path, name):
    plugin.configure(**STORED_WITH[name][1])
    for suffix in (".json", ".h5"):
        path = Path(shutil.copy(FOLDER / f"{name}{suffix}", tmp_path))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        io_utils.load_json(path.with_suffix(".json"))
    recorded, again = arrays(path), arrays(replay(path, "--use-first-env-state", "--allow-failure"))
    for key in (key for key in recorded if key.startswith("env_states/controller")):
        np.testing.assert_allclose(again[key], recorded[key], atol=1e-4)
    np.testing.assert_allclose(again["obs"][:, :9], recorded["obs"][:, :9], atol=1e-3)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("demo", "--episodes --plot --video"),
        ("doctor", "--json"),
        ("convert", "-c --control-mode -n --num-envs --overwrite --import"),
        ("run", "-m"),
    ],
)
def test_a_command_keeps_its_flags(capsys, command, flags):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert set(flags.split()) <= set(capsys.readouterr().out.replace(",", " ").split())
