"""Learn TrackPose-v1 with PPO, with ee_control and with stock: ``python -m envs.train``.

Under ``torchrun``, each rank has a simulator of its own and all train one policy.
"""

import argparse
import json
import platform
import shlex
import sys
import time
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from zipfile import BadZipFile

import gymnasium as gym
import torch
from mani_skill.agents.registration import REGISTERED_AGENTS
from tqdm import tqdm

import ee_control.maniskill as plugin
from ee_control.machine import hardware
from ee_control.maniskill import release, status
from envs import ppo, ranks
from envs.track_pose import EPISODE_STEPS

FORMAT_VERSION = 1
CONTROLLERS = ("ours", "stock")
_MOST_SEEDS = 1000
_has_gpu = torch.cuda.is_available


def make_env(controller, robot, num_envs):
    """``num_envs`` environments on a GPU; where that does not start, one on the CPU."""
    arguments = {"obs_mode": "state", "control_mode": "pd_ee_delta_pose", "robot_uids": robot}
    arguments.update(release.state_only_arguments())
    with ExitStack() as stack:
        if controller == "stock":
            plugin.unregister()
            stack.callback(plugin.register)
            stack.enter_context(status.with_compiled_solver())
        if _has_gpu():
            try:
                backend = ranks.sim_backend()
                return gym.make("TrackPose-v1", num_envs=num_envs, sim_backend=backend, **arguments)
            except (RuntimeError, OSError, BadZipFile) as problem:
                print(f"PhysX's GPU simulation did not start, so the CPU runs: {problem}")
        return gym.make("TrackPose-v1", sim_backend="cpu", **arguments)


@torch.no_grad()
def play(env, act, episodes, seeds):
    """Returns what ``ppo.improve`` takes, and the means over all ranks' episodes.

    ``seeds`` gives this rank's seeds.
    """
    rounds = []
    for _ in range(episodes // env.num_envs):
        obs, steps = [env.reset(seed=next(seeds))[0]], []
        for _ in range(EPISODE_STEPS):
            action = act(obs[-1])
            seen, reward, _, _, info = env.step(action)
            obs.append(seen)
            steps.append((action, reward, info["distance_m"], info["angle_rad"]))
        rounds.append([torch.stack(obs), *map(torch.stack, zip(*steps)), info["success"][None]])
    obs, actions, rewards, *rest = (torch.cat(parts, dim=1) for parts in zip(*rounds))
    names = ("reward", "distance_m", "angle_rad", "success")
    means = ranks.mean(torch.stack([t.float().mean() for t in (rewards, *rest)]))
    return (obs, actions, rewards), {name: round(x, 5) for name, x in zip(names, means.tolist())}


def _steps_per_update(episodes):
    return ranks.count() * episodes * EPISODE_STEPS


def train(env, seed, episodes, updates, label):
    """Returns each update's means, and those of the final policy without its noise."""
    torch.manual_seed(seed + _MOST_SEEDS * ranks.index())
    started, size = time.process_time(), env.single_action_space.shape[0]
    seeds = iter(ranks.share(range(1_000_000 * (seed + 1), 2**32)))

    def wander(obs):
        return torch.randn(len(obs), size, device=obs.device) / torch.e

    policy = ppo.Policy(play(env, wander, episodes, seeds)[0][0], size).to(env.device)
    shared = ranks.shared(policy)
    optimiser = torch.optim.Adam(policy.parameters(), ppo.LEARNING_RATE)
    curve = []
    progress = tqdm(range(updates), desc=label, unit="update", disable=ranks.index() > 0)
    for update in progress:
        optimiser.param_groups[0]["lr"] = ppo.LEARNING_RATE * (1 - update / updates)
        batch, means = play(env, policy.sample, episodes, seeds)
        ppo.improve(shared, optimiser, *batch)
        curve.append({"steps": (update + 1) * _steps_per_update(episodes), **means})
        progress.set_postfix(reward=means["reward"])
    # The same goals for every run, and none that it trained on.
    final = play(env, policy.mean, episodes, iter(ranks.share(range(1_000_000))))[1]
    columns = {name: [point[name] for point in curve] for name in curve[0]}
    return {
        "cpu_seconds": round(time.process_time() - started, 1),
        "final": final,
        "curve": columns,
    }


def _parse(words):
    parser = argparse.ArgumentParser(prog="python -m envs.train", description=__doc__)
    parser.add_argument("--controller", nargs="+", choices=CONTROLLERS, default=CONTROLLERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--num-envs", type=int, default=16, help="episodes per update and rank")
    parser.add_argument(
        "--steps", type=int, default=40_000, help="per run, over all environments and ranks"
    )
    parser.add_argument(
        "--robot", default="panda", choices=sorted(REGISTERED_AGENTS), metavar="UID"
    )
    parser.add_argument("--output", type=Path, default=Path("ppo.json"))
    options = parser.parse_args(words)
    if not 0 < _steps_per_update(options.num_envs) <= options.steps:
        least = _steps_per_update(1)
        parser.error(f"--num-envs must be from 1 up, and --steps at least {least} times it")
    if not all(0 <= seed < _MOST_SEEDS for seed in options.seeds):
        parser.error(f"--seeds must be from 0 to {_MOST_SEEDS - 1}")
    if ranks.index() == 0 and (not options.output.parent.is_dir() or options.output.is_dir()):
        parser.error(f"--output must be a file in a folder that exists, not {options.output}")
    return options


def main(words):
    options = _parse(words)
    plugin.allow_missing_vulkan()
    packages = ("ee-control", "torch", "mani-skill", "sapien", "gymnasium")
    versions = {"python": platform.python_version(), **{p: metadata.version(p) for p in packages}}
    results = {
        "format_version": FORMAT_VERSION,
        "command": shlex.join(["python", "-m", "envs.train", *words]),
        "versions": versions,
        "runs": [],
    }
    updates = options.steps // _steps_per_update(options.num_envs)
    with ExitStack() as stack:
        stack.enter_context(ranks.joined(_has_gpu()))
        # All first, so that a robot that stock cannot drive fails before any training.
        envs = {
            name: stack.enter_context(closing(make_env(name, options.robot, options.num_envs)))
            for name in options.controller
        }
        for seed in options.seeds:
            for name, wrapped in envs.items():
                env, label = wrapped.unwrapped, f"{name}, seed {seed}"
                arm = env.agent.controller.controllers["arm"]
                run = {
                    "controller": name,
                    "backend": getattr(arm, "backend", "stock"),
                    "seed": seed,
                }
                run["environments_at_once"] = env.num_envs
                run["ranks"] = ranks.count()
                run.update(train(env, seed, options.num_envs, updates, label))
                if ranks.index() > 0:
                    continue
                print(f"{label}: {run['final']}")
                results["hardware"] = f"{hardware(env.device)}, {torch.get_num_threads()} thread(s)"
                results["runs"].append(run)
                options.output.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
