import re
import subprocess
import sys

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import ee_control.maniskill as plugin
from ee_control.cli import demo, main, pictures
from ee_control.errors import InputError
from ee_control.maniskill import cpu_batches
from tests.support import many_envs
from tests.support.gpu import always_on_cuda
from tests.support.selection import sampled, slow
from tests.support.sim import needs_release, stock_solver_of

pytestmark = sampled


def row(label, output):
    return re.split(r"\s{2,}", re.search(f"^{label}(.*)$", output, re.MULTILINE)[1].strip())


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The demo alone believes in a GPU."""
    monkeypatch.setattr(demo, "_has_gpu", lambda: True)


@pytest.fixture(autouse=True)
def _cpu_batches_end_with_the_test(monkeypatch):
    many_envs.undo_afterwards(monkeypatch)
    monkeypatch.setattr(cpu_batches, "_try_gpu_physics", lambda: "none is wanted")


@needs_release(cpu_batches.SINCE, "what CPU batches need")
def test_without_a_gpu_it_runs_a_cpu_batch_and_compares_with_stock(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_has_gpu", lambda: False)
    assert main(["demo"]) == 0
    output = capsys.readouterr().out
    assert "16 environments at once in a CPU batch, without a GPU's speed" in output
    assert row("success rate", output)[0] in ("15/16", "16/16")
    assert row("backend", output) == ["fused", "its own"]
    ours, stock = (float(cell.split()[0]) for cell in row("tracking error, worst", output))
    assert ours < 0.1 < stock


@slow
def test_too_many_for_a_cpu_batch_run_one_at_a_time(monkeypatch, capsys):
    monkeypatch.setattr(demo, "_has_gpu", lambda: False)
    monkeypatch.setattr(demo, "_MOST_IN_A_CPU_BATCH", 1)
    assert main(["demo", "--episodes", "2"]) == 0
    output, progress = capsys.readouterr()
    assert "one environment at a time on the CPU: torch sees no CUDA GPU" in output
    assert row("success rate", output) == ["2/2", "2/2"]
    assert row("backend", output) == ["fused", "its own"]
    ours, stock = (float(cell.split()[0]) for cell in row("tracking error, median", output))
    assert ours < 0.01 < stock
    assert len(row("controller time", output)) == 2
    assert "100/100" in progress


def test_stock_gets_its_compiled_solver(monkeypatch):
    solvers, measure = [], demo._measure

    def measure_and_look(arm, record):
        if record.backend == "its own":
            solvers.append(stock_solver_of(arm))
        measure(arm, record)

    monkeypatch.setattr(demo, "_has_gpu", lambda: False)
    monkeypatch.setattr(demo, "_measure", measure_and_look)
    monkeypatch.setattr(demo, "_MOST_IN_A_CPU_BATCH", 0)
    monkeypatch.setattr(demo, "STEPS", 2)
    demo.run_demo(1)
    assert ["pysapien" in type(solver).__module__ for solver in solvers] == [True]


@slow
@always_on_cuda
def test_with_a_gpu_it_runs_many_environments(pretend_gpu, monkeypatch, capsys, device):
    many_envs.install(monkeypatch, device)
    assert main(["demo", "--episodes", "4"]) == 0
    output = capsys.readouterr().out
    assert "4 environments at once" in output
    assert row("success rate", output)[0] == "4/4"


def test_if_gpu_physics_does_not_start_it_says_why(pretend_gpu, monkeypatch, capsys):
    make = demo._make

    def offline(num_envs, sim_backend, renders):
        if sim_backend == "gpu" and not cpu_batches.are_allowed():
            raise ConnectionError("no network")
        return make(num_envs, sim_backend, renders)

    monkeypatch.setattr(demo, "_make", offline)
    assert main(["demo", "--episodes", "1"]) == 0
    assert "did not start (no network)" in capsys.readouterr().out


@pytest.mark.parametrize("count", ["0", "-3", "many"])
def test_a_wrong_episode_count_is_named(capsys, count):
    with pytest.raises(SystemExit):
        main(["demo", "--episodes", count])
    assert f"from 1 up, not '{count}'" in capsys.readouterr().err


@slow
@pytest.mark.parametrize("many", [False, True])
def test_the_plot_shows_the_first_pick(monkeypatch, tmp_path, many):
    monkeypatch.setattr(demo, "_has_gpu", lambda: many)
    if many:
        many_envs.install(monkeypatch, "cpu")
    figures, savefig = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda f, path: (figures.append(f), savefig(f, path)))
    demo.run_demo(2, plot=tmp_path / "pick.png")
    assert imageio.imread(tmp_path / "pick.png").std() > 0
    heights, misses = figures[0].axes[2:4]
    commanded_mm, reached_mm = (line.get_ydata() for line in heights.lines[:2])
    assert len(commanded_mm) == len(reached_mm) == demo.STEPS
    # The hand comes down to the cube, behind its command, and settles on the last one.
    assert commanded_mm[0] + 10 < reached_mm[0]
    assert reached_mm.min() == pytest.approx(20, abs=3)
    assert reached_mm[-1] == pytest.approx(commanded_mm[-1], abs=1)
    assert np.median(misses.lines[0].get_ydata()) < 0.01
    assert np.max(figures[0].axes[7].lines[0].get_ydata()) < 0.01  # Degrees, also while it holds.


def test_turns_are_in_degrees_and_base_axes():
    half = 0.5**0.5
    start, end = torch.tensor([[0, 0, 0, 0, 1, 0, 0], [0, 0, 0, 0, -half, -half, 0]])
    np.testing.assert_allclose(pictures._turn_deg(start, end), [0, 0, 90], atol=1e-4)


SHORT_DEMO = """
import sys
from ee_control.cli import demo, main
demo.STEPS = 4  # A frame is slow without a GPU.
sys.exit(main(["demo", "--episodes", "1", *sys.argv[1:]]))
"""


def test_the_video_shows_both_controllers(tmp_path):
    """In a process of its own: lavapipe crashes once another test has loaded Triton 2.0's LLVM."""
    if plugin.allow_missing_vulkan():
        pytest.skip("needs a Vulkan driver")
    subprocess.run([sys.executable, "-c", SHORT_DEMO, "--video", tmp_path / "pick.mp4"], check=True)
    frames = np.array(imageio.mimread(tmp_path / "pick.mp4"), dtype=float)
    assert frames.shape == (4, 512, 1024, 3)
    for side in np.split(frames, 2, axis=2):
        assert np.abs(side[-1] - side[0]).max() > 100


@pytest.mark.parametrize(
    ("what", "name", "missing", "words"),
    [
        ("plot", "absent/pick.png", None, "absent' does not exist"),
        ("video", "absent/pick.mp4", None, "absent' does not exist"),
        ("plot", ".", None, "is a folder"),
        ("plot", "pick.mp4", None, "Valid choices: '.png'"),
        ("video", "pick", None, "Valid choices: '.mp4'"),
        ("plot", "pick.png", "matplotlib", "pip install matplotlib"),
        ("video", "pick.mp4", "imageio_ffmpeg", "pip install imageio_ffmpeg"),
        ("video", "pick.mp4", None, "needs a Vulkan driver"),
    ],
)
def test_what_cannot_be_saved_is_refused_first(monkeypatch, tmp_path, what, name, missing, words):
    monkeypatch.setattr(plugin, "allow_missing_vulkan", lambda: True)
    monkeypatch.setattr(demo, "_make", lambda *_: pytest.fail("It began to simulate."))
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(InputError, match=words):
        demo.run_demo(1, **{what: tmp_path / name})
