"""``envs.train`` under the real ``torchrun``, with two ranks on this machine's CPU."""

import json

import pytest
import torch

from envs import ranks, train
from tests.envs.torchrun import run_on_two_ranks
from tests.support.selection import slow

EPISODES, UPDATES = 2, 2


def train_on_two_ranks(folder):
    options = f"--controller ours --num-envs {EPISODES} --steps {2 * UPDATES * EPISODES * 50}"
    run_on_two_ranks("tests.envs.watched_rank", folder, *options.split())
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@slow
def test_two_ranks_train_one_policy_on_different_episodes(tmp_path):
    first, second = train_on_two_ranks(tmp_path)
    # Building the environment resets it once. Then come the scaling, the updates and the test.
    seeds = [set(seen["seeds"][1:]) for seen in (first, second)]
    assert len(seeds[0]) == len(seeds[1]) == (UPDATES + 2) * EPISODES
    assert not seeds[0] & seeds[1]
    for name in ("obs", "noise"):
        assert not torch.allclose(first["first_batch"][name], second["first_batch"][name])

    assert first["state"]["actor.4.weight"].abs().max() > 0  # It starts at zero.
    torch.testing.assert_close(first["state"], second["state"], rtol=0, atol=0)

    assert [path.name for path in tmp_path.glob("*.json")] == ["rank0.json"]
    (run,) = json.loads((tmp_path / "rank0.json").read_text())["runs"]
    assert (run["ranks"], run["backend"], run["curve"]["steps"]) == (2, "fused", [200, 400])
    rewards = torch.stack([seen["first_batch"]["rewards"] for seen in (first, second)])
    assert run["curve"]["reward"][0] == pytest.approx(rewards.mean().item(), abs=1e-5)


def test_too_few_steps_for_every_rank_are_refused(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(SystemExit):
        train.main(["--num-envs", "2", "--steps", "399"])
    assert "--steps at least 200 times it" in capsys.readouterr().err


@pytest.mark.parametrize(("local_rank", "backend"), [(1, "physx_cuda:1"), (2, "physx_cuda:0")])
def test_ranks_take_the_gpus_in_turn(monkeypatch, local_rank, backend):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    assert ranks.sim_backend() == backend
