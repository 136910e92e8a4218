"""Runs and trains a tiny model of each architecture at its smallest budget, and compares the bits.

Each is also saved, and must load through from_pretrained() as it does through its own library.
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
import tempfile
import traceback
import warnings

import tidegate.torch
import tiny_diffusers
import tiny_transformers
import torch

LIBRARIES = {"transformers": (tiny_transformers, 60), "diffusers": (tiny_diffusers, 15)}
MOST_PARAMETERS = 30_000_000
SECONDS = 120
SAME, LEFT_OUT, NOT_LOADED = 0, 3, 4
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


def offloaded_record(offload, loss):
    """At the smallest budget, which the call and then the first pass of each kind may raise."""
    budget = 1
    for _ in range(5):
        try:
            model = offload(budget)
            seen = record(model, loss)
        except tidegate.BudgetError as error:
            budget = error.smallest_budget
        else:
            assert tidegate.torch.handle_of(model).stats()["peak_device_bytes"] <= budget
            return seen
    raise AssertionError("no budget that the errors named has worked")


def compare_built(build, loss, expected):
    def offload(budget):
        model = seeded(build)
        tidegate.torch.offload(model, budget, device=DEVICE)
        return model

    assert offloaded_record(offload, loss) == expected, "the bits differ"


def compare_loaded(build, loss, folder):
    """Returns False if the model's own library cannot save it, load it and run it."""
    model = seeded(build)
    try:
        model.save_pretrained(folder)
        expected = record(seeded(type(model).from_pretrained, folder).to(DEVICE), loss)
    except Exception:
        return False

    def load(budget):
        torch.manual_seed(0)
        return tidegate.torch.from_pretrained(type(model), folder, budget=budget, device=DEVICE)

    assert offloaded_record(load, loss) == expected, "the bits differ after from_pretrained()"
    return True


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
        compare_built(build, loss, expected)
        with tempfile.TemporaryDirectory() as folder:
            loads = compare_loaded(build, loss, folder)
        assert DEVICE == "cpu" or not (races := emulated_gpu.take_races()), races[0]
    except Exception:
        traceback.print_exc(limit=-4)
        os._exit(1)
    os._exit(SAME if loads else NOT_LOADED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="by default, all")
    wanted = parser.parse_args().names
    warnings.simplefilter("ignore")
    for library in ("transformers", "diffusers"):
        sys.modules[library].logging.set_verbosity(50)
        sys.modules[library].logging.disable_progress_bar()
    # Even a tiny model's conversions then go to the disk.
    tidegate.torch._loading.LEAST_ALLOWANCE = 0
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
            if child.exitcode not in (SAME, LEFT_OUT, NOT_LOADED):
                print(f"{name} failed, with the status {child.exitcode}", flush=True)
        same, left_out = by_status.pop(SAME, []), by_status.pop(LEFT_OUT, [])
        not_loaded = by_status.pop(NOT_LOADED, [])
        failed = [name for names in by_status.values() for name in names]
        print(f"{library} on {DEVICE}: {len(same)} have the plain model's bits: {' '.join(same)}")
        print(f"so do {len(not_loaded)} that their library cannot load: {' '.join(not_loaded)}")
        print(
            f"{len(left_out)} are left out, and {len(failed)} fail: {' '.join(failed)}", flush=True
        )
        passed &= not failed and (bool(wanted) or len(same) >= least)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
