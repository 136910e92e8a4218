"""torch.compile gives an offloaded model the graphs and the bits of a resident one."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import inductor
import pytest
import steps
import tidegate.torch
import torch
import totals
import zoo
from compiling import (
    WIDTH,
    Block,
    Net,
    compiled_so_far,
    each_block,
    each_block_replaced,
    forget_graphs,
    in_place,
    infer,
    inputs,
    its_forward,
    train,
    whole,
)
from devices import DEVICE, run_python
from torch import nn
from torch._dynamo.utils import counters
from watch import unreadable_homes


@pytest.fixture(autouse=True)
def fresh_compiler():
    inductor.prepare()
    forget_graphs()
    yield
    forget_graphs()


def assert_as_resident(offload, build, compile_it, use, order="after", **options):
    """The same graphs and bits, also after park() and remove(). Returns what was compiled.

    `order` says when the model is compiled: "after" offload(), "before" it, or before it and also
    "used" once.
    """
    expected = use(compile_it(build().to(DEVICE)))
    graphs = compiled_so_far()
    forget_graphs()
    model = build().to(DEVICE)
    compiled = model if order == "after" else compile_it(model)
    if order == "used":
        use(compiled)
    budget = zoo.size(model) // 3
    handle = offload(model, budget=budget, **options)
    compiled = compile_it(model) if order == "after" else compiled
    for change in (lambda: None, lambda: None, handle.park, handle.remove):
        change()
        steps.assert_same(use(compiled), expected)
        assert compiled_so_far() == graphs
    stats = handle.stats()
    assert 0 < stats["peak_device_bytes"] <= budget
    assert stats["loaded_bytes"] > 2 * zoo.size(model)
    return graphs


@pytest.mark.parametrize("order", ["after", "before", "used"])
@pytest.mark.parametrize("way", [whole, in_place, its_forward, each_block, each_block_replaced])
def test_each_way_to_compile_gives_one_graph(offload, way, order):
    graphs = assert_as_resident(offload, Net, lambda m: way(m, fullgraph=True), infer, order)
    assert graphs["graphs"] == 1


@pytest.mark.parametrize("order", ["after", "used"])
@pytest.mark.parametrize("way", [whole, its_forward])
def test_a_sequential_model_gives_one_graph(offload, way, order):
    def build():
        return nn.Sequential(*Net().blocks)

    graphs = assert_as_resident(offload, build, lambda m: way(m, fullgraph=True), infer, order)
    assert graphs["graphs"] == 1


class Breaking(Block):
    def forward(self, x):
        y = self.linear(x)
        torch._dynamo.graph_break()
        return x + self.scale(y)


@pytest.mark.parametrize("way", [whole, each_block])
def test_a_model_breaks_its_graph_only_where_it_does_when_resident(offload, way):
    def compile_it(model):
        return way(model, backend="eager")

    graphs = assert_as_resident(offload, lambda: Net(block=Breaking), compile_it, infer)
    assert graphs["breaks"] > 0


@pytest.mark.parametrize("way", [its_forward, each_block])
def test_generate(offload, way):
    def use(model):
        prompt = zoo.batch(model)["input_ids"]
        return model.eval().generate(prompt, max_new_tokens=3, use_cache=False)

    def compile_it(model):
        return way(model, backend="eager", fullgraph=True, dynamic=True)

    assert_as_resident(offload, lambda: zoo.llama(num_hidden_layers=3), compile_it, use)


def test_lora_with_checkpointing(offload):
    def build():
        return zoo.with_checkpointing(zoo.with_lora(zoo.llama()), "non_reentrant")

    def use(model):
        model.zero_grad()
        return steps.backward(model), steps.gradients(model)

    def compile_it(model):
        return each_block(model, backend="aot_eager", fullgraph=True)

    assert_as_resident(offload, build, compile_it, use)


def test_diffusers_repeated_blocks_share_one_graph(offload):
    import diffusers

    def build():
        torch.manual_seed(0)
        shape = dict(num_attention_heads=2, attention_head_dim=16, in_channels=4, num_layers=6)
        return diffusers.WanTransformer3DModel(
            **shape, out_channels=4, text_dim=16, freq_dim=16, ffn_dim=256, rope_max_seq_len=8
        ).eval()

    def compile_it(model):
        model.compile_repeated_blocks(backend="eager", fullgraph=True)
        return model

    def use(model):
        with torch.no_grad():
            timestep = torch.tensor([5], device=DEVICE)
            return model(inputs((1, 4, 1, 4, 4)), timestep, inputs((1, 3, 16))).sample

    assert assert_as_resident(offload, build, compile_it, use)["graphs"] == 1


def test_autocast_causes_no_recompilation(offload):
    def use(model):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            return infer(model)

    assert_as_resident(offload, Net, lambda m: each_block(m, backend="aot_eager"), use, "used")


@pytest.mark.parametrize("way", [whole, each_block])
def test_training(offload, way):
    expected = train(way(Net().to(DEVICE), fullgraph=True))
    graphs, model = compiled_so_far(), Net()
    handle = offload(model, budget=zoo.size(model) // 3)
    totals.assert_equal(train(way(model, fullgraph=True)), expected)
    assert compiled_so_far() == graphs
    assert handle.stats()["loaded_bytes"] > 3 * zoo.size(model)


def test_generated_kernels_read_device_copies_that_are_loaded_ahead(offload):
    expected = infer(whole(Net().to(DEVICE)))
    forget_graphs()
    model = Net()
    handle = offload(model, budget=zoo.size(model) // 3)
    compiled = whole(model)
    for _ in range(3):
        infer(compiled)
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    misses = handle.stats()["misses"]
    with unreadable_homes(model):
        steps.assert_same(infer(compiled), expected)
    assert handle.stats()["misses"] == misses
    assert handle.stats()["stored_bytes"] == 0


def test_a_function_that_calls_the_model_is_a_call_of_it(offload):
    model = Net()
    expected = infer(whole(copy.deepcopy(model).to(DEVICE)))
    forget_graphs()
    handle = offload(model, budget=zoo.size(model) // 3)
    function = torch.compile(lambda x: model(x), fullgraph=True)
    handle.park()
    for _ in range(3):
        steps.assert_same(infer(function), expected)
    misses = handle.stats()["misses"]
    infer(function)
    assert handle.stats()["misses"] == misses
    assert compiled_so_far()["graphs"] == 1


def test_a_compiled_training_step_has_the_graphs_of_a_resident_one(offload):
    def use(model):
        forget_graphs()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

        @torch.compile(backend="aot_eager")
        def step(x):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(3):
            step(inputs())
        return steps.weights(model), compiled_so_far()["graphs"]

    expected, graphs = use(Net().to(DEVICE))
    model = Net()
    offload(model, budget=zoo.size(model) // 3)
    weights, offloaded_graphs = use(model)
    steps.assert_same(weights, expected)
    assert offloaded_graphs == graphs


class LookingUp(Net):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(1024, WIDTH), nn.Embedding(1024, WIDTH)

    def forward(self, x):
        tokens = torch.arange(WIDTH, device=x.device) * 3
        return super().forward(x + self.words(tokens) + self.places(tokens))


@pytest.mark.cpu("a GPU's kernel needs whole tables")
def test_a_generated_lookup_does_not_load_its_tables(offload):
    expected, model = infer(whole(LookingUp())), LookingUp()
    table = model.words.weight.nbytes
    handle = offload(model, budget=table + 4 * zoo.PAGE)
    compiled = whole(model)
    for _ in range(4):
        before = handle.stats()["loaded_bytes"]
        steps.assert_same(infer(compiled), expected)
    assert handle.stats()["loaded_bytes"] - before < table


@pytest.mark.gpu
def test_a_kernel_whose_weights_do_not_fit_together_names_a_budget_that_works(offload):
    expected, model = infer(whole(LookingUp().to(DEVICE))), LookingUp()
    handle = offload(model, budget=model.words.weight.nbytes + 4 * zoo.PAGE)
    with handle, pytest.raises(tidegate.BudgetError, match="at once") as refusal:
        infer(whole(model))
    offload(model, budget=refusal.value.smallest_budget)
    steps.assert_same(infer(whole(model)), expected)


class Remembering(Block):
    def __init__(self, rows, width):
        super().__init__(rows, width)
        self.register_buffer("sum", torch.zeros(rows, width))

    def forward(self, x):
        self.sum.add_(x)
        return self.linear(x) + self.sum


def test_what_a_generated_kernel_writes_is_kept(offload):
    def use(model):
        compiled = each_block(model, fullgraph=True)
        return [infer(compiled) for _ in range(3)], steps.weights(model)

    steps.assert_unchanged_by(offload, lambda: Net(block=Remembering), use)


def test_the_parts_of_a_container_are_compiled_and_called_on_their_own(offload):
    expected = infer(whole(Net().to(DEVICE)))
    parts = nn.ModuleDict({"first": Net(), "second": Net()})
    handle = offload(parts, budget=zoo.size(parts) // 3)
    first, second = whole(parts["first"], fullgraph=True), parts["second"]
    for _ in range(3):
        with torch.no_grad():
            steps.assert_same(first(inputs().cpu()), expected)
            torch.testing.assert_close(second(inputs().cpu()), expected)
    assert handle.stats()["wait_share"] is not None


def test_a_container_that_fits_leaves_parking_when_a_part_is_called(offload):
    parts = nn.ModuleDict({"only": Net()})
    handle = offload(parts, budget=2 * zoo.size(parts))
    handle.park()
    assert handle.stats()["device_bytes"] == 0
    infer(parts["only"])
    assert handle.stats()["device_bytes"] >= zoo.size(parts)


def test_threads_call_a_compiled_model_at_once(offload):
    model = Net()
    offload(model, budget=zoo.size(model) // 3)
    compiled = each_block(model)
    expected = infer(compiled)
    with ThreadPoolExecutor(3) as threads:
        steps.assert_same(list(threads.map(infer, [compiled] * 9)), [expected] * 9)


def test_a_compiled_model_is_left_as_it_was_found(offload):
    model, resident = Net().to(DEVICE), Net().to(DEVICE)
    infer(whole(resident, backend="eager"))
    attributes = [set(vars(module)) for module in resident.modules()]
    with offload(model, budget=zoo.size(model) // 3):
        infer(whole(model, backend="eager"))
        copied = copy.deepcopy(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert [set(vars(module)) for module in copied.modules()] == attributes


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"mode": "reduce-overhead"}, {"backend": "cudagraphs"}])
def test_cuda_graphs_are_skipped_with_a_warning(offload, options):
    expected = infer(Net().to(DEVICE))
    model = Net()
    offload(model, budget=zoo.size(model) // 3)
    compiled = whole(model, **options)
    for _ in range(4):
        with pytest.warns(RuntimeWarning, match="CUDA graphs are skipped"):
            torch.testing.assert_close(infer(compiled), expected)


@pytest.mark.gpu
def test_a_cuda_graph_from_before_offload_is_not_replayed_on_weights_that_have_left(offload):
    model = Net().to(DEVICE)
    compiled = whole(model, backend="cudagraphs")
    expected = [infer(compiled).clone() for _ in range(3)][-1]
    with offload(model, budget=zoo.size(model) // 3), pytest.warns(RuntimeWarning, match="skipped"):
        steps.assert_same(infer(compiled), expected)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        steps.assert_same(infer(compiled), expected)


@pytest.mark.cpu("it needs a wrapper in C++, which on a GPU needs Triton")
def test_a_wrapper_in_cpp_is_refused(offload):
    model = Net(depth=1)
    offload(model, budget=zoo.size(model) * 3 // 4)
    options = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False}
    with pytest.raises(tidegate.Error, match="without Inductor's cpp_wrapper"):
        infer(whole(model, options=options))


def test_offloading_does_not_import_the_compiler():
    result = run_python(f"""
        import sys, torch, tidegate.torch
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
        tidegate.torch.offload(model, budget="12MiB", device="{DEVICE}")
        expected = model(torch.ones(1024))
        assert "torch._dynamo" not in sys.modules and "torch._inductor" not in sys.modules
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        assert torch.equal(compiled(torch.ones(1024)), expected)
        import torch._inductor.output_code as output_code
        assert output_code.CompiledFxGraph.__call__.__code__.co_name == "call_paging"
    """)
    assert result.returncode == 0, result.stderr
