"""A data loader's batches, for the throughput harness: repeatable, summarised and moved."""

import ctypes
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from tidegate._abi import tg_batch_summary

# A step's time includes its checksum, so a large tensor is sampled.
_MOST_CHECKED = 1 << 14


def repeat(loader: Iterable[Any], seed: int) -> Iterator[Any]:
    """Epoch after epoch, with random numbers of its own: a compiled model draws other ones."""
    state = torch.Generator().manual_seed(seed).get_state()
    batches = _epochs(loader)
    while True:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            batch = next(batches)
            state = torch.get_rng_state()
        yield batch


def _epochs(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise ValueError("the loader has no batches, or cannot begin again after its last")


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)


def moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if isinstance(batch, Mapping):
        return {key: moved(part, device) for key, part in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [moved(part, device) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)
    return batch


def summary(batch: Any) -> tg_batch_summary:
    """Its shape is that of `input_ids`, or else of its first tensor."""
    tensors = list(_tensors(batch))
    named = batch if isinstance(batch, Mapping) else {}
    first = named.get("input_ids", next((t for t in tensors if t.dim() > 0), None))
    if not isinstance(first, torch.Tensor):
        raise TypeError(f"a batch is a {type(batch).__name__} with no tensor of rows in it")
    rows = len(first)
    length = first.shape[1] if first.dim() == 2 and not first.is_floating_point() else 1
    tokens = rows * length
    mask = named.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.shape == (rows, length):
        tokens = int(mask.count_nonzero())
    checksum = 0
    for tensor in tensors:
        flat = tensor.detach().to_dense().reshape(-1)
        # An odd stride, so that it does not keep to a few columns.
        sample = flat[:: len(flat) // _MOST_CHECKED | 1].cpu().contiguous()
        checksum = zlib.crc32(ctypes.string_at(sample.data_ptr(), sample.nbytes), checksum)
    return tg_batch_summary(rows, length, tokens, checksum)
