"""What the tests of a total share. Each runs in a process of its own."""

import re
from pathlib import Path

import tidegate.torch
import torch
import torch.utils.checkpoint
from devices import DEVICE
from torch import nn

MIB = 1 << 20
#: A `Net` has 12.5 MiB of weights, and about as much in activations.
TOTAL = 16 * MIB
WIDTH, VOCABULARY = 256, 512


class Net(nn.Module):
    def __init__(self, depth=12, seed=0, width=WIDTH, checkpointing=False):
        super().__init__()
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        self.checkpointing = checkpointing
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 2 * width),
                nn.GELU(),
                nn.Dropout(0.1),
                nn.Linear(2 * width, width),
            )
            for _ in range(depth)
        )
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.05)

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            if self.checkpointing:
                x = x + torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            else:
                x = x + block(x)
        return self.head(x)


def offload(model, total=TOTAL, **options):
    return tidegate.torch.offload(model, total_budget=total, device=DEVICE, **options)


def tokens(step, length=128):
    generator = torch.Generator().manual_seed(step)
    return torch.randint(VOCABULARY, (length,), generator=generator).to(DEVICE)


def loss_of(model, step, length=128):
    torch.manual_seed(step)
    batch = tokens(step, length)
    return nn.functional.cross_entropy(model(batch), batch.roll(1))


def train(model, optimizer, steps, length=lambda step: 128):
    losses = []
    for step in steps:
        loss = loss_of(model, step, length(step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def bits(value):
    """Nested tensors as bytes, which take nothing of the total."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, list | tuple) else value


def state_of(model, optimizer):
    return bits([model.state_dict(), optimizer.state_dict()["state"]])


def assert_equal(actual, expected):
    """pytest would print megabytes."""
    if actual != expected:
        raise AssertionError("the results have other bits than the plain run's")


def assert_unchanged(use, build=Net, total=TOTAL, **options):
    """`use(model)` gives the same bits under the total, which is kept and is too small to idle."""
    expected = bits(use(build().to(DEVICE)))
    model = build()
    handle = offload(model, total, **options)
    assert_equal(bits(use(model)), expected)
    stats = handle.stats()
    assert total // 2 < stats["peak_total_bytes"] <= total
    assert stats["loaded_bytes"] > 0
    return handle


def peak_resident_bytes():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def growth_of(work):
    """By how much the process's peak exceeds what it had before the work."""
    Path("/proc/self/clear_refs").write_text("5")
    start = peak_resident_bytes()
    work()
    return peak_resident_bytes() - start
