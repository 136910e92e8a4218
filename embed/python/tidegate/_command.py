"""The `tidegate` command of the wheel: becomes the program that lies beside the library."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def main() -> NoReturn:
    program = Path(__file__).parent / "bin/tidegate"
    # The program unblocks them once it can turn them into an exit status.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
    try:
        os.execv(program, [str(program), *sys.argv[1:]])
    except OSError as error:
        sys.exit(
            f"tidegate: cannot run {program}: {error.strerror}. "
            "The wheel holds it; in a checkout, use `./dev run`."
        )
