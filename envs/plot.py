"""Draw the curves of ``envs.train``: ``python -m envs.plot ppo.json ppo.png``."""

import argparse
import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from envs.train import FORMAT_VERSION

_STYLES = {"ours": ("ee_control", "tab:blue", "-"), "stock": ("stock", "tab:orange", "--")}
_PANELS = {"reward": "reward per step", "distance_m": "distance (m)", "angle_rad": "angle (rad)"}


def draw(results):
    """One line for each run, unsmoothed."""
    if results.get("format_version") != FORMAT_VERSION:
        raise ValueError(f"format_version is {results.get('format_version')}, not {FORMAT_VERSION}")
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(1, 3), _PANELS.items()):
        lines = {}
        for run in results["runs"]:
            who, colour, dashes = _STYLES[run["controller"]]
            curve = run["curve"]
            (lines[who],) = axes.plot(curve["steps"], curve[name], dashes, color=colour, lw=1)
        axes.set(xlabel="environment steps", ylabel=label, ylim=0)
        axes.locator_params("x", nbins=5)
    axes.legend(lines.values(), lines)
    figure.suptitle("TrackPose-v1: means of each update's training episodes, one line a seed")
    return figure


def main(words):
    parser = argparse.ArgumentParser(prog="python -m envs.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args(words)
    try:
        draw(json.loads(options.results.read_text())).savefig(options.image, dpi=90)
    except (OSError, ValueError) as problem:
        parser.error(f"cannot draw {options.results}: {problem}")


if __name__ == "__main__":
    main(sys.argv[1:])
