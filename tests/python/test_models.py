"""Models that we did not write give the same bits, and compute only on device copies."""

import pytest
import steps
import torch
import transformers
import zoo
from devices import DEVICE
from watch import Watch

TINY = {
    "gpt2": zoo.gpt2,
    "t5": zoo.t5,
    "bert": zoo.bert,
    "llama": zoo.llama,
    "resnet": zoo.resnet,
    "gpt2_lora": lambda: zoo.with_lora(zoo.gpt2()),
    "llama_lora": lambda: zoo.with_lora(zoo.llama()),
}

every_tiny_model = pytest.mark.parametrize(
    "name, checkpointing",
    [
        (name, kind)
        for name in TINY
        for kind in ("plain", "reentrant", "non_reentrant")
        if name != "resnet" or kind == "plain"  # Its class has no checkpointing.
    ],
)


def assert_computes_on_the_device(offload, folder, build, **options):
    def attempt(budget):
        model = build()
        offload(model, budget=budget, **options)
        with Watch(model, folder) as watch:
            # The first pass learns the order, and the second follows the plan.
            for step in range(2):
                steps.backward(model, step)
                model.zero_grad()
            steps.evaluate(model)
        watch.assert_within(budget)

    steps.in_a_third(build(), attempt)


@every_tiny_model
def test_outputs_and_training_are_the_same(offload, name, checkpointing):
    steps.assert_unchanged_by(
        offload,
        lambda: zoo.with_checkpointing(TINY[name](), checkpointing),
        steps.evaluate_and_train,
    )


@every_tiny_model
def test_operators_use_device_copies_within_the_budget(offload, tmp_path, name, checkpointing):
    assert_computes_on_the_device(
        offload, tmp_path, lambda: zoo.with_checkpointing(TINY[name](), checkpointing)
    )


@pytest.mark.parametrize("trainable", ["device", "home"])
def test_adapters_train_the_same_wherever_they_live(offload, tmp_path, trainable):
    build = TINY["llama_lora"]
    steps.assert_unchanged_by(offload, build, steps.evaluate_and_train, trainable=trainable)
    assert_computes_on_the_device(offload, tmp_path, build, trainable=trainable)


def test_whole_blocks_can_be_the_units(offload):
    steps.assert_unchanged_by(offload, zoo.gpt2, steps.evaluate_and_train, split_above="256KiB")


@pytest.mark.cpu("on a GPU, PyTorch itself refuses to compute with a home copy")
def test_watch_sees_a_home_copy_read_in_forward(offload, tmp_path):
    model = zoo.Stack()
    offload(model, budget=3 * zoo.LAYER)
    home = model.layers[2].weight.data
    model.layers[5].register_forward_hook(lambda module, args, output: output @ home.t())
    with Watch(model, tmp_path) as watch:
        steps.evaluate(model)
    assert watch.home_reads == {("aten.mm.default", "layers.2.weight")}
    with pytest.raises(AssertionError, match="home copies"):
        watch.assert_within(3 * zoo.LAYER)


@pytest.mark.cpu("on a GPU, PyTorch itself refuses to compute with a home copy")
def test_watch_sees_a_home_copy_read_in_backward(offload, tmp_path):
    model = zoo.Stack()
    offload(model, budget=3 * zoo.LAYER)
    home = model.layers[2].bias.data
    output = model(**zoo.batch(model))
    output["logits"].register_hook(lambda gradient: gradient * home)
    with Watch(model, tmp_path) as watch:
        output["loss"].backward()
    assert watch.home_reads == {("aten.mul.Tensor", "layers.2.bias")}


@pytest.mark.cpu("its stand-ins for device copies are Python buffers")
@pytest.mark.parametrize("saved", [False, True])
def test_watch_sees_copies_that_autograd_keeps_alive(tmp_path, saved):
    x = torch.ones(1, 32, requires_grad=True)
    with Watch(torch.nn.Module(), tmp_path) as watch, torch.set_grad_enabled(saved):
        for _ in range(8):
            x = x @ torch.frombuffer(bytearray(zoo.PAGE), dtype=torch.float32).view(32, 32)
    assert watch.device_copies.peak == (8 if saved else 1) * zoo.PAGE


def test_watch_counts_weights_that_were_never_sent_home(tmp_path):
    model = zoo.Stack().to(DEVICE)
    with Watch(model, tmp_path) as watch:
        steps.evaluate(model)
    with pytest.raises(AssertionError, match="exceed the budget"):
        watch.assert_within(zoo.size(model) - 1)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    "name, task, lora_checkpointing",
    [
        ("openai-community/gpt2", "CausalLM", None),
        ("google-t5/t5-small", "Seq2SeqLM", None),
        ("google-bert/bert-base-uncased", "MaskedLM", None),
        ("microsoft/resnet-50", "ImageClassification", None),
        ("openai-community/gpt2", "CausalLM", "reentrant"),
        ("openai-community/gpt2", "CausalLM", "non_reentrant"),
    ],
)
def test_real_model(offload, tmp_path, name, task, lora_checkpointing):
    def build():
        model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name)
        if lora_checkpointing:
            return zoo.with_checkpointing(zoo.with_lora(model), lora_checkpointing)
        return model

    budget = steps.assert_unchanged_by(offload, build, steps.evaluate_and_train)
    assert_computes_on_the_device(offload, tmp_path, build)
    print(f"{name}: {zoo.size(build()) / 2**20:.1f} MiB in a budget of {budget / 2**20:.1f} MiB")
