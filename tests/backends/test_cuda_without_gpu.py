"""The CUDA source through the real NVRTC, and its launch through a recording driver."""

import locale
import math
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from benchmarks.reference import Reference, landed
from ee_control import EEControlError, PerEnv
from ee_control.backends import eager
from ee_control.backends.base import JointBuffers
from ee_control.backends.fused import cuda, launch
from ee_control.backends.fused.cuda import Driver
from ee_control.backends.fused.nvrtc import load_nvrtc
from ee_control.backends.fused.source import Reversed, kernel_source, row_function
from ee_control.control.actions import TO_POSE, Command
from ee_control.mechanics.kinematics import JacobianProgram, PoseProgram
from tests.support import recording_driver, robots
from tests.support.programs import step, step_and_values
from tests.support.recording_driver import CONTEXT

STREAM = 0x7F00_0000_0000
STOCKS_GPU, STOCKS_CPU = {"preset": "maniskill_gpu"}, {"preset": "maniskill_cpu"}
PER_ENV = {"tool_offset": PerEnv(torch.zeros(2, 7)), "workspace": PerEnv(torch.zeros(2, 2, 3))}
IN_MANISKILL = Command("target", "tool", "euler_XYZ", clip="norm")
PROGRAMS = {
    "pose": PoseProgram,
    "jacobian": JacobianProgram,
    "step": step,
    "single step": lambda chain: step(chain, Command(rotation="euler_XYZ"), STOCKS_GPU),
    "closed loop": lambda chain: step(chain, IN_MANISKILL, STOCKS_CPU, report="state"),
    "solve": lambda chain: step(chain, TO_POSE, report="solution"),
    "everything": lambda chain: step(chain, IN_MANISKILL, locked=1, alpha=0.5, report="state"),
    "per environment": lambda chain: step(chain, settings=PER_ENV),
}


@pytest.fixture(scope="module")
def nvrtc():
    try:
        return load_nvrtc()
    except EEControlError:
        if os.environ.get("EE_CONTROL_TEST_NVRTC"):
            raise
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", PROGRAMS)
def test_nvrtc_compiles_the_body_that_the_cpu_runs(nvrtc, panda, name, dtype):
    program = PROGRAMS[name](panda)
    source = kernel_source(program, dtype, "cuda")
    assert row_function(program, dtype) in source
    on_gpu, on_cpu = (
        set(re.findall(r"const \w+ v\d+ = .*", row_function(program, dtype, target)))
        for target in ("cuda", "cpu")
    )
    assert on_gpu and on_gpu <= on_cpu
    image, _ = nvrtc.compile(source, nvrtc.target_for(80))
    assert image.startswith(b"\x7fELF")


@pytest.mark.parametrize("name", PROGRAMS)
def test_float32_kernels_use_no_doubles_and_no_local_arrays(nvrtc, panda, name):
    ptx, _ = nvrtc.compile(
        kernel_source(PROGRAMS[name](panda), torch.float32, "cuda"), "compute_80"
    )
    assert b".entry ee_kernel" in ptx
    assert b".f64" not in ptx
    assert b".local" not in ptx


@pytest.mark.parametrize("name", ["step", "solve"])
def test_the_implicit_backward_kernel_uses_no_local_memory_on_an_h100(nvrtc, panda, name):
    if nvrtc.target_for(90) != "sm_90":
        pytest.skip(f"NVRTC {nvrtc.version} does not know sm_90")
    source = kernel_source(Reversed(PROGRAMS[name](panda).linear_part), torch.float32, "cuda")
    _, log = nvrtc.compile(source, "sm_90", ["--ptxas-options=--verbose"])
    assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_a_reason(nvrtc):
    assert nvrtc.target_for(990) == f"compute_{max(nvrtc.architectures)}"
    with pytest.raises(EEControlError, match="cannot compile for sm_20"):
        nvrtc.target_for(20)


def test_compiling_leaves_the_locale_alone(nvrtc, panda):
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    nvrtc.compile(kernel_source(PoseProgram(panda), torch.float32, "cuda"), "sm_80")
    assert locale.nl_langinfo(locale.CODESET) == "UTF-8"


def test_a_failed_compile_carries_the_log(nvrtc):
    with pytest.raises(EEControlError, match="no_such_type"):
        nvrtc.compile("no_such_type x;", "sm_80")


@pytest.fixture(scope="module")
def on_host(panda, tmp_path_factory):
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler, to run the CUDA source on the host")
    program = step(panda, report="solution")
    source = kernel_source(program, torch.float32, "cuda")
    return program, source, recording_driver.compile_for_host(source, tmp_path_factory.mktemp("cu"))


@pytest.fixture
def gpu(nvrtc, on_host, monkeypatch):
    """The product's CUDA path for device 1, given host tensors and the recording driver."""
    program, source, kernel = on_host
    recorder, streams = recording_driver.RecordingDriver(kernel.run_grid), {0: 0, 1: STREAM}
    driver = Driver(recorder.library)
    monkeypatch.setattr(cuda, "load_driver", lambda: driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", {1: (8, 0)}.get)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", streams.get, raising=False)
    values = step_and_values(program.arm.chain)[1]
    reference = eager.compile_program(program, torch.device("cpu"), torch.float32)(values)
    launcher = cuda.launcher(source, 1)
    recorder.calls.clear()
    return SimpleNamespace(
        kernel=launch.on_tensors(program, torch.float32, values, launcher),
        on_buffers=lambda buffers: launch.on_buffers(program, values, launcher, buffers),
        reference=reference,
        driver=recorder,
        streams=streams,
    )


def commands(rows=3):
    return robots.near_rest(rows), robots.full_size_deltas(rows)


def test_commands_land_with_the_approximate_quotient_and_root(gpu, on_host, panda):
    assert (on_host[2].path.with_suffix(".cpp")).read_text().count("ee_quotient(") > 20
    reference, q = Reference(robots.PANDA_URDF, panda), robots.anywhere(panda, 5000)
    other = (q + 0.05 * torch.randn_like(q)).clamp(*robots.limits(panda))
    targets = gpu.kernel(q, reference.delta(q, other))["q_target"]
    assert landed(*reference.errors(targets, reference.pose(other))).mean() >= 0.999
    assert torch.equal(gpu.kernel(q, torch.zeros(5000, 6))["q_target"], q)


@pytest.mark.parametrize("rows", [1, 64, 130])
def test_one_launch_carries_the_right_arguments(gpu, rows):
    q, delta = commands(rows)
    delta[rows // 2 :: 64, 0] = math.nan
    gpu.driver.contexts.append(CONTEXT + 1)
    results = gpu.kernel(q.T.contiguous().T, torch.cat([q, delta], dim=1)[:, 7:])
    assert gpu.driver.images == [b"\x7fELF"]
    assert gpu.driver.calls == ["cuCtxGetCurrent", "cuLaunchKernel"]
    (made,) = gpu.driver.launches
    assert (made.grid, made.block) == ((math.ceil(rows / 64), 1, 1), (64, 1, 1))
    assert (made.shared_bytes, made.extra) == (0, None)
    torch.testing.assert_close(results, gpu.reference(q, delta), rtol=0, atol=2e-4, equal_nan=True)


def test_a_launch_reads_and_writes_a_simulators_buffers(gpu):
    q, delta = commands(70)
    rows, columns = torch.randperm(90)[:70], (8, 0, 1, 2, 4, 3, 6)
    positions, targets = torch.full((2, 90, 11), math.nan)
    expected = targets.clone()
    cells = rows[:, None], torch.tensor(columns)
    positions[cells], expected[cells] = q, gpu.reference(q, delta)["q_target"]
    outputs = gpu.on_buffers(JointBuffers(rows, positions, targets, columns))(delta)
    assert len(gpu.driver.launches) == 1
    torch.testing.assert_close(targets, expected, rtol=0, atol=2e-4, equal_nan=True)
    torch.testing.assert_close(dict(outputs), gpu.reference(q, delta), rtol=0, atol=2e-4)


def test_an_empty_batch_launches_nothing(gpu):
    assert gpu.kernel(*commands(0))["q_target"].shape == (0, 7)
    assert gpu.driver.calls == []


def test_each_launch_takes_the_current_stream_of_the_tensors_device(gpu):
    for stream in (STREAM, STREAM + 8, 0):
        gpu.streams[1] = stream
        gpu.kernel(*commands())
    assert [made.stream for made in gpu.driver.launches] == [STREAM, STREAM + 8, None]


def test_another_devices_context_is_set_aside_and_restored(gpu):
    gpu.driver.contexts.append(CONTEXT)
    gpu.kernel(*commands())
    assert gpu.driver.launches[0].context == CONTEXT + 1
    assert gpu.driver.contexts == [None, CONTEXT]


def test_a_new_thread_needs_no_context_of_its_own(gpu):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gpu.kernel, *commands()).result()
        assert pool.submit(lambda: gpu.driver.contexts).result() == [None]
    assert gpu.driver.launches[0].context == CONTEXT + 1


def test_a_failed_launch_raises_and_restores_the_context(gpu):
    gpu.driver.launch_status = 701
    with pytest.raises(EEControlError, match=r"cuLaunchKernel.*CUDA_ERROR_FROM_THE_STAND_IN"):
        gpu.kernel(*commands())
    assert gpu.driver.contexts == [None]
