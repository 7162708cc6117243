name: Compatibility matrix

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  list:
    runs-on: ubuntu-24.04
    outputs:
      cells: ${{ steps.cells.outputs.cells }}
    steps:
      - uses: actions/checkout@v4
      - id: cells
        run: |
          python3 - >> "$GITHUB_OUTPUT" <<'PYTHON'
          import json
          from tests.matrix.cells import CELLS
          print("cells=" + json.dumps([{"name": c.name, "python": c.python} for c in CELLS]))
          PYTHON

  cell:
    needs: list
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.list.outputs.cells) }}
    name: ${{ matrix.cell.name }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.cell.python }}
      - run: sudo apt-get update && sudo apt-get install --yes mesa-vulkan-drivers libgl1
      - run: scripts/matrix.sh -s "$CELL"
        env:
          CELL: ${{ matrix.cell.name }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: cell-${{ matrix.cell.name }}
          path: build/matrix/*.json

  report:
    needs: cell
    if: always()
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          pattern: cell-*
          merge-multiple: true
          path: build/matrix
      - run: scripts/matrix.sh -s report && cat docs/compatibility.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        with:
          name: results
          path: tests/matrix/results.json
