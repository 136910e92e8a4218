"""What PyTorch programs ask of their allocator. torch_check.py runs each scenario on two of them.

A scenario asserts what must hold on any allocator, and returns the numbers that must be the same on
both. They need no network. The most valuable come first.
"""

import gc
import importlib.util
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import tidegate.torch
import torch

MIB = 1 << 20
SCENARIOS = {}
# These tensors are freed only while the interpreter exits.
survivors = []


class Allocator:
    """The allocator of one process: Tidegate's pool, or else PyTorch's own."""

    def __init__(self, on_pool):
        self.on_pool = on_pool

    def install(self, devices=None):
        if not self.on_pool or survivors:
            return
        pools = tidegate.torch.install_allocator(devices=devices).values()
        survivors.append(filled(0, MIB, devices[0] if devices else "cuda"))
        live = sum(pool.stats()["live_bytes"] for pool in pools)
        assert live >= MIB, "a new tensor is not in the pool"


@dataclass
class Scenario:
    run: Callable
    #: Returns what this machine lacks for it, if anything.
    lacks: Callable
    #: Relative and absolute, for its results.
    tolerance: float
    #: Whether it calls Allocator.install() itself, and so needs a new process.
    installs: bool


def scenario(*, gpus=1, modules=(), cudnn=False, tolerance=0, installs=False):
    def lacks():
        if gpus > 0 and not (torch.cuda.is_available() and torch.cuda.device_count() >= gpus):
            return "it needs a GPU" if gpus == 1 else f"it needs {gpus} GPUs"
        if cudnn and not (torch.backends.cudnn.is_available() and torch.backends.cudnn.enabled):
            return "it needs cuDNN"
        missing = [name for name in modules if importlib.util.find_spec(name) is None]
        return f"it needs {' and '.join(missing)}" if missing else None

    def register(function):
        SCENARIOS[function.__name__] = Scenario(function, lacks, tolerance, installs)
        return function

    return register


def filled(value, size=16 * MIB, device="cuda"):
    return torch.full((size,), value, dtype=torch.uint8, device=device)


def holds(tensor, value):
    return bool(tensor.cpu().eq(value).all())


def empty_cache():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def train(model, input_shape, device="cuda", steps=5, forward=None):
    """Returns the losses. `forward` is called in the model's place."""
    model.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (forward or model)(torch.randn(input_shape).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def perceptron():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 64))


@scenario()
def training(_):
    return train(perceptron(), (32, 64))


@scenario()
def statistics(_):
    empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()
    tensors = [filled(1, size) for size in (1, 1000, 100_000, 128 * MIB, 64 * MIB)]
    del tensors[-1]
    during = torch.cuda.memory_stats()
    assert torch.cuda.max_memory_reserved() >= torch.cuda.max_memory_allocated() > 192 * MIB
    assert "Allocated memory" in torch.cuda.memory_summary()
    del tensors
    empty_cache()
    assert torch.cuda.memory_reserved() <= during["reserved_bytes.all.peak"] - 160 * MIB
    keys = [
        f"{what}.all.{when}"
        for what in ("allocation", "allocated_bytes", "requested_bytes")
        for when in ("current", "peak", "allocated", "freed")
    ]
    left = torch.cuda.memory_allocated() - before.get("allocated_bytes.all.current", 0)
    return {key: during[key] - before.get(key, 0) for key in keys} | {"left": left}


@scenario()
def out_of_memory(_):
    kept = filled(3)
    observed = []
    torch._C._cuda_attach_out_of_memory_observer(lambda device, *_: observed.append(device))
    total = torch.cuda.mem_get_info()[1]

    def fits(size):
        try:
            torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            return False
        return True

    empty_cache()
    errors_before = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 400 * MIB) / total)
    # A search for the batch size. The last size fits only if the one before it is given back.
    within_fraction = [fits(size * MIB) for size in (1024, 512, 256, 320)]
    torch.cuda.set_per_process_memory_fraction(1.0)
    within_device = [fits(2 * total), fits(512 * MIB)]
    assert holds(kept, 3)
    errors = torch.cuda.memory_stats()["num_ooms"] - errors_before
    return [within_fraction, within_device, observed, errors]


@scenario()
def record_stream(_):
    side = torch.cuda.Stream()
    # Growing the pool or loading a kernel may wait for the device, which would hide a fault.
    empty_cache()
    filled(0, 256 * MIB)
    torch.cuda._sleep(1)
    copy, source = filled(0), filled(1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        copy.copy_(source)
    source.record_stream(side)
    address = source.data_ptr()
    del source
    others = [filled(2) for _ in range(4)]
    torch.cuda.current_stream().synchronize()
    assert not side.query(), "the default stream waited for the reader, or that ended too soon"
    assert all(abs(other.data_ptr() - address) >= copy.nbytes for other in others)
    side.synchronize()
    return [holds(copy, 1), *(holds(other, 2) for other in others)]


@scenario()
def graphs_that_share_a_pool(_):
    size, steps = 16 * MIB, 20

    def chain(tensor):
        for _ in range(steps):
            tensor = tensor + 1
        return tensor

    source = filled(0, size)
    chain(source)
    empty_cache()
    before = torch.cuda.memory_reserved()
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        middle = chain(source)
    with torch.cuda.graph(second, pool=first.pool()):
        result = chain(middle)
    # Three tensors are live at the peak, of the 40 that are made.
    held = torch.cuda.memory_reserved()
    assert held - before <= 5 * size, f"the graphs hold {(held - before) // MIB} MiB"

    replays = []
    for value in 1, 2:
        # Neither of these may take the memory of the graphs' temporaries.
        empty_cache()
        bystanders = [filled(7, size) for _ in range(6)]
        source.fill_(value)
        first.replay()
        second.replay()
        assert all(holds(bystander, 7) for bystander in bystanders)
        replays.append(holds(result, value + 2 * steps))
    del first, second, middle, result, bystanders
    empty_cache()
    assert torch.cuda.memory_reserved() <= held - 2 * size, "the graphs' memory was not given back"
    return replays


@scenario()
def mem_pool(_):
    pool = torch.cuda.MemPool()

    def is_in_pool(tensor):
        return any(0 <= tensor.data_ptr() - s["address"] < s["total_size"] for s in pool.snapshot())

    with torch.cuda.use_mem_pool(pool):
        first = filled(1)
        address = first.data_ptr()
        was_in_pool = is_in_pool(first)
        del first
    outside = filled(2)
    with torch.cuda.use_mem_pool(pool):
        second = filled(3)
        users = pool.use_count()
    return {
        "in the pool": [was_in_pool, is_in_pool(outside), is_in_pool(second)],
        "reused": second.data_ptr() == address,
        "users": [users, pool.use_count()],
        "intact": [holds(outside, 2), holds(second, 3)],
    }


@scenario()
def snapshot_and_history(_):
    size = 6 * MIB + 512
    torch.cuda.memory._record_memory_history(stacks="python")
    tensor = filled(1, size)
    blocks = [block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"]]
    (block,) = (block for block in blocks if block["address"] == tensor.data_ptr())
    del tensor
    empty_cache()
    history = torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    assert block["state"] == "active_allocated"
    assert "filled" in [frame["name"] for frame in block["frames"]]
    own = (e for e in history if (e.get("addr"), e["size"]) == (block["address"], size))
    actions = [entry["action"] for entry in own]
    assert actions == ["alloc", "free_requested", "free_completed"], actions
    return block["requested_size"]


@scenario(cudnn=True, tolerance=1e-3)
def cudnn_benchmark(_):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(8, 32, 3), torch.nn.Tanh(), torch.nn.Conv2d(32, 8, 3)
    )
    # Each process may find another algorithm the fastest, and so round differently.
    with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False):
        return train(model, (16, 8, 64, 64))


@scenario(gpus=2)
def two_gpus(_):
    there = filled(5).to("cuda:1")
    back = (there + 1).to("cuda:0")
    return [holds(back, 6), torch.cuda.memory_allocated(1)]


@scenario(modules=("transformers",), tolerance=1e-4)
def llama(_):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes))
    if importlib.util.find_spec("accelerate"):
        # This way of loading asks the allocator for its statistics.
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = LlamaForCausalLM.from_pretrained(folder, device_map="cuda")
    optimizer = torch.optim.SGD(model.cuda().train().parameters(), lr=0.1)
    losses = []
    for length in 16, 40, 24:
        batch = torch.randint(3, 256, (2, length)).cuda()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    tokens = model.eval().generate(
        batch,
        attention_mask=torch.ones_like(batch),
        min_new_tokens=6,
        max_new_tokens=6,
        pad_token_id=0,
    )
    return [losses, tokens.tolist()]


def add_one_in_child(connection, on_pool):
    Allocator(on_pool).install()
    shared = connection.recv()
    shared += 1
    torch.cuda.synchronize()
    del shared
    connection.send(None)


@scenario()
def sharing_with_a_process(allocator):
    spawn = torch.multiprocessing.get_context("spawn")
    connection, theirs = spawn.Pipe()
    child = spawn.Process(target=add_one_in_child, args=(theirs, allocator.on_pool), daemon=True)
    child.start()
    theirs.close()
    # It starts inside one of the allocator's mappings, and ends in another.
    before, shared, after = filled(1, 3 * MIB), filled(4, 5 * MIB), filled(1, 3 * MIB)
    connection.send(shared)
    connection.recv()
    child.join()
    return [holds(before, 1), holds(shared, 5), holds(after, 1), child.exitcode]


@scenario(installs=True)
def late_install(allocator):
    model = perceptron().cuda()
    old = filled(1)
    allocator.install()
    losses = train(model, (32, 64))
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        new = old + 1
    old.record_stream(side)
    del old
    empty_cache()
    return [losses, holds(new, 2)]


def train_compiled(**options):
    """Trains through CUDA graphs that branch, so that PyTorch restores its pool's checkpoints."""
    from torch._inductor import cudagraph_trees

    model = perceptron()
    trunk = torch.compile(model, **options)
    heads = [torch.compile(head, **options) for head in (lambda x: x.sin(), lambda x: x.cos())]
    # Each path is warmed up, recorded and replayed before the other is taken.
    path = [0, 0, 0, 1, 1, 1, 0, 1]

    def forward(inputs):
        torch.compiler.cudagraph_mark_step_begin()
        return heads[path.pop(0)](trunk(inputs))

    losses = train(model, (32, 64), steps=len(path), forward=forward)
    manager = cudagraph_trees.get_manager(0, create_if_none_exists=False)
    checkpoints = manager.debug_checkpointing_counter
    assert checkpoints > 0, "no checkpoint of the graphs' pool was restored"
    torch.compiler.reset()
    return [losses, checkpoints]


@scenario()
def graph_trees(_):
    # This backend has reduce-overhead's graphs and checkpoints, and needs no compiler.
    return train_compiled(backend="cudagraphs")


@scenario(modules=("triton",), tolerance=1e-4)
def reduce_overhead(_):
    from torch._inductor import config

    # Starting a process for each core would take longer than these few kernels do.
    with config.patch(compile_threads=1):
        return train_compiled(mode="reduce-overhead")


@scenario(gpus=0, installs=True)
def on_the_cpu(allocator):
    allocator.install(["cpu"])
    return train(perceptron(), (32, 64), device="cpu")
