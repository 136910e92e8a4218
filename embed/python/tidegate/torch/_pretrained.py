"""From a model's name to an offloaded model, through the model's own library."""

import os
import reprlib
import traceback
from pathlib import PurePath
from typing import Any

import torch

from tidegate.torch._checkpoint import open_checkpoint
from tidegate.torch._loading import loading
from tidegate.torch._offload import offload_with
from tidegate.torch._options import Device, Path, Size, Trainable, parse_options


def _check_loader_arguments(arguments: dict[str, Any]) -> None:
    if not arguments.get("weights_only", True):
        raise ValueError(
            "weights_only=False would let the checkpoint run code. If you trust it, load it with "
            "its own library, and call offload()"
        )
    device_map = arguments.get("device_map")
    places = device_map.values() if isinstance(device_map, dict) else [device_map]
    try:
        devices = {torch.device(place) for place in places if isinstance(place, str | torch.device)}
    except RuntimeError:
        devices = None
    if devices is None or len(set(map(str, places))) > 1 or torch.device("meta") in devices:
        raise ValueError(
            f"device_map is {device_map!r}, but Tidegate places the weights. Leave it out, and "
            "give `device` and `budget`"
        )


def _blame_damaged_file(error: Exception) -> None:
    """The libraries' readers seldom name the file. The frames that failed still have its path."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        values = (value for value in frame.f_locals.values() if isinstance(value, str | PurePath))
        for path in filter(os.path.isfile, map(str, values)):
            if path.endswith((".safetensors", ".gguf")):
                try:
                    open_checkpoint(path)
                except ValueError as ours:
                    raise ours from error
            elif frame.f_globals is vars(torch.serialization) and path not in str(error):
                raise ValueError(f"{path}: {error or type(error).__name__}") from error


def from_pretrained(
    cls: Any,
    name: Path,
    /,
    *args: Any,
    budget: Size | None = None,
    total_budget: Size | None = None,
    device: Device | None = None,
    host_budget: Size | None = None,
    spill_dir: Path | None = None,
    trainable: Trainable = "auto",
    split_above: Size | None = None,
    trace: bool = False,
    **kwargs: Any,
) -> Any:
    """Returns what `cls.from_pretrained(name, *args, **kwargs)` does, already offloaded.

    The model is never whole in memory. A tensor that the library does not change stays in its file
    until it is used, and one that it converts goes to the spill file. `handle_of()` gives the
    handle. The named arguments are as for `offload()`.

    Args:
        cls: A model class of transformers or diffusers, an Auto class of PEFT, or a pipeline class.
        name: A name on the Hugging Face Hub, or a folder. For a diffusers class, a file is loaded
            with `from_single_file()`.

    Raises:
        tidegate.BudgetError: A number is too small. Its `smallest_budget` would do.
    """
    options = parse_options(
        budget, total_budget, device, host_budget, spill_dir, trainable, split_above, trace
    )
    if isinstance(cls, torch.nn.Module):
        raise TypeError(f"this {type(cls).__name__} is already loaded. Give it to offload()")
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        raise TypeError(
            "the first argument must be a class with from_pretrained(), such as "
            f"AutoModelForCausalLM, not {reprlib.repr(cls)}"
        )
    if not isinstance(name, str | os.PathLike):
        raise TypeError(
            f"the name must be a string or a path, not a {type(name).__name__}. For an adapter, "
            "give one of PEFT's Auto classes, or call PeftModel.from_pretrained() on the result"
        )
    _check_loader_arguments(kwargs)
    load = cls.from_pretrained
    if hasattr(cls, "from_single_file") and (os.path.isfile(name) or str(name).endswith(".gguf")):
        load, name = cls.from_single_file, os.fspath(name)
    reads_gguf = kwargs.get("gguf_file") is not None or str(name).endswith(".gguf")
    try:
        with loading(options.loading_allowance, options.host, reads_gguf):
            result = load(name, *args, **kwargs)
    except Exception as error:
        _blame_damaged_file(error)
        raise
    # With output_loading_info=True, the model comes with a report.
    offload_with(options, result[0] if isinstance(result, tuple) else result)
    return result
