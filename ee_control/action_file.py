"""An ``ActionController``'s file: JSON with all that defines it, so that it needs no robot file."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.action_format import ActionFormat
from ee_control.backends.runtime import outside_transforms
from ee_control.control.actions import Command
from ee_control.control.collision.shapes import Shape
from ee_control.control.parameters import UNREADABLE, Use, require
from ee_control.control.presets import PRESETS, TorquePreset
from ee_control.control.problem import Arm
from ee_control.control.settings import parse_settings
from ee_control.control.term import Spec
from ee_control.control.terms.collisions import as_json
from ee_control.errors import InputError
from ee_control.program.arrays import as_tuples
from ee_control.program.per_env import PerEnv
from ee_control.robot import tree
from ee_control.robot.chain import Branch, Chain, Segment
from ee_control.robot.collision import model as collision
from ee_control.robot.collision.pairs import Pair
from ee_control.robot.inertia import multibody
from ee_control.tensors import Placement

_KIND, _FORMAT = "ee_control.ActionController", 1
DAMAGED = (*UNREADABLE, LookupError, AttributeError, AssertionError)
"""What a spec raises, when it is read or built, if a part is missing or of the wrong kind."""


def dumps(spec: Spec) -> str:
    chain = spec.arm.chain
    whole = {
        "format": _KIND,
        "format_version": _FORMAT,
        "preset": spec.preset.name,
        "action": dataclasses.asdict(spec.command),
        "settings": spec.settings.changed,
        "controlled_joints": spec.arm.joints,
        "chain": {
            **{name: getattr(chain, name) for name in ("base", "joint_names", *_PER_JOINT)},
            "branches": chain._branches,
        },
        "given": spec.given,
        "collision_model": spec.collision_model and vars(spec.collision_model),
        "skeleton": spec.skeleton,
    }
    lines = (f"{json.dumps(k)}: {json.dumps(_plain(x), allow_nan=False)}" for k, x in whole.items())
    return "{\n  " + ",\n  ".join(lines) + "\n}\n"


_PER_JOINT = ("lower", "upper", "max_velocity")


def _plain(value: Any) -> Any:
    """JSON has no infinity and no tensors, so each becomes an object with one key."""
    if isinstance(value, PerEnv):
        return {"per_env": _plain(value.tensor.tolist())}
    if isinstance(value, Tensor):
        return {"tensor": _plain(value.tolist())}
    if isinstance(value, (np.ndarray, np.generic)):
        return _plain(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return {"number": str(value)}
    if isinstance(value, Shape) or hasattr(value, "_asdict"):
        return _plain(as_json(value) if isinstance(value, Shape) else value._asdict())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value


def loads(text: str | bytes, placement: Placement) -> Spec:
    """An ``InputError``'s message is the rest of a sentence about the file."""

    def special(entry: dict[str, Any]) -> Any:
        key, value = next(iter(entry.items())) if len(entry) == 1 else (None, None)
        if key in ("per_env", "tensor") and isinstance(value, list):
            with outside_transforms():
                tensor = torch.tensor(value, dtype=placement.dtype, device=placement.device)
            return PerEnv(tensor) if key == "per_env" else tensor
        return float(value) if key == "number" and isinstance(value, str) else entry

    try:
        whole = json.loads(text, object_hook=special)
    except UNREADABLE as problem:
        raise InputError(f"is not whole JSON: {problem}.") from None
    if not isinstance(whole, dict) or whole.get("format") != _KIND:
        raise InputError("was not written by ActionController.save.")
    if (version := whole.get("format_version")) != _FORMAT:
        raise InputError(
            f"has the format {version!r}, and this ee_control reads {_FORMAT}. Upgrade ee_control."
        )
    try:
        return _spec(whole)
    except DAMAGED as problem:
        raise InputError(f"is damaged: {problem!r}.") from None


def _spec(whole: dict[str, Any]) -> Spec:
    preset, settings = PRESETS[whole["preset"]], whole["settings"]
    if isinstance(count := settings.get("max_iterations"), float) and count.is_integer():
        settings["max_iterations"] = int(count)  # Some tools write 12 as 12.0.
    chain, joints = _chain(whole["chain"]), int(whole["controlled_joints"])
    require(0 < joints <= len(chain.joint_names))
    return Spec(
        Arm(chain, joints),
        parse_settings(settings),
        preset,
        Use.TORQUE_MODES if isinstance(preset, TorquePreset) else Use.POSITION_MODES,
        _command(whole["action"]),
        {k: as_tuples(x) if isinstance(x, list) else x for k, x in whole["given"].items()},
        whole["collision_model"] and _collision_model(whole["collision_model"]),
        whole["skeleton"] and _skeleton(whole["skeleton"]),
    )


def _command(entry: dict[str, Any]) -> Command:
    """A mode's action has no gripper, and its scales are among what is given."""
    is_a_modes = entry.keys() == {x.name for x in dataclasses.fields(Command)}
    return Command(**entry) if is_a_modes else ActionFormat.from_dict(entry)


def _record(kind: Any, entry: dict[str, Any], **readers: Any) -> Any:
    """A named tuple. The fields without a reader are numbers, or nested lists of them."""
    return kind(**{name: readers.get(name, as_tuples)(entry[name]) for name in kind._fields})


def _each(kind: Any, **readers: Any) -> Any:
    return lambda entries: tuple(_record(kind, entry, **readers) for entry in entries)


def _segment(entry: dict[str, Any]) -> Any:
    return _record(Segment, entry, prismatic=bool, driver=int)


def _chain(entry: dict[str, Any]) -> Chain:
    branches = _each(Branch, tip=str, segments=lambda x: tuple(map(_segment, x)))
    (tip, segments, in_last_joint), *others = branches(entry["branches"])
    names = tuple(map(str, entry["joint_names"]))
    lower, upper, speeds = per_joint = [as_tuples(entry[name]) for name in _PER_JOINT]
    require(np.shape(per_joint) == (3, len(names)) and np.less_equal(lower, upper).all())
    base = str(entry["base"])
    return Chain(base, tip, names, lower, upper, segments, in_last_joint, speeds, tuple(others))


def _collision_model(entry: dict[str, Any]) -> Any:
    shapes = _each(tree.Shape, points=lambda x: np.array(x, np.float64), radius_m=float)
    return collision.CollisionModel(
        _each(collision.Body, parent=int, joint=_segment)(entry["bodies"]),
        _each(
            collision.Link,
            name=str,
            body=int,
            shapes=lambda x: tuple(s.checked() for s in shapes(x)),
        )(entry["links"]),
        tuple((int(body), np.array(pose, np.float64)) for body, pose in entry["tips"]),
        _each(Pair, first=int, second=int)(entry["pairs"]),
    )


def _skeleton(entry: dict[str, Any]) -> Any:
    bodies = _each(multibody.Body, parent=int, prismatic=bool, driver=int)
    return _record(multibody.Skeleton, entry, bodies=bodies, tip_body=int)
