"""Makes Tidegate's pool PyTorch's allocator: on the GPU if there is one, or else on the CPU."""

import tidegate.torch
import torch

device = "cuda:0" if torch.cuda.is_available() else "cpu"
(pool,) = tidegate.torch.install_allocator("1GiB", devices=[device]).values()
print(torch.ones(1 << 20, device=device).sum().item())
print(pool.stats())
try:
    torch.empty(2 << 30, dtype=torch.uint8, device=device)
except torch.OutOfMemoryError as error:
    print(error)
