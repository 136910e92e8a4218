"""Models that take their weights from a safetensors checkpoint."""

import copy

import pytest
import tidegate.torch
import torch
import transformers
from devices import DEVICE
from safetensors.torch import load_file, save_file
from torch import nn

TOKENS = torch.arange(12).view(2, 6).to(DEVICE)
SMALL = dict(vocab_size=64, hidden_size=64, num_hidden_layers=3, num_attention_heads=2)
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SMALL, n_positions=16, bos_token_id=0, eos_token_id=0),
    "bert": transformers.BertConfig(**SMALL, intermediate_size=128, max_position_embeddings=16),
    "llama": transformers.LlamaConfig(**SMALL, intermediate_size=128),
}
BUDGET = "96KiB"


def build(name, kind=None):
    auto = transformers.AutoModelForMaskedLM if name == "bert" else None
    return (kind or auto or transformers.AutoModelForCausalLM).from_config(CONFIGS[name]).eval()


def on_meta(make, *arguments):
    with torch.device("meta"):
        return make(*arguments)


def layers():
    return nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)), nn.BatchNorm1d(64))


@pytest.fixture
def saved(tmp_path):
    model = layers()
    model(torch.randn(4, 64))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    return model.to(DEVICE).eval(), tmp_path / "model.safetensors"


@pytest.mark.parametrize("budget", [BUDGET, "1GiB"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_meta_model_equals_the_saved_one(name, budget, tmp_path):
    plain = build(name).to(DEVICE)
    plain.save_pretrained(tmp_path, max_shard_size="100KB")
    model = on_meta(build, name)
    parameters = list(model.parameters())
    with tidegate.torch.offload(model, budget, checkpoint=tmp_path):
        assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)
    assert torch.equal(model.to(DEVICE)(TOKENS).logits, plain(TOKENS).logits)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))


def test_the_checkpoint_may_be_of_the_inner_model_or_an_outer_one(tmp_path):
    plain = build("gpt2").to(DEVICE)
    plain.transformer.save_pretrained(tmp_path / "inner")
    plain.save_pretrained(tmp_path / "outer")
    outer, inner = on_meta(build, "gpt2"), on_meta(build, "gpt2", transformers.AutoModel)
    tidegate.torch.offload(outer, BUDGET, checkpoint=tmp_path / "inner")
    tidegate.torch.offload(inner, BUDGET, checkpoint=tmp_path / "outer")
    assert torch.equal(outer(TOKENS).logits, plain(TOKENS).logits)
    assert torch.equal(inner(TOKENS)[0], plain.transformer(TOKENS)[0])


def test_peft_adapters_get_their_usual_first_values(tmp_path):
    peft = pytest.importorskip("peft")
    plain = build("llama").to(DEVICE)
    plain.save_pretrained(tmp_path)
    model = peft.get_peft_model(on_meta(build, "llama"), peft.LoraConfig(r=2)).eval()
    handle = tidegate.torch.offload(model, BUDGET, checkpoint=tmp_path)
    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert set(handle.plan()["kept"]) == set(adapters) != set()
    assert all(p.any() == ("lora_A" in name) for name, p in adapters.items())
    assert torch.equal(model(TOKENS).logits, plain(TOKENS).logits)


def test_a_write_moves_the_weight_and_spares_the_checkpoint(saved):
    plain, path = saved
    original = path.read_bytes()
    model = on_meta(layers).eval()
    handle = tidegate.torch.offload(model, "48KiB", checkpoint=path)
    x = torch.randn(4, 64, device=DEVICE)
    model(x)
    assert handle.stats()["spilled_bytes"] == 0
    alias = model[2].weight.detach()
    for _ in range(2):
        plain[2].weight.data[3, 3] += 1
        alias[3, 3] += 1
        assert torch.equal(model(x), plain(x))
    if DEVICE.type == "cpu":  # On a GPU its new home is in memory.
        assert 0 < handle.stats()["spilled_bytes"] < 2 * alias.nbytes
    assert path.read_bytes() == original


def test_another_dtype_or_layout_is_converted(saved, tmp_path):
    plain, path = saved
    model = on_meta(layers).eval().bfloat16()
    model[0].weight = nn.Parameter(model[0].weight.t())
    tidegate.torch.offload(model, "48KiB", checkpoint=path)
    torch.testing.assert_close(
        model.state_dict(), plain.bfloat16().state_dict(), rtol=0, atol=0, check_device=False
    )


def test_a_tensor_at_an_odd_offset_loads(saved):
    plain, path = saved
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header, tensors = data[8 : 8 + length], data[8 + length :]
    path.write_bytes((length + 1).to_bytes(8, "little") + header + b" " + tensors)
    model = on_meta(layers).eval()
    tidegate.torch.offload(model, "48KiB", checkpoint=path)
    x = torch.randn(4, 64, device=DEVICE)
    assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda s: s.pop("3.bias"), ValueError, '"3.bias": on the meta device, and not in'),
        (lambda s: s.update({"3.bias": torch.ones(3)}), ValueError, r'"3.bias" has the shape \[64'),
        (lambda s: s.update({"3.bias": torch.ones(64).char()}), TypeError, "3.bias.*Quantised"),
        (lambda s: (s.clear(), s.update(x=torch.ones(1))), ValueError, "none of the model's"),
    ],
)
def test_a_checkpoint_that_does_not_match_leaves_the_model_alone(saved, change, error, words):
    state = copy.deepcopy(load_file(saved[1]))
    change(state)
    save_file(state, saved[1])
    model = on_meta(layers)
    with pytest.raises(error, match=words):
        tidegate.torch.offload(model, "48KiB", checkpoint=saved[1])
    assert all(p.is_meta for p in model.parameters())
    assert "forward" not in vars(model)


def test_names_that_transformers_changes_on_saving_match(tmp_path):
    config = transformers.ViTConfig(**SMALL, intermediate_size=64, image_size=8, patch_size=4)
    plain = transformers.ViTForImageClassification(config).to(DEVICE).eval()
    plain.save_pretrained(tmp_path)
    model = on_meta(transformers.ViTForImageClassification, config).eval()
    tidegate.torch.offload(model, BUDGET, checkpoint=tmp_path)
    images = torch.randn(1, 3, 8, 8, device=DEVICE)
    assert torch.equal(model(images).logits, plain(images).logits)


def test_ddp_leaves_frozen_weights_in_the_checkpoint(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = on_meta(layers).requires_grad_(False)
    handle = tidegate.torch.offload(model, "48KiB", checkpoint=saved[1])
    model[0].bias.requires_grad_(True)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        wrapped(torch.randn(4, 64))
    finally:
        torch.distributed.destroy_process_group()
    assert "0.bias" not in wrapped.parameters_to_ignore
    assert handle.stats()["spilled_bytes"] < model[0].weight.nbytes


def test_a_missing_checkpoint_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        tidegate.torch.offload(on_meta(layers), "48KiB", checkpoint=tmp_path / "nowhere")
    with pytest.raises(ValueError, match='"0.weight".*Give a checkpoint'):
        tidegate.torch.offload(on_meta(layers), "48KiB")
