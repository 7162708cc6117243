"""The public ``plan_motion``."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor

from ee_control.backends.chooser import check_backend_name
from ee_control.control.parameters import Use
from ee_control.control.problem import Arm
from ee_control.control.settings import settings_for
from ee_control.control.term import Spec
from ee_control.control.terms.collisions import model_from_file
from ee_control.errors import InputError
from ee_control.planning.planner import Plan, Planner
from ee_control.robot.chain import Chain
from ee_control.tensors import Argument, Placement, joints_argument


def plan_motion(
    chain: Chain,
    q: Tensor,
    *,
    goal_q: Tensor | None = None,
    goal_pose: Tensor | None = None,
    seed: int = 0,
    backend: str = "auto",
    **settings: Any,
) -> Plan:
    """A short way from each row's joints to its goal, clear all along. See docs/planning.md.

    The leading axes of the arguments broadcast, and a row's answer does not depend on the others.
    It waits for a GPU, and passes no gradient.

    Args:
        chain: The joints to move.
        q: ``(..., N)`` radians or metres. It sets the device and dtype.
        goal_q: ``(..., N)`` joints to end at. Give this or the next.
        goal_pose: ``(..., 7)``, or ``(..., T, 7)`` for T tips: metres, then a wxyz quaternion, in
            the base frame. The way ends at any of up to eight of its solutions.
        seed: Chooses the random numbers.
        backend, settings: As for ``solve_ik``, but they may be ``PerEnv``. Without ``obstacles``
            or ``self_collision``, every way is straight.
    """
    of_joints = joints_argument(chain)
    check_backend_name(backend)
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or seed < 0:
        raise InputError(f"seed must be a whole number from 0 up, not {seed!r}.")
    if (goal_q is None) == (goal_pose is None):
        raise InputError("plan_motion needs either goal_q or goal_pose.")
    if not isinstance(q, Tensor):
        raise InputError(f"q must be a torch.Tensor, not {type(q).__name__}.")
    parsed = settings_for(Use.SOLVE_IK, "plan_motion", settings)
    chain = parsed.chain_for(chain)
    placement = Placement(q.device, torch.promote_types(q.dtype, torch.float32))
    of_pose = Argument("goal_pose", (*chain._tip_axis, 7), "a position, then a wxyz quaternion")
    of_goal = of_pose if goal_q is None else of_joints._replace(name="goal_q")
    given: list[tuple[Any, Argument]] = [
        (q, of_joints),
        (goal_pose if goal_q is None else goal_q, of_goal),
    ]
    for name, value in parsed.per_env().items():
        shape = tuple(value.tensor.shape[1:])
        given.append((value.tensor, Argument(f"{name}'s PerEnv", shape, "the setting's")))
    tensors = [placement.accept(*pair).detach() for pair in given]
    batches = [x.shape[: x.ndim - len(a.shape)] for x, (_, a) in zip(tensors, given)]
    try:
        batch = torch.broadcast_shapes(*batches)
    except (RuntimeError, ValueError):
        shapes = " and ".join(f"{a.name} has shape {tuple(x.shape)}" for x, a in given)
        raise InputError(f"{shapes}, but their batch shapes must match or broadcast.") from None
    starts, goals = (
        x.expand(*batch, *a.shape).reshape(batch.numel(), torch.Size(a.shape).numel())
        for x, (_, a) in zip(tensors[:2], given)
    )
    arm, model = Arm(chain, starts.shape[1]), model_from_file(chain, parsed)
    planner = Planner(
        Spec(arm, parsed, parsed.preset, Use.SOLVE_IK, collision_model=model), backend, placement
    )
    found = planner.plan(starts, *((None, goals) if goal_q is None else (goals, None)), int(seed))
    ways = found.waypoints.reshape(*batch, *found.waypoints.shape[1:])
    return Plan(found.found.reshape(batch), ways, found._failures.reshape(batch))
