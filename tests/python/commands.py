"""Runs the `tidegate` command: the wheel's, or else the checkout's."""

import json
import subprocess
from pathlib import Path

import pytest
import tidegate


def run_command(*words, status=0):
    """Returns the command's JSON report, or its error if `status` is not 0."""
    wheel = Path(tidegate.__file__).parent / "bin/tidegate"
    program = wheel if wheel.exists() else Path(__file__).parents[2] / "bazel-bin/tools/tidegate"
    if not program.exists():
        pytest.skip("the command is not built: run ./dev build")
    done = subprocess.run(
        [program, *words, "--json", "--device=host"], capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout) if status == 0 else done.stderr
