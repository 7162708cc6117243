"""A controller's call in few Python operations, each of which is a percent or two of a small step.

Shapes and strides are worked out once for each layout of the tensors. Memory is checked in every
call. Whatever is unusual is declined, bad input too, and takes the general way of ``tensors.Call``.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Sequence
from typing import Any, Callable, NamedTuple

import torch
from packaging.version import Version
from torch import Tensor
from torch.autograd import forward_ad

from ee_control.backends.fused.launch import Launch, header, offsets, packed_tail
from ee_control.backends.runtime import (
    PLAIN_TYPES,
    count_dispatch_modes,
    is_dynamo_compiling,
    is_transformed,
    mark_as_written,
)
from ee_control.program.fields import Numbers, Signature, arguments_of
from ee_control.program.storage import lies_in_memory

# The guard is private to torch, and aborts the process where other calls raise. So unlike anything
# else here it is not tried on a torch that is newer than its tests.
_HAS_GUARD = (2, 6) <= Version(torch.__version__).release[:2] <= (2, 13)


def guard_status() -> str:
    """For ``ee-control doctor``."""
    if _HAS_GUARD:
        return "torch's quick check of a call's tensors is on"
    return (
        "torch's quick check of a call's tensors is off, as it is used with 2.6 to 2.13 only. On "
        f"{torch.__version__}, a call for a few rows on a CPU takes about 1.7 times as long."
    )


def description(x: Any) -> Hashable:
    """All that a kernel must know of ``x`` but where its memory is. None if no kernel reads it."""
    if type(x) not in PLAIN_TYPES or x.is_nested or x.layout is not torch.strided:
        return None
    if x.requires_grad or x.is_neg() or x._is_zerotensor():
        return None
    return x.dtype, x.device, x.shape, x.stride(), x.is_inference()


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """The check that ``torch.compile`` makes before it reuses a graph, at a fifth of the cost of
    their descriptions. It also fails inside ``torch.func`` and ``torch.jit.trace``.

    It fails for one tensor given twice, and must never be given one that is nested or has no
    storage.
    """
    if not (_HAS_GUARD and tensors[0].is_cpu):  # A GPU's launch costs far more than it saves.
        return None
    from torch._C._dynamo.guards import TensorGuards

    sizes: Any = [list(x.shape) for x in tensors]  # torch's stub has one list too few.
    strides: Any = [list(x.stride()) for x in tensors]
    return TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


_MOST_LAYOUTS = 256


class _Plan(NamedTuple):
    """For the tensors of one layout."""

    call: Callable[..., Tensor | None]
    is_guarded: bool
    """Whether ``call`` itself can tell them from others."""


class _Rows(NamedTuple):
    """A tensor as a kernel reads it."""

    strides: tuple[int, ...]
    size: int
    """Bytes from its first number to the end of its last."""


class DirectCall:
    """For a program that takes joints, a command and ``per_env``, and gives joints first.

    No kernel reads a row again after it has written that row, so ``out`` may be ``q``.
    """

    def __init__(
        self,
        program: Signature,
        device: torch.device,
        dtype: torch.dtype,
        uniforms: Numbers,
        launch: Launch,
        shapes: Sequence[tuple[int, ...]],
        per_env: Sequence[Tensor],
    ) -> None:
        self._program, self._device, self._dtype, self._launch = program, device, dtype, launch
        self._shapes, self._per_env = shapes, per_env
        self._tail = packed_tail(program, dtype, uniforms, None)
        self._pack = struct.Struct(f"{header(program).format}{len(self._tail)}s").pack
        self._plans: dict[Hashable, _Plan | None] = {}
        self.call: Callable[..., Tensor | None] = self._look_up

    def _look_up(self, q: Tensor, command: Tensor, out: Tensor | None) -> Tensor | None:
        if is_dynamo_compiling() or forward_ad._current_level >= 0:
            return None
        if count_dispatch_modes() or is_transformed():
            return None
        inputs = (q, command, *self._per_env)
        key: list[Hashable] = [out is q, torch.is_inference_mode_enabled()]
        for x in inputs if out is None else (*inputs, out):
            if (described := description(x)) is None:
                return None
            key.append(described)
        for x in self._per_env:
            if not lies_in_memory(x):
                return None
            key.append(x.data_ptr())
        try:
            plan = self._plans[tuple(key)]
        except KeyError:
            if len(self._plans) >= _MOST_LAYOUTS:
                self._plans.clear()
            plan = self._plans[tuple(key)] = self._plan(inputs, out)
        if plan is None:
            return None
        if plan.is_guarded:  # The next call is most likely like this one.
            self.call = plan.call
        return plan.call(q, command, out, True)

    def _plan(self, inputs: Sequence[Tensor], out: Tensor | None) -> _Plan | None:
        """None unless all are right, have one batch shape that is not empty, and need no copy."""
        q, batch, placement = inputs[0], inputs[0].shape[:-1], (self._dtype, self._device)
        found = []
        for x, shape, field in zip(inputs, self._shapes, arguments_of(self._program)):
            if (x.dtype, x.device) != placement or x.shape != (*batch, *shape) or not x.numel():
                return None
            if (rows := _as_rows(x, len(batch), len(field.shape))) is None:
                return None
            found.append(rows)
        if out is not None and not (
            (out.dtype, out.device) == placement and out.shape == q.shape and out.is_contiguous()
        ):
            return None
        distinct = inputs[:2] if out is None or out is q else (*inputs[:2], out)
        guard = guard_for(distinct)
        return _Plan(self._call_for(q, out, found, guard), guard is not None)

    def _call_for(
        self, like_q: Tensor, like_out: Tensor | None, inputs: Sequence[_Rows], guard: Any
    ) -> Callable[..., Tensor | None]:
        """Written out for each tensor, because a function's call costs as much as two checks."""
        ((q_down, q_across), q_size), ((down, across), command_size), *per_env = inputs
        shape, item = like_q.shape, like_q.element_size()
        rows, size = math.prod(shape[:-1]), math.prod(shape) * item
        allocates, is_apart = like_out is None, like_out is not None and like_out is not like_q
        out_type, before = type(None) if allocates else Tensor, -size
        look_up, pack, tail, launch = self._look_up, self._pack, self._tail, self._launch
        empty_like: Any = (
            torch.empty_like if like_q.is_contiguous() else lambda q: q.new_empty(*shape)
        )
        # One allocation takes all the outputs that nobody will read.
        spare_sizes = [rows * y.size * item for y in self._program.outputs[1:]]
        spare_starts, spare_count = offsets(spare_sizes), sum(spare_sizes) // item
        # A plan is for its settings' addresses. Holding their storages keeps those from other use.
        settings: list[Any] = []
        settings_fields: list[int] = []
        for x, (strides, x_size) in zip(self._per_env, per_env):
            memory = x.untyped_storage()
            settings.append((x, x.data_ptr(), x_size, memory, memory.nbytes()))
            settings_fields += (x.data_ptr(), *strides)
        of_settings = tuple({id(x): x for x in self._per_env}.values())
        settings_guard: Any = guard and of_settings and guard_for(of_settings)

        def call(q: Tensor, command: Tensor, out: Any, is_known: bool = False) -> Tensor | None:
            if not (is_known or (type(q) is type(command) is Tensor and type(out) is out_type)):
                return look_up(q, command, out)
            try:
                q_memory, command_memory = q.untyped_storage(), command.untyped_storage()
                if is_apart:
                    out_memory = out.untyped_storage()
            except NotImplementedError:  # It has no storage.
                return None
            if not is_known and (
                q.is_nested
                or command.is_nested
                or not (
                    not out.is_nested and guard(q, command, out)
                    if is_apart
                    else (allocates or out is q) and guard(q, command)
                )
                or forward_ad._current_level >= 0
                or count_dispatch_modes()
            ):
                return look_up(q, command, out)

            # An address that equals its offset is that of a storage with a size but no memory.
            q_at, start = q.data_ptr(), q.storage_offset() * item
            if q_at == start or start + q_size > q_memory.nbytes():
                return None
            command_at, start = command.data_ptr(), command.storage_offset() * item
            if command_at == start or start + command_size > command_memory.nbytes():
                return None
            if allocates:
                out = empty_like(q)
                out_at = out.data_ptr()
            else:
                out_at = q_at
                if is_apart:
                    out_at, start = out.data_ptr(), out.storage_offset() * item
                    if out_at == start or start + size > out_memory.nbytes():
                        return None
                    if before < out_at - q_at < q_size:
                        return None
                if before < out_at - command_at < command_size:
                    return None
                mark_as_written((out,))
            if not (settings or spare_count):
                launch(
                    pack(rows, q_at, q_down, q_across, command_at, down, across, out_at, tail), rows
                )
                return out  # type: ignore[no-any-return]

            try:
                for x, x_at, x_size, memory, has in settings:
                    if x.is_nested or x.data_ptr() != x_at or memory.nbytes() != has:
                        return None if is_known else look_up(q, command, out)
                    if before < out_at - x_at < x_size:
                        return None
            except RuntimeError:  # It has no storage.
                return None
            if settings and not (is_known or settings_guard(*of_settings)):
                return look_up(q, command, out)
            rest: tuple[Any, ...] = (tail,)
            if spare_count:
                if is_dynamo_compiling():  # Where it breaks its graph, it would free ``spare``.
                    return None
                spare = q.new_empty(spare_count)
                rest = (*map(spare.data_ptr().__add__, spare_starts), tail)
            given = rows, q_at, q_down, q_across, command_at, down, across
            launch(pack(*given, *settings_fields, out_at, *rest), rows)
            return out  # type: ignore[no-any-return]

        return call


def _as_rows(x: Tensor, batch_axes: int, row_axes: int) -> _Rows | None:
    """With the batch as one axis, and the rest as ``row_axes``; None if that takes a copy."""
    axes = list(zip(x.shape, x.stride()))
    batch, row = axes[:batch_axes], axes[batch_axes:]
    strides = []
    for group in [batch, *([row] if row_axes == 1 else [[axis] for axis in row])]:
        long = [(length, stride) for length, stride in group if length > 1]
        if any(outer != length * inner for (_, outer), (length, inner) in zip(long, long[1:])):
            return None
        strides.append(long[-1][1] if long else 1)
    last = sum((length - 1) * stride for length, stride in axes)
    return _Rows(tuple(strides), (last + 1) * x.element_size())
