"""Torque control as two programs: from an action to a goal pose, and from that to joint torques.

    torque = Jᵀ wrench + Nᵀ M (posture's acceleration) + Coriolis + gravity + the joints' stops

N projects onto the dynamically consistent null space, so the posture does not move the tip.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ee_control.control.actions import Command, PoseTarget, is_unusable
from ee_control.control.parameters import Numeric
from ee_control.control.presets import TorquePreset
from ee_control.control.step import CONTROL_PERIOD
from ee_control.control.term import GOAL, Row, Spec, Stage, State, Tip
from ee_control.control.terms.action_range import CHUNK_START, decoded, scaled_action
from ee_control.control.terms.hold import HELD_AXES
from ee_control.control.terms.rest_posture import RestPosture
from ee_control.control.torque import laws, parameters, pressing, variable_impedance
from ee_control.control.torque.axes import ComplianceAxes
from ee_control.control.torque.joint_stops import stopping_torques
from ee_control.control.torque.programs import Posed, Robot, RobotProgram, of_dynamics, robot_of
from ee_control.errors import InputError
from ee_control.mechanics import rotations
from ee_control.mechanics.dynamics import invert
from ee_control.mechanics.kinematics import Model, Pose, joints_field, move_between, pose_vector
from ee_control.program.arrays import Array, Arrays, is_not_finite
from ee_control.program.fields import Field, Numbers, RowFunction, Values

# In rad/s. The posture's is robosuite's.
_POSTURE_RATE, _STOPPING_RATE = math.sqrt(10.0), 40.0
_MOST_RATE_DT = 0.4  # Half of what is stable.
_LARGEST_INPUT = 1e9  # Anything larger is a fault, and its square would be near overflow.
_MOST_BIAS, _BIAS_SMOOTHING = 2.0, 0.15  # In rad/s, and the share of each new sample.
_LEAST_BIAS = 2e-4  # In rad/s. Free motion stays under it.
FLAGS = ("saturated", "gain_limited", "at_limit", "invalid")


_BAD_ACTION = State("bad_action", 1)
"""1 while the arm brakes, as its last action was not finite."""
Q_BEFORE = "q_before"
"""The state with the last substep's joints."""
NOWHERE = 1e4
"""In their place after an action: so far away that the joints count as moved by someone."""


def _own_states(joints: int) -> tuple[State, ...]:
    return (
        _BAD_ACTION,
        State("posture", joints, "joints", saved_as="posture"),
        # What is taken off the reported joint velocities.
        State("velocity_bias", joints, saved_as="velocity_bias"),
        State(Q_BEFORE, joints, NOWHERE),
    )


@dataclass(frozen=True)
class GoalProgram(RobotProgram):
    """Runs once for each action. A row whose action is bad restarts its goal at the tip."""

    command: Command
    beyond_pose: int = 0
    """How many numbers of stiffness and force end the action."""

    @classmethod
    def of(cls, spec: Spec) -> tuple[GoalProgram, dict[str, Any]]:
        robot, values = robot_of(spec, (), (Stage.ROBOT, Stage.DECODE, Stage.GOAL))
        return cls(*robot, spec.command, variable_impedance.action_width(spec.preset)), values

    @property
    def states(self) -> tuple[State, ...]:
        """Those that it reads."""
        return self.terms.states

    @property
    def arguments(self) -> tuple[Field, ...]:
        return (
            joints_field(self.arm.chain),
            Field("action", (self.command.width + self.beyond_pose,)),
            *(x.input for x in self.states),
        )

    @property
    def outputs(self) -> tuple[Field, ...]:
        own = _own_states(self.arm.joints)
        return tuple(state.output for state in (own[-1], own[0], *self.states))

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        robot, joints = Robot(xp, self), self.arm.joints

        def goal(values: Values) -> Values:
            if self.beyond_pose:
                values = {**values, **variable_impedance.split_action(xp, values["action"])}
            posed, last = robot.posed(values["q"], values), values[f"last_{GOAL}"]
            tip, row = Tip(0, posed.placed.tip, Pose(last[:3], last[3:])), posed.row
            start = Pose(tip.pose.position, rotations.normalize(xp, tip.pose.quaternion))
            move = scaled_action(row, self.command, values["action"], 0, 1)
            target = self.terms.goal(row, decoded(row, self.command, move, tip, start), tip)
            pose = pose_vector(xp, target.goal)
            is_bad = is_unusable(xp, self.command, values["action"]) | posed.is_bad
            is_bad = is_bad | xp.any(is_not_finite(xp, pose))
            outputs = {GOAL: xp.where(is_bad, pose_vector(xp, tip.pose), pose)}
            for term in self.terms.each:
                for name, x in term.update(row, outputs).items():
                    outputs[name] = x if name == CHUNK_START else xp.where(is_bad, 0.0, x)
            return {
                **outputs,
                _BAD_ACTION.name: xp.stack([xp.where(is_bad, 1.0, 0.0)]),
                # Between control steps anything may move the joints.
                Q_BEFORE: xp.constant((NOWHERE,) * joints),
            }

        return goal


@dataclass(frozen=True)
class TorqueProgram(RobotProgram):
    """Runs in every substep."""

    preset: TorquePreset
    in_tool_axes: bool = False
    diagnose: bool = False
    """Whether the outputs have all of a ``TorqueSolution``."""
    states: tuple[State, ...] = ()
    """Those that it reads, in a mode. Positions and velocities are then one input."""
    estimates_bias: bool = False

    @classmethod
    def of(
        cls, spec: Spec, goal: GoalProgram | None = None
    ) -> tuple[TorqueProgram, dict[str, Any]]:
        """Without a program for the ``goal``, it takes a pose, and bounds that itself."""
        assert isinstance(spec.preset, TorquePreset)
        own = (parameters.STIFFNESS, parameters.DAMPING_RATIO, *_of_feedforward(spec))
        limits = (parameters.MAX_EFFORT, parameters.MAX_TORQUE)
        stages = (Stage.ROBOT, Stage.BOUNDS, Stage.SOLVE, *[Stage.GOAL] * (goal is None))
        robot, values = robot_of(spec, [*of_dynamics(spec), *own, *limits], stages)
        values[CONTROL_PERIOD.name] = spec[CONTROL_PERIOD.name]
        law = spec.preset, parameters.in_tool_axes(spec)
        if goal is None:
            return cls(*robot, *law), values
        # With an explicit hold, robosuite's law takes the velocities as they are.
        estimates_bias = not spec.preset.is_robosuites or spec["hold"] is None
        states = (*goal.states, *_own_states(spec.arm.joints))
        return cls(*robot, *law, True, states, estimates_bias), values

    @property
    def arguments(self) -> tuple[Field, ...]:
        count = len(self.arm.chain.joint_names)
        if self.states:
            joints = Field("q_and_qd", (2 * count,), "joints")
            return joints, *(state.input for state in self.states), CONTROL_PERIOD
        goal = Field("pose", (7,), kind="pose")
        return Field("q", (count,), "joints"), Field("qd", (count,)), goal, CONTROL_PERIOD

    @property
    def outputs(self) -> tuple[Field, ...]:
        fields = [Field("torque", (self.arm.joints,))]
        if self.diagnose:
            fields += [Field("wrench", (6,)), Field("position_error"), Field("rotation_error")]
            fields += [Field(name, kind="flag") for name in FLAGS]
        return (*fields, *(state.output for state in self.states[-2:]))

    def build(self, xp: Arrays, model_class: type[Model]) -> RowFunction:
        return _Step(xp, self)

    def probe_values(self, rng: np.random.Generator, rows: int) -> Numbers:
        values = dict(super().probe_values(rng, rows))
        q, qd = values["q"], rng.uniform(-0.2, 0.2, values["q"].shape)
        # Some rows are on a stop, and the period is long enough for some to have limited gains.
        q[:3, 0] = np.clip(self.arm.chain.upper[0], -3.0, 3.0)
        values.update(qd=qd, q_and_qd=np.hstack([q, qd]))
        values[f"last_{Q_BEFORE}"] = (q - 0.2 * qd)[:, : self.arm.joints]
        values[_BAD_ACTION.input.name] = np.zeros((rows, 1))  # Or every row would only brake.
        return {**values, CONTROL_PERIOD.name: 0.1}


def _of_feedforward(spec: Spec) -> list[Numeric]:
    """The parameters of a feed-forward force, where there is one."""
    wrench, speed = parameters.FEEDFORWARD_WRENCH, parameters.APPROACH_SPEED
    if speed.name not in spec.preset.values:
        if spec[speed.name] not in (None, math.inf):
            raise InputError(
                f"{spec.preset.name} has robosuite's damper, so it cannot honour {speed.name}. "
                "Leave that out, or use impedance."
            )
        return [wrench]
    if variable_impedance.action_width(spec.preset):
        return [wrench, speed, variable_impedance.VariableImpedance.param]
    return [] if spec[wrench.name] is None else [wrench, speed]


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
        if program.states:
            q, qd = xp.reshape(values["q_and_qd"], (2, len(self._zeros)))
        else:
            q, qd = values["q"], values["qd"]
        q, is_lost = _unless_faulty(xp, q, self._zeros)
        qd, has_bad_velocity = _unless_faulty(xp, qd, self._zeros)
        posed, dt = self._robot.posed(q, values), values[CONTROL_PERIOD.name]
        row = posed.row
        error, has_bad_goal = self._error(posed, values.get("pose", values.get(f"last_{GOAL}")))
        if program.states:
            has_bad_goal = has_bad_goal | xp.not_equal(row.last(_BAD_ACTION)[0], 0.0)
        invalid = is_lost | has_bad_velocity | has_bad_goal | posed.is_bad

        inertias, placed = self._robot.inertias(posed), posed.placed
        bias = bodies.torques(placed, inertias, row[parameters.GRAVITY], qd, self._zeros)
        axes = ComplianceAxes(xp, placed.tip, program.in_tool_axes)
        mass = bodies.mass_matrix(placed, inertias)
        jacobian_t, error = axes.jacobian_t(bodies.jacobian_t(placed)), axes.move(error)
        q, qd = q[: program.arm.joints], qd[: program.arm.joints]
        remembered = {}
        if program.states:
            velocity_bias = values["last_velocity_bias"]
            if program.estimates_bias:
                excess = qd - (q - values[f"last_{Q_BEFORE}"]) / dt
                velocity_bias = _smoothed(xp, velocity_bias, excess)
            remembered = {"velocity_bias": velocity_bias, Q_BEFORE: q}
            if program.preset.is_robosuites:
                velocity_bias = _where_it_creeps(xp, velocity_bias, values[f"last_{HELD_AXES}"])
            qd = qd - velocity_bias
        inverse_mass = invert(xp, mass, laws.pivot_floor(xp, mass))
        mobility = inverse_mass.between(xp, jacobian_t)
        total_kg = xp.sum(inertias.masses[:, 0])
        damped = laws.damped(xp, mobility, total_kg, program.skeleton.length_m)
        task = laws.TaskSpace(error, xp.dot(jacobian_t, qd[:, None]), mobility, *damped)

        wrench, gain_limited = self._wrench(row, task)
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
            "wrench": xp.where(invalid, 0.0, axes.to_base(wrench)),
            "position_error": xp.where(invalid, math.nan, xp.soft_norm(error.position)),
            "rotation_error": xp.where(invalid, math.nan, 2.0 * half_angle),
            "saturated": xp.unless(xp.any(is_beyond), is_lost),
            "gain_limited": xp.unless(gain_limited, invalid),
            "at_limit": xp.unless(at_limit, is_lost),
            "invalid": invalid,
            **remembered,
        }

    def _wrench(self, row: Row, task: laws.TaskSpace) -> tuple[Array, Array]:
        """The law's with the feed-forward one, and whether a gain was limited."""
        stiffness, feedforward = variable_impedance.stiffness_and_wrench(row)
        gains = laws.Gains(stiffness, row[parameters.DAMPING_RATIO], row.period_s)
        speed = row.values.get(parameters.APPROACH_SPEED.name)
        if feedforward is not None and speed is not None:
            damping = pressing.force_damping(self._xp, feedforward[:3], stiffness, speed)
            gains = gains._replace(force_damping=damping)
        wrench, is_limited = self._program.preset.law(self._xp, task, gains)
        return (wrench if feedforward is None else wrench + feedforward), is_limited

    def _error(self, posed: Posed, pose: Array) -> tuple[Pose, Array]:
        """The move from the tip to the goal, and whether the goal is no pose."""
        xp, tip = self._xp, posed.placed.tip
        pose, is_faulty = _unless_faulty(xp, pose, xp.constant((0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)))
        goal = Pose(pose[:3], pose[3:])
        target = PoseTarget(goal, *move_between(xp, tip, goal))
        target = self._program.terms.bound_goal(posed.row, target, tip)
        is_zero = xp.less(xp.soft_norm(goal.quaternion), rotations.SHORTEST)
        return Pose(target.translation, rotations.normalize(xp, target.turn)), is_faulty | is_zero

    def _posture_acceleration(self, posed: Posed, values: Values, q: Array, qd: Array) -> Array:
        """``(N,)``, of a critically damped spring on each joint that has a rest position."""
        xp = self._xp
        rate = xp.minimum(_MOST_RATE_DT / values[CONTROL_PERIOD.name], _POSTURE_RATE)
        rest, chosen = values.get("last_posture"), posed.row.values.get(RestPosture.param.name)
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
        own, chosen = (
            posed.row[parameters.MAX_EFFORT],
            posed.row.values.get(parameters.MAX_TORQUE.name),
        )
        if chosen is None:
            return own
        return self._xp.where(self._xp.not_equal(chosen, chosen), own, chosen)
