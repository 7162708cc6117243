"""One step of torque control as a program: positions, velocities and a goal pose to torques.

    torque = Jᵀ wrench + Nᵀ M (posture's acceleration) + Coriolis + gravity + the joints' stops

N projects onto the dynamically consistent null space, so the posture does not move the tip.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ee_control.control.command import PoseTarget
from ee_control.control.step import CONTROL_PERIOD
from ee_control.control.terms.rest_posture import RestPosture
from ee_control.control.torque import task_space, terms
from ee_control.control.torque.joint_stops import stopping_torques
from ee_control.control.torque.laws import LAWS, Gains
from ee_control.control.torque.robot import Posed, Robot, RobotProgram
from ee_control.mechanics import rotations
from ee_control.mechanics.forward_kinematics import Pose, move_between
from ee_control.mechanics.inverses import invert
from ee_control.mechanics.model import Model
from ee_control.program.arrays import Array, Arrays, is_not_finite
from ee_control.program.fields import Field, Numbers, RowFunction, Values

# In rad/s. The posture's is robosuite's.
_POSTURE_RATE, _STOPPING_RATE = math.sqrt(10.0), 40.0
_MOST_RATE_DT = 0.4  # Half of what is stable.
_LARGEST_INPUT = 1e9  # Anything larger is a fault, and its square would be near overflow.
_MOST_BIAS, _BIAS_SMOOTHING = 2.0, 0.15  # In rad/s, and the share of each new sample.
_LEAST_BIAS = 2e-4  # In rad/s. Free motion stays under it.
FLAGS = ("saturated", "gain_limited", "at_limit", "invalid")


@dataclass(frozen=True)
class TorqueProgram(RobotProgram):
    law: str = "impedance"
    diagnose: bool = False
    """Whether the outputs have all of a ``TorqueSolution``."""
    in_simulator: bool = False
    """Whether positions and velocities are one input, and each row brings its own posture. It also
    brings the action's ``zero_axes``, the last substep's ``velocity_bias``, and as ``q_before`` its
    ``q_measured`` or NaN."""

    @property
    def arguments(self) -> tuple[Field, ...]:
        count, goal = len(self.arm.chain.joint_names), Field("pose", (7,), kind="pose")
        if self.in_simulator:
            state = Field("q_and_qd", (2 * count,), "joints")
            own = (Field(x, (self.arm.joints,)) for x in ("posture", "velocity_bias", "q_before"))
            return state, goal, Field("zero_axes", (4,)), *own, CONTROL_PERIOD
        return Field("q", (count,), "joints"), Field("qd", (count,)), goal, CONTROL_PERIOD

    @property
    def outputs(self) -> tuple[Field, ...]:
        fields = [Field("torque", (self.arm.joints,))]
        if self.diagnose:
            fields += [Field("wrench", (6,)), Field("position_error"), Field("rotation_error")]
            fields += [Field(name, kind="flag") for name in FLAGS]
        if self.in_simulator:
            fields += [Field(name, (self.arm.joints,)) for name in ("velocity_bias", "q_measured")]
        return tuple(fields)

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        return _Step(xp, self)

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        values = dict(super().probe_values(rng, rows))
        q, qd = values["q"], rng.uniform(-0.2, 0.2, values["q"].shape)
        # Some rows are on a stop, and the period is long enough for some to have limited gains.
        q[:3, 0] = np.clip(self.arm.chain.upper[0], -3.0, 3.0)
        values.update(qd=qd, q_and_qd=np.hstack([q, qd]))
        values["q_before"] = (q - 0.2 * qd)[:, : self.arm.joints]
        return {**values, CONTROL_PERIOD.name: 0.1}


def _smoothed(xp: Arrays, bias: Array, excess: Array) -> Array:
    """How much the reported velocities exceed those that the positions show.

    PhysX reports a velocity for an arm that presses on something and stands still, and a damper on
    that would add a tenth to the force. The positions alone are too noisy in contact.
    """
    is_unknown = xp.any(~xp.less(xp.abs(excess), _MOST_BIAS))  # Or someone has moved the joints.
    return xp.where(is_unknown, bias, bias + _BIAS_SMOOTHING * (excess - bias))


def _where_it_creeps(xp: Arrays, bias: Array, zero_axes: Array) -> Array:
    """The bias, or zeros, so that ``osc`` otherwise gives robosuite's torques for the same state.

    Under a zero translation only the damper keeps the hand still. It brings the reported velocity
    to zero, and so the real one to minus the bias, which a grip makes millimetres a second.
    """
    has_no_spring = xp.any(xp.not_equal(zero_axes[:3], 0.0))
    return xp.where(
        has_no_spring & xp.any(xp.less(xp.constant(_LEAST_BIAS), xp.abs(bias))), bias, 0.0
    )


def _unless_faulty(xp: Arrays, x: Array, stand_in: Array) -> tuple[Array, Array]:
    """A vector, or the stand-in if it has NaN or a huge number; and whether it is that."""
    is_faulty = xp.any(~xp.less(xp.abs(x), _LARGEST_INPUT))
    return xp.where(is_faulty, stand_in, x), is_faulty


class _Step:
    def __init__(self, xp: Arrays, program: TorqueProgram) -> None:
        self._xp, self._program, self._robot = xp, program, Robot(xp, program)
        chain, joints = program.arm.chain, program.arm.joints
        self._zeros = xp.constant((0.0,) * len(chain.joint_names))
        turning = {body.driver for body in program.skeleton.bodies if not body.prismatic}
        self._is_endless = [
            joint in turning and chain.upper[joint] - chain.lower[joint] == math.inf
            for joint in range(joints)
        ]

    def __call__(self, values: Values) -> Values:
        xp, program, bodies = self._xp, self._program, self._robot.bodies
        if program.in_simulator:
            q, qd = xp.reshape(values["q_and_qd"], (2, len(self._zeros)))
        else:
            q, qd = values["q"], values["qd"]
        q, is_lost = _unless_faulty(xp, q, self._zeros)
        qd, has_bad_velocity = _unless_faulty(xp, qd, self._zeros)
        posed, dt = self._robot.posed(q, values), values[CONTROL_PERIOD.name]
        error, has_bad_goal = self._error(posed, values["pose"])
        invalid = is_lost | has_bad_velocity | has_bad_goal | posed.is_bad

        inertias, placed = self._robot.inertias(posed), posed.placed
        bias = bodies.torques(placed, inertias, posed.value_of(terms.Gravity), qd, self._zeros)
        mass, jacobian_t = bodies.mass_matrix(placed, inertias), bodies.jacobian_t(placed)
        q, qd = q[: program.arm.joints], qd[: program.arm.joints]
        remembered = {}
        if program.in_simulator:
            excess = qd - (q - values["q_before"]) / dt
            velocity_bias = _smoothed(xp, values["velocity_bias"], excess)
            remembered = {"velocity_bias": velocity_bias, "q_measured": q}
            if program.law == "osc":
                velocity_bias = _where_it_creeps(xp, velocity_bias, values["zero_axes"])
            qd = qd - velocity_bias
        inverse_mass = invert(xp, mass, task_space.pivot_floor(xp, mass))
        mobility = inverse_mass.between(xp, jacobian_t)
        total_kg = xp.sum(inertias.masses[:, 0])
        damped = task_space.damped(xp, mobility, total_kg, program.skeleton.length_m)
        task = task_space.TaskSpace(error, xp.dot(jacobian_t, qd[:, None]), mobility, *damped)

        gains = Gains(posed.value_of(terms.Stiffness), posed.value_of(terms.DampingRatio), dt)
        wrench, gain_limited = LAWS[program.law].wrench(xp, task, gains)
        if (feedforward := posed.value_of(terms.FeedforwardWrench)) is not None:
            wrench = wrench + feedforward
        to_posture = self._posture_acceleration(posed, values, q, qd)
        at_tip = wrench - task.inertia.times(xp, xp.dot(jacobian_t, to_posture[:, None]))

        # An invalid row brakes every joint, and asks nothing of the tip.
        rate = xp.minimum(_MOST_RATE_DT / dt, _STOPPING_RATE)
        torque = bias + xp.dot(mass, xp.where(invalid, -rate * qd, to_posture), axis=1)
        torque = torque + xp.dot(jacobian_t, xp.where(invalid, 0.0, at_tip), axis=1)

        most = self._max_torque(posed)
        within, limits = xp.clamp(torque, -most, most), posed.problem.inner_limits
        stops, at_limit = stopping_torques(xp, limits, q, qd, within - bias, inverse_mass, rate)
        is_beyond = xp.less(most, xp.abs(torque)) | xp.less(most, xp.abs(within + stops))
        torque = xp.clamp(within + stops, -most, most)
        is_lost = is_lost | xp.any(is_not_finite(xp, torque))
        invalid = invalid | is_lost
        half_angle = rotations.to_vector_and_half_angle(xp, error.quaternion)[1]
        return {
            "torque": xp.where(is_lost, 0.0, torque),
            "wrench": xp.where(invalid, 0.0, wrench),
            "position_error": xp.where(invalid, math.nan, xp.soft_norm(error.position)),
            "rotation_error": xp.where(invalid, math.nan, 2.0 * half_angle),
            "saturated": xp.unless(xp.any(is_beyond), is_lost),
            "gain_limited": xp.unless(gain_limited, invalid),
            "at_limit": xp.unless(at_limit, is_lost),
            "invalid": invalid,
            **remembered,
        }

    def _error(self, posed: Posed, pose: Array) -> tuple[Pose, Array]:
        """The move from the tip to the goal, and whether the goal is no pose."""
        xp, tip = self._xp, posed.placed.tip
        pose, is_faulty = _unless_faulty(xp, pose, xp.constant((0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)))
        goal = Pose(pose[:3], pose[3:])
        target = posed.shaped(PoseTarget(goal, *move_between(xp, tip, goal)))
        is_zero = xp.less(xp.soft_norm(goal.quaternion), rotations.SHORTEST)
        return Pose(target.translation, rotations.normalize(xp, target.turn)), is_faulty | is_zero

    def _posture_acceleration(self, posed: Posed, values: Values, q: Array, qd: Array) -> Array:
        """``(N,)``, of a critically damped spring on each joint that has a rest position."""
        xp = self._xp
        rate = xp.minimum(_MOST_RATE_DT / values[CONTROL_PERIOD.name], _POSTURE_RATE)
        rest, chosen = values.get("posture"), posed.value_of(RestPosture)
        if self._program.arm.has_few_joints:
            rest = None  # It has no joint to spare, so a spring could only pull the tip away.
        if chosen is not None:
            rest = xp.where(is_not_finite(xp, chosen), q if rest is None else rest, chosen)
        if rest is None:
            return (-2.0 * rate) * qd
        away = rest - q
        if any(self._is_endless):  # The short way round. A simulator may wrap such a joint.
            pairs = zip(away, self._is_endless)
            away = xp.stack([xp.atan2(xp.sin(x), xp.cos(x)) if wraps else x for x, wraps in pairs])
        return rate * (rate * away - 2.0 * qd)

    def _max_torque(self, posed: Posed) -> Array:
        own, chosen = posed.value_of(terms.MaxEffort), posed.value_of(terms.MaxTorque)
        if chosen is None:
            return own
        return self._xp.where(self._xp.not_equal(chosen, chosen), own, chosen)
