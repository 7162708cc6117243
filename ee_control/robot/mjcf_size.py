"""Refuse an MJCF file that is past the limits, before MuJoCo is given it.

MuJoCo builds every copy that a file asks for while it parses, in time that grows faster than their
number, and cannot be interrupted. A few lines can ask for millions.
"""

from __future__ import annotations

import math
import os
from contextlib import suppress
from html.parser import HTMLParser
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from ee_control.errors import RobotError
from ee_control.robot.tree import MOST_JOINTS, check_count, read_file

MOST_ELEMENTS = 50_000
MOST_NESTED_FILES = 32
_HOLDS_JOINTS = ("body", "frame", "replicate")  # Elsewhere a <joint> is a default or a reference.


class _Model(NamedTuple):
    root: Element
    """With its includes in place."""
    parts: dict[tuple[str, str | None], Element]
    """By tag and name."""
    attachable: dict[str | None, _Model]


class _TooManyElements(Exception):
    pass


def check_size(source: str, text: str) -> None:
    """Faults of any other kind are left to MuJoCo, which words them better."""
    counter = _Counter(source)
    try:
        counter.model(os.path.expanduser(source), text, ())
    except _TooManyElements:
        raise RobotError(
            f"{source}: The robot has over {MOST_ELEMENTS} elements with its includes and copies, "
            f"the limit. Of those, {MOST_JOINTS} may be bodies and {MOST_JOINTS} joints."
        ) from None


class _Counter:
    def __init__(self, source: str) -> None:
        self._source, self._elements_read, self._elements_built = source, 0, 0
        self._texts: dict[str, str] = {}

    def model(self, path: str, text: str, within: tuple[str, ...]) -> _Model:
        """MuJoCo builds each ``<model>`` whole, attached or not, so each must keep the limits."""
        folder, within = os.path.dirname(path), (*within, path)
        assets: list[tuple[str | None, _Model]] = []
        root = self._expanded(text, folder, within, assets)
        model = _Model(root, {(x.tag, x.get("name")): x for x in root.iter()}, dict(assets))
        self._count(model)
        return model

    def _expanded(
        self,
        text: str,
        folder: str,
        within: tuple[str, ...],
        assets: list[tuple[str | None, _Model]],
    ) -> Element:
        """``within`` ends with the file of this text, and ``folder`` is its model's."""
        # An element has two tags at most. A long text counts too, as one file may be named often.
        self._elements_read += max(text.count("<") // 2, len(text) // 512, 1)
        if self._elements_read > MOST_ELEMENTS:
            raise _TooManyElements
        reader = _Reader()
        with suppress(AssertionError, NotImplementedError):  # A broken <![ section.
            reader.feed(text)
        root = next(iter(reader.document), reader.document)
        for element in [x for x in root.iter() if x.tag in ("include", "model")]:
            if (path := self._find(element.get("file", ""), folder, within)) is None:
                continue
            if path not in self._texts:
                self._texts[path] = read_file(path, "MJCF")[1]
            if element.tag == "include":
                element.extend(self._expanded(self._texts[path], folder, (*within, path), assets))
            else:
                model = self.model(path, self._texts[path], within)
                assets.append((element.get("name") or model.root.get("model"), model))
        return root

    def _find(self, name: str, folder: str, within: tuple[str, ...]) -> str | None:
        """As MuJoCo looks: beside the model's main file, then beside the file that names it."""
        folders = (folder, os.path.dirname(within[-1]))
        places = (os.path.normpath(os.path.join(x, name.replace("\\", "/"))) for x in folders)
        path = next(filter(os.path.isfile, places), None)
        if path is not None and any(os.path.samefile(path, outer) for outer in within):
            raise RobotError(f"{self._source}: {name!r} includes or attaches itself.")
        if len(within) > MOST_NESTED_FILES:
            raise RobotError(
                f"{self._source}: Files are nested more than {MOST_NESTED_FILES} deep, the limit."
            )
        return path

    def _count(self, model: _Model) -> None:
        all_joints, all_bodies = 0, 1  # The world.
        waiting = [(model.root, "", 1, model)]
        while waiting and self._elements_built <= MOST_ELEMENTS:
            element, parent, copies, owner = waiting.pop()
            tag, children = element.tag, list(element)
            elements, bodies, joints = _made_by(element, parent)
            self._elements_built += copies * elements
            all_bodies += copies * bodies
            all_joints += copies * joints
            if tag == "replicate":
                count = _product(element, "count")
                check_count(self._source, count, "copies in one <replicate>")
                copies *= count
            elif tag == "attach":
                owner, children = _attached(element, owner)
            inside = parent if tag == "include" else tag
            waiting += [(child, inside, copies, owner) for child in children]
        if not waiting:  # Otherwise the counts are incomplete.
            check_count(self._source, all_joints, "joints")
            check_count(self._source, all_bodies, "bodies")
        if self._elements_built > MOST_ELEMENTS:
            raise _TooManyElements


def _attached(attach: Element, owner: _Model) -> tuple[_Model, list[Element]]:
    """The model that it takes from, and what it takes."""
    model = owner.attachable.get(attach.get("model"), owner)
    for tag in ("body", "frame"):
        if attach.get(tag) and (tag, attach.get(tag)) in model.parts:
            return model, [model.parts[tag, attach.get(tag)]]
    # All of it, also for a name that only a copy has.
    return model, [] if model is owner else [model.root]


def _made_by(element: Element, parent: str) -> tuple[int, int, int]:
    """The elements, bodies and joints that this one stands for, without its children."""
    tag, kind = element.tag, element.get("type", "grid")
    if tag not in ("composite", "flexcomp"):
        is_joint = tag in ("joint", "freejoint") and parent in _HOLDS_JOINTS
        return 1, tag in ("body", "link"), is_joint  # MuJoCo reads URDF too.
    listed = len(element.get("point", element.get("vertex", "")).split()) // 3
    points = listed or _product(element, "count")
    if kind in ("box", "cylinder", "ellipsoid"):  # Only the surface has points.
        points -= math.prod(max(n - 2, 0) for n in _numbers(element, "count"))
    if tag == "composite":
        return max(points, 1), max(points - 1, 0), max(points - 2, 0)
    if element.get("rigid") == "true" or element.get("dof") in ("trilinear", "quadratic"):
        return max(points, 1), _product(element, "cellcount") - 1, 0
    return max(points, 1), points, points * {"radial": 1, "2d": 2}.get(element.get("dof", ""), 3)


def _numbers(element: Element, attribute: str) -> list[int]:
    """Each is at least 1, as MuJoCo builds once even what it then makes no copy of."""
    try:
        return [max(int(word), 1) for word in element.get(attribute, "").split()[:3]]
    except ValueError:
        return []


def _product(element: Element, attribute: str) -> int:
    return min(math.prod(_numbers(element, attribute)), 2**63)


class _Reader(HTMLParser):
    """MuJoCo accepts what an XML parser must refuse, such as "--" in a comment or a bare "&"."""

    def __init__(self) -> None:
        super().__init__()
        self.document = Element("")
        self._open = [self.document]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._open.append(SubElement(self._open[-1], tag, {k: v or "" for k, v in attrs}))

    def handle_endtag(self, tag: str) -> None:
        if len(self._open) > 1:
            self._open.pop()
