"""Break each rule of the default solver in turn, and list the breaks that no test notices.

Usage: python scripts/break_solver.py [WORD ...], where the words choose rules by name.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
SOLVER = Path("ee_control/control/solver")
TESTS = [
    f"tests/control/test_{name}.py"
    for name in ("policies", "solver_rules", "giving_way", "accurate", "long_motion", "features")
]
TESTS += ["-k", "not torch and not together"]

# fmt: off
RULES = {
    "levenberg_marquardt.py": {
        "least damping": ("_LEAST_DAMPING = 1e-6", "_LEAST_DAMPING = 0.0"),
        "less damping after a gain": ("0.2, 0.5, 8.0", "0.2, 1.0, 8.0"),
        "more damping after a loss": ("0.2, 0.5, 8.0", "0.2, 0.5, 1.0"),
        "the edge's damping after a loss": ("_EDGE_CURVATURE = 0.33", "_EDGE_CURVATURE = 0.0"),
        "linear damping far away": ("_FAR_M = 0.3", "_FAR_M = 1e9"),
        "weighted damping": ("at.lengths / (weights * weights)", "at.lengths + 0.0 * weights"),
        "reject a loss": ("(xp.less(new, xp.maximum(distance, fixed.rounding)) | restarting)", "xp.flags(True)"),
        "accept within rounding": ("_ROUNDING_EPS = 8.0", "_ROUNDING_EPS = 0.0"),
        "stop at the tolerance": ("task.is_beyond(tolerance, xp.sum(lengths), lengths)", "xp.flags(True)"),
        "let the active set settle": ("ACTIVE_SET = 2.0", "ACTIVE_SET = 0.0"),
        "go on after the active set changes": ("xp.any(on_bound ^ at.active_set) | restarting", "restarting"),
        "drop a costly null-space move": ("xp.where(is_taken, *pair)", "pair[0]"),
        "give up on a stall": ("_STALL_SHARE, _STALL_M = 0.03", "_STALL_SHARE, _STALL_M = 0.0"),
        "give up when slow": ("_NEARLY_THERE_M = 0.8", "_NEARLY_THERE_M = 9.0"),
        "iterations to give way": ("_TO_GIVE_WAY = 5, 3", "_TO_GIVE_WAY = 5, 0"),
        "give way": ("xp.stack([~keeps, keeps]) & (gives_up | gave_way)", "at.gives_way & keeps"),
        "refuse": ("(is_better & is_as_asked)", "is_better"),
        "regain the position": (" | is_back", ""),
        "pay for motion": ("most = before - policies.motion_cost(xp, fixed, last.q, before)", "most = before"),
        "accept the restart": ("fixed.rounding)) | restarting)", "fixed.rounding)))"),
        "restart once": ("xp.less(least, distance), has_restarted)", "xp.less(least, distance), xp.flags(False))"),
        "no restart near the goal": ("xp.sum(fixed.asked), policies.NEAR_M)", "xp.sum(fixed.asked), 0.0)"),
        "fresh damping": ("xp.where(begins, _FIRST_SCALE, at.damping_scale)", "at.damping_scale"),
        "search in the trust region": ("fixed = fixed._replace(box=box)", "pass"),
        "use the barrier": ("xp.where(xp.any(at.gives_way), 0.0, barrier)", "0.0 * barrier"),
        "use centering": ("policies.centering_lean(xp, at, problem)", "still"),
    },
    "policies.py": {
        "least trust region": ("= 0.13, 30.0, 6.0", "= 0.0, 30.0, 6.0"),
        "no policy without a step bound": ("xp.less(problem.max_joint_step, math.inf)", "xp.flags(True)"),
        "others make up the rest": ("xp.only_if(at.active_set, reduced, lambda: (error, at.jacobian_t))", "error, at.jacobian_t"),
        "count the way to the bound": ("at.last_candidate - at.q, 0.0)", "0.0 * at.q, 0.0)"),
        "release a joint": ("    return candidate, xp.unless", "    return candidate, at.active_set | xp.unless"),
        "stay on the same bound": ("at.active_set, at.last_candidate, short", "at.active_set, clamped, short"),
        "shorten as a whole": ("xp.where(xp.less(share, shares), shortened, clamped)", "clamped"),
        "do not shorten to nothing": ("_ON_BOUND = 1e-4", "_ON_BOUND = -1.0"),
        "do not shorten at a limit": (" & xp.less(limits.lower, clamped) & xp.less(clamped, limits.upper)", ""),
        "cost of nearing the limits": ("_BARRIER_COST = 2.0", "_BARRIER_COST = 0.0"),
        "a barrier only for large turns": ("radians - LARGE", "radians"),
        "spare idle joints": ("xp.constant(xp.eps**0.5), xp.sum", "xp.constant(-1.0), xp.sum"),
        "spare heavy joints": ("change * problem.mobility", "change"),
        "centre only at first": ("xp.less(at.iterations, 1.0)", "xp.less(at.iterations, 99.0)"),
        "bounded centering": ("= 300.0, 0.15", "= 300.0, 99.0"),
        "a little more than was asked": ("_MOST_OF_ASKED = 1.1", "_MOST_OF_ASKED = 1.0"),
        "no drift in a turn": ("is_beyond | (drifts & _only_turns(xp, fixed))", "is_beyond"),
        "a small region for a turn": ("_RAD_PER_TURNED_RAD = 1.5", "_RAD_PER_TURNED_RAD = 9.0"),
        "some tilt on a long way": ("_PER_FAR_M = 0.1", "_PER_FAR_M = 0.0"),
        "keep the smaller part": ("xp.less(metres, turn) | is_from_turn", "is_from_turn"),
        "keep a position that a turn has pushed": ("| is_from_turn ", ""),
        "restart only when stuck": ("STUCK_SHARE = 0.8", "STUCK_SHARE = 0.0"),
        "offset by the distance": ("_OFFSET_PER_ROOT_M * xp.sqrt(distance)", "xp.constant(9.0)"),
        "bounded offset": ("= 3.5, 0.8", "= 3.5, 80.0"),
        "toward the middle": ("size * way", "-size * way"),
        "away from the very middle": ("_LEAST_WAY = 0.1", "_LEAST_WAY = 0.0"),
        "motion costs at most half": ("0.5 * distance", "1e9"),
    },
}
# fmt: on


def first_failure(file, old, new):
    """The first test that fails in a copy of the checkout with this change, or None."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in ("ee_control", "tests", "benchmarks"):
            shutil.copytree(CHECKOUT / name, copy / name)
        shutil.copy(CHECKOUT / "pyproject.toml", copy)
        source = (copy / SOLVER / file).read_text(encoding="utf-8")
        if old not in source:
            raise LookupError(f"{file} no longer has {old!r}")
        (copy / SOLVER / file).write_text(source.replace(old, new), encoding="utf-8")
        command = [sys.executable, "-m", "pytest", "--exitfirst", "--quiet", "--tb=no", *TESTS]
        variables = {**os.environ, "OMP_NUM_THREADS": "1"}
        done = subprocess.run(command, cwd=copy, env=variables, capture_output=True, text=True)
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    if done.returncode and not failures:
        raise RuntimeError(done.stdout + done.stderr)
    return failures[0].partition("::")[2] if failures else None


def main(words):
    chosen = {
        name: (file, *change)
        for file, rules in RULES.items()
        for name, change in rules.items()
        if not words or any(word in name for word in words)
    }
    unnoticed = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, failure in zip(chosen, pool.map(lambda x: first_failure(*x), chosen.values())):
            print(f"{name}: {failure or 'NO TEST FAILS'}", flush=True)
            unnoticed += [] if failure else [name]
    return f"Untested: {', '.join(unnoticed)}" if unnoticed else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
