"""What a run does with right, wrong, missing and failing contenders. No time is judged."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import contenders, results, robots, runner, simulation, step, timing
from benchmarks.contenders import pinocchio
from benchmarks.levels import startup
from ee_control import Controller, Kinematics
from ee_control.backends.fused import cuda
from tests.support.gpu import HAS_GPU, always_on_cuda, needs_gpu
from tests.support.robots import maniskill_urdf
from tests.support.selection import slow
from tests.support.sim import needs_release

needs_recent_maniskill = needs_release("3.0.0b22", "the solver that the benchmark calls")


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Returns the message that the script exits with, and the records that it stored."""
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(contenders, "PEERS_FOLDER", tmp_path / "no peers")
    threads = torch.get_num_threads()

    def run(flags):
        message = step.main(
            ["--environments", "4", "--json", str(tmp_path / "run.json"), *flags.split()]
        )
        stored = results.load(tmp_path / ("run.json.partial" if message else "run.json"))
        assert str(tmp_path) not in str(stored)
        return message, stored["results"]

    yield run
    torch.set_num_threads(threads)


def pretend_local_memory(monkeypatch, per_thread, threads):
    """Gives the pretend driver the two queries, for a device with one multiprocessor."""

    def answer(values):
        return lambda out, attribute, _: setattr(out._obj, "value", values[attribute]) or 0

    library = cuda.load_driver()._library
    monkeypatch.setattr(library, "cuFuncGetAttribute", answer({3: per_thread}), raising=False)
    monkeypatch.setattr(library, "cuDeviceGetAttribute", answer({16: 1, 39: threads}), False)


def statuses(records):
    return {r["contender"]: r["status"] for r in records}


@pytest.mark.parametrize("robot", ["panda", "fetch", "so100", "g1", "chain1", "chain8"])
def test_right_answers_are_timed(run, robot):
    if robot == "so100" and not maniskill_urdf("so100/so100.urdf").exists():
        pytest.skip("this ManiSkill has no SO-100")
    message, records = run(
        f"--robots {robot} --levels step jacobian --contenders torch pinocchio floor"
    )
    assert message is None
    assert len(records) == 10
    assert all(r["status"] == "ok" and r["microseconds"] > 0 for r in records)


@needs_recent_maniskill
def test_stock_and_the_environment_levels(run):
    message, records = run(
        "--levels step set_action env_step --contenders fused stock --environments 1 3"
    )
    assert message is None
    # The stand-in for many environments has no physics whose time would mean anything.
    absent = {(r["level"], r["environments"], r["status"]) for r in records if "speedup" not in r}
    assert absent == {("env_step", 3, "skipped")}


@needs_recent_maniskill
@pytest.mark.parametrize("mode", [simulation.DELTA, simulation.TARGET])
def test_repeated_actions_come_back_to_the_checked_goal(tmp_path, mode):
    """A target that ran away would make the timed calls harder than the checked one."""
    robot, cpu = robots.load("panda", tmp_path), torch.device("cpu")
    with simulation.environment(robot, 3, cpu, "near_rest", real_physics=False) as job:
        entry = job.entry("fused", mode, "agent")
        with entry.turn():
            targets = [entry.read(entry.call()).clone() for _ in range(101)]
    assert (targets[1] - targets[0]).abs().max() > 0.01
    torch.testing.assert_close(targets[100], targets[0], atol=1e-3, rtol=0)


@slow
@needs_recent_maniskill
def test_set_action_while_exploring(run):
    message, records = run(
        "--levels set_action --workloads exploring --contenders fused stock --environments 1 3"
    )
    assert message is None
    assert len(records) == 16
    for r in records:
        assert r["status"] == ("skipped" if "target mode" in r["contender"] else "ok"), r


def test_every_workload_reports_the_share_that_lands(run):
    message, records = run(
        "--workloads near_rest exploring anywhere --contenders torch --environments 32"
    )
    assert message is None
    landed = {r["workload"]: r["landed"] for r in records if r["contender"] == "torch, accurate"}
    assert landed["near_rest"] == landed["anywhere"] == 1
    assert 0.5 < landed["exploring"] < 0.95


def test_the_workloads_take_turns_in_one_batch(run):
    message, (near_rest, exploring) = run("--levels workloads --environments 32")
    assert message is None
    assert near_rest["landed"] == 1 > exploring["landed"]
    assert exploring["speedup"] == near_rest["microseconds"] / exploring["microseconds"]


@slow
def test_each_first_step_is_made_in_a_process_with_an_empty_cache(run, monkeypatch):
    monkeypatch.setattr(startup, "LONG_CHAIN", "chain2")
    caches, real = [], subprocess.run

    def watched(command, **options):
        if command[0] != sys.executable:
            return real(command, **options)
        cache = Path(options["env"]["EE_CONTROL_CACHE_DIR"])
        before, done = list(cache.iterdir()), real(command, **options)
        caches.append((before, bool(list(cache.iterdir()))))
        return done

    monkeypatch.setattr(subprocess, "run", watched)
    message, records = run("--levels startup --robots chain1")
    assert message is None
    assert caches == [([], True)] * 2
    assert [(r["status"], r["landed"], "peak_bytes" in r) for r in records] == [
        ("ok", 1, False)
    ] * 2


@pytest.mark.parametrize("peer", ["casadi", "frankik", "eaik", "frax"])
def test_a_compiled_peer_lands_the_commands_near_rest(tmp_path, peer):
    """In a process of its own, so that the peers' libraries stay out of the other tests."""
    if not (contenders.PEERS_FOLDER / peer).is_dir():
        pytest.skip(f"needs {peer}, which scripts/benchmark.sh installs")
    path = tmp_path / "run.json"
    flags = ["--levels", "step", "jacobian", "--environments", "32", "--contenders", peer]
    subprocess.run([sys.executable, step.__file__, *flags, "--json", path], check=True)
    records = results.load(path)["results"]
    assert {r["status"] for r in records} == {"ok"}
    assert records[0]["landed"] == 1


@slow
@needs_gpu
@always_on_cuda
@needs_recent_maniskill
def test_the_cuda_branches(run, monkeypatch):
    if not HAS_GPU:  # Its subprocess would not have the pretend device.
        monkeypatch.setattr(simulation, "has_physx_cuda", lambda device: False)
        pretend_local_memory(monkeypatch, per_thread=1300, threads=1000)
    levels = "step jacobian set_action gradient"
    message, records = run(f"--device cuda --levels {levels} --contenders fused torch stock floor")
    assert message is None
    assert [record for record in records if record["status"] != "ok"] == []
    assert "torch, accurate, CUDA graph" in statuses(records)
    if not HAS_GPU:  # The pretend device's allocator counts nothing.
        for r in records:
            assert r["peak_bytes"] == (1_300_000 if r["contender"].startswith("fused") else 0), r


@slow
@pytest.mark.parametrize("workload", ["near_rest", "exploring"])
def test_right_gradients_are_timed(run, workload):
    message, records = run(
        f"--levels gradient --contenders torch --workloads {workload} --environments 32"
    )
    assert message is None
    assert list(statuses(records).values()) == ["ok"] * 3


@pytest.mark.parametrize(
    ("level", "owner", "method", "spoil"),
    [
        ("step", Controller, "step", lambda targets: targets + 0.002),
        ("step", Controller, "step", lambda targets: targets * torch.nan),
        ("jacobian", Kinematics, "jacobian", lambda jacobian: jacobian + 1e-4),
        # The right targets, with a gradient that is 5% too large.
        (
            "gradient",
            Controller,
            "step",
            lambda targets: targets + 0.05 * (targets - targets.detach()),
        ),
    ],
)
def test_a_wrong_answer_of_ours_fails_the_run(
    run, monkeypatch, tmp_path, level, owner, method, spoil
):
    right = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *arguments: spoil(right(*arguments)))
    (tmp_path / "run.json").write_text("an earlier run")
    message, records = run(f"--levels {level} --contenders torch")
    assert "wrong" in message
    assert set(statuses(records).values()) == {"wrong"}
    assert not any("microseconds" in r for r in records)
    assert (tmp_path / "run.json").read_text() == "an earlier run"


def test_missing_peers_are_listed(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mink", None)
    message, records = run("--contenders mink pytorch-kinematics fast-kinematics floor")
    assert message is None
    assert [r["status"] for r in records] == ["missing"] * 4 + ["ok"] * 3
    assert "- `mink` (step): missing. " in capsys.readouterr().out


def _raises(robot, device):
    raise OSError("no /some/folder/library.so")


def _holds_still(robot, device):
    return lambda commands: contenders.Entry(lambda: commands.q)


@pytest.mark.parametrize(
    ("load", "status", "reason"),
    [(_raises, "failed", "OSError: no library.so"), (_holds_still, "wrong", "do not halve")],
)
def test_a_bad_peer_costs_only_its_own_figures(run, monkeypatch, load, status, reason):
    monkeypatch.setattr(pinocchio, "step", load)
    message, records = run("--contenders torch pinocchio")
    assert message is None
    assert [r["status"] for r in records] == ["ok", "ok", status]
    assert reason in records[-1]["reason"]


def test_a_batch_beyond_the_budget_is_skipped(run):
    message, records = run("--contenders pinocchio --environments 4 8 --budget 1e-12")
    assert message is None
    assert [(r["environments"], r["status"]) for r in records] == [(4, "ok"), (8, "skipped")]


def test_large_batches_are_approached_in_steps():
    assert runner.with_rungs([2**20, 16]) == [16, 256, 4096, 65_536, 2**20]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--levels stop", "set_action"),
        ("--robots chain0", "so100"),
        ("--contenders pink", "mink"),
        ("--workloads rest", "exploring"),
        ("--levels solve_ik --workloads exploring", "near_rest"),
        ("--device gpu", "cpu"),
        ("--environments 0", "positive"),
        ("--plot plot.gif", ".svg"),
        ("--levels threads --contenders mink", "fused"),
    ],
)
def test_a_bad_flag_is_told_its_choices(capsys, flags, advice):
    with pytest.raises(SystemExit):
        step.main(flags.split())
    assert advice in capsys.readouterr().err.split("error:")[1]
