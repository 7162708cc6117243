"""The public ``Dynamics``."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ee_control.backends.chooser import choose
from ee_control.control.parameters import Use
from ee_control.control.problem import Arm
from ee_control.control.settings import parse_settings
from ee_control.control.term import Preset, Spec
from ee_control.control.torque.parameters import BODY_INERTIAS, GRAVITY, MAX_EFFORT, PAYLOAD
from ee_control.control.torque.programs import (
    InverseDynamicsProgram,
    MassMatrixProgram,
    of_dynamics,
    robot_of,
)
from ee_control.errors import InputError, RobotError, unknown_choice
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.robot.inertia import multibody
from ee_control.robot.inertia.multibody import read_masses
from ee_control.robot.tree import Floats
from ee_control.tensors import Argument, Call, Placement, joints_argument

EARTH_GRAVITY = (0.0, 0.0, -9.81)


class LoadedRobot(NamedTuple):
    """All that dynamics needs of a robot's file, so that a pickle can do without the file."""

    chain: Chain
    skeleton: multibody.Skeleton
    inertias: Floats
    max_efforts: tuple[float, ...]
    massless_joints: tuple[str, ...]

    @classmethod
    def of(cls, chain: Chain, locked_joints: Mapping[str, float] | None) -> LoadedRobot:
        joints_argument(chain)
        masses, locked_at = read_masses(chain), _read_positions(locked_joints)
        found = multibody.assemble(masses.tree, chain, locked_at)
        for name in locked_at.keys() - found.locked:
            choice = unknown_choice("joint off the chain", name, found.locked)
            raise InputError(f"locked_joints: {choice}")
        table = multibody.inertia_table(found, masses.inertial_of, masses.armature_of)
        massless = multibody.joints_without_inertia(found, table)
        robot = cls(
            chain,
            found.skeleton,
            table,
            tuple(map(masses.max_effort_of, chain.joint_names)),
            tuple(name for name in chain.joint_names if name in massless),
        )
        if len(massless) == len(found.joint_names):
            raise robot.no_inertia()
        if bare := [link for link in found.links if link in masses.without_inertial]:
            warnings.warn(
                f"{masses.tree.source}: These moving links have geometry but no <inertial>, so "
                "they count as massless, though a simulator may give them a density: "
                f"{', '.join(map(repr, bare))}.",
                stacklevel=1,
            )
        return robot

    @classmethod
    def to_drive(cls, chain: Chain, locked_joints: Mapping[str, float] | None) -> LoadedRobot:
        """For torque control, which needs one tip, and an inertia for every joint."""
        robot = cls.of(chain, locked_joints)
        if robot.massless_joints:
            raise robot.no_inertia()
        if len(chain.tips) > 1:
            raise InputError(f"Torque control takes one tip, not {', '.join(chain.tips)}.")
        return robot

    def no_inertia(self) -> RobotError:
        source = self.chain._file.absolute_path if self.chain._file else "The robot"
        return RobotError(
            f"{source}: No link that {' or '.join(map(repr, self.massless_joints))} moves has a "
            "mass or an inertia. Dynamics needs an <inertial> in those links."
        )

    def spec(self, gravity: Any, settings: Mapping[str, Any], preset: Preset, use: Use) -> Spec:
        arm = Arm(self.chain, len(self.chain.joint_names))
        given = {BODY_INERTIAS: self.inertias, MAX_EFFORT.name: self.max_efforts}
        given[GRAVITY.name] = gravity
        return Spec(arm, parse_settings(settings), preset, use, given=given, skeleton=self.skeleton)


def _read_positions(given: Any) -> dict[str, float]:
    if given is None:
        return {}
    if isinstance(given, Mapping) and all(
        isinstance(x, numbers.Real) and math.isfinite(x) for x in given.values()
    ):
        return {name: float(x) for name, x in given.items()}
    raise InputError(
        f"locked_joints must be a dict of finite numbers by joint name, not {given!r}."
    )


def velocities_argument(q: Argument) -> Argument:
    return Argument("qd", q.shape, q.meaning.replace("position", "velocity", 1))


class Dynamics:
    """Batched, differentiable rigid-body dynamics of a chain whose base is fixed.

    Joint values are ``(..., N)``, in the order of ``chain.joint_names``. A sliding joint has
    m, N and kg where a turning one has rad, N·m and kg·m². Inertias are read from the
    chain's file, and every link that a joint moves counts. There is no friction.

    MJCF's ``armature`` counts. A chain that moves no mass is refused.

    Args:
        chain: From ``Chain.from_urdf`` or ``Chain.from_mjcf``.
        backend: ``"auto"``, or a name from docs/compatibility.md.
        device, dtype: Those of every tensor given and returned.
        gravity: m/s² in base axes.
        payload: A load on the (first) tip link: kg, then optionally its centre's x, y, z in that
            link, then optionally its inertia about that centre as xx, yy, zz, xy, xz, yz.
        locked_joints: Positions by name for joints off the chain, such as fingers. Default 0.

    Attributes:
        backend: The name of the backend that was chosen.
    """

    def __init__(
        self,
        chain: Chain,
        backend: str = "auto",
        device: str | int | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        *,
        gravity: Sequence[float] | Tensor | PerEnv = EARTH_GRAVITY,
        payload: float | Sequence[float] | Tensor | PerEnv | None = None,
        locked_joints: Mapping[str, float] | None = None,
    ) -> None:
        robot = LoadedRobot.of(chain, locked_joints)
        load = None if payload is None else PAYLOAD.checked(payload)
        self.__setstate__((robot, backend, device, dtype, GRAVITY.checked(gravity), load))

    def __getstate__(self) -> tuple[Any, ...]:
        # A loaded kernel cannot be pickled, and the other side may have another processor.
        return self._state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        robot, backend, device, dtype, gravity, payload = self._state = state
        spec = robot.spec(gravity, {PAYLOAD.name: payload}, Preset("dynamics"), Use.TORQUES)
        placement, (common, values) = Placement(device, dtype), robot_of(spec, of_dynamics(spec))
        programs = (
            MassMatrixProgram(*common),
            InverseDynamicsProgram(*common),
            InverseDynamicsProgram(*common, at_rest=True),
        )
        self.backend, compiled = choose(backend, programs, placement.device, dtype)
        q = joints_argument(robot.chain)
        qdd = Argument("qdd", q.shape, q.meaning.replace("position", "acceleration", 1))
        arguments = ([q], [q, velocities_argument(q), qdd], [q])
        self._mass_matrix, self._inverse_dynamics, self._gravity_torques = (
            Call(bind, program, values, placement, *own)
            for bind, program, own in zip(compiled, programs, arguments)
        )

    def mass_matrix(self, q: Tensor) -> Tensor:
        """``(..., N, N)``: the joint-space inertia ``M(q)``."""
        return self._mass_matrix.run(q)["mass_matrix"]

    def inverse_dynamics(self, q: Tensor, qd: Tensor, qdd: Tensor) -> Tensor:
        """``(..., N)``: the torques ``M(q) q̈ + C(q, q̇) q̇ + g(q)`` that give this motion."""
        return self._inverse_dynamics.run(q, qd, qdd)["torque"]

    def gravity_torques(self, q: Tensor) -> Tensor:
        """``(..., N)``: the torques ``g(q)`` that hold the robot still."""
        return self._gravity_torques.run(q)["torque"]
