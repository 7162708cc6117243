#!/bin/sh
# Install into .venv and run the demo. Arguments go to `ee-control demo`.
set -eu
cd "$(dirname "$0")/.."
scripts/install.sh maniskill
exec .venv/bin/ee-control demo "$@"
