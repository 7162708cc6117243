from itertools import combinations, product

import pytest

from tests.support.selection import covering


def pairs_in(cases):
    return {pair for case in cases for pair in combinations(enumerate(case), 2)}


@pytest.mark.parametrize(("sizes", "most"), [((5, 3, 2), 15), ((3, 3, 3, 3), 15), ((4, 2), 8)])
def test_few_cases_have_every_pair(sizes, most):
    cases = list(product(*map(range, sizes)))
    chosen = [cases[i] for i in covering(cases, [0] * len(cases))]
    assert pairs_in(chosen) == pairs_in(cases)
    assert len(chosen) <= most


def test_a_case_that_may_be_skipped_takes_no_pair_from_the_others():
    cases = list(product(["cuda", "cpu"], range(4), range(3), range(2)))
    chosen = [cases[i] for i in covering(cases, [case[0] == "cuda" for case in cases])]
    assert pairs_in(chosen) == pairs_in(cases)
    on_cpu, all_on_cpu = ([case for case in x if case[0] == "cpu"] for x in (chosen, cases))
    assert pairs_in(on_cpu) == pairs_in(all_on_cpu)
