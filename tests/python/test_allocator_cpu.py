"""The pool as PyTorch's CPU allocator."""

import multiprocessing
import threading

import numpy as np
import pytest
import torch
from isolation import isolated
from tidegate.torch import install_allocator

MIB = 1 << 20


def install(budget=None):
    return install_allocator(budget, devices=["cpu"])["cpu"]


def live(pool):
    return pool.stats()["live_bytes"]


@isolated
def test_tensors_are_in_the_pool_and_older_ones_are_not():
    older = torch.ones(MIB)
    pool = install()
    newer, empty = older + 1, torch.empty(0)
    assert live(pool) == newer.nbytes and newer.data_ptr() % 64 == 0
    empty.resize_(MIB)
    assert live(pool) == 8 * MIB and newer.eq(2).all()
    del older, newer, empty
    assert live(pool) == 0 and pool.stats()["peak_live_bytes"] >= 8 * MIB
    pool.trim()
    pool.reset_peaks()
    assert not any(pool.stats().values())


@isolated
def test_passing_the_budget_raises_pytorchs_error_and_loses_nothing():
    pool = install("16MiB")
    kept = torch.ones(2 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="CPU out of memory.*budget is 16 MiB"):
        torch.empty(3 * MIB)
    assert kept.sum() == 2 * MIB and pool.stats()["peak_reserved_bytes"] <= 16 * MIB


@isolated
def test_small_survivors_do_not_keep_the_memory_of_large_neighbours():
    pool = install("64MiB")
    pairs = [(torch.empty(2 * MIB, dtype=torch.uint8), torch.empty(1)) for _ in range(30)]
    pairs = [small for _, small in pairs]
    pool.trim()
    assert pool.stats()["reserved_bytes"] == 2 * MIB
    torch.empty(60 * MIB, dtype=torch.uint8)


@isolated
def test_a_forked_child_inherits_no_free_memory():
    pool = install()
    torch.ones(8 * MIB)
    assert pool.stats()["reserved_bytes"] == 32 * MIB
    child = multiprocessing.get_context("fork").Process()
    child.start()
    child.join()
    assert pool.stats()["reserved_bytes"] <= 2 * MIB


@isolated
def test_a_numpy_view_keeps_its_memory():
    pool = install()
    view = torch.arange(MIB).numpy()
    torch.zeros(MIB, dtype=torch.int64)
    assert live(pool) == view.nbytes and np.array_equal(view, np.arange(MIB))
    assert torch.from_numpy(view).add(1)[-1] == MIB
    del view
    assert live(pool) == 0


@isolated
def test_onednn_frees_what_it_allocated_before_and_after():
    convolution, images = torch.nn.Conv2d(8, 8, 3), torch.randn(4, 8, 32, 32)
    older, expected = images.to_mkldnn(), convolution(images).detach()
    pool = install()
    assert torch.equal(convolution(older.to_dense()), expected)
    del older
    assert live(pool) == 0


def _add_one(tensor):
    tensor += 1


@pytest.mark.parametrize("method", ["fork", "spawn"])
@isolated
def test_shared_memory_leaves_the_pool_and_reaches_another_process(method):
    pool = install()
    shared = torch.ones(1000).share_memory_()
    assert live(pool) == 0
    child = torch.multiprocessing.get_context(method).Process(target=_add_one, args=(shared,))
    child.start()
    child.join()
    assert child.exitcode == 0 and shared.eq(2).all()


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = [torch.full((1000,), float(i)) for i in range(32)]

    def __len__(self):
        return 32

    def __getitem__(self, index):
        # The worker frees a tensor that it inherited, and makes new ones.
        row, self.rows[index] = self.rows[index], None
        return row * 2


@isolated
def test_forked_workers_load_while_other_threads_allocate():
    install()
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            torch.empty(1000)

    thread = threading.Thread(target=churn)
    thread.start()
    loader = torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context="fork")
    try:
        for _ in range(3):
            assert torch.cat(list(loader))[:, 0].tolist() == list(range(0, 64, 2))
    finally:
        stop.set()
        thread.join()


def _install_again(inherited):
    pool = install()
    own = inherited.pop() * 2
    assert live(pool) == own.nbytes and own.eq(2).all()


@isolated
def test_a_forked_child_can_install_a_pool_of_its_own():
    pool = install()
    inherited = [torch.ones(1000)]
    child = multiprocessing.get_context("fork").Process(target=_install_again, args=(inherited,))
    child.start()
    child.join()
    assert child.exitcode == 0 and live(pool) == 4000 and inherited[0].eq(1).all()


@isolated
def test_the_profiler_sees_the_memory():
    install()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        torch.empty(MIB)
    usage = {event.key: event.cpu_memory_usage for event in profile.key_averages()}
    assert usage["aten::empty"] == 4 * MIB and usage["[memory]"] == -4 * MIB
