"""Judge the joint-space way to a target on a robot's real meshes."""

import numpy as np

from benchmarks.reference import as_array

ROUNDING_M = 2e-5
"""Of float32 joints, and of Coal's distance query."""
_RAD_PER_SAMPLE, _FEWEST_SAMPLES = 0.05, 3


def intrusions(checker, starts, targets, obstacles, margin_m):
    """``(rows,)`` metres by which some pair, somewhere on the way, is nearer than both the margin
    and the start; and the ``(rows,)`` least distances on the way."""
    found = []
    for start, target in zip(as_array(starts), as_array(targets)):
        count = max(_FEWEST_SAMPLES, int(np.abs(target - start).max() / _RAD_PER_SAMPLE) + 1)
        way = np.linspace(start, target, count + 1)
        first, *later = (checker.distances(q, obstacles) for q in way)
        found.append(((np.minimum(first, margin_m) - later).max(), np.min(later)))
    return tuple(np.array(found).T)
