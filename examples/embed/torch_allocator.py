"""Makes Tidegate's pool PyTorch's CUDA allocator."""

import tidegate.torch
import torch

pools = tidegate.torch.install_allocator("1GiB")
print(torch.ones(1 << 20, device="cuda:0").sum().item())
print(pools[0].stats())
