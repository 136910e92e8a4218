"""Runs or trains a PyTorch model within a memory budget.

model = tidegate.torch.from_pretrained(AutoModelForCausalLM, name, budget="256MiB")
handle = tidegate.torch.offload(model, budget="256MiB")
"""

from tidegate.torch import _version  # noqa: F401  It refuses a PyTorch that the rest cannot import.

# isort: split
from tidegate.torch._adamw import AdamW
from tidegate.torch._allocator import install_allocator
from tidegate.torch._groups import parameter_groups
from tidegate.torch._handle import Handle, handle_of
from tidegate.torch._offload import offload
from tidegate.torch._pretrained import from_pretrained
from tidegate.torch._schedule import WarmupCosine, recurrent_depth
from tidegate.torch._tags import TagStats, pause, resume, tag_stats, tagged
from tidegate.torch._throughput import measure_throughput

__all__ = [
    "AdamW",
    "Handle",
    "TagStats",
    "WarmupCosine",
    "from_pretrained",
    "handle_of",
    "install_allocator",
    "measure_throughput",
    "offload",
    "parameter_groups",
    "pause",
    "recurrent_depth",
    "resume",
    "tag_stats",
    "tagged",
]
