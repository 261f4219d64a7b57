#!/usr/bin/env bash
# Installs quantscope and the locked development tools into .venv, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
.venv/bin/pip install --quiet --requirement requirements-dev.lock
.venv/bin/pip install --quiet --no-deps --editable .
# Many tests start a process, and each would compile the sources again where PYTHONDONTWRITEBYTECODE is set.
.venv/bin/python -m compileall -q quantscope
exec .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
