"""Asks transformers what a checkpoint's tensors become in a model that is already built.

Its loader builds a second model over the mapped tensors, which costs no memory. It renames, fuses
and converts them, initialises new heads, and computes buffers.
"""

import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from tidegate.torch._checkpoint import Entry
from tidegate.torch._checkpoint_names import plain_name


@dataclass
class Answer:
    """All names are plain ones, from the outermost module."""

    #: Tied names have the same object.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: Those of `tensors` that the checkpoint lacks, so that they have first values.
    initialised: set[str] = field(default_factory=set)
    #: Those of `initialised` that are outside the base model, as a new classifier is.
    new_heads: set[str] = field(default_factory=set)
    #: The names of the entries that the loader has judged.
    judged: set[str] = field(default_factory=set)
    #: What it has ignored beside a weight, such as scales or a bias, and what has the wrong shape.
    refused: list[str] = field(default_factory=list)
    #: Each gives a model the settings that were saved with the checkpoint.
    settings: list[Callable[[], None]] = field(default_factory=list)


def _can_be_built_again(module: Any) -> bool:
    try:
        inspect.signature(type(module)).bind(module.config)
    except TypeError:
        return False
    # A quantised checkpoint needs other layers than the user's model has.
    return getattr(module.config, "quantization_config", None) is None


def _outermost(module: nn.Module, base: type, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, base) and _can_be_built_again(module):
        yield plain_name(prefix), module
    else:
        for name, child in module.named_children():
            yield from _outermost(child, base, f"{prefix}{name}.")


def _entries_for(
    prefix: str, model: Any, entries: Sequence[Entry], added: str, is_alone: bool
) -> dict[str, Entry]:
    """By their names within the model. The loader itself adds or drops its base model's prefix."""
    by_name = {plain_name(e.name): e for e in entries if ".modules_to_save." not in e.name}
    if added == f"{model.base_model_prefix}.":
        added = ""
    for start in (added + prefix, *((added,) if is_alone else ())):
        if inside := {n.removeprefix(start): e for n, e in by_name.items() if n.startswith(start)}:
            return inside
    return {}


def _set_generation_config(model: Any, saved: Any) -> None:
    """What the user has changed since the model was built stays so."""
    built = type(model.generation_config).from_model_config(model.config).to_dict()
    for name, value in model.generation_config.to_dict().items():
        if value != built.get(name):
            setattr(saved, name, getattr(model.generation_config, name))
    model.generation_config = saved


def _ask(answer: Answer, prefix: str, model: Any, entries: dict[str, Entry]) -> None:
    twin, report = type(model).from_pretrained(
        None,
        config=copy.deepcopy(model.config),
        state_dict={name: entry.tensor for name, entry in entries.items()},
        dtype=model.dtype,
        device_map=None,
        # The user may have replaced a layer. Its weights are then matched by name.
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    mismatched = {name for name, *_ in report["mismatched_keys"]}
    for named in twin.named_parameters, twin.named_buffers:
        tensors = named(remove_duplicate=False)
        answer.tensors |= {prefix + name: t for name, t in tensors if name not in mismatched}
    base = f"{twin.base_model_prefix}." if twin.base_model is not twin else ""
    answer.initialised |= {prefix + name for name in report["missing_keys"]}
    answer.new_heads |= {prefix + n for n in report["missing_keys"] if not n.startswith(base)}
    answer.judged |= {entry.name for entry in entries.values()}
    layers = {name for name, module in twin.named_modules() if module._parameters}
    beside = [name for name in report["unexpected_keys"] if name.rpartition(".")[0] in layers]
    answer.refused += sorted(prefix + name for name in (*beside, *mismatched))

    folder = os.path.dirname(next(iter(entries.values())).path)
    if model.can_generate() and os.path.isfile(os.path.join(folder, "generation_config.json")):
        saved = type(model.generation_config).from_pretrained(folder)
        answer.settings.append(partial(_set_generation_config, model, saved))


def ask_transformers(model: nn.Module, entries: Sequence[Entry], added: str) -> Answer:
    """For each of the library's models in `model`. `added` is as in a Match."""
    answer = Answer()
    library = sys.modules.get("transformers.modeling_utils")
    models = [] if library is None else list(_outermost(model, library.PreTrainedModel))
    for prefix, inner in models:
        if own := _entries_for(prefix, inner, entries, added, is_alone=len(models) == 1):
            _ask(answer, prefix, inner, own)
    return answer
