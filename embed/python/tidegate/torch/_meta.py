"""Values for what is on the meta device and in no checkpoint.

Where the model's library knows how to compute them, it is asked to, on a copy of the module.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tidegate.torch._memory import CPU, bytes_of
from tidegate.torch._survey import Weight

_UNSET = 0xFF
_Initialiser = Callable[[nn.Module], object]


def _reset_adapter(adapter: str, config: Any, layer: Any) -> None:
    layer.reset_lora_parameters(adapter, config.init_lora_weights)
    if config.use_dora:
        layer.lora_variant[adapter].init(layer, adapter)


def _check_adapter_is_new(weight: Weight, config: object) -> None:
    """Loading a trained adapter into a model on the meta device copies nothing.

    Two traces remain. PEFT marks a configuration that it has read from a file, and the copy counts
    as a write. A new adapter's weight has had none since its move to the meta device, or if it was
    made there, those that initialise it: one for an embedding's, and two for a layer's.
    """
    writes = 1 if ".lora_embedding_" in weight.names[0] else 2
    if hasattr(config, "_peft_version_missing") or weight.tensor._version not in (0, writes):
        raise ValueError(
            f'"{weight.names[0]}" belongs to an adapter that was read from a file onto the meta '
            "device, which lost its values if it had any. Offload the base model first, and then "
            "add the adapter"
        )


def _initialisers(
    model: nn.Module, weight: Weight, is_new_head: bool
) -> Iterator[tuple[nn.Module, _Initialiser]]:
    """A module around the weight, and what gives a copy of that module its first values."""
    parts = weight.names[0].split(".")
    path = [model.get_submodule(".".join(parts[:length])) for length in range(len(parts))]
    owner = path[-1]
    if is_new_head or (weight.is_buffer and parts[-1] in owner._non_persistent_buffers_set):
        for module in reversed(path):
            if hasattr(type(module), "_init_weights"):
                yield owner, module._init_weights  # type: ignore[misc]
    configs = next((m.peft_config for m in path if "peft_config" in vars(m)), None)
    for depth, module in enumerate(path[:-1]):
        if isinstance(configs, dict) and hasattr(type(module), "reset_lora_parameters"):
            adapter = parts[depth + 1]
            config = configs.get(adapter)
            # The others change the base weights.
            if getattr(config, "init_lora_weights", None) in (True, "gaussian"):
                _check_adapter_is_new(weight, config)
                yield module, partial(_reset_adapter, adapter, config)


def _is_set(tensor: Tensor) -> bool:
    elements = bytes_of(tensor.untyped_storage()).view(-1, tensor.element_size())
    return not (elements == _UNSET).all(dim=1).any()


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _run(
    module: nn.Module, initialise: _Initialiser, wanted: set[int], known: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    """The values that it gives to those of the module's tensors that are wanted, by their ids."""
    originals, twins = _tensors_of(module), {}
    # DoRA's magnitudes are the norms of the base weight.
    reads_base = bool(getattr(module, "lora_magnitude_vector", None))
    for tensor in originals.values():
        if id(tensor) in wanted:
            twin = torch.empty_like(tensor, device=CPU)
            bytes_of(twin.untyped_storage()).fill_(_UNSET)
        elif reads_base:
            twin = known.get(id(tensor), tensor).detach().to(CPU, tensor.dtype, copy=True)
        else:
            twin = torch.empty_like(tensor, device="meta")
        is_parameter = isinstance(tensor, nn.Parameter)
        twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
    with torch.no_grad(), CPU:
        initialise(duplicate := copy.deepcopy(module, twins))
    made = {
        id(originals[n]): t.detach() for n, t in _tensors_of(duplicate).items() if n in originals
    }
    return {key: value for key, value in made.items() if key in wanted and _is_set(value)}


def compute_values(
    model: nn.Module,
    missing: Sequence[Weight],
    known: Mapping[Weight, Tensor],
    new_heads: set[Weight],
) -> dict[Weight, Tensor]:
    """For those that something can compute. `known` has the values of other weights."""
    wanted = {id(weight.tensor) for weight in missing}
    by_id = {id(weight.tensor): value for weight, value in known.items()}
    values: dict[int, Tensor] = {}
    for weight in missing:
        for module, initialise in _initialisers(model, weight, weight in new_heads):
            if id(weight.tensor) not in values:
                values = _run(module, initialise, wanted, by_id) | values
    return {weight: values[id(weight.tensor)] for weight in missing if id(weight.tensor) in values}
