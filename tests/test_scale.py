"""Large batches, long chains, and many users of one controller."""

import mmap
import multiprocessing
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ee_control import Chain, Controller
from ee_control.backends.fused.source import row_function
from tests.support import programs, robots
from tests.support.selection import sampled, slow

pytestmark = sampled


def test_a_million_rows_are_each_solved_as_if_alone(panda, device):
    controller = Controller(panda, "fused", device)
    q, delta = robots.near_rest(1024).to(device), robots.full_size_deltas(1024).to(device)
    targets = controller.step(q.repeat(1024, 1), delta.repeat(1024, 1))
    assert torch.equal(targets, controller.step(q, delta).repeat(1024, 1))


def test_the_reference_gives_the_same_answers_piece_by_piece(panda):
    controller = Controller(panda, "torch", preset="maniskill_gpu")
    q, delta = robots.near_rest(1000), robots.full_size_deltas(1000)
    targets = controller.step(q.repeat(17, 1), delta.repeat(17, 1))
    assert torch.allclose(targets, controller.step(q, delta).repeat(17, 1), atol=1e-5)


@pytest.mark.parametrize("rows", [3, 33])
def test_rows_can_lie_beyond_32_bit_indices(panda, rows):
    stride = 2**32 // (rows - 1) + 7
    try:
        # Only the pages that are written take memory.
        no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
        memory = mmap.mmap(-1, 4 * stride * rows, mmap.MAP_PRIVATE | no_reserve)
    except OSError:
        pytest.skip("this system does not lend 26 GB of address space")
    q, delta = robots.near_rest(rows), robots.full_size_deltas(rows)
    spread = torch.frombuffer(memory, dtype=torch.float32).as_strided((rows, 7), (stride, 1))
    controller = Controller(panda, "fused")
    assert torch.equal(controller.step(spread.copy_(q), delta), controller.step(q, delta))


@slow
def test_the_generated_step_grows_linearly_with_the_joints(tmp_path):
    def statements(joints):
        path = tmp_path / "snake.urdf"
        path.write_text(robots.snake_urdf(joints))
        program = programs.step(Chain.from_urdf(path, f"l{joints}"))
        return row_function(program, torch.float32).count(";")

    short, medium, long = map(statements, (10, 40, 70))
    assert long - medium == pytest.approx(medium - short, rel=0.05)


def test_python_threads_can_share_a_controller(panda, backend):
    controller = Controller(panda, backend)
    jobs = [(robots.near_rest(rows), robots.full_size_deltas(rows)) for rows in range(500, 532)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda job: controller.step(*job), jobs))
    assert all(torch.equal(result, controller.step(*job)) for result, job in zip(results, jobs))


def step_in_worker(controller, q, delta, answers):
    answers.put(controller.step(q, delta).numpy())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_can_share_a_controller_that_has_used_threads(panda, method):
    controller, context = Controller(panda, "fused"), multiprocessing.get_context(method)
    q, delta = robots.near_rest(4096), robots.full_size_deltas(4096)
    expected, answers = controller.step(q, delta), context.Queue()
    worker = context.Process(target=step_in_worker, args=(controller, q, delta, answers))
    worker.start()
    assert torch.equal(torch.from_numpy(answers.get(timeout=120)), expected)
    worker.join()


RANK = """
import os, sys, torch
from ee_control import Chain, Controller

rank = int(os.environ["LOCAL_RANK"])
if torch.cuda.device_count() >= 2:
    torch.cuda.set_device(rank)
device = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
controller = Controller(Chain.from_urdf(sys.argv[1], "panda_hand_tcp"), "fused", device)
targets = controller.step(*(x.to(device) for x in torch.load("inputs.pt")))
assert targets.device.index in (None, rank)
torch.save(targets.cpu(), f"rank{rank}.pt")
"""


@slow
def test_torchrun_ranks_share_an_empty_kernel_cache(panda, tmp_path, monkeypatch):
    q, delta = robots.near_rest(50), robots.full_size_deltas(50)
    expected = Controller(panda, "torch").step(q, delta)
    torch.save((q, delta), tmp_path / "inputs.pt")
    (tmp_path / "rank.py").write_text(RANK)
    monkeypatch.setenv("EE_CONTROL_CACHE_DIR", str(tmp_path / "cache"))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    local = ["--master_addr=127.0.0.1", f"--master_port={port}"]
    subprocess.run([*torchrun, *local, "rank.py", robots.PANDA_URDF], cwd=tmp_path, check=True)
    for rank in range(2):
        assert torch.allclose(torch.load(tmp_path / f"rank{rank}.pt"), expected, atol=2e-4)
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".bin"}
