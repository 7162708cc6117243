"""Check the caller's tensors, and run a kernel on any batch shape."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ee_control.backends.base import Compiled, Direct, Kernel, Outputs, offered_by
from ee_control.backends.custom_op import Operator
from ee_control.backends.runtime import (
    PLAIN_TYPES,
    check_dense,
    check_writable,
    in_forward_mode_or_torch_func,
    in_memory,
    is_compiling,
    is_transformed,
)
from ee_control.errors import InputError, unknown_choice
from ee_control.program.fields import Numbers, Program, from_source
from ee_control.program.storage import rows_lie_in_memory
from ee_control.robot.chain import Chain


def write(out: Tensor, result: Tensor) -> Tensor:
    """Copies ``result`` into ``out``, which may therefore share memory with any input."""
    _check_like(out, result)
    if is_compiling():
        return out.copy_(torch.ops.ee_control.checked_for(result, out))
    check_writable(out)
    try:
        if out.is_inference():  # As a kernel would write it, in whichever mode.
            with torch.inference_mode():
                return out.copy_(result)
        return out.copy_(result)
    except RuntimeError as problem:
        raise InputError(f"out cannot be written: {problem}") from None


def check_no_gradients(tensors: Iterable[tuple[str, object]]) -> None:
    for name, x in tensors:
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            raise InputError(
                f"{name} requires grad, but a call with out= has no gradient. "
                "Call without out=, or under torch.no_grad()."
            )


def _check_like(out: object, result: Tensor) -> None:
    if not isinstance(out, Tensor):
        raise InputError(f"out must be a torch.Tensor or None, not {type(out).__name__}.")
    if not is_compiling():  # torch 2.0 cannot trace the check.
        check_dense("out", out)
    if out.shape != result.shape:
        raise InputError(
            f"out has shape {tuple(out.shape)}, but must have the result's: {tuple(result.shape)}."
        )
    if out.dtype != result.dtype:
        raise InputError(f"out has dtype {out.dtype}, but must have dtype {result.dtype}.")
    if out.device != result.device:
        raise InputError(f"out is on device {out.device}, but must be on device {result.device}.")


_HALF_DTYPES = (torch.float16, torch.bfloat16)  # What a policy gives under autocast.
_DTYPES = (torch.float32, torch.float64, *_HALF_DTYPES)


class Argument(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """After the batch."""
    meaning: str


class Placement:
    """The device and dtype that an object was built for, and that its inputs must have."""

    def __init__(self, device: str | int | torch.device, dtype: torch.dtype) -> None:
        if dtype not in _DTYPES:
            raise InputError(unknown_choice("dtype", dtype, map(str, _DTYPES)).replace("'", ""))
        try:
            # Making a tensor both tries the device and resolves "cuda" to the current GPU.
            self.device = torch.empty(0, device=device, dtype=dtype).device
        except (RuntimeError, AssertionError, TypeError, ImportError) as problem:
            gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
            raise InputError(
                f"The device {device!r} cannot be used: {str(problem).splitlines()[0]} "
                f"(available here: {', '.join(['cpu', *gpus])})."
            ) from None
        self.dtype = dtype

    def accept(self, x: Tensor, argument: Argument) -> Tensor:
        """``x`` in this dtype. A kernel reads raw memory, so nothing unchecked may pass."""
        name, shape, meaning = argument
        if not isinstance(x, Tensor):
            raise InputError(f"{name} must be a torch.Tensor, not {type(x).__name__}.")
        x = in_memory(name, x)
        if x.ndim < len(shape) or x.shape[x.ndim - len(shape) :] != shape:
            raise InputError(
                f"{name} has shape {tuple(x.shape)}, but must have shape "
                f"(..., {', '.join(map(str, shape))}): {meaning}."
            )
        if x.dtype != self.dtype and x.dtype not in _HALF_DTYPES:
            raise InputError(
                f"{name} has dtype {x.dtype}, but must have dtype {self.dtype}. "
                f"Convert it with .to({self.dtype})."
            )
        if x.device != self.device:
            raise InputError(
                f"{name} is on device {x.device}, but must be on device {self.device}. "
                f"Move it with .to('{self.device}')."
            )
        return x.to(self.dtype)


def joints_argument(chain: Chain) -> Argument:
    if not isinstance(chain, Chain):
        raise InputError(
            f"chain must be a Chain, not {type(chain).__name__}. See Chain.from_urdf(path, tip)."
        )
    names = chain.joint_names
    return Argument("q", (len(names),), f"one position for each of {', '.join(names)}")


def per_env_arguments(program: Program, values: Numbers) -> list[tuple[Argument, Tensor]]:
    """The tensors among ``values``, in the order that the kernel takes them. One that is not a
    ``PerEnv``'s has no axis for the rows."""
    each: list[tuple[str, tuple[int, ...], Any]] = []
    for name, shape, _, kind in from_source(program.inputs, "per_env"):
        if kind == "table":
            each += [(own, x.tensor.shape[1:], x) for own, x in values[name].parts.items()]
        else:
            each.append((name, shape, values[name]))
    return [
        (Argument(f"{name}'s PerEnv", tuple(shape), "the setting's"), getattr(x, "tensor", x))
        for name, shape, x in each
    ]


class _Declining:
    def call(self, q: Tensor, command: Tensor, out: Tensor | None) -> None:
        return None


class Call:
    """A kernel as the user calls it: checked, and on any batch shape."""

    def __init__(
        self,
        compiled: Compiled,
        program: Program,
        values: Numbers,
        placement: Placement,
        *arguments: Argument,
    ) -> None:
        self.program, self.values, self.given = program, values, arguments
        self._kernel = compiled(values)
        self._node, self._placement = Operator(self._kernel, program.outputs), placement
        per_env = per_env_arguments(program, values)
        self._per_env = tuple(tensor for _, tensor in per_env)
        self._arguments = (*arguments, *(argument for argument, _ in per_env))
        self._shapes = [argument.shape for argument in self._arguments]
        self._widths = [x.shape[0] if len(x.shape) == 1 else None for x in arguments]
        self._item_bytes = torch.finfo(placement.dtype).bits // 8
        # While a PerEnv has its first memory and shape, it needs no other check. Holding the
        # storage keeps that memory from being handed out again.
        self._as_built: list[tuple[Tensor, Any, int, Any, int]] = [
            (x, x.shape, x.data_ptr(), x.untyped_storage(), x.untyped_storage().nbytes())
            if placement.accept(x, argument) is x
            and x.ndim > len(argument.shape)
            and type(x) in PLAIN_TYPES
            and not is_transformed()
            else (x, None, 0, None, 0)
            for argument, x in per_env
        ]

    def direct(self) -> Direct:
        """The backend's quicker way to ``first_output``."""
        direct_for = offered_by(self._kernel)
        return _Declining() if direct_for is None else direct_for(self._shapes, self._per_env)

    def first_output(self, q: Tensor, command: Tensor, out: Tensor | None) -> Tensor:
        name = self._node.names[0]
        if out is None:
            return self.run(q, command)[name]
        names = [argument.name for argument in self._arguments]
        check_no_gradients([*zip(names, (q, command, *self._per_env)), ("out", out)])
        return write(out, self.run(q, command)[name])

    def run(self, *inputs: Tensor) -> Outputs:
        if is_compiling():
            if in_forward_mode_or_torch_func():
                return self._run_uncompiled(inputs)
            return self._run_any(self._node.run, inputs)
        # The usual case, plain rows, is told in as few steps as can be.
        dtype, device, rows = self._placement.dtype, self._placement.device, None
        for x, width in zip(inputs, self._widths):
            if type(x) is not Tensor or x.dtype is not dtype or x.device != device:
                break
            try:
                height, columns = x.shape
            except (ValueError, RuntimeError):  # Other axes; or nested, and without a shape.
                break
            if columns != width or (rows is not None and rows != height):
                break
            if not rows_lie_in_memory(x, height, columns, self._item_bytes):
                break
            rows = height
        else:
            for x, shape, address, storage, size in self._as_built:
                if x.shape != shape or shape[0] != rows:
                    break
                if x.data_ptr() != address or storage.nbytes() != size:
                    break
            else:
                return self._kernel(*inputs, *self._per_env)
        return self._run_any(self._kernel, inputs)

    def _run_uncompiled(self, inputs: Sequence[Tensor]) -> Outputs:
        """Breaks the graph, because the operator has no rule but that for reverse mode."""
        outputs: Outputs = torch._dynamo.disable(self._run_any)(self._kernel, inputs)
        return outputs

    def _run_any(self, kernel: Kernel, inputs: Sequence[Tensor]) -> Outputs:
        """Broadcast the inputs' leading axes, and give them to the kernel as rows."""
        given, tensors = len(inputs), (*inputs, *self._per_env)
        inputs = [self._placement.accept(*pair) for pair in zip(tensors, self._arguments)]
        batches = [x.shape[: x.ndim - len(shape)] for x, shape in zip(inputs, self._shapes)]
        try:
            batch = torch.broadcast_shapes(*batches)
        except (RuntimeError, ValueError):
            shapes = " and ".join(
                f"{a.name} has shape {tuple(x.shape)}" for a, x in zip(self._arguments, inputs)
            )
            raise InputError(f"{shapes}, but their batch shapes must match or broadcast.") from None
        rows = [
            x.expand((*batch, *shape)).unsqueeze(0).flatten(0, len(batch))
            for x, shape in zip(inputs, self._shapes)
        ]
        # The kernel has the tips' commands end to end.
        outputs = kernel(*[x.flatten(1) for x in rows[:given]], *rows[given:])
        return {name: y.reshape((*batch, *y.shape[1:])) for name, y in outputs.items()}
