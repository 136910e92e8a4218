"""Quantised weights stream, for inference and under LoRA."""

import peft
import pytest
import quantisers
import steps
import torch
import transformers
import zoo
from devices import DEVICE
from tidegate.torch._pager import is_paged
from tidegate.torch._survey import find_storages, find_weights
from torch import nn
from watch import Results

own_kernels = pytest.mark.cpu("the emulated GPU cannot run bitsandbytes' own kernels")
every_form = pytest.mark.parametrize(
    "build",
    [
        pytest.param(quantisers.nf4, marks=own_kernels),
        pytest.param(quantisers.bitsandbytes_int8, marks=own_kernels),
        quantisers.torchao_int8,
        quantisers.quanto_int8,
        quantisers.gguf_q4,
        quantisers.layerwise_fp8,
        quantisers.own_subclass,
    ],
)


def sizes(model):
    """The bytes of all its storages, and of those that are not paged."""
    storages = find_storages(find_weights(model))
    return sum(s.size for s in storages), sum(s.size for s in storages if not is_paged(s.memory))


class Adapted(nn.Module):
    """LoRA for any layer. PEFT's knows only some of them."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def with_adapters(model):
    torch.manual_seed(0)
    for layer in model.requires_grad_(False).model.layers:
        layer.self_attn.q_proj = Adapted(layer.self_attn.q_proj)
    return model


@every_form
def test_inference(offload, tmp_path, build):
    plain, model = build(tmp_path).to(DEVICE), build(tmp_path)
    budget = sizes(model)[0] // 3
    handle = offload(model, budget=budget)
    for step in range(4):
        before = handle.stats()
        steps.assert_same(steps.evaluate(model, step), steps.evaluate(plain, step))
        assert sizes(model)[1] <= budget
    after = handle.stats()
    assert after["peak_device_bytes"] <= budget < after["loaded_bytes"] - before["loaded_bytes"]
    assert after["stored_bytes"] == before["stored_bytes"]
    handle.remove()
    steps.assert_same(steps.evaluate(model.to(DEVICE)), steps.evaluate(plain))


@every_form
def test_training_adapters_leaves_no_dequantised_copy_on_the_device(offload, tmp_path, build):
    def train(model):
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        return [(steps.backward(model, step), optimizer.step()) for step in range(3)]

    plain, model = with_adapters(build(tmp_path)).to(DEVICE), with_adapters(build(tmp_path))
    handle = offload(model, budget=sizes(model)[0] // 3)
    steps.assert_same(train(model), train(plain))
    assert handle.plan()["kept"], "the adapters stay on the device"
    with Results(128 * 128) as results:
        loss = model(**zoo.batch(model)).loss
    assert loss.requires_grad and results.on_device() == 0


def test_a_write_to_a_widened_weight_is_kept(offload, tmp_path):
    def use(model):
        layer = model.model.layers[1].mlp.up_proj
        layer.float()
        layer.weight.data.mul_(2)
        layer.to(torch.float8_e4m3fn)

    plain, model = quantisers.layerwise_fp8(tmp_path).to(DEVICE), quantisers.layerwise_fp8(tmp_path)
    offload(model, budget=sizes(model)[0] // 3)
    for each in (plain, model):
        each.model.norm.register_forward_hook(lambda *_, each=each: use(each))
    for _ in range(3):
        steps.assert_same(steps.evaluate(model), steps.evaluate(plain))


def test_a_checkpoint_is_refused(offload, tmp_path):
    with pytest.raises(TypeError, match="quantised"):
        offload(quantisers.own_subclass(tmp_path), budget="1MiB", checkpoint=tmp_path)


@own_kernels
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.pretrained)])
def test_qlora_under_trainer(offload, tmp_path, real):
    def build():
        if real:
            config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
            model = transformers.AutoModelForCausalLM.from_pretrained(
                "HuggingFaceTB/SmolLM2-135M-Instruct", quantization_config=config, device_map="cpu"
            )
        else:
            model = quantisers.nf4(tmp_path / "base")
        return zoo.with_lora(peft.prepare_model_for_kbit_training(model))

    def use(model):
        rows = torch.cat([zoo.batch(model, step)["input_ids"] for step in range(3)])
        data = [{"input_ids": row, "labels": row} for row in rows]
        options = {"max_steps": 3, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
        arguments = steps.trainer_arguments(tmp_path / "run", save_steps=3, **options)
        loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
        return loss, {name: p for name, p in model.named_parameters() if p.requires_grad}

    model = build()
    handle = offload(model, budget=sizes(model)[0] * (7 if real else 3) // 10)
    steps.assert_same(use(model), use(build()))
    assert handle.stats()["loaded_bytes"] > sizes(model)[0]
