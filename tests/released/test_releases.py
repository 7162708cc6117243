"""Programs written for a released main keep working, and what they stored opens whole.

Each folder here holds a release's public calls, its answers, and files that it wrote.
"""

import inspect
import json
import pickle
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import ee_control.maniskill as plugin
from ee_control import Chain, Controller, Kinematics, Solution
from ee_control.cli import main
from tests.control.test_collisions import clearances
from tests.maniskill.demonstrations import arrays, description, make_env, replay, warnings_of
from tests.maniskill.torque import arm_of
from tests.support import robots
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release, scale_rotations_by

pytestmark = sampled

HERE = Path(__file__).parent
RELEASES = ("da4eeb1", "90a4cf9")
STORED_WITH = {
    "target": ("pd_ee_target_delta_pose", {}),
    "hold": ("pd_ee_delta_pose", {"hold": True}),
    "impedance": ("impedance_ee_delta_pose", {"hold": True}),
}
needs_its_maniskill = needs_release("3.0.1", "the layout of these states")
each_release = pytest.mark.parametrize("release", RELEASES)


def read(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())


def each_file(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}/{x.name}")


def inputs(release):
    return [torch.tensor(read(release, "steps")[name]) for name in ("q", "delta")]


@pytest.mark.parametrize(
    ("name", "names"), [call for release in RELEASES for call in read(release, "calls").items()]
)
def test_a_call_takes_its_arguments_as_before(name, names):
    function = pkgutil.resolve_name(name)
    if not names and inspect.isclass(function):
        return  # Users do not construct it. Resolving its name was the check.
    signature = inspect.signature(function)
    assert list(signature.parameters)[: len(names)] == names
    signature.bind(**dict.fromkeys(names))


@pytest.mark.parametrize(
    ("release", "case"), [(x, case) for x in RELEASES for case in read(x, "steps")["steps"]]
)
def test_a_step_gives_the_same_targets(panda, backend, release, case):
    targets = Controller(panda, backend, **case["settings"]).step(*inputs(release))
    assert (targets - torch.tensor(case["targets"])).abs().max() < 1e-4


@each_release
def test_a_pickled_controller_and_its_chain_work(panda, release):
    controller = pickle.loads((HERE / release / "controller.pickle").read_bytes())
    fresh = Controller(panda, tool_offset=(0, 0, 0.1))
    assert torch.equal(controller.step(*inputs(release)), fresh.step(*inputs(release)))
    assert type(controller._arguments[0]) is Chain
    assert controller._arguments[0] == robots.panda()


@slow
@each_file("objects.pickle")
def test_pickled_objects_give_the_same_answers(path, panda, monkeypatch):
    monkeypatch.chdir(Path(panda._file.absolute_path).parent)  # Their chains name their file so.
    objects = pickle.loads(path.read_bytes())
    assert len(objects) == 4
    for name, (owner, method, arguments, answer) in objects.items():
        ours, rows = getattr(owner, method)(*arguments), slice(None)
        if name == "avoiding":  # Row 0 starts in its sphere. The way out depends on the shapes.
            before, after = (clearances(owner, panda, q)[0] for q in (arguments[0], ours))
            assert before + 0.005 < after < 0
            rows = slice(1, None)
        torch.testing.assert_close(ours[rows], answer[rows], rtol=0, atol=1e-4)


@each_release
def test_a_saved_solution_is_whole(panda, release):
    solution = torch.load(HERE / release / "solution.pt", weights_only=False)
    assert type(solution) is Solution
    assert all(
        len(getattr(solution, x)) == 8 for x in read(release, "calls")["ee_control:Solution"]
    )
    assert solution.converged.all()
    assert Kinematics(panda).pose(solution.q)[:, :3].std(dim=0).max() < 1e-4


@needs_its_maniskill
@each_file("*_state.pt")
def test_a_saved_state_is_restored_whole(path):
    mode, settings = STORED_WITH[path.name.partition("_")[0]]
    plugin.configure(**settings)
    env, state = make_env(mode).unwrapped, torch.load(path)
    env.reset(seed=0)
    env.set_state_dict(state)
    torch.testing.assert_close(env.get_state_dict(), state, rtol=0, atol=1e-6)
    env.step(torch.zeros(7))
    goal = next(iter(state["controller"]["arm"].values()))
    held = [1] if "impedance" in mode else [0, 2]  # The axes whose last action was zero.
    assert torch.allclose(arm_of(env)._target_pose.p[:, held], goal[:, held], atol=1e-6)
    env.close()


@needs_its_maniskill
@each_file("*.h5")
def test_a_recording_replays_as_it_was_made(tmp_path, monkeypatch, path):
    scale_rotations_by("rot_upper", monkeypatch)  # Even after ManiSkill has changed this sign.
    for suffix in (".json", ".h5"):
        copy = Path(shutil.copyfile(path.with_suffix(suffix), tmp_path / f"old{suffix}"))
    saved, warned = warnings_of(lambda: replay(copy, "--use-first-env-state", "--allow-failure"))
    assert not warned
    for index in range(len(description(copy)["episodes"])):
        recorded, again = (arrays(x, f"traj_{index}") for x in (copy, saved))
        for key in (key for key in recorded if key.startswith("env_states/controller")):
            np.testing.assert_allclose(again[key], recorded[key], atol=1e-4)
        np.testing.assert_allclose(again["obs"][:, :9], recorded["obs"][:, :9], atol=1e-4)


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
