"""What the tests of the pool on a GPU share."""

import pytest
import tidegate.torch
import torch

MIB = 1 << 20

#: Runs a test on PyTorch's own allocator too, which shows that it asks for PyTorch's behaviour.
on_both = pytest.mark.parametrize("allocator", ["native", "tidegate"])


def use(allocator):
    if allocator == "tidegate":
        tidegate.torch.install_allocator()
    torch.cuda.init()
    assert torch.cuda.get_allocator_backend() == allocator


def new(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def limit_to(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
