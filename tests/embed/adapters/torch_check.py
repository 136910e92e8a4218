"""Checks the allocator and AdamW in the real PyTorch, on a GPU: torch_check.py PATH/libtidegate.so

It needs the tidegate package on the module path. The exit status is 77 if this machine's PyTorch
cannot run it.
"""

import ctypes
import os
import sys
import unittest
from typing import NoReturn

MIB = 1 << 20
BUDGET = 512 * MIB
os.environ["TIDEGATE_LIBRARY"] = sys.argv.pop(1)


def cannot_run(why: str) -> NoReturn:
    print(f"torch_check: {why}", file=sys.stderr)
    sys.exit(77)


try:
    import torch
except ImportError as error:
    cannot_run(f"{sys.executable} cannot import PyTorch ({error}). Set PYTHON to one that can.")

import tidegate.torch  # noqa: E402
from tidegate import _c  # noqa: E402
from tidegate.torch import _allocator  # noqa: E402


def filled(value: int, size: int = 16 * MIB) -> torch.Tensor:
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


class AllocatorTest(unittest.TestCase):
    def test_tensors_are_in_the_pool_until_the_cache_is_emptied(self) -> None:
        before = pool.stats()["live_bytes"]
        tensor = filled(1, 128 * MIB)
        self.assertEqual(pool.stats()["live_bytes"], before + 128 * MIB)
        held = pool.stats()["reserved_bytes"]
        del tensor
        self.assertEqual(pool.stats()["live_bytes"], before)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self.assertLess(pool.stats()["reserved_bytes"], held)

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


class AdamWTest(unittest.TestCase):
    def test_a_side_stream_gives_the_bits_of_the_host(self) -> None:
        def train(device: str, dtype: torch.dtype) -> tuple[torch.Tensor, float | None]:
            torch.manual_seed(0)
            weight = torch.randn(300, 333, dtype=dtype).to(device).requires_grad_()
            optimizer = tidegate.torch.AdamW([weight], lr=0.1, max_grad_norm=1)
            for _ in range(3):
                weight.grad = torch.randn(300, 333, dtype=dtype).to(device)
                optimizer.step()
            return weight.detach().cpu(), optimizer.grad_norm

        for dtype in torch.float32, torch.bfloat16:
            with torch.cuda.stream(torch.cuda.Stream()):
                result = train("cuda", dtype)
            torch.testing.assert_close(result, train("cpu", dtype), rtol=0, atol=0)


if not torch.cuda.is_available():
    # This much needs only the driver, so it runs over the stand-in too.
    pool = _allocator.Pool("cuda:0", BUDGET)
    assert all(hasattr(_c.library, hook) for hook in _allocator.HOOKS.values())
    _c.library.tg_torch_alloc.restype = ctypes.c_void_p
    assert _c.library.tg_torch_alloc(ctypes.c_size_t(MIB), 0, None)
    assert pool.stats()["live_bytes"] == MIB
    cannot_run(f"the library loads and allocates, but PyTorch {torch.__version__} finds no GPU.")

pool = tidegate.torch.install_allocator(BUDGET)[0]
# This is freed while the interpreter exits.
survivor = filled(0)
unittest.main(verbosity=2)
