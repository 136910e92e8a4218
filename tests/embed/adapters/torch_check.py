"""Checks the allocator inside the real PyTorch, on a GPU: torch_check.py PATH/libtidegate.so

It needs examples/embed/torch_allocator.py on the module path. The exit status is 77 if this
machine's PyTorch cannot run it.
"""

import ctypes
import sys
import unittest
from typing import NoReturn

MIB = 1 << 20
BUDGET = 512 * MIB
LIBRARY = sys.argv.pop(1)


def cannot_run(why: str) -> NoReturn:
    print(f"torch_check: {why}", file=sys.stderr)
    sys.exit(77)


try:
    import torch
except ImportError as error:
    cannot_run(f"{sys.executable} cannot import PyTorch ({error}). Set PYTHON to one that can.")

import torch_allocator  # noqa: E402


class Stats(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("struct_size", "live", "pending", "reserved")]


def stats() -> Stats:
    result = Stats(ctypes.sizeof(Stats))
    assert library.tg_pool_stats(runtime, -1, ctypes.byref(result)) == 0
    return result


def filled(value: int, size: int = 16 * MIB) -> torch.Tensor:
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


class AllocatorTest(unittest.TestCase):
    def test_tensors_are_in_the_pool_until_the_cache_is_emptied(self) -> None:
        before = stats().live
        tensor = filled(1, 128 * MIB)
        self.assertEqual(stats().live, before + 128 * MIB)
        held = stats().reserved
        del tensor
        self.assertEqual(stats().live, before)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self.assertLess(stats().reserved, held)

    def test_record_stream_keeps_memory_for_a_slow_reader(self) -> None:
        side = torch.cuda.Stream()
        # Growing the pool or loading a kernel may wait for the device, which would hide a fault.
        filled(0, 256 * MIB)
        torch.cuda._sleep(1)
        copy, source = filled(0), filled(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000_000)
            copy.copy_(source)
        source.record_stream(side)
        address = source.data_ptr()
        del source
        others = [filled(2) for _ in range(4)]
        self.assertFalse(side.query(), "the reader ended too soon to show anything")
        self.assertNotIn(address, [other.data_ptr() for other in others])
        side.synchronize()
        self.assertTrue(copy.cpu().eq(1).all())

    def test_training_matches_the_processor(self) -> None:
        def train(device: str) -> torch.Tensor:
            torch.manual_seed(0)
            layers = [torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1)]
            model = torch.nn.Sequential(*layers).double().to(device)
            inputs = torch.randn(32, 64).double().to(device)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            for _ in range(10):
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
            return model(inputs).detach().cpu()

        torch.testing.assert_close(train("cuda"), train("cpu"))

    def test_passing_the_budget_raises_and_loses_nothing(self) -> None:
        kept = filled(3)
        with self.assertRaisesRegex(RuntimeError, "CUDA out of memory"):
            filled(0, BUDGET)
        self.assertTrue(kept.cpu().eq(3).all())

    def test_a_graph_is_refused_before_its_capture_begins(self) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            with self.assertRaisesRegex(RuntimeError, "cannot capture a CUDA graph"):
                torch.cuda.CUDAGraph().capture_begin()
            self.assertFalse(torch.cuda.is_current_stream_capturing())
            self.assertTrue(filled(4).cpu().eq(4).all())


library = ctypes.CDLL(LIBRARY)
if not torch.cuda.is_available():
    # This much needs only the driver, so it runs over the stand-in too.
    runtime = torch_allocator.attach(library, "cuda:0", BUDGET)
    assert all(hasattr(library, hook) for hook in torch_allocator.HOOKS.values())
    library.tg_torch_alloc.restype = ctypes.c_void_p
    assert library.tg_torch_alloc(ctypes.c_size_t(MIB), 0, None) and stats().live == MIB
    cannot_run(f"the library loads and allocates, but PyTorch {torch.__version__} finds no GPU.")

runtime = torch_allocator.install(LIBRARY, "cuda:0", BUDGET)
# This is freed while the interpreter exits.
survivor = filled(0)
unittest.main(verbosity=2)
