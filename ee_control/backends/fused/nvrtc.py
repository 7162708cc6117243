"""Compile CUDA source with the NVRTC library that torch's CUDA builds bring. Needs no GPU."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

import torch

from ee_control.errors import BackendError

_SIGNATURES = {
    "nvrtcVersion": (POINTER(c_int), POINTER(c_int)),
    "nvrtcGetNumSupportedArchs": (POINTER(c_int),),
    "nvrtcGetSupportedArchs": (POINTER(c_int),),
    "nvrtcCreateProgram": (POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p),
    "nvrtcCompileProgram": (c_void_p, c_int, POINTER(c_char_p)),
    "nvrtcDestroyProgram": (POINTER(c_void_p),),
    **{f"nvrtcGet{x}Size": (c_void_p, POINTER(c_size_t)) for x in ("ProgramLog", "CUBIN", "PTX")},
    **{f"nvrtcGet{x}": (c_void_p, c_char_p) for x in ("ProgramLog", "CUBIN", "PTX")},
}


class Nvrtc:
    """One loaded NVRTC. Architectures are numbers such as 90, for compute capability 9.0."""

    def __init__(self, path: str) -> None:
        # NVRTC opens its builtins by bare name, which finds a wheel's copy only once it is loaded.
        if os.path.isabs(path):
            for builtins in sorted(Path(path).parent.glob("libnvrtc-builtins.so.*")):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)
        for name, argtypes in _SIGNATURES.items():
            getattr(self._library, name).argtypes = argtypes
        major, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(major), byref(minor))
        self.version = f"{major.value}.{minor.value}"
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        architectures = (c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", architectures)
        self.architectures: list[int] = list(architectures)

    def target_for(self, architecture: int) -> str:
        """Machine code if this NVRTC knows the GPU; else PTX, for the driver to finish."""
        if architecture in self.architectures:
            return f"sm_{architecture}"
        older = [known for known in self.architectures if known < architecture]
        if not older:
            raise BackendError(
                f"NVRTC {self.version} cannot compile for sm_{architecture}; its oldest target is "
                f"sm_{min(self.architectures)}. Install a torch build for an older CUDA."
            )
        return f"compute_{max(older)}"

    def compile(self, source: str, target: str, options: Sequence[str] = ()) -> tuple[bytes, str]:
        """The image for ``cuModuleLoadData``, and the compiler's log."""
        program = c_void_p()
        self._call("nvrtcCreateProgram", byref(program), source.encode(), b"ee.cu", 0, None, None)
        try:
            words = [word.encode() for word in (f"--gpu-architecture={target}", *options)]
            arguments = (program, len(words), (c_char_p * len(words))(*words))
            # NVRTC 12.4 leaves its thread in the C locale, where Python's open() reads only ASCII.
            with ThreadPoolExecutor(1) as thread:
                status = thread.submit(self._library.nvrtcCompileProgram, *arguments).result()
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if status != 0:
                raise BackendError(f"NVRTC {self.version} failed for {target}: {log[:1000]}")
            return self._fetch(program, "CUBIN" if target.startswith("sm_") else "PTX"), log
        finally:
            self._call("nvrtcDestroyProgram", byref(program))

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status != 0:
            raise BackendError(f"{name} failed with NVRTC status {status}.")


@cache
def load_nvrtc() -> Nvrtc:
    for path in _candidates():
        try:
            return Nvrtc(path)
        except (OSError, AttributeError):
            continue
    raise BackendError(
        "NVRTC (libnvrtc) was not found. It comes with torch's CUDA wheels: reinstall torch, "
        "or put a CUDA toolkit's lib directory on LD_LIBRARY_PATH."
    )


def _candidates() -> Iterator[str]:
    """Those of torch's own CUDA version only, if it has one: the driver may know no newer."""
    for major in [torch.version.cuda.split(".")[0]] if torch.version.cuda else ["13", "12", "11"]:
        name = "libnvrtc.so.11.2" if major == "11" else f"libnvrtc.so.{major}"
        torch_lib = Path(torch.__file__).parent / "lib"
        wheels = (f"nvidia/cu{major}/lib", "nvidia/cuda_nvrtc/lib")
        folders = [Path(entry, wheel) for entry in sys.path for wheel in wheels]
        for folder in [*folders, torch_lib, Path(sys.base_prefix, "lib")]:
            # Some torch wheels carry it with a hash in its name.
            for pattern in (name, name.replace("libnvrtc", "libnvrtc-????????")):
                found = (
                    path for path in sorted(folder.glob(pattern)) if "builtins" not in path.name
                )
                yield from (str(path.absolute()) for path in found)
        yield name
