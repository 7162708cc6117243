"""Poses and Jacobians of a body tree, and the two programs behind ``Kinematics``."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Callable, NamedTuple

import numpy as np

from ee_control.mechanics import jacobian, rotations
from ee_control.program.arrays import Array, Arrays, as_tuples
from ee_control.program.fields import Field, Numbers, RowFunction
from ee_control.robot.bodies import (
    Body,
    JointTerms,
    Segment,
    compose,
    forward_kinematics,
    frozen,
    joint_terms,
    motion_terms,
    serial,
)
from ee_control.robot.chain import Branch, Chain
from ee_control.robot.tree import Floats


class Pose(NamedTuple):
    """A frame in the base link's frame."""

    position: Array
    """``(3,)`` metres."""
    quaternion: Array
    """``(4,)`` wxyz, not necessarily of unit length."""


def as_pose(xp: Arrays, frame: Array) -> Pose:
    """From a ``(3, 4)`` frame."""
    return Pose(frame[:, 3], rotations.from_matrix(xp, frame[:, :3]))


def as_transform(xp: Arrays, pose: Pose) -> Array:
    """``(4, 4)``, from a pose with a unit quaternion."""
    top = xp.concat([rotations.to_matrix(xp, pose.quaternion), pose.position[:, None]], axis=1)
    return xp.concat([top, xp.constant(((0.0, 0.0, 0.0, 1.0),))])


def move_between(xp: Arrays, tip: Pose, goal: Pose) -> tuple[Array, Array]:
    """The ``(3,)`` translation and ``(4,)`` quaternion from tip to goal, in base axes."""
    turn = xp.sum(rotations.turn_to(xp, goal.quaternion) * tip.quaternion, axis=1)
    return goal.position - tip.position, turn


class KinematicTree:
    """The kinematics of B bodies, which a chain, dynamics and collisions all use."""

    def __init__(self, xp: Arrays, bodies: tuple[Body, ...]) -> None:
        self._xp, self._bodies, joints = xp, bodies, [joint for _, joint in bodies]
        self._drivers = tuple(joint.driver for joint in joints)
        self._multipliers = xp.constant(tuple(float(joint.multiplier) for joint in joints))
        self._offsets = xp.constant(tuple(float(joint.offset) for joint in joints))
        slides = tuple((float(joint.prismatic),) for joint in joints)
        self._is_prismatic = xp.constant(slides) if (1.0,) in slides else None
        self._axes_in_joint, self._motions, terms = map(xp.constant, _tables(bodies, xp.eps))
        self.terms = self._as_terms(terms)

    def positions(self, q: Array) -> Array:
        """``(B,)`` those of the bodies' joints, from those of the independent joints."""
        return self._xp.add_product(
            self._offsets, self._multipliers, self._xp.take(q, self._drivers)
        )

    def rates(self, qd: Array) -> Array:
        """The same for velocities or accelerations."""
        return self._multipliers * self._xp.take(qd, self._drivers)

    def coupling(self, joints: int) -> Floats:
        """``(B, joints)``: each body's joint velocity per unit of each independent joint's."""
        coupling = np.zeros((len(self._bodies), joints))
        for row, (_, joint) in zip(coupling, self._bodies):
            row[joint.driver : joint.driver + 1] = joint.multiplier
        return coupling

    def terms_for(self, joints_in_parents: Array) -> JointTerms:
        """For other link dimensions, given as ``(B, 4, 4)``."""
        placements, motions = joints_in_parents[:, :, :, None], self._motions[:, :, None]
        return self._as_terms(self._xp.sum(placements * motions, axis=3))

    def frames(self, positions: Array, terms: JointTerms | None = None) -> list[Array]:
        """Each body's ``(3, 4)`` frame in the base, at ``(B,)`` positions."""
        return forward_kinematics(self._xp, self._bodies, terms or self.terms, positions)

    def sampled_frames(self, positions: Array) -> Array:
        """``(1 + B, K, 3, 4)`` of the base and then each body, at ``(K, B)`` positions."""
        xp, count = self._xp, len(positions)
        frames = forward_kinematics(xp, self._bodies, self.terms, xp.transpose(positions), count)
        return xp.stack([xp.constant((_IDENTITY,) * count), *frames])

    def screws(self, frames: Array, point: Array) -> Array:
        """``(B, 6)``: what each joint adds to its body's velocity at a ``(3,)`` point and to its
        angular velocity, per unit of its own. ``frames`` is ``(B, 3, 4)``."""
        axes, is_prismatic = self._axes_in_joint, self._is_prismatic
        return jacobian.geometric_jacobian_t(self._xp, frames, point, axes, is_prismatic)

    def _as_terms(self, terms: Array) -> JointTerms:
        by_slide = None if self._is_prismatic is None else terms[3]
        return JointTerms(terms[0], terms[1], terms[2], by_slide)


_IDENTITY = as_tuples(np.eye(3, 4))


@lru_cache(maxsize=16)  # The torch backend builds the tree of a collision model in each step.
def _tables(bodies: tuple[Body, ...], eps: float) -> tuple[Any, ...]:
    """The ``(B, 1, 3)`` axes, and the ``(4, B, 4, 4)`` terms without and with the placements."""
    axes = np.array([[joint.axis_in_joint] for _, joint in bodies])
    motions = np.stack([motion_terms(joint) for _, joint in bodies], axis=1)
    return tuple(as_tuples(snapped(x, eps)) for x in (axes, motions, joint_terms(bodies)))


class Links(NamedTuple):
    """The dimensions of a branch."""

    terms: JointTerms
    tip_in_last_joint: Array
    """``(4, 4)``"""


class Variant(NamedTuple):
    """How one row's branch differs from the ``Chain``'s. None means that it does not."""

    links: Links | None = None
    """From ``Model.with_frames``."""
    tool_in_tip: Array | None = None
    """``(4, 4)``. Pose and Jacobian are then the tool's."""


NOMINAL = Variant()


class Model:
    """One branch of a ``Chain``, with S moving joints. N counts the chain's independent ones."""

    def __init__(self, xp: Arrays, branch: Branch, joints: int) -> None:
        self._xp = xp
        segments, tip_in_last_joint = _with_last_joint_beside_tip(branch)
        self._tree = KinematicTree(xp, serial(segments))
        self._links = Links(self._tree.terms, xp.constant(snapped(tip_in_last_joint, xp.eps)))
        self._nominal_tip = xp.constant(snapped(np.array(branch.tip_in_last_joint), xp.eps))
        coupling, has_offsets = self._tree.coupling(joints), any(x.offset for x in segments)
        self._is_coupled = has_offsets or not np.array_equal(coupling, np.eye(len(segments)))
        self._coupling = xp.constant(coupling)

    @classmethod
    def of_each_tip(cls, xp: Arrays, chain: Chain) -> list[Model]:
        """The tracer computes the joints that branches share only once."""
        return [cls(xp, branch, len(chain.joint_names)) for branch in chain._branches]

    def evaluate(self, q: Array, variant: Variant = NOMINAL) -> tuple[Pose, Array]:
        """The tip's pose and its ``(N, 6)`` transposed Jacobian, at ``q`` of shape ``(N,)``."""
        tip, jacobian_t = self._evaluate_segments(self._positions(q), variant)
        if self._is_coupled:
            jacobian_t = jacobian.for_independent_joints(self._xp, jacobian_t, self._coupling)
        return tip, jacobian_t

    def pose(self, q: Array, variant: Variant = NOMINAL) -> Pose:
        return self._frames(self._positions(q), variant)[1]

    def with_frames(self, frames: Array) -> Links:
        """For other link dimensions. ``frames`` is ``(S + 1, 4, 4)``: each joint in the previous
        one, then the tip in the last."""
        return Links(self._tree.terms_for(frames[:-1]), frames[-1])

    def last_joint_in_tip(self, variant: Variant) -> Array:
        """``(3,)`` metres: the last joint's origin, in the frame that ``pose`` gives."""
        tip = self._nominal_tip if variant.links is None else variant.links.tip_in_last_joint
        if variant.tool_in_tip is not None:
            tip = compose(self._xp, tip, variant.tool_in_tip)
        return -self._xp.sum(tip[:3, :3] * tip[:3, 3:])

    def _frames(self, positions: Array, variant: Variant) -> tuple[list[Array], Pose]:
        """Each joint's ``(3, 4)`` frame, and the tip's pose."""
        xp, (terms, tip) = self._xp, variant.links or self._links
        if variant.tool_in_tip is not None:
            tip = compose(xp, tip, variant.tool_in_tip)
        frames = self._tree.frames(positions, terms)
        return frames, as_pose(xp, compose(xp, frames[-1], tip))

    def _positions(self, q: Array) -> Array:
        """``(S,)`` the position of each moving joint."""
        return self._tree.positions(q) if self._is_coupled else q

    def _evaluate_segments(self, positions: Array, variant: Variant) -> tuple[Pose, Array]:
        """``evaluate`` as if all S joints were independent. A peer backend replaces this."""
        frames, tip = self._frames(positions, variant)
        return tip, self._tree.screws(self._xp.stack(frames), tip.position)


def snapped(values: Floats, eps: float) -> Floats:
    """Files write a right angle as 1.57079632679, whose cosine is 5e-12. Dropping what the dtype
    cannot resolve leaves exact zeros and ones, which the tracer folds away."""
    whole = np.round(values)
    return np.where(abs(values - whole) < eps / 4, whole, values)


def _with_last_joint_beside_tip(branch: Branch) -> tuple[list[Segment], Floats]:
    """Sliding a joint's frame along its own axis changes nothing. A tip that lies on that axis
    then has a lever of exactly zero, which the tracer folds away."""
    *segments, last = branch.segments
    tip, slide = np.array(branch.tip_in_last_joint), np.eye(4)
    slide[:3, 3] = np.dot(tip[:3, 3], last.axis_in_joint) * np.array(last.axis_in_joint)
    moved = last._replace(joint_in_previous=frozen(last.joint_in_previous @ slide))
    return [*segments, moved], np.linalg.inv(slide) @ tip


def joints_field(chain: Chain) -> Field:
    return Field("q", (len(chain.joint_names),), "joints")


def sample_joints(chain: Chain, rng: np.random.Generator, rows: int) -> Floats:
    """``(rows, N)`` positions inside the limits, and within 1 of zero where those allow it."""
    nearest_zero = np.clip(0.0, chain.lower, chain.upper)
    low = np.maximum(chain.lower, nearest_zero - 1.0)
    high = np.minimum(chain.upper, nearest_zero + 1.0)
    return rng.uniform(low, high, (rows, len(chain.joint_names)))


def pose_vector(xp: Arrays, pose: Pose) -> Array:
    """``(7,)``: metres, then a unit wxyz quaternion whose w is not negative."""
    quaternion = rotations.with_positive_w(xp, rotations.normalize(xp, pose.quaternion))
    return xp.concat([pose.position, quaternion])


@dataclass(frozen=True)
class _OfJoints:
    chain: Chain

    @property
    def inputs(self) -> tuple[Field, ...]:
        return (joints_field(self.chain),)

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        return {"q": sample_joints(self.chain, rng, rows)}

    def _for_each_tip(
        self, xp: Arrays, model_class: type[Model], name: str, of: Callable[[Model, Array], Array]
    ) -> RowFunction:
        models = model_class.of_each_tip(xp, self.chain)
        if len(models) == 1:
            return lambda values: {name: of(models[0], values["q"])}
        return lambda values: {name: xp.stack([of(model, values["q"]) for model in models])}


class PoseProgram(_OfJoints):
    """Joint positions to each tip's pose."""

    @property
    def outputs(self) -> tuple[Field, ...]:
        return (Field("pose", (*self.chain._tip_axis, 7), kind="pose"),)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        return self._for_each_tip(xp, model_class, "pose", lambda m, q: pose_vector(xp, m.pose(q)))


class JacobianProgram(_OfJoints):
    """Joint positions to each tip's Jacobian."""

    @property
    def outputs(self) -> tuple[Field, ...]:
        return (Field("jacobian", (*self.chain._tip_axis, 6, len(self.chain.joint_names))),)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        def jacobian(model: Model, q: Array) -> Array:
            return xp.transpose(model.evaluate(q)[1])

        return self._for_each_tip(xp, model_class, "jacobian", jacobian)
