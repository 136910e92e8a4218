"""Runs a test in a process of its own, since an allocator that is installed stays so."""

import functools
import importlib
import multiprocessing
import sys
import traceback

import pytest

# Each process is forked from one that has imported these, which saves seconds.
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "tidegate.torch"])


def _run(module, name, arguments, parent):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        if (emulated_gpu := sys.modules.get("emulated_gpu")) is not None:
            races = emulated_gpu.take_races()
            assert not races, "\n".join(races)
    except BaseException:
        parent.send(traceback.format_exc())
    else:
        parent.send(None)


def isolated(test):
    """The test's arguments are pickled. On the emulated GPU, a race fails it."""

    @functools.wraps(test)
    def in_new_process(**arguments):
        results, sender = _server.Pipe(duplex=False)
        child = _server.Process(
            target=_run, args=(test.__module__, test.__name__, arguments, sender)
        )
        child.start()
        sender.close()
        try:
            failure = results.recv() if results.poll(timeout=1200) else "it never ended"
        except EOFError:
            child.join()
            failure = f"its process ended with status {child.exitcode}"
        finally:
            child.kill()
            child.join()
        if failure is not None:
            pytest.fail(failure, pytrace=False)

    return in_new_process
