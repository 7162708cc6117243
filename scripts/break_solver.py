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
TESTS = ["tests/control/test_solver_rules.py", "tests/control/test_accurate.py"]
TESTS += ["tests/control/test_features.py", "tests/control/test_long_motion.py"]
TESTS += ["-k", "not torch and not together"]

# fmt: off
RULES = {
    "levenberg_marquardt.py": {
        "least damping": ("_LEAST_DAMPING = 1e-6", "_LEAST_DAMPING = 0.0"),
        "less damping after a gain": ("= 0.5, 8.0", "= 1.0, 8.0"),
        "more damping after a loss": ("= 0.5, 8.0", "= 0.5, 1.0"),
        "bounded damping scale": ("_MAX_DAMPING_SCALE = 1e12", "_MAX_DAMPING_SCALE = math.inf"),
        "linear damping far away": ("_FAR_M = 0.3", "_FAR_M = 1e9"),
        "each part's own damping": ("at.lengths, per_length", "at.lengths * 0.0 + at.distance, per_length"),
        "weighted damping": ("damping * fixed.inverse_square_weights", "damping + 0.0 * at.lengths"),
        "reject a loss": ("(gains | at.restarting)", "xp.flags(True)"),
        "accept within rounding": ("_ROUNDING_EPS = 8.0", "_ROUNDING_EPS = 0.0"),
        "stop at the tolerance": ('task.is_beyond(self._values["tolerance"], distance, lengths)', "xp.flags(True)"),
        "stop without a predicted decrease": ("(is_far & may_gain)", "is_far"),
        "let the active set settle": ("ACTIVE_SET = 2.0", "ACTIVE_SET = 0.0"),
        "go on after the active set changes": ("xp.any(on_bound ^ at.active_set) | at", "at"),
        "drop a costly null-space move": ("xp.where(lost, *pair)", "pair[1]"),
        "restart only short of half way": ("is_far & xp.less(fixed.half_way, distance)", "is_far"),
        "accept the restart": ("(gains | at.restarting)", "gains"),
    },
    "search.py": {
        "others make up the rest": ("xp.only_if(at.active_set, reduced, lambda: (at.error, at.jacobian_t))", "at.error, at.jacobian_t"),
        "count the way to the bound": ("at.last_candidate - at.q, 0.0)", "0.0 * at.q, 0.0)"),
        "release a joint": ("    return candidate, xp.unless", "    return candidate, at.active_set | xp.unless"),
        "stay on the same bound": ("at.active_set, at.last_candidate, short", "at.active_set, clamped, short"),
        "shorten as a whole": ("xp.where(xp.less(share, shares), shortened, clamped)", "clamped"),
        "do not shorten to nothing": ("_ON_BOUND = 1e-4", "_ON_BOUND = -1.0"),
        "do not shorten at a limit": (" & xp.less(lower, clamped) & xp.less(clamped, upper)", ""),
        "restart on a stall": ("gives_up | xp.less_equal", "xp.less_equal"),
        "restart at half time": ("max_iterations / 2 if", "math.inf if"),
        "no half time in a short search": (">= 12", ">= 0"),
        "restart once": ("may_restart, at.restarted)", "may_restart, at.restarting)"),
        "no restart near the goal": ("= 1e-4, 1e-5", "= 0.0, 1e-5"),
        "fresh damping": ("restarting, FIRST_DAMPING_SCALE,", "restarting, at.damping_scale,"),
        "offset by the distance": ("_OFFSET_PER_ROOT_M * xp.sqrt(at.distance)", "xp.constant(9.0)"),
        "bounded offset": ("= 3.0, 0.8", "= 3.0, 80.0"),
        "toward the middle": ("at.q, size, way", "at.q, -size, way"),
        "away from the very middle": ("_LEAST_WAY = 0.1", "_LEAST_WAY = 0.0"),
        "spare idle joints": ("xp.constant(xp.eps**0.5), xp.sum", "xp.constant(-1.0), xp.sum"),
        "spare heavy joints": ("way * problem.mobility", "way"),
        "lean toward the middle": ("(0.07, 0.3)", "(0.0, 0.0)"),
    },
    "motion_cost.py": {
        "keep the better iterate": ("is_dearer & (", "xp.flags(False) & ("),
        "cost of a restart's move": ("= 1e-5, 0.004", "= 1e-5, 0.0"),
        "cost of any restart": ("= 1e-5, 0.004", "= 0.0, 0.004"),
        "a restart costs at most half": ("0.5 * best_distance", "1e9"),
        "cost of a leap": ("= 0.035, 0.012", "= 0.0, 0.012"),
        "a leap or a restart, not both": ("xp.maximum(of_leap, of_restart)", "of_leap + of_restart"),
        "cost of nearing the limits": ("= 2.0, 0.6, 10.0", "= 0.0, 0.6, 10.0"),
        "no cost without a step bound": ("xp.less(problem.max_joint_step, math.inf)", "xp.flags(True)"),
        "take an answer that lands": ("(misses | leaps | ", "(has_cost | "),
        "but not by a leap around a limit": ("(misses | leaps | ", "(misses | "),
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
