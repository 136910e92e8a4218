"""Asks transformers what a checkpoint's tensors become in a model that is already built.

Its loader builds a second model over the mapped tensors, which costs no memory. It renames, fuses
and converts them, and says what is left over on either side.
"""

import contextlib
import copy
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tidegate.torch._checkpoint import Entry
from tidegate.torch._checkpoint_names import plain_name


@dataclass
class Answer:
    """All names are plain ones, from the outermost module."""

    #: What the checkpoint gives. Tied names have the same object.
    tensors: dict[str, Tensor] = field(default_factory=dict)
    #: The weights that it lacks because it was saved for another task, such as a classifier's.
    new_heads: set[str] = field(default_factory=set)
    #: The names of the entries that the loader has judged.
    judged: set[str] = field(default_factory=set)
    #: What it has ignored inside the model, such as scales or more layers, and wrong shapes.
    refused: list[str] = field(default_factory=list)
    #: Each gives a model the settings that were saved with the checkpoint.
    settings: list[Callable[[], None]] = field(default_factory=list)


def _class_to_build(module: Any, base: type) -> Any:
    """Its own, or the nearest that it derives from which needs only a configuration. Or None."""
    # A quantised checkpoint needs other layers than the user's model has.
    if not isinstance(module, base) or getattr(module.config, "quantization_config", None):  # type: ignore[attr-defined]
        return None
    for cls in type(module).__mro__:
        if issubclass(cls, base) and cls.forward is not nn.Module.forward:  # type: ignore[attr-defined]
            with contextlib.suppress(TypeError):
                inspect.signature(cls).bind(None)
                return cls
    return None


def _outermost(module: nn.Module, base: type, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    if (cls := _class_to_build(module, base)) is not None:
        yield plain_name(prefix), module, cls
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


def _new_heads(twin: Any, missing: set[str]) -> set[str]:
    if twin.base_model is twin or type(twin).__name__ in (twin.config.architectures or ()):
        return set()
    # A language model's head cannot be learnt along the way.
    output = twin.get_output_embeddings()
    old = [f"{name}." for name, m in twin.named_modules() if m is output or m is twin.base_model]
    return {name for name in missing if not name.startswith(tuple(old))}


def _is_inside(twin: Any, layers: set[str], name: str) -> bool:
    """Whether it is in a part of the base model, or beside a weight. Another task's head is not."""
    part = name.removeprefix(f"{twin.base_model_prefix}.").partition(".")[0]
    return name.rpartition(".")[0] in layers or twin.base_model._modules.get(part) is not None


def _ask(answer: Answer, prefix: str, model: Any, cls: Any, entries: dict[str, Entry]) -> None:
    # The first values that it draws are not used.
    with torch.random.fork_rng(devices=[]):
        twin, report = cls.from_pretrained(
            None,
            config=copy.deepcopy(model.config),
            state_dict={name: entry.tensor for name, entry in entries.items()},
            dtype=model.dtype,
            # The user may have replaced a layer. Its weights are then matched by name.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    missing, mismatched = set(report["missing_keys"]), {n for n, *_ in report["mismatched_keys"]}
    for name, tensor in twin.state_dict(keep_vars=True).items():
        if name not in missing and name not in mismatched:
            answer.tensors[prefix + name] = tensor
    answer.new_heads |= {prefix + name for name in _new_heads(twin, missing)}
    answer.judged |= {entry.name for entry in entries.values()}
    layers = {name for name, module in twin.named_modules() if module._parameters}
    ignored = [name for name in report["unexpected_keys"] if _is_inside(twin, layers, name)]
    answer.refused += sorted(prefix + name for name in (*ignored, *mismatched))

    folder = os.path.dirname(next(iter(entries.values())).path)
    if model.can_generate() and os.path.isfile(os.path.join(folder, "generation_config.json")):
        saved = type(model.generation_config).from_pretrained(folder)
        answer.settings.append(partial(_set_generation_config, model, saved))


def ask_transformers(model: nn.Module, entries: Sequence[Entry], added: str) -> Answer:
    """For each of the library's models in `model`. `added` is as in a Match."""
    answer = Answer()
    library = sys.modules.get("transformers.modeling_utils")
    models = [] if library is None else list(_outermost(model, library.PreTrainedModel))
    for prefix, inner, cls in models:
        if own := _entries_for(prefix, inner, entries, added, is_alone=len(models) == 1):
            _ask(answer, prefix, inner, cls, own)
    return answer
