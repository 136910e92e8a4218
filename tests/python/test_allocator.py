"""Installing the allocator: its arguments, and which devices it serves."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from allocators import MIB, new
from isolation import isolated
from tidegate import Error
from tidegate.torch import install_allocator


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": "much"}, "budget"),
        ({"budget": 0}, "nothing fits"),
        ({"budget": "1MiB"}, "nothing fits"),
        ({"devices": "cuda:0"}, "must list"),
        ({"devices": []}, "must list"),
        ({"devices": ["meta"]}, "has 'meta'"),
        ({"devices": ["gpu"]}, "has 'gpu'"),
        ({"devices": [-1]}, "has -1"),
        ({"devices": [True]}, "has True"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        install_allocator(**options)


@pytest.mark.cpu(reason="it needs a PyTorch that finds no GPU")
@isolated
def test_with_no_gpu_nothing_is_installed():
    for devices in None, [0, "cpu"]:
        with pytest.raises(Error, match=r'finds no GPU.*devices=\["cpu"\]'):
            install_allocator(devices=devices)
    assert list(install_allocator(devices=["cpu"])) == ["cpu"]
    with pytest.raises(Error, match="already installed for CPU"):
        install_allocator(devices=["cpu"])


@isolated
def test_a_traced_pool_writes_what_it_served(device, tmp_path):
    (pool,) = install_allocator(devices=[device], trace=True).values()
    new(1000, device)
    pool.write_trace(tmp_path / "trace.json")
    assert '"live":1000' in (tmp_path / "trace.json").read_text()


def test_the_example_runs_and_exits_cleanly():
    example = Path(__file__).resolve().parents[2] / "examples/embed/torch_allocator.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("1048576.0") and "out of memory" in done.stdout
    assert done.stderr == ""


def test_tensors_may_be_made_and_freed_during_exit(device):
    program = f"""
import atexit, torch, tidegate.torch
class Late:
    def __del__(self, ones=torch.ones):
        print(int(ones(3).sum()))
older = torch.ones(1 << 20, device="{device}")
tidegate.torch.install_allocator(devices=["cpu", "{device}"])
kept, late = torch.ones(1 << 20, device="{device}"), Late()
torch.ones(3).numpy().base.leaked = kept
atexit.register(lambda: print(int((kept + older)[0])))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, ["2", "3"], "")


@pytest.mark.gpu
@isolated
def test_every_gpu_is_served_and_none_starts_before_it_is_used():
    pools = install_allocator("64MiB")
    assert list(pools) == [0, 1] and torch.cuda.get_allocator_backend() == "tidegate"
    assert not torch._C._cuda_hasPrimaryContext(0)
    first = new(MIB, "cuda:0")
    torch.cuda.empty_cache()
    torch.cuda.memory._record_memory_history()
    torch.cuda.memory._snapshot()
    assert torch.cuda.memory_allocated(1) == 0 and not torch._C._cuda_hasPrimaryContext(1)
    second = new(2 * MIB, "cuda:1")
    assert [pool.stats()["live_bytes"] for pool in pools.values()] == [first.nbytes, second.nbytes]
    with pytest.raises(Error, match="already installed for CUDA"):
        install_allocator()


@pytest.mark.gpu
@isolated
def test_a_gpu_that_is_left_out_keeps_pytorchs_allocator():
    for missing in 2, 256, "cuda:256":
        with pytest.raises(ValueError, match="finds 2 CUDA devices"):
            install_allocator(devices=[missing])
    pools = install_allocator("4MiB", devices=["cuda:1"])
    large = torch.ones(4 * MIB, device="cuda:0")
    assert list(pools) == [1] and torch.cuda.memory_allocated(0) == large.nbytes
    assert large[:5].to("cuda:1").sum().item() == 5 and pools[1].stats()["peak_live_bytes"] > 0


@pytest.mark.gpu
@isolated
def test_older_blocks_stay_with_pytorchs_allocator():
    older = torch.ones(MIB, device="cuda")
    raw = torch.cuda.caching_allocator_alloc(MIB)
    new(100 * MIB)
    torch.cuda.set_per_process_memory_fraction(0.5)
    pool = install_allocator()[0]
    assert torch.cuda.memory_reserved() < 100 * MIB
    assert torch.cuda.get_per_process_memory_fraction() == 0.5

    newer = older + 1
    assert pool.stats()["live_bytes"] == newer.nbytes
    assert torch.cuda.memory_allocated() == torch.cuda.max_memory_allocated() == 9 * MIB
    assert sum(segment["allocated_size"] for segment in torch.cuda.memory_snapshot()) == 9 * MIB
    older.record_stream(torch.cuda.Stream())
    torch.cuda.caching_allocator_delete(raw)
    assert newer.eq(2).all()
    del older, newer
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


@pytest.mark.gpu
@isolated
def test_it_can_follow_an_import_that_starts_cuda():
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401

    torch.cuda.init()
    pool = install_allocator()[0]
    assert torch.ones(5, device="cuda").sum().item() == 5 and pool.stats()["peak_live_bytes"] > 0


@pytest.mark.gpu
@isolated
def test_the_offloader_and_the_optimizer_work_beside_it(tmp_path):
    import tidegate.torch
    import zoo

    def train(model):
        optimizer = tidegate.torch.AdamW(model.parameters(), lr=0.1)
        for _ in range(2):
            model(torch.ones(4, zoo.WIDTH, device="cuda"))["loss"].backward()
            optimizer.step()
        return model(torch.ones(4, zoo.WIDTH, device="cuda"))["logits"].cpu()

    expected = train(zoo.Stack().cuda())
    install_allocator("16MiB")
    model = zoo.Stack()
    tidegate.torch.offload(model, "8MiB", spill_dir=tmp_path)
    assert torch.equal(train(model), expected)
