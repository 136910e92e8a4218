"""Models that we did not write give the same bits, and compute only on device copies."""

import os
import signal

import pytest
import steps
import transformers
import zoo
from devices import run_python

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


@every_tiny_model
def test_outputs_and_training_are_the_same(offload, name, checkpointing):
    steps.assert_unchanged_by(
        offload,
        lambda: zoo.with_checkpointing(TINY[name](), checkpointing),
        steps.evaluate_and_train,
    )


@pytest.mark.parametrize("trainable", ["device", "home"])
def test_adapters_train_the_same_wherever_they_live(offload, trainable):
    build = TINY["llama_lora"]
    steps.assert_unchanged_by(offload, build, steps.evaluate_and_train, trainable=trainable)


def test_whole_blocks_can_be_the_units(offload):
    steps.assert_unchanged_by(offload, zoo.gpt2, steps.evaluate_and_train, split_above="256KiB")


@pytest.mark.cpu("on a GPU, a paged weight's own pointer never points anywhere")
def test_reading_a_home_crashes_in_these_tests():
    program = """
        import steps, tidegate.torch, zoo
        model = zoo.Stack()
        tidegate.torch.offload(model, 3 * zoo.LAYER)
        model.layers[5].register_forward_pre_hook(lambda m, _: m.weight.tolist() and None)
        steps.evaluate(model)
    """
    path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    assert run_python(program, PYTHONPATH=path).returncode == -signal.SIGSEGV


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
def test_real_model(offload, name, task, lora_checkpointing):
    def build():
        model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(name)
        if lora_checkpointing:
            return zoo.with_checkpointing(zoo.with_lora(model), lora_checkpointing)
        return model

    budget = steps.assert_unchanged_by(offload, build, steps.evaluate_and_train)
    print(f"{name}: {zoo.size(build()) / 2**20:.1f} MiB in a budget of {budget / 2**20:.1f} MiB")
