"""Adds the library and the command to the wheel. ./dev builds them, with the pinned toolchain."""

import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def check_platform() -> None:
    """Refuses before any download. Windows could not even start ./dev to hear this from it."""
    system, machine, libc = platform.system(), platform.machine(), platform.libc_ver()[0]
    if (system, machine, libc) != ("Linux", "x86_64", "glibc") or sys.maxsize < 1 << 32:
        sys.exit(
            "tidegate needs a 64-bit Python on Linux on x86-64 with glibc (on Windows, use WSL); "
            f"this is a {sys.maxsize.bit_length() + 1}-bit Python on {system} on {machine} "
            f"{'with' if libc == 'glibc' else 'without'} glibc."
        )


class NativeFiles(BuildHookInterface):  # type: ignore[type-arg]  # Its parameters vary by version.
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        check_platform()
        if version == "editable":
            sys.exit(
                "tidegate has no editable install. Run `./dev bazel build //embed:libtidegate.so`, "
                "and set PYTHONPATH to embed/python and TIDEGATE_LIBRARY to that file."
            )
        # It is removed with this object, once the wheel is written.
        self._scratch = tempfile.TemporaryDirectory(prefix="tidegate-wheel.")
        files = Path(self._scratch.name, "files")
        # pip hides our output, so a question would wait for an answer that never comes.
        built = subprocess.run(
            ["bash", Path(self.root, "dev"), "wheel-files", files],
            # pip isolates this build through PYTHONPATH, which would break conda's own Python.
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        )
        if built.returncode != 0:
            sys.exit("tidegate: the library could not be built. The cause is above.")
        build_data["force_include"][str(files)] = "tidegate"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{built.stdout.strip()}"
