"""The pretend device's compiler and driver. The product's CUDA source runs on the host."""

import ctypes
import itertools
import os
import tempfile
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from ee_control.backends.fused import cuda, nvrtc
from ee_control.backends.fused.cuda import Driver
from tests.support import recording_driver
from tests.support.pretend_cuda import streams, tensors

_folder = cache(lambda: tempfile.TemporaryDirectory(prefix="pretend_cuda"))


@cache
def _compile(source, target):
    """An image is the path of a library."""
    folder = Path(tempfile.mkdtemp(dir=_folder().name))
    return os.fsencode(recording_driver.compile_for_host(source, folder).path), ""


class _Library:
    """The functions of libcuda that the product calls, in Python."""

    def __init__(self):
        self._kernels = {}
        for name in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxGetCurrent"):
            setattr(self, name, lambda *arguments: 0)
        for name in ("cuGetErrorName", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"):
            setattr(self, name, lambda *arguments: 1)
        # The product sets their argtypes, which a bound method does not take.
        self.cuModuleLoadData = lambda *arguments: self._load(*arguments)
        self.cuModuleGetFunction = lambda *arguments: self._function(*arguments)
        self.cuLaunchKernel = lambda *arguments: self._launch(*arguments)

    def _load(self, module, image):
        kernel = recording_driver.HostKernel(os.fsdecode(image))
        module._obj.value, self._kernels[id(kernel)] = id(kernel), kernel
        return 0

    def _function(self, function, module, name):
        function._obj.value = module.value
        return 0

    def _launch(self, function, blocks, _y, _z, threads, _v, _w, shared, stream, parameters, extra):
        kernel = self._kernels[function.value]
        call = kernel.copy_of_call(parameters)
        reads, writes = ([_memory_at(x) for x in each] for each in kernel.addresses(call))

        def run():
            for address in itertools.chain(*kernel.addresses(call)):
                _memory_at(address)  # A graph may outlive what it reads.
            kernel.run_grid(blocks, threads, ctypes.byref(ctypes.c_char_p(call)))

        streams.with_handle(stream).queue("A kernel", reads, writes, run)
        if not streams.is_capturing():
            run()
        return 0


def _memory_at(address):
    memory = tensors.memory_at(address)
    if memory is None:
        raise RuntimeError("CUDA error: an illegal memory access: the address is not on the device")
    return memory


_DRIVER = Driver(_Library())


def install(patch):
    _folder()  # Now, since programs compile in threads that would each make one.
    compiler = SimpleNamespace(version="pretend", target_for=lambda _: "host", compile=_compile)
    for module in (cuda, nvrtc):
        patch.setattr(module, "load_nvrtc", lambda: compiler)
    # An image is a temporary path here, and must not reach the next run through the cache.
    patch.setattr(cuda, "cached", lambda identity, build: build())
    patch.setattr(cuda, "load_driver", lambda: _DRIVER)
