"""The demo's plot and video. Their libraries are imported only when one is asked for."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ee_control.errors import InputError, unknown_choice

_LINES = (("tab:blue", 3), ("tab:orange", 1))  # The second often lies on top of the first.


@dataclass
class Pick:
    """One episode, an entry a step. Poses are ``(7,)``, of the hand in the base link's frame."""

    commanded: list[Tensor] = field(default_factory=list)
    targeted: list[Tensor] = field(default_factory=list)
    """Where the joint targets put the hand."""
    reached: list[Tensor] = field(default_factory=list)
    """Where the hand is when the step ends."""
    frames: list[Tensor] = field(default_factory=list)
    """``(height, width, 3)`` bytes."""


def check_can_save(plot: Path | None, video: Path | None) -> None:
    for what, path, suffixes, package in (
        ("plot", plot, (".png", ".pdf", ".svg"), "matplotlib"),
        ("video", video, (".mp4",), "imageio_ffmpeg"),
    ):
        if path is None:
            continue
        cannot = f"The {what} cannot be saved as {str(path)!r}:"
        if not path.parent.is_dir():
            raise InputError(f"{cannot} the folder {str(path.parent)!r} does not exist.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"{cannot} that is a folder, or is not writable.")
        if path.suffix.lower() not in suffixes:
            raise InputError(unknown_choice(f"{what} file type", path.suffix, suffixes))
        try:
            import_module(package)
        except ImportError as problem:
            raise InputError(f"A {what} needs {package}: pip install {package}") from problem


def save_plot(picks: dict[str, Pick], steps_per_s: int, path: Path) -> None:
    """A row for position and one for rotation: three axes, then the joint targets' error."""
    figure = import_module("matplotlib.figure").Figure(figsize=(14, 6), layout="constrained")
    rows = figure.subplots(2, 4, sharex=True)
    for (name, pick), (colour, width) in zip(picks.items(), _LINES):
        poses = torch.stack([*map(torch.stack, (pick.commanded, pick.reached, pick.targeted))])
        seconds = np.arange(1, poses.shape[1] + 1) / steps_per_s
        mm = 1e3 * poses[..., :3].numpy()
        degrees = [_turn_deg(poses[1, 0], series) for series in poses]
        misses = (mm[2] - mm[0], _turn_deg(poses[0], poses[2]))
        for row, (commanded, reached, _), miss in zip(rows, (mm, degrees), misses):
            for axes, wanted, got in zip(row, commanded.T, reached.T):
                axes.plot(seconds, wanted, ":", color=colour, lw=width, label=f"{name}, commanded")
                axes.plot(seconds, got, color=colour, lw=width, label=f"{name}, reached")
            row[3].semilogy(seconds, np.linalg.norm(miss, axis=1), ".", color=colour)
    for row, kind, unit in zip(rows, ("position along", "turn about"), ("mm", "deg")):
        for axes, title in zip(row, (*(f"{kind} {a}" for a in "xyz"), "error of joint targets")):
            axes.set(title=f"{title} ({unit})", xlabel="time (s)" if unit == "deg" else "")
    figure.legend(handles=rows[0, 0].lines, loc="outside lower center", ncols=4)
    figure.suptitle("The hand in the first pick, in the base link's frame")
    figure.savefig(path)


def save_video(picks: dict[str, Pick], steps_per_s: int, path: Path) -> None:
    """The picks side by side, in real time, each with its name."""
    image, draw = import_module("PIL.Image"), import_module("PIL.ImageDraw")
    with import_module("imageio.v2").get_writer(path, fps=steps_per_s) as writer:
        for views in zip(*(pick.frames for pick in picks.values())):
            frame = image.fromarray(torch.cat(views, dim=1).numpy())
            for column, name in enumerate(picks):
                corner = (column * views[0].shape[1] + 8, 8)
                draw.Draw(frame).text(corner, name, stroke_width=2, stroke_fill="black")
            writer.append_data(np.asarray(frame))


def _turn_deg(start: Tensor, end: Tensor) -> Any:
    """The rotation vectors ``(..., 3)`` between poses ``(..., 7)``, in base axes."""
    rotation = import_module("scipy.spatial.transform").Rotation  # ManiSkill brings it.
    before, after = (rotation.from_quat(pose[..., [4, 5, 6, 3]].numpy()) for pose in (start, end))
    return (after * before.inv()).as_rotvec(degrees=True)
