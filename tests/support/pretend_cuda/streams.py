"""``torch.cuda`` for the pretend device: streams, synchronisation and graphs.

Work is done at once, except that a capture only notes its launches and in-place operations. What is
tracked is whether a real GPU would have had to finish it: each stream, and the host, has a vector
clock of the work that it is ordered after.
"""

import itertools
import threading
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

DEVICE = torch.device("cuda", 0)
NAME = "a pretend CUDA device"

_handles, _thread = itertools.count(0, 8), threading.local()
_streams, _host_clock = {}, {}
_state = SimpleNamespace(sync_debug_mode="default", capturing=None)


def _merge(clock, other):
    for handle, count in other.items():
        clock[handle] = max(clock.get(handle, 0), count)


class Stream:
    """As torch's, none is implicitly ordered with the default stream."""

    device = DEVICE

    def __init__(self, device=None):
        self.cuda_stream = next(_handles)
        self._clock = {self.cuda_stream: 0}
        _streams[self.cuda_stream] = self

    def wait_stream(self, other):
        _merge(self._clock, other._clock)

    def synchronize(self):
        if _state.capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        _merge(_host_clock, self._clock)

    def queue(self, what, reads=(), writes=(), again=None):
        """Note work on some ``tensors.Memory``. ``again`` repeats it, for a graph."""
        _merge(self._clock, _host_clock)
        for memory in reads:
            handle, count = memory.last_write
            if self._clock.get(handle, 0) < count:
                raise RuntimeError(
                    f"{what} on stream {self.cuda_stream} reads what stream {handle} may not "
                    "have written yet"
                )
        self._clock[self.cuda_stream] += 1
        for memory in writes:
            memory.last_write = (self.cuda_stream, self._clock[self.cuda_stream])
        if _state.capturing is not None and again is not None:
            if self is not _state.capturing.stream:
                raise RuntimeError(f"{what} is not on the stream that is being captured")
            _state.capturing.work.append(again)


DEFAULT = Stream()


def with_handle(handle):
    return _streams[handle or 0]


def current(device=None):
    return getattr(_thread, "stream", DEFAULT)


@contextmanager
def using(stream):
    before, _thread.stream = current(), stream
    try:
        yield
    finally:
        _thread.stream = before


def make_host_wait(what):
    """What ``torch.cuda.set_sync_debug_mode`` watches for."""
    if _state.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")
    current().synchronize()


def _synchronize(device=None):
    make_host_wait("synchronize")
    for stream in _streams.values():
        stream.synchronize()


def is_capturing():
    return _state.capturing is not None


class _Graph:
    def replay(self):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            for again in self.work:
                again()


@contextmanager
def _capturing(graph, stream=None):
    _synchronize()
    graph.stream, graph.work = stream or Stream(), []
    _state.capturing = graph
    try:
        with using(graph.stream):
            yield
    finally:
        _state.capturing = None
    _synchronize()


def install(patch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": NAME,
        "get_device_capability": (8, 0),
        "default_stream": DEFAULT,
        "device": nullcontext(),
        "is_bf16_supported": True,
        "mem_get_info": (2**33, 2**33),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("set_device", "_sleep", "empty_cache", "reset_peak_memory_stats")),
        **dict.fromkeys(("get_rng_state", "set_rng_state")),
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name, function in {
        "Stream": Stream,
        "ExternalStream": lambda handle, device=None: with_handle(handle),
        "stream": using,
        "current_stream": current,
        "synchronize": _synchronize,
        "CUDAGraph": _Graph,
        "graph": _capturing,
        "is_current_stream_capturing": is_capturing,
        "get_sync_debug_mode": lambda: _state.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(_state, "sync_debug_mode", mode),
    }.items():
        patch.setattr(torch.cuda, name, function)
    # Optimisers ask it about graph capture, and a CUDA build of torch would start its driver.
    patch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: None)
    patch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda _: current().cuda_stream, raising=False
    )
