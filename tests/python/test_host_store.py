"""Where offloaded tensors live on the host: its limit, its mappings, and what a fork sees."""

import copy
import gc
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tidegate.torch
import torch
from devices import DEVICE
from isolation import isolated
from safetensors.torch import save_file
from tidegate.torch import _budget_residence, _options
from torch import nn

MIB = 1 << 20
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
without_cuda = pytest.mark.cpu("a forked child cannot use CUDA")


def layers(count=8, width=512):
    """By default, eight weights of 1 MiB."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


def from_checkpoint(offload, folder, count=8, width=512, **options):
    save_file(layers(count, width).state_dict(), folder / "model.safetensors")
    with torch.device("meta"):
        model = layers(count, width)
    return model, offload(model, checkpoint=folder, **options)


def backward(model):
    inputs = torch.arange(4.0 * model[0].in_features, device=DEVICE).sin().view(4, -1)
    model(inputs).square().sum().backward()


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def is_mapped(tensor):
    """Whether its memory is a file's."""
    lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    spans = [
        range(*(int(end, 16) for end in line[0].split("-"))) for line in lines if line[4] != "0"
    ]
    return any(tensor.data_ptr() in span for span in spans)


def anonymous_bytes():
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("RssAnon:") + 1]) << 10


class Child:
    """Forks at once, and runs `work` in the child at the end of the block."""

    def __init__(self, work):
        context = multiprocessing.get_context("fork")
        self._go = context.Event()
        self._process = context.Process(target=lambda: (self._go.wait(), work()))

    def __enter__(self):
        self._process.start()

    def __exit__(self, *_):
        self._go.set()
        self._process.join()
        assert self._process.exitcode == 0


@pytest.mark.parametrize("checkpoint", [False, True])
def test_mappings_do_not_grow_with_tensors(offload, tmp_path, checkpoint):
    def train(count):
        options = {"budget": "6MiB", "trainable": "home", "host_budget": 0}
        if checkpoint:
            (folder := tmp_path / str(count)).mkdir()
            model, _ = from_checkpoint(offload, folder, count, 16, **options)
        else:
            offload(model := layers(count, 16), **options)
        optimizer = tidegate.torch.AdamW(model.parameters())
        backward(model)
        optimizer.step()
        return model, optimizer

    kept = [train(2)]  # Starts the threads.
    before = mappings()
    kept.append(train(200))  # 1,600 homes.
    assert mappings() - before < 200


def test_removed_handles_keep_no_descriptors(offload):
    model, kept, counts = layers().requires_grad_(False), [], []
    for _ in range(4):
        with offload(model, "6MiB", host_budget="2MiB") as handle:
            model(torch.ones(512))
        kept.append(handle)
        gc.collect()
        counts.append(len(os.listdir("/proc/self/fd")))
    assert counts[-1] <= counts[0]
    assert kept[0].stats()["loaded_bytes"] > 0


@forks
@without_cuda
@pytest.mark.parametrize("host_budget", [0, "64MiB"])
@pytest.mark.parametrize("parent", ["trains", "removes"])
def test_a_forked_child_sees_the_values_at_the_fork(offload, host_budget, parent):
    model = layers().append(nn.BatchNorm1d(512))
    handle = offload(model, "6MiB", host_budget=host_budget, trainable="home")
    optimizer = tidegate.torch.AdamW(model.parameters())

    def step():
        optimizer.zero_grad(set_to_none=False)
        backward(model)
        optimizer.step()

    def snapshot():
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), *moments]
        return [tensor.numpy().tobytes() for tensor in tensors]

    def check():
        assert snapshot() == at_the_fork

    step()
    at_the_fork = snapshot()
    with Child(check):
        if parent == "trains":
            step(), step()
            assert all(map(bytes.__ne__, snapshot(), at_the_fork))
        else:
            handle.remove()
            model.zero_grad()
            optimizer.state.clear()
            gc.collect()


@forks
@without_cuda
def test_a_forked_child_cannot_change_its_parents_tensors(offload):
    model = layers()
    offload(model, "6MiB", trainable="home")
    backward(model)
    tensors = [model[3].weight.detach(), model[3].weight.grad]
    expected = copy.deepcopy(tensors)
    with Child(lambda: [tensor.numpy().fill(0) for tensor in tensors]):
        pass
    assert all(map(torch.equal, tensors, expected))


def test_host_budget_is_granted_once_to_homes_and_cache(offload, tmp_path):
    options = {"budget": "6MiB", "host_budget": "56MiB", "trainable": "home"}
    model, handle = from_checkpoint(offload, tmp_path, 40, **options)
    backward(model), backward(model)
    stats = handle.stats()
    # On a GPU, the gradients' staging comes once the limit has been reached.
    staging = 0 if DEVICE.type == "cpu" else 24 * MIB
    assert 48 * MIB < stats["host_bytes"] <= 56 * MIB + staging and stats["spilled_bytes"] > 0


@pytest.mark.gpu
def test_models_share_the_default_host_budget(offload, monkeypatch):
    monkeypatch.setattr(_options, "default_host_budget", lambda: 10 * MIB)
    models = layers(), layers()
    first, second = (offload(model, "6MiB", trainable="home").stats() for model in models)
    assert 9 * MIB < first["host_bytes"] + second["host_bytes"] <= 10 * MIB
    assert second["spilled_bytes"] > 0 == first["spilled_bytes"]


@pytest.mark.cpu("it starts a plain interpreter")
def test_the_default_host_budget_honours_the_container():
    # In a mount namespace of its own, the process finds a limit under either version of cgroups.
    contain = [
        *("unshare", "--map-root-user", "--mount", "sh", "-ec"),
        "mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir memory; "
        f"echo {2048 * MIB} | tee memory.max >memory/memory.limit_in_bytes; "
        'cd "$OLDPWD"; exec "$@"',
        "sh",
    ]
    try:
        subprocess.run([*contain, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("no mount namespace can be made here")
    program = (
        "from tidegate.torch._host_memory import *\n"
        "print(default_host_budget(), available_memory())"
    )
    output = subprocess.check_output([*contain, sys.executable, "-c", program])
    budget, available = map(int, output.split())
    assert budget == 1024 * MIB and 0 < available < 2048 * MIB


@pytest.mark.parametrize("available, stays", [(12 * MIB, True), (64 * MIB, False)])
def test_remove_leaves_mapped_what_would_not_fit(offload, tmp_path, monkeypatch, available, stays):
    monkeypatch.setattr(_budget_residence, "available_memory", lambda: available)
    model, handle = from_checkpoint(offload, tmp_path, budget="6MiB", trainable="home")
    handle.remove()
    assert is_mapped(model[0].weight) == stays
    assert torch.equal(model[0].weight, layers()[0].weight)


@pytest.mark.cpu("the measure would count the emulated GPU's memory")
@pytest.mark.parametrize("foreach", [False, True])
@isolated
def test_a_stock_optimizers_step_is_bounded(tmp_path, foreach):
    plain = layers(32)
    model, _ = from_checkpoint(tidegate.torch.offload, tmp_path, 32, budget="6MiB")
    for _ in range(2):
        for each in (plain, model):
            optimizer = torch.optim.SGD(each.parameters(), 0.1, foreach=foreach)
            backward(each)
            before = anonymous_bytes()
            optimizer.step()
            assert anonymous_bytes() - before < 8 * MIB
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
