"""The collision queries in NumPy and float64: the reference for ``fused/c/contacts.h``.

``control/collision/sweep.py`` has the method, and ``program/tables.py`` the table's layout. An
*item* is one pair in one row. Every array has the items or the rows along its first axis.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ee_control.control.collision import sweep
from ee_control.program.tables import (
    Check,
    Contact,
    Group,
    Header,
    Kind,
    Leaf,
    Pair,
    Part,
    Step,
    Tree,
    World,
)
from ee_control.robot.collision import gjk
from ee_control.robot.collision.gjk import dot
from ee_control.robot.tree import Floats

_ITEMS_AT_ONCE = 2**15
_STEP_SIZE = Step.FRAME + 12
_QUARTERS = np.arange(1, 5) / 4
# What a search keeps: these columns of a contact, its normal in the first part, and a vertex.
_FOUND = [
    Contact.DEPTH,
    *range(Contact.TIME, Contact.RADIUS),
    *range(Contact.IS_NEAREST, Contact.VERTEX + 1),
]
WITNESS_SIZE = 13
"""After a contact's numbers: its first part's offset, and its normal and three vertices in that."""


def has_bad_numbers(world: World, numbers: Floats) -> Floats:
    """``(rows, 1)``, from each row's own numbers."""
    is_good = np.ones(len(numbers), bool)
    checks = _records(world.table, Header.CHECKS, len(Check))
    for column, count, least, least_square in checks:
        own = numbers[:, int(column) : int(column + count)]
        is_good &= ((own >= least) & (own < np.inf)).all(axis=1) & (dot(own, own) >= least_square)
    return np.asarray(~is_good[:, None], np.float64)


def nearest(world: World, numbers: Floats, q: Floats, margin_m: Floats, most_m: Floats) -> Floats:
    margins = np.pad(margin_m[:, None], ((0, 0), (0, 2)))
    return _search(world, numbers, q, None, margins, -most_m, np.arange(len(q)))


def is_clear(world: World, numbers: Floats, q: Floats, change: Floats, margin_m: Floats) -> Floats:
    margins, rows = np.pad(margin_m[:, None], ((0, 0), (0, 2))), np.arange(len(q))
    found = _search(world, numbers, q, change, margins, np.zeros(len(q)), rows)
    return np.asarray(found[:, :1] <= 0, np.float64)


def contact(
    world: World,
    numbers: Floats,
    q: Floats,
    change: Floats,
    margins: Floats,
    least_m: Floats,
    active: Floats,
) -> Floats:
    return _search(world, numbers, q, change, margins, least_m, np.flatnonzero(active))


def placements(lib: Any, table: Any, parts: Any, read: Any) -> tuple[Any, Any]:
    """The ``(P, 3, 4)`` frames and ``(P, 3)`` scales of parts that no simulator moves.

    ``lib`` is NumPy or torch, and ``read(references, count)`` gives ``(P, count)`` numbers in it.
    """
    kind = read(parts + Part.KIND, 1)
    start, turn = (read(table[parts + x], n) for x, n in ((Part.POSITION, 3), (Part.TURN, 4)))
    is_segment = kind == int(Kind.SEGMENT)
    vector = lib.where(is_segment, (turn[:, :3] - start) / 2, turn[:, :3])
    length = lib.sqrt((vector * vector).sum(1) + 1e-30)
    x, y, along = vector[:, 0], vector[:, 1], length + abs(vector[:, 2])
    # The shortest turn of z onto the vector; or from below, that after a half turn.
    down, up = lib.stack([-y, along, 0 * x, x], 1), lib.stack([along, -y, x, 0 * x], 1)
    turn = lib.where(kind == int(Kind.POSED), turn, lib.where(vector[:, 2:] < 0, down, up))
    frames = _posed(lib, lib.where(is_segment, start + vector, start), turn)
    sizes = [read(table[parts + Part.X + axis], 1)[:, 0] for axis in range(3)]
    sizes[2] = lib.where(is_segment[:, 0], length, sizes[2])
    return frames, lib.stack(sizes, 1)


def _posed(lib: Any, position: Any, quaternion: Any) -> Any:
    w, x, y, z = (quaternion[:, i] for i in range(4))
    s = 2 / (w * w + x * x + y * y + z * z)
    rows = (
        (1 - s * (y * y + z * z), s * (x * y - w * z), s * (x * z + w * y), position[:, 0]),
        (s * (x * y + w * z), 1 - s * (x * x + z * z), s * (y * z - w * x), position[:, 1]),
        (s * (x * z - w * y), s * (y * z + w * x), 1 - s * (x * x + y * y), position[:, 2]),
    )
    return lib.stack([lib.stack(row, 1) for row in rows], 1)


class _Parts(NamedTuple):
    offsets: Any
    is_present: Any
    trees: Any
    names: Floats
    in_body: Floats
    """``(P, 4, 4)``"""
    scales: Floats
    radii_m: Floats


class _Items(NamedTuple):
    rows: Any
    paths: Any
    first: _Parts
    second: _Parts
    margins_m: Floats
    """``(P, 3)``: the pair's margin, that with its allowance, and its braking distance."""

    @property
    def radii_m(self) -> Floats:
        return self.first.radii_m + self.second.radii_m


def _some(items: Any, chosen: Any) -> Any:
    return type(items)(*(_some(x, chosen) if isinstance(x, tuple) else x[chosen] for x in items))


def _records(table: Floats, place: int, size: int) -> Floats:
    """The header has their offset at this place, and their count at the next."""
    offset, count = map(int, table[place : place + 2])
    return table[offset : offset + count * size].reshape(-1, size)


@np.errstate(all="ignore")
def _search(
    world: World,
    numbers: Floats,
    q: Floats,
    change: Floats | None,
    margins: Floats,
    least_m: Floats,
    rows: Any,
) -> Floats:
    """``(rows, Contact.SIZE + WITNESS_SIZE)``"""
    table, out = world.table, np.zeros((len(q), Contact.SIZE + WITNESS_SIZE))
    out[:, Contact.DEPTH], out[:, Contact.CONTROL] = least_m, 1
    groups = _records(table, Header.GROUPS, len(Group)).astype(int)
    if not (len(groups) and len(rows)):
        return out
    counts = groups[:, Group.PAIR_COUNT]
    firsts = np.repeat(groups[:, Group.FIRST], counts)
    pairs = np.repeat(groups[:, Group.PAIRS], counts) + len(Pair) * _counting(counts)
    search = _Search(world, numbers, q, change, margins, out)
    for some in np.array_split(rows, min(len(rows), 1 + len(rows) * len(pairs) // _ITEMS_AT_ONCE)):
        each = np.repeat(some, len(pairs)), np.tile(firsts, len(some)), np.tile(pairs, len(some))
        search.through(*each)
    return out


def _counting(counts: Any) -> Any:
    """From 0 up to each count in turn."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


class _Search:
    def __init__(
        self,
        world: World,
        numbers: Floats,
        q: Floats,
        change: Floats | None,
        margins: Floats,
        out: Floats,
    ) -> None:
        self._world, self._table, self._numbers, self._q = world, world.table, numbers, q
        self._moves, self._change = change is not None, 0 * q if change is None else change
        self._margins, self._out = margins, out

    def through(self, rows: Any, firsts: Any, pairs: Any) -> None:
        records, (margin_m, added, braking) = self._at(pairs, len(Pair)), self._margins[rows].T
        margin_m = np.where(records[:, Pair.MOST] < margin_m, 0.0, margin_m)
        lever_m, (seconds, paths) = records[:, Pair.LEVER], records[:, :2].astype(int).T
        margins_m = np.stack([margin_m, margin_m + lever_m * added, lever_m * braking], axis=1)
        items = _Items(
            rows, paths, self._parts(firsts, rows), self._parts(seconds, rows), margins_m
        )
        is_present = items.first.is_present & items.second.is_present
        items = _some(items, is_present & (records[:, Pair.LEAST] <= margin_m))

        # The box that the second part sweeps in the first's frame.
        frames = self._frames(items, np.tile([0.0, 1.0][: 1 + self._moves], (len(items.rows), 1)))
        low, high = self._at(items.second.trees, 6).reshape(-1, 2, 3).swapaxes(0, 1)
        middles = _moved(frames, (low + high)[:, None] / 2)
        halves = dot(np.abs(frames[..., :3, :3]), (high - low)[:, None, None] / 2)
        halves += self._derivative(items, 2)[:, None, None] / 8
        swept = np.hstack([(middles - halves).min(axis=1), (middles + halves).max(axis=1)])
        if not self._moves:  # Some near leaves first, whose distances rule out most others.
            self._leaves(items, *self._nearest_leaves(items, swept))
        self._leaves(items, *self._near_leaves(items, swept))

    def _at(self, offsets: Any, count: int) -> Any:
        return np.take(self._table, offsets[:, None] + np.arange(count))

    def _read(self, rows: Any, references: Any, count: int) -> Any:
        index, steps = references.astype(int)[:, None], np.arange(count)
        own = self._numbers[rows[:, None], (steps - 1 - index).clip(0, self._numbers.shape[1] - 1)]
        return np.where(index < 0, own, self._table.take(index + steps, mode="clip"))

    def _parts(self, offsets: Any, rows: Any) -> _Parts:
        table, records = self._table, self._at(offsets, len(Part))
        fields = (Part.TREE, Part.NAME, Part.SWITCH, Part.RADIUS)
        tree, name, switch, radius_m = (self._read(rows, records[:, x], 1)[:, 0] for x in fields)
        in_body, scales = np.tile(np.eye(4), (len(rows), 1, 1)), np.ones((len(rows), 3))
        is_simulated = records[:, Part.KIND] == Kind.SIMULATED
        if (some := (records[:, Part.KIND] != Kind.FIXED) & ~is_simulated).any():
            in_body[some, :3], scales[some] = placements(
                np, table, offsets[some], lambda at, count: self._read(rows[some], at, count)
            )
        if (some := some & (records[:, Part.BODY] > 0)).any():
            tips = self._at(records[some, Part.FRAME].astype(int), 12).reshape(-1, 3, 4)
            in_body[some, :3] = tips @ in_body[some]
        if is_simulated.any():
            own, link = (
                self._simulated(rows[is_simulated], records[is_simulated, x])
                for x in (Part.POSITION, Part.TURN)
            )
            fixed = self._at(records[is_simulated, Part.FRAME].astype(int), 12).reshape(-1, 3, 4)
            in_body[is_simulated, :3] = fixed @ _inverse(link) @ own
        is_present = (switch == records[:, Part.WHEN]) & (tree >= 0)
        trees = table[int(table[Header.TREES]) + tree.clip(0).astype(int)].astype(int)
        return _Parts(offsets, is_present, trees, name, in_body, scales, radius_m)

    def _simulated(self, rows: Any, references: Any) -> Floats:
        places = self._read(rows, references, 1)[:, 0].astype(int)
        poses, frames = self._read(rows, places, 7), np.tile(np.eye(4), (len(rows), 1, 1))
        if (some := places >= 0).any():
            assert self._world.poses is not None
            used, where = np.unique(places[some], return_inverse=True)
            poses[some] = np.array(self._world.poses[used.tolist(), :7].tolist())[where]
        frames[:, :3] = _posed(np, poses[:, :3], poses[:, 3:])
        return frames

    def _steps(self, items: _Items) -> Any:
        """For each place along the paths: the items that have one, its records, and its joints'
        positions and moves."""
        counts = self._table[items.paths]
        for place in range(int(counts.max(initial=0))):
            (some,) = np.nonzero(counts > place)
            steps = self._at(items.paths[some] + 1 + _STEP_SIZE * place, _STEP_SIZE)
            cells, factors = (
                (items.rows[some], steps[:, Step.DRIVER].astype(int)),
                steps[:, Step.MULTIPLIER],
            )
            yield (
                some,
                steps,
                steps[:, Step.OFFSET] + factors * self._q[cells],
                factors * self._change[cells],
            )

    def _frames(self, items: _Items, times: Floats) -> Floats:
        """``(P, S, 3, 4)`` of the second part in the first's frame, at ``(P, S)`` times."""
        frames = np.repeat(_inverse(items.first.in_body)[:, None, :3], times.shape[1], axis=1)
        for some, steps, positions, moves in self._steps(items):
            own = frames[some]
            turned = own[..., :3] @ steps[:, None, Step.FRAME :].reshape(-1, 1, 3, 4)
            x, y, z, origin = np.moveaxis(turned, -1, 0)
            position = (positions[:, None] + times[some] * moves[:, None])[..., None]
            slide = position * steps[:, Step.SLIDES, None, None]
            sine, cosine = np.sin(position - slide), np.cos(position - slide)
            columns = (
                cosine * x + sine * y,
                cosine * y - sine * x,
                z,
                own[..., 3] + origin + slide * z,
            )
            frames[some] = np.stack(columns, axis=-1)
        scales = np.pad(items.second.scales, ((0, 0), (0, 1)), constant_values=1)
        return np.asarray(frames @ (items.second.in_body * scales[:, None])[:, None])

    def _derivative(self, items: _Items, order: int) -> Floats:
        angle, bound = np.zeros((2, len(items.rows)))
        for some, steps, positions, moves in self._steps(items) if self._moves else ():
            slides, moves, own = steps[:, Step.SLIDES], np.abs(moves), angle[some]
            lengths_m = steps[:, Step.LENGTH] + slides * (np.abs(positions) + moves)
            bound[some] += (lengths_m * own + slides * order * moves) * own ** (order - 1)
            angle[some] += (1 - slides) * moves
        offsets_m = np.linalg.norm(items.second.in_body[:, :3, 3], axis=1)
        return np.asarray(
            bound
            + (
                self._table[items.second.trees + Tree.REACH] * items.second.scales.max(axis=1)
                + offsets_m
            )
            * angle**order
        )

    def _box_gaps_m(self, items: _Items, swept: Floats, some: Any, nodes: Any) -> Floats:
        boxes = self._at(items.first.trees[some] + Tree.NODES + 6 * (nodes - 1), 6)
        lower, upper = boxes.reshape(-1, 2, 3).swapaxes(0, 1) * items.first.scales[some]
        gaps_m = np.maximum(swept[some, :3] - upper, lower - swept[some, 3:]).max(axis=1)
        return np.where(boxes[:, 0] <= boxes[:, 3], gaps_m - items.radii_m[some], np.inf)

    def _near_leaves(self, items: _Items, swept: Floats) -> tuple[Any, Any]:
        """The items and the nodes of the first parts' leaves that may matter."""
        (margin_m, wide_m, braking_m), worst_m = items.margins_m.T, self._out[items.rows, 0]
        floor_m = np.maximum(wide_m, margin_m + braking_m / 2) + sweep.ROUNDING_M
        enough_m = floor_m - worst_m if self._moves else -worst_m
        some, widths = np.arange(len(swept)), self._table[items.first.trees + Tree.WIDTH]
        nodes, found = np.ones_like(some), [np.zeros((2, 0), int)]
        while len(some):
            is_near = ~(self._box_gaps_m(items, swept, some, nodes) > enough_m[some])
            is_leaf = nodes >= widths[some]
            found.append(np.stack([some, nodes])[:, is_near & is_leaf])
            some, nodes = (np.repeat(x[is_near & ~is_leaf], 2) for x in (some, nodes))
            nodes = 2 * nodes + np.arange(len(nodes)) % 2
        some, nodes = np.hstack(found)
        return some, nodes

    def _nearest_leaves(self, items: _Items, swept: Floats) -> tuple[Any, Any]:
        """For each row, the leaf that its nearest boxes lead to."""
        every, widths = np.arange(len(swept)), self._table[items.first.trees + Tree.WIDTH]
        nodes = np.ones_like(every)
        while len(some := np.flatnonzero(nodes < widths)):
            left, right = (
                self._box_gaps_m(items, swept, some, 2 * nodes[some] + x) for x in (0, 1)
            )
            nodes[some] = 2 * nodes[some] + (right < left)
        is_excused = items.margins_m[:, 0] < self._margins[items.rows, 0]
        gaps_m = np.where(is_excused, np.inf, self._box_gaps_m(items, swept, every, nodes))
        some = _least_of_each(items.rows, gaps_m)
        return some, nodes[some]

    def _leaves(self, items: _Items, some: Any, nodes: Any) -> None:
        """Search these leaves of the first parts against all of the second's."""
        table = self._table

        def leaf(trees: Any, index: Any) -> Any:
            widths = table[trees + Tree.WIDTH].astype(int)
            return table[trees + Tree.NODES + 6 * (2 * widths - 1) + index].astype(int)

        counts = table[items.second.trees[some] + Tree.LEAF_COUNT].astype(int)
        each = np.stack([np.repeat(some, counts), np.repeat(nodes, counts), _counting(counts)])
        for start in range(0, each.shape[1], _ITEMS_AT_ONCE // 8):
            some, nodes, index = each[:, start : start + _ITEMS_AT_ONCE // 8]
            own = _some(items, some)
            firsts = leaf(own.first.trees, nodes - table[own.first.trees + Tree.WIDTH].astype(int))
            boxes = self._at(own.first.trees + Tree.NODES + 6 * (nodes - 1), 6)
            self._advance(own, firsts, boxes, leaf(own.second.trees, index))

    def _vertices(self, leaves: Any) -> Floats:
        """``(P, V, 3)``, padded with the last. A half-space has its origin."""
        counts, strides = self._at(leaves, 2).astype(int).T
        index = np.minimum(np.arange(max(counts.max(), 1)), counts[:, None] - 1)[..., None]
        index = (
            index + (leaves + Leaf.VERTICES)[:, None, None] + strides[:, None, None] * np.arange(3)
        )
        return np.where(counts[:, None, None] > 0, self._table[index], 0.0)

    def _advance(self, items: _Items, firsts: Any, boxes: Floats, seconds: Any) -> None:
        """Take plane after plane, as ``sweep.py`` says. Round -1 is for the triangles' own."""
        table, count, scales = self._table, len(firsts), items.first.scales[:, None]
        own, others = self._vertices(firsts) * scales, self._vertices(seconds)
        radii_m = table[firsts + Leaf.RADIUS] + table[seconds + Leaf.RADIUS] + items.radii_m
        is_plane, is_triangle = table[firsts] == 0, table[firsts] == 3
        remainders_m = sweep.REMAINDER * self._derivative(items, 5)
        times, spans, has_advanced = np.zeros(count), np.ones(count), np.ones(count, bool)
        floors_m, follows, within_m = np.zeros((3, count))
        found, simplices = np.zeros((count, Contact.NORMAL + 4)), np.zeros((count, 3, 2), int)
        found[:, Contact.DEPTH], is_over = np.inf, np.zeros(count, bool)
        shares = sweep.SHARES if self._moves else sweep.SHARES[:1]
        whole = self._frames(items, np.tile(shares, (count, 1)))
        middles = self._at(items.second.trees, 6).reshape(-1, 2, 3).mean(axis=1)
        middles = _moved(whole[:, 0], middles)
        plane = _along(own, _moved(whole[:, :1], others), _face_normals(own, middles))
        for planes in range(-int(self._moves and is_triangle.any()), sweep.MOST_PLANES):
            if not len(going := np.flatnonzero(is_triangle if planes < 0 else ~is_over)):
                break
            time, span, is_whole = times[going, None], spans[going, None], has_advanced[going]
            frames = (
                whole[going]
                if planes <= 0
                else self._frames(_some(items, going), time + span * shares)
            )
            if not planes:
                plane.normals[:] = _guesses(boxes.reshape(-1, 2, 3) * scales, middles)
            if planes >= 0 and len(some := going[is_whole]):
                placed = _moved(frames[is_whole, :1], others[some])
                for old, new in zip(
                    plane, _separation(own[some], placed, plane.normals[some], is_plane[some])
                ):
                    old[some] = new

            # The second shape's lowest height above the first, at the start and at each control.
            normals = plane.normals[going]
            seen = np.einsum("pi,psij->psj", normals, frames)
            if self._moves:
                seen[:, 1:] = seen[:, :1] + sweep.TO_CONTROL_VALUES @ (seen[:, 1:] - seen[:, :1])
            tops_m = dot(own[going], normals[:, None]).max(axis=1) + radii_m[going]
            heights_m = seen[..., :3] @ others[going].swapaxes(1, 2) + seen[..., 3:]
            lowest, heights_m = heights_m.argmin(axis=2), heights_m.min(axis=2) - tops_m[:, None]
            if planes <= 0:
                starts_m = np.maximum(heights_m[:, 0], (plane.most_m - radii_m)[going] - 1e-4)
                floors_m[going], follows[going], within_m[going] = _floors(
                    starts_m, items.margins_m[going]
                )

            depths_m, controls, holds = -heights_m[:, 0], np.zeros(len(going), int), is_whole
            if self._moves:
                gaps_m, remainder_m = (
                    heights_m - floors_m[going, None],
                    remainders_m[going, None] * span**5,
                )
                gap_m, proved_m = gaps_m[:, :1], gaps_m[:, 1:] - remainder_m * (_QUARTERS < 1)
                holds = (proved_m >= 0).all(axis=1) & (gap_m[:, 0] >= 0)
                each_m = -gaps_m[:, 1:] / (time + span * _QUARTERS)
                controls, depths_m = each_m.argmax(axis=1) + 1, each_m.max(axis=1)
                if planes < 0:
                    keeps_margin = starts_m >= items.margins_m[going, 0] - sweep.ROUNDING_M
                    is_whole = (starts_m > 0) & np.where(holds, keeps_margin, depths_m > 0)
                depths_m = np.where(holds, depths_m, np.maximum(depths_m, sweep.ROUNDING_M))

            is_better = is_whole & ~(depths_m >= found[going, Contact.DEPTH])
            some, vertices = going[is_better], lowest[np.arange(len(going)), controls]
            values = (
                depths_m,
                time[:, 0],
                controls.clip(1),
                follows[going] * (planes <= 0),
                within_m[going],
            )
            found[some[:, None], _FOUND] = np.stack(
                [*values, plane.is_nearest[going], *normals.T, vertices], axis=1
            )[is_better]
            simplices[some] = plane.simplex[some]
            is_over[going] = is_whole & (holds | np.isnan(depths_m))
            if planes < 0 or not self._moves:
                continue
            # No other plane parts the end from a half-space.
            ends_inside = is_whole & is_plane[going] & (gaps_m[:, 4] < 0)
            heads_in = gap_m[:, 0] < sweep.HEADING_IN * (-gaps_m[:, 1] - remainder_m[:, 0])
            share = np.where(proved_m >= 0, 1.0, gap_m.clip(0) / (gap_m - proved_m) * _QUARTERS)
            share = np.floor(256 * share.min(axis=1) * (gap_m[:, 0] >= 0)) / 256
            has_advanced[going] = advances = share >= 1 / 16
            times[going] += np.where(advances, share * span[:, 0], 0.0)
            spans[going] = np.where(advances, 1 - times[going], span[:, 0] / 4)
            is_over[going] |= (
                ends_inside | (heads_in & ~holds) | (~advances & (spans[going] < 1 / 1024))
            )
        vertices = own / np.where(scales, scales, 1), others
        self._report(items, (firsts, seconds), vertices, found, simplices)

    def _report(
        self, items: _Items, leaves: Any, vertices: Any, found: Floats, simplices: Any
    ) -> None:
        depths_m, rows = found[:, Contact.DEPTH], items.rows
        # A pair that is excused from the margin counts as the nearest only when it touches.
        counts = self._moves | (items.margins_m[:, 0] >= self._margins[rows, 0]) | (depths_m > 0)
        best = _least_of_each(rows, np.where(counts & ~np.isnan(depths_m), -depths_m, np.inf))
        best = best[counts[best] & (depths_m[best] > self._out[rows[best], Contact.DEPTH])]
        out, own = np.zeros((len(best), self._out.shape[1])), _some(items, best)
        out[:, : Contact.NORMAL], normals = (
            found[best, : Contact.NORMAL],
            found[best, Contact.NORMAL : -1],
        )
        corners = [x[best[:, None], simplices[best, :, side]] for side, x in enumerate(vertices)]
        for side, (parts, at) in enumerate(
            [(own.first, Contact.FIRSTS), (own.second, Contact.SECONDS)]
        ):
            names = np.where(
                parts.names < 0, self._table[leaves[side][best] + Leaf.NAME], parts.names
            )
            out[:, Contact.NAMES + side] = names
            out[:, Contact.BODIES + side] = self._table[parts.offsets + Part.BODY]
            points = _moved(parts.in_body[:, None], corners[side] * parts.scales[:, None])
            out[:, at : at + 9] = points.reshape(-1, 9)
        out[:, Contact.NORMAL : Contact.VERTEX] = dot(
            own.first.in_body[:, :3, :3], normals[:, None]
        )
        deepest = vertices[1][best, found[best, -1].astype(int)]
        out[:, Contact.VERTEX : Contact.FIRSTS] = _moved(
            own.second.in_body, deepest * own.second.scales
        )
        out[:, Contact.SIZE :] = np.column_stack(
            [own.first.offsets, normals, corners[0].reshape(-1, 9)]
        )
        self._out[rows[best]] = out
        self._out[rows[np.isnan(depths_m)], Contact.DEPTH] = sweep.NO_DISTANCE_M


def _floors(starts_m: Floats, margins_m: Floats) -> tuple[Floats, Floats, Floats]:
    """The lowest that each pair may go, and its ``follows`` and ``within_m``."""
    margin_m, wide_m, braking_m = margins_m.T
    braked_m = margin_m + np.minimum(starts_m - margin_m, braking_m) / 2
    least_m = np.maximum(wide_m, braked_m) + 2 * sweep.ROUNDING_M
    brakes = (braked_m > wide_m) & (starts_m - margin_m < braking_m)
    follows = np.where(starts_m < least_m, 1.0, 0.5 * brakes)
    return np.minimum(starts_m, least_m) - sweep.ROUNDING_M, follows, (wide_m - starts_m).clip(0)


def _separation(firsts: Floats, seconds: Floats, guesses: Floats, is_plane: Any) -> gjk.Separation:
    found = _along(firsts, seconds, guesses)
    if (some := ~is_plane).any():
        for whole, own in zip(found, gjk.separation(firsts[some], seconds[some], guesses[some])):
            whole[some] = own
    return found


def _along(firsts: Floats, seconds: Floats, normals: Floats) -> gjk.Separation:
    corners, vertices = gjk.support(firsts, seconds, normals)
    gaps_m, simplex = dot(normals, corners), np.repeat(vertices[:, None], 3, axis=1)
    return gjk.Separation(normals, gaps_m, gaps_m.copy(), simplex, np.zeros(len(gaps_m), bool))


def _face_normals(vertices: Floats, points: Floats) -> Floats:
    """Of the first three of ``(P, V, 3)`` vertices, on the side of the points."""
    a, b, c = vertices.take(range(3), axis=1, mode="clip").swapaxes(0, 1)
    normals = np.cross(b - a, c - a)
    signs = np.where(dot(normals, points - a) < 0, -1, 1) / np.sqrt(dot(normals, normals))
    return np.asarray(signs[:, None] * normals)


def _guesses(boxes: Floats, points: Floats) -> Floats:
    """The ways from ``(P, 2, 3)`` boxes to points; inside, the normal of the nearest face."""
    beyond = np.maximum(boxes[:, 0] - points, points - boxes[:, 1])
    most = beyond.max(axis=1, keepdims=True)
    ways = np.where(most > gjk.TOUCHING_M, beyond.clip(0), beyond == most)
    ways = np.where(2 * points < boxes.sum(axis=1), -ways, ways)
    return np.asarray(ways / np.linalg.norm(ways, axis=1, keepdims=True))


def _least_of_each(rows: Any, values: Floats) -> Any:
    order = np.lexsort((values, rows))
    return order[np.unique(rows[order], return_index=True)[1]]


def _moved(frames: Floats, points: Floats) -> Floats:
    return np.asarray(dot(frames[..., :3, :3], points[..., None, :]) + frames[..., :3, 3])


def _inverse(frames: Floats) -> Floats:
    inverse = np.tile(np.eye(4), (len(frames), 1, 1))
    inverse[:, :3, :3] = frames[:, :3, :3].swapaxes(1, 2)
    inverse[:, :3, 3] = -dot(inverse[:, :3, :3], frames[:, None, :3, 3])
    return inverse
