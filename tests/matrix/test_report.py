import json

from tests.matrix import report
from tests.matrix.cells import CELLS, DEFAULT


def test_the_docs_show_the_stored_results():
    results, page = json.loads(report.RESULTS.read_text()), report.PAGE.read_text(encoding="utf-8")
    assert [cell["name"] for cell in results["cells"]] == [cell.name for cell in CELLS]
    assert report.with_table(page, results) == page


def test_a_cell_that_failed_or_did_not_run_says_so(tmp_path):
    (tmp_path / "junit.xml").write_text(
        '<testsuites><testsuite tests="9" failures="1" errors="1" skipped="3"/></testsuites>'
    )
    result = {"status": "failed", "counts": report.read_counts(tmp_path / "junit.xml")}
    (tmp_path / "oldest.json").write_text(json.dumps(result))
    first, *others = report.table(report.collect(tmp_path)).splitlines()[2:]
    assert first.endswith("**failed**: 4 passed, 2 failed, 3 skipped |")
    assert ["**not run**" in row for row in others] == [True] * (len(CELLS) - 1)


def test_a_cell_must_really_have_the_versions_that_it_names():
    versions = {"python": "3.11.7", "torch": "2.13.0+cpu", "numpy": "2.4.6", "gymnasium": "1.4.0"}
    assert report.wrong_versions(DEFAULT, {**versions, "mani-skill": "3.0.1"}) == []
    assert report.wrong_versions(DEFAULT, {**versions, "mani-skill": "3.0.10"}) == [
        "mani-skill is 3.0.10, not 3.0.1"
    ]
