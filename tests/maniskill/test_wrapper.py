import gymnasium as gym
import h5py
import pytest
import torch
from mani_skill.utils.wrappers import RecordEpisode
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

from ee_control.errors import InputError
from ee_control.maniskill.wrapper import DiagnosticsWrapper
from tests.support.gpu import Operations
from tests.support.sim import arm_of

FIELDS = {"q", "position_error", "rotation_error", "converged", "at_limit", "invalid"}


def moving(env, size=0.3):
    return torch.full((env.num_envs, 7), size, device=env.device)


def test_it_adds_the_diagnostics_and_nothing_else(make):
    env, plain = make(), make()
    wrapped, action = DiagnosticsWrapper(env), moving(env)
    for each in (wrapped, plain):
        each.step(action)  # The first step connects the kernel.
    with Operations() as with_wrapper:
        *results, info = wrapped.step(action)
    with Operations() as without:
        *expected, plain_info = plain.step(action)
    assert with_wrapper.waiting == without.waiting
    assert all(map(torch.equal, results, expected))
    assert wrapped.observation_space == plain.observation_space
    assert info.keys() - plain_info.keys() == {"ee_control"}
    entry = info["ee_control"]["arm"]
    assert entry.keys() >= FIELDS
    for name in FIELDS:
        assert torch.equal(entry[name], getattr(arm_of(plain).diagnostics, name))


def test_an_entry_outlives_later_steps_and_resets(make):
    env = make()
    wrapped = DiagnosticsWrapper(env)
    assert "ee_control" not in wrapped.step(None)[-1]
    entry = wrapped.step(moving(env))[-1]["ee_control"]["arm"]
    copies = {name: value.clone() for name, value in entry.items()}
    wrapped.step(moving(env, -1.0))
    assert "ee_control" not in wrapped.reset()[1]
    assert all(torch.equal(entry[name], copies[name]) for name in FIELDS)


def test_it_follows_a_reconfiguration_and_a_change_of_mode(make_one):
    env = make_one()
    wrapped = DiagnosticsWrapper(env)
    wrapped.reset(options={"reconfigure": True})
    assert wrapped.step(moving(env))[-1]["ee_control"]["arm"]["q"] is arm_of(env).diagnostics.q
    env.agent.set_control_mode("pd_joint_delta_pos")
    env.agent.controller.reset()
    assert "ee_control" not in wrapped.step(torch.zeros(1, 8))[-1]


def test_each_robot_has_its_own_entry(make):
    env = make(task="TwoRobotPickCube-v1")
    robots = env.agent.agents_dict
    action = {name: moving(env, size) for name, size in zip(robots, (0.3, -0.3))}
    entries = DiagnosticsWrapper(env).step(action)[-1]["ee_control"]
    assert len(entries) == 2
    for name, robot in robots.items():
        assert entries[name]["arm"]["q"] is arm_of(robot).diagnostics.q


def test_an_automatic_reset_keeps_the_steps_entry(make):
    env = make()
    vector = ManiSkillVectorEnv(DiagnosticsWrapper(env), env.num_envs)
    vector.reset(seed=0)
    only_first = torch.arange(env.num_envs, device=env.device) == 0
    stock_evaluate = env.evaluate
    env.evaluate = lambda: {**stock_evaluate(), "success": only_first.clone()}
    action = moving(env)
    action[0, 0] = torch.inf
    info = vector.step(action)[-1]
    assert torch.equal(info["_final_info"], only_first)
    for entry in (info["ee_control"]["arm"], info["final_info"]["ee_control"]["arm"]):
        assert torch.equal(entry["invalid"], only_first)
        assert torch.equal(entry["converged"], ~only_first)


@pytest.mark.parametrize("inside", [True, False])
def test_it_works_on_either_side_of_a_recording(make, tmp_path, inside):
    env = make()
    options = {"trajectory_name": "steps", "save_video": False}
    recorder = RecordEpisode(DiagnosticsWrapper(env) if inside else env, str(tmp_path), **options)
    wrapped = recorder if inside else DiagnosticsWrapper(recorder)
    wrapped.reset(seed=0)
    for _ in range(2):
        assert wrapped.step(moving(env))[-1]["ee_control"]["arm"]["converged"].all()
    wrapped.close()
    with h5py.File(tmp_path / "steps.h5") as file:
        assert [episode["obs"].shape for episode in file.values()] == [(3, 42)] * env.num_envs


def test_what_has_no_diagnostics_is_refused(make_one):
    for env in (make_one("pd_joint_pos"), make_one(stock=True)):
        with pytest.raises(InputError, match=f"No arm uses ee_control in .*{env.control_mode}"):
            DiagnosticsWrapper(env)
    for other in (ManiSkillVectorEnv(env, 1), gym.make("CartPole-v1"), "PickCube-v1"):
        with pytest.raises(InputError, match="takes a ManiSkill environment"):
            DiagnosticsWrapper(other)
