"""Decides what each weight gets from a checkpoint, or raises where that could be wrong."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tidegate.torch._checkpoint import Entry, read_checkpoint
from tidegate.torch._checkpoint_names import match_names, plain_name
from tidegate.torch._loading import loading
from tidegate.torch._meta import compute_values
from tidegate.torch._options import Options, Path
from tidegate.torch._survey import Weight
from tidegate.torch._transformers import Answer, ask_transformers

_PLAIN_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_ADVICE = "If its library has a loader, use tidegate.torch.from_pretrained()"


@dataclass
class Values:
    """For the weights that are to get other values than they have."""

    tensors: dict[Weight, Tensor] = field(default_factory=dict)
    #: Those whose values are random, and so differ between processes.
    drawn: set[Weight] = field(default_factory=set)
    #: Those that the checkpoint lacks because it was saved for another task.
    new_heads: set[Weight] = field(default_factory=set)
    settings: list[Callable[[], None]] = field(default_factory=list)

    def apply_settings(self) -> None:
        for apply in self.settings:
            apply()


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(f'"{name}"' for name in names[:5]) + more


def _check_fits(weight: Weight, entry: Entry) -> None:
    tensor, value, name = weight.tensor, entry.tensor, weight.names[0]
    if tensor.shape != value.shape:
        raise ValueError(
            f'"{name}" has the shape {list(tensor.shape)}, but "{entry.name}" in {entry.path} has '
            f"{list(value.shape)}"
        )
    _check_cast(weight, entry)


def _check_cast(weight: Weight, entry: Entry) -> None:
    ours, value = weight.tensor.dtype, entry.tensor
    if ours == value.dtype or {ours, value.dtype} <= _PLAIN_FLOATS:
        return
    # Masks and positions have been saved in many types.
    is_mask = weight.is_buffer and not ours.is_floating_point
    if not (is_mask and torch.equal(value.to(ours).to(value.dtype), value)):
        raise TypeError(
            f'"{weight.names[0]}" is {ours}, but is stored as {value.dtype} in {entry.path}. '
            f"Quantised checkpoints need more than a cast. {_ADVICE}"
        )


def _have_same_bits(first: Tensor, second: Tensor) -> bool:
    if first is second or first.is_set_to(second):
        return True
    as_bytes = (t.detach().contiguous().view(-1).view(torch.uint8) for t in (first, second))
    return first.dtype == second.dtype and torch.equal(*as_bytes)


def _is_saved(weight: Weight) -> bool:
    """Whether state_dict() has it."""
    return weight.names[0].rpartition(".")[2] not in weight.owners[0]._non_persistent_buffers_set


class _Decision:
    def __init__(self, model: nn.Module, weights: list[Weight], path: str) -> None:
        self._model, self._weights, self._path = model, weights, path
        self._entries = read_checkpoint(path)
        self._match = match_names(weights, self._entries)
        self._matched = {e.name for same in self._match.entries.values() for e in same}
        self._answer = Answer()
        self._values = Values()

    def make(self) -> Values:
        # The library would cast these without a word.
        for weight, entries in self._match.entries.items():
            for entry in entries:
                _check_cast(weight, entry)
        for entry in self._entries:
            is_fp8 = entry.tensor.is_floating_point() and entry.tensor.element_size() == 1
            if is_fp8 and entry.name not in self._matched:
                raise TypeError(f'"{entry.name}" in {entry.path} is quantised. {_ADVICE}')
        self._answer = ask_transformers(self._model, self._entries, self._match.added)
        self._values.settings = self._answer.settings
        heads = self._answer.new_heads
        self._values.new_heads = {w for w in self._weights if plain_name(w.names[0]) in heads}
        for weight in self._weights:
            if not self._is_trained_copy(weight):
                self._choose(weight)
        self._check_any_is_found()
        self._check_none_is_ignored()
        self._check_ties_are_kept()
        return self._values

    def _is_trained_copy(self, weight: Weight) -> bool:
        """Whether it is one of PEFT's `modules_to_save`, and has values of its own."""
        name = weight.names[0]
        if weight.tensor.is_meta or ".modules_to_save." not in name or name in self._matched:
            return False
        original = next((w for w in self._weights if plain_name(name) in _originals(w)), None)
        if original is None or original.tensor.is_meta:
            return True
        return not _have_same_bits(original.tensor, weight.tensor)

    def _choose(self, weight: Weight) -> None:
        answer, names = self._answer, [plain_name(name) for name in weight.names]
        named = self._match.entries.get(weight, [])
        loaded = [Entry(n, self._path, answer.tensors[n]) for n in names if n in answer.tensors]
        # A second cast, from the library's type to the weight's, could round twice.
        is_recast = any(entry.tensor.dtype != weight.tensor.dtype for entry in loaded)
        is_copy = ".modules_to_save." in weight.names[0]
        chosen = named if named and (is_recast or is_copy or not loaded) else loaded
        for entry in chosen:
            _check_fits(weight, entry)
            if not _have_same_bits(chosen[0].tensor, entry.tensor):
                raise ValueError(
                    f'the model ties "{entry.name}" to "{chosen[0].name}", but {self._path} has '
                    f"different values for them. Untie them. {_ADVICE}"
                )
        if chosen:
            self._values.tensors[weight] = chosen[0].tensor.detach()

    def _check_any_is_found(self) -> None:
        if self._weights and not self._values.tensors:
            theirs = f'"{self._entries[0].name}"' if self._entries else "nothing"
            raise ValueError(
                f"{self._path} has none of the model's weights: it begins with {theirs}, and the "
                f'model with "{self._weights[0].names[0]}"'
            )

    def _check_none_is_ignored(self) -> None:
        """The checkpoint of an outer model may have more, outside this one."""
        taken = {plain_name(name) for weight in self._values.tensors for name in weight.names}
        names = {plain_name(name) for weight in self._weights for name in weight.names}
        owners = {name.rpartition(".")[0] for name in names}
        # A layer may have lost its bias since it was built. One that is gone is meant to be.
        ignored = [
            n for n in self._answer.tensors if n.rpartition(".")[0] in owners and n not in names
        ]
        ignored += [name for name in self._answer.refused if name not in taken] + [
            name
            for name in (entry.name for entry in self._entries)
            if name not in self._matched
            and name not in self._answer.judged
            and plain_name(name).startswith(self._match.added)
        ]
        if ignored:
            raise ValueError(
                f"{_listed(ignored)}: in {self._path}, but the model has no such weight, so its "
                f"results would differ. Save the checkpoint with the model's own names. {_ADVICE}"
            )

    def _check_ties_are_kept(self) -> None:
        """accelerate.init_empty_weights() unties weights, and training would then differ."""
        first_of: dict[int, Weight] = {}
        for weight in self._values.tensors:
            tensor = self._answer.tensors.get(plain_name(weight.names[0]))
            if not isinstance(tensor, nn.Parameter) or ".modules_to_save." in weight.names[0]:
                continue
            first = first_of.setdefault(id(tensor), weight)
            if first is not weight and not {first, weight} <= self._match.entries.keys():
                raise ValueError(
                    f'{self._path} has one tensor for "{first.names[0]}" and "{weight.names[0]}", '
                    "which the model keeps apart. Call its tie_weights() first"
                )

    def check_none_stays_random(self) -> None:
        """A weight that has values is taken to be meant so only if there is a sign of that."""
        values = self._values
        if any(weight.tensor.is_meta for weight in values.tensors):
            return
        adapters = {
            id(part)
            for module in self._model.modules()
            for name in (*getattr(type(module), "adapter_layer_names", ()), "modules_to_save")
            if (layers := module._modules.get(name)) is not None
            for part in layers.modules()
        }
        left = [
            weight.names[0]
            for weight in self._weights
            if weight not in values.tensors
            and weight.tensor.is_floating_point()
            and weight.tensor.numel() > 0
            and _is_saved(weight)
            and id(weight.owners[0]) not in adapters
            and weight not in values.new_heads
            and plain_name(weight.names[0]).startswith(self._match.dropped)
        ]
        if left:
            raise ValueError(
                f"{_listed(left)}: not in {self._path}, so they would keep their present values. "
                "If that is meant, build the model on the meta device and set them"
            )


def _originals(weight: Weight) -> list[str]:
    return [plain_name(name) for name in weight.names if ".original_module." in name]


def _check_no_attribute_is_empty(model: nn.Module, weights: list[Weight]) -> None:
    """Some operators take a tensor on the meta device, and return whatever was in memory."""
    known = {id(weight.tensor) for weight in weights}
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            # weight_norm, spectral_norm and pruning compute theirs before each call.
            is_computed = {f"{name}_g", f"{name}_orig"} & module._parameters.keys()
            is_empty = isinstance(value, Tensor) and value.is_meta and value.numel() > 0
            if is_empty and id(value) not in known and not is_computed:
                path = f"{prefix}.{name}" if prefix else name
                raise ValueError(
                    f'"{path}" is on the meta device, and is neither a '
                    "parameter nor a buffer, so no checkpoint has it. Compute it again first"
                )


def _compute_the_rest(
    model: nn.Module, weights: list[Weight], values: Values, path: str | None
) -> None:
    empty = [w for w in weights if w.tensor.is_meta and w.tensor.numel()]
    missing = [weight for weight in empty if weight not in values.tensors]
    computed = compute_values(model, missing, values.tensors, values.new_heads)
    values.tensors |= computed
    values.drawn |= computed.keys()
    lost = _listed([weight.names[0] for weight in missing if weight not in computed])
    if lost and path is None:
        raise ValueError(f"{lost}: on the meta device, with no values. Give a checkpoint")
    if lost:
        raise ValueError(
            f"{lost}: on the meta device, and not in {path}. Tie, compute or set such tensors "
            "first, or save the checkpoint with the model's own names"
        )


def find_values(
    model: nn.Module, weights: list[Weight], checkpoint: Path | None, options: Options
) -> Values:
    """It changes nothing in the model."""
    if checkpoint is None:
        _compute_the_rest(model, weights, values := Values(), None)
        return values
    if (part := next((weight for weight in weights if weight.is_part), None)) is not None:
        raise TypeError(
            f'"{part.names[0]}" is quantised, so it cannot come from a checkpoint. {_ADVICE}'
        )
    _check_no_attribute_is_empty(model, weights)
    # The caller may still be inside torch.device("meta").
    with torch.device("cpu"), loading(options.loading_allowance, options.host):
        decision = _Decision(model, weights, os.fspath(checkpoint))
        values = decision.make()
        _compute_the_rest(model, weights, values, os.fspath(checkpoint))
        decision.check_none_stays_random()
    return values
