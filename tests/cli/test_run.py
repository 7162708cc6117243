import subprocess
import sys
from importlib.metadata import version

import pytest

from ee_control.cli import main
from tests.support.selection import sampled, slow

pytestmark = sampled

PROGRAM = """
import sys, neighbour
from mani_skill.agents.controllers import PDEEPoseControllerConfig as Config
print(__name__, sys.argv[1:], Config.controller_cls.__module__)
sys.exit(7)
"""


@pytest.mark.parametrize(
    "target", [["my work/train.py"], ["-m", "train"]], ids=["script", "module"]
)
def test_a_program_runs_as_under_python_with_the_plugin_on(tmp_path, target):
    folder = tmp_path / "my work"
    folder.mkdir()
    (folder / "train.py").write_text(PROGRAM)
    (folder / "neighbour.py").touch()
    done = subprocess.run(
        [sys.executable, "-m", "ee_control", "run", *target, "--help", "-m", "a b"],
        cwd=folder if "-m" in target else tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 7, done.stderr
    assert "__main__ ['--help', '-m', 'a b'] ee_control.maniskill.arm.controllers" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name a script or a module"),
        (["--cpu-batches"], "Name a script or a module"),
        (["--replace-mplib", "--cpu-batches"], "Name a script or a module"),
        (["-m"], "Name a script or a module"),
        (["absent.py"], "no script 'absent.py'"),
        (["-m", "absent"], "no module 'absent'"),
        (["-m", "absent.train"], "no module 'absent.train'"),
    ],
)
def test_a_missing_program_is_named(monkeypatch, capsys, words, message):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setitem(sys.modules, "__mp_main__", sys.modules["__main__"])
    assert main(["run", *words]) == 1
    assert message in capsys.readouterr().err


USES = """
import multiprocessing, sys
import gymnasium as gym
import ee_control.maniskill as plugin
from ee_control.maniskill import release


def make(mode):
    plugin.allow_missing_vulkan()
    gym.make("PickCube-v1", control_mode=mode, **release.state_only_arguments()).close()


if __name__ == "__main__":
    make("pd_joint_pos")
    if sys.argv[1] == "later":
        make("impedance_ee_delta_pose")
    elif sys.argv[1] == "in a worker":
        worker = multiprocessing.get_context("spawn").Process(target=make, args=["pd_ee_delta_pos"])
        worker.start()
        worker.join()
    sys.exit(0)
"""


@slow
@pytest.mark.parametrize(("when", "times"), [("never", 1), ("later", 0), ("in a worker", 0)])
def test_it_says_once_if_no_end_effector_mode_was_made(tmp_path, when, times):
    (tmp_path / "train.py").write_text(USES)
    command = [sys.executable, "-m", "ee_control", "run", tmp_path / "train.py", when]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.count("controller is not in use") == times


PLANS = """
import multiprocessing
import mplib
from mani_skill import PACKAGE_ASSET_DIR


def make():
    planner = mplib.Planner(f"{PACKAGE_ASSET_DIR}/robots/panda/panda_v2.urdf", "panda_hand_tcp")
    return type(planner).__module__


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(mplib.Planner.__module__, pool.apply_async(make).get(60))
"""


@slow
def test_mplib_is_replaced_in_a_program_and_its_workers(tmp_path):
    if sys.version_info < (3, 10) and version("mplib") >= "0.2":
        pytest.skip("a worker first imports the real mplib, and 0.2 fails at that on Python 3.9")
    (tmp_path / "plan.py").write_text(PLANS)
    command = [sys.executable, "-m", "ee_control", "run", "--replace-mplib", tmp_path / "plan.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.split()[-2:] == ["ee_control.maniskill.mplib.planner"] * 2
    assert "controller is not in use" not in done.stderr
