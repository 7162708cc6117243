"""Read an MJCF file as MuJoCo compiles it: bodies, sites and joints, and on demand the masses
and the geoms that collide. Each is compiled by itself, so that only the meshes it needs are opened.
"""

from __future__ import annotations

import itertools
import math
import os
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ee_control.errors import RobotError, SimulatorImportError
from ee_control.robot.mjcf_size import check_size
from ee_control.robot.tree import (
    MASSLESS,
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
    pose_matrix,
    read_file,
)

_ADVICE = 'Install ee_control with its "mjcf" extra, or: pip install "mujoco>=3.3.7".'
# Whatever refers to something comes before it.
_NOT_KINEMATIC = (
    *("keys", "sensors", "actuators", "tuples", "tendons", "pairs", "excludes", "flexes", "skins"),
    *("lights", "meshes", "hfields", "materials", "textures"),
)
_FREE, _BALL, _SLIDE, _HINGE = range(4)  # mjtJoint
_PLANE, _HEIGHT_FIELD, _SPHERE, _CAPSULE, _ELLIPSOID, _CYLINDER, _BOX, _MESH = range(8)  # mjtGeom
_NEVER, _ALWAYS = 0, 1  # mjtInertiaFromGeom
_ON_JOINT = 0  # mjtTrn


def read_mjcf(path: str | os.PathLike[str]) -> Tree:
    source, text = read_file(path, "MJCF")
    check_size(source, text)
    model = _compile_kinematics(source, text.encode())
    try:
        model.names.decode()
    except UnicodeDecodeError as problem:
        name = model.names[: problem.end].split(b"\0")[-1]
        raise RobotError(
            f"{source}: A name that starts with {name!r}, in a file that this one refers to, is "
            "not UTF-8. Save that file as UTF-8."
        ) from None
    bodies, joints = _names(model)
    links = [name for i, name in enumerate(bodies) if model.body(i).name]
    edges: list[Edge] = []
    placed: dict[str, tuple[Floats, int | None]] = {}

    def add(edge: Edge, child_in_parent: Floats, joint: int | None = None) -> None:
        edges.append(edge)
        placed[edge.joint] = child_in_parent, joint

    for body, name in list(enumerate(bodies))[1:]:
        parent = bodies[model.body_parentid[body]]
        in_parent = pose_matrix(model.body_pos[body], model.body_quat[body])
        first, count = model.body_jntadr[body], model.body_jntnum[body]
        if count == 0:
            add(Edge(f"mount of {name}", parent, name), in_parent)
        # The joints of one body act in turn, as if massless links lay between them.
        for joint in range(first, first + count):
            child = name if joint == first + count - 1 else f"link after {joints[joint]}"
            add(Edge(joints[joint], parent, child), in_parent, joint)
            parent, in_parent = child, np.eye(4)
    body_names = set(links)
    for site in range(model.nsite):
        if name := model.site(site).name:
            name = f"site:{name}" if name in body_names else name
            links.append(name)
            in_body = pose_matrix(model.site_pos[site], model.site_quat[site])
            add(Edge(f"mount of {name}", bodies[model.site_bodyid[site]], name), in_body)

    @cache
    def read_joint(name: str) -> Joint:
        child_in_parent, joint = placed[name]
        if joint is None:
            return Joint("fixed", child_in_parent)
        try:
            return _joint(model, joint, child_in_parent, joints)
        except ValueError as problem:
            body = bodies[model.jnt_bodyid[joint]]
            raise RobotError(f"{source}: Joint {name!r} of body {body!r}: {problem}") from None

    unnamed = {edge.child for edge in edges}.difference(links)
    floating = {bodies[body] for body in model.jnt_bodyid[model.jnt_type == _FREE]}
    geometry, masses = partial(_geometry, source, text.encode()), partial(_masses, text.encode())
    return Tree(source, links, edges, read_joint, unnamed, floating, geometry, masses)


def _names(model: Any) -> tuple[list[str], list[str]]:
    """Of the bodies and of the joints."""
    bodies = [model.body(i).name or f"body #{i}" for i in range(model.nbody)]
    return bodies, [model.joint(i).name or f"joint #{i}" for i in range(model.njnt)]


def _read_spec(source: str, data: bytes) -> Any:
    """The ``MjSpec`` of a file whose size has been checked."""
    try:
        import mujoco
    except Exception as problem:
        raise SimulatorImportError(
            f"Reading MJCF needs MuJoCo, which does not import: {problem}. {_ADVICE}"
        ) from problem
    if not hasattr(getattr(mujoco, "MjSpec", None), "delete"):
        raise SimulatorImportError(f"This MuJoCo is too old to read MJCF with. {_ADVICE}")
    # MuJoCo refuses the suffixes .mjcf and .XML, so it gets the bytes under a name in the same
    # folder, where includes are found. That name must be no include's, which it would hide.
    as_xml = os.path.abspath(os.path.expanduser(source)) + ".main.xml"
    try:
        spec = mujoco.MjSpec.from_file(as_xml, include={as_xml: data})
    except (ValueError, mujoco.FatalError) as problem:
        raise _refused(source, problem) from None
    # Again, for what the text does not show, such as the points in a <flexcomp>'s mesh.
    check_count(source, len(spec.joints), "joints")
    check_count(source, len(spec.bodies), "bodies")
    return spec


def _compile_kinematics(source: str, data: bytes) -> Any:
    """An ``MjModel`` of the kinematics alone, for which no mesh or texture is opened."""
    spec = _read_spec(source, data)
    import mujoco

    try:
        for equality in spec.equalities:
            if equality.type != mujoco.mjtEq.mjEQ_JOINT:
                spec.delete(equality)
        # Geoms are many, and each deletion walks the whole model, so they become plain spheres.
        for geom in spec.geoms:
            _make_massless_sphere(geom)
        for kind in _NOT_KINEMATIC:
            for element in getattr(spec, kind):
                spec.delete(element)
        for site in spec.sites:
            site.material = ""
        # With massless geoms, bodies need a mass from here. In the body's own frame, it also keeps
        # MuJoCo from moving that frame to the principal axes.
        for body in spec.bodies[1:]:
            body.explicitinertial, body.mass, body.inertia = True, 1.0, [1.0, 1.0, 1.0]
            body.ipos, body.iquat, body.fullinertia = [0, 0, 0], [1, 0, 0, 0], [math.nan] * 6
            body.ialt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
        spec.compiler.fusestatic = False
        return spec.compile()
    except (ValueError, mujoco.FatalError) as problem:
        raise _refused(source, problem) from None


def _compile_without_visuals(spec: Any) -> Any:
    for element in (*spec.geoms, *spec.sites, *spec.tendons, *spec.flexes):
        element.material = ""
    for element in (*spec.lights, *spec.skins, *spec.materials, *spec.textures):
        spec.delete(element)
    # Either would move the frames that the joints' reader leaves where they are.
    spec.compiler.fusestatic = spec.compiler.alignfree = False
    return spec.compile()


def _make_massless_sphere(geom: Any) -> None:
    """So that compiling opens no file for it."""
    import mujoco

    geom.type, geom.size = mujoco.mjtGeom.mjGEOM_SPHERE, [1.0, 0.0, 0.0]
    geom.meshname = geom.hfieldname = geom.material = ""
    geom.fromto, geom.mass, geom.plugin.active = [math.nan] * 6, 0.0, False


def _refused(source: str, problem: Exception) -> RobotError:
    cause = " ".join(str(problem).replace(".main.xml", "").split())
    return RobotError(f"{source}: MuJoCo cannot read the file: {cause}")


def _equalities_of(model: Any, joint: int) -> Any:
    return np.flatnonzero((model.eq_obj1id == joint) & (model.eq_active0 != 0))


def _locked_at(model: Any, joint: int) -> float | None:
    """How far from its ref equalities lock a joint, also by way of other joints; or None."""
    followed: list[int] = []
    while joint >= 0:
        equalities = _equalities_of(model, joint)
        if len(equalities) != 1 or equalities[0] in followed:
            return None
        followed.append(equalities[0])
        joint = model.eq_obj2id[equalities[0]]
    distance = 0.0
    for equality in reversed(followed):
        distance = float(np.polyval(model.eq_data[equality, 4::-1], distance))
    return distance


def _joint(model: Any, joint: int, child_in_parent: Floats, names: list[str]) -> Joint:
    joint_type = model.jnt_type[joint]
    if joint_type in (_FREE, _BALL):
        raise ValueError(
            f"its type is {'free' if joint_type == _FREE else 'ball'}, but a chain can have only "
            "hinge and slide joints. Choose a base and a tip on the same side of it."
        )
    axis, pivot = model.jnt_axis[joint], model.jnt_pos[joint]

    def moved_by(distance: float) -> Floats:
        if joint_type == _SLIDE:
            return child_in_parent @ pose_matrix(distance * axis, (1, 0, 0, 0))
        turn = pose_matrix(pivot, (np.cos(distance / 2), *(np.sin(distance / 2) * axis)))
        turn[:3, 3] -= turn[:3, :3] @ pivot
        return child_in_parent @ turn

    # The file shows each joint at its ref, and equalities relate the distances from there.
    refs = model.qpos0[model.jnt_qposadr].tolist()
    equalities = _equalities_of(model, joint)
    mimic = None
    if len(equalities) > 1:
        raise ValueError(f"it is the joint1 of {len(equalities)} equalities, but can follow one.")
    for equality in equalities:
        driver = model.eq_obj2id[equality]
        constant, factor, *higher = polycoef = model.eq_data[equality, :5].tolist()
        if (distance := _locked_at(model, joint)) is not None:
            return Joint("fixed", moved_by(distance))
        if any(higher):
            raise ValueError(f"its equality's polycoef is {polycoef}, but must be linear.")
        mimic = Mimic(names[driver], factor, refs[joint] + constant - factor * refs[driver])
    limited = model.jnt_limited[joint]
    lower, upper = model.jnt_range[joint].tolist() if limited else (-math.inf, math.inf)
    if not lower <= upper:
        raise ValueError(f"its range is {lower} to {upper}, but must be two rising numbers.")
    return Joint(
        "prismatic" if joint_type == _SLIDE else "revolute",
        moved_by(-refs[joint]),
        tuple(axis.tolist()),
        lower,
        upper,
        mimic,
        tuple(pivot.tolist()),
    )


def _masses(data: bytes, tree: Tree) -> Masses:
    model = _compile_masses(tree.source, _read_spec(tree.source, data))
    bodies, joints = ({name: i for i, name in enumerate(names)} for names in _names(model))

    def inertial_of(link: str) -> Inertial:
        if (body := bodies.get(link)) is None:  # A site, or what lies between a body's joints.
            return MASSLESS
        frame = pose_matrix(model.body_ipos[body], model.body_iquat[body])
        return Inertial(float(model.body_mass[body]), frame, np.diag(model.body_inertia[body]))

    return Masses(
        tree,
        inertial_of,
        lambda joint: float(model.dof_armature[model.jnt_dofadr[joints[joint]]]),
        lambda joint: _max_effort(model, joints[joint]),
    )


def _compile_masses(source: str, spec: Any) -> Any:
    """An ``MjModel`` for which a mesh is opened only if a body gets its mass from that."""
    import mujoco

    from_geoms = spec.compiler.inertiafromgeom
    try:
        for geom in spec.geoms:
            has_own = geom.parent.explicitinertial or geom.parent is spec.worldbody
            is_weighed = from_geoms == _ALWAYS or (from_geoms != _NEVER and not has_own)
            if not is_weighed or geom.mass == 0:
                _make_massless_sphere(geom)
        used = {geom.meshname for geom in spec.geoms}
        for mesh in [x for x in spec.meshes if (x.name or Path(x.file).stem) not in used]:
            spec.delete(mesh)
        return _compile_without_visuals(spec)
    except (ValueError, mujoco.FatalError) as problem:
        raise _refused(f"{source}: The inertias are missing or faulty", problem) from None


def _max_effort(model: Any, joint: int) -> float:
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


def _geometry(source: str, data: bytes) -> Geometry:
    model = _compile_geoms(source, _read_spec(source, data))
    names = _names(model)[0]
    paired = {*model.pair_geom1.tolist(), *model.pair_geom2.tolist()}
    shapes: dict[str, list[Shape]] = {}
    types, affinities = [0] * model.nbody, [0] * model.nbody
    for geom, body in enumerate(model.geom_bodyid.tolist()):
        collides = model.geom_contype[geom] or model.geom_conaffinity[geom] or geom in paired
        is_ground = model.geom_type[geom] in (_PLANE, _HEIGHT_FIELD)
        if is_ground or not collides:
            continue
        in_body = pose_matrix(model.geom_pos[geom], model.geom_quat[geom])
        try:
            shape = _shape(model, geom).moved(in_body).checked()
        except ValueError as problem:
            raise RobotError(f"{source}: A geom of body {names[body]!r}: {problem}") from None
        shapes.setdefault(names[body], []).append(shape)
        types[body] |= int(model.geom_contype[geom])
        affinities[body] |= int(model.geom_conaffinity[geom])

    solid = [body for body, name in enumerate(names) if name in shapes]
    skipped = {
        frozenset((a, b))
        for a, b in itertools.combinations(solid, 2)
        if not (types[a] & affinities[b] or types[b] & affinities[a])
    }
    skipped |= {frozenset(divmod(int(both), 1 << 16)) for both in model.exclude_signature}
    bodies = model.geom_bodyid[[model.pair_geom1, model.pair_geom2]]
    skipped -= set(map(frozenset, bodies.T.tolist()))
    return Geometry(shapes, frozenset(frozenset(names[i] for i in pair) for pair in skipped))


def _compile_geoms(source: str, spec: Any) -> Any:
    import mujoco

    try:
        return _compile_without_visuals(spec)
    except (ValueError, mujoco.FatalError) as problem:
        files = {mesh.name or Path(mesh.file).stem: Path(mesh.file).name for mesh in spec.meshes}
        for geom in spec.geoms:
            if (file := files.get(geom.meshname)) and file in str(problem):
                raise _refused(f"{source}: Body {geom.parent.name!r}", problem) from None
        raise _refused(source, problem) from None


def _shape(model: Any, geom: int) -> Shape:
    kind, size = model.geom_type[geom], model.geom_size[geom]
    if kind == _SPHERE:
        return Shape.sphere(size[0])
    if kind == _CAPSULE:
        return Shape.capsule(size[0], size[1])
    if kind == _CYLINDER:
        return Shape.cylinder(size[0], size[1])
    if kind == _BOX:
        return Shape.box(size)
    if kind == _ELLIPSOID:
        return Shape.ellipsoid(size)
    if kind == _MESH:
        mesh = model.geom_dataid[geom]
        first, count = model.mesh_vertadr[mesh], model.mesh_vertnum[mesh]
        return Shape(np.array(model.mesh_vert[first : first + count], dtype=np.float64))
    raise ValueError("it is a signed distance field, which has no convex hull to enclose.")
