"""Values for what is on the meta device and in no checkpoint.

Where the model's library knows how to compute them, it is asked to, on a copy of the module.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from tidegate.torch._memory import CPU, bytes_of
from tidegate.torch._survey import Weight

_UNSET = 0xFF
_Initialiser = Callable[[nn.Module], object]


def _reset_adapter(adapter: str, how: object, layer: nn.Module) -> None:
    layer.reset_lora_parameters(adapter, how)  # type: ignore[operator]


def _initialisers(model: nn.Module, weight: Weight) -> Iterator[tuple[nn.Module, _Initialiser]]:
    """A module around the weight, and what gives a copy of that module its first values."""
    parts = weight.names[0].split(".")
    path = [model.get_submodule(".".join(parts[:length])) for length in range(len(parts))]
    owner = path[-1]
    if weight.is_buffer and parts[-1] in owner._non_persistent_buffers_set:
        for module in reversed(path):
            if hasattr(type(module), "_init_weights"):
                yield owner, module._init_weights  # type: ignore[misc]
    configs = next((m.peft_config for m in path if "peft_config" in vars(m)), None)
    for depth, module in enumerate(path[:-1]):
        if isinstance(configs, dict) and hasattr(type(module), "reset_lora_parameters"):
            adapter = parts[depth + 1]
            how = getattr(configs.get(adapter), "init_lora_weights", None)
            # The others start from the base weights' values.
            if how in (True, "gaussian"):
                yield module, partial(_reset_adapter, adapter, how)


def _is_set(tensor: Tensor) -> bool:
    elements = bytes_of(tensor.untyped_storage()).view(-1, tensor.element_size())
    return not (elements == _UNSET).all(dim=1).any()


def _run(module: nn.Module, initialise: _Initialiser, wanted: set[int]) -> dict[int, Tensor]:
    """The values that it gives to those of the module's tensors that are wanted, by their ids."""
    twins: dict[int, Tensor] = {}
    for tensor in (*module.parameters(), *module.buffers()):
        twin = torch.empty_like(tensor, device=CPU if id(tensor) in wanted else "meta")
        if id(tensor) in wanted:
            bytes_of(twin.untyped_storage()).fill_(_UNSET)
        is_parameter = isinstance(tensor, nn.Parameter)
        twins[id(tensor)] = nn.Parameter(twin, tensor.requires_grad) if is_parameter else twin
    with torch.no_grad(), CPU:
        initialise(copy.deepcopy(module, dict(twins)))
    return {key: twin.detach() for key, twin in twins.items() if key in wanted and _is_set(twin)}


def compute_values(
    model: nn.Module, missing: Sequence[Weight], checkpoint: object
) -> dict[Weight, Tensor]:
    """Raises, with their names, for those that nothing can compute."""
    wanted = {id(weight.tensor) for weight in missing}
    values: dict[int, Tensor] = {}
    for weight in missing:
        for module, initialise in _initialisers(model, weight):
            if id(weight.tensor) not in values:
                values = _run(module, initialise, wanted) | values
    if lost := [weight for weight in missing if id(weight.tensor) not in values]:
        names = ", ".join(f'"{weight.names[0]}"' for weight in lost[:5])
        names += f" and {len(lost) - 5} more" if len(lost) > 5 else ""
        if checkpoint is None:
            raise ValueError(f"{names}: on the meta device, with no values. Give a checkpoint")
        raise ValueError(
            f"{names}: on the meta device, and not in {checkpoint}. Tie or set such weights "
            "first, or save the checkpoint with the model's own names"
        )
    return {weight: values[id(weight.tensor)] for weight in missing}
