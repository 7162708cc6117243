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
from ee_control.control.settings import read_term
from ee_control.control.terms.base import Arm
from ee_control.control.torque.dynamics_programs import InverseDynamicsProgram, MassMatrixProgram
from ee_control.control.torque.robot import FittedTerms
from ee_control.control.torque.terms import BodyInertias, Gravity, Payload
from ee_control.errors import InputError, RobotError, unknown_choice
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain
from ee_control.robot.inertia import multibody
from ee_control.robot.inertia.readers import read_masses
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

    def no_inertia(self) -> RobotError:
        source = self.chain._file.absolute_path if self.chain._file else "The robot"
        return RobotError(
            f"{source}: No link that {' or '.join(map(repr, self.massless_joints))} moves has a "
            "mass or an inertia. Dynamics needs an <inertial> in those links."
        )

    @property
    def arm(self) -> Arm:
        return Arm(self.chain, len(self.chain.joint_names))

    def terms(self, gravity: Any) -> FittedTerms:
        weight = Gravity.fitted(self.arm, read_term(Gravity, gravity))
        return [(BodyInertias(self.arm, None, self.skeleton), self.inertias), weight]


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

    Args:
        chain: From ``Chain.from_urdf`` or ``Chain.from_mjcf``.
        backend: ``"auto"``, or a name from docs/backends.md.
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
        load = None if payload is None else read_term(Payload, payload)
        self.__setstate__((robot, backend, device, dtype, read_term(Gravity, gravity), load))

    def __getstate__(self) -> tuple[Any, ...]:
        # A loaded kernel cannot be pickled, and the other side may have another processor.
        return self._state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        robot, backend, device, dtype, gravity, payload = self._state = state
        arm, placement, terms = robot.arm, Placement(device, dtype), robot.terms(gravity)
        terms += [] if payload is None else [Payload.fitted(arm, payload)]
        common = arm, robot.skeleton, tuple(term for term, _ in terms)
        programs = (
            MassMatrixProgram(*common),
            InverseDynamicsProgram(*common),
            InverseDynamicsProgram(*common, at_rest=True),
        )
        self.backend, compiled = choose(backend, programs, placement.device, dtype)
        q, values = joints_argument(arm.chain), {term.name: value for term, value in terms}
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
