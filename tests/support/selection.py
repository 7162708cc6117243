"""Which cases a run has: pairs of values in place of cross-products, and quick or slow tests."""

from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

import pytest

pairwise = pytest.mark.pairwise
"""Keeps enough of a test's cases that every two values meet, those of its fixtures included."""
slow = pytest.mark.slow
"""A plain ``scripts/test.sh`` leaves it out."""
sampled = pytest.mark.sampled
"""A test's first case is quick, and its others are slow. ``sampled(backend="torch")`` takes the
first with that value, if there is one, and ``sampled("mode")`` takes one for each mode."""

_TESTS = Path(__file__).parents[1]
_WITH_SIMULATOR = ("maniskill", "cli", "matrix", "released")


def covering(cases, ranks):
    """The indices of few ``cases``, which are tuples, that have every pair of values that any has.

    A pair comes from a case of the lowest rank that has it.
    """
    values = [list(enumerate(case)) for case in cases]
    unmet = [{*combinations(own, 1), *combinations(own, 2)} for own in values]
    chosen, uses = [], Counter()
    for rank in sorted(set(ranks)):
        while left := [i for i, pairs in enumerate(unmet) if pairs and ranks[i] == rank]:
            # Among equals, the one whose values have had the fewest turns.
            best = max(left, key=lambda i: (len(unmet[i]), -sum(uses[x] for x in values[i])))
            chosen.append(best)
            uses.update(values[best])
            met = set(unmet[best])
            for pairs in unmet:
                pairs -= met
    return sorted(chosen)


def pytest_addoption(parser):
    parser.addoption(
        "--quick",
        action="store_true",
        help="leave out the slow tests, unless a path, -k or -m says which tests to run",
    )
    parser.addoption(
        "--every-case", action="store_true", help="run the pairwise tests' whole cross-products"
    )


def pytest_configure(config):
    for marker in (
        "pairwise: runs each pair of values, not each combination",
        "slow: a plain scripts/test.sh leaves it out",
        "sampled(*names, **values): one case is quick, or one for each value of the names",
        "simulator: is in a folder whose tests may depend on ManiSkill's release",
    ):
        config.addinivalue_line("markers", marker)
    options = config.option
    if options.quick and not (options.file_or_dir or options.keyword or options.markexpr):
        options.markexpr = "not slow"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Before ``-k`` and ``-m``, so that those choose among the same cases in every run."""
    if not config.option.every_case:
        spare = {item for own in _cases_by_test(items, "pairwise") for item in _spare(own)}
        config.hook.pytest_deselected(items=[item for item in items if item in spare])
        items[:] = [item for item in items if item not in spare]
    for own in _cases_by_test(items, "sampled"):
        for item in _not_sampled(own):
            item.add_marker(slow)
    for item in items:
        if "nvrtc" in item.fixturenames:  # CI installs it after the quick tests.
            item.add_marker(slow)
        if any(item.path.is_relative_to(_TESTS / name) for name in _WITH_SIMULATOR):
            item.add_marker(pytest.mark.simulator)


def _cases_by_test(items, marker):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker(marker):
            tests[item.parent, item.originalname].append(item)
    return tests.values()


def _spare(items):
    cases = [tuple(repr(x) for _, x in sorted(_values(item).items())) for item in items]
    return set(items) - {items[i] for i in covering(cases, [_rank(item) for item in items])}


def _rank(item):
    """A case that is skipped, or needs a GPU, never stands in for one that runs anywhere."""
    is_skipped = any(mark.args[0] for mark in item.iter_markers("skipif"))
    return is_skipped, item.get_closest_marker("needs_gpu") is not None


def _not_sampled(items):
    mark, quick = items[0].get_closest_marker("sampled"), {}

    def unwanted(item):
        return sum(_values(item).get(name, value) != value for name, value in mark.kwargs.items())

    for item in sorted(items, key=lambda item: (_rank(item), unwanted(item))):
        quick.setdefault(repr([_values(item)[name] for name in mark.args]), item)
    return set(items) - set(quick.values())


def _values(item):
    return item.callspec.params if hasattr(item, "callspec") else {}
