"""Trains a model on several ranks, each within a budget of its own. On one machine:

    GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 \\
        --master-addr 127.0.0.1 --master-port 29500 data_parallel.py

The budget covers the rank's device copies of weights and buffers. It does not cover DDP's
buckets, which are as large as the trainable weights.
"""

import argparse
import os

import tidegate.torch
import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description="Trains with DDP, within a budget per rank.")
parser.add_argument("--budget", default="16MiB", help="for each rank")
parser.add_argument("--layers", type=int, default=48, help="each has 1 MiB of weights")
parser.add_argument("--steps", type=int, default=20)
arguments = parser.parse_args()

if torch.cuda.is_available():
    device = f"cuda:{os.environ['LOCAL_RANK']}"
    torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl")
else:
    device = "cpu"
    dist.init_process_group("gloo")

torch.manual_seed(0)
model = torch.nn.Sequential(
    *(
        torch.nn.TransformerEncoderLayer(128, 4, 768, batch_first=True, norm_first=True)
        for _ in range(arguments.layers)
    )
)

# Offload first, so that DDP finds the parameters where they will stay.
handle = tidegate.torch.offload(model, budget=arguments.budget, device=device)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(parallel.parameters(), lr=1e-4)

torch.manual_seed(1 + dist.get_rank())  # Each rank draws its own data.
for step in range(arguments.steps):
    clean = torch.randn(4, 32, 128, device=device)
    loss = torch.nn.functional.mse_loss(parallel(clean + 0.1 * torch.randn_like(clean)), clean)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")

peak = handle.stats()["peak_device_bytes"] / 2**20
print(f"rank {dist.get_rank()}: at most {peak:.1f} MiB of weights on {device}\n", end="")
dist.destroy_process_group()
