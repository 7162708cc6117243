"""The public ``solve_ik``: the controller's local search, from many starts."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Callable, Union

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ee_control.backends.base import working_eps
from ee_control.backends.chooser import check_backend_name, compiled_for
from ee_control.control.parameters import OR_PER_JOINT, UNREADABLE, Use, by_joint, read_per_joint
from ee_control.control.problem import WEIGHT_FOR_WHOLE_POSES, Arm
from ee_control.control.settings import settings_for
from ee_control.control.step import StepProgram
from ee_control.control.term import Spec
from ee_control.control.terms.collisions import model_from_file
from ee_control.control.terms.joint_bounds import LimitMargin
from ee_control.controller import Solution, solution_from
from ee_control.errors import InputError
from ee_control.program.storage import check_storages
from ee_control.robot.chain import Chain
from ee_control.tensors import Argument, Call, Placement, joints_argument

Limit = Union[float, Sequence[float], NDArray[Any], Tensor, Mapping[str, float]]
ITERATIONS = 30
_ROWS_PER_CALL = 2**18
# Fewer rows than this leave a processor idle, so they take several starts at once.
_BUSY_ROWS = {"cpu": 2**8, "cuda": 2**15}
_APPROACHES = (1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25, 0.1)
_Solve = Callable[[Tensor, Tensor], Solution]


def solve_ik(
    chain: Chain,
    pose: Tensor,
    *,
    seed: int = 0,
    q: Tensor | None = None,
    starts: int = 128,
    backend: str = "auto",
    lower: Limit | None = None,
    upper: Limit | None = None,
    **settings: Any,
) -> Solution:
    """Joints within the limits that put the tip at ``pose``, wherever they are.

    It waits for a GPU, and ``max_iterations`` is 30 by default. ``lower`` and ``upper`` act as the
    robot's limits, also for ``limit_margin`` and ``at_limit``, and equal values lock a joint. With
    fewer than six joints for each tip, the nearest answer is the nearest in position. A
    ``workspace`` clamps the pose first, and errors are from the clamped pose. An invalid row gets
    ``q``, or else a random start. The gradient is that of one more ``solve`` from the answer.

    Args:
        chain: The joints to solve for.
        pose: ``(..., 7)``, or ``(..., T, 7)`` for T tips: metres, then a wxyz quaternion, in the
            base frame. It sets the device and dtype.
        seed: Chooses the random starts. They are the same for every row.
        q: ``(..., N)`` radians or metres. If given, the nearest answer that is found wins.
        starts: The most starts for a row. Without ``q``, a row stops at its first answer.
        lower, upper: Narrower joint limits, to choose a branch: a number for each joint, or a dict
            by joint name. Where the chain's own limit is tighter, that holds.
        backend, settings: As for ``Controller``, less those that shape a single step. They are
            constants: none may be a ``PerEnv``.

    Returns:
        A row that no start reaches is not ``converged``, and holds the nearest answer. Under the
        collision settings, an answer must also have the margin's ``clearance``.
    """
    joints_argument(chain)
    check_backend_name(backend)
    for name, value, least in (("seed", seed, 0), ("starts", starts, 1)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
            raise InputError(f"{name} must be a whole number from {least} up, not {value!r}.")
    if not isinstance(pose, Tensor):
        raise InputError(f"pose must be a torch.Tensor, not {type(pose).__name__}.")
    parsed = settings_for(Use.SOLVE_IK, "solve_ik", {"max_iterations": ITERATIONS, **settings})
    for name in parsed.per_env():
        raise InputError(f"The setting {name} is a PerEnv, but solve_ik takes constants only.")
    dtype = torch.promote_types(pose.dtype, torch.float32)
    placement, whole = Placement(pose.device, dtype), parsed.chain_for(chain)
    fitted, given = _narrowed(whole, lower, upper), dict[str, Any](max_joint_step=math.inf)
    if fitted != whole:  # Passed at run time, so that one kernel serves all limits.
        given["joint_limits"] = (fitted.lower, fitted.upper)
    arm, model = Arm(whole, len(whole.joint_names)), model_from_file(whole, parsed)
    # From a random start, only the distance counts, and no part is to give way.
    given["rotation_weight"] = parsed["rotation_weight"] or arm.usual_rotation_weight
    spec = Spec(arm, parsed, parsed.preset, Use.SOLVE_IK, given=given, collision_model=model)

    margin = LimitMargin.param.constant(arm._replace(chain=fitted), spec["limit_margin"] or 0.0)
    limits = np.array([np.add(fitted.lower, margin), np.subtract(fitted.upper, margin)])
    solve, tips = _solver(spec, backend, placement), arm.tips
    weight = parsed["rotation_weight"] or WEIGHT_FOR_WHOLE_POSES
    guides: list[_Solve | None] = [None]
    if arm.has_few_joints and parsed["rotation_weight"] is None:
        # A search that hardly weighs the orientation can miss a whole pose that is in reach.
        for_whole_poses = replace(spec, given={**given, "rotation_weight": weight})
        guides.append(_solver(for_whole_poses, backend, placement))
        weight = 1e-4  # But among starts, position wins outright.
    table = torch.tensor(
        random_starts(fitted, int(seed), int(starts)), dtype=dtype, device=pose.device
    )
    with torch.no_grad():
        # This call also checks and broadcasts the arguments.
        first = solve(table[0] if q is None else q, pose)
        batch, width = first.invalid.shape, table.shape[1]
        poses = pose.expand(*first.position_error.shape, 7).reshape(batch.numel(), 7 * tips)
        near = None if q is None else q.to(dtype).expand_as(first.q).reshape(-1, width)
        least_m = parsed["collision_margin"]
        search = _Search(solve, fitted, limits, poses, near, weight, least_m, first)
        for guide in guides:
            search.try_all(table[1:] if q is None else table[: len(table) - 1], guide)
        if near is not None:
            search.approach(near)
    # From the answer itself, so that it carries the gradient of a local solve.
    return solve(search.q.reshape(*batch, width), pose)


def _solver(spec: Spec, backend: str, placement: Placement) -> _Solve:
    """As ``Controller.solve``. Under the collision settings, only a clear answer has converged."""
    program, values = StepProgram.of(spec, "solution", working_eps(placement.dtype))
    compiled = compiled_for((program,), backend, placement.device, placement.dtype)[0]
    pose = Argument("pose", (*spec.arm.chain._tip_axis, 7), "a position, then a wxyz quaternion")
    call = Call(compiled, program, values, placement, joints_argument(spec.arm.chain), pose)

    def solve(q: Tensor, pose: Tensor) -> Solution:
        found = dict(call.run(q, pose))
        if "clearance" in found:
            is_clear = found["clearance"] >= spec["collision_margin"]
            found["converged"] = found["converged"] & is_clear
        return solution_from(found, values)

    return solve


def _narrowed(chain: Chain, lower: Limit | None, upper: Limit | None) -> Chain:
    """The chain with the tighter of its own limits and these, on each side of each joint."""
    lows = np.maximum(chain.lower, _per_joint("lower", lower, chain.joint_names, -math.inf))
    highs = np.minimum(chain.upper, _per_joint("upper", upper, chain.joint_names, math.inf))
    for j in np.flatnonzero((lows > highs) | (lows == math.inf) | (highs == -math.inf)):
        raise InputError(
            f"lower and upper leave {chain.joint_names[j]!r} no position: it would be at least "
            f"{lows[j]:.9g} and at most {highs[j]:.9g}. Its own limits are {chain.lower[j]:.9g} "
            f"and {chain.upper[j]:.9g}, in radians or metres."
        )
    return replace(chain, lower=tuple(lows.tolist()), upper=tuple(highs.tolist()))


def _per_joint(side: str, given: Limit | None, joints: tuple[str, ...], unset: float) -> Any:
    check_storages(side, given)
    try:
        value: Any = unset if given is None else read_per_joint(given, lambda x: ~np.isnan(x))
    except UNREADABLE:
        raise InputError(
            f"{side} must be a number, {OR_PER_JOINT}, not {given!r}. It is the same for all "
            f"poses, and {unset} keeps a joint's own limit."
        ) from None
    return by_joint(side, value, joints, unset)


def random_starts(chain: Chain, seed: int, count: int) -> Any:
    """``(count, N)``, uniform in the limits; an unlimited side ends one turn from the other."""
    lower, upper = np.array(chain.lower), np.array(chain.upper)
    lower = np.where(np.isfinite(lower), lower, np.minimum(upper - math.tau, -math.pi))
    upper = np.where(np.isfinite(upper), upper, lower + math.tau)
    starts = np.random.default_rng(seed).uniform(lower, upper, (count, len(lower)))
    return np.where(_idle(chain), np.clip(0.0, lower, upper), starts)


def _idle(chain: Chain) -> list[bool]:
    """The joints that move no tip, which no search would bring back from a random start."""
    return [joint not in chain._drivers for joint in range(len(chain.joint_names))]


class _Search:
    """Each row's best joints so far. Any answer beats any miss, and the earlier of equals wins."""

    def __init__(
        self,
        solve: _Solve,
        chain: Chain,
        limits: Any,
        poses: Tensor,
        near: Tensor | None,
        rotation_weight: float,
        collision_margin: float,
        first: Solution,
    ) -> None:
        self._solve, self._poses, self._near = solve, poses, near
        self._rotation_weight, self._margin, rows = rotation_weight, collision_margin, len(poses)
        self._pose_shape = (*first.position_error.shape[first.invalid.ndim :], 7)
        self._lower, self._upper = first.q.new_tensor(limits)
        self._is_periodic = torch.tensor(_periodic(chain), device=poses.device)
        self._is_idle = torch.tensor(_idle(chain), device=poses.device)
        self._valid = (~first.invalid).reshape(rows).nonzero()[:, 0]
        self.q = first.q.reshape(rows, len(chain.joint_names)).clone()
        self._miss, self._way = first.q.new_full((2, rows), math.inf)
        self._try(self._valid, self.q[self._valid, None])

    def try_all(self, starts: Tensor, guide: _Solve | None) -> None:
        """From ``(K, N)`` joints, or from where ``guide`` gets with them."""
        rows, busy = self._valid, _BUSY_ROWS.get(starts.device.type, _ROWS_PER_CALL)
        while len(starts):
            if self._near is None:
                rows = rows[self._miss[rows] > 0]
            if len(rows) == 0:
                return
            count = max(1, (busy if self._near is None else _ROWS_PER_CALL) // len(rows))
            each = starts[:count].expand(len(rows), -1, -1)
            if self._near is not None:
                each = torch.where(self._is_idle, self._near[rows, None], each)
            self._try(rows, each if guide is None else guide(each, self._goals(rows)).q)
            starts = starts[count:]

    def approach(self, near: Tensor) -> None:
        """Slide along a redundant arm's answers, by solving again from points nearer to ``q``."""
        rows = self._valid[self._miss[self._valid] == 0]
        for share in _APPROACHES:
            self._try(rows, torch.lerp(self.q[rows], near[rows], share)[:, None])

    def _goals(self, rows: Tensor) -> Tensor:
        return self._poses[rows].reshape(len(rows), 1, *self._pose_shape)

    def _try(self, rows: Tensor, starts: Tensor) -> None:
        """``starts`` is ``(rows, K, N)``."""
        found = self._solve(starts, self._goals(rows))
        q, miss = found.q, found.position_error + self._rotation_weight * found.rotation_error
        miss = miss if miss.ndim == 2 else miss.sum(2)
        if found.clearance is not None:
            miss = miss + (self._margin - found.clearance).clamp(min=0)
        miss = miss.masked_fill(found.converged, 0)
        way = torch.zeros_like(miss)
        if self._near is not None:
            q = self._turned_toward(q, self._near[rows, None])
            way = (q - self._near[rows, None]).norm(dim=2)
        least = miss.amin(1, keepdim=True)
        way, best = way.masked_fill(miss > least, math.inf).min(1)
        least, known = least[:, 0], self._miss[rows]
        better = (least < known) | ((least == known) & (way < self._way[rows]))
        chosen = q[torch.arange(len(rows), device=rows.device), best]
        rows = rows[better]
        self.q[rows], self._miss[rows], self._way[rows] = chosen[better], least[better], way[better]

    def _turned_toward(self, q: Tensor, near: Tensor) -> Tensor:
        """The same pose by whole turns of the joints that allow them."""
        turns = ((near - q) / math.tau).round()
        turns = turns.clamp(
            ((self._lower - q) / math.tau).ceil(), ((self._upper - q) / math.tau).floor()
        )
        return q + math.tau * turns * self._is_periodic


def _periodic(chain: Chain) -> list[bool]:
    segments = [segment for branch in chain._branches for segment in branch.segments]
    broken = {s.driver for s in segments if s.prismatic or s.multiplier != round(s.multiplier)}
    return [joint not in broken for joint in range(len(chain.joint_names))]
