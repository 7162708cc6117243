import os
import shlex
import subprocess
import sys

import pytest

from ee_control import Controller, Kinematics
from ee_control.backends.fused import cpu
from tests.support import robots
from tests.support.selection import slow


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EE_CONTROL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(cache, monkeypatch):
    """The commands that were really run."""
    commands, compile_source = [], cpu._compile

    def counted(command, source):
        commands.append(command)
        return compile_source(command, source)

    monkeypatch.setattr(cpu, "_compile", counted)
    return commands


def test_numeric_settings_compile_nothing(panda, compilations):
    Controller(panda, "fused", rotation_weight=0.3)
    assert len(compilations) == 2
    Controller(panda, "fused", max_iterations=3, max_joint_step=0.2, rotation_weight=1, tolerance=1)
    assert len(compilations) == 2


@slow
def test_another_compiler_or_processor_compiles_again(panda, compilations, monkeypatch):
    Kinematics(panda, "fused")
    monkeypatch.setattr(cpu, "_processor", lambda: "another node")
    Kinematics(panda, "fused")
    monkeypatch.setattr(cpu, "compiler_version", lambda compiler: "cc 99")
    Kinematics(panda, "fused")
    monkeypatch.setenv("CC", shlex.join([*cpu.find_compiler(), "-g0"]))
    Kinematics(panda, "fused")
    assert len(compilations) == 8


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[: len(data) // 2],
        lambda data, other: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
        lambda data, other: other,
    ],
    ids=["empty", "truncated", "bit flipped", "swapped"],
)
def test_a_damaged_file_is_replaced(panda, cache, compilations, damage):
    running = Kinematics(panda, "fused")
    expected = running.pose(robots.PANDA_REST)
    first, second = cache.iterdir()
    first.write_bytes(damage(first.read_bytes(), second.read_bytes()))
    for kinematics in (running, Kinematics(panda, "fused"), Kinematics(panda, "fused")):
        assert kinematics.pose(robots.PANDA_REST).equal(expected)
    assert len(compilations) == 3


def test_an_unwritable_home_still_gets_the_fused_backend(panda, tmp_path, monkeypatch):
    # Under a plain file, because permission bits do not stop root.
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("EE_CONTROL_CACHE_DIR")
    assert Kinematics(panda).backend == "fused"


@slow
def test_processes_can_fill_the_cache_at_once(cache):
    code = (
        "import sys, torch; from ee_control import Chain, Kinematics\n"
        "chain = Chain.from_urdf(sys.argv[1], 'panda_hand_tcp'); print(flush=True); input()\n"
        "print(Kinematics(chain, 'fused').pose(torch.ones(7)).tolist())"
    )
    command = [sys.executable, "-c", code, os.fspath(robots.PANDA_URDF)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen(command, **pipes) for _ in range(4)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    answers = {worker.communicate()[0] for worker in workers}
    assert [worker.returncode for worker in workers] == [0] * 4
    assert len(answers) == 1
    assert [path.suffix for path in cache.iterdir()] == [".bin", ".bin"]
