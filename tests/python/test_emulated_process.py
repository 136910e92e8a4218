"""The emulated GPU as a whole process sees it: its memory, its settings, its failures, children."""

import ctypes
import signal

import pytest
import torch
from devices import run_python

pytestmark = pytest.mark.gpu

MiB = 1 << 20
# Values of cudaError_t.
INVALID_VALUE, OUT_OF_MEMORY = 1, 2


@pytest.fixture
def runtime():
    return ctypes.CDLL("libcudart.so.13")


def test_there_are_two_devices_that_are_peers():
    assert torch.cuda.device_count() == torch.cuda._device_count_nvml() == 2
    assert torch.cuda.can_device_access_peer(0, 1)


def test_free_memory_follows_allocations_on_each_device(runtime):
    def free():
        return [torch.cuda.mem_get_info(index)[0] for index in range(2)]

    before, address = free(), ctypes.c_void_p()
    assert (
        runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(before[0] + 1)) == OUT_OF_MEMORY
    )
    assert [runtime.cudaGetLastError() for _ in range(2)] == [OUT_OF_MEMORY, 0]
    assert runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(MiB)) == 0
    assert free() == [before[0] - MiB, before[1]]
    assert [runtime.cudaFree(address) for _ in range(2)] == [0, INVALID_VALUE]
    assert runtime.cudaGetLastError() == INVALID_VALUE and free() == before


def test_a_peer_copy_names_both_devices(runtime):
    source, target = torch.ones(4, device="cuda:0"), torch.zeros(4, device="cuda:1")
    torch.cuda.synchronize(1)
    to, start = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (target, source))
    assert runtime.cudaMemcpyPeerAsync(to, 1, start, 0, ctypes.c_size_t(8), None) == 0
    torch.cuda.synchronize(0)
    assert target.tolist() == [1, 1, 0, 0]


def test_a_memory_pool_keeps_its_blocks_apart():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        inside = torch.ones(4, device="cuda")
    (segment,) = pool.snapshot()
    assert segment["address"] == inside.data_ptr() and inside.sum().item() == 4


def test_the_settings_and_errors_that_a_program_survives():
    result = run_python(
        """
        import pytest, torch
        assert torch.cuda.device_count() == 3
        assert torch.cuda.mem_get_info() == (64 << 20, 64 << 20)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(65 << 20, dtype=torch.uint8, device="cuda")

        x = torch.ones(2, 2, device="cuda")
        assert not torch.cuda.can_device_access_peer(0, 2)
        assert x[:, 0].to("cuda:2").tolist() == [1, 1]

        # Copies are not held back, so this ends.
        host = x.to("cpu", non_blocking=True)
        while host.sum() != 4:
            pass

        with pytest.raises(RuntimeError, match="invalidated the capture"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                with pytest.raises(RuntimeError, match="when stream is capturing"):
                    x.sum().item()
        """,
        TIDEGATE_EMULATED_DEVICES="3",
        TIDEGATE_EMULATED_MEMORY="64MiB",
        TIDEGATE_EMULATED_PEER_ACCESS="0",
        TIDEGATE_EMULATED_LATE_COPIES="0",
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["DEVICES", "MEMORY", "PEER_ACCESS", "LATE_COPIES"])
def test_a_bad_setting_is_named(name):
    result = run_python("print('ran')", **{f"TIDEGATE_EMULATED_{name}": "plenty"})
    assert result.returncode == 1 and not result.stdout
    assert f"TIDEGATE_EMULATED_{name}" in result.stderr


@pytest.mark.parametrize(("listed", "count"), [("", 0), ("1", 1), ("1,0", 2), ("0,7,1", 1)])
def test_devices_can_be_hidden(listed, count):
    code = """
        import ctypes
        count = ctypes.c_int()
        ctypes.CDLL("libcudart.so.13").cudaGetDeviceCount(ctypes.byref(count))
        print(count.value)
    """
    assert run_python(code, CUDA_VISIBLE_DEVICES=listed).stdout == f"{count}\n"


def test_the_host_cannot_read_device_memory():
    result = run_python("""
        import ctypes, resource, torch
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = torch.ones(1, device="cuda")
        print(x.item(), flush=True)
        ctypes.c_float.from_address(x.data_ptr()).value
    """)
    assert (result.stdout, result.returncode) == ("1.0\n", -signal.SIGSEGV)


def test_a_race_fails_a_program_that_would_have_succeeded():
    result = run_python("""
        import torch
        x = torch.ones(4, device="cuda")
        with torch.cuda.stream(torch.cuda.Stream()):
            x.cos()
        print("done")
    """)
    assert (result.stdout, result.returncode) == ("done\n", 66)
    assert "aten::fill_ writes" in result.stderr and "aten::cos reads" in result.stderr


def test_a_bad_index_fails_the_device_later():
    result = run_python("""
        import torch
        picked = torch.ones(4, device="cuda")[torch.tensor([4], device="cuda")]
        print("queued")
        picked.item()
    """)
    assert (result.stdout, result.returncode) == ("queued\n", 1)
    assert "aten::index: index 4 is out of bounds" in result.stderr
    assert "device-side assert" in result.stderr


def test_a_peers_memory_needs_access():
    result = run_python("""
        import ctypes, pytest, torch
        theirs = torch.ones(4, device="cuda:1")
        torch.cuda.synchronize(1)
        storage = torch._C._construct_storage_from_data_pointer(
            theirs.data_ptr(), torch.device("cuda:0"), theirs.nbytes
        )
        here = torch.empty(0, device="cuda:0").set_(storage)
        with pytest.raises(RuntimeError, match="no access"):
            here.sum()
        assert ctypes.CDLL("libcudart.so.13").cudaDeviceEnablePeerAccess(1, 0) == 0
        assert here.sum().item() == 4
    """)
    assert result.returncode == 0, result.stderr


def test_expandable_segments_map_and_unmap():
    result = run_python(
        """
        import emulated_gpu, torch
        x = torch.ones(8 << 20, device="cuda")
        assert x[::2].to("cuda:1").sum().item() == 4 << 20
        del x
        torch.cuda.empty_cache()
        calls = emulated_gpu.calls()
        assert calls["cuMemMap"] == calls["cuMemUnmap"] > 0 == calls["cudaMalloc"]
        """,
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )
    assert result.returncode == 0, result.stderr


def test_a_compiled_kernel_or_a_missing_function_fails_loudly(runtime, capfd):
    class Dimensions(ctypes.Structure):
        _fields_ = [(name, ctypes.c_uint) for name in "xyz"]

    one = Dimensions(1, 1, 1)
    assert runtime.cudaLaunchKernel(None, one, one, None, ctypes.c_size_t(0), None) != 0
    assert runtime.cudaGetLastError() != 0 and "is not emulated" in capfd.readouterr().err
    result = run_python("""
        import ctypes, resource
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.CDLL("libcudart.so.13").cudaMallocAsync()
    """)
    assert result.returncode == -signal.SIGABRT and "cudaMallocAsync is not" in result.stderr


def test_peft_loads_bitsandbytes_for_cuda():
    result = run_python("""
        import peft.tuners.lora.bnb, bitsandbytes, torch
        assert bitsandbytes.cextension.lib.compiled_with_cuda and torch.cuda.is_initialized()
    """)
    assert result.returncode == 0, result.stderr


def test_forked_workers_feed_a_pinning_loader():
    torch.ones(1, device="cuda")
    loader = torch.utils.data.DataLoader(torch.arange(8), 4, num_workers=1, pin_memory=True)
    assert [batch.cuda(non_blocking=True).sum().item() for batch in loader] == [6, 22]


CHILD = """
import torch

def double(pipe):
    shared = pipe.recv()
    pipe.send("received")
    seen = shared.tolist()
    shared.mul_(2)
    done = torch.cuda.Event(interprocess=True)
    done.record()
    pipe.send((seen, done))
    del shared
    pipe.recv()
"""


def test_a_spawned_process_shares_a_tensor_and_events(gpu, tmp_path, monkeypatch):
    # A module of its own, so that the child need not import the tests.
    (tmp_path / "sharing_child.py").write_text(CHILD)
    monkeypatch.syspath_prepend(tmp_path)
    import sharing_child

    context = torch.multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=sharing_child.double, args=(theirs,), daemon=True)
    child.start()
    theirs.close()
    shared = torch.zeros(8, device="cuda")[4:]
    with gpu.Gate():
        # The child must wait for this write, by the event that comes with the tensor.
        ours.send(shared.add_(3))
        assert ours.recv() == "received"
    seen, done = ours.recv()
    done.wait()
    assert seen == [3] * 4 and shared.tolist() == [6] * 4
    ours.send("stop")
    child.join()
    assert child.exitcode == 0
