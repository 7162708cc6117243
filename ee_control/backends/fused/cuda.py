"""Compile a kernel for one GPU, and launch it on torch's current stream there."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from typing import Any, Callable

import torch

from ee_control.backends.fused.nvrtc import APPROXIMATIONS, load_nvrtc
from ee_control.backends.fused.source import ENTRY_POINT, THREADS_PER_BLOCK
from ee_control.cache import cached
from ee_control.errors import BackendError

# The few calls of the CUDA driver that load and launch a kernel. None of them synchronises
# once the kernel is loaded.


_SIGNATURES = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *(c_uint,) * 7, c_void_p, POINTER(c_char_p), c_void_p),
}
_LOCAL_SIZE_BYTES = 3  # Of CUfunction_attribute.
_MULTIPROCESSOR_COUNT, _MAX_THREADS_PER_MULTIPROCESSOR = 16, 39  # Of CUdevice_attribute.


class Driver:
    def __init__(self, library: Any) -> None:
        self._library = library
        for name, argtypes in _SIGNATURES.items():
            getattr(library, name).argtypes = argtypes
        self._call("cuInit", 0)

    def primary_context(self, device_index: int) -> c_void_p:
        """The context that torch's tensors on that device live in."""
        device, context = c_int(), c_void_p()
        self._call("cuDeviceGet", byref(device), device_index)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        return context

    def load(self, context: c_void_p, image: bytes, name: str) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        self._call_in(context, "cuModuleLoadData", byref(module), image)
        self._call_in(context, "cuModuleGetFunction", byref(function), module, name.encode())
        return function

    def launch(
        self, context: c_void_p, function: c_void_p, stream: int, threads: int, argument: bytes
    ) -> None:
        """Queue a kernel whose one parameter is the struct ``argument``; the driver copies it."""
        blocks = (threads + THREADS_PER_BLOCK - 1) // THREADS_PER_BLOCK
        shape = (blocks, 1, 1, THREADS_PER_BLOCK, 1, 1)
        parameters = byref(c_char_p(argument))
        self._call_in(context, "cuLaunchKernel", function, *shape, 0, stream, parameters, None)

    def local_bytes(self, device_index: int, context: c_void_p, function: c_void_p) -> int:
        """The local memory that the driver reserves for a kernel, however small the launch: a
        stack frame for every thread that the device can hold at once."""
        self._library.cuFuncGetAttribute.argtypes = (POINTER(c_int), c_int, c_void_p)
        self._library.cuDeviceGetAttribute.argtypes = (POINTER(c_int), c_int, c_int)
        device, per_thread, processors, threads = c_int(), c_int(), c_int(), c_int()
        self._call_in(context, "cuFuncGetAttribute", byref(per_thread), _LOCAL_SIZE_BYTES, function)
        self._call("cuDeviceGet", byref(device), device_index)
        self._call("cuDeviceGetAttribute", byref(processors), _MULTIPROCESSOR_COUNT, device)
        self._call("cuDeviceGetAttribute", byref(threads), _MAX_THREADS_PER_MULTIPROCESSOR, device)
        return per_thread.value * processors.value * threads.value

    def _call_in(self, context: c_void_p, name: str, *arguments: object) -> None:
        """A new thread has no current context, and the current one may be another device's."""
        current = c_void_p()
        self._call("cuCtxGetCurrent", byref(current))
        if current.value == context.value:
            self._call(name, *arguments)
            return
        self._call("cuCtxPushCurrent_v2", context)
        try:
            self._call(name, *arguments)
        finally:
            self._call("cuCtxPopCurrent_v2", byref(current))

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status != 0:
            text = c_char_p()
            self._library.cuGetErrorName(status, byref(text))
            error = text.value.decode() if text.value else f"status {status}"
            raise BackendError(f"The CUDA driver's {name} failed with {error}.")


@cache
def load_driver() -> Driver:
    try:
        return Driver(ctypes.CDLL("libcuda.so.1"))
    except (OSError, AttributeError) as problem:
        raise BackendError(f"The CUDA driver did not load ({problem}). Install it.") from None


def launcher(source: str, device_index: int) -> Callable[[bytes, int], None]:
    """A function that runs ``source`` on a packed ``ee_call`` with the given number of rows."""
    nvrtc, driver = load_nvrtc(), load_driver()
    major, minor = torch.cuda.get_device_capability(device_index)
    target = nvrtc.target_for(10 * major + minor)
    image = cached(
        (source, "nvrtc", nvrtc.version, target, *APPROXIMATIONS),
        lambda: nvrtc.compile(source, target)[0],
    )
    context, function = _load(driver, device_index, image)
    current_stream = stream_reader()

    def launch(call: bytes, rows: int) -> None:
        driver.launch(context, function, current_stream(device_index), rows, call)

    return launch


@cache
def _load(driver: Driver, device_index: int, image: bytes) -> tuple[c_void_p, c_void_p]:
    """Modules are never unloaded, as a captured CUDA graph may outlive its controller."""
    context = driver.primary_context(device_index)
    return context, driver.load(context, image, ENTRY_POINT)


def stream_reader() -> Callable[[int], int]:
    """A function from a GPU's index to the handle of torch's current stream there."""
    # The private call skips building a Stream object, which costs about as much as the launch.
    return getattr(torch._C, "_cuda_getCurrentRawStream", _current_stream)


def _current_stream(device_index: int) -> int:
    return int(torch.cuda.current_stream(device_index).cuda_stream)
