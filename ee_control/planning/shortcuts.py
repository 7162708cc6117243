"""Shorten ways through joint space. Every line of a result has been checked as it stands.

A *way* is ``(K, N)`` corners, padded with the last.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from ee_control.planning.search import IsClear, lengths

_PULLS_BEFORE, _PULLS_AFTER = 2, 2


def shortened(is_clear: IsClear, rows: Tensor, ways: Tensor, seed: int) -> Tensor:
    """For ``(R,)`` rows and their ``(R, K, N)`` ways."""
    random = np.random.default_rng(seed)
    ways = _skipping(is_clear, rows, without_repeats(ways))
    ways = _pulled(is_clear, rows, ways, random, _PULLS_BEFORE)
    ways = _with_cut_corners(is_clear, rows, _skipping(is_clear, rows, ways))
    return _skipping(is_clear, rows, _pulled(is_clear, rows, ways, random, _PULLS_AFTER))


def without_repeats(ways: Tensor) -> Tensor:
    is_new = torch.nn.functional.pad((ways[:, 1:] != ways[:, :-1]).any(2), (1, 0), value=True)
    return _only(ways, is_new)


def _only(ways: Tensor, is_kept: Tensor) -> Tensor:
    places = is_kept.cumsum(1) - 1
    kept = ways[:, -1:].repeat(1, max(int(places.max()), 1) + 1, 1)
    kept[is_kept.nonzero()[:, 0], places[is_kept]] = ways[is_kept]
    return kept


def _ends(ways: Tensor) -> Tensor:
    """``(R,)`` the index of each way's last corner."""
    moves = (ways[:, 1:] != ways[:, :-1]).any(2)
    return (moves * torch.arange(1, ways.shape[1], device=ways.device)).amax(1)


def _skipping(is_clear: IsClear, rows: Tensor, ways: Tensor) -> Tensor:
    """From each corner, straight to a far one that it can see: the last, or ever nearer ones."""
    ends, is_kept = _ends(ways), torch.zeros_like(ways[..., 0], dtype=torch.bool)
    own, is_kept[:, 0] = torch.arange(len(ways), device=ways.device), True
    here, there = torch.zeros_like(ends), ends.clone()
    while len(own := own[here[own] < ends[own]]):
        passes = there[own] == here[own] + 1
        asked = own[~passes]
        passes[~passes] = is_clear(rows[asked], ways[asked, here[asked]], ways[asked, there[asked]])
        moved = own[passes]
        is_kept[moved, there[moved]], here[moved] = True, there[moved]
        nearer = here[own] + (2 * (there[own] - here[own]) // 3).clamp(min=1)
        there[own] = torch.where(passes, ends[own], nearer)
    return _only(ways, is_kept)


def _pulled(
    is_clear: IsClear, rows: Tensor, ways: Tensor, random: np.random.Generator, rounds: int
) -> Tensor:
    """Pull each corner toward the line between its neighbours: as a whole, and in turn by some of
    its joints, which lets it slide along what holds it."""
    ways, places = ways.clone(), torch.arange(ways.shape[1], device=ways.device)
    is_inner = (places > 0) & (places < _ends(ways)[:, None])
    shares = torch.full_like(ways[..., 0], 0.5)
    for turn in range(2 * rounds):
        own, at = (is_inner & (places % 2 != turn % 2)).nonzero(as_tuple=True)
        before, corner, after = (ways[own, at + step] for step in (-1, 0, 1))
        first, second = lengths(corner - before)[:, None], lengths(after - corner)[:, None]
        aim = before + first / (first + second) * (after - before)
        joints = ways.new_tensor((random.random(ways.shape[2]) < 0.5).tolist())
        pull = joints if turn // 2 % 2 else shares[own, at, None]
        moved = corner + pull * (aim - corner)
        passes = lengths(moved - before) + lengths(after - moved) < (first + second)[:, 0]
        for a, b in ((before, moved), (moved, after)):
            passes[passes.clone()] = is_clear(rows[own[passes]], a[passes], b[passes])
        ways[own[passes], at[passes]] = moved[passes]
        if not turn // 2 % 2:
            shares[own[~passes], at[~passes]] *= 0.4
    return ways


def _with_cut_corners(is_clear: IsClear, rows: Tensor, ways: Tensor) -> Tensor:
    """Two corners for each, a third of the way to its neighbours, where the line between is clear.
    The rest of those lines was clear already."""
    places = torch.arange(ways.shape[1], device=ways.device)
    own, at = ((places > 0) & (places < _ends(ways)[:, None])).nonzero(as_tuple=True)
    doubled, corners = ways[:, :, None].repeat(1, 1, 2, 1), ways[own, at]
    for share in (0.4, 0.15):
        cut = torch.stack([corners + share * (ways[own, at + x] - corners) for x in (-1, 1)], dim=1)
        passes = is_clear(rows[own], cut[:, 0], cut[:, 1])
        doubled[own[passes], at[passes]] = cut[passes]
        own, at, corners = own[~passes], at[~passes], corners[~passes]
    return without_repeats(doubled.flatten(1, 2))
