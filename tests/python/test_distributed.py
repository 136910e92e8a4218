"""Two offloaded ranks on gloo equal two plain ranks, bit for bit.

Starting a rank costs more than training, so one pair of processes runs this file for all cases.
"""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import tidegate.torch
import torch
from devices import DEVICE, use_small_granules
from ranks import process_group, run_ranks
from torch import nn

WIDTH, BLOCKS, STEPS = 256, 10, 3
SIZE = BLOCKS * WIDTH * WIDTH * 4
# The ranks differ, so that they do not follow the same plan.
BUDGETS = (SIZE * 2 // 5, SIZE * 3 // 5)


class Case(NamedTuple):
    trainable: str
    frozen_base: bool = False
    micro_batches: int = 1
    gradient_as_bucket_view: bool = False


CASES = {
    "home": Case("home"),
    "home-no_sync": Case("home", micro_batches=2),
    "home-bucket_view": Case("home", micro_batches=2, gradient_as_bucket_view=True),
    "device": Case("device", frozen_base=True),
    "device-no_sync": Case("device", frozen_base=True, micro_batches=2),
}


def train(case, rank, budget=None):
    # The ranks start apart, so DDP's first broadcast is a write that must be seen.
    torch.manual_seed(rank)
    model = nn.Sequential(
        *(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True))
            for _ in range(BLOCKS)
        )
    )
    for block in model:
        block[0].requires_grad_(not case.frozen_base)
    if budget:
        handle = tidegate.torch.offload(model, budget, device=DEVICE, trainable=case.trainable)
    else:
        model.to(DEVICE)
    parallel = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=case.gradient_as_bucket_view
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    data = torch.Generator().manual_seed(100 + rank)
    outputs = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        for remaining in reversed(range(case.micro_batches)):
            with parallel.no_sync() if remaining else contextlib.nullcontext():
                output = parallel(torch.randn(8, WIDTH, generator=data).to(DEVICE))
                output.square().mean().backward()
            outputs.append(output.detach())
        optimizer.step()
    # This reads the running statistics, which DDP overwrites with those of rank 0.
    with torch.no_grad():
        outputs.append(parallel.eval()(torch.randn(8, WIDTH, generator=data).to(DEVICE)))

    tensors = {
        "outputs": torch.stack(outputs).cpu(),
        "state": {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()},
        "gradients": {
            n: p.grad.to("cpu", copy=True) for n, p in model.named_parameters() if p.requires_grad
        },
    }
    return {"tensors": tensors, "stats": handle.stats() if budget else None}


def run_rank(rank, directory):
    torch.set_num_threads(1)
    use_small_granules()
    with process_group(rank, directory):
        for name, case in CASES.items():
            results = train(case, rank), train(case, rank, BUDGETS[rank])
            torch.save(results, directory / f"{name}.{rank}")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", CASES)
def test_offloaded_ranks_equal_plain_ranks(results, name):
    ranks = []
    for rank, budget in enumerate(BUDGETS):
        plain, offloaded = torch.load(results / f"{name}.{rank}")
        torch.testing.assert_close(offloaded["tensors"], plain["tensors"], rtol=0, atol=0)
        assert 0 < offloaded["stats"]["peak_device_bytes"] <= budget
        assert offloaded["stats"]["loaded_bytes"] > STEPS * (SIZE - budget)
        ranks.append(offloaded["tensors"])

    # They saw different data, and agree on the gradients.
    assert not torch.equal(ranks[0]["outputs"], ranks[1]["outputs"])
    torch.testing.assert_close(ranks[0]["gradients"], ranks[1]["gradients"], rtol=0, atol=0)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
