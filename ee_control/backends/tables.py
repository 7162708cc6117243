"""Hand a program's two tables to a backend, and run the collision queries for the ``torch`` one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from ee_control.backends import contacts
from ee_control.backends.base import Compiled, JointBuffers, Kernel, Outputs
from ee_control.backends.runtime import outside_transforms
from ee_control.program.fields import Numbers, Program, arguments_of, uniforms_of
from ee_control.program.tables import Contact, Kind, Part, World


def gathering(program: Program, compiled: Compiled) -> Compiled:
    """Its kernels take each tensor of a ``Gathered`` in the place of that field."""
    fields = arguments_of(program)
    places = [index for index, field in enumerate(fields) if field.kind == "table"]
    if not places:
        return compiled
    (place,), given = places, sum(field.source != "per_env" for field in fields)

    def bind(uniforms: Numbers, buffers: JointBuffers | None = None) -> Kernel:
        end = place + len(uniforms[fields[place].name].parts)
        if buffers is None:
            kernel = compiled(uniforms)
            return lambda *x: kernel(*x[:place], _joined(x[place:end], x[0]), *x[end:])
        before, parts, after = (
            buffers.per_env[a:b]
            for a, b in ((0, place - given), (place - given, end - given), (end - given, None))
        )
        with outside_transforms():
            whole = _joined(parts, buffers.positions.new_empty(len(buffers.rows), 0))
        kernel = compiled(uniforms, buffers._replace(per_env=(*before, whole, *after)))

        def after_copying(*inputs: Tensor) -> Outputs:
            torch.cat([x.reshape(len(x), -1) for x in parts], dim=1, out=whole)
            return kernel(*inputs)

        return after_copying if len(parts) > 1 else kernel

    return bind


def _joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    """``(rows, 1 or more)``. A single tensor stays where it is."""
    each = [x if x.ndim == 2 else x[:, None] for x in parts] or [like.new_zeros(len(like), 1)]
    return torch.cat(each, dim=1) if each[1:] else each[0]


def shared_tensors(
    program: Program, uniforms: Numbers, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """What a kernel reads of the program's ``World``, if it has one: the table, and the poses."""
    for field in (x for x in uniforms_of(program) if x.kind == "table"):
        world: World = uniforms[field.name]
        if (device, dtype) not in world.uploaded:
            with outside_transforms():
                on_host = torch.frombuffer(bytearray(world.table), dtype=torch.float64)
                world.uploaded[device, dtype] = on_host.to(device, dtype)
        table = world.uploaded[device, dtype]
        return [table, table[None] if world.poses is None else world.poses]
    return []


def in_numpy(query: Callable[..., Any], world: World, *arrays: Any) -> Any:
    """For arrays whose last axis is the batch, as in the answer."""
    rows = max(x.shape[-1] for x in arrays) if all(x.shape[-1] for x in arrays) else 0
    each = (np.broadcast_to(x, (*x.shape[:-1], rows)).astype(np.float64).T for x in arrays)
    return query(world, *each).T


def in_torch(query: Callable[..., Any], world: World, numbers: Tensor, *others: Tensor) -> Tensor:
    """The same for tensors. The host waits for them. Gradients reach only ``numbers``."""
    found: Tensor = _Query.apply(query, world, *(x.detach() for x in (numbers, *others)))
    if len(found) < Contact.SIZE or not numbers.requires_grad:
        return found[: Contact.SIZE]
    # The first part is placed again. Any other gets no gradient, and so stands in for itself.
    table, parts = found.new_tensor(world.table), found[Contact.SIZE].long()
    kinds = table[parts + Part.KIND]
    is_obstacle = (parts > 0) & (table[parts + Part.BODY] == 0)
    is_placed = is_obstacle & (kinds != int(Kind.FIXED)) & (kinds != int(Kind.SIMULATED))
    own = torch.where(is_placed, numbers, 1.0).T

    def read(references: Tensor, count: int) -> Tensor:
        index, steps = references.long()[:, None], torch.arange(count, device=found.device)
        of_row = own.gather(1, (steps - 1 - index).clamp(0, len(numbers) - 1))
        shared = table[(index + steps).clamp(0, len(table) - 1)]
        return torch.where(is_placed[:, None], torch.where(index < 0, of_row, shared), 1.0)

    frames, scales = contacts.placements(torch, table, parts * is_placed, read)
    normal, corners = found[Contact.SIZE + 1 :].T.reshape(-1, 4, 1, 3).split([1, 3], dim=1)
    normal = (frames[:, None, :, :3] * normal).sum(3)[:, 0]
    corners = (frames[:, None, :, :3] * scales[:, None, None] * corners).sum(3) + frames[
        :, None, :, 3
    ]
    changes = torch.zeros_like(found[: Contact.SIZE]).T
    at = [
        Contact.RADIUS,
        *range(Contact.NORMAL, Contact.VERTEX),
        *range(Contact.FIRSTS, Contact.SECONDS),
    ]
    placed = torch.cat([read(table[parts + Part.RADIUS], 1), normal, corners.flatten(1)], dim=1)
    changes = changes.index_copy(1, parts.new_tensor(at), placed - placed.detach())
    return found[: Contact.SIZE] + changes.T


class _Query(torch.autograd.Function):
    """So that ``torch.func`` hands over plain tensors."""

    @staticmethod
    def forward(query: Callable[..., Any], world: World, *tensors: Tensor) -> Tensor:
        found = in_numpy(query, world, *(np.array(x.tolist()).reshape(x.shape) for x in tensors))
        return tensors[0].new_tensor(found.tolist()).reshape(found.shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(
        info: Any, axes: Any, query: Any, world: World, *tensors: Tensor
    ) -> tuple[Tensor, int]:
        """The mapped axis joins the batch."""
        each = [x[..., None] if a is None else x.movedim(a, -1) for x, a in zip(tensors, axes[2:])]
        batch = max(x.shape[-2] for x in each), info.batch_size
        flat = (x.expand(*x.shape[:-2], *batch).flatten(-2) for x in each)
        return _Query.apply(query, world, *flat).unflatten(1, batch), 2
