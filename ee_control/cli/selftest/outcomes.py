"""How a check of the self-test ends, unless it passes."""

from __future__ import annotations


class NotRun(Exception):
    """This machine lacks what the check needs. The message says what."""


class CheckFailed(Exception):
    """An answer was wrong."""


def within(limit: float, value: float, what: str) -> str:
    """The finding in words. It raises if ``value`` is over ``limit``, or NaN."""
    finding = f"{what} {value:.1e} (limit {limit:.0e})"
    if not value <= limit:
        raise CheckFailed(finding)
    return finding
