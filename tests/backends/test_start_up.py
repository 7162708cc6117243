"""Long compiles: the notice, the limits, and Ctrl-C. Stand-in compilers do the waiting."""

import gc
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch

from ee_control import Chain, Controller, EEControlError, FallbackWarning, Kinematics
from ee_control.backends import supervision
from ee_control.backends.fused import cpu, graph, source
from ee_control.backends.fused.nvrtc import load_nvrtc
from tests.support import programs, robots
from tests.support.gpu import always_on_cuda
from tests.support.selection import slow

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs sh")

# As a real one, it has a child and a temporary file. It ignores the polite signals.
STUCK = """trap '' INT TERM
mktemp
sleep 600 &
echo $$ $! > {folder}/new.$$ && mv {folder}/new.$$ {folder}/pids.$$
wait
"""
GATED = 'until [ -e {folder}/go ]; do sleep 0.02; done\nexec {real} "$@"\n'
BUILD = """
import sys, torch
from ee_control import Chain, Controller
chain = Chain.from_urdf(sys.argv[1], "l2")
"""


@pytest.fixture
def urdf(tmp_path, monkeypatch):
    """A small robot, an empty cache, and a folder of its own for temporary files."""
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("EE_CONTROL_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "snake.urdf").write_text(robots.snake_urdf(2))
    return tmp_path / "snake.urdf"


@pytest.fixture
def chain(urdf):
    return Chain.from_urdf(urdf, "l2")


@pytest.fixture
def use_compiler(tmp_path, monkeypatch):
    real = shlex.join(cpu.find_compiler())

    def use(script):
        body = script.format(folder=tmp_path, real=real)
        (tmp_path / "cc").write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec {real} $1\n{body}')
        (tmp_path / "cc").chmod(0o755)
        monkeypatch.setenv("CC", str(tmp_path / "cc"))

    return use


def wait_for(condition):
    """The limit only keeps a broken run from hanging."""
    end = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def compilers_pids(folder):
    return [int(pid) for path in folder.glob("pids.*") for pid in path.read_text().split()]


def is_running(pid):
    """A process that has closed its files is past doing anything, and may only await its parent."""
    try:
        return bool(os.listdir(f"/proc/{pid}/fd"))
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return False


@pytest.fixture
def start(urdf):
    started = []

    def start(code):
        # A shell starts its background jobs with the signal ignored.
        listen = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        command = [sys.executable, "-c", listen + BUILD + code, urdf]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def first_notice(process):
    """Waits for our first line. Other packages may warn as they are imported."""
    return next(line for line in process.stderr if line.startswith("ee_control: "))


def assert_an_interrupt_stops(process, pids, folder, cached=0):
    assert all(map(is_running, pids))
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=300)[1]
    assert errors.splitlines()[-1] == "KeyboardInterrupt"
    assert "FallbackWarning" not in errors
    assert not any(map(is_running, pids))
    assert not list((folder / "temporary").iterdir())
    assert len(list(folder.glob("cache/*"))) == cached


@slow
def test_a_slow_compile_says_so_once(start, use_compiler, tmp_path):
    use_compiler(GATED)
    process = start("assert Controller(chain).backend == 'fused'")
    assert "ee_control: compiling for the 'fused' backend on cpu" in first_notice(process)
    (tmp_path / "go").touch()
    assert "compiling" not in process.stderr.read()
    assert process.wait() == 0


@pytest.mark.parametrize(("quiet_s", "lines"), [(0, 2), (1e6, 0)])
def test_only_a_compile_that_outlasts_the_quiet_time_is_told(
    chain, monkeypatch, capsys, quiet_s, lines
):
    monkeypatch.setattr(supervision, "_QUIET_S", quiet_s)
    Kinematics(chain, "fused").pose(torch.ones(2, requires_grad=True)).sum().backward()
    printed = capsys.readouterr()
    assert (printed.out, len(printed.err.splitlines())) == ("", lines)
    assert ("a backward pass" in printed.err) == bool(lines)


@slow
def test_an_interrupt_stops_the_compilers_of_all_threads(start, use_compiler, tmp_path):
    use_compiler(STUCK)
    process = start("Controller(chain)")
    wait_for(lambda: len(compilers_pids(tmp_path)) == 4)
    assert_an_interrupt_stops(process, compilers_pids(tmp_path), tmp_path)


@slow
def test_an_interrupt_stops_the_compile_of_a_backward_pass(start, use_compiler, tmp_path):
    use_compiler('[ -e {folder}/built ] || exec {real} "$@"\n' + STUCK)
    process = start(
        f"step = Controller(chain).step; open({str(tmp_path / 'built')!r}, 'w').close()\n"
        "step(torch.ones(2, requires_grad=True), torch.zeros(6)).sum().backward()"
    )
    wait_for(lambda: compilers_pids(tmp_path))
    assert_an_interrupt_stops(process, compilers_pids(tmp_path), tmp_path, cached=2)


@slow
def test_an_interrupt_stops_nvrtc(start, tmp_path):
    try:
        load_nvrtc()
    except EEControlError:
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")
    # NVRTC evaluates these ten thousand million million macros one by one.
    endless = "#define M0\n" + "".join(f"#define M{i + 1}{f' M{i}' * 10}\n" for i in range(16))
    process = start(
        "from ee_control.backends.fused.nvrtc import load_nvrtc\n"
        "from ee_control.backends.supervision import side_by_side\n"
        f"side_by_side([lambda: load_nvrtc().compile({endless + 'M16'!r}, 'sm_80')], 'slow', True)"
    )
    assert first_notice(process) == "ee_control: slow\n"

    def compilers():
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if os.fsencode(tmp_path / "temporary") in path.read_bytes():
                    found.append(int(path.parent.name))
            except OSError:  # It has just ended.
                continue
        return found

    wait_for(compilers)
    assert_an_interrupt_stops(process, compilers(), tmp_path)


def test_one_failure_stops_a_trace_in_another_thread(panda):
    traces, is_tracing = [], threading.Event()

    def trace():
        is_tracing.set()
        while len(traces) < 1000:
            traces.append(len(source.row_function.__wrapped__(programs.step(panda), torch.float32)))

    with pytest.raises(ZeroDivisionError):
        supervision.side_by_side([trace, lambda: is_tracing.wait() / 0], "", True)
    assert len(traces) < 1000


def test_at_the_deadline_auto_falls_back_and_a_name_raises(
    chain, use_compiler, monkeypatch, tmp_path
):
    use_compiler(STUCK)
    real = supervision.time.monotonic
    # The clock jumps once both compilers have started, and goes on from there.
    for count, backend in enumerate(("auto", "fused"), start=1):
        clock = lambda count=count: real() + 1e4 * (len(compilers_pids(tmp_path)) >= 4 * count)  # noqa: E731
        monkeypatch.setattr(supervision, "time", type("Clock", (), {"monotonic": clock}))
        if backend == "auto":
            with pytest.warns(FallbackWarning, match="took more than 55 s. Ask for it by name"):
                assert Controller(chain).backend == "torch"
        else:
            with pytest.raises(EEControlError, match="took more than 600 s"):
                Controller(chain, "fused")
    assert not any(map(is_running, compilers_pids(tmp_path)))
    assert not list(tmp_path.glob("cache/*"))


@slow
@always_on_cuda
def test_auto_passes_over_a_kernel_that_is_too_long(chain, device, monkeypatch):
    monkeypatch.setitem(graph._MOST_STATEMENTS, device, 100)
    with pytest.warns(FallbackWarning, match=r"statements, over the 100 .*backend='fused'"):
        assert Controller(chain, device=device).backend == "torch"
    assert Controller(chain, "fused", device).backend == "fused"


def test_auto_gives_up_tracing_a_huge_robot(tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "_MOST_RECORDED", 5000)
    monkeypatch.setattr(source, "print_body", lambda *_: pytest.fail("It traced to the end."))
    (tmp_path / "snake.urdf").write_text(robots.snake_urdf(24))
    chain = Chain.from_urdf(tmp_path / "snake.urdf", ["l8", "l16", "l24"])
    with pytest.warns(FallbackWarning, match="over 5,000 operations"):
        assert Controller(chain).backend == "torch"
    assert gc.isenabled()


@slow
def test_a_backward_kernel_that_is_too_long_leaves_the_step_fused(chain, monkeypatch):
    controller, by_name = Controller(chain), Controller(chain, "fused")
    monkeypatch.setitem(graph._MOST_STATEMENTS, "cpu", 100)
    q, delta = torch.rand(3, 2, requires_grad=True), torch.zeros(3, 6)
    (expected,) = torch.autograd.grad(by_name.step(q, delta).sum(), q)
    with pytest.warns(FallbackWarning, match="Gradients use the slower.*statements"):
        (found,) = torch.autograd.grad(controller.step(q, delta).sum(), q)
    assert controller.backend == "fused"
    assert torch.allclose(found, expected, atol=1e-4)


@slow
def test_a_long_kernel_is_as_right_and_as_independent_of_its_batch(panda, monkeypatch):
    monkeypatch.setattr(cpu, "_LONG_KERNEL_STATEMENTS", 0)
    controller = Controller(panda, "fused")
    q, delta = robots.near_rest(600), robots.full_size_deltas(600)
    expected = Controller(panda, "torch").step(q, delta)
    assert torch.allclose(controller.step(q, delta), expected, rtol=0, atol=2e-4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)  # It would come from a failed self-check.
        controller.step(q, delta.clone().requires_grad_()).sum().backward()
    q[::3], delta[::3] = robots.anywhere(panda, 200), 3 * delta[::3]
    apart = [controller.step(*row) for row in zip(q, delta)]
    assert torch.equal(torch.stack(apart), controller.step(q, delta))
    angles = 100 * torch.randn(1000, 7)
    poses = Kinematics(panda, "fused").pose(angles)
    exact = Kinematics(panda, "torch", dtype=torch.float64).pose(angles.double())
    assert torch.allclose(poses[:, :3].double(), exact[:, :3], rtol=0, atol=2e-6)
