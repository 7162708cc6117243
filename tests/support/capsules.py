"""Measure fitted capsules against geometry that Pinocchio and trimesh read and place."""

import numpy as np
import pinocchio as pin
import trimesh
from scipy.spatial import ConvexHull

from benchmarks.meshes import coal
from ee_control.robot.bodies import body_poses


def placed(model, q):
    """``(C, 2, 3)`` ends in the base frame for ``(N,)`` joints, and ``(C,)`` radii."""
    poses = body_poses(model.bodies, np.asarray(q, dtype=float)[None])[:, 0]
    ends = [moved(poses[c.body], [c.start_in_body, c.end_in_body]) for c in model.capsules]
    return np.array(ends), np.array([c.radius_m for c in model.capsules])


def moved(pose, points):
    return trimesh.transform_points(np.asarray(points, dtype=float), pose)


def outside_m(model, q, points_in_base):
    """How far the worst of ``(P, 3)`` points is from the capsules; negative if all are inside."""
    gaps_m = []
    for (start, end), radius_m in zip(*placed(model, q)):
        axis, arm = end - start, points_in_base - start
        along = np.clip(arm @ axis / max(axis @ axis, 1e-30), 0, 1)
        gaps_m.append(np.linalg.norm(arm - along[:, None] * axis, axis=1) - radius_m)
    return np.min(gaps_m, axis=0).max()


def self_clearance_m(model, q):
    """Between the nearest of the model's pairs, by Coal."""
    shapes = []
    for (start, end), radius_m in zip(*placed(model, q)):
        length, z = np.linalg.norm(end - start), np.array([0.0, 0.0, 1.0])
        turn = pin.Quaternion.FromTwoVectors(z, end - start if length else z).matrix()
        shapes.append((coal.Capsule(radius_m, length), pin.SE3(turn, (start + end) / 2)))
    request = coal.DistanceRequest()
    return min(
        coal.distance(*shapes[a], *shapes[b], request, coal.DistanceResult())
        for a, b, _ in model.pairs
    )


def throughout(vertices, count=300):
    """Points of a hull, also on its faces and inside, where two capsules could leave a gap."""
    random, hull = np.random.default_rng(0), ConvexHull(vertices)
    corners = hull.points[hull.vertices]
    faces = hull.points[random.choice(hull.simplices, count)]
    on_faces = np.einsum("pc,pci->pi", random.dirichlet([0.5] * 3, count), faces)
    inside = corners.mean(axis=0) + random.uniform(size=(count, 1)) * (
        on_faces - corners.mean(axis=0)
    )
    return np.vstack([corners[:: 1 + len(corners) // 1000], on_faces, inside])


def random_joints(chain, rows, seed=1):
    lower, upper = np.clip([chain.lower, chain.upper], -np.pi, np.pi)
    return np.random.default_rng(seed).uniform(lower, upper, (rows, len(lower)))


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
