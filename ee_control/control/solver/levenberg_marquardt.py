"""The default preset: Levenberg-Marquardt inside a box of joint bounds.

docs/reference.md has the update equation. The search lowers the *distance*,
``position error + rotation_weight * rotation error``. A sum of the two lengths, unlike a sum of
their squares, is least where one of them is exactly zero. ``policies`` has what steers it where the
goal is out of reach.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ee_control.control.problem import (
    WEIGHT_FOR_WHOLE_POSES,
    Request,
    Solved,
    Task,
    evaluate,
)
from ee_control.control.solver import Solver, policies, tolerance_m
from ee_control.control.solver.policies import Invariants, Search, by_kind
from ee_control.control.term import Spec
from ee_control.mechanics import rotations
from ee_control.mechanics.kinematics import Model
from ee_control.program.arrays import Array, Arrays, Results, gram, joined, pieces
from ee_control.program.fields import Numbers, Values

# Keeps a float32 solve meaningful where the Jacobian has lost rank. In any dtype, it keeps a part
# of the error that is exactly zero from becoming a hard constraint, which could freeze the arm.
_LEAST_DAMPING = 1e-6
_FIRST_SCALE, _SCALE_AFTER_GAIN, _SCALE_AFTER_LOSS = 0.2, 0.5, 8.0
# The damping grows as the error squared, so that the last iterations converge quadratically.
# Beyond this distance it grows only linearly, as the error's curvature does.
_FAR_M = 0.3
# A loss shows that the goal is near the edge of the reach. The damping then goes at once to about
# that edge's curvature, in radians of rotation error for each squared radian of the joints.
_EDGE_CURVATURE = 0.33
_DAMPING_OF_GIVEN_UP = 0.1
_ROUNDING_EPS = 8.0
_ITERATIONS_TO_SETTLE_ACTIVE_SET = 2.0

# A row has stalled when a step promises less than this share of its distance, or of the second.
_STALL_SHARE, _STALL_M = 0.03, 0.03
# Once its patience is over, a row goes on only while each step leaves less than this share of its
# distance, or while that is under the second.
_SLOW_SHARE, _NEARLY_THERE_M = 0.8, 6e-3
_LEAST_PATIENCE, _ITERATIONS_TO_GIVE_WAY = 5, 3


def _uniforms(spec: Spec, eps: float) -> Numbers:
    most, gives_way = spec["max_iterations"], spec["rotation_weight"] is None
    return {
        "damping": _LEAST_DAMPING,
        "tolerance": tolerance_m(spec, eps),
        "max_iterations": most + _ITERATIONS_TO_GIVE_WAY * gives_way,
        "patience": max(0.4 * most, _LEAST_PATIENCE),
        "give_way_by": float(most),
        "slack": 10 * max(tolerance_m(spec, eps), 1e-5),
    }


LEVENBERG_MARQUARDT = Solver(
    lambda xp, values, models, request: _Solver(xp, values, models).solve(request),
    _uniforms,
    {
        "damping": 0.1,
        "tolerance": 1e-5,
        "max_iterations": 2,
        "patience": math.inf,
        "give_way_by": 1.0,
        "slack": 10.0,
    },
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
        self._kind_of_part = (0, 1) * len(models)
        self._least_damping = values["damping"] * xp.constant(
            (1.0, WEIGHT_FOR_WHOLE_POSES**-2) * len(models)
        )

    def solve(self, request: Request) -> Solved:
        xp, problem, start, targets = self._xp, request.problem, request.start, request.targets
        moves = [(target.translation, target.turn) for target in targets]
        error, lengths, jacobian_t = Task(xp, problem).system(moves, request.jacobians_t)
        goal_positions, asked = joined(xp, [x.goal.position for x in targets]), by_kind(xp, lengths)
        unit = xp.constant(_ROUNDING_EPS * xp.eps)
        assert request.box is not None
        fixed = Invariants(
            problem,
            request.box,
            request.q_locked,
            goal_positions,
            turns_to_goals=joined(xp, [rotations.turn_to(xp, x.goal.quaternion) for x in targets]),
            rounding=xp.add_product(unit, unit, xp.sum(xp.abs(goal_positions))),
            start=start,
            start_error=error,
            asked=asked,
        )
        first = Search(
            active=xp.flags(True),
            q=start,
            error=error,
            lengths=lengths,
            jacobian_t=jacobian_t,
            damping_scale=xp.constant(_FIRST_SCALE),
            last_candidate=start,
            active_set=xp.flags(False, (len(start),)),
            iterations=xp.constant(0.0),
            gives_way=xp.flags(False, (2,)),
            restart=xp.constant(0.0),
            fallback=xp.concat([start, error]),
        )
        radians = asked[1] / problem.part_weights[1]
        if problem.rotation_tolerance is not None:
            # Too few joints miss most rotations, and only what they can make of one counts.
            turn = error * xp.constant(((0.0,) * 3 + (1.0,) * 3) * len(targets))
            damping = self._damping(first, fixed, xp.sum(asked))
            radians = xp.largest(
                xp.abs(self._damped_step(first, fixed, jacobian_t, damping, turn)[0])
            )
        box = policies.trust_region(xp, problem, start, request.box, asked[0], radians)
        fixed = fixed._replace(box=box)
        changes = request.null_space(lambda change: self._in_null_space(first, fixed, change))
        if not changes:
            q, error, may_be_reachable, _ = self._search(first, fixed, fixed.rounding)
            return Solved(q, error, may_be_reachable=may_be_reachable)

        moved = self._moved_to(first, fixed, xp.clamp(sum(changes, start), *fixed.box))
        *found, is_taken = self._search(moved, fixed, self._values["tolerance"])
        # The null-space move must not cost the hand any ground. Where it did, search without it.
        plain = self._search(first._replace(active=~is_taken), fixed, fixed.rounding)
        q, error, may_be_reachable = (xp.where(is_taken, *pair) for pair in zip(found, plain))
        return Solved(q, error, may_be_reachable=may_be_reachable)

    def _search(self, first: Search, fixed: Invariants, enough: Array) -> Results:
        """The answer's joints and error, ``may_be_reachable``, and whether it is not the start.

        An answer is nearer than the start, or within ``enough`` of the goal.
        """
        xp, task, start, joints = self._xp, Task(self._xp, fixed.problem), fixed.start, len(first.q)
        last = xp.iterate(self._iteration, first, fixed, self._values["max_iterations"])
        distance, start_distance = xp.sum(last.lengths), xp.sum(fixed.asked)
        is_near = xp.less_equal(distance, xp.minimum(enough, self._values["tolerance"]))
        has_landed = xp.less_equal(distance, self._values["tolerance"])
        has_landed = is_near | (has_landed & xp.less(distance, start_distance))

        def best() -> Results:
            q, error = last.fallback[:joints], last.fallback[joints:]
            has_restarted = xp.less(xp.constant(0.0), last.restart)
            before = xp.where(has_restarted, task.distance(error), start_distance)
            most = before - policies.motion_cost(xp, fixed, last.q, before)
            is_better = xp.less(distance, xp.maximum(most, enough))
            is_as_asked = policies.is_as_asked(xp, fixed, last.error, self._values["slack"])
            is_back = policies.regains_position(xp, last, fixed, self._values["slack"])
            takes_last = has_landed | (is_better & is_as_asked) | is_back
            q, error = xp.where(takes_last, last.q, q), xp.where(takes_last, last.error, error)
            return q, error, has_landed | xp.any(xp.not_equal(q, start))

        q, error, is_taken = xp.only_if(~has_landed, best, lambda: (last.q, last.error, has_landed))
        is_cut_short = xp.less_equal(self._values["give_way_by"], last.iterations)
        is_on_its_way = is_cut_short & xp.less(distance, 0.5 * start_distance)
        return q, error, is_taken & (has_landed | is_on_its_way), is_taken

    def _moved_to(self, at: Search, fixed: Invariants, q: Array) -> Search:
        xp = self._xp
        tips, jacobians_t = evaluate(xp, self._models, fixed.problem, q, fixed.q_locked)
        goals = zip(*(pieces(x, len(tips)) for x in (fixed.goal_positions, fixed.turns_to_goals)))
        moves = [
            (position - tip.position, xp.sum(turn_to * tip.quaternion, axis=1))
            for tip, (position, turn_to) in zip(tips, goals)
        ]
        error, lengths, jacobian_t = Task(xp, fixed.problem).system(moves, jacobians_t)
        return at._replace(q=q, error=error, lengths=lengths, jacobian_t=jacobian_t)

    def _pursued(self, at: Search, lengths: Array) -> Array:
        """The distance, without what has been given up."""
        xp = self._xp
        return xp.sum(xp.where(at.gives_way, 0.0, by_kind(xp, lengths)))

    def _iteration(self, at: Search, fixed: Invariants) -> Search:
        """Try one step. Keep it and lower the damping if it gains; else raise the damping."""
        xp, problem, zero = self._xp, fixed.problem, self._xp.constant(0.0)
        distance, has_restarted = self._pursued(at, at.lengths), xp.less(zero, at.restart)
        restarting = has_restarted & xp.less_equal(at.iterations, at.restart)
        barrier = policies.barrier_strength(xp, problem, at.lengths)
        barrier = xp.where(xp.any(at.gives_way), 0.0, barrier)
        has_barrier = xp.less(zero, barrier)
        proposal = self._propose(at, fixed, distance, barrier, restarting)
        there = self._moved_to(at, fixed, proposal.candidate)

        new = self._pursued(at, there.lengths)
        (new,) = xp.only_if(
            has_barrier,
            lambda: (new + policies.barrier_cost(xp, at, problem, barrier, there.q),),
            lambda: (new,),
        )
        # A command smaller than the rounding cannot show a gain, and must still be carried out.
        # A NaN fails the comparison, so a step that overflowed is rejected.
        accepted = at.active & (xp.less(new, xp.maximum(distance, fixed.rounding)) | restarting)
        lengths = xp.where(accepted, there.lengths, at.lengths)
        tolerance, task = self._values["tolerance"], Task(xp, problem)
        is_far = at.active & task.is_beyond(tolerance, xp.sum(lengths), lengths)
        is_linear = xp.less(proposal.predicted_decrease, xp.constant(math.inf))
        # A row that starts at its goal must still let other joints make up for one that has just
        # met a bound. Otherwise a tiny command would be lost there, and so would the gradient.
        settling = xp.less(at.iterations, xp.constant(_ITERATIONS_TO_SETTLE_ACTIVE_SET)) & at.active

        def after_loss() -> Results:
            at_edge = (_EDGE_CURVATURE * problem.part_weights[1]) / xp.clamp(
                distance, xp.eps, _FAR_M
            )
            scale = xp.maximum(
                _SCALE_AFTER_LOSS * at.damping_scale, xp.where(is_linear, at_edge, 0.0)
            )
            return (xp.where(is_loss, scale, after_gain),)

        after_gain, is_loss = _SCALE_AFTER_GAIN * at.damping_scale, xp.unless(at.active, accepted)
        after_gain = xp.where(at.active, after_gain, at.damping_scale)
        after = at._replace(
            active=is_far | xp.unless(settling, is_linear),
            q=xp.where(accepted, there.q, at.q),
            error=xp.where(accepted, there.error, at.error),
            lengths=lengths,
            jacobian_t=xp.where(accepted, there.jacobian_t, at.jacobian_t),
            damping_scale=xp.only_if(is_loss, after_loss, lambda: (after_gain,))[0],
            last_candidate=proposal.candidate,
            active_set=proposal.active_set,
            iterations=at.iterations + xp.constant(1.0),
        )
        stalls = xp.less(proposal.predicted_decrease, _STALL_SHARE * xp.minimum(distance, _STALL_M))
        is_late = xp.less_equal(self._values["give_way_by"], after.iterations)
        is_impatient = xp.less_equal(self._values["patience"], after.iterations - at.restart)
        is_in_doubt = is_far & (stalls | is_late | is_impatient | xp.any(at.gives_way))
        names = ("active", "damping_scale", "gives_way", "restart", "fallback")
        usual = tuple(getattr(after, name) for name in names)

        def decided() -> Results:
            is_slow = xp.less(xp.maximum(_SLOW_SHARE * distance, _NEARLY_THERE_M), xp.sum(lengths))
            gives_up = stalls | is_late | (is_impatient & is_slow & is_linear)
            found = self._ending(after, fixed, xp.unless(gives_up, restarting), stalls, proposal)
            return tuple(xp.where(is_in_doubt, *pair) for pair in zip(found, usual))

        return after._replace(**dict(zip(names, xp.only_if(is_in_doubt, decided, lambda: usual))))

    def _ending(
        self, at: Search, fixed: Invariants, gives_up: Array, stalls: Array, proposal: _Proposal
    ) -> Results:
        """For a row that may not land: whether it gives way, restarts or ends. The results are its
        next ``active``, ``damping_scale``, ``gives_way``, ``restart`` and ``fallback``."""
        xp, problem, distance = self._xp, fixed.problem, self._xp.sum(at.lengths)
        has_restarted, gave_way = xp.less(xp.constant(0.0), at.restart), xp.any(at.gives_way)
        if problem.gives_way:
            keeps = policies.keeps_position(xp, at, fixed, self._values["slack"])
            gives_way = xp.stack([~keeps, keeps]) & (gives_up | gave_way)
            kept = self._pursued(at._replace(gives_way=gives_way), at.lengths)
            is_met = xp.less(kept, 3.0 * self._values["tolerance"])
            is_over = may_restart = (gives_up & is_met) | (gave_way & (is_met | stalls))
        else:
            gives_way, may_restart = at.gives_way, gives_up
            is_over = xp.less(proposal.predicted_decrease, xp.eps * (1.0 + distance))
        least = xp.maximum(policies.STUCK_SHARE * xp.sum(fixed.asked), policies.NEAR_M)
        has_time = xp.less(at.iterations, self._values["give_way_by"])
        restarts = xp.unless(may_restart & has_time & xp.less(least, distance), has_restarted)
        first_distance = Task(xp, problem).distance(at.fallback[len(at.q) :])
        is_over = is_over | (has_restarted & gives_up & xp.less(first_distance, distance))
        begins = restarts | xp.unless(xp.any(gives_way), gave_way)
        before = xp.sum(fixed.asked)
        is_sound = xp.less(distance, before - policies.motion_cost(xp, fixed, at.q, before))
        is_sound = is_sound & policies.is_as_asked(xp, fixed, at.error, self._values["slack"])
        falls_back_here = xp.unless(begins & is_sound, has_restarted)
        return (
            restarts | ~is_over,
            xp.where(begins, _FIRST_SCALE, at.damping_scale),
            xp.unless(gives_way, restarts),
            xp.where(restarts, at.iterations, at.restart),
            xp.where(falls_back_here, xp.concat([at.q, at.error]), at.fallback),
        )

    def _propose(
        self,
        at: Search,
        fixed: Invariants,
        distance: Array,
        barrier: Array,
        restarting: Array,
    ) -> _Proposal:
        xp, problem, weights = self._xp, fixed.problem, fixed.problem.part_weights
        damping = self._damping(at, fixed, distance)
        still = xp.constant((0.0,) * len(at.q))
        lean = still if problem.centering is None else policies.centering_lean(xp, at, problem)

        def steered() -> Results:
            is_given_up = xp.take(at.gives_way, self._kind_of_part)
            error = xp.where(xp.take(is_given_up, self._part_of_row), 0.0, at.error)
            # A step that lost must get shorter, and so must its lean.
            strength = barrier * xp.minimum(_FIRST_SCALE / at.damping_scale, 1.0)
            whole = lean + policies.barrier_lean(xp, at, problem, strength)
            error = error - xp.sum(at.jacobian_t * whole[:, None])
            return xp.where(is_given_up, _DAMPING_OF_GIVEN_UP, damping), error, whole

        if problem.centering is None:
            is_steered = xp.any(at.gives_way) | xp.less(xp.constant(0.0), barrier)
            damping, error, lean = xp.only_if(
                is_steered, steered, lambda: (damping, at.error, still)
            )
        else:
            damping, error, lean = steered()
        error, free_jacobian_t = policies.reduced_system(xp, at, error)
        change, left_over = self._damped_step(at, fixed, free_jacobian_t, damping, error)
        change = change + lean
        left = self._pursued(at, weights * Task(xp, problem).lengths(left_over))
        decrease, wished = xp.abs(distance - left), at.q + change
        clamped = xp.clamp(wished, *fixed.box)
        is_cut = xp.not_equal(wished, clamped)

        def at_bounds() -> Results:
            candidate, on_bound = policies.bounded_step(xp, at, fixed, change, clamped, is_cut)
            on_bound = xp.unless(on_bound, restarting)
            (candidate,) = xp.only_if(
                restarting,
                lambda: (xp.where(restarting, policies.restart_from(xp, at, fixed), candidate),),
                lambda: (candidate,),
            )
            is_new = xp.any(on_bound ^ at.active_set) | restarting
            return candidate, on_bound, xp.where(is_new, math.inf, decrease)

        plain = (clamped, xp.flags(False, (len(clamped),)), decrease)
        return _Proposal(*xp.only_if(at.active_set | is_cut | restarting, at_bounds, lambda: plain))

    def _damping(self, at: Search, fixed: Invariants, distance: Array) -> Array:
        """``(2 T,)``. Each part's own length is the reweighting that minimises a sum of lengths."""
        xp, weights = self._xp, fixed.problem.part_weights
        per_length = at.damping_scale * xp.minimum(distance, _FAR_M)
        return xp.add_product(self._least_damping, at.lengths / (weights * weights), per_length)

    def _damped_step(
        self, at: Search, fixed: Invariants, free_jacobian_t: Array, damping: Array, error: Array
    ) -> tuple[Array, Array]:
        """``M Jᵀ (J M Jᵀ + Λ)⁻¹ e`` as ``(N,)``, and the error that a linear arm would leave."""
        xp, mobility = self._xp, fixed.problem.mobility
        if mobility is not None:
            free_jacobian_t = free_jacobian_t * xp.sqrt(mobility)[:, None]
        damping = xp.take(damping, self._part_of_row)
        multipliers = xp.solve_damped(gram(xp, free_jacobian_t), damping, error)
        change = xp.sum(at.jacobian_t * multipliers, axis=1)
        return change if mobility is None else mobility * change, damping * multipliers

    def _in_null_space(self, at: Search, fixed: Invariants, change: Array) -> Array:
        """The ``(N,)`` change, less what would move a tip to first order."""
        tips_move = self._xp.sum(at.jacobian_t * change[:, None])
        return (
            change - self._damped_step(at, fixed, at.jacobian_t, self._least_damping, tips_move)[0]
        )
