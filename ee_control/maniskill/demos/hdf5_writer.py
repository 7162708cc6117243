"""Write an HDF5 file so that a full disk is an ordinary ``OSError``.

HDF5 does not recover from a write that fails: it carries on, cannot close the file, and crashes the
process at exit. So it writes to memory, and what it wrote goes to the disk at each commit.
"""

from __future__ import annotations

import io
import os
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Callable

import h5py  # type: ignore[import-untyped]


@contextmanager
def hdf5_writer(path: Path, keep: Container[str] = ()) -> Iterator[Writer]:
    """The file starts with those of its groups that are in ``keep``. Without any, it is new."""
    if not keep:
        path.write_bytes(b"")
    # Ctrl-C would make a write fail too, so HDF5 runs on a thread, which no signal interrupts.
    with _Staged(path) as staged, ThreadPoolExecutor(1) as thread:
        opened = thread.submit(_open, staged, keep)
        try:
            yield Writer(opened.result(), staged, thread)
        finally:
            thread.submit(lambda: opened.result().close()).result()


class Writer:
    def __init__(self, file: Any, staged: _Staged, thread: ThreadPoolExecutor) -> None:
        self._file, self._staged, self._thread = file, staged, thread

    def add(self, name: str, arrays: Any) -> None:
        """One group, from nested dictionaries of arrays."""
        self._thread.submit(_add, self._file, name, arrays).result()

    def commit(self, publish: Callable[[], None] | None = None) -> None:
        """Put a whole file on the disk. ``publish`` is then called, and may take it away if it
        leaves in its place the file as it was at this commit or the one before."""
        self._thread.submit(self._file.flush).result()
        self._staged.commit(publish)


def _open(staged: _Staged, keep: Container[str]) -> Any:
    file = h5py.File(staged, "r+" if keep else "w")
    for name in [name for name in file if name not in keep]:
        del file[name]
    return file


def _add(group: Any, name: str, arrays: Any) -> None:
    """Images are compressed, as ManiSkill does."""
    if isinstance(arrays, dict):
        inner = group.create_group(name, track_order=True)
        for key, value in arrays.items():
            _add(inner, key, value)
    else:
        group.create_dataset(name, data=arrays, compression="gzip" if arrays.ndim > 3 else None)


class _Staged(io.RawIOBase):
    """A file whose writes wait in memory until ``commit``."""

    def __init__(self, path: Path) -> None:
        self._path, self._position, self._size = path, 0, path.stat().st_size
        self._waiting: list[tuple[int, bytes]] = []

    def commit(self, publish: Callable[[], None] | None) -> None:
        self._write_out()
        if publish is not None:
            publish()
            self._write_out()
        self._waiting.clear()

    def _write_out(self) -> None:
        with self._path.open("r+b") as disk:
            for start, data in self._waiting:
                disk.seek(start)
                disk.write(data)
            disk.truncate(self._size)
            os.fsync(disk.fileno())  # A network file system may report that it is full only now.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self._size = self._position if size is None else size
        return self._size

    def write(self, buffer: Any) -> int:
        data = bytes(buffer)
        self._waiting.append((self._position, data))
        self._size = max(self._size, self.seek(len(data), os.SEEK_CUR))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        first, end = self._position, self._position + len(buffer)
        with self._path.open("rb") as disk:
            found = bytearray(os.pread(disk.fileno(), end - first, first).ljust(end - first, b"\0"))
        for start, data in self._waiting:
            low, high = max(first, start), min(end, start + len(data))
            if low < high:
                found[low - first : high - first] = data[low - start : high - start]
        memoryview(buffer)[:] = found
        self._position = end
        return len(found)
