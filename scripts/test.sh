#!/usr/bin/env bash
# Sets up .venv with the test tools and runs pytest. Arguments are passed on to it.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
source "${VENV:-.venv}/bin/activate"
unset PYTHONDONTWRITEBYTECODE # many tests start a process, and each would compile the package again
exec python -m pytest -q --numprocesses 2 --dist worksteal "$@"
