"""The default preset: Levenberg-Marquardt inside a box of joint bounds.

docs/reference.md has the update equation. The search lowers the *distance*,
``position error + rotation_weight * rotation error``. A sum of the two lengths, unlike a sum of
their squares, is least where one of them is exactly zero. So a hand that is pushed out of reach
keeps its orientation, where least squares would tilt it a little further at every step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ee_control.control.problem import Problem, Request, Solved, Task, evaluate
from ee_control.control.solver import Solver, motion_cost, search, tolerance_m
from ee_control.control.solver.search import FIRST_DAMPING_SCALE, Invariants, Search
from ee_control.control.term import Spec
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Model
from ee_control.program.arrays import Array, Arrays, Results, gram, joined, pieces
from ee_control.program.fields import Numbers, Values

# Keeps a float32 solve meaningful where the Jacobian has lost rank. In any dtype, it keeps a part
# of the error that is exactly zero from becoming a hard constraint, which could freeze the arm.
_LEAST_DAMPING = 1e-6
# Dividing that by a light weight squared would stall the orientation near a straight elbow. So
# for an arm with few joints, it is divided by no less than this.
_LEAST_SQUARE_WEIGHT = 0.01
# But an orientation that is met must not keep that arm from its position. So the full damping comes
# back as the position error passes the first times the weighted rotation error, by the second.
_POSITION_LEADS_FROM, _FULL_DAMPING_FROM_M = 100.0, 1e-3
_SCALE_AFTER_GAIN, _SCALE_AFTER_LOSS = 0.5, 8.0
_MAX_DAMPING_SCALE = 1e12  # A finished row that a backend keeps must not overflow into a gradient.
# The damping grows as the error squared, so that the last iterations converge quadratically.
# Beyond this distance it grows only linearly, as the error's curvature does.
_FAR_M = 0.3
_ROUNDING_EPS = 8.0
_ITERATIONS_TO_SETTLE_ACTIVE_SET = 2.0


def _uniforms(spec: Spec, eps: float) -> Numbers:
    return {
        "damping": _LEAST_DAMPING,
        "tolerance": tolerance_m(spec, eps),
        "max_iterations": spec["max_iterations"],
        "restart_by": search.latest_restart(spec["max_iterations"]),
    }


LEVENBERG_MARQUARDT = Solver(
    lambda xp, values, models, request: _Solver(xp, values, models).solve(request),
    _uniforms,
    {"damping": 0.1, "tolerance": 1e-5, "max_iterations": 2, "restart_by": math.inf},
)


class _Proposal(NamedTuple):
    candidate: Array
    """``(N,)`` the joints to try."""
    active_set: Array
    predicted_decrease: Array
    """Of the distance, if the arm were linear. It is infinite if the active set has changed."""


class _Solver:
    def __init__(self, xp: Arrays, values: Values, models: Sequence[Model]) -> None:
        self._xp, self._values, self._models = xp, values, models
        self._part_of_row = tuple(row // 3 for row in range(6 * len(models)))
        self._length_m = min(model.length_m for model in models)

    def solve(self, request: Request) -> Solved:
        xp, problem, start, targets = self._xp, request.problem, request.start, request.targets
        moves = [(target.translation, target.turn) for target in targets]
        error, lengths, jacobian_t = Task(xp, problem).system(moves, request.jacobians_t)
        distance, leans = xp.sum(lengths), problem.centering is not None
        goal_positions = joined(xp, [x.goal.position for x in targets])
        unit = xp.constant(_ROUNDING_EPS * xp.eps)
        assert request.box is not None
        fixed = Invariants(
            problem,
            request.box,
            request.q_locked,
            goal_positions,
            turns_to_goals=joined(xp, [rotations.turn_to(xp, x.goal.quaternion) for x in targets]),
            inverse_square_weights=xp.constant(1.0) / (problem.part_weights * problem.part_weights),
            least_damping=self._least_damping(problem),
            rounding=xp.add_product(unit, unit, xp.sum(xp.abs(goal_positions))),
            largest_offset=search.largest_restart_offset(xp, problem),
            half_way=search.half_way(xp, distance),
            first_q=start,
            first_error=error,
            first_distance=distance,
            prices=motion_cost.prices(xp, problem, start, lengths, self._length_m),
            lean=search.centering_step(xp, problem, start, lengths) if leans else None,
        )
        first = Search(
            active=xp.flags(True),
            q=start,
            error=error,
            lengths=lengths,
            distance=distance,
            jacobian_t=jacobian_t,
            damping_scale=xp.constant(FIRST_DAMPING_SCALE),
            last_candidate=start,
            active_set=xp.flags(False, (len(start),)),
            restarting=xp.flags(False),
            restarted=xp.flags(False),
            iterations=xp.constant(0.0),
            cost=xp.constant(0.0),
            kept_q=start,
            kept_error=error,
            kept_distance=distance,
            kept_cost=xp.constant(0.0),
        )
        changes = request.null_space(lambda change: self._in_null_space(first, fixed, change))
        if not changes:
            q, error, _, may_be_reachable = self._search(first, fixed)
            return Solved(q, error, may_be_reachable=may_be_reachable)

        moved = self._moved_to(first, fixed, xp.clamp(sum(changes, start), *fixed.box))
        from_there = fixed._replace(
            first_q=moved.q, first_error=moved.error, first_distance=moved.distance
        )
        found = self._search(moved, from_there)
        # The null-space move must not cost the hand any ground. Where it did, search without it.
        lost = ~xp.less(found[2], xp.maximum(distance, self._values["tolerance"]))
        plain = self._search(first._replace(active=lost), fixed)
        q, error, _, may_be_reachable = (xp.where(lost, *pair) for pair in zip(plain, found))
        return Solved(q, error, may_be_reachable=may_be_reachable)

    def _least_damping(self, problem: Problem) -> Array:
        least, weights = self._values["damping"], problem.part_weights
        if problem.rotation_tolerance is None:
            return least
        return least * self._xp.minimum(weights * weights / _LEAST_SQUARE_WEIGHT, 1.0)

    def _search(self, first: Search, fixed: Invariants) -> Results:
        """The joints that it ends at, their error and distance, and ``may_be_reachable``."""
        xp = self._xp
        last = xp.iterate(self._iteration, first, fixed, self._values["max_iterations"])
        q, error, distance = motion_cost.answer(xp, last, fixed)
        on_its_way = last.active & xp.less(distance, fixed.half_way)
        return q, error, distance, on_its_way | xp.less_equal(distance, self._values["tolerance"])

    def _moved_to(self, at: Search, fixed: Invariants, q: Array) -> Search:
        xp = self._xp
        tips, jacobians_t = evaluate(xp, self._models, fixed.problem, q, fixed.q_locked)
        goals = zip(*(pieces(x, len(tips)) for x in (fixed.goal_positions, fixed.turns_to_goals)))
        moves = [
            (position - tip.position, xp.sum(turn_to * tip.quaternion, axis=1))
            for tip, (position, turn_to) in zip(tips, goals)
        ]
        error, lengths, jacobian_t = Task(xp, fixed.problem).system(moves, jacobians_t)
        return at._replace(
            q=q, error=error, lengths=lengths, distance=xp.sum(lengths), jacobian_t=jacobian_t
        )

    def _iteration(self, at: Search, fixed: Invariants) -> Search:
        """Try one step. Keep it and lower the damping if it gains; else raise the damping."""
        xp, proposal = self._xp, self._propose(at, fixed)
        there = self._moved_to(at, fixed, proposal.candidate)

        # A command smaller than the rounding cannot show a gain, and must still be carried out.
        # A NaN fails the comparison, so a step that overflowed is rejected.
        gains = xp.less(there.distance, xp.maximum(at.distance, fixed.rounding))
        accepted = at.active & (gains | at.restarting)
        distance = xp.where(accepted, there.distance, at.distance)
        scale = at.damping_scale * xp.where(accepted, _SCALE_AFTER_GAIN, _SCALE_AFTER_LOSS)
        lengths, task = xp.where(accepted, there.lengths, at.lengths), Task(xp, fixed.problem)
        is_far = at.active & task.is_beyond(self._values["tolerance"], distance, lengths)
        eps = xp.constant(xp.eps)
        may_gain = xp.less(xp.add_product(eps, eps, at.distance), proposal.predicted_decrease)
        # A row that starts at its goal must still let other joints make up for one that has just
        # met a bound. Otherwise a tiny command would be lost there, and so would the gradient.
        settling = xp.less(at.iterations, xp.constant(_ITERATIONS_TO_SETTLE_ACTIVE_SET)) & at.active
        settling = xp.unless(settling, xp.less(proposal.predicted_decrease, xp.constant(math.inf)))

        after = at._replace(
            active=(is_far & may_gain) | settling,
            q=xp.where(accepted, there.q, at.q),
            error=xp.where(accepted, there.error, at.error),
            lengths=lengths,
            distance=distance,
            jacobian_t=xp.where(accepted, there.jacobian_t, at.jacobian_t),
            damping_scale=xp.minimum(scale, _MAX_DAMPING_SCALE),
            last_candidate=proposal.candidate,
            active_set=proposal.active_set,
            iterations=at.iterations + xp.constant(1.0),
            restarted=at.restarted | at.restarting,
        )
        after = motion_cost.account(xp, at, after, fixed, accepted)
        may_restart = is_far & xp.less(fixed.half_way, distance)
        latest = self._values["restart_by"]
        return search.with_restart_decided(
            xp, after, may_restart, proposal.predicted_decrease, latest
        )

    def _propose(self, at: Search, fixed: Invariants) -> _Proposal:
        xp = self._xp
        remaining, free_jacobian_t = search.reduced_system(xp, at)
        # Damping each part by its own length is the reweighting that minimises a sum of lengths.
        per_length = at.damping_scale * xp.minimum(at.distance, _FAR_M)
        least = fixed.least_damping
        if fixed.problem.rotation_tolerance is not None:
            lead_m = xp.sum(at.lengths[::2]) - _POSITION_LEADS_FROM * xp.sum(at.lengths[1::2])
            share = xp.minimum(lead_m * (1.0 / _FULL_DAMPING_FROM_M), 1.0)
            least = xp.maximum(least, share * self._values["damping"])
        damping = xp.add_product(least, at.lengths, per_length)
        lean = fixed.lean
        if lean is not None:
            lean = xp.where(xp.less(at.iterations, 1.0), lean, 0.0)
            remaining = remaining - xp.sum(at.jacobian_t * lean[:, None])
        change, left_over = self._damped_step(at, fixed, free_jacobian_t, damping, remaining)
        change = change if lean is None else change + lean
        decrease = xp.abs(at.distance - Task(xp, fixed.problem).distance(left_over))
        wished = at.q + change
        clamped = xp.clamp(wished, *fixed.box)
        is_cut = xp.not_equal(wished, clamped)

        def at_bounds() -> Results:
            candidate, on_bound = search.bounded_step(xp, at, fixed, change, clamped, is_cut)
            on_bound = xp.unless(on_bound, at.restarting)
            is_new = xp.any(on_bound ^ at.active_set) | at.restarting
            candidate = search.or_restart(xp, at, fixed, candidate)
            return candidate, on_bound, xp.where(is_new, math.inf, decrease)

        is_special = at.active_set | is_cut | at.restarting
        plain = (clamped, xp.flags(False, (len(clamped),)), decrease)
        return _Proposal(*xp.only_if(is_special, at_bounds, lambda: plain))

    def _damped_step(
        self, at: Search, fixed: Invariants, free_jacobian_t: Array, damping: Array, error: Array
    ) -> tuple[Array, Array]:
        """``M Jᵀ (J M Jᵀ + Λ)⁻¹ e`` as ``(N,)``, and the error that a linear arm would leave."""
        xp, mobility = self._xp, fixed.problem.mobility
        if mobility is not None:
            free_jacobian_t = free_jacobian_t * xp.sqrt(mobility)[:, None]
        damping = xp.take(damping * fixed.inverse_square_weights, self._part_of_row)
        multipliers = xp.solve_damped(gram(xp, free_jacobian_t), damping, error)
        change = xp.sum(at.jacobian_t * multipliers, axis=1)
        return change if mobility is None else mobility * change, damping * multipliers

    def _in_null_space(self, at: Search, fixed: Invariants, change: Array) -> Array:
        """The ``(N,)`` change, less what would move a tip to first order."""
        tips_move, damping = self._xp.sum(at.jacobian_t * change[:, None]), self._values["damping"]
        return change - self._damped_step(at, fixed, at.jacobian_t, damping, tips_move)[0]
