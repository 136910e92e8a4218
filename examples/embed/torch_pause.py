"""Lends a model's memory and its cache's to other work, and takes both back."""

import tidegate.torch
import torch

device = "cuda:0" if torch.cuda.is_available() else "cpu"
(pool,) = tidegate.torch.install_allocator("256MiB", devices=[device]).values()

with tidegate.torch.tagged("weights"):
    model = torch.nn.Linear(1024, 1024, device=device)
with tidegate.torch.tagged("kv_cache"):
    cache = torch.zeros(160 << 20, dtype=torch.uint8, device=device)
x = torch.ones(1024, device=device)
before = model(x)

tidegate.torch.pause("kv_cache", keep=False)
tidegate.torch.pause("weights")
held = sum(tag.reserved_bytes for tag in tidegate.torch.tag_stats().values())
print(f"paused: {held >> 20} MiB held")
torch.ones(200 << 20, dtype=torch.uint8, device=device)  # This fits only now.

tidegate.torch.resume()
print("the same answer:", torch.equal(model(x), before))
