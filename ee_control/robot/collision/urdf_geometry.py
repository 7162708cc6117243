"""Read the ``<collision>`` elements of a URDF file."""

from __future__ import annotations

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from ee_control.errors import RobotError, unknown_choice
from ee_control.robot.collision import geometry
from ee_control.robot.collision.geometry import Geometry, Shape
from ee_control.robot.collision.mesh_files import MeshFinder, read_vertices
from ee_control.robot.collision.srdf import disabled_pairs
from ee_control.robot.tree import read_file
from ee_control.robot.urdf import parse_xml, read_numbers, read_origin

_KINDS = ("mesh", "box", "cylinder", "sphere", "capsule")


def read_urdf_geometry(path: Path) -> Geometry:
    source, text = read_file(path, "URDF")
    shapes: dict[str, list[Shape]] = {}
    links = parse_xml(source, text).findall("link")
    meshes = MeshFinder(
        path, [x.get("filename", "") for link in links for x in link.findall(".//{*}mesh")]
    )
    for link in links:
        name = link.get("name", "")
        try:
            own = [_shape(e, meshes).moved(read_origin(e)) for e in link.findall("collision")]
            shapes.setdefault(name, []).extend(map(geometry.checked, own))
        except ValueError as problem:
            raise RobotError(f"{source}: Link {name!r}, <collision>: {problem}") from None
    seen = (link.get("name", "") for link in links if link.find("visual") is not None)
    return Geometry(shapes, disabled_pairs(path, shapes), tuple(x for x in seen if not shapes[x]))


def _shape(collision: Element, meshes: MeshFinder) -> Shape:
    elements = collision.findall("geometry/*")
    if len(elements) != 1:
        raise ValueError(f"its <geometry> must hold one shape, not {len(elements)}.")
    (element,) = elements
    kind = element.tag.rpartition(":")[2]  # Drake writes <drake:capsule>.

    def sizes(attribute: str, count: int = 1) -> tuple[float, ...]:
        values = read_numbers(element, attribute, (-1.0,) * count)
        if min(values) < 0:
            raise ValueError(f"<{element.tag} {attribute}> is missing or negative.")
        return values

    if kind == "mesh":
        path = meshes.find(element.get("filename", ""))
        points = read_vertices(path) * read_numbers(element, "scale", (1.0, 1.0, 1.0))
        try:
            return geometry.checked(Shape(points))
        except ValueError as problem:
            raise ValueError(f"the mesh {path}: {problem}") from None
    if kind == "box":
        return geometry.box(np.array(sizes("size", 3)) / 2)
    if kind == "sphere":
        return geometry.sphere(*sizes("radius"))
    if kind in ("cylinder", "capsule"):
        make = geometry.cylinder if kind == "cylinder" else geometry.capsule
        return make(sizes("radius")[0], sizes("length")[0] / 2)
    raise ValueError(unknown_choice("shape", element.tag, _KINDS))
