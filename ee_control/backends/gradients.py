"""Give a kernel gradients: recomputed from its inputs, or from a step's linearisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from ee_control.backends.base import (
    Compiled,
    GradientsOnly,
    JointBuffers,
    Kernel,
    Outputs,
    offered_by,
    offering,
)
from ee_control.backends.runtime import needs_torch
from ee_control.control.step import StepProgram
from ee_control.program.fields import Numbers, from_source

Gradients = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Any]]
"""From a kernel's inputs and its outputs' gradients to the inputs' gradients, or None for one."""


def differentiably(
    forward: Kernel, gradients: Gradients, inputs: Sequence[Tensor], names: Sequence[str]
) -> Outputs:
    """Autograd keeps copies, so the inputs may be inference tensors or be overwritten later."""
    return dict(zip(names, _Recomputing.apply(forward, gradients, *(x.clone() for x in inputs))))


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Kernel, gradients: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients = gradients
        ctx.save_for_backward(*inputs)
        return tuple(forward(*inputs).values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return None, None, *ctx.gradients(ctx.saved_tensors, cotangents)


def by_autograd(
    kernel: Kernel, inputs: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Any]:
    """``Gradients`` through a differentiable kernel. In grad mode they are differentiable too."""
    create_graph, wanted = torch.is_grad_enabled(), [x for x in inputs if x.requires_grad]
    with torch.enable_grad():
        pairs = [(y, g) for y, g in zip(kernel(*inputs).values(), cotangents) if y.requires_grad]
    outputs, given = zip(*pairs)
    found = iter(
        torch.autograd.grad(outputs, wanted, given, create_graph=create_graph, allow_unused=True)
    )
    return [next(found) if x.requires_grad else None for x in inputs]


def with_implicit_gradient(
    program: StepProgram, search: Compiled, linear: GradientsOnly
) -> Compiled:
    """``search`` gives every value, and ``linear``, which has no loop, every gradient."""
    place, answers = len(from_source(program.inputs, "joints", "row")), program.answers

    def bind(uniforms: Numbers, buffers: JointBuffers | None = None) -> Kernel:
        if buffers is not None:
            return search(uniforms, buffers)
        solve, differentiate = search(uniforms), linear(uniforms)

        def kernel(*inputs: Tensor) -> Outputs:
            if not needs_torch(*inputs):
                return solve(*inputs)
            found = solve(*[x.detach() for x in inputs])
            given = (*inputs[:place], *(found[x.name] for x in answers), *inputs[place:])
            return {**found, **differentiate(found, given)}

        return offering(kernel, offered_by(solve))

    return bind


def by_recomputing(linear: Compiled) -> GradientsOnly:
    """For a backend that gets its gradients from autograd, which must see the outputs computed."""

    def bind(uniforms: Numbers) -> Kernel:
        kernel = linear(uniforms)
        return lambda outputs, inputs: kernel(*inputs)

    return bind
