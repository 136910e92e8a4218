"""Two ranks under totals equal two plain ranks. One pair of processes runs all cases."""

import contextlib
import pickle
import sys
from pathlib import Path

import pytest
import tidegate.torch
import torch
from devices import DEVICE
from ranks import RANKS, process_group, run_ranks
from totals import MIB, Net, assert_equal, bits, loss_of, offload

# They differ, and neither has room for all gradients beside a second bucket.
TOTALS = 16 * MIB, 20 * MIB
CASES = {
    "defaults": {},
    "bucket_view": {"gradient_as_bucket_view": True},
    "unused": {"find_unused_parameters": True},
}


def train(case, rank, total=None):
    # The ranks start apart, so DDP's first broadcast is a write that must be seen.
    model = Net(seed=rank)
    handle = offload(model, total) if total else None
    parallel = torch.nn.parallel.DistributedDataParallel(model.to(DEVICE), **CASES[case])
    kind = torch.optim.AdamW if case == "defaults" else tidegate.torch.AdamW
    optimizer = kind(model.parameters())
    for step in range(3):
        for last in False, True:
            with contextlib.nullcontext() if last else parallel.no_sync():
                loss_of(parallel, 4 * step + 2 * last + rank, length=32).backward()
        optimizer.step()
        optimizer.zero_grad()
    return bits(model.state_dict()), handle and handle.stats()


def run_rank(rank, directory):
    with process_group(rank, directory):
        plain = {case: train(case, rank)[0] for case in CASES}
        for case in CASES:
            results = plain[case], *train(case, rank, TOTALS[rank])
            (directory / f"{case}.{rank}").write_bytes(pickle.dumps(results))


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_ranks(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("rank", range(RANKS))
def test_ranks_under_totals_equal_plain_ranks(results, case, rank):
    plain, paged, stats = pickle.loads((results / f"{case}.{rank}").read_bytes())
    assert_equal(paged, plain)
    assert stats["peak_total_bytes"] <= TOTALS[rank] < stats["loaded_bytes"]


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]))
