"""What a term is. CONTRIBUTING.md shows how to add one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, ClassVar, NamedTuple, TypeVar

import numpy as np

from ee_control.control.command import PoseTarget
from ee_control.control.problem import JointMove, Problem
from ee_control.errors import InputError
from ee_control.mechanics.forward_kinematics import Pose
from ee_control.mechanics.model import Model
from ee_control.program.arrays import Array, Arrays, as_tuples
from ee_control.program.fields import Field, Values
from ee_control.program.per_env import PerEnv
from ee_control.robot.chain import Chain

_Term = TypeVar("_Term", bound="Term")
Shape = tuple[int, ...]


class Arm(NamedTuple):
    """What the terms are fitted to: a chain, whose first N joints may move."""

    chain: Chain
    joints: int
    """N. The chain's other joints are locked: they are read, and never moved."""

    @property
    def joint_names(self) -> tuple[str, ...]:
        return self.chain.joint_names[: self.joints]

    @property
    def tips(self) -> int:
        return len(self.chain.tips)

    @property
    def is_carried(self) -> bool:
        """Whether a locked joint, such as a torso's, moves a tip too."""
        return max(self.chain._drivers) >= self.joints

    @property
    def has_few_joints(self) -> bool:
        """Whether too few of them move the tips to give each any pose."""
        return len(self.chain._drivers.intersection(range(self.joints))) < 6 * self.tips


class Row(NamedTuple):
    """What a term's mathematics is given."""

    xp: Arrays
    value: Array
    """The term's value in this row, in the shape of ``Term.shape``."""
    models: Sequence[Model]
    """Each tip's."""
    control_period: Array
    """Seconds between two calls."""
    earlier: Values
    """The values of the terms before this one, by name."""


@dataclass(frozen=True)
class Term:
    """One optional feature of the control step: its setting, its field and its mathematics.

    An instance holds what is compiled. The value is passed at run time, as one constant for all
    rows or as a ``PerEnv``, so a new number compiles nothing.
    """

    arm: Arm
    per_env_shape: Shape | None = None
    """One row of the ``PerEnv``; None for a constant."""

    name: ClassVar[str]
    """Of the setting, and of the field."""
    wanted: ClassVar[str]
    """Ends the sentence "The setting must be ..."."""
    default: ClassVar[Any] = None
    in_every_preset: ClassVar[bool] = False
    needs_control_period: ClassVar[bool] = False
    outputs: ClassVar[tuple[Field, ...]] = ()
    """What it adds to a step's diagnostics."""

    # The setting.

    @classmethod
    def read(cls, value: Any) -> Any:
        """A constant in a form that JSON can store. Raises ``ValueError`` if it is not valid."""
        raise NotImplementedError

    @classmethod
    def value_if_unset(cls, arm: Arm, preset: str) -> Any:
        """None leaves the term out of the kernel."""
        return None

    @classmethod
    def fitted(cls: type[_Term], arm: Arm, value: Any) -> tuple[_Term, Any]:
        """The term for a setting's value, and the value of its field."""
        if not isinstance(value, PerEnv):
            return cls(arm), cls(arm).constant(value)
        given, shapes = tuple(value.tensor.shape), dict.fromkeys(cls(arm).per_env_shapes())
        if given[1:] not in shapes:
            choices = (str(("num_envs", *shape)).replace("'", "") for shape in shapes)
            raise InputError(
                f"The setting {cls.name} is a PerEnv of shape {given}, but must have shape "
                f"{' or '.join(choices)}."
            )
        return cls(arm, given[1:]), value

    def constant(self, value: Any) -> Any:
        """What ``read`` gave, as an array of ``shape``. Raises ``InputError`` if it cannot be."""
        return np.broadcast_to(value, self.shape)

    def for_live_changes(self: _Term, compiled: _Term | None) -> _Term:
        """The term to use where the value will change again. ``compiled`` is the one in use."""
        return self

    # The field.

    @property
    def shape(self) -> Shape:
        return ()

    def per_env_shapes(self) -> list[Shape]:
        return [self.shape]

    @property
    def field(self) -> Field:
        if self.per_env_shape is None:
            return Field(self.name, self.shape, "uniform")
        return Field(self.name, self.per_env_shape, "per_env")

    def example(self) -> Any:
        """For the probe: a valid value of ``shape``, which stays valid if it shrinks a tenth."""
        raise NotImplementedError

    def probe_value(self, rng: np.random.Generator, rows: int) -> Any:
        example, shape = np.asarray(self.example(), float), self.per_env_shape
        if shape is None:
            return example
        # As much of the example as the shape holds.
        kept = (1,) * (example.ndim - len(shape)) + shape
        example = example[tuple(map(slice, kept))] if example.ndim else example
        return example.reshape(shape) * rng.uniform(0.9, 1.0, (rows, *(1,) * len(shape)))

    def expanded(self, xp: Arrays, value: Array) -> Array:
        """One row of a ``PerEnv``, in the shape of ``shape``."""
        if self.per_env_shape == self.shape:
            return value
        return value * xp.constant(as_tuples(np.ones(self.shape))) if self.shape else value[0]

    def is_valid(self, xp: Arrays, value: Array, problem: Problem) -> Array:
        """Flags for an expanded ``PerEnv`` value, of any shape. One that is clear makes the row
        invalid. Comparisons with NaN are false."""
        raise NotImplementedError

    def stand_in(self, xp: Arrays) -> Array:
        """What an invalid row computes with instead, so that no NaN reaches a gradient."""
        return xp.constant(as_tuples(self.example()))

    # The mathematics, in the order in which a step uses it. Override what the term needs.

    def set_up(self, row: Row, problem: Problem) -> Problem:
        """Change the geometry, the bounds or the weights."""
        return problem

    def goal(self, row: Row, target: PoseTarget, tip: Pose) -> PoseTarget:
        """Change one tip's goal."""
        return target

    def null_space(
        self, row: Row, problem: Problem, q: Array, project: Callable[[Array], Array]
    ) -> Array | None:
        """An ``(N,)`` change to make before the search. ``project`` takes from a change what would
        move a tip. The search drops the change if it costs a tip any ground."""
        return None

    def finish(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        """Change the joint targets."""
        return move

    def diagnostics(self, row: Row, move: JointMove) -> Values:
        """The values of ``outputs``, for the finished move."""
        return {}
