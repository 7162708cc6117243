"""One PickCube environment in which controllers take turns, so that all see the same state."""

from __future__ import annotations

import itertools
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from unittest import mock

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from benchmarks.checks import judge_targets
from benchmarks.contenders import Entry, Skipped
from benchmarks.levels import Verdict
from benchmarks.reference import as_array, join_pose
from benchmarks.workloads import NEAR_REST, Commands, uniform_actions

DELTA, TARGET, JOINT = "pd_ee_delta_pose", "pd_ee_target_delta_pose", "pd_joint_delta_pos"
_MOST_CPU_SCENES = 256  # More take long to build, and 900 is the limit of a CPU batch.
_TRY_PHYSX_CUDA = """
import gymnasium, ee_control.maniskill
ee_control.maniskill.allow_missing_vulkan()
gymnasium.make("PickCube-v1", num_envs=2, sim_backend="physx_cuda", render_backend="none").reset()
"""


@cache
def has_physx_cuda(device):
    """Tried in a subprocess, because a failed start can leave PhysX unusable."""
    if device.type != "cuda" or device.index:  # ManiSkill's default is the first GPU.
        return False
    command = [sys.executable, "-c", _TRY_PHYSX_CUDA]
    try:
        return subprocess.run(command, capture_output=True, timeout=300).returncode == 0
    except subprocess.TimeoutExpired:
        return False


@contextmanager
def _cpu_batches(device):
    """Unlike ``allow_cpu_batches``: for a while, on this device, and where GPU physics starts."""
    from ee_control.maniskill import cpu_batches, release

    if release.is_before(cpu_batches.SINCE):
        raise Skipped(f"CPU batches need ManiSkill {cpu_batches.SINCE} or later.")

    class Batches(cpu_batches.CpuBatches):
        def __init__(self):
            self._reason = "the benchmark asked for them"

        def tensor_device(self):
            return device

    with ExitStack() as stack:
        for replacement in Batches().replacements():
            stack.enter_context(mock.patch.object(*replacement))
        yield


@contextmanager
def environment(robot, rows, device, workload, real_physics):
    """Without ``real_physics``, ManiSkill's many-environment code may run over CPU scenes."""
    if robot.name != "panda":
        raise Skipped("The environment is PickCube with its Panda.")
    import gymnasium as gym

    import ee_control.maniskill as plugin

    plugin.allow_missing_vulkan()
    with ExitStack() as stack:
        if has_physx_cuda(device):
            backend = physics = "physx_cuda"
        elif rows == 1 and (real_physics or device.type == "cpu"):
            backend = physics = "physx_cpu"
        elif real_physics:
            raise Skipped("Real physics for many environments needs physx_cuda, which is not here.")
        elif rows > _MOST_CPU_SCENES:
            raise Skipped(f"Without physx_cuda, {_MOST_CPU_SCENES} environments are the most.")
        else:
            stack.enter_context(_cpu_batches(device))
            backend, physics = "physx_cuda", "CPU scenes behind the GPU's buffers"
        options = {"num_envs": rows, "sim_backend": backend, "render_backend": "none"}
        env = gym.make("PickCube-v1", obs_mode="state", control_mode=JOINT, **options).unwrapped
        stack.enter_context(closing(env))
        yield Simulation(env, plugin, robot, physics, workload)


class Simulation:
    """Near rest, every end-effector controller aims at two goals in turn, on either side of the
    start. In another workload it repeats the row's command, from the row's state."""

    def __init__(self, env, plugin, robot, physics, workload):
        from ee_control.maniskill.arm import rotation_field

        self.env, self._plugin, self.physics = env, plugin, physics
        radians = rotation_field.value_in(env.agent._controller_configs[DELTA]["arm"])
        self._scale = np.array([0.1] * 3 + [radians] * 3)
        env.reset(seed=0)
        if workload != NEAR_REST:
            self.commands = robot.commands(env.num_envs, "cpu", workload)
            self._move = as_array(self.commands.delta_euler)
            self._move_arm_to(self.commands.q)
            return
        q = env.agent.robot.get_qpos()[:, :7].cpu().clone()
        # Under half size, so that a target mode gets from one goal to the other in one action.
        self._move = move = 0.45 * self._scale * uniform_actions(len(q))
        delta = np.hstack([move[:, :3], _turn(move).as_rotvec()])
        goal = join_pose(robot.reference.goal(q, delta))
        self.commands = Commands(q, torch.tensor(delta), torch.tensor(move), goal, workload)

    def _move_arm_to(self, q):
        state = self.env.get_state_dict()
        # An articulation's state is its root's pose and twist, and then its joints.
        state["articulations"][self.env.agent.robot.name][:, 13:20] = q.to(self.env.device)
        self.env.set_state_dict(state)

    def _actions(self, mode):
        """The first action, then two to repeat: each ``(rows, width)``, with the gripper last."""
        there, back = self._move, -self._move
        moves = [there, back, there]
        if self.commands.workload != NEAR_REST:
            if mode == TARGET:
                raise Skipped("A target that is out of reach does not come back to where it was.")
            moves = [there] * 3
        elif mode == TARGET:
            moves = [there, _between(there, back), _between(back, there)]
        open_gripper = np.ones((len(there), 1))
        last_joint = np.zeros((len(there), 1 if mode == JOINT else 0))
        actions = [np.hstack([move / self._scale, last_joint, open_gripper]) for move in moves]
        return [torch.tensor(action).float().to(self.env.device) for action in actions]

    def entry(self, backend, mode, caller):
        """``backend`` is None for stock. ``caller`` is ``"arm"``, ``"agent"`` or ``"env"``."""
        from ee_control.maniskill.status import with_compiled_solver

        env, agent, actions = self.env, self.env.agent, self._actions(mode)
        with self._implementation(backend), with_compiled_solver():
            agent.controllers.pop(mode, None)
            agent.set_control_mode(mode)
            controller = agent.controller
        if caller == "arm":
            actions = [action[:, :-1] for action in actions]
        function = upcoming = None

        @contextmanager
        def turn():
            nonlocal function, upcoming
            with self._implementation(backend):
                agent.controllers[mode] = controller
                agent.set_control_mode(mode)
                if caller == "env":
                    env.reset(seed=0)
                arm = controller.controllers["arm"]
                function = {"arm": arm.set_action, "agent": agent.set_action, "env": env.step}[
                    caller
                ]
                controller.reset()
                if backend and caller != "env":
                    # Switching the plugin between turns makes ours look for overrides again.
                    function(actions[0])
                    controller.reset()
                upcoming = itertools.chain(actions[:1], itertools.cycle(actions[1:]))
                yield

        return Entry(
            lambda: function(next(upcoming)), lambda _: agent.robot.drive_targets[:, :7], turn
        )

    @contextmanager
    def _implementation(self, backend):
        """The plugin also wraps a stock method, so it must be off while stock is called."""
        if backend is None:
            self._plugin.unregister()
        else:
            self._plugin.configure(backend=backend)
        try:
            yield
        finally:
            self._plugin.register()
            self._plugin.configure()

    def judge(self, contender, robot, targets):
        if JOINT not in contender.name:
            return judge_targets(contender, robot, self.commands, targets)
        expected = self.commands.q + 0.1 * self._actions(JOINT)[0][:, :7].cpu()
        gap = np.abs(as_array(targets) - as_array(expected)).max()
        return Verdict(None, "" if gap <= 1e-5 else f"Its targets are {gap:.2g} rad off.")


def _turn(move):
    return Rotation.from_euler("XYZ", move[:, 3:])


def _between(start, end):
    """The move from the goal of one ``(rows, 6)`` move to the goal of another."""
    return np.hstack([(end - start)[:, :3], (_turn(end) * _turn(start).inv()).as_euler("XYZ")])


def load(backend, mode, caller, robot, device):
    return lambda simulation: simulation.entry(backend, mode, caller)


def judge(contender, robot, simulation, targets):
    return simulation.judge(contender, robot, targets)
