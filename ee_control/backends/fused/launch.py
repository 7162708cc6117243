"""Call a compiled kernel on tensors. For a small batch this Python is most of a step's time."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ee_control.backends.base import JointBuffers, Kernel, Outputs
from ee_control.program.fields import (
    Field,
    Numbers,
    Signature,
    arguments_of,
    from_source,
    uniforms_of,
)

# An ``ee_input`` from a tensor's address and strides, by how many axes one row has.
_INPUT_FORMATS = ("Qq16x", "Qq8xq", "Qqqq")


def macros(program: Signature) -> list[str]:
    inputs, outputs = arguments_of(program), program.outputs
    columns = [max((1, *field.shape[-1:])) for field in inputs]
    flags = [int(field.kind == "flag") for field in outputs]
    return [
        *_macros_of("INPUT", inputs, columns),
        *_macros_of("OUTPUT", outputs, flags),
        f"#define EE_BUFFER_WIDTH {inputs[0].size}",
        f"#define EE_TARGET_WIDTH {min(inputs[0].size, outputs[0].size)}",
        f"#define EE_PARAMETER_COUNT {_parameter_slots(program)}",
        f"#define EE_HAS_TABLES {int(any(field.kind == 'table' for field in inputs))}",
    ]


def _macros_of(side: str, fields: Sequence[Field], details: Sequence[int]) -> list[str]:
    widths = [field.size for field in fields]
    rows = zip(range(len(fields)), offsets(widths), widths, details)
    return [
        f"#define EE_{side}_COUNT {len(fields)}",
        f"#define EE_{side}_WIDTH {sum(widths)}",
        f"#define EE_{side}S(X) " + " ".join("X({}, {}, {}, {})".format(*row) for row in rows),
    ]


def header(program: Signature) -> struct.Struct:
    """What differs per call: rows, each input's address and strides, each output's address."""
    return struct.Struct(header_start(arguments_of(program)).format + "Q" * len(program.outputs))


def header_start(inputs: Sequence[Field]) -> struct.Struct:
    """The header as far as these inputs."""
    return struct.Struct("=q" + "".join(_INPUT_FORMATS[len(field.shape)] for field in inputs))


def packed_tail(
    program: Signature, dtype: torch.dtype, uniforms: Numbers, buffers: JointBuffers | None
) -> bytes:
    """The rest, which is the same in every call."""
    words = 4 + arguments_of(program)[0].size
    fields = [0] * words
    if buffers is not None:
        rows, positions, targets, columns, _ = buffers
        addresses = [0 if x is None else x.data_ptr() for x in (rows, positions, targets)]
        fields = [*addresses, positions.stride(0), *columns]
    values = [
        v for x in uniforms_of(program) if x.size for v in np.reshape(uniforms[x.name], x.size)
    ]
    values += [0.0] * (_parameter_slots(program) - len(values))
    with np.errstate(over="ignore"):
        numbers = np.array(values, np.float64 if dtype == torch.float64 else np.float32)
    return struct.pack(f"={words}Q", *fields) + numbers.tobytes()


def with_tables(launch: Launch, tensors: Sequence[Tensor]) -> Launch:
    """Adds the end of the struct, from what ``shared_tensors`` gave, which it keeps alive."""
    if not tensors:
        return launch
    end = struct.pack("=QQq", *(x.data_ptr() for x in tensors), tensors[1].stride(0))
    return lambda call, rows, _=tensors: launch(call + end, rows)  # type: ignore[misc]


def _parameter_slots(program: Signature) -> int:
    """Even, so that the struct needs no padding, and above zero, as C has no empty arrays."""
    count = sum(field.size for field in uniforms_of(program))
    return max(2, count + count % 2)


def offsets(widths: Sequence[int]) -> list[int]:
    return [0, *accumulate(widths)][:-1]


Launch = Callable[[bytes, int], None]
"""Runs a kernel on a packed ``ee_call`` with the given number of rows."""


def on_tensors(program: Signature, dtype: torch.dtype, uniforms: Numbers, launch: Launch) -> Kernel:
    """Each call packs an argument of its own, so threads can share the kernel."""
    pack, tail = header(program).pack, packed_tail(program, dtype, uniforms, None)
    kinds = [(output.name, output.shape, output.kind == "flag") for output in program.outputs]

    def kernel(*inputs: Tensor) -> Outputs:
        first = inputs[0]
        rows = first.shape[0]
        fields, outputs = [rows], {}
        for x in inputs:
            fields.append(x.data_ptr())
            fields += x.stride()
        for name, shape, is_flag in kinds:
            # torch parses separate lengths much faster than a tuple of them.
            if is_flag:
                y = first.new_empty(rows, *shape, dtype=torch.bool)
            else:
                y = first.new_empty(rows, *shape)
            fields.append(y.data_ptr())
            outputs[name] = y
        if rows:
            launch(pack(*fields) + tail, rows)
        return outputs

    return kernel


def on_buffers(
    program: Signature, uniforms: Numbers, launch: Launch, buffers: JointBuffers
) -> Kernel:
    """All outputs share one allocation, and become tensors only if they are asked for."""
    rows, dtype = len(buffers.rows), buffers.positions.dtype
    pack, tail = header(program).pack, packed_tail(program, dtype, uniforms, buffers)
    sizes = [rows * output.size for output in program.outputs]
    starts, item_bytes = offsets(sizes), buffers.positions.element_size()
    byte_offsets = {y.name: start * item_bytes for y, start in zip(program.outputs, starts)}
    views = {}
    for output, start in zip(program.outputs, starts):
        like = torch.empty(rows, *output.shape, device="meta")
        is_flag = output.kind == "flag"
        first = start * item_bytes if is_flag else start
        views[output.name] = (is_flag, like.shape, like.stride(), first)
    total = sum(sizes)
    per_env = [number for x in buffers.per_env for number in (x.data_ptr(), *x.stride())]
    head = header_start(from_source(program.inputs, "joints", "row"))
    pack_head, unset = head.pack, head.unpack(bytes(head.size))

    @lru_cache(maxsize=16)
    def with_outputs_at(address: int) -> tuple[dict[str, int], bytes]:
        """Their addresses, and the rest of the call. An allocator hands out the same few again."""
        addresses = {name: address + offset for name, offset in byte_offsets.items()}
        return addresses, pack(*unset, *per_env, *addresses.values())[head.size :] + tail

    def kernel(*inputs: Tensor) -> Outputs:
        fields = [rows, 0, 0, 0]
        for x in inputs:
            fields.append(x.data_ptr())
            fields += x.stride()
        # Through ``buffers``, which keeps the tensors behind the packed addresses alive.
        memory = buffers.positions.new_empty(total)
        addresses, rest = with_outputs_at(memory.data_ptr())
        launch(pack_head(*fields) + rest, rows)
        return _Outputs(memory, views, addresses)

    return kernel


class _Outputs(Mapping[str, Tensor]):
    __slots__ = ("_memory", "addresses", "views")

    def __init__(self, memory: Tensor, views: dict[str, Any], addresses: dict[str, int]) -> None:
        self._memory, self.views, self.addresses = memory, views, addresses

    def __len__(self) -> int:
        return len(self.views)

    def __iter__(self) -> Iterator[str]:
        return iter(self.views)

    def __getitem__(self, name: str) -> Tensor:
        is_flag, *place = self.views[name]
        if is_flag:  # A copy, because torch.save refuses two dtypes in one allocation.
            return self._memory.view(torch.bool).as_strided(*place).clone()
        return self._memory.as_strided(*place)


class _Unread:
    """What a launch asks of an input."""

    __slots__ = ("_address", "_strides")

    def __init__(self, address: int, strides: tuple[int, ...]) -> None:
        self._address, self._strides = address, strides

    def data_ptr(self) -> int:
        return self._address

    def stride(self) -> tuple[int, ...]:
        return self._strides


def as_next_input(outputs: Outputs, name: str) -> Any:
    """A real-valued output for the same kernel to read, sooner than a tensor could be made of it.

    The caller keeps ``outputs`` alive until then.
    """
    if type(outputs) is not _Outputs:
        return outputs[name]
    return _Unread(outputs.addresses[name], outputs.views[name][2])
