"""Finds the weights of which a pass may use only some: experts, and tables that are looked up.

The pager decides at each operator how much of a weight is needed. What is found here tells it how a
weight can be divided, and keeps such weights out of the smallest budget and the first pass's plan.
"""

import re
from dataclasses import dataclass

from torch import nn

from tidegate.torch._survey import Storage

# Moving a smaller table whole costs little more than reading one of its rows.
_SMALLEST_TABLE = 256 << 10
_SMALLEST_SLICE = 4096
# A slice is loaded from a multiple of this, so that it keeps its alignment.
_SLICE_ALIGNMENT = 256
_EXPERT_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")


@dataclass(frozen=True)
class Pieces:
    """How the pager may divide a storage."""

    #: If not 0, the storage is a stack of slices of this size, which load one by one.
    slice_size: int = 0
    #: Whether the slices are known to be experts.
    routed: bool = False
    #: Whether a lookup reads only its rows.
    is_table: bool = False

    @property
    def slice_room(self) -> int:
        """The most that one slice takes on the device."""
        return self.slice_size + (_SLICE_ALIGNMENT if self.slice_size % _SLICE_ALIGNMENT else 0)

    def is_used_whole_by(self, owner: nn.Module) -> bool:
        # With max_norm, a lookup writes to the table.
        looks_up = isinstance(owner, nn.Embedding) and owner.max_norm is None
        return not self.routed and not (self.is_table and looks_up)


def _expert_count(module: nn.Module) -> int:
    counts = (value for name, value in vars(module).items() if _EXPERT_COUNT.fullmatch(name))
    return next((count for count in counts if isinstance(count, int)), 0)


def pieces_of(storage: Storage, split_above: int) -> Pieces:
    weight = storage.first
    tensor, owner = weight.tensor, weight.owners[0]
    if (
        storage.size <= split_above
        or weight.is_buffer
        or tensor.dim() < 2
        or not tensor.is_contiguous()
        or tensor.nbytes != storage.size
    ):
        return Pieces()
    rows, experts = tensor.shape[0], _expert_count(owner)
    named = "expert" in f"{weight.names[0]} {type(owner).__name__}".lower()
    if tensor.dim() > 2 and not isinstance(owner, nn.modules.conv._ConvNd):
        slices, routed = rows, named or rows == experts
    elif named and 1 < experts < rows and rows % experts == 0:
        # The experts' matrices lie one below the other.
        slices, routed = experts, True
    else:
        return Pieces(is_table=tensor.dim() == 2 and storage.size > _SMALLEST_TABLE)
    if slices < 2 or storage.size // slices < _SMALLEST_SLICE:
        return Pieces()
    # A quantised weight's own code may well take all of it.
    return Pieces(storage.size // slices, routed and not weight.is_part)


def modules_in_experts(model: nn.Module) -> set[nn.Module]:
    """Those in a list or a dict of experts, of which a router picks some."""
    return {
        module
        for name, container in model.named_modules()
        if isinstance(container, nn.ModuleList | nn.ModuleDict)
        and "expert" in name.rpartition(".")[2].lower()
        for expert in container.children()
        for module in expert.modules()
    }
