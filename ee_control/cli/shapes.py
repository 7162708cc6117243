"""``ee-control shapes``: draw and list the shapes that collision avoidance gives a robot."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ee_control.cli.pictures import check_can_save
from ee_control.errors import InputError
from ee_control.robot.bodies import BASE, body_poses
from ee_control.robot.chain import Chain
from ee_control.robot.collision.model import CollisionModel, collision_model
from ee_control.robot.tree import Floats, Shape

_VIEWS = ((0, 2), (1, 2), (0, 1))
"""The base frame's axes that point right and up."""
_CIRCLE = np.exp(2j * np.pi * np.arange(48) / 48).view(float).reshape(-1, 2)


def run_shapes(
    robot: Path, tips: Sequence[str], base: str | None, q: Sequence[float] | None, output: Path
) -> None:
    check_can_save(output, None)
    read = Chain.from_mjcf if robot.suffix.lower() in (".xml", ".mjcf") else Chain.from_urdf
    chain = read(robot, tips, base)
    joints = _joint_positions(chain, q)
    model = collision_model(chain)
    poses = body_poses(model.bodies, joints[None])[:, 0]
    shapes = [(x.body, shape.moved(poses[x.body])) for x in model.links for shape in x.shapes]
    summary = f"{len(shapes)} convex shapes, {len(model.pairs)} pairs of links for self-collision"
    _figure(shapes, f"{robot.name}: {summary}").savefig(output, dpi=110)
    print(*_table(model), f"{summary}. Saved {output}", sep="\n")


def _joint_positions(chain: Chain, q: Sequence[float] | None) -> Floats:
    if q is None:
        middle = [(a + b) / 2 if b - a < np.inf else 0.0 for a, b in zip(chain.lower, chain.upper)]
        return np.asarray(np.clip(middle, chain.lower, chain.upper))
    if len(q) != len(chain.joint_names) or not np.isfinite(q).all():
        raise InputError(
            f"--q needs {len(chain.joint_names)} finite numbers, for {list(chain.joint_names)}, "
            f"not {list(q)}."
        )
    return np.array(q)


def _table(model: CollisionModel) -> list[str]:
    # Quoted, so that no name can send control characters to the terminal.
    rows = [("link", "vertices", "kept apart from")]
    for name, _, shapes in model.links:
        others = (b if a == name else a for a, b in model.link_pairs if name in (a, b))
        counts = " ".join(str(len(shape.points)) for shape in shapes)
        rows.append((repr(name), counts, ", ".join(map(repr, others))))
    first, second = (max(len(row[column]) for row in rows) for column in range(2))
    return [f"{a:{first}}  {b:{second}}  {c}".rstrip() for a, b, c in rows]


def _figure(shapes: list[tuple[int, Shape]], title: str) -> Any:
    figure = import_module("matplotlib.figure").Figure(figsize=(18, 8), layout="constrained")
    for axes, view in zip(figure.subplots(1, len(_VIEWS)), _VIEWS):
        for body, shape in shapes:
            colour = "black" if body == BASE else f"C{body % 10}"
            outline = _outline(shape, view).T
            axes.fill(*outline, facecolor=colour, alpha=0.2)
            axes.fill(*outline, fill=False, edgecolor=colour)
        axes.set(aspect="equal", xlabel=f"{'xyz'[view[0]]} (m)", ylabel=f"{'xyz'[view[1]]} (m)")
        axes.grid(alpha=0.3)
    # A dollar sign in a file's name would start Matplotlib's mathematical markup.
    figure.suptitle(title.replace("$", r"\$"))
    return figure


def _outline(shape: Shape, view: tuple[int, int]) -> Floats:
    """``(V, 2)`` corners, in order, of the shape's shadow."""

    def hull(points: Floats) -> Floats:
        # Joggled, since a flat shape seen from its edge has no area.
        found = import_module("scipy.spatial").ConvexHull(points, qhull_options="QJ")
        return np.asarray(points[found.vertices])

    points = shape.points[:, view]
    if len(points) > 3:
        points = hull(points)
    return hull((points[:, None] + max(shape.radius_m, 1e-6) * _CIRCLE).reshape(-1, 2))
