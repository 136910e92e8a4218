"""Tagged memory, which can be paused and resumed."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from allocators import MIB, new
from devices import DEVICE
from isolation import isolated
from tidegate import Error
from tidegate.torch import TagStats, install_allocator, offload, pause, resume, tag_stats, tagged

gpu = pytest.mark.gpu


def install(budget=None):
    (pool,) = install_allocator(budget, devices=[DEVICE]).values()
    return pool


def holds(tensor, value):
    return bool(tensor.cpu().numpy().min() == value == tensor.cpu().numpy().max())


def test_the_example_runs():
    example = Path(__file__).resolve().parents[2] / "examples/embed/torch_pause.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["paused: 0 MiB held", "the same answer: True"]


@isolated
def test_tags_take_turns_with_other_work_in_one_budget():
    pool = install("32MiB")
    with tagged("weights"):
        weights = new(8 * MIB, DEVICE).fill_(3)
    with tagged("cache"):
        cache = new(20 * MIB, DEVICE)
    addresses = weights.data_ptr(), cache.data_ptr()
    assert pool.stats()["live_bytes"] == 28 * MIB
    with pytest.raises(torch.OutOfMemoryError, match='"cache" 20 MiB'):
        new(28 * MIB, DEVICE)

    pause("cache", keep=False)
    pause()
    assert tag_stats() == {
        "weights": TagStats(True, live_bytes=8 * MIB, reserved_bytes=0, saved_bytes=8 * MIB),
        "cache": TagStats(True, live_bytes=20 * MIB, reserved_bytes=0, saved_bytes=0),
    }
    training = new(20 * MIB, DEVICE).fill_(9)
    with pytest.raises(torch.OutOfMemoryError, match='tag "cache": cannot resume 20 MiB'):
        resume()
    assert [stats.paused for stats in tag_stats().values()] == [False, True]
    assert holds(weights, 3) and holds(training, 9)

    del training
    resume("cache")
    assert (weights.data_ptr(), cache.data_ptr()) == addresses and holds(cache.fill_(5), 5)
    # The three were never there at once.
    assert 28 * MIB <= pool.stats()["peak_live_bytes"] < 29 * MIB
    assert pool.stats()["peak_reserved_bytes"] <= 32 * MIB


@isolated
def test_a_tag_is_for_one_thread_and_one_block():
    install()
    kept = []
    with tagged("outer"):
        kept.append(new(MIB, DEVICE))
        with tagged("inner"):
            kept.append(new(2 * MIB, DEVICE))
        with tagged(None):
            kept.append(new(4 * MIB, DEVICE))
        thread = threading.Thread(target=lambda: kept.append(new(8 * MIB, DEVICE)))
        thread.start()
        thread.join()
        kept.append(new(16 * MIB, DEVICE))
    with pytest.raises(KeyError), tagged("inner"):
        raise KeyError
    kept.append(new(32 * MIB, DEVICE))
    live = {tag: stats.live_bytes for tag, stats in tag_stats().items()}
    assert live == {"outer": 17 * MIB, "inner": 2 * MIB}


@isolated
def test_a_paused_tag_refuses_new_tensors_and_lets_go_of_deleted_ones():
    pool = install()
    with tagged("weights"):
        old, kept = new(64 * MIB, DEVICE), new(2 * MIB, DEVICE).fill_(1)
    pause()
    with tagged("weights"), pytest.raises(RuntimeError, match='"weights": the memory is paused'):
        new(1, DEVICE)
    del old
    pool.trim()
    assert tag_stats()["weights"].saved_bytes == 2 * MIB
    resume()
    assert tag_stats()["weights"].reserved_bytes == 2 * MIB and holds(kept, 1)
    del kept
    pool.trim()
    assert tag_stats()["weights"] == TagStats(False, 0, 0, 0)


@isolated
def test_mistakes_are_named():
    with pytest.raises(Error, match="install_allocator"), tagged("cache"):
        pass
    install()
    with pytest.raises(TypeError, match="must be a string"), tagged(3):
        pass
    with pytest.raises(ValueError, match="empty"), tagged(""):
        pass
    with pytest.raises(ValueError, match='"cpu" or "cuda"'), tagged("cache", device="cuda:0"):
        pass
    with tagged("cache"):
        pass
    with pytest.raises(ValueError, match=r"no tag 'cash'.*\['cache'\]"):
        pause("cache", "cash")
    with pytest.raises(TypeError, match="must be a string, not False"):
        pause("cache", False)
    assert not tag_stats()["cache"].paused


def under_a_total(model):
    return offload(model, total_budget="64MiB", device=DEVICE)


@isolated
def test_tags_and_totals_take_turns():
    install()
    model = torch.nn.Linear(4, 4)
    handle = under_a_total(model)
    with pytest.raises(Error, match="under a total budget"), tagged("cache"):
        pass
    handle.remove()

    with tagged("cache"):
        with pytest.raises(Error, match=r"in tagged\('cache'\)"):
            under_a_total(model)
        cache = new(4 * MIB, DEVICE).fill_(7)
    for change, reserved in (pause, 0), (resume, 4 * MIB):
        change()
        assert tag_stats()["cache"].reserved_bytes == reserved
        with pytest.raises(Error, match="the tag 'cache' holds memory"):
            under_a_total(model)
    assert holds(cache, 7)
    del cache
    assert under_a_total(model).stats()["total_budget_bytes"] == 64 * MIB


@isolated
def test_peaks_count_the_tags_and_leave_those_of_the_shared_pool_alone():
    pool = install()
    new(16 * MIB, DEVICE)
    with tagged("cache"):
        cache = new(12 * MIB, DEVICE)
    assert pool.stats()["peak_live_bytes"] == 16 * MIB
    # This is a peak of the sum, though not of the untagged memory.
    new(8 * MIB, DEVICE)
    del cache
    assert pool.stats()["peak_live_bytes"] == 20 * MIB
    # CuPy, Numba and RMM read these.
    shared = pool.runtime.pool_stats()
    assert shared.peak_live == 16 * MIB <= shared.peak_reserved
    pool.reset_peaks()
    new(2 * MIB, DEVICE)
    assert pool.stats()["peak_live_bytes"] == 2 * MIB


def free_and_allocate(inherited):
    inherited.clear()
    assert holds(new(MIB, "cpu").fill_(2), 2)


@pytest.mark.cpu("a forked child cannot use a GPU")
@isolated
def test_a_child_that_is_forked_under_a_tag_can_free_and_allocate():
    install()
    with tagged("data"):
        tensors = [new(MIB, "cpu").fill_(1)]
        torch.set_num_threads(1)
        child = multiprocessing.get_context("fork").Process(
            target=free_and_allocate, args=(tensors,)
        )
        child.start()
    child.join()
    assert child.exitcode == 0 and holds(tensors[0], 1)


@gpu
@isolated
def test_a_graph_that_was_captured_before_a_pause_replays_after_it():
    install()
    x = torch.zeros(3 * MIB, device="cuda")
    with tagged("weights"):
        weights = torch.full_like(x, 2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), tagged("graph"):
        y = (x + 1) * weights + 1
    assert tag_stats()["graph"].reserved_bytes >= 2 * x.nbytes

    for start in range(3):
        graph.replay()
        pause("graph", keep=False)
        pause("weights")
        assert not any(stats.reserved_bytes for stats in tag_stats().values())
        others = [new(12 * MIB).fill_(0x7F) for _ in range(4)]
        resume()
        x.fill_(start)
        graph.replay()
        assert holds(y, (start + 1) * 2 + 1) and all(holds(other, 0x7F) for other in others)

    del graph, y
    torch.cuda.empty_cache()
    assert tag_stats()["graph"].reserved_bytes == 0


@gpu
@isolated
def test_a_capture_cannot_pause_or_resume():
    install()
    with tagged("weights"):
        x = torch.zeros(8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
        for change in pause, resume:
            with pytest.raises(Error, match="during a graph's capture"):
                change()
    graph.replay()
    assert holds(y, 1)


@gpu
@isolated
def test_a_pause_waits_for_streams_that_it_was_not_told_of():
    install()
    with tagged("weights"):
        weights = new(4 * MIB).fill_(1)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        weights += 1
    pause()
    resume()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert holds(weights, 2)


@gpu
@isolated
def test_pytorchs_figures_leave_out_what_is_paused():
    install()
    torch.cuda.memory._record_memory_history(stacks="python")

    def figures():
        segments = sum(segment["total_size"] for segment in torch.cuda.memory_snapshot())
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), segments

    plain = new(2 * MIB)
    with tagged("cache"):
        cache = new(20 * MIB)
    assert figures() == (22 * MIB,) * 3
    free = torch.cuda.mem_get_info()[0]
    pause(keep=False)
    assert figures() == (plain.nbytes,) * 3
    assert torch.cuda.mem_get_info()[0] == free + cache.nbytes
    new(16 * MIB)
    torch.cuda.empty_cache()
    resume()
    assert figures() == (22 * MIB,) * 3
    assert torch.cuda.max_memory_allocated() == torch.cuda.max_memory_reserved() == 22 * MIB
    stats = torch.cuda.memory_stats()
    assert stats["allocated_bytes.all.freed"] == 36 * MIB

    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    actions = [entry["action"] for entry in trace if entry.get("addr") == cache.data_ptr()]
    assert actions == ["segment_map", "alloc", "segment_unmap", "segment_map"]
    del cache
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == plain.nbytes


@gpu
@isolated
def test_a_tag_covers_every_gpu_and_leaves_the_cpu_alone():
    install_allocator(devices=[0, 1, "cpu"])
    with tagged("weights"):
        tensors = [new(2 * MIB, device).fill_(4) for device in ("cuda:0", "cuda:1", "cpu")]
    pause()
    assert tag_stats()["weights"] == TagStats(True, 4 * MIB, 0, 4 * MIB) and holds(tensors[2], 4)
    resume()
    assert all(holds(tensor, 4) for tensor in tensors)
    with pytest.raises(Error, match="would take its tag away"):
        tensors[0].untyped_storage()._share_cuda_()


@gpu
@isolated
def test_a_model_that_transformers_loads_in_the_block_has_the_tag():
    from transformers import GPT2Config, GPT2LMHeadModel

    install()
    config = GPT2Config(n_layer=2, n_head=2, n_embd=32, vocab_size=64)
    with tempfile.TemporaryDirectory() as folder:
        GPT2LMHeadModel(config).save_pretrained(folder)
        with tagged("weights"):
            model = GPT2LMHeadModel.from_pretrained(folder, device_map=str(DEVICE))
    assert tag_stats()["weights"].live_bytes >= sum(p.nbytes for p in model.parameters())
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
