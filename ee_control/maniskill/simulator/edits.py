"""Learn in which environments a robot's masses, joints or drives were set, without reading them.

Reading every link of thousands of robots takes longer than a reset. SAPIEN keeps no record of
changes, so its setters are wrapped, from the first torque mode on and for the rest of the process.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

from sapien import physx

MASSES, JOINTS, DRIVES = "masses", "joints", "drives"
_LINK, _JOINT = physx.PhysxArticulationLinkComponent, physx.PhysxArticulationJoint
# Properties, which come with a ``set_`` method, and other methods.
_SETTERS = (
    (_LINK, MASSES, ("mass", "inertia", "cmass_local_pose", "disable_gravity", "attach")),
    (_JOINT, MASSES, ("armature",)),
    (_JOINT, JOINTS, ("pose_in_parent", "pose_in_child", "limit", "limits", "type")),
    (_JOINT, DRIVES, ("drive_property", "drive_properties")),
)
_followers: weakref.WeakKeyDictionary[Any, list[tuple[dict[str, set[int]], int]]]
_followers = weakref.WeakKeyDictionary()


def follow(robot: Any) -> dict[str, set[int]]:
    """A dictionary that from now on gets, for each kind of edit, the environments that had one.
    The caller takes out what it has dealt with."""
    _wrap_setters()
    edits: dict[str, set[int]] = {}
    for env, articulation in enumerate(robot._objs):
        _followers.setdefault(articulation, []).append((edits, env))
    return edits


@functools.cache
def _wrap_setters() -> None:
    for owner, kind, names in _SETTERS:
        for name in (*names, *(f"set_{name}" for name in names)):
            real = getattr(owner, name, None)
            if isinstance(real, property):
                setattr(owner, name, property(real.fget, _noting(kind, real.fset)))
            elif real is not None:
                setattr(owner, name, _noting(kind, real))


def _noting(kind: str, setter: Any) -> Callable[..., Any]:
    @functools.wraps(setter)
    def noted(part: Any, *args: Any, **kwargs: Any) -> Any:
        result = setter(part, *args, **kwargs)
        if _followers:
            link = part.child_link if isinstance(part, _JOINT) else part
            for edits, env in _followers.get(link.articulation, ()):
                edits.setdefault(kind, set()).add(env)
        return result

    return noted
