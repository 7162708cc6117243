"""Read the masses and effort limits of the file that a chain came from."""

from __future__ import annotations

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from ee_control.errors import RobotError
from ee_control.robot import mjcf, urdf
from ee_control.robot.chain import Chain, cut_chain
from ee_control.robot.tree import Floats, Tree, pose_matrix, read_file

_TENSOR_ATTRIBUTES = (("ixx", "ixy", "ixz"), ("ixy", "iyy", "iyz"), ("ixz", "iyz", "izz"))


class Inertial(NamedTuple):
    """One link's mass properties. Each may have leading axes, as for many environments."""

    mass_kg: Any
    frame_in_link: Floats
    """``(..., 4, 4)``, with its origin at the centre of mass."""
    tensor: Floats
    """``(..., 3, 3)`` kg·m², about that origin and in that frame's axes."""


MASSLESS = Inertial(0.0, np.eye(4), np.zeros((3, 3)))


class Masses(NamedTuple):
    """Links and joints are read on demand, so that a fault in one that stands still is harmless."""

    tree: Tree
    inertial_of: Callable[[str], Inertial]
    armature_of: Callable[[str], float]
    """A joint's rotor inertia, in kg·m² or kg."""
    max_effort_of: Callable[[str], float]
    """In N·m or N, and infinite where none is stated."""
    without_inertial: frozenset[str] = frozenset()
    """The links that have geometry, and are massless only because they state no mass."""


def read_masses(chain: Chain) -> Masses:
    if chain._file is None:
        raise RobotError(
            "This chain does not know its file, which has the inertias. "
            "Read it again with Chain.from_urdf or Chain.from_mjcf."
        )
    read = _from_mjcf if chain._file.kind == "MJCF" else _from_urdf
    masses = read(Path(chain._file.absolute_path))
    if cut_chain(masses.tree, chain.tips, chain.base)._branches != chain._branches:
        raise masses.tree.error("The file has changed since the chain was read. Read it again.")
    return masses


def _from_urdf(path: Path) -> Masses:
    tree, robot = urdf.read_urdf(path), urdf.parse_xml(*read_file(path, "URDF"))
    links, efforts = {x.get("name"): x for x in robot.findall("link")}, _max_efforts(robot)

    def inertial_of(link: str) -> Inertial:
        element = links[link].find("inertial") if link in links else None
        try:
            return MASSLESS if element is None else _urdf_inertial(element)
        except ValueError as problem:
            raise tree.error(f"Link {link!r}: {problem}") from None

    solid = {k: x for k, x in links.items() if {"visual", "collision"} & {part.tag for part in x}}
    bare = frozenset(str(name) for name, link in solid.items() if link.find("inertial") is None)
    return Masses(tree, inertial_of, lambda _: 0.0, lambda x: efforts.get(x, math.inf), bare)


def urdf_max_efforts(path: str) -> dict[str, float]:
    """In N·m or N, for the joints that state one."""
    return _max_efforts(urdf.parse_xml(*read_file(path, "URDF")))


def _max_efforts(robot: Element) -> dict[str, float]:
    efforts = {}
    for joint in robot.findall("joint"):
        # Exporters write 0, -1 or a placeholder where they know of no limit.
        with suppress(ValueError):
            (effort,) = urdf.read_numbers(joint.find("limit"), "effort", (0.0,))
            if effort > 0:
                efforts[joint.get("name", "")] = effort
    return efforts


def _urdf_inertial(element: Element) -> Inertial:
    (mass,) = urdf.read_numbers(element.find("mass"), "value", (-1.0,))
    if mass < 0:
        raise ValueError('<inertial> needs <mass value="...">, from 0 up.')
    entries = element.find("inertia")
    tensor = [
        [urdf.read_numbers(entries, name, (0.0,))[0] for name in row] for row in _TENSOR_ATTRIBUTES
    ]
    return Inertial(mass, urdf.read_origin(element), np.array(tensor))


def _from_mjcf(path: Path) -> Masses:
    tree = mjcf.read_mjcf(path)  # Which also checks the file's size.
    source, text = read_file(path, "MJCF")
    model = _compile_with_masses(source, mjcf.read_spec(source, text.encode()))
    bodies = {model.body(i).name or f"body #{i}": i for i in range(model.nbody)}
    joints = {model.joint(i).name or f"joint #{i}": i for i in range(model.njnt)}

    def inertial_of(link: str) -> Inertial:
        if (body := bodies.get(link)) is None:  # A site, or what lies between a body's joints.
            return MASSLESS
        frame = pose_matrix(model.body_ipos[body], model.body_iquat[body])
        return Inertial(float(model.body_mass[body]), frame, np.diag(model.body_inertia[body]))

    return Masses(
        tree,
        inertial_of,
        lambda joint: float(model.dof_armature[model.jnt_dofadr[joints[joint]]]),
        lambda joint: _mjcf_max_effort(model, joints[joint]),
    )


def _compile_with_masses(source: str, spec: Any) -> Any:
    """An ``MjModel`` for which a mesh is opened only if a body gets its mass from that."""
    import mujoco

    from_geoms = spec.compiler.inertiafromgeom
    try:
        for geom in spec.geoms:
            has_own = geom.parent.explicitinertial or geom.parent is spec.worldbody
            is_weighed = from_geoms == _ALWAYS or (from_geoms != _NEVER and not has_own)
            if not is_weighed or geom.mass == 0:
                mjcf.make_massless_sphere(geom)
            geom.material = ""
        used = {geom.meshname for geom in spec.geoms}
        unused = [x for x in spec.meshes if (x.name or Path(x.file).stem) not in used]
        for element in (*spec.sites, *spec.tendons, *spec.flexes):
            element.material = ""
        for element in (*spec.lights, *spec.skins, *unused, *spec.materials, *spec.textures):
            spec.delete(element)
        # Either would move the frames that the chain's reader leaves where they are.
        spec.compiler.fusestatic = spec.compiler.alignfree = False
        return spec.compile()
    except (ValueError, mujoco.FatalError) as problem:
        raise mjcf.refused(f"{source}: The inertias are missing or faulty", problem) from None


_NEVER, _ALWAYS = 0, 1  # mjtInertiaFromGeom
_ON_JOINT = 0  # mjtTrn


def _mjcf_max_effort(model: Any, joint: int) -> float:
    """What the joint's actuators can give in both directions, within its own force range."""

    def both_ways(is_limited: Any, ends: Any) -> float:
        return float(np.abs(ends).min()) if is_limited and ends[0] < 0 < ends[1] else math.inf

    efforts = []
    acts_here = (model.actuator_trntype == _ON_JOINT) & (model.actuator_trnid[:, 0] == joint)
    for i in np.flatnonzero(acts_here):
        force = both_ways(model.actuator_forcelimited[i], model.actuator_forcerange[i])
        # Only a plain motor's control is a force. A servo's is a position or a velocity.
        if not (model.actuator_biastype[i] or model.actuator_gaintype[i]):
            control = both_ways(model.actuator_ctrllimited[i], model.actuator_ctrlrange[i])
            force = min(force, control * abs(model.actuator_gainprm[i, 0]))
        efforts.append(force * abs(model.actuator_gear[i, 0]))
    total = float(sum(efforts))
    own = both_ways(model.jnt_actfrclimited[joint], model.jnt_actfrcrange[joint])
    return min(own, total if total > 0 else math.inf)
