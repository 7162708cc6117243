"""Runs as Markdown, for the terminal and for docs/benchmarks.md."""

from __future__ import annotations

import re
from pathlib import Path

from benchmarks import headline, levels, plot, results, targets
from benchmarks.tables import TIMES, cell, grouped, number, table
from benchmarks.workloads import EXPLORING, NEAR_REST, TITLES

_CHECKOUT = Path(__file__).resolve().parents[1]
PAGE, FOLDER = _CHECKOUT / "docs/benchmarks.md", _CHECKOUT / "benchmarks/results"
DEVICES = {"cpu": "CPU", "cuda": "GPU"}
_BLOCK = re.compile(r"(<!-- results: start -->\n).*(<!-- results: end -->)", re.DOTALL)
_DETAILED_ROWS = 4096
_SUMMARY_LEVELS = ("jacobian", "set_action", "env_step", "gradient")
_RATIO_LEVELS = ("per_env", "gradient", "rollout", "solve_ik", "threads", "startup")
_DETAILS = ("limit_violations", "first_call_s", "peak_bytes", "landed")


def stored_runs():
    return [results.load(p) for d in DEVICES if (p := FOLDER / f"step_{d}.json").exists()]


def publish():
    runs = stored_runs()
    page = _BLOCK.sub(
        lambda m: f"{m[1]}\n{summary(runs)}\n\n{m[2]}", PAGE.read_text(encoding="utf-8")
    )
    results.write_atomically(PAGE, page.encode())
    plot.draw(runs, FOLDER / "step.png")


def text(runs):
    blocks = list(_target_blocks(runs))
    for run in runs:
        blocks += [*_machine_blocks(run), *_run_blocks(run)]
    return "\n\n".join(blocks)


def summary(runs):
    """For the manual: the Panda's times and errors at the levels in daily use."""
    blocks = []
    for run in runs:
        kept = [
            {key: value for key, value in r.items() if key not in _DETAILS}
            for r in run["results"]
            if (r["status"], r["robot"], r["workload"]) == ("ok", "panda", NEAR_REST)
            and r["level"] in _SUMMARY_LEVELS
            and r["environments"] <= _DETAILED_ROWS
            and r["kind"] != "floor"
            and "-backend" not in r["contender"]
        ]
        blocks += [*_machine_blocks(run), *headline.blocks(run)]
        kept += [r for r in run["results"] if r["level"] == "collisions"]
        blocks += [*_run_blocks({**run, "results": kept}), *_ratio_blocks(run)]
        # A peer that is absent could be the fastest one.
        peers = [r for r in run["results"] if (r["kind"], r["robot"]) == ("peer", "panda")]
        if absent := [r for r in peers if r["status"] not in ("ok", "skipped")]:
            blocks += ["### Peers not measured", _absence_list(absent)]
    return "\n\n".join(blocks)


def failure(record):
    where = "{contender} ({level}, {robot}, {environments} environments)".format(**record)
    return f"{where}: {record['status']}. {record['reason']}"


def _target_blocks(runs):
    yield "## Targets"
    by_device = {run["device"]: run for run in runs}
    for device, name in DEVICES.items():
        header = [f"Panda, {name}", "Target", "Measured", "Measured while exploring"]
        rows = [
            [
                *(t.title, _wanted(t, device), _measured(t, by_device.get(device), NEAR_REST)),
                _measured(t, by_device.get(device), EXPLORING) if t.explores else "",
            ]
            for t in targets.TARGETS
            if getattr(t, device) is not None
        ]
        yield table(header, rows, numeric=False)


def _ratio_blocks(run):
    """The comparisons that the manual's tables of times do not show."""
    rows = [
        [t.title, _ratio(t, run, NEAR_REST), _ratio(t, run, EXPLORING) if t.explores else ""]
        for t in targets.TARGETS
        if t.level in _RATIO_LEVELS or t.sizes == range(1, 16)
    ]
    if rows := [row for row in rows if row[1]]:
        yield "### Other comparisons"
        yield "*Against* gives a speed-up. Each is at the batch size where ee_control does worst."
        yield table(["Panda", "Ratio", "While exploring"], rows, numeric=False)


def _ratio(target, run, workload):
    has_bound = getattr(target, run["device"]) is not None
    if not (found := has_bound and targets.outcome(target, run, workload)):
        return ""
    notes = [found.other] if target.other == targets.PEER else []
    notes += [f"at {found.environments:,}"] if target.sizes[1:] else []
    return f"{number(found.ratio)}{TIMES}" + (f" ({' '.join(notes)})" if notes else "")


def _wanted(target, device):
    bound = getattr(target, device)
    if target.at_most:
        return f"at most {bound}{TIMES}"
    return "no slower" if bound == 1 else f"{bound}{TIMES}"


def _measured(target, run, workload):
    if not (found := run and targets.outcome(target, run, workload)):
        return "not measured"
    measured = _ratio(target, run, workload)
    if workload != NEAR_REST and run["device"] == "cpu":  # It has no target there.
        return measured
    return f"{measured}: " + ("met" if found.met else "**not met**")


def _machine_blocks(run):
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    yield f"## {DEVICES[run['device']]} results"
    yield f"{run['hardware']}; CPU threads: {run['threads']}.\n{versions}.\n`{run['command']}`"
    if seconds := run.get("construction_seconds"):  # Only version 1 has no first calls.
        yield "Building a fused `Controller`: {cold:.2f} s, or {cached:.2f} s cached.".format(
            **seconds
        )


def _run_blocks(run):
    known = levels.discover()
    for name, records in grouped(run["results"], "level").items():
        yield f"### {known[name].title}"
        if name == "joints":
            yield _length_table(records)
            continue
        for group in grouped(records, "robot", "workload").values():
            yield from _level_blocks(known[name], group)
    batches = grouped(run["results"], "level", "robot", "workload")
    step = batches.get(("step", "panda", NEAR_REST), [])
    if max((r["environments"] for r in step if r["status"] == "ok"), default=0) > _DETAILED_ROWS:
        yield from ("### Controller.step per row", _per_row_table(step))
    if absent := [r for r in run["results"] if r["status"] != "ok"]:
        yield from ("### Not measured", _absence_list(absent))


def _time(record):
    return cell(record, "microseconds") if record["status"] == "ok" else record["status"]


def _level_blocks(level, records):
    ran = [r for r in records if r["status"] == "ok"]
    if not ran:
        return
    sizes = sorted({r["environments"] for r in ran})
    detailed = max([rows for rows in sizes if rows <= _DETAILED_ROWS], default=sizes[0])
    caption = "**{robot}**, {joints} joints".format(**ran[0])
    caption += f", {TITLES[ran[0]['workload']]}." if level.workloads[1:] else "."
    caption += " Microseconds per call, by environments." if level.timed else ""
    caption += f" The named columns are for {detailed:,}."
    for physics, group in grouped([r for r in ran if "physics" in r], "physics").items():
        caption += f"\nSimulator for {_sizes(group)}: {physics}."
    yield caption

    header = ["Contender", *(f"{rows:,}" for rows in sizes), f"Speed-up on {level.baseline}"]
    header += ["Steps per second", level.error, "Landed (%)", "Rows past limits"]
    header += ["Rows that penetrate", "Rows within the margin", "First call (s)", "Peak (MB)"]
    rows = []
    for name, own in grouped(records, "contender").items():
        by_size = {r["environments"]: r for r in own}
        times = [_time(by_size[size]) if size in by_size else "" for size in sizes]
        at = by_size.get(detailed, {})
        per_second = level.throughput and "microseconds" in at
        rows.append(
            [
                *(name, *times, cell(at, "speedup")),
                number(1e6 * detailed / at["microseconds"]) if per_second else "",
                *(cell(at, "error"), headline.landed(at), cell(at, "limit_violations")),
                *(cell(at, "penetrations"), cell(at, "intrusions")),
                number(first) if (first := max(r.get("first_call_s", 0) for r in own)) else "",
                f"{at['peak_bytes'] / 1e6:,.1f}" if "peak_bytes" in at else "",
            ]
        )
    yield table(header, rows)


def _per_row_table(records):
    large = [r for r in records if r["environments"] >= _DETAILED_ROWS and r["status"] == "ok"]
    rows = [
        [
            *(r["contender"], f"{r['environments']:,}"),
            cell(r, "microseconds", 1e3 / r["environments"]),
            cell(r, "peak_bytes", 1 / r["environments"]),
        ]
        for name in (targets.FUSED, "torch, accurate", "stock")
        for r in large
        if r["contender"] == name
    ]
    return table(["Contender", "Environments", "Nanoseconds per row", "Peak bytes per row"], rows)


def _length_table(records):
    header = [
        "Contender",
        "Workload",
        "Joints",
        "Environments",
        "Microseconds",
        "Nanoseconds per row and joint",
    ]
    header += ["Median error (mm)", "First call (s)", "Peak (MB)"]
    rows = [
        [
            *(r["contender"], TITLES[r["workload"]], str(r["joints"])),
            *(f"{r['environments']:,}", _time(r)),
            cell(r, "microseconds", 1e3 / r["environments"] / r["joints"]),
            *(cell(r, "error"), cell(r, "first_call_s"), cell(r, "peak_bytes", 1e-6)),
        ]
        for own in grouped(records, "contender").values()
        for r in own
    ]
    return table(header, rows)


def _sizes(records):
    return " / ".join(f"{rows:,}" for rows in sorted({r["environments"] for r in records}))


def _absence_list(records):
    """The tables say where. This says why."""
    lines = []
    for (status, reason), group in grouped(records, "status", "reason").items():
        names = ", ".join(
            f"`{n}`" for n in dict.fromkeys(r["contender"].split(",")[0] for r in group)
        )
        where = ", ".join(grouped(group, "level"))
        lines.append(f"- {names} ({where}): {status}. {reason}")
    return "\n".join(lines)
