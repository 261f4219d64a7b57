"""Runs in a tool's venv: `python -m dump_tools._worker TOOL JOB.json`."""

import importlib
import json
import sys
from pathlib import Path

from conformance_targets import Job

if __name__ == "__main__":
    tool, job = sys.argv[1:]
    importlib.import_module(f"dump_tools.{tool}").dump(Job(**json.loads(Path(job).read_text())))
