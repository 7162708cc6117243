"""The contract between the step and its features. CONTRIBUTING.md shows how to add one.

A ``Spec`` says what a controller is. ``build`` finds the terms that it turns on and orders them by
stage. Each ``Term`` declares its parameter and its ``State``, and has the mathematics of one row.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any, Callable, ClassVar, Literal, NamedTuple

from ee_control.control.actions import TO_POSE, Command, PoseTarget
from ee_control.control.parameters import SETTINGS, Input, Numeric, Use
from ee_control.control.problem import Arm, JointMove, Problem, Solved
from ee_control.mechanics.kinematics import Model, Pose
from ee_control.program.arrays import Array, Arrays
from ee_control.program.fields import Field, Values
from ee_control.robot.collision.model import CollisionModel
from ee_control.robot.inertia.multibody import Skeleton

if TYPE_CHECKING:
    import numpy as np

    from ee_control.control.settings import Settings


class Stage(enum.IntEnum):
    """What a term changes. Terms apply in this order, and within a stage by their ``rank``."""

    ROBOT = enum.auto()
    """The geometry and the position limits."""
    DECODE = enum.auto()
    GOAL = enum.auto()
    BOUNDS = enum.auto()
    SOLVE = enum.auto()
    """The weights, and the choice among equal answers."""
    FILTER = enum.auto()
    """The joint targets, after the search."""
    SUBSTEP = enum.auto()
    """The set-points between two steps, at the rate of the physics or the robot."""


class State(NamedTuple):
    """``(width,)`` numbers that a step hands to the next, as an output and then an input.

    Reset, partial reset, saving, restoring, CUDA graphs and ``ActionController`` follow from this.
    """

    name: str
    width: int
    initial: float | Literal["joints", "tool_pose"] = 0.0
    saved_as: str | None = None
    """Its key in ManiSkill's state dicts. With None, restoring a state resets it."""
    is_observed: bool = False
    """Whether it is in ManiSkill's observations, and so lasts through a change of mode."""
    is_recorded: bool = True
    """Whether what is saved is also in flat states and recordings, whose layout programs know."""
    resets_when_placed: bool = False
    """Whether ``set_qpos`` resets it."""

    @property
    def output(self) -> Field:
        return Field(self.name, (self.width,), kind="pose" if self.is_pose else "real")

    @property
    def input(self) -> Field:
        return self.output._replace(name=f"last_{self.name}")

    @property
    def is_pose(self) -> bool:
        return self.initial == "tool_pose"


GOAL = "goal"
"""The name of the state that has each tip's ``(7,)`` goal in the base frame."""


@dataclass(frozen=True, eq=False)
class Preset:
    """A way to go from a goal to an output, with the terms and values that it has by default."""

    name: str
    terms: frozenset[type[Term]] = frozenset()
    values: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Spec:
    """All that defines a controller, whatever its backend."""

    arm: Arm
    settings: Settings
    preset: Preset
    use: Use
    command: Command = TO_POSE
    given: Mapping[str, Any] = field(default_factory=dict)
    """What the robot and the mode supply, by name."""
    collision_model: CollisionModel | None = None
    skeleton: Skeleton | None = None
    live: Mapping[str, Term | None] = field(default_factory=dict)
    """For each setting that has been changed while running: its term so far."""

    def __getitem__(self, name: str) -> Any:
        """A parameter's value, or None."""
        if name in self.given:
            return self.given[name]
        if self.is_set(name):
            return self.settings[name]
        return self.preset.values.get(name, SETTINGS[name].default if name in SETTINGS else None)

    def is_set(self, name: str) -> bool:
        applies = name in self.settings.changed and bool(SETTINGS[name].uses & self.use)
        return applies or name in self.given

    @property
    def keeps_state(self) -> bool:
        return bool(self.use & Use.MODES)


class Tip(NamedTuple):
    """One of the T tips, at the measured joints."""

    number: int
    pose: Pose
    last_goal: Pose
    """With a unit quaternion. It is the tip's pose if the controller keeps no goal."""
    jacobian_t: Array | None = None
    """``(N, 6)``"""


class Row:
    """What a term's mathematics is given.

    Attributes:
        models: Each tip's.
        values: The program's inputs by name. A bad ``PerEnv`` value has a harmless stand-in.
        is_bad: For each ``PerEnv``, whether its value was bad.
        for_update: What a term's earlier methods want to tell its ``update``.
    """

    def __init__(self, xp: Arrays, models: Sequence[Model], values: Values) -> None:
        self.xp, self.models, self.values = xp, models, dict(values)
        self.is_bad: list[Array] = []
        self.for_update: dict[type[Term], list[Array]] = {}

    def __getitem__(self, param: Numeric) -> Array:
        return self.values[param.name]

    def last(self, state: State) -> Array:
        return self.values[state.input.name]

    @property
    def period_s(self) -> Array:
        return self.values["control_period"]

    def is_invalid(self, for_other_reasons: Array) -> Array:
        return reduce(operator.or_, self.is_bad, for_other_reasons)


class Result(NamedTuple):
    """A step whose joint targets are final."""

    problem: Problem
    tips: Sequence[Tip]
    goals: Sequence[Pose]
    solved: Solved
    move: JointMove
    error_at: Callable[[Array], Array]
    """From ``(N,)`` joints to the task's ``(6 T,)`` error."""
    bounded: Callable[[Pose, Pose], Pose]
    """From a goal and its tip's pose to the goal that every ``bound_goal`` allows."""


TERMS: list[type[Term]] = []
"""Each class that declares a ``stage``."""


@dataclass(frozen=True)
class Term:
    """One optional behaviour of the step. An instance holds only what is compiled."""

    arm: Arm

    stage: ClassVar[Stage]
    rank: ClassVar[int] = 0
    param: ClassVar[Numeric]
    outputs: ClassVar[tuple[Field, ...]] = ()
    """What it adds to a step's diagnostics."""
    replaces: ClassVar[tuple[type[Term], ...]] = ()
    """The terms whose work it takes over."""

    def __init_subclass__(cls) -> None:
        if "stage" in vars(cls):
            TERMS.append(cls)

    @classmethod
    def of(cls, spec: Spec) -> Term | None:
        """None leaves it out of the kernel."""
        return cls(spec.arm) if cls in spec.preset.terms or spec.is_set(cls.param.name) else None

    def values(self, spec: Spec) -> Mapping[Numeric, Any]:
        return {self.param: spec[self.param.name]}

    @property
    def states(self) -> tuple[State, ...]:
        return ()

    def probe_state(self, values: dict[str, Any]) -> None:
        """Edit the probe's random state, if the mathematics would pass over that."""

    # The mathematics, in the order in which a step uses it. Override what the term needs.

    def set_up(self, row: Row, problem: Problem) -> Problem:
        """Change the geometry, the bounds or the weights."""
        return problem

    def goal(self, row: Row, target: PoseTarget, tip: Tip) -> PoseTarget:
        """Change one tip's goal, by what the state remembers."""
        return target

    def bound_goal(self, row: Row, target: PoseTarget, tip: Pose) -> PoseTarget:
        """Keep one tip's goal in a set. It also applies to a goal that is remembered."""
        return target

    def null_space(
        self, row: Row, problem: Problem, q: Array, project: Callable[[Array], Array]
    ) -> Array | None:
        """An ``(N,)`` change to make before the search. ``project`` takes from a change what would
        move a tip. The search drops the change if it costs a tip any ground."""
        return None

    def filter(self, row: Row, problem: Problem, move: JointMove) -> JointMove:
        """Change the joint targets."""
        return move

    def remembered_goals(self, row: Row, result: Result) -> Sequence[Pose]:
        """The goals that the next step is to start from."""
        return result.goals

    def update(self, row: Row, outputs: Values) -> Values:
        """Its next ``states`` by name, but for the goal. An invalid row keeps the last ones."""
        return {x.name: row.last(x) for x in self.states if self.stage is Stage.SUBSTEP}

    def diagnostics(self, row: Row, move: JointMove) -> Values:
        """The values of ``outputs``."""
        return {}

    def substep(self, row: Row, target: Array) -> tuple[Array, Values]:
        """The ``(N,)`` set-point one substep further toward ``target``, and its next ``states``.
        A target that is not finite asks it to stop."""
        return target, {}


class Terms(NamedTuple):
    """A program's terms in their order, and all parameters that it takes."""

    each: tuple[Term, ...]
    params: tuple[Input, ...]

    @property
    def fields(self) -> tuple[Field, ...]:
        return tuple(x.field for x in self.params)

    @property
    def states(self) -> tuple[State, ...]:
        return tuple(state for term in self.each for state in term.states)

    def overriding(self, method: str) -> list[Term]:
        return [x for x in self.each if getattr(type(x), method) is not getattr(Term, method)]

    def probe_values(self, rng: np.random.Generator, rows: int) -> dict[str, Any]:
        return {x.param.name: x.probe_value(rng, rows) for x in self.params}

    def set_up(
        self, xp: Arrays, problem: Problem, models: Sequence[Model], values: Values
    ) -> tuple[Row, Problem]:
        row = Row(xp, models, values)
        for each in self.params:
            row.values[each.param.name], is_bad = each.checked(xp, row.values)
            row.is_bad += [] if is_bad is None else [is_bad]
        for term in self.each:
            problem = term.set_up(row, problem)
        return row, problem

    def goal(self, row: Row, target: PoseTarget, tip: Tip) -> PoseTarget:
        for term in self.each:
            target = term.goal(row, target, tip)
        return self.bound_goal(row, target, tip.pose)

    def bound_goal(self, row: Row, target: PoseTarget, tip: Pose) -> PoseTarget:
        for term in self.each:
            target = term.bound_goal(row, target, tip)
        return target


def build(
    spec: Spec, params: Iterable[Numeric] = (), stages: Iterable[Stage] = Stage
) -> tuple[Terms, dict[str, Any]]:
    """The terms of these stages that ``spec`` turns on, and the values of all fields.

    ``params`` are the program's own. Those that have no value are left out.
    """
    kinds = sorted((x for x in TERMS if x.stage in stages), key=_place)
    terms = tuple(term for term in (kind.of(spec) for kind in kinds) if term is not None)
    terms = tuple(x for x in terms if not any(type(x) in other.replaces for other in terms))
    given = {param: spec[param.name] for param in params if spec[param.name] is not None}
    for term in terms:
        given.update(term.values(spec))
    if missing := [param.name for param, value in given.items() if value is None]:
        raise LookupError(f"No value is given for {', '.join(missing)}")
    fitted = [param.fitted(spec.arm, value) for param, value in given.items()]
    values = {each.param.name: value for each, value in fitted}
    return Terms(terms, tuple(each for each, _ in fitted)), values


def _place(kind: type[Term]) -> tuple[int, int, str]:
    return kind.stage, kind.rank, kind.__name__
