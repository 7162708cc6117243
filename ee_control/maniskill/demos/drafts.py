"""Hidden folders beside an output, for files that are not ready. A killed run leaves its own."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from ee_control.errors import InputError

_PREFIX, _LOCK = ".ee-control-", "lock"


@contextmanager
def draft_folder(output: Path) -> Iterator[Path]:
    """Clears those of dead runs first. An ``OSError`` in the block becomes a clear error.

    A run holds a lock in its folder, which the system lets go however the run ends.
    """
    folder = output.with_name(f"{_PREFIX}{output.name}")
    try:
        with ExitStack() as stack:
            # Ranks start together, and none must clear another's folder before that is locked.
            with _locked(output.parent, os.O_RDONLY, fcntl.LOCK_EX):
                _clear_dead(output.parent)
                try:
                    folder.mkdir()
                except FileExistsError:
                    raise InputError(f"Another run is writing {str(output)!r}.") from None
                stack.enter_context(_own_lock(folder))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            yield folder
    except OSError as problem:
        reason = os.strerror(problem.errno) if problem.errno else problem
        raise InputError(f"Cannot write in {str(output.parent)!r}: {reason}.") from None


def _clear_dead(parent: Path) -> None:
    for folder in parent.glob(f"{_PREFIX}*"):
        if folder.is_dir() and not folder.is_symlink():
            with suppress(BlockingIOError, PermissionError, FileNotFoundError), _own_lock(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _own_lock(folder: Path) -> AbstractContextManager[None]:
    return _locked(folder / _LOCK, os.O_RDWR | os.O_CREAT, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _locked(path: Path, flags: int, kind: int) -> Iterator[None]:
    descriptor = os.open(path, flags, 0o666)
    try:
        try:
            fcntl.flock(descriptor, kind)
        except BlockingIOError:
            raise
        except OSError:  # NFS locks no folder, and some cluster file systems lock nothing.
            pass
        yield
    finally:
        os.close(descriptor)
