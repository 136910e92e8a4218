"""Runs and trains a tiny model of each architecture at its smallest budget, and compares the bits.

An architecture is left out only if the plain model cannot be made tiny, fails, or does not repeat
its own bits. Each runs in a process of its own, so that a crash counts against it alone.
"""

import argparse
import collections
import importlib
import multiprocessing
import os
import signal
import sys
import traceback
import warnings

import tidegate.torch
import tiny_diffusers
import tiny_transformers
import torch

LIBRARIES = {"transformers": (tiny_transformers, 60), "diffusers": (tiny_diffusers, 15)}
MOST_PARAMETERS = 30_000_000
SECONDS = 120
SAME, LEFT_OUT = 0, 3
DEVICE = "cuda" if "TIDEGATE_EMULATED_GPU" in os.environ else "cpu"


def seeded(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


def record(model, loss):
    with torch.no_grad():
        seen = [seeded(loss, model.eval())]
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    seen.append(seeded(loss, model.train()))
    seen[-1].backward()
    optimizer.step()
    with torch.no_grad():
        seen.append(seeded(loss, model.eval()))
    seen += [p.grad for p in model.parameters() if p.grad is not None]
    return [t.detach().cpu().numpy().tobytes() for t in (*seen, *model.state_dict().values())]


def plain_record(build, losses):
    """The way of calling that works, and what it gives."""
    with torch.device("meta"):
        shell = build()
    if sum(p.numel() for p in shell.parameters()) > MOST_PARAMETERS:
        raise ValueError("it is not tiny")
    for loss in losses(shell):
        try:
            expected = record(seeded(build).to(DEVICE), loss)
        except Exception:
            continue
        if record(seeded(build).to(DEVICE), loss) == expected:
            return loss, expected
    raise ValueError("the plain model does not run, or does not repeat its bits")


def offloaded_record(build, loss):
    """At the smallest budget, which the call and then the first pass of each kind may raise."""
    budget = 1
    for _ in range(5):
        model = seeded(build)
        try:
            handle = tidegate.torch.offload(model, budget, device=DEVICE)
            seen = record(model, loss)
        except tidegate.BudgetError as error:
            budget = error.smallest_budget
        else:
            assert handle.stats()["peak_device_bytes"] <= budget
            return seen
    raise AssertionError("no budget that the errors named has worked")


def compare(build, losses):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        import emulated_gpu

        emulated_gpu.set_granularity(4096)
    signal.signal(signal.SIGALRM, lambda *_: os._exit(LEFT_OUT))
    signal.alarm(SECONDS // 4)
    try:
        loss, expected = plain_record(build, losses)
    except Exception:
        os._exit(LEFT_OUT)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(SECONDS)
    try:
        assert offloaded_record(build, loss) == expected, "the bits differ"
        assert DEVICE == "cpu" or not (races := emulated_gpu.take_races()), races[0]
    except Exception:
        traceback.print_exc(limit=-4)
        os._exit(1)
    os._exit(SAME)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all")
    wanted = parser.parse_args().names
    warnings.simplefilter("ignore")
    for library in ("transformers", "diffusers"):
        sys.modules[library].logging.set_verbosity(50)
    # Once here, and not in each child.
    importlib.import_module("transformers.modeling_utils")
    torch.optim.SGD([torch.zeros(1)]).step()
    tidegate.torch._extension.load("pager")

    passed = True
    for library, (module, least) in LIBRARIES.items():
        by_status = collections.defaultdict(list)
        for name, arguments in module.architectures().items():
            if wanted and name not in wanted:
                continue
            child = multiprocessing.get_context("fork").Process(target=compare, args=arguments)
            child.start()
            child.join()
            by_status[child.exitcode].append(name)
            if child.exitcode not in (SAME, LEFT_OUT):
                print(f"{name} failed, with the status {child.exitcode}", flush=True)
        same, left_out = by_status.pop(SAME, []), by_status.pop(LEFT_OUT, [])
        failed = [name for names in by_status.values() for name in names]
        print(f"{library} on {DEVICE}: {len(same)} have the plain model's bits: {' '.join(same)}")
        print(
            f"{len(left_out)} are left out, and {len(failed)} fail: {' '.join(failed)}", flush=True
        )
        passed &= not failed and (bool(wanted) or len(same) >= least)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
