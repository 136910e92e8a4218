"""The plan and the verdict say what really moves, and little moves that is not used."""

import pytest
import torch
import zoo
from devices import DEVICE
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

TOKENS = torch.arange(3, 19)[None]


def loaded_by(handle, work):
    before = handle.stats()["loaded_bytes"]
    with torch.no_grad():
        work()
    return handle.stats()["loaded_bytes"] - before


def test_the_first_pass_loads_little_more_than_it_uses(offload):
    """Its order is a wrong guess: a block's norms are registered after the layers they precede."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 12}
    config = LlamaConfig(vocab_size=8192, num_attention_heads=4, tie_word_embeddings=True, **shape)
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    used = zoo.size(model) + model.lm_head.weight.nbytes
    handle = offload(model, budget="8MiB")
    assert loaded_by(handle, lambda: model(TOKENS)) <= 1.1 * used


@pytest.mark.cpu("the experts' grouped product has no kernel on the emulated GPU")
def test_a_token_of_a_mixture_of_experts_loads_no_more_than_the_model(offload):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    model = AutoModelForCausalLM.from_config(MixtralConfig(vocab_size=512, **shape, **heads)).eval()
    handle = offload(model, budget="3MiB")

    def generate(tokens):
        model.generate(TOKENS[:, :4], max_new_tokens=tokens, min_new_tokens=tokens)

    generate(16)
    each = loaded_by(handle, lambda: generate(40)) / 40
    assert each <= 1.05 * min(zoo.size(model), handle.plan()["moved_bytes_per_pass"])


@pytest.mark.parametrize("loops", [1, 4, 12])
def test_networks_called_in_turn_are_all_in_the_plan(offload, loops):
    def network(mebibytes):
        return nn.Sequential(*[nn.Linear(512, 512, bias=False) for _ in range(mebibytes)])

    parts = nn.ModuleDict({"text": network(8), "denoiser": network(6), "decoder": network(8)})
    handle = offload(parts.requires_grad_(False), budget="10MiB")

    def image():
        hidden = parts["text"](torch.randn(1, 512, device=DEVICE))
        for _ in range(loops):
            hidden = parts["denoiser"](hidden)
        parts["decoder"](hidden)

    loaded = [loaded_by(handle, image) for _ in range(6)][-1]
    plan = handle.plan()
    assert plan["resident_budget_bytes"] == 22 << 20
    assert loaded == pytest.approx(plan["moved_bytes_per_pass"], rel=0.25)
    assert "Everything stays" not in handle.verdict()
