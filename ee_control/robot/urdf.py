"""Read a URDF file: its links and joints, and on demand its masses, shapes, meshes and SRDF."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from ee_control.errors import RobotError, unknown_choice
from ee_control.robot.tree import (
    MASSLESS,
    MOST_DEPTH,
    Edge,
    Floats,
    Geometry,
    Inertial,
    Joint,
    Masses,
    Mimic,
    Shape,
    Tree,
    check_count,
    read_file,
    require,
)

_JOINT_TYPES = ("revolute", "continuous", "prismatic", "fixed")
_SHAPE_TYPES = ("mesh", "box", "cylinder", "sphere", "capsule")
_PACKAGE_SCHEMES = ("package", "model")
_TENSOR_ATTRIBUTES = (("ixx", "ixy", "ixz"), ("ixy", "iyy", "iyz"), ("ixz", "iyz", "izz"))
_XACRO_ADVICE = "Expand the file with xacro first."


def read_urdf(path: str | os.PathLike[str], srdf: str | None = None) -> Tree:
    source, text = read_file(path, "URDF")
    robot = parse_xml(source, text)
    if robot.tag != "robot":
        advice = " Use Chain.from_mjcf." if robot.tag == "mujoco" else ""
        raise RobotError(f"{source}: The root element is <{robot.tag}>, not <robot>.{advice}")
    links = [link.get("name", "") for link in robot.findall("link")]
    if not links:
        advice = f" {_XACRO_ADVICE}" if any(e.tag.startswith("xacro:") for e in robot) else ""
        raise RobotError(f"{source}: The robot has no <link>.{advice}")

    # findall() sees direct children only, which keeps out the <joint> of a <transmission>.
    elements = robot.findall("joint")
    check_count(source, len(elements), "joints")
    check_count(source, len(links), "links")
    edges = [Edge(e.get("name", ""), _link(e, "parent"), _link(e, "child")) for e in elements]
    by_name: dict[str, list[Element]] = {}
    for edge, element in zip(edges, elements):
        by_name.setdefault(edge.joint, []).append(element)

    @cache
    def read_joint(name: str) -> Joint:
        matches = by_name[name]
        try:
            if len(matches) > 1:
                raise ValueError(f"{len(matches)} joints have this name; it must be unique.")
            return _joint(matches[0])
        except ValueError as problem:
            raise RobotError(f"{source}: Joint {name!r}: {problem}") from None

    geometry, masses = partial(_geometry, source, robot, srdf), partial(_masses, robot)
    return Tree(source, links, edges, read_joint, read_geometry=geometry, read_masses=masses)


def parse_xml(source: str, text: str) -> Element:
    builder, depth = TreeBuilder(), 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > MOST_DEPTH:
            raise ValueError(f"elements are nested more than {MOST_DEPTH} deep, the limit")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse_entity(name: str, *_: object) -> None:
        raise ValueError(f"it declares the entity {name!r}, and entities are not expanded")

    def refuse_default(tag: str, attribute: str, *_: object) -> None:
        raise ValueError(f"it declares <{tag} {attribute}> in an <!ATTLIST>, which is not applied")

    # Bare expat, because ElementTree refuses the undeclared prefixes common in <gazebo> blocks.
    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.EndElementHandler = end
    parser.EntityDeclHandler = refuse_entity
    parser.AttlistDeclHandler = refuse_default
    try:
        # XML allows nothing before the declaration, but people put blank lines and licences there.
        text = re.sub(r"<\?xml\s[^<>]*\?>", "", text, count=1)
        if not text.strip():
            raise ValueError("the file is empty")
        # Unless standalone, expat silently drops entities that another file might declare.
        parser.Parse('<?xml version="1.0" standalone="yes"?>' + text, True)
    except expat.ExpatError as problem:
        cause = f"{expat.ErrorString(problem.code)} in line {problem.lineno}"
        raise RobotError(f"{source}: Cannot read the XML: {cause}.") from None
    except ValueError as problem:
        raise RobotError(f"{source}: Cannot read the XML: {problem}.") from None
    return builder.close()


def _link(joint: Element, role: str) -> str:
    element = joint.find(role)
    return "" if element is None else element.get("link", "")


def _joint(element: Element) -> Joint:
    joint_type = element.get("type", "")
    if joint_type not in _JOINT_TYPES:
        raise ValueError(unknown_choice("type", joint_type, _JOINT_TYPES))
    child_in_parent = _origin(element)
    if joint_type == "fixed":
        return Joint("fixed", child_in_parent)

    axis = _numbers(element.find("axis"), "xyz", (1.0, 0.0, 0.0))
    length = math.hypot(*axis)
    if length == 0.0:
        raise ValueError("<axis xyz> is zero; a moving joint needs a direction.")
    if not 1e-300 < length < 1e300:
        raise ValueError(f"<axis xyz> is {axis}, which cannot be scaled to unit length.")
    lower, upper = (-math.inf, math.inf) if joint_type == "continuous" else _limits(element)
    return Joint(
        "prismatic" if joint_type == "prismatic" else "revolute",
        child_in_parent,
        tuple(component / length for component in axis),
        lower,
        upper,
        _mimic(element.find("mimic")),
        max_velocity=_stated_limit(element, "velocity"),
    )


def _origin(element: Element) -> Floats:
    """``(4, 4)``: the pose that the element's ``<origin>`` states."""
    origin, pose = element.find("origin"), np.eye(4)
    pose[:3, :3] = _rpy_matrix(*_numbers(origin, "rpy", (0.0, 0.0, 0.0)))
    pose[:3, 3] = _numbers(origin, "xyz", (0.0, 0.0, 0.0))
    return pose


def _limits(joint: Element) -> tuple[float, float]:
    limit = joint.find("limit")
    if limit is None:
        raise ValueError(
            f'a {joint.get("type")} joint needs <limit lower="..." upper="...">. '
            'For a joint that turns freely, use type="continuous".'
        )
    (lower,) = _numbers(limit, "lower", (0.0,), also=-math.inf)
    (upper,) = _numbers(limit, "upper", (0.0,), also=math.inf)
    if lower > upper:
        raise ValueError(f"<limit> has lower={lower} above upper={upper}.")
    return lower, upper


def _stated_limit(joint: Element, attribute: str) -> float:
    """Exporters write 0, -1 or a placeholder where they know of no limit."""
    try:
        (limit,) = _numbers(joint.find("limit"), attribute, (0.0,))
    except ValueError:
        return math.inf
    return limit if limit > 0 else math.inf


def _mimic(element: Element | None) -> Mimic | None:
    if element is None:
        return None
    (multiplier,) = _numbers(element, "multiplier", (1.0,))
    (offset,) = _numbers(element, "offset", (0.0,))
    return Mimic(element.get("joint", ""), multiplier, offset)


def _numbers(
    element: Element | None, attribute: str, default: tuple[float, ...], also: float | None = None
) -> tuple[float, ...]:
    """As many finite numbers as ``default`` has; ``also`` is an infinity that is allowed too."""
    text = None if element is None else element.get(attribute)
    if element is None or text is None:
        return default
    try:
        values = tuple(float(word) for word in text.split())
    except ValueError:
        values = ()
    if len(values) == len(default) and all(math.isfinite(v) or v == also for v in values):
        return values
    wanted = "a number" if len(default) == 1 else f"{len(default)} numbers separated by spaces"
    advice = f" {_XACRO_ADVICE}" if "$" in text else ""
    raise ValueError(f"<{element.tag} {attribute}> is {text!r}, but must be {wanted}.{advice}")


def _rpy_matrix(roll: float, pitch: float, yaw: float) -> Floats:
    def about(axis: int, angle: float) -> Floats:
        i, j = (axis + 1) % 3, (axis + 2) % 3
        matrix = np.eye(3)
        matrix[i, i] = matrix[j, j] = math.cos(angle)
        matrix[j, i], matrix[i, j] = math.sin(angle), -math.sin(angle)
        return matrix

    return about(2, yaw) @ about(1, pitch) @ about(0, roll)


def _masses(robot: Element, tree: Tree) -> Masses:
    links, efforts = {x.get("name"): x for x in robot.findall("link")}, max_efforts(robot)

    def inertial_of(link: str) -> Inertial:
        element = links[link].find("inertial") if link in links else None
        try:
            return MASSLESS if element is None else _inertial(element)
        except ValueError as problem:
            raise tree.error(f"Link {link!r}: {problem}") from None

    solid = {k: x for k, x in links.items() if {"visual", "collision"} & {part.tag for part in x}}
    bare = frozenset(str(name) for name, link in solid.items() if link.find("inertial") is None)
    return Masses(tree, inertial_of, lambda _: 0.0, lambda x: efforts.get(x, math.inf), bare)


def max_efforts(robot: Element) -> dict[str, float]:
    """In N·m or N, for the joints that state one."""
    efforts = ((x.get("name", ""), _stated_limit(x, "effort")) for x in robot.findall("joint"))
    return {name: effort for name, effort in efforts if effort < math.inf}


def _inertial(element: Element) -> Inertial:
    (mass,) = _numbers(element.find("mass"), "value", (-1.0,))
    if mass < 0:
        raise ValueError('<inertial> needs <mass value="...">, from 0 up.')
    entries = element.find("inertia")
    tensor = [[_numbers(entries, name, (0.0,))[0] for name in row] for row in _TENSOR_ATTRIBUTES]
    return Inertial(mass, _origin(element), np.array(tensor))


def _geometry(source: str, robot: Element, srdf: str | None) -> Geometry:
    require("trimesh")
    shapes: dict[str, list[Shape]] = {}
    path, links = Path(source).expanduser().absolute(), robot.findall("link")
    meshes = _MeshFinder(
        path, [x.get("filename", "") for link in links for x in link.findall(".//{*}mesh")]
    )
    for link in links:
        name = link.get("name", "")
        try:
            own = [_shape(e, meshes).moved(_origin(e)) for e in link.findall("collision")]
            shapes.setdefault(name, []).extend(map(Shape.checked, own))
        except ValueError as problem:
            raise RobotError(f"{source}: Link {name!r}, <collision>: {problem}") from None
    seen = (link.get("name", "") for link in links if link.find("visual") is not None)
    srdfs = [Path(srdf)] if srdf else _srdfs_of(path, robot.get("name", ""))
    # Where several have the robot's name, a pair is skipped only if all of them agree.
    each = [_read_srdf(x, shapes) for x in srdfs] or [frozenset()]
    return Geometry(shapes, frozenset.intersection(*each), tuple(x for x in seen if not shapes[x]))


def _shape(collision: Element, meshes: _MeshFinder) -> Shape:
    elements = collision.findall("geometry/*")
    if len(elements) != 1:
        raise ValueError(f"its <geometry> must hold one shape, not {len(elements)}.")
    (element,) = elements
    kind = element.tag.rpartition(":")[2]  # Drake writes <drake:capsule>.

    def sizes(attribute: str, count: int = 1) -> tuple[float, ...]:
        values = _numbers(element, attribute, (-1.0,) * count)
        if min(values) < 0:
            raise ValueError(f"<{element.tag} {attribute}> is missing or negative.")
        return values

    if kind == "mesh":
        path = meshes.find(element.get("filename", ""))
        points = _read_vertices(path) * _numbers(element, "scale", (1.0, 1.0, 1.0))
        try:
            return Shape(points).checked()
        except ValueError as problem:
            raise ValueError(f"the mesh {path}: {problem}") from None
    if kind == "box":
        return Shape.box(np.array(sizes("size", 3)) / 2)
    if kind == "sphere":
        return Shape.sphere(*sizes("radius"))
    if kind in ("cylinder", "capsule"):
        make = Shape.cylinder if kind == "cylinder" else Shape.capsule
        return make(sizes("radius")[0], sizes("length")[0] / 2)
    raise ValueError(unknown_choice("shape", element.tag, _SHAPE_TYPES))


def _srdfs_of(urdf: Path, name: str) -> list[Path]:
    """Beside it or in ``../srdf``: the file named as it or its robot, or all for that robot."""
    files = [
        x
        for folder in (urdf.parent, urdf.parent.parent / "srdf")
        for x in sorted(folder.glob("*.srdf"))
    ]
    for stem in (urdf.stem, name):
        for path in (x for x in files if x.stem == stem):
            return [path]

    def is_its_own(path: Path) -> bool:
        with suppress(RobotError):  # It may be another robot's.
            return parse_xml(*read_file(path, "SRDF")).get("name") == name
        return False

    return list(filter(is_its_own, files))


def _read_srdf(path: Path, links: Collection[str]) -> frozenset[frozenset[str]]:
    source, text = read_file(path, "SRDF")
    robot = parse_xml(source, text)
    if robot.tag != "robot":
        raise RobotError(f"{source}: The root element is <{robot.tag}>, not <robot>.")

    def named(tag: str, *attributes: str) -> set[frozenset[str]]:
        rows = [[e.get(key, "").strip() for key in attributes] for e in robot.findall(tag)]
        if not all(map(all, rows)):
            raise RobotError(f"{source}: Each <{tag}> needs {' and '.join(attributes)}.")
        return set(map(frozenset, rows))

    # Unknown links do no harm, and one SRDF often serves several variants of a robot.
    with_all = {
        one | {link} for one in named("disable_default_collisions", "link") for link in links
    }
    with_all -= named("enable_collisions", "link1", "link2")
    return frozenset(with_all | named("disable_collisions", "link1", "link2"))


class _MeshFinder:
    """For one robot file. ``filenames`` are those of all its meshes, visual ones too, in order."""

    def __init__(self, robot_file: Path, filenames: Sequence[str]) -> None:
        self._folder, self._filenames = robot_file.parent, filenames
        self._above = [self._folder, *self._folder.parents]

    def find(self, filename: str) -> Path:
        """Raises a ``ValueError`` if there is none."""
        if not filename.strip():
            raise ValueError("its <mesh> has no filename.")
        candidates, (package, inside) = self._candidates(filename), _package_and_path(filename)
        where = f"at {candidates[0]}"
        if package is not None:
            roots = (root for root in self._above if os.path.isfile(root / inside))
            candidates += [root / inside for root in roots if self._is_package(root, package)]
            where = (
                f"in {self._folder}, the folders above it, ROS_PACKAGE_PATH or AMENT_PREFIX_PATH"
            )
        for path in filter(os.path.isfile, candidates):
            return path
        advice = f" {_XACRO_ADVICE}" if "$" in filename else ""
        raise ValueError(f"the mesh {filename!r} is not {where}.{advice}")

    def _candidates(self, filename: str) -> list[Path]:
        """Where it lies if no folder was renamed."""
        name = filename.strip().replace("\\", "/")
        scheme, _, rest = name.partition("://")
        if scheme == "file":  # Exporters write a space in a URL either way.
            rest = rest.removeprefix("localhost")
            return [self._folder / unquote(rest), self._folder / rest]
        if scheme not in _PACKAGE_SCHEMES:
            return [self._folder / name]
        roots = [*self._above, *_folders_in("ROS_PACKAGE_PATH")]
        roots += [prefix / "share" for prefix in _folders_in("AMENT_PREFIX_PATH")]
        return [root / path for path in dict.fromkeys((rest, unquote(rest))) for root in roots]

    def _is_package(self, root: Path, package: str) -> bool:
        """Whether a folder above the file is that package under another name, as copies often are.
        Another package, such as a gripper's, may well have a mesh of the same name."""
        if (manifest := root / "package.xml").is_file():
            return f"<name>{package}</name>".encode() in b"".join(manifest.read_bytes().split())
        # The robot's own package has its first mesh, and then no mesh is found there by name.
        others = (path for name in set(self._filenames) for path in self._candidates(name))
        is_taken = any(os.path.isfile(path) and path.is_relative_to(root) for path in others)
        return _package_and_path(self._filenames[0])[0] == package and not is_taken


def _package_and_path(filename: str) -> tuple[str | None, str]:
    scheme, _, rest = filename.strip().replace("\\", "/").partition("://")
    package, _, inside = rest.partition("/")
    return package if scheme in _PACKAGE_SCHEMES else None, unquote(inside)


def _folders_in(variable: str) -> list[Path]:
    return [Path(folder) for folder in os.environ.get(variable, "").split(os.pathsep) if folder]


def _read_vertices(path: Path) -> Floats:
    """``(V, 3)``. As in ROS, a Collada file's unit counts and its up axis does not."""
    import trimesh

    try:
        scene = trimesh.load(str(path), force="scene", process=False, skip_materials=True)
        parts = []
        for node in scene.graph.nodes_geometry:
            pose, name = scene.graph[node]
            part = scene.geometry[name]
            vertices = trimesh.transform_points(part.vertices, pose)
            if path.suffix.lower() == ".dae" and part.units:
                vertices = vertices * trimesh.units.unit_conversion(part.units, "meters")
            parts.append(vertices)
    except Exception as problem:  # Each format's parser fails in its own way.
        advice = ' Install the "collision" extra.' if isinstance(problem, ImportError) else ""
        raise ValueError(f"cannot read the mesh {path}: {problem!r}.{advice}") from None
    if not sum(map(len, parts)):
        raise ValueError(f"the mesh {path} is empty or damaged.")
    return np.vstack(parts).astype(np.float64)
