"""The paths through a body tree from its base to the tips, as an immutable value.

Stored pickles name ``Chain``, ``Branch``, ``RobotFile`` and ``Segment`` in this module.
"""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from ee_control.errors import RobotError
from ee_control.robot.bodies import DirectedEdge, ancestors, body_tree, frozen
from ee_control.robot.bodies import Segment as Segment
from ee_control.robot.bodies import Transform as Transform
from ee_control.robot.mjcf import read_mjcf
from ee_control.robot.tree import Tree, read_file
from ee_control.robot.urdf import read_urdf


class Branch(NamedTuple):
    """The joints from the base to one tip."""

    tip: str
    segments: tuple[Segment, ...]
    tip_in_last_joint: Transform


class RobotFile(NamedTuple):
    kind: Literal["URDF", "MJCF"]
    absolute_path: str
    srdf: str | None = None


@dataclass(frozen=True)
class Chain:
    """The kinematic chain from a base link to a tip link, by ``from_urdf`` or ``from_mjcf``.

    A mimic joint's own limits are not used.

    Attributes:
        base, tip: The names of the two links. With several tips, ``tip`` is the first.
        tips: The names of all T tips.
        joint_names: The N independent joints from base to tip, then those that the next tip adds.
            A mimic joint is replaced by the joint that drives it.
        lower, upper: Their limits in radians or metres, infinite where there is none.
        max_velocity: Their speed limits in rad/s or m/s, infinite where none is stated.
    """

    base: str
    tip: str
    joint_names: tuple[str, ...]
    lower: tuple[float, ...]
    upper: tuple[float, ...]
    _segments: tuple[Segment, ...] = field(repr=False)
    _tip_in_last_joint: Transform = field(repr=False)
    max_velocity: tuple[float, ...] = ()
    _other_branches: tuple[Branch, ...] = field(default=(), repr=False)
    _file: RobotFile | None = field(default=None, repr=False, compare=False)
    """Where the shapes and masses are. Equal chains may come from different files."""

    def __post_init__(self) -> None:
        if not self.max_velocity:
            object.__setattr__(self, "max_velocity", (math.inf,) * len(self.joint_names))

    @property
    def tips(self) -> tuple[str, ...]:
        """The names of the T links whose poses are computed or controlled."""
        return tuple(branch.tip for branch in self._branches)

    @property
    def _branches(self) -> tuple[Branch, ...]:
        return (Branch(self.tip, self._segments, self._tip_in_last_joint), *self._other_branches)

    @property
    def _drivers(self) -> set[int]:
        """The joints that move a tip. Choosing among the tips can leave others in the chain."""
        return {segment.driver for branch in self._branches for segment in branch.segments}

    @property
    def _tip_axis(self) -> tuple[int, ...]:
        """What comes after the batch in the shape of anything that each tip has."""
        return (len(self._branches),) if self._other_branches else ()

    @classmethod
    def from_urdf(
        cls,
        path: str | os.PathLike[str],
        tip: str | Sequence[str],
        base: str | None = None,
        *,
        srdf: str | os.PathLike[str] | None = None,
    ) -> Chain:
        """Read the chain from ``base`` (any link; by default the root) to one tip or several.

        The file may be UTF-8, UTF-16 or Windows-1252. A missing origin is the identity, and a
        missing axis is x. Entity and ``<!ATTLIST>`` declarations are errors. Mimic joints in a row,
        and nested elements, are limited to 256. The robot's own mesh package may have been
        renamed: it is known by its ``package.xml``, or else by the file's first mesh.

        Self-collision skips the pairs that ``srdf`` disables. By default that file is beside the
        URDF or in ``../srdf``, and has the URDF's file name or is for a robot of the same name.
        """
        chain, file = cut_chain(read_urdf(path), tip, base), _robot_file("URDF", path)
        if srdf is not None:
            read_file(srdf, "SRDF")  # So that a wrong path is reported now.
            file = file._replace(srdf=_robot_file("URDF", srdf).absolute_path)
        return replace(chain, _file=file)

    @classmethod
    def from_mjcf(
        cls, path: str | os.PathLike[str], tip: str | Sequence[str], base: str | None = None
    ) -> Chain:
        """Read the chain between two bodies or sites, with MuJoCo.

        ``base`` is by default the world, or the body above ``tip`` that has a free joint.

        An unnamed joint is called ``"joint #3"``, by MuJoCo's id. A joint equality without a moving
        ``joint2`` fixes ``joint1``, and a nonlinear one on the chain is an error. Included files
        must be UTF-8. A model may expand to 50,000 elements, with 2,000 copies in one
        ``<replicate>`` and files nested 32 deep.
        """
        return replace(cut_chain(read_mjcf(path), tip, base), _file=_robot_file("MJCF", path))


def _robot_file(kind: Literal["URDF", "MJCF"], path: str | os.PathLike[str]) -> RobotFile:
    return RobotFile(kind, os.path.abspath(os.path.expanduser(path)))


def source_tree(chain: Chain, wanted: str) -> Tree:
    """The chain's file, read again. ``wanted`` says in an error what is needed of it."""
    if chain._file is None:
        raise RobotError(
            f"This chain does not know its file, which has the {wanted}. "
            "Read it again with Chain.from_urdf or Chain.from_mjcf."
        )
    kind, path, srdf = chain._file
    return read_mjcf(path) if kind == "MJCF" else read_urdf(path, srdf)


def cut_chain(tree: Tree, tip: str | Sequence[str], base: str | None) -> Chain:
    tips: Sequence[Any] = tip if isinstance(tip, (list, tuple)) else [tip]
    if not 0 < len(set(map(repr, tips))) == len(tips):
        raise tree.error(f"tip must be a link's name or a list of distinct ones, not {tip!r}.")
    base = _route(tree, tips[0], base)[0]
    edges = dict.fromkeys(step for name in tips for step in _route(tree, name, base)[1])
    found, branches = body_tree(tree, base, edges), []
    for name in tips:
        body, tip_in_body = found.links[name]
        segments = tuple(found.bodies[x].joint for x in reversed(ancestors(found.bodies, body)))
        if not segments:
            raise tree.error(f"No moving joint lies between base {base!r} and tip {name!r}.")
        branches.append(Branch(name, segments, frozen(tip_in_body)))
    (first, *others), drivers = branches, list(map(tree.read_joint, found.drivers))
    return Chain(
        base,
        first.tip,
        found.drivers,
        tuple(joint.lower for joint in drivers),
        tuple(joint.upper for joint in drivers),
        first.segments,
        first.tip_in_last_joint,
        tuple(joint.max_velocity for joint in drivers),
        tuple(others),
    )


def with_joints(chain: Chain, limits: Mapping[str, tuple[float, float]]) -> Chain:
    """The same chain over the joints of ``limits``, in their order and with those limits.

    ``limits`` has all of the chain's joints, and may add some that do not move the tip.
    """
    names = tuple(limits)
    lower, upper = zip(*limits.values())

    def renumbered(segment: Segment) -> Segment:
        return segment._replace(driver=names.index(chain.joint_names[segment.driver]))

    branches = [b._replace(segments=tuple(map(renumbered, b.segments))) for b in chain._branches]
    stated = dict(zip(chain.joint_names, chain.max_velocity))
    speeds = tuple(stated.get(name, math.inf) for name in names)
    chain = replace(chain, joint_names=names, lower=lower, upper=upper, max_velocity=speeds)
    return _with_branches(chain, branches)


def with_tips(chain: Chain, tips: Sequence[str]) -> Chain:
    """The same joints, with only these of the chain's tips, in this order."""
    return _with_branches(chain, [chain._branches[chain.tips.index(name)] for name in tips])


def _with_branches(chain: Chain, branches: Sequence[Branch]) -> Chain:
    (tip, segments, in_last_joint), others = branches[0], tuple(branches[1:])
    return replace(
        chain, tip=tip, _segments=segments, _tip_in_last_joint=in_last_joint, _other_branches=others
    )


def _route(tree: Tree, tip: str, base: str | None) -> tuple[str, list[DirectedEdge]]:
    """The base's name, and the edges from it to the tip."""
    # A fault above the link where the two paths meet is off the chain, and does no harm.
    down, above_tip = tree.path_below_fault(tip, "tip")
    root = down[0].parent if down else tip
    if base is None:
        if above_tip is not None:
            raise tree.error(above_tip)
        base = next((edge.child for edge in down if edge.child in tree.floating_links), root)
    up, above_base = tree.path_below_fault(base, "base")
    if (up[0].parent if up else base) != root:
        apart = f"No joints connect base {base!r} to tip {tip!r}, whose root is {root!r}."
        raise tree.error(above_tip or above_base or apart)
    shared = sum(a == b for a, b in zip(up, down))
    upward = [DirectedEdge(edge, edge.child, edge.parent) for edge in reversed(up[shared:])]
    return base, upward + [DirectedEdge(edge, edge.parent, edge.child) for edge in down[shared:]]
