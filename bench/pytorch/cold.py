"""What the benchmarks need to start cold: a new process, no cached files, and a reset peak."""

import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


def in_new_process(function: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def evict(*folders: Path) -> None:
    """Takes their files out of the page cache."""
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def figure(file: str, name: str) -> int:
    """One of this process's, from a file in /proc/self."""
    found = re.search(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.MULTILINE)
    assert found is not None
    return int(found[1])


def peak() -> int:
    """VmHWM, in bytes."""
    return figure("status", "VmHWM") << 10


def reset_peak() -> int:
    """Resets it to the present, which it returns."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def quieten() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
