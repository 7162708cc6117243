"""Draws actions.png, beside this file."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

AXES = {"x": (-0.55, -0.42), "y": (1.0, 0.0), "z": (0.0, 1.0)}
PARTS = (
    ("x  y  z", "clip each to [-1, 1]\ntimes 0.1 m", "C0"),
    ("rx  ry  rz", "clip the norm to 1\ntimes -0.1 rad", "C3"),
    ("gripper", "-1 closed\n+1 open", "0.35"),
)
figure = Figure(figsize=(9, 3.4), layout="constrained")
page = figure.subplots()
page.set(xlim=(-0.2, 12.4), ylim=(-0.9, 3.7), aspect="equal")
page.axis("off")


def arrow(start, end, colour):
    page.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 2})


page.text(0, 3.3, "An action of pd_ee_delta_pose", weight="bold")
for index, (names, rule, colour) in enumerate(PARTS):
    x = 0.8 + 2.1 * index
    box = {"boxstyle": "round,pad=0.5", "facecolor": "white", "edgecolor": colour}
    page.text(x, 2.4, names, ha="center", color=colour, size=12, bbox=box)
    arrow((x, 2.05), (x, 1.4), colour)
    page.text(x, 1.3, rule, ha="center", va="top", color=colour)

base, hand = np.array([7.2, 0.0]), np.array([10.0, 1.6])
page.plot(*np.array([base, (8.0, 2.5), (10.0, 2.7), hand]).T, "o-", color="0.8", lw=6, ms=10)
for name, direction in AXES.items():
    arrow(base, base + direction, "black")
    page.text(*(base + 1.15 * np.array(direction)), name, ha="center", va="center")
page.text(7.3, -0.5, "root link")
arrow(hand, hand + np.array([1.5, 0]), "C0")
page.text(10.5, 1.8, "y = +1: 0.1 m\nalong the root's y", color="C0")
angles = np.linspace(np.radians(50), np.radians(-230), 60)
ring = hand + np.stack([0.7 * np.cos(angles), 0.25 * np.sin(angles) - 0.55], axis=1)
page.plot(*ring[:-3].T, color="C3", lw=2)
arrow(ring[-8], ring[-1], "C3")
page.text(
    10, 0.55, "rz = +1: 0.1 rad clockwise,\nseen from above", color="C3", ha="center", va="top"
)
figure.savefig(Path(__file__).with_suffix(".png"))
