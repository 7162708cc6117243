"""The local memory that the CUDA driver reserves, through a recording driver."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_int, c_void_p

import pytest
import torch

from benchmarks import memory
from ee_control import EEControlError
from ee_control.backends.fused import cuda
from ee_control.backends.fused.cuda import Driver
from tests.support.recording_driver import CONTEXT, FUNCTION, INVALID_CONTEXT, RecordingDriver

# By the numbers of cuda.h: an H100's multiprocessors, and the threads that each holds.
DEVICE_ATTRIBUTES = {16: 132, 39: 2048}
LOCAL_SIZE_BYTES, INVALID_VALUE = 3, 1
FRAMES = {FUNCTION + 1: 1300, FUNCTION + 2: 4600, FUNCTION + 3: 0}


@pytest.fixture
def driver(monkeypatch):
    recorder = RecordingDriver(lambda *launch: None)

    def of_function(out, attribute, function):
        if recorder.contexts[-1] != CONTEXT + 1:
            return INVALID_CONTEXT
        out[0] = FRAMES.get(function, -1)
        return 0 if attribute == LOCAL_SIZE_BYTES and function in FRAMES else INVALID_VALUE

    def of_device(out, attribute, device):
        out[0] = DEVICE_ATTRIBUTES[attribute]
        return 0 if device == 101 else INVALID_VALUE

    callbacks = {
        "cuFuncGetAttribute": CFUNCTYPE(c_int, POINTER(c_int), c_int, c_void_p)(of_function),
        "cuDeviceGetAttribute": CFUNCTYPE(c_int, POINTER(c_int), c_int, c_int)(of_device),
        "cuLaunchKernel": CFUNCTYPE(c_int)(lambda: 0),
    }
    for name, callback in callbacks.items():
        setattr(recorder.library, name, ctypes.cast(callback, CFUNCTYPE(c_int)))
    driver = Driver(recorder.library)
    monkeypatch.setattr(cuda, "load_driver", lambda: driver)
    yield driver
    assert recorder.contexts == [None]


def reserved_for(driver, *functions):
    with memory.watch_local(torch.device("cuda", 1)) as reserved:
        for function in functions:
            driver.launch(c_void_p(CONTEXT + 1), c_void_p(FUNCTION + function), 0, 16, b"")
    return reserved()


@pytest.mark.parametrize(
    ("functions", "per_thread"), [((), 0), ((3,), 0), ((1,), 1300), ((1, 2, 3, 1), 4600)]
)
def test_the_largest_frame_counts_for_every_resident_thread(driver, functions, per_thread):
    assert reserved_for(driver, *functions) == per_thread * 132 * 2048


def test_an_earlier_contenders_kernel_does_not_count(driver):
    assert reserved_for(driver, 2) > reserved_for(driver, 1)


def test_a_refused_query_raises(driver):
    with pytest.raises(EEControlError, match="cuFuncGetAttribute"):
        reserved_for(driver, 9)
