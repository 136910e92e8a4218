"""Runs each scenario of torch_scenarios.py on Tidegate's pool and on PyTorch's own allocator.

A scenario passes if it ends on both with the same results. One that fails on PyTorch's allocator
too cannot run on this machine. It needs the tidegate package on the module path. The exit status is
77 if PyTorch finds no GPU.
"""

import argparse
import json
import multiprocessing
import os
import sys
import time
import traceback
from pathlib import Path

CANNOT_RUN = 77
# cuBLAS repeats its bits only with this, and reads it when it starts.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

try:
    import torch
except ImportError as error:
    print(f"{sys.executable} cannot import PyTorch ({error}). Set PYTHON to one that can.")
    sys.exit(CANNOT_RUN)

from torch_scenarios import SCENARIOS, Allocator  # noqa: E402


def serve(connection, on_pool):
    """Runs the scenarios that it is sent, and answers (error, results) for each."""
    allocator = Allocator(on_pool)
    while (name := connection.recv()) is not None:
        try:
            scenario = SCENARIOS[name]
            if not scenario.installs:
                allocator.install()
            connection.send((None, scenario.run(allocator)))
        except Exception:
            connection.send((traceback.format_exc(), None))


class Worker:
    """One allocator's process. Starting it takes seconds, so it serves until a scenario fails."""

    def __init__(self, on_pool):
        self.on_pool = on_pool
        self.process = None

    def begin(self, name):
        if self.process is None:
            spawn = multiprocessing.get_context("spawn")
            self.connection, theirs = spawn.Pipe()
            self.process = spawn.Process(target=serve, args=(theirs, self.on_pool))
            self.process.start()
            theirs.close()
        self.connection.send(name)

    def outcome(self, deadline):
        try:
            if self.connection.poll(max(0, deadline - time.monotonic())):
                error, results = self.connection.recv()
            else:
                error, results = "it passed its time limit", None
        except (EOFError, ConnectionError):
            self.process.join()
            error, results = f"its process ended with status {self.process.exitcode}", None
        # After an error the device, or a capture, may be in any state.
        if error is not None:
            self.kill()
        return error, results

    def end(self, deadline):
        """Lets the interpreter exit with its tensors alive, and returns the error if that fails."""
        if self.process is None:
            return None
        self.connection.send(None)
        self.process.join(max(0, deadline - time.monotonic()))
        status = self.process.exitcode
        self.kill()
        if status is None:
            return "its process hung at exit"
        return f"its process exited with status {status}" if status != 0 else None

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.process = None


def judge(name, ours, theirs, limit):
    """Returns the scenario's status, and the reason unless it passed."""
    scenario = SCENARIOS[name]
    if reason := scenario.lacks():
        return "could not run", reason
    deadline = time.monotonic() + limit
    for worker in ours, theirs:
        worker.begin(name)
    (error, actual), (their_error, expected) = ours.outcome(deadline), theirs.outcome(deadline)
    if scenario.installs:
        error = error or ours.end(deadline)
        theirs.kill()
    if their_error:
        return "could not run", f"on PyTorch's own allocator, {their_error}"
    if error:
        return "failed", error
    try:
        torch.testing.assert_close(
            actual, expected, rtol=scenario.tolerance, atol=scenario.tolerance
        )
    except AssertionError as difference:
        return "failed", f"{difference}\nThe pool gave {actual}, and PyTorch {expected}"
    return "passed", None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=", ".join(SCENARIOS))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument("--limit", type=float, default=70, help="seconds for each (%(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(SCENARIOS):
        parser.error(f"there is no scenario {', '.join(sorted(unknown))}. --help lists them")

    results = {}

    def note(name, status, reason, start):
        seconds = round(time.monotonic() - start, 1)
        print(f"{name}: {status} ({seconds} s)" + (f": {reason}" if reason else ""), flush=True)
        results[name] = {"status": status, "seconds": seconds}
        if reason:
            results[name]["reason"] = reason[-600:]
        # After each scenario, so that a run that is cut short keeps what it found.
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")

    shared = Worker(on_pool=True), Worker(on_pool=False)
    try:
        for name in arguments.names or SCENARIOS:
            start = time.monotonic()
            workers = (Worker(True), Worker(False)) if SCENARIOS[name].installs else shared
            note(name, *judge(name, *workers, arguments.limit), start)
        if shared[0].process is not None:
            start = time.monotonic()
            error = shared[0].end(start + arguments.limit)
            note("exit", "failed" if error else "passed", error, start)
        shared[1].end(time.monotonic() + arguments.limit)
    finally:
        for process in multiprocessing.active_children():
            process.kill()

    statuses = {result["status"] for result in results.values()}
    if "failed" in statuses:
        sys.exit(1)
    if not torch.cuda.is_available():
        print(f"PyTorch {torch.__version__} finds no GPU.")
    if "passed" not in statuses or not torch.cuda.is_available():
        sys.exit(CANNOT_RUN)


if __name__ == "__main__":
    main()
