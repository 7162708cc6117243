"""Registering, configuring, and running without Vulkan."""

import importlib
import math
import subprocess
import sys

import pytest
import torch
from mani_skill.agents import controllers
from mani_skill.agents.controllers.base_controller import CombinedController
from packaging.version import Version

import ee_control.maniskill as plugin
from ee_control import EEControlError
from ee_control.maniskill import release
from tests.support.selection import slow
from tests.support.sim import all_drive_targets, arm_of


def largest_change(env):
    arm = arm_of(env)
    arm.set_action(torch.ones(env.num_envs, 6))
    return float((arm._target_qpos - arm.qpos).abs().max())


def test_unregister_restores_stock_and_register_undoes_that():
    def installed():
        configs = (controllers.PDEEPosControllerConfig, controllers.PDEEPoseControllerConfig)
        return [*(config.controller_cls for config in configs), CombinedController.set_action]

    ours = installed()
    plugin.register()
    plugin.unregister()
    stock = installed()
    plugin.unregister()
    plugin.register()
    assert stock[:2] == [controllers.PDEEPosController, controllers.PDEEPoseController]
    assert stock[2] is ours[2].__wrapped__
    assert not hasattr(stock[2], "__wrapped__")
    assert installed()[:2] == ours[:2]


def test_joint_modes_are_left_alone(make_many):
    env = make_many("pd_joint_delta_pos")
    env.agent.set_action(torch.full((3, 8), math.nan, device=env.device))
    assert all_drive_targets(env.agent.robot).isnan().all()


def test_an_environment_keeps_the_settings_that_it_was_made_with(make):
    before = make()
    plugin.configure("torch", max_joint_step=0.01)
    during = make()
    plugin.configure()
    after = make()
    for env in (before, during):
        env.reset(seed=0, options={"reconfigure": True})
    assert [arm_of(env).backend for env in (before, during, after)] == ["fused", "torch", "fused"]
    assert largest_change(during) == pytest.approx(0.01, abs=1e-6)
    assert min(largest_change(before), largest_change(after)) > 0.1


def test_wrong_settings_raise_at_once_and_change_nothing(make_one, monkeypatch):
    plugin.configure("torch")
    for wrong in ({"backend": "cuda"}, {"presets": "accurate"}, {"max_joint_step": 0}):
        with pytest.raises(EEControlError, match=next(iter(wrong))):
            plugin.configure(**wrong)
    assert arm_of(make_one()).backend == "torch"
    monkeypatch.setenv("EE_CONTROL_SETTINGS", "preset=accurate")
    with pytest.raises(EEControlError, match=r"EE_CONTROL_SETTINGS.*JSON"):
        make_one()


def test_an_action_that_requires_grad_leaves_no_graph(make_many):
    arm = arm_of(make_many("pd_ee_target_delta_pose"))
    arm.set_action(torch.ones(3, 6, requires_grad=True))
    assert not arm._target_qpos.requires_grad
    assert not arm.get_state()["target_pose"].requires_grad


@slow
def test_the_vulkan_workaround_is_no_side_effect_of_the_import():
    code = (
        "import sapien; real = sapien.render.RenderMaterial\n"
        "import ee_control.maniskill as plugin\n"
        "assert sapien.render.RenderMaterial is real\n"
        "replaced = plugin.allow_missing_vulkan()\n"
        "assert replaced == (sapien.render.RenderMaterial is not real)\n"
        "assert plugin.allow_missing_vulkan() == replaced\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("version", ["3.0.0b4", "3.0.0.dev14", "4.0.0b1"])
def test_an_unsupported_release_is_refused(monkeypatch, version):
    monkeypatch.setattr(release, "VERSION", Version(version))
    with pytest.raises(EEControlError, match=f"ManiSkill {version} .* from 3.0.0b5 on"):
        importlib.reload(plugin)


def test_a_newer_release_is_checked_rather_than_refused(monkeypatch):
    monkeypatch.setattr(release, "VERSION", Version("3.9.0"))
    importlib.reload(plugin)
    monkeypatch.delattr(controllers.PDEEPosControllerConfig, "use_target")
    with pytest.raises(EEControlError, match=r"has no PDEEPosControllerConfig\.use_target"):
        importlib.reload(plugin)
