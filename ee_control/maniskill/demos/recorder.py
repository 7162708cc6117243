"""Record episodes so that all which the JSON lists can be read, however the process ends.

HDF5 changes a file in several places to add a group, and a file that is caught in between does not
open. So a hidden twin gets each batch first, and a rename puts it in the output's place. The JSON
follows, by a rename too.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Callable

import h5py  # type: ignore[import-untyped]
import numpy as np
from mani_skill.utils.io_utils import CustomJsonEncoder
from mani_skill.utils.wrappers.record import RecordEpisode

from ee_control.errors import InputError
from ee_control.maniskill.demos import notes, trajectories, waiting
from ee_control.maniskill.demos.trajectories import hdf5_writer

# The arguments of ``gym.make`` that may differ when a run carries on, as on another machine.
_OF_THE_MACHINE = ("num_envs", "sim_backend")


def read_earlier_run(path: Path, seeds: Sequence[int]) -> dict[str, Any] | None:
    """The JSON of the run to carry on, or None if there are no files. Any other file is refused."""
    json_path = path.with_suffix(".json")
    present = [x for x in (json_path, path) if os.path.lexists(x)]
    if not present:
        return None
    try:
        earlier: dict[str, Any] = json.loads(json_path.read_bytes())
        is_ours = earlier.items() >= notes.OF_THE_RECORDER.items() and not any(
            map(Path.is_symlink, present)
        )
        has_episodes = bool(earlier["episodes"])
    except (OSError, ValueError, AttributeError, KeyError):
        is_ours = False
    if not is_ours:
        raise InputError(
            f"{str(present[0])!r} exists, and is not from an earlier run of this command. "
            "Choose another output, or remove it."
        )
    done = [episode.seed for episode in trajectories.read(path).episodes] if has_episodes else []
    if done[: len(seeds)] != list(seeds[: len(done)]):
        raise _other_run(path, f"its seeds begin {done[:3]}, not {list(seeds[:3])}")
    return earlier if done else None


def _other_run(path: Path, difference: str) -> InputError:
    return InputError(
        f"{str(path)!r} exists, and this run cannot carry it on: {difference}. Give the same "
        "options, settings and number of ranks as before, or choose another output."
    )


def _check_is_same_run(path: Path, earlier: dict[str, Any], now: dict[str, Any]) -> None:
    def choices(description: dict[str, Any]) -> dict[str, Any]:
        info, note = description["env_info"], description.get(notes.KEY, {})
        arguments = {k: x for k, x in info["env_kwargs"].items() if k not in _OF_THE_MACHINE}
        return {"task": info["env_id"], **arguments, **note.get("settings", {})}

    then, current = choices(earlier), choices(now)
    for name in (k for k in {**then, **current} if then.get(k) != current.get(k)):
        raise _other_run(path, f"its {name} is {then.get(name)!r}, not {current.get(name)!r}")


@contextmanager
def recording(
    env: Any, path: Path, drafts: Path, earlier: dict[str, Any] | None
) -> Iterator[tuple[Any, Callable[[int], list[dict[str, Any]]]]]:
    """Gives a ``RecordEpisode`` to step, and a function that saves its first environments' episodes
    and returns the entries of all so far. ``drafts`` is the output's ``draft_folder``."""
    options = {"save_video": False, "save_on_reset": False, "clean_on_close": False}
    recorder = RecordEpisode(env, os.fspath(drafts), trajectory_name="unused", **options)
    # In memory, as HDF5 does not survive a write that fails. Its JSON has one batch at a time.
    with recorder._h5_file:
        recorder._h5_file = h5py.File("batch", "w", driver="core", backing_store=False)
    recorder._json_path = os.fspath(drafts / "batch.json")
    description = {**_as_json_has(recorder._json_data), **notes.OF_THE_RECORDER}
    twin = drafts / "twin.h5"
    with closing(recorder):
        if earlier is not None:
            _check_is_same_run(path, earlier, description)
            # A replay must know if any episode comes from a batch.
            if recorder.unwrapped.num_envs > 1:
                earlier["env_info"] = description["env_info"]
            description = earlier
            shutil.copyfile(path, twin)
        entries = description["episodes"]
        recorder._episode_id = max((entry["episode_id"] for entry in entries), default=-1)

        def publish() -> None:
            if not path.with_suffix(".json").exists():  # By this, the next run knows the .h5.
                _replace_json(path, drafts, {**description, "episodes": []})
            _swap(twin, path)
            _replace_json(path, drafts, description)

        with hdf5_writer(twin, keep=[f"traj_{entry['episode_id']}" for entry in entries]) as file:

            def save(count: int) -> list[dict[str, Any]]:
                recorder.flush_trajectory(env_idxs_to_flush=np.arange(count))
                for entry in _as_json_has(recorder._json_data["episodes"]):
                    name = f"traj_{entry['episode_id']}"
                    episode = trajectories.rows_of(recorder._h5_file[name], slice(None))
                    del recorder._h5_file[name]
                    if recorder.unwrapped.num_envs > 1:
                        episode = waiting.cut_out(episode)
                    file.add(name, episode)
                    entries.append({**entry, "elapsed_steps": len(episode["terminated"])})
                recorder._json_data["episodes"].clear()
                file.commit(publish)
                return list(entries)

            yield recorder, save


def _as_json_has(data: Any) -> Any:
    return json.loads(json.dumps(data, cls=CustomJsonEncoder))


def _swap(twin: Path, path: Path) -> None:
    """``path`` gets the twin's content at one instant. The twin is then one commit behind."""
    older = twin.with_name("older.h5")
    try:
        os.link(path, older)
    except OSError:  # There is no such file yet, or this file system has no hard links.
        shutil.copyfile(twin, older)
    os.replace(twin, path)
    os.replace(older, twin)


def _replace_json(path: Path, drafts: Path, description: dict[str, Any]) -> None:
    with (drafts / "draft.json").open("w", encoding="utf-8") as file:
        json.dump(description, file, indent=2)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path.with_suffix(".json"))
