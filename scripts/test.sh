#!/bin/sh
# Install into .venv and run the tests. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
scripts/install.sh test
exec .venv/bin/python -m pytest "$@"
