"""Find the methods of ManiSkill's that someone has replaced, and notice changes to a live arm.

The kernels copy what those methods do instead of calling them, so a replacement would be lost.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any, Callable

import numpy as np
from torch import Tensor

# Find the methods of ManiSkill's that a user or another library has replaced.
#
# The kernels copy what those methods do instead of calling them, so a replacement would be lost.


_STOCK, _OURS = "mani_skill", "ee_control"


def overridden(thing: Any, names: Iterable[str]) -> list[str]:
    """Those of ``names`` that are replaced on the object or the module, in a subclass, or by a
    patch of a class. Each comes after its owner's name, for a message."""
    if inspect.ismodule(thing):
        foreign = (name for name in names if not _is_from(_STOCK, getattr(thing, name)))
        return [f"{thing.__name__}.{name}" for name in foreign]
    cls = thing if isinstance(thing, type) else type(thing)
    found = ((_owner_of_replacement(thing, cls, name), name) for name in names)
    return [f"{owner.__name__}.{name}" for owner, name in found if owner is not None]


def stock_class(controller: Any) -> type:
    """The class that a controller of ours would have without the plugin."""
    return _after_ours(controller.__class__)


@cache
def _after_ours(cls: type) -> type:
    last_of_ours = max(i for i, base in enumerate(cls.__mro__) if _package(base) == _OURS)
    return cls.__mro__[last_of_ours + 1]


def is_stock(function: Any) -> bool:
    return _is_from(_STOCK, function)


def _owner_of_replacement(thing: Any, cls: type, name: str) -> type | None:
    if thing is not cls and name in vars(thing):
        # Undoing a patch often leaves the bound method behind.
        method = vars(thing)[name]
        function, owner = getattr(method, "__func__", None), getattr(method, "__self__", None)
        if owner is not thing or function is not getattr(cls, name, None):
            return cls
    stock_module = None
    for base in (base for base in cls.__mro__ if name in vars(base)):
        # Stock's pose controller may pass a call on to the position controller beside it. What
        # lies further up is either not called, or called by our code too.
        if stock_module not in (None, base.__module__):
            break
        package = _package(base)
        if package not in (_STOCK, _OURS) or not _is_from(package, vars(base)[name]):
            return base
        if package == _STOCK:
            stock_module = base.__module__
    return None


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_from(package: str, attribute: Any) -> bool:
    """By the function's globals, since ``functools.wraps`` copies its name and its module."""
    function: Any = attribute.fget if isinstance(attribute, property) else attribute
    origin = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if origin == _OURS and hasattr(function, "__wrapped__"):
        return _is_from(package, function.__wrapped__)
    return bool(origin == package)


class Watch:
    """Remembers attributes. No comparison reads a GPU's memory.

    Args:
        attributes: Objects, each with the dotted paths to watch on it. Absent ones are left out.
        tensors: Objects, each with the names of tensors whose memory a kernel reads. Writing into
            those is no change, but replacing one, or its memory, is.
    """

    def __init__(
        self,
        attributes: Iterable[tuple[Any, Sequence[str]]],
        tensors: Iterable[tuple[Any, Sequence[str]]] = (),
    ) -> None:
        self._attributes: list[tuple[Any, Any, Any]] = []
        self._copied: list[tuple[Any, Any]] = []
        places: list[Any] = [
            (attrgetter(name), owner) for owner, names in tensors for name in names
        ]
        in_place = {read(owner).data_ptr() for read, owner in places}
        for owner, paths in attributes:
            found = {path: _read(owner, path) for path in paths}
            found = {path: value for path, value in found.items() if value is not _ABSENT}
            if found:
                seen = tuple(map(_snapshot, found.values()))
                # With one path, attrgetter gives no tuple.
                self._attributes.append((attrgetter(*found), owner, seen if seen[1:] else seen[0]))
            for read, array in _real_arrays(found):
                if isinstance(array, Tensor):
                    places.append((read, owner))
                if not isinstance(array, Tensor) or (
                    array.device.type == "cpu" and array.data_ptr() not in in_place
                ):
                    self._copied.append((array, array.tolist()))
        self._tensors = [(read, x, read(x), read(x).data_ptr()) for read, x in places]

    def expire(self) -> None:
        """See a change from now on."""
        self._attributes = [(id, None, ())]

    def sees_change(self) -> bool:
        try:
            for read, owner, tensor, address in self._tensors:
                if read(owner) is not tensor or tensor.data_ptr() != address:
                    return True
            for read, owner, seen in self._attributes:
                if read(owner) != seen:
                    return True
            for array, values in self._copied:
                if array.tolist() != values:
                    return True
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            return True  # Something was deleted, or became an array, which == cannot compare.
        return False


_ABSENT = object()


def _read(owner: Any, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError:
        return _ABSENT


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return [_snapshot(item) for item in value] if isinstance(value, list) else value


def _real_arrays(found: dict[str, Any]) -> Iterator[tuple[Callable[[Any], Any], Any]]:
    """Each array of real numbers after its getter: ``rot_lower``, say, or the ``alpha`` in a dict.
    Unless a kernel reads one in place, it has a copy of its values."""
    for path, value in found.items():
        places: list[Any] = [(attrgetter(path), value)]
        if isinstance(value, dict):
            places = [(partial(_item, attrgetter(path), key), item) for key, item in value.items()]
        for read, x in places:
            if isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x.is_floating_point()):
                yield read, x


def _item(read: Callable[[Any], Any], key: Any, owner: Any) -> Any:
    return read(owner)[key]
