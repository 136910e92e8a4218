"""The emulated GPU's streams are asynchronous, and its race checker sees what PyTorch orders."""

import ctypes

import pytest
import torch

pytestmark = pytest.mark.gpu


def test_the_host_and_other_streams_run_ahead_of_a_held_stream(gpu):
    side = torch.cuda.Stream()
    with gpu.Gate():
        held = torch.full((4,), 2.0, device="cuda").square()
        assert not torch.cuda.current_stream().query()
        with torch.cuda.stream(side):
            assert torch.ones(4, device="cuda").sum().item() == 4
    assert held.tolist() == [4] * 4


def test_a_queued_operator_keeps_no_tensor_alive(gpu):
    before = torch.cuda.memory_allocated()
    with gpu.Gate():
        total = torch.ones(1 << 20, device="cuda").exp().log().sum()
        assert torch.cuda.memory_allocated() - before == 512
    assert total.item() == pytest.approx(1 << 20)


def test_a_cpu_scalar_is_read_at_the_call(gpu):
    factor = torch.tensor(2.0)
    with gpu.Gate():
        product = torch.ones(1, device="cuda") * factor
        factor.fill_(3)
    assert product.item() == 2


@pytest.mark.parametrize("waits", [False, True])
def test_a_missing_wait_stream_is_caught(gpu, waits):
    side = torch.cuda.Stream()
    x = torch.empty(4, device="cuda")
    with gpu.Gate():
        x.fill_(1)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.neg()
    torch.cuda.synchronize()
    if waits:
        assert y.tolist() == [-1] * 4 and not gpu.take_races()
    else:
        (race,) = gpu.take_races()
        assert "aten::fill_ writes" in race and "aten::neg reads" in race


@pytest.mark.parametrize("records", [False, True])
def test_a_missing_record_stream_is_caught(gpu, records):
    side = torch.cuda.Stream()
    # In a pool of its own, the block that is freed is the one that comes next.
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()), gpu.Gate(side):
        x = torch.ones(4, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x.neg()
        if records:
            x.record_stream(side)
        del x
        torch.zeros(4, device="cuda")
        races = gpu.take_races()
        torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    assert y.tolist() == [-1 if records else 0] * 4
    if records:
        assert not races
    else:
        (race,) = races
        assert "aten::neg reads" in race and "aten::zero_ writes" in race
    del y, pool


def poll(query):
    while not query():
        pass


@pytest.mark.parametrize(
    "order",
    [
        lambda first, second: second.wait_event(first.record_event()),
        lambda first, second: first.synchronize(),
        lambda first, second: first.record_event().synchronize(),
        lambda first, second: poll(first.query),
        lambda first, second: poll(first.record_event().query),
        lambda first, second: torch.cuda.synchronize(),
    ],
    ids=["wait_event", "stream", "event", "stream_query", "event_query", "device"],
)
def test_every_way_of_ordering_counts(gpu, order):
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(first):
        x = torch.ones(4, device="cuda")
    order(first, second)
    with torch.cuda.stream(second):
        assert x.add_(1).tolist() == [2] * 4
    assert not gpu.take_races()


@pytest.mark.parametrize(("columns", "races"), [(slice(4, 8), 0), (slice(3, 8), 1)])
def test_two_streams_may_write_different_columns(gpu, columns, races):
    matrix = torch.empty(8, 8, device="cuda")
    matrix[:, :4].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        matrix[:, columns].zero_()
    assert len(gpu.take_races()) == races


def test_batch_norm_declares_its_running_statistics(gpu):
    norm, x = torch.nn.BatchNorm1d(4).cuda(), torch.randn(3, 4).cuda()
    norm(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        norm.running_mean.neg()
    (race,) = gpu.take_races()
    assert "aten::native_batch_norm writes" in race


def test_a_download_lands_only_when_the_host_waits_for_it(gpu):
    host = torch.zeros(4).pin_memory()
    host.copy_(torch.ones(4, device="cuda"), non_blocking=True)
    # This gives the default stream's thread a tenth of a second.
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
    side.synchronize()
    assert host.tolist() == [0] * 4
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4


@pytest.mark.parametrize(("pinned", "expected"), [(True, 2), (False, 1)])
def test_an_upload_reads_pinned_memory_late_and_pageable_memory_at_once(gpu, pinned, expected):
    host = torch.ones(1, pin_memory=pinned)
    assert host.is_pinned() == pinned
    uploaded = host.cuda(non_blocking=True)
    host.fill_(2)
    assert uploaded.item() == expected


def test_a_late_copy_lands_for_a_stream_that_waits_on_it(gpu):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(4).pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    assert x.sum().item() == 4


def test_events_time_the_stream(gpu):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with gpu.Gate():
        start.record()
        torch.cuda._sleep(20_000_000)
        end.record()
        assert not end.query()
    end.synchronize()
    assert start.elapsed_time(end) >= 20


def test_an_external_blocking_stream_is_ordered_with_the_default_stream(gpu):
    runtime, handle = ctypes.CDLL("libcudart.so.13"), ctypes.c_void_p()
    assert runtime.cudaStreamCreate(ctypes.byref(handle)) == 0
    external = torch.cuda.ExternalStream(handle.value)
    with gpu.Gate():
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(external):
            x.mul_(2)
        assert not external.query()
    assert runtime.cudaStreamDestroy(handle) == 0
    assert x.tolist() == [2] * 4 and not gpu.take_races()


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.t()[1:]], ids=["memcpy", "kernel"])
def test_copies_between_devices_are_ordered_on_both(gpu, view):
    expected = torch.arange(12.0).view(3, 4)
    x = expected.cuda(0)
    with gpu.Gate():
        y = view(x + 1).to("cuda:1") * 2
    assert y.device.index == 1 and torch.equal(y.cpu(), view(expected + 1) * 2)


def test_calls_are_counted(gpu):
    x = torch.ones(1, device="cuda")
    before = gpu.calls()
    x.add_(1).item()
    made = gpu.calls() - before
    assert made["cudaLaunchKernel"] == made["cudaMemcpyAsync"] == made["cudaStreamSynchronize"] == 1
    assert made["cuMemcpyAsync"] == 0
