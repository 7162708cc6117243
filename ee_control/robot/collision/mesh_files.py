"""Find a mesh file and read its vertices."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import trimesh

from ee_control.robot.tree import Floats

_PACKAGE_SCHEMES = ("package", "model")


class MeshFinder:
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
        advice = " Expand the file with xacro first." if "$" in filename else ""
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


def read_vertices(path: Path) -> Floats:
    """``(V, 3)``. As in ROS, a Collada file's unit counts and its up axis does not."""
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
