"""The one runtime of each device, and the clients that share it."""

import ctypes
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tidegate.torch
import torch
from devices import DEVICE
from safetensors.torch import save_file
from tidegate import _abi, _runtime
from tidegate._c import Pointer, api
from tidegate._runtime import runtime_of
from tidegate._tracer import Traced, open_tracer
from tidegate.torch._host_memory import release_freed_memory
from torch import nn

MIB = 1 << 20
RUNTIME = "host" if DEVICE.type == "cpu" else str(DEVICE)


def layers():
    """Eight weights of 1 MiB."""
    return nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8))).requires_grad_(False)


def call(model):
    return model(torch.ones(512, device=DEVICE)).cpu()


def pool_stats(runtime):
    stats = _abi.tg_memory_stats()
    api.tg_pool_stats(runtime, -1, ctypes.byref(stats))
    return stats


@pytest.fixture
def opened(monkeypatch):
    """The devices that runtimes are opened for, in a process that has none."""
    devices = []

    class Counted(_runtime.Runtime):
        def __init__(self, device, **options):
            devices.append(device)
            super().__init__(device, **options)

    monkeypatch.setattr(_runtime, "Runtime", Counted)
    monkeypatch.setattr(_runtime, "_shared", {})
    return devices


def test_threads_that_ask_at_once_get_one_runtime(opened):
    together = threading.Barrier(8)

    def ask(_):
        together.wait()
        return runtime_of("host")

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(ask, range(8)))) == 1
    assert opened == ["host"]


def test_a_traced_client_gets_a_runtime_apart():
    shared, tracer = runtime_of("host"), open_tracer(True)
    assert runtime_of("host", tracer) is not shared and runtime_of("host") is shared


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_even_if_the_parent_was_opening_one():
    parents = runtime_of("host")
    with _runtime._opening:
        if (child := os.fork()) == 0:
            status = 1
            try:
                own, address = runtime_of("host"), Pointer()
                api.tg_pool_allocate_sync(own, 64, ctypes.byref(address))
                status = int(own is parents or not address)
            finally:
                os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_offloaders_their_planners_and_the_optimizer_open_no_more_runtimes(opened, tmp_path):
    for _ in range(2):
        model = layers()
        model[0].requires_grad_(True)
        with tidegate.torch.offload(model, 7 * MIB, device=DEVICE, spill_dir=tmp_path):
            call(model).sum().backward()
            tidegate.torch.AdamW(model[0].parameters()).step()
    assert sorted(opened) == sorted({"host", RUNTIME})


def test_models_in_one_runtime_keep_their_own_budgets_and_figures(tmp_path):
    models, budgets = (layers(), layers()), (4 * MIB, 6 * MIB)
    expected = [model(torch.ones(512)) for model in models]
    limit = pool_stats(runtime_of(RUNTIME)).budget
    small, large = (
        tidegate.torch.offload(model, budget, device=DEVICE, spill_dir=tmp_path)
        for model, budget in zip(models, budgets, strict=True)
    )
    with small, large:
        for _ in range(3):
            torch.testing.assert_close([call(model) for model in models], expected)
        assert 0 < small.stats()["peak_device_bytes"] <= 4 * MIB
        assert 4 * MIB < large.stats()["peak_device_bytes"] <= 6 * MIB
        assert pool_stats(runtime_of(RUNTIME)).budget == limit
        small.remove()
        torch.testing.assert_close(call(models[1]), expected[1])


def test_removing_a_handle_gives_back_its_device_and_pinned_memory(opened, tmp_path):
    # The shared runtime stays open, and a tracer shows what it holds from the system.
    tracer = open_tracer(True)
    _runtime._shared[os.getpid(), RUNTIME] = runtime_of(RUNTIME, tracer)
    model = layers()
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    options = {"device": DEVICE, "checkpoint": tmp_path, "host_budget": 32 * MIB}
    handle = tidegate.torch.offload(model, 4 * MIB, **options)
    call(model), call(model)
    handle.remove()
    Traced(tracer).write_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    # On the host, weights are loaded straight from their files.
    for counter in ["device bytes"] if RUNTIME == "host" else ["device bytes", "pinned bytes"]:
        reserved = [event["args"]["reserved"] for event in events if event["name"] == counter]
        assert max(reserved) >= 2 * MIB and reserved[-1] == 0, counter


def test_releasing_freed_memory_trims_the_hosts_pool(opened):
    runtime, address = runtime_of("host"), Pointer()
    api.tg_pool_allocate_sync(runtime, 5 * MIB, ctypes.byref(address))
    api.tg_pool_free_sync(runtime, address)
    assert pool_stats(runtime).reserved == 6 * MIB
    release_freed_memory()
    assert pool_stats(runtime).reserved == 0
