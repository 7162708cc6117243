#!/bin/sh
# Install into .venv and run the quick tests on all cores. Arguments go to pytest: -m slow runs the
# other tests, a path or -k runs all that it names, and -n 0 uses one process.
set -eu
cd "$(dirname "$0")/.."
scripts/install.sh test
exec .venv/bin/python -m pytest --quick --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
