"""Keeps the flat buffers of DistributedDataParallel small enough for a total.

It broadcasts the model in pieces of 250 MiB, and its first step reduces all gradients in one
bucket. Each of those is one tensor, which has to be on the device whole.
"""

import functools
import inspect
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tidegate.torch._conversion import residence_of
from tidegate.torch._total import total_of

_DEFAULT_BUCKET = 25 << 20


def _smallest_total(module: nn.Module, group: Any) -> int | None:
    """That of all ranks, which must agree on sizes. None if the module is under no total."""
    parameter = next(module.parameters(), None)
    total = None if parameter is None else total_of(parameter.device)
    is_offloaded = any(residence_of(part) is not None for part in module.modules())
    if total is None or not is_offloaded or not dist.is_initialized():
        return None
    limit = torch.tensor([total.limit], device=total.device)
    dist.all_reduce(limit, dist.ReduceOp.MIN, group)
    return int(limit)


@functools.cache
def watch_ddp() -> None:
    """For the rest of the process."""
    if not dist.is_available():
        return
    initialise = DistributedDataParallel.__init__
    broadcast = vars(dist)["_broadcast_coalesced"]
    assign = vars(dist)["_compute_bucket_assignment_by_size"]

    @functools.wraps(initialise)
    def with_small_buffers(*args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(initialise).bind(*args, **kwargs)
        given = bound.arguments
        mesh = given.get("device_mesh")
        group = given.get("process_group") if mesh is None else mesh.get_group(0)
        if (total := _smallest_total(given["module"], group)) is None:
            return initialise(*args, **kwargs)
        largest = total // 8
        # From three ranks on, other buckets add in another order. So they change only if they must.
        too_large = (
            2 * sum(p.nbytes for p in given["module"].parameters() if p.requires_grad) > total
        )
        if too_large and given.get("bucket_cap_mb") is None and total < 4 * _DEFAULT_BUCKET:
            given["bucket_cap_mb"] = largest / (1 << 20)

        def in_pieces(group: Any, tensors: Any, size: int, *rest: Any) -> None:
            broadcast(group, tensors, min(size, largest), *rest)

        def in_buckets(parameters: Any, sizes: list[int], *rest: Any) -> Any:
            return assign(parameters, [min(s, largest) if too_large else s for s in sizes], *rest)

        with mock.patch.multiple(
            dist, _broadcast_coalesced=in_pieces, _compute_bucket_assignment_by_size=in_buckets
        ):
            initialise(*bound.args, **bound.kwargs)

    DistributedDataParallel.__init__ = with_small_buffers  # type: ignore[method-assign]
