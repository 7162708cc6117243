"""Read and write ManiSkill's trajectory files: an ``.h5``, and a ``.json`` beside it."""

from __future__ import annotations

import fcntl
import io
import json
import os
import shutil
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, NamedTuple

import h5py  # type: ignore[import-untyped]
import numpy as np

from ee_control.errors import InputError
from ee_control.maniskill.demos import notes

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


# Write an HDF5 file so that a full disk is an ordinary ``OSError``.
#
# HDF5 does not recover from a write that fails: it carries on, cannot close the file, and crashes
# the process at exit. So it writes to memory, and what it wrote goes to the disk at each commit.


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


_KINDS = {dict: "an object", list: "a list", str: "a text", int: "a whole number"}


class Episode(NamedTuple):
    entry: dict[str, Any]
    """Its part of the JSON."""
    seed: int
    options: dict[str, Any]
    """Of its reset."""
    actions: Any
    """``(steps, width)``."""
    first_state: dict[str, Any] | None
    """As ``get_state_dict`` gives it, but with no batch axis."""
    articulations: dict[str, Any]
    """By name, their ``(steps + 1, width)`` states. Empty if the file does not have them all."""
    has_rewards: bool
    noted: notes.Noted | None = None

    @property
    def name(self) -> str:
        return f"traj_{self.entry['episode_id']}"


class Recording(NamedTuple):
    description: dict[str, Any]
    """The whole JSON."""
    control_mode: str
    episodes: list[Episode]


def read(path: Path) -> Recording:
    """All but the observations and the actors' later states, checked."""
    json_path = _pair(path)[1]
    try:
        with h5py.File(path, "r") as file:
            recording = _recording(file, _description(json_path))
    except OSError as problem:
        reason = os.strerror(problem.errno) if problem.errno else f"not sound HDF5 ({problem})"
        raise InputError(f"Cannot read {str(path)!r}: {reason}.") from None
    except InputError as problem:
        raise InputError(f"{str(path)!r}: {problem}") from None
    except (KeyError, RuntimeError, TypeError, ValueError, MemoryError) as problem:
        # What h5py raises depends on which part of the file is damaged.
        raise InputError(f"Cannot read {str(path)!r}: not sound HDF5 ({problem}).") from None
    each = zip(recording.episodes, notes.read_all(path, recording.description))
    return recording._replace(episodes=[episode._replace(noted=noted) for episode, noted in each])


def _description(json_path: Path) -> Any:
    try:
        return json.loads(json_path.read_bytes())
    except (OSError, ValueError) as problem:
        raise InputError(f"Cannot read {json_path.name!r}, which describes it: {problem}") from None


def _field(parent: Any, where: str, name: str, kind: type, default: Any = None) -> Any:
    """Null means the default, and a field without a default is required."""
    if not isinstance(parent, dict):
        raise InputError(f"In the JSON, {where} must be an object, not {parent!r:.60}.")
    value = default if parent.get(name) is None else parent[name]
    if kind is int and isinstance(value, float) and value.is_integer():  # As pandas writes them.
        value = parent[name] = int(value)
    if type(value) is not kind:
        found = "is missing" if value is None else f"is {value!r:.60}"
        raise InputError(f"In the JSON, {name!r} of {where} {found}, but must be {_KINDS[kind]}.")
    return value


def _recording(file: Any, description: Any) -> Recording:
    env_info = _field(description, "the top level", "env_info", dict)
    for field in (("env_id", str), ("env_kwargs", dict), ("max_episode_steps", int, 0)):
        _field(env_info, "env_info", *field)
    entries = _field(description, "the top level", "episodes", list)
    episodes = [_episode(file, entry, f"episodes[{i}]") for i, entry in enumerate(entries)]
    names = {episode.name for episode in episodes}
    if len(names) < len(episodes):
        raise InputError("In the JSON, two episodes have the same 'episode_id'.")
    if not episodes:
        raise InputError("The JSON lists no episodes.")
    modes = sorted({episode.entry["control_mode"] for episode in episodes})
    if len(modes) > 1:
        raise InputError(f"Its episodes must share one control mode, but have {modes}.")
    return Recording(description, modes[0], episodes)


def _episode(file: Any, entry: Any, where: str) -> Episode:
    name = f"traj_{_field(entry, where, 'episode_id', int)}"
    _field(entry, where, "control_mode", str)
    if isinstance(entry.get("episode_seed"), list):  # Some betas write all environments' seeds.
        entry["episode_seed"] = next(iter(entry["episode_seed"]), None)
    seed = _field(entry, where, "episode_seed", int)
    reset_kwargs = _field(entry, where, "reset_kwargs", dict, {})
    options = _field(reset_kwargs, f"{where}.reset_kwargs", "options", dict, {})
    if not 0 <= seed < 2**32:
        raise InputError(f"In the JSON, 'episode_seed' of {where} must be from 0 to 2**32 - 1.")
    if f"{name}/actions" not in file:
        raise InputError(f"The JSON lists {name}, but the file has no {name}/actions.")
    group = file[name]
    actions = rows_of(group["actions"], slice(None))
    is_table = isinstance(actions, np.ndarray) and actions.ndim == 2 and actions.dtype.kind in "fi"
    if not (is_table and len(actions) and np.isfinite(actions).all()):
        raise InputError(f"{name}/actions must be one robot's finite (steps, width) numbers.")
    # Not get() or items(), which take a damaged entry for an absent one.
    states = group["env_states"] if "env_states" in group else None  # noqa: SIM401
    first_state = rows_of(states, 0) if isinstance(states, h5py.Group) else None
    for part in ("actors", "articulations") if first_state else ():
        _check_start(f"{name}/env_states/{part}", (first_state or {}).get(part, {}))
    options = {key: value for key, value in options.items() if key != "env_idx"}
    robots = {}
    if first_state and "articulations" in first_state:
        robots = rows_of(group["env_states/articulations"], slice(None))
    for robot, rows in robots.items():
        if not np.isfinite(rows).all():
            raise InputError(f"{name}/env_states/articulations/{robot} has NaN or infinity.")
    robots = {robot: rows for robot, rows in robots.items() if len(rows) == len(actions) + 1}
    return Episode(entry, seed, options, actions, first_state, robots, "rewards" in group)


def rows_of(node: Any, rows: int | slice) -> Any:
    """Of a dataset, or as nested dictionaries, of all that are in a group."""
    if isinstance(node, h5py.Group):
        return {name: rows_of(node[name], rows) for name in node}
    if not node.shape or not node.shape[0]:
        raise InputError(f"{node.name[1:]} has no rows.")
    return node[rows]


def _check_start(where: str, state: Any) -> None:
    """The simulator takes any numbers for a body's state, and fails only later."""
    if isinstance(state, dict):
        for name, part in state.items():
            _check_start(f"{where}/{name}", part)
        return
    values = np.ravel(state)
    if values.dtype.kind not in "fiu":
        raise InputError(f"{where} must hold numbers, not {values.dtype}.")
    for column in np.flatnonzero(~np.isfinite(values)):
        raise InputError(f"The first row of {where} has {values[column]} in column {column}.")
    if len(values) >= 7 and not values[3:7].any():
        raise InputError(f"The first row of {where} has a zero quaternion, so it is no pose.")


def _pair(path: Path) -> tuple[Path, Path]:
    if path.suffix != ".h5":
        raise InputError(f"A trajectory file's name must end in .h5, but {str(path)!r} does not.")
    return path, path.with_suffix(".json")


class Output:
    """Where a recording is going. Its files appear only once both are complete."""

    def __init__(self, path: Path, source: Path, overwrite: bool) -> None:
        self._paths, self._overwrite = _pair(path), overwrite
        self._inputs = (*_pair(source), source.resolve().with_suffix(".json"))
        self._check()

    def _check(self) -> None:
        for path in self._paths:
            if path.exists() and any(x.exists() and path.samefile(x) for x in self._inputs):
                raise InputError(f"{str(path)!r} is part of the input. Choose another output.")
            if path.is_dir():
                raise InputError(f"{str(path)!r} is a folder. Choose another output.")
        for path in self._paths:
            if os.path.lexists(path) and not self._overwrite:
                raise InputError(f"{str(path)!r} exists. Choose another output, or --overwrite.")

    @contextmanager
    def writing(self, description: dict[str, Any]) -> Iterator[Callable[[str, Any], None]]:
        """Gives a function that adds a group. ``description`` is written when the block ends."""
        with draft_folder(self._paths[0]) as folder:
            drafts = _pair(folder / "draft.h5")
            with hdf5_writer(drafts[0]) as file:

                def write(name: str, arrays: Any) -> None:
                    file.add(name, arrays)
                    file.commit()

                yield write
            drafts[1].write_text(json.dumps(description, indent=2), encoding="utf-8")
            self._check()  # Again, as converting takes a while.
            try:
                self._publish(drafts)
            except KeyboardInterrupt:
                self._publish(drafts)  # One file without the other is of no use.
                raise

    def _publish(self, drafts: tuple[Path, Path]) -> None:
        for draft, path in zip(drafts, self._paths):
            if draft.exists():
                os.replace(draft, path)
