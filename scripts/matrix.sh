#!/bin/sh
# Run the compatibility matrix and write its table. Arguments go to nox: -s oldest runs one cell.
set -eu
cd "$(dirname "$0")/.."
[ -x .nox/runner/bin/nox ] || {
    "${PYTHON:-python3}" -m venv .nox/runner
    .nox/runner/bin/pip install --quiet "nox[uv]"
}
# pyenv hides the versions that are not selected.
if command -v pyenv >/dev/null; then
    PYENV_VERSION=$(pyenv version-name):$(pyenv versions --bare | paste -sd: -)
    export PYENV_VERSION
fi
# uv installs no bytecode, and without any, each subprocess of a test compiles torch anew.
unset PYTHONDONTWRITEBYTECODE
# Results of an earlier run must not pass for this one's.
[ $# -gt 0 ] || rm -rf build/matrix
exec .nox/runner/bin/nox --error-on-missing-interpreters "$@"
