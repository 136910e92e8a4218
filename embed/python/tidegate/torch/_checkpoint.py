"""Finds a model's weights in a safetensors checkpoint."""

import ctypes
import os
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from ctypes import c_uint64
from typing import Any, NamedTuple

import torch
from torch import nn

from tidegate import _abi, _c
from tidegate._c import api
from tidegate.torch._survey import Weight

_DTYPES: dict[str, torch.dtype] = {
    "BOOL": torch.bool,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# What PEFT, torch.compile and checkpoint_wrapper add to the name of a weight that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(base_layer|original_module|modules_to_save\.[^.]+|_orig_mod"
    r"|_checkpoint_wrapped_module)\."
)
# As the first BERT checkpoints spell them.
_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


class Entry(NamedTuple):
    """A tensor in a checkpoint."""

    name: str
    dtype_name: str
    shape: tuple[int, ...]
    path: bytes
    offset: int
    size: int

    @property
    def dtype(self) -> torch.dtype:
        if self.dtype_name not in _DTYPES:
            raise TypeError(f'"{self.name}" is stored as {self.dtype_name}, which PyTorch lacks')
        return _DTYPES[self.dtype_name]


def _read(path: str | os.PathLike[str]) -> Iterator[Entry]:
    checkpoint, count = _c.Handle("checkpoint", _c.text(os.path.abspath(path))), c_uint64()
    api.tg_checkpoint_count(checkpoint, ctypes.byref(count))
    for index in range(count.value):
        e = _abi.tg_checkpoint_entry()
        api.tg_checkpoint_tensor(checkpoint, index, ctypes.byref(e))
        shape = tuple(e.shape[: e.dimensions])
        yield Entry(os.fsdecode(e.name), e.dtype.decode(), shape, e.path, e.offset, e.size)


def _renamings(model: nn.Module) -> list[Any]:
    """transformers 5 spells some models' weights one way in files and another in memory."""
    mapping: Any = sys.modules.get("transformers.conversion_mapping")
    if not hasattr(mapping, "get_model_conversion_mapping"):
        return []
    base = sys.modules["transformers"].PreTrainedModel
    inner = next((module for module in model.modules() if isinstance(module, base)), None)
    conversions = [] if inner is None else mapping.get_model_conversion_mapping(inner)
    # The others join or split tensors.
    return [each for each in conversions if not getattr(each, "operations", None)]


def _plain(name: str) -> str:
    for old, new in _OLD_NAMES.items():
        if name.endswith(old):
            name = name.removesuffix(old) + new
    return _WRAPPERS.sub("", name)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to cut it before a component, from ("", name) on."""
    for at in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
        yield name[:at], name[at:]


def _best_prefixes(ours: Iterable[str], theirs: Iterable[str]) -> tuple[str, str]:
    """What to take off the model's names, or put before them, so that most are in the checkpoint.

    A checkpoint is often of the model inside this one, or of one around it.
    """
    ours, theirs = set(ours), set(theirs)
    votes = Counter(
        (head, "") for name in ours for head, rest in _splits(name) if rest in theirs
    ) + Counter(
        ("", head) for name in theirs for head, rest in _splits(name) if head and rest in ours
    )
    ranked = sorted(votes, key=lambda pair: (-votes[pair], pair))
    if len(ranked) > 1 and ranked[0] != ("", "") and votes[ranked[0]] == votes[ranked[1]]:
        first, second = ("".join(pair) for pair in ranked[:2])
        raise ValueError(
            f'the checkpoint and the model match as well at "{first}" as at "{second}". '
            "Save it with the model's own names"
        )
    return ranked[0] if ranked else ("", "")


def _spellings(name: str, dropped: str, added: str) -> Iterator[str]:
    """A head beside the inner model, such as lm_head, loses only the part that they share."""
    for head, rest in reversed(list(_splits(name))):
        if dropped.startswith(head):
            yield added + rest
            if added:
                yield rest
            return


def _check(weight: Weight, entry: Entry) -> None:
    tensor, name = weight.tensor, weight.names[0]
    if tuple(tensor.shape) != entry.shape:
        raise ValueError(
            f'"{name}" has the shape {list(tensor.shape)}, but "{entry.name}" in '
            f"{os.fsdecode(entry.path)} has {list(entry.shape)}"
        )
    if not weight.is_buffer and entry.dtype.is_floating_point != tensor.dtype.is_floating_point:
        raise TypeError(
            f'"{name}" is {tensor.dtype}, but is stored as {entry.dtype_name}. Quantised '
            "checkpoints are not supported"
        )


def find_entries(
    model: nn.Module, weights: Sequence[Weight], path: str | os.PathLike[str]
) -> Mapping[Weight, Entry]:
    """Those of the weights that the checkpoint has, under any of their names."""
    entries: dict[str, list[Entry]] = defaultdict(list)
    renamings = _renamings(model)
    for entry in _read(path):
        renamed = entry.name
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        for name in dict.fromkeys(map(_plain, (entry.name, renamed))):
            entries[name].append(entry)
    prefixes = _best_prefixes((_plain(name) for w in weights for name in w.names), entries)
    found = {}
    for weight in weights:
        same = [
            entry
            for name in weight.names
            for spelling in _spellings(_plain(name), *prefixes)
            for entry in entries.get(spelling, ())
        ]
        if same:
            # A wrapper's own copy and the original have one plain name.
            found[weight] = next((e for e in same if e.name in weight.names), same[0])
            _check(weight, found[weight])
    if weights and not found:
        theirs = f'"{next(iter(entries))}"' if entries else "nothing"
        raise ValueError(
            f"{os.fspath(path)} has none of the model's weights: it begins with {theirs}, and "
            f'the model with "{weights[0].names[0]}"'
        )
    left_out = [weight for weight in weights if not weight.is_buffer and weight not in found]
    taken = {entry.name for entry in found.values()}
    names = {_plain(name) for weight in found for name in weight.names}
    unused = [
        e.name
        for same in entries.values()
        for e in same
        if e.name not in taken and e.name not in names
    ]
    if left_out and unused:
        warnings.warn(
            f'{len(left_out)} parameters, such as "{left_out[0].names[0]}", are not in '
            f'{os.fspath(path)}, and it has tensors that the model lacks, such as "{unused[0]}"',
            stacklevel=4,
        )
    return found
