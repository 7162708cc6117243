"""The version table against the real fast_kinematics, on whichever torch this cell has."""

import subprocess
import sys

import gymnasium as gym
import pytest
import torch

import ee_control.maniskill as plugin
from ee_control import Controller, FallbackWarning
from ee_control.backends import peers
from ee_control.backends.peers import fast_kinematics
from ee_control.backends.versions import installed_version, package_reasons
from ee_control.maniskill import release
from tests.support import many_envs, robots
from tests.support.sim import arm_of

pytestmark = pytest.mark.skipif(
    installed_version("fast_kinematics") is None or not torch.version.cuda,
    reason="needs fast_kinematics and a CUDA build of torch, but no GPU",
)
REPORTED = "The deleter and context arguments are mutually exclusive"
AS_REPORTED = """
import sys, torch, fast_kinematics
model = fast_kinematics.FastKinematics(sys.argv[1], 16, sys.argv[2])
print("joints", model.get_num_of_active_joints(), flush=True)
device = "cuda" if torch.cuda.is_available() else "cpu"
model.jacobian_mixed_frame_pytorch(torch.zeros(16, 7, device=device))
"""


def test_the_table_says_what_really_happens(panda, tmp_path):
    path = tmp_path / "panda.urdf"
    path.write_text(peers.plain_urdf(panda._branches[0]))
    command = [sys.executable, "-c", AS_REPORTED, path, peers.TIP_LINK]
    done = subprocess.run(command, capture_output=True, text=True)
    predicted = " ".join(package_reasons("fast_kinematics"))
    assert (REPORTED in done.stderr) == (REPORTED in predicted), done.stderr
    assert ("ImportError" in done.stderr) == ("fails at import" in predicted), done.stderr
    assert "ImportError" in done.stderr or "joints 7" in done.stdout


@pytest.mark.skipif(
    not package_reasons("fast_kinematics"), reason="no fault is known on this torch"
)
def test_auto_passes_over_it_for_that_reason_and_steps(panda, monkeypatch):
    (reason,) = package_reasons("fast_kinematics")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.warns(FallbackWarning) as caught:
        controller = Controller(panda)
    assert reason in str(caught[0].message)
    q, delta = robots.near_rest(16), robots.full_size_deltas(16)
    assert torch.equal(controller.step(q, delta), Controller(panda, "torch").step(q, delta))

    # On a torch that the table does not list, the trial in a subprocess would catch the same.
    problem = fast_kinematics._trial_problem(peers.plain_urdf(panda._branches[0]), 7, "cpu")
    assert (REPORTED if REPORTED in reason else "ImportError") in problem


@pytest.mark.skipif(
    not release.is_before("3.0.0b7") or REPORTED not in "".join(package_reasons("fast_kinematics")),
    reason="needs the versions of the report: ManiSkill 3.0.0b5 on torch 2.0 or 2.1",
)
def test_stock_fails_in_mid_step_as_reported_and_the_plugin_does_not(monkeypatch):
    many_envs.install(monkeypatch, "cpu")

    def step():
        env = gym.make("PickCube-v1", control_mode="pd_ee_delta_pose", num_envs=4)
        env.reset(seed=0)
        env.step(torch.full((4, 7), 0.3))
        return arm_of(env.unwrapped)

    assert step().diagnostics.converged.all()
    plugin.unregister()
    try:
        with pytest.raises(RuntimeError, match=REPORTED):
            step()
    finally:
        plugin.register()
