"""Rigid-body dynamics of one row: the mass matrix, and inverse dynamics.

These are Featherstone's composite rigid body and recursive Newton-Euler algorithms. Every vector is
in base axes, so all B bodies are computed at once. Every moment is about the tip. The joints'
screws are then the rows of the transposed Jacobian, and the light bodies of the wrist have short
levers, which keeps their small inertias accurate in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ee_control.mechanics.kinematics import KinematicTree, Pose, as_pose, snapped
from ee_control.program.arrays import Array, Arrays, as_tuples
from ee_control.robot.bodies import BASE, ancestors, compose
from ee_control.robot.inertia import multibody
from ee_control.robot.inertia.multibody import Skeleton

_SYMMETRIC = (0, 3, 4, 3, 1, 5, 4, 5, 2)
"""A flattened matrix, from xx, yy, zz, xy, xz and yz."""


class Placed(NamedTuple):
    """The bodies at some joint positions."""

    tip: Pose
    """Or the tool, if there is one."""
    frames: Array
    """``(B + 1, 3, 4)`` in the base: each body's, then the tip link's."""
    screws: Array
    """``(B, 6)``: what each body's joint adds to that body's velocity at ``tip``, per unit of its
    own. The linear part comes first."""


class Inertias(NamedTuple):
    """Those of the B bodies, then that of any payload."""

    masses: Array
    """``(B, 1)`` kg."""
    centres: Array
    """``(B, 3)`` metres from the tip."""
    tensors: Array
    """``(B, 3, 3)`` kg·m² about the centres."""
    has_weight: Array
    """``(B, 1)``: 1 if gravity acts on it, else 0."""
    armatures: Array
    """``(B,)``, with none for the payload."""


class RigidBodies:
    """Positions and velocities are those of all K joints. Results are for the first N, which are
    ``joints``: the others are measured, but something else drives them."""

    def __init__(self, xp: Arrays, skeleton: Skeleton, joints: int) -> None:
        self._xp, self._skeleton, bodies = xp, skeleton, skeleton.bodies
        self._tree = KinematicTree(xp, skeleton.tree_bodies)
        self._tip_in_body = self._table(snapped(np.array(skeleton.frames[-1]), xp.eps))

        is_above = np.zeros((len(bodies), len(bodies)))
        for body in range(len(bodies)):
            is_above[ancestors(bodies, body), body] = 1.0
        self._identity = self._table(np.eye(len(bodies)))
        self._is_strictly_above = self._table(is_above - np.eye(len(bodies)))
        self._moves_tip = self._table(is_above[:, [skeleton.tip_body]])

        coupling = self._tree.coupling(joints)
        is_plain = np.isin(coupling, (0, 1)).all() and (coupling.sum(axis=0) == 1).all()
        self._own_bodies = tuple(coupling.argmax(axis=0).tolist()) if is_plain else None
        self._coupling = self._table(coupling[:, :, None])

    def place(
        self, q: Array, frames: Array | None = None, tool_in_tip: Array | None = None
    ) -> Placed:
        """At ``(K,)`` positions. ``frames`` is ``(B + 1, 4, 4)``, in place of the skeleton's."""
        xp, tree = self._xp, self._tree
        terms = None if frames is None else tree.terms_for(frames[:-1])
        in_base = tree.frames(tree.positions(q), terms)
        tip_in_body = self._tip_in_body if frames is None else frames[-1]
        tip = compose(xp, in_base[self._skeleton.tip_body], tip_in_body)
        stacked = xp.stack([*in_base, tip])
        if tool_in_tip is not None:
            tip = compose(xp, tip, tool_in_tip)
        return Placed(as_pose(xp, tip), stacked, tree.screws(stacked[:-1], tip[:, 3]))

    def jacobian_t(self, placed: Placed) -> Array:
        """``(N, 6)``, as ``mechanics.jacobian`` defines it."""
        return self._for_joints(placed.screws * self._moves_tip)

    def inertias(self, placed: Placed, table: Array, payload: Array | None = None) -> Inertias:
        """``table`` is as ``inertia_table`` gives it. ``payload`` has the first ten numbers of such
        a row, in the tip link's frame."""
        xp, frames, armatures = self._xp, placed.frames, table[:, multibody.ARMATURE]
        if payload is None:
            frames = frames[:-1]
        else:
            table = xp.concat([table, xp.concat([payload, xp.constant((0.0, 1.0))])[None]])
        # In the same direction as the screws' levers, so that a kernel computes them once.
        turns, levers = frames[:, :, :3], placed.tip.position - frames[:, :, 3]
        own = self._matrices(table[:, multibody.TENSOR])
        half = xp.dot(turns[:, :, :, None], own[:, None], axis=2)
        return Inertias(
            table[:, multibody.MASS][:, None],
            self._times(turns, table[:, multibody.CENTRE]) - levers,
            self._matrices(self._entries(xp.dot(half[:, :, None], turns[:, None], axis=3))),
            table[:, multibody.HAS_WEIGHT][:, None],
            armatures,
        )

    def mass_matrix(self, placed: Placed, inertias: Inertias) -> Array:
        """``(N, N)``"""
        xp, (masses, centres, tensors, _, armatures) = self._xp, inertias
        moments = masses * centres
        outer = self._entries(moments[:, :, None] * centres[:, None])
        others = xp.take(outer, (1, 2, 0), axis=1) + xp.take(outer, (2, 0, 1), axis=1)
        about_tip = self._entries(tensors) + xp.concat([others, -outer[:, 3:]], axis=1)
        carried = self._sums_inward(xp.concat([masses, moments, about_tip], axis=1))
        masses, moments, tensors = carried[:, :1], carried[:, 1:4], self._matrices(carried[:, 4:])

        # The momentum of all that a joint carries, when that joint alone moves at unit speed.
        v, w = placed.screws[:, :3], placed.screws[:, 3:]
        linear = xp.add_product(xp.cross(w, moments, axis=1), masses, v)
        momenta = xp.concat([linear, self._times(tensors, w) + xp.cross(moments, v, axis=1)], 1)
        products = xp.dot(placed.screws[:, None], momenta[None], axis=2)
        upper = products * self._is_strictly_above
        matrix = xp.add_product(upper + xp.transpose(upper), products + armatures, self._identity)
        return self._for_joints(xp.transpose(self._for_joints(matrix)))

    def torques(
        self, placed: Placed, inertias: Inertias, gravity: Array, qd: Array, qdd: Array
    ) -> Array:
        """``(N,)`` N·m or N, for ``(K,)`` velocities and accelerations and ``(3,)`` gravity."""
        xp, (masses, centres, tensors, has_weight, armatures) = self._xp, inertias
        rates, gains = self._tree.rates(qd), self._tree.rates(qdd)

        def cross(a: Array, b: Array) -> Array:
            return xp.cross(a, b, axis=1)

        added = placed.screws * rates[:, None]
        of_parents, twists = self._sums_outward(added, len(masses))
        # A joint's screw moves with the body that it is mounted on.
        v, w = of_parents[:, :3], of_parents[:, 3:]
        turning = [cross(w, added[:, :3]) + cross(v, added[:, 3:]), cross(w, added[:, 3:])]
        changes = xp.add_product(xp.concat(turning, axis=1), placed.screws, gains[:, None])
        accelerations = self._sums_outward(changes, len(masses))[1]

        v, w, a, alpha = twists[:, :3], twists[:, 3:], accelerations[:, :3], accelerations[:, 3:]
        of_centres = a + cross(alpha, centres) + cross(w, v + cross(w, centres))
        forces = masses * (of_centres - has_weight * gravity)
        moments = self._times(tensors, alpha) + cross(w, self._times(tensors, w))
        wrenches = self._sums_inward(xp.concat([forces, moments + cross(centres, forces)], axis=1))
        own = xp.add_product(xp.dot(placed.screws, wrenches, axis=1), armatures, gains)
        return self._for_joints(own[:, None])[:, 0]

    def _sums_outward(self, parts: Array, count: int) -> tuple[Array, Array]:
        """Of ``(B, 6)`` parts: the sums above each body; and those with its own, for ``count``
        inertias."""
        above: list[Array] = []
        sums: list[Array] = []
        for body, part in zip(self._skeleton.bodies, parts):
            above.append(self._table([0] * 6) if body.parent == BASE else sums[body.parent])
            sums.append(above[-1] + part)
        sums.append(sums[self._skeleton.tip_body])
        return self._xp.stack(above), self._xp.stack(sums[:count])

    def _sums_inward(self, parts: Array) -> Array:
        """For each of the B bodies, the sum over all inertias that its joint carries."""
        sums, skeleton = list(parts), self._skeleton
        parents = [*(body.parent for body in skeleton.bodies), skeleton.tip_body]
        for index in reversed(range(len(sums))):
            if parents[index] != BASE:
                sums[parents[index]] = sums[parents[index]] + sums[index]
        return self._xp.stack(sums[: len(skeleton.bodies)])

    def _for_joints(self, rows: Array) -> Array:
        """``(N, M)`` from ``(B, M)``: a mimic joint adds its row to that of its driver."""
        if self._own_bodies is not None:
            return self._xp.take(rows, self._own_bodies)
        return self._xp.dot(self._coupling, rows[:, None])

    def _times(self, matrices: Array, vectors: Array) -> Array:
        return self._xp.dot(matrices, vectors[:, None], axis=2)

    def _entries(self, matrices: Array) -> Array:
        """The six of each symmetric matrix. A kernel then never computes the other three."""
        flat = self._xp.reshape(matrices, (len(matrices), 9))
        return self._xp.take(flat, multibody.TENSOR_ENTRIES, axis=1)

    def _matrices(self, entries: Array) -> Array:
        return self._xp.reshape(self._xp.take(entries, _SYMMETRIC, axis=1), (len(entries), 3, 3))

    def _table(self, values: Sequence[object] | Array) -> Array:
        return self._xp.constant(as_tuples(np.array(values, dtype=float)))


class Inverse(NamedTuple):
    """``rowsᵀ diag(weights) rows``, from the LDLᵀ factorisation of an ``(M, M)`` matrix."""

    rows: Array
    """``(M, M)``: the inverse of L."""
    weights: Array
    """``(M,)``: the inverse of D."""

    def times(self, xp: Arrays, vector: Array) -> Array:
        scaled = self.weights * xp.dot(self.rows, vector, axis=1)
        return xp.dot(self.rows, scaled[:, None])

    def between(self, xp: Arrays, columns: Array) -> Array:
        """``Cᵀ A⁻¹ C`` as ``(K, K)``, for ``(M, K)`` columns."""
        reduced = xp.dot(self.rows[:, :, None], columns, axis=1)
        return xp.dot((self.weights[:, None] * reduced)[:, :, None], reduced[:, None])

    def diagonal(self, xp: Arrays) -> Array:
        return xp.dot(self.weights[:, None] * self.rows, self.rows)

    def of_first(self, count: int) -> Inverse:
        """The inverse of the matrix's first ``count`` rows and columns."""
        return Inverse(self.rows[:count, :count], self.weights[:count])


def invert(xp: Arrays, matrix: Array, least_pivots: Array) -> Inverse:
    """For a positive semidefinite matrix, of which only the upper triangle is read.

    A pivot below its entry in the ``(M,)`` ``least_pivots`` is raised to that, so the result is
    finite for a singular matrix too.
    """
    size, rows, weights = len(matrix), [], []
    system = xp.concat([matrix, identity(xp, size)], axis=1)
    for least in least_pivots:
        row = system[0, 1:]
        rows.append(row[-size:])
        weights.append(1.0 / xp.maximum(system[0, 0], least))
        if len(system) > 1:
            system = system[1:, 1:] - (row[:-size] * weights[-1])[:, None] * row
    return Inverse(xp.stack(rows), xp.stack(weights))


def identity(xp: Arrays, size: int) -> Array:
    return xp.constant(_identity(size))


def diagonal_of(xp: Arrays, matrix: Array) -> Array:
    size = len(matrix)
    return xp.take(xp.flatten(matrix), tuple(range(0, size * size, size + 1)))


def plus_diagonal(xp: Arrays, matrix: Array, entries: Array) -> Array:
    return xp.add_product(matrix, identity(xp, len(matrix)), entries)


@cache
def _identity(size: int) -> Any:
    return as_tuples(np.eye(size))
