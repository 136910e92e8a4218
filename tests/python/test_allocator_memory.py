"""The pool behind torch.cuda's statistics, limits and snapshots."""

import pickle

import pytest
import tidegate.torch
import torch
from allocators import MIB, limit_to, new, on_both, use
from isolation import isolated

pytestmark = pytest.mark.gpu


@on_both
@isolated
def test_statistics_and_peaks(allocator):
    use(allocator)
    small, large = new(1), new(20 * MIB)
    new(40 * MIB)
    stats = torch.cuda.memory_stats()
    assert small.data_ptr() % 512 == large.data_ptr() % 512 == 0
    assert torch.cuda.memory_allocated() == stats["active_bytes.all.current"] == 20 * MIB + 512
    assert torch.cuda.max_memory_allocated() == 60 * MIB + 512
    assert stats["requested_bytes.all.current"] == 20 * MIB + 1
    assert [stats[f"allocation.all.{key}"] for key in ("current", "peak", "freed")] == [2, 3, 1]
    assert stats["allocated_bytes.all.freed"] == 40 * MIB
    assert torch.cuda.memory_reserved() == 62 * MIB and stats["num_device_alloc"] > 0
    assert "Allocated memory      |  20480 KiB |  61440 KiB" in torch.cuda.memory_summary()
    if hasattr(torch.accelerator, "memory_allocated"):
        assert torch.accelerator.memory_allocated() == 20 * MIB + 512

    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    del large
    stats = torch.cuda.memory_stats()
    assert torch.cuda.max_memory_allocated() == stats["allocated_bytes.all.freed"] + 512
    assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (0, 1)


@on_both
@isolated
def test_empty_cache_gives_back_what_queued_work_still_uses(allocator):
    use(allocator)
    free = torch.cuda.mem_get_info()[0]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        new(64 * MIB).fill_(1)
    assert torch.cuda.mem_get_info()[0] == free - 64 * MIB
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0 and torch.cuda.mem_get_info()[0] == free


@on_both
@isolated
def test_out_of_memory_has_its_type_and_observers_and_loses_nothing(allocator):
    use(allocator)
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(
        lambda *facts: seen.append((facts[0], facts[1], torch.cuda.memory_allocated()))
    )
    kept = new(20 * MIB).fill_(3)
    limit_to(64 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory. Tried to allocate 50"):
        new(50 * MIB)
    assert seen == [(0, 50 * MIB, 20 * MIB)] and torch.cuda.memory_stats()["num_ooms"] == 1
    limit_to(128 * MIB)
    new(50 * MIB)
    assert kept.eq(3).all()
    for size in 20 << 30, 1 << 61:
        with pytest.raises(torch.OutOfMemoryError):
            new(size)


@on_both
@isolated
def test_a_fraction_may_be_less_than_what_is_live(allocator):
    use(allocator)
    large = new(64 * MIB)
    torch.cuda.set_per_process_memory_fraction(1 / 512)
    assert torch.cuda.get_per_process_memory_fraction() == 1 / 512
    with pytest.raises(torch.OutOfMemoryError):
        new(20 * MIB)
    del large
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        new(40 * MIB)
    new(20 * MIB)


@isolated
def test_accelerates_search_finds_the_batch_size_that_fits():
    from accelerate.utils import find_executable_batch_size

    tidegate.torch.install_allocator("16MiB")
    model = torch.nn.Linear(256, 256).cuda()

    @find_executable_batch_size(starting_batch_size=16384)
    def train(batch_size):
        model(torch.ones(batch_size, 256, device="cuda")).square().sum().backward()
        return batch_size

    found = train()
    assert 1024 < found < 8192 and torch.cuda.memory_stats()["num_ooms"] > 0
    assert torch.cuda.max_memory_reserved() <= 16 * MIB
    assert torch.cuda.memory_allocated() < MIB


@isolated
def test_a_full_device_takes_back_what_pytorchs_allocator_has_cached():
    older = new(10 << 30)
    tidegate.torch.install_allocator()
    with pytest.raises(torch.OutOfMemoryError):
        new(10 << 30)
    del older
    new(10 << 30)


@on_both
@isolated
def test_a_snapshot_has_the_blocks_their_stacks_and_the_history(allocator, tmp_path):
    use(allocator)
    torch.cuda.memory._record_memory_history(stacks="python")

    def makes_the_tensor():
        return new(3 * MIB + 1)

    kept = makes_the_tensor()
    gone = new(30 * MIB).data_ptr()
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        new(20 << 30)
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())

    (segment,) = snapshot["segments"]
    (block,) = (b for b in segment["blocks"] if b["state"] == "active_allocated")
    assert (block["address"], block["requested_size"]) == (kept.data_ptr(), kept.nbytes)
    assert "makes_the_tensor" in [frame["name"] for frame in block["frames"]]
    assert sum(b["size"] for b in segment["blocks"]) == torch.cuda.memory_reserved()
    trace = snapshot["device_traces"][0]
    of_gone = [e["action"] for e in trace if e.get("addr") == gone and "segment" not in e["action"]]
    assert of_gone == ["alloc", "free_requested", "free_completed"] and trace[-1]["action"] == "oom"
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    assert sum(signs.get(e["action"], 0) * e["size"] for e in trace) == segment["total_size"]
    assert [e["time_us"] for e in trace] == sorted(e["time_us"] for e in trace)
    assert "30.0MiB" in torch.cuda._memory_viz.trace(snapshot)
    assert "total_allocated: 3.0MiB" in torch.cuda._memory_viz.segsum(snapshot)

    torch.cuda.memory._record_memory_history(max_entries=4, clear_history=True)
    for _ in range(5):
        new(1)
    assert len(torch.cuda.memory._snapshot()["device_traces"][0]) == 4
    torch.cuda.memory._record_memory_history(None)
    new(1)
    assert torch.cuda.memory._snapshot()["device_traces"][0] == []


@on_both
@isolated
def test_the_profiler_sees_the_memory(allocator):
    use(allocator)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        new(1000)
    usage = {event.key: event.device_memory_usage for event in profile.key_averages()}
    assert usage["aten::empty"] == 1024 and usage["[memory]"] == -1024


@on_both
@isolated
def test_raw_memory_and_switching_the_cache_off(allocator):
    use(allocator)
    raw = [torch.cuda.caching_allocator_alloc(MIB, stream=s) for s in (None, torch.cuda.Stream())]
    assert torch.cuda.memory_allocated() == 2 * MIB
    for address in raw:
        torch.cuda.caching_allocator_delete(address)
    torch.cuda.empty_cache()
    torch.cuda.caching_allocator_enable(False)
    assert torch.ones(5, device="cuda").sum().item() == 5 and torch.cuda.memory_reserved() == 0


@on_both
@isolated
def test_small_survivors_do_not_keep_the_memory_of_large_neighbours(allocator):
    use(allocator)
    limit_to(128 * MIB)
    pairs = [(new(size * MIB // 4), new(4)) for size in [8, 9, 11] * 12]
    pairs = [small for _, small in pairs]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 2 * MIB
    new(120 * MIB)
