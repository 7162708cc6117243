"""From the cells' results to ``results.json``, and from that to the table in the docs."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

from tests.matrix.cells import CELLS

FORMAT_VERSION = 1
RESULTS = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[2] / "docs" / "compatibility.md"
COLUMNS = {
    "python": "Python",
    "torch": "torch",
    "numpy": "NumPy",
    "gymnasium": "Gymnasium",
    "mani-skill": "ManiSkill",
    "pytorch-kinematics": "pytorch-kinematics",
    "fast-kinematics": "fast_kinematics",
}


def wrong_versions(cell, versions):
    """Where what is installed is not what the cell names."""
    return [
        f"{package} is {versions.get(package)}, not {pin}"
        for package, pin in {"python": cell.python, **cell.pins}.items()
        if not re.match(re.escape(pin) + r"($|[.+])", versions.get(package) or "")
    ]


def read_counts(junit_file):
    suite = ElementTree.parse(junit_file).find("testsuite")
    failed, skipped = (
        int(suite.get("failures")) + int(suite.get("errors")),
        int(suite.get("skipped")),
    )
    return {
        "passed": int(suite.get("tests")) - failed - skipped,
        "failed": failed,
        "skipped": skipped,
    }


def collect(folder):
    """One entry for every cell, whether or not ``folder`` has a result for it."""
    cells = []
    for cell in CELLS:
        path = Path(folder, f"{cell.name}.json")
        absent = {"status": "not run", "reason": "not selected"}
        cells.append(
            {"name": cell.name, **(json.loads(path.read_text()) if path.exists() else absent)}
        )
    return {"format_version": FORMAT_VERSION, "cells": cells}


def table(results):
    rows = [["Cell", *COLUMNS.values(), "Result"], ["---"] * (len(COLUMNS) + 2)]
    for cell in results["cells"]:
        counts = ", ".join(f"{n} {kind}" for kind, n in cell.get("counts", {}).items() if n)
        detail = cell.get("reason") or counts
        outcome = detail if cell["status"] == "passed" else f"**{cell['status']}**: {detail}"
        versions = (cell.get("versions", {}).get(package) or "" for package in COLUMNS)
        rows.append([cell["name"], *versions, outcome])
    return "".join("| " + " | ".join(map(_escaped, row)) + " |\n" for row in rows)


def _escaped(text):
    return re.sub(r"([|<>])", r"\\\1", " ".join(text.split()))


def with_table(page, results):
    before, rest = page.split("<!-- matrix -->\n")
    after = rest.split("<!-- /matrix -->\n")[1]
    return f"{before}<!-- matrix -->\n{table(results)}<!-- /matrix -->\n{after}"


def publish(folder):
    RESULTS.write_text(json.dumps(collect(folder), indent=1) + "\n")
    page = with_table(PAGE.read_text(encoding="utf-8"), json.loads(RESULTS.read_text()))
    PAGE.write_text(page, encoding="utf-8")
