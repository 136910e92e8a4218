"""The model may change after offload(), and what is new joins the budget."""

import copy
import gc
import inspect
import pickle
import sys
import weakref

import accelerate
import pytest
import steps
import tidegate
import torch
import zoo
from devices import DEVICE
from tidegate.torch._pager import is_paged
from torch import nn

BUDGET = 3 * zoo.LAYER


def assert_within(model, handle):
    """Counts for itself what the pager does not have."""
    tensors, stats = zoo.tensors(model).values(), handle.stats()
    assert all(tensor.device == DEVICE for tensor in tensors)
    kept = sum(tensor.nbytes for tensor in tensors if not is_paged(tensor))
    assert kept <= stats["device_bytes"] <= stats["peak_device_bytes"] <= stats["budget_bytes"]


def assert_follows(offload, build, change, budget):
    def use(model):
        record = [steps.evaluate(model)]
        torch.manual_seed(1)
        model = change(model) or model
        return model, [*record, steps.evaluate_and_train(model)]

    model = build()
    handle = offload(model, budget=budget)
    model, actual = use(model)
    steps.assert_same(actual, use(build().to(DEVICE))[1])
    assert_within(model, handle)
    return model


def to_bf16(model):
    model.to(torch.bfloat16)


def to_double(model):
    model.double()


def child_to_bf16_and_back(model):
    model.layers[1].bfloat16().float()


def assign_data(model):
    for layer in model.layers:
        layer.weight.data = torch.eye(zoo.WIDTH, device=DEVICE)


def assign_parameter(model):
    for layer in model.layers:
        layer.weight = nn.Parameter(torch.eye(zoo.WIDTH, device=DEVICE))


def assign_state(model):
    model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True)


def add_layers(model):
    model.layers.extend(zoo.Stack().layers).to(DEVICE)


def remove_layers(model):
    del model.layers[2:5]


def tie(model):
    model.layers[3].weight = model.layers[0].weight


def parametrise(model):
    nn.utils.parametrizations.weight_norm(model.layers[2])


@pytest.mark.parametrize(
    "change",
    [
        to_bf16,
        to_double,
        child_to_bf16_and_back,
        assign_data,
        assign_parameter,
        assign_state,
        add_layers,
        remove_layers,
        tie,
        parametrise,
    ],
)
@pytest.mark.parametrize("layers_that_fit", [3, 9])
def test_a_change(offload, change, layers_that_fit):
    assert_follows(offload, zoo.Stack, change, layers_that_fit * zoo.LAYER)


def test_resized_embeddings(offload):
    def resize(model):
        model.resize_token_embeddings(2 * zoo.VOCABULARY, mean_resizing=False)

    model = assert_follows(offload, zoo.gpt2, resize, zoo.size(zoo.gpt2()) // 3)
    assert is_paged(model.lm_head.weight)


def add_adapters(model):
    return zoo.with_lora(model)


def merge_adapters(model):
    model = zoo.with_lora(model)
    steps.train(model, steps=1)
    model.merge_adapter()
    steps.evaluate(model)
    model.unmerge_adapter()
    return model.merge_and_unload().requires_grad_()


@pytest.mark.parametrize("change", [add_adapters, merge_adapters])
def test_adapters(offload, change):
    assert_follows(offload, zoo.llama, change, zoo.size(zoo.llama()) // 3)


def test_what_is_removed_is_freed(offload):
    model = zoo.Stack()
    handle = offload(model, budget=BUDGET, host_budget=0)
    steps.evaluate(model)
    before, layer = handle.stats()["spilled_bytes"], weakref.ref(model.layers[7])
    del model.layers[4:]
    steps.evaluate(model)
    gc.collect()
    assert layer() is None and handle.stats()["spilled_bytes"] == before // 2


def test_a_dropped_model_frees_its_homes(offload, tmp_path):
    model = zoo.Stack()
    offload(model, budget=BUDGET, host_budget=0)
    steps.train(model, steps=1)
    del model
    gc.collect()
    with open("/proc/self/maps") as maps:
        assert str(tmp_path) not in maps.read()


def test_a_new_weight_that_is_too_large_names_the_budget(offload):
    model = zoo.Stack()
    offload(model, budget=BUDGET)
    model.extra = nn.Linear(8 * zoo.WIDTH, zoo.WIDTH)
    with pytest.raises(tidegate.BudgetError, match='"extra"'):
        steps.evaluate(model)
    del model.extra
    steps.assert_same(steps.evaluate(model), steps.evaluate(zoo.Stack().to(DEVICE)))


def test_a_replacement_stays_the_callers_tensor(offload):
    model, weight = zoo.Stack(), torch.eye(zoo.WIDTH, device=DEVICE)
    offload(model, budget=BUDGET)
    model.layers[0].weight.data = weight
    steps.evaluate(model)
    weight.zero_()
    assert is_paged(model.layers[0].weight) and not model.layers[0].weight.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_an_independent_plain_model(offload, duplicate):
    model = zoo.gpt2()
    offload(model, budget=zoo.size(model) // 3)
    other = duplicate(model)
    steps.train(model, steps=1)
    assert not any(map(is_paged, zoo.tensors(other).values()))
    steps.assert_same(steps.train(other), steps.train(zoo.gpt2().to(DEVICE)))


@pytest.mark.parametrize("budget", [BUDGET, "64MiB"])
def test_a_step_while_parked(offload, budget):
    def use(model, park):
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(2):
            steps.backward(model, step)
            park()
            optimizer.step()
        return steps.evaluate(model), steps.weights(model)

    model = zoo.Stack()
    handle = offload(model, budget=budget)
    steps.assert_same(use(model, handle.park), use(zoo.Stack().to(DEVICE), lambda: None))


def test_shared_memory_is_refused(offload):
    model = zoo.Stack()
    offload(model, budget=BUDGET, device="cpu")
    with pytest.raises(RuntimeError, match=r"remove\(\)"):
        model.share_memory()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_offload_leaves_the_model_whole(offload):
    package, tried = tidegate.__path__[0], set()
    expected = steps.weights(zoo.Stack(depth=3))

    def interrupt_somewhere_new(frame, event, argument):
        place = frame.f_code.co_filename, frame.f_lineno, event
        # A generator that is being closed cannot raise.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        is_ours = event in ("call", "c_return") and place[0].startswith(package)
        if is_ours and place not in tried and not is_generator:
            tried.add(place)
            raise KeyboardInterrupt

    offload(zoo.Stack(depth=3), budget=2 * zoo.LAYER).remove()
    while True:
        model = zoo.Stack(depth=3)
        try:
            sys.setprofile(interrupt_somewhere_new)
            offload(model, budget=2 * zoo.LAYER)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert not any(p.is_cuda for p in model.parameters())
        offload(model, budget=2 * zoo.LAYER).remove()
        steps.assert_same(steps.weights(model), expected)
    assert len(tried) > 100


def test_a_weight_that_is_given_other_memory_rejoins(offload):
    model = zoo.Stack()
    handle = offload(model, budget=BUDGET)
    steps.evaluate(model)
    for layer in model.layers:
        layer.weight.data.resize_(2 * zoo.WIDTH, zoo.WIDTH)
    assert len(handle.plan()["units"]) == 8
    assert all(map(is_paged, model.parameters()))


def test_weights_that_are_lent_for_a_call_stay_their_owners(offload):
    model, teacher = zoo.Stack(), zoo.Stack().to(DEVICE)
    offload(model, budget=BUDGET)
    torch.func.functional_call(model, dict(teacher.named_parameters()), zoo.batch(model)["x"])
    assert not any(map(is_paged, teacher.parameters()))


@pytest.mark.parametrize("duplicate", [copy.copy, lambda m: m._replicate_for_data_parallel()])
def test_a_shallow_copy_computes_with_its_own_weights(offload, duplicate):
    model = zoo.Stack()
    offload(model, budget=BUDGET)
    other = duplicate(model.layers[0])
    other._parameters = {
        name: torch.zeros_like(p) for name, p in model.layers[0].named_parameters()
    }
    assert not other(zoo.batch(model)["x"]).any()


def test_a_module_may_change_its_class(offload):
    class Negates(nn.Linear):
        def forward(self, x):
            return -super().forward(x)

    assert_follows(offload, zoo.Stack, lambda m: setattr(m.layers[1], "__class__", Negates), BUDGET)


@pytest.mark.parametrize("budget", [BUDGET, "64MiB"])
def test_accelerate_wraps_copies_and_unwraps_it(offload, budget):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model, x = zoo.Stack(), zoo.batch(zoo.Stack())["x"]
    offload(model, budget=budget)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE.type == "cpu")
    try:
        before = accelerator.prepare(model)(x)["logits"]
        other = copy.deepcopy(model)
        model.layers[0].weight.detach().zero_()
        steps.assert_same(other(x)["logits"], before)
        assert not torch.equal(accelerator.unwrap_model(model, False)(x)["logits"], before)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
