"""A stand-in for libcuda that records its calls, and can run a CUDA kernel on the host.

Its functions are real C function pointers with the driver's prototypes, so arguments cross the
same ctypes boundary that they would on a GPU machine.
"""

import ctypes
import re
import subprocess
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_uint, c_void_p
from types import SimpleNamespace

# Wider than 32 bits, so that a handle passed as a C int is noticed.
CONTEXT, MODULE, FUNCTION = 0x7C00_0000_0000, 0x7D00_0000_0000, 0x7E00_0000_0000
INVALID_CONTEXT = 201
_ERROR_NAME = b"CUDA_ERROR_FROM_THE_STAND_IN"
_OUT = POINTER(c_void_p)

_HOST_PROLOGUE = """
#include <math.h>
#include <string.h>
#define __device__
#define __global__
#define __shared__ static thread_local
#define __forceinline__ inline
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
static float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }
static int __float_as_int(float x) { int bits; memcpy(&bits, &x, 4); return bits; }
static long long __double_as_longlong(double x) { long long b; memcpy(&b, &x, 8); return b; }

/* The most error that CUDA documents for its approximate quotient and root, to either side. */
static float ee_spoiled(float x, int ulps) {
    int bits = __float_as_int(x);
    return isnormal(x) ? __int_as_float(bits + ((bits * 2654435761u) >> 31 ? ulps : -ulps)) : x;
}
static float ee_quotient(float a, float b) { return ee_spoiled(a / b, 2); }
static double ee_quotient(double a, double b) { return a / b; }
static float ee_root(float x) { return ee_spoiled(sqrtf(x), 1); }
#define sqrtf ee_root
"""
_HOST_EPILOGUE = """
extern "C" void run_grid(unsigned blocks, unsigned threads, void **parameters) {
    ee_call call;
    memcpy(&call, parameters[0], sizeof call);
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) ee_kernel(call);
}
extern "C" const int call_bytes = sizeof(ee_call);
extern "C" void list_addresses(const ee_call *call, const void **reads, const void **writes) {
    for (const ee_input &input : call->input) *reads++ = input.data;
    for (const void *output : call->output) *writes++ = output;
    *reads++ = call->buffers.rows, *reads = call->buffers.positions;
    *writes = call->buffers.targets;
}
"""
_MOST_ADDRESSES = 64


class HostKernel:
    """A CUDA kernel that was compiled for the host."""

    def __init__(self, path):
        self.path, self._library = path, ctypes.CDLL(str(path))
        self.run_grid = self._library.run_grid
        self.run_grid.argtypes = (c_uint, c_uint, c_void_p)

    def copy_of_call(self, parameters):
        """The bytes of the one argument behind ``cuLaunchKernel``'s parameters."""
        size = c_int.in_dll(self._library, "call_bytes").value
        return ctypes.string_at(ctypes.cast(parameters, _OUT)[0], size)

    def addresses(self, call):
        """Those that a launch reads, and those that it writes."""
        lists = [(c_void_p * _MOST_ADDRESSES)() for _ in range(2)]
        self._library.list_addresses(call, *lists)
        return [list(filter(None, each)) for each in lists]


def compile_for_host(cuda_source, folder):
    source, library = folder / "kernel.cpp", folder / "kernel.so"
    cuda_source = re.sub(r"= ([^\s;]+) / ([^\s;]+);", r"= ee_quotient(\1, \2);", cuda_source)
    source.write_text(_HOST_PROLOGUE + cuda_source + _HOST_EPILOGUE)
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", source, "-o", library], check=True)
    return HostKernel(library)


class RecordingDriver:
    """``library`` has the driver's functions. Any that it lacks, such as the ones that
    synchronise or copy, cannot be called."""

    def __init__(self, run_grid):
        self.calls, self.launches, self.images, self.launch_status = [], [], [], 0
        self._run_grid, self._thread = run_grid, threading.local()
        prototypes = {
            "cuInit": (lambda flags: 0, c_uint),
            "cuGetErrorName": (lambda _, out: _put(out, _ERROR_NAME), c_int, POINTER(c_char_p)),
            "cuDeviceGet": (lambda out, index: _put(out, 100 + index), POINTER(c_int), c_int),
            "cuDevicePrimaryCtxRetain": (lambda out, d: _put(out, CONTEXT + d - 100), _OUT, c_int),
            "cuCtxGetCurrent": (lambda out: _put(out, self.contexts[-1]), _OUT),
            "cuCtxPushCurrent_v2": (lambda context: self.contexts.append(context) or 0, c_void_p),
            "cuCtxPopCurrent_v2": (lambda out: _put(out, self.contexts.pop()), _OUT),
            "cuModuleLoadData": (self._load, _OUT, c_void_p),
            "cuModuleGetFunction": (self._function, _OUT, c_void_p, c_char_p),
            "cuLaunchKernel": (self._launch, c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
        }
        self._callbacks = {
            name: CFUNCTYPE(c_int, *types)(self._recorded(name, function))
            for name, (function, *types) in prototypes.items()
        }
        # Like a fresh CDLL's functions, these know no argument types until the product sets them.
        self.library = SimpleNamespace(
            **{name: ctypes.cast(f, CFUNCTYPE(c_int)) for name, f in self._callbacks.items()}
        )

    @property
    def contexts(self):
        """The calling thread's context stack."""
        return vars(self._thread).setdefault("stack", [None])

    def _recorded(self, name, function):
        def call(*arguments):
            self.calls.append(name)
            return function(*arguments)

        return call

    def _load(self, out, image):
        if self.contexts[-1] is None:
            return INVALID_CONTEXT
        self.images.append(ctypes.string_at(image, 4))
        return _put(out, MODULE + self.contexts[-1] - CONTEXT)

    def _function(self, out, module, name):
        return _put(out, FUNCTION + module - MODULE) if name == b"ee_kernel" else 500

    def _launch(self, function, gx, gy, gz, bx, by, bz, shared_bytes, stream, parameters, extra):
        if self.contexts[-1] != CONTEXT + function - FUNCTION:
            return INVALID_CONTEXT
        self.launches.append(
            SimpleNamespace(
                grid=(gx, gy, gz),
                block=(bx, by, bz),
                shared_bytes=shared_bytes,
                stream=stream,
                context=self.contexts[-1],
                extra=extra,
            )
        )
        self._run_grid(gx, bx, parameters)
        return self.launch_status


def _put(out, value):
    out[0] = value
    return 0
