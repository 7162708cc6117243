"""Compile CUDA source with the NVRTC library that torch's CUDA builds bring. Needs no GPU."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ee_control.backends.supervision import run_process
from ee_control.errors import BackendError

APPROXIMATIONS = ("--prec-div=false", "--prec-sqrt=false")
"""In float32, a quotient may then be 2 ulp off, and a root 1. The exact ones take many dependent
instructions, which a warp waits for."""
_SCRIPT = Path(__file__).with_name("nvrtc_process.py")
_SIGNATURES = {
    "nvrtcVersion": (POINTER(c_int), POINTER(c_int)),
    "nvrtcGetNumSupportedArchs": (POINTER(c_int),),
    "nvrtcGetSupportedArchs": (POINTER(c_int),),
}


class Nvrtc:
    """One loaded NVRTC. Architectures are numbers such as 90, for compute capability 9.0."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        for name, argtypes in _SIGNATURES.items():
            getattr(self._library, name).argtypes = argtypes
        self._path = _file_of(self._library.nvrtcVersion)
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
        kind = "CUBIN" if target.startswith("sm_") else "PTX"
        try:
            with tempfile.TemporaryDirectory(prefix="ee_control") as folder:
                Path(folder, "source").write_text(source, encoding="utf-8")
                script = [sys.executable or "python3", "-I", "-S", str(_SCRIPT)]
                arguments = [self._path, folder, kind, f"--gpu-architecture={target}"]
                arguments += [*APPROXIMATIONS, *options]
                environment = {**os.environ, "TMPDIR": folder}
                done = run_process([*script, *arguments], environment, has_children=False)
                if done.returncode == 0:
                    return Path(folder, "image").read_bytes(), done.stdout
        except OSError as problem:
            raise BackendError(f"NVRTC did not run: {problem}. Check TMPDIR.") from None
        raise BackendError(
            f"NVRTC {self.version} failed for {target} with status {done.returncode}: "
            f"{done.stdout[:1000]}{done.stderr[-1000:]}"
        )

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._library, name)(*arguments)
        if status != 0:
            raise BackendError(f"{name} failed with NVRTC status {status}.")


def _file_of(function: Any) -> str:
    """The path of the library that has ``function``. Another process might not find it by name."""
    found = (c_char_p * 4)()  # A Dl_info, which starts with that path.
    if not ctypes.CDLL(None).dladdr(ctypes.cast(function, c_void_p), found):
        raise OSError("dladdr failed")
    return os.path.abspath(os.fsdecode(found[0] or b""))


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
