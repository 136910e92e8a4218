"""The random programs of test_random_programs.py, under a total that other tensors keep full."""

import os

import pytest
import torch
from devices import DEVICE
from isolation import isolated
from totals import MIB, offload

PROGRAMS = int(os.environ.get("TIDEGATE_STRESS_MODEL_PROGRAMS", "24"))
IN_A_PROCESS = 25


@pytest.mark.parametrize("first", range(0, PROGRAMS, IN_A_PROCESS))
@isolated
def test_random_programs_under_a_total(first):
    from test_random_programs import compare

    torch.set_num_threads(1)
    handles = []

    def under_a_total(model, budget, host_budget, **_):
        # The weights that are exported have to fit the budget together.
        handles.append(offload(model, 16 * MIB, budget=8 * budget, host_budget=host_budget))
        return handles[-1]

    def crowd_out():
        for tensor in [torch.empty(MIB // 4, device=DEVICE) for _ in range(16)]:
            tensor.zero_()

    for seed in range(first, min(first + IN_A_PROCESS, PROGRAMS)):
        compare(seed, under_a_total, between=crowd_out)
        assert handles[-1].stats()["peak_total_bytes"] <= 16 * MIB
        handles[-1].remove()
    assert sum(handle.stats()["loaded_bytes"] for handle in handles) > 16 * MIB
