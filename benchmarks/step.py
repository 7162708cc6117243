"""Time ``Controller.step`` beside stock ManiSkill's batched step, on the same Panda inputs.

Every answer is checked before anything is timed. Contenders take turns within one run, so the
ratios hold up on a machine whose speed drifts.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import platform
import shlex
import statistics
import sys
import tempfile
import time
from contextlib import redirect_stderr
from importlib.metadata import version
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytorch_kinematics as pk
import torch
from mani_skill.agents.controllers.utils.kinematics import Kinematics as StockKinematics
from scipy.spatial.transform import Rotation
from tqdm import tqdm

import ee_control.maniskill as plugin
from ee_control import Chain, Controller

FORMAT_VERSION = 1
ROUNDS, ROUND_SECONDS = 15, 0.05


def load_panda(device):
    """The chain, the rest pose, stock's batched solver, and a peer's forward kinematics."""
    plugin.allow_missing_vulkan()
    env = gym.make("PickCube-v1", control_mode="pd_joint_pos", render_backend="none").unwrapped
    agent = env.agent
    stock = StockKinematics(agent.urdf_path, agent.ee_link_name, agent.robot, torch.arange(7))
    # What stock does by itself when its simulation is on a GPU.
    stock.device = device
    stock._setup_gpu()
    with redirect_stderr(io.StringIO()):  # It lists every attribute that it does not know.
        urdf = Path(agent.urdf_path).read_bytes()
        peer = pk.build_serial_chain_from_urdf(urdf, agent.ee_link_name)
    rest = torch.tensor(agent.keyframes["rest"].qpos[:7], dtype=torch.float32)
    return Chain.from_urdf(agent.urdf_path, agent.ee_link_name), rest, stock, peer.to(torch.float64)


def sample(rest, rows):
    """PickCube's start states, and uniform random actions after ManiSkill's clip and scale."""
    generator = torch.Generator().manual_seed(0)
    q = rest + 0.02 * torch.randn(rows, 7, generator=generator)
    action = 2 * torch.rand(rows, 6, generator=generator) - 1
    action[:, 3:] /= action[:, 3:].norm(dim=1, keepdim=True).clamp(min=1)
    return q, 0.1 * action


def errors(peer, q, delta, targets, euler):
    """Millimetres and degrees from each target's hand to its goal, by pytorch-kinematics."""
    start, end = (
        peer.forward_kinematics(x.cpu().double()).get_matrix().numpy() for x in (q, targets)
    )
    delta = delta.cpu().double().numpy()
    turn = Rotation.from_euler("XYZ", delta[:, 3:]) if euler else Rotation.from_rotvec(delta[:, 3:])
    goal = turn * Rotation.from_matrix(start[:, :3, :3])
    miss_m = np.linalg.norm(end[:, :3, 3] - start[:, :3, 3] - delta[:, :3], axis=1)
    miss_rad = (Rotation.from_matrix(end[:, :3, :3]) * goal.inv()).magnitude()
    return 1e3 * miss_m, np.degrees(miss_rad)


def check(name, targets, stock_targets, miss_mm, miss_deg):
    if name.endswith("accurate"):
        share = np.mean((miss_mm < 0.1) & (miss_deg < 0.01))
        if not share >= 0.995:
            sys.exit(f"{name} is wrong: only {share:.2%} land within 0.1 mm and 0.01 degrees.")
    else:
        gap = (targets - stock_targets).abs().max()
        if not gap <= 1e-3:
            sys.exit(f"{name} is wrong: it is up to {gap:.2g} rad from stock's targets.")


def seconds_per_call(step, q, delta):
    def now():
        if q.is_cuda:
            torch.cuda.synchronize(q.device)
        return time.perf_counter()

    calls, total, started = 1, 0, now()
    while True:
        for _ in range(calls):
            step(q, delta)
        total += calls
        elapsed = now() - started
        if elapsed >= ROUND_SECONDS:
            return elapsed / total
        calls = total


def measure(steps, peer, q, delta):
    stock_targets = steps["stock"](q, delta)
    results = {}
    for name, step in steps.items():
        targets = step(q, delta)
        miss_mm, miss_deg = errors(peer, q, delta, targets, euler=not name.endswith("accurate"))
        check(name, targets, stock_targets, miss_mm, miss_deg)
        results[name] = {"median_error_mm": float(np.median(miss_mm))}
    rounds = [
        {name: seconds_per_call(step, q, delta) for name, step in steps.items()}
        for _ in tqdm(range(ROUNDS), desc=f"{len(q)} environments", leave=False)
    ]
    for name, result in results.items():
        result["microseconds"] = 1e6 * statistics.median(r[name] for r in rounds)
        result["speedup"] = statistics.median(r["stock"] / r[name] for r in rounds)
    return [{"environments": len(q), "contender": name, **r} for name, r in results.items()]


def seconds_to_construct(chain, device):
    started = time.perf_counter()
    Controller(chain, "fused", device)
    return time.perf_counter() - started


def hardware(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    avx512 = any("avx512f" in line for line in lines)
    return (models or [platform.processor()])[0] + (" with AVX-512" if avx512 else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--environments", type=int, nargs="+", default=[16, 4096])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)

    chain, rest, stock, peer = load_panda(options.device)
    steps = {"stock": lambda q, delta: stock.compute_ik(delta, q, is_delta_pose=True)}
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["EE_CONTROL_CACHE_DIR"] = empty_cache
        cold_s, cached_s = (seconds_to_construct(chain, options.device) for _ in range(2))
        del os.environ["EE_CONTROL_CACHE_DIR"]
    for backend in ("fused", "torch"):
        for preset in ("accurate", "maniskill_gpu"):
            controller = Controller(chain, backend, options.device, preset=preset)
            steps[f"{backend}, {preset}"] = controller.step
    results = []
    for rows in options.environments:
        results += measure(steps, peer, *(x.to(options.device) for x in sample(rest, rows)))

    print("| Environments | Contender | Step (µs) | Speed-up | Median error (mm) |")
    print("|--:|---|--:|--:|--:|")
    for r in results:
        print(
            f"| {r['environments']} | {r['contender']} | {r['microseconds']:,.1f} "
            f"| {r['speedup']:.1f} | {r['median_error_mm']:.4f} |"
        )
    print(f"\nA fused Controller takes {cold_s:.2f} s to build, and {cached_s:.2f} s once cached.")
    if options.json:
        packages = ("ee-control", "torch", "mani-skill", "pytorch-kinematics")
        report = {
            "format_version": FORMAT_VERSION,
            "command": shlex.join(["python", "benchmarks/step.py", *sys.argv[1:]]),
            "hardware": hardware(options.device),
            "threads": options.threads,
            "versions": {"python": platform.python_version(), **{p: version(p) for p in packages}},
            "construction_seconds": {"cold": cold_s, "cached": cached_s},
            "results": results,
        }
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
