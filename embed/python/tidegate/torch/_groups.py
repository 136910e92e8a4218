"""Describes a model's parameters to the library's rule for weight decay."""

import ctypes
import math
import re
from typing import Any

from torch import nn

from tidegate import _abi, _c

# Models bring norms of their own, such as LlamaRMSNorm, that share no base class with PyTorch's.
_NORM_CLASS = re.compile(r"(Layer|RMS|Group|Batch|Instance)Norm(\dd|Gated)?$", re.IGNORECASE)


def _kind(module: nn.Module) -> int:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return _abi.TG_OWNER_EMBEDDING
    is_norm = any(_NORM_CLASS.search(c.__name__) for c in type(module).__mro__)
    return _abi.TG_OWNER_NORM if is_norm else _abi.TG_OWNER_OTHER


def _asks(holder: object) -> bool:
    return bool(getattr(holder, "_no_weight_decay", False))


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """The trainable parameters for an optimizer: those that decay, then those that are spared.

    Spared are those of norms and embeddings, names that end in "bias", tensors of fewer than two
    dimensions, and whatever has a true `_no_weight_decay` or is inside a module that has. A tied
    parameter is listed once, as its first owner's. An empty group is left out.
    """
    if not 0 <= weight_decay < math.inf:
        raise ValueError(f"weight_decay is {weight_decay}, but must be finite and at least 0")
    asked = {p for module in model.modules() if _asks(module) for p in module.parameters()}
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        info = _abi.tg_parameter_info(
            name=_c.text(name),
            shape=(ctypes.c_int64 * parameter.dim())(*parameter.shape),
            dimensions=parameter.dim(),
            owner=_kind(model.get_submodule(name.rpartition(".")[0])),
            no_weight_decay=parameter in asked or _asks(parameter),
        )
        decays = ctypes.c_int32()
        _c.api.tg_parameter_decays(ctypes.byref(info), ctypes.byref(decays))
        (decayed if decays else spared).append(parameter)
    if not decayed and not spared:
        raise ValueError("the model has no trainable parameter. Unfreeze one.")
    groups = [(decayed, weight_decay), (spared, 0.0)]
    return [{"params": found, "weight_decay": decay} for found, decay in groups if found]
