"""Describes a model as storages and units. Nothing here changes the model."""

from collections.abc import Iterable, Iterator, Sequence
from ctypes import c_int64, c_uint32, c_uint64
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from tidegate import _abi
from tidegate._c import api
from tidegate.torch._homes import home_of
from tidegate.torch._memory import Geometry

# Batch norm changes its statistics without a trace, so small buffers go home after every use.
_SMALL_BUFFER = 256 << 10


@dataclass(eq=False)
class Weight:
    """A parameter or a buffer, with all of its names."""

    tensor: Tensor
    is_buffer: bool
    names: list[str] = field(default_factory=list)
    owners: list[nn.Module] = field(default_factory=list)


@dataclass(eq=False)
class Storage:
    """Bytes that move as one: a weight's, or those of several that overlap."""

    weights: dict[Weight, Geometry]
    size: int

    @property
    def first(self) -> Weight:
        return next(iter(self.weights))

    @property
    def name(self) -> str:
        return self.first.names[0]

    @property
    def trainable(self) -> bool:
        return any(weight.tensor.requires_grad for weight in self.weights)

    @property
    def written_back(self) -> bool:
        return self.size <= _SMALL_BUFFER and any(weight.is_buffer for weight in self.weights)

    def current(self) -> Tensor:
        """Its bytes where they are, for as long as its weights are as they were found."""
        weight, geometry = next(iter(self.weights.items()))
        start = (int(weight.tensor.storage_offset()) - geometry.offset) * geometry.dtype.itemsize
        return Geometry(torch.uint8, start, (self.size,), (1,)).over(
            weight.tensor.untyped_storage()
        )


@dataclass(eq=False)
class Unit:
    """Storages that come to the device together, as places in a list of them."""

    name: str
    modules: list[nn.Module] = field(default_factory=list)
    storages: list[int] = field(default_factory=list)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with its name, and whether it is a buffer."""
    for tensors, is_buffer in ((module._parameters, False), (module._buffers, True)):
        for name, tensor in tensors.items():
            if tensor is not None:
                yield name, tensor, is_buffer


def _fault(tensor: Tensor) -> str | None:
    if nn.parameter.is_lazy(tensor):
        return "is not initialised yet. Run the model once first"
    if tensor.is_quantized:
        return "is quantised, which is not supported"
    if type(tensor) not in (Tensor, nn.Parameter):
        return (
            f"is a {type(tensor).__name__}. Subclasses of Tensor and Parameter, which quantised "
            "and sharded weights are, are not supported"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is sparse or nested, which is not supported"
    if tensor.is_conj() or tensor.is_neg() or tensor.grad_fn is not None:
        return "is the result of an operation. Replace it with a detached copy"
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"is on {tensor.device}, which is not supported"
    return None


def _check_module(name: str, module: nn.Module) -> None:
    called = f'module "{name}"' if name else "the model"
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(f"{called} is TorchScript, which has no Python code to hook")
    if any(isinstance(value, torch.ScriptObject) for value in vars(module).values()):
        raise TypeError(f"{called} is quantised and packed, which is not supported")
    if hasattr(module, "_hf_hook"):
        raise ValueError(f"{called} has Accelerate's hooks. Load it without a device_map")


def find_weights(model: nn.Module) -> list[Weight]:
    """Raises, with its name, for whatever cannot be offloaded."""
    weights: dict[int, Weight] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        _check_module(prefix, module)
        for name, tensor, is_buffer in own_tensors(module):
            name = f"{prefix}.{name}" if prefix else name
            if fault := _fault(tensor):
                raise TypeError(f'{"buffer" if is_buffer else "parameter"} "{name}" {fault}')
            if (home := home_of(tensor)) is not None and home.take_writes is not None:
                raise ValueError(f'"{name}" is shared with a model that is already offloaded')
            weight = weights.setdefault(id(tensor), Weight(tensor, is_buffer))
            weight.names.append(name)
            weight.owners.append(module)
    return list(weights.values())


def _overlapping(weights: Iterable[Weight]) -> Iterator[list[Weight]]:
    """Views of one large allocation still move apart, unless they share bytes."""
    group: list[Weight] = []
    memory, end = None, 0
    for weight in sorted(weights, key=lambda w: (_memory_of(w.tensor), w.tensor.data_ptr())):
        tensor = weight.tensor
        if group and (_memory_of(tensor) != memory or tensor.data_ptr() >= end):
            yield group
            group, end = [], 0
        group.append(weight)
        memory, end = _memory_of(tensor), max(end, tensor.data_ptr() + Geometry.of(tensor).extent)
    if group:
        yield group


def _memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def find_storages(weights: Sequence[Weight]) -> list[Storage]:
    """In the order of the weights. Empty weights have none."""
    storages = []
    for group in _overlapping(weight for weight in weights if weight.tensor.numel() > 0):
        placed = {weight: Geometry.of(weight.tensor) for weight in group}
        start = min(g.offset * g.dtype.itemsize for g in placed.values())
        start -= start % max(g.dtype.itemsize for g in placed.values())
        placed = {
            weight: g._replace(offset=g.offset - start // g.dtype.itemsize)
            for weight, g in placed.items()
        }
        size = max(g.offset * g.dtype.itemsize + g.extent for g in placed.values())
        storages.append(Storage(placed, size))
    places = {weight: place for place, weight in enumerate(weights)}
    return sorted(storages, key=lambda storage: places[storage.first])


def entry_points(module: nn.Module) -> list[str]:
    """The names of the methods through which a module is called."""
    defined = [name for name in ("encode", "decode") if callable(getattr(type(module), name, None))]
    if "forward" in vars(module) or type(module).forward is not nn.Module.forward:
        defined.append("forward")
    return defined


def _outline(module: nn.Module, parent: int, storages: list[int]) -> _abi.tg_module:
    methods = entry_points(module)
    kind = _abi.TG_CALLED_BY_FORWARD if "forward" in methods else _abi.TG_NEVER_CALLED
    if "encode" in methods and "decode" in methods:
        kind = _abi.TG_CALLED_BY_ENCODE_AND_DECODE
    return _abi.tg_module(parent, kind, (c_uint32 * len(storages))(*storages), len(storages))


def find_units(model: nn.Module, storages: Sequence[Storage], split_above: int) -> list[Unit]:
    """Divides these of the model's storages as the library divides its own modules."""
    modules = dict(model.named_modules())
    places = {name: place for place, name in enumerate(modules)}
    numbers = {id(w.tensor): n for n, storage in enumerate(storages) for w in storage.weights}
    owned = [
        [numbers[id(tensor)] for _, tensor, _ in own_tensors(module) if id(tensor) in numbers]
        for module in modules.values()
    ]
    outlines = (_abi.tg_module * len(modules))()
    for place, (name, module) in enumerate(modules.items()):
        parent = places[name.rpartition(".")[0]] if name else -1
        outlines[place] = _outline(module, parent, owned[place])
    sizes = (c_uint64 * len(storages))(*(storage.size for storage in storages))
    leaders = (c_int64 * len(modules))()
    api.tg_find_units(outlines, len(outlines), sizes, len(sizes), split_above, leaders)

    units: dict[int, Unit] = {}
    for (name, module), own, leader in zip(modules.items(), owned, leaders, strict=True):
        if leader >= 0:
            unit = units.setdefault(leader, Unit(name or type(model).__name__))
            unit.modules.append(module)
            unit.storages += own
    for unit in units.values():
        unit.storages = sorted(set(unit.storages))
    return list(units.values())
