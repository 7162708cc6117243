"""Measure a collision model against geometry that Pinocchio and trimesh read and place."""

import numpy as np
import pinocchio as pin
import trimesh
from scipy.spatial import ConvexHull

from benchmarks.meshes import coal
from ee_control.robot.bodies import body_poses

_BALL = trimesh.creation.icosphere(2).vertices * 1.02  # It holds the unit ball.


def moved(pose, points):
    return trimesh.transform_points(np.asarray(points, dtype=float), pose)


def outside_m(model, q, points_in_base):
    """About how far the worst of ``(P, 3)`` points is from the shapes, at ``(N,)`` joints."""
    poses, gaps_m = body_poses(model.bodies, np.asarray(q, dtype=float)[None])[:, 0], []
    for link in model.links:
        for points, radius_m in link.shapes:
            grown = (points[:, None] + (radius_m + 1e-6) * _BALL).reshape(-1, 3)
            planes = ConvexHull(moved(poses[link.body], grown)).equations
            gaps_m.append((points_in_base @ planes[:, :3].T + planes[:, 3]).max(axis=1))
    return np.min(gaps_m, axis=0).max()


def throughout(vertices, count=300):
    """Points of a hull, also on its faces and inside."""
    random, hull = np.random.default_rng(0), ConvexHull(vertices)
    corners = hull.points[hull.vertices]
    faces = hull.points[random.choice(hull.simplices, count)]
    on_faces = np.einsum("pc,pci->pi", random.dirichlet([0.5] * 3, count), faces)
    inside = corners.mean(axis=0) + random.uniform(size=(count, 1)) * (
        on_faces - corners.mean(axis=0)
    )
    return np.vstack([corners[:: 1 + len(corners) // 1000], on_faces, inside])


class UrdfPoints:
    """Points throughout every collision element of a URDF file."""

    def __init__(self, path):
        self.model = pin.buildModelFromUrdf(str(path))
        self._geometry = pin.buildGeomFromUrdf(
            self.model, str(path), pin.COLLISION, package_dirs=[str(p) for p in path.parents]
        )
        self._points = [throughout(_vertices(x.geometry)) for x in self._geometry.geometryObjects]

    def at(self, base, positions):
        """``(P, 3)`` in the base link's frame. ``positions`` are by name; other joints are at 0."""
        model, data, placements = self.model, self.model.createData(), self._geometry.createData()
        q = np.array([positions.get(name, 0.0) for name in model.names[1:]])
        q = pin.integrate(model, pin.neutral(model), q)
        pin.updateGeometryPlacements(model, data, self._geometry, placements, q)
        into_base = pin.updateFramePlacement(
            model, data, model.getFrameId(base, pin.BODY)
        ).inverse()
        poses = [(into_base * pose).homogeneous for pose in placements.oMg]
        return np.vstack(list(map(moved, poses, self._points)))

    def anywhere(self, random):
        """A position for each joint, by name. A third of them are at a limit."""
        positions = {}
        for name, joint in list(zip(self.model.names, self.model.joints))[1:]:
            limits = self.model.lowerPositionLimit, self.model.upperPositionLimit
            lower, upper = (x[joint.idx_q] for x in limits) if joint.nq == 1 else (-np.pi, np.pi)
            positions[name] = lower + (upper - lower) * np.clip(random.uniform(-0.25, 1.25), 0, 1)
        return positions


def _vertices(shape):
    if isinstance(shape, coal.Box):
        return trimesh.creation.box(2 * shape.halfSide).vertices
    if isinstance(shape, coal.Sphere):
        return trimesh.creation.icosphere(2, shape.radius).vertices
    if isinstance(shape, coal.Cylinder):
        return trimesh.creation.cylinder(shape.radius, 2 * shape.halfLength, sections=50).vertices
    return np.asarray(shape.vertices())
