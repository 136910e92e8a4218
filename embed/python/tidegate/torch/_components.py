"""Gathers the models of a pipeline, a list or a dict, so that they share one budget."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count

from torch import nn


class Components(nn.Module):
    """Stands for several models. It is never called itself."""

    def __init__(self, models: Sequence[tuple[str, nn.Module]]) -> None:
        """A model that is given twice, or is a part of another, counts once."""
        super().__init__()
        seen = {id(part) for _, model in models for part in model.modules() if part is not model}
        for name, model in models:
            if id(model) not in seen:
                seen.add(id(model))
                stem = name.replace(".", "_") or "model"
                names = chain([stem], (f"{stem}_{number}" for number in count(2)))
                self._modules[next(n for n in names if n not in self._modules)] = model


def roots_of(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that the user holds."""
    return list(model.children()) if isinstance(model, Components) else [model]


def _components_of_pipeline(pipeline: object) -> Mapping[str, object] | None:
    """In the order in which they run, if the pipeline says so."""
    components = getattr(pipeline, "components", None)
    if not isinstance(components, Mapping):
        return None
    order = (getattr(pipeline, "model_cpu_offload_seq", None) or "").split("->")
    return {name: components[name] for name in order if name in components} | dict(components)


def models_in(value: object, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each with a name. A pipeline's tokenizers and schedulers, and any None, are passed over."""
    if isinstance(value, nn.Module):
        yield name, value
    elif (components := _components_of_pipeline(value)) is not None:
        for key, component in components.items():
            if isinstance(component, nn.Module) or _components_of_pipeline(component):
                yield from models_in(component, key)
    elif isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for label, item in items:
            if item is not None:
                yield from models_in(item, f"{name}_{label}" if name else str(label))
    else:
        called = f'item "{name}"' if name else "the model"
        hint = ". Give its .model" if isinstance(getattr(value, "model", None), nn.Module) else ""
        raise TypeError(
            f"{called} must be a torch.nn.Module, a diffusers pipeline, or a list or dict of "
            f"those, not a {type(value).__name__}{hint}"
        )
