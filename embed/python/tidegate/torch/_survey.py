"""Describes a model as storages and units. Nothing here changes the model."""

import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import c_int64, c_uint32, c_uint64
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage, nn

from tidegate import _abi
from tidegate._c import api
from tidegate.torch._memory import Geometry, data_address, storage_id
from tidegate.torch._pager import is_paged

#: Buffers up to this size are statistics and counters, which are written often.
SMALL_BUFFER = 256 << 10
# A quantised weight may keep its scales in an object of its own, and that one its own in another.
_DEEPEST_STATE = 3


@dataclass(eq=False)
class Weight:
    """A parameter, a buffer, or a tensor inside a quantised one, with all of its names."""

    tensor: Tensor
    is_buffer: bool
    #: Whether it belongs to a subclass of Tensor that has other tensors too.
    is_part: bool
    names: list[str] = field(default_factory=list)
    owners: list[nn.Module] = field(default_factory=list)


@dataclass(eq=False)
class Storage:
    """Bytes that move as one: a weight's, or those of several that overlap."""

    #: How each lies in those bytes.
    weights: dict[Weight, Geometry]
    #: Where the bytes are.
    memory: UntypedStorage
    start: int
    size: int
    #: How many tensors of the model are over `memory`.
    known_holders: int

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
    def is_small_buffer(self) -> bool:
        return self.size <= SMALL_BUFFER and any(weight.is_buffer for weight in self.weights)

    @property
    def is_whole(self) -> bool:
        return self.size == self.memory.nbytes()

    def is_held_elsewhere(self) -> bool:
        """Whether a tensor outside the model, or an array that was exported, shares its memory."""
        # `memory` itself is one more.
        return torch._C._storage_Use_Count(self.memory._cdata) > self.known_holders + 1

    def current(self) -> Tensor:
        return Geometry(torch.uint8, self.start, (self.size,), (1,)).over(self.memory)


@dataclass(eq=False)
class Unit:
    """Storages that come to the device together, as places in a list of them."""

    name: str
    modules: list[nn.Module] = field(default_factory=list)
    storages: list[int] = field(default_factory=list)
    #: Whether a router decides if a pass uses it.
    on_demand: bool = False


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with its name, and whether it is a buffer."""
    for tensors, is_buffer in ((module._parameters, False), (module._buffers, True)):
        for name, tensor in tensors.items():
            if tensor is not None:
                yield name, tensor, is_buffer


def fault_of(tensor: Tensor) -> str | None:
    """Why it cannot be offloaded, if it cannot."""
    if nn.parameter.is_lazy(tensor):
        return "is not initialised yet. Run the model once first"
    if tensor.is_quantized:
        return "has a quantised dtype of torch.ao, which is not supported. torchao's weights are"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "is sparse or nested, which is not supported"
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return "belongs to a transform of torch.func"
    if tensor.is_conj() or tensor.is_neg() or tensor.grad_fn is not None:
        return "is the result of an operation. Replace it with a detached copy"
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"is on {tensor.device}, which is not supported"
    return None


def check_supported(model: nn.Module) -> None:
    """Raises, with its name, for whatever cannot be offloaded."""
    for prefix, module in model.named_modules():
        called = f'module "{prefix}"' if prefix else "the model"
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{called} is TorchScript, which is not supported")
        if any(isinstance(value, torch.ScriptObject) for value in vars(module).values()):
            raise TypeError(f"{called} is quantised and packed by torch.ao, which is not supported")
        if hasattr(module, "_hf_hook"):
            raise ValueError(f"{called} has Accelerate's hooks. Load it without a device_map")
        for name, tensor, is_buffer in own_tensors(module):
            if fault := fault_of(tensor):
                name = f"{prefix}.{name}" if prefix else name
                raise TypeError(f'{"buffer" if is_buffer else "parameter"} "{name}" {fault}')


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter)


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass with no memory of its own."""
    return not _is_plain(tensor) and not tensor.is_meta and data_address(tensor) == 0


def tensors_in(value: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Those that have memory, in a tensor, a subclass of one, or an object that holds its state."""
    if isinstance(value, Tensor):
        if fault_of(value):
            return
        if not _is_wrapper(value):
            yield name, value
        if _is_plain(value):
            return
    if depth > _DEEPEST_STATE or isinstance(value, nn.Module | type | types.ModuleType):
        return
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        inner = {key: getattr(value, key) for key in value.__tensor_flatten__()[0]}
    else:
        inner = {} if callable(value) else getattr(value, "__dict__", {})
    for key, item in inner.items():
        yield from tensors_in(item, f"{name}.{key}", depth + 1)


def _weights_of(module: nn.Module) -> Iterator[tuple[str, Tensor, bool, bool]]:
    """Each with its name, whether it is a buffer, and whether it is a part."""
    devices = set()
    for name, tensor, is_buffer in own_tensors(module):
        parts = list(tensors_in(tensor, name))
        is_part = any(part is not tensor for _, part in parts)
        devices |= set() if _is_plain(tensor) else {tensor.device}
        # What a subclass keeps on another device is meant to be there.
        yield from ((n, p, is_buffer, is_part) for n, p in parts if p.device == tensor.device)
    # A quantised layer may move its weight's scales into an object of its own.
    for name, value in vars(module).items() if devices else ():
        if not isinstance(value, Tensor):
            yield from (
                (n, p, False, True) for n, p in tensors_in(value, name) if p.device in devices
            )


def find_weights(model: nn.Module) -> list[Weight]:
    """It passes over whatever check_supported() refuses."""
    weights: dict[int, Weight] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor, is_buffer, is_part in _weights_of(module):
            weight = weights.setdefault(id(tensor), Weight(tensor, is_buffer, is_part))
            weight.names.append(f"{prefix}.{name}" if prefix else name)
            weight.owners.append(module)
    return list(weights.values())


def _overlapping(placed: dict[Weight, Geometry]) -> Iterator[dict[Weight, Geometry]]:
    """Views of one large allocation still move apart, unless they share bytes."""
    group: dict[Weight, Geometry] = {}
    end = 0
    for weight, geometry in sorted(placed.items(), key=lambda item: item[1].start):
        if group and geometry.start >= end:
            yield group
            group = {}
        group[weight], end = geometry, max(end, geometry.start + geometry.extent)
    yield group


def _split(sharing: list[Weight]) -> Iterator[Storage]:
    memory = sharing[0].tensor.untyped_storage()
    placed = {weight: Geometry.of(weight.tensor) for weight in sharing}
    holders = len({id(t) for w in sharing for t in (w.tensor, w.tensor._base) if t is not None})
    # cuDNN wants an RNN's weights in one buffer.
    is_recurrent = all(isinstance(weight.owners[0], nn.RNNBase) for weight in sharing)
    if is_paged(memory) or is_recurrent:
        yield Storage(placed, memory, 0, memory.nbytes(), holders)
        return
    for group in _overlapping(placed):
        start = min(g.start for g in group.values())
        start -= start % max(g.dtype.itemsize for g in group.values())
        size = max(g.start + g.extent for g in group.values()) - start
        moved = {
            w: g._replace(offset=g.offset - start // g.dtype.itemsize) for w, g in group.items()
        }
        yield Storage(moved, memory, start, size, holders)


def find_storages(weights: Iterable[Weight]) -> list[Storage]:
    """In the order of the weights. Empty weights have none."""
    places = {weight: place for place, weight in enumerate(weights)}
    by_memory: dict[int, list[Weight]] = defaultdict(list)
    for weight in places:
        if weight.tensor.numel() > 0:
            by_memory[storage_id(weight.tensor)].append(weight)
    storages = [storage for sharing in by_memory.values() for storage in _split(sharing)]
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


def find_units(
    model: nn.Module,
    storages: Sequence[Storage],
    split_above: int,
    needs: Callable[[nn.Module, Storage], bool],
) -> list[Unit]:
    """Divides these of the model's storages as the library divides its own modules.

    A module's unit has those of its storages that it `needs` whole.
    """
    modules = dict(model.named_modules())
    places = {name: place for place, name in enumerate(modules)}
    numbers: dict[int, set[int]] = defaultdict(set)
    for number, storage in enumerate(storages):
        for owner in (owner for weight in storage.weights for owner in weight.owners):
            if needs(owner, storage):
                numbers[id(owner)].add(number)
    owned = [sorted(numbers[id(module)]) for module in modules.values()]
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
