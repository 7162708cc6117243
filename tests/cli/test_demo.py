import re

import pytest

from ee_control.cli import demo, main
from tests.support import many_envs


def row(label, output):
    return re.split(r"\s{2,}", re.search(f"^{label}(.*)$", output, re.MULTILINE)[1].strip())


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The demo alone believes in a GPU."""
    monkeypatch.setattr(demo, "_has_gpu", lambda: True)


def test_on_a_cpu_it_says_so_and_compares_with_stock(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_has_gpu", lambda: False)
    assert main(["demo", "--episodes", "2"]) == 0
    output, progress = capsys.readouterr()
    assert "one environment at a time on the CPU: torch sees no CUDA GPU" in output
    assert row("success rate", output) == ["2/2", "2/2"]
    assert row("backend", output) == ["fused", "its own"]
    ours, stock = (float(cell.split()[0]) for cell in row("tracking error, median", output))
    assert ours < 0.01 < stock
    assert len(row("controller time", output)) == 2
    assert "100/100" in progress


def test_with_a_gpu_it_runs_many_environments(pretend_gpu, monkeypatch, capsys, device):
    many_envs.install(monkeypatch, device)
    assert main(["demo", "--episodes", "4"]) == 0
    output = capsys.readouterr().out
    assert "4 environments at once" in output
    assert row("success rate", output)[0] == "4/4"


def test_if_gpu_physics_does_not_start_it_says_why(pretend_gpu, monkeypatch, capsys):
    make = demo._make

    def offline(num_envs, sim_backend):
        if sim_backend == "gpu":
            raise ConnectionError("no network")
        return make(num_envs, sim_backend)

    monkeypatch.setattr(demo, "_make", offline)
    assert main(["demo", "--episodes", "1"]) == 0
    assert "did not start (no network)" in capsys.readouterr().out


@pytest.mark.parametrize("count", ["0", "-3", "many"])
def test_a_wrong_episode_count_is_named(capsys, count):
    with pytest.raises(SystemExit):
        main(["demo", "--episodes", count])
    assert f"from 1 up, not '{count}'" in capsys.readouterr().err
