"""Actions that were recorded with stock replay under the preset for stock's path."""

import importlib
import json
import warnings

import pytest
import torch
from mani_skill.trajectory import dataset
from mani_skill.utils import io_utils

import ee_control.maniskill as plugin
from ee_control.maniskill import release, status
from tests.maniskill.conftest import _stock
from tests.support import robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import pairwise, sampled
from tests.support.sim import (
    MODES,
    arm_action,
    arm_of,
    drive_targets,
    needs_release,
    panda_with,
    place_arm,
    with_gripper,
)

pytestmark = sampled

START = robots.PANDA_REST + torch.tensor([0, -0.4, 0, 0, 0, -0.4, 0])  # Well clear of the table.


@pytest.fixture
def make_stock(make):
    def make_stock(*arguments, **options):
        if make.many and release.is_before("3.0.0b12"):
            pytest.skip("before ManiSkill 3.0.0b12 a process can be on only one path")
        with status.with_compiled_solver():
            return make(*arguments, stock=True, num_envs=1, **options)

    return make_stock


def wandering(arm):
    """100 actions: a steady drift with noise, as a demonstration has. They stay within reach,
    as at its very edge 0.01 mm decides whether stock moves at all."""
    drift = torch.tensor([-0.03, 0.05, 0.0, 0.05, -0.05, 0.1])[: arm.single_action_space.shape[0]]
    size = 0.4 if arm.config.use_target else 1.0
    moves = size * (drift + 0.1 * torch.randn(100, 1, len(drift)))
    return moves if arm.config.use_delta else arm_action(arm, 0.0) + 0.04 * moves.cumsum(0)


def path_of_hand(env, actions):
    place_arm(env, START)
    path = []
    for action in actions:
        env.step(with_gripper(action).expand(env.num_envs, -1))
        path.append(arm_of(env).ee_pose_at_base.p.cpu())
    return torch.stack(path)


def drift_mm(env, stocks_env):
    place_arm(stocks_env, START)
    actions = wandering(arm_of(stocks_env))
    ours, theirs = path_of_hand(env, actions), path_of_hand(stocks_env, actions)
    assert (theirs[-1] - theirs[0]).norm() > 0.1
    return 1e3 * float((ours - theirs).norm(dim=2).max())


@pytest.mark.parametrize(
    ("mode", "backend"),
    [
        *((mode, "fused") for mode in MODES if mode != "pd_ee_delta_pose"),
        pytest.param("pd_ee_delta_pose", "fused", marks=always_on_cuda),
        ("pd_ee_delta_pose", "torch"),
    ],
)
def test_the_preset_follows_stocks_hand_for_100_steps(make, make_stock, mode, backend):
    plugin.configure(backend, preset="maniskill_cpu")
    drift = drift_mm(make(mode), make_stock(mode))
    print(f"maniskill_cpu drifts {drift:.3f} mm from stock in {mode}.")
    assert drift < 0.15


def test_the_default_preset_does_not(make_one):
    with status.with_compiled_solver():
        drift = drift_mm(make_one(), make_one(stock=True))
    print(f"The default preset drifts {drift:.3f} mm from stock.")
    assert drift > 0.5


@pairwise
@pytest.mark.parametrize("mode", ["pd_ee_delta_pose", "pd_ee_target_delta_pos"])
def test_it_holds_still_where_stocks_solver_fails(make, make_stock, backend, mode):
    plugin.configure(backend, preset="maniskill_cpu")
    arms, outcomes = [], []
    outstretched = torch.tensor([0, 0.9, 0, -0.75, 0, 1.65, 0.8])
    for env in (make(mode), make_stock(mode)):
        place_arm(env, outstretched)
        arms.append(arm_of(env))
    for forward in (-0.5, 1.0):
        for arm in arms:
            action = torch.zeros(arm.scene.num_envs, *arm.single_action_space.shape)
            action[:, 0] = forward
            arm.set_action(action.to(arm.device))
            arm.set_action(action.to(arm.device))
        ours, theirs = (drive_targets(arm) for arm in arms)
        assert torch.allclose(ours, theirs, atol=1e-4) or forward > 0
        outcomes.append([torch.equal(drive_targets(arm), arm.qpos.cpu()) for arm in arms])
    assert outcomes == [[False, False], [True, True]]
    assert not arms[0].diagnostics.converged.any()
    torch.testing.assert_close(*(arm._target_pose.p[0].cpu() for arm in arms), atol=1e-5, rtol=0)


@needs_release("3.0.0b22", "delta_solver_config")
@pytest.mark.parametrize(
    "fields",
    [
        {"delta_solver_config": {"type": "pseudo_inverse", "alpha": 0.5}},
        {"frame": "body_translation:body_aligned_body_rotation"},
        {"joint_names": [f"panda_joint{i}" for i in (1, 2, 4, 5, 6, 7)]},
        {"ee_link": "panda_link7"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_it_reads_a_config_as_stock_does(make, make_stock, fields):
    plugin.configure(preset="maniskill_cpu")
    options, targets = {"task": "Empty-v1", "robot_uids": panda_with(**fields)}, []
    action = 0.5 * (2 * torch.rand(1, 6) - 1)
    for env in (make(**options), make_stock(**options)):
        arm = arm_of(env)
        place_arm(env, START[arm.active_joint_indices.long().cpu()])
        arm.set_action(action.expand(env.num_envs, -1).to(env.device))
        targets.append(drive_targets(arm) - arm.qpos.cpu())
    assert targets[1].abs().max() > 0.02
    assert torch.allclose(*targets, atol=1e-4)


def test_conversions_make_up_for_where_it_stops(make_one):
    plugin.configure(preset="maniskill_cpu")
    env, actions = make_one(), torch.rand(200, 1, 6) - 0.5
    back, saturated = plugin.joint_targets_to_action(
        env, plugin.action_to_joint_targets(env, actions)
    )
    assert not saturated.any()
    assert (back - actions).abs().max() < 3e-4  # Ending 0.1 mm short would make it 1e-3.


def description(mode="pd_ee_delta_pose", **arguments):
    info = {"env_id": "PickCube-v1", "env_kwargs": arguments}
    return {"env_info": info, "episodes": [{"episode_id": 0, "control_mode": mode}]}


def warnings_from_reading(folder, data, load_json=None):
    path = folder / "trajectory.json"
    path.write_text(json.dumps(data))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name in (path, str(path)):
            assert (load_json or io_utils.load_json)(name) == data
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize("preset", ["accurate", "maniskill_cpu", "maniskill_gpu"])
@pytest.mark.parametrize(
    ("data", "right"),
    [
        (description(), "maniskill_cpu"),
        (description(sim_backend="auto", num_envs=1), "maniskill_cpu"),
        (description({"panda-0": "pd_ee_pose"}, sim_backend="physx_cpu"), "maniskill_cpu"),
        (description(num_envs=16), "maniskill_gpu"),
        (description(sim_backend="gpu", num_envs=1), "maniskill_gpu"),
        (description("pd_ee_target_delta_pos", sim_backend="physx_cuda:1"), "maniskill_gpu"),
        (description("pd_joint_pos"), None),
        ({"env_info": None, "episodes": 3}, None),
        ({"env_info": {"env_kwargs": {"num_envs": "2"}}, "episodes": [None]}, None),
        ([], None),
    ],
)
def test_reading_a_stock_recording_names_its_preset_once(tmp_path, preset, data, right):
    plugin.configure(preset=preset)
    messages = warnings_from_reading(tmp_path, data)
    expected = [] if right in (None, preset) else [True]
    assert [f"configure(preset={right!r})" in message for message in messages] == expected


def test_so_does_a_dataset_class_that_was_imported_before_the_plugin(tmp_path):
    with _stock():
        importlib.reload(dataset)
    (message,) = warnings_from_reading(tmp_path, description(), dataset.load_json)
    assert "maniskill_cpu" in message
