"""Time against batch size on log-log axes: a row of panels for each run."""

from __future__ import annotations

import io

from benchmarks import results

_LINES = {"ours": "-", "stock": "--", "peer": "-.", "floor": ":"}
_MARKERS = "os^v"
# Our steps over other libraries' Jacobians would only crowd the picture.
_LEFT_OUT = "-backend"


def draw(runs, path):
    """One panel for each of the first two levels of a run, on its first robot."""
    from matplotlib.figure import Figure

    rows = [_panels(run) for run in runs]
    columns = max(1, *map(len, rows))
    figure = Figure(figsize=(6.4 * columns, 6.4 * len(rows)), layout="constrained")
    colours = {}
    for row, (run, panels) in enumerate(zip(runs, rows)):
        for column, (title, lines) in enumerate(panels):
            axes = figure.add_subplot(len(rows), columns, row * columns + column + 1)
            _draw_panel(axes, lines, colours)
            axes.set_title(f"{title}\n{run['hardware']}", fontsize=11)
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:], dpi=110)
    results.write_atomically(path, image.getvalue())


def _panels(run):
    timed = [r for r in run["results"] if "microseconds" in r and _LEFT_OUT not in r["contender"]]
    panels = {}
    for r in timed:
        if r["robot"] == timed[0]["robot"]:
            lines = panels.setdefault(f"{r['level']}, {r['robot']}", {})
            lines.setdefault(r["contender"], []).append(r)
    return list(panels.items())[:2]


def _draw_panel(axes, lines, colours):
    """A family has one colour in every panel, and its variants differ by marker."""
    families = []
    for name, records in lines.items():
        family, kind = name.split(",")[0], records[0]["kind"]
        colour = "black" if kind == "floor" else colours.setdefault(family, f"C{len(colours)}")
        axes.loglog(
            [r["environments"] for r in records],
            [r["microseconds"] for r in records],
            _LINES[kind] + _MARKERS[families.count(family) % len(_MARKERS)],
            color=colour,
            label=name,
            linewidth=2.6 if family == "fused" else 1.2,
            markersize=7 if family == "fused" else 4,
        )
        families.append(family)
    sizes = sorted({r["environments"] for records in lines.values() for r in records})
    axes.set_xticks(sizes, [f"{rows:,}" for rows in sizes])
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Environments", ylabel="Microseconds per call (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.12), ncol=2, fontsize=9, frameon=False)
