"""With `checkpoint`, every weight gets what from_pretrained() would give it, or the call raises."""

import copy

import accelerate
import peft
import pytest
import saved
import steps
import torch
import transformers
import zoo
from devices import DEVICE
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModelForCausalLM as CausalLM

BUDGET = "320KiB"
TOKENS = torch.arange(3, 15)[None].to(DEVICE)


def on_meta(folder, cls=CausalLM):
    with torch.device("meta"):
        return cls.from_config(transformers.AutoConfig.from_pretrained(folder)).eval()


def assert_refused(offload, model, folder, error, words):
    before = [(p, p.is_meta) for p in model.parameters()]
    with pytest.raises(error, match=words):
        offload(model, BUDGET, checkpoint=folder)
    assert before == [(p, p.is_meta) for p in model.parameters()]


def test_a_tie_that_the_file_contradicts_is_refused(offload, tmp_path):
    saved.untied_t5(tmp_path)
    model = on_meta(tmp_path, transformers.AutoModelForSeq2SeqLM)
    assert_refused(offload, model, tmp_path, ValueError, 'ties "lm_head.weight" to "shared.weight"')


def test_a_tie_that_the_model_has_lost_is_refused(offload, tmp_path):
    zoo.gpt2().save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        model = CausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert_refused(offload, model, tmp_path, ValueError, "lm_head.weight.*tie_weights")


def test_fp8_with_scales_is_refused(offload, tmp_path):
    saved.fp8(tmp_path)
    assert_refused(offload, on_meta(tmp_path), tmp_path, TypeError, "q_proj.weight.*float8")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.update({"lm_head.bias": torch.ones(128)}), '"lm_head.bias": in .* no such'),
        (lambda t: t.pop("lm_head.weight"), '"lm_head.weight": .*not in'),
        (
            lambda t: t.update({"model.layers.9.mlp.up_proj.weight": torch.ones(3)}),
            "layers.9.*no such",
        ),
        (lambda t: t.pop("model.norm.weight"), '"model.norm.weight": .*not in'),
        (lambda t: t.update({"model.norm.weight": torch.ones(3)}), "norm.weight.* has the shape"),
    ],
)
@pytest.mark.parametrize("has_values", [False, True])
def test_a_language_model_that_differs_is_refused(offload, change, words, has_values, tmp_path):
    plain = saved.llama(tmp_path)
    saved.edit_tensors(tmp_path, change)
    assert_refused(offload, plain if has_values else on_meta(tmp_path), tmp_path, ValueError, words)


def _tied():
    model = zoo.Stack()
    model.layers[1].weight = model.layers[0].weight
    return model


@pytest.mark.parametrize(
    ("build", "change", "error", "words"),
    [
        (zoo.Stack, lambda t: t.update(scale=torch.ones(1)), ValueError, '"scale": in'),
        (zoo.Stack, lambda t: t.pop("layers.7.bias"), ValueError, '"layers.7.bias": not in'),
        (_tied, lambda t: None, ValueError, 'ties "layers.1.weight" to "layers.0.weight"'),
        (
            zoo.Stack,
            lambda t: t.update({"layers.2.bias": t["layers.2.bias"].to(torch.float8_e5m2)}),
            TypeError,
            "layers.2.bias.*float8_e5m2",
        ),
    ],
)
def test_any_module_that_differs_is_refused(offload, build, change, error, words, tmp_path):
    tensors = zoo.Stack().state_dict()
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_refused(offload, build(), tmp_path, error, words)


def test_a_head_that_the_user_has_set_keeps_its_values(offload, tmp_path):
    plain = zoo.Stack()
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    for device in "meta", "cpu":
        with torch.device(device):
            model = nn.ModuleDict({"body": zoo.Stack()})
        model["head"] = nn.Linear(4, 4)
        expected = nn.ModuleDict({"body": plain, "head": copy.deepcopy(model["head"])})
        offload(model, BUDGET, checkpoint=tmp_path)
        steps.assert_same(steps.weights(model), steps.weights(expected))


@pytest.mark.parametrize("options", [{}, {"is_trainable": True, "low_cpu_mem_usage": True}])
def test_an_adapter_that_lost_its_values_is_refused(offload, options, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    tuned = peft.get_peft_model(saved.llama(base), peft.LoraConfig(r=4))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_()
    tuned.save_pretrained(adapter)
    loaded = peft.PeftModel.from_pretrained(on_meta(base), adapter, **options)
    assert_refused(offload, loaded, base, ValueError, "lora_A.*lost its values")

    by_hand = peft.get_peft_model(on_meta(base), peft.LoraConfig(r=4))
    peft.set_peft_model_state_dict(by_hand, peft.get_peft_model_state_dict(tuned))
    assert_refused(offload, by_hand, base, ValueError, "lora_A.*lost its values")


def test_a_trained_copy_of_a_layer_is_not_overwritten(offload, tmp_path):
    config = peft.LoraConfig(r=4, modules_to_save=["lm_head"])
    model = peft.get_peft_model(saved.llama(tmp_path), config)
    model.lm_head.modules_to_save["default"].weight.data += 1
    expected = steps.weights(model)
    offload(model, BUDGET, checkpoint=tmp_path)
    steps.assert_same(steps.weights(model), expected)


def test_dora_starts_from_the_base_weights(offload, tmp_path):
    config = peft.LoraConfig(r=4, use_dora=True)
    plain = peft.get_peft_model(saved.llama(tmp_path), config).eval().to(DEVICE)
    model = peft.get_peft_model(on_meta(tmp_path), config).eval()
    offload(model, BUDGET, checkpoint=tmp_path)
    magnitudes = [
        {n: t for n, t in steps.weights(m).items() if "magn" in n} for m in (model, plain)
    ]
    assert magnitudes[0]
    steps.assert_same(*magnitudes)
    steps.assert_same(steps.evaluate(model), steps.evaluate(plain))


def test_experts_are_fused_as_the_library_does_it(offload, tmp_path):
    saved.mixtral(tmp_path)
    model, plain = on_meta(tmp_path), CausalLM.from_pretrained(tmp_path).to(DEVICE)
    offload(model, BUDGET, checkpoint=tmp_path)
    steps.assert_same(model(TOKENS).logits, plain(TOKENS).logits)


def test_a_new_head_is_initialised_as_the_library_does_it(offload, tmp_path):
    saved.llama(tmp_path)
    cls = transformers.AutoModelForSequenceClassification
    model = on_meta(tmp_path, cls)
    torch.manual_seed(1)
    plain = cls.from_pretrained(tmp_path)
    torch.manual_seed(1)
    offload(model, BUDGET, checkpoint=tmp_path)
    steps.assert_same(steps.weights(model), steps.weights(plain))


def test_generation_settings_are_loaded_under_the_users_own(offload, tmp_path):
    saved.with_generation_settings(tmp_path)
    model, plain = on_meta(tmp_path), CausalLM.from_pretrained(tmp_path).to(DEVICE)
    model.generation_config.max_new_tokens = plain.generation_config.max_new_tokens = 16
    offload(model, BUDGET, checkpoint=tmp_path)
    assert model.generation_config.repetition_penalty == 1.5
    steps.assert_same(model.generate(TOKENS), plain.generate(TOKENS))


def test_a_weight_that_is_wider_than_the_model_is_cast_once(offload, tmp_path):
    plain = saved.llama(tmp_path)
    model = on_meta(tmp_path).bfloat16()
    model.lm_head.float()
    offload(model, BUDGET, checkpoint=tmp_path)
    steps.assert_same(model.lm_head.weight, plain.lm_head.weight)
    steps.assert_same(model.model.norm.weight, plain.model.norm.weight.bfloat16())


@pytest.mark.parametrize("extra", ["parameter", "buffer"])
def test_what_the_library_does_not_initialise_is_refused(offload, extra, tmp_path):
    class Scaled(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            if extra == "parameter":
                self.scale = nn.Parameter(torch.full((4,), 3.0))
            else:
                self.register_buffer("scale", torch.full((4,), 3.0), persistent=False)

    config = saved.llama(tmp_path).config
    with torch.device("meta"):
        model = Scaled(config)
    assert_refused(offload, model, tmp_path, ValueError, '"scale": on the meta device')


def test_a_buffer_is_computed_for_the_module_that_the_user_put_there(offload, tmp_path):
    config = copy.deepcopy(saved.llama(tmp_path).config)
    config.rope_parameters["rope_theta"] = 1e6
    model = on_meta(tmp_path)
    rotary = type(model.model.rotary_emb)
    model.model.rotary_emb = rotary(config).to("meta")
    offload(model, BUDGET, checkpoint=tmp_path)
    steps.assert_same(model.model.rotary_emb.inv_freq, rotary(config).inv_freq)


def test_a_bias_that_the_model_has_lost_is_refused(offload, tmp_path):
    saved.llama(tmp_path, attention_bias=True)
    model = on_meta(tmp_path)
    model.model.layers[1].self_attn.q_proj.bias = None
    assert_refused(offload, model, tmp_path, ValueError, "1.self_attn.q_proj.bias.* no such")


def test_a_subclass_with_arguments_of_its_own_gets_the_librarys_layout(offload, tmp_path):
    class Tagged(transformers.MixtralForCausalLM):
        def __init__(self, config, tag):
            super().__init__(config)

    saved.mixtral(tmp_path)
    plain = CausalLM.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = Tagged(plain.config, "tag")
    offload(model, BUDGET, checkpoint=tmp_path)
    steps.assert_same(steps.weights(model), steps.weights(plain))


def test_a_plain_attribute_on_the_meta_device_is_refused(offload, tmp_path):
    save_file(zoo.Stack().state_dict(), tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = zoo.Stack()
        model.layers[3].mix = torch.eye(4)
    assert_refused(offload, model, tmp_path, ValueError, '"layers.3.mix" is on the meta device')
