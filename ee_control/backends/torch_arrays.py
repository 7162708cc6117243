"""``Arrays`` on tensors whose last axis is the batch.

Every operation thus runs along contiguous rows. There is no matrix product, which also keeps TF32
and autocast from lowering the precision.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ee_control.backends import contacts, tables
from ee_control.backends.runtime import is_transformed, outside_transforms
from ee_control.program.arrays import (
    Array,
    CapturedValue,
    Invariants,
    Results,
    State,
    arrays_in,
    map_arrays,
)
from ee_control.program.tables import Header, World


class AsyncStopFlag:
    """The GPU reports into host memory when it gets that far, and the host reads what is there.

    Launching takes longer than running, so the news is usually one pass old. Late news costs only
    time, as a pass changes nothing in a finished row.
    """

    def __init__(self) -> None:
        self._any_active = _flag_that_a_gpu_can_write()

    def all_finished(self, active: Tensor) -> bool:
        """Whether this pass's ``(rows,)`` flags, or an earlier one's, are known to be all clear."""
        self._any_active.copy_(active.any(), non_blocking=True)
        return not self._any_active.tolist()


def stop_flag_for(arrays: Sequence[Tensor]) -> AsyncStopFlag | None:
    """None where the number of passes must not depend on timing: a CUDA graph would keep it for
    good, and checkpointing needs autograd to save the same tensors twice."""
    if is_transformed() or any(x.requires_grad for x in arrays):
        return None
    return AsyncStopFlag() if _runs_now(arrays[0].device) else None


def _runs_now(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def _flag_that_a_gpu_can_write() -> Tensor:
    """torch does not hand pinned memory out again while a copy into it is under way."""
    return torch.ones((), dtype=torch.bool, device="cpu").pin_memory()


# Forms of the costliest operations for many rows on a CPU, where no gradient is recorded.
#
# There, an operation's time is the memory that it writes. These make more calls than the forms in
# ``torch_arrays``, and write into one result. The last axis is the batch.


def dot(a: Tensor, b: Tensor, axis: int) -> Tensor:
    first, *others = zip(*(x.unbind(axis) for x in torch.broadcast_tensors(a, b)))
    total: Tensor = first[0] * first[1]
    for pair in others:
        total.addcmul_(*pair)
    return total


def cross(a: Tensor, b: Tensor, axis: int) -> Tensor:
    product = a.new_empty(torch.broadcast_shapes(a.shape, b.shape))
    these, those = a.unbind(axis), b.unbind(axis)
    for i, part in enumerate(product.unbind(axis)):
        torch.mul(these[i - 2], those[i - 1], out=part)
        part.addcmul_(these[i - 1], those[i - 2], value=-1)
    return product


def eliminated(system: Tensor, least_pivots: Tensor) -> Tensor:
    """The ``(M,)`` solution of an ``(M, M + 1)`` system, which it overwrites: Gauss-Jordan."""
    for index, least in enumerate(least_pivots):
        column, rest = system.narrow(1, index, 1), system[:, index + 1 :]
        row = rest[index] / column[index].clamp(min=least)
        rest.addcmul_(column, row, value=-1)[index] = row
    return system[:, -1]


# Below this, an operation costs the same however many rows it has.
_FEW_ROWS = 128
_MANY_ROWS = 1024  # From here on, ``torch_in_place`` is quicker.
_checks_loops = ContextVar("checks_loops", default=False)
is_checking_loops = _checks_loops.get


class TorchArrays:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.eps = torch.finfo(dtype).eps
        self._device, self._dtype, self._on_cpu = device, dtype, device.type == "cpu"
        # Kept, because copying a constant to a GPU waits for the stream.
        self._uploaded: dict[tuple[Any, torch.dtype], Tensor] = {}
        self._flags: dict[tuple[bool, tuple[int, ...]], Tensor] = {}
        self._never_set: set[int] = set()  # The identities of those that are False.

    def constant(self, values: Any) -> Tensor:
        if isinstance(values, np.ndarray):
            return self._upload(values, self._dtype)
        tensor = self._uploaded.get((values, self._dtype))
        return self._kept(values, self._dtype) if tensor is None else tensor

    def flags(self, value: bool, shape: tuple[int, ...] = ()) -> Tensor:
        flags = self._flags.get((value, shape))
        if flags is None:
            with outside_transforms():
                flags = self._kept(value, torch.bool).expand(*shape, 1)
            if type(flags) is Tensor:
                flags = self._flags.setdefault((value, shape), flags)
                self._never_set.update([] if value else [id(flags)])
        return flags

    def _kept(self, values: Any, dtype: torch.dtype) -> Tensor:
        tensor = self._uploaded.get((values, dtype))
        if tensor is None:
            tensor = self._upload(np.asarray(values), dtype)
            if type(tensor) is Tensor:  # Not a tracer's stand-in.
                self._uploaded[values, dtype] = tensor
        return tensor

    def _upload(self, array: Any, dtype: torch.dtype) -> Tensor:
        shaped = array if dtype == torch.int64 else array[..., None]
        with outside_transforms():
            return torch.tensor(shaped.tolist(), dtype=dtype, device=self._device)

    def take(self, x: Tensor, indices: tuple[int, ...], axis: int = 0) -> Tensor:
        return x.index_select(axis, self._kept(indices, torch.int64))

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.reshape(*shape, x.shape[-1])

    def flatten(self, x: Tensor) -> Tensor:
        return x.unsqueeze(0).flatten(0, -2)

    def stack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(_same_batch(parts))

    def concat(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(_same_batch(parts), axis)

    def transpose(self, matrix: Tensor) -> Tensor:
        return matrix.transpose(0, 1)

    def sum(self, x: Tensor, axis: int = 0) -> Tensor:
        return x.sum(axis)

    def smallest(self, x: Tensor) -> Tensor:
        return x.amin(0)

    def largest(self, x: Tensor) -> Tensor:
        return x.amax(0)

    def any(self, flags: Tensor) -> Tensor:
        return flags.any(0)

    def add_product(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.addcmul(x, a, b)

    def dot(self, a: Tensor, b: Tensor, axis: int = 0) -> Tensor:
        if self._works_in_place(a, b):
            return dot(a, b, axis)
        return (a * b).sum(axis)

    def cross(self, a: Tensor, b: Tensor, axis: int = 0) -> Tensor:
        if self._works_in_place(a, b):
            return cross(a, b, axis)
        product: Tensor = torch.linalg.cross(*_same_batch([a, b]), dim=axis)
        return product

    def row_of_largest_diagonal(self, matrix: Tensor) -> Tensor:
        best = matrix.diagonal().max(1).indices
        return matrix.gather(0, best.expand(1, len(matrix), len(best)))[0]

    def solve_damped(self, gram: Tensor, damping: Tensor, rhs: Tensor) -> Tensor:
        size = rhs.shape[0]
        matrix = torch.addcmul(gram, self.constant(_identity_rows(size)), damping)
        # Not for gradients: its backward pass multiplies matrices, which autocast would degrade.
        if rhs.shape[-1] < _FEW_ROWS and torch.is_inference_mode_enabled() and self._may_look():
            factor, failed = torch.linalg.cholesky_ex(matrix.permute(2, 0, 1))
            if not failed.any():
                return torch.cholesky_solve(rhs.T.unsqueeze(2), factor).squeeze(2).T

        # Gaussian elimination, written out because torch's batched solvers are slow on many rows
        # and may synchronise with the host.
        system = self.concat([matrix, rhs.unsqueeze(1)], axis=1)
        if self._works_in_place(gram, rhs):
            return eliminated(system, damping)
        # Under the rows [-I 0] it leaves the solution, which takes fewer calls than substituting.
        system = self.concat([system, self.constant(_minus_identity_and_zeros(size))])
        for least in damping:
            row, rest = system[0], system[1:]
            scaled = row[1:] / row[0].clamp(min=least)
            system = torch.addcmul(rest[:, 1:], rest[:, :1], scaled, value=-1)
        return system[:, 0]

    def where(self, flag: Tensor, if_true: Array, if_false: Array) -> Tensor:
        return torch.where(flag, self._tensor(if_true), self._tensor(if_false))

    def _tensor(self, x: Array) -> Tensor:
        return x if isinstance(x, Tensor) else self.constant(x)

    def less(self, a: Array, b: Array) -> Array:
        return torch.lt(a, b)

    def less_equal(self, a: Array, b: Array) -> Array:
        return a <= b

    def not_equal(self, a: Array, b: Array) -> Array:
        return a != b

    def minimum(self, x: Tensor, bound: Array) -> Tensor:
        return x.clamp(max=bound)

    def maximum(self, x: Tensor, bound: Array) -> Tensor:
        return x.clamp(min=bound)

    def clamp(self, x: Tensor, lower: Array, upper: Array) -> Tensor:
        if torch.is_inference_mode_enabled():
            return x.clamp(self._tensor(lower), self._tensor(upper))
        return x.clamp(min=lower).clamp(max=upper)  # In one call, equal bounds get no gradient.

    def unless(self, flag: Tensor, exception: Tensor) -> Tensor:
        return torch.gt(flag, exception)

    def soft_norm(self, x: Tensor, axis: int = 0) -> Tensor:
        # Its derivatives at 0 are not finite, and on a CPU it is slow across many rows.
        if torch.is_inference_mode_enabled() and not (self._on_cpu and x.size(-1) >= _FEW_ROWS):
            norm: Tensor = torch.linalg.vector_norm(x, dim=axis)
            return norm.clamp(min=self.eps)
        return torch.addcmul(self.constant(self.eps**2 / x.size(axis)), x, x).sum(axis).sqrt()

    def abs(self, x: Tensor) -> Tensor:
        return x.abs()

    def sqrt(self, x: Tensor) -> Tensor:
        return x.sqrt()

    def sin(self, x: Tensor) -> Tensor:
        return x.sin()

    def cos(self, x: Tensor) -> Tensor:
        return x.cos()

    def atan2(self, y: Tensor, x: Tensor) -> Tensor:
        return torch.atan2(y, x)

    def detach(self, x: Tensor) -> Tensor:
        return x.detach()

    def with_gradient_of(self, surrogate: Tensor, x: Tensor) -> Tensor:
        return x.detach() + (surrogate - surrogate.detach())

    def only_if(
        self, flags: Tensor, compute: Callable[[], Results], otherwise: Callable[[], Results]
    ) -> Results:
        is_constant = id(flags) in self._never_set
        return otherwise() if is_constant or (self._may_look() and not flags.any()) else compute()

    def pick(self, x: Tensor, index: Tensor) -> Tensor:
        x, index = _same_batch([x, index.detach().clamp(max=len(x) - 1).long()])
        return x.gather(0, index.expand(1, *x.shape[1:]))[0]

    def has_bad_numbers(self, world: World, numbers: Tensor) -> Tensor:
        if not world.table[Header.CHECK_COUNT]:
            return self.flags(False)
        return tables.in_torch(contacts.has_bad_numbers, world, numbers)[0] > 0

    def nearest(self, world: World, *arrays: Tensor) -> Tensor:
        return tables.in_torch(contacts.nearest, world, *arrays)

    def is_clear(self, world: World, *arrays: Tensor) -> Tensor:
        return tables.in_torch(contacts.is_clear, world, *arrays)[0] > 0

    def contact(self, world: World, *arrays: Tensor) -> Tensor:
        return tables.in_torch(contacts.contact, world, *arrays)

    def iterate(
        self,
        body: Callable[[State, Invariants], State],
        state: State,
        invariants: Invariants,
        at_most: int,
    ) -> State:
        if _checks_loops.get():
            _check_for_captured_values(body, state, invariants)
        if self._may_look():
            return self._iterate_unfinished(body, state, invariants, at_most)
        stop_flag = stop_flag_for(arrays_in((state, invariants)))
        for _ in range(at_most):
            state = body(state, invariants)
            if stop_flag is not None and stop_flag.all_finished(state[0]):
                break
        return state

    def _iterate_unfinished(
        self,
        body: Callable[[State, Invariants], State],
        state: State,
        invariants: Invariants,
        at_most: int,
    ) -> State:
        """Drops the finished rows whenever they are half of many."""
        make: Any = type(state)
        for done in range(1, at_most + 1):
            state = body(state, invariants)
            rows, left = len(state[0]), int(state[0].count_nonzero())
            if left == 0:
                break
            if rows >= _FEW_ROWS and 2 * left <= rows:
                whole, (kept,) = make(*_same_batch(state)), state[0].nonzero(as_tuple=True)
                rest, their_invariants = _only_rows(kept, (whole, invariants))
                rest = self._iterate_unfinished(body, rest, their_invariants, at_most - done)
                pairs = zip(whole, _same_batch(rest))
                merged: State = make(*(x.index_copy(-1, kept, y) for x, y in pairs))
                return merged
        return state

    def _works_in_place(self, a: Tensor, b: Tensor) -> bool:
        if not torch.is_inference_mode_enabled():
            return False
        return (a.shape[-1] >= _MANY_ROWS or b.shape[-1] >= _MANY_ROWS) and self._may_look()

    def _may_look(self) -> bool:
        """Reading a value makes the host wait for any other device, a trace would keep the answer
        for good, and ``vmap`` has none."""
        return self._on_cpu and not is_transformed()


@contextmanager
def checking_loops() -> Iterator[None]:
    """In this block, a loop whose body captures a per-row value raises ``CapturedValue``."""
    token = _checks_loops.set(True)
    try:
        yield
    finally:
        _checks_loops.reset(token)


def _check_for_captured_values(body: Any, state: Any, invariants: Any) -> None:
    """Run one pass on two of the rows. A captured value still has all of them."""
    try:
        after = body(*_only_rows(slice(2), (state, invariants)))
    except RuntimeError as mismatch:
        body(state, invariants)  # Any other fault raises as itself.
        raise CapturedValue(body) from mismatch
    if any(x.shape[-1] > 2 for x in after):
        raise CapturedValue(body)


def _only_rows(rows: Any, nested: Invariants) -> Invariants:
    return map_arrays(lambda x: x if x.shape[-1] == 1 else x[..., rows], nested)


@cache
def arrays_on(device: torch.device, dtype: torch.dtype) -> TorchArrays:
    """Shared, so that the chooser's trial run uploads the constants for every later call."""
    return TorchArrays(device, dtype)


@cache
def _identity_rows(size: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(int(i == j) for j in range(size)) for i in range(size))


@cache
def _minus_identity_and_zeros(size: int) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(-int(i == j) for j in range(size + 1)) for i in range(size))


def _same_batch(parts: Sequence[Tensor]) -> list[Tensor]:
    """Give constants, whose batch axis has length 1, the length that the others have."""
    lengths = [part.shape[-1] for part in parts]
    if 1 not in lengths:
        return list(parts)
    rows = next((length for length in lengths if length != 1), 1)
    return [p if n == rows else p.expand(*p.shape[:-1], rows) for p, n in zip(parts, lengths)]
