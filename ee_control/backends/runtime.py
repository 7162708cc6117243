"""What torch is doing around a call, and whether a kernel could read a tensor in that mode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Callable

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ee_control.errors import InputError
from ee_control.program.storage import check_storage, lies_in_memory

# torch is removing torch.jit, piece by piece.
in_jit_trace: Callable[[], bool] = getattr(torch._C, "_is_tracing", lambda: False)
in_torch_func: Callable[[], bool] = torch._C._are_functorch_transforms_active
count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
_COMPILER_SEES_TORCH_FUNC = torch.__version__ >= "2.6"
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_TRACING_MODES = ("ProxyTorchDispatchMode", "FakeTensorMode")


def is_transformed() -> bool:
    """Whether tensors may be stand-ins, as under ``torch.func``, ``torch.jit`` or ``make_fx``."""
    return in_torch_func() or in_jit_trace() or (count_dispatch_modes() > 0 and is_traced())


def is_traced() -> bool:
    """Whether even their sizes may be."""
    return in_jit_trace() or any(
        type(mode).__name__ in _TRACING_MODES for mode in _get_current_dispatch_mode_stack()
    )


def in_forward_mode_or_torch_func() -> bool:
    """For ``torch.compile`` to trace. Where it cannot see ``torch.func``, that raises by itself."""
    if forward_ad._current_level >= 0:
        return True
    return _COMPILER_SEES_TORCH_FUNC and torch._C._are_functorch_transforms_active()


def hides_from_native_code(*inputs: torch.Tensor) -> bool:
    """Whether reading raw memory behind torch's back would lose more than a backward pass: a
    forward derivative, a trace, a subclass's meaning, or the sign of a lazily negated view."""
    for x in inputs:
        if type(x) not in PLAIN_TYPES or x.is_neg():
            return True
    return forward_ad._current_level >= 0 or is_transformed()


def needs_torch(*inputs: torch.Tensor) -> bool:
    """Whether it would lose anything at all."""
    # One loop, as this runs in every call.
    for x in inputs:
        if (
            type(x) not in PLAIN_TYPES
            or x.is_neg()
            or (x.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return forward_ad._current_level >= 0 or is_transformed()


def _write_nothing_into(tensors: tuple[torch.Tensor]) -> None:
    if not tensors[0].is_inference():
        tensors[0].detach()[:0].zero_()


mark_as_written: Callable[[tuple[torch.Tensor]], None] = (
    torch._C._increment_version if torch.__version__ >= "2.6" else _write_nothing_into
)
"""Tells autograd that a tensor which it may have saved has been written behind torch's back."""


@contextmanager
def outside_transforms() -> Iterator[None]:
    """For making tensors that outlive the call, and must work in whichever mode comes next."""
    with guarded(torch._C._DisableFuncTorch), torch.inference_mode(False):
        yield


@contextmanager
def guarded(guard_class: Callable[[], Any]) -> Iterator[None]:
    """In torch 2.0 a guard is no context manager, and acts for as long as it lives."""
    guard = guard_class()
    try:
        with guard if hasattr(guard, "__enter__") else nullcontext():
            yield
    finally:
        del guard


# Whether torch.compile is tracing the caller. It knows these functions, and takes them for true.
is_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_compiling", None
) or (torch._utils.is_compiling)
# Quicker, but it may be false under torch.export, where no tensor is a plain one.
is_dynamo_compiling: Callable[[], bool] = getattr(
    getattr(torch, "compiler", None), "is_dynamo_compiling", is_compiling
)


def in_memory(name: str, x: Tensor) -> Tensor:
    """``x``, or a copy if it has values but no memory. Raises if it is not dense, or was freed."""
    if is_compiling():
        return x  # The compiled graph's operator checks the real tensor.
    check_dense(name, x)
    is_plain = type(x) in PLAIN_TYPES and not is_transformed()
    if is_plain and lies_in_memory(x):
        return x
    check_not_freed(name, x)
    if not (is_plain and (x.is_cpu or x.is_cuda) and x.numel()):
        return x  # No kernel will read its address.
    if x._is_zerotensor() or _functorch.is_gradtrackingtensor(x):
        return x.clone()
    raise InputError(
        f"{name} has no memory of its own, like a tensor kept from inside torch.vmap. "
        "Give an ordinary tensor."
    )


def check_dense(name: str, x: Tensor) -> None:
    if x.is_nested or x.layout != torch.strided:
        kind, remedy = (
            ("is a nested tensor", "Join its parts with torch.stack(x.unbind())")
            if x.is_nested
            else (f"has the layout {x.layout}", "Convert it with .to_dense()")
        )
        raise InputError(f"{name} {kind}, but must be a dense tensor. {remedy}.")


def check_writable(out: Tensor) -> None:
    """Raises unless each number has a place of its own in memory."""
    if in_memory("out", out) is not out:
        raise InputError(
            "out has no memory of its own, like autograd's zeros. Give an ordinary tensor."
        )
    if is_traced() or out.is_contiguous():
        return
    span = 1
    for stride, length in sorted(zip(out.stride(), out.shape)):
        if length > 1 and stride < span:
            raise InputError(
                f"out has shape {tuple(out.shape)} and strides {out.stride()}, so its numbers may "
                "share memory, as those of an expanded tensor do. Give a contiguous one."
            )
        span += (length - 1) * stride


def check_not_freed(name: str, x: Tensor) -> None:
    """Lets every other unusual tensor pass."""
    if not (is_compiling() or is_traced()):
        check_storage(name, x)


def check_cotangents(cotangents: Sequence[Tensor | None]) -> None:
    for x in cotangents:
        if x is not None:
            check_not_freed("The gradient of an output", x)
