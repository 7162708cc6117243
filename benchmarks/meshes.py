"""Distances on a robot's real meshes from Pinocchio and Coal, sharing no code with the product."""

from functools import lru_cache
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pinocchio as pin
from scipy.spatial import ConvexHull

try:
    import coal
except ImportError:  # Its name until 2024, which the Pinocchio of older Pythons still has.
    import hppfcl as coal


class MeshChecker:
    """One URDF robot, with each mesh as its convex hull, as the simulator has it.

    Args:
        link_pairs: The pairs of link names to keep apart.
        other_joints: Positions of joints off the chain. Others stand at the limit nearest zero.

    Attributes:
        moving_links: The link of each of the G geometries that the chain's joints move.
    """

    def __init__(self, urdf_path, chain, link_pairs=(), other_joints=None):
        path = Path(urdf_path)
        self._model = model = pin.buildModelFromUrdf(str(path))
        self._data = model.createData()
        self._base = model.getFrameId(chain.base, pin.BODY)
        self._coupling, self._offset = _coupling(path, model, chain, other_joints or {})
        geometry = pin.buildGeomFromUrdf(
            model, str(path), pin.COLLISION, package_dirs=[str(p) for p in path.parents]
        )
        objects = geometry.geometryObjects
        for item in objects:
            if isinstance(item.geometry, coal.BVHModelBase):
                item.geometry = _convex_hull(np.asarray(item.geometry.vertices()))
        self._shapes = [item.geometry for item in objects]
        self._links = [model.frames[item.parentFrame].name for item in objects]

        driven = {i for i, j in enumerate(model.joints) if i and self._coupling[j.idx_v].any()}
        base = model.frames[self._base]
        base_joint = base.parentJoint if hasattr(base, "parentJoint") else base.parent  # In 2.x.
        above_base = set(model.supports[base_joint])
        self._moving = [
            index
            for index, item in enumerate(objects)
            if driven & (above_base ^ set(model.supports[item.parentJoint]))
        ]
        self.moving_links = [self._links[index] for index in self._moving]

        self.link_pairs = list(link_pairs)
        self._pairs = [
            [(a, b) for a in self._geometries_of(first) for b in self._geometries_of(second)]
            for first, second in self.link_pairs
        ]
        self._geometry, self._placed = geometry, geometry.createData()
        self._request, self._result = coal.DistanceRequest(), coal.DistanceResult()

    def distances(self, q, obstacles=()):
        """``(G * O + P,)`` metres, negative in contact, for the chain's ``(N,)`` joints.

        First each moving geometry to each of the O obstacles, which are in the chain's base frame;
        then the P link pairs.
        """
        poses = self._place(q)
        base = self._data.oMf[self._base]
        others = [(shape, _transform(base * pose)) for shape, pose in map(_obstacle, obstacles)]
        own = [(shape, _transform(pose)) for shape, pose in zip(self._shapes, poses)]
        found = [self._distance(own[index], other) for index in self._moving for other in others]
        found += [min(self._distance(own[a], own[b]) for a, b in pairs) for pairs in self._pairs]
        return np.array(found)

    def names(self, obstacles=()):
        """For each entry of ``distances``: a link, and a link or an obstacle's index."""
        rows = [(link, index) for link in self.moving_links for index in range(len(obstacles))]
        return rows + self.link_pairs

    def _geometries_of(self, link):
        if link not in self._links:
            raise ValueError(f"Link {link!r} has no collision geometry. These do: {self._links}.")
        return [index for index, name in enumerate(self._links) if name == link]

    def _place(self, q):
        model, q = self._model, np.asarray(q, dtype=float)
        full = pin.integrate(model, pin.neutral(model), self._coupling @ q + self._offset)
        pin.updateGeometryPlacements(model, self._data, self._geometry, self._placed, full)
        pin.updateFramePlacement(model, self._data, self._base)
        return self._placed.oMg

    def _distance(self, first, second):
        self._result.clear()
        return coal.distance(*first, *second, self._request, self._result)


def _coupling(path, model, chain, other_joints):
    """All joints' positions are ``coupling @ q + offset``."""
    if unknown := set(other_joints) - set(model.names):
        raise ValueError(f"{path} has no joints {sorted(unknown)}.")
    joints = {j.get("name"): j for j in ElementTree.parse(path).getroot().findall("joint")}
    coupling, offset = np.zeros((model.nv, len(chain.joint_names))), np.zeros(model.nv)
    for name, joint in list(zip(model.names, model.joints))[1:]:
        factor = 1.0
        while name not in other_joints and (mimic := joints[name].find("mimic")) is not None:
            offset[joint.idx_v] += factor * float(mimic.get("offset", 0))
            factor *= float(mimic.get("multiplier", 1))
            name = mimic.get("joint")
        if name in chain.joint_names:
            coupling[joint.idx_v, chain.joint_names.index(name)] = factor
        else:
            at = model.joints[model.getJointId(name)].idx_q
            rest = np.clip(0.0, model.lowerPositionLimit[at], model.upperPositionLimit[at])
            offset[joint.idx_v] += factor * other_joints.get(name, rest)
    return coupling, offset


def _convex_hull(vertices):
    """By SciPy, as Coal can be built without Qhull."""
    hull = ConvexHull(vertices)
    points, triangles = _Points(), coal.StdVec_Triangle()
    points.extend(list(vertices[hull.vertices]))
    for corners in np.searchsorted(hull.vertices, hull.simplices).tolist():
        triangles.append(coal.Triangle(*corners))
    return coal.Convex(points, triangles)


@lru_cache(maxsize=256)
def _obstacle(obstacle):
    """Coal's shape, and its pose in the base frame."""
    kind = type(obstacle).__name__

    def field(name):
        return np.asarray(getattr(obstacle, name), dtype=float)

    if kind == "Plane":
        normal = field("normal") / np.linalg.norm(field("normal"))
        return coal.Halfspace(normal, float(normal @ field("position"))), pin.SE3.Identity()
    if kind == "Box":
        turn = pin.Quaternion(*field("quaternion").tolist()).normalized().matrix()
        return coal.Box(*(2 * field("half_size")).tolist()), pin.SE3(turn, field("position"))
    if kind == "Sphere":
        return coal.Sphere(float(field("radius"))), pin.SE3(np.eye(3), field("position"))
    if kind == "Capsule":
        axis, middle = field("end") - field("start"), (field("end") + field("start")) / 2
        length, z = float(np.linalg.norm(axis)), np.array([0.0, 0.0, 1.0])
        turn = pin.Quaternion.FromTwoVectors(z, axis if length else z).matrix()
        return coal.Capsule(float(field("radius")), length), pin.SE3(turn, middle)
    pose = pin.Quaternion(*field("quaternion").tolist()).normalized().matrix(), field("position")
    if kind == "Cylinder":
        return coal.Cylinder(float(field("radius")), 2 * float(field("half_length"))), pin.SE3(
            *pose
        )
    if obstacle.faces is None:
        return _convex_hull(field("vertices")), pin.SE3(*pose)
    mesh = coal.BVHModelOBBRSS()
    mesh.beginModel(len(obstacle.faces), len(obstacle.vertices))
    for corners in field("vertices")[obstacle.faces]:
        mesh.addTriangle(*corners)
    mesh.endModel()
    return mesh, pin.SE3(*pose)


def _transform(pose):
    return _Transform(pose.rotation, pose.translation)


_Transform = getattr(coal, "Transform3s", None) or coal.Transform3f
_Points = getattr(coal, "StdVec_Vec3s", None) or coal.StdVec_Vec3f
