"""The device of this run of the tests. `./dev pytest` makes one run for each."""

import os
import subprocess
import sys
import textwrap

import torch

EMULATED = "TIDEGATE_EMULATED_GPU" in os.environ
DEVICE = torch.device("cuda:0" if EMULATED else "cpu")


def use_small_granules():
    """Lets the tests' tiny models be offloaded, as they are on the CPU, in units of a page."""
    if EMULATED:
        import emulated_gpu

        emulated_gpu.set_granularity(4096)


def run_python(code, *arguments, **variables):
    """Runs `code` in a new process on this device, with these environment variables as well."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
