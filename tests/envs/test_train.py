import json
from pathlib import Path

import pytest
import torch

from envs import plot, ppo, train
from tests.support import many_envs
from tests.support.gpu import always_on_cuda
from tests.support.selection import sampled, slow
from tests.support.sim import arm_of, stock_solver_of

pytestmark = sampled

TINY = ["--num-envs", "2", "--steps", "200"]


def results_of(tmp_path, *words):
    train.main([*TINY, "--output", str(tmp_path / "ppo.json"), *words])
    return json.loads((tmp_path / "ppo.json").read_text())


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(train, "_has_gpu", lambda: False)


def test_advantages_are_discounted_sums_of_surprises():
    rewards, values = torch.rand(6, 2), torch.rand(7, 2)
    surprises = rewards + ppo.DISCOUNT * values[1:] - values[:-1]
    weights = (ppo.DISCOUNT * ppo.TRACE_DECAY) ** torch.arange(6)[:, None]
    expected = torch.stack([(surprises[t:] * weights[: 6 - t]).sum(0) for t in range(6)])
    torch.testing.assert_close(ppo.advantages(rewards, values), expected)


@slow
def test_ppo_learns_to_repeat_what_it_sees():
    obs = torch.rand(21, 16, 2) - 0.5
    policy = ppo.Policy(obs, 2)
    optimiser = torch.optim.Adam(policy.parameters(), ppo.LEARNING_RATE)
    before = (policy.mean(obs) - obs).abs().mean()
    for _ in range(12):
        actions = policy.sample(obs[:-1]).detach()
        ppo.improve(policy, optimiser, obs, actions, 1 - (actions - obs[:-1]).norm(dim=2))
    assert (policy.mean(obs) - obs).abs().mean() < before / 3


@slow
def test_both_controllers_run_on_repeatable_seeds(tmp_path):
    results = results_of(tmp_path, "--seeds", "3", "3")
    assert results.keys() == {"format_version", "command", "hardware", "versions", "runs"}
    ours, stock, again, _ = results["runs"]
    assert (ours["backend"], stock["backend"]) == ("fused", "stock")
    assert ours["curve"]["steps"] == [100, 200]
    assert ours["curve"] == again["curve"] != stock["curve"]
    plot.main([str(tmp_path / "ppo.json"), str(tmp_path / "ppo.png")])
    assert (tmp_path / "ppo.png").read_bytes().startswith(b"\x89PNG")


def test_stock_gets_its_compiled_solver():
    train.plugin.allow_missing_vulkan()
    env = train.make_env("stock", "panda", 1).unwrapped
    solver = stock_solver_of(arm_of(env))
    env.close()
    assert "pysapien" in type(solver).__module__


@slow
@always_on_cuda
def test_with_a_gpu_the_environments_run_at_once(tmp_path, monkeypatch, device):
    many_envs.install(monkeypatch, device)
    monkeypatch.setattr(train, "_has_gpu", lambda: True)
    (run,) = results_of(tmp_path, "--controller", "ours")["runs"]
    assert (run["environments_at_once"], run["curve"]["steps"]) == (2, [100, 200])


def test_the_stored_results_can_be_drawn():
    results = json.loads((Path(train.__file__).parent / "results" / "ppo.json").read_text())
    assert len(plot.draw(results).axes[0].lines) == len(results["runs"])
    with pytest.raises(ValueError, match="format_version is 0"):
        plot.draw({**results, "format_version": 0})


@pytest.mark.parametrize(
    "words",
    ["--steps 99", "--num-envs 0", "--seeds -1", "--output absent/ppo.json", "--robot pandas"],
)
def test_a_wrong_option_is_named(capsys, words):
    with pytest.raises(SystemExit):
        train.main([*TINY, *words.split()])
    assert words.split()[0] in capsys.readouterr().err.splitlines()[-1]
