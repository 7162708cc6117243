"""Inputs whose size a kernel does not know, so that other contents compile nothing.

A field of the kind ``"table"`` has no numbers of its own for a program to compute with. Only the
collision queries of ``Arrays`` read it. ``control/collision/world.py`` writes both such fields.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ee_control.program.per_env import PerEnv
from ee_control.robot.tree import Floats


@dataclass(frozen=True, eq=False)
class World:
    """The value of the uniform table: the robot's shapes, the obstacles, and the pairs to check."""

    table: Floats
    """Records as below. Each refers to others by their offsets, and the header comes first."""
    names: tuple[str, ...]
    poses: Tensor | None = None
    """``(R, 7 or more)``, with contiguous rows: a simulator's bodies, which are read in place."""
    uploaded: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict)


class Gathered(NamedTuple):
    """The value of the ``per_env`` table: the columns of these tensors, side by side."""

    parts: dict[str, PerEnv]


# A *reference* r is to the table's numbers from r on, or if it is negative, to the environment's
# own from column -1 - r on.

Header = enum.IntEnum("Header", "GROUPS GROUP_COUNT CHECKS CHECK_COUNT TREES REACH", start=0)
"""``TREES`` lists each tree's offset. No shape of the robot gets beyond ``REACH`` from the base."""

Check = enum.IntEnum("Check", "COLUMN COUNT LEAST LEAST_SQUARE", start=0)
"""Some of an environment's numbers must be finite and at least ``LEAST``, with such a length."""

Group = enum.IntEnum("Group", "FIRST PAIRS PAIR_COUNT", start=0)
"""The pairs that have one first part, in the order of their second parts' bodies."""

Pair = enum.IntEnum("Pair", "SECOND PATH HOP LEAST MOST LEVER", start=0)
"""``PATH`` leads from the first part's body to the second's, and ``HOP`` from the last pair's
second. ``LEAST`` and ``MOST`` are the model's. ``LEVER`` is the metres of links along the path."""

Step = enum.IntEnum("Step", "LENGTH DRIVER MULTIPLIER OFFSET SLIDES FRAME", start=0)
"""A path is its count of steps, and then each: a fixed 3 by 4 ``FRAME``, then a joint along z."""

Part = enum.IntEnum(
    "Part", "BODY TREE NAME SWITCH WHEN KIND POSITION TURN X Y Z RADIUS FRAME", start=0
)
"""Shapes that are fixed to one body: a link, an obstacle or a held object. ``BODY`` counts from the
base, which is 0. All but that, ``WHEN``, ``KIND`` and ``FRAME`` are references. It is absent unless
``SWITCH`` equals ``WHEN`` and ``TREE`` is not negative. Its shapes are scaled by ``X``, ``Y`` and
``Z``, and grown by ``RADIUS``. With a negative ``NAME``, each leaf has its own."""

Kind = enum.IntEnum("Kind", "FIXED POSED PLANE SEGMENT SIMULATED", start=0)
"""How a part lies in its body, within ``FRAME`` unless that is the base. ``TURN`` is a quaternion,
a normal, or a segment's end. A simulated part has the pose ``POSITION`` as seen from the pose
``TURN``, and each is one number: a row of ``World.poses``, or a reference to the environment's."""


class Tree(enum.IntEnum):
    """A box and a capsule around convex leaves, their reach from the origin, and a binary heap of
    boxes. Box i from 1 up holds boxes 2 i and 2 i + 1, and leaf j is in box ``WIDTH`` + j. After
    the boxes come the leaves' offsets. Unless it is 0, ``HULL`` is one leaf with all of their
    vertices, which a kernel tries first."""

    LOWER, UPPER, START, END = range(0, 12, 3)
    RADIUS, REACH, LEAF_COUNT, WIDTH, HULL, NODES = range(12, 18)


Leaf = enum.IntEnum("Leaf", "COUNT STRIDE RADIUS NAME VERTICES", start=0)
"""The vertices' x come first, and ``STRIDE`` later their y. With none, it is all that is below z =
0."""
FEW_VERTICES, VERTEX_BLOCK = 4, 16
"""More than a few are padded to whole blocks, for a processor's vectors."""


class Contact(enum.IntEnum):
    """What a query gives. ``control/collision/sweep.py`` says what each means."""

    DEPTH, NAMES, BODIES = 0, 1, 3
    TIME, CONTROL, FOLLOWS, WITHIN, RADIUS, IS_NEAREST = range(5, 11)
    NORMAL, VERTEX, FIRSTS, SECONDS, SIZE = 11, 14, 17, 26, 35
