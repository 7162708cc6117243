"""The public obstacle shapes. Lengths are in metres, in the chain's base frame."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ee_control.control.collision.table import Leaves, check_leaf_count
from ee_control.control.parameters import NOT_NEGATIVE, UNREADABLE, Numeric, require
from ee_control.errors import InputError
from ee_control.mechanics.rotations import SHORTEST
from ee_control.program.per_env import PerEnv
from ee_control.robot import tree

_Vector = Union[Sequence[float], NDArray[Any], Tensor, PerEnv]


class _Direction(Numeric):
    def allows(self, x: Any) -> Any:
        return SHORTEST < np.linalg.norm(x) < np.inf


_POINT = Numeric("", wanted="three finite numbers", example=(0.3, 0.2, -0.1))
FIELDS = {
    **dict.fromkeys(("position", "start", "end"), _POINT),
    "half_size": Numeric(
        "", wanted="three numbers from 0 up", example=(0.1, 0.2, 0.05), valid=NOT_NEGATIVE
    ),
    **dict.fromkeys(("radius", "half_length"), Numeric("", example=0.05, valid=NOT_NEGATIVE)),
    "normal": _Direction("", wanted="three numbers that are not all zero", example=(0.1, 0.2, 1.0)),
    "quaternion": _Direction(
        "", wanted="a wxyz quaternion that is not zero", example=(1.0, 0.1, 0.2, 0.3)
    ),
}
"""What each field of a shape holds."""


@dataclass(frozen=True)
class Shape:
    """Any field may be a ``PerEnv``, to differ between environments or to move."""

    def __post_init__(self) -> None:
        for name in (name for name in vars(self) if name in FIELDS):
            checked = _read(f"A {type(self).__name__}'s {name}", FIELDS[name], getattr(self, name))
            object.__setattr__(self, name, checked)

    def per_env_fields(self) -> dict[str, PerEnv]:
        return {name: value for name, value in vars(self).items() if isinstance(value, PerEnv)}


@dataclass(frozen=True)
class Plane(Shape):
    """All that lies behind the plane through ``position``. ``normal`` points to the free side."""

    position: _Vector = (0.0, 0.0, 0.0)
    normal: _Vector = (0.0, 0.0, 1.0)


@dataclass(frozen=True)
class Box(Shape):
    """A box about ``position``, ``half_size`` along its own axes, turned by a wxyz quaternion."""

    position: _Vector
    half_size: _Vector
    quaternion: _Vector = (1.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Sphere(Shape):
    """All points within ``radius`` of ``position``."""

    position: _Vector
    radius: float | PerEnv


@dataclass(frozen=True)
class Capsule(Shape):
    """All points within ``radius`` of the line from ``start`` to ``end``."""

    start: _Vector
    end: _Vector
    radius: float | PerEnv


@dataclass(frozen=True)
class Cylinder(Shape):
    """A cylinder about ``position``, along its own z axis, turned by a wxyz quaternion."""

    position: _Vector
    radius: float | PerEnv
    half_length: float | PerEnv
    quaternion: _Vector = (1.0, 0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False, repr=False)
class Mesh(Shape):
    """A surface of triangles, which may be concave; or without ``faces``, a solid convex hull.

    A link that starts wholly inside a closed surface does not count as touching it.

    Attributes:
        vertices: ``(V, 3)`` metres in the mesh's own frame. They cannot be a ``PerEnv``.
        faces: ``(F, 3)`` indices of vertices.
        position, quaternion: The pose of that frame, with a wxyz quaternion.
    """

    vertices: Any
    faces: Any = None
    position: _Vector = (0.0, 0.0, 0.0)
    quaternion: _Vector = (1.0, 0.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        vertices = _rows_of_three("vertices", self.vertices, "finite numbers", np.isfinite)
        object.__setattr__(self, "vertices", vertices)
        if self.faces is not None:
            wanted = f"whole numbers from 0 to {len(vertices) - 1}"
            faces = _rows_of_three(
                "faces", self.faces, wanted, lambda x: (x % 1 == 0) & (x >= 0) & (x < len(vertices))
            )
            check_leaf_count(len(faces))
            object.__setattr__(self, "faces", faces.astype(np.int64))
        super().__post_init__()

    def leaves(self) -> Leaves:
        """In its own frame."""
        if self.faces is not None:
            return Leaves(self.vertices[self.faces])
        return Leaves.of(convex_hull(self.vertices))

    def _key(self) -> tuple[Any, ...]:
        arrays = (x if x is None else x.tobytes() for x in (self.vertices, self.faces))
        return *arrays, self.position, self.quaternion

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        faces = "convex" if self.faces is None else f"{len(self.faces)} faces"
        return f"Mesh({len(self.vertices)} vertices, {faces}, at {self.position})"


SHAPES = {shape.__name__: shape for shape in (Plane, Box, Sphere, Capsule, Cylinder, Mesh)}
CYLINDER_SIDES = 96
"""An obstacle's cylinder is a prism around it, which is wider by 0.05%."""


def leaves_of(shape: Any) -> Leaves:
    """In the frame that its fields are in. It must be constant, and not a plane."""
    if isinstance(shape, Capsule):
        return Leaves(np.array([[shape.start, shape.end]]), shape.radius)  # type: ignore[arg-type]
    if isinstance(shape, Mesh):
        own = shape.leaves()
    elif isinstance(shape, Box):
        own = Leaves.of(tree.Shape.box(np.array(shape.half_size)))
    elif hasattr(shape, "half_length"):
        own = Leaves.of(tree.Shape.cylinder(shape.radius, shape.half_length, sides=CYLINDER_SIDES))
    else:
        return Leaves(np.array([[shape.position]]), shape.radius)
    turn = np.array(shape.quaternion) / np.linalg.norm(shape.quaternion)
    return own.moved(tree.pose_matrix(shape.position, turn))


def convex_hull(vertices: Any) -> tree.Shape:
    """As it is, up to the 256 vertices that PhysX allows."""
    tree.require("scipy")
    tree.require("trimesh")
    from ee_control.robot.collision.hulls import simplified

    return simplified(tree.Shape(vertices), few=256)


def _rows_of_three(name: str, value: Any, wanted: str, allowed: Any) -> NDArray[Any]:
    """A copy that cannot be changed."""
    try:
        array = np.array(value.tolist() if isinstance(value, Tensor) else value, np.float64)
        require(array.ndim == 2 and array.shape[1] == 3 and len(array) and allowed(array).all())
    except UNREADABLE:
        raise InputError(f"A Mesh's {name} must be rows of three {wanted}.") from None
    array.flags.writeable = False
    return array


def _read(what: str, kind: Numeric, value: Any) -> Any:
    """A ``PerEnv``, a number or a tuple."""
    shape = np.shape(kind.example)
    if isinstance(value, PerEnv):
        given = tuple(value.tensor.shape)
        if given[1:] not in (shape, shape or (1,)):
            wanted = str(("num_envs", *shape)).replace("'", "")
            raise InputError(f"{what} is a PerEnv of shape {given}, but must have shape {wanted}.")
        return value
    try:
        return kind.read(value)
    except UNREADABLE:
        raise InputError(f"{what} must be {kind.wanted}, or a PerEnv; not {value!r}.") from None
