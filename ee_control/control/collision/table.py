"""Write parts and their pairs as the table that ``program/tables.py`` lays out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ee_control.errors import InputError
from ee_control.program.tables import FEW_VERTICES, VERTEX_BLOCK, Header, Kind, Leaf
from ee_control.robot.bodies import BASE, Body, ancestors
from ee_control.robot.tree import Floats, Shape

MOST_LEAVES = 400_000
_MOST_NUMBERS = 2**24  # float32 holds every whole number up to this, and so every offset.
_MOST_VERTICES, _FAR_M = 2**15, 1e9


class Column(NamedTuple):
    """Where a value lies among each environment's own numbers."""

    number: int


class Leaves(NamedTuple):
    """L convex shapes with as many vertices each."""

    vertices: Floats
    """``(L, V, 3)``. With none, it is the half-space below z = 0."""
    radius_m: float = 0.0
    name: int = -1

    @classmethod
    def of(cls, shape: Shape, name: int = -1) -> Leaves:
        return cls(shape.points[None], shape.radius_m, name)

    def moved(self, pose: Floats) -> Leaves:
        return self._replace(vertices=self.vertices @ pose[:3, :3].T + pose[:3, 3])


HALF_SPACE = Leaves(np.zeros((1, 0, 3)))


class Part(NamedTuple):
    """Each number, or tuple of them, may be a ``Column`` instead."""

    tree: Any
    name: Any
    body: int = BASE
    kind: Kind = Kind.FIXED
    position: Any = 0.0
    turn: Any = 0.0
    scale: tuple[Any, Any, Any] = (1.0, 1.0, 1.0)
    radius_m: Any = 0.0
    switch: Any = 0.0
    when: int = 0
    frame: Any = ()
    """For one that is simulated or held, the 12 numbers of a ``(3, 4)`` pose."""


class Second(NamedTuple):
    """A pair's second part, with what is known of their distance."""

    part: Part
    reach_m: float
    least_m: float = -math.inf
    most_m: float = math.inf
    has_allowances: bool = True


class Table:
    def __init__(self, bodies: Sequence[Body]) -> None:
        self._bodies, self._chunks, self._size = bodies, list[Floats](), 0
        self._known: dict[Any, int] = {}
        self._trees: list[int] = []
        self._groups: list[tuple[int, int, int]] = []
        self._leaf_count = 0
        self._add(np.zeros(len(Header)))

    def tree(self, leaves: Sequence[Leaves], is_link: bool = False) -> int:
        """Its number, which counts from 0."""
        self._leaf_count += sum(len(x.vertices) for x in leaves)
        check_leaf_count(self._leaf_count)
        offsets, boxes = zip(*map(self._leaves, leaves))
        order, nodes = _heap(np.concatenate(boxes))
        size = [len(order), (len(nodes) + 1) // 2, 0]
        if is_link and leaves[1:] and len({x.radius_m for x in leaves}) == 1:
            together = np.concatenate([x.vertices for x in leaves], axis=1)
            size[-1] = self._leaves(leaves[0]._replace(vertices=together))[0][0]
        record = [nodes[0], _capsule_and_reach(leaves), size, nodes, np.concatenate(offsets)[order]]
        self._trees.append(self._add(np.concatenate(record, axis=None)))
        return len(self._trees) - 1

    def group(self, first: Part, seconds: Sequence[Second]) -> None:
        if not seconds:
            return
        # Many obstacles meet the same links.
        if (key := (first.body, *seconds)) not in self._known:
            rows, last = [], first.body
            for second in sorted(seconds, key=lambda x: x.part.body):
                part, body = self._part(second.part), second.part.body
                (path, length_m), (hop, _) = self._path(first.body, body), self._path(last, body)
                lever_m = (length_m + second.reach_m) * second.has_allowances
                rows.append((part, path, hop, second.least_m, second.most_m, lever_m))
                last = body
            self._known[key] = self._add(rows)
        self._groups.append((self._part(first), self._known[key], len(seconds)))

    def finished(self, checks: Sequence[Sequence[float]], reach_m: float) -> Floats:
        groups, trees = self._add(self._groups), self._add(self._trees)
        self._chunks[0][:] = (
            groups,
            len(self._groups),
            self._add(checks),
            len(checks),
            trees,
            reach_m,
        )
        if self._size > _MOST_NUMBERS:
            raise InputError(
                f"The collision shapes take {self._size:,} numbers, over the limit of "
                f"{_MOST_NUMBERS:,}. Use fewer obstacles, or coarser meshes."
            )
        return np.concatenate(self._chunks)

    def _add(self, numbers: Any) -> int:
        self._chunks.append(np.array(numbers, np.float64).ravel())
        self._size += len(self._chunks[-1])
        return self._size - len(self._chunks[-1])

    def _once(self, *numbers: float) -> int:
        if numbers not in self._known:
            self._known[numbers] = self._add(numbers)
        return self._known[numbers]

    def _part(self, part: Part) -> int:
        def at(value: Any) -> int:
            return -1 - value.number if isinstance(value, Column) else self._once(*np.ravel(value))

        return self._once(
            *(
                part.body - BASE,
                at(part.tree),
                at(part.name),
                at(part.switch),
                part.when,
                part.kind,
            ),
            *map(at, (part.position, part.turn, *part.scale, part.radius_m)),
            self._once(*part.frame),
        )

    def _path(self, first: int, second: int) -> tuple[int, float]:
        """Its offset, and the length of the links after its first joint."""
        up, down = ancestors(self._bodies, first), ancestors(self._bodies, second)
        way = [
            *((x, -1) for x in up if x not in down),
            *((x, 1) for x in down[::-1] if x not in up),
        ]
        steps, pending = [], np.eye(4)
        for body, sign in way:
            joint = self._bodies[body].joint
            fixed = np.array(joint.joint_in_previous)
            frame = pending @ fixed if sign > 0 else pending
            pending = np.eye(4) if sign > 0 else np.linalg.inv(fixed)
            moving = joint.driver, sign * joint.multiplier, sign * joint.offset, joint.prismatic
            steps.append((float(np.linalg.norm(frame[:3, 3])), *moving, *frame[:3].flat))
        assert not way or way[-1][1] > 0, "The bodies are numbered depth first."
        return self._once(len(steps), *np.ravel(steps)), sum(step[0] for step in steps[1:])

    def _leaves(self, leaves: Leaves) -> tuple[Any, Floats]:
        """Their ``(L,)`` offsets and ``(L, 6)`` boxes."""
        vertices, radius_m, name = leaves
        rows, count, _ = vertices.shape
        if count >= _MOST_VERTICES:
            raise InputError(f"A convex shape has {count:,} vertices, over {_MOST_VERTICES:,}.")
        stride = count if count <= FEW_VERTICES else -(-count // VERTEX_BLOCK) * VERTEX_BLOCK
        records = np.empty((rows, Leaf.VERTICES + 3 * stride))
        records[:, : Leaf.VERTICES] = count, stride, radius_m, name
        padded = vertices[:, np.minimum(np.arange(stride), count - 1)]
        records[:, Leaf.VERTICES :] = padded.swapaxes(1, 2).reshape(rows, -1)
        offsets = self._add(records) + records.shape[1] * np.arange(rows)
        if not count:
            return offsets, np.array([[-_FAR_M] * 3 + [_FAR_M, _FAR_M, 0.0]])
        return offsets, np.hstack(
            [vertices.min(axis=1) - radius_m, vertices.max(axis=1) + radius_m]
        )


def check_leaf_count(count: int) -> None:
    if count > MOST_LEAVES:
        raise InputError(
            f"There are at least {count:,} convex shapes and mesh faces to keep clear of, over the "
            f"limit of {MOST_LEAVES:,}. Use fewer obstacles, or coarser meshes."
        )


def reach_of(shapes: Sequence[Shape]) -> float:
    """Metres from their frame's origin."""
    return max(float(np.linalg.norm(x.points, axis=1).max()) + x.radius_m for x in shapes)


def _heap(boxes: Floats) -> tuple[Any, Floats]:
    """The leaves' order, and the heap's boxes. Each level is halved along its longest side."""
    count, width = len(boxes), 1 << (len(boxes) - 1).bit_length()
    centres = np.full((width, 3), np.nan, np.float32)  # The padding is sorted to the end.
    centres[:count] = boxes[:, :3] + boxes[:, 3:]
    order = np.arange(width)[None]
    while order.shape[1] > 2:
        own = centres[order]
        sides = np.fmax.reduce(own, axis=1) - np.fmin.reduce(own, axis=1)
        keys = own[np.arange(len(own)), :, sides.argmax(axis=1)]
        order = np.take_along_axis(order, keys.argsort(axis=1), 1).reshape(2 * len(order), -1)
    order = order.ravel()[order.ravel() < count]
    levels = [
        np.vstack([boxes[order], np.tile(np.repeat([_FAR_M, -_FAR_M], 3), (width - count, 1))])
    ]
    while len(below := levels[0]) > 1:
        lower, upper = np.minimum(below[::2], below[1::2]), np.maximum(below[::2], below[1::2])
        levels.insert(0, np.hstack([lower[:, :3], upper[:, 3:]]))
    return order, np.vstack(levels)


def _capsule_and_reach(leaves: Sequence[Leaves]) -> Floats:
    """The capsule lies along the principal axis, and bounds a slanted link better than a box."""
    points = np.vstack([x.vertices.reshape(-1, 3) for x in leaves])
    if not len(points):
        return np.repeat([0.0, _FAR_M], [6, 2])
    skin_m, mean = max(x.radius_m for x in leaves), points.mean(axis=0)
    axes = np.linalg.eigh((points - mean).T @ (points - mean))[1]
    local = points @ axes
    middle = (local.min(axis=0) + local.max(axis=0))[:2] / 2
    across = ((local[:, :2] - middle) ** 2).sum(axis=1)
    slack = np.sqrt(across.max() - across)
    ends = np.sort([(local[:, 2] + slack).min(), (local[:, 2] - slack).max()])
    ends_m = np.column_stack([[middle] * 2, ends]) @ axes.T
    sizes_m = np.sqrt([across.max(), (points**2).sum(axis=1).max()]) + skin_m
    return np.concatenate([ends_m, sizes_m], axis=None)
