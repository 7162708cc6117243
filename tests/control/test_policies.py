"""Each policy of the default solver by itself, on two joints that range from -1 to 1."""

import math

import pytest
import torch

from ee_control.backends.torch_arrays import arrays_on
from ee_control.control.problem import Bounds, Problem, middle_of
from ee_control.control.solver import policies
from ee_control.control.solver.policies import Invariants, Search

XP = arrays_on(torch.device("cpu"), torch.float64)


def column(*numbers):
    return torch.tensor(numbers, dtype=torch.float64)[:, None]


def number(x):
    return column(x)[0]


def problem_with(limits=None, max_joint_step=1.0, **others):
    limits = limits or Bounds(column(-1, -1), column(1, 1))
    problem = Problem(limits, limits, middle_of(XP, limits), (None,), column(1, 0.3))
    return problem._replace(max_joint_step=number(max_joint_step), **others)


def search_with(**values):
    values = {"q": column(0, 0), "jacobian_t": torch.ones(2, 6, 1).double(), **values}
    return Search(**{**dict.fromkeys(Search._fields), **values})


def invariants_with(problem=None, **values):
    problem = problem or problem_with()
    values = {"box": problem.limits, "rounding": number(0), "start": column(0, 0), **values}
    return Invariants(**{**dict.fromkeys(Invariants._fields), "problem": problem, **values})


def is_close(x, *expected):
    return x.flatten().tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("metres", "radians", "max_joint_step", "most"),
    [(0, 0, 1, 0.13), (0.01, 0, 1, 0.43), (0, 0.1, 1, 0.73), (1, 1, 1, 1), (0, 0, math.inf, 1)],
)
def test_the_trust_region_grows_with_the_command(metres, radians, max_joint_step, most):
    problem, asked = problem_with(max_joint_step=max_joint_step), (number(metres), number(radians))
    box = policies.trust_region(XP, problem, column(0, 0), problem.limits, *asked)
    assert is_close(box.lower, -most, -most) and is_close(box.upper, most, most)


def test_it_is_smaller_for_an_action_that_mostly_turns():
    problem, asked = problem_with(mostly_turns=XP.flags(True)), (number(0.01), number(0.1))
    box = policies.trust_region(XP, problem, column(0, 0), problem.limits, *asked)
    assert is_close(box.upper, 0.28, 0.28)


def test_the_free_joints_get_the_error_that_the_bound_ones_leave():
    at = search_with(last_candidate=column(0.1, 0.5), active_set=column(1, 0) > 0)
    error, jacobian_t = policies.reduced_system(XP, at, column(*[1] * 6))
    assert is_close(error, *[0.9] * 6) and is_close(jacobian_t, *[0] * 6, *[1] * 6)


@pytest.mark.parametrize(
    ("room", "limit", "expected"),
    [(0.1, 9.0, 0.1), (1e-6, 9.0, 0.4), (0.1, 0.1, 0.4)],
    ids=["the step bound shortens it", "but not to nothing", "and a limit does not"],
)
def test_a_step_that_passes_a_bound(room, limit, expected):
    at = search_with(last_candidate=column(0, 0), active_set=column(0, 0) > 0)
    limits, box = (Bounds(column(-9, -9), column(upper, 9)) for upper in (limit, room))
    fixed = invariants_with(problem_with(limits), box=box)
    change, clamped = column(0.4, 0.4), column(room, 0.4)
    candidate, on_bound = policies.bounded_step(XP, at, fixed, change, clamped, change != clamped)
    assert is_close(candidate, room, expected)
    assert on_bound[:, 0].tolist() == [True, False]


@pytest.mark.parametrize(("multiplier", "stays"), [(2.0, True), (0.5, False), (-2.0, False)])
def test_a_joint_stays_in_the_active_set_while_it_is_pushed_past_the_same_bound(multiplier, stays):
    at = search_with(last_candidate=column(1, 0), active_set=column(1, 0) > 0)
    change = column(multiplier, 0)
    clamped = change.clamp(-1, 1)
    found = policies.bounded_step(XP, at, invariants_with(), change, clamped, change != clamped)
    assert is_close(found[0], 1, 0) and bool(found[1][0]) == stays


@pytest.mark.parametrize(
    ("radians", "max_joint_step", "strength"), [(0.1, 1, 0), (0.7, 1, 0.5), (0.7, math.inf, 0)]
)
def test_the_barrier_is_for_large_turns_in_a_local_search(radians, max_joint_step, strength):
    problem = problem_with(max_joint_step=max_joint_step)
    assert is_close(policies.barrier_strength(XP, problem, column(0, 0.3 * radians)), strength)


def test_the_barrier_costs_near_a_limit_and_leans_away_from_it():
    at, problem = search_with(q=column(0.9, -0.1)), problem_with()
    lean = policies.barrier_lean(XP, at, problem, number(1))[:, 0]
    assert 100 * lean[1] < -lean[0] and lean[1] > 0
    toward_limit, in_the_middle = (
        policies.barrier_cost(XP, at, problem, number(1), q)
        for q in (column(1, -0.1), column(0.9, -0.2))
    )
    assert toward_limit > 100 * in_the_middle > 0


def test_a_lean_spares_heavy_joints_and_those_that_move_no_tip():
    at = search_with(q=column(0.9, 0.9))
    heavy = policies.barrier_lean(XP, at, problem_with(mobility=column(1, 0.1)), number(1))
    assert is_close(heavy[1] / heavy[0], 0.1)
    at.jacobian_t[1] = 0
    assert policies.barrier_lean(XP, at, problem_with(), number(1))[1] == 0


def test_centering_is_bounded_and_only_for_the_first_step_of_a_row_that_is_off():
    def lean(distance, iterations):
        at = search_with(q=column(1, 0), lengths=column(distance, 0), iterations=number(iterations))
        return policies.centering_lean(XP, at, problem_with(centering=number(1)))[0]

    assert lean(1, 0) == lean(0.01, 0) < lean(2e-4, 0) < 0
    assert lean(1, 1) == lean(5e-5, 0) == 0


def twist(metres, radians):
    return column(metres, 0, 0, radians, 0, 0)


def asking(metres, radians, **others):
    asked = {"start_error": twist(metres, radians), "asked": column(metres, 0.3 * radians)}
    return invariants_with(problem_with(**others), **asked)


@pytest.mark.parametrize(
    ("asked", "moved", "others", "is_taken"),
    [
        ((0.1, 0.1), (0.109, 0.109), {}, True),
        ((0.1, 0.1), (0.112, 0.0), {}, False),
        ((0.1, 0.1), (0.0, 0.112), {}, False),
        ((0.0, 0.0), (5e-5, 0.0), {}, True),
        ((0.0, 3.0), (1e-3, 0.0), {}, False),
        ((0.002, 0.1), (-0.001, 0.0), {}, False),
        ((0.02, 0.1), (-0.001, 0.0), {}, True),
        ((0.02, 0.1), (-0.001, 0.0), {"mostly_turns": XP.flags(True)}, False),
        ((0.3, 0.3), (0.5, 0.5), {}, True),
        ((1.2, 0.0), (0.5, 0.09), {}, True),
        ((1.2, 0.0), (0.5, 0.11), {}, False),
        ((0.1, 0.0), (0.1, 0.5), {"rotation_tolerance": number(1e-4)}, True),
        ((0.0, 0.1), (0.01, 0.1), {"rotation_tolerance": number(1e-4)}, False),
        ((0.0, 0.1), (0.01, 0.1), {"fixed_weight": number(0.3)}, True),
    ],
)
def test_an_answer_is_refused_if_it_moves_more_than_was_asked(asked, moved, others, is_taken):
    error = twist(*asked) - twist(*moved)
    assert bool(policies.is_as_asked(XP, asking(*asked, **others), error, number(1e-4))) == is_taken


@pytest.mark.parametrize(
    ("asked", "travelled", "others", "keeps"),
    [
        ((0.01, 0.1), 0.0, {}, True),
        ((0.1, 0.1), 0.05, {}, False),
        ((0.04, 0.1), 0.05, {}, True),
        ((0.1, 0.1), 0.2, {}, False),
        ((0.1, 0.1), 0.05, {"rotation_tolerance": number(1e-4)}, True),
        ((0.1, 0.1), 0.05, {"mostly_turns": XP.flags(True)}, True),
    ],
)
def test_which_part_is_kept(asked, travelled, others, keeps):
    left = asked[0] - travelled
    at = search_with(error=twist(left, 0), lengths=column(abs(left), 0), gives_way=column(0, 0) > 0)
    fixed = asking(*asked, **others)
    assert bool(policies.keeps_position(XP, at, fixed, number(1e-4))) == keeps
    assert policies.keeps_position(XP, at._replace(gives_way=column(0, 1) > 0), fixed, number(1e-4))


def test_a_restart_goes_toward_the_middle_by_the_root_of_the_distance_up_to_a_bound():
    def offset(metres, q=(0.9, 0.0), **others):
        at = search_with(q=column(*q), lengths=column(metres, 0))
        return policies.restart_from(XP, at, invariants_with(problem_with(**others))) - at.q

    assert offset(1e-4)[0] < 0 and is_close(offset(4e-4)[0] / offset(1e-4)[0], 2)
    assert offset(1e-4)[1] != 0
    assert torch.equal(offset(1), offset(9))
    assert is_close(offset(1, max_joint_step=0.1)[0] / offset(1)[0], 0.1)


def test_an_answer_that_misses_must_gain_for_how_far_it_moves_but_half_is_enough():
    def cost(q, distance):
        return policies.motion_cost(XP, invariants_with(), column(q, 0), number(distance))

    assert (
        is_close(cost(0, 1), 0) and is_close(cost(1, 1), 2.4e-3) and is_close(cost(1, 1e-3), 5e-4)
    )
