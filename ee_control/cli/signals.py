"""End a command that writes files as Ctrl-C does, whichever signal asks for it."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def ending_as_by_ctrl_c() -> Iterator[None]:
    """So that a job scheduler's SIGTERM, or a closed terminal, also removes unfinished files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, x)]
    # One that is ignored, as under nohup, stays so.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, _interrupt) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _interrupt(*_: object) -> None:
    """A closing terminal sends two signals, and the second must not stop the cleaning up."""
    if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
        raise KeyboardInterrupt
