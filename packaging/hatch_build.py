"""Adds the native files to the wheel. ./dev builds them, with the pinned toolchain."""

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
    bits = sys.maxsize.bit_length() + 1
    system, machine, (libc, version) = platform.system(), platform.machine(), platform.libc_ver()
    right_kind = (bits, system, machine, libc) == (64, "Linux", "x86_64", "glibc")
    # OLDEST_SYSTEM in scripts/bundle.sh. On an older one the build fails late, and less clearly.
    if not right_kind or [int(part) for part in version.split(".")[:2]] < [2, 35]:
        sys.exit(
            "tidegate needs a 64-bit Python on Linux on x86-64 with glibc 2.35 or later, as in "
            f"Debian 12 and Ubuntu 22.04 (on Windows, use WSL); this is a {bits}-bit Python on "
            f"{system} on {machine} with {f'glibc {version}' if libc == 'glibc' else 'no glibc'}."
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
        # Popen, since run() would kill it on Ctrl-C, before it has cleaned up.
        with subprocess.Popen(
            ["bash", Path(self.root, "dev"), "wheel-files", files],
            # pip isolates this build through PYTHONPATH, which would break conda's own Python.
            env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        ) as built:
            tag = built.communicate()[0].strip()
        if built.returncode != 0:
            sys.exit("tidegate: the library could not be built. The cause is above.")
        build_data["force_include"][str(files)] = "tidegate"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{tag}"
