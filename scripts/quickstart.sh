#!/usr/bin/env bash
# Sets up .venv and trains a first model into runs/quickstart. Arguments are passed on as settings.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=
if nvidia-smi -L >/dev/null 2>&1; then extras=cuda; fi
scripts/setup.sh "$extras"
exec "${VENV:-.venv}/bin/jaxllm" train quickstart "$@"
