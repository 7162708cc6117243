"""Act out a recording's episodes again, in another position mode."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any, Callable, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from mani_skill.agents.controllers import PDJointPosController
from mani_skill.utils import common
from mani_skill.utils.registration import REGISTERED_ENVS
from mani_skill.utils.structs import Pose
from torch import Tensor

from ee_control import action_format
from ee_control.errors import InputError, unknown_choice
from ee_control.maniskill import release
from ee_control.maniskill.arm.adapter import (
    adapter_of,
    arms_in,
    parts_of,
)
from ee_control.maniskill.arm.gripper import action_to_hold
from ee_control.maniskill.arm.position import PositionArm
from ee_control.maniskill.arm.state import without_unrecorded
from ee_control.maniskill.arm.torque_modes import LAW_OF_MODE
from ee_control.maniskill.demos import labels, notes, recorded_settings
from ee_control.maniskill.demos.following import Follower, HandFollower, RecordedStep
from ee_control.maniskill.demos.tracking import steps_of_lead
from ee_control.maniskill.demos.trajectories import Episode, Recording
from ee_control.maniskill.simulator.drives import drive_gains

CLOSE_M = 0.005
"""An episode that strays further is acted out again, more slowly around where it did."""
_MOST_STEPS_PER_STEP, _MOST_ATTEMPTS, _STEPS_TO_BRAKE = 16, 4, 2
_UNRENDERED = ("none", "state", "state_dict")
REPORT = "ee_control_conversion"
"""The key of an episode's largest deviation and its growth."""


class Converted(NamedTuple):
    source: Episode
    entry: dict[str, Any]
    """Its part of the new JSON."""
    arrays: dict[str, Any]
    """Its group in the new HDF5 file."""


class _Path(NamedTuple):
    """A batch as it was recorded. Each tensor is ``(steps or steps + 1, num_envs, ...)``."""

    actions: Tensor
    q: Tensor
    travel: Tensor
    """Velocities times the control period."""
    lead: Tensor
    """From the joints to their drives' targets."""
    hands: Tensor
    """``(..., T, 3)`` positions in the world."""

    def step(self, at: Tensor, rows: Tensor) -> RecordedStep:
        q, travel, lead = (x[at, rows] for x in (self.q, self.travel, self.lead))
        return RecordedStep(q, self.q[at + 1, rows], travel, lead)

    def distance_m(self, hands: Tensor, at: Tensor, ends: Tensor) -> Tensor:
        """``(num_envs,)`` from the path around step ``at``, or from its end once there."""
        near = at + at.new_tensor([[-1], [0], [1], [2]])
        near = torch.where(at < ends, near.clamp(min=0), ends).minimum(ends)
        points = self.hands[near, torch.arange(len(at), device=at.device)]
        lines, offsets = points.diff(dim=0), hands - points[:-1]
        along = (offsets * lines).sum(dim=-1) / lines.square().sum(dim=-1).clamp(min=1e-12)
        away = offsets - along.clamp(0, 1)[..., None] * lines
        distance_m: Tensor = away.norm(dim=-1).amin(dim=0).amax(dim=1)
        return distance_m


class _Attempt(NamedTuple):
    states: Any
    steps: Any
    """Both are nested ``(steps, num_envs, ...)`` arrays."""
    lengths: list[int]
    counts: Tensor
    """``(recorded steps, num_envs)``: how many steps each took."""
    deviations_m: Tensor
    """The same shape: the largest in each."""


def reason_not_to_batch(recording: Recording) -> str | None:
    if release.is_before("3.0.0b20"):
        return "batches need ManiSkill 3.0.0b20"
    if any(episode.first_state is None for episode in recording.episodes):
        return "without recorded states, only one environment starts as the seed says"
    if any(episode.options.keys() - {"reconfigure"} for episode in recording.episodes):
        return "episodes have reset options of their own"
    return None


class Retargeter:
    """Two environments: one in the recorded mode gives the path, and the other follows it."""

    def __init__(
        self,
        recording: Recording,
        control_mode: str,
        num_envs: int,
        labeller: labels.Labeller | None = None,
    ) -> None:
        self._labeller = labeller
        self._recording, self._mode, self.num_envs = recording, control_mode, num_envs
        self._env_info = recording.description["env_info"]
        self._kwargs = {**self._env_info["env_kwargs"], "sim_backend": "cpu", "num_envs": 1}
        if num_envs > 1:
            self._kwargs["sim_backend"] = "gpu"
        if recording.control_mode in LAW_OF_MODE:
            raise InputError(f"{recording.control_mode!r} has torques, and no position targets.")
        first = recording.episodes[0].noted
        with ExitStack() as cleanup:
            # The user's settings are for the output, and would misread the recorded actions.
            with recorded_settings.for_making(first, yields=False):
                self._source = self._make(control_mode=recording.control_mode, obs_mode="none")
            cleanup.callback(self._source.close)
            if not hasattr(self._source.agent, "robot"):
                raise InputError("The task has several robots, but only one can be converted.")
            supported = self._source.agent.supported_control_modes
            modes = [mode for mode in supported if mode not in LAW_OF_MODE]
            if control_mode in LAW_OF_MODE:
                raise InputError(f"Joint targets cannot become torques. Choose one of {modes}.")
            if control_mode not in modes:
                raise InputError(unknown_choice("control mode", control_mode, modes))
            with recorded_settings.for_making(first):
                self._env = self._make(control_mode=control_mode)
            cleanup.callback(self._env.close)
            self._check()
            if labeller is not None:
                labeller.check(self._env)
            arms = arms_in(self._env, PositionArm)
            self._note = notes.of_file(arms[0].settings.of_environment) if arms else None
            self.close = cleanup.pop_all().close

    def _make(self, **changes: Any) -> Any:
        task = self._env_info["env_id"]
        if task not in REGISTERED_ENVS:
            advice = "For a task of your own, name the module that registers it with --import."
            raise InputError(f"{unknown_choice('task', task, REGISTERED_ENVS)} {advice}")
        kwargs = {**self._kwargs, "num_envs": self.num_envs, "render_mode": None, **changes}
        if (kwargs.get("obs_mode") or "state") in _UNRENDERED:
            kwargs.update(release.state_only_arguments())
        try:
            return gym.make(task, **kwargs).unwrapped
        except Exception as problem:  # Tasks check their arguments in every possible way.
            raise InputError(
                f"{task} did not start. {type(problem).__name__}: {problem}\n"
                f"Its arguments, from the JSON's 'env_kwargs', were {kwargs}."
            ) from problem

    def _check(self) -> None:
        mode, (width,) = self._recording.control_mode, self._source.single_action_space.shape
        known = {joint.name for part in _position_parts(self._source) for joint in part.joints}
        for part in list(parts_of(self._env.agent.controller).values()):
            joints = list(part.config.joint_names)
            if hasattr(part, "ee_link") and not adapter_of(part):
                raise InputError(f"This robot's {self._mode!r} does not use ee_control.")
            if self._same_in_source(part) is not None:
                continue
            if not isinstance(part, PDJointPosController):
                raise InputError(f"{self._mode!r} takes no position targets for {joints}.")
            if not known.issuperset(joints):
                raise InputError(
                    f"{mode!r} gives no position targets for {joints}. "
                    "Record in a mode that does, such as 'pd_joint_pos' or 'pd_joint_delta_pos'."
                )
        for episode in self._recording.episodes:
            if episode.actions.shape[1] != width:
                raise InputError(
                    f"{episode.name} has actions of width {episode.actions.shape[1]}, "
                    f"but {mode!r} takes {width}."
                )

    def _same_in_source(self, part: Any) -> slice | None:
        """The columns of the recorded actions that went to a joint controller just like this."""
        source = self._source.agent.controller
        for name, other in getattr(source, "controllers", {}).items():
            # Fields may be arrays, which == fails on.
            if repr(other.config) == repr(part.config) and not hasattr(part, "ee_link"):
                return slice(*source.action_mapping[name])
        return None

    def description(self) -> dict[str, Any]:
        """The new JSON, still without episodes."""
        env_info = {**self._env_info, "env_kwargs": {**self._kwargs, "control_mode": self._mode}}
        outdated = (notes.KEY, action_format.KEY)
        kept = {k: x for k, x in self._recording.description.items() if k not in outdated}
        note = {notes.KEY: self._note} if self._note else {}
        if self._labeller is not None:
            note[action_format.KEY] = asdict(self._labeller.format)
        return {**kept, "env_info": env_info, **note, "episodes": []}

    def convert(self, on_steps: Callable[[int], Any]) -> Iterator[Converted]:
        """Each episode in order. ``on_steps`` is told how many more recorded steps are done."""
        episodes = self._recording.episodes
        for indices in recorded_settings.batches([x.noted for x in episodes], self.num_envs):
            batch = [episodes[index] for index in indices]
            noted = [episode.noted for episode in batch]
            recorded_settings.apply(self._source, noted, yields=False)
            recorded_settings.apply(self._env, noted, as_released=False)
            with without_unrecorded(self._env):
                yield from self._convert_batch(batch, on_steps)

    def _convert_batch(
        self, batch: list[Episode], on_steps: Callable[[int], Any]
    ) -> list[Converted]:
        """Each episode's first attempt that stays close, or else its closest."""
        padded = batch + batch[-1:] * (self.num_envs - len(batch))
        path = self._recorded_path(padded)
        ends = [len(episode.actions) for episode in batch] + [0] * (self.num_envs - len(batch))
        least_counts = torch.ones_like(path.actions[..., 0], dtype=torch.long)
        best: dict[int, tuple[float, Converted]] = {}
        for _ in range(_MOST_ATTEMPTS):
            self._start(self._env, padded)
            attempt = self._follow(padded, path, ends, least_counts, None if best else on_steps)
            for row, deviation_m in enumerate(attempt.deviations_m.amax(dim=0).tolist()):
                if ends[row] and (row not in best or deviation_m < best[row][0]):
                    best[row] = deviation_m, self._cut(batch[row], attempt, row, deviation_m)
                    ends[row] *= deviation_m > CLOSE_M
            if not any(ends):
                break
            # A joint that arrives too fast cannot brake within the range, so slow down before.
            strays = attempt.deviations_m > 0.8 * CLOSE_M
            for _ in range(_STEPS_TO_BRAKE):
                strays[:-1] |= strays[1:].clone()
            slower = (attempt.counts * 3 // 2 + 1).clamp(max=_MOST_STEPS_PER_STEP)
            least_counts = torch.where(strays, slower, least_counts)
        return [best[row][1] for row in range(len(batch))]

    def _follow(
        self,
        batch: list[Episode],
        path: _Path,
        recorded_steps: list[int],
        least_counts: Tensor,
        on_steps: Callable[[int], Any] | None,
    ) -> _Attempt:
        env = self._env
        self._arm_settings = notes.of_episodes(env, range(self.num_envs))
        self._followers = self._followers_of_parts(path.q[0])
        rows = torch.arange(self.num_envs, device=env.device)
        ends, at, tries = rows.new_tensor(recorded_steps), 0 * rows, 0 * rows
        done, counts = path.q.new_zeros(self.num_envs), torch.zeros_like(least_counts)
        deviations_m = path.q.new_zeros(counts.shape)
        states, steps = [self._state(env.get_obs(), has_stepped=False)], []
        while (running := at < ends).any():
            now = at.clamp(max=len(path.actions) - 1)
            action, share, is_rest = self._action(
                path.actions[now, rows], path.step(now, rows), done, tries, least_counts[now, rows]
            )
            for row in (~action.isfinite().all(dim=1) & running).nonzero()[:1, 0].tolist():
                raise InputError(
                    f"The simulation of {batch[row].name} is not finite at step {int(at[row])}. "
                    "Check its states and its actions for huge numbers."
                )
            obs, reward, terminated, _, info = env.step(action)
            states.append(self._state(obs, has_stepped=True))
            step = {"actions": action, "terminated": terminated, "rewards": reward.float()}
            steps.append(_copy({**step, **{x: info[x] for x in ("success", "fail") if x in info}}))
            at = at + (is_rest & running)
            done, tries = (done + share) * ~is_rest, (tries + 1) * ~is_rest
            off_m = path.distance_m(self._hands(env), at, ends).masked_fill(~running, 0.0)
            deviations_m[now, rows] = torch.maximum(deviations_m[now, rows], off_m)
            counts[now, rows] += running
            if on_steps:
                on_steps(int((is_rest & running).sum()))
        lengths = counts.sum(dim=0).tolist()
        return _Attempt(_stack(states), _stack(steps), lengths, counts, deviations_m)

    def _state(self, obs: Any, has_stepped: bool) -> Any:
        state = {"obs": obs, "env_states": self._env.get_state_dict()}
        if self._labeller is not None:
            state[labels.DATASET] = self._labeller.observe(self._env, has_stepped)
        return _copy(state)

    def _recorded_path(self, batch: list[Episode]) -> _Path:
        """Its joints are the file's where that has states. Otherwise it is simulated again."""
        env, longest = self._source, max(len(episode.actions) for episode in batch)
        self._start(env, batch)
        robot, parts = env.agent.robot, _position_parts(env)

        def padded(tables: list[Any], length: int) -> Tensor:
            each = [np.pad(x, ((0, length - len(x)), (0, 0)), "edge") for x in tables]
            return torch.tensor(np.stack(each, axis=1), dtype=torch.float32, device=env.device)

        actions = padded([episode.actions for episode in batch], longest)
        recorded = [episode.articulations.get(robot.name) for episode in batch]
        states = None if any(x is None for x in recorded) else padded(recorded, longest + 1)
        stiffness, damping = drive_gains(robot, [joint.name for joint in robot.active_joints])
        lag_s = actions.new_tensor(damping / np.where(stiffness > 0, stiffness, np.inf))
        lower, upper = robot.get_qlimits().unbind(-1)

        def measured() -> tuple[Tensor, ...]:
            return robot.get_qpos().clone(), robot.get_qvel() / env.control_freq, self._hands(env)

        frames, leads = [measured()], []
        for index, action in enumerate(actions, start=1):
            (env.step if states is None else env.agent.set_action)(action)
            target = frames[-1][0].clone()
            for part in parts:
                own = part.active_joint_indices.long()
                # A velocity target drives a joint as a position target this much further on does.
                further = lag_s[:, own] * getattr(part, "_target_qvel", 0.0)
                target[:, own] = part._target_qpos.clamp(lower[:, own], upper[:, own]) + further
            leads.append(target - frames[-1][0])
            if states is not None:
                state = env.get_state_dict()
                state["articulations"][robot.name] = states[index]
                env.set_state_dict(state)
            frames.append(measured())
        q, travel, hands = map(torch.stack, zip(*frames))
        return _Path(actions, q, travel, torch.stack(leads), hands)

    def _hands(self, env: Any) -> Tensor:
        """``(num_envs, T, 3)`` in the world: the points of ``env`` whose deviation is measured."""
        arms = arms_in(self._env, PositionArm) or arms_in(self._source, PositionArm)
        links = [link.name for arm in arms for link in arm.tip_links] or [self._last_link()]
        tools = [tool for arm in arms for tool in arm.tools() or [None] * arm.arm.tips]
        poses = [Pose(env.agent.robot.links_map[name].pose.raw_pose) for name in links]
        at_tools = (pose if x is None else pose * x for pose, x in zip(poses, tools or [None]))
        return torch.stack([pose.p for pose in at_tools], dim=1)

    def _last_link(self) -> str:
        agent = self._env.agent
        return str(getattr(agent, "tcp", agent.robot.links[-1]).name)

    def _start(self, env: Any, batch: list[Episode]) -> None:
        try:
            if len(batch) == 1:
                env.reset(seed=batch[0].seed, options=dict(batch[0].options))
            else:  # Some tasks draw their objects' shapes from the seed as they are built.
                env.reset(seed=[episode.seed for episode in batch], options={"reconfigure": True})
            if batch[0].first_state is not None:
                state = common.to_tensor(_stack([x.first_state for x in batch]), device=env.device)
                env.set_state_dict({k: x for k, x in state.items() if k != "controller"})
                env.agent.controller.reset()
                if env is self._source and "controller" in state:
                    env.set_state_dict(state)
        except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as problem:
            raise InputError(
                f"The start of {', '.join(dict.fromkeys(x.name for x in batch))} does not fit "
                f"{self._env_info['env_id']} as installed: {type(problem).__name__}: {problem}"
            ) from problem

    def _followers_of_parts(self, like: Tensor) -> list[Follower | slice]:
        """For each part, in the order of the action: or the recorded columns that it repeats."""
        recorded = torch.ones_like(like)
        for part in _position_parts(self._source):
            recorded[:, part.active_joint_indices.long()] = steps_of_lead(part, like)
        return [
            self._same_in_source(part)
            or (HandFollower if hasattr(part, "ee_link") else Follower)(part, recorded)
            for part in list(parts_of(self._env.agent.controller).values())
        ]

    def _action(
        self, recorded: Tensor, step: RecordedStep, done: Tensor, tries: Tensor, least: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The whole robot's action, for the largest even share of the step's rest that its range
        allows; that share of the whole step; and whether it is all of the rest."""
        counts = torch.arange(1, _MOST_STEPS_PER_STEP + 1, device=done.device)[:, None]
        counts = counts.maximum(least - tries).minimum(_MOST_STEPS_PER_STEP - tries)
        shares = (1 - done) / counts
        pieces, fits = [], torch.ones_like(counts, dtype=torch.bool)
        for part, follower in zip(
            list(parts_of(self._env.agent.controller).values()), self._followers
        ):
            if isinstance(follower, slice):
                pieces.append(_repeated(part, recorded[:, follower], shares))
            else:
                piece, is_enough = follower.action(step, done, shares)
                pieces.append(piece)
                fits = fits & is_enough
        fits[-1] = True
        chosen = fits.int().argmax(dim=0), torch.arange(self.num_envs, device=done.device)
        return torch.cat(pieces, dim=-1)[chosen], shares[chosen], counts[chosen] == 1

    def _cut(self, episode: Episode, attempt: _Attempt, row: int, deviation_m: float) -> Converted:
        states, steps, length = attempt.states, attempt.steps, attempt.lengths[row]
        arrays = {
            **common.index_dict_array(states, np.s_[: length + 1, row], inplace=False),
            **common.index_dict_array(steps, np.s_[:length, row], inplace=False),
        }
        time_limit = self._env_info.get("max_episode_steps") or math.inf
        arrays["truncated"] = np.arange(1, length + 1) >= time_limit
        if not episode.has_rewards:
            del arrays["rewards"]
        outdated = ("success", "fail", notes.KEY, notes.SETUP)
        entry = {k: v for k, v in episode.entry.items() if k not in outdated}
        entry.update(
            {name: bool(arrays[name][-1]) for name in ("success", "fail") if name in steps}
        )
        entry.update(control_mode=self._mode, elapsed_steps=length)
        entry["reset_kwargs"] = {"seed": episode.seed, "options": episode.options}
        entry[REPORT] = {"max_deviation_m": deviation_m, "growth": length / len(episode.actions)}
        if self._labeller is not None:
            arrays[labels.DATASET], clipped = self._labeller.labels(arrays[labels.DATASET])
            entry[REPORT][labels.CLIPPED] = clipped
        if self._note:
            notes.add_to_episode(self._note, entry, self._arm_settings[row])
        return Converted(episode, entry, arrays)


def _position_parts(env: Any) -> list[Any]:
    parts = list(parts_of(env.agent.controller).values())
    return [part for part in parts if isinstance(part, PDJointPosController)]


def _repeated(part: Any, recorded: Tensor, shares: Tensor) -> Tensor:
    """A position as it was, and a share of a delta or a velocity."""
    if isinstance(part, PDJointPosController) and not part.config.use_delta:
        return recorded.expand(len(shares), -1, -1)
    return torch.lerp(action_to_hold(part, recorded), recorded, shares[..., None])


def _copy(tensors: Any) -> Any:
    """As arrays that the simulator cannot change afterwards."""
    if isinstance(tensors, dict):
        return {name: _copy(value) for name, value in tensors.items()}
    return np.array(common.to_numpy(tensors))


def _stack(items: Sequence[Any]) -> Any:
    if isinstance(items[0], dict):
        return {name: _stack([item[name] for item in items]) for name in items[0]}
    return np.stack(items)
